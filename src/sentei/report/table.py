"""A run as a short table for a terminal."""

import io
from collections.abc import Iterable

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from sentei.report import summary
from sentei.report.records import Run
from sentei.report.summary import Figure


def empty_table() -> Table:
    """In the style that the commands share."""
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="dim", border_style="dim")


def as_table(run: Run, figures: Iterable[Figure] = ()) -> Group:
    """For a `rich` console. Everything is wrapped in `Text`, since a name with brackets would be read as markup."""
    table = empty_table()
    table.add_column(overflow="fold")
    for heading, style in (("before", ""), ("after", "bold"), ("change", "")):
        table.add_column(heading, justify="right", style=style, no_wrap=True)
    for row in summary.rows(run, figures):
        table.add_row(*map(Text, row[:4]))
    verdict = ("Goal met. ", "green") if run.met else ("Goal not met. ", "yellow")
    return Group(Text(summary.headline(run), "bold"), table, Text.assemble(verdict, run.reason))


def as_text(run: Run, figures: Iterable[Figure] = ()) -> str:
    text = io.StringIO()
    Console(file=text, width=120, color_system=None, force_jupyter=False).print(as_table(run, figures))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
