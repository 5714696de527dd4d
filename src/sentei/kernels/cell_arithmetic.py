"""What a recurrent cell computes with: floats, or the fixed-point numbers of an int8 model. Both take + - and *."""

from functools import partial
from typing import Any

import numpy as np

from sentei.codegen.builder import FLOAT, INT16, INT32, Builder
from sentei.codegen.index import Index
from sentei.codegen.ir import Pointer
from sentei.kernels import elementwise, fixed
from sentei.kernels.cell import Cell
from sentei.kernels.cell_products import IntegerMatrix, Matrix, NarrowMatrix, Table, table
from sentei.kernels.fixed_cell import FixedCell
from sentei.kernels.narrow import pays

_ALL = slice(None)


class Floats:
    def __init__(self, b: Builder, cell: Cell) -> None:
        self.b, self.cell = b, cell
        self.apply = partial(elementwise.apply, b)

    def table(self, name: str, rows: Index, columns: int) -> Table:
        return table(self.b, name, rows, columns, FLOAT)

    def matrix(self, name: str, matrix: str, parts: int, rows: Index, taken: slice = _ALL) -> Matrix:
        """The product with the rows `taken` of one of the cell's `matrices`."""
        weight, bias = (None if array is None else array[taken] for array in self.cell.matrices[matrix])
        assert weight is not None
        narrow = self.cell.narrow and pays(self.b.machine, *weight.shape) and np.isfinite(weight).all()
        return (NarrowMatrix if narrow else Matrix)(self.b, name, weight, bias, parts, rows)

    def load(self, name: str, pointer: Pointer, lanes: int) -> Any:
        return self.b.load(pointer, lanes)

    def store(self, name: str, pointer: Pointer, number: Any) -> None:
        self.b.store(pointer, number)

    def fma(self, x: Any, y: Any, z: Any) -> Any:
        return self.b.fma(x, y, z)


class Integers:
    def __init__(self, b: Builder, cell: Cell) -> None:
        self.b, self.cell = b, FixedCell(self._on_integers, cell)
        self.apply = partial(fixed.apply, self._on_integers)

    def _on_integers(self, op: str, *operands: Any, **attrs: Any) -> Any:
        values = [self.b.constant(x, INT32) if isinstance(x, int) else x for x in operands]
        return elementwise.apply(self.b, op, *values, **attrs)

    def table(self, name: str, rows: Index, columns: int) -> Table:
        return table(self.b, name, rows, columns, INT32 if name == "c" else INT16)

    def matrix(self, name: str, matrix: str, parts: int, rows: Index, taken: slice = _ALL) -> Matrix:
        return IntegerMatrix(self.b, name, self.cell, matrix, taken, parts, rows)

    def load(self, name: str, pointer: Pointer, lanes: int) -> Any:
        return self.cell.state(name, self.b.convert(self.b.load(pointer, lanes), INT32))

    def store(self, name: str, pointer: Pointer, number: Any) -> None:
        self.b.store(pointer, self.b.convert(self.cell.stored(name, number), pointer.array.dtype))

    def fma(self, x: Any, y: Any, z: Any) -> Any:
        return x * y + z


def arithmetic_for(b: Builder, cell: Cell) -> Floats | Integers:
    return Floats(b, cell) if cell.bits is None else Integers(b, cell)
