"""Attention runs a few rows at a time where that is right, and only there."""

import numpy as np
import pytest
from c_code import run_exported
from graphs import N, T, assert_close, f, inputs_for

from sentei.codegen.index import evaluate as size_at
from sentei.codegen.machine import AVX2
from sentei.graph import composite, ops
from sentei.graph.chains import find_chains
from sentei.graph.evaluate import evaluate
from sentei.graph.fusion import fuse
from sentei.graph.ir import Graph
from sentei.graph.passes import simplify
from sentei.graph.rewrite import rewrite
from sentei.graph.schedule import schedule
from sentei.targets.host import Executable


def scores(q, k):
    return ops.matmul(q, ops.move_axis(k, -1, -2)) * 0.3


def with_weights(q, k, v):
    weights = composite.softmax(scores(q, k), -1)
    return ops.matmul(weights, v), weights


def twice(q, k, v):
    weights = composite.softmax(scores(q, k), -1)
    return ops.matmul(weights, v) + ops.matmul(weights, k)


def as_right_side(q, k, v):
    weights = f("tanh", scores(q, k))
    return ops.matmul(weights, weights * 0.1)


# Each with its number of chains.
FORMS = {
    "plain": (lambda q, k, v: ops.matmul(composite.softmax(scores(q, k), -1), v) + q, 1),
    "causal": (lambda q, k, v: composite.attention(q, k, v, causal=True), 1),
    "masked": (
        lambda q, k, v: composite.attention(q, k, v, f("less", ops.move_axis(ops.narrow(k, 3, 0, 1), 2, 3), 0.5)),
        1,
    ),
    "shared_keys": (lambda q, k, v: composite.attention(q, ops.narrow(k, 1, 0, 1), ops.narrow(v, 1, 1, 1)), 1),
    "one_query": (lambda q, k, v: composite.attention(ops.narrow(q, 2, 0, 1), k, v), 1),
    "no_keys": (lambda q, k, v: ops.matmul(scores(q, ops.narrow(k, 2, 0, 0)), ops.narrow(v, 2, 0, 0)) + q, 1),
    "one_key": (lambda q, k, v: ops.matmul(f("exp", scores(q, ops.narrow(k, 2, 0, 1))), ops.narrow(v, 2, 0, 1)), 1),
    "no_softmax": (lambda q, k, v: ops.matmul(scores(q, k), v), 1),
    "stacked": (lambda q, k, v: composite.attention(composite.attention(q, k, v), v, k), 2),
    "down_columns": (lambda q, k, v: ops.matmul(composite.softmax(scores(q, k), -2), v), 0),
    "over_heads": (lambda q, k, v: ops.matmul(composite.softmax(scores(q, k), 1), v), 0),
    "with_weights": (with_weights, 0),
    "twice": (twice, 0),
    "as_right_side": (as_right_side, 0),
}


def build(name):
    graph = Graph(example={"N": 2, "T": 53})
    results = FORMS[name][0](*(graph.input(x, np.float32, (N, 3, T, 5)) for x in "qkv"))
    graph.outputs = {f"y{i}": y for i, y in enumerate(results if isinstance(results, tuple) else [results])}
    return graph


@pytest.mark.parametrize("name", FORMS)
def test_against_numpy(name):
    graph = build(name)
    simple = simplify(graph)
    assert len({id(chain) for chain in find_chains(simple, fuse(simple, AVX2)).values()}) == FORMS[name][1]
    call = Executable(simple).call
    for batch, length in [(1, 1), (0, 3), (2, 47), (1, 48), (3, 49), (1, 150)]:
        inputs = inputs_for(graph, N=batch, T=length)
        assert_close(call(*inputs), evaluate(graph, inputs))
    fixed = simplify(rewrite(graph, sizes={"N": 1, "T": 150}))
    assert_close(Executable(fixed).call(*inputs), evaluate(graph, inputs))


@pytest.mark.parametrize(("name", "target"), [("causal", "cortex-m4"), ("masked", "simd128"), ("stacked", "portable")])
def test_as_c(name, target, tmp_path):
    graph = build(name)
    inputs = inputs_for(graph, **graph.example)
    expected = evaluate(graph, inputs)
    assert_close(run_exported(graph, tmp_path, inputs, expected, target), expected)


@pytest.mark.parametrize("name", ["plain", "masked"])
def test_memory_grows_with_the_length_and_not_its_square(name):
    program = schedule(simplify(build(name)), AVX2)

    def scratch(length):
        sizes = {"N": 1, "T": length}
        for let in program.lets:
            sizes[let.name] = size_at(let.value, sizes)
        return size_at(program.scratch_bytes, sizes)

    assert scratch(10_000) < 11 * scratch(1000)
