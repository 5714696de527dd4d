"""The progress line that `shrink` shows by default, on a terminal or in a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bars

from sentei.report.records import Progress


@contextmanager
def progress_display(choice: bool | Callable[[Progress], None]) -> Iterator[Callable[[Progress], None] | None]:
    if callable(choice):
        yield choice
        return
    console = Console(stderr=True)
    if not choice or not (console.is_terminal or console.is_jupyter):
        yield None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Bars(*columns, TextColumn("steps{task.fields[left]}"), console=console, transient=True) as bars:
        task = bars.add_task("measuring", total=None, left="")

        def show(progress: Progress) -> None:
            left = (
                ""
                if progress.seconds_left is None
                else ", {}:{:02} left".format(*divmod(int(progress.seconds_left), 60))
            )
            bars.update(task, description=progress.stage, completed=progress.steps, total=progress.budget, left=left)

        yield show
