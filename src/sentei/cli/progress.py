"""The progress of a long command, on stderr: a bar on a terminal, and a line for each round everywhere."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, SpinnerColumn, TextColumn
from rich.progress import Progress as Bars
from rich.text import Text

from sentei.report.records import Progress, Round


@contextlib.contextmanager
def step_bar(stage: str, total: int | None = None) -> Iterator[Bars]:
    """Its one task is `bars.task_ids[0]`."""
    console = Console(stderr=True, soft_wrap=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(20), MofNCompleteColumn()
    left = TextColumn("steps{task.fields[left]}")
    bars = Bars(*columns, left, console=console, transient=True)
    bars.add_task(stage, total=total, left="")
    with bars if console.is_terminal else contextlib.nullcontext():
        yield bars


@contextlib.contextmanager
def search_progress() -> Iterator[Callable[[Progress], None]]:
    """A callback for `shrink`."""
    shown = 0
    with step_bar("measuring") as bars:

        def show(progress: Progress) -> None:
            nonlocal shown
            for each in progress.rounds[shown:]:
                bars.console.print(_round_line(each))
            shown, seconds = len(progress.rounds), progress.seconds_left
            left = "" if seconds is None else ", {}:{:02} left".format(*divmod(int(seconds), 60))
            stage = progress.stage.partition(":")[0]
            bars.update(bars.task_ids[0], description=stage, completed=progress.steps, total=progress.budget, left=left)

        yield show


def _round_line(each: Round) -> Text:
    figures = f"  round {each.number:<2} {each.size.params:>9,} parameters  score {each.score:<#7.4g} "
    verdict = (each.verdict, "green" if each.verdict == "passed" else "yellow")
    return Text.assemble(figures, verdict, (f"  {each.action}", "dim"))
