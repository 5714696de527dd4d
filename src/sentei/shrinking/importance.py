"""Rank the units of each group by the loss that their removal costs, once the other units stand in for them.

For each weight that reads a group, the part of a unit that the other inputs can predict linearly is free to remove,
since the weight can absorb that regression. The rest is weighed by the Fisher information at the weight's output.
Units leave greedily, and the regressions are updated as they do.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from sentei.channels.coupling import FIXED, Coupling, Group
from sentei.channels.running import named_tensors
from sentei.shrinking.batches import Batch
from sentei.shrinking.objective import Objective
from sentei.shrinking.taps import Product, watching

WIDEST = 2400  # columns; the covariance of a wider weight's inputs is too costly
ROWS_PER_COLUMN = 100  # a covariance gains little from more rows than this


def ridge(covariance: Tensor, rows: float) -> Tensor:
    """What to add to the diagonal before inverting: more where there are few rows for the columns."""
    share = 1e-4 + 0.1 * len(covariance) / max(rows, 1)
    return share * (0.1 * covariance.diagonal().mean() + 0.1 * covariance.diagonal()) + 1e-12


def thinned(x: Tensor, batches: int) -> Tensor | slice:
    """A random choice among the rows of one batch's inputs, enough for a regression on their columns."""
    rows, columns = x.shape
    wanted = max(ROWS_PER_COLUMN * columns // batches, 256)
    return slice(None) if rows <= wanted else torch.randperm(rows, device=x.device)[:wanted]


class Reader:
    """A weight that reads removable units, with the moments of its inputs."""

    def __init__(self, product: Product, units: np.ndarray) -> None:
        self.name, self.bias = product.name, product.bias
        self.matrix = product.weight.detach().flatten(1).clone()
        units = np.repeat(units, self.matrix.shape[1] // len(units))
        # A very wide weight shares one regression among the places, in a kernel or a flattened map, of each channel.
        runs = np.flatnonzero(np.diff(units, append=FIXED - 1)) + 1
        self.places = int(np.gcd.reduce(runs)) if len(units) > WIDEST else 1
        self.units = units[:: self.places]  # the unit of each column
        self.weight = self.by_place(self.matrix)
        columns = len(self.units)
        self.rows = 0
        self.mean = self.weight.new_zeros(columns, dtype=torch.float64)
        self.moment = self.mean.new_zeros(columns, columns) if columns <= WIDEST else None
        self.inverse: Tensor | None = None  # of the covariance; of the second moment where there is no bias
        self.blocks: dict[int, tuple[np.ndarray, Tensor]] = {}  # group -> its units here, their columns [units, k]

    def by_place(self, x: Tensor) -> Tensor:
        """[..., rows, columns × places] -> [..., rows × places, columns]"""
        return x.unflatten(-1, (-1, self.places)).mT.flatten(-3, -2)

    def observe(self, x: Tensor) -> None:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        self.rows += len(x)
        center = x.mean(0)  # centred first, so that float32 is enough for the big product
        self.mean += center.double() * len(x)
        if self.moment is not None:
            self.moment += (x - center).T @ (x - center)
            self.moment.addr_(center.double(), center.double(), alpha=len(x))

    def finish(self, coupling: Coupling) -> None:
        self.mean = self.mean / self.rows if self.bias else self.mean * 0
        present, counts = np.unique(self.units[self.units != FIXED], return_counts=True)
        order = np.argsort(self.units, kind="stable")[(self.units == FIXED).sum() :]
        columns = np.split(order, counts.cumsum()[:-1])
        for group in np.unique(coupling.group_of[present]):
            members = np.flatnonzero(coupling.group_of[present] == group)
            if len(set(counts[members])) > 1:
                self.moment = None
            else:
                block = torch.as_tensor(np.stack([columns[m] for m in members]), device=self.weight.device)
                self.blocks[int(group)] = (present[members], block)
        if self.moment is not None:
            covariance = self.moment / self.rows - self.mean.outer(self.mean)
            covariance.diagonal().add_(ridge(covariance, self.rows))
            factor, failed = torch.linalg.cholesky_ex(covariance)
            self.inverse = None if failed or not factor.isfinite().all() else torch.cholesky_inverse(factor)
        self.moment = None

    def projector(self) -> Tensor | None:
        """The matrix that takes centred inputs to what remains of each unit after its regression on the others."""
        if self.inverse is None:
            return None
        projector = torch.zeros_like(self.inverse)
        for _, block in self.blocks.values():
            own = self.inverse[block[:, :, None], block[:, None, :]]
            projector[:, block] = torch.linalg.solve(own, self.inverse[block]).permute(2, 0, 1)
        return projector.to(self.weight.dtype)

    def folded(self, keep: np.ndarray) -> tuple[Tensor, Tensor] | None:
        """The weight with the removed columns' regression folded into the others, and what to add to the bias."""
        gone = torch.as_tensor(np.flatnonzero(~np.append(keep, True)[self.units]), device=self.weight.device)
        if not len(gone):
            return None
        old = self.weight.double()
        new = old.clone() if self.inverse is None else _eliminate(old, self.inverse, gone)[0]
        new[:, gone] = 0
        shift = (old - new) @ self.mean
        return new.unflatten(0, (-1, self.places)).mT, shift.view(-1, self.places).sum(1)


def _eliminate(weight: Tensor, inverse: Tensor, gone: Tensor) -> tuple[Tensor, Tensor]:
    """The best weight without some columns, and the regression that gives it."""
    regression = torch.linalg.solve(inverse[gone][:, gone], inverse[gone])
    return weight - weight[:, gone] @ regression, regression


@dataclass(frozen=True)
class Ranking:
    """The units of one group in the order in which they should go, and the loss that each adds."""

    order: np.ndarray
    losses: np.ndarray


def rank_units(
    model: nn.Module, coupling: Coupling, objective: Objective, batches: Sequence[Batch]
) -> tuple[list[Ranking], list[Reader]]:
    """One ranking for each group. The regressions are fitted on half of the batches and judged on the others."""
    readers, tapped = _read_moments(model, coupling, batches[::2])
    fisher, fixed = _read_fisher(model, coupling, objective, batches[1::2] or batches, readers, tapped)
    for reader in readers:
        if reader.inverse is None:
            fixed += fisher[reader.name]
    regressing = [reader for reader in readers if reader.inverse is not None]
    return [_rank(index, group, regressing, fisher, fixed) for index, group in enumerate(coupling.groups)], readers


@torch.no_grad()
def _read_moments(model: nn.Module, coupling: Coupling, batches: Sequence[Batch]) -> tuple[list[Reader], set[str]]:
    axes = coupling.axes | coupling.computed_axes
    readers: dict[str, Reader] = {}
    tapped = set()

    def listen(product: Product) -> None:
        tapped.add(product.name)
        units = axes[product.name][1] if axes.get(product.name) else None
        if units is None or (units == FIXED).all():
            return
        if product.name not in readers:
            readers[product.name] = Reader(product, units)
        x = readers[product.name].by_place(product.inputs()).flatten(0, 1)
        readers[product.name].observe(x[thinned(x, len(batches))])

    for batch in batches:
        with watching(model, batch.samples, listen):
            batch.feed(model)
    for reader in readers.values():
        reader.finish(coupling)
    return list(readers.values()), tapped


def _read_fisher(
    model: nn.Module,
    coupling: Coupling,
    objective: Objective,
    batches: Sequence[Batch],
    readers: list[Reader],
    tapped: set[str],
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The loss of removing each unit alone, [units]: through each reader, and through all the other weights."""
    count = len(coupling.group_of)
    by_name = {reader.name: (reader, reader.projector()) for reader in readers}
    fisher = {reader.name: np.zeros(count) for reader in readers}
    effects: dict[str, list[Tensor]] = {}  # the first-order change of the loss, [samples, columns], for each use

    def listen(product: Product) -> None:
        def backward(gradient: Tensor) -> None:
            reader, projector = by_name[product.name]
            x = reader.by_place(product.inputs()) - reader.mean.to(gradient.dtype)
            unexplained = x if projector is None else x @ projector
            effect = (unexplained * reader.by_place(product.outputs(gradient) @ reader.matrix)).sum(1)
            effects.setdefault(product.name, []).append(effect)

        if product.name in by_name and product.output.requires_grad:
            product.output.register_hook(backward)

    others = _other_weights(model, coupling, tapped)
    fixed = np.zeros(count)
    for batch in batches:
        with watching(model, batch.samples, listen):
            outputs = batch.feed(model)
        probe = objective.probe(outputs)
        if probe.requires_grad:
            probe.backward()
        for name, uses in effects.items():
            # The uses of a weight for one sample, such as a recurrent layer's steps, add up before they are squared.
            total = nn.utils.rnn.pad_sequence(uses, batch_first=True).sum(0)
            _add_squares(fisher[name], total, by_name[name][0].units)
        for weight, axis, units in others:
            if weight.grad is not None:
                effect = (weight.detach() * weight.grad).movedim(axis, 0).flatten(1).sum(1)
                _add_squares(fixed, effect[None], units)
        effects.clear()
        model.zero_grad()
    return fisher, fixed


def _other_weights(model: nn.Module, coupling: Coupling, tapped: set[str]) -> list[tuple[Tensor, int, np.ndarray]]:
    """Axes of units on weights whose products were not seen, such as transposed and grouped convolutions."""
    found = []
    for name, weight in named_tensors(model).items():
        owner = model.get_submodule(name.rpartition(".")[0])
        computed = name.replace("parametrizations.", "").rpartition(".original")[0]
        passes_on = isinstance(owner, nn.Embedding | nn.EmbeddingBag) or weight.shape[1:2] == (1,)  # or depthwise
        if weight.dim() > 1 and name not in tapped and computed not in tapped and not passes_on:
            found += [(weight, axis, units) for axis, units in enumerate(coupling.axes[name]) if units is not None]
    return found


def _add_squares(totals: np.ndarray, values: Tensor, units: np.ndarray) -> None:
    """Sum `values` [rows, columns] over the columns of each unit, and add the squares of that to `totals` [units]."""
    present, index = np.unique(units, return_inverse=True)
    sums = torch.zeros(len(values), len(present), dtype=torch.float64)
    squares = sums.index_add_(1, torch.as_tensor(index), values.cpu().double()).nan_to_num().square().sum(0).numpy()
    totals[present[present != FIXED]] += squares[present != FIXED]


class _Elimination:
    """One reader, as the units of one group leave it."""

    def __init__(self, reader: Reader, group: int, fisher: np.ndarray) -> None:
        assert reader.inverse is not None
        self.weight, self.inverse = reader.weight.double(), reader.inverse.clone()
        self.units, self.block = reader.blocks[group]
        # The Fisher information was measured with every unit present. It is taken to follow the squared error.
        self.scale = fisher[self.units] / np.maximum(self._errors(), 1e-300)

    def _errors(self) -> np.ndarray:
        """The squared error at the reader's output if each unit went next."""
        own = self.inverse[self.block[:, :, None], self.block[:, None, :]]  # [units, k, k]
        columns = self.weight.T[self.block]  # [units, k, outputs]
        return torch.linalg.solve(own, columns @ columns.mT).diagonal(0, 1, 2).sum(1).cpu().numpy()

    def losses(self) -> np.ndarray:
        return self.scale * self._errors()

    def remove(self, units: np.ndarray) -> None:
        leaving = np.isin(self.units, units)
        gone = self.block[torch.as_tensor(leaving)].flatten()
        self.weight, regression = _eliminate(self.weight, self.inverse, gone)
        self.inverse.addmm_(self.inverse[:, gone], regression, alpha=-1)
        self.units, self.scale = self.units[~leaving], self.scale[~leaving]
        self.block = self.block[torch.as_tensor(~leaving)]


def _rank(index: int, group: Group, readers: list[Reader], fisher: dict[str, np.ndarray], fixed: np.ndarray) -> Ranking:
    alive = np.array(group.units, dtype=np.int64)
    eliminations = [_Elimination(reader, index, fisher[reader.name]) for reader in readers if index in reader.blocks]
    order: list[int] = []
    losses: list[float] = []
    while len(alive) > 1:
        total = fixed.copy()
        for elimination in eliminations:
            total[elimination.units] += elimination.losses()
        leaving = alive[np.argsort(total[alive], kind="stable")[: max(len(alive) // 48, 1)]]
        order += leaving.tolist()
        losses += total[leaving].tolist()
        alive = np.setdiff1d(alive, leaving)
        for elimination in eliminations:
            elimination.remove(leaving)
    return Ranking(np.array(order, dtype=np.int64), np.array(losses))
