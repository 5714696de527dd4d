"""The shadow that follows each tensor through a trace, and the view of one call that an operator's rule works with.

A shadow holds one label for each index of each axis, so it is as small as the tensor's shape is long. It also holds
what the weights prove about the values: which indices select a constant, whatever the input.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from sentei.channels.record import NEGLIGIBLE, Count, DeadTest, Mask, Read, Record, Step


class NoRuleError(Exception):
    """Raised by a rule for a use of its operator that it does not cover."""


@dataclass(frozen=True)
class Axis:
    labels: np.ndarray  # [length]
    values: np.ndarray  # [length]: the number that fills the slice at each index, or NaN where that is not known

    @staticmethod
    def of(labels: np.ndarray, value: float = math.nan) -> Axis:
        return Axis(labels, np.full(len(labels), value))

    def take(self, index: Any) -> Axis:
        return Axis(self.labels[index], self.values[index])


Axes = list[Axis | None]  # None: the axis cannot shrink


def unknown(axis: Axis | None) -> Axis | None:
    """The axis after an operator that keeps no constant."""
    return axis and Axis.of(axis.labels)


def zeros_only(axis: Axis | None) -> Axis | None:
    """The axis after an operator that keeps zero, but no other constant."""
    return axis and Axis(axis.labels, np.where(axis.values == 0, 0.0, np.nan))


def labels_of(axis: Axis | None) -> np.ndarray | None:
    return None if axis is None else axis.labels


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy().copy()


@dataclass(frozen=True)
class Shadow:
    axes: Axes
    version: int = 0  # a write in place, through any view, makes the values stale
    learned: bool = False  # computed from parameters and buffers alone
    name: str | None = None  # of the parameter or buffer that it is
    fill: float = math.nan  # the one number that fills the whole tensor
    rows: tuple[Axis, ...] | None = None  # a recurrent state [layers, batch, width] has a last axis for each layer
    read: Read | None = None  # the layer whose untouched output this is
    pin_on_use: tuple[np.ndarray, str] | None = None  # for extra outputs that callers mostly discard


class Shadows:
    """The shadows of live tensors."""

    def __init__(self, record: Record, test: DeadTest) -> None:
        self.record = record
        self.test = test
        self._shadows = WeakIdKeyDictionary()

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._shadows

    def get(self, tensor: Tensor) -> Shadow:
        shadow = self._shadows.get(tensor)
        if shadow is None or len(shadow.axes) != tensor.dim():
            return Shadow([None] * tensor.dim())
        if shadow.version == tensor._version:
            return shadow
        rows = shadow.rows and tuple(Axis.of(row.labels) for row in shadow.rows)
        return replace(shadow, axes=[unknown(axis) for axis in shadow.axes], rows=rows, fill=math.nan)

    def put(self, tensor: Tensor, shadow: Shadow) -> None:
        axes: Axes = []
        for axis, length in zip(shadow.axes, tensor.shape, strict=True):
            if axis is not None and len(axis.labels) != length:
                raise NoRuleError
            if axis is not None:
                self.record.axes[id(axis.labels)] = axis.labels
            axes.append(axis if length > 1 else None)  # the last index is never removed, and it broadcasts
        self._shadows[tensor] = replace(shadow, axes=axes, version=tensor._version)

    def constants(self, tensor: Tensor, axis: int) -> np.ndarray:
        """The constants along one axis of a weight: the entries of a vector, or the zero slices of anything larger."""
        if not tensor.is_floating_point():
            return np.full(tensor.shape[axis], np.nan)
        if tensor.numel() == tensor.shape[axis]:
            values = to_numpy(tensor).ravel()
            return np.where(np.abs(values) <= min(self.test.threshold, NEGLIGIBLE), 0.0, values)
        others = tuple(other for other in range(tensor.dim()) if other != axis)
        return np.where(self.test.passes(tensor, others), 0.0, np.nan)


class Call:
    """One operator call that has just run. Its rule reads the arguments' shadows and writes the results'."""

    def __init__(
        self,
        shadows: Shadows,
        owner: tuple[str, nn.Module],
        name: str,
        number: int,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.shadows, self.record, self.labels = shadows, shadows.record, shadows.record.labels
        self.path, self.module = owner
        self.name, self.number, self.func, self.args, self.kwargs = name, number, func, args, kwargs
        self.leaves = tree_leaves((args, kwargs))
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self._before = {id(tensor): shadows.get(tensor) for tensor in self.tensors}  # the call may write in place
        self.learned = bool(self.tensors) and all(shadow.learned for shadow in self._before.values())
        self.result: Any = None
        self.step = Step()
        self.macs: list[tuple[str, float, tuple[np.ndarray | None, ...]]] = []

    @cached_property
    def place(self) -> str:
        return f"{self.name} in '{self.path}'" if self.path else f"{self.name} in {type(self.module).__name__}.forward"

    @property
    def input(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs["input"]

    def arg(self, position: int, keyword: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(keyword, self.kwargs.get("axis", default) if keyword == "dim" else default)

    def slot(self, position: int, keyword: str) -> int | str:
        """How the caller passed an argument."""
        return position if position < len(self.args) else keyword

    def shadow(self, tensor: Tensor) -> Shadow:
        return self._before[id(tensor)]

    def axes(self, tensor: Tensor) -> Axes:
        """The axes of an argument. A stacked recurrent state that is used as a whole needs one width throughout."""
        shadow = self.shadow(tensor)
        if shadow.rows is None:
            return list(shadow.axes)
        if any(len(row.labels) != tensor.shape[-1] for row in shadow.rows):
            raise NoRuleError
        return [*shadow.axes[:-1], self.agree(shadow.rows)]

    def put(self, tensor: Tensor, axes: Sequence[Axis | None], **details: Any) -> None:
        name = self._before[id(tensor)].name if id(tensor) in self._before else None
        self.shadows.put(tensor, Shadow(list(axes), learned=self.learned, name=name, **details))

    def fresh(self, length: int, value: float = math.nan) -> Axis:
        return Axis.of(self.labels.fresh(length), value)

    def fixed(self, length: int) -> Axis:
        """Labels for an axis that cannot shrink, where it becomes part of one that can."""
        axis = self.fresh(length)
        self.join([axis, None])
        return axis

    def pin(self, axis: Axis | None, reason: str | None = None) -> None:
        if axis is not None:
            self.labels.pin(axis.labels, reason or f"{self.place} depends on its positions")

    def join(self, axes: Sequence[Axis | None]) -> np.ndarray | None:
        """Couple axes of one length, and return their labels. One that cannot shrink pins the rest."""
        present = [axis for axis in axes if axis is not None]
        if not present:
            return None
        for axis in present[1:]:
            self.labels.join(present[0].labels, axis.labels)
        if len(present) < len(axes):
            single = len(present[0].labels) == 1
            self.pin(present[0], "has only one channel" if single else f"meets an axis of fixed length at {self.place}")
        return present[0].labels

    def agree(self, axes: Sequence[Axis | None]) -> Axis | None:
        """Join axes, and keep the constants that all of them share."""
        labels = self.join(axes)
        if labels is None:
            return None
        values = np.stack([np.full(len(labels), np.nan) if axis is None else axis.values for axis in axes])
        return Axis(labels, np.where((values == values[0]).all(0), values[0], np.nan))

    def layer_name(self, weight: Tensor) -> str:
        """The module that holds a weight, or the weight's own name where the module holds several layers."""
        name = self.shadow(weight).name
        if name is None or not name.startswith(self.path):  # computed, or tied to another layer's
            return self.path or type(self.module).__name__
        return name.removesuffix(".weight")

    def writes(self, name: str, labels: np.ndarray | None) -> None:
        """Note that a layer's weights make these channels."""
        if labels is not None:
            self.record.writers.append((name, labels))

    def mask(self, tensor: Tensor, axis: int, labels: np.ndarray, drop: bool = False) -> None:
        for leaf, value in enumerate(self.leaves):
            if value is tensor:
                self.step.masks.append(Mask(leaf, axis, labels, drop))

    def combines(self, axis: Axis) -> None:
        """Note a sum or a statistic over channels. Those whose constant is zero make no difference to it."""
        self.record.reads.append(Read(self.number, axis.labels, axis.values))
        self.record.mixes.append((self.place, axis.labels))
        self.labels.disfavour(axis.labels)

    def attribute(self, name: str, value: Callable[[Count], Any]) -> None:
        """Have the cut update an attribute of the running module, if it has one of that name."""
        if name in vars(self.module):
            self.record.attributes[self.path, name] = value
