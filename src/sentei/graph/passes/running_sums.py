"""Turns a recurrent layer that only adds up its inputs into `cumsum`.

A long running sum is kept as such a layer, because a stream then knows how to carry it. This comes after that.
"""

from sentei.graph import ops
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.rewrite import rewrite
from sentei.kernels.cell import Cell


def running_sums(graph: Graph) -> Graph:
    def rule(new: Graph, node: Node, inputs: list[Value]) -> tuple[Value, Value] | None:
        if node.op != "recurrent" or node.attrs["reverse"] or len(inputs) != 2 or not _only_adds(node.attrs["cell"]):
            return None
        x, start = inputs
        totals = new.add("cumsum", ops.concat([ops.unsqueeze(start, 0), x], 0), axis=0)
        return ops.narrow(totals, 0, 1, x.shape[0]), ops.squeeze(ops.narrow(totals, 0, x.shape[0], 1), [0])

    return rewrite(graph, rule)


def _only_adds(cell: Cell) -> bool:
    plain = cell.kind == "rnn" and cell.candidate.name == "identity" and cell.clip is None and cell.bits is None
    return plain and cell.wx.size == 1 and (cell.wx.item(), cell.wh.item(), cell.bias.item()) == (1, 1, 0)
