"""Resizing one axis at a time, and moving pixels between space and channels."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from sentei.codegen.index import Index, exact_quotient, typical
from sentei.errors import UnsupportedError
from sentei.graph import ops
from sentei.graph.composite.arithmetic import ceil, clip, where
from sentei.graph.composite.indexing import repeat_each
from sentei.graph.ir import Value
from sentei.graph.operators import FLOAT, INT64
from sentei.graph.ops import apply

ROUNDINGS = {
    "floor": lambda at: apply("floor", at),
    "ceil": ceil,
    "round_prefer_floor": lambda at: ceil(at - 0.5),
    "round_prefer_ceil": lambda at: apply("floor", at + 0.5),
}


def _cubic_weights(t: Value, a: float) -> list[Value]:
    """Keys' kernel at the four neighbours of a point that lies `t` past the second."""
    near = [(d * (a + 2) - (a + 3)) * d * d + 1.0 for d in (t, 1.0 - t)]
    far = [((d * a - 5 * a) * d + 8 * a) * d - 4 * a for d in (t + 1.0, 2.0 - t)]
    return [far[0], *near, far[1]]


def _channels_last(function: Callable[[Value, int], Value], x: Value, axis: int) -> Value:
    """Convolutions keep channels innermost. With them last here too, whole vectors of them are copied."""
    axis = ops.axis_of(x.rank, axis)
    if axis < 2 or typical(x.shape[1]) < 8:
        return function(x, axis)
    return ops.move_axis(function(ops.move_axis(x, 1, -1), axis - 1), -1, 1)


def sample_axis(
    x: Value,
    axis: int,
    positions: Value,
    mode: str,
    *,
    rounding: str = "floor",
    cubic: float = -0.75,
    exclude_outside: bool = False,
) -> Value:
    """Read one axis at float `positions` [size], by mode "nearest", "linear" or "cubic". The edges extend outwards."""
    return _channels_last(lambda x, axis: _sample(x, axis, positions, mode, rounding, cubic, exclude_outside), x, axis)


def _sample(
    x: Value, axis: int, positions: Value, mode: str, rounding: str, cubic: float, exclude_outside: bool
) -> Value:
    size = x.shape[axis]
    x.graph.require(size - 1, "cannot resize an empty axis")

    def read(whole: Value) -> Value:
        indices = clip(ops.cast(whole, INT64), 0, size - 1)
        if indices.data is not None and isinstance(size, int) and len(indices.data) % size == 0:
            factor = len(indices.data) // size
            if np.array_equal(indices.data, np.arange(size).repeat(factor)):
                return repeat_each(x, axis, factor)
        return x.graph.add("gather", x, indices, axis=axis)

    if mode == "nearest":
        return read(ROUNDINGS[rounding](positions))
    if mode not in ("linear", "cubic"):
        raise UnsupportedError(f"resizing by {mode!r}")
    below = apply("floor", positions)
    t = positions - below
    weights = [1.0 - t, t] if mode == "linear" else _cubic_weights(t, cubic)
    taps = [below + offset for offset in ((0, 1) if mode == "linear" else (-1, 0, 1, 2))]
    if exclude_outside:
        inside = [apply("equal", tap, clip(tap, 0.0, size - 1)) for tap in taps]
        weights = [where(ok, weight, 0.0) for ok, weight in zip(inside, weights, strict=True)]
        total = reduce(Value.__add__, weights)
        weights = [weight / total for weight in weights]
    shape = (-1,) + (1,) * (x.rank - 1 - axis)
    return reduce(Value.__add__, [read(tap) * ops.reshape(w, shape) for tap, w in zip(taps, weights, strict=True)])


def resize_axis(x: Value, axis: int, size: Index, mode: str, coordinates: str, step: float | None = None) -> Value:
    """Resize as PyTorch does. For other conventions, work out the positions and call `sample_axis`.

    `coordinates` is "asymmetric", "half_pixel" or "align_corners". `step` is the distance in the input between
    neighbours of the result, where that is not the ratio of the sizes.
    """
    graph, old = x.graph, x.shape[axis]
    factor = exact_quotient(size, old)
    if isinstance(factor, int) and factor > 0 and step in (None, 1 / factor) and (factor == 1 or mode == "nearest"):
        return _channels_last(partial(repeat_each, count=factor), x, axis)
    i = ops.cast(ops.iota(graph, size), FLOAT)
    if coordinates == "align_corners":
        return sample_axis(x, axis, i * (graph.lift(old - 1, FLOAT) / graph.apply("max", size - 1, 1.0)), mode)
    ratio = graph.lift(old, FLOAT) / size if step is None else step
    if coordinates == "asymmetric":
        return sample_axis(x, axis, i * ratio, mode)
    centres = (i + 0.5) * ratio
    return sample_axis(x, axis, centres if mode == "nearest" else centres - 0.5, mode)


def depth_to_space(x: Value, block: int, *, channels_first: bool = True) -> Value:
    """[N, C b b, H, W] as [N, C, H b, W b]. The channels are [C, b, b], as in PyTorch, or else [b, b, C]."""
    batch, depth, height, width = x.shape
    channels = depth // block**2
    parts = (channels, block, block) if channels_first else (block, block, channels)
    order = (0, 1, 4, 2, 5, 3) if channels_first else (0, 3, 4, 1, 5, 2)
    y = ops.transpose(ops.reshape(x, (batch, *parts, height, width)), order)
    return ops.reshape(y, (batch, channels, height * block, width * block))


def space_to_depth(x: Value, block: int, *, channels_first: bool = True) -> Value:
    """The inverse of `depth_to_space`."""
    batch, channels, height, width = x.shape
    y = ops.reshape(x, (batch, channels, height // block, block, width // block, block))
    y = ops.transpose(y, (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4))
    return ops.reshape(y, (batch, channels * block**2, height // block, width // block))
