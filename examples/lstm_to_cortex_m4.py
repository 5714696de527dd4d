"""Train an LSTM, shrink it for a Cortex-M4, write it as int8 C, and run that C on an emulated core.

The data is scikit-learn's handwritten digits (Alpaydin and Kaynak), each read as eight rows of eight pixels.
Needs `pip install "sentei[mcu]"`.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import sentei
from sentei.report import Figure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("lstm-out"))
parser.add_argument("--quick", action="store_true", help="a few seconds, and a worse model")
options = parser.parse_args()


class Reader(nn.Module):
    def __init__(self, units):
        super().__init__()
        self.lstm = nn.LSTM(8, units, batch_first=True)
        self.head = nn.Linear(units, 10)

    def forward(self, x):  # [N, rows, 8] -> [N, 10]
        return self.head(self.lstm(x)[0][:, -1])


torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images / 8 - 0.6).float(), torch.tensor(digits.target)
test_rows, val_rows, train_rows = torch.randperm(len(images)).tensor_split([360, 720])
copies = train_rows.repeat(24)  # with noise, since so few digits are soon memorised
train = images[copies] + 0.35 * torch.randn(len(copies), 8, 8), labels[copies]
val, test = (images[val_rows], labels[val_rows]), (images[test_rows], labels[test_rows])

# 1. Train as you always do.
model, steps = (Reader(32), 100) if options.quick else (Reader(64), 800)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=2e-2, total_steps=steps)
for rows in torch.randint(len(copies), (steps, 64)):
    optimizer.zero_grad()
    F.cross_entropy(model(train[0][rows]), train[1][rows], label_smoothing=0.1).backward()
    optimizer.step()
    schedule.step()

# 2. Find the fewest cycles within 1.5 points. Every candidate is scored as it will run: in int8.
goal = {"keep": 0.5, "steps": 30} if options.quick else {"max_drop": 0.015}
result = sentei.shrink(model.eval(), train, val, test=test, cost="cortex-m4", precision="int8", **goal)
print(result)

# 3. Write the C library: digits_run for a whole digit, and digits_step for one row at a time.
example = test[0][:1]
net = sentei.compile(result.model, example, precision="int8", calibration=result.calibration)
net.export(options.out / "firmware", format="c", name="digits", target="cortex-m4")

# 4. Cross-compile that C and run it under emulation, beside the original in float.
before = sentei.compile(model, example).measure("cortex-m4", example)
after = net.measure("cortex-m4", example)
print(f"\nThe original, in float:\n{before}\n\nShrunk, in int8:\n{after}")
print("\nThe core gives the same bits as this computer:", bool((after.outputs == net(example)).all()))

figures = [
    Figure("cycles", before.cycles, after.cycles, note="estimated, on a Cortex-M4"),
    Figure("flash", before.flash, after.flash, "bytes"),
    Figure("RAM", before.ram, after.ram, "bytes"),
]
result.report(options.out / "report.html", figures)
