"""Writes the kernel of one fused group: its elementwise nodes become formulas, and its anchor picks the kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sentei.codegen.builder import Builder
from sentei.codegen.index import static, substitute, symbols
from sentei.codegen.machine import Machine
from sentei.graph.fusion import Group, is_depthwise
from sentei.graph.ir import Node, Value
from sentei.graph.operators import Shape
from sentei.graph.placement import Placement, constant_view
from sentei.kernels import layers, mapping, reduction, winograd
from sentei.kernels.formula import RESULT, Formula, Sink, read
from sentei.kernels.views import View


class GroupWriter:
    def __init__(self, b: Builder, places: Placement, group: Group, part: Callable[[View], View] = lambda x: x) -> None:
        """`part` narrows the views of formulas and results to the part that is to be computed."""
        self.b, self.places, self.group, self.part = b, places, group, part

    def write(self) -> None:
        anchor = self.group.anchor
        if anchor is None:
            formula = self.formula(self.group.last.output, self.group.after, {})
            mapping.apply(self.b, self.sink(_leading_order(formula)))
        else:
            getattr(self, anchor.op)(anchor)

    def formula(self, top: Value, members: set[Node], known: dict[Value, Formula]) -> Formula:
        """`top` in terms of the values in `known` and those that are in memory, all broadcast to its shape."""

        def build(value: Value) -> Formula:
            if value not in known and value.node in members:
                known[value] = Formula(value.node.op, tuple(map(build, value.node.inputs)), value.node.attrs)
            elif value not in known:
                known[value] = _leaf(self.places[value], top.shape).with_views(self.part)
            return known[value]

        return build(top)

    def sink(self, order: Sequence[int] | None, result: Formula = RESULT) -> Sink:
        group = self.group
        formula = self.formula(group.last.output, group.after, {group.anchor.output: result} if group.anchor else {})
        view = self.places.allocate(group.last.output, order)
        view.pointer(self.b, name="y")
        return Sink(self.part(view), formula)

    def source(self, value: Value) -> View:
        view = self.places[value]
        view.pointer(self.b, name="x")
        return view

    def linear(self, node: Node) -> None:
        x, last = self.source(node.inputs[0]), node.output.rank - 1
        weight = node.attrs["weight"]
        if len(x.shape) > node.output.rank:  # it was left unflattened
            weight = weight.reshape(len(weight), *x.shape[last:])
        sink = self.sink([*(axis for axis in x.order if axis < last), last])
        x = replace(x, shape=(*node.output.shape, *weight.shape[1:]), strides=(*x.strides[:last], 0, *x.strides[last:]))
        layers.contract(self.b, x, weight, node.attrs["bias"], sink, last)

    def conv(self, node: Node, pooling: layers.Pooling | None = None) -> None:
        weight, bias, shape = node.attrs["weight"], node.attrs["bias"], node.output.shape
        rank, source = len(shape), self.source(node.inputs[0])
        x = source.windows(shape[2:], weight.shape[2:], node.attrs["stride"], node.attrs["dilation"])
        if is_depthwise(node):
            return self.depthwise(node, x, source.order)
        sink = self.sink([0, *range(2, rank), 1])
        if schemes := winograd_schemes(node, self.b.machine, pooling):
            kernel = winograd.Convolution(self.b, source, sink, schemes, node.attrs["dilation"], pooling)
            return kernel.write(weight, bias)
        # The channel axis steps from group to group, and the channels of one group join the depth.
        channel = x.strides[1]
        strides = (x.strides[0], channel * weight.shape[1], *x.strides[2:rank], channel, *x.strides[rank:])
        x = replace(x, shape=(*shape, *weight.shape[1:]), strides=strides)
        layers.contract(self.b, x, weight, bias, sink, 1, node.attrs["groups"], pooling)

    def depthwise(self, node: Node, x: View, order: list[int]) -> None:
        weight, bias, y = node.attrs["weight"], node.attrs["bias"], node.output
        ones = (1,) * (y.rank - 2)
        taps = weight.reshape(len(weight), *ones, *weight.shape[2:])
        factors = [read(x), read(constant_view("weight", taps, [*range(1, taps.ndim), 0]).expanded(x.shape))]
        if weight.dtype != y.dtype:
            factors = [Formula("cast", (factor,), {"dtype": y.dtype.name}) for factor in factors]
        result = RESULT
        if bias is not None:
            result = Formula("add", (RESULT, _leaf(constant_view("bias", bias.reshape(-1, *ones)), y.shape)))
        sink = self.sink(order, result)
        reduction.reduce(self.b, "sum", y.dtype, Formula("mul", tuple(factors)), weight.shape[2:], sink)

    def pool(self, node: Node) -> None:
        conv, (kind, kernel) = self.group.conv, (node.attrs["kind"], node.attrs["kernel"])
        before = self.formula(node.inputs[0], self.group.before, {conv.output: RESULT} if conv else {})
        if conv:
            return self.conv(conv, layers.Pooling(kind, kernel, before))
        window = (node.output.shape[2:], kernel, node.attrs["stride"], node.attrs["dilation"])
        source = before.with_views(lambda view: view.windows(*window))
        reduction.reduce(self.b, kind, node.output.dtype, source, kernel, self.sink(_leading_order(before)))

    def reduce(self, node: Node) -> None:
        x, axes = node.inputs[0], node.attrs["axes"]
        before = self.formula(x, self.group.before, {})
        extents, sink = tuple(x.shape[axis] for axis in axes), self.sink(_leading_order(before))

        def reduced_last(view: View) -> View:
            strides = (*view.strides, *(view.strides[axis] for axis in axes))
            return replace(view, shape=sink.view.shape + extents, strides=strides)

        reduction.reduce(self.b, node.attrs["kind"], x.dtype, before.with_views(reduced_last), extents, sink)

    def matmul(self, node: Node) -> None:
        left, right = (self.source(x) for x in node.inputs)
        layers.matmul(self.b, left, right, self.sink(None))

    def gather(self, node: Node) -> None:
        table, indices = (self.places[x] for x in node.inputs)
        mapping.gather(self.b, table, indices, node.attrs["axis"], self.sink(None))


def winograd_schemes(
    conv: Node, machine: Machine, pooling: layers.Pooling | None = None
) -> Sequence[winograd.Scheme] | None:
    """Whether and how Winograd's method pays. Free sizes are taken to be the example's; without one it is not used."""
    sizes = [substitute(size, conv.output.graph.example) for size in conv.output.shape[2:]]
    if {conv.attrs["groups"], *conv.attrs["stride"]} != {1} or symbols(*sizes):
        return None
    weight, dilation = conv.attrs["weight"], conv.attrs["dilation"]
    return winograd.choose_schemes(machine, weight, [static(size) for size in sizes], dilation, pooling)


def _leaf(view: View, shape: Shape) -> Formula:
    data = view.buffer.data
    if data is not None and data.size == 1:
        return Formula("literal", detail=np.ravel(data)[0])
    return read(view.expanded(shape))


def _leading_order(formula: Formula) -> list[int] | None:
    """The layout of the operand that is broadcast least, if it is not broadcast at all."""
    lead = formula.views[0] if formula.views else None
    whole = lead and all(size == 1 or stride != 0 for size, stride in zip(lead.shape, lead.strides, strict=True))
    return lead.order if lead and whole else None
