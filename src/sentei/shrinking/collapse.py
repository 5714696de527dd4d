"""`method="collapse"`: adapt the activations, train until channels die, cut them, judge, restore or keep, retrain.

A channel behind an activation with a flat stretch can stop receiving gradient. Adam then normalises the L2 penalty's
own gradient and drives the channel's weights to zero, where it can be cut with no change of output.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Literal

from torch import nn

from sentei.adaptation import Edit, apply_edits, list_edits, restore
from sentei.adaptation.records import KINDS
from sentei.adaptation.substitutes import FLAT, softened
from sentei.channels import Inputs, prune
from sentei.channels.activations import check_activations
from sentei.channels.pruning import dead_test
from sentei.channels.running import copy_model
from sentei.errors import SenteiError
from sentei.shrinking.edit_trials import TIMED, possible_edits, recording_edits
from sentei.shrinking.session import Session, Trial
from sentei.shrinking.training import Training

# Adam's usual β2 and ε leave dying weights jittering above the threshold for several times as long.
REFERENCE = Training("adam", rate=3e-3, l2=1e-3, betas=(0.9, 0.99), eps=1e-6, distil=False)
DEFAULT_STEPS = 24000
ROUND_STEPS = 6000  # about what a channel needs to die; a round gets more only from a larger budget
FEWEST_STEPS = 0.25  # of the first round's: a later round with fewer is not begun
RETRAINING = 0.2  # of a round's steps
PROGRESS = 0.95  # a cycle that leaves more of the cost than this has stalled
WINDOW = 100  # steps over which the stopping rules average the loss


@dataclass(frozen=True)
class Collapse:
    """Rarer settings of the collapse method: `shrink(..., method=Collapse(insert=("relu", "hardsigmoid")))`.

    edits: the kinds of edit to make. With none, the model is trained and cut as it is.
    insert: the activations to insert. Each is a rival candidate.
    trainings: rival training settings. The default is Adam with an L2 of 0.001, as changed by `shrink`'s `training`.
    last_hidden: also insert and move at the last hidden layer.
    threshold, norm: the test for a dead channel, as in `prune`.
    stop_loss, stop_decrease: end a training once the loss, or its fall from one 100 steps to the next, is under this.
    restore: "auto" keeps the edits that earn their place; "always" and "never" do not judge.
    cycles: how often the whole loop may run.
    """

    edits: tuple[str, ...] = KINDS
    insert: tuple[str, ...] = ("relu",)
    trainings: tuple[Training, ...] = ()
    last_hidden: bool = False
    threshold: float = 1e-6
    norm: Literal["l2", "max"] = "l2"
    stop_loss: float | None = None
    stop_decrease: float | None = None
    restore: Literal["auto", "always", "never"] = "auto"
    cycles: int = 4

    def __post_init__(self) -> None:
        for name in ("edits", "insert", "trainings"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str | Training) else tuple(value))
        check_activations(*self.insert)
        dead_test(self.threshold, self.norm)
        limits = [limit for limit in (self.stop_loss, self.stop_decrease) if limit is not None]
        for wrong, message in (
            (set(self.edits) - set(KINDS), f"edits must be among {', '.join(KINDS)}"),
            (not self.insert, "insert must name at least one activation"),
            (not all(isinstance(t, Training) for t in self.trainings), "trainings must hold Training settings"),
            (not all(isinstance(limit, Real) for limit in limits), "stop_loss and stop_decrease must be numbers"),
            (self.restore not in ("auto", "always", "never"), "restore must be 'auto', 'always' or 'never'"),
            (not isinstance(self.cycles, Integral) or self.cycles < 1, "cycles must be 1 or more"),
        ):
            if wrong:
                raise SenteiError(f"{message}, in {self}")

    def __call__(self, session: Session) -> None:
        with recording_edits(session) as tried:
            _Loop(session, self, tried).run()


@dataclass(frozen=True)
class _Plan:
    """One candidate: the edits that it has, and how it trains."""

    edits: tuple[Edit, ...]
    training: Training

    def with_l2(self, factor: float) -> "_Plan":
        return _Plan(self.edits, replace(self.training, l2=factor * self.training.l2))


class _Loop:
    def __init__(self, session: Session, settings: Collapse, tried: list[Edit]) -> None:
        self.session, self.settings, self.tried = session, settings, tried
        self.problem = session.problem
        self.own = list_edits(self.problem.original)  # the user's, which are not ours to undo
        self.steps = 0  # of one round

    def run(self) -> None:
        session, start, cost = self.session, self.problem.original, self.problem.before.cost
        plans, budget = self._first_plans(), session.left
        for cycle in range(self.settings.cycles):
            steps = min(max(ROUND_STEPS, budget // 4), int(session.left / (len(plans) + 2 * RETRAINING)))
            if cycle and steps <= FEWEST_STEPS * self.steps:
                return
            self.steps = self.steps if cycle else steps
            rivals = [(self._train_and_cut(start, plan, steps), plan) for plan in plans]
            trial, plan = min(rivals, key=lambda rival: self._rank(rival[0], cost))
            outcome = self._settle(trial) if trial.cost < self.problem.before.cost else trial
            if not outcome.passed:
                plans = self._plans_after_failure(plan)
                continue
            if outcome.cost <= (session.goal.max_cost or 0):
                return
            stalled = outcome.cost > PROGRESS * cost
            start, cost, plans = outcome.model, outcome.cost, [plan.with_l2(3 if stalled else 1)]

    def _first_plans(self) -> list[_Plan]:
        settings, usual = self.settings, vars(Training())
        given = {name: value for name, value in vars(self.session.training).items() if value != usual[name]}
        options = {"edits": settings.edits, "last_hidden": settings.last_hidden}
        adaptations = [tuple(possible_edits(self.session, insert=name, **options)) for name in settings.insert]
        trainings = settings.trainings or (replace(REFERENCE, **given),)
        return [_Plan(edits, training) for edits in dict.fromkeys(adaptations) for training in trainings]

    def _plans_after_failure(self, failed: _Plan) -> list[_Plan]:
        """Adapt differently, with softer activations; and, as its rival, press less hard."""
        softer = _Plan(tuple(softened(failed.edits)), failed.training)
        return [softer, failed.with_l2(1 / 4)] if softer != failed else [failed.with_l2(1 / 4)]

    def _rank(self, trial: Trial, cost: float) -> tuple:
        """Of candidates that cut something, the cheapest that passes, or else the one nearest to passing."""
        return trial.cost >= cost, not trial.passed, trial.cost * trial.passed, -self._merit(trial)

    def _merit(self, trial: Trial) -> float:
        return self.session.bar.sign * trial.record.score if math.isfinite(trial.record.score) else -math.inf

    def _is_behind(self, trial: Trial) -> bool:
        return not trial.passed or self._merit(trial) < self.session.bar.sign * self.session.bar.reference.value

    def _ours(self, model: nn.Module) -> list[Edit]:
        return [edit for edit in list_edits(model) if edit not in self.own]

    def _must_go(self, edit: Edit) -> bool:
        """Hard gates cost the layer its fused kernels in other runtimes, so only a gain in time justifies them."""
        choice = self.settings.restore
        return choice == "always" or (choice == "auto" and edit.is_gates and self.problem.cost_name not in TIMED)

    def _train_and_cut(self, start: nn.Module, plan: _Plan, steps: int) -> Trial:
        settings, example = self.settings, self.problem.example
        edits = plan.edits if steps else ()  # without training, an edit only does harm
        self.tried += edits

        def make() -> nn.Module:
            model = restore(start, [edit for edit in self._ours(start) if edit not in edits], gain=True)
            model = apply_edits(model, edits, gain=True)
            self.session.train(model, steps, plan.training, stopping_rule(settings), undo_if_worse=False)
            inputs = Inputs(example.args, example.kwargs)
            return prune(model, inputs, threshold=settings.threshold, norm=settings.norm, ignore=self.problem.ignore)

        names = ", ".join(dict.fromkeys(edit.new for edit in edits))
        action = (f"adapt ({names}), " if edits else "") + f"train with L2 {plan.training.l2:.2g} and cut"
        return self.session.attempt(action, make, eligible=not any(map(self._must_go, edits)))

    def _settle(self, trial: Trial) -> Trial:
        """Keep or restore the edits of a cut model, and retrain whichever version scores under the baseline."""
        edits = self._ours(trial.model)
        undone = [edit for edit in edits if self._must_go(edit)]
        versions = [] if undone else [self._retrained(trial)]
        if self.settings.restore == "auto" and versions and self._is_behind(versions[0]):
            # A hard activation in place of a smooth one is quicker, which is reason enough while the model passes.
            quicker = [edit for edit in edits if edit.is_gates or (edit.kind == "replace" and edit.new in FLAT)]
            undone = [edit for edit in edits if edit not in quicker or not versions[0].passed]
        if undone:
            restored = self.session.attempt("restore the activations", lambda: restore(trial.model, undone, gain=True))
            versions.append(self._retrained(restored))
        return max(versions, key=lambda version: (version.passed, self._merit(version)))

    def _retrained(self, trial: Trial) -> Trial:
        session, steps = self.session, int(RETRAINING * self.steps)
        if not self._is_behind(trial) or not min(steps, session.left):
            return trial
        training = replace(REFERENCE, rate=session.rate, l2=0.0)  # the cut is made: the penalty would only cost score
        stop = stopping_rule(self.settings)
        again = session.attempt("retrain", lambda: session.train(copy_model(trial.model), steps, training, stop))
        return max(trial, again, key=lambda version: (version.passed, self._merit(version)))


def stopping_rule(settings: Collapse) -> Callable[[float], bool] | None:
    """A function of each step's loss that says when to stop, if the settings ask for one."""
    if settings.stop_loss is None and settings.stop_decrease is None:
        return None
    window: list[float] = []
    previous = math.inf

    def stop(loss: float) -> bool:
        nonlocal previous
        window.append(loss)
        if len(window) < WINDOW:
            return False
        mean = sum(window) / WINDOW
        decrease, previous = previous - mean, mean
        window.clear()
        pairs = ((mean, settings.stop_loss), (decrease, settings.stop_decrease))
        return any(limit is not None and value < limit for value, limit in pairs)

    return stop
