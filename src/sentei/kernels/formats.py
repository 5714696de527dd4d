"""The number formats of a matrix product: how weights lie in memory, and the multiply-add that takes them.

A step is what one multiply-add covers of the depth: one element, or two where an instruction multiplies pairs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sentei.codegen.builder import FLOAT, INT16, INT32, Builder
from sentei.codegen.index import Index, split_constant
from sentei.codegen.ir import Access, Pointer, Type, Value, Variable
from sentei.codegen.machine import Machine


class Step(NamedTuple):
    """One step of a tile."""

    rows: Sequence[Pointer]
    stride: Index  # from one element of a row to the next
    count: int  # of elements in the step; a run of odd length ends with half a pair
    columns: Sequence[Pointer]  # one for each vector


class Format:
    """float32, or integers that are widened as they are loaded."""

    elements = 1  # in a step

    def __init__(self, machine: Machine, sums: np.dtype = FLOAT) -> None:
        self.machine, self.sums = machine, sums
        self.tiles = machine.tiles if sums == FLOAT else machine.integer_tiles or machine.tiles

    def pitch(self, vectors: int) -> int:
        """The weights in one step of a panel."""
        return vectors * self.machine.lanes * self.elements

    def lay_out(self, panel: np.ndarray) -> np.ndarray:
        """From [..., columns, steps, elements] to the order of memory."""
        return panel.swapaxes(-3, -2)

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


class _VectorPairs(Format):
    """Each lane takes two int16 products at once."""

    elements = 2

    def weights(self, b: Builder, pointer: Pointer) -> Value:
        return b.convert(b.load(pointer, 2 * self.machine.lanes), INT16)

    def activations(self, b: Builder, pointer: Pointer, step: Step) -> Value:
        return b.bitcast(b.splat(_pair(b, pointer, step), self.machine.lanes), INT16)

    def multiply_add(self, b: Builder, x: Value, weights: Value, total: Value) -> Value:
        return b.emit("dot_pairs", total.type, x, weights, total)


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


def _word(b: Builder, pointer: Pointer) -> Value:
    return b.emit("load", Type(INT32), detail=Access(pointer, 1, 1))


def _pair(b: Builder, pointer: Pointer, step: Step) -> Value:
    """Two int16 in a word. Where there is only one, the upper half meets a zero weight."""
    if step.count == 2 and step.stride == 1:
        return _word(b, pointer) if b.machine.lanes == 1 else b.bitcast(b.load(pointer, 2), INT32)
    low = b.convert(b.load(pointer), INT32)
    return low if step.count == 1 else (low & 0xFFFF) | (b.convert(b.load(pointer + step.stride), INT32) << 16)


def format_for(machine: Machine, weights: np.dtype) -> Format:
    if weights == FLOAT:
        return Format(machine)
    if machine.dsp and weights.itemsize == 1:
        return _PackedBytes(machine, INT32)
    return (_VectorPairs if machine.pairs else Format)(machine, INT32)
