"""Checks that hold for every model that sentei cuts, against a masked model that is made without the cutter."""

import copy

import numpy as np
import torch
from torch import nn

import sentei
from sentei.channels import cut, kept, trace
from sentei.channels.running import copy_model, tensors_in


class Net(nn.Module):
    """A model in one expression: `Net(lambda m, x: m.b(m.a(x)), a=..., b=...)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if type(part) is torch.Tensor else copy.deepcopy(part))

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


@torch.no_grad()
def randomised(model):
    """Give every parameter and running statistic a value that no shortcut could guess."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or not parameter.any():
            parameter.copy_(torch.rand_like(parameter) * 0.5 + (0.5 if "weight" in name else -0.1))
    for name, buffer in model.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5) if "var" in name else buffer.normal_(0, 0.1)
    return model.eval()


def assert_same_outputs(ours, theirs, inputs, tolerance=1e-5):
    with torch.no_grad():
        actual, expected = tensors_in(ours(*inputs)), tensors_in(theirs(*inputs))
    assert expected
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def random_choice(coupling, rng, mixed=False):
    """Between one unit and all but one of each group go."""
    keep = coupling.everything()
    for group in coupling.groups:
        if group.units and (mixed or not group.mixed):
            keep[rng.choice(group.units, rng.integers(1, len(group.units) // 2 + 1), replace=False)] = False
    return keep


@torch.no_grad()
def masked(model, coupling, keep):
    """A copy in which every parameter is zero wherever it belongs to a removed unit."""
    model = copy_model(model)
    for name, parameter in model.named_parameters():
        for dim, units in enumerate(coupling.axes[name]):
            is_direction = name.endswith(("original1", "weight_v")) and dim == 0  # its magnitude is zeroed instead
            if units is not None and not is_direction:
                parameter.index_fill_(dim, torch.from_numpy(np.flatnonzero(~kept(units, keep))), 0)
    return model


def assert_cuts_exactly(model, example, other, seed=0, rounds=2):
    """Cut a random choice, then cut the result again. Return the first coupling."""
    rng = np.random.default_rng(seed)
    couplings = []
    for _ in range(rounds):
        coupling = trace(model, example)
        couplings.append(coupling)
        keep = random_choice(coupling, rng)
        reference = masked(model, coupling, keep)
        result = cut(reference, coupling, keep)
        assert result.refused == {}
        assert count(result.model) == coupling.params(keep)
        assert_same_outputs(result.model, reference, other)
        if len(couplings) == 1:
            pruned = sentei.prune(reference, example)
            assert count(pruned) <= count(result.model)
            assert_same_outputs(pruned, reference, other)
        model = result.model
    assert_trains(model, other)
    return couplings[0]


def assert_trains(model, inputs):
    model = copy_model(model).train()
    sum(tensor.sum() for tensor in tensors_in(model(*inputs)) if tensor.requires_grad).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    assert gradients
    assert all(gradient.isfinite().all() for gradient in gradients)


def free_units(coupling):
    return {group.name: len(group.units) for group in coupling.groups if group.units}
