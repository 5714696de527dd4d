"""The activation edits of `method="auto"`: they are tried against the plain model, and stay only if they win.

Both sides are cut to the same cost and trained for the same steps. An edit that saves time is thus paid in channels,
and one comparison of scores settles both ways of winning.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from sentei.adaptation import Edit, apply_edits, find_edits, list_edits
from sentei.channels.running import Inputs
from sentei.report.records import EditRecord
from sentei.shrinking.goals import CONFIDENCE
from sentei.shrinking.search import search
from sentei.shrinking.session import Session, Trial

TIMED = ("host", "cortex-m4")
TIME_SHARE = 0.05  # of the budget, for each side when edits save time
SCORE_SHARE = 0.04  # and when they save nothing: those seldom win
FEWEST_STEPS = 100  # for the latter: with fewer they cannot make up for the harm that they do at first
SAVING = 0.98  # edits save time if the cost falls below this share
TRIAL_SIZE = 0.25  # of the cost, where the goal names no size


def search_with_edits(session: Session) -> None:
    """Choose the edits, then search as `method="reconstruct"` does."""
    problem, budget = session.problem, session.left
    start, steps = problem.original, int(SCORE_SHARE * budget)
    wanted = problem.cost_name in TIMED or steps >= FEWEST_STEPS
    edits = possible_edits(session) if wanted and (session.goal.max_cost or 0) < problem.before.cost else []
    with recording_edits(session) as tried:
        reshaping = [edit for edit in edits if edit.kind != "replace"]
        if reshaping and steps >= FEWEST_STEPS:
            tried += reshaping
            start = _keep_if_it_scores(session, start, reshaping, steps)
        hard = [edit for edit in edits if edit.kind == "replace"]
        if (
            hard
            and problem.cost_name in TIMED
            and _cost(session, apply_edits(start, hard)) < SAVING * _cost(session, start)
        ):
            tried += hard
            start = _keep_if_it_pays(session, start, hard, int(TIME_SHARE * budget))
        search(session, start, session.left)


def possible_edits(session: Session, **options: Any) -> list[Edit]:
    """The edits that apply to the original, outside the layers that the user has set aside."""
    problem = session.problem
    modules = dict(problem.original.named_modules(remove_duplicate=False))
    ignore = [name for name in problem.ignore if name in modules]
    return find_edits(problem.original, Inputs(problem.example.args, problem.example.kwargs), ignore=ignore, **options)


@contextmanager
def recording_edits(session: Session) -> Iterator[list[Edit]]:
    """Give a list for the edits that are tried. However the run ends, the session learns which of them stayed."""
    tried: list[Edit] = []
    try:
        yield tried
    finally:
        best = session.best
        kept = list_edits(best.model) if best and best.cost < session.problem.before.cost else []
        session.edits += [EditRecord(edit.kind, edit.layer, str(edit), edit in kept) for edit in dict.fromkeys(tried)]


def _keep_if_it_scores(session: Session, model: nn.Module, edits: list[Edit], steps: int) -> nn.Module:
    """The edited model if it beats both the original and the plain cut by more than the noise, or else `model`."""
    edited = apply_edits(model, edits, gain=True)
    trial = _attempt(session, edited, edits, steps)
    if not _clearly_better(session, trial.model, model):  # then the plain side is not worth its steps
        return model
    return edited if _clearly_better(session, trial.model, _attempt(session, model, [], steps).model) else model


def _keep_if_it_pays(session: Session, model: nn.Module, edits: list[Edit], steps: int) -> nn.Module:
    """The edited model if it alone gets down to the size, or scores better there by more than the noise."""
    edited = apply_edits(model, edits, gain=True)
    plain, ours = _attempt(session, model, [], steps), _attempt(session, edited, edits, steps)
    if plain.cost > max(ours.cost, _size(session)) and ours.record.verdict != "diverged":
        return edited
    return edited if _clearly_better(session, ours.model, plain.model) else model


def _attempt(session: Session, model: nn.Module, edits: list[Edit], steps: int) -> Trial:
    """A short trial. The search that follows does the winner justice, so an edited one cannot become the result."""
    names = "".join(dict.fromkeys(f"{edit.kind} ({edit.new}), " for edit in edits))
    action = f"{names}cut to {_size(session) / session.problem.before.cost:.1%}" + (" and retrain" if steps else "")
    return session.attempt(action, lambda: session.train(session.cut(model, _size(session)), steps), not edits)


def _size(session: Session) -> float:
    return session.goal.max_cost or TRIAL_SIZE * session.problem.before.cost


def _cost(session: Session, model: nn.Module) -> float:
    return session.problem.cost_of(model).size().cost


def _clearly_better(session: Session, model: nn.Module, other: nn.Module) -> bool:
    def compare() -> bool:
        ours, theirs = (session.problem.evaluate(m, session.problem.val) for m in (model, other))
        return session.bar.sign * (ours.value - theirs.value) > CONFIDENCE * ours.error(theirs)

    return session.ranks.decide(compare)
