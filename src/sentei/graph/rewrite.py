"""Copying a graph node by node, which is how every pass changes one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sentei.codegen.index import Expr, Index, substitute
from sentei.graph.ir import Graph, Node, Value

# (new graph, old node, its inputs in the new graph) -> its outputs there, or None to copy the node as it is
Rule = Callable[[Graph, Node, list[Value]], Value | Sequence[Value] | None]


def live_nodes(graph: Graph) -> list[Node]:
    """The inputs, and the nodes that the outputs depend on."""
    live = {value.node for value in [*graph.inputs.values(), *graph.outputs.values()]}
    for node in reversed(graph.nodes):
        if node in live:
            live.update(value.node for value in node.inputs)
    return [node for node in graph.nodes if node in live]


def bound_attrs(node: Node, sizes: Mapping[str, Index]) -> dict[str, Any]:
    """The node's attributes with the named size symbols replaced."""

    def bind(attr: Any) -> Any:
        if isinstance(attr, Expr):
            return substitute(attr, sizes)
        return tuple(map(bind, attr)) if type(attr) is tuple else attr

    return {name: bind(attr) for name, attr in node.attrs.items()}


def rewrite(graph: Graph, rule: Rule | None = None, sizes: Mapping[str, Index] | None = None) -> Graph:
    """A copy without dead nodes, with `rule` applied to each node and `sizes` put in for their symbols."""
    sizes = sizes or {}
    new = Graph(example={k: v for k, v in graph.example.items() if k not in sizes}, structure=graph.structure)
    for slack, reason in graph.requirements.items():
        new.require(substitute(slack, sizes), reason)
    values: dict[Value, Value] = {}
    for node in live_nodes(graph):
        inputs = [values[x] for x in node.inputs]
        with new.within(node.layer):
            outputs = rule(new, node, inputs) if rule else None
            if outputs is None:
                outputs = copy_node(new, node, inputs, sizes)
        values.update(zip(node.outputs, [outputs] if isinstance(outputs, Value) else outputs, strict=True))
    new.outputs = {name: values[y] for name, y in graph.outputs.items()}
    new.nodes = live_nodes(new)
    return new


def copy_node(new: Graph, node: Node, inputs: Sequence[Value], sizes: Mapping[str, Index]) -> Sequence[Value]:
    if node.op == "input":
        shape = tuple(substitute(size, sizes) for size in node.output.shape)
        return [new.input(node.attrs["name"], node.output.dtype, shape)]
    if node.op == "constant":
        return [new.constant(node.attrs["data"])]
    return new.add_all(node.op, *inputs, **bound_attrs(node, sizes))


def read_once(graph: Graph) -> set[Value]:
    """The values that have one reader and are no output, so that a pass may replace their node with the reader."""
    outputs = set(graph.outputs.values())
    return {value for value, readers in graph.readers().items() if len(readers) == 1 and value not in outputs}
