"""The number formats of a matrix product: how weights lie in memory, and the multiply-add that takes them.

A step is what one multiply-add covers of the depth: one element, or two where an instruction multiplies pairs.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sentei.codegen.builder import FLOAT, INT16, INT32, INT64, Builder
from sentei.codegen.index import Index, split_constant
from sentei.codegen.ir import Access, Pointer, Type, Value, Variable
from sentei.codegen.machine import Machine


class Step(NamedTuple):
    """One step of a tile."""

    rows: Sequence[Pointer]
    stride: Index  # from one element of a row to the next
    elements: int  # in the step; a run of odd length ends with half a pair
    columns: Sequence[Pointer]  # one for each vector


class Format:
    """float32, or integers that are widened as they are loaded."""

    elements = 1  # in a step

    def __init__(self, machine: Machine, sums: np.dtype = FLOAT) -> None:
        self.machine, self.sums = machine, sums
        self.tiles = machine.tiles if sums == FLOAT else machine.integer_tiles or machine.tiles
        self.unroll = machine.unroll if sums == FLOAT else machine.integer_unroll or machine.unroll
        self.saves_code = machine.lanes == 1 and sums != FLOAT

    def pitch(self, vectors: int) -> int:
        """The weights in one step of a panel."""
        return vectors * self.machine.lanes * self.elements

    def lay_out(self, panel: np.ndarray) -> np.ndarray:
        """From [..., columns, steps, elements] to the order of memory."""
        return panel.swapaxes(-3, -2)

    def start(self, b: Builder, initial: list[Value]) -> list[Variable]:
        """The sums of one row of a tile."""
        return [b.variable("sum", value) for value in initial]

    def totals(self, b: Builder, sums: list[Variable]) -> list[Value]:
        return [b.get(total) for total in sums]

    def accumulate(self, b: Builder, sums: list[list[Variable]], step: Step) -> None:
        """The shorter side waits in registers while the longer streams past."""
        pairs = [(i, v) for i in range(len(step.rows)) for v in range(len(step.columns))]
        if len(step.rows) < len(step.columns):
            pairs.sort(key=lambda pair: pair[1])
        activations: dict[int, Value] = {}
        weights: dict[int, Value] = {}
        for i, v in pairs:
            if v not in weights:
                weights[v] = self.weights(b, step.columns[v])
            if i not in activations:
                activations[i] = self.activations(b, step.rows[i], step)
            b.set(sums[i][v], self.multiply_add(b, activations[i], weights[v], b.get(sums[i][v])))

    def weights(self, b: Builder, pointer: Pointer) -> Value:
        return b.convert(b.load(pointer, self.machine.lanes), self.sums)

    def activations(self, b: Builder, pointer: Pointer, step: Step) -> Value:
        x = b.splat(b.load(pointer), self.machine.lanes)
        return b.convert(x, self.sums)

    def multiply_add(self, b: Builder, x: Value, weights: Value, total: Value) -> Value:
        return b.fma(x, weights, total)


class _FloatRuns(Format):
    """Loads, then products, then sums: neighbouring loads overlap, and no result is needed straight away."""

    def accumulate(self, b: Builder, sums: list[list[Variable]], step: Step) -> None:
        rows, columns = [b.load(x) for x in step.rows], [b.load(w).named("w") for w in step.columns]
        b.fence(rows + columns)
        pairs = [(i, v) for i in range(len(rows)) for v in range(len(columns))]
        spare = len(pairs) if len(rows) == 1 else 4  # registers for products; a weight used once gives up its own
        for group in np.array_split(pairs, -(-len(pairs) // spare)):
            products = [(rows[i] * columns[v]).named("p") for i, v in group]
            b.fence(products)
            for (i, v), product in zip(group, products, strict=True):
                b.set(sums[i][v], b.get(sums[i][v]) + product)


class _VectorPairs(Format):
    """Each lane takes two int16 products at once."""

    elements = 2

    def weights(self, b: Builder, pointer: Pointer) -> Value:
        return b.convert(b.load(pointer, 2 * self.machine.lanes), INT16)

    def activations(self, b: Builder, pointer: Pointer, step: Step) -> Value:
        return b.bitcast(b.splat(_pair(b, pointer, step), self.machine.lanes), INT16)

    def multiply_add(self, b: Builder, x: Value, weights: Value, total: Value) -> Value:
        return b.emit("dot_pairs", total.type, x, weights, total)


class _FewRegisters(Format):
    """Left to itself, a compiler gathers up the products and spills the sums."""

    def __init__(self, machine: Machine, wide: bool) -> None:
        super().__init__(machine, INT32)
        self.wide = wide

    def multiply_add(self, b: Builder, x: Value, weights: Value, total: Value) -> Value:
        used_once, shared = (weights, x) if self.wide else (x, weights)  # the product takes the first one's register
        return b.op("multiply_add", used_once, shared, total)


class _PackedBytes(Format):
    """A word holds a step of two columns, interleaved, so that one instruction unpacks each column's pair."""

    elements = 2

    def pitch(self, vectors: int) -> int:
        return 2 * (vectors + vectors % 2)

    def lay_out(self, panel: np.ndarray) -> np.ndarray:
        *outer, columns, steps, _ = panel.shape
        even = np.pad(panel, [(0, 0)] * len(outer) + [(0, columns % 2), (0, 0), (0, 0)])
        return np.moveaxis(even.reshape(*outer, -1, 2, steps, 2), (-4, -3), (-3, -1))

    def accumulate(self, b: Builder, sums: list[list[Variable]], step: Step) -> None:
        places = [divmod(split_constant(pointer.offset)[1] % 4, 2)[0] for pointer in step.columns]
        starts = [pointer + -2 * odd for pointer, odd in zip(step.columns, places, strict=True)]
        words = {start: _word(b, start) for start in dict.fromkeys(starts)}
        rows = [_pair(b, pointer, step) for pointer in step.rows[:2]]
        b.fence([*words.values(), *rows])
        weights: dict[int, Value] = {}
        for i, totals in enumerate(sums):
            if i == len(rows):
                rows += [_pair(b, pointer, step) for pointer in step.rows[i : i + 2]]
                b.fence(rows[i:])
            for v, total in enumerate(totals):
                if v not in weights:
                    weights[v] = b.op("odd_bytes" if places[v] else "even_bytes", words[starts[v]])
                b.set(total, b.op("dot_pairs", rows[i], weights[v], b.get(total)))


class _JoinedBytes(_PackedBytes):
    """For a single row, where unpacking is half the work. Each int16 of a word is 256 b + a, for columns a and b.

    The word is multiplied as it is, in 64 bits. Only a is unpacked, and b's sum follows from the two at the end.
    """

    def lay_out(self, panel: np.ndarray) -> np.ndarray:
        packed = super().lay_out(panel).copy()
        packed[..., 1] -= packed[..., 0] < 0
        return packed

    def start(self, b: Builder, initial: list[Value]) -> list[Variable]:
        def joined(low: Value, high: Value) -> Value:
            if low.op == high.op == "constant":
                return b.constant(256 * high.detail + low.detail, INT64)
            return b.convert(high, INT64) * 256 + b.convert(low, INT64)

        return [
            b.variable("joined", joined(initial[v - 1], value)) if v % 2 else b.variable("sum", value)
            for v, value in enumerate(initial)
        ]

    def totals(self, b: Builder, sums: list[Variable]) -> list[Value]:
        values = super().totals(b, sums)
        return [b.convert(x >> 8, INT32) - (values[v - 1] >> 8) if v % 2 else x for v, x in enumerate(values)]

    def accumulate(self, b: Builder, sums: list[list[Variable]], step: Step) -> None:
        for pointer, totals in zip(step.rows, sums, strict=True):
            # With x between them the words stay single loads, which overlap; a double load would not.
            first, x = _word(b, step.columns[0]), _pair(b, pointer, step)
            words = [first, *(_word(b, column) for column in step.columns[2::2])]
            b.fence([*words, x])
            for word, low, joined in itertools.zip_longest(words, totals[::2], totals[1::2]):
                if joined:
                    b.set(joined, b.emit("dot_pairs_long", joined.type, x, word, b.get(joined)))
                b.set(low, b.op("dot_pairs", x, b.op("even_bytes", word), b.get(low)))


def _word(b: Builder, pointer: Pointer) -> Value:
    return b.emit("load", Type(INT32), detail=Access(pointer, 1, 1))


def _pair(b: Builder, pointer: Pointer, step: Step) -> Value:
    """Two int16 in a word. Where there is only one, the upper half meets a zero weight."""
    if step.elements == 2 and step.stride == 1:
        return _word(b, pointer) if b.machine.lanes == 1 else b.bitcast(b.load(pointer, 2), INT32)
    low = b.convert(b.load(pointer), INT32)
    return low if step.elements == 1 else (low & 0xFFFF) | (b.convert(b.load(pointer + step.stride), INT32) << 16)


def format_for(machine: Machine, weights: np.dtype, width: int = 0) -> Format:
    """`width` is the tile's, once that has been chosen."""
    if weights == FLOAT:
        return (_FloatRuns if machine.load_runs else Format)(machine)
    if machine.dsp and weights.itemsize == 1:
        return (_JoinedBytes if width > 2 else _PackedBytes)(machine, INT32)
    if machine.few_registers:
        return _FewRegisters(machine, width > 1)
    return (_VectorPairs if machine.pairs else Format)(machine, INT32)
