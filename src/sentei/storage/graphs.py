"""A graph as JSON and tensors. docs/file-format.md describes the result.

The tables below are the format. They are written out, not taken from `sentei.graph`, so that no change there alters
what is saved: an operator that is renamed or reworked must still be built from its row here. Loading builds the graph
node by node, so every rule of the graph is checked again before a kernel is made from it.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from sentei.codegen import index
from sentei.codegen.index import Index
from sentei.errors import UnsupportedError
from sentei.graph.ir import Graph, Value
from sentei.graph.operators import DTYPES, free_symbols
from sentei.graph.rewrite import live_nodes
from sentei.kernels.activations import FORMULAS, Activation
from sentei.kernels.cell import Cell

# For each operator, its attributes and their kinds. "[kind]" is a list, and "kind?" may be null.
_WINDOW = {"stride": "[int]", "dilation": "[int]"}
_WITHOUT_ATTRIBUTES = """add sub mul div max min neg abs sqrt floor round exp expm1 log log1p sin cos sigmoid tanh erf
less less_equal equal and or not where matmul quantise mul_high"""
OPERATORS: dict[str, dict[str, str]] = {
    **{name: {} for name in _WITHOUT_ATTRIBUTES.split()},
    "input": {"name": "text", "dtype": "dtype", "shape": "[size]"},
    "constant": {"data": "tensor"},
    "cast": {"dtype": "dtype"},
    "check": {"message": "text"},
    "size": {"size": "size"},
    "iota": {"size": "size"},
    "reshape": {"shape": "[size]"},
    "transpose": {"order": "[int]"},
    "expand": {"shape": "[size]"},
    "slice": {"axis": "int", "start": "size", "size": "size", "step": "int"},
    "concat": {"axis": "int"},
    "pad": {"before": "[size]", "after": "[size]", "fill": "number"},
    "gather": {"axis": "int"},
    "scatter": {"axis": "int", "kind": "text"},
    "top": {"count": "size", "largest": "flag"},
    "cumsum": {"axis": "int"},
    "reduce": {"kind": "text", "axes": "[int]"},
    "linear": {"weight": "tensor", "bias": "tensor?"},
    "conv": {"weight": "tensor", "bias": "tensor?", "groups": "int", **_WINDOW},
    "pool": {"kind": "text", "kernel": "[int]", **_WINDOW},
    "recurrent": {"cell": "cell", "reverse": "flag"},
    "dequantise": {"bits": "int"},
    "shift_right": {"shift": "int"},
    "rescale": {"shift": "int", "width": "int"},
    "lookup": {"table": "tensor", "low": "int", "shift": "int"},
}
_SINCE = {"scatter": 2, "top": 2, "cumsum": 2}  # the format version of those that were not in the first
CELL = {
    "kind": "text",
    **dict.fromkeys(("wx", "wh", "bias"), "tensor"),
    **dict.fromkeys(("gate", "candidate", "output"), "activation"),
    **dict.fromkeys(("hidden_bias", "projection", "peephole", "factors"), "tensor?"),
    **dict.fromkeys(("clip", "cell_clip"), "number?"),
    **dict.fromkeys(("reset_first", "coupled"), "flag"),
    "bits": "[int]?",
}
_PLAIN = {"int": int, "flag": bool, "text": str, "dtype": str}
_FUNCTIONS = {"div": lambda a, b: a // b, "min": index.minimum, "max": index.maximum}


def write_graph(graph: Graph, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    """The graph's record. Its arrays are added to `tensors`."""
    writer, nodes = _Writer(tensors), []
    numbers: dict[Value, int] = {}
    for node in live_nodes(graph):
        attrs = {**node.attrs, "dtype": node.output.dtype.name, "shape": node.output.shape}
        attrs = attrs if node.op == "input" else node.attrs
        if node.op not in OPERATORS or attrs.keys() != OPERATORS[node.op].keys():
            raise UnsupportedError(f"the file format has no {node.op} with the attributes {sorted(attrs)}")
        record = {"op": node.op, "inputs": [numbers[x] for x in node.inputs], "layer": node.layer}
        nodes.append({**record, "attributes": writer.fields(OPERATORS[node.op], attrs)})
        numbers.update({y: number for number, y in enumerate(node.outputs, len(numbers))})
    return {
        "nodes": nodes,
        "cells": [record for _, record in writer.cells.values()],
        "inputs": list(graph.inputs),
        "outputs": [[name, numbers[y]] for name, y in graph.outputs.items()],
        "structure": graph.structure,
        "requirements": [[writer.value("size", slack), reason] for slack, reason in graph.requirements.items()],
        "example": {name: int(size) for name, size in graph.example.items()},
    }


def version_of(graph: Graph) -> int:
    """The oldest format version that has all its operators."""
    return max((_SINCE.get(node.op, 1) for node in live_nodes(graph)), default=1)


class _Writer:
    def __init__(self, tensors: dict[str, np.ndarray]) -> None:
        self.tensors = tensors
        self.names: dict[int, str] = {}  # by the identity of the array, so that shared weights are stored once
        self.cells: dict[Cell, tuple[int, dict[str, Any]]] = {}

    def fields(self, kinds: Mapping[str, str], values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.value(kind, values[name]) for name, kind in kinds.items()}

    def value(self, kind: str, value: Any) -> Any:
        if kind.endswith("?"):
            return None if value is None else self.value(kind[:-1], value)
        if kind.startswith("["):
            return [self.value(kind[1:-1], item) for item in value]
        match kind:
            case "size" if isinstance(value, index.Expr):
                return [[int(factor), *map(self.atom, atoms)] for atoms, factor in value.terms.items()]
            case "size":
                return int(value)
            case "number":
                number = np.asarray(value).item()
                return number if math.isfinite(number) else str(number)
            case "tensor":
                name = self.names.setdefault(id(value), f"t{len(self.tensors)}")
                self.tensors[name] = value
                return name
            case "activation":
                return [value.name, self.value("number", value.alpha), self.value("number", value.beta)]
            case "cell":
                if value not in self.cells:
                    self.cells[value] = len(self.cells), self.fields(CELL, vars(value))
                return self.cells[value][0]
        return _PLAIN[kind](value)

    def atom(self, atom: index.Atom) -> Any:
        return [atom.op, *(self.value("size", each) for each in atom.args)] if atom.args else atom.text


def read_graph(record: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Graph:
    """A record that sentei did not write raises ValueError, TypeError, LookupError or SenteiError."""
    reader = _Reader(tensors)
    reader.cells = [Cell(**reader.fields(CELL, cell)) for cell in record["cells"]]
    graph = Graph(structure=record["structure"])
    for slack, reason in record["requirements"]:
        graph.require(reader.value("size", slack), reader.value("text", reason))
    values: dict[int, Value] = {}
    for node in record["nodes"]:
        op = node["op"]
        if op not in OPERATORS:
            raise ValueError(f"unknown operator {op!r}")
        inputs, attrs = [values[i] for i in node["inputs"]], reader.fields(OPERATORS[op], node["attributes"])
        with graph.within(reader.value("text", node["layer"])):
            if op in ("input", "constant"):
                outputs: tuple[Value, ...] = (getattr(graph, op)(**attrs),)
            elif all(x.data is not None for x in inputs) and not free_symbols(attrs):
                raise ValueError(f"{op} of constants")  # it would be computed here, whatever its size
            else:
                outputs = graph.add_all(op, *inputs, **attrs)
        values.update(enumerate(outputs, len(values)))
    if sorted(record["inputs"]) != sorted(node.attrs["name"] for node in graph.nodes if node.op == "input"):
        raise ValueError("the list of inputs disagrees with the nodes")
    graph.inputs = {name: graph.inputs[name] for name in record["inputs"]}
    graph.outputs = {reader.value("text", name): values[number] for name, number in record["outputs"]}
    graph.example = {name: reader.value("int", size) for name, size in record["example"].items()}
    extents = {size for x in graph.inputs.values() for size in x.shape}
    if {size for size in extents if not (isinstance(size, int) and size >= 0)} != set(
        map(index.symbol, reader.symbols)
    ):
        raise ValueError("a size is not the extent of an input")
    return graph


class _Reader:
    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.tensors = tensors
        self.cells: list[Cell] = []
        self.symbols: set[str] = set()

    def fields(self, kinds: Mapping[str, str], record: Mapping[str, Any]) -> dict[str, Any]:
        if record.keys() != kinds.keys():
            raise ValueError(f"expected the fields {sorted(kinds)}, not {sorted(record)}")
        return {name: self.value(kind, record[name]) for name, kind in kinds.items()}

    def value(self, kind: str, item: Any) -> Any:
        if kind.endswith("?"):
            return None if item is None else self.value(kind[:-1], item)
        if kind.startswith("[") and isinstance(item, list):
            return tuple(self.value(kind[1:-1], each) for each in item)
        match kind, item:
            case "size", list():
                return sum(self.value("int", factor) * index.product(map(self.atom, atoms)) for factor, *atoms in item)
            case "size", _:
                return self.value("int", item)
            case "number", int() | float():
                return item
            case "number", "inf" | "-inf" | "nan":
                return float(item)
            case "tensor", str() if self.tensors[item].dtype in DTYPES:
                return self.tensors[item]
            case "activation", [name, alpha, beta] if name in FORMULAS:
                return Activation(name, self.value("number", alpha), self.value("number", beta))
            case "cell", int() if item >= 0:
                return self.cells[item]
        too_large = kind == "int" and isinstance(item, int) and abs(item) >= 2**62
        unknown_dtype = kind == "dtype" and item not in [dtype.name for dtype in DTYPES]
        if type(item) is not _PLAIN.get(kind) or too_large or unknown_dtype:
            raise ValueError(f"{item!r:.60} is not a valid {kind}")
        return item

    def atom(self, item: Any) -> Index:
        if isinstance(item, list):
            function, a, b = item
            return _FUNCTIONS[function](self.value("size", a), self.value("size", b))
        if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", item):  # it becomes a name in generated code
            raise ValueError(f"{item!r:.60} is not the name of a size")
        self.symbols.add(item)
        return index.symbol(item)
