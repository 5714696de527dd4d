"""`sentei inspect` of an .onnx or .sentei file: its inputs, outputs and layers, as sentei runs them."""

from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from sentei.cli import terminal
from sentei.cli.feeds import checked
from sentei.cli.nets import NetSource
from sentei.codegen.index import evaluate
from sentei.graph.cost import macs
from sentei.graph.evaluate import bind_sizes
from sentei.graph.ir import Graph, Node, Value

_PLUMBING = ("input", "constant", "reshape", "transpose", "slice", "expand", "pad", "size", "cast", "concat")


def inspect_net(source: NetSource, files: list[str], shapes: list[str], as_json: bool) -> None:
    feed = source.example(files, shapes)
    net = source.net(feed)
    graph = net.graph
    sizes = bind_sizes(graph, [x.shape for x in checked(net, feed).values()])
    layers = _layers(graph, sizes)
    totals = {key: sum(layer[key] for layer in layers) for key in ("params", "macs")}
    ports = {"inputs": _ports(graph.inputs), "outputs": _ports(graph.outputs)}
    names = {key: list(getattr(source.names, key)) for key in ("columns", "classes")}
    if as_json:
        terminal.show_json({"precision": net.precision, **totals, "sizes": sizes, **ports, **names, "layers": layers})
        return
    title = f"{source.path.name}: {totals['params']:,} parameters, {totals['macs']:,} MACs a call, {net.precision}"
    ends = [
        (kind.removesuffix("s"), port["name"], port["dtype"], terminal.shape_text(port["shape"]))
        for kind, each in ports.items()
        for port in each
    ]
    rows = [
        (x["name"], ", ".join(x["operators"]), terminal.shape_text(x["shape"]), x["params"], x["macs"]) for x in layers
    ]
    headings = ("layer", "operators", "output", "parameters", "MACs")
    terminal.show(title, "", terminal.table(("", "name", "type", "shape"), ends), "")
    terminal.show(terminal.table(headings, rows, headings[3:]), "")
    for key in filter(names.get, names):
        terminal.show(f"Its {key} are {', '.join(map(repr, names[key]))}.")
    if sizes:
        terminal.show("Shapes and MACs are for " + ", ".join(f"{name} = {size}" for name, size in sizes.items()) + ".")
    terminal.show("Channels are cut in PyTorch: give the model as FILE.py:NAME to see which can be.")


def _ports(values: dict[str, Value]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": x.dtype.name, "shape": [n if isinstance(n, int) else str(n) for n in x.shape]}
        for name, x in values.items()
    ]


def _layers(graph: Graph, sizes: dict[str, int]) -> list[dict[str, Any]]:
    """The nodes that compute or hold something, gathered by the layer that they came from."""
    layers: list[dict[str, Any]] = []
    counted: set[int] = set()
    for node in graph.nodes:
        if node.op in _PLUMBING and not any(x.data is not None and x.data.any() for x in node.inputs):
            continue
        weights = [array for array in _weights(node) if id(array) not in counted]
        counted.update(map(id, weights))
        if not layers or layers[-1]["name"] != node.layer:
            layers.append({"name": node.layer, "operators": [], "shape": [], "params": 0, "macs": 0})
        layer, operator = layers[-1], node.attrs["cell"].kind if node.op == "recurrent" else node.op
        if operator not in layer["operators"]:
            layer["operators"].append(operator)
        layer["shape"] = [int(evaluate(size, sizes)) for size in node.output.shape]
        layer["params"] += sum(array.size for array in weights)
        layer["macs"] += int(evaluate(macs(node), sizes))
    return layers


def _weights(node: Node) -> list[np.ndarray]:
    held = [x.data for x in node.inputs]
    for value in node.attrs.values():
        held += [getattr(value, field.name) for field in fields(value)] if is_dataclass(value) else [value]
    return [array for array in held if isinstance(array, np.ndarray) and array.ndim]
