"""Cut a model down to a cost without training: rank the units, fold those that go into the rest, cut, refit."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from sentei.channels import cut
from sentei.channels.coupling import Coupling, kept
from sentei.channels.running import copy_model
from sentei.shrinking.allocation import allocate
from sentei.shrinking.batches import Batch
from sentei.shrinking.costs import Cost
from sentei.shrinking.importance import Reader, rank_units
from sentei.shrinking.objective import Objective
from sentei.shrinking.refit import refit
from sentei.shrinking.taps import weights_by_name, writable, write

STAGE = 0.35  # the least share of the cost that one stage keeps: a deeper cut is ranked afresh on the way
STAGES = 5  # at most


def reconstruct(
    model: nn.Module,
    target: float,
    cost_of: Callable[[nn.Module], Cost],
    objective: Objective,
    batches: Sequence[Batch],
    frozen: frozenset[str],
    loss: Callable[[nn.Module], float],
) -> nn.Module:
    """A copy of `model` that costs at most `target`, or as little as it can. `loss` judges the refits."""
    uncut, cost = model, cost_of(model)
    model = copy_model(model)
    rows: dict[str, np.ndarray] = {}  # which of its original rows each weight still has
    for done in range(STAGES + 2):  # a cut can fall short, where a group refuses it
        now = cost.size().cost
        if now <= target or not (cost.widths > 1).any():
            break
        stages = max(min(math.ceil(math.log(target / now) / math.log(STAGE) - 0.2), STAGES - done), 1)
        coupling = cost.coupling
        rankings, readers = rank_units(model, coupling, objective, batches)
        goal = target if stages == 1 else now * (target / now) ** (1 / stages)
        widths = allocate(cost.widths, [ranking.losses for ranking in rankings], cost, goal)
        keep = coupling.everything()
        for ranking, leaving in zip(rankings, cost.widths - widths, strict=True):
            keep[ranking.order[:leaving]] = False
        model, keep = _fold_and_cut(model, coupling, readers, keep, frozen)
        if keep.all():
            break
        for name, axes in (coupling.axes | coupling.computed_axes).items():
            if axes and axes[0] is not None:
                rows[name] = rows.get(name, np.arange(len(axes[0])))[kept(axes[0], keep)]
        cost = cost_of(model)
    if rows:
        refit(model, uncut, rows, batches[::2], frozen, loss)
    return model


@torch.no_grad()
def _fold_and_cut(
    model: nn.Module, coupling: Coupling, readers: list[Reader], keep: np.ndarray, frozen: frozenset[str]
) -> tuple[nn.Module, np.ndarray]:
    folded = copy_model(model)
    allowed, weights = writable(folded, frozen), weights_by_name(folded)
    for reader in readers:
        if reader.name in allowed and (fold := reader.folded(keep)):
            write(folded, reader.name, fold[0])
            if reader.bias and reader.bias in allowed:
                write(folded, reader.bias, weights[reader.bias] + fold[1])
    result = cut(folded, coupling, keep)
    if (result.keep != keep).any():  # a group refused: its readers must keep their columns
        return _fold_and_cut(model, coupling, readers, result.keep, frozen)
    return result.model, keep
