"""Decides which nodes share one kernel.

A group has at most one anchor, such as a convolution. Elementwise nodes after it run where it writes its result. A
reduction or pooling also takes the elementwise nodes before it, and pooling may take the convolution before those.
A node joins only if nothing outside the group reads it, so nothing is computed twice.
"""

import math
from dataclasses import dataclass, field

from sentei.codegen.machine import Machine
from sentei.graph.ir import Graph, Node
from sentei.graph.operators import ELEMENTWISE, INT16

_ANCHORS = {"linear", "conv", "matmul", "reduce", "pool", "gather"}
_MOST = 48  # nodes in one formula


@dataclass(eq=False)
class Group:
    last: Node  # its output is the group's only result
    anchor: Node | None = None
    after: set[Node] = field(default_factory=set)
    before: set[Node] = field(default_factory=set)
    conv: Node | None = None  # feeds `before`, when the anchor is pooling


def is_depthwise(conv: Node) -> bool:
    weight = conv.attrs["weight"]
    return bool(weight.shape[1] == 1 and conv.attrs["groups"] == len(weight))


def _tiles_its_input(pool: Node) -> bool:
    return bool(pool.attrs["stride"] == pool.attrs["kernel"] and set(pool.attrs["dilation"]) == {1})


def fuse(graph: Graph, machine: Machine) -> dict[Node, Group]:
    """The group of every elementwise node and anchor."""
    readers, outputs = graph.readers(), set(graph.outputs.values())
    groups: dict[Node, Group] = {}
    # Where a node's inputs are consumed: the formula that would take in their producers.
    formulas: dict[Node, tuple[Group, str]] = {}
    tallest = max(height for height, _ in machine.tiles)

    def join(node: Node) -> Group | None:
        places = {formulas.get(reader) for reader in readers[node.output]}
        place = places.pop() if len(places) == 1 else None
        if place is None or node.output in outputs:
            return None
        group, side = place
        space = group.anchor.inputs[0] if side == "before" and group.anchor else group.last.output
        if node.output.shape != space.shape:
            return None
        if node.op == "cast" and node.output.dtype == INT16 and group.anchor and not _takes_conv(group, tallest):
            return None  # what must reach memory anyway should do so in 16 bits
        if node.op in ELEMENTWISE and len(getattr(group, side)) < _MOST:
            getattr(group, side).add(node)
            formulas[node] = place
        elif node.op in _ANCHORS and group.anchor is None:
            group.anchor = node
        elif side == "before" and node.op == "conv" and not is_depthwise(node) and _takes_conv(group, tallest):
            group.conv = node
        else:
            return None
        return group

    for node in reversed(graph.nodes):
        if node.op not in ELEMENTWISE and node.op not in _ANCHORS:
            continue
        group = join(node)
        if group is None and node.op in ELEMENTWISE:
            group = Group(node, after={node})
            formulas[node] = (group, "after")
        groups[node] = group = group or Group(node, anchor=node)
        if node.op == "reduce" or (node.op == "pool" and _tiles_its_input(node)):
            formulas[node] = (group, "before")
    return groups


def _takes_conv(group: Group, tallest: int) -> bool:
    pool = group.anchor
    return pool is not None and pool.op == "pool" and not group.conv and math.prod(pool.attrs["kernel"]) <= tallest
