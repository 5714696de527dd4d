"""Writing a graph as an ONNX file that other runtimes run well."""

import json
import os
from collections.abc import Mapping
from typing import Any

import onnx

import sentei
from sentei.atomic import write_atomically
from sentei.errors import UnsupportedError
from sentei.graph.ir import Graph
from sentei.graph.passes import simplify
from sentei.graph.quantise import is_quantised
from sentei.graph.streaming import step_graph
from sentei.interchange.equal_sizes import merge_equal_sizes
from sentei.interchange.onnx_in.file import NAMES_KEY
from sentei.interchange.onnx_out.nodes import translate
from sentei.interchange.onnx_out.writer import Writer

__all__ = ["write_onnx"]

OPSET = 17
IR_VERSION = 8  # the one that came with that operator set


def write_onnx(
    graph: Graph, path: str | os.PathLike[str], *, state: bool = False, names: Mapping[str, Any] | None = None
) -> None:
    """Write `graph` whole or not at all.

    With `state`, the file takes one chunk of a stream: each state is a further input, zeros at first, and its next
    value is a further output. `names` go into the file's metadata.
    """
    if is_quantised(graph):
        raise UnsupportedError("an int8 net cannot be written as ONNX: compile it in float32, or export it as C")
    if state:
        graph = step_graph(graph, chunk=True).graph
    graph = simplify(merge_equal_sizes(graph))
    writer = Writer(graph)
    translate(writer)
    body = writer.finish("sentei")
    if sum(len(tensor.raw_data) for tensor in body.initializer) >= 2**31 - 2**24:
        raise UnsupportedError("the weights take over 2 GiB, which one ONNX file cannot hold")
    model = onnx.helper.make_model(
        body,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="sentei",
        producer_version=sentei.__version__,
        doc_string="\n".join(f"Needs {slack} >= 0." for slack in graph.requirements),
    )
    if names:
        model.metadata_props.add(key=NAMES_KEY, value=json.dumps(names))
    write_atomically(path, model.SerializeToString())
