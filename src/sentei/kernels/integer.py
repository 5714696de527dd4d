"""The elementwise operators that int8 models are made of. graph/integer_reference.py says what each means."""

import weakref

import numpy as np

from sentei.codegen.builder import FLOAT, INT16, INT32, Builder
from sentei.codegen.ir import Buffer, Operand, Pointer, Type, Value
from sentei.kernels.exponential import at_least, at_most

# Layers that use the same table share one copy of it.
_TABLES: weakref.WeakValueDictionary[tuple[str, bytes], Buffer] = weakref.WeakValueDictionary()


def saturate(b: Builder, x: Value, width: int) -> Value:
    if width >= 32:
        return x
    if b.machine.dsp:
        return b.op("saturate", x, width)
    return at_most(b, at_least(b, x, -(1 << width - 1)), (1 << width - 1) - 1)


def rescale(b: Builder, x: Value, shift: int, width: int) -> Value:
    return saturate(b, (x + (1 << shift - 1)) >> shift if shift else x, width)


def mul_high(b: Builder, left: Operand, right: Operand) -> Value:
    """In two halves, since neither small cores nor vectors have a quick 64-bit product."""
    x, y = b.unify(left, right)
    if b.machine.dsp:
        return b.op("mul_high", x, y)
    return (x >> 16) * y + (((x & 0xFFFF) * y) >> 16)


def lookup(b: Builder, x: Value, table: np.ndarray, low: int, shift: int) -> Value:
    span = (len(table) - 1) << shift
    if span == -2 * low and span.bit_count() == 1:
        x = saturate(b, x, span.bit_length() - 1)
    else:
        x = at_most(b, at_least(b, x, low), low + span - 1)
    left, right = _neighbours(b, _shared(b, table), (x >> shift) + -(low >> shift))
    return left + (((right - left) * (x & (1 << shift) - 1)) >> shift)


def _shared(b: Builder, table: np.ndarray) -> Pointer:
    buffer = Buffer("curve", table.dtype, table.size, "constant", table)
    return b.bind(_TABLES.setdefault((table.dtype.name, table.tobytes()), buffer))


def _neighbours(b: Builder, table: Pointer, place: Value) -> list[Value]:
    """The entries at `place` and after it."""
    if place.lanes == 1:
        entry = table + b.let("entry", place)
        return [b.convert(b.load(entry + i), INT32) for i in range(2)]
    word = Type(INT32, place.lanes)
    if table.array.dtype == INT16:
        both = b.emit("gather", word, place, detail=table)
        return [(both << 16) >> 16, both >> 16]
    return [b.emit("gather", word, place, detail=table + i) for i in range(2)]


def quantise(b: Builder, x: Value, bits: Value) -> Value:
    """From the fields of the float, which needs no floating-point unit and is beyond the reach of -ffast-math."""
    if b.machine.dsp:  # its conversion saturates by itself
        gain = 2.0 ** (bits.detail + 1) if bits.op == "constant" else b.bitcast((bits + 128) << 23, FLOAT)
        twice = b.emit("truncated", Type(INT32), x * gain)
        return b.convert(saturate(b, (twice + (twice >> 31) + 1) >> 1, 16), INT16)
    word = b.bitcast(x, INT32)
    # Keep one bit more than is wanted, to round with. A shift of 6 or less saturates, and one of 24 or more gives 0.
    shift = at_most(b, at_least(b, (149 - bits) - ((word >> 23) & 0xFF), 6), 31)
    size = ((((word & 0x7FFFFF) | 0x800000) >> shift) + 1) >> 1
    return b.convert(saturate(b, b.select(word < 0, 0 - size, size), 16), INT16)


def dequantise(b: Builder, x: Value, bits: int) -> Value:
    return b.convert(x, FLOAT) * 2.0**-bits
