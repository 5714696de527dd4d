"""The composite operators' corners against NumPy and PyTorch. The importers' tests cover their usual paths."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sentei import SenteiError
from sentei.codegen.index import symbol
from sentei.graph import composite
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph

T = symbol("T")


def w(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def run(function, x, free=False, example=None):
    """With `free`, the last axis is symbolic."""
    graph = Graph(example=example or {})
    shape = (*x.shape[:-1], T) if free else x.shape
    graph.outputs["y"] = function(graph.input("x", x.dtype, shape))
    return evaluate(graph, [x])[0]


def close(got, expected, tolerance=2e-6):
    assert got.shape == tuple(expected.shape)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("free", [False, True])
def test_slices_are_pythons(free):
    x, bounds = w(6), [None, -9, -6, -2, 0, 1, 5, 6, 9, 2**63 - 1, -(2**63)]
    for start, stop, step in itertools.product(bounds, bounds, [1, 2, -1, -3]):
        expected = x[start:stop:step]
        if expected.size or not free:
            bounded = {"start": start, "stop": stop, "step": step}
            close(run(lambda x, s=bounded: composite.python_slice(x, 0, **s), x, free, {"T": 6}), expected)


def test_a_slice_that_would_be_cut_short_fails_unless_the_example_was():
    with pytest.raises(SenteiError, match="reaches position 5"):
        run(lambda x: composite.python_slice(x, 0, 0, 5), w(3), True, {"T": 8})
    for size in (3, 8):
        close(run(lambda x: composite.python_slice(x, 0, 0, 5), w(size), True, {"T": 4}), w(size)[:5])


@pytest.mark.parametrize("free", [False, True])
def test_pooling_in_ceil_mode(free):
    for size, k, s, counted in itertools.product([4, 5, 7], [1, 2, 3, 4], [1, 2, 3, 5], [False, True]):
        x, p = w(1, 2, size), k // 2
        options = {"stride": [s], "padding": [(p, p)], "ceil_mode": True, "count_padding": counted, "kernel": [k]}
        got = run(lambda x, o=options: composite.pool(x, "mean", **o), x, free)
        close(got, F.avg_pool1d(torch.from_numpy(x), k, s, p, True, counted))


@pytest.mark.parametrize("free", [False, True])
def test_transposed_convolution(free):
    x = w(2, 4, 5)
    for k, s, p, d in itertools.product([1, 2, 3, 5], [1, 2, 3], [0, 1, 2], [1, 2]):
        weight, bias = w(4, 3, k), w(6)
        options = {"stride": [s], "padding": [(p, p)], "output_padding": [s - 1], "dilation": [d], "groups": 2}
        got = run(lambda x, a=(weight, bias), o=options: composite.conv_transpose(x, *a, **o), x, free)
        close(got, F.conv_transpose1d(*map(torch.from_numpy, (x, weight, bias)), s, p, s - 1, 2, d), 1e-5)


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_wider_than_the_axis(mode):
    close(run(lambda x: composite.pad(x, [(7, 4)], mode), w(2, 3)), np.pad(w(2, 3), [(0, 0), (7, 4)], mode))


@pytest.mark.parametrize(
    ("size", "reverse", "exclusive"), list(itertools.product([5, 90], [False, True], [False, True]))
)
def test_running_sums(size, reverse, exclusive):
    x, order = w(2, size), slice(None, None, -1 if reverse else 1)
    expected = x[:, order].cumsum(1)[:, order] - exclusive * x
    close(run(lambda x: composite.cumsum(x, 1, exclusive=exclusive, reverse=reverse), x), expected, 1e-5)


@pytest.mark.parametrize("name", ["sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh"])
def test_functions_keep_their_relative_accuracy_over_the_whole_range(name):
    sizes = np.concatenate([np.geomspace(1e-20, 80, 400), [0, 1, 1e30, np.inf, np.nan]]).astype(np.float32)
    x = np.concatenate([sizes, -sizes])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run(getattr(composite, name), x), expected, rtol=1e-6)


def test_a_repeated_label_takes_the_diagonal():
    close(run(lambda x: composite.einsum("iji->ji", [x]), w(3, 2, 3)), np.einsum("iji->ji", w(3, 2, 3)))
