"""Refit a cut model's weights by least squares, so that each layer writes what it wrote before the cut.

The inputs are the cut model's own, so a layer also corrects the errors of those before it, and a recurrent layer
those of its own earlier steps.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sentei.shrinking.batches import Batch
from sentei.shrinking.importance import WIDEST, ridge, thinned
from sentei.shrinking.taps import Product, watching, weights_by_name, writable, write

PASSES = 12  # over the batches; a deeper model refits several layers in each
RECURRENT_PASSES = 3  # a recurrent weight changes its own inputs, so it is refitted again


class _Regression:
    """The normal equations for a correction to one weight and its bias."""

    def __init__(self, product: Product) -> None:
        self.name, self.bias = product.name, product.bias
        rows, columns = product.weight.flatten(1).shape
        self.moment = product.weight.new_zeros(columns + 1, columns + 1, dtype=torch.float64)
        self.cross = self.moment.new_zeros(columns + 1, rows)

    def observe(self, x: Tensor, error: Tensor) -> None:
        x = nn.functional.pad(x.float(), (0, 1), value=1.0)
        self.moment += x.T @ x
        self.cross += x.T @ error.float()

    def apply(self, model: nn.Module, intercept: bool) -> None:
        rows = float(self.moment[-1, -1])
        moment, cross = self.moment / rows, self.cross / rows
        mean, mean_error = moment[-1, :-1] * intercept, cross[-1] * intercept
        covariance = moment[:-1, :-1] - mean.outer(mean)
        covariance.diagonal().add_(ridge(covariance, rows))
        correction = torch.linalg.solve_ex(covariance, cross[:-1] - mean.outer(mean_error))[0].T
        weights = weights_by_name(model)
        write(model, self.name, weights[self.name].flatten(1) + correction)
        if intercept and self.bias:
            write(model, self.bias, weights[self.bias] + mean_error - correction @ mean)


@torch.no_grad()
def refit(
    model: nn.Module,
    uncut: nn.Module,
    rows: dict[str, np.ndarray],
    batches: Sequence[Batch],
    frozen: frozenset[str],
    loss: Callable[[nn.Module], float],
) -> None:
    """Refit `model` in place. `rows` says which of `uncut`'s rows each weight kept. A step stays if `loss` falls."""
    allowed = writable(model, frozen)
    uses = [p for p in _products(model, batches[0], allowed) if p.weight[0].numel() <= WIDEST]
    names = list(dict.fromkeys(product.name for product in uses))
    before = weights_by_name(uncut)
    whole = {product.name for product in uses if product.weight.shape[1] == before[product.name].shape[1]}
    while names and names[0] in whole:  # nothing before these layers was cut
        names.pop(0)
    best = loss(model)
    for part in np.array_split(names, min(len(names), PASSES)) if names else ():
        repeated = sum(product.name in part for product in uses) > len(part)
        for _ in range(RECURRENT_PASSES if repeated else 1):
            saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
            for regression in _regress(model, uncut, rows, batches, set(part.tolist())):
                regression.apply(model, regression.bias in allowed)
            if not (now := loss(model)) < best:
                model.load_state_dict(saved)
                break
            best = now


def _products(model: nn.Module, batch: Batch, names: set[str]) -> list[Product]:
    found: list[Product] = []
    with watching(model, batch.samples, lambda product: found.append(product) if product.name in names else None):
        batch.feed(model)
    return found


def _regress(
    model: nn.Module, uncut: nn.Module, rows: dict[str, np.ndarray], batches: Sequence[Batch], names: set[str]
) -> list[_Regression]:
    regressions: dict[str, _Regression] = {}
    for batch in batches:
        ours, theirs = _products(model, batch, names), _products(uncut, batch, names)
        if [product.name for product in ours] != [product.name for product in theirs]:
            continue  # the two took different branches
        for product, wanted in zip(ours, theirs, strict=True):
            target = wanted.outputs(wanted.output)[..., rows.get(product.name, slice(None))]
            written = product.outputs(product.output)
            if target.shape != written.shape:
                continue
            x = product.inputs().flatten(0, 1)
            chosen = thinned(x, len(batches))
            if product.name not in regressions:
                regressions[product.name] = _Regression(product)
            regressions[product.name].observe(x[chosen], (target - written).flatten(0, 1)[chosen])
    return list(regressions.values())
