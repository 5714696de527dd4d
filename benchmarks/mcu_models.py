"""The models of the microcontroller benchmarks: three reference ones, and the same at odd, pruned widths."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class RowLSTM(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(28, hidden, batch_first=True)
        self.head = nn.Linear(hidden, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def mlp(first: int, second: int) -> nn.Module:
    return nn.Sequential(nn.Linear(196, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU(), nn.Linear(second, 10))


def cnn(first: int, second: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, first, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(first, second, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(25 * second, 10)),
    )


class Case(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of the input
    macs: int

    def build(self) -> tuple[nn.Module, Tensor]:
        """A seeded, untrained model, and an input."""
        torch.manual_seed(0)
        return self.make().eval(), torch.randn(self.shape)


def _lstm_case(hidden: int) -> Case:
    return Case(lambda: RowLSTM(hidden), (1, 28, 28), 28 * 4 * hidden * (28 + hidden) + 10 * hidden)


def _mlp_case(a: int, b: int) -> Case:
    return Case(lambda: mlp(a, b), (1, 196), 196 * a + a * b + b * 10)


def _cnn_case(a: int, b: int) -> Case:
    """Its MACs include the last row and column of the second convolution, which the pooling drops."""
    return Case(lambda: cnn(a, b), (1, 1, 28, 28), 26 * 26 * 9 * a + 11 * 11 * 9 * a * b + 250 * b)


MODELS = {
    "LSTM 32": _lstm_case(32),
    "MLP 64-32": _mlp_case(64, 32),
    "CNN 8-16": _cnn_case(8, 16),
    "LSTM 19": _lstm_case(19),
    "MLP 43-21": _mlp_case(43, 21),
    "CNN 5-11": _cnn_case(5, 11),
}
