"""Any function of one tensor, as straight lines between the entries of a table."""

from collections.abc import Callable

import numpy as np

from sentei.graph.integer_reference import lookup
from sentei.graph.quantise.ranges import Range
from sentei.kernels.fixed import Fixed, bits_for

Function = Callable[[np.ndarray], np.ndarray]
_MOST_ENTRIES = 1025
_OCTAVE = 12  # bits of a logarithmic code that lie below its exponent


def even_curve(function: Function, x: Fixed, domain: Range, result: Range, tolerance: float) -> Fixed | None:
    """Entries evenly spaced over a 16-bit `x`: the fewest that come within `tolerance` of the result's peak."""
    bits = bits_for(2 * result.peak or 1.0, 16)
    reach = int(min(np.ldexp(4 * domain.peak, x.bits) + 1, 32768)) if domain.peak else 32768
    inputs = np.arange(-reach, reach + 1)
    inputs = inputs[(x.low <= inputs) & (inputs <= x.high)]
    real = np.ldexp(inputs, -x.bits)
    exact = _sampled(function, real, bits, 16)
    step = 2.0**-x.bits
    used = ((domain.low - step <= real) | domain.masked) & (real <= domain.high + step)
    moving = inputs[np.flatnonzero(np.diff(exact))]  # where it is level at either end, it needs no entries
    first, last = (int(moving[0]), int(moving[-1]) + 1) if len(moving) else (x.low, x.low + 1)
    for shift in range(14, -1, -1):
        places = np.arange(first >> shift, (last >> shift) + 2) << shift
        if len(places) > _MOST_ENTRIES:
            break
        table = _sampled(function, np.ldexp(places, -x.bits), bits, 16).astype(np.int16)
        error = np.abs(lookup(inputs[used], table, int(places[0]), shift) - exact[used]).max(initial=0)
        if error <= max(1.0, tolerance * result.peak * 2.0**bits):
            return _looked_up(x, x.raw, table, int(places[0]), shift, bits)
    return None


def logarithmic_curve(function: Function, x: Fixed, result: Range) -> Fixed:
    """Sixteen entries to each doubling of a wide `x` that is not negative: for 1/x, roots and logarithms."""
    shift = _OCTAVE - 4
    # The first entry is for zero, and nothing lies between it and the second, which is for the least integer.
    codes = np.arange((1 << _OCTAVE) - (1 << shift), (max(x.high, 1).bit_length() + 1 << _OCTAVE) + 1, 1 << shift)
    exponent, fraction = np.divmod(codes, 1 << _OCTAVE)
    real = np.ldexp((1 + fraction / (1 << _OCTAVE)) * (exponent > 0), exponent - 1 - x.bits)
    for width in range(28, 22, -1):  # as wide as leaves room to interpolate
        bits = bits_for(8 * result.peak or 1.0, width)
        table = _sampled(function, real, bits, width).astype(np.int32)
        if np.abs(np.diff(table[1:])).max() < 1 << 31 - shift:
            break
    level = int(np.argmax(table != table[0]))  # the first entry to differ from the one before
    start = max(level - 1, 0)
    return _looked_up(x, _logarithmic_code(x), table[start:], int(codes[start]), shift, bits)


def _logarithmic_code(x: Fixed) -> object:
    """2^e (1 + m) as e + 1 + m, like the bits of a float. Zero gives less than 0."""
    f, raw, exponent = x.f, x.clamped(0, x.peak).raw, 30
    for step in (16, 8, 4, 2, 1):
        small = f("less", raw, 1 << 31 - step)
        raw = f("mul", raw, f("where", small, 1 << step, 1))
        exponent = f("sub", exponent, f("where", small, step, 0))
    return f("add", f("mul", exponent, 1 << _OCTAVE), f("shift_right", raw, shift=30 - _OCTAVE))


def _sampled(function: Function, real: np.ndarray, bits: int, width: int) -> np.ndarray:
    """Rounded and saturated. Where the function is not defined, it takes the values nearby."""
    edge = 1 << width - 1
    values = np.rint(np.ldexp(function(real.astype(np.float32)).astype(np.float64), bits)).clip(-edge, edge - 1)
    known = np.flatnonzero(~np.isnan(values))
    if not len(known):
        return np.zeros(len(values), np.int64)
    return np.interp(np.arange(len(values)), known, values[known]).astype(np.int64)


def _looked_up(x: Fixed, place: object, table: np.ndarray, low: int, shift: int, bits: int) -> Fixed:
    raw = x.f("lookup", place, table=table, low=low, shift=shift)
    return Fixed(x.f, raw, bits, int(table.min()), int(table.max()))
