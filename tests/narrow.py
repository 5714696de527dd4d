"""Helpers for the tests of int8 and int16."""

from functools import cache

import numpy as np
from graphs import build, inputs_for

from sentei.graph.ir import Graph
from sentei.graph.passes import simplify
from sentei.runtime.precision import calibrated


def graph_of(function, *shapes, **example):
    graph = Graph(example=example or {"N": 2, "T": 5})
    outputs = function(*(graph.input(f"x{i}", np.float32, shape) for i, shape in enumerate(shapes)))
    graph.outputs = {f"y{i}": y for i, y in enumerate(outputs if isinstance(outputs, list | tuple) else [outputs])}
    return simplify(graph)


def in_int8(graph, *calibration):
    return calibrated(graph, "int8", [calibration or tuple(inputs_for(graph, N=16, T=9))])


@cache
def int8_case(name):
    """A row of graphs.CASES, in float and in int8."""
    graph = simplify(build(name))
    return graph, in_int8(graph)


def assert_same_bits(got, expected):
    for a, b in zip(got, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
