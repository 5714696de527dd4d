"""Every kernel, printed as C, against NumPy."""

import itertools

import pytest
from c_code import SCALAR_TARGETS, VECTOR_TARGETS, run_exported
from graphs import CASES, assert_close, build, inputs_for

from sentei.graph.evaluate import evaluate


@pytest.mark.parametrize(
    ("name", "target"),
    [pair for each in (SCALAR_TARGETS, VECTOR_TARGETS) for pair in zip(CASES, itertools.cycle(each))],
)
def test_under_sanitizers(name, target, tmp_path):
    graph = build(name)
    inputs = inputs_for(graph, **graph.example)
    expected = evaluate(graph, inputs)
    assert_close(run_exported(graph, tmp_path, inputs, expected, target), expected)
