"""Merging the size symbols that a graph requires to be equal. Files often name one batch size several times."""

from sentei.codegen import index
from sentei.graph.ir import Graph
from sentei.graph.rewrite import rewrite


def merge_equal_sizes(graph: Graph) -> Graph:
    """A copy in which a symbol that must equal a number, or an earlier symbol, is replaced by it."""
    graph = rewrite(graph)
    while equal := _first_equality(graph):
        graph = rewrite(graph, sizes=equal)
    return graph


def _first_equality(graph: Graph) -> dict[str, index.Index]:
    order = [str(size) for x in graph.inputs.values() for size in x.shape if isinstance(size, index.Expr)]
    for slack in graph.requirements:
        if -slack in graph.requirements:
            name = max(index.symbols(slack), key=order.index)
            other = index.symbol(name) - slack
            if (isinstance(other, int) and other >= 0) or (str(other) in order and str(other) != name):
                return {name: other}
    return {}
