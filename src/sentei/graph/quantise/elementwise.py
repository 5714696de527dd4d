"""Elementwise operators in integers: by fixed-point arithmetic where there is a rule, and otherwise by a table.

A chain of operators on one tensor, such as a GELU, becomes a single table.
"""

from typing import Any

import numpy as np

from sentei.graph import operators, ops
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import BOOL, ELEMENTWISE, FLOAT, INT32, INT64
from sentei.graph.quantise.curves import Function, even_curve, logarithmic_curve
from sentei.graph.quantise.tensors import Tensors, refuse, widened
from sentei.kernels import fixed
from sentei.kernels.fixed import Fixed

_STEEP = {"div", "sqrt", "log", "log1p"}  # near zero, so they want entries that crowd there
_LONGEST = 64  # nodes in one chain
_CLOSE, _PASSABLE = 2.0**-11, 2.0**-7  # a table's error, over the result's peak


class Chains:
    """For each value that is a function of one float tensor alone: that tensor, and the nodes between, in order."""

    def __init__(self, graph: Graph) -> None:
        self.root: dict[Value, Value] = {}
        self.nodes: dict[Value, list[Node]] = {}
        for node in graph.nodes:
            if node.op not in ELEMENTWISE or node.op == "check" or node.output.dtype.kind == "i":
                continue
            varying = [x for x in node.inputs if x.data is None or x.data.size != 1]
            roots = {self.root.get(x, x) for x in varying}
            chain = [*dict.fromkeys(each for x in varying for each in self.nodes.get(x, ())), node]
            root = roots.pop() if len(roots) == 1 else None
            if root and root.dtype == FLOAT and root.shape == node.output.shape and len(chain) <= _LONGEST:
                self.root[node.output], self.nodes[node.output] = root, chain


def lower_elementwise(tensors: Tensors, chains: Chains, node: Node) -> None:
    y = node.output
    chain = chains.nodes.get(y, [])
    result = None
    if y.dtype == FLOAT and not all(map(_has_rule, chain)):
        result = _curve(tensors, chains.root[y], chain, _CLOSE)
    if result is None and not _has_rule(node):
        (x,) = (x for x in node.inputs if x.data is None)
        result = _curve(tensors, x, [node], _CLOSE) or _curve(tensors, x, [node], _PASSABLE)
        if result is None:
            seen = tensors.ranges[x]
            raise refuse(
                node, f"{'division by' if node.op == 'div' else node.op + ' of'} {seen.low:.3g} to {seen.high:.3g}"
            )
    lowered = result or _by_rule(tensors, node)
    if isinstance(lowered, Fixed):
        tensors.put(y, lowered)
    else:
        tensors.others[y] = lowered


def _has_rule(node: Node) -> bool:
    return node.op in fixed.SUPPORTED or node.op in ("cast", "check") or node.output.dtype != FLOAT


def _curve(tensors: Tensors, x: Value, chain: list[Node], tolerance: float) -> Fixed | None:
    function, domain, result = _function(x, chain), tensors.ranges[x], tensors.ranges[chain[-1].output]
    steep = domain.low >= 0 and all(node.op in _STEEP or _has_rule(node) for node in chain)
    smooth = not any(node.output.dtype == BOOL or node.op in ("floor", "round") for node in chain)
    if steep and smooth and not tensors.stored(x).fits(16):
        return logarithmic_curve(function, tensors.wide(x), result)
    curve = even_curve(function, widened(tensors.narrow(x)), domain, result, tolerance)
    if curve is None and steep and smooth:
        return logarithmic_curve(function, tensors.wide(x), result)
    return curve


def _function(x: Value, chain: list[Node]) -> Function:
    def function(array: np.ndarray) -> np.ndarray:
        known = {x: array}
        for node in chain:
            inputs = [known[each] if each.data is None else each.data.reshape(()) for each in node.inputs]
            (known[node.output],) = operators.compute(node.op, inputs, node.attrs)
        return known[chain[-1].output]

    return function


def _by_rule(tensors: Tensors, node: Node) -> Fixed | Value:
    if node.op == "cast":
        return _cast(tensors, node)
    if node.op == "check":
        x = tensors.wide(node.inputs[0])
        return Fixed(
            x.f, tensors.apply("check", x.raw, tensors.other(node.inputs[1]), **node.attrs), x.bits, x.low, x.high
        )
    varying = [x for x in node.inputs if x.dtype == FLOAT and x.data is None]

    def operand(x: Value) -> Any:
        if x.dtype != FLOAT:
            return tensors.other(x)
        if x.data is not None:
            return x.data if node.op == "mul" else np.clip(x.data, *_limits(tensors, node, varying))
        if node.op == "mul" and len(varying) == 2 and x not in tensors.statistics:
            return widened(tensors.narrow(x))
        return tensors.wide(x)

    operands = [operand(x) for x in node.inputs]
    if node.op == "mul" and all(isinstance(x, Fixed) and not x.fits(16) for x in operands):
        return _long_product(operands[0], operands[1], tensors.ranges[node.output].peak)
    return fixed.apply(tensors.apply, node.op, *operands)


def _long_product(a: Fixed, b: Fixed, peak: float) -> Fixed:
    """Of two statistics, such as a sum and 1 / its count. Either may be huge, though not both, so it takes 64 bits."""
    bits = min(a.bits + b.bits, fixed.bits_for(64 * peak or 1.0, fixed.WIDEST - 1))
    raw, shift, edge = ops.cast(a.raw, INT64) * ops.cast(b.raw, INT64), a.bits + b.bits - bits, 1 << fixed.WIDEST - 2
    while shift:
        raw, shift = ops.apply("shift_right", raw, shift=min(shift, 31)), max(shift - 31, 0)
    return Fixed(a.f, ops.cast(ops.apply("min", ops.apply("max", raw, -edge), edge), INT32), bits, -edge, edge)


def _limits(tensors: Tensors, node: Node, varying: list[Value]) -> tuple[float, float]:
    """A constant beyond these, such as a mask's -1e9, would give the same saturated result, but cost fraction bits."""
    result = tensors.ranges.get(node.output)
    if result and result.masked and node.op == "max":
        return -1.25 * result.peak, np.inf  # a floor under a maximum that is all mask must stay above the mask
    reach = sum(np.ldexp(float(x.peak), -x.bits) for x in map(tensors.stored, varying))
    limit = 2 * reach + (8 * result.peak if result else 0) or 1.0
    return -limit, limit


def _cast(tensors: Tensors, node: Node) -> Fixed | Value:
    (source,), y = node.inputs, node.output
    if y.dtype == FLOAT and source.dtype == FLOAT:
        return tensors.wide(source)
    if y.dtype == FLOAT:
        x, limit = tensors.other(source), int(np.clip(256 * tensors.ranges[y].peak, 32768, 1 << fixed.WIDEST - 1))
        if source.dtype.itemsize > 2:
            x = ops.apply("min", ops.apply("max", x, -limit), limit)
        ends = (0, 1) if source.dtype == BOOL else (np.iinfo(source.dtype).min, np.iinfo(source.dtype).max)
        return Fixed(tensors.apply, ops.cast(x, INT32), 0, max(ends[0], -limit), min(ends[1], limit))
    number = tensors.wide(source)
    if y.dtype == BOOL:
        return ops.cast(number.raw, BOOL)
    size = fixed.apply(number.f, "abs", number).at(0).raw
    return ops.cast(number.f("where", number.f("less", number.raw, 0), -size, size), y.dtype)
