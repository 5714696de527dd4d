"""The table and the page say what the records say."""

import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from sentei import Result
from sentei.report import Figure, as_text, write_report
from sentei.report.records import EditRecord, Goal, Round, Run, Score, Size, Width

RUN = Run(
    model="Net",
    method="auto",
    goal=Goal(max_drop=0.01),
    cost_unit="parameters",
    metric="accuracy",
    higher_is_better=True,
    precision="float32",
    limit=0.89,
    baseline=Score(0.9, 0.88, 0.92),
    score=Score(0.895, 0.875, 0.915),
    test_baseline=Score(0.88, 0.86, 0.9),
    test_score=Score(0.8825, 0.86, 0.9),
    before=Size(40_000, 90_000, 40_000),
    after=Size(10_000, 30_000, 10_000),
    met=True,
    reason="That is all.",
    rounds=(
        Round(1, "cut", Size(10_000, 30_000, 10_000), 0.895, 0.002, 100, 1.5, "passed"),
        Round(2, "cut", Size(3_000, 9_000, 3_000), 0.85, 0.004, 100, 1.0, "failed"),
        Round(3, "cut", Size(5_000, 15_000, 5_000), float("nan"), 0, 7, 0.1, "diverged"),
    ),
    chosen=1,
    widths=(Width("lstm", 96, 24), Width("head", 10, 10, "is an output")),
    edits=(EditRecord("move", "fc1", "ReLU behind the norm", True), EditRecord("insert", "fc2", "a ReLU", False)),
    steps=207,
    budget=600,
    learning_rate=0.01,
    seconds=3.0,
    seed=0,
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.tables, self._row = set(), [], {}, None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        if tag == "table":
            self._table = self.tables[dict(attributes).get("id")] = []
        elif tag == "tr":
            self._table.append([])
        elif tag == "td":
            self._row = self._table[-1]
            self._row.append("")

    def handle_endtag(self, tag):
        if tag == "td":
            self._row = None

    def handle_data(self, data):
        if self._row:
            self._row[-1] += data


def written(run, tmp_path, figures=()):
    write_report(run, tmp_path / "report.html", figures)
    return (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_page_holds_the_runs_figures(tmp_path):
    figures = [Figure("time", 2e-4, 2.5e-6, "seconds"), Figure("RAM", 800, 1600, "bytes"), Figure("cycles", None, 9e3)]
    tables = Page(written(RUN, tmp_path, figures)).tables
    assert [row[:4] for row in tables["summary"][1:]] == [
        ["accuracy, validation", "90.00%", "89.50%", "-0.50 points"],
        ["accuracy, test", "88.00%", "88.25%", "+0.25 points"],
        ["parameters", "40,000", "10,000", "4.0× fewer"],
        ["MACs", "90,000", "30,000", "3.0× fewer"],
        ["time", "200 µs", "2.5 µs", "80.0× faster"],
        ["RAM", "800 B", "1,600 B", "2.0× more"],
        ["cycles", "", "9,000", ""],
    ]
    assert [row[-1] for row in tables["rounds"][1:]] == ["chosen", "failed", "diverged"]
    assert [row[:3] for row in tables["widths"][1:]] == [["lstm", "96", "24"], ["head", "10", "10"]]
    assert tables["pinned"][1:] == [["head", "10", "is an output"]]
    assert [row[-1] for row in tables["edits"][1:]] == ["kept", "restored"]


def test_the_chart_puts_each_round_on_its_side_of_the_goal(tmp_path):
    html = written(RUN, tmp_path)

    def place(name):
        found = re.search(rf'<g id="{name}">.*?<use [^>]*?x="([\d.]+)" y="([\d.]+)"', html, re.S)
        return float(found[1]), float(found[2])

    goal = float(re.search(r'<g id="goal-score">\s*<path d="M [\d.]+ ([\d.]+)', html)[1])
    original, passed, failed = map(place, ("original", "passed", "failed"))
    assert failed[0] < passed[0] < original[0] and place("chosen") == passed
    assert original[1] < passed[1] < goal < failed[1]  # y runs down


def test_the_page_needs_nothing_else_and_names_stay_text(tmp_path):
    name = '<script>alert("$x^$")</script>[bold]温度'
    run = replace(RUN, model=name, metric=name, reason=name, widths=(Width(name, 4, 4, name),))
    run = replace(run, edits=(EditRecord(name, name, name, True),), rounds=(replace(RUN.rounds[0], action=name),))
    html = written(run, tmp_path, [Figure(name, 1, 1, name, name)])
    page = Page(html)
    assert not page.tags & {"script", "link", "img", "iframe"} and "http" not in html
    assert all(value.startswith("#") for key, value in page.attributes if key.endswith(("href", "src")))
    assert page.tables["pinned"][1] == [name, "4", name]
    assert "script" not in Page(Result(None, run)._repr_html_()).tags
    assert name in as_text(run)


@pytest.mark.parametrize(
    "changes",
    [
        {"rounds": (), "chosen": None, "after": RUN.before, "widths": (), "edits": (), "learning_rate": None},
        {"limit": None, "goal": Goal(keep=0.25, max_cost=10_000), "score": Score(*[float("nan")] * 3)},
        {"before": Size(8, 0, 0), "after": Size(8, 0, 0), "goal": Goal("macs"), "rounds": RUN.rounds[2:]},
    ],
)
def test_a_run_that_came_to_nothing_still_has_a_page(tmp_path, changes):
    assert "Goal not met" in written(replace(RUN, met=False, **changes), tmp_path)


def test_a_result_prints_as_a_table_and_errors_change_in_percent():
    run = replace(RUN, metric="mse", higher_is_better=False, baseline=Score(2, 1, 3), score=Score(2.1, 1, 3))
    lines = [" ".join(line.split()) for line in repr(Result(None, run)).splitlines()]
    assert lines[0] == "Net is 4.0× smaller" and lines[-1] == "Goal met. That is all."
    assert "mse, validation 2 2.1 +5.0%" in lines
