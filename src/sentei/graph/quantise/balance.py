"""Evens out channels whose sizes differ widely, such as raw pressure beside humidity.

The weights of a large channel are tiny beside the others, and would round to nothing. So the small channels are
multiplied by powers of two and their weights divided. Where the channels come from an input, that costs nothing at run
time: the input gets a scale for each feature.
"""

from dataclasses import replace

import numpy as np

from sentei.graph.evaluate import evaluate_all
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import FLOAT
from sentei.graph.quantise.ranges import Batches
from sentei.graph.rewrite import read_once, rewrite

_WORTH_IT = 3  # bits that the largest weights must give up


def balance(graph: Graph, batches: Batches) -> tuple[Graph, dict[str, np.ndarray]]:
    """A graph that gives the same outputs once each named input has been multiplied by 2^gain."""
    weights = {node: weight for node in graph.nodes if (weight := _channel_weights(node)) is not None}
    weights = {node: weight for node, weight in weights.items() if weight.max() > 2**_WORTH_IT * weight.min()}
    peaks = {node: np.zeros(weight.shape) for node, weight in weights.items()}
    for batch in batches if weights else ():
        arrays = evaluate_all(graph, batch)
        for node, weight in weights.items():
            x = np.abs(arrays[_data(node)])
            others = tuple(axis for axis, size in enumerate(weight.shape) if size == 1)
            peaks[node] = np.fmax(peaks[node], x.max(others, keepdims=True, initial=0))

    private = read_once(graph)
    gains: dict[str, np.ndarray] = {}
    divided: dict[Node, np.ndarray] = {}  # its weights take the gain back
    shifted: dict[Node, np.ndarray] = {}  # it adds a constant on the way from the input
    explicit: set[Node] = set()
    for node, weight in weights.items():
        largest_term = (peaks[node] * weight).max()
        if not 0 < largest_term < np.inf:
            continue
        # No channel grows past the largest, and no weight stays above twice that channel's.
        gain = np.log2(np.maximum(weight * peaks[node].max() / largest_term, 1)).astype(np.int32)
        if gain.max() < _WORTH_IT:
            continue
        path = _path_from_input(_data(node), gain, private)
        if path:
            source, gains_there = path.pop()
            gains[source.attrs["name"]] = gains_there
            shifted.update(path)
        elif node.op == "mul":
            continue
        else:
            explicit.add(node)
        divided[node] = gain

    def rule(new: Graph, node: Node, inputs: list[Value]) -> tuple[Value, ...] | None:
        attrs = node.attrs
        if node in shifted or (node in divided and node.op == "mul"):
            gain = shifted[node] if node in shifted else -divided[node]
            inputs = [x if x.data is None else new.constant(np.ldexp(x.data, gain)) for x in inputs]
        elif node in divided:
            attrs = _divided(node, divided[node].reshape(-1))
            if node in explicit:
                inputs[0] = inputs[0] * np.exp2(divided[node])
        else:
            return None
        return new.add_all(node.op, *inputs, **attrs)

    return rewrite(graph, rule), gains


def _data(node: Node) -> Value:
    return next(x for x in node.inputs if x.data is None)


def _channel_weights(node: Node) -> np.ndarray | None:
    """The largest weight on each channel of the node's input, with that input's rank."""
    if node.op == "mul" and node.output.dtype == FLOAT and _data(node).shape == node.output.shape:
        weight = next((np.abs(x.data) for x in node.inputs if x.data is not None), None)
    elif node.op in ("linear", "recurrent") and node.inputs[0].data is None:
        weight = np.abs(node.attrs["weight"] if node.op == "linear" else node.attrs["cell"].wx).max(0)
    elif node.op == "conv" and node.attrs["groups"] == 1:
        kernel = tuple(range(2, node.output.rank))
        weight = np.abs(node.attrs["weight"]).max((0, *kernel), keepdims=True)
    else:
        return None
    if weight is None or not weight.size:
        return None
    return weight.reshape((1,) * (_data(node).rank - weight.ndim) + weight.shape).astype(np.float64)


def _path_from_input(x: Value, gain: np.ndarray, private: set[Value]) -> list[tuple[Node, np.ndarray]]:
    """The additions on the way and lastly the input, each with the gain in its own axes. Empty if there is no way."""
    path: list[tuple[Node, np.ndarray]] = []
    while x in private:
        node = x.node
        if node.op == "input":
            return [*path, (node, gain)]
        if node.op == "transpose":
            gain = gain.transpose(np.argsort(node.attrs["order"]))
        elif node.op == "reshape":
            old, new = ([size for size in value.shape if size != 1] for value in (node.inputs[0], x))
            if old != new:
                break
            sizes = iter(each for each, size in zip(gain.shape, x.shape, strict=True) if size != 1)
            gain = gain.reshape([1 if size == 1 else next(sizes) for size in node.inputs[0].shape])
        elif node.op in ("add", "sub") and any(each.data is not None for each in node.inputs):
            if _data(node).shape != x.shape:
                break
            path.append((node, gain))
        elif node.op == "pad":
            kept = all(size == 1 or size == whole for size, whole in zip(gain.shape, node.inputs[0].shape, strict=True))
            if node.attrs["fill"] != 0 or not kept:
                break
        else:
            break
        x = _data(node)
    return []


def _divided(node: Node, gain: np.ndarray) -> dict:
    if node.op == "recurrent":
        cell = node.attrs["cell"]
        return {**node.attrs, "cell": replace(cell, wx=np.ldexp(cell.wx, -gain))}
    weight = node.attrs["weight"]
    return {**node.attrs, "weight": np.ldexp(weight, -gain.reshape(-1, *(1,) * (weight.ndim - 2)))}
