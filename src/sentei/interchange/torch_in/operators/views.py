"""Operators that rearrange, join, split or pad."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from sentei.codegen.index import Expr, Index, ceil_div, product
from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.operators import broadcast
from sentei.interchange.torch_in.operators.call import Call, Table, plain, same
from sentei.interchange.torch_in.sizes import fixed

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _view(x: Value, shape: list[Index] | None = None) -> Value:
    if shape is None:
        raise UnsupportedError("viewing a tensor as another dtype")
    return ops.reshape(x, shape)


def _flatten(x: Value, first: int, last: int) -> Value:
    x = ops.with_rank(x, 1)
    first, end = ops.axis_of(x.rank, first), ops.axis_of(x.rank, last) + 1
    return ops.reshape(x, (*x.shape[:first], product(x.shape[first:end]), *x.shape[end:]))


def _unflatten(x: Value, axis: int, sizes: list[Index]) -> Value:
    axis = ops.axis_of(x.rank, axis)
    sizes = [x.shape[axis] // -product(sizes) if size == -1 else size for size in sizes]
    return ops.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def _squeeze(call: Call, x: Value, dim: Any = None) -> Value:
    """A free axis stays even when it is 1, unless it was dropped in the trace."""
    axes = range(x.rank) if dim is None or not x.rank else [dim] if isinstance(dim, int) else dim
    call.squeezed += [size for axis in axes if isinstance(size := x.shape[axis], Expr)]
    if x.rank == call.fake.dim():
        return x
    ones = [axis for axis in axes if x.shape[axis] == 1]
    if len(ones) != x.rank - call.fake.dim():
        fixed([x.shape[axis] for axis in axes], "the model squeezes an axis whose size depends on it")
    return ops.squeeze(x, ones)


def _swap(x: Value, a: int, b: int) -> Value:
    order = list(range(x.rank))
    if order:
        order[a], order[b] = order[b], order[a]
    return ops.transpose(x, order)


def _move(x: Value, sources: Any, targets: Any) -> Value:
    marks = torch.empty(list(range(x.rank)), device="meta")  # each axis has its own number for a size
    return ops.transpose(x, marks.movedim(sources, targets).shape)


def _expand(x: Value, shape: list[Index], implicit: bool = False) -> Value:
    x = ops.with_rank(x, len(shape))
    return ops.expand(x, [have if want == -1 else want for have, want in zip(x.shape, shape, strict=True)])


def _broadcast(tensors: list[Value]) -> list[Value]:
    shape = broadcast(tensors[0].graph, *(x.shape for x in tensors))
    return [ops.expand(x, shape) for x in tensors]


def _meshgrid(tensors: list[Value], indexing: str = "ij") -> list[Value]:
    axes = [1 - i if indexing == "xy" and i < 2 <= len(tensors) else i for i in range(len(tensors))]
    return _broadcast(
        [ops.reshape(x, (-1,) + (1,) * (len(tensors) - 1 - axis)) for x, axis in zip(tensors, axes, strict=True)]
    )


def _cat(call: Call, parts: list[Value], axis: int) -> Value:
    return ops.concat([call.convert(x) for x in parts if x.shape != (0,)] or parts[:1], axis)


def _pieces(x: Value, axis: int, size: Index, count: int) -> list[Value]:
    rest = x.shape[axis] - size * (count - 1)
    x.graph.require(size - rest, "the axis would split into more parts than it did in the example")
    x.graph.require(rest - (count > 1), "the axis would split into fewer parts than it did in the example")
    return composite.split(x, axis, [size] * (count - 1) + [rest])


def _split(call: Call, x: Value, size: Any, axis: int) -> list[Value]:
    return composite.split(x, axis, size) if isinstance(size, list) else _pieces(x, axis, size, len(call.fake))


def _unbind(call: Call, x: Value, axis: int) -> list[Value]:
    count = fixed(x.shape[axis], "the model loops over it in Python")
    return [ops.select(x, axis, i) for i in range(count)]


def _roll(x: Value, shifts: list[Index], axes: list[int]) -> Value:
    if not axes:
        return ops.reshape(_roll(ops.reshape(x, [-1]), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        x = composite.roll(x, axis, shift)
    return x


def _repeat_interleave(x: Value, count: Any = None, axis: int | None = None, output_size: Any = None) -> Value:
    if count is None or isinstance(count, Value):
        raise UnsupportedError("repeat_interleave with a tensor of counts")
    return composite.repeat_each(ops.reshape(x, [-1]) if axis is None else x, axis or 0, count)


def _pad(x: Value, amounts: list[Index], mode: str = "constant", fill: Any = None) -> Value:
    padding = [(amounts[i], amounts[i + 1]) for i in range(len(amounts) - 2, -1, -2)]
    return composite.pad(x, padding, _PAD_MODES[mode], x.dtype.type(fill or 0).item())


def _shuffle(function: Any, x: Value, block: int) -> Value:
    y = function(ops.reshape(x, (product(x.shape[:-3]), *x.shape[-3:])), block)
    return ops.reshape(y, (*x.shape[:-3], *y.shape[1:]))


def _channel_shuffle(x: Value, groups: int) -> Value:
    return ops.reshape(_swap(_unflatten(x, 1, [groups, -1]), 1, 2), x.shape)


def _unfold(x: Value, axis: int, length: Index, step: int) -> Value:
    return ops.move_axis(composite.frames(x, axis, length, step), ops.axis_of(x.rank, axis) + 1, -1)


def _patches(x: Value, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Value:
    """[..., C, H, W] as [..., C kh kw, windows]."""
    y = ops.pad(x, [(amount, amount) for amount in padding])
    for axis, k, d, s in zip((x.rank - 2, x.rank - 1), kernel, dilation, stride, strict=True):
        y = ops.narrow(_unfold(y, axis, d * (k - 1) + 1, s), -1, 0, k, d)
    y = _move(y, [-2, -1], [-4, -3])
    return ops.reshape(y, (*x.shape[:-3], product(y.shape[-5:-2]), product(y.shape[-2:])))


OPERATORS: Table = {
    **dict.fromkeys(("alias", "clone", "contiguous", "detach", "lift_fresh_copy", "positive"), same),
    **dict.fromkeys(("view", "reshape", "_unsafe_view"), plain(_view)),
    **dict.fromkeys(("view_as", "reshape_as"), plain(lambda x, other: ops.reshape(x, other.shape))),
    "flatten": plain(_flatten),
    "unflatten": plain(_unflatten),
    "squeeze": _squeeze,
    "unsqueeze": plain(ops.unsqueeze),
    "permute": plain(ops.transpose),
    **dict.fromkeys(("transpose", "swapaxes", "swapdims"), plain(_swap)),
    **dict.fromkeys(("t", "numpy_T"), plain(lambda x: ops.transpose(x, range(x.rank)[::-1]))),
    "mT": plain(lambda x: _swap(x, -1, -2)),
    **dict.fromkeys(("movedim", "moveaxis"), plain(_move)),
    **dict.fromkeys(("expand", "broadcast_to"), plain(_expand)),
    "expand_as": plain(lambda x, other: ops.expand(x, other.shape)),
    "broadcast_tensors": plain(_broadcast),
    "meshgrid": plain(_meshgrid),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "stack": lambda call, parts, axis: composite.stack([call.convert(x) for x in parts], axis),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    "chunk": lambda call, x, count, axis: _pieces(x, axis, ceil_div(x.shape[axis], count), len(call.fake)),
    "unbind": _unbind,
    "flip": plain(composite.flip),
    "roll": plain(_roll),
    **dict.fromkeys(("repeat", "tile"), plain(composite.tile)),
    "repeat_interleave": plain(_repeat_interleave),
    "pad": plain(_pad),
    "constant_pad_nd": plain(lambda x, amounts, fill: _pad(x, amounts, "constant", fill)),
    "pixel_shuffle": plain(partial(_shuffle, composite.depth_to_space)),
    "pixel_unshuffle": plain(partial(_shuffle, composite.space_to_depth)),
    "channel_shuffle": plain(_channel_shuffle),
    "unfold": plain(_unfold),
    "im2col": plain(_patches),
    "sym_size": plain(lambda x, axis: x.shape[axis]),
    "sym_numel": plain(lambda x: product(x.shape)),
}
