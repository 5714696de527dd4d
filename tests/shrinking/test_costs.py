import numpy as np
import pytest
import torch
from torch import nn
from toy_tasks import classifier

import sentei
from sentei.channels import trace
from sentei.shrinking.batches import Batch
from sentei.shrinking.costs import Cost


class Last(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 64, batch_first=True), nn.Linear(64, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def sequences():
    torch.manual_seed(0)
    return Last().eval(), torch.randn(64, 6, 5)


def test_macs_are_counted_for_one_sample():
    model, x = sequences()
    result = sentei.shrink(model, x, x, cost="macs", max_cost=20_000, steps=0)
    units = result.model.head.in_features
    assert 18_000 < result.run.after.cost == 6 * 4 * units * (5 + units) + 3 * units <= 20_000


def test_the_host_cost_gives_whole_vectors():
    model, x = sequences()
    cost = Cost("host", "float32", model, trace(model, x), Batch((x,), {}, None, len(x)))
    below, whole, above = cost(np.outer([47, 48, 49], cost.widths > 0))
    assert above - whole > 3 * (whole - below)  # 48 units fill their vectors on any processor
    result = sentei.shrink(model, x, x, cost="host", max_cost=above - 1, steps=0, method="reconstruct")
    assert result.met and result.model.head.in_features == 48


def test_the_host_cost_knows_where_winograds_method_saves_work():
    def estimate(stride):  # the same multiply-adds at either stride
        model, x = nn.Conv2d(64, 64, 3, stride, 1), torch.randn(1, 64, 16 * stride, 16 * stride)
        return Cost("host", "float32", model, trace(model, x), Batch((x,), {}, None, 1)).size().cost

    assert 0.3 < estimate(1) / estimate(2) < 0.6


@pytest.mark.parametrize(("cost", "field"), [("cortex-m4", "cycles"), ("flash", "flash")])
def test_the_estimates_for_a_device_are_near_the_measurement(cost, field):
    model, x = sequences()
    result = sentei.shrink(model, x, x, cost=cost, keep=0.3, steps=0, method="reconstruct")
    measured = getattr(sentei.compile(result.model, x[:1]).measure("cortex-m4", x[:1]), field)
    assert result.run.after.cost == pytest.approx(measured, rel=0.2)


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_precision_judges_the_quantised_model(precision):
    model, (x, _), _ = classifier()
    result = sentei.shrink(model, x, x, keep=0.5, steps=0, precision=precision, metric="mse")
    net = sentei.compile(result.model, x, precision=precision, calibration=result.calibration)
    with torch.no_grad():
        quantised, exact = (((y - model(x)) ** 2).mean().item() for y in (torch.tensor(net(x)), result.model(x)))
    assert result.score == pytest.approx(quantised, rel=1e-5) and result.score != exact
