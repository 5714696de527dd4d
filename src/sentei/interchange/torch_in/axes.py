"""Which axes of the inputs to trace as free, and an example on which PyTorch will leave them so."""

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sentei.interchange.free_axes import symbol_name
from sentei.interchange.torch_in.capture import Axis, Capture

WIDE = 5  # torch.export fixes an axis of size 1, so those that may be free are traced at this size


def guess_axes(model: nn.Module, example: Mapping[str, Tensor]) -> set[Axis]:
    """Every axis that might be a batch or a length. Tracing then shows which of them the model fixes."""
    recurrent = any(isinstance(module, nn.RNNBase | nn.RNNCellBase) for module in model.modules())
    return {(name, i) for name, x in example.items() for i in range(x.dim()) if i == 0 or x.dim() < 4 or recurrent}


def widened(example: Mapping[str, Tensor], axes: Collection[Axis]) -> dict[str, Tensor]:
    return {
        name: x.repeat([WIDE if (name, i) in axes else 1 for i in range(x.dim())]) if x.dim() else x
        for name, x in example.items()
    }


def widest(example: Mapping[str, Tensor], free: Collection[Axis], runs: Callable[[Any], bool]) -> set[Axis]:
    """The largest set of free axes of size 1 that the model lets grow together."""
    ones = [(name, i) for name, x in example.items() for i in range(x.dim()) if (name, i) in free and x.shape[i] == 1]
    groups = [[axis] for axis in ones]
    if len(ones) > 6:  # too many sets to try: take the axes in one position, of inputs of one rank, together
        kinds = {axis: (example[axis[0]].dim(), axis[1]) for axis in ones}
        groups = [[axis for axis in ones if kinds[axis] == kind] for kind in sorted(set(kinds.values()))[:6]]
    for count in range(len(groups), 0, -1):
        for chosen in itertools.combinations(groups, count):
            axes = set(itertools.chain(*chosen))
            if runs(widened(example, axes)):
                return axes
    return set()


def symbol_at(capture: Capture, axis: Axis) -> Any:
    """PyTorch's symbol, if the axis is free and not worked out from others."""
    size = capture.inputs[axis[0]].shape[axis[1]]
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol else None


def recurrent_roles(capture: Capture) -> dict[Any, str]:
    """The symbols that make up the length and the batch of recurrent layers."""
    roles: dict[Any, str] = {}
    for node in capture.program.graph.find_nodes(op="call_function", target=torch.ops.sentei.recurrent.default):
        for size, role in zip(node.args[0].meta["val"].shape, ("length", "batch"), strict=False):
            if isinstance(size, torch.SymInt):
                roles = dict.fromkeys(size.node.expr.free_symbols, role) | roles
    return roles


def name_symbols(capture: Capture, free: Collection[Axis], named: Mapping[Axis, str]) -> dict[Any, str]:
    """A name for each of PyTorch's symbols that stays free: the user's, or one that tells its role.

    An image keeps its height and width, which gives faster code, unless a recurrent layer runs along one of them.
    """
    roles = recurrent_roles(capture)
    names = {symbol_at(capture, axis): name for axis, name in reversed(list(named.items()))}
    for name, x in capture.inputs.items():
        for i in range(x.dim()):
            symbol = symbol_at(capture, (name, i))
            unnamed = symbol is not None and symbol not in names
            if unnamed and (name, i) in free and (i == 0 or x.dim() < 4 or symbol in roles):
                names[symbol] = symbol_name(roles.get(symbol, "length" if i else "batch"), names.values())
    return names
