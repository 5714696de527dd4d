"""Rewrites that keep a graph's meaning and make it cheaper. One pass a file."""

from sentei.graph.ir import Graph
from sentei.graph.passes.fold_scales import fold_scales
from sentei.graph.passes.pool_first import pool_first
from sentei.graph.passes.sink_slices import sink_slices
from sentei.graph.passes.trim_taps import trim_taps

__all__ = ["simplify"]


def simplify(graph: Graph) -> Graph:
    """Also folds constants and drops dead nodes, as any copy of a graph does."""
    for rewrite in (sink_slices, fold_scales, pool_first, trim_taps):
        graph = rewrite(graph)
    return graph
