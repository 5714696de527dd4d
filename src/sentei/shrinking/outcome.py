"""End a run: choose what to return, say why, and gather the records."""

import time
from typing import Any

from torch import nn

from sentei.channels.running import copy_model
from sentei.report.records import Run, Score, Width
from sentei.shrinking.costs import UNITS
from sentei.shrinking.metrics import CLASS_METRICS
from sentei.shrinking.problem import Problem
from sentei.shrinking.result import Result
from sentei.shrinking.session import Session, Trial


def conclude(session: Session, given: nn.Module, method: str, baseline: Score) -> Result[Any]:
    problem, ranks, best = session.problem, session.ranks, session.best
    session.show(now=True, done=True)
    if best is not None and best.cost >= problem.before.cost and (session.goal.max_cost or 0) < problem.before.cost:
        best = None
    model = best.model if best else problem.original

    def score(model: nn.Module, part: str, precision: str) -> Score | None:
        source = getattr(problem, part)
        return source and ranks.decide(lambda: problem.evaluate(model, source, precision).interval(problem.metric))

    final = score(model, "val", problem.precision)
    assert final is not None
    met, reason = _verdict(session, best, final)
    run = Run(
        model=type(given).__name__,
        method=method,
        goal=session.goal,
        cost_unit=UNITS[problem.cost_name],
        metric=problem.metric.name,
        higher_is_better=problem.metric.higher_is_better,
        precision=problem.precision,
        limit=session.bar.limit,
        baseline=baseline,
        score=final,
        test_baseline=score(problem.original, "test", "float32"),
        test_score=score(model, "test", problem.precision),
        before=problem.before,
        after=best.record.size if best else problem.before,
        met=met,
        reason=reason,
        rounds=tuple(session.rounds),
        chosen=best.record.number if best else None,
        widths=_widths(problem, model),
        edits=tuple(session.edits),
        steps=session.spent,
        budget=session.budget,
        learning_rate=session.rate,
        seconds=time.monotonic() - session.started,
        seed=problem.seed,
        interrupted=session.interrupted,
    )
    return Result(_as_given(model, given), run, problem.calibration)


def _verdict(session: Session, best: Trial | None, score: Score) -> tuple[bool, str]:
    problem, wanted, limit = session.problem, session.goal.max_cost, session.bar.limit
    unit, cost = UNITS[problem.cost_name], best.cost if best else problem.before.cost
    style = ".2%" if problem.metric.name in CLASS_METRICS else ".4g"
    goal = f"the limit of {limit:{style}} on {problem.metric.name}" if limit is not None else ""
    fits = wanted is not None and cost <= wanted and session.bar.clears(score.value)
    if session.interrupted:
        found = "this is the best model so far" if best else "no smaller model had qualified yet"
        return fits or (wanted is None and best is not None), f"Interrupted: {found}."
    if fits:
        return True, f"{cost:,.0f} {unit} is within the {wanted:,.0f} asked for" + (
            goal and f", and meets {goal}"
        ) + "."
    if best and wanted is None:
        return True, f"This is the smallest model found that meets {goal}."
    if best and limit is not None and any(record.verdict != "passed" for record in session.rounds):
        return False, f"No model of {wanted:,.0f} {unit} met {goal}; this is the smallest found that does."
    if best:
        return False, f"The cut stopped at {cost:,.0f} {unit}, above the {wanted:,.0f} asked for: no more could go."
    smaller = [record for record in session.rounds if record.size.cost < problem.before.cost]
    if not smaller:
        pinned = [f"{g.name}: {g.pinned}" for g in problem.cost_of(problem.original).coupling.groups if g.pinned]
        return False, "No channel could be removed" + (f" ({'; '.join(pinned[:3])})." if pinned else ".")
    if all(record.verdict == "diverged" for record in smaller):
        return False, "Every smaller model gave NaN on the validation data."
    if any(session.bar.clears(record.score) and record.verdict == "failed" for record in smaller):
        return False, f"No smaller model cleared {goal} by more than the noise; more validation data would help."
    return False, f"No smaller model met {goal}; allow a larger drop or more steps."


def _widths(problem: Problem, model: nn.Module) -> tuple[Width, ...]:
    after = {layer: g.channels for g in problem.cost_of(model).coupling.groups for layer in (g.name, *g.layers)}
    after |= {group.name: group.channels for group in problem.cost_of(model).coupling.groups}
    groups = problem.cost_of(problem.original).coupling.groups
    return tuple(Width(g.name, g.channels, after.get(g.name, g.channels), g.pinned) for g in groups)


def _as_given(model: nn.Module, given: nn.Module) -> nn.Module:
    """A copy with the training modes and frozen parameters of the user's model."""
    model = copy_model(model)
    if (device := next(given.parameters()).device).type == "mps":
        model.to(device)
    modes = {name: module.training for name, module in given.named_modules()}
    for name, module in model.named_modules():
        module.training = modes.get(name, given.training)
    trainable = {name: parameter.requires_grad for name, parameter in given.named_parameters()}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trainable.get(name, True))
        parameter.grad = None
    return model
