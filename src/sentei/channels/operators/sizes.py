"""Operators that are told the sizes of their result, which the user's code may give as plain numbers."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from torch import Tensor

from sentei.channels.changes import Change
from sentei.channels.operators.layers import set_argument
from sentei.channels.operators.table import rule
from sentei.channels.record import Count
from sentei.channels.shadows import Axes, Axis, Call, NoRuleError, labels_of

MOST_FLATTENED = 1 << 22  # new labels for one axis, which bounds the memory of a trace

Wanted = Sequence[np.ndarray | int | None]  # for each entry: as many as stay of these labels, this many, or any


def given_sizes(args: tuple[Any, ...], kwargs: dict[str, Any], position: int) -> list[int]:
    """The size list of a call, whether it is one argument, a keyword, or spelt out one by one."""
    for keyword in ("size", "shape", "sizes", "repeats", "dims"):
        if keyword in kwargs:
            return [int(size) for size in kwargs[keyword]]
    sizes = args[position] if isinstance(args[position], list | tuple) else args[position:]
    return [int(size) for size in sizes]


def expect_sizes(call: Call, position: int, wanted: Wanted) -> None:
    """Have the cut correct the sizes that do not follow it. A ratio also suits an entry such as batch × heads."""

    def repair(args: tuple[Any, ...], kwargs: dict[str, Any], count: Count) -> Change | None:
        sizes, scales = {}, {}
        for axis, (given, entry) in enumerate(zip(given_sizes(args, kwargs, position), wanted, strict=True)):
            size = count(entry) if isinstance(entry, np.ndarray) else entry
            if size is None or given in (-1, size):
                continue
            if given == 0:
                sizes[axis] = size
            else:
                scales[axis] = Fraction(size, given).as_integer_ratio()
        return Change(sizes=sizes, scales=scales) or None

    call.step.repair = repair


@rule("zeros ones empty full rand randn new_zeros new_ones new_empty new_full")
def make(call: Call) -> None:
    fill = {"zeros": 0.0, "ones": 1.0}.get(call.name.removeprefix("new_"), math.nan)
    if call.name.endswith("full") and call.arg(1 + call.name.startswith("new"), "fill_value") == 0:
        fill = 0.0
    axes = [call.fresh(length, fill) if length > 1 else None for length in call.result.shape]
    call.record.made.update({id(axis.labels): axis.labels for axis in axes if axis})
    call.learned = False
    if axes:
        expect_sizes(call, int(call.name.startswith("new")), [labels_of(axis) for axis in axes])
    call.put(call.result, axes, fill=fill)


def _stretched(call: Call, length: int) -> Axis:
    axis = call.fresh(length, call.shadow(call.input).fill)
    call.labels.disfavour(axis.labels)
    return axis


@rule("expand expand_as broadcast_to")
def expand(call: Call) -> None:
    x, shape = call.input, call.result.shape
    extra = len(shape) - x.dim()
    axes: Axes = [*[None] * extra, *call.axes(x)]
    for dim, (before, after) in enumerate(zip((*[1] * extra, *x.shape), shape, strict=True)):
        if before != after:
            axes[dim] = _stretched(call, after)
    if call.name == "expand_as":
        for mine, theirs in zip(axes, call.axes(call.arg(1, "other")), strict=True):
            call.join([mine, theirs])
    else:
        expect_sizes(call, 1, [labels_of(axis) for axis in axes])
    call.learned = call.shadow(x).learned
    call.put(call.result, axes, fill=call.shadow(x).fill)


@rule("repeat tile")
def repeat(call: Call) -> None:
    x, shape = call.input, call.result.shape
    extra = len(shape) - x.dim()
    axes: Axes = [*[None] * extra, *call.axes(x)]
    counts: list[np.ndarray | int | None] = [None] * len(shape)
    for dim, (before, after) in enumerate(zip((*[1] * extra, *x.shape), shape, strict=True)):
        axis = axes[dim]
        if before == 1 < after:
            axes[dim] = stretched = _stretched(call, after)
            counts[dim] = stretched.labels
        elif axis is not None and before != after:
            axes[dim] = axis.take(np.tile(np.arange(before), after // before))
    expect_sizes(call, 1, counts[-len(given_sizes(call.args, call.kwargs, 1)) :])
    call.put(call.result, axes, fill=call.shadow(x).fill)


@rule("repeat_interleave")
def repeat_interleave(call: Call) -> None:
    axes, repeats, dim = call.axes(call.input), call.arg(1, "repeats"), call.arg(2, "dim")
    if dim is None:
        raise NoRuleError
    axis = axes[dim]
    if isinstance(repeats, Tensor):
        for pinned in (axis, *call.axes(repeats)):
            call.pin(pinned)
        axes[dim] = None
    elif axis is not None:
        axes[dim] = axis.take(np.arange(len(axis.labels)).repeat(repeats))
    call.put(call.result, axes)


@rule("view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze")
def reshape(call: Call) -> None:
    x, shape = call.input, call.result.shape
    if x.dtype != call.result.dtype or x.numel() == 0:
        raise NoRuleError
    axes: Axes = [None] * len(shape)
    rows = call.shadow(x).rows
    if rows and call.name.endswith("squeeze") and (shape[0], shape[-1]) == (x.shape[0], x.shape[-1]):
        call.put(call.result, axes, rows=rows)  # a recurrent state gains or loses a batch axis of length 1
        return
    source = call.axes(x)
    for old, new in _blocks(x.shape, shape):
        whole = _merge(call, [source[dim] for dim in old], tuple(x.shape[dim] for dim in old))
        for dim, axis in zip(new, _split(call, whole, tuple(shape[dim] for dim in new)), strict=True):
            axes[dim] = axis
    wanted = [length if axis is None else axis.labels for axis, length in zip(axes, shape, strict=True)]
    if call.name in ("view", "reshape") and shape:
        expect_sizes(call, 1, wanted)
    elif call.name == "unflatten":
        first = call.arg(1, "dim") % x.dim()
        wanted = wanted[first : first + len(shape) - x.dim() + 1]
        expect_sizes(call, 2, wanted)
        free = [size == -1 for size in given_sizes(call.args, call.kwargs, 2)]
        call.attribute("unflattened_size", lambda count: _unflattened(wanted, free, count))
    elif call.name.endswith("_as"):
        for mine, theirs in zip(axes, call.axes(call.arg(1, "other")), strict=True):
            call.join([mine, theirs])
    call.learned = call.shadow(x).learned
    call.put(call.result, axes, fill=call.shadow(x).fill)


def _unflattened(wanted: Sequence[np.ndarray | int], free: list[bool], count: Count) -> tuple[int, ...]:
    sizes = [count(entry) if isinstance(entry, np.ndarray) else entry for entry in wanted]
    return tuple(-1 if is_free else size for size, is_free in zip(sizes, free, strict=True))


def _blocks(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same elements. Axes of length 1 are left out."""
    olds, news = ([dim for dim, length in enumerate(shape) if length > 1] for shape in (old, new))
    blocks = []
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        while difference := math.prod(old[dim] for dim in left) - math.prod(new[dim] for dim in right):
            if difference < 0:
                left.append(olds.pop(0))
            else:
                right.append(news.pop(0))
        blocks.append((left, right))
    return blocks


def _merge(call: Call, factors: Axes, shape: tuple[int, ...]) -> Axis | None:
    """One axis out of several."""
    if len(factors) == 1:
        return factors[0]
    present = {dim: axis for dim, axis in enumerate(factors) if axis and call.labels.any_free(axis.labels)}
    if not present:
        return None
    positions = np.indices(shape, sparse=True)
    spread = [axis.take(np.broadcast_to(positions[dim], shape).ravel()) for dim, axis in present.items()]
    if len(spread) == 1:
        return spread[0]
    if math.prod(shape) > MOST_FLATTENED:
        raise NoRuleError
    whole = Axis(call.labels.fresh(math.prod(shape)), np.fmax.reduce([axis.values for axis in spread]))
    call.labels.flatten(whole.labels, [labels_of(axis) for axis in factors], shape)
    return whole


def _split(call: Call, whole: Axis | None, shape: tuple[int, ...]) -> Axes:
    """Several axes out of one."""
    if whole is None or len(shape) == 1:
        return [whole] * len(shape)
    factors: Axes = []
    for dim, length in enumerate(shape):
        values = np.moveaxis(whole.values.reshape(shape), dim, 0).reshape(length, -1)
        uniform = (values == values[:, :1]).all(1)
        factors.append(Axis(call.labels.fresh(length), np.where(uniform, values[:, 0], np.nan)))
    call.labels.flatten(whole.labels, [labels_of(axis) for axis in factors], shape)
    return factors


@rule("narrow")
def narrow(call: Call) -> None:
    axes, dim = call.axes(call.input), call.arg(1, "dim")
    if axis := axes[dim]:
        start = int(call.arg(2, "start")) % len(axis.labels)
        axes[dim] = part = axis.take(slice(start, start + call.result.shape[dim]))
        slots = {call.slot(2, "start"): axis.labels[:start], call.slot(3, "length"): part.labels}

        def repair(args: tuple[Any, ...], kwargs: dict[str, Any], count: Count) -> Change | None:
            if count(axis.labels) == len(axis.labels):
                return None
            wanted = {slot: count(labels) for slot, labels in slots.items()}
            wrong = {slot: size for slot, size in wanted.items() if set_argument(args, kwargs, slot, size)}
            return Change(arguments=wrong) or None

        call.step.repair = repair
    call.put(call.result, axes)
