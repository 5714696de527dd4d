"""Matching arrays to a graph's inputs, and running the graph on them in NumPy."""

from collections.abc import Sequence

import numpy as np

from sentei.codegen import index
from sentei.errors import SenteiError
from sentei.graph import operators
from sentei.graph.ir import Graph, Value
from sentei.graph.rewrite import bound_attrs, live_nodes


def bind_sizes(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    """The size symbols for inputs of these shapes, or an error that says why the graph cannot take them."""
    sizes: dict[str, int] = {}
    for (name, value), shape in zip(graph.inputs.items(), shapes, strict=True):
        problem = f"input {name!r} has shape {list(shape)}, but the model takes {list(value.shape)}"
        if len(shape) != value.rank:
            raise SenteiError(problem)
        for size, wanted in zip(shape, value.shape, strict=True):
            if isinstance(wanted, int) and size != wanted:
                raise SenteiError(problem)
            if isinstance(wanted, index.Expr) and sizes.setdefault(str(wanted), size) != size:
                raise SenteiError(f"{problem}, and {wanted} is {sizes[str(wanted)]} elsewhere")
    for slack, reason in graph.requirements.items():
        if index.evaluate(slack, sizes) < 0:
            given = ", ".join(f"{name} = {sizes[name]}" for name in sorted(index.symbols(slack)))
            raise SenteiError(f"the model cannot run with {given}: {reason}")
    return sizes


def evaluate_all(graph: Graph, inputs: Sequence[np.ndarray]) -> dict[Value, np.ndarray]:
    """Every live value of the graph."""
    sizes = bind_sizes(graph, [x.shape for x in inputs])
    arrays = {value: np.asarray(x, value.dtype) for value, x in zip(graph.inputs.values(), inputs, strict=True)}
    for node in live_nodes(graph):
        if node.op == "constant":
            arrays[node.output] = node.attrs["data"]
        elif node.op != "input":
            results = operators.compute(node.op, [arrays[x] for x in node.inputs], bound_attrs(node, sizes))
            arrays.update((y, np.asarray(result, y.dtype)) for y, result in zip(node.outputs, results, strict=True))
    return arrays


def evaluate(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    arrays = evaluate_all(graph, inputs)
    return [arrays[y] for y in graph.outputs.values()]
