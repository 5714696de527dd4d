"""What the commands print: results on stdout, and progress and notes on stderr."""

import contextlib
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from sentei.report import empty_table


def show(*parts: RenderableType) -> None:
    """Text is never read as markup. In a pipe, nothing is wrapped."""
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000)
    with console.capture() as capture:
        for part in parts:
            console.print(part)
    print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def show_json(document: Any) -> None:
    print(json.dumps(_finite(document), allow_nan=False))


def note(text: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text(text, "dim"))


@contextlib.contextmanager
def working(text: str) -> Iterator[None]:
    """A spinner on a terminal, which goes when the work is done."""
    console = Console(stderr=True)
    with console.status(Text(text)) if console.is_terminal else contextlib.nullcontext():
        yield


def table(headings: Sequence[str], rows: Iterable[Sequence[Any]], numbers: Sequence[str] = ()) -> Table:
    """The columns in `numbers` are set to the right, and whole numbers get thousands separators."""
    result = empty_table()
    for heading in headings:
        right = heading in numbers
        result.add_column(heading, justify="right" if right else "left", no_wrap=right, overflow="fold")
    for row in rows:
        result.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row))
    return result


def shape_text(shape: Sequence[Any]) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
