"""Exported files against the graphs that they came from, in ONNX Runtime and OpenCV."""

from collections import Counter

import graphs
import numpy as np
import onnx
import pytest
from graphs import N, T, assert_close, cell, conv, dense, relu, w
from onnx_files import random_inputs, run_onnxruntime

from sentei.graph import composite, ops
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.interchange.onnx_in import read_onnx
from sentei.interchange.onnx_out import write_onnx
from sentei.kernels.activations import HARD_SIGMOID, HARD_TANH, Activation


def check_export(graph, path):
    write_onnx(graph, path)
    onnx.checker.check_model(path, full_check=True)
    for sizes in ({"N": 1, "T": 4}, {"N": 3, "T": 9}):
        inputs = random_inputs(graph, **sizes)
        assert_close(run_onnxruntime(path, inputs), evaluate(graph, inputs))


@pytest.mark.parametrize("name", graphs.CASES)
def test_every_primitive(name, tmp_path):
    check_export(graphs.build(name), tmp_path / "model.onnx")


def graph_of(shape, function):
    graph = Graph(example={"N": 2, "T": 5})
    graph.outputs = {"y": function(graph.input("x", np.float32, shape))}
    return graph


def layer(kind, *state, **options):
    return lambda x: ops.recurrent(x, cell(kind, 5, 7, **options), *(x.graph.constant(each) for each in state))[0]


def norm(x):
    return composite.layer_norm(x, [-1], x.graph.constant(w(5)), x.graph.constant(w(5) + 1), 1e-5)


def batch_norm(x):
    return composite.batch_norm(x, *(x.graph.constant(abs(w(4)) + i) for i in range(4)), 1e-5)


IMAGE, SEQUENCE, HALO = (N, 3, 8, 8), (T, N, 5), [(1, 1), (1, 1)]
# The operators that each file must consist of.
TIDY = {
    "Conv Relu": (IMAGE, lambda x: relu(batch_norm(conv(x, 4, 3, 3, pad=1)))),
    "MaxPool": (IMAGE, lambda x: ops.pool(x, "max", (3, 3), stride=(2, 2), padding=HALO)),
    "AveragePool": (IMAGE, lambda x: composite.pool(x, "mean", (3, 3), padding=HALO, count_padding=True)),
    "GlobalAveragePool Squeeze Gemm": (IMAGE, lambda x: dense(composite.mean(x, [2, 3]), 4)),
    "Reshape Gemm LogSoftmax": (IMAGE, lambda x: composite.log_softmax(dense(ops.reshape(x, (N, -1)), 4), 1)),
    "Clip HardSwish HardSigmoid": (
        IMAGE,
        lambda x: ops.activate(composite.hardswish(composite.clip(x, -1.0, 6.0)), HARD_SIGMOID),
    ),
    "Elu LeakyRelu Softplus": (
        IMAGE,
        lambda x: composite.softplus(ops.activate(composite.elu(x, 0.7), Activation("leaky_relu", 0.1))),
    ),
    "PRelu": (IMAGE, lambda x: composite.prelu(x, w(3, 1, 1))),
    "LayerNormalization Softmax": (SEQUENCE, lambda x: composite.softmax(norm(x), -1)),
    "Transpose MatMul Mul Softmax MatMul": (SEQUENCE, lambda x: composite.attention(x, x, x)),
    "LSTM Squeeze": (SEQUENCE, layer("lstm", gate=HARD_SIGMOID, peephole=w(3, 7))),
    "GRU Squeeze": (SEQUENCE, layer("gru", hidden_bias=w(7))),
    "RNN Squeeze": (SEQUENCE, layer("rnn")),
    "LSTM Squeeze MatMul": (SEQUENCE, layer("lstm", width=3, projection=w(3, 7))),
}


@pytest.mark.parametrize("operators", TIDY)
def test_files_use_the_usual_operators(operators, tmp_path):
    check_export(graph_of(*TIDY[operators]), tmp_path / "model.onnx")
    assert Counter(node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node) == Counter(operators.split())


@pytest.mark.parametrize("operators", TIDY)
def test_opencv_runs_them(operators, tmp_path):
    cv2 = pytest.importorskip("cv2")
    if "RNN" in operators:
        pytest.skip("OpenCV has no RNN operator")
    shape, function = TIDY[operators]
    graph = graph_of(shape, layer("lstm") if operators == "LSTM Squeeze" else function)
    write_onnx(graph, tmp_path / "model.onnx")
    inputs = random_inputs(graph, N=2, T=6)
    net = cv2.dnn.readNetFromONNX(str(tmp_path / "model.onnx"))
    net.setInput(inputs[0])
    assert_close([net.forward()], evaluate(graph, inputs))


@pytest.mark.parametrize(
    "function",
    [
        layer("lstm", gate=HARD_SIGMOID, candidate=HARD_TANH, output=HARD_TANH),
        layer("gru", candidate=HARD_TANH, hidden_bias=w(7)),
        layer("gru", candidate=HARD_TANH, hidden_bias=w(7), reset_first=True),
        layer("rnn", candidate=HARD_TANH),
        layer("lstm", w(3), width=3, projection=w(3, 7)),
        lambda x: graphs.ragged(x, "lstm", reverse=True)[3],
    ],
)
def test_other_cells_become_a_scan_which_reads_back(function, tmp_path):
    graph, path = graph_of(SEQUENCE, function), tmp_path / "model.onnx"
    check_export(graph, path)
    assert "Scan" in [node.op_type for node in onnx.load(path).graph.node]
    inputs = random_inputs(graph, N=2, T=3)
    assert_close(evaluate(read_onnx(path, inputs), inputs), evaluate(graph, inputs))


def test_a_fully_masked_query_gives_zeros(tmp_path):
    def masked(x):
        return composite.attention(x, x, x, composite.triangle(x.graph, T, T, -1))

    check_export(graph_of((N, T, 5), masked), tmp_path / "model.onnx")


def test_outputs_that_are_inputs_constants_or_each_other(tmp_path):
    graph = Graph()
    x = graph.input("x", np.float32, (N, 2))
    y = -x
    graph.outputs = {"x": x, "a": y, "b": y, "c": graph.constant(w(2))}
    check_export(graph, tmp_path / "model.onnx")
