"""Shrink a residual CNN to a quarter of its multiply-adds, save it, load it back, and compile it.

The data is Fashion-MNIST (Zalando Research): `apt-get install dataset-fashion-mnist`, or give --data the folder of its
four .gz files. `build` also serves the command line: sentei shrink examples/cnn.py:build --cost macs --keep 0.25 -o out
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import sentei
from sentei.report import Figure
from sentei.timing import race

FASHION = Path("/usr/share/datasets/fashion-mnist")


def convolution(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class ResidualCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.down = convolution(1, 16, stride=2), convolution(16, 48, stride=2)
        self.block = nn.Sequential(convolution(48, 48), nn.ReLU(), convolution(48, 48))
        self.head = nn.Linear(48, 10)

    def forward(self, x):  # [N, 1, H, W] -> [N, 10]
        x = F.relu(self.down(F.relu(self.stem(x))))
        x = F.relu(x + self.block(x))  # the sum couples the channels of `down` and of the block's last layer
        return self.head(x.mean((2, 3)))


def fashion(folder):
    def read(name, header):
        return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header))

    def part(name):
        images = read(f"{name}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255
        return TensorDataset(images, read(f"{name}-labels-idx1-ubyte.gz", 8).long())

    if not folder.is_dir():
        raise SystemExit(f"There is no {folder}: install dataset-fashion-mnist, or give --data or --quick.")
    return *random_split(part("train"), [55_000, 5_000]), part("t10k")


def digits():
    data = load_digits()
    images = torch.tensor(data.images / 16).float()[:, None]
    return random_split(TensorDataset(images, torch.tensor(data.target)), [0.6, 0.2, 0.2])


def build(folder=FASHION, quick=False):
    """A trained model, and its training, validation and test data."""
    torch.manual_seed(0)
    train, val, test = digits() if quick else fashion(folder)
    model, loader = ResidualCNN(), DataLoader(train, batch_size=64, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, epochs=3, steps_per_epoch=len(loader))
    for _ in range(3):
        for images, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    return model.eval(), loader, val, test


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=FASHION)
    parser.add_argument("--out", type=Path, default=Path("cnn-out"))
    parser.add_argument("--quick", action="store_true", help="a few seconds, on scikit-learn's digits")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    model, train, val, test = build(options.data, options.quick)
    image = test[0][0][None]
    print(sentei.inspect(model, image), "\n")

    result = sentei.shrink(model, train, val, test=test, cost="macs", keep=0.25, steps=30 if options.quick else 1500)
    print(result)

    # The file holds the new widths, so it loads into a fresh instance of the unchanged class.
    sentei.save(result.model, options.out / "model.sentei")
    small = sentei.load(options.out / "model.sentei", ResidualCNN()).eval()

    net, pixels = sentei.compile(small, image), image.numpy()
    with torch.inference_mode():
        seconds = race({"PyTorch": lambda: model(image), "sentei": lambda: net(pixels)})
    print(f"\nOne image: {seconds['PyTorch'] * 1e6:.0f} µs before, {seconds['sentei'] * 1e6:.1f} µs after.")
    result.report(options.out / "report.html", [Figure("time, PyTorch to compiled", *seconds.values(), "seconds")])


if __name__ == "__main__":
    main()
