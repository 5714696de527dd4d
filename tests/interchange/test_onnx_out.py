"""Exported files against the graphs that they came from, in ONNX Runtime and OpenCV."""

from collections import Counter

import graphs
import numpy as np
import onnx
import pytest
import zoo
from graphs import N, T, assert_close, cell, conv, dense, relu, w
from onnx_files import random_inputs, run_onnxruntime
from torch.utils._pytree import tree_leaves

import sentei
from sentei.graph import composite, ops
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.interchange.onnx_in import read_onnx
from sentei.interchange.onnx_out import write_onnx
from sentei.interchange.torch_in import read_torch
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


def upsample(x, kernel, **options):
    return composite.conv_transpose(x, w(4, 3, *kernel), w(3 * options.get("groups", 1)), **options)


IMAGE, SEQUENCE, HALO = (N, 3, 8, 8), (T, N, 5), [(1, 1), (1, 1)]
# The operators that each file must consist of.
TIDY = {
    "Conv Relu": (IMAGE, lambda x: relu(batch_norm(conv(x, 4, 3, 3, pad=1)))),
    "BatchNormalization": ((N, 4, 8, 8), batch_norm),
    "ConvTranspose": ((N, 4, 5, 5), lambda x: upsample(x, (4, 3), stride=(2, 3), padding=[(2, 0), (0, 0)], groups=2)),
    "ConvTranspose Transpose": ((N, 4, 5, 5), lambda x: ops.move_axis(upsample(x, (2, 2), stride=(2, 2)), 3, 1)),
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


# OpenCV's LSTM lacks HardSigmoid.
FOR_OPENCV = TIDY | {
    "LSTM Squeeze": (SEQUENCE, layer("lstm", peephole=w(3, 7))),
    "hard cell": (SEQUENCE, layer("lstm", gate=HARD_SIGMOID, candidate=HARD_TANH, output=HARD_TANH)),
    "hard gate": (IMAGE, lambda x: ops.activate(x, HARD_SIGMOID) * -x),
}


@pytest.mark.parametrize("name", FOR_OPENCV)
def test_opencv_runs_them(name, tmp_path):
    cv2 = pytest.importorskip("cv2", minversion="5")
    graph = graph_of(*FOR_OPENCV[name])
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


@pytest.mark.parametrize(
    "options",
    [
        {"stride": (2, 2), "padding": HALO, "output_padding": (1, 1)},
        {"stride": (1, 4), "dilation": (2, 1), "padding": [(3, 0), (1, 2)]},
    ],
)
def test_transposed_convolutions(options, tmp_path):
    check_export(graph_of((N, 4, T, 5), lambda x: upsample(x, (3, 3), **options)), tmp_path / "model.onnx")


@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_zoo(name, tmp_path):
    model, inputs = zoo.ZOO[name]()
    write_onnx(read_torch(model.eval(), inputs), tmp_path / "model.onnx")
    inputs = zoo.make_inputs(name, 2, 7 if name == "lstmcell_loop" else 11)
    expected = [y.detach().numpy() for y in tree_leaves(model(*inputs))]
    assert_close(run_onnxruntime(tmp_path / "model.onnx", [x.numpy() for x in inputs]), expected)


@pytest.mark.parametrize("options", [{}, {"candidate": HARD_TANH}])
def test_chunks_with_state_equal_the_whole_sequence(options, tmp_path):
    def model(x):
        causal = ops.conv(ops.transpose(x, (1, 2, 0)), w(5, 5, 3), padding=[(2, 0)])
        return layer("lstm", w(7), **options)(ops.transpose(causal, (2, 0, 1)))

    graph, path = graph_of(SEQUENCE, model), tmp_path / "model.onnx"
    write_onnx(graph, path, state=True)
    state = []
    for info in onnx.load(path).graph.input[1:]:
        kind = info.type.tensor_type
        shape = [dim.dim_value or 2 for dim in kind.shape.dim]
        state.append(np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)))
    (x,) = random_inputs(graph, N=2, T=9)
    pieces = []
    for chunk in np.split(x, [1, 5]):
        y, *state = run_onnxruntime(path, [chunk, *state])
        pieces.append(y)
    assert_close([np.concatenate(pieces)], evaluate(graph, [x]))


def test_an_int8_net_is_refused_and_the_old_file_stays(tmp_path):
    path = tmp_path / "model.onnx"
    write_onnx(graph_of((N, 5), lambda x: dense(x, 3)), path)
    before = path.read_bytes()
    net = sentei.compile(path, precision="int8", calibration=w(50, 5))
    with pytest.raises(sentei.UnsupportedError, match="int8"):
        net.export(path)
    assert path.read_bytes() == before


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
