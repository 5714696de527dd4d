"""What int8 does with difficult models: close to float, saturated, or refused by name."""

import numpy as np
import pytest
from graphs import N, T, assert_close, build, cell, conv, dense, inputs_for, relu, w
from narrow import assert_same_bits, graph_of, in_int8

import sentei
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.evaluate import evaluate
from sentei.graph.quantise.weights import round_weights
from sentei.kernels.activations import HARD_SIGMOID, HARD_TANH, RELU, Activation
from sentei.kernels.cell import Cell

f = ops.apply


def masked(x, fill):
    return f("where", composite.triangle(x.graph, T, T), ops.matmul(x, ops.move_axis(x, 1, 2)) * 0.3, fill)


FUNCTIONS = {
    "gelu": lambda x: composite.gelu(x * 3),
    "silu": lambda x: composite.silu(x * 3),
    "mish": lambda x: composite.mish(x * 3),
    "elu": composite.elu,
    "softplus": composite.softplus,
    "hardswish": lambda x: composite.hardswish(x * 3),
    "leaky_relu": lambda x: ops.activate(x, Activation("leaky_relu", 0.1)),
    "softsign": lambda x: ops.activate(x, Activation("softsign")),
    "softmax": lambda x: composite.softmax(x * 4, -1),
    "log_softmax": lambda x: composite.log_softmax(x * 4, -1),
    "layer_norm": lambda x: composite.layer_norm(x * f("exp", ops.narrow(x, 2, 0, 1) * 0.5), [-1], None, None, 1e-5),
    "group_norm": lambda x: composite.group_norm(ops.move_axis(x, 1, 2), 2, None, None, 1e-5),
    "unit_length": lambda x: x / composite.vector_norm(x, 2, [-1], keep=True),
    "log_power": lambda x: f("log", x * x + 0.01),
    "mean_over_time": lambda x: composite.mean(x + 1, [1]),
    "variance_over_time": lambda x: composite.variance(x, [1]),
    "clip_to_huge": lambda x: composite.clip(x, -3e38, 0.5),
    "causal_attention": lambda x: composite.attention(x, x * 0.5, x, causal=True),
    "finite_mask": lambda x: composite.softmax(masked(x, -1e9), -1),
    "added_mask": lambda x: composite.softmax(x * 3 + ops.cast(f("less", w(12), 0 * x), np.float32) * -3e38, -1),
    "row_all_masked": lambda x: composite.attention(x, x, x, f("less", 0.0, ops.narrow(x, 2, 0, 1) * 4096 - 0.25)),
    "pad_beyond_the_range": lambda x: ops.pad(x * 0.01, [(1, 1)], 5),
    "join_unlike_scales": lambda x: ops.concat([x * 100, f("tanh", x), ops.full(x.graph, x.shape, 3.0)], 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_at_other_lengths(name):
    graph = graph_of(FUNCTIONS[name], (N, T, 12))
    integers = in_int8(graph, *inputs_for(graph, N=64, T=20))
    for length in (1, 20, 150):
        inputs = inputs_for(graph, N=3, T=length)
        assert_close(evaluate(integers, inputs), evaluate(graph, inputs), 6e-3)


@pytest.mark.parametrize(
    "layer",
    [
        cell("lstm", 5, 9, gate=HARD_SIGMOID, candidate=HARD_TANH, output=HARD_TANH, cell_clip=3e38),
        cell("gru", 5, 9, gate=HARD_SIGMOID, candidate=HARD_TANH, hidden_bias=w(9)),
        cell("rnn", 5, 9),
        cell("rnn", 5, 9, candidate=RELU),
        cell("rnn", 5, 9, candidate=Activation("leaky_relu", 0.2), clip=2),
        cell("lstm", 5, 9, candidate=Activation("scaled_tanh", 1.7, 0.6), output=Activation("identity")),
    ],
    ids=lambda layer: f"{layer.kind}-{layer.candidate.name}",
)
def test_cells_do_not_drift(layer):
    graph = graph_of(lambda x: ops.recurrent(x, layer)[0], (T, N, 5))
    integers, inputs = in_int8(graph), inputs_for(graph, N=2, T=300)
    assert_same_bits([sentei.Net(integers, "int8")(*inputs)], evaluate(integers, inputs))
    assert_close(evaluate(integers, inputs), evaluate(graph, inputs), 3e-2)


def test_a_cell_that_counts_has_room_beyond_its_calibration():
    counter = Cell("lstm", np.zeros((4, 1), "f"), np.zeros((4, 1), "f"), np.full(4, 20, "f"))
    graph = graph_of(lambda x: f("min", ops.recurrent(x, counter)[2] - 190, 15.0), (T, N, 1))
    np.testing.assert_allclose(evaluate(in_int8(graph), inputs_for(graph, N=1, T=200))[0], 10, atol=0.8)


SIZES, CENTRES = np.float32([300, 1, 0.01, 20]), np.float32([1e3, 0, 0.05, 10])
UNEVEN = {
    "weights": lambda x: ops.linear(x, w(6, 4) / SIZES, None),
    "normalised": lambda x: dense((x - CENTRES) / SIZES, 6),
    "convolution": lambda x: ops.conv(ops.move_axis(x, 1, 2), w(6, 4, 3) / SIZES[:, None], padding=[(2, 0)]),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_features_of_very_different_sizes(name):
    graph = graph_of(UNEVEN[name], (N, T, 4))
    x = inputs_for(graph, N=50, T=9)[0] * SIZES + CENTRES
    assert_close(evaluate(in_int8(graph, x[10:]), [x[:10]]), evaluate(graph, [x[:10]]), 1e-2)


def test_hidden_channels_of_very_different_sizes():
    sizes = np.float32([60, 1, 1, 1, 1, 1])
    graph = graph_of(lambda x: ops.linear(relu(ops.linear(x, w(6, 9) * sizes[:, None])), w(3, 6) / sizes), (N, 9))
    inputs = inputs_for(graph, N=200)
    assert_close(evaluate(in_int8(graph, *inputs), inputs), evaluate(graph, inputs), 1.5e-2)


def test_rounding_errors_cancel_where_inputs_move_together():
    rng, weight = np.random.default_rng(0), w(20, 150)
    seen, fresh, unlike = *np.split(rng.standard_normal((1000, 150)).cumsum(1), 2), rng.standard_normal((500, 150))

    def error(x, inputs):
        (rounded, _, factors), bits = round_weights(weight, None, 0, 32768, inputs)
        return np.std(x @ (np.ldexp(rounded * factors[:, None].astype(float), -bits - 16) - weight).T)

    assert error(fresh, [seen]) < 0.4 * error(fresh, [])
    assert error(unlike, [seen]) < 1.5 * error(unlike, [])


def test_large_inputs_saturate_and_never_wrap():
    graph = graph_of(lambda x: ops.linear(x * x + x, np.ones((1, 3), "f")) * 3 + 1, (N, 3))
    (y,) = evaluate(in_int8(graph), [np.geomspace([0.1] * 3, 1e9, 200, dtype=np.float32)])
    assert (np.diff(y[:, 0]) >= 0).all()


def test_streams_and_saved_nets_give_the_same_bits(tmp_path):
    def model(x):
        features = relu(ops.conv(ops.move_axis(x, 1, 2), w(6, 3, 3), w(6), padding=[(2, 0)]))
        return ops.move_axis(dense(ops.recurrent(ops.transpose(features, (2, 0, 1)), cell("lstm", 6, 7))[0], 2), 0, 1)

    graph = graph_of(model, (N, T, 3))
    net, (x,) = sentei.Net(in_int8(graph), "int8"), inputs_for(graph, N=2, T=11)
    sentei.save(net, tmp_path / "net.sentei")
    stream = sentei.load(tmp_path / "net.sentei").stream()
    assert_same_bits([np.stack([stream.step(x[:, t]) for t in range(11)], 1)], [net(x)])


def test_a_call_refuses_what_integers_would_hide():
    def model(x):
        return ops.reduce(x + f("sin", ops.cast(ops.iota(x.graph, T), np.float32)), "sum", [1])

    net = sentei.Net(in_int8(graph_of(model, (N, T))), "int8")
    with pytest.raises(SenteiError, match="'x0' has NaN"):
        net(np.float32([[1, np.nan]]))
    with pytest.raises(SenteiError, match="positions were calibrated for at most 18"):
        net(np.zeros((1, 19), "f"))
    with pytest.raises(SenteiError, match="at most 32768 terms"):
        sentei.Net(in_int8(graph_of(lambda x: composite.mean(x, [1]), (N, T))), "int8")(np.ones((1, 40_000), "f"))


def test_a_running_sum_is_refused_before_it_can_wrap():
    graph = graph_of(lambda x: composite.mean(ops.recurrent(x, cell("gru", 2, 3))[0], [0]), (T, N, 2))
    stream, x = sentei.Net(in_int8(graph), "int8").stream(), np.ones((30_000, 1, 2), "f")
    assert_close([stream.feed(x)], [sentei.Net(graph)(x)], 1e-2)
    with pytest.raises(SenteiError, match="at most 32768 terms"):
        stream.feed(x)


def test_a_stream_cannot_sum_past_a_fixed_length():
    graph = graph_of(lambda x: ops.reduce(ops.recurrent(x, cell("gru", 2, 3))[0], "sum", [0]), (9, N, 2))
    net, x = sentei.Net(in_int8(graph), "int8"), np.ones((9, 1, 2), "f")
    stream = net.stream()
    assert_same_bits([stream.feed(x)], [net(x)])
    with pytest.raises(SenteiError, match="at most 9 steps"):
        stream.step(x[0])


def test_one_output_near_zero_is_no_reason_to_refuse():
    weight = w(1, 8)
    graph = graph_of(lambda x: ops.linear(x, weight), (1, 8))  # a fixed batch, so samples are judged one by one
    x = np.random.default_rng(0).standard_normal((50, 8)).astype("f")
    x[0] -= (x[0] @ weight[0] - 1e-5) * weight[0] / (weight[0] @ weight[0])
    assert_close(evaluate(in_int8(graph, x), [x[1:2]]), evaluate(graph, [x[1:2]]), 2e-2)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda: build("rnn"), "a recurrent cell with elu"),
        (lambda: build("lstm_peephole"), "full peephole"),
        (lambda: graph_of(lambda x: 1.0 / x, (N, 50)), "division by -"),
        (lambda: graph_of(lambda x: conv(x, 2, 1) * np.float32(np.nan), (N, 3, 5)), "NaN"),
        (lambda: graph_of(lambda x: ops.linear(x, w(2, 3) * np.inf), (N, 3)), "NaN or infinite"),
        (lambda: graph_of(lambda x: ops.narrow(ops.concat([x * 1e6, x], 1), 1, 3, 3), (N, 3)), "% off"),
    ],
)
def test_refusals(graph, message):
    with pytest.raises(UnsupportedError, match=message):
        in_int8(graph())
