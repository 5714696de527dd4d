"""One run of `shrink`: its budget, its rounds, and the three moves that every method is made of.

A method calls `attempt` once for each candidate, with a function that makes it from `cut`, `train` and any edits of
its own. The session seeds, judges, records and checkpoints each attempt. Outside `attempt`, a method must decide only
from the trials that it was given: then it resumes, and runs on several processes, with no further work.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import nn

from sentei.report.records import EditRecord, Goal, Progress, Round, Verdict
from sentei.shrinking.batches import Batch
from sentei.shrinking.checkpoint import Checkpoint, revive, snapshot
from sentei.shrinking.goals import Bar
from sentei.shrinking.isolation import seeded
from sentei.shrinking.lessons import Lessons
from sentei.shrinking.problem import Problem, working_copy
from sentei.shrinking.ranks import Ranks
from sentei.shrinking.rates import find_rate
from sentei.shrinking.reconstruction import reconstruct
from sentei.shrinking.training import Training, run_steps


@dataclass(frozen=True)
class Trial:
    """A judged candidate. Its model is not to be changed."""

    model: nn.Module
    record: Round

    @property
    def passed(self) -> bool:
        return self.record.verdict == "passed"

    @property
    def cost(self) -> float:
        return self.record.size.cost


class Session:
    def __init__(
        self,
        problem: Problem,
        goal: Goal,
        training: Training,
        budget: int,
        ranks: Ranks,
        checkpoint: Checkpoint | None,
        progress: Callable[[Progress], None] | None,
    ) -> None:
        self.problem, self.goal, self.training, self.budget, self.ranks = problem, goal, training, budget, ranks
        self.checkpoint, self.progress = checkpoint, progress
        self.bar: Bar  # set once the baseline is known
        self.rounds: list[Round] = []
        self.edits: list[EditRecord] = []
        self.best: Trial | None = None  # the cheapest that passed; of those that reach the size, the best score
        self.spent = 0
        self.rate: float | None = None  # the last one used
        self.interrupted = False
        self.started = self._shown = time.monotonic()
        self._stage, self._resumed = "measuring", 0

    @property
    def left(self) -> int:
        return self.budget - self.spent

    @cached_property
    def lessons(self) -> Lessons:
        return Lessons(self.problem, self.budget * self.ranks.world if self.training.distil else 0)

    def cut(self, model: nn.Module, cost: float) -> nn.Module:
        """A copy that costs at most `cost`, by reconstruction. It spends no steps."""

        def compute() -> nn.Module:
            problem, batches = self.problem, self.problem.sample(rows=self.lessons.epoch())
            loss = self._held_loss(batches[1::2] or batches, labels=False)
            return reconstruct(model, cost, problem.cost_of, problem.objective, batches, problem.frozen, loss)

        if self.ranks.world == 1:
            return compute()
        return revive(self.ranks.decide(lambda: snapshot(compute())), self.problem.original)

    def train(
        self,
        model: nn.Module,
        steps: int,
        training: Training | None = None,
        stop: Callable[[float], bool] | None = None,
        undo_if_worse: bool = True,
    ) -> nn.Module:
        """Train in place for at most `steps` steps, finding the rate included, and return the model.

        `stop` gets each step's loss and may end the training early. Training that diverges is undone; so is training
        that leaves the loss higher than it was, if `undo_if_worse`.
        """
        training, problem, end = training or self.training, self.problem, self.spent + min(steps, self.left)
        if end <= self.spent or self.interrupted:
            return model
        held = self._held_loss(problem.sample(0.3), labels=True, distil=training.distil)
        start = {name: tensor.clone() for name, tensor in model.state_dict().items()}

        def loss(outputs: object, batch: Batch) -> torch.Tensor:
            if problem.objective.labelled and not training.distil:
                return problem.objective.task_loss(outputs, batch.targets)
            taught = self.lessons.taught(batch) if training.distil else problem.taught(batch)
            return problem.objective.loss(outputs, batch.targets, taught)

        def run(count: int, rate: float, seed: int, stop: Callable[[float], bool] | None = None) -> float:
            """Train from the start, and return the loss that results."""

            def after_step(value: float) -> bool:
                self.spent += 1
                self.show()
                return stop is not None and self.ranks.decide(lambda: stop(value))

            model.load_state_dict(start)
            with seeded(seed + self.ranks.rank, problem.device):
                source = self.lessons.batches if training.distil else problem.train.forever
                batches = problem.sound(source(self.ranks.rank, self.ranks.world))
                finite = run_steps(model, batches, count, loss, training, rate, self.ranks, problem.frozen, after_step)
            return self.ranks.decide(lambda: held(model)) if finite else math.inf

        before, seed = self.ranks.decide(lambda: (held(model), int(torch.randint(2**40, ()))))
        try:
            self.rate = training.rate or find_rate(lambda n, r: run(n, r, seed), before, end - self.spent, training)
            after = run(end - self.spent, self.rate, seed + 2**20, stop)
        except KeyboardInterrupt:
            if self.ranks.world > 1:
                raise
            self.interrupted, after = True, held(model)
        if not math.isfinite(after) or (undo_if_worse and after > before):
            model.load_state_dict(start)
        return model

    def train_baseline(self) -> nn.Module:
        """The original after a quarter of the budget with SGD and no L2, as a baseline to beat."""
        with seeded(self.problem.seed, self.problem.device):
            return self.train(working_copy(self.problem.original), self.budget // 4, Training("sgd", distil=False))

    def attempt(self, action: str, make: Callable[[], nn.Module], eligible: bool = True) -> Trial:
        """Make a candidate and judge it, or read it from the checkpoint. If `eligible`, it may become the result."""
        trial = self._resume() or self._make(action, make)
        self.rounds.append(trial.record)
        if eligible and trial.passed and self.better(trial, self.best):
            self.best = trial
        self.show(now=True)
        if self.interrupted:
            raise KeyboardInterrupt
        return trial

    def better(self, trial: Trial, other: Trial | None) -> bool:
        """Cheaper wins, down to the size that was asked for; from there, the score."""

        def rank(trial: Trial) -> tuple[float, float]:
            return max(trial.cost, self.goal.max_cost or 0), -self.bar.sign * trial.record.score

        return other is None or rank(trial) < rank(other)

    def show(self, now: bool = False, done: bool = False) -> None:
        clock = time.monotonic()
        if self.progress is not None and self.ranks.rank == 0 and (now or clock - self._shown > 0.2):
            self._shown, seconds, taken = clock, clock - self.started, self.spent - self._resumed
            left = 0.0 if done else seconds * self.left / taken if taken > 0.02 * self.budget else None
            self.progress(Progress(self._stage, self.spent, self.budget, seconds, left, tuple(self.rounds)))

    def _resume(self) -> Trial | None:
        saved = self.ranks.decide(lambda: self.checkpoint and self.checkpoint.read(len(self.rounds) + 1))
        if not saved:
            return None
        record, state, self.rate = saved
        model = revive(state, self.problem.original)
        # Another processor, or another release, may put another price on it.
        record = replace(record, size=self.ranks.decide(lambda: self.problem.cost_of(model).size()))
        self.spent += record.steps
        self._resumed += record.steps
        return Trial(model, record)

    def _make(self, action: str, make: Callable[[], nn.Module]) -> Trial:
        problem, number, spent, started = self.problem, len(self.rounds) + 1, self.spent, time.monotonic()
        self._stage = f"round {number}: {action}"
        self.show(now=True)
        with seeded(int(np.random.SeedSequence([problem.seed, number]).generate_state(1)[0]), problem.device):
            model = make()

        def judge() -> Round:
            score = problem.evaluate(model, problem.val, problem.precision)
            margin = self.bar.margin(score)
            verdict: Verdict = "passed" if self.bar.clears(score.value, margin) else "failed"
            size, seconds = problem.cost_of(model).size(), time.monotonic() - started
            verdict = verdict if math.isfinite(score.value) else "diverged"
            record = Round(number, action, size, score.value, margin, self.spent - spent, seconds, verdict)
            if self.checkpoint and not self.interrupted:
                self.checkpoint.write(record, model, self.rate)
            return record

        return Trial(model, self.ranks.decide(judge))

    def _held_loss(self, batches: list[Batch], labels: bool, distil: bool = True) -> Callable[[nn.Module], float]:
        """A model's mean loss on fixed batches: the training loss, or without `labels` only the imitation."""
        objective = self.problem.objective if labels else self.problem.objective.without_labels()
        taught = [self.problem.taught(batch) for batch in batches]

        @torch.no_grad()
        def losses(model: nn.Module) -> np.ndarray:
            model.eval()
            if objective.labelled and not distil:
                return np.array([float(objective.task_loss(b.feed(model), b.targets)) for b in batches])
            pairs = zip(batches, taught, strict=True)
            return np.array([float(objective.loss(b.feed(model), b.targets, outputs)) for b, outputs in pairs])

        sound = np.isfinite(losses(self.problem.original)) if labels else np.ones(len(batches), bool)
        weights = np.array([batch.samples for batch in batches]) * sound  # a batch with a NaN target does not count
        return lambda model: float(np.where(sound, losses(model), 0) @ weights / max(weights.sum(), 1))
