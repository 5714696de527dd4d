"""Moves max pooling ahead of a rising function such as ReLU, which then has fewer values to work on."""

from sentei.graph.ir import Graph, Node, Value
from sentei.graph.rewrite import read_once, rewrite


def _rises(node: Node) -> bool:
    if node.op in ("max", "min"):
        return node.inputs[1].data is not None and node.inputs[1].rank == 0
    return node.op in ("sigmoid", "tanh")


def pool_first(graph: Graph) -> Graph:
    private = read_once(graph)

    def rule(new: Graph, node: Node, inputs: list[Value]) -> Value | None:
        if node.op != "pool" or node.attrs["kind"] != "max":
            return None
        old, x, moved = node.inputs[0], inputs[0], []
        while old in private and _rises(old.node) and x.node.op == old.node.op:
            moved.append(x.node)
            old, x = old.node.inputs[0], x.node.inputs[0]
        y = new.add("pool", x, **node.attrs)
        for function in reversed(moved):
            with new.within(function.layer):
                y = new.add(function.op, y, *function.inputs[1:])
        return y

    return rewrite(graph, rule)
