"""Reading and writing parts of a tensor."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from sentei.codegen.index import Index, product
from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.composite import where
from sentei.graph.ir import Value
from sentei.graph.operators import BOOL
from sentei.graph.ops import apply
from sentei.interchange.torch_in.operators.call import Call, Table, plain


def _from_start(x: Value, axis: int, position: Index) -> Index:
    return x.shape[axis] + position if composite.is_negative(x.graph, position) else position


def _select(x: Value, axis: int, position: Index) -> Value:
    axis, position = ops.axis_of(x.rank, axis), _from_start(x, axis, position)
    if x.node.op == "concat" and x.node.attrs["axis"] == axis:  # h_n[-1] needs no stack of every layer's state
        start: Index = 0
        for part in x.node.inputs:
            if start == position and part.shape[axis] == 1:
                return ops.squeeze(part, [axis])
            start += part.shape[axis]
    return ops.select(x, axis, position)


def _index_tensors(indices: list[Value | None]) -> list[Value | None]:
    """With each constant mask as the positions that it picks."""
    result: list[Value | None] = []
    for each in indices:
        if each is None or each.dtype != BOOL:
            result.append(each)
        elif each.data is None:
            raise UnsupportedError("indexing by a mask, whose result's size depends on the data")
        else:
            result.extend(each.graph.constant(positions) for positions in np.nonzero(each.data))
    return result


def _index(x: Value, indices: list[Value | None]) -> Value:
    given = {axis: each for axis, each in enumerate(_index_tensors(indices)) if each is not None}
    if max(given) - min(given) < len(given):
        return composite.pick(x, list(given.values()), min(given))
    rest = [axis for axis in range(x.rank) if axis not in given]
    return composite.pick(ops.transpose(x, [*given, *rest]), list(given.values()))


def _slice_scatter(call: Call, x: Value, new: Value, axis: int, start: Any, stop: Any, step: int) -> Value:
    axis, new = ops.axis_of(x.rank, axis), call.convert(new)
    if new.shape[axis] in (0, x.shape[axis]):
        return x if new.shape[axis] == 0 else new
    first = x.shape[axis] - composite.python_slice(x, axis, start, None).shape[axis]
    span = (new.shape[axis] - 1) * step + 1
    if step > 1:
        written = apply("equal", composite.fmod(ops.iota(x.graph, span), step), 0)
        written = ops.reshape(written, (span,) + (1,) * (x.rank - 1 - axis))
        new = ops.narrow(composite.repeat_each(new, axis, step), axis, 0, span)
        new = where(written, new, ops.narrow(x, axis, first, span))
    before, after = first, x.shape[axis] - first - span
    padding = [(before, after)] + [(0, 0)] * (x.rank - 1 - axis)
    if isinstance(before, int) and isinstance(after, int):
        return ops.concat([ops.narrow(x, axis, 0, before), new, ops.narrow(x, axis, first + span, after)], axis)
    # Either side may be empty, which a slice may not be.
    written = ops.pad(ops.full(x.graph, (span,) + (1,) * (x.rank - 1 - axis), True, BOOL), padding)
    return where(written, ops.pad(new, padding), x)


def _select_scatter(call: Call, x: Value, new: Value, axis: int, position: Index) -> Value:
    axis = ops.axis_of(x.rank, axis)
    return _slice_scatter(call, x, ops.unsqueeze(new, axis), axis, _from_start(x, axis, position), None, 1)


def _scatter(call: Call, x: Value, axis: int, indices: Value, new: Any, reduce: str | None = None) -> Value:
    new = call.convert(new)
    if reduce not in (None, "add"):
        raise UnsupportedError("scatter with a product")
    for i in range(new.rank):
        new = ops.narrow(new, i, 0, indices.shape[i])
    return composite.scatter_into_corner(x, indices, new, axis, "sum" if reduce else "set")


def _index_put(call: Call, x: Value, indices: list[Any], new: Value, accumulate: bool) -> Value:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    axis, new = min(given), call.convert(new)
    if len(given) == 1 and given[axis].dtype == BOOL and product(new.shape) == 1:
        mask = ops.reshape(given[axis], given[axis].shape + (1,) * (x.rank - axis - given[axis].rank))
        new = ops.reshape(new, ())
        return where(mask, x + new if accumulate else new, x)
    picks = _index_tensors(indices[axis : max(given) + 1])
    if None in picks:
        raise UnsupportedError("writing through index tensors that are not next to each other")
    before, sizes, after = x.shape[:axis], x.shape[axis : axis + len(picks)], x.shape[axis + len(picks) :]
    places = composite.pick(ops.reshape(ops.iota(x.graph, product(sizes)), sizes), picks)  # type: ignore[arg-type]
    count = product(places.shape)
    new = ops.reshape(ops.expand(new, (*before, *places.shape, *after)), (*before, count, *after))
    places = ops.reshape(places, (1,) * len(before) + (count,) + (1,) * len(after))
    flat = ops.reshape(x, (*before, product(sizes), *after))
    return ops.reshape(composite.scatter(flat, places, new, axis, "sum" if accumulate else "set"), x.shape)


def _index_add(call: Call, x: Value, axis: int, indices: Value, new: Value, alpha: Any) -> Value:
    return _index_put(call, x, [None] * ops.axis_of(x.rank, axis) + [indices], new * alpha, True)


def _triangle(upper: bool, x: Value, diagonal: Index) -> Value:
    return where(composite.triangle(x.graph, x.shape[-2], x.shape[-1], diagonal, upper=upper), x, 0)


def _difference(x: Value, times: int, axis: int, before: Value | None, after: Value | None) -> Value:
    x = ops.concat([each for each in (before, x, after) if each is not None], axis)
    for _ in range(times):
        late, early = (ops.narrow(x, axis, start, x.shape[axis] - 1) for start in (1, 0))
        x = composite.not_equal(late, early) if x.dtype == BOOL else late - early
    return x


OPERATORS: Table = {
    "slice": plain(composite.python_slice),
    "select": plain(_select),
    "narrow": plain(lambda x, axis, start, size: ops.narrow(x, axis, _from_start(x, axis, start), size)),
    **dict.fromkeys(("index", "_unsafe_index"), plain(_index)),
    "index_select": plain(lambda x, axis, indices: ops.gather(x, ops.with_rank(indices, 1), axis, wrap=False)),
    "gather": plain(lambda x, axis, indices, sparse_grad: composite.take_along_axis(x, indices, axis, wrap=False)),
    "tril": plain(partial(_triangle, False)),
    "triu": plain(partial(_triangle, True)),
    "diff": plain(_difference),
    "copy": lambda call, x, new: ops.expand(call.convert(new), x.shape),
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "scatter": _scatter,
    "scatter_add": partial(_scatter, reduce="add"),
    "index_put": _index_put,
    "index_add": _index_add,
}
