"""Random architectures: whatever is chosen, the cut model equals the masked one."""

import random

import pytest
import torch
import torch.nn.functional as F
from cut_checks import assert_cuts_exactly, assert_same_outputs, randomised
from torch import nn

import sentei

ACTIVATIONS = (F.relu, F.gelu, F.silu, F.hardswish, torch.tanh, torch.sigmoid, F.softplus, lambda x: x)


class Block(nn.Module):
    """One random step from [batch, channels, time] to the same layout. It may also read an earlier result."""

    def __init__(self, rng, widths):
        super().__init__()
        self.kind = rng.choice([name for name in vars(Block) if name.startswith("make_")])[5:]
        self.activation = rng.choice(ACTIVATIONS)
        self.earlier = rng.randrange(len(widths))
        self.inputs, self.width = widths[-1], 4 * rng.randint(2, 4)
        getattr(self, f"make_{self.kind}")(rng, widths[self.earlier])

    def make_conv(self, rng, other):
        conv = nn.Conv1d(self.inputs, self.width, 3, padding=1, groups=rng.choice([1, 1, 2]), bias=rng.random() < 0.5)
        norms = [nn.BatchNorm1d(self.width), nn.GroupNorm(self.width // 2, self.width), nn.PReLU(self.width)]
        self.layer = nn.Sequential(conv, rng.choice(norms))

    def make_depthwise(self, rng, other):
        self.width = self.inputs
        self.layer = rng.choice([nn.Conv1d, nn.ConvTranspose1d])(self.width, self.width, 3, 1, 1, groups=self.width)

    def make_residual(self, rng, other):
        self.width = other
        self.layer = nn.Conv1d(self.inputs, other, 1)

    make_gate = make_residual

    def make_concat(self, rng, other):
        self.layer = nn.Conv1d(self.inputs, self.width, 1)
        self.width += other

    def make_glu(self, rng, other):
        self.layer = nn.Conv1d(self.inputs, 2 * self.width, 1)

    def make_split(self, rng, other):
        self.layer = nn.Conv1d(self.inputs, self.width, 1)

    def make_recurrent(self, rng, other):
        both = rng.random() < 0.5
        self.layer = rng.choice([nn.LSTM, nn.GRU, nn.RNN])(
            self.inputs, self.width // (1 + both), rng.randint(1, 2), bidirectional=both
        )

    def make_attention(self, rng, other):
        self.layer = nn.Linear(self.inputs, 3 * self.width)

    def make_multihead(self, rng, other):
        self.width = self.inputs
        self.layer = nn.MultiheadAttention(self.inputs, 4, kdim=other, vdim=other)

    def forward(self, x, other):
        match self.kind:
            case "residual":
                y = self.layer(x) + other
            case "gate":
                y = self.layer(x.mean(2, keepdim=True)).sigmoid() * other
            case "concat":
                y = torch.cat([self.layer(x), other], 1)
            case "glu":
                y = F.glu(self.layer(x), 1)
            case "split":
                first, rest = self.layer(x).split([4, self.width - 4], 1)
                y = torch.cat([rest, F.max_pool1d(first, 3, 1, 1)], 1)
            case "recurrent":
                y = self.layer(x.permute(2, 0, 1))[0].permute(1, 2, 0)
            case "attention":
                q, k, v = self.layer(x.mT).view(len(x), -1, 3, 4, self.width // 4).permute(2, 0, 3, 1, 4)
                y = ((q @ k.mT).softmax(-1) @ v).mT.reshape(len(x), self.width, -1)
            case "multihead":
                memory = other.permute(2, 0, 1)
                y = self.layer(x.permute(2, 0, 1), memory, memory)[0].permute(1, 2, 0)
            case _:
                y = self.layer(x)
        return self.activation(y)


class RandomModel(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.stem, self.blocks = nn.Conv1d(3, 16, 1), nn.ModuleList()
        widths = [16]
        for _ in range(rng.randint(3, 7)):
            self.blocks.append(Block(rng, widths))
            widths.append(self.blocks[-1].width)
        self.features = 2 * widths[-1]
        self.head = nn.Linear(self.features, 4)

    def forward(self, x):
        results = [self.stem(x)]
        for block in self.blocks:
            results.append(block(results[-1], results[block.earlier]))
        return self.head(F.adaptive_avg_pool1d(results[-1], 2).reshape(-1, self.features))


@pytest.mark.parametrize("seed", range(25))
def test_cut_equals_masked(seed):
    torch.manual_seed(seed)
    model = randomised(RandomModel(random.Random(seed)))
    coupling = assert_cuts_exactly(model, (torch.randn(2, 3, 5),), (torch.randn(3, 3, 8),), seed)
    assert any(group.units for group in coupling.groups)
    assert not [group.pinned for group in coupling.groups if "rule" in (group.pinned or "")]
    assert not [group.pinned for group in coupling.groups if "check" in (group.pinned or "")]


@pytest.mark.filterwarnings("error:dead channels stay")
@pytest.mark.parametrize("seed", range(25))
def test_dead_channels_with_biases_never_change_the_outputs(seed):
    torch.manual_seed(seed)
    model = randomised(RandomModel(random.Random(seed)))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter[torch.rand(len(parameter)) < 0.6] = 0
    assert_same_outputs(sentei.prune(model, torch.randn(1, 3, 2)), model, (torch.randn(3, 3, 8),))
