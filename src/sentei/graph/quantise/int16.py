"""Takes the larger matrix products of a float graph in 16 bits, scaling the activations as it runs.

kernels/narrow.py explains the scales. A product stays in float where scaling its input would cost more than it saves.
"""

import math
from dataclasses import replace

import numpy as np

from sentei.codegen.machine import Machine
from sentei.graph import ops
from sentei.graph.groups import winograd_schemes
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import FLOAT, INT16
from sentei.graph.rewrite import rewrite
from sentei.kernels.narrow import narrow_weights, pays, row_scales


def narrow_products(graph: Graph, machine: Machine) -> Graph:
    def rule(new: Graph, node: Node, inputs: list[Value]) -> tuple[Value, ...] | Value | None:
        if node.op == "recurrent":
            return new.add_all(node.op, *inputs, **{**node.attrs, "cell": replace(node.attrs["cell"], narrow=True)})
        if node.op in ("linear", "conv") and _gains(node, machine) and np.isfinite(node.attrs["weight"]).all():
            return _narrowed(node, inputs[0])
        return None

    return rewrite(graph, rule)


def _gains(node: Node, machine: Machine) -> bool:
    weight = node.attrs["weight"]
    if node.op == "linear":
        return pays(machine, *weight.shape)
    stride, groups = node.attrs["stride"], node.attrs["groups"]
    if weight.shape[1] < 8 or winograd_schemes(node, machine):
        return False  # Winograd's method, which needs floats, saves more
    return pays(machine, len(weight) // groups, weight[0].size, math.prod(weight.shape[2:]) / math.prod(stride))


def _narrowed(node: Node, x: Value) -> Value:
    weight, bias = node.attrs["weight"], node.attrs["bias"]
    padding = x.node if x.node.op == "pad" and x.node.attrs["fill"] == 0 and node.op == "conv" else None
    x = padding.inputs[0] if padding else x
    square = ops.reduce(x * x, "sum", [1 if node.op == "conv" else -1], keep=True)
    if node.op == "conv":  # windows overlap, so a whole image shares the scale that suits its largest pixel
        square = ops.reduce(square, "max", range(2, x.rank), keep=True) * math.prod(weight.shape[2:])
    unit, gain = row_scales(ops.apply, square, weight[0].size)
    whole = ops.cast(ops.apply("round", x * gain), INT16)
    if padding:
        whole = x.graph.add("pad", whole, **padding.attrs)
    rounded, scales = narrow_weights(weight)
    sums = x.graph.add(node.op, whole, **{**node.attrs, "weight": rounded, "bias": None})
    per_channel = (-1, *(1,) * (weight.ndim - 2))
    y = ops.cast(sums, FLOAT) * unit * scales.reshape(per_channel)
    return y if bias is None else y + bias.reshape(per_channel)
