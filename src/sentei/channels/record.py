"""What is noted while a model runs: enough to group its channels, prove them dead, cut them and check the cut."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sentei.channels.changes import Change
from sentei.channels.labels import Labels

NEGLIGIBLE = 1e-6  # a constant or an outgoing weight this small counts as zero

CallKey = tuple[str, str, int]  # module path, operator, and how often that module has called it before
Count = Callable[[np.ndarray], int]  # how many of these labels a cut keeps
Repair = Callable[[tuple[Any, ...], dict[str, Any], Count], Change | None]  # what a call of the cut model has wrong
TensorLabels = tuple[np.ndarray | None, ...]  # for each axis of a tensor


@dataclass(frozen=True)
class DeadTest:
    """When a channel's incoming weights count as zero."""

    threshold: float = NEGLIGIBLE
    order: float = 2  # of the norm: 2, or infinity for the largest weight

    def passes(self, weight: Tensor, over: tuple[int, ...]) -> np.ndarray:
        norms = torch.linalg.vector_norm(weight, self.order, over)
        return (norms <= self.threshold).cpu().numpy()


@dataclass(frozen=True)
class Mask:
    """How the uncut model imitates a cut at one argument of one call."""

    leaf: int  # the argument's place among the flattened arguments
    axis: int
    labels: np.ndarray
    drop: bool  # leave the removed indices out, since zeros would enter a statistic


@dataclass
class Step:
    """One call, as the cut model must repeat it."""

    numbers: tuple[float, ...] | None = None  # Python scalars in arithmetic, which must not change with a width
    repair: Repair | None = None
    masks: list[Mask] = field(default_factory=list)
    widen: tuple[int, np.ndarray] | None = None  # the output axis that gets back what the masks dropped


@dataclass
class Read:
    """A call that sums over an axis, and so ends the life of its channels."""

    call: int
    labels: np.ndarray
    values: np.ndarray  # each channel's constant; 0 if it adds nothing to the sum, NaN if it is not constant
    weight: str = ""  # tells calls of one layer from calls of another
    effect: Tensor | None = None  # [outputs, nonzero constants]: what each adds to the outputs, if that is uniform
    bias: str | None = None
    first_row: int = 0  # where in the bias the outputs start
    followers: list[tuple[int, str | None]] = field(default_factory=list)  # calls on the output, with a running mean


@dataclass
class Record:
    labels: Labels = field(default_factory=Labels)
    tensors: dict[str, TensorLabels] = field(default_factory=dict)  # parameters and buffers, under each name
    computed: dict[str, TensorLabels] = field(default_factory=dict)  # parametrized weights
    sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the shape of each distinct parameter
    axes: dict[int, np.ndarray] = field(default_factory=dict)  # every axis seen, by identity; none may be emptied
    writers: list[tuple[str, np.ndarray]] = field(default_factory=list)  # a layer's name and its output channels
    reads: list[Read] = field(default_factory=list)
    mixes: list[tuple[str, np.ndarray]] = field(default_factory=list)  # axes combined without weights, and where
    made: dict[int, np.ndarray] = field(default_factory=dict)  # by identity: the axes of `zeros` and its like
    widest: list[tuple[np.ndarray, list[np.ndarray]]] = field(default_factory=list)  # see operators.recurrent
    uses: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # the calls of each tensor
    macs: list[tuple[str, float, TensorLabels]] = field(default_factory=list)  # layer, uncut count, axes it scales with
    attributes: dict[tuple[str, str], Callable[[Count], Any]] = field(default_factory=dict)  # by module path and name
    weight_norms: dict[str, str] = field(default_factory=dict)  # the direction tensor of each magnitude tensor
    rms_norms: dict[str, tuple[str, float]] = field(default_factory=dict)  # by scale: the module's path and epsilon
    steps: dict[bool, dict[CallKey, Step]] = field(default_factory=dict)  # for eval (False) and training (True)
