"""Tiny seeded tasks with trained models, for the tests of `shrink`."""

import copy
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn


def fit(model, inputs, targets, loss=F.cross_entropy, steps=60, rate=0.02):
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model(*inputs), targets).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model.eval()


def mlp(outputs=3, hidden=32):
    return nn.Sequential(nn.Linear(6, hidden), nn.ReLU(), nn.Linear(hidden, 16), nn.ReLU(), nn.Linear(16, outputs))


def points(count, seed):
    """Three classes, each the largest of three sums."""
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, :3] + x[:, 3:].abs()).argmax(1)


@cache
def _classifier():
    torch.manual_seed(0)
    x, y = points(512, 0)
    return fit(mlp(), (x,), y)


def classifier():
    """A trained model, and its training and validation pairs."""
    return copy.deepcopy(_classifier()), points(512, 0), points(600, 1)


def parameters(model):
    return sum(p.numel() for p in model.parameters())


def accuracy(model, pair):
    with torch.no_grad():
        return (model(pair[0]).argmax(1) == pair[1]).double().mean().item()


def same_weights(a, b):
    ours, theirs = a.state_dict(), b.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
