"""What a trace finds: the units that a model can lose, and what each costs.

A *unit* is the least that can be removed at once: one channel with everything coupled to it, an attention head, a
recurrent unit. Units are numbered from 0, and a choice of units is a boolean array `keep` over those numbers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from sentei.channels.record import Record
    from sentei.channels.running import Inputs

FIXED = -1  # stands for the unit of an index that cannot be removed

Units = np.ndarray  # int64 [axis length]: the unit of each index along an axis, or FIXED


def kept(units: Units, keep: np.ndarray) -> np.ndarray:
    """Which indices of an axis survive a choice of units."""
    return np.append(keep, True)[units]


@dataclass(frozen=True)
class Group:
    """Units that pass through the same layers. Any of them may go, as long as one stays."""

    name: str
    units: range  # empty when the group is pinned
    channels: int  # how many outputs of its first layer it covers
    layers: tuple[str, ...]  # the layers that write it
    pinned: str | None = None  # why it must stay
    mixed: str | None = None  # the operator that normalises across it: removing units shifts those statistics


@dataclass(frozen=True)
class Term:
    """A share of the cost: `factor` times the product of the lengths of the axes that can shrink."""

    name: str
    factor: float
    axes: tuple[Units, ...]

    def cost(self, keep: np.ndarray) -> float:
        return self.factor * math.prod(int(kept(axis, keep).sum()) for axis in self.axes)


@dataclass(frozen=True)
class Coupling:
    """The channel groups of a model. It holds no weights, so it serves any copy with the same shapes."""

    groups: tuple[Group, ...]
    group_of: np.ndarray  # int64 [units]: the index of each unit's group
    axes: dict[str, tuple[Units | None, ...]]  # every parameter and buffer, under each of its names; None is all FIXED
    computed_axes: dict[str, tuple[Units | None, ...]]  # parametrized weights, as "path.weight"
    param_terms: tuple[Term, ...]  # one for each distinct parameter
    mac_terms: tuple[Term, ...]  # one for each matrix product or convolution, for the whole example batch
    inputs: Inputs = field(repr=False)
    record: Record = field(repr=False)
    unit_of: np.ndarray = field(repr=False)  # int64 [labels]: the unit of each label of the record

    def everything(self) -> np.ndarray:
        """The choice that keeps every unit."""
        return np.ones(len(self.group_of), dtype=bool)

    def params(self, keep: np.ndarray | None = None) -> int:
        """The number of parameters that a cut would leave."""
        return self._total(self.param_terms, keep)

    def macs(self, keep: np.ndarray | None = None) -> int:
        """The multiply-accumulates that a cut would leave, in one call on the example inputs."""
        return self._total(self.mac_terms, keep)

    def _total(self, terms: tuple[Term, ...], keep: np.ndarray | None) -> int:
        keep = self.everything() if keep is None else keep
        return round(sum(term.cost(keep) for term in terms))
