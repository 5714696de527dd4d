"""Finds a batch axis: one whose items never meet, so that a call may be split along it."""

from typing import NamedTuple

from sentei.codegen.index import Index, exact_quotient, product, symbol, symbols
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import ELEMENTWISE, free_symbols


class Batch(NamedTuple):
    size: str  # its symbol
    inputs: list[int | None]  # the axis in each input, if it has one
    outputs: list[int]


class _Place(NamedTuple):
    """Where the batch is in a value: on an axis, with `inner` positions of it to each item before the next item."""

    axis: int
    inner: Index


class _Mixed(Exception):
    """Items of the batch affect one another, or may."""


def find_batch(graph: Graph) -> Batch | None:
    candidates = [str(size) for x in graph.inputs.values() for size in x.shape if not isinstance(size, int)]
    for name in dict.fromkeys(candidates):
        try:
            return _follow(graph, name)
        except _Mixed:
            continue
    return None


def _follow(graph: Graph, name: str) -> Batch:
    size = symbol(name)
    if any(name in symbols(slack) and slack != size - 1 for slack in graph.requirements):
        raise _Mixed
    places: dict[Value, _Place] = {}
    for node in graph.nodes:
        for y in node.outputs:
            axes = [axis for axis, extent in enumerate(y.shape) if name in symbols(extent)]
            share = exact_quotient(y.shape[axes[0]], size) if len(axes) == 1 else None
            if axes and (share is None or name in symbols(share)):
                raise _Mixed
            if node.op not in ("reshape", "expand") and name in free_symbols(node.attrs):
                raise _Mixed
            sources = [x for x in node.inputs if x in places]
            if not axes:
                if sources:
                    raise _Mixed
            elif node.op == "input":
                places[y] = _Place(axes[0], 1)
            elif sources:
                found = {_carry(node, x, places[x], y, size) for x in sources}
                if len(found) > 1 or next(iter(found)).axis != axes[0]:
                    raise _Mixed
                places[y] = found.pop()
            elif share == 1 and node.op == "expand":  # alike for every item, such as an initial state
                places[y] = _Place(axes[0], 1)
            else:
                raise _Mixed
    if any(y not in places or y.shape[places[y].axis] != size for y in graph.outputs.values()):
        raise _Mixed
    inputs = [places[x].axis if x in places else None for x in graph.inputs.values()]
    return Batch(name, inputs, [places[y].axis for y in graph.outputs.values()])


def _carry(node: Node, x: Value, place: _Place, y: Value, size: Index) -> _Place:
    """Where the batch of input `x` is in output `y`."""
    axis, op = place.axis, node.op
    if op == "reshape":
        stride = product(x.shape[axis + 1 :]) * place.inner
        for target in range(y.rank):
            inner = exact_quotient(stride, product(y.shape[target + 1 :]))
            if inner is not None and exact_quotient(y.shape[target], inner * size) is not None:
                return _Place(target, inner)
    elif op == "transpose":
        return place._replace(axis=node.attrs["order"].index(axis))
    elif op in ELEMENTWISE:
        return place._replace(axis=axis + y.rank - x.rank)
    elif op == "recurrent":
        if axis == (1 if x.rank == 3 else 0):
            return place._replace(axis=y.rank - 2)
    elif op == "gather":
        table, indices = node.inputs
        if x is indices and x is not table:
            return place._replace(axis=axis + node.attrs["axis"])
        if axis != node.attrs["axis"]:
            return place._replace(axis=axis if axis < node.attrs["axis"] else axis + indices.rank - 1)
    elif axis not in _mixed_axes(node, x):
        return place
    raise _Mixed


def _mixed_axes(node: Node, x: Value) -> range | list[int]:
    """The axes of `x` along which an operator that keeps axes in place moves or joins values."""
    match node.op:
        case "expand":
            return []
        case "slice" | "concat" | "scatter" | "cumsum":
            return [node.attrs["axis"]]
        case "pad":
            sides = zip(node.attrs["before"], node.attrs["after"], strict=True)
            return [axis for axis, pair in enumerate(sides) if pair != (0, 0)]
        case "reduce":
            return list(node.attrs["axes"])
        case "linear" | "top":
            return [x.rank - 1]
        case "matmul":
            return [x.rank - 1 - side for side, operand in enumerate(node.inputs) if operand is x]
        case "conv" | "pool":
            return range(1, x.rank)
    return range(x.rank)
