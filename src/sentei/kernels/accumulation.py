"""Kernels that must take one axis in order: writes through indices, and running sums."""

from sentei.codegen.builder import Builder
from sentei.kernels import elementwise
from sentei.kernels.loops import Axis, moved, nest, plan_axes
from sentei.kernels.mapping import clamped_index, sweep
from sentei.kernels.views import SCALAR, View


def scatter(b: Builder, y: View, indices: View, updates: View, axis: int, kind: str) -> None:
    """Set `y` to, or combine it with, each update, at the place on `axis` that its index names.

    `indices` has the shape of `updates`, which is that of `y` on the other axes.
    """
    shape = updates.shape
    # Along the last axes that share an index, whole vectors move.
    end = max([axis, *(a for a, stride in enumerate(indices.strides) if stride != 0)]) + 1
    inner = plan_axes(shape, range(end, len(shape)), [y.strides, updates.strides])
    for outer in nest(b, [Axis(a, shape[a]) for a in range(end)], [0] * len(shape)):
        place = clamped_index(b, indices.load(b, outer, SCALAR), y.shape[axis])
        for at, span in sweep(b, inner, outer):
            target, value = [*at[:axis], place, *at[axis + 1 :]], updates.load(b, at, span)
            if kind != "set":
                value = elementwise.apply(b, elementwise.COMBINE[kind], y.load(b, target, span), value)
            y.store(b, target, span, value)


def cumsum(b: Builder, x: View, y: View, axis: int) -> None:
    others = plan_axes(y.shape, [a for a in y.order if a != axis], [x.strides, y.strides])
    origin = [0] * len(y.shape)
    points = sweep(b, others, origin) if y.strides[axis] != 1 else ((at, SCALAR) for at in nest(b, others, origin))
    for at, span in points:
        total = b.variable("total", b.constant(0, y.buffer.dtype, span.lanes))
        with b.loop(y.shape[axis], "k") as k:
            b.set(total, b.get(total) + x.load(b, moved(at, axis, k), span))
            y.store(b, moved(at, axis, k), span, b.get(total))
