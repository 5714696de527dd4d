"""The chart of score against size, as SVG that can stand inside a page."""

import io
import math
import re
import warnings
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure

from sentei.report import summary
from sentei.report.records import Run

INK, FAINT, GRID, GOOD, BAD = "#1c2430", "#667085", "#e4e7ec", "#0f766e", "#c2410c"
_SETTINGS: Any = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "sentei",  # the same run gives the same bytes
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRID,
    "axes.labelcolor": FAINT,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "xtick.color": FAINT,
    "ytick.color": FAINT,
}


def draw(run: Run) -> str:
    defaults: Any = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        figure = Figure((8.4, 3.7), layout="constrained")
        axes = figure.subplots()
        _draw_rounds(axes, run)
        _draw_scales(axes, run)
        _draw_goal(axes, run)
        figure.legend(loc="outside upper center", ncols=6, frameon=False, labelcolor=INK)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = text.getvalue()
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", svg[svg.index("<svg") :])


def _draw_rounds(axes: Any, run: Run) -> None:
    axes.plot(run.before.cost, run.baseline.value, "D", color=INK, markersize=6, label="original", gid="original")
    for verdict, marker, colour in (("passed", "o", GOOD), ("failed", "X", BAD)):
        rounds = [each for each in run.rounds if each.verdict == verdict]
        if not rounds:
            continue
        costs, scores = [each.size.cost for each in rounds], [each.score for each in rounds]
        axes.plot(costs, scores, marker, color=colour, markersize=7, markeredgewidth=0, label=verdict, gid=verdict)
        # A round passes if all of its whisker is on the right side of the goal.
        ends = [each.score + (-each.margin if run.higher_is_better else each.margin) for each in rounds]
        axes.vlines(costs, scores, ends, color=colour, linewidth=1, alpha=0.5)
    numbers: dict[tuple[float, float], list[str]] = {}
    for each in run.rounds:
        if math.isfinite(each.score):
            numbers.setdefault((each.size.cost, each.score), []).append(str(each.number))
    for place, labels in numbers.items():
        offset = (0, 9 if run.higher_is_better else -16)
        axes.annotate(", ".join(labels), place, offset, textcoords="offset points", ha="center", color=FAINT)
    if run.chosen is not None:
        ring = {"markersize": 13, "markerfacecolor": "none", "markeredgewidth": 1.5}
        axes.plot(run.after.cost, run.score.value, "o", color=GOOD, label="chosen", gid="chosen", **ring)


def _draw_scales(axes: Any, run: Run) -> None:
    costs = [run.before.cost, run.goal.max_cost or run.before.cost, *(each.size.cost for each in run.rounds)]
    low, high = max(min(costs), 1) / 1.3, max(*costs, 1) * 1.3
    axes.set_xlim(low, high)
    axes.set(xscale="log", xlabel=run.cost_unit, ylabel=f"validation {run.metric}")
    steps = (1,) if high > 3000 * low else (1, 2, 5) if high > 12 * low else (1, 1.5, 2, 3, 5, 7)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=steps))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    if summary.is_share(run):
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.margins(y=0.15)
    axes.tick_params(length=0, pad=6)
    axes.grid(color=GRID, linewidth=0.7)


def _draw_goal(axes: Any, run: Run) -> None:
    line = {"color": INK, "linestyle": (0, (4, 3)), "linewidth": 1}
    if run.limit is not None:
        axes.axhline(run.limit, label=f"goal: {summary.score(run, run.limit)}", gid="goal-score", **line)
        axes.autoscale_view(scalex=False)
        bottom, top = axes.get_ylim()
        axes.axhspan(run.limit, bottom if run.higher_is_better else top, color=BAD, alpha=0.05, linewidth=0)
        axes.set_ylim(bottom, top)
    if run.goal.max_cost is not None:
        line["linestyle"] = ":"
        axes.axvline(run.goal.max_cost, label=f"goal: {run.goal.max_cost:,.0f}", gid="goal-size", **line)
