"""Calibration data in the forms that users have it."""

import itertools

import numpy as np
import pytest
import torch
from graphs import N, T, cell, dense
from narrow import graph_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sentei
from sentei.graph import ops
from sentei.runtime.calibration import read_calibration

X = torch.randn(40, 7, 3, generator=torch.Generator().manual_seed(0))
Y, LABELS = X[:, :, :2] * 2, torch.arange(40)
ONE = graph_of(lambda x: dense(x, 2), (N, 7, 3))
TWO = graph_of(lambda x, y: dense(x, 2) + y, (N, 7, 3), (N, 7, 2))


def samples(graph, data, axis=0):
    """The first input of every sample that was read, in a fixed order."""
    rows = np.concatenate([np.moveaxis(batch[0], axis, 0) for batch in read_calibration(graph, data)])
    return rows[np.argsort(rows.reshape(len(rows), -1)[:, 0])]


EXPECTED = X[X[:, 0, 0].argsort()].numpy()
FORMS = {
    "tensor": (ONE, X),
    "float64 array": (ONE, X.double().numpy()),
    "with gradient": (ONE, X.clone().requires_grad_()),
    "tuple of one": (ONE, (X,)),
    "with labels": (ONE, (X, LABELS)),
    "with targets of the same shape": (ONE, (X, X * 100)),
    "list with labels": (ONE, [X, LABELS]),
    "split": (ONE, X.split(9)),
    "two batches": (ONE, list(X.split(20))),
    "samples": (ONE, list(X)),
    "stack of inputs": (ONE, X[:, None]),
    "dataset": (ONE, TensorDataset(X, LABELS)),
    "pairs with plain labels": (ONE, [(x, 3) for x in X]),
    "loader": (ONE, DataLoader(TensorDataset(X, LABELS), 16, shuffle=True)),
    "loader without labels": (ONE, DataLoader(X, 16)),
    "dictionaries": (ONE, DataLoader([{"x0": x, "label": 1} for x in X], 16)),
    "two inputs": (TWO, (X, Y)),
    "two inputs with labels": (TWO, ((X, Y), LABELS)),
    "two inputs by name": (TWO, {"x1": Y, "x0": X}),
    "two inputs from a loader": (TWO, DataLoader(TensorDataset(X, Y, LABELS), 16)),
    "a batch fixed at one": (graph_of(lambda x: dense(x, 2), (1, 7, 3)), X),
    "samples for a batch fixed at one": (graph_of(lambda x: dense(x, 2), (1, 7, 3)), TensorDataset(X)),
    "a batch fixed at eight": (graph_of(lambda x: dense(x, 2), (8, 7, 3)), X),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(name):
    np.testing.assert_array_equal(samples(*FORMS[name]), EXPECTED)


def test_samples_for_a_model_with_time_first():
    graph = graph_of(lambda x: ops.recurrent(x, cell("gru", 3, 4))[0], (7, N, 3))
    np.testing.assert_array_equal(samples(graph, TensorDataset(X), 1), EXPECTED)
    np.testing.assert_array_equal(samples(graph, X.transpose(0, 1), 1), EXPECTED)


def test_sequences_of_different_lengths():
    batches = read_calibration(graph_of(lambda x: dense(x, 2), (N, T, 3)), (x[: 3 + i % 2] for i, x in enumerate(X)))
    assert [batch[0].shape for batch in batches] == [(20, 3, 3), (20, 4, 3), (20, 1, 3)]


def test_much_data_is_sampled_evenly():
    graph = graph_of(lambda x: dense(x, 2), (N, 1))
    rising = np.arange(1e6, dtype=np.float32)[:, None]
    endless = (rising[i * 1000 : (i + 1) * 1000] for i in itertools.count())
    for data, end in [(rising, 1e6), (TensorDataset(torch.from_numpy(rising)), 1e6), (endless, 65536)]:
        kept = samples(graph, data)[:, 0]
        assert 1000 < len(kept) <= 2048
        assert np.diff([0, *kept, end]).max() < end / 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "needs calibration"),
        ({"precision": "int16", "calibration": X}, "only for"),
        ({"precision": "int4"}, "must be one of"),
        ({"precision": "int8", "calibration": []}, "empty"),
        ({"precision": "int8", "calibration": X[:0]}, "empty"),
        ({"precision": "int8", "calibration": "data.npy"}, "not str"),
        ({"precision": "int8", "calibration": Y}, r"calibration.*has shape"),
        ({"precision": "int8", "calibration": X.long()}, r"calibration.*int64"),
        ({"precision": "int8", "calibration": {"image": X}}, "but no 'input'"),
        ({"precision": "int8", "calibration": X / 0}, "NaN or infinity"),
        ({"precision": "int8", "calibration": X * 0}, "zero all through"),
    ],
)
def test_errors(options, message):
    with pytest.raises(sentei.SenteiError, match=message):
        sentei.compile(nn.Linear(3, 2), X[:1], **options)


def test_compile_from_pytorch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 16), nn.LayerNorm(16), nn.Linear(16, 9), nn.GELU(), nn.Softmax(-1)).eval()
    tokens = torch.randint(40, (30, 6))
    net = sentei.compile(model, tokens[:1], precision="int8", calibration=DataLoader(tokens, 8))
    np.testing.assert_allclose(net(tokens), model(tokens).detach(), atol=5e-3)
