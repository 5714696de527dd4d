"""The primitives as importers want them: negative axes, optional padding and state, and no node for a no-op."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sentei.codegen.index import Index, exact_quotient, product
from sentei.errors import SenteiError
from sentei.graph.ir import Graph, Operand, Value
from sentei.graph.operators import FLOAT, INT64, broadcast
from sentei.kernels import activations
from sentei.kernels.cell import Cell
from sentei.kernels.identity import identity

Padding = Sequence[tuple[Index, Index]]  # before and after, for each axis


def apply(op: str, *operands: Operand, **attrs: Any) -> Value:
    """An operator of `ELEMENTWISE`. At least one operand is a value."""
    return next(x for x in operands if isinstance(x, Value)).graph.apply(op, *operands, **attrs)


def activate(x: Value, activation: activations.Activation) -> Value:
    return activations.activate(apply, activation, x)


def cast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else apply("cast", x, dtype=np.dtype(dtype).name)


def check(x: Value, ok: Value, message: str) -> Value:
    """`x`, but a call raises `message` unless `ok` holds everywhere."""
    return apply("check", x, ok, message=f"{x.graph.layer}: {message}" if x.graph.layer else message)


def full(graph: Graph, shape: Sequence[Index], fill: Operand, dtype: Any = FLOAT) -> Value:
    return expand(graph.lift(fill, dtype), shape)


def iota(graph: Graph, size: Index) -> Value:
    """0, 1, ... size - 1, as int64."""
    return graph.add("iota", size=size)


def axis_of(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise SenteiError(f"a tensor of {rank} axes has no axis {axis}")
    return int(axis % rank)


def reshape(x: Value, shape: Sequence[Index]) -> Value:
    """One size may be -1."""
    if -1 in shape:
        total, known = product(x.shape), product(size for size in shape if size != -1)
        rest = exact_quotient(total, known)
        if rest is None:
            rest = total // known if known != 0 else 0
        shape = [rest if size == -1 else size for size in shape]
    if x.node.op == "reshape" and product(x.node.inputs[0].shape) == product(x.shape):
        x = x.node.inputs[0]
    return x if tuple(shape) == x.shape else x.graph.add("reshape", x, shape=tuple(shape))


def unsqueeze(x: Value, axis: int) -> Value:
    axis = axis_of(x.rank + 1, axis)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    dropped = {axis_of(x.rank, axis) for axis in axes}
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def transpose(x: Value, order: Sequence[int]) -> Value:
    order = tuple(axis_of(x.rank, axis) for axis in order)
    if x.node.op == "transpose" and len(order) == x.rank:
        x, order = x.node.inputs[0], tuple(x.node.attrs["order"][axis] for axis in order)
    return x if order == tuple(range(x.rank)) else x.graph.add("transpose", x, order=order)


def move_axis(x: Value, source: int, target: int) -> Value:
    order = list(range(x.rank))
    order.insert(axis_of(x.rank, target), order.pop(axis_of(x.rank, source)))
    return transpose(x, order)


def with_rank(x: Value, rank: int) -> Value:
    """Add leading axes of size 1."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def expand(x: Value, shape: Sequence[Index]) -> Value:
    x = with_rank(x, len(shape))
    return x if tuple(shape) == x.shape else x.graph.add("expand", x, shape=tuple(shape))


def narrow(x: Value, axis: int, start: Index, size: Index, step: int = 1) -> Value:
    """`size` positions of one axis: start, start + step, ... Nothing wraps or clamps; `step` may be negative."""
    axis = axis_of(x.rank, axis)
    if (start, size, step) == (0, x.shape[axis], 1):
        return x
    return x.graph.add("slice", x, axis=axis, start=start, size=size, step=step)


def select(x: Value, axis: int, position: Index) -> Value:
    """One position of an axis, which goes. A negative int counts from the end."""
    axis = axis_of(x.rank, axis)
    start = x.shape[axis] + position if isinstance(position, int) and position < 0 else position
    return squeeze(narrow(x, axis, start, 1), [axis])


def concat(parts: Sequence[Value], axis: int) -> Value:
    axis = axis_of(parts[0].rank, axis)
    parts = [x for x in parts if x.shape[axis : axis + 1] != (0,)] or parts[:1]
    return parts[0] if len(parts) == 1 else parts[0].graph.add("concat", *parts, axis=axis)


def pad(x: Value, padding: Padding, fill: float = 0) -> Value:
    """Surround the last `len(padding)` axes with a constant."""
    padding = [(0, 0)] * (x.rank - len(padding)) + [(before, after) for before, after in padding]
    if x.node.op == "pad" and x.node.attrs["fill"] == fill:
        inner = zip(padding, x.node.attrs["before"], x.node.attrs["after"], strict=True)
        x, padding = x.node.inputs[0], [(before + b, after + a) for (before, after), b, a in inner]
    if all(sides == (0, 0) for sides in padding):
        return x
    before, after = zip(*padding, strict=True)
    return x.graph.add("pad", x, before=before, after=after, fill=fill)


def gather(x: Value, indices: Value, axis: int, *, wrap: bool = True) -> Value:
    """NumPy's `take`. An index out of range fails the call; with `wrap`, negative ones count from the end."""
    axis = axis_of(x.rank, axis)
    size = x.shape[axis]
    if wrap:
        indices = apply("where", apply("less", indices, 0), indices + size, indices)
    inside = apply("and", apply("less_equal", 0, indices), apply("less", indices, size))
    indices = check(indices, inside, f"an index is out of range for an axis of size {size}")
    return x.graph.add("gather", x, indices, axis=axis)


def reduce(x: Value, kind: str, axes: Sequence[int], *, keep: bool = False) -> Value:
    """The "sum", "max" or "min" over `axes`."""
    axes = tuple(sorted({axis_of(x.rank, axis) for axis in axes}))
    y = x if all(x.shape[axis] == 1 for axis in axes) else x.graph.add("reduce", x, kind=kind, axes=axes)
    return y if keep else squeeze(y, axes)


def linear(x: Value, weight: np.ndarray, bias: np.ndarray | None = None) -> Value:
    """x [..., in] and weight [out, in]."""
    return x.graph.add("linear", x, weight=weight, bias=bias)


def matmul(a: Value, b: Value) -> Value:
    """NumPy's `matmul`. A constant matrix on either side makes it a `linear`."""
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), [-1])
    if b.data is not None and b.rank == 2:
        return linear(a, b.data.T)
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), [-2])
    if a.data is not None and a.rank == 2:
        return move_axis(linear(move_axis(b, -2, -1), a.data), -1, -2)
    rank = max(a.rank, b.rank)
    return a.graph.add("matmul", with_rank(a, rank), with_rank(b, rank))


def _window(x: Value, stride: Sequence[int] | None, dilation: Sequence[int] | None) -> dict[str, tuple[int, ...]]:
    ones = (1,) * (x.rank - 2)
    return {"stride": tuple(stride or ones), "dilation": tuple(dilation or ones)}


def conv(
    x: Value,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    stride: Sequence[int] | None = None,
    padding: Padding = (),
    dilation: Sequence[int] | None = None,
    groups: int = 1,
) -> Value:
    """x [N, C, ...] and weight [out, C / groups, ...]."""
    return x.graph.add("conv", pad(x, padding), weight=weight, bias=bias, groups=groups, **_window(x, stride, dilation))


def pool(
    x: Value,
    kind: str,
    kernel: Sequence[int],
    *,
    stride: Sequence[int] | None = None,
    padding: Padding = (),
    dilation: Sequence[int] | None = None,
) -> Value:
    """The "max" or "sum" of each window of x [N, C, ...]. The stride defaults to 1, and padding never counts."""
    padded = pad(x, padding, identity(kind, x.dtype))
    return x.graph.add("pool", padded, kind=kind, kernel=tuple(kernel), **_window(x, stride, dilation))


def recurrent(
    x: Value,
    cell: Cell,
    h: Value | None = None,
    c: Value | None = None,
    *,
    lengths: Value | None = None,
    reverse: bool = False,
) -> tuple[Value, ...]:
    """One direction of one layer over x [T, N, I], from zeros unless h [N, P] and c [N, H] are given.

    Returns every h [T, N, P] and the last h, then for an LSTM the last c and every c. Past its length, a sequence
    keeps its state and gives zeros; in reverse it starts at its own last step.
    """
    if x.rank != 3:
        raise SenteiError(f"a recurrent layer takes [T, N, I], not {list(x.shape)}")
    steps, batch, _ = x.shape
    inputs = [x]
    for state, width in [(h, cell.width), (c, cell.hidden)][: 2 if cell.kind == "lstm" else 1]:
        state = x.graph.constant(0.0) if state is None else state
        inputs.append(expand(state, broadcast(x.graph, state.shape, (batch, width))))
    if lengths is not None:
        lengths = cast(lengths, INT64)
        inside = apply("and", apply("less_equal", 0, lengths), apply("less_equal", lengths, steps))
        inputs.append(check(lengths, inside, "a sequence length is negative, or longer than the input"))
    return x.graph.add_all("recurrent", *inputs, cell=cell, reverse=reverse)
