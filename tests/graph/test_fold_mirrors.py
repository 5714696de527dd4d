"""Folded filter banks against the convolutions that they replace."""

import numpy as np
import pytest
from graphs import N, T, assert_close, inputs_for, w

from sentei.graph import ops
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.graph.passes.fold_mirrors import fold_mirrors
from sentei.runtime import Net


def mirrored(taps, *signs):
    halves = np.split(w(70, taps), len(signs))
    return np.concatenate([half + sign * half[:, ::-1] for half, sign in zip(halves, signs, strict=True)])


BANKS = {
    "fourier": (np.pad(mirrored(127, 1, -1), [(0, 0), (1, 0)]), 64, True),
    "odd_first": (mirrored(80, -1, 1), 24, True),
    "band_pass": (mirrored(65, 1), 100, True),
    "three_runs": (mirrored(64, 1, -1, 1, 1, 1), 32, False),
    "nearly": (mirrored(64, 1) + w(70, 64) * np.float32(1e-5), 32, False),
}


@pytest.mark.parametrize("name", BANKS)
def test_same_answer(name):
    weight, stride, folds = BANKS[name]
    graph = Graph(structure="y")
    graph.outputs = {"y": ops.conv(graph.input("x", np.float32, (N, 1, T)), weight[:, None], w(70), stride=[stride])}
    assert any(node.op == "conv" for node in fold_mirrors(graph).nodes) != folds
    net = Net(graph)
    for length in (weight.shape[1], 333):
        inputs = inputs_for(graph, N=2, T=length)
        assert_close([net(*inputs)], evaluate(graph, inputs))
