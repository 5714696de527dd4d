"""3×3 convolution by Winograd's minimal filtering, which takes up to a third of the multiplications.

The image is cut into tiles of 2×2 or 2×4 results. A tile's inputs and the weights each become one number for every pair
of interpolation points, the channels are mixed at each pair separately, and the results are interpolated back.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sentei.codegen.builder import FLOAT, Builder
from sentei.codegen.index import Index, minimum, round_up, static
from sentei.codegen.ir import Value
from sentei.codegen.machine import Machine
from sentei.kernels import elementwise
from sentei.kernels.formats import Format
from sentei.kernels.formula import Sink
from sentei.kernels.layers import Pooling
from sentei.kernels.loops import Axis, blocks, spans
from sentei.kernels.product import Rows, choose_tile, multiply, pack
from sentei.kernels.views import Span, View

_BLOCK = 24  # tiles whose products are taken together
Line = Callable[[Builder, Sequence[Value]], list[Value]]


class Scheme(NamedTuple):
    """The transforms along one axis, for `results` results from `results + 2` inputs."""

    results: int
    inputs: Line
    weights: list[list[float]]
    outputs: Line


def _inputs_for_four(b: Builder, d: Sequence[Value]) -> list[Value]:
    even, odd = b.fma(d[2], -4.0, d[4]), b.fma(d[1], -4.0, d[3])
    even_far, odd_far = d[4] - d[2], d[3] - d[1]
    first, last = b.fma(d[0] - d[2], 4.0, even_far), b.fma(odd_far, -4.0, d[5] - d[3])
    return [first, even + odd, even - odd, b.fma(odd_far, 2.0, even_far), b.fma(odd_far, -2.0, even_far), last]


def _outputs_for_four(b: Builder, m: Sequence[Value]) -> list[Value]:
    even, odd, even_far, odd_far = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even + even_far,
        b.fma(odd_far, 2.0, odd),
        b.fma(even_far, 4.0, even),
        b.fma(odd_far, 8.0, odd) + m[5],
    ]


_TWO = Scheme(  # the points 0, 1, -1 and infinity
    2,
    lambda b, d: [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]],
    [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    lambda b, m: [m[0] + m[1] + m[2], m[1] - m[2] + m[3]],
)
_FOUR = Scheme(  # and 2 and -2; along both axes these would round too coarsely
    4,
    _inputs_for_four,
    [[1 / 4, 0, 0], *([p**k / d for k in range(3)] for p, d in ((1, -6), (-1, -6), (2, 24), (-2, 24))), [0, 0, 1]],
    _outputs_for_four,
)


def choose_scheme(
    machine: Machine, weight: np.ndarray, size: Sequence[Index], pooling: Pooling | None
) -> Scheme | None:
    """The quickest scheme for the rows of a result of this size, or None if the direct product is as quick."""
    if (
        weight.shape[2:] != (3, 3)
        or weight.dtype != FLOAT
        or not machine.cache
        or (pooling and pooling.kernel != (2, 2))
    ):
        return None
    height, width = (each - each % (2 if pooling else 1) if isinstance(each, int) else 0 for each in size)
    channels, vectors = weight.shape[1], [-(-count // machine.lanes) for count in weight.shape[:2]]

    def cost(scheme: Scheme) -> float:
        """In vector multiply-adds."""
        tiles, points = -(-height // 2) * -(-width // scheme.results), 4 * (scheme.results + 2)
        fetch = 3 if 4 * points * weight[..., 0, 0].size < machine.cache // 2 else 10  # of one vector of weights
        return points * (vectors[0] * (channels + 3) * max(tiles, fetch) + 5 * tiles * sum(vectors))

    fitting = [scheme for scheme in (_TWO, _FOUR) if height >= 2 and width >= scheme.results]
    best = min(fitting, key=cost, default=None)
    return best if best and cost(best) < 0.85 * 9 * height * width * channels * vectors[0] else None


def convolve(
    b: Builder,
    x: View,
    weight: np.ndarray,
    bias: np.ndarray | None,
    sink: Sink,
    scheme: Scheme,
    pooling: Pooling | None,
) -> None:
    """x is [N, C, H + 2, W + 2], already padded."""
    lanes, (columns, channels), step = b.machine.lanes, weight.shape[:2], scheme.results
    height, width = (static(size) * (2 if pooling else 1) for size in sink.view.shape[2:])
    across = -(-width // step)
    per_image, points = -(-height // 2) * across, 4 * (step + 2)
    total = sink.view.shape[0] * per_image
    most = per_image if _BLOCK / 2 < per_image <= 1.5 * _BLOCK else _BLOCK
    most = min(most, total) if isinstance(total, int) else most

    moved = np.einsum("ai,kcij,bj->abkc", _TWO.weights, weight, scheme.weights, optimize=True).astype(np.float32)
    panels = pack(
        b, "weight", moved.reshape(points, columns, channels), None, choose_tile(Format(b.machine), most, columns)
    )
    shift = None if bias is None else b.table("bias", np.pad(bias, (0, -columns % lanes)))
    # [point, tile, channel]. The extra cache line keeps the points from sharing one set of the cache.
    pitches = [static(round_up(count, lanes)) for count in (channels, columns)]
    planes = [most * pitch + 16 for pitch in pitches]
    inputs, products = b.scratch("inputs", points * planes[0]), b.scratch("products", points * planes[1])

    def corner(tile: Index) -> tuple[Index, Index, Index]:
        """The image, top and left. A tile that would cross the edge moves back, and repeats some results."""
        number = b.let("place", tile % per_image)
        top, left = minimum(number // across * 2, height - 2), minimum(number % across * step, width - step)
        return b.let("image", tile // per_image), b.let("top", top), b.let("left", left)

    for first, count in blocks(b, total, most, "block"):
        with b.loop(count, "tile") as tile:
            n, top, left = corner(first + tile)
            for ((start, span),) in spans(b, Axis(1, channels)):
                patch = [
                    [b.splat(x.load(b, [n, start, top + i, left + j], span), lanes) for j in range(step + 2)]
                    for i in range(4)
                ]
                for plane, value in enumerate(itertools.chain(*_transform(b, patch, _TWO.inputs, scheme.inputs))):
                    b.store(inputs + (plane * planes[0] + tile * pitches[0] + start), value)

        with b.loop(points, "point") as point:

            def keep(line: Index, row: Index, column: Index, _: Index, sums: list[Value], point: Index = point) -> None:
                b.store(products + (point * planes[1] + row * pitches[1] + column), sums[0])

            rows = Rows(inputs + point * planes[0], [(channels, 1)], (count, pitches[0]))
            multiply(b, rows, replace(panels, pointer=panels.pointer + point * pitches[1] * channels), keep)

        with b.loop(count, "tile") as tile:
            n, top, left = corner(first + tile)
            for ((start, span),) in spans(b, Axis(1, columns)):
                span, at = span._replace(lanes=lanes), products + (tile * pitches[1] + start)
                patch = [
                    [b.load(at + (i * (step + 2) + j) * planes[1], lanes) for j in range(step + 2)] for i in range(4)
                ]
                if shift:  # every result takes the product at the point (1, 1) once
                    patch[1][1] = patch[1][1] + b.load(shift + start, lanes)
                _write(
                    b, _transform(b, patch, _TWO.outputs, scheme.outputs), [n, start, top, left], span, sink, pooling
                )


def _transform(b: Builder, patch: list[list[Value]], down: Line, across: Line) -> list[list[Value]]:
    columns = [down(b, column) for column in zip(*patch, strict=True)]
    return [across(b, row) for row in zip(*columns, strict=True)]


def _write(
    b: Builder, tile: list[list[Value]], at: list[Index], span: Span, sink: Sink, pooling: Pooling | None
) -> None:
    n, channel, top, left = at
    if pooling is None:
        for i, j in itertools.product(range(2), range(len(tile[0]))):
            sink.write(b, [n, channel, top + i, left + j], span, tile[i][j])
        return
    for first in range(0, len(tile[0]), 2):
        window = itertools.product(range(2), range(first, first + 2))
        values = [pooling.before.evaluate(b, [n, channel, top + i, left + j], span, tile[i][j]) for i, j in window]
        pooled = elementwise.combine(b, elementwise.COMBINE[pooling.kind], values)
        sink.write(b, [n, channel, top // 2, left // 2 + first // 2], span, pooled)
