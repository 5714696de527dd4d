"""The activation edits of `method="auto"`: each kind is tried against the plain model, and stays only if it wins.

Both are cut to the same cost and trained for the same steps, so an edit that saves time is paid in channels, and one
comparison of scores settles both ways of winning.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from sentei.adaptation import Edit, apply_edits, find_edits, list_edits
from sentei.channels.running import Inputs, copy_model
from sentei.report.records import EditRecord
from sentei.shrinking.search import search
from sentei.shrinking.session import Session, Trial

TIMED = ("host", "cortex-m4")
SHARE = 0.1  # of the budget, for each side of a comparison
FEWEST_STEPS = 200  # for an edit that saves nothing: with fewer it cannot make up for the harm that it does at first
SAVING = 0.98  # an edit saves time if the cost falls below this share
TRIAL_SIZE = 0.25  # of the cost, where the goal names no size


def search_with_edits(session: Session) -> None:
    """Choose the edits, then search as `method="reconstruct"` does."""
    original, steps = session.problem.original, int(SHARE * session.left)
    rivals = _rival_sets(session, steps)
    if not rivals:
        search(session, original, session.left)
        return
    with recording_edits(session) as tried:
        cost = session.goal.max_cost or TRIAL_SIZE * session.problem.before.cost
        start, winner = original, _attempt(session, "cut", original, cost, steps)
        for edits in rivals:
            tried += edits
            edited = apply_edits(start, edits, gain=True)
            names = ", ".join(dict.fromkeys(f"{edit.kind} {edit.new}" for edit in edits))
            trial = _attempt(session, f"{names}, cut", edited, cost, steps, eligible=False)
            if _wins(session, trial, winner, cost):
                start, winner = edited, trial
                session.best = trial if trial.passed and session.better(trial, session.best) else session.best
        _go_on(session, start, winner)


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


def _rival_sets(session: Session, steps: int) -> list[list[Edit]]:
    """The sets of edits that are worth their steps: those that save time, and those that change the model's form."""
    problem, timed = session.problem, session.problem.cost_name in TIMED
    if (session.goal.max_cost or 0) >= problem.before.cost or not (timed or steps >= FEWEST_STEPS):
        return []
    edits = possible_edits(session)
    hard = [edit for edit in edits if edit.kind == "replace" and timed]
    if hard and problem.cost_of(apply_edits(problem.original, hard)).size().cost > SAVING * problem.before.cost:
        hard = []
    reshaping = [edit for edit in edits if edit.kind != "replace" and steps >= FEWEST_STEPS]
    return [edits for edits in (hard, reshaping) if edits]


def _attempt(session: Session, action: str, model: nn.Module, cost: float, steps: int, eligible: bool = True) -> Trial:
    action += f" to {cost / session.problem.before.cost:.1%}" + (" and retrain" if steps else "")
    return session.attempt(action, lambda: session.train(session.cut(model, cost), steps), eligible)


def _wins(session: Session, trial: Trial, other: Trial, cost: float) -> bool:
    """It must reach the size if the other does, and score better, unless it alone reaches the size."""
    if (trial.cost <= cost) != (other.cost <= cost):
        return trial.cost <= cost and trial.passed
    return session.bar.sign * (trial.record.score - other.record.score) > 0


def _go_on(session: Session, start: nn.Module, winner: Trial) -> None:
    """Spend the remaining steps, building on the winner's training where its size allows."""
    if session.goal.max_cost is not None and winner.passed:
        if session.left:
            session.attempt("retrain", lambda: session.train(copy_model(winner.model), session.left))
    else:
        search(session, winner.model if winner.passed and winner.record.steps else start, session.left)
