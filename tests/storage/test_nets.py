"""Loaded nets against saved ones, and against a file of the first version."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import graphs
import numpy as np
import pytest

import sentei
from sentei.codegen.index import minimum
from sentei.graph import composite, operators, ops
from sentei.graph.evaluate import evaluate
from sentei.graph.ir import Graph
from sentei.graph.passes import simplify
from sentei.kernels.cell import Cell
from sentei.runtime.precision import calibrated
from sentei.storage import container
from sentei.storage import graphs as stored

HERE = Path(__file__).parent
X = np.sin(np.arange(2 * 9 * 5, dtype=np.float32)).reshape(2, 9, 5)
SCORES = [[0.479231, 0.1207269, 0.400042], [0.4768876, 0.1202644, 0.402848]]  # of spotter() for X


def spotter():
    """The graph of the two fixtures, which were saved by version 1 and must never be saved again."""
    graph = Graph(example={"N": 2, "T": 9})
    x = graph.input("audio", np.float32, (graphs.N, graphs.T, 5))
    with graph.within("front"):
        y = ops.conv(ops.transpose(x, (0, 2, 1)), graphs.w(6, 5, 3), graphs.w(6), padding=[(2, 0)])
        y = ops.pool(graphs.relu(y), "max", [2], stride=[2], padding=[(1, 0)])
    with graph.within("lstm"):
        every, last, *_ = ops.recurrent(ops.transpose(y, (2, 0, 1)), graphs.cell("lstm", 6, 7))
        _, other = ops.recurrent(every, graphs.cell("gru", 7, 4, hidden_bias=graphs.w(4)))
    graph.outputs = {"scores": composite.softmax(graphs.dense(last, 3), 1), "state": other}
    graph.structure = {"dict": {"scores": "scores", "more": {"list": ["state", None]}}}
    return simplify(graph)


def test_the_format_has_every_operator_and_setting():
    assert stored.OPERATORS.keys() == {*operators.OPERATORS, "input", "constant"}
    # `narrow` is chosen for the processor when a net is compiled.
    assert stored.CELL.keys() == {field.name for field in dataclasses.fields(Cell)} - {"narrow"}


@pytest.mark.parametrize("name", graphs.CASES)
def test_every_kernel_survives_a_file(name, tmp_path):
    graph, tensors = graphs.build(name), {}
    container.write(tmp_path / "graph", "net", stored.write_graph(graph, tensors), tensors)
    file = container.read(tmp_path / "graph")
    loaded = stored.read_graph(file.body, file.tensors())
    inputs = graphs.inputs_for(graph, N=3, T=7)
    graphs.assert_close(evaluate(loaded, inputs), evaluate(graph, inputs), 1e-6)
    assert (loaded.requirements, loaded.example) == (graph.requirements, graph.example)


def test_sizes_of_every_form_survive():
    graph = Graph()
    x = graph.input("x", np.float32, (graphs.N, graphs.T))
    size = minimum(graphs.T // 3 * graphs.N, 2 * graphs.T - 1)
    graph.outputs = {"y": ops.full(graph, (size,), -np.inf) + ops.reduce(x, "sum", [0, 1])}
    tensors = {}
    assert stored.read_graph(stored.write_graph(graph, tensors), tensors).outputs["y"].shape == (size,)


@pytest.mark.parametrize("precision", ["float32", "int16", "int8"])
def test_a_loaded_net_is_the_saved_one(precision, tmp_path):
    net = sentei.Net(calibrated(spotter(), precision, X if precision == "int8" else None), precision, threads=2)
    sentei.save(net, tmp_path / "a.sentei")
    loaded = sentei.load(tmp_path / "a.sentei")
    np.testing.assert_equal(loaded(X[:1, :6]), net(X[:1, :6]))
    assert (repr(loaded), loaded.threads) == (repr(net), 2)
    sentei.save(loaded, tmp_path / "b.sentei")
    assert (tmp_path / "a.sentei").read_bytes() == (tmp_path / "b.sentei").read_bytes()


@pytest.mark.parametrize(("file", "tolerance"), [("net-v1.sentei", 1e-6), ("net-int8-v1.sentei", 0.01)])
def test_files_of_version_1_still_run_and_stream(file, tolerance):
    net = sentei.load(HERE / file)
    for answer in (net(X), net.stream().feed(X)):
        np.testing.assert_allclose(answer["scores"], SCORES, atol=tolerance)
        assert answer["more"][0].shape == (2, 4) and answer["more"][1] is None


def test_a_file_gets_the_oldest_version_that_can_hold_it(tmp_path):
    for version in (1, 2):
        sentei.save(sentei.load(HERE / f"net-v{version}.sentei"), tmp_path / "net.sentei")
        assert container.read(tmp_path / "net.sentei").version == version


def test_a_file_of_version_2_still_runs():
    """It adds the running sum of a row at the places that would sort it, and must never be saved again."""
    assert sentei.load(HERE / "net-v2.sentei")([[3.0, 1.0, 2.0]]).tolist() == [[9, 4, 6]]


def test_loading_a_net_does_not_import_torch():
    code = "import sys, sentei; sentei.load(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, HERE / "net-v1.sentei"], check=True)


def first(body, op):
    return next(node for node in body["graph"]["nodes"] if node["op"] == op)


FAULTS = {
    "unknown operator": lambda body: first(body, "conv").update(op="deconv"),
    "expected the fields": lambda body: first(body, "conv")["attributes"].pop("groups"),
    "not a valid int": lambda body: first(body, "conv")["attributes"].update(groups="1"),
    "wrong number of input channels": lambda body: first(body, "conv")["attributes"].update(groups=2),
    "KeyError": lambda body: first(body, "conv").update(inputs=[999]),
    "not the name of a size": lambda body: first(body, "input")["attributes"]["shape"][0][0].append("a b"),
    "not the extent of an input": lambda body: body["graph"]["requirements"].append([[[1, "M"], [-1]], ""]),
    "not a valid activation": lambda body: body["graph"]["cells"][0].update(gate=["swish", 0, 0]),
    "do not agree in shape": lambda body: body["graph"]["cells"][0].update(wh=body["graph"]["cells"][1]["wh"]),
    "unknown precision": lambda body: body.update(precision="int4"),
    "nothing": lambda body: body["graph"].update(structure="nothing"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_wrong_description_is_refused(message, tmp_path):
    file = container.read(HERE / "net-v1.sentei")
    FAULTS[message](file.body)
    container.write(tmp_path / "net.sentei", "net", file.body, file.tensors())
    with pytest.raises(sentei.SenteiError, match=f"is damaged.*{message}"):
        sentei.load(tmp_path / "net.sentei")
