"""Moves the choice of one position, as in `out[:, -1]`, towards the source, so that the rest is never made.

It passes transposes, axes of size 1, concatenation, linear layers and functions of one tensor. At a recurrent layer,
the last step of the sequence is the final state.
"""

from sentei.codegen.index import Index, is_non_negative
from sentei.graph import ops
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import ELEMENTWISE
from sentei.graph.rewrite import read_once, rewrite

_DEPTH = 12  # nodes that one slice may pass


def sink_slices(graph: Graph) -> Graph:
    private = read_once(graph)

    def rule(new: Graph, node: Node, inputs: list[Value]) -> Value | None:
        if node.op == "slice" and node.attrs["size"] == 1 and node.inputs[0] in private:
            return _pick(inputs[0], node.attrs["axis"], node.attrs["start"], _DEPTH)
        return None

    return rewrite(graph, rule)


def _pick(x: Value, axis: int, at: Index, depth: int) -> Value:
    """Position `at` of an axis, which stays with size 1."""
    if x.shape[axis] == 1 and at == 0:
        return x
    with x.graph.within(x.node.layer):
        picked = _pick_from_inputs(x, axis, at, depth - 1) if depth else None
    return picked or ops.narrow(x, axis, at, 1)


def _pick_from_inputs(x: Value, axis: int, at: Index, depth: int) -> Value | None:
    node, attrs = x.node, x.node.attrs
    if node.op == "transpose":
        return ops.transpose(_pick(node.inputs[0], attrs["order"][axis], at, depth), attrs["order"])
    if node.op == "reshape":
        source = node.inputs[0]
        old, new = ([a for a, size in enumerate(value.shape) if size != 1] for value in (source, x))
        if axis in new and [source.shape[a] for a in old] == [x.shape[a] for a in new]:
            picked = _pick(source, old[new.index(axis)], at, depth)
            return ops.reshape(picked, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    if node.op == "concat" and attrs["axis"] != axis:
        return ops.concat([_pick(part, axis, at, depth) for part in node.inputs], attrs["axis"])
    if node.op == "concat":
        for part in node.inputs:
            if is_non_negative(at) and is_non_negative(part.shape[axis] - 1 - at):
                return _pick(part, axis, at, depth)
            at = at - part.shape[axis]
    rowwise = node.op == "linear" and axis < x.rank - 1
    if rowwise or (node.op in ELEMENTWISE and all(y.rank == 0 for y in node.inputs[1:])):
        return x.graph.add(node.op, _pick(node.inputs[0], axis, at, depth), *node.inputs[1:], **attrs)
    if node.op == "recurrent" and x is node.output and axis == 0:
        ragged = node.inputs[-1].rank == 1
        if not ragged and at == (0 if attrs["reverse"] else x.shape[0] - 1):
            return ops.unsqueeze(node.outputs[1], 0)
    return None
