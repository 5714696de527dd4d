"""Train a model in place for a number of optimizer steps, on one process or several."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from sentei.errors import SenteiError
from sentei.shrinking.batches import Batch
from sentei.shrinking.ranks import Ranks
from sentei.shrinking.soap import Soap

BatchLoss = Callable[[Any, Batch], Tensor]  # of the outputs and their batch


@dataclass(frozen=True)
class Training:
    """Rarer settings of the retraining: `shrink(..., training=Training(rate=0.01))`.

    optimizer: "soap", "adam" or "sgd" (with momentum 0.9).
    rate: the peak learning rate, found by short trials if None. For "soap" it is relative to each tensor's size.
    l2: the factor of an L2 penalty, which is added to the gradient of every parameter.
    decay: the last share of the steps, over which the rate falls to zero.
    distil: whether half of the loss is the distance from the original's outputs. Dropout is then off.
    """

    optimizer: Literal["soap", "adam", "sgd"] = "soap"
    rate: float | None = None
    l2: float = 0.0
    betas: tuple[float, float] = (0.85, 0.95)
    eps: float = 1e-8
    decay: float = 1.0
    distil: bool = True

    def __post_init__(self) -> None:
        if self.optimizer not in ("soap", "adam", "sgd"):
            raise SenteiError(f"optimizer must be 'soap', 'adam' or 'sgd', not {self.optimizer!r}")
        if not (self.rate is None or 0 < self.rate < math.inf) or not self.l2 >= 0 or not 0 <= self.decay <= 1:
            raise SenteiError(f"rate must be positive, l2 not negative and decay between 0 and 1 in {self}")


def run_steps(
    model: nn.Module,
    batches: Iterator[Batch],
    steps: int,
    loss: BatchLoss,
    training: Training,
    rate: float,
    ranks: Ranks,
    frozen: frozenset[str],
    after_step: Callable[[float], bool],
) -> bool:
    """Take up to `steps` steps. `after_step` gets each loss, and returns True to stop. False if training diverged.

    A batch whose gradient is not finite is skipped, so the weights stay finite.
    """
    held = {id(p) for name, p in model.named_parameters(remove_duplicate=False) if name in frozen}
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point() and id(parameter) not in held)
    parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
    # A narrow model that learns from the original has no capacity to spare for dropout, so it stays in eval mode.
    model.train(not training.distil)
    norms = {path: module for path, module in model.named_modules() if isinstance(module, _NormBase)}
    stacks = {module: module.dropout for module in model.modules() if isinstance(module, nn.RNNBase)}
    for stack in stacks:  # cuDNN has a backward pass only in training mode
        stack.train().dropout = 0.0 if training.distil else stack.dropout
    wrapped = ranks.wrap(model)
    step = _optimizer(parameters, training)
    usual, skipped = math.inf, 0  # the usual norm of the gradient; steps skipped in a row
    try:
        for number in range(steps):
            batch = next(batches)
            for path, norm_layer in norms.items():
                norm_layer.training = batch.samples > 1 and f"{path}.running_mean" not in frozen
            value = loss(batch.feed(wrapped), batch)
            if not value.requires_grad:
                raise SenteiError(
                    "the outputs have no gradient: the model's forward must not detach them or use no_grad"
                )
            value.backward()
            gradients = _dense_gradients(parameters)
            # The gradients are averaged over the ranks, so all of them take the same branch here.
            norm = float(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients))))
            skipped = 0 if math.isfinite(norm) else skipped + 1
            if not skipped:
                if norm > 3 * usual:
                    torch._foreach_mul_(gradients, 3 * usual / norm)
                usual = (norm or math.inf) if usual == math.inf else 0.95 * usual + 0.05 * min(norm, 3 * usual)
                warmup = (number + 1) / max(0.05 * steps, min(5, steps))
                step(rate * min(1, warmup, (1 - number / steps) / max(training.decay, 1e-9)))
            for tensor in parameters:
                tensor.grad = None
            if after_step(float(value.detach())) or skipped == 10:
                break
    finally:
        model.zero_grad()
        model.eval()
        for stack, dropout in stacks.items():
            stack.dropout = dropout
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    ranks.follow(model)  # each rank has its own BatchNorm statistics from the last batch
    return skipped < min(10, steps)


def _dense_gradients(parameters: list[Tensor]) -> list[Tensor]:
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _optimizer(parameters: list[Tensor], training: Training) -> Callable[[float], None]:
    """A function that takes one step at a given rate."""
    if training.optimizer == "soap":
        soap = Soap(parameters, training.betas, training.l2)
        sizes = [float(p.detach().float().square().mean().sqrt()) for p in parameters]
        floor = 0.1 * sorted(sizes)[len(sizes) // 2]  # so that a tensor of zeros still moves
        return lambda rate: soap.step([rate * max(size, floor) for size in sizes])
    optimizer: torch.optim.Optimizer
    if training.optimizer == "adam":
        optimizer = torch.optim.Adam(parameters, 1.0, training.betas, training.eps, training.l2, fused=True)
    else:
        optimizer = torch.optim.SGD(parameters, 1.0, momentum=0.9, weight_decay=training.l2)

    def step(rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

    return step
