"""Where an int8 graph meets floats: its inputs are quantised first, and its outputs dequantised last."""

from typing import NamedTuple

import numpy as np

from sentei.graph import ops
from sentei.graph.integer_reference import quantise
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import FLOAT, INT16
from sentei.graph.rewrite import rewrite
from sentei.kernels.fixed import bits_for


class Core(NamedTuple):
    """An int8 graph with int16 in place of each float input and output. A number is its integer over 2^bits."""

    graph: Graph
    input_bits: dict[str, np.ndarray]  # one number, or where features differ in scale an array that broadcasts
    output_bits: dict[str, np.ndarray]


def is_quantised(graph: Graph) -> bool:
    return any(node.op in ("quantise", "dequantise") for node in graph.nodes)


def integer_core(graph: Graph) -> Core | None:
    """None for a float graph."""
    if not is_quantised(graph):
        return None
    input_bits = {name: np.array(0) for name, x in graph.inputs.items() if x.dtype == FLOAT}

    def rule(new: Graph, node: Node, inputs: list[Value]) -> Value | None:
        if node.op == "input" and node.output.dtype == FLOAT:
            return new.input(node.attrs["name"], INT16, node.output.shape)
        if node.op == "quantise":
            x, bits = node.inputs[0], np.asarray(node.inputs[1].data)
            source = _source(x, "input").output
            if bits.size > 1:  # a stream's input lacks the time axis, whose size is 1 here
                sizes = iter(each for each, size in zip(bits.shape, x.shape, strict=True) if size != 1)
                bits = bits.reshape([1 if size == 1 else next(sizes) for size in source.shape])
            input_bits[source.node.attrs["name"]] = bits
        return inputs[0] if node.op in ("quantise", "dequantise") else None

    core, output_bits = rewrite(graph, rule), {}
    for name, y in core.outputs.items():
        if y.data is not None and y.dtype == FLOAT:  # it does not depend on the inputs, so it was folded
            bits = bits_for(float(np.abs(y.data).max(initial=0)), 16)
            core.outputs[name], output_bits[name] = core.constant(quantise(y.data, bits)), np.array(bits)
        elif graph.outputs[name].dtype == FLOAT:
            output_bits[name] = np.array(_source(graph.outputs[name], "dequantise").attrs["bits"])
    return Core(core, input_bits, output_bits)


def _source(x: Value, op: str) -> Node:
    """The node of that kind which `x` is a view of."""
    while x.node.op != op:
        x = x.node.inputs[0]
    return x.node


def refuse_nan(graph: Graph) -> Graph:
    """Integers cannot carry NaN to the outputs, so a call fails rather than hide it."""

    def rule(new: Graph, node: Node, inputs: list[Value]) -> Value | None:
        if node.op != "quantise":
            return None
        x, name = inputs[0], _source(node.inputs[0], "input").attrs["name"]
        message = f"input {name!r} has NaN, which an int8 model cannot represent"
        return new.add("quantise", ops.apply("check", x, ops.apply("equal", x, x), message=message), inputs[1])

    return rewrite(graph, rule)
