"""Folds a constant scale or shift of each channel, such as a BatchNorm, into the linear or conv layer before it."""

import numpy as np

from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import FLOAT
from sentei.graph.rewrite import read_once, rewrite


def fold_scales(graph: Graph) -> Graph:
    private = read_once(graph)

    def rule(new: Graph, node: Node, inputs: list[Value]) -> Value | None:
        if node.op not in ("add", "sub", "mul", "div") or node.output.dtype != FLOAT:
            return None
        side = int(inputs[0].data is not None and node.op in ("add", "mul"))
        y, constant = inputs[side], inputs[1 - side].data
        layer = y.node
        if constant is None or layer.op not in ("linear", "conv") or node.inputs[side] not in private:
            return None
        weight, bias = layer.attrs["weight"], layer.attrs["bias"]
        trailing = y.rank - 2 if layer.op == "conv" else 0  # axes after the channels
        per_channel = constant.size == 1 or constant.shape[-1 - trailing :] == (len(weight), *(1,) * trailing)
        if not per_channel or node.output.shape != y.shape or constant.size not in (1, len(weight)):
            return None
        channels = np.broadcast_to(constant.reshape(-1), len(weight)).astype(np.float64)
        with np.errstate(all="ignore"):
            if node.op in ("add", "sub"):
                bias = ((0 if bias is None else bias) + (channels if node.op == "add" else -channels)).astype(FLOAT)
            else:
                scale = (channels if node.op == "mul" else 1 / channels).astype(FLOAT)
                weight = weight * scale.reshape(-1, *(1,) * (weight.ndim - 1))
                bias = None if bias is None else bias * scale
                if not np.isfinite(weight).all():
                    return None
        with new.within(layer.layer):
            return new.add(layer.op, *layer.inputs, **{**layer.attrs, "weight": weight, "bias": bias})

    return rewrite(graph, rule)
