"""Constants, shapes, and the operators that only move elements."""

import math
from typing import Any, Literal

import numpy as np

from sentei.codegen import index
from sentei.codegen.index import Index, product
from sentei.errors import SenteiError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.operators import FLOAT, broadcast
from sentei.graph.ops import apply
from sentei.interchange.onnx_in.file import dtype_of
from sentei.interchange.onnx_in.table import Indices, Ints, Scope, Tensor, constant, held, held_dtype, operator, tagged

_FAR = 10**9 - 1  # exporters write "to the end" as this or more


@operator("Constant")
def constant_node(
    scope: Scope,
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    forms: list[tuple[Any, Any]] = [(value, None), (sparse_value, None), (value_float, FLOAT), (value_floats, FLOAT)]
    forms += [(value_int, np.int64), (value_ints, np.int64)]
    (array,) = (np.asarray(given, dtype) for given, dtype in forms if given is not None)
    return constant(scope.graph, array)


@operator("ConstantOfShape")
def constant_of_shape(scope: Scope, shape: Indices, *, value: np.ndarray | None = None) -> Tensor:
    fill = constant(scope.graph, np.zeros((), FLOAT) if value is None else value.reshape(()))
    return tagged(ops.expand(held(fill), shape), fill.dtype)


@operator("Shape")
def shape_of(scope: Scope, x: Tensor, *, start: int = 0, end: int | None = None) -> Value:
    sizes = list(held(x).shape[start:end])
    return scope.sizes.tensor(sizes, (len(sizes),))


@operator("Size")
def size_of(scope: Scope, x: Tensor) -> Value:
    return scope.sizes.tensor([product(held(x).shape)], ())


@operator("Range")
def range_of(scope: Scope, start: Value, limit: Value, delta: Value, *, stash_type: Literal[1] = 1) -> Value:
    start, limit, delta = (ops.reshape(x, ()) for x in (start, limit, delta))
    step = scope.sizes.array(delta, "a step").item()
    if step == 0:
        raise SenteiError("its step is 0")
    count: Index
    if start.dtype != FLOAT:
        (distance,) = scope.sizes.read(limit - start if step > 0 else start - limit, "a length")
        count = index.ceil_div(distance, abs(step))
    else:
        (count,) = scope.sizes.read(ops.cast(composite.ceil((limit - start) / delta), np.int64), "a length")
    count = count if scope.sizes.holds(count, "a range may be empty", default=True) else 0
    y = ops.cast(ops.iota(scope.graph, count), start.dtype)
    y = y if step == 1 else y * delta
    return y if composite.uniform(start) == 0 else y + start


@operator("EyeLike")
def eye_like(scope: Scope, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = (ops.iota(scope.graph, size) for size in held(x).shape)
    kind = dtype_of(dtype) if dtype else x.dtype
    return tagged(ops.cast(apply("equal", ops.unsqueeze(rows, 1) + k, columns), held_dtype(kind)), kind)


@operator("Reshape", moves=True)
def reshape(x: Value, shape: Indices, *, allowzero: int = 0) -> Value:
    if shape.count(-1) > 1:
        raise SenteiError(f"only one size of {shape} can be -1")
    return ops.reshape(x, [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


@operator("Flatten", moves=True)
def flatten(x: Value, *, axis: int = 1) -> Value:
    split = axis if axis == x.rank else ops.axis_of(x.rank, axis)
    return ops.reshape(x, (product(x.shape[:split]), product(x.shape[split:])))


@operator("Squeeze", moves=True)
def squeeze(scope: Scope, x: Value, axes: Ints | None = None) -> Value:
    if axes is None:
        reason = "every axis of size 1 is dropped"
        free = [axis for axis, size in enumerate(x.shape) if not isinstance(size, int)]
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
        axes += [axis for axis in free if not scope.sizes.holds(x.shape[axis] - 2, reason)]
    for axis in axes:
        scope.graph.require_equal(x.shape[ops.axis_of(x.rank, axis)], 1, "only an axis of size 1 can be dropped")
    return ops.squeeze(x, axes)


@operator("Unsqueeze", moves=True)
def unsqueeze(x: Value, axes: Ints) -> Value:
    shape = list(x.shape)
    for axis in sorted(ops.axis_of(x.rank + len(axes), axis) for axis in axes):
        shape.insert(axis, 1)
    return ops.reshape(x, shape)


@operator("Transpose", moves=True)
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return ops.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Expand", moves=True)
def expand(x: Value, shape: Indices) -> Value:
    return ops.expand(x, broadcast(x.graph, x.shape, tuple(shape)))


@operator("Tile", moves=True)
def tile(x: Value, repeats: Indices) -> Value:
    return composite.tile(x, repeats)


@operator("Concat", moves=True)
def concat(*parts: Value, axis: int) -> Value:
    return ops.concat(parts, axis)


@operator("Slice", moves=True)
def slice_of(x: Value, starts: Indices, ends: Indices, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    axes, steps = list(range(len(starts))) if axes is None else axes, steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[ops.axis_of(x.rank, axis)]
        if step < 0 and isinstance(start, int) and isinstance(size, int) and start < -size:
            start = 0  # where Python would give nothing
        if step > 0 and isinstance(end, int) and not isinstance(size, int):
            if end >= _FAR:
                end = size
            elif end > 1 and not x.graph.example:  # nothing says whether the input is longer
                end = index.minimum(end, size)
        x = composite.python_slice(x, axis, start, end, step)
    return x


@operator("Split", moves=True)
def split(
    scope: Scope, x: Value, split: Indices | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> tuple[Value, ...]:
    axis = ops.axis_of(x.rank, axis)
    if not split:
        if num_outputs not in (None, scope.outputs):
            raise SenteiError(f"it has {scope.outputs} outputs, but num_outputs is {num_outputs}")
        part = index.ceil_div(x.shape[axis], scope.outputs)
        split = [part] * (scope.outputs - 1) + [x.shape[axis] - part * (scope.outputs - 1)]
    return tuple(composite.split(x, axis, split))


@operator("Pad", moves=True)
def pad(
    x: Value,
    pads: Indices,
    value: np.ndarray | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    axes = list(range(x.rank)) if axes is None else axes
    padding: list[tuple[Index, Index]] = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        padding[ops.axis_of(x.rank, axis)] = (before, after)
    if mode != "constant":  # what is cropped is not reflected
        crops = [[min(amount, 0) if isinstance(amount, int) else 0 for amount in sides] for sides in padding]
        x = composite.pad(x, [(start, end) for start, end in crops])
        padding = [(before - start, after - end) for (before, after), (start, end) in zip(padding, crops, strict=True)]
    return composite.pad(x, padding, mode, value.item() if value is not None and value.size else 0)


@operator("Gather", moves=True)
def gather(scope: Scope, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = ops.axis_of(x.rank, axis)
    if product(indices.shape) == 1 and scope.sizes.entries(indices) is not None:
        (position,) = scope.sizes.read(indices, "an index")
        if not isinstance(position, int) and composite.is_negative(scope.graph, position):
            position = position + x.shape[axis]
        y = ops.select(x, axis, position)
        return ops.reshape(y, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return ops.gather(x, indices, axis)


@operator("GatherElements", moves=True)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return composite.take_along_axis(x, indices, axis)


def _coordinates(indices: Value) -> list[Value]:
    return [ops.select(indices, -1, i) for i in range(index.static(indices.shape[-1]))]


@operator("GatherND", moves=True)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batch = [composite.positions_along(x.graph, indices.shape[:-1], axis) for axis in range(batch_dims)]
    return composite.pick(x, batch + _coordinates(indices))


@operator("ScatterND", moves=True)
def scatter_nd(
    scope: Scope, x: Value, indices: np.ndarray, updates: Value, *, reduction: Literal["none"] = "none"
) -> Value:
    """With known indices, a scatter is a gather from the old rows and the new."""
    depth = indices.shape[-1]
    grid = [scope.sizes.fixed(size, "a scatter needs a fixed size") for size in x.shape[:depth]]
    count, rest = math.prod(grid), x.shape[depth:]
    rows = ops.concat([ops.reshape(x, (count, *rest)), ops.reshape(updates, (math.prod(indices.shape[:-1]), *rest))], 0)
    source = np.arange(count).reshape(grid)
    source[tuple(indices.reshape(-1, depth).T)] = np.arange(count, index.static(rows.shape[0]))
    return ops.gather(rows, scope.graph.constant(source), 0)


@operator("ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Literal["none", "add", "max", "min"] = "none"
) -> Value:
    kind = {"none": "set", "add": "sum"}.get(reduction, reduction)
    return composite.scatter_into_corner(x, indices, updates, axis, kind, wrap=True)


@operator("ReverseSequence", moves=True)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0) -> Value:
    step, row = (composite.positions_along(x.graph, x.shape[:2], axis) for axis in (time_axis, batch_axis))
    lengths = ops.reshape(lengths, row.shape)
    source = composite.where(apply("less", step, lengths), lengths - 1 - step, step)
    return composite.pick(x, [row, source] if time_axis else [source, row], wrap=False)


@operator("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    kept = composite.triangle(
        x.graph, x.shape[-2], x.shape[-1], 0 if k is None else ops.reshape(k, ()), upper=bool(upper)
    )
    return composite.where(kept, x, 0)


@operator("OneHot")
def one_hot(scope: Scope, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (classes,) = scope.sizes.read(ops.cast(depth, np.int64), "a depth")
    indices = ops.unsqueeze(ops.cast(indices, np.int64), axis)
    indices = composite.where(apply("less", indices, 0), indices + classes, indices)
    labels = ops.move_axis(ops.with_rank(ops.iota(scope.graph, classes), indices.rank), -1, axis)
    return composite.where(apply("equal", indices, labels), ops.select(values, 0, 1), ops.select(values, 0, 0))


@operator("DepthToSpace", moves=True)
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    return composite.depth_to_space(x, blocksize, channels_first=mode == "CRD")


@operator("SpaceToDepth", moves=True)
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    return composite.space_to_depth(x, blocksize, channels_first=mode == "CRD")
