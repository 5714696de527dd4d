"""Sums and statistics along axes."""

import numpy as np
from torch import Tensor

from sentei.channels.operators.elementwise import elementwise
from sentei.channels.operators.table import rule
from sentei.channels.shadows import Axes, Axis, Call, NoRuleError, unknown, zeros_only

SUMS = "sum nansum any norm linalg_norm linalg_vector_norm"  # a zero adds nothing to these
SELECTIONS = "mean amax amin max min median"  # of a constant, these give that constant
SPREADS = "var std var_mean std_mean"
OTHERS = "logsumexp prod all"


def _reduced(call: Call) -> list[int]:
    rank = call.input.dim()
    dims = call.arg(2 if "norm" in call.name else 1, "dim")
    if dims is None or isinstance(dims, bool) or dims in ((), []):  # var(x, unbiased)
        return list(range(rank))
    return sorted(dim % rank for dim in ([dims] if isinstance(dims, int) else dims))


@rule(f"{SUMS} {SELECTIONS} {SPREADS} {OTHERS}")
def reduction(call: Call) -> None:
    if call.name in ("max", "min") and len(call.tensors) == 2:
        return elementwise(call)
    if "norm" in call.name and call.arg(1, "p", call.kwargs.get("ord")) not in (None, "fro", 1, 2):
        raise NoRuleError
    x = call.input
    if x.dim() == 0:
        return None
    axes, dims = call.axes(x), _reduced(call)
    results = [call.result] if isinstance(call.result, Tensor) else list(call.result)
    for dim in dims:
        if axis := axes[dim]:
            is_sum = call.name in SUMS.split()
            call.combines(axis if is_sum else Axis.of(axis.labels))
            call.mask(x, dim, axis.labels, drop=not is_sum)

    keepdim = results[0].dim() == x.dim()
    for result in results:
        left: Axes = [None if dim in dims else _passed(call, axis) for dim, axis in enumerate(axes)]
        left = [axis for dim, axis in enumerate(left) if keepdim or dim not in dims]
        if result is results[0] or call.name in SPREADS.split():
            call.put(result, left)
        else:  # where the largest was found
            across = [axis.labels for dim in dims if (axis := axes[dim])]
            pin = (across[0], f"{call.place} gives positions along it") if across else None
            call.put(result, [unknown(axis) for axis in left], pin_on_use=pin)
    return None


def _passed(call: Call, axis: Axis | None) -> Axis | None:
    if call.name in SELECTIONS.split():
        return axis
    return unknown(axis) if call.name in OTHERS.split() else zeros_only(axis)


@rule("argmax argmin")
def position(call: Call) -> None:
    axes, dims = call.axes(call.input), _reduced(call)
    for dim in dims:
        call.pin(axes[dim], f"{call.place} gives positions along it")
    keepdim = call.result.dim() == len(axes)
    left = [None if dim in dims else unknown(axis) for dim, axis in enumerate(axes) if keepdim or dim not in dims]
    call.put(call.result, left)


@rule("cosine_similarity")
def cosine_similarity(call: Call) -> None:
    first, second, dim = call.arg(0, "x1"), call.arg(1, "x2"), call.arg(2, "dim", 1)
    if first.dim() != second.dim() or first.shape[dim] != second.shape[dim]:
        raise NoRuleError
    axes = [
        call.agree([call.axes(tensor)[axis] for tensor in (first, second) if tensor.shape[axis] > 1])
        for axis in range(first.dim())
    ]
    if across := axes.pop(dim):
        call.combines(Axis(across.labels, np.where(across.values == 0, 0.0, np.nan)))
        call.mask(first, dim, across.labels)
        call.mask(second, dim, across.labels)
    call.put(call.result, [unknown(axis) for axis in axes])
