"""The matrix product under every linear, convolution and recurrent layer: rows of activations times packed columns.

Lanes run along the columns. Activations are loaded singly and spread over the lanes, so they may have any strides.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import add
from typing import NamedTuple

import numpy as np

from sentei.codegen.builder import Builder
from sentei.codegen.index import Index, ceil_div, maximum, minimum, product, static, typical
from sentei.codegen.ir import Pointer, Value
from sentei.kernels import elementwise
from sentei.kernels.formats import Format, Step, format_for
from sentei.kernels.loops import Axis, blocks, spans, tiles

Run = tuple[Index, Index]  # a size and a stride


@dataclass(frozen=True)
class Rows:
    """The left side: a grid of `outer` by `inner` rows, each gathered by the runs of `depth`, outermost first."""

    pointer: Pointer
    depth: Sequence[Run]
    inner: Run
    outer: Run = (1, 0)
    window: Sequence[Index] = (0,)  # a row gives one sum from each of these offsets, for pooling


@dataclass(frozen=True)
class Panels:
    """The right side: panels of [steps, `width` vectors], one after another. The last may be narrower."""

    pointer: Pointer
    bias: Pointer | None  # padded to whole vectors
    steps: Index
    columns: Index  # if not known in advance, the last panel is padded to full width
    height: int  # rows of the tile that goes with this width
    width: int
    numbers: Format


class _Vector(NamedTuple):
    """One vector of columns."""

    column: Index
    count: Index  # type: ignore[assignment]  # of columns that exist
    weights: Pointer  # at step 0
    stride: int  # from one step to the next


# (outer row, inner row, first column, number of columns, a vector of sums for each offset of the window)
Write = Callable[[Index, Index, Index, Index, list[Value]], None]


def choose_tile(numbers: Format, rows: Index, columns: Index, window: int = 1) -> tuple[int, int]:
    """The (height, width) with the fewest cycles, when a cycle can issue equally many loads and multiply-adds."""
    vectors = typical(ceil_div(columns, numbers.machine.lanes))

    def cycles(tile: tuple[int, int]) -> float:
        """For one row and one step of depth."""
        most, width = tile[0] // window, tile[1]
        if isinstance(rows, int):
            useful = height = max(1, rows) / -(-max(1, rows) // most)
        else:  # the last tile is partly empty, which costs a tall one more
            useful, height = most / (1 + (most - 1) / 32), most
        height *= window
        widths = [width] * (vectors // width) + [vectors % width]
        return sum(max(w * height, 1.1 * (w + height)) + 0.1 * (w + height) for w in widths if w) / useful

    height, width = min((tile for tile in numbers.tiles if tile[0] >= window), key=cycles)
    return height // window, width


def pack(
    b: Builder, name: str, weight: np.ndarray, bias: np.ndarray | None, tile: tuple[int, int], run: int | None = None
) -> Panels:
    """Lay out weight [..., columns, depth] and bias [..., columns]. Leading axes follow one another whole.

    The rows will be read in runs of `run` elements, or whole. No step spans two runs.
    """
    numbers, lanes, (height, width) = format_for(b.machine, weight.dtype, tile[1]), b.machine.lanes, tile
    *outer, columns, depth = weight.shape
    run = run or depth or 1
    padding = [(0, 0)] * len(outer) + [(0, -columns % lanes)]
    runs = np.pad(weight.reshape(*outer, columns, depth // run, run), [*padding, (0, 0), (0, -run % numbers.elements)])
    steps = runs.shape[-2] * runs.shape[-1] // numbers.elements
    padded = runs.reshape(*runs.shape[:-2], steps, numbers.elements)
    panels = np.split(padded, range(width * lanes, columns, width * lanes), -3)
    data = np.concatenate([numbers.lay_out(panel).reshape(*outer, -1) for panel in panels], -1)
    bias_pointer = None if bias is None else b.table(name.replace("weight", "bias"), np.pad(bias, padding))
    return Panels(b.table(name, data), bias_pointer, steps, columns, height, width, numbers)


def multiply(b: Builder, rows: Rows, panels: Panels, write: Write, *, compact: bool = False, flip: Index = 0) -> None:
    """Compute every sum, and hand each vector of them to `write`.

    With `compact`, `write` is called in a loop rather than once for each register. Where `flip` is 1 the weights
    are swept backwards, so that a repeated product starts with the weights that are still in the cache.
    """
    tile = _Tile(b, rows, panels, write, compact, flip)
    (outer, _), (inner, _) = rows.outer, rows.inner
    # Rows go in blocks that stay in the cache while the panels pass over them.
    row_bytes = 4 * typical(rows.depth[-1][0] + panels.columns if rows.depth else 1) * len(rows.window)
    fit = b.machine.cache // 4 // max(1, row_bytes)
    if not b.machine.cache or typical(panels.columns) <= panels.width * b.machine.lanes:
        tile.block(0, outer, 0, inner)
    elif outer != 1:
        for first, count in blocks(b, outer, max(4, fit // max(1, typical(inner))), "block"):
            tile.block(first, count, 0, inner)
    else:
        for first, count in blocks(b, inner, max(24, fit // panels.height) * panels.height, "block"):
            tile.block(0, 1, first, count)


@dataclass
class _Tile:
    b: Builder
    rows: Rows
    panels: Panels
    write: Write
    compact: bool
    flip: Index

    def block(self, top: Index, lines: Index, first: Index, count: Index) -> None:
        b, height = self.b, self.panels.height
        if isinstance(count, int):
            for vectors in self.columns(min(max(count, 1), height)):
                with b.loop(lines, "line") as line:
                    for start, length in tiles(b, count, height, "row"):
                        self.compute(top + line, partial(add, first + start), length, vectors)
            return
        weight_bytes, half = 4 * typical(self.panels.steps * self.panels.columns), height // 2
        near, fetch_once = weight_bytes <= b.machine.near_cache, weight_bytes > b.machine.cache > 0
        # Left-over rows go singly if the weights are near. Otherwise only a lone one does, and several fill a whole or
        # a half tile by repeating the last. Weights that the cache cannot hold are fetched once for all the rows.
        rest = b.let("rest", count % height)
        singles = rest if near else b.let("singles", rest * _at_most(rest, 1))
        few = count if fetch_once else rest
        short = 0 if near or half < 2 else b.let("short", (rest - singles) * _at_most(few, half))
        tall = b.let("tall", count - singles - short)
        with b.when(tall):
            for vectors in self.columns(height):
                with b.loop(lines, "line") as line:
                    with b.loop(ceil_div(tall, height), "row") as row:
                        start = first + row * height
                        rows = partial(add, start) if near else partial(_clamped, start, first + tall - 1)
                        self.compute(top + line, rows, height, vectors)
                    if fetch_once:
                        with b.when(singles):
                            self.compute(top + line, partial(add, first + tall), 1, vectors)
        if short != 0:
            with b.when(short), b.loop(lines, "line") as line:
                for vectors in self.columns(half):
                    self.compute(top + line, partial(_clamped, first + tall, first + count - 1), half, vectors)
        if singles != 0:
            with b.when(1 - tall if fetch_once else 1), b.loop(lines, "line") as line, b.loop(singles, "row") as row:
                for vectors in self.columns(1):
                    self.compute(top + line, partial(add, first + tall + row), 1, vectors)

    def columns(self, height: int) -> Iterator[list[_Vector]]:
        """The columns of each tile. A tile of few rows takes several panels, to have as many sums in flight."""
        b, panels, lanes = self.b, self.panels, self.b.machine.lanes
        step, numbers = panels.width * lanes, panels.numbers

        def panel(number: Index, count: Index = step) -> list[_Vector]:
            width = -(-count // lanes) if isinstance(count, int) else panels.width
            first = panels.pointer + number * numbers.pitch(panels.width) * panels.steps
            apart, stride = lanes * numbers.elements, numbers.pitch(width)
            return [
                _Vector(number * step + v * lanes, minimum(count - v * lanes, lanes), first + v * apart, stride)
                for v in range(width)
            ]

        if not isinstance(panels.columns, int):
            with b.loop(panels.columns // step, "panel") as j:
                yield panel(j)
            with b.when(panels.columns % step):
                yield panel(panels.columns // step, b.let("columns", panels.columns % step))
            return
        whole, rest = divmod(panels.columns, step)
        group, count = max(1, panels.height // height), max(1, whole + bool(rest))
        group = -(-count // -(-count // group))  # as even as the fewest tiles allow
        repeats = whole // group
        last = [vector for number in range(repeats * group, whole) for vector in panel(number)] + panel(whole, rest)
        turning = bool(repeats and last) and self.flip != 0
        with b.loop(2 if turning else 1, "part") as part:
            part = _turned(b, part, 2, self.flip)
            if repeats:
                with b.when(1 - part if turning else 1), b.loop(repeats, "panel") as j:
                    j = _turned(b, j, repeats, self.flip)
                    yield [vector for g in range(group) for vector in panel(j * group + g)]
            if last:
                with b.when(part if turning else 1):
                    yield last

    def compute(self, line: Index, row: Callable[[Index], Index], height: int, vectors: list[_Vector]) -> None:
        b, rows, panels, lanes = self.b, self.rows, self.panels, self.b.machine.lanes
        origin = rows.pointer + line * rows.outer[1]
        starts = [origin + (row(i) * rows.inner[1] + offset) for i in range(height) for offset in rows.window]
        numbers = panels.numbers
        zero = b.constant(0, numbers.sums, lanes)
        initial = [zero if panels.bias is None else b.load(panels.bias + v.column, lanes) for v in vectors]
        # Too few sums would leave each multiply-add waiting for the one before, so the depth is dealt out among copies.
        size = len(starts) * len(vectors)
        copies = max(1, min(-(-b.machine.chains * 3 // 4 // size), typical(panels.steps) // 8))
        sums = [
            [numbers.start(b, [zero] * len(vectors) if copy else initial) for _ in starts] for copy in range(copies)
        ]
        turn = itertools.cycle(sums)
        stride = rows.depth[-1][1] if rows.depth else 0
        ahead, pace = self.ahead(line + row(0) // height, vectors) if height > 1 else (None, 0)
        # Columns that are left over do little of the work, and a small machine's flash is not spent on them.
        unroll = numbers.unroll // (4 if numbers.saves_code and len(vectors) < panels.width else 1)
        # The second-level cache delivers two runs of weights half as fast again as one.
        streams = 2 if height == 1 and b.machine.cache else 1
        steps = _steps(b, rows.depth, numbers.elements, max(1, unroll // size), copies, self.flip, streams)
        for number, (offset, k, count) in enumerate(steps):
            if ahead and number % max(1, 64 // (pace * ahead.array.dtype.itemsize)) == 0:
                b.prefetch(ahead + k * pace)
            columns = [v.weights + k * v.stride for v in vectors]
            numbers.accumulate(b, next(turn), Step([start + offset for start in starts], stride, count, columns))
            if len(rows.depth) > 1 and len(vectors) > 1:  # the windows of neighbouring rows may overlap
                b.forget_loads()
        totals = []
        for i in range(len(starts)):
            parts = zip(*(numbers.totals(b, copy[i]) for copy in sums), strict=True)
            totals.append([elementwise.combine(b, "add", list(each)) for each in parts])
        self.finish(line, row, vectors, totals)

    def ahead(self, tile: Index, vectors: list[_Vector]) -> tuple[Pointer | None, int]:
        """Where this tile starts to fetch the next panel, and how far it goes in a step.

        Large weights come from far away. A few tiles share the fetching, so that it overlaps their arithmetic.
        """
        first, weights = vectors[0], vectors[0].weights.array.buffer
        large = weights and weights.data is not None and weights.data.nbytes > self.b.machine.cache // 2 > 0
        if not large or self.flip != 0 or len(vectors) != self.panels.width:
            return None, 0
        sharers = self.panels.width
        pace = first.stride // sharers
        turn = self.b.let("turn", tile % sharers)
        return first.weights + (first.stride + turn * pace) * self.panels.steps, pace

    def finish(
        self, line: Index, row: Callable[[Index], Index], vectors: list[_Vector], totals: list[list[Value]]
    ) -> None:
        b, lanes, window = self.b, self.b.machine.lanes, len(self.rows.window)
        height, pitch = len(totals) // window, len(vectors) * lanes
        known = isinstance(vectors[0].count, int)
        if known and (not self.compact or height * len(vectors) == 1):
            for i, (v, vector) in itertools.product(range(height), enumerate(vectors)):
                sums = [each[v] for each in totals[i * window : (i + 1) * window]]
                self.write(line, row(i), vector.column, vector.count, sums)
            return
        tile = b.local("tile", len(totals) * pitch, totals[0][0].dtype)
        for i, v in itertools.product(range(len(totals)), range(len(vectors))):
            b.store(tile + (i * pitch + v * lanes), totals[i][v])
        first = vectors[0].column
        count = sum(vector.count for vector in vectors) if known else self.panels.columns - first
        with b.loop(height, "r") as r:
            for ((start, span),) in spans(b, Axis(0, count)):
                sums = [b.load(tile + ((r * window + w) * pitch + start), lanes) for w in range(window)]
                self.write(line, row(r), first + start, span.count, sums)


def _at_most(size: Index, limit: int) -> Index:
    """1 if it is, otherwise 0."""
    return 1 - minimum(maximum(size - limit, 0), 1)


def _turned(b: Builder, i: Index, count: Index, flip: Index) -> Index:
    """`i`, or where `flip` is 1, the same place from the other end."""
    return i if flip == 0 else b.let("turned", i + flip * (count - 1 - 2 * i))


def _clamped(first: Index, last: Index, i: Index) -> Index:
    return first if i == 0 else minimum(first + i, last)


def _steps(
    b: Builder, runs: Sequence[Run], elements: int, most: int, multiple: int, flip: Index = 0, streams: int = 1
) -> Iterator[tuple[Index, Index, int]]:
    """(offset in a row, number, elements) of every step: about `most` to a loop's body, in a `multiple` if it can.

    A body takes its steps by turns from so many `streams`, which are equal parts of the depth.
    """
    if not runs:
        yield 0, 0, 1
        return
    (size, stride), inner = runs[0], runs[1:]
    steps: Index = 1
    left_over: Index = 0
    if inner:
        steps = product(length for length, _ in inner[:-1]) * ceil_div(inner[-1][0], elements)
    else:
        size, stride, left_over = size // elements, stride * elements, size % elements
    # A short product is written out whole, even a little past `most`: a loop of three rounds is mostly overhead.
    if isinstance(size * steps, int) and static(size * steps) <= max(most, min(3 * most, 9)):
        pieces = [(1, static(size))]
    elif inner:
        pieces = [(size, 1)]  # type: ignore[list-item]
    else:
        together = max(1, most // multiple) * multiple
        if isinstance(size, int):  # prefer a body that leaves no remainder
            together = next((n for n in range(together, together // 2, -multiple) if size % n == 0), together)
        rest = size % together
        pieces = [(size // together, together), (1, rest) if isinstance(rest, int) else (rest, 1)]  # type: ignore[list-item]
    start: Index = 0
    for repeats, length in pieces:
        if length:
            with b.loop(repeats, "k") as k:
                k = _turned(b, k, repeats, flip)
                ways = math.gcd(streams, length)
                each = length // ways
                for i in (start + (u % ways * repeats + k) * each + u // ways for u in range(length)):
                    for offset, number, count in (
                        _steps(b, inner, elements, most, multiple) if inner else [(0, 0, elements)]
                    ):
                        yield i * stride + offset, i * steps + number, count
        start = start + repeats * length
    if left_over != 0:
        yield size * stride, size, static(left_over)
