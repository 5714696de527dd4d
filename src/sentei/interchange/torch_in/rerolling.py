"""Turns a Python loop over a cell back into one recurrent layer, which compiles sooner, runs faster and can stream.

A run of single steps is joined when each takes its state from the one before, with the same weights, and their inputs
are the positions of one tensor in order. That tensor may be the joined output of the cell below.
"""

from sentei.graph import ops
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.rewrite import rewrite


def reroll(graph: Graph) -> Graph:
    """Each pass joins the lowest layer that is left."""
    while runs := [run for run in _runs(graph) if _sequence(run)]:
        graph = _joined(graph, runs)
    return _unstacked(graph)


def _runs(graph: Graph) -> list[list[Node]]:
    ending: dict[tuple[Value, ...], list[Node]] = {}  # by the state that they end in
    for node in graph.nodes:
        if node.op == "recurrent" and node.output.shape[0] == 1 and node.inputs[-1].rank == 2:
            state = node.inputs[1:]
            follows = state in ending and ending[state][0].attrs["cell"] is node.attrs["cell"]
            run = ending.pop(state) if follows else []
            ending[node.outputs[1 : 1 + len(state)]] = [*run, node]
    return [run for run in ending.values() if len(run) > 1]


def _position(x: Value) -> tuple[Value, int, int] | None:
    """The tensor, axis and position of which `x` is the slice, axes of size 1 aside."""
    node = x.node
    while node.op == "reshape":
        node = node.inputs[0].node
    if node.op != "slice" or node.attrs["size"] != 1 or not isinstance(node.attrs["start"], int):
        return None
    same = [size for size in x.shape if size != 1] == [size for size in node.output.shape if size != 1]
    return (node.inputs[0], node.attrs["axis"], node.attrs["start"]) if same else None


def _consecutive(parts: list[Value]) -> tuple[Value, int, int] | None:
    """The tensor, axis and first position of which these are neighbouring slices."""
    first = _position(parts[0])
    if first and all(_position(x) == (*first[:2], first[2] + i) for i, x in enumerate(parts)):
        return first
    return None


def _sequence(run: list[Node]) -> tuple[Value, int, int] | None:
    return _consecutive([node.inputs[0] for node in run])


def _gathered(source: Value, axis: int, start: int, like: Value, count: int) -> Value:
    """`count` slices from `start`, as [count, *like.shape]."""
    return ops.reshape(ops.move_axis(ops.narrow(source, axis, start, count), axis, 0), (count, *like.shape))


def _joined(graph: Graph, runs: list[list[Node]]) -> Graph:
    places = {node: (run, step) for run in runs for step, node in enumerate(run)}
    layers: dict[Node, tuple[Value, ...]] = {}

    def rule(new: Graph, node: Node, inputs: list[Value]) -> list[Value] | None:
        if node not in places:
            return None
        run, step = places[node]
        if step == 0:
            found = _position(inputs[0])
            assert found is not None
            x = ops.squeeze(_gathered(*found, inputs[0], len(run)), [1])
            layers[run[0]] = ops.recurrent(x, node.attrs["cell"], *inputs[1:])
        every_h, *rest = layers[run[0]]
        steps = [ops.narrow(every, 0, step, 1) for every in (every_h, *rest[2:])]
        return [steps[0], *(ops.squeeze(each, [0]) for each in steps), *steps[1:]]

    return rewrite(graph, rule)


def _unstacked(graph: Graph) -> Graph:
    """torch.stack of every step's h is the layer's own output."""

    def rule(new: Graph, node: Node, inputs: list[Value]) -> Value | None:
        if node.op == "slice" and inputs[0].node.op == "recurrent" and inputs[0] is not inputs[0].node.output:
            layer, last = inputs[0].node, (0, inputs[0].shape[0] - 1, 1)
            if inputs[0].rank == 3 and tuple(node.attrs[key] for key in ("axis", "start", "size")) == last:
                return ops.unsqueeze(layer.outputs[2], 0)  # the last c, so that no other has to be stored
        found = _consecutive(inputs) if node.op == "concat" else None
        if found is None or any(x.shape != inputs[0].shape for x in inputs) or inputs[0].shape[node.attrs["axis"]] != 1:
            return None
        axis = node.attrs["axis"]
        return ops.move_axis(ops.squeeze(_gathered(*found, inputs[0], len(inputs)), [axis + 1]), 0, axis)

    return rewrite(graph, rule)
