"""Runs attention a few rows at a time, so that its scores never leave the cache and take little memory.

A chain is two matrix products and the groups between them, such as a mask and a softmax. Those must treat each row by
itself, and nothing else may read what passes along the chain.
"""

import math
from collections.abc import Iterator
from functools import partial

from sentei.codegen.builder import Builder
from sentei.codegen.index import Index, ceil_div, minimum, round_up
from sentei.codegen.ir import Buffer
from sentei.graph.fusion import Group
from sentei.graph.groups import GroupWriter
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.placement import Placement
from sentei.kernels.layers import Matmul
from sentei.kernels.loops import Axis, blocks, nest
from sentei.kernels.views import Coordinates, View

Chain = list[Group]


def find_chains(graph: Graph, groups: dict[Node, Group]) -> dict[Group, Chain]:
    """The chain of every group that is in one."""
    readers, outputs = graph.readers(), set(graph.outputs.values())
    position = {node: i for i, node in enumerate(graph.nodes)}
    chains: dict[Group, Chain] = {}

    def follow(chain: Chain) -> Chain:
        rows, waiting = chain[0].last.output.shape[:-1], set()
        while len(chain) == 1 or not _is_product(chain[-1]):
            passed = chain[-1].last.output
            if passed in outputs or not readers[passed] or not all(node in groups for node in readers[passed]):
                return []
            waiting |= {groups[node] for node in readers[passed]}
            group = min(waiting, key=lambda each: position[each.last])
            waiting.remove(group)
            inside = {each.last.output for each in chain}
            if group in chains or group.last.output.shape[:-1] != rows or not _keeps_rows_apart(group.anchor, inside):
                return []
            chain.append(group)
        return [] if waiting else chain

    for node in graph.nodes:
        if node.op == "matmul" and groups[node] not in chains:
            chain = follow([groups[node]])
            chains.update(dict.fromkeys(chain, chain))
    return chains


def _is_product(group: Group) -> bool:
    return group.anchor is not None and group.anchor.op == "matmul"


def _keeps_rows_apart(anchor: Node | None, inside: set[Value]) -> bool:
    if anchor is None:
        return True
    if anchor.op == "matmul":
        return anchor.inputs[0] in inside and anchor.inputs[1] not in inside
    return anchor.op == "reduce" and tuple(anchor.attrs["axes"]) == (anchor.output.rank - 1,)


def write_chain(b: Builder, places: Placement, chain: Chain) -> None:
    *leading, rows, _ = chain[0].last.output.shape
    most = 48 if b.machine.cache else 4  # a small machine has more to gain from saving memory
    if isinstance(rows, int):
        most = math.ceil(rows / math.ceil(rows / most))
    for group in chain[:-1]:
        places[group.last.output] = _block_of(group.last.output, minimum(rows, most), b.machine.lanes)
    own = {places[group.last.output].buffer for group in chain[:-1]}

    def narrow(at: Coordinates, count: Index, view: View) -> View:
        return view.rows([0] * len(at) if view.buffer in own else at, count)

    products = {}
    for group in (chain[0], chain[-1]):
        assert group.anchor
        left, right = (places[x] for x in group.anchor.inputs)
        products[group] = left, Matmul(b, right, minimum(rows, most), left.shape[-1], group.last.output.shape[-1])
    for at in nest(b, [Axis(*each) for each in enumerate(leading)], [0] * len(leading), "n"):
        for _, product in products.values():
            product.pack(at)
        for first, count in _row_blocks(b, rows, most):
            block = partial(narrow, [*at, first], count)
            for group in chain:
                writer = GroupWriter(b, places, group, block)
                if group in products:
                    left, product = products[group]
                    product.multiply(block(left), writer.sink(None), [0] * len(at))
                else:
                    writer.write()


def _row_blocks(b: Builder, rows: Index, most: int) -> Iterator[tuple[Index, Index]]:
    """Where the rows are known, the last block moves back over its neighbour, which saves code for the rest."""
    if not isinstance(rows, int):
        yield from blocks(b, rows, most, "rows")
        return
    with b.loop(ceil_div(rows, most), "rows") as i:
        yield b.let("first", minimum(i * most, rows - most)), most


def _block_of(value: Value, rows: Index, lanes: int) -> View:
    """Room for some rows, each starting on a vector, in the shape of all of them."""
    pitch = 1 if value.shape[-1] == 1 else round_up(value.shape[-1], lanes)
    buffer = Buffer("block", value.dtype, rows * pitch, "scratch")
    return View(buffer, 0, value.shape, (*[0] * (value.rank - 2), pitch, 1))
