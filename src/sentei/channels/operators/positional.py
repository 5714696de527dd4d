"""Operators that mix or move the positions along some axes, which are pinned, and treat the other axes alike."""

from collections.abc import Callable, Iterable

import numpy as np
from torch import Tensor

from sentei.channels.operators.table import rule
from sentei.channels.shadows import Axes, Axis, Call, NoRuleError, unknown, zeros_only

Passing = Callable[[Axis | None], Axis | None]  # what becomes of the constants


def _unchanged(axis: Axis | None) -> Axis | None:
    return axis


def along(call: Call, dims: Iterable[int], passing: Passing, reason: str | None = None) -> None:
    axes = call.axes(call.input)
    for dim in dims:
        call.pin(axes[dim], reason)
        axes[dim] = None
    results = [call.result] if isinstance(call.result, Tensor) else call.result
    for result in results:  # any second result holds indices
        call.put(result, list(map(passing if result is results[0] else unknown, axes)))


def _last(call: Call) -> range:
    """The axes of an operator whose name ends in "1d", "2d" or "3d"."""
    return range(-int(call.name.removesuffix("_with_indices")[-2]), 0)


def _each_rank(*names: str) -> str:
    return " ".join(name.format(f"{rank}d") for name in names for rank in (1, 2, 3))


@rule(_each_rank("max_pool{}", "max_pool{}_with_indices", "adaptive_avg_pool{}"))
@rule(_each_rank("adaptive_max_pool{}", "adaptive_max_pool{}_with_indices"))
def pool(call: Call) -> None:
    along(call, _last(call), _unchanged)


@rule(_each_rank("avg_pool{}"))
def average_pool(call: Call) -> None:
    plain = not np.any(call.arg(3, "padding", 0)) and call.arg(6, "divisor_override") is None
    along(call, _last(call), _unchanged if plain else zeros_only)


@rule(_each_rank("lp_pool{}"))
def power_pool(call: Call) -> None:
    along(call, _last(call), zeros_only)


@rule(_each_rank("max_unpool{}"))
def unpool(call: Call) -> None:
    for value, index in zip(call.axes(call.input), call.axes(call.arg(1, "indices")), strict=True):
        call.join([value, index])
    along(call, _last(call), zeros_only)


@rule("interpolate")
def interpolate(call: Call) -> None:
    along(call, range(2, call.input.dim()), _unchanged)


@rule("grid_sample")
def grid_sample(call: Call) -> None:
    for axis in call.axes(call.arg(1, "grid")):
        call.pin(axis)
    along(call, [0, *range(2, call.input.dim())], zeros_only)


@rule("pad")
def pad(call: Call) -> None:
    amounts = call.arg(1, "pad")
    dims = [-1 - i for i in range(len(amounts) // 2) if amounts[2 * i] or amounts[2 * i + 1]]
    if not dims or call.arg(2, "mode", "constant") != "constant":
        along(call, dims, _unchanged)
    else:
        along(call, dims, unknown if call.arg(3, "value") else zeros_only)


@rule("softmax log_softmax softmin")
def softmax(call: Call) -> None:
    rank, dim = call.input.dim(), call.arg(1, "dim")
    dim = int(rank not in (0, 1, 3)) if dim is None else dim  # torch's old default
    along(call, [dim], unknown, f"{call.place} runs across it")


@rule("cumsum cumprod cummax cummin diff")
def scan(call: Call) -> None:
    if len(call.tensors) > 1:
        raise NoRuleError
    along(call, [call.arg(2 if call.name == "diff" else 1, "dim", -1)], zeros_only)


@rule("sort topk")
def order(call: Call) -> None:
    along(call, [call.arg(2 if call.name == "topk" else 1, "dim", -1)], _unchanged)


@rule("flip roll")
def reorder(call: Call) -> None:
    dims = call.arg(2 if call.name == "roll" else 1, "dims")
    if dims is None:
        raise NoRuleError
    if isinstance(dims, int):
        dims = call.args[1:] if call.name == "flip" else [dims]
    along(call, dims, _unchanged)


@rule("tril triu")
def triangle(call: Call) -> None:
    along(call, [-2, -1], zeros_only)


@rule("unfold")
def unfold(call: Call) -> None:
    axes = call.axes(call.input)
    if call.func is Tensor.unfold:
        dim = call.arg(1, "dimension")
        call.pin(axes[dim])
        axes[dim] = None
        call.put(call.result, [*axes, None])
        return
    *batch, channels, height, width = axes  # each channel becomes one row for each place in the kernel
    call.pin(height)
    call.pin(width)
    taps = call.result.shape[-2] // call.input.shape[-3]
    rows = channels and channels.take(np.arange(len(channels.labels)).repeat(taps))
    call.put(call.result, [*map(zeros_only, batch), zeros_only(rows), None])


@rule("pixel_shuffle pixel_unshuffle")
def pixel_shuffle(call: Call) -> None:
    *batch, channels, height, width = call.axes(call.input)
    call.pin(height)
    call.pin(width)
    before, after = call.input.shape[-3], call.result.shape[-3]
    if channels is not None and after > before:
        channels = channels.take(np.arange(before).repeat(after // before))
    elif channels is not None:
        channels = call.agree([channels.take(slice(i, None, before // after)) for i in range(before // after)])
    call.put(call.result, [*batch, channels, None, None])


@rule("channel_shuffle")
def channel_shuffle(call: Call) -> None:
    axes, groups = call.axes(call.input), call.arg(1, "groups")
    if channels := axes[1]:
        call.labels.join_along(channels.labels.reshape(groups, -1), 0)
        axes[1] = channels.take(np.arange(len(channels.labels)).reshape(groups, -1).T.ravel())
    call.put(call.result, axes)


@rule("pack_padded_sequence pad_packed_sequence")
def repack(call: Call) -> None:
    """[batch, time, ...] to [rows, ...] and back. Unpacking fills the gaps with a number."""
    packing = call.name == "pack_padded_sequence"
    axes: Axes = call.axes(call.input)
    for axis in axes[: 1 + packing]:
        call.pin(axis)
    if packing:
        call.put(call.result[0], [None, *axes[2:]])
    else:
        passing = unknown if call.arg(3, "padding_value") else zeros_only
        call.put(call.result[0], [None, None, *map(passing, axes[1:])])


@rule("pad_sequence")
def pad_sequence(call: Call) -> None:
    first, *features = zip(*(call.axes(tensor) for tensor in call.tensors), strict=True)
    for axis in first:
        call.pin(axis)
    passing = unknown if call.arg(2, "padding_value") else zeros_only
    call.put(call.result, [None, None, *(passing(call.agree(axes)) for axes in features)])
