"""Find the units that can go without changing what a model computes, and fold their constants into their readers."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from sentei.channels.coupling import Coupling, kept
from sentei.channels.cutting import Amendments
from sentei.channels.record import Read, Record
from sentei.channels.running import named_tensors


@dataclass(frozen=True)
class Fold:
    """A vector that can take over what constant channels add to one layer's outputs."""

    target: str
    sign: int  # +1 for a bias, which adds what is lost, and -1 for a running mean, which is subtracted
    first_row: int
    labels: np.ndarray  # [constants]
    effect: Tensor  # [outputs, constants]


def find_dead(coupling: Coupling) -> tuple[np.ndarray, list[Fold]]:
    """The choice that keeps only the units which matter, and one of every group, with the folds that it needs."""
    record, unit_of = coupling.record, coupling.unit_of
    needed = np.append(~coupling.everything(), True)  # the last entry takes what is marked of FIXED
    # A loop may start a state at zero and then hold it at a constant. An example of one step would not show that.
    stateful = np.zeros_like(needed)
    for labels in record.made.values():
        stateful[unit_of[labels]] = True

    layers: dict[tuple[str, int], list[Read]] = defaultdict(list)
    for read in record.reads:
        layers[read.weight or f"call {id(read)}", read.first_row].append(read)
    folds = []
    for reads in layers.values():
        fold = _fold(record, reads)
        for read in reads:
            units = unit_of[read.labels]
            harmless = (
                read.values == 0 if fold is None else (read.values == 0) | ~np.isnan(read.values) & ~stateful[units]
            )
            needed[units[~harmless]] = True
        if fold is not None:
            folds.append(fold)

    keep = needed[:-1]
    for group in coupling.groups:
        if group.units and not keep[group.units].any():
            keep[group.units[0]] = True
    return keep, folds


def _fold(record: Record, reads: list[Read]) -> Fold | None:
    """Where the calls of one layer can put their constants: all must see the same ones, and own the vector."""
    first = reads[0]
    constants = np.nan_to_num(first.values)
    if first.effect is None:
        return None
    for read in reads:
        if read.effect is None or read.bias != first.bias or not np.array_equal(np.nan_to_num(read.values), constants):
            return None
    labels = first.labels[constants != 0]
    if first.bias and record.uses[first.bias] == {read.call for read in reads}:
        return Fold(first.bias, 1, first.first_row, labels, first.effect)
    followers = [follower for read in reads for follower in read.followers]
    means = {mean for _, mean in followers}
    if len(means) == 1 and (mean := means.pop()) and record.uses[mean] == {call for call, _ in followers}:
        return Fold(mean, -1, 0, labels, first.effect)
    return None


@torch.no_grad()
def compensation(model: nn.Module, coupling: Coupling, keep: np.ndarray, folds: list[Fold]) -> Amendments:
    """What makes up for the removed units: shifts that take over their constants, and rescaled RMS norms."""
    tensors = named_tensors(model)
    amendments = Amendments()
    for fold in folds:
        removed = ~kept(coupling.unit_of[fold.labels], keep)
        if removed.any():
            vector = amendments.tensors.setdefault(fold.target, tensors[fold.target].detach().clone())
            shift = fold.sign * fold.effect[:, removed].sum(1)
            vector[fold.first_row : fold.first_row + len(shift)] += shift.to(vector)
    for scale, (path, eps) in coupling.record.rms_norms.items():
        units = coupling.axes[scale][0]
        if units is not None and (share := float(kept(units, keep).mean())) < 1:
            amendments.tensors[scale] = tensors[scale] / share**0.5  # the mean square grows by 1 / share
            amendments.attributes[path, "eps"] = eps / share
    return amendments
