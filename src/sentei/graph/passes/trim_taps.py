"""Drops the taps of a convolution that only ever see its zero padding, as happens on very short inputs."""

from sentei.graph import ops
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.rewrite import rewrite


def trim_taps(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(new: Graph, node: Node, inputs: list[Value]) -> Value | None:
    pad = inputs[0].node if node.op == "conv" else None
    if pad is None or pad.op != "pad" or pad.attrs["fill"] != 0:
        return None
    x, weight = pad.inputs[0], node.attrs["weight"]
    padding = list(zip(pad.attrs["before"], pad.attrs["after"], strict=True))
    for axis, stride, dilation in zip(range(2, x.rank), node.attrs["stride"], node.attrs["dilation"], strict=True):
        size, positions, (before, after) = x.shape[axis], node.output.shape[axis], padding[axis]
        if not (isinstance(size, int) and isinstance(positions, int) and isinstance(before, int)):
            continue
        taps, reach = weight.shape[axis], (positions - 1) * stride
        first = min(taps - 1, max(0, -((reach - before) // dilation)))  # the first tap to reach the data
        last = max(first, min(taps - 1, (before + size - 1) // dilation))
        trimmed = (before - first * dilation, after - (taps - 1 - last) * dilation)
        if min(trimmed) >= 0:
            padding[axis], weight = trimmed, weight.take(range(first, last + 1), axis)
    if weight.shape == node.attrs["weight"].shape:
        return None
    return new.add("conv", ops.pad(x, padding), **{**node.attrs, "weight": weight})
