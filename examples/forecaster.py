"""Shrink a GRU forecaster under a metric and a loss of your own, then feed it one reading at a time.

The data is a recording of a membrane potential, 12,000 readings, which comes with Matplotlib as sample data.
"""

import argparse

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import cbook
from torch import nn

import sentei

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a few seconds, and a worse model")
options = parser.parse_args()

PAST, AHEAD = 24, 4


class Forecaster(nn.Module):
    def __init__(self, units):
        super().__init__()
        self.gru = nn.GRU(1, units, batch_first=True)
        self.head = nn.Linear(units, AHEAD)

    def forward(self, x):  # readings [N, time, 1] -> how far each of the next ones is from the last [N, AHEAD]
        return self.head(self.gru(x)[0][:, -1])


def relative_error(outputs, targets):
    """The absolute error, as a share of that of forecasting no change. Below 1, the model is of use."""
    return (outputs - targets).abs().mean() / targets.abs().mean()


def windows(readings):
    past, future = readings.unfold(0, PAST + AHEAD, 1).split([PAST, AHEAD], dim=1)
    return past[..., None].clone(), future - past[:, -1:]


torch.manual_seed(0)
series = torch.tensor(np.fromfile(cbook.get_sample_data("membrane.dat", asfileobj=False), "<f4"))
series = (series - series[:7000].mean()) / series[:7000].std()
# Split by time, not at random: neighbouring windows overlap, and would leak the answers.
train, val, test = map(windows, series.tensor_split([7000, 9000]))

model, steps = (Forecaster(24), 80) if options.quick else (Forecaster(64), 1500)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=2e-2, total_steps=steps)
for rows in torch.randint(len(train[0]), (steps, 64)):
    optimizer.zero_grad()
    F.l1_loss(model(train[0][rows]), train[1][rows]).backward()
    optimizer.step()
    schedule.step()

# For an error, max_drop is relative: this allows it to grow by 5%.
result = sentei.shrink(
    model.eval(),
    train,
    val,
    test=test,
    metric=(relative_error, "lower"),
    loss=F.l1_loss,
    max_drop=0.05,
    steps=30 if options.quick else None,
)
print(result)

# A stream keeps the GRU's state, so each new reading costs one step and not a whole window.
window = test[0][:1]
net = sentei.compile(result.model, window)
stream = net.stream()
for reading in window[0]:
    forecast = stream.step(reading[None])
print("\nstreamed:    ", forecast[0].round(3))
print("whole window:", net(window)[0].round(3))
print("what came:   ", test[1][0].numpy().round(3))
