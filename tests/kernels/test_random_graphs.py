"""Random chains of operators against NumPy, to meet the ways that views, fusion, placement and batching combine."""

import random

import numpy as np
import pytest
from graphs import N, T, assert_close, cell, conv, dense, f, inputs_for, relu, softmax, w

from sentei.codegen.index import product, symbols, typical
from sentei.graph import ops
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.graph.passes import simplify
from sentei.graph.rewrite import rewrite
from sentei.runtime import Net

WIDTHS = [1, 2, 3, 8, 9, 17, 26]


def narrowed(rng, x, axis):
    size = x.shape[axis]
    options = [(0, 1, 1), (size - 1, 1, 1), (size - 1, size, -1), (0, (size + 1) // 2, 2)]
    return ops.narrow(x, axis, *rng.choice(options))


def reshaped(rng, x, axis):
    shape = list(x.shape)
    if isinstance(shape[axis], int) and shape[axis] % 2 == 0 and x.rank < 5:
        shape[axis : axis + 1] = [2, shape[axis] // 2]
    elif axis + 1 < x.rank:
        end = rng.randint(axis + 2, x.rank)
        shape[axis:end] = [product(shape[axis:end])]
    else:
        shape.insert(rng.randint(0, x.rank), 1)
    return ops.reshape(x, shape)


def windowed(rng, x):
    axes, kernel = x.rank - 2, rng.choice([1, 2, 3, 3])
    stride = [rng.choice([1, 1, 2, kernel])] * axes
    if rng.random() < 0.4:
        padding = [(kernel // 2, kernel // 2) if symbols(s) or s < kernel else (0, 0) for s in x.shape[2:]]
        return ops.pool(x, rng.choice(["max", "sum"]), [kernel] * axes, stride=stride, padding=padding)
    groups = rng.choice([1, 1, x.shape[1]])
    out = rng.choice(WIDTHS) if groups == 1 else groups * rng.choice([1, 1, 2])
    return conv(x, out, *[kernel] * axes, groups=groups, pad=kernel // 2, stride=stride)


def step(rng, x, earlier):
    axis = rng.randrange(x.rank)
    alike = rng.choice([y for y in earlier if y.shape == x.shape])
    moves = [
        lambda: relu(x),
        lambda: f("tanh", x),
        lambda: x * alike + 0.5,
        lambda: x - ops.reduce(x, rng.choice(["max", "min"]), [axis], keep=True),
        lambda: ops.reduce(x, "sum", [axis], keep=x.rank == 1 or rng.random() < 0.5) * 0.3,
        lambda: softmax(x),
        lambda: ops.transpose(x, rng.sample(range(x.rank), x.rank)),
        lambda: narrowed(rng, x, axis),
        lambda: reshaped(rng, x, axis),
        lambda: ops.concat(rng.sample([x, alike, x * 2], rng.choice([2, 3])), axis),
        lambda: ops.pad(x, [(rng.randrange(2), rng.randrange(3)) for _ in range(x.rank - axis)], 0.5),
        lambda: ops.expand(x, [3 if size == 1 else size for size in x.shape]),
    ]
    if isinstance(x.shape[axis], int):
        moves.append(lambda: x * w(x.shape[axis], *[1] * (x.rank - axis - 1)) + 1)
        moves.append(lambda: ops.gather(x, x.graph.constant([0, -1, 0]), axis))
    if isinstance(x.shape[-1], int):
        moves += [lambda: dense(x, rng.choice(WIDTHS))] * 3
    if x.rank > 1:
        moves.append(lambda: f("tanh", ops.matmul(x, ops.move_axis(alike, -1, -2)) * 0.1))
    if x.rank == 3 and isinstance(x.shape[-1], int):
        layer = cell(rng.choice(["lstm", "gru"]), x.shape[-1], rng.choice(WIDTHS))
        moves.append(lambda: rng.choice(ops.recurrent(x, layer, reverse=rng.random() < 0.5)))
    if x.rank in (3, 4) and isinstance(x.shape[1], int):
        moves += [lambda: windowed(rng, x)] * 5
    return rng.choice(moves)()


def random_graph(seed):
    rng, graph = random.Random(seed), Graph()
    shape = [N, *(rng.choice([T, *WIDTHS[1:]]) for _ in range(rng.randint(1, 3)))]
    values = [graph.input("x", np.float32, tuple(shape))]
    while len(values) < 9:
        y = step(rng, values[-1], values)
        if typical(product(y.shape), 8) < 100_000 and y.rank < 6:
            values.append(y)
        elif rng.random() < 0.2:
            break
    graph.outputs = {"y": values[-1], "z": rng.choice(values)}
    return graph


@pytest.mark.parametrize("seed", range(100))
def test_random_graph(seed):
    graph = random_graph(seed)
    trials = [{"N": 1, "T": 1}, {"N": 3, "T": 10}, {"N": 14, "T": 3}]
    fixed = seed % 3 == 0
    net = Net(simplify(rewrite(graph, sizes=trials[1]) if fixed else graph))
    for sizes in trials[1:2] if fixed else trials:
        inputs = inputs_for(graph, **sizes)
        assert_close(net(*inputs), evaluate(graph, inputs), 1e-4)
