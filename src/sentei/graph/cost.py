"""How much arithmetic a graph does."""

from sentei.codegen.index import Index, product
from sentei.graph.ir import Graph, Node


def macs(node: Node) -> Index:
    """The multiply-adds of a node's matrix products."""
    if node.op in ("linear", "conv"):
        return product(node.output.shape) * product(node.attrs["weight"].shape[1:])
    if node.op == "matmul":
        return product(node.output.shape) * node.inputs[0].shape[-1]
    if node.op == "recurrent":
        return product(node.inputs[0].shape[:2]) * int(node.attrs["cell"].macs)
    return 0


def work(graph: Graph) -> Index:
    """A rough measure of running time, in multiply-adds. Visiting an element counts as several."""
    visited = sum(product(node.output.shape) for node in graph.nodes if node.op != "constant")
    return sum(macs(node) for node in graph.nodes) + 4 * visited
