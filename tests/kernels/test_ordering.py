"""Sorting and writes through indices on long axes, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sentei


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def rows(length):
    """Random, with ties and special values, ascending, descending, and constant."""
    torch.manual_seed(length)
    x = torch.randn(length)
    special = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1.0])[torch.randint(7, (length,))]
    return torch.stack([x, special, x.sort()[0], -x.sort()[0], torch.full((length,), -torch.inf)])


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("count", [1, 7, 40, 100, 128])
def test_the_first_few_are_those_of_a_stable_sort(count, largest):
    net = sentei.compile(Applied(lambda x: x.topk(count, largest=largest)[1]), rows(200), dynamic={"x": [0, 1]})
    for x in map(rows, (count, count + 9, 128, 129, 5003)):
        np.testing.assert_array_equal(net(x), x.argsort(descending=largest, stable=True)[:, :count])


@pytest.mark.parametrize("dtype", [torch.int16, torch.int64])
def test_many_of_a_long_row_of_integers(dtype):
    torch.manual_seed(0)
    limits = torch.iinfo(dtype)
    edges = torch.tensor([limits.min, limits.min + 1, -1, 0, limits.max - 1, limits.max], dtype=dtype)
    x = torch.stack([torch.randint(limits.min, limits.max, (3001,), dtype=dtype), edges[torch.randint(6, (3001,))]])
    net = sentei.compile(Applied(lambda x: (x.topk(700)[1], x.topk(700, largest=False)[1])), x)
    for ours, descending in zip(net(x), (True, False), strict=True):
        np.testing.assert_array_equal(ours, x.argsort(descending=descending, stable=True)[:, :700])


def test_a_million_elements_sort_and_scatter_back():
    def unsorted(x):
        values, places = x.sort(stable=True)
        return places, torch.zeros_like(x).scatter(1, places, values), (x > 0).cumsum(1)

    net = sentei.compile(Applied(unsorted), rows(9), dynamic={"x": [0, 1]})
    for x in map(rows, (1, 2, 3, 200_001)):
        for ours, theirs in zip(net(x), unsorted(x), strict=True):
            np.testing.assert_array_equal(ours, theirs)


def gates(x):
    """A softmax over the two largest, as in a mixture of experts."""
    return (x + torch.full_like(x, -torch.inf).scatter(-1, x.topk(2)[1], 0.0)).softmax(-1)


def spread(x):
    return torch.zeros_like(x).index_add(-1, torch.tensor([0, 0, 3, 3, 3, 5]), x)


@pytest.mark.parametrize("function", [gates, spread])
def test_in_int8_and_as_a_stream(function):
    torch.manual_seed(0)
    x = torch.rand(4, 30, 6).argsort() - 2.5  # no two are close enough for rounding to swap them
    model = Applied(lambda x: function(x + F.pad(x, (0, 0, 1, 0))[:, :-1].cumsum(2) / 64).cumsum(1) / 30)
    net = sentei.compile(model, x, precision="int8", calibration=x, dynamic={"x": [0, 1]})
    np.testing.assert_allclose(net(x), model(x), atol=5e-3)
    net = sentei.compile(model, x, dynamic={"x": [0, 1]})
    stream = net.stream()
    np.testing.assert_allclose(np.stack([stream.step(x[:, t]) for t in range(30)], 1), model(x), atol=1e-5)
