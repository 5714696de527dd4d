"""Two ways to run a model beside its trace: uncut with units masked, and cut with its sizes repaired."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from sentei.channels.changes import Change
from sentei.channels.coupling import Coupling, kept
from sentei.channels.operators.elementwise import python_numbers
from sentei.channels.record import CallKey
from sentei.channels.running import tensors_in
from sentei.channels.sites import SiteFinder, Visit
from sentei.channels.watching import Watcher

SELF_SIZING = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)  # a drop-in may make other calls than these did


class CheckError(Exception):
    """A cut model is not what the trace promised."""


class Selection:
    """A choice of units, as seen from the labels of a trace."""

    def __init__(self, coupling: Coupling, keep: np.ndarray) -> None:
        self.coupling = coupling
        self.stays = kept(coupling.unit_of, keep)  # [labels]
        self._widest = {self._root(state): rows for state, rows in coupling.record.widest}

    def _root(self, labels: np.ndarray) -> int:
        return int(self.coupling.record.labels.roots(labels[:1])[0])

    def count(self, labels: np.ndarray) -> int:
        """The length of an axis after the cut."""
        if self._widest and len(labels) and (rows := self._widest.get(self._root(labels))):
            return max(int(self.stays[row].sum()) for row in rows)
        return int(self.stays[labels].sum())


class Masked(Watcher):
    """Runs the uncut model as if the removed units were gone: no weight reads them, and no statistic counts them."""

    def __init__(self, model: nn.Module, selection: Selection) -> None:
        super().__init__(model)
        self.selection = selection

    def outputs(self) -> list[Tensor]:
        return tensors_in(self.run(self.selection.coupling.inputs, training=False))

    def handle(self, key: CallKey, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        step, stays = self.selection.coupling.record.steps[False].get(key), self.selection.stays
        masks = [mask for mask in step.masks if not stays[mask.labels].all()] if step else []
        if step is None or not masks:
            return func(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        for mask in masks:
            tensor = leaves[mask.leaf]
            indices = _indices(stays[mask.labels] == mask.drop, tensor)
            masked = tensor.index_select(mask.axis, indices) if mask.drop else tensor.index_fill(mask.axis, indices, 0)
            leaves[mask.leaf] = masked
        args, kwargs = tree_unflatten(leaves, structure)
        if step.widen is None:
            return func(*args, **kwargs)
        change = step.repair and step.repair(args, kwargs, self.selection.count)
        result = (change or Change()).run(func, args, kwargs)
        axis, labels = step.widen
        wide = result.new_zeros(*result.shape[:axis], len(labels), *result.shape[axis + 1 :])
        return wide.index_copy_(axis, _indices(stays[labels], result), result)


def _indices(chosen: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(np.flatnonzero(chosen)).to(like.device)


class Replay(Watcher):
    """Runs the cut model, corrects each size that has not followed the cut, and notes where rules must do the same."""

    def __init__(self, model: nn.Module, selection: Selection) -> None:
        super().__init__(model)
        self.selection = selection
        self.visits: list[tuple[Visit, Change | None]] = []

    def outputs(self, training: bool) -> list[Tensor]:
        self._steps = self.selection.coupling.record.steps[training]
        self._sized = {name for (_, name, _), step in self._steps.items() if step.repair}
        self._finder = SiteFinder(self.model)
        return tensors_in(self.run(self.selection.coupling.inputs, training))

    def handle(self, key: CallKey, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        path, name, _ = key
        visit = self._finder.visit(func.__name__) if name in self._sized else None
        step = None if isinstance(self.running[-1][1], SELF_SIZING) else self._steps.get(key)
        place = f"{name} in '{path}'" if path else name
        if step and step.numbers and step.numbers != (numbers := python_numbers(tree_leaves((args, kwargs)))):
            raise CheckError(f"{place} is given a number that depends on a width: {step.numbers} became {numbers}")
        change = step.repair(args, kwargs, self.selection.count) if step and step.repair else None
        if visit is not None:
            self.visits.append((visit, change))
        elif change:
            raise CheckError(f"{place} has a size that no rule can reach")
        return change.run(func, args, kwargs) if change else func(*args, **kwargs)


def compare(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    """Require equal outputs, within a share of each one's largest value."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        raise CheckError("the outputs change shape")
    for ours, theirs in zip(actual, expected, strict=True):
        limit = 0.0
        if theirs.is_floating_point() and theirs.numel():
            # Accelerators multiply float32 in fewer bits by default.
            rounding = 8 * torch.finfo(theirs.dtype).eps if theirs.is_cpu else 5e-3
            largest = float(theirs.nan_to_num(0, 0, 0).abs().max())
            limit = max(tolerance, rounding, 8 * torch.finfo(theirs.dtype).eps) * max(largest, 1e-3)
        if not torch.allclose(ours, theirs, rtol=0, atol=limit, equal_nan=True):
            difference = (ours.double() - theirs.double()).abs().nan_to_num(math.inf).max()
            raise CheckError(f"the outputs change by {difference:.2g}")
