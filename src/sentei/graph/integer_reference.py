"""What the primitives of int8 models mean, in plain NumPy. Every target gives exactly these bits."""

from functools import partial
from typing import Any

import numpy as np

from sentei.kernels import fixed
from sentei.kernels.activations import Activation, activate
from sentei.kernels.cell import Cell
from sentei.kernels.fixed import Fixed
from sentei.kernels.fixed_cell import FixedCell


def quantise(x: np.ndarray, bits: np.ndarray | int) -> np.ndarray:
    """x 2^bits as int16: saturated, with halves away from zero. NaN counts as an infinity."""
    size = np.fmin(np.floor(np.ldexp(np.abs(x).astype(np.float64), bits) + 0.5), 32768)
    return np.asarray(np.minimum(np.copysign(size, x), 32767), np.int16)


def dequantise(x: np.ndarray, bits: int) -> np.ndarray:
    return np.asarray(np.ldexp(x.astype(np.float32), -bits))


def mul_high(x: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """x factor / 2^16, rounded down. The factor must fit 16 bits."""
    return np.asarray(np.multiply(x, factor, dtype=np.int64) >> 16, np.int32)


def rescale(x: np.ndarray, shift: int, width: int) -> np.ndarray:
    """x / 2^shift, with halves going up, saturated to `width` bits."""
    edge = 1 << width - 1
    return np.asarray(np.clip((np.asarray(x, np.int64) + (1 << shift >> 1)) >> shift, -edge, edge - 1), np.int32)


def lookup(x: np.ndarray, table: np.ndarray, low: int, shift: int) -> np.ndarray:
    """The straight lines through the entries, which lie 2^shift apart from `low` on, and level beyond the ends."""
    place, part = np.divmod(np.clip(np.asarray(x, np.int64) - low, 0, ((len(table) - 1) << shift) - 1), 1 << shift)
    left, right = table[place].astype(np.int64), table[place + 1]
    return np.asarray(left + ((right - left) * part >> shift), np.int32)


def are_valid(shift: int = 0, width: int = 32, table: np.ndarray | None = None, low: int = 0, **others: Any) -> bool:
    """Whether the attributes of an operator above keep its kernel inside its table, and its shifts defined."""
    if not (0 <= shift < 32 and 1 <= width <= 32):
        return False
    if table is None:
        return True
    ends_fit = -(1 << 30) <= low < low + ((len(table) - 1) << shift) <= 1 << 30
    return table.ndim == 1 and table.dtype in (np.int16, np.int32) and ends_fit and low % (1 << shift) == 0


def apply(op: str, *operands: Any, **attrs: Any) -> Any:
    from sentei.graph.operators import compute  # that table refers to this module

    return compute(op, [np.int32(x) if isinstance(x, int) else x for x in operands], attrs)[0]


def recurrent_step(cell: Cell, x: np.ndarray, h: np.ndarray, c: np.ndarray | None = None) -> list[np.ndarray]:
    """The next [h], or [h, c], from x [N, I]."""
    numbers, on_fixed = FixedCell(apply, cell), partial(fixed.apply, apply)

    def product(name: str, source: np.ndarray, part: int | None = None) -> Fixed:
        weight, bias, factors = numbers.matrices[name]
        rows = slice(None) if part is None else slice(part * cell.hidden, (part + 1) * cell.hidden)
        sums = source.astype(np.float64) @ weight[rows].T + (0 if bias is None else bias[rows])  # exact, and quick
        return numbers.product(name, sums.astype(np.int32), factors[rows].astype(np.int32))

    def bounded(z: Fixed, limit: float | None) -> Fixed:
        return z if limit is None else on_fixed("min", on_fixed("max", z, -limit), limit)

    def squash(activation: Activation, z: Fixed) -> Fixed:
        return activate(on_fixed, activation, bounded(z, cell.clip))

    def total(part: int) -> Fixed:
        return product("x", x, part) + product("h", h, part)

    def stored(name: str, number: Fixed) -> np.ndarray:
        return np.asarray(numbers.stored(name, number), np.int32 if name == "c" else np.int16)

    if cell.kind == "rnn":
        return [stored("h", squash(cell.candidate, total(0)))]
    if cell.kind == "gru":
        old, reset = numbers.state("h", h.astype(np.int32)), squash(cell.gate, total(0))
        from_h = product("h", stored("reset", reset * old), 2) if cell.reset_first else reset * product("h", h, 2)
        fresh = squash(cell.candidate, from_h + product("x", x, 2))
        return [stored("h", squash(cell.gate, total(1)) * (old - fresh) + fresh)]

    def gate(part: int, row: int, state: Fixed) -> Fixed:
        if cell.peephole is None:
            return squash(cell.gate, total(part))
        return squash(cell.gate, state * numbers.state("peephole", cell.peephole[row].astype(np.int32)) + total(part))

    old = numbers.state("c", c)
    admit = gate(0, 0, old)
    keep = 1.0 - admit if cell.coupled else gate(1, 1, old)
    c = stored("c", bounded(keep * old + admit * squash(cell.candidate, total(2)), cell.cell_clip))
    new = numbers.state("c", c)
    result = gate(3, 2, new) * activate(on_fixed, cell.output, new)
    if cell.projection is not None:
        result = product("wide", stored("wide", result))
    return [stored("h", result), c]
