"""Winograd's method against NumPy's direct convolution, where tiles fit, overhang and interleave."""

import numpy as np
import pytest
from graphs import N, T, assert_close, conv, inputs_for, relu

from sentei.graph import ops
from sentei.graph.evaluate import evaluate
from sentei.graph.groups import winograd_schemes
from sentei.graph.ir import Graph
from sentei.runtime import Net
from sentei.targets.host.processor import this_processor

CASES = {
    "1-D": ((N, 41, T), lambda x: relu(conv(x, 49, 3, pad=1))),
    "1-D, dilated": ((N, 48, T), lambda x: conv(x, 48, 3, pad=3, dilation=[3]) + x),
    "1-D, fixed": ((N, 48, 66), lambda x: conv(x, 57, 3)),
    "1-D, pooled": ((N, 48, T), lambda x: ops.pool(conv(x, 48, 3, pad=2), "max", (2,), stride=(2,))),
    "2-D": ((N, 19, 5, T), lambda x: conv(x, 33, 3, 3, pad=1)),
    "1-D, fixed and dilated": ((N, 48, 59), lambda x: conv(x, 48, 3, pad=3, dilation=[3]) + x),
    "2-D, a small image": ((N, 32, 7, 7), lambda x: conv(x, 32, 3, 3, pad=1) + x),
    "2-D, fixed and pooled": (
        (N, 32, 7, 11),
        lambda x: ops.pool(conv(x, 32, 3, 3, pad=1), "max", (2, 2), stride=(2, 2)),
    ),
    "2-D, dilated": ((N, 32, 8, T), lambda x: conv(x, 32, 3, 3, pad=2, dilation=[2, 2])),
    "2-D, pooled": ((N, 32, 7, T), lambda x: ops.pool(relu(conv(x, 32, 3, 3, pad=2)), "sum", (2, 2), stride=(2, 2))),
}


@pytest.mark.parametrize("name", CASES)
def test_any_length(name):
    shape, function = CASES[name]
    graph = Graph(example={"N": 1, "T": 96})
    graph.outputs["y"] = function(graph.input("x", np.float32, shape))
    assert all(winograd_schemes(node, this_processor().machine) for node in graph.nodes if node.op == "conv")
    net = Net(graph)
    for batch, length in [(1, 1), (3, 2), (2, 13), (1, 96), (2, 111), (0, 5)]:
        inputs = inputs_for(graph, N=batch, T=length)
        assert_close([net(*inputs)], evaluate(graph, inputs), 5e-6)
