"""exp, and the functions built on it. Each writes 2^n straight into the exponent field, and fits e^r for the rest.

With x = n ln 2 + r and n the nearest integer, |r| <= ln 2 / 2. scripts/fit_polynomials.py makes the coefficients.
"""

import math
from collections.abc import Sequence

from sentei.codegen.builder import FLOAT, INT32, Builder
from sentei.codegen.ir import Operand, Value

_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 0.693359375  # 9 bits, so that n times it is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves n + 127, the biased exponent, in the low bits
_EXPM1 = (0.999999707, 0.499991495, 0.166676362, 0.0418979293, 0.00829031469)  # (e^r - 1) / r
_LARGEST = 88.72283  # the last float32 whose exp is finite
_SMALLEST = -87.33655  # below it, exp is not a normal number


def at_least(b: Builder, x: Value, bound: Operand) -> Value:
    """NaN in `x` passes through, here and in `at_most`."""
    return b.select(x < bound, bound, x)


def at_most(b: Builder, x: Value, bound: Operand) -> Value:
    return b.select(x > bound, bound, x)


def polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the coefficients start with the constant."""
    total = b.fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = b.fma(total, x, coefficient)
    return total


def _split(b: Builder, x: Value, *, exact: bool) -> tuple[Value, Value]:
    """The bits of 2^n, and r. One fused step with ln 2 in one part costs 2e-9 n of relative error."""
    shifted = b.fma(x, _LOG2_E, _ROUNDER)
    n = shifted - _ROUNDER
    if exact or not b.machine.fused_multiply_add:
        r = b.fma(n, -_LN2_LOW, b.fma(n, -_LN2_HIGH, x))
    else:
        r = b.fma(n, -math.log(2), x)
    return b.bitcast(shifted, INT32) << 23, r


def exp(b: Builder, x: Value) -> Value:
    power, r = _split(b, x, exact=True)
    # Adding to the exponent field, unlike multiplying by 2^n, still works for n = 128.
    mantissa = b.bitcast(b.fma(r, polynomial(b, r, _EXPM1), 1.0), INT32)
    y = b.bitcast(mantissa + (power - (127 << 23)), FLOAT)
    return b.select(x <= _LARGEST, b.select(x < _SMALLEST, 0.0, y), x + math.inf)


def _exp_plus(b: Builder, x: Value, offset: float) -> Value:
    """e^x + offset, for x in [-87, 88]. With an offset of -1 it keeps its relative accuracy near zero."""
    power, r = _split(b, x, exact=False)
    scale = b.bitcast(power, FLOAT)
    r2 = r * r  # Estrin's scheme: recurrent layers wait on this chain at every step
    c0, c1, c2, c3, c4 = _EXPM1
    series = b.fma(b.fma(r2, c4, b.fma(r, c3, c2)), r2, b.fma(r, c1, c0))
    return b.fma(scale * r, series, scale + offset)


def expm1(b: Builder, x: Value, *, negative: bool = False) -> Value:
    """`negative` promises that x <= 0, which halves the work."""
    small = _exp_plus(b, at_least(b, x, -18.0), -1.0)
    return small if negative else b.select(x > 17.0, exp(b, x), small)


def sigmoid(b: Builder, x: Value) -> Value:
    return 1.0 / _exp_plus(b, at_most(b, at_least(b, -x, -18.0), 88.0), 1.0)


def tanh(b: Builder, x: Value) -> Value:
    grown = _exp_plus(b, at_most(b, at_least(b, x + x, -20.0), 20.0), -1.0)
    return grown / (grown + 2.0)
