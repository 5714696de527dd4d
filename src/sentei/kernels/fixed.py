"""Fixed-point numbers, as formulas over the integer operators, so that NumPy, the graph and the kernels share them.

Every number carries the least and greatest integer that it can hold for any input. Shifts are chosen from those, so
nothing overflows. Saved nets rely on the exact arithmetic here: changing it changes the bits that a cell gives.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sentei.kernels.activations import Apply

WIDEST = 31  # no number needs more bits than this, so that adding a half to round it cannot overflow
_LIMIT = 1 << (WIDEST - 1)


def _tanh_table() -> np.ndarray:
    """tanh from -8 to 8 by sixteenths. Bending each point against the curve halves the error between them, to 2e-4."""
    curve = np.tanh(np.arange(-129, 130) / 16)
    return np.rint((curve[1:-1] - np.diff(curve, 2) / 16) * 32768).clip(-32768, 32767).astype(np.int16)


_TANH = {"table": _tanh_table(), "low": -8 << 16, "shift": 12}  # takes 16 fraction bits, and gives 15


def bits_for(peak: float, width: int) -> int:
    """The most fraction bits with which `width` signed bits hold ±peak."""
    return width - 1 - math.frexp(peak)[1]


@dataclass(frozen=True, eq=False)
class Fixed:
    """`raw` / 2^`bits`, where `raw` is int32 between `low` and `high`. `f` applies an operator to such integers."""

    f: Apply
    raw: Any  # what `f` takes, or for a constant an int or an array
    bits: int
    low: int = -32768
    high: int = 32767

    __array_ufunc__ = None  # so that array * number reaches __rmul__

    @staticmethod
    def constant(f: Apply, number: Any, width: int = WIDEST - 1) -> Fixed:
        """With as few fraction bits as say it exactly, or as many as fit."""
        real = np.clip(np.asarray(number, np.float64), -(2.0**100), 2.0**100)
        bits = bits_for(float(np.abs(real).max(initial=0)), width)
        raw = np.rint(np.ldexp(real, bits)).clip(max=2 ** (width - 1) - 1).astype(np.int32)
        ones = int(np.bitwise_or.reduce(raw, axis=None))
        spare = (ones & -ones).bit_length() - 1 if ones else 200
        raw = np.asarray(raw >> min(spare, 31))
        return Fixed(f, raw if raw.ndim else int(raw), bits - spare, int(raw.min()), int(raw.max()))

    @property
    def peak(self) -> int:
        return max(-self.low, self.high)

    @property
    def room(self) -> int:
        """How far the integer can be shifted left."""
        return WIDEST - 1 - (self.peak - 1).bit_length() if self.peak else 1000

    def fits(self, width: int) -> bool:
        return -(1 << width - 1) <= self.low and self.high < 1 << width - 1

    def clamped(self, low: int, high: int) -> Fixed:
        raw = self.f("max", self.raw, low) if self.low < low else self.raw
        raw = self.f("min", raw, high) if self.high > high else raw
        return replace(self, raw=raw, low=min(max(self.low, low), high), high=max(min(self.high, high), low))

    def at(self, bits: int) -> Fixed:
        """With other fraction bits: rounded down if they are fewer, and saturated if more do not fit."""
        shift = self.bits - bits
        if shift == 0 or self.peak == 0:
            return replace(self, bits=bits)
        if isinstance(self.raw, int):
            raw = min(max(math.floor(math.ldexp(self.raw, -shift)), -_LIMIT), _LIMIT)
            return Fixed(self.f, raw, bits, raw, raw)
        if shift > 0:
            raw = self.f("shift_right", self.raw, shift=min(shift, 31))
            return Fixed(self.f, raw, bits, self.low >> shift, self.high >> shift)
        factor = 1 << min(-shift, WIDEST - 1)
        x = self.clamped(-_LIMIT // factor, _LIMIT // factor)
        return Fixed(self.f, self.f("mul", x.raw, factor), bits, x.low * factor, x.high * factor)

    def to(self, bits: int, width: int = 16) -> Fixed:
        """Rounded to `bits` fraction bits, and saturated to `width` bits in all."""
        x = self.at(min(max(self.bits, bits), bits + WIDEST - 1))
        shift, edge = x.bits - bits, 1 << width - 1
        low, high = ((end + (1 << shift >> 1)) >> shift for end in (x.low, x.high))
        saturates = low < -edge or high >= edge
        if not shift and not saturates:
            return x
        raw = self.f("rescale", x.raw, shift=shift, width=width if saturates else 32)
        return Fixed(self.f, raw, bits, *(min(max(end, -edge), edge - 1) for end in (low, high)))

    def within(self, width: int) -> Fixed:
        """In `width` bits, by dropping fraction bits."""
        return self if self.fits(width) else self.to(self.safe_bits(width), width)

    def safe_bits(self, width: int) -> int:
        """The most fraction bits with which `width` bits hold every value that this may take."""
        return self.bits + self.room - (WIDEST - width)

    def _like(self, other: Any, width: int = WIDEST - 1) -> Fixed:
        return other if isinstance(other, Fixed) else Fixed.constant(self.f, other, width)

    def __add__(self, other: Any) -> Fixed:
        a, b = aligned(self, self._like(other), spare=1)
        return Fixed(a.f, a.f("add", a.raw, b.raw), a.bits, a.low + b.low, a.high + b.high)

    def __sub__(self, other: Any) -> Fixed:
        a, b = aligned(self, self._like(other), spare=1)
        return Fixed(a.f, a.f("sub", a.raw, b.raw), a.bits, a.low - b.high, a.high - b.low)

    def __rsub__(self, other: Any) -> Fixed:
        return self._like(other) - self

    def __neg__(self) -> Fixed:
        return Fixed(self.f, self.f("neg", self.raw), self.bits, -self.high, -self.low)

    def __mul__(self, other: Any) -> Fixed:
        narrow, wide = sorted((self, self._like(other, 16)), key=lambda x: x.peak)
        if isinstance(narrow.raw, int) and narrow.raw == 1:
            return replace(wide, bits=wide.bits + narrow.bits)
        op, dropped = "mul", 0
        if narrow.peak * wide.peak > _LIMIT:
            op, dropped, narrow = "mul_high", 16, narrow.within(16)
            wide = wide.at(wide.bits + wide.room) if wide.room > 6 else wide
        ends = [(a * b) >> dropped for a in (wide.low, wide.high) for b in (narrow.low, narrow.high)]
        return Fixed(self.f, self.f(op, wide.raw, narrow.raw), wide.bits + narrow.bits - dropped, min(ends), max(ends))

    __radd__ = __add__
    __rmul__ = __mul__


def aligned(*numbers: Fixed, spare: int = 0) -> list[Fixed]:
    """With the same fraction bits: the most that any has, if all then fit with `spare` bits to spare."""
    bits = min(max(x.bits for x in numbers), *(x.bits + x.room - spare for x in numbers))
    return [x.at(bits) for x in numbers]


def _extreme(op: str, pick: Callable[[int, int], int]) -> Callable[[Fixed, Fixed], Fixed]:
    def extreme(x: Fixed, y: Fixed) -> Fixed:
        for a, b in ((x, y), (y, x)):  # a bound that is never met must not cost fraction bits
            if math.ldexp(a.high, -a.bits) <= math.ldexp(b.low, -b.bits) and np.isscalar((a if op == "max" else b).raw):
                return b if op == "max" else a
        a, b = aligned(x, y)
        return Fixed(a.f, a.f(op, a.raw, b.raw), a.bits, pick(a.low, b.low), pick(a.high, b.high))

    return extreme


def _comparison(op: str) -> Callable[[Fixed, Fixed], Any]:
    return lambda x, y: x.f(op, *(each.raw for each in aligned(x, y)))


def _whole(x: Fixed, nearest: bool) -> Fixed:
    """A half goes up."""
    return x if x.bits <= 0 else x.to(0, 32) if nearest else x.at(0)


def _tanh(x: Fixed) -> Fixed:
    return Fixed(x.f, x.f("lookup", x.at(16).raw, **_TANH), 15)


def _sigmoid(x: Fixed) -> Fixed:
    """1/2 + tanh(x / 2) / 2."""
    half = replace(_tanh(replace(x, bits=x.bits + 1)), bits=16).at(15)
    return half + 0.5


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg")},
    "max": _extreme("max", max),
    "min": _extreme("min", min),
    **{op: _comparison(op) for op in ("less", "less_equal", "equal")},
    "abs": lambda x: Fixed(x.f, x.f("abs", x.raw), x.bits, 0, x.peak),
    "floor": lambda x: _whole(x, nearest=False),
    "round": lambda x: _whole(x, nearest=True),
    "tanh": _tanh,
    "sigmoid": _sigmoid,
}
SUPPORTED = {*FUNCTIONS, "where"}


def apply(f: Apply, op: str, *operands: Any) -> Any:
    """An elementwise operator of `SUPPORTED`, on fixed-point numbers and real constants."""
    conditions = operands[: op == "where"]
    width = 16 if op == "mul" else WIDEST - 1
    numbers = [x if isinstance(x, Fixed) else Fixed.constant(f, x, width) for x in operands[len(conditions) :]]
    if conditions:
        a, b = aligned(*numbers)
        return Fixed(f, f("where", *conditions, a.raw, b.raw), a.bits, min(a.low, b.low), max(a.high, b.high))
    return FUNCTIONS[op](*numbers)
