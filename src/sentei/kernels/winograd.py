"""Convolution with three taps an axis by Winograd's minimal filtering, which needs a half or a third of the products.

The results are cut into tiles of 4, 2×2 or 2×4. A tile's inputs and the weights each become one number for every
interpolation point, the channels are mixed at each point separately, and the results are interpolated back.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from sentei.codegen.builder import FLOAT, Builder
from sentei.codegen.index import Index, ceil_div, is_non_negative, minimum, product, round_up, static
from sentei.codegen.ir import Pointer, Value
from sentei.codegen.machine import Machine
from sentei.kernels import elementwise
from sentei.kernels.formats import Format
from sentei.kernels.formula import Sink
from sentei.kernels.layers import Pooling
from sentei.kernels.loops import Axis, blocks, nest, spans
from sentei.kernels.product import Rows, choose_tile, multiply, pack
from sentei.kernels.views import Span, View

_BLOCK = 24  # tiles whose products are taken together
Line = Callable[[Builder, Callable[[int], Value]], Iterable[Value]]  # loads its operands when it needs them
Patch = dict[tuple[int, ...], Value]  # a vector of channels at each place of a tile


class Scheme(NamedTuple):
    """The transforms along one axis, for `results` results from `results + 2` inputs."""

    results: int
    inputs: Line
    weights: list[list[float]]
    outputs: Line


def _inputs_for_two(b: Builder, d: Callable[[int], Value]) -> Iterator[Value]:
    yield d(0) - d(2)
    yield d(1) + d(2)
    yield d(2) - d(1)
    yield d(3) - d(1)


def _outputs_for_two(b: Builder, m: Callable[[int], Value]) -> Iterator[Value]:
    yield m(0) + m(1) + m(2)
    yield m(1) - m(2) + m(3)


def _inputs_for_four(b: Builder, load: Callable[[int], Value]) -> list[Value]:
    d = list(map(load, range(6)))
    even, odd = b.fma(d[2], -4.0, d[4]), b.fma(d[1], -4.0, d[3])
    even_far, odd_far = d[4] - d[2], d[3] - d[1]
    first, last = b.fma(d[0] - d[2], 4.0, even_far), b.fma(odd_far, -4.0, d[5] - d[3])
    return [first, even + odd, even - odd, b.fma(odd_far, 2.0, even_far), b.fma(odd_far, -2.0, even_far), last]


def _outputs_for_four(b: Builder, load: Callable[[int], Value]) -> list[Value]:
    m = list(map(load, range(6)))
    even, odd, even_far, odd_far = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even + even_far,
        b.fma(odd_far, 2.0, odd),
        b.fma(even_far, 4.0, even),
        b.fma(odd_far, 8.0, odd) + m[5],
    ]


_TWO = Scheme(  # the points 0, 1, -1 and infinity
    2,
    _inputs_for_two,
    [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    _outputs_for_two,
)
_FOUR = Scheme(  # and 2 and -2; along both axes these would round too coarsely
    4,
    _inputs_for_four,
    [[1 / 4, 0, 0], *([p**k / d for k in range(3)] for p, d in ((1, -6), (-1, -6), (2, 24), (-2, 24))), [0, 0, 1]],
    _outputs_for_four,
)


# By the shape of the kernel.
_CHOICES: dict[tuple[int, ...], list[Sequence[Scheme]]] = {(3,): [[_FOUR]], (3, 3): [[_TWO, _TWO], [_TWO, _FOUR]]}


class _Tiling(NamedTuple):
    """Tiles along one axis. A tile's results are `dilation` apart, so that many tiles interleave."""

    size: Index
    results: int
    dilation: int

    @property
    def tiles(self) -> Index:
        return ceil_div(self.size, self.results * self.dilation) * self.dilation

    @property
    def overhangs(self) -> bool:
        """Where the size is known to allow it, the last tile moves back over its neighbour instead."""
        reach = self.results * self.dilation
        return self.size % reach != 0 and not is_non_negative(self.size - reach)

    def start(self, tile: Index) -> Index:
        reach = self.results * self.dilation
        first = tile // self.dilation * reach
        if self.size % reach != 0 and not self.overhangs:
            first = minimum(first, self.size - reach)
        return first + tile % self.dilation


def choose_schemes(
    machine: Machine, weight: np.ndarray, size: Sequence[int], dilation: Sequence[int], pooling: Pooling | None
) -> Sequence[Scheme] | None:
    """The quickest scheme for each axis of a result of about this size, or None if the direct product is as quick."""
    if weight.dtype != FLOAT or (pooling and {*pooling.kernel, *(2 * d for d in dilation)} != {2}):
        return None
    shares = work_shares(machine, len(weight), weight.shape[1], weight.shape[2:], size, dilation)
    return _CHOICES[weight.shape[2:]][np.argmin(shares) - 1] if min(shares) < 1 else None


def work_shares(
    machine: Machine, columns: Any, channels: Any, kernel: tuple[int, ...], size: Sequence[int], dilation: Sequence[int]
) -> list[Any]:
    """The work of the direct product, 1, and then of each choice of schemes. The widths may be arrays of cases."""
    outer, inner = (np.ceil(count / machine.lanes) for count in (columns, channels))  # in vectors
    direct = math.prod(size) * math.prod(kernel) * channels * outer
    shares = [np.ones_like(direct)]
    for schemes in _CHOICES.get(kernel, ()) if machine.cache else ():
        tiles = static(product(_Tiling(n, s.results, d).tiles for n, s, d in zip(size, schemes, dilation, strict=True)))
        points = math.prod(scheme.results + 2 for scheme in schemes)
        fetch = np.where(4 * points * columns * channels < machine.cache // 2, 3, 10)  # of one vector of weights
        work = points * (outer * (channels + 3) * np.maximum(tiles, fetch) + 5 * tiles * (outer + inner))
        shares.append(np.where(work < 0.85 * direct, work / np.maximum(direct, 1), 1))  # a narrow lead is not trusted
    return shares


@dataclass
class Convolution:
    b: Builder
    x: View  # [N, C, ...], already padded
    sink: Sink
    schemes: Sequence[Scheme]
    dilation: Sequence[int]
    pooling: Pooling | None

    def __post_init__(self) -> None:
        sizes = [size * (2 if self.pooling else 1) for size in self.sink.view.shape[2:]]
        self.axes = [_Tiling(n, s.results, d) for n, s, d in zip(sizes, self.schemes, self.dilation, strict=True)]
        self.points = list(itertools.product(*(range(axis.results + 2) for axis in self.axes)))

    def write(self, weight: np.ndarray, bias: np.ndarray | None) -> None:
        b, lanes, (columns, channels) = self.b, self.b.machine.lanes, weight.shape[:2]
        per_image = product(axis.tiles for axis in self.axes)
        total = self.sink.view.shape[0] * per_image
        # An image at a time needs no remainders, but fetches the weights for fewer tiles.
        fewest = 4 if 4 * len(self.points) * columns * channels <= b.machine.cache // 2 else _BLOCK // 2 + 1
        most = per_image if isinstance(per_image, int) and fewest <= per_image <= 1.5 * _BLOCK else _BLOCK
        most = min(most, total) if isinstance(total, int) else most

        for scheme in reversed(self.schemes):  # [columns, channels, taps...] becomes [points..., columns, channels]
            weight = np.tensordot(scheme.weights, weight, (1, -1))
        tile_shape = choose_tile(Format(b.machine), most, columns)
        panels = pack(b, "weight", weight.astype(FLOAT).reshape(-1, columns, channels), None, tile_shape)
        shift = None if bias is None else b.table("bias", np.pad(bias, (0, -columns % lanes)))
        # [point, tile, channel]. The extra cache line keeps the points from sharing one set of the cache.
        pitches = [static(round_up(count, lanes)) for count in (channels, columns)]
        planes = [most * pitch + 16 for pitch in pitches]
        inputs = b.scratch("inputs", len(self.points) * planes[0])
        products = b.scratch("products", len(self.points) * planes[1])

        for first, count in blocks(b, total, most, "block"):
            for tile, at, span in self.vectors(first, count, channels):
                values = self.transform(partial(self.read, at, span), [scheme.inputs for scheme in self.schemes])
                for plane, value in enumerate(values):
                    b.store(inputs + (plane * planes[0] + tile * pitches[0] + at[1]), value)

            with b.loop(len(self.points), "point") as point:
                target = products + point * planes[1]

                def keep(line: Index, row: Index, column: Index, _: Index, sums: list[Value]) -> None:
                    b.store(target + (row * pitches[1] + column), sums[0])  # noqa: B023

                rows = Rows(inputs + point * planes[0], [(channels, 1)], (count, pitches[0]))
                multiply(b, rows, replace(panels, pointer=panels.pointer + point * pitches[1] * channels), keep)

            for tile, at, span in self.vectors(first, count, columns):
                start = products + (tile * pitches[1] + at[1])
                load = partial(self.product, start, planes[1], shift and shift + at[1])
                values = self.transform(load, [scheme.outputs for scheme in self.schemes])
                places = itertools.product(*(range(axis.results) for axis in self.axes))
                self.finish(dict(zip(places, values, strict=True)), at, span)

    def vectors(self, first: Index, count: Index, channels: int) -> Iterator[tuple[Index, list[Index], Span]]:
        """Each vector of channels of each tile in a block: the tile's number there, and its first coordinates."""
        for tile, image, places in self.tiles(first, count):
            corner = [self.b.let("start", axis.start(place)) for axis, place in zip(self.axes, places, strict=True)]
            for ((start, span),) in spans(self.b, Axis(1, channels)):
                yield tile, [image, start, *corner], span._replace(lanes=self.b.machine.lanes)

    def tiles(self, first: Index, count: Index) -> Iterator[tuple[Index, Index, list[Index]]]:
        """Each tile of a block: its number there, its image, and its place along each axis."""
        b, loops = self.b, [Axis(i, axis.tiles) for i, axis in enumerate(self.axes)]
        if count == product(loop.size for loop in loops):  # one whole image
            for places in nest(b, loops, [0] * len(loops), "tile"):
                yield (
                    sum(i * product(x.size for x in loops[a + 1 :]) for a, i in enumerate(places)),
                    first // count,
                    places,
                )
            return
        with b.loop(count, "tile") as tile:
            rest, places = first + tile, []
            for axis in reversed(self.axes):
                above = b.let("above", rest // axis.tiles)
                places.insert(0, b.let("place", rest - above * axis.tiles))
                rest = above
            yield tile, rest, places

    def read(self, at: list[Index], span: Span, *place: int) -> Value:
        """Past the edge, the last input repeats. No result that is kept depends on it."""

        def position(axis: _Tiling, start: Index, step: int) -> Index:
            wanted = start + step * axis.dilation
            return minimum(wanted, axis.size - 1 + 2 * axis.dilation) if axis.overhangs else wanted

        return self.b.splat(self.x.load(self.b, [*at[:2], *map(position, self.axes, at[2:], place)], span), span.lanes)

    def product(self, start: Pointer, pitch: Index, bias: Pointer | None, *place: int) -> Value:
        """The bias joins the product at the point 1, which every result takes once."""
        value = self.b.load(start + self.points.index(place) * pitch, self.b.machine.lanes)
        return value + self.b.load(bias, value.lanes) if bias and set(place) == {1} else value

    def transform(self, load: Callable[..., Value], lines: Sequence[Line]) -> Iterator[Value]:
        """In row-major order. Each row loads afresh, since a whole tile would not fit the registers."""
        if len(lines) == 1:
            yield from lines[0](self.b, load)
            return
        columns = [lines[0](self.b, lambda i, j=j: load(i, j)) for j in range(self.axes[1].results + 2)]  # type: ignore[misc]
        for row in zip(*columns, strict=True):
            yield from lines[1](self.b, row.__getitem__)
            self.b.forget_loads()

    def finish(self, patch: Patch, at: list[Index], span: Span) -> None:
        b, pooling, side = self.b, self.pooling, 2 if self.pooling else 1

        def coordinates(place: Sequence[int]) -> list[Index]:
            return [*at[:2], *(start + i * d for start, i, d in zip(at[2:], place, self.dilation, strict=True))]

        for corner in itertools.product(*(range(0, axis.results, side) for axis in self.axes)):
            here, value = coordinates(corner), patch[corner]
            with ExitStack() as inside:
                for axis, position in zip(self.axes, here[2:], strict=True):
                    inside.enter_context(b.when(axis.size - position if axis.overhangs else 1))
                if pooling:
                    window = itertools.product(*((i, i + 1) for i in corner))
                    values = [pooling.before.evaluate(b, coordinates(place), span, patch[place]) for place in window]
                    value = elementwise.combine(b, elementwise.COMBINE[pooling.kind], values)
                    here = [*at[:2], *(start // 2 + i // 2 for start, i in zip(at[2:], corner, strict=True))]
                self.sink.write(b, here, span, value)
