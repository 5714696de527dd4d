"""How the integers of an int8 recurrent cell stand for numbers. The kernel and the NumPy reference share this."""

from typing import Any, NamedTuple

import numpy as np

from sentei.kernels.activations import Apply
from sentei.kernels.cell import Cell
from sentei.kernels.fixed import Fixed


class CellBits(NamedTuple):
    """`Cell.bits`: the fraction bits of each state, of each product after its factors, and of the peepholes."""

    h: int
    c: int
    wide: int  # h before a projection
    peephole: int
    from_x: int
    from_h: int
    from_wide: int


class Weights(NamedTuple):
    """A row's sum, bias included, times its factor over 2^16, has the fraction bits of the whole product."""

    weight: np.ndarray  # int8 [rows, depth]
    bias: np.ndarray | None  # int32 [rows]
    factors: np.ndarray  # int16 [rows]

    def largest_sums(self, peak: int = 32768) -> np.ndarray:
        """Of each row, for any inputs no larger than `peak`."""
        total = np.abs(self.weight.astype(np.int64)).reshape(len(self.weight), -1).sum(1) * peak
        return np.asarray(total if self.bias is None else total + np.abs(self.bias.astype(np.int64)))

    def largest_result(self, peak: int = 32768) -> int:
        return int((self.largest_sums(peak) * self.factors).max() >> 16) + 1


CELL_WIDTH = 30  # bits of an LSTM's c. With 16, it would stall under a forget gate near 1, or overflow as a counter.


class FixedCell:
    def __init__(self, f: Apply, cell: Cell) -> None:
        assert cell.factors is not None and cell.bits is not None
        self.f, self.bits = f, CellBits(*cell.bits)
        factors = iter(np.split(cell.factors, [len(cell.wx), 2 * len(cell.wx)]))
        self.matrices = {name: Weights(*arrays, next(factors)) for name, arrays in cell.matrices.items()}
        self._peaks = {name: matrix.largest_result() for name, matrix in self.matrices.items()}

    def product(self, name: str, sums: Any, factors: Any) -> Fixed:
        peak = self._peaks[name]
        return Fixed(self.f, self.f("mul_high", sums, factors), getattr(self.bits, f"from_{name}"), -peak, peak)

    def state(self, name: str, raw: Any) -> Fixed:
        bits, width = self._format(name)
        return Fixed(self.f, raw, bits, -(1 << width - 1), (1 << width - 1) - 1)

    def stored(self, name: str, number: Fixed) -> Any:
        return number.to(*self._format(name)).raw

    def _format(self, name: str) -> tuple[int, int]:
        return getattr(self.bits, "h" if name == "reset" else name), CELL_WIDTH if name == "c" else 16
