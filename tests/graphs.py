"""Small graphs, one a row, that every back end must compute as NumPy does."""

import numpy as np

from sentei.codegen.index import Expr, evaluate, symbol
from sentei.graph import composite, ops
from sentei.graph.ir import Graph
from sentei.graph.operators import ELEMENTWISE
from sentei.kernels.activations import HARD_SIGMOID, HARD_TANH, RELU, Activation
from sentei.kernels.cell import GATES, Cell

N, T = symbol("N"), symbol("T")
f = ops.apply


def w(*shape):
    fan_in = np.prod(shape[1:]) if len(shape) > 1 else 4
    return (np.random.default_rng(shape).standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32)


def relu(x):
    return ops.activate(x, RELU)


def conv(x, out, *kernel, groups=1, pad=0, **options):
    weight = w(out, x.shape[1] // groups, *kernel)
    return ops.conv(x, weight, w(out), groups=groups, padding=[(pad, pad)] * len(kernel), **options)


def dense(x, out):
    return ops.linear(x, w(out, x.shape[-1]), w(out))


def cell(kind, features, hidden, width=None, **options):
    rows = len(GATES[kind]) * hidden
    return Cell(kind, w(rows, features), w(rows, width or hidden) * 0.9, w(rows), **options)


def softmax(x):
    e = f("exp", x - ops.reduce(x, "max", [-1], keep=True))
    return e / ops.reduce(e, "sum", [-1], keep=True)


def attention(x):
    q, k, v = (ops.transpose(ops.reshape(dense(x, 14) * s, (N, T, 2, 7)), (0, 2, 1, 3)) for s in (1, 2, 3))
    mixed = ops.matmul(softmax(ops.matmul(q, ops.transpose(k, (0, 1, 3, 2))) * 0.1), v)
    return dense(ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), (N, T, 14)), 5)


def residual(x):
    y = relu(conv(x, 11, 3, 3, pad=1))
    return relu(y + conv(y, 11, 3, 3, pad=1) * w(11, 1, 1) + w(11, 1, 1))


def pooled(x):
    y = ops.pool(relu(conv(x, 9, 3, 3)), "max", (2, 2), stride=(2, 2))
    return dense(ops.reshape(y, (N, -1)), 10)


def integers(x, limit):
    return ops.cast(f("min", f("abs", x) * limit * 0.5, limit), np.int64)


def ties(x):
    return f(
        "where",
        f("less", x, 0),
        -2.0,
        f("where", f("less", x, 1), 0.0, ops.cast(ops.iota(x.graph, x.shape[-1]), np.float32)),
    )


def cycle(x, size):
    """[1, T, 1] indices, which come round again."""
    return ops.reshape(composite.fmod(ops.iota(x.graph, T) * 5, size), (1, T, 1))


def ragged(x, kind, **options):
    lengths = integers(ops.select(ops.select(x, 0, 0), 1, 0), ops.cast(x.graph.lift(T, np.int64), np.float32))
    return ops.recurrent(x, cell(kind, 5, 11), lengths=lengths, **options)


def last_step(x):
    forward, backward = (ops.recurrent(ops.move_axis(x, 0, 1), cell("lstm", 5, 9), reverse=r)[0] for r in (False, True))
    return ops.select(dense(ops.move_axis(ops.concat([forward, backward], 2), 0, 1), 3), 1, -1)


UNARY = [op for op, row in ELEMENTWISE.items() if row.roles in ("f", "n") and op not in ("sqrt", "log", "log1p")]

# name: (the shapes of the float inputs, the outputs as a function of them)
CASES = {
    "unary": ([(N, 13)], lambda x: [f(op, x * 3) for op in UNARY]),
    "positive": ([(N, T)], lambda x: [f(op, f("abs", x) + 0.01) for op in ("sqrt", "log", "log1p")]),
    "broadcast": ([(N, 1, 9), (T, 1)], lambda a, b: f("max", a, b) - f("min", a, b) / (f("abs", b) + w(9) ** 2)),
    "logic": (
        [(N, T)],
        lambda x: [f("where", f("and", f("less", x, 1), f("not", f("less_equal", x, 0))), x, 2), f("less", x, 0)],
    ),
    "integers": ([(N, 7)], lambda x: ops.cast(x * 9, np.int64) / ops.cast(x * -2, np.int64) + ops.iota(x.graph, 7)),
    "sizes": ([(N, T)], lambda x: x / T + ops.cast(ops.iota(x.graph, T), np.float32)),
    "moves": ([(N, T, 6)], lambda x: [ops.transpose(x, (2, 0, 1)), ops.narrow(x, 2, 5, 3, -2), x, x]),
    "reshape": ([(N, T, 6)], lambda x: ops.reshape(ops.transpose(x, (1, 2, 0)), (-1, 3)) + 1),
    "concat": ([(N, T, 3)], lambda x: ops.concat([x, relu(x), ops.concat([x * 2, x], 2), x], 2)),
    "pad": ([(N, 3, T)], lambda x: ops.pad(x + 1, [(1, 0), (2, 3)], 7)),
    "gather": ([(N, T)], lambda x: ops.gather(x.graph.constant(w(9, 13)), integers(x, 8), 0) * 2),
    "gather_last": ([(N, 9), (T,)], lambda x, i: ops.gather(x, -integers(i, 9), 1)),
    "scatter": (
        [(N, 6, 11), (N, T, 11)],
        lambda x, new: [
            composite.scatter(x, indices, new, 1, kind)
            for kind in ("set", "sum", "max", "min")
            for indices in (ops.expand(cycle(x, 6), new.shape) * ops.iota(x.graph, 11) / 10, cycle(x, 6))
        ],
    ),
    "top": (
        [(N, T, 37)],
        lambda x: [composite.arg_top(ties(x), -1, n, largest=most) for n in (1, 4, 20) for most in (True, False)],
    ),
    "sort": ([(N, T)], lambda x: [composite.arg_top(ties(x), 1, T), composite.arg_top(integers(ties(x), 4), 0, N)]),
    "sort_long": ([(N, 131)], lambda x: [composite.arg_top(y, 1, 70) for y in (ties(x), integers(ties(x), 90) - 50)]),
    "cumsum": ([(N, T, 9)], lambda x: [composite.cumsum(integers(ties(x), 4), a, reverse=a == 1) for a in (1, 2)]),
    "reduce": (
        [(N, T, 19)],
        lambda x: [ops.reduce(x * x, k, a) for k in ("sum", "max") for a in ([0], [1], [2], [0, 2])],
    ),
    "reduce_long": ([(N, 301)], lambda x: [ops.reduce(x, "min", [1]), ops.reduce(f("tanh", x), "sum", [0, 1])]),
    "reduce_quotient": ([(N, 17), (N, 17)], lambda x, z: ops.reduce(x / z, "sum", [1])),
    "mlp": ([(N, 37)], lambda x: dense(f("tanh", dense(relu(dense(x, 43)), 121)), 1)),
    "linear_large": ([(N, 301)], lambda x: dense(x, 263)),
    "linear_rows": ([(N, 5, T)], lambda x: f("sigmoid", dense(ops.move_axis(x, 1, 2), 26))),
    "attention": ([(N, T, 6)], attention),
    "conv1d": ([(N, 3, T)], lambda x: conv(relu(conv(x, 17, 3, pad=2, dilation=[2])), 5, 4, pad=2, stride=[3])),
    "conv_short": ([(N, 5, 2)], lambda x: conv(conv(x, 6, 3, pad=1, stride=[2]), 4, 5, pad=2)),
    "conv3d": ([(N, 2, 4, 5, 4)], lambda x: conv(x, 5, 2, 3, 2)),
    "residual": ([(N, 3, 7, 9)], residual),
    "grouped": ([(N, 6, 5, T)], lambda x: conv(conv(x, 9, 3, 3, pad=1, groups=3), 18, 1, 1, groups=9)),
    "depthwise": (
        [(N, 3, 6, 7)],
        lambda x: relu(conv(conv(conv(x, 3, 3, 3, groups=3), 19, 1, 1), 19, 3, 3, groups=19, pad=1)),
    ),
    "winograd": ([(N, 17, 7, 9)], lambda x: relu(conv(conv(x, 27, 3, 3, pad=1), 25, 3, 3))),
    "winograd_pool": ([(N, 25, 9, 12)], lambda x: ops.pool(relu(conv(x, 17, 3, 3)), "sum", (2, 2), stride=(2, 2))),
    "conv_pool": ([(N, 2, 11, 8)], pooled),
    "conv_mean_pool": ([(N, 2, T)], lambda x: ops.pool(f("tanh", conv(x, 9, 3, pad=2)), "sum", (3,), stride=(3,))),
    "pool": ([(N, 10, 6, T)], lambda x: ops.pool(x, "max", (3, 3), stride=(2, 1), padding=[(1, 1)] * 2)),
    "lstm": ([(T, N, 5), (N, 19), (N, 19)], lambda x, h, c: ops.recurrent(x, cell("lstm", 5, 19), h, c)),
    "lstm_wide": ([(T, N, 9)], lambda x: ops.recurrent(x, cell("lstm", 9, 67), reverse=True)[0]),
    "lstm_last": ([(N, T, 5)], last_step),
    "lstm_hard": (
        [(T, N, 5)],
        lambda x: ops.recurrent(x, cell("lstm", 5, 9, gate=HARD_SIGMOID, candidate=HARD_TANH, coupled=True)),
    ),
    "lstm_projected": (
        [(T, N, 5)],
        lambda x: ops.recurrent(x, cell("lstm", 5, 9, 4, projection=w(4, 9), peephole=w(3, 9), clip=1)),
    ),
    "lstm_peephole": ([(T, N, 5)], lambda x: ops.recurrent(x, cell("lstm", 5, 9, peephole=w(3, 9, 9), cell_clip=0.5))),
    "lstm_ragged": ([(T, N, 5)], lambda x: ragged(x, "lstm", reverse=True)),
    "gru": ([(T, N, 5)], lambda x: ops.recurrent(x, cell("gru", 5, 21, hidden_bias=w(21)))),
    "gru_reset_first": ([(T, N, 5)], lambda x: ops.recurrent(x, cell("gru", 5, 7, hidden_bias=w(7), reset_first=True))),
    "gru_ragged": ([(T, N, 5)], lambda x: ragged(x, "gru")),
    "rnn": ([(T, N, 5)], lambda x: ops.recurrent(x, cell("rnn", 5, 13, candidate=Activation("elu", 0.5)))),
}


def build(name):
    shapes, function = CASES[name]
    graph = Graph(example={"N": 2, "T": 5})
    outputs = function(*(graph.input(f"x{i}", np.float32, shape) for i, shape in enumerate(shapes)))
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    graph.outputs = {f"y{i}": y for i, y in enumerate(outputs)}
    graph.structure = {"tuple": list(graph.outputs)}
    return graph


def inputs_for(graph, **sizes):
    rng = np.random.default_rng(0)
    shapes = [[evaluate(s, sizes) if isinstance(s, Expr) else s for s in x.shape] for x in graph.inputs.values()]
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


def assert_close(got, expected, tolerance=1e-5):
    """Each output within `tolerance` of its largest value."""
    for a, b in zip(got, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        scale = np.abs(b[np.isfinite(b)].astype(float)).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)
