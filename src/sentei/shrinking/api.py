"""`shrink`: check the request, set the bar, run a method, and hand back the best model."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from numbers import Integral, Real
from typing import Any, Literal

from torch import nn

from sentei.channels.running import Model, require_eager, unwrapped
from sentei.errors import SenteiError
from sentei.report.records import Progress, Score
from sentei.shrinking.checkpoint import Checkpoint, fingerprint
from sentei.shrinking.collapse import DEFAULT_STEPS, Collapse
from sentei.shrinking.costs import check_cost
from sentei.shrinking.display import progress_display
from sentei.shrinking.goals import read_goal, set_bar
from sentei.shrinking.isolation import training_settings
from sentei.shrinking.methods import METHODS
from sentei.shrinking.metrics import MetricChoice
from sentei.shrinking.objective import Loss
from sentei.shrinking.outcome import conclude
from sentei.shrinking.problem import Problem, working_copy
from sentei.shrinking.ranks import Ranks
from sentei.shrinking.result import Result
from sentei.shrinking.session import Session
from sentei.shrinking.training import Training

EPOCHS = 12  # the default budget of a search; a fixed size gets a third of it
STEPS = (1800, 12000)  # its bounds

Baseline = float | nn.Module | Literal["train"] | None


def shrink(
    model: Model,
    train: Any,
    val: Any,
    *,
    max_drop: float | None = None,
    min_score: float | None = None,
    keep: float | None = None,
    max_cost: float | None = None,
    cost: str = "params",
    metric: MetricChoice = None,
    loss: Loss | None = None,
    steps: int | None = None,
    method: str | Collapse = "auto",
    test: Any = None,
    ignore: Iterable[str | nn.Module] | str | nn.Module = (),
    baseline: Baseline = None,
    precision: str = "float32",
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    training: Training | None = None,
    progress: bool | Callable[[Progress], None] = True,
) -> Result[Model]:
    """Return a smaller copy of a trained model, with whole channels removed. The original is untouched.

    Args:
        train, val, test: a DataLoader, a Dataset, or an `(inputs, targets)` pair of tensors or arrays. Inputs alone
            mean "imitate the original". `test` is only scored, at the end.
        max_drop, min_score: the goal as a score. `max_drop` is absolute for scores between 0 and 1, and relative for
            errors. With no goal at all, `max_drop=0.01`.
        keep, max_cost: the goal as a size: the fraction of the cost that remains, or the cost itself. If a score is
            given too, the score wins.
        cost: "params", "macs", "flash", "host" or "cortex-m4".
        metric: "accuracy", "precision", "recall", "f1", "mse", "rmse", "mae", "r2", or `(function, "higher")` or
            `(function, "lower")` with a function of `(outputs, targets)`.
        loss: a function of `(outputs, targets)`.
        steps: all the optimizer steps that the call may spend. The default depends on the size of `train`.
        method: "auto", "collapse" or "reconstruct"; or a `Collapse` with that method's settings.
        ignore: layers, or their names, that keep their shape and weights.
        baseline: what `max_drop` is measured from, if not the model's own score: a figure, another model, or "train"
            for this model after training with SGD.
        precision: "float32", "int16" or "int8": the score is that of `compile(..., precision=precision)`.
        checkpoint: a folder that keeps each round. The same call then resumes where it stopped.
        progress: whether to show progress on a terminal, or a function that receives it.
    """
    given = unwrapped(model)
    require_eager(given)
    goal = read_goal(cost, max_drop, min_score, keep, max_cost)
    check_cost(cost, precision)
    _check_options(method, steps, seed, loss, baseline, training)
    training, names = training or Training(), _layer_names(given, ignore)
    data = {"train": train, "val": val} | ({} if test is None else {"test": test})
    with training_settings():
        problem = Problem(
            given, data, cost=cost, metric=metric, loss=loss, ignore=names, precision=precision, seed=int(seed)
        )
        if goal.keep is not None:
            goal = replace(goal, max_cost=goal.keep * problem.before.cost)
        ranks = Ranks(problem.device)
        searching = goal.max_drop is not None or goal.min_score is not None
        run, method = (method, "collapse") if isinstance(method, Collapse) else (METHODS[method], method)
        steps = DEFAULT_STEPS if steps is None and method == "collapse" else steps
        budget = ranks.decide(lambda: _default_steps(problem, searching) if steps is None else int(steps))
        with progress_display(progress if ranks.rank == 0 else False) as show:
            session = Session(problem, goal, training, budget, ranks, None, show)
            start = _set_bar(session, baseline)
            if checkpoint is not None:
                how = repr(run) if method == "collapse" else method
                settings = (astuple(goal), astuple(training), budget, how, names, precision, int(seed), ranks.world)
                facts = (problem.metric.name, start.value, vars(problem.example), problem.original.state_dict())
                session.checkpoint = ranks.decide(lambda: Checkpoint(checkpoint, fingerprint(settings, facts)))
            try:
                if (problem.cost_of(problem.original).widths > 1).any():
                    run(session)
            except KeyboardInterrupt:
                session.interrupted, ranks.world = True, 1  # the other processes may be anywhere by now
        return conclude(session, given, method, start)


def _check_options(method: Any, steps: Any, seed: Any, loss: Any, baseline: Any, training: Any) -> None:
    if not isinstance(method, Collapse) and method not in METHODS:
        raise SenteiError(f"unknown method {method!r}; choose one of {', '.join(METHODS)}")
    for name, value in (("steps", 0 if steps is None else steps), ("seed", seed)):
        if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < 2**63:
            raise SenteiError(f"{name} must be a whole number, 0 or more, not {value!r}")
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
        raise SenteiError(f"loss must be a function of (outputs, targets), such as nn.MSELoss(), not {loss!r}")
    figure = isinstance(baseline, Real) and math.isfinite(baseline)
    if not (baseline is None or figure or isinstance(baseline, nn.Module) or baseline == "train"):
        raise SenteiError(f'baseline must be a score, a model or "train", not {baseline!r}')
    if not isinstance(training, Training | None):
        raise SenteiError(f"training must be a sentei.shrinking.Training, not {type(training).__name__}")


def _layer_names(model: nn.Module, ignore: Any) -> list[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    names = []
    for layer in [ignore] if isinstance(ignore, str | nn.Module) else ignore:
        module = modules.get(layer) if isinstance(layer, str) else layer
        found = [name for name, candidate in modules.items() if candidate is module]
        if not found:
            shown = repr(layer) if isinstance(layer, str) else f"a {type(layer).__name__}"
            raise SenteiError(f"ignore names {shown}, which is not a layer of the model")
        names += found
    return names


def _default_steps(problem: Problem, searching: bool) -> int:
    steps = min(max(EPOCHS * (problem.train.steps_per_epoch() or 0), STEPS[0]), STEPS[1])
    return steps if searching else steps // 3


def _set_bar(session: Session, baseline: Baseline) -> Score:
    """Score the baseline and set the session's bar from it."""
    problem, metric = session.problem, session.problem.metric
    reference = working_copy(baseline).to(problem.device) if isinstance(baseline, nn.Module) else problem.original
    if baseline == "train":
        reference = session.train_baseline()
    estimate = session.ranks.decide(lambda: problem.evaluate(reference, problem.val))
    if not math.isfinite(estimate.value):
        raise SenteiError(f"the original's {metric.name} on val is {estimate.value}; look for NaN or constant targets")
    score = Score(*[float(baseline)] * 3) if isinstance(baseline, Real) else estimate.interval(metric)
    fraction = metric.higher_is_better and (metric.function is None or 0 <= score.value <= 1)
    session.bar = set_bar(session.goal, score.value, estimate, metric.higher_is_better, fraction)
    return score
