"""Keeps the fixed-point form of each float tensor while a graph is turned into integers.

A tensor in memory is int16, with a power of two for a scale and two to four times its calibrated range. It stays in
32 bits on its way to a single elementwise reader, with which it will be fused. So does a statistic: a sum, or anything
made only of sums, which is small and may span many orders of magnitude.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sentei.errors import UnsupportedError
from sentei.graph import ops
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import ELEMENTWISE, FLOAT, INT16, INT32
from sentei.graph.quantise.ranges import MOVES, Observed
from sentei.kernels.fixed import Fixed, bits_for


def refuse(node: Node, what: str) -> UnsupportedError:
    return UnsupportedError(f"{node.layer + ': ' if node.layer else ''}{what} cannot be done in int8")


class Tensors:
    def __init__(self, old: Graph, seen: Observed, lower: Callable[[Node], None]) -> None:
        """`lower` is called for a node whose result is wanted and has not been put yet."""
        self.new = Graph(example=dict(old.example), structure=old.structure, requirements=dict(old.requirements))
        self.ranges, self.sizes, self.rows = seen.ranges, seen.sizes, seen.rows
        self.readers, self._outputs, self._lower = old.readers(), set(old.outputs.values()), lower
        self.numbers: dict[Value, Fixed] = {}  # whose `raw` may be int16
        self.others: dict[Value, Value] = {}  # integers and truth values, which stay what they were
        self._narrowed: dict[Value, Fixed] = {}
        self.statistics = _statistics(old)

    def apply(self, op: str, *operands: Any, **attrs: Any) -> Value:
        return self.new.add(op, *(self.new.lift(x, INT32) for x in operands), **attrs)

    def only_reader(self, value: Value) -> Node | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self._outputs else None

    def bits(self, value: Value) -> int | None:
        """The fraction bits that suit the calibrated range, unless the value was always zero."""
        peak = self.ranges[value].peak
        return min(bits_for(2 * peak, 16), 90) if peak else None

    def put(self, value: Value, number: Fixed) -> None:
        self.numbers[value] = number = replace(number, raw=self.new.lift(number.raw, INT32))
        if number.raw.shape != value.shape:
            self.numbers[value] = replace(number, raw=ops.expand(number.raw, value.shape))
        if self.ranges[value].masked or not (value in self.statistics or self._will_be_fused(value)):
            self.numbers[value] = self.narrow(value)

    def _will_be_fused(self, value: Value) -> bool:
        reader = self.only_reader(value)
        if reader is None or reader.op not in ELEMENTWISE:
            return reader is not None and reader.op == "reduce" and value.node.op == "mul"  # as in a sum of squares
        alone = all(x is value or x.data is not None for x in reader.inputs)
        return alone or (value.node.op in ELEMENTWISE and value.shape == reader.output.shape)

    def other(self, value: Value) -> Value:
        if value not in self.others:
            self._lower(value.node)
        return self.others[value]

    def stored(self, value: Value) -> Fixed:
        if value not in self.numbers:
            self._lower(value.node)
        return self.numbers[value]

    def wide(self, value: Value) -> Fixed:
        return widened(self.stored(value))

    def narrow(self, value: Value) -> Fixed:
        """As int16."""
        x = self.stored(value)
        if value not in self._narrowed:
            bits = self.bits(value)
            with self.new.within(value.node.layer):
                if self.ranges[value].masked and bits is not None and bits > x.bits:
                    x = widened(x).to(bits)
                elif not x.fits(16):
                    x = x.within(16) if bits is None else x.to(max(x.safe_bits(16), min(x.bits, bits)))
                self._narrowed[value] = replace(x, raw=ops.cast(x.raw, INT16))
        return self._narrowed[value]

    def exactly(self, value: Value, bits: int, width: int = 16) -> Fixed:
        """With the given fraction bits, as int16 or int32."""
        if value.node.op == "expand":
            x = self.exactly(value.node.inputs[0], bits, width)
            return replace(x, raw=ops.expand(x.raw, value.shape))
        x = self.stored(value) if value.data is None else self.constant(value, 2.0 ** (width - bits))
        dtype = INT16 if width <= 16 else INT32
        if x.bits != bits or not x.fits(width):
            x = widened(x).to(bits, width)
        return replace(x, raw=ops.cast(x.raw, dtype))

    def constant(self, value: Value, limit: float) -> Fixed:
        assert value.data is not None
        x = Fixed.constant(self.apply, value.data.clip(-limit, limit))
        return replace(x, raw=self.new.constant(x.raw, INT32))


def widened(x: Fixed) -> Fixed:
    """Each reader gets a cast of its own, so that the int32 form never reaches memory."""
    return replace(x, raw=ops.cast(x.raw, INT32))


def _statistics(graph: Graph) -> set[Value]:
    found: set[Value] = set()
    for node in graph.nodes:
        varying = [x for x in node.inputs if x.data is None and x.dtype == FLOAT]
        is_sum = node.op == "matmul" or (node.op == "reduce" and node.attrs["kind"] == "sum")
        follows = (node.op in ELEMENTWISE or node.op in MOVES) and varying and all(x in found for x in varying)
        counted = node.op == "cast" and node.inputs[0].dtype.kind == "i" and node.output.rank == 0
        if is_sum or counted or follows:
            found.add(node.output)
    return found
