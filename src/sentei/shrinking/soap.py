"""The optimizer that retrains a cut model: Adam in the eigenbasis of each weight's gradient statistics.

This is SOAP (Vyas et al., 2024). A narrow model is badly conditioned, and its matrices are small, so rotating them
costs little and saves most of the steps.
"""

import torch
from torch import Tensor

LONGEST_SIDE = 768  # a longer side of a matrix is not rotated: that would cost more than the forward pass
REFRESH = 40  # the most steps between updates of a basis


class _Rotation:
    """The eigenbases of one weight's gradient, seen as a matrix [rows, columns]."""

    def __init__(self, weight: Tensor) -> None:
        self.shape = (weight.shape[0], weight[0].numel())
        self.moments = [weight.new_zeros(n, n) if 1 < n <= LONGEST_SIDE else None for n in self.shape]
        self.bases: list[Tensor | None] = [None, None]

    def observe(self, gradient: Tensor, memory: float) -> None:
        left, right = self.moments
        if left is not None:
            left.addmm_(gradient, gradient.T, beta=memory, alpha=1 - memory)
        if right is not None:
            right.addmm_(gradient.T, gradient, beta=memory, alpha=1 - memory)

    def into(self, matrix: Tensor) -> Tensor:
        left, right = self.bases
        matrix = matrix if left is None else left.T @ matrix
        return matrix if right is None else matrix @ right

    def back(self, matrix: Tensor) -> Tensor:
        left, right = self.bases
        matrix = matrix if left is None else left @ matrix
        return matrix if right is None else matrix @ right.T

    def refresh(self, variance: Tensor) -> Tensor:
        """Take a step of power iteration, and return Adam's second moment as seen from the new bases."""
        for side, moment in enumerate(self.moments):
            if moment is None:
                continue
            identity = torch.eye(len(moment), dtype=moment.dtype, device=moment.device)
            moment = moment / moment.diagonal().mean().clamp_min(1e-30) + 1e-6 * identity
            old = self.bases[side]
            if old is None:
                old, new = identity, torch.linalg.eigh(moment.double())[1].flip(1).to(moment.dtype)
            else:
                product = moment @ old
                new = torch.linalg.qr(product[:, (old * product).sum(0).argsort(descending=True)])[0]
            overlap = (old.T @ new).square()
            variance = overlap.T @ variance if side == 0 else variance @ overlap
            self.bases[side] = new
        return variance


class Soap:
    """Steps the parameters that have a gradient. Vectors get plain Adam."""

    def __init__(self, parameters: list[Tensor], betas: tuple[float, float], l2: float = 0.0) -> None:
        self.parameters = parameters
        self.betas, self.l2 = betas, l2
        self.steps = 0
        self.next_refresh = 0
        self.rotations = [_Rotation(p) if p.dim() > 1 else None for p in parameters]
        shapes = [r.shape if r else p.shape for p, r in zip(parameters, self.rotations, strict=True)]
        self.means = [p.new_zeros(shape) for p, shape in zip(parameters, shapes, strict=True)]
        self.variances = [mean.clone() for mean in self.means]

    @torch.no_grad()
    def step(self, rates: list[float]) -> None:
        """Take one step, at a rate for each parameter."""
        first, second = self.betas
        gradients = [
            torch.zeros_like(mean) if p.grad is None else p.grad.reshape(mean.shape)
            for p, mean in zip(self.parameters, self.means, strict=True)
        ]
        if self.l2:
            gradients = [g + self.l2 * p.reshape(g.shape) for g, p in zip(gradients, self.parameters, strict=True)]
        self.steps += 1
        torch._foreach_lerp_(self.means, gradients, 1 - first)
        means = list(self.means)
        for index, rotation in enumerate(self.rotations):
            if rotation:
                rotation.observe(gradients[index], second)
                gradients[index], means[index] = rotation.into(gradients[index]), rotation.into(means[index])
        torch._foreach_mul_(self.variances, second)
        torch._foreach_addcmul_(self.variances, gradients, gradients, 1 - second)
        scales = torch._foreach_sqrt(self.variances)
        torch._foreach_add_(scales, 1e-12)
        updates = torch._foreach_div(means, scales)
        correction = (1 - second**self.steps) ** 0.5 / (1 - first**self.steps)
        for parameter, rotation, update, rate in zip(self.parameters, self.rotations, updates, rates, strict=True):
            update = rotation.back(update).view(parameter.shape) if rotation else update
            parameter.add_(update, alpha=-rate * correction)
        if self.steps > self.next_refresh:
            # The bases settle, so they are refreshed less and less often.
            self.next_refresh = self.steps + min(2 + self.steps // 8, REFRESH)
            for index, rotation in enumerate(self.rotations):
                if rotation:
                    self.variances[index] = rotation.refresh(self.variances[index])
