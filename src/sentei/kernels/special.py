"""The rarer elementary functions, from arithmetic and bit operations alone, since generated C has no libm."""

import math

from sentei.codegen.builder import FLOAT, INT32, Builder
from sentei.codegen.ir import Value
from sentei.kernels.exponential import at_most, expm1, polynomial

_SIGN = -(1 << 31)
_WHOLE = 2.0**23  # every float32 this large is an integer
_ROOT_HALF = 0x3F3504F3  # the bits of sqrt(1/2)
_ATANH = (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9)  # 2 atanh(s) / s, in s^2
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(7))  # sin(r) / r, in r^2
_PI_PARTS = (
    3.140625,
    0.0009670257568359375,
    6.2771141529083251953e-07,
    1.2154201256553420762e-10,
)  # 11 bits or so each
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


def floor(b: Builder, x: Value) -> Value:
    if b.machine.rounds:
        return b.op("floor", x)
    small = b.op("abs", x) < _WHOLE
    cut = b.convert(b.convert(b.select(small, x, 0.0), INT32), FLOAT)
    return b.select(small, b.select(cut > x, cut - 1.0, cut), x)


def nearest(b: Builder, x: Value) -> Value:
    """The nearest integer; a half goes to the even one."""
    if b.machine.rounds:
        return b.op("round", x)
    below = floor(b, x)
    odd = floor(b, below * 0.5) < below * 0.5
    fraction = x - below
    return b.select((fraction > 0.5) | (odd & (fraction >= 0.5)), below + 1.0, below)


def log(b: Builder, x: Value) -> Value:
    """x = 2^n m with m in [sqrt(1/2), sqrt 2), and log m = 2 atanh((m - 1) / (m + 1))."""
    bits = b.bitcast(x, INT32) & ~_SIGN
    n = (bits - _ROOT_HALF) >> 23
    m = b.bitcast(bits - n * (1 << 23), FLOAT)
    s = (m - 1.0) / (m + 1.0)
    y = b.fma(b.convert(n, FLOAT), math.log(2), s * polynomial(b, s * s, _ATANH))
    return b.select(x > 0.0, b.select(x < math.inf, y, x), b.select(b.op("equal", x, 0.0), -math.inf, math.nan))


def log1p(b: Builder, x: Value) -> Value:
    """Dividing by what was really added to 1 cancels the rounding of that sum."""
    whole = x + 1.0
    added = whole - 1.0
    exact = b.op("equal", added, x)
    return b.select(b.op("equal", added, 0.0), x, log(b, whole) * b.select(exact, 1.0, x / added))


def erf(b: Builder, x: Value) -> Value:
    size = at_most(b, b.op("abs", x), 4.0)
    return _with_sign_bit(b, -expm1(b, size * polynomial(b, size, _LOG_ERFC), negative=True), b.bitcast(x, INT32))


def _sine(b: Builder, x: Value, phase: float) -> Value:
    """sin(x + phase pi) = (-1)^n sin(x - (n - phase) pi)."""
    n = nearest(b, b.fma(x, 1 / math.pi, phase))
    turns, r = n - phase, x
    for part in _PI_PARTS:
        r = b.fma(turns, -part, r)
    y = r * polynomial(b, r * r, _SINE)
    odd = floor(b, n * 0.5) < n * 0.5
    return b.select(odd, -y, y)


def sin(b: Builder, x: Value) -> Value:
    return _sine(b, x, 0.0)


def cos(b: Builder, x: Value) -> Value:
    return _sine(b, x, 0.5)
