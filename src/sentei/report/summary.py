"""What a run came to, in the words and figures that the table and the page share."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from sentei.report.records import Run, Score

_SHARES = ("accuracy", "precision", "recall", "f1")  # shown as percentages


@dataclass(frozen=True)
class Figure:
    """Something that was measured on the original and on the smaller model. Less is better.

    `unit` is "seconds", "bytes", or "" for a count. `before` is None if the original was not measured.
    """

    label: str
    before: float | None
    after: float
    unit: str = ""
    note: str = ""


class Row(NamedTuple):
    label: str
    before: str
    after: str
    change: str
    note: str = ""


def rows(run: Run, figures: Iterable[Figure] = ()) -> list[Row]:
    scores = [_score_row(run, "validation", run.baseline, run.score)]
    if run.test_baseline and run.test_score:
        scores.append(_score_row(run, "test", run.test_baseline, run.test_score))
    sizes = [Figure("parameters", run.before.params, run.after.params), Figure("MACs", run.before.macs, run.after.macs)]
    if run.goal.cost not in ("params", "macs"):
        sizes.append(Figure(f"cost, in {run.cost_unit}", run.before.cost, run.after.cost))
    return scores + [_figure_row(figure) for figure in (*sizes, *figures)]


def headline(run: Run) -> str:
    if run.after.cost >= run.before.cost:
        return f"{run.model} is no smaller"
    ratio = times(run.before.cost, run.after.cost)
    if run.goal.cost in ("params", "flash"):
        return f"{run.model} is {ratio} smaller"
    return f"{run.model} takes {ratio} fewer {run.cost_unit}"


def goal(run: Run) -> str:
    wanted = []
    if run.limit is not None:
        bound = "least" if run.higher_is_better else "most"
        wanted.append(f"validation {run.metric} of at {bound} {score(run, run.limit)}")
    if run.goal.max_cost is not None:
        wanted.append(f"at most {run.goal.max_cost:,.0f} {run.cost_unit}")
    return ", and ".join(wanted)


def is_share(run: Run) -> bool:
    return run.metric in _SHARES and 0 <= run.baseline.value <= 1


def score(run: Run, value: float) -> str:
    if not math.isfinite(value):
        return "none"
    return f"{value:.2%}" if is_share(run) else f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def amount(value: float, unit: str = "") -> str:
    if unit == "seconds":
        return duration(value)
    number = f"{value:,.0f}" if value == int(value) or abs(value) >= 100 else f"{value:.3g}"
    return f"{number} {'B' if unit == 'bytes' else unit}".strip()


def duration(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:,.0f} min"
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if seconds * scale >= 0.9995:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def times(larger: float, smaller: float) -> str:
    ratio = larger / smaller if smaller else math.inf
    return f"{ratio:,.0f}×" if ratio >= 99.95 else f"{ratio:.1f}×" if ratio >= 1.1 else f"{ratio:.2f}×"


def _score_row(run: Run, part: str, before: Score, after: Score) -> Row:
    gap = after.value - before.value
    if not math.isfinite(gap):
        change = ""
    elif gap == 0:
        change = "the same"
    elif is_share(run):
        change = f"{gap * 100:+.2f} points"
    elif run.higher_is_better or before.value == 0:
        change = f"{gap:+.3g}"
    else:
        change = f"{gap / abs(before.value):+.1%}"
    note = f"95% interval after: {score(run, after.low)} to {score(run, after.high)}" if after.low < after.high else ""
    return Row(f"{run.metric}, {part}", score(run, before.value), score(run, after.value), change, note)


def _figure_row(figure: Figure) -> Row:
    before, after = figure.before, figure.after
    less, more = {"seconds": ("faster", "slower"), "": ("fewer", "more")}.get(figure.unit, ("less", "more"))
    if before is None:
        change = ""
    elif before == after:
        change = "the same"
    elif figure.unit == "seconds" and math.isclose(before, after, rel_tol=0.03):
        change = "about the same"
    else:
        change = f"{times(before, after)} {less}" if after < before else f"{times(after, before)} {more}"
    shown = "" if before is None else amount(before, figure.unit)
    return Row(figure.label, shown, amount(after, figure.unit), change, figure.note)
