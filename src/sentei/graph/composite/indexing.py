"""Slicing, padding, repeating and picking elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from sentei.codegen import index
from sentei.codegen.index import Expr, Index, product
from sentei.errors import SenteiError
from sentei.graph import ops
from sentei.graph.composite.arithmetic import where
from sentei.graph.ir import Graph, Operand, Value
from sentei.graph.operators import INT64
from sentei.graph.ops import Padding, apply

FAR = 2**31 - 1  # exporters write "to the end" as a position at least this large


def is_negative(graph: Graph, position: Index) -> bool:
    """The sign that `position` has for long inputs, which every call must then keep to."""
    negative = index.typical(position, 2**20) < 0
    graph.require(-1 - position if negative else position, f"{position} would change its sign")
    return negative


def _at_most(graph: Graph, a: Index, b: Index) -> Index:
    """min(a, b). It is `a`, with a requirement, unless the example shows that `b` can be the smaller."""
    slack = b - a
    if index.is_non_negative(-slack):
        return b
    known = index.substitute(slack, graph.example)
    if isinstance(known, int) and known < 0:
        return index.minimum(a, b)
    graph.require(slack, f"a slice reaches position {a} on an axis of {b}")
    return a


def python_slice(x: Value, axis: int, start: Index | None, stop: Index | None, step: int = 1) -> Value:
    """x[start:stop:step] on one axis. Where a size is symbolic, a slice that would be cut short fails the call."""
    graph, size = x.graph, x.shape[ops.axis_of(x.rank, axis)]
    if step == 0:
        raise SenteiError("a slice cannot have a step of 0")
    if not (isinstance(size, Expr) or isinstance(start, Expr) or isinstance(stop, Expr)):
        kept = range(size)[start:stop:step]
        return ops.narrow(x, axis, kept.start if kept else 0, len(kept), step)
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def resolve(position: Index | None, default: Index) -> Index:
        if position is None:
            return default
        if isinstance(position, int) and abs(position) >= FAR:
            return high if position > 0 else low
        if is_negative(graph, position):
            return size - _at_most(graph, -position, size - low)
        return _at_most(graph, position, high)

    first = resolve(start, low if step > 0 else high)
    last = resolve(stop, high if step > 0 else low)
    count = index.ceil_div(last - first if step > 0 else first - last, abs(step))
    return ops.narrow(x, axis, first, max(count, 0) if isinstance(count, int) else count, step)


def split(x: Value, axis: int, sizes: Sequence[Index]) -> list[Value]:
    x.graph.require_equal(sum(sizes), x.shape[axis], "the parts of a split must add up to the whole")
    return [ops.narrow(x, axis, sum(sizes[:i]), size) for i, size in enumerate(sizes)]


def stack(parts: Sequence[Value], axis: int) -> Value:
    return ops.concat([ops.unsqueeze(part, axis) for part in parts], axis)


def flip(x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        x = x if x.shape[axis] in (0, 1) else ops.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def roll(x: Value, axis: int, shift: Index) -> Value:
    size = x.shape[axis]
    if isinstance(size, int) and isinstance(shift, int):
        shift %= max(size, 1)
    elif is_negative(x.graph, shift):
        shift = size + shift
    return ops.concat([ops.narrow(x, axis, size - shift, shift), ops.narrow(x, axis, 0, size - shift)], axis)


def _stretch(x: Value, axis: int, count: Index, offset: int) -> Value:
    """Copy along a new axis, before or after `axis`, and merge the two."""
    axis = ops.axis_of(x.rank, axis)
    if count == 1:
        return x
    at = axis + offset
    copies = ops.expand(ops.unsqueeze(x, at), (*x.shape[:at], count, *x.shape[at:]))
    return ops.reshape(copies, (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :]))


def repeat_each(x: Value, axis: int, count: Index) -> Value:
    """a b c becomes a a b b c c."""
    return _stretch(x, axis, count, 1)


def tile(x: Value, counts: Sequence[Index]) -> Value:
    """a b c becomes a b c a b c, along each of the last `len(counts)` axes."""
    x = ops.with_rank(x, len(counts))
    for axis, count in enumerate(counts, x.rank - len(counts)):
        if x.shape[axis] == 1:
            x = ops.expand(x, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
        else:
            x = _stretch(x, axis, count, 0)
    return x


def _borders(x: Value, axis: int, before: Index, after: Index, mode: str) -> list[Value]:
    size = x.shape[axis]
    if mode == "reflect":
        return [ops.narrow(x, axis, before, before, -1), ops.narrow(x, axis, size - 2, after, -1)]
    if mode == "wrap":
        return [ops.narrow(x, axis, size - before, before), ops.narrow(x, axis, 0, after)]
    ends = [(0, before), (size - 1, after)]
    return [ops.expand(ops.narrow(x, axis, at, 1), (*x.shape[:axis], n, *x.shape[axis + 1 :])) for at, n in ends]


def pad(x: Value, padding: Padding, mode: str = "constant", fill: float = 0) -> Value:
    """Pad the last `len(padding)` axes in NumPy's mode "constant", "reflect", "edge" or "wrap". Less than 0 crops."""
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise SenteiError(f"{mode!r} is not a way to pad")
    first = x.rank - len(padding)
    crops = [[-amount if isinstance(amount, int) and amount < 0 else 0 for amount in sides] for sides in padding]
    added = [(before + b, after + a) for (before, after), (b, a) in zip(padding, crops, strict=True)]
    if mode == "constant":
        x = ops.pad(x, added, fill)
    for axis, ((before, after), (start, end)) in enumerate(zip(added, crops, strict=True), first):
        size = x.shape[axis]
        if mode != "constant" and (before, after) != (0, 0):
            if isinstance(size, int) and isinstance(before, int) and isinstance(after, int) and before + after >= size:
                positions = np.pad(np.arange(size), (before, after), mode)  # type: ignore[call-overload]
                x = ops.gather(x, x.graph.constant(positions), axis)
            else:
                left, right = _borders(x, axis, before, after, mode)
                x = ops.concat([left, x, right], axis)
        x = ops.narrow(x, axis, start, x.shape[axis] - start - end)
    return x


def positions_along(graph: Graph, shape: Sequence[Index], axis: int) -> Value:
    """Each element's position on one axis, shaped to broadcast against `shape`."""
    axis = ops.axis_of(len(shape), axis)
    return ops.reshape(ops.iota(graph, shape[axis]), (shape[axis],) + (1,) * (len(shape) - 1 - axis))


def _inside(indices: Value, size: Index, wrap: bool) -> Value:
    indices = ops.cast(indices, INT64)
    if wrap:
        indices = where(apply("less", indices, 0), indices + size, indices)
    ok = apply("and", apply("less_equal", 0, indices), apply("less", indices, size))
    return ops.check(indices, ok, f"an index is out of range for an axis of size {size}")


def pick(x: Value, indices: Sequence[Value], axis: int = 0, *, wrap: bool = True) -> Value:
    """x[..., i, j, ...] with index tensors for neighbouring axes from `axis`. They broadcast, as in NumPy."""
    end = axis + len(indices)
    sizes = x.shape[axis:end]
    parts = [_inside(each, sizes[i], wrap) * product(sizes[i + 1 :]) for i, each in enumerate(indices)]
    merged = ops.reshape(x, (*x.shape[:axis], product(sizes), *x.shape[end:]))
    return x.graph.add("gather", merged, reduce(Value.__add__, parts), axis=axis)


def take_along_axis(x: Value, indices: Value, axis: int, *, wrap: bool = True) -> Value:
    """`torch.gather` and ONNX's GatherElements: the result has the shape of `indices`."""
    axis = ops.axis_of(x.rank, axis)
    return pick(
        x, [indices if i == axis else positions_along(x.graph, indices.shape, i) for i in range(x.rank)], wrap=wrap
    )


def scatter(x: Value, indices: Value, updates: Value, axis: int, kind: str = "set", *, wrap: bool = False) -> Value:
    """A copy of `x` with `updates` at the places on `axis` that `indices` names. The three broadcast."""
    axis = ops.axis_of(x.rank, axis)
    if indices.node.op == "expand" and indices.node.inputs[0].shape[axis] == indices.shape[axis]:
        indices = indices.node.inputs[0]  # then each is checked once, and moves a whole row
    indices, updates = _inside(indices, x.shape[axis], wrap), ops.with_rank(updates, x.rank)
    return x.graph.add("scatter", x, indices, updates, axis=axis, kind=kind)


def scatter_into_corner(x: Value, indices: Value, updates: Value, axis: int, kind: str, *, wrap: bool = False) -> Value:
    """`torch.scatter` and ONNX's ScatterElements, where `indices` may be shorter than `x` on the other axes."""
    axis = ops.axis_of(x.rank, axis)
    margins = [(0, 0 if i == axis else size - indices.shape[i]) for i, size in enumerate(x.shape)]
    if all(after == 0 for _, after in margins):
        return scatter(x, indices, updates, axis, kind, wrap=wrap)
    # The missing indices point to a spare place in front of the axis.
    spare = ops.pad(x, [(int(i == axis), 0) for i in range(x.rank)])
    places = ops.pad(_inside(indices, x.shape[axis], wrap) + 1, margins)
    y = scatter(spare, places, ops.pad(ops.expand(updates, indices.shape), margins), axis, kind)
    return ops.narrow(y, axis, 1, x.shape[axis])


def frames(x: Value, axis: int, length: Index, step: int) -> Value:
    """Windows along one axis, which becomes [windows, length]."""
    axis = ops.axis_of(x.rank, axis)
    x.graph.require(x.shape[axis] - length, f"a window of {length} does not fit a size of {x.shape[axis]}")
    count = (x.shape[axis] - length) // step + 1
    if length == step:
        whole = ops.narrow(x, axis, 0, count * step)
        return ops.reshape(whole, (*x.shape[:axis], count, length, *x.shape[axis + 1 :]))
    positions = ops.unsqueeze(ops.iota(x.graph, count) * step, 1) + ops.iota(x.graph, length)
    return x.graph.add("gather", x, positions, axis=axis)


def triangle(graph: Graph, rows: Index, columns: Index, diagonal: Operand = 0, *, upper: bool = False) -> Value:
    """bool[rows, columns], true on the given diagonal and below it, or above it."""
    edge, column = ops.unsqueeze(ops.iota(graph, rows), 1) + diagonal, ops.iota(graph, columns)
    return apply("less_equal", edge, column) if upper else apply("less_equal", column, edge)


def one_hot(indices: Value, classes: Index, *, wrap: bool = False) -> Value:
    """bool[..., classes]. An index out of range fails the call."""
    return apply("equal", ops.unsqueeze(_inside(indices, classes, wrap), -1), ops.iota(indices.graph, classes))
