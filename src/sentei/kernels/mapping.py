"""Kernels that visit each element of their result once: fused elementwise work, copies, counting and lookups."""

from collections.abc import Iterator, Sequence

from sentei.codegen.builder import INT64, Builder
from sentei.codegen.index import Index
from sentei.codegen.ir import Value
from sentei.kernels.exponential import at_least, at_most
from sentei.kernels.formula import Sink, read
from sentei.kernels.loops import Axis, moved, nest, plan_axes, spans
from sentei.kernels.views import SCALAR, Coordinates, Span, View


def sweep(b: Builder, loops: Sequence[Axis], origin: Coordinates) -> Iterator[tuple[list[Index], Span]]:
    """Every point of the loops, in vectors along the last."""
    for at in nest(b, loops[:-1], origin):
        if not loops:
            yield at, SCALAR
            continue
        for ((start, span),) in spans(b, loops[-1]):
            yield moved(at, span.axis, start), span


def apply(b: Builder, sink: Sink) -> None:
    shape = sink.view.shape
    for at, span in sweep(b, plan_axes(shape, sink.view.order, sink.strides), [0] * len(shape)):
        sink.write(b, at, span)


def copy(b: Builder, source: View, target: View) -> None:
    apply(b, Sink(target, read(source)))


def iota(b: Builder, target: View) -> None:
    for at, span in sweep(b, [Axis(0, target.shape[0])], [0]):
        target.store(b, at, span, b.number(at[0], INT64, span.lanes))


def clamped_index(b: Builder, wanted: Value, size: Index) -> Index:
    return b.let("row", at_most(b, at_least(b, wanted, 0), b.number(size - 1, wanted.dtype)))


def gather(b: Builder, table: View, indices: View, axis: int, sink: Sink) -> None:
    """result[*before, *i, *after] = table[*before, indices[*i], *after], with the index held inside the table."""
    shape, end = sink.view.shape, axis + len(indices.shape)
    spread = (*table.strides[:axis], *(0,) * len(indices.shape), *table.strides[axis + 1 :])
    inner = plan_axes(shape, range(end, len(shape)), [*sink.strides, spread])
    for outer in nest(b, [Axis(a, shape[a]) for a in range(end)], [0] * len(shape)):
        row = clamped_index(b, indices.load(b, outer[axis:end], SCALAR), table.shape[axis])
        for at, span in sweep(b, inner, outer):
            source_span = span._replace(axis=span.axis - len(indices.shape) + 1)
            sink.write(b, at, span, table.load(b, [*at[:axis], row, *at[end:]], source_span))
