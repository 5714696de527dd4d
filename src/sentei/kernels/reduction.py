"""Sums, maxima and minima of a formula. Over a sliding window, this is also pooling and depthwise convolution."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from sentei.codegen.builder import Builder
from sentei.codegen.index import Index, product, typical
from sentei.codegen.ir import Value
from sentei.kernels import elementwise
from sentei.kernels.formula import Formula, Sink, only_span
from sentei.kernels.identity import identity
from sentei.kernels.loops import Axis, moved, nest, plan_axes, spans, tiles
from sentei.kernels.views import SCALAR, Coordinates, Span

_TOGETHER = 4  # results, or partial results, in flight at once


def reduce(b: Builder, kind: str, dtype: np.dtype, source: Formula, extents: Coordinates, sink: Sink) -> None:
    """The views of `source` have the sink's axes, then `extents`, which are reduced. The first view sets the order."""
    rank = len(sink.view.shape)
    shape = (*sink.view.shape, *extents)
    lead = source.views[0] if source.views else sink.view
    strides = [view.strides for view in source.views]
    kept = plan_axes(shape, [a for a in lead.order if a < rank], strides + sink.strides)
    reduced = plan_axes(shape, [a for a in lead.order if a >= rank] or range(rank, len(shape)), strides)
    reducer = _Reducer(b, kind, dtype, source, reduced)

    def pace(axis: Axis) -> float:
        """Roughly, the loads that one useful vector along this axis takes."""
        step = abs(typical(lead.strides[axis.axis])) if axis.axis < len(lead.strides) else 0
        return (1 if step == 1 else b.machine.lanes) / max(1, min(typical(axis.size), b.machine.lanes))

    origin: list[Index] = [0] * len(shape)
    if reduced and (not kept or pace(reduced[-1]) * 2 < pace(kept[-1])):
        for at in nest(b, kept, origin):
            sink.write(b, at, SCALAR, reducer.along(at))
        return
    for points in _result_tiles(b, kept, origin, long=source.is_long or sink.formula.is_long):
        for (at, span), total in zip(points, reducer.across(points), strict=True):
            sink.write(b, at, span, total)


Points = list[tuple[list[Index], Span]]


def _result_tiles(b: Builder, kept: list[Axis], origin: Coordinates, long: bool) -> Iterator[Points]:
    """Neighbouring vectors of results. Neighbours along a row of an image share their loads and weights."""
    together = 1 if long else _TOGETHER
    if not kept:
        yield [(list(origin), SCALAR)]
    elif len(kept) > 2:
        for at in nest(b, kept[:-2], origin):
            for ((start, span),) in spans(b, kept[-1]):
                for first, length in tiles(b, kept[-2].size, together):
                    yield [(moved(moved(at, span.axis, start), kept[-2].axis, first + i), span) for i in range(length)]
    else:
        for at in nest(b, kept[:-1], origin):
            for group in spans(b, kept[-1], together):
                yield [(moved(at, span.axis, start), span) for start, span in group]


class _Reducer:
    def __init__(self, b: Builder, kind: str, dtype: np.dtype, source: Formula, reduced: list[Axis]) -> None:
        self.b, self.source, self.reduced = b, source, reduced
        self.op = elementwise.COMBINE[kind]
        self.start = b.constant(identity(kind, dtype), dtype)

    def add(self, total: Value | None, at: Coordinates, span: Span) -> Value:
        b, source = self.b, self.source
        if total is not None and self.op == "add" and source.op == "mul":
            return b.fma(source.args[0].evaluate(b, at, span), source.args[1].evaluate(b, at, span), total)
        value = b.splat(source.evaluate(b, at, span), span.lanes)
        return value if total is None else elementwise.apply(b, self.op, total, value)

    def across(self, points: Points) -> list[Value]:
        """One result in each lane. As many inner axes as fit are written out in full."""
        b, looped = self.b, list(self.reduced)
        unrolled: list[Axis] = []
        while looped and isinstance(count := product(a.size for a in [looped[-1], *unrolled]), int):
            if not 0 < count * len(points) * (8 if self.source.is_long else 1) <= b.machine.unroll:
                break
            unrolled.insert(0, looped.pop())
        if not looped:
            return [self.written_out(None, unrolled, at, span) for at, span in points]
        totals = [b.variable("total", b.splat(self.start, span.lanes)) for _, span in points]
        for step in nest(b, looped, [0] * len(points[0][0]), "k"):
            for total, (at, span) in zip(totals, points, strict=True):
                here = [i + k for i, k in zip(at, step, strict=True)]
                b.set(total, self.written_out(b.get(total), unrolled, here, span))
        return [b.get(total) for total in totals]

    def written_out(self, total: Value | None, axes: Sequence[Axis], origin: Coordinates, span: Span) -> Value:
        for steps in itertools.product(*(range(typical(axis.size)) for axis in axes)):
            at = origin
            for axis, step in zip(axes, steps, strict=True):
                at = moved(at, axis.axis, step)
            total = self.add(total, at, span)
        assert total is not None
        return total

    def along(self, origin: Coordinates) -> Value:
        """One result, with the lanes running along the innermost reduced axis."""
        b, inner, lanes = self.b, self.reduced[-1], self.b.machine.lanes
        together = _TOGETHER if typical(inner.size) >= 2 * _TOGETHER * lanes and not self.source.is_long else 1
        totals = [b.variable("total", b.splat(self.start, lanes)) for _ in range(together)]
        for at in nest(b, self.reduced[:-1], origin, "k"):
            for group in spans(b, inner, together):
                for total, (start, span) in zip(totals, group, strict=False):
                    here, span = moved(at, span.axis, start), span._replace(lanes=lanes)
                    if span.count == lanes:
                        b.set(total, self.add(b.get(total), here, span))
                    else:
                        part = only_span(b, self.add(None, here, span), span, self.start.detail)
                        b.set(total, elementwise.apply(b, self.op, b.get(total), part))
        return elementwise.fold(b, self.op, elementwise.combine(b, self.op, [b.get(total) for total in totals]))
