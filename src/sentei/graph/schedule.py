"""Turns a graph into a program: a kernel for each fused group, and views instead of copies wherever strides allow."""

import hashlib
from dataclasses import replace

from sentei.codegen.builder import Builder
from sentei.codegen.index import Index, symbols
from sentei.codegen.ir import Buffer, Function, Program
from sentei.codegen.machine import Machine
from sentei.graph.chains import find_chains, write_chain
from sentei.graph.fusion import Group, fuse
from sentei.graph.groups import GroupWriter
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.memory import plan_memory
from sentei.graph.placement import Placement, part_of, scratch_view
from sentei.kernels import accumulation, mapping, ordering
from sentei.kernels.cell import Cell
from sentei.kernels.formula import Formula, Sink
from sentei.kernels.recurrent import Ports, recurrent
from sentei.kernels.views import View


def schedule(graph: Graph, machine: Machine) -> Program:
    """The graph should have been through `simplify`, which also drops its dead nodes."""
    scheduler = _Scheduler(graph, machine)
    for node in graph.nodes:
        scheduler.visit(node)
    for value, target in zip(graph.outputs.values(), scheduler.places.outputs, strict=True):
        scheduler.copy(value.node, [(scheduler.places[value], target)])
    steps = [step for step in scheduler.steps if any(array.written for array in step.parameters)]
    _share_constants(steps)
    inputs, outputs = ([view.buffer for view in views] for views in (scheduler.places.inputs, scheduler.places.outputs))
    memory = plan_memory(steps, machine.alignment)
    return Program(scheduler.sizes, inputs, outputs, steps, scheduler.faults, *memory)


def _share_constants(steps: list[Function]) -> None:
    """Store equal constants once, such as the weights of a layer that is called several times."""
    seen: dict[tuple[object, ...], Buffer] = {}
    for array in (array for step in steps for array in step.parameters):
        if array.buffer is not None and (data := array.buffer.data) is not None:
            array.buffer = seen.setdefault((data.dtype, data.shape, hashlib.sha256(data.data).digest()), array.buffer)


class _Scheduler:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.machine = machine
        self.places = Placement(graph)
        self.groups = fuse(graph, machine)
        self.chains = find_chains(graph, self.groups)
        self.sizes = sorted(symbols(*(size for x in graph.inputs.values() for size in x.shape)))
        self.steps: list[Function] = []
        self.faults: list[str] = []

    def begin(self, name: str, node: Node, operators: str = "", result: Value | None = None) -> Builder:
        shapes = f"{', '.join(str(list(x.shape)) for x in node.inputs[:3])} -> {list((result or node.output).shape)}"
        self.steps.append(Function(name, node.layer, f"{operators or node.op}: {shapes}"))
        return Builder(self.machine, self.steps[-1], self.faults, self.sizes)

    def visit(self, node: Node) -> None:
        if node.op in ("input", "constant"):
            return
        if all(0 in y.shape for y in node.outputs):
            for y in node.outputs:
                self.places.allocate(y)
        elif node not in self.groups:
            getattr(self, node.op)(node, **node.attrs)
        elif node is self.groups[node].last:
            self.group(self.groups[node])

    def group(self, group: Group) -> None:
        chain = self.chains.get(group, [group])
        if group is not chain[-1]:
            return
        members = [node for node, each in reversed(self.groups.items()) if each in chain]
        first = group.conv or chain[0].anchor or members[0]
        name = first.op if group.anchor else "elementwise"
        b = self.begin(name, first, ", ".join(node.op for node in members), group.last.output)
        if len(chain) > 1:
            write_chain(b, self.places, chain)
        else:
            GroupWriter(b, self.places, group).write()

    def copy(self, node: Node, moves: list[tuple[View, View]]) -> Builder:
        b = self.begin(node.op if node.op in ("concat", "pad", "scatter") else "copy", node)
        for source, target in moves:
            if source != target and 0 not in target.shape:
                mapping.copy(b, replace(source, shape=target.shape), target)
        return b

    def transpose(self, node: Node, order: tuple[int, ...]) -> None:
        self.places[node.output] = self.places[node.inputs[0]].transposed(order)

    def expand(self, node: Node, **attrs: tuple) -> None:
        self.places[node.output] = self.places[node.inputs[0]].expanded(node.output.shape)

    def slice(self, node: Node, **attrs: int) -> None:
        self.places[node.output] = self.places[node.inputs[0]].sliced(**attrs)

    def reshape(self, node: Node, shape: tuple) -> None:
        source, y = self.places[node.inputs[0]], node.output
        view = source.reshaped(shape)
        if view is None and self.only_flattens_for_linear(node):
            view = source  # the product reads it as it lies, with its weights in the same order
        if view is None:
            view = self.places.allocate(y)
            target = view.reshaped(source.shape)
            if target is None:
                view = scratch_view(y)
                target = View.dense(view.buffer, source.shape)
            self.copy(node, [(source, target)])
        self.places[y] = view

    def only_flattens_for_linear(self, node: Node) -> bool:
        x, y = node.inputs[0], node.output
        flattens = x.shape[: y.rank - 1] == y.shape[:-1] and not symbols(*x.shape[y.rank - 1 :])
        return flattens and not self.places.is_output(y) and all(n.op == "linear" for n in self.places.readers[y])

    def concat(self, node: Node, **attrs: int) -> Builder:
        sources = [self.places[x] for x in node.inputs]
        lead = max(sources, key=lambda view: sum(stride != 0 for stride in view.strides))
        whole = self.places.allocate(node.output, lead.order)
        return self.copy(node, [(source, part_of(whole, node, i)) for i, source in enumerate(sources)])

    def pad(self, node: Node, before: tuple, after: tuple, fill: float) -> None:
        b = self.concat(node)
        rest, value = self.places[node.output], Formula("literal", detail=node.output.dtype.type(fill))
        for axis in rest.order:
            inside = node.inputs[0].shape[axis]
            for start, size in ((0, before[axis]), (before[axis] + inside, after[axis])):
                if size != 0:
                    mapping.apply(b, Sink(rest.sliced(axis, start, size), value))
            rest = rest.sliced(axis, before[axis], inside)

    def size(self, node: Node, size: int) -> None:
        mapping.apply(self.begin("size", node), Sink(self.places.allocate(node.output), Formula("size", detail=size)))

    def iota(self, node: Node, size: int) -> None:
        mapping.iota(self.begin("iota", node), self.places.allocate(node.output))

    def scatter(self, node: Node, axis: int, kind: str) -> None:
        x, indices, updates = (self.places[value] for value in node.inputs)
        y = self.places.allocate(node.output)
        b = self.copy(node, [(x.expanded(y.shape), y)])
        count = updates.shape[axis] if indices.shape[axis] == 1 else indices.shape[axis]
        shape = (*y.shape[:axis], count, *y.shape[axis + 1 :])
        accumulation.scatter(b, y, indices.expanded(shape), updates.expanded(shape), axis, kind)

    def cumsum(self, node: Node, axis: int) -> None:
        x = self.places[node.inputs[0]]
        accumulation.cumsum(self.begin("cumsum", node), x, self.places.allocate(node.output, x.order), axis)

    def top(self, node: Node, count: Index, largest: bool) -> None:
        ordering.top(self.begin("top", node), self.places[node.inputs[0]], self.places.allocate(node.output), largest)

    def recurrent(self, node: Node, cell: Cell, reverse: bool) -> None:
        count = 2 if cell.kind == "lstm" else 1
        x, *rest = (self.places[value] for value in node.inputs)
        results = [self.places.allocate(y) if self.places.is_read(y) else None for y in node.outputs]
        finals = node.outputs[1 : 1 + count]
        ports = Ports(
            x=replace(x, shape=(*x.shape[:2], cell.wx.shape[1])),
            initial=[replace(view, shape=y.shape) for view, y in zip(rest, finals, strict=False)],
            lengths=rest[count] if len(rest) > count else None,
            final=results[1 : 1 + count],
            sequences=[results[0], *results[1 + count :]],
        )
        recurrent(self.begin(cell.kind, node, cell.kind), cell, ports, reverse)
