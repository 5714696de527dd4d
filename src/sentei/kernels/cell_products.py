"""The products of a recurrent layer, in float32, 16 bits or int8, and the working rows that they read and write."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sentei.codegen.builder import FLOAT, INT16, INT32, Builder
from sentei.codegen.index import Index, round_up, static
from sentei.codegen.ir import Pointer, Value
from sentei.kernels import elementwise
from sentei.kernels.fixed_cell import FixedCell
from sentei.kernels.formats import format_for
from sentei.kernels.loops import Axis, spans
from sentei.kernels.narrow import narrow_weights, row_scales
from sentei.kernels.product import Rows, choose_tile, multiply, pack


@dataclass(frozen=True)
class Table:
    """Working rows, `pitch` elements apart, each padded to whole vectors."""

    name: str
    pointer: Pointer
    pitch: int

    def at(self, row: Index, column: Index = 0) -> Pointer:
        return self.pointer + (row * self.pitch + column)


def table(b: Builder, name: str, rows: Index, columns: int, dtype: np.dtype = FLOAT) -> Table:
    pitch = static(round_up(columns, b.machine.lanes))
    return Table(name, b.scratch(name, rows * pitch, dtype), pitch)


def part_pitch(lanes: int, parts: Any, width: Any, depth: Any) -> Any:
    """The columns from one part of a product to the next. The sizes may be arrays of cases.

    A part that starts inside a vector is slower to read back, so parts lie end to end only where that saves enough.
    """
    padded = np.ceil(width / lanes) * lanes
    return np.where((parts * (padded - width)) // lanes * depth >= 24, width, padded)


class Matrix:
    """Weights of [parts * width, depth], and the table that takes their product."""

    def __init__(
        self, b: Builder, name: str, weight: np.ndarray, bias: np.ndarray | None, parts: int, rows: Index
    ) -> None:
        self.b, self.parts, self.depth = b, parts, weight.shape[1]
        width, lanes = len(weight) // parts, b.machine.lanes
        self.part = int(part_pitch(lanes, parts, width, self.depth))
        weight, numbers = self.spread(weight), format_for(b.machine, weight.dtype)
        tile = choose_tile(numbers, rows, len(weight))
        self.panels = pack(b, f"{name}_weight", weight, None if bias is None else self.spread(bias), tile)
        reach = (parts - 1) * self.part + static(round_up(width, lanes))  # of the last vector that is read
        self.result = table(b, f"from_{name}", rows, reach, INT32 if weight.dtype == np.int8 else FLOAT)
        self.bias = self.panels.bias
        self.outgrows_cache = 0 < b.machine.near_cache < weight.nbytes

    def spread(self, array: np.ndarray) -> np.ndarray:
        stacked = array.reshape(self.parts, len(array) // self.parts, -1)
        rows = np.pad(stacked, [(0, 0), (0, self.part - stacked.shape[1]), (0, 0)]).reshape(-1, *array.shape[1:])
        return np.pad(rows, [(0, -len(rows) % self.b.machine.lanes)] + [(0, 0)] * (array.ndim - 1))

    def multiply(self, source: Table, count: Index, turn: Index = 0) -> None:
        """`turn` counts the calls."""
        rows = Rows(source.pointer, [(self.depth, 1)], (count, source.pitch))
        multiply(self.b, rows, self.panels, self.write, flip=self.b.let("flip", turn % 2) if self.outgrows_cache else 0)

    def write(self, line: Index, row: Index, column: Index, count: Index, sums: list[Value]) -> None:
        self.b.store(self.result.at(row, column), sums[0])

    def multiply_zeros(self, count: Index) -> None:
        b, lanes, dtype = self.b, self.b.machine.lanes, self.result.pointer.array.dtype
        with b.loop(count, "n") as n, b.loop(self.panels.columns // lanes, "j") as j:
            value = b.constant(0, dtype, lanes) if self.bias is None else b.load(self.bias + j * lanes, lanes)
            b.store(self.result.at(n, j * lanes), value)

    def load(self, row: Index, part: int, unit: Index, lanes: int) -> Any:
        return self.b.load(self.result.at(row, part * self.part + unit), lanes)


class NarrowMatrix(Matrix):
    """Float in and out, with the product in 16 bits."""

    def __init__(
        self, b: Builder, name: str, weight: np.ndarray, bias: np.ndarray | None, parts: int, rows: Index
    ) -> None:
        rounded, scales = narrow_weights(weight)
        super().__init__(b, name, rounded, None, parts, rows)
        self.scales = b.table(f"{name}_scales", self.spread(scales))
        self.bias = None if bias is None else b.table(f"{name}_bias", self.spread(bias))
        self.whole = table(b, f"whole_{name}", rows, self.depth, INT16)
        self.units = b.scratch(f"units_{name}", rows)

    def multiply(self, source: Table, count: Index, turn: Index = 0) -> None:
        b, lanes, apply = self.b, self.b.machine.lanes, partial(elementwise.apply, self.b)
        with b.loop(count, "n") as n:
            squares = [b.variable("square", b.constant(0, FLOAT, lanes)) for _ in range(4)]
            for group in spans(b, Axis(0, self.depth), len(squares)):
                for square, (start, span) in zip(squares, group, strict=False):
                    x = b.load(source.at(n, start), lanes, span.count)
                    b.set(square, b.fma(x, x, b.get(square)))
            total = elementwise.fold(b, "add", elementwise.combine(b, "add", [b.get(each) for each in squares]))
            unit, gain = row_scales(apply, total, self.depth)
            b.store(self.units + n, unit)
            for group in spans(b, Axis(0, source.pitch), 4):
                for start, _ in group:
                    whole = apply("round", b.load(source.at(n, start), lanes) * gain)
                    b.store(self.whole.at(n, start), b.convert(b.convert(whole, INT32), INT16))
        super().multiply(self.whole, count, turn)

    def write(self, line: Index, row: Index, column: Index, count: Index, sums: list[Value]) -> None:
        b, lanes = self.b, self.b.machine.lanes
        y, scales = b.convert(sums[0], FLOAT) * b.load(self.units + row), b.load(self.scales + column, lanes)
        y = y * scales if self.bias is None else b.fma(y, scales, b.load(self.bias + column, lanes))
        b.store(self.result.at(row, column), y)


class IntegerMatrix(Matrix):
    """The rows `taken` of one of an int8 cell's matrices. Its sums are scaled as they are read."""

    def __init__(
        self, b: Builder, name: str, cell: FixedCell, matrix: str, taken: slice, parts: int, rows: Index
    ) -> None:
        weight, bias, factors = cell.matrices[matrix]
        super().__init__(b, name, weight[taken], None if bias is None else bias[taken], parts, rows)
        self.factors = b.table(f"{name}_factors", np.pad(self.spread(factors[taken]), (0, b.machine.lanes - 1)))
        self.scaled = partial(cell.product, matrix)

    def load(self, row: Index, part: int, unit: Index, lanes: int) -> Any:
        factors = self.b.load(self.factors + (part * self.part + unit), lanes)
        return self.scaled(super().load(row, part, unit, lanes), self.b.convert(factors, INT32))
