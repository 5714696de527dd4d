"""Ordinary PyTorch models for the speed benchmarks. Their weights are random, which does not affect the time."""

import itertools
from collections.abc import Callable

import torch
from torch import nn


class Sequence(nn.Module):
    """A recurrent layer that returns its output at every step."""

    def __init__(self, kind: type[nn.RNNBase], features: int, hidden: int, **options: object) -> None:
        super().__init__()
        self.rnn = kind(features, hidden, **options)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.rnn(x)[0]


class Applied(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


def neighbour_sums(edges: int, nodes: int) -> nn.Module:
    """Adds a row for each edge of a graph to the row of its node."""
    targets = torch.randint(nodes, (edges, 1))
    return Applied(lambda x: x[:nodes].scatter_add(0, targets.expand(-1, x.shape[1]), x))


class SpeakerEncoder(nn.Module):
    """The architecture of Resemblyzer's encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.linear = nn.LSTM(40, 256, 3, batch_first=True), nn.Linear(256, 256)

    def forward(self, mels: torch.Tensor) -> torch.Tensor:
        raw = self.linear(self.lstm(mels)[1][0][-1]).relu()
        return raw / raw.norm(dim=1, keepdim=True)


def mlp(*widths: int) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups), nn.BatchNorm2d(outputs), nn.ReLU()]


def head(channels: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]


def cnn(a: int, b: int, c: int) -> nn.Module:
    return nn.Sequential(*block(1, a), nn.MaxPool2d(2), *block(a, b), nn.MaxPool2d(2), *block(b, c), *head(c, 10))


def separable(inputs: int, widths: list[int], strides: list[int], classes: int) -> nn.Module:
    """Depthwise and pointwise pairs, as in MobileNet and keyword spotters."""
    layers = block(inputs, widths[0], stride=2)
    for (a, b), stride in zip(itertools.pairwise(widths), strides, strict=True):
        layers += block(a, a, stride=stride, groups=a) + block(a, b, 1)
    return nn.Sequential(*layers, *head(widths[-1], classes))


def upsampler(channels: int, width: int) -> nn.Module:
    """Halves an image and doubles it again, as the ends of a U-Net do."""
    return nn.Sequential(*block(channels, width, stride=2), nn.ConvTranspose2d(width, channels, 2, 2))


def temporal(features: int, width: int, depth: int) -> nn.Module:
    """Dilated 1-D convolutions."""
    layers = []
    for level in range(depth):
        layers += [nn.Conv1d(width if level else features, width, 3, padding=2**level, dilation=2**level), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv1d(width, 4, 1))


def transformer(features: int, width: int, heads: int, depth: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, heads, 2 * width, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Linear(features, width), nn.TransformerEncoder(layer, depth), nn.Linear(width, 10))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.branch = nn.Sequential(*block(inputs, outputs, stride=stride), *block(outputs, outputs)[:2])
        self.shortcut = nn.Sequential(*block(inputs, outputs, 1, stride)[:2]) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.branch(x) + self.shortcut(x)).relu()


def resnet18() -> nn.Module:
    stages = [Residual(a, b) for a, b in itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])]
    return nn.Sequential(*block(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1), *stages, *head(512, 1000))
