"""The rarer elementary functions, from arithmetic and bit operations alone, since generated C has no libm."""

import math

from sentei.codegen.builder import FLOAT, INT32, Builder
from sentei.codegen.ir import Type, Value
from sentei.kernels.exponential import at_most, expm1, polynomial, shared

_SIGN = -(1 << 31)
_WHOLE = 2.0**23  # every float32 this large is an integer
_ROOT_HALF = 0x3F3504F3  # the bits of sqrt(1/2)
_ATANH = (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9)  # 2 atanh(s) / s, in s^2
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(7))  # sin(r) / r, in r^2
_PI_PARTS = (3.140625, 0.0009670257568359375, 6.2771141529083251953e-07, 1.2154201256553420762e-10)  # 11 bits each
_MODERATE = 8192.0  # up to here, a multiple of each part of pi is exact
_PER_TURN = (0, 0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)  # 1 / 2 pi, from 2^63 down
_LOG_ERFC = (  # log(1 - erf x) / x on [0, 4], from scripts/fit_polynomials.py
    -1.12837921,
    -0.636616498,
    -0.102814405,
    0.0193216996,
    -0.000205693826,
    -0.00125176212,
    0.000381005948,
    -4.07086288e-05,
)


def _with_sign_bit(b: Builder, x: Value, bits: Value) -> Value:
    """`x`, negated where the top bit of `bits` is set."""
    return b.bitcast(b.bitcast(x, INT32) ^ (bits & _SIGN), FLOAT)


@shared("round_down", "The largest integer that is not above x.")
def floor(b: Builder, x: Value) -> Value:
    if b.machine.rounds:
        return b.op("floor", x)
    small = b.op("abs", x) < _WHOLE
    cut = b.convert(b.emit("convert", Type(INT32, x.lanes), b.select(small, x, 0.0), detail="fits"), FLOAT)
    return b.select(small, b.select(cut > x, cut - 1.0, cut), x)


@shared("round_to_even", "The nearest integer; a half goes to the even one.")
def nearest(b: Builder, x: Value) -> Value:
    if b.machine.rounds:
        return b.op("round", x)
    below = floor(b, x)
    odd = floor(b, below * 0.5) < below * 0.5
    fraction = x - below
    return b.select((fraction > 0.5) | (odd & (fraction >= 0.5)), below + 1.0, below)


@shared("fast_log", "The natural logarithm, from the exponent field and a series for the mantissa.")
def log(b: Builder, x: Value) -> Value:
    """x = 2^n m with m in [sqrt(1/2), sqrt 2), and log m = 2 atanh((m - 1) / (m + 1))."""
    denormal = x < 2.0**-126
    bits = b.bitcast(b.select(denormal, x * _WHOLE, x), INT32) & ~_SIGN
    n = (bits - _ROOT_HALF) >> 23
    m = b.bitcast(bits - n * (1 << 23), FLOAT)
    s = (m - 1.0) / (m + 1.0)
    y = b.fma(b.convert(n, FLOAT) - b.select(denormal, 23.0, 0.0), math.log(2), s * polynomial(b, s * s, _ATANH))
    return b.select(x > 0.0, b.select(x < math.inf, y, x), b.select(b.op("equal", x, 0.0), -math.inf, math.nan))


@shared("fast_log1p", "log(1 + x), accurate near zero too.")
def log1p(b: Builder, x: Value) -> Value:
    """Dividing by what was really added to 1 cancels the rounding of that sum."""
    whole = b.opaque(x + 1.0)
    added = whole - 1.0
    exact = b.op("equal", added, x)
    return b.select(b.op("equal", added, 0.0), x, log(b, whole) * b.select(exact, 1.0, x / added))


@shared("fast_erf", "The error function.")
def erf(b: Builder, x: Value) -> Value:
    size = at_most(b, b.op("abs", x), 4.0)
    return _with_sign_bit(b, -expm1(b, size * polynomial(b, size, _LOG_ERFC), negative=True), b.bitcast(x, INT32))


def _one_turn(b: Builder, x: Value) -> Value:
    """A large finite x, less a multiple of 2 pi, to within 3e-7.

    With x = m 2^e, only the bits of 1 / 2 pi from 2^(-e-1) down affect the fraction of a turn: 32 of them times m in
    wrapping integers, and the next 31 in floats.
    """
    bits = b.bitcast(x, INT32)
    mantissa = (bits & 0x7FFFFF) | 0x800000
    place = ((bits >> 23) & 255) - (150 - 64)  # of the first bit that matters, in _PER_TURN
    word, skip = place >> 5, place & 31

    def words(ahead: int) -> Value:
        found = b.constant(0, INT32)
        for i, each in enumerate(_PER_TURN[ahead : ahead + 6]):
            found = b.select(b.op("equal", word, i), (each ^ 1 << 31) + _SIGN, found)
        return found

    def window(high: Value, low: Value) -> Value:
        return (high << skip) | (((low >> 1) & ~_SIGN) >> (31 - skip))

    first, second, third = map(words, range(3))
    fine = b.convert((window(second, third) >> 1) & ~_SIGN, FLOAT) * 2.0**-31
    turn = mantissa * window(first, second) + b.convert(b.convert(mantissa, FLOAT) * fine, INT32)
    return _with_sign_bit(b, b.convert(turn, FLOAT) * (math.pi / 2**31), bits)


def _moderated(b: Builder, x: Value) -> Value:
    """An angle equal to x and within `_MODERATE`. The long way is taken only if some lane needs it."""
    size = b.op("abs", x)
    large = any_large = (size > _MODERATE) & (size < math.inf)
    while any_large.lanes > 1:
        half = any_large.lanes // 2
        any_large = b.shuffle(any_large, range(half)) | b.shuffle(any_large, range(half, any_large.lanes))
    angle = b.variable("angle", x)
    with b.when(any_large):
        b.set(angle, b.select(large, _one_turn(b, x), x))
    return b.get(angle)


def _sine(b: Builder, x: Value, phase: float) -> Value:
    """sin(x + phase pi) = (-1)^n sin(x - (n - phase) pi)."""
    x = _moderated(b, x)
    n = nearest(b, b.fma(x, 1 / math.pi, phase))
    turns, r = n - phase, x
    for part in _PI_PARTS:
        r = b.opaque(b.fma(turns, -part, r))
    y = r * polynomial(b, r * r, _SINE)
    odd = floor(b, n * 0.5) < n * 0.5
    return b.select(odd, -y, y)


@shared("fast_sin", "The sine, within 4e-7 for any argument.")
def sin(b: Builder, x: Value) -> Value:
    return _sine(b, x, 0.0)


@shared("fast_cos", "The cosine, within 4e-7 for any argument.")
def cos(b: Builder, x: Value) -> Value:
    return _sine(b, x, 0.5)
