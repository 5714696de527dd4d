"""Reductions, softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sentei.codegen.index import Index, product
from sentei.graph import ops
from sentei.graph.composite.arithmetic import is_inf, power, rsqrt, truth, where
from sentei.graph.composite.indexing import flip
from sentei.graph.ir import Value
from sentei.graph.operators import FLOAT, INT32
from sentei.graph.ops import apply
from sentei.kernels.activations import Activation
from sentei.kernels.cell import Cell


def _count(x: Value, axes: Sequence[int]) -> Index:
    return product(x.shape[axis] for axis in {ops.axis_of(x.rank, axis) for axis in axes})


def _over(total: Value, count: Index | float) -> Value:
    if isinstance(count, int | float) and count > 0 and total.dtype == FLOAT:
        return total if count == 1 else total * (1 / count)
    return total / count


def mean(x: Value, axes: Sequence[int], *, keep: bool = False) -> Value:
    return _over(ops.reduce(x, "sum", axes, keep=keep), _count(x, axes))


def variance(x: Value, axes: Sequence[int], *, correction: int = 0, keep: bool = False) -> Value:
    centred = x - mean(x, axes, keep=True)
    return _over(ops.reduce(centred * centred, "sum", axes, keep=keep), _count(x, axes) - correction)


def any_of(x: Value, axes: Sequence[int], *, keep: bool = False) -> Value:
    return truth(ops.reduce(ops.cast(truth(x), INT32), "sum", axes, keep=keep))


def all_of(x: Value, axes: Sequence[int], *, keep: bool = False) -> Value:
    return apply("not", any_of(apply("not", truth(x)), axes, keep=keep))


def prod(x: Value, axes: Sequence[int], *, keep: bool = False) -> Value:
    """By halving along an axis of known size, and through logarithms along any other."""
    for axis in {ops.axis_of(x.rank, axis) for axis in axes}:
        while isinstance(size := x.shape[axis], int) and size > 1:
            half = size // 2
            pairs = ops.narrow(x, axis, 0, half) * ops.narrow(x, axis, half, half)
            x = ops.concat([pairs, ops.narrow(x, axis, 2 * half, size % 2)], axis)
        if x.shape[axis] != 1:
            logs = ops.reduce(apply("log", apply("abs", ops.cast(x, FLOAT))), "sum", [axis], keep=True)
            negatives = ops.reduce(ops.cast(apply("less", x, 0), INT32), "sum", [axis], keep=True)
            y = apply("exp", logs) * ops.cast(1 - (negatives - negatives / 2 * 2) * 2, FLOAT)
            x = y if x.dtype == FLOAT else ops.cast(apply("round", y), x.dtype)
    return x if keep else ops.squeeze(x, axes)


def vector_norm(x: Value, order: float, axes: Sequence[int], *, keep: bool = False) -> Value:
    if math.isinf(order):
        return ops.reduce(apply("abs", x), "max" if order > 0 else "min", axes, keep=keep)
    if order == 0:
        return ops.reduce(ops.cast(truth(x), x.dtype), "sum", axes, keep=keep)
    total = ops.reduce(power(x if order == 2 else apply("abs", x), order), "sum", axes, keep=keep)
    return power(total, 1 / order)


def log_sum_exp(x: Value, axes: Sequence[int], *, keep: bool = False) -> Value:
    peak = ops.reduce(x, "max", axes, keep=True)
    peak = where(is_inf(peak), 0.0, peak)
    y = apply("log", ops.reduce(apply("exp", x - peak), "sum", axes, keep=True)) + peak
    return y if keep else ops.squeeze(y, axes)


def softmax(x: Value, axis: int) -> Value:
    e = apply("exp", x - ops.reduce(x, "max", [axis], keep=True))
    return e * (1.0 / ops.reduce(e, "sum", [axis], keep=True))


def log_softmax(x: Value, axis: int) -> Value:
    shifted = x - ops.reduce(x, "max", [axis], keep=True)
    return shifted - apply("log", ops.reduce(apply("exp", shifted), "sum", [axis], keep=True))


def scale_and_shift(x: Value, scale: Value | None, shift: Value | None) -> Value:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def per_channel(values: Value, rank: int) -> Value:
    """[C] shaped to broadcast along axis 1 of a tensor of `rank` axes."""
    return ops.reshape(values, (-1,) + (1,) * (rank - 2))


def layer_norm(x: Value, axes: Sequence[int], scale: Value | None, shift: Value | None, eps: float) -> Value:
    """`scale` and `shift` broadcast as in NumPy."""
    return scale_and_shift(rms_norm(x - mean(x, axes, keep=True), axes, None, eps), scale, shift)


def rms_norm(x: Value, axes: Sequence[int], scale: Value | None, eps: float) -> Value:
    return scale_and_shift(x * rsqrt(mean(x * x, axes, keep=True) + eps), scale, None)


def batch_norm(x: Value, centre: Value, spread: Value, scale: Value | None, shift: Value | None, eps: float) -> Value:
    """x [N, C, ...] with the stored mean and variance; the rest are [C]."""
    factor = scale_and_shift(rsqrt(spread + eps), scale, None)
    offset = scale_and_shift(-centre, factor, shift)
    return x * per_channel(factor, x.rank) + per_channel(offset, x.rank)


def group_norm(x: Value, groups: Index, scale: Value | None, shift: Value | None, eps: float) -> Value:
    """x [N, C, ...], with `scale` and `shift` [C]. One group for each channel is instance norm."""
    grouped = ops.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    y = ops.reshape(layer_norm(grouped, range(2, grouped.rank), None, None, eps), x.shape)
    return scale_and_shift(y, *(None if each is None else per_channel(each, x.rank) for each in (scale, shift)))


def cumsum(x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Value:
    graph, size = x.graph, x.shape[axis]
    x = ops.move_axis(x, axis, 0)
    x = flip(x, [0] if reverse else [])
    if x.dtype == FLOAT and not (isinstance(size, int) and size <= 64):
        # A long axis may be time. As a recurrent layer of one unit, the sum can be streamed.
        one = np.ones((1, 1), FLOAT)
        cell = Cell("rnn", one, one, np.zeros(1, FLOAT), candidate=Activation("identity"))
        y = ops.reshape(ops.recurrent(ops.reshape(x, (size, product(x.shape[1:]), 1)), cell)[0], x.shape)
    else:
        y = graph.add("cumsum", x, axis=0)
    y = flip(y, [0] if reverse else [])
    if exclusive:
        y = ops.narrow(ops.pad(y, [(1, 1)] + [(0, 0)] * (x.rank - 1)), 0, 2 if reverse else 0, size)
    return ops.move_axis(y, 0, axis)
