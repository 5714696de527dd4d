"""Loop shapes that the kernels share. Each generator opens its loops and yields once for every body to be written."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from sentei.codegen.builder import Builder
from sentei.codegen.index import Index, ceil_div, minimum
from sentei.kernels.views import Coordinates, Span


class Axis(NamedTuple):
    """One loop. Where several axes step as one, the counter goes on the innermost, and runs over them all."""

    axis: int
    size: Index


def plan_axes(shape: Coordinates, order: Sequence[int], strides: Sequence[Coordinates]) -> list[Axis]:
    """The fewest loops that cover the axes in `order`, given the strides of every view that they address."""
    loops: list[Axis] = []
    for axis in order:
        size = shape[axis]
        if size == 1:
            continue
        if loops and all(each[loops[-1].axis] == each[axis] * size for each in strides):
            size = size * loops.pop().size
        loops.append(Axis(axis, size))
    return loops


def moved(at: Coordinates, axis: int, step: Index) -> list[Index]:
    result = list(at)
    if step != 0:
        result[axis] = result[axis] + step
    return result


def nest(b: Builder, loops: Sequence[Axis], origin: Coordinates, name: str = "i") -> Iterator[list[Index]]:
    """Every point of the loops, counted from `origin`."""
    with ExitStack() as stack:
        at = list(origin)
        for axis, size in loops:
            at = moved(at, axis, stack.enter_context(b.loop(size, name)))
        yield at


def tiles(b: Builder, size: Index, most: int, name: str = "i") -> Iterator[tuple[Index, int]]:
    """(start, length) pieces of at most `most`: nearly equal, or for an unknown size full ones and then singles."""
    if isinstance(size, int):
        count = max(1, -(-size // most))
        short, longer = divmod(size, count)
        runs = [(longer, short + 1), (count - longer, short)]
    else:
        runs = [(size // most, most), (size % most, 1)]  # type: ignore[list-item]
    start: Index = 0
    for repeats, length in runs:
        if repeats != 0 and length:
            with b.loop(repeats, name) as i:
                yield start + i * length, length
            start = start + repeats * length


def spans(b: Builder, axis: Axis, group: int = 1, lanes: int | None = None) -> Iterator[list[tuple[Index, Span]]]:
    """Vectors that cover an axis, up to `group` at a time, each with its start."""
    lanes = lanes or b.machine.lanes
    whole, rest = axis.size // lanes, axis.size % lanes
    if isinstance(rest, int) and rest and isinstance(whole, int) and whole < group:
        yield [(i * lanes, Span(axis.axis, lanes if i < whole else rest, lanes)) for i in range(whole + 1)]
        return
    for start, length in tiles(b, whole, group, "j"):
        yield [((start + i) * lanes, Span(axis.axis, lanes, lanes)) for i in range(length)]
    if rest != 0:
        with b.when(rest):
            yield [(whole * lanes, Span(axis.axis, rest, 1 if rest == 1 else lanes))]


def blocks(b: Builder, size: Index, most: Index, name: str) -> Iterator[tuple[Index, Index]]:
    """(start, length) pieces of `most`, with one body for all. The last may be shorter."""
    if isinstance(size, int) and isinstance(most, int) and size <= most:
        yield 0, size
        return
    with b.loop(ceil_div(size, most), name) as i:
        even = isinstance(most, int) and size % most == 0
        yield i * most, most if even else b.let("count", minimum(most, size - i * most))
