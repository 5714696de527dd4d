"""The four reference tasks: ordinary PyTorch models on Fashion-MNIST (Zalando Research), pooled to 14×14.

The images come from Debian's `dataset-fashion-mnist`. The pooled data and the trained originals are cached in
`benchmarks/.cache`. Run this file to train the originals of seed 0 and print their accuracy.
"""

import gzip
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

SOURCE = Path("/usr/share/datasets/fashion-mnist")
CACHE = Path(__file__).parent / ".cache"
BATCH = 64

Pair = tuple[Tensor, Tensor]


class ReluMLP(nn.Module):
    def __init__(self, widths: Sequence[int] = (256, 128)) -> None:
        super().__init__()
        self.fc1, self.fc2, self.head = (nn.Linear(a, b) for a, b in pairwise([196, *widths, 10]))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(F.relu(self.fc2(F.relu(self.fc1(x.flatten(1))))))


class TanhMLP(nn.Module):
    def __init__(self, widths: Sequence[int] = (256, 64, 128)) -> None:
        super().__init__()
        self.fc1, self.neck, self.fc2, self.head = (nn.Linear(a, b) for a, b in pairwise([196, *widths, 10]))

    def forward(self, x: Tensor) -> Tensor:
        x = self.neck(torch.tanh(self.fc1(x.flatten(1))))
        return self.head(torch.tanh(self.fc2(x)))


class ResidualCNN(nn.Module):
    def __init__(self, widths: Sequence[int] = (32, 32, 64)) -> None:
        super().__init__()
        stream, inner, last = widths
        self.stem, self.stem_norm = nn.Conv2d(1, stream, 3, 1, 1, bias=False), nn.BatchNorm2d(stream)
        self.conv1, self.norm1 = nn.Conv2d(stream, inner, 3, 1, 1, bias=False), nn.BatchNorm2d(inner)
        self.conv2, self.norm2 = nn.Conv2d(inner, stream, 3, 1, 1, bias=False), nn.BatchNorm2d(stream)
        self.down, self.down_norm = nn.Conv2d(stream, last, 3, 2, 1, bias=False), nn.BatchNorm2d(last)
        self.head = nn.Linear(last, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.stem_norm(F.max_pool2d(self.stem(x), 2)))
        x = F.relu(x + self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x))))))
        return self.head(F.relu(self.down_norm(self.down(x))).mean((2, 3)))


class RowLSTM(nn.Module):
    """Reads an image one row a step."""

    def __init__(self, widths: Sequence[int] = (96,)) -> None:
        super().__init__()
        self.lstm = nn.LSTM(14, widths[0], batch_first=True)
        self.head = nn.Linear(widths[0], 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


@dataclass(frozen=True)
class Task:
    name: str
    build: Callable[[Sequence[int]], nn.Module]
    widths: tuple[int, ...]
    shape: tuple[int, ...]  # of one input
    steps: int  # N, the steps that train the original
    rate: float

    def data(self, device: str = "cpu") -> tuple[Pair, Pair, Pair]:
        """The training, validation and test pairs: 55,000, 5,000 and 10,000 images."""
        x, y = (tensor.to(device) for tensor in _images())
        x = x.reshape(-1, *self.shape)
        return (x[:55000], y[:55000]), (x[55000:60000], y[55000:60000]), (x[60000:], y[60000:])

    def original(self, seed: int = 0, device: str = "cpu") -> nn.Module:
        """The trained model, in eval mode."""
        torch.manual_seed(seed)
        model = self.build(self.widths).to(device)
        path = CACHE / f"{self.name}-{seed}.safetensors"
        if path.exists():
            model.load_state_dict(load_file(path))
        else:
            fit(model, self.data(device)[0], self.steps, self.rate, seed)
            _store(model.state_dict(), path)
        return model.eval()


TASKS = {
    task.name: task
    for task in (
        Task("mlp", ReluMLP, (256, 128), (1, 14, 14), 6000, 3e-3),
        Task("tanh", TanhMLP, (256, 64, 128), (1, 14, 14), 6000, 1e-3),
        Task("cnn", ResidualCNN, (32, 32, 64), (1, 14, 14), 2000, 1e-2),
        Task("lstm", RowLSTM, (96,), (14, 14), 3000, 1e-2),
    )
}


def fit(model: nn.Module, train: Pair, steps: int, rate: float, seed: int = 0) -> nn.Module:
    """Train in place with Adam and cross-entropy: 2% warm-up, then a linear decay over the last 40%."""
    x, y = train
    generator = torch.Generator().manual_seed(seed)
    epochs = steps * BATCH // len(x) + 1
    order = torch.cat([torch.randperm(len(x), generator=generator) for _ in range(epochs)]).to(x.device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model.train()
    for step, rows in enumerate(order.split(BATCH)[:steps]):
        done = step / steps
        optimizer.param_groups[0]["lr"] = rate * min(1, (done + 1e-3) / 0.02, (1 - done) / 0.4)
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: nn.Module, data: Pair) -> float:
    x, y = data
    outputs = torch.cat([model.eval()(rows) for rows in x.split(500)])
    return (outputs.argmax(1) == y).double().mean().item()


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


@cache
def _images() -> Pair:
    """All 70,000 images, normalised, [N, 14, 14], and their labels. The test set comes last."""
    path = CACHE / "fashion.npz"
    if not path.exists():
        if not SOURCE.exists():
            raise SystemExit("The reference tasks need Fashion-MNIST: apt-get install dataset-fashion-mnist")
        pixels = np.concatenate([_read(f"{part}-images-idx3-ubyte.gz", 16) for part in ("train", "t10k")])
        labels = np.concatenate([_read(f"{part}-labels-idx1-ubyte.gz", 8) for part in ("train", "t10k")])
        CACHE.mkdir(exist_ok=True)
        np.savez_compressed(path, sums=pixels.reshape(-1, 14, 2, 14, 2).sum((2, 4), np.int16), labels=labels)
    with np.load(path) as stored:
        return (torch.from_numpy(stored["sums"]) / (4 * 255) - 0.286) / 0.32, torch.from_numpy(stored["labels"]).long()


def _read(name: str, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress((SOURCE / name).read_bytes()), np.uint8, offset=header)


def _store(state: dict[str, Tensor], path: Path) -> None:
    partial = path.with_suffix(".partial")
    save_file({name: tensor.cpu().clone() for name, tensor in state.items()}, partial)
    partial.replace(path)


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    print("| task | parameters | test accuracy |\n| --- | --- | --- |")
    for task in TASKS.values():
        trained = task.original()
        print(f"| {task.name} | {count_parameters(trained):,} | {accuracy(trained, task.data()[2]):.2%} |", flush=True)
