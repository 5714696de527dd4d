"""Linear layers, convolutions and matrix products, each as a way of reading its input as rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sentei.codegen.builder import Builder
from sentei.codegen.index import Index, round_up
from sentei.codegen.ir import Value
from sentei.kernels import elementwise
from sentei.kernels.formats import Format, format_for
from sentei.kernels.formula import RESULT, Formula, Sink
from sentei.kernels.loops import Axis, moved, nest, plan_axes, spans
from sentei.kernels.product import Panels, Rows, Write, choose_tile, multiply, pack
from sentei.kernels.views import Coordinates, Span, View, merge_runs


@dataclass(frozen=True)
class Pooling:
    """Windows that tile a convolution's result, reduced while the sums are still in registers."""

    kind: str
    kernel: tuple[int, ...]
    before: Formula = RESULT  # applied to each sum first; its views have the convolution's shape


def contract(
    b: Builder,
    x: View,
    weight: np.ndarray,
    bias: np.ndarray | None,
    sink: Sink,
    axis: int,
    groups: int = 1,
    pooling: Pooling | None = None,
) -> None:
    """Multiply by constant weights [columns, *depth], with the columns along `axis` of the result.

    `x` has the result's axes (before pooling), then the depth. Its stride along `axis` goes from group to group.
    """
    shape, rank = sink.view.shape, len(sink.view.shape)
    depth = [a for a in x.order if a >= rank]  # in memory order, so that as many as possible merge
    columns = len(weight) // groups
    matrix = weight.transpose(0, *(a - rank + 1 for a in depth)).reshape(groups, columns, weight[0].size)

    kernel = (1,) * rank if pooling is None else (1, 1, *pooling.kernel)
    corners = list(itertools.product(*map(range, kernel)))
    window = [sum(i * stride for i, stride in zip(corner, x.strides, strict=False)) for corner in corners]
    strides = [stride * k for stride, k in zip(x.strides, kernel, strict=False)]
    before = [
        [s * k for s, k in zip(v.strides, kernel, strict=True)] for v in (pooling.before.views if pooling else [])
    ]
    loops = plan_axes(shape, [a for a in sink.view.order if a != axis], [strides, *sink.strides, *before])
    *outside, outer, inner = [Axis(axis, 1)] * (2 - len(loops)) + loops

    runs = merge_runs([(x.shape[a], x.strides[a]) for a in depth])
    tile = choose_tile(format_for(b.machine, weight.dtype), inner.size, columns, len(window))
    bias = None if bias is None else bias.reshape(groups, columns)
    panels = pack(b, "weight", matrix, bias, tile, runs[-1][0] if len(runs) > 1 else None)  # type: ignore[arg-type]
    padded, packed = round_up(columns, b.machine.lanes), panels.pointer.array.buffer.size // groups  # type: ignore[union-attr]
    compact = sink.formula.is_long or (pooling is not None and pooling.before.is_long)
    for at in nest(b, outside, [0] * rank, "n"):
        with b.loop(groups, "group") as group:
            pointer = x.pointer(b, [i * k for i, k in zip(moved(at, axis, group), kernel, strict=True)])
            rows = Rows(pointer, runs, (inner.size, strides[inner.axis]), (outer.size, strides[outer.axis]), window)
            part = replace(
                panels,
                pointer=panels.pointer + group * packed,
                bias=panels.bias and panels.bias + group * padded,
            )
            write = _writer(b, sink, moved(at, axis, group * columns), (outer.axis, inner.axis, axis), pooling)
            multiply(b, rows, part, write, compact=compact)


def _writer(b: Builder, sink: Sink, origin: Coordinates, axes: Sequence[int], pooling: Pooling | None = None) -> Write:
    """`axes` are those of the outer rows, the inner rows and the columns."""

    def write(line: Index, row: Index, column: Index, count: Index, sums: list[Value]) -> None:
        at, span = origin, Span(axes[2], count, b.machine.lanes)
        for axis, step in zip(axes, (line, row, column), strict=True):
            at = moved(at, axis, step)
        if pooling:
            kernel = (1, 1, *pooling.kernel)
            for n, corner in enumerate(itertools.product(*map(range, kernel))):
                here = [i * k + j for i, k, j in zip(at, kernel, corner, strict=True)]
                sums[n] = pooling.before.evaluate(b, here, span, sums[n])
            sums = [elementwise.combine(b, elementwise.COMBINE[pooling.kind], sums)]
        sink.write(b, at, span, sums[0])

    return write


def matmul(b: Builder, left: View, right: View, sink: Sink) -> None:
    """[..., M, K] times [..., K, N], both known only at run time."""
    *leading, count, columns = sink.view.shape
    product = Matmul(b, right, count, left.shape[-1], columns)
    for at in nest(b, [Axis(*each) for each in enumerate(leading)], [0] * len(leading), "n"):
        product.pack(at)
        product.multiply(left, sink, at)


class Matmul:
    """Each right-hand matrix is packed, and then used for about `count` rows at a time. `at` says which matrix."""

    def __init__(self, b: Builder, right: View, count: Index, depth: Index, columns: Index) -> None:
        self.b, self.right, numbers = b, right, Format(b.machine)
        height, width = choose_tile(numbers, count, columns)
        self.step = width * b.machine.lanes
        packed = b.scratch("packed", depth * round_up(columns, self.step))
        self.panels = Panels(packed, None, depth, columns, height, width, numbers)

    def multiply(self, left: View, sink: Sink, at: Coordinates) -> None:
        b, row = self.b, len(at)
        rows = Rows(
            left.pointer(b, at), [(self.panels.steps, left.strides[-1])], (sink.view.shape[-2], left.strides[-2])
        )
        write = _writer(b, sink, [*at, 0, 0], (row + 1, row, row + 1))
        multiply(b, rows, self.panels, write, compact=sink.formula.is_long)

    def pack(self, at: Coordinates) -> None:
        """A last panel of unknown width is filled up with zeros."""
        b, right, step, lanes, depth = self.b, self.right, self.step, self.b.machine.lanes, self.panels.steps
        whole, rest = self.panels.columns // step, self.panels.columns % step

        def copy(panel: Index, count: Index, pitch: Index) -> None:
            with b.loop(depth, "k") as k:
                row = self.panels.pointer + (panel * step * depth + k * pitch)
                for column in () if isinstance(count, int) else range(0, step, lanes):
                    b.store(row + column, b.constant(0, lanes=lanes))
                # Lanes of unknown number load slowly unless they are neighbours in memory.
                singly = not isinstance(count, int) and right.strides[-1] != 1
                for ((start, span),) in spans(b, Axis(len(at) + 1, count), lanes=1 if singly else lanes):
                    value = right.load(b, [*at, k, panel * step + start], span)
                    b.store(row + start, value if singly else b.splat(value, lanes))

        with b.loop(whole, "panel") as j:
            copy(j, step, step)
        with b.when(rest):
            copy(whole, rest, round_up(rest, lanes) if isinstance(rest, int) else step)
