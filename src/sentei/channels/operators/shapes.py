"""Operators that reorder axes, or join and split tensors."""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from sentei.channels.operators.layers import set_argument
from sentei.channels.operators.table import rule
from sentei.channels.shadows import Axes, Axis, Call, NoRuleError


@rule("permute transpose swapaxes swapdims movedim moveaxis t T mT H mH")
def permute(call: Call) -> None:
    """The operator itself shows where each axis goes, on an empty tensor whose lengths number its axes."""
    x = call.input
    numbered = torch.empty(list(range(x.dim())))
    args, kwargs = tree_map(lambda leaf: numbered if leaf is x else leaf, (call.args, call.kwargs))
    axes = call.axes(x)
    call.put(call.result, [axes[dim] for dim in call.func(*args, **kwargs).shape], fill=call.shadow(x).fill)


@rule("cat concat concatenate hstack vstack")
def concatenate(call: Call) -> None:
    rank = call.result.dim()
    parts = [tensor for tensor in call.arg(0, "tensors") if tensor.shape != (0,)]
    if not parts or any(part.dim() != rank for part in parts):
        raise NoRuleError
    dim = {"hstack": int(rank > 1), "vstack": 0}.get(call.name, call.arg(1, "dim", 0)) % rank
    axes: Axes = []
    for index, pieces in enumerate(zip(*map(call.axes, parts), strict=True)):
        if index != dim:
            axes.append(call.agree(pieces))
        elif any(piece and call.labels.any_free(piece.labels) for piece in pieces):
            filled = [piece or call.fixed(part.shape[dim]) for piece, part in zip(pieces, parts, strict=True)]
            axes.append(Axis(np.concatenate([p.labels for p in filled]), np.concatenate([p.values for p in filled])))
        else:
            axes.append(None)
    call.put(call.result, axes)


@rule("stack")
def stack(call: Call) -> None:
    axes = [call.agree(pieces) for pieces in zip(*map(call.axes, call.arg(0, "tensors")), strict=True)]
    axes.insert(call.arg(1, "dim", 0) % call.result.dim(), None)
    call.put(call.result, axes)


@rule("unbind select")
def unbind(call: Call) -> None:
    axes = call.axes(call.input)
    call.pin(axes.pop(call.arg(1, "dim", 0)))
    for result in [call.result] if isinstance(call.result, Tensor) else call.result:
        call.put(result, axes)


@rule("chunk split split_with_sizes tensor_split")
def split(call: Call) -> None:
    """Pieces that are asked for as equals stay equal. Pieces with listed sizes shrink separately."""
    axes, dim = call.axes(call.input), call.arg(2, "dim", 0)
    whole, lengths = axes[dim], [result.shape[dim] for result in call.result]
    pieces: Axes = [None] * len(lengths)
    if whole is not None:
        bounds = itertools.pairwise([0, *itertools.accumulate(lengths)])
        parts = [whole.take(slice(start, stop)) for start, stop in bounds]
        _keep_splitting(call, whole, parts)
        pieces = list(parts)
    for result, piece in zip(call.result, pieces, strict=True):
        axes[dim] = piece
        call.put(result, axes)


def _keep_splitting(call: Call, whole: Axis, parts: list[Axis]) -> None:
    slot = 1 if len(call.args) > 1 else next(name for name in call.kwargs if name != "dim")
    how = call.args[1] if isinstance(slot, int) else call.kwargs[slot]
    takes_sizes = call.name.startswith("split")
    if isinstance(how, int) and len({len(part.labels) for part in parts}) == 1:
        call.join(parts)
        if takes_sizes:
            call.step.repair = lambda args, kwargs, count: set_argument(args, kwargs, slot, count(parts[0].labels))
    elif takes_sizes and not isinstance(how, int):
        call.step.repair = lambda args, kwargs, count: set_argument(
            args, kwargs, slot, [count(p.labels) for p in parts]
        )
    else:
        call.pin(whole, f"{call.place} splits it into unequal pieces")
