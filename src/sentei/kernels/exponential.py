"""exp, and the functions built on it. Each writes 2^n straight into the exponent field, and fits what is left.

With x = n ln 2 + r and n the nearest integer, |r| <= ln 2 / 2. scripts/fit_polynomials.py makes the coefficients, and
scripts/verify_fastmath.py checks the bounds on every float32.

Vector code bounds its argument and runs straight through. Scalar C returns early for an extreme argument, which it
finds from the bits: that is quicker on a Cortex-M, and no compiler flag can assume it away.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps

import numpy as np

from sentei.codegen.builder import FLOAT, INT32, Builder
from sentei.codegen.ir import Operand, Value

Unary = Callable[[Builder, Value], Value]

_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 0.693359375  # 9 bits, so that n times it is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_BIAS = 127  # of the exponent field
_EXPM1 = (0.999999707, 0.499991495, 0.166676362, 0.0418979293, 0.00829031469)  # (e^r - 1) / r
_PADE = (25.0391066, 8.67783883)  # (a, b): 2^f = (a + f^2 + b f) / (a + f^2 - b f), to 4.4e-7
_TANH = (0.346573575, -0.0138749081, 0.000654690189)  # tanh(f ln 2 / 2) / f, in f^2
_LARGEST = 88.72283  # the last float32 whose exp is finite
_SMALLEST = -87.33654  # below it, exp is not a normal number


def shared(name: str, summary: str) -> Callable[[Unary], Unary]:
    """In printed code, the function is written once and called."""

    def decorate(write: Unary) -> Unary:
        return wraps(write)(lambda b, x: b.call(name, summary, write, x))

    return decorate


def bits_of(number: float) -> int:
    return int(np.float32(number).view(np.int32))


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


def _nearest(b: Builder, x: Value, factor: float, bias: int) -> tuple[Value, Value]:
    """The integer n nearest to `factor` x, and the bits of (n + bias) in the exponent field."""
    shifted = b.opaque(b.fma(x, factor, _ROUNDER + bias)).named("shifted")
    return b.opaque(shifted - (_ROUNDER + bias)).named("n"), b.bitcast(shifted, INT32) << 23


def _remainder(b: Builder, x: Value, n: Value) -> Value:
    return b.fma(n, -_LN2_LOW, b.opaque(b.fma(n, -_LN2_HIGH, x))).named("r")


def _binary(b: Builder, x: Value, multiple: float) -> tuple[Value, Value]:
    """2^n and f, where e^(multiple x) = 2^(n + f). Here f errs in proportion to n, as a saturating function allows."""
    n, power = _nearest(b, x, multiple * _LOG2_E, _BIAS)
    return b.bitcast(power, FLOAT).named("power"), b.fma(x, multiple * _LOG2_E, -n).named("f")


def _leaves_early(b: Builder, x: Value) -> bool:
    return b.machine.printed and x.lanes == 1


def _saturated(b: Builder, x: Value, low: float, high: float, limits: tuple[float, float]) -> Value:
    """`x` within [low, high], beyond which a function stays at its `limits`."""
    if not _leaves_early(b, x):
        return at_most(b, at_least(b, x, low), high)
    bits = b.bitcast(x, INT32).named("bits")
    size = (bits & 0x7FFFFFFF).named("size")
    with b.when(size > bits_of(2.0 ** math.floor(math.log2(-low)))):  # a power of two fits in the instruction
        b.leave(b.select(size > bits_of(math.inf), x, b.select(bits < 0, *limits)))
    return x


@shared("fast_exp", "e^x, within 2.5e-7 relative. Results below the smallest normal number are zero.")
def exp(b: Builder, x: Value) -> Value:
    if _leaves_early(b, x):
        bits = b.bitcast(x, INT32).named("bits")
        with b.when((bits & 0x7FFFFFFF) > bits_of(-_SMALLEST)):
            with b.when((bits & 0x7FFFFFFF) > bits_of(math.inf)):
                b.leave(x)
            with b.when((bits < 0) | (bits > bits_of(_LARGEST))):
                b.leave(b.bitcast(b.select(bits < 0, b.constant(0, INT32), bits_of(math.inf)), FLOAT))
    n, power = _nearest(b, x, _LOG2_E, 0)
    r = _remainder(b, x, n)
    mantissa = b.fma(r, polynomial(b, r, _EXPM1).named("series"), 1.0)
    # Adding to the exponent field, unlike multiplying by 2^n, still works for n = 128.
    y = b.bitcast(b.bitcast(mantissa, INT32) + power, FLOAT)
    return y if _leaves_early(b, x) else b.select(x <= _LARGEST, b.select(x < _SMALLEST, 0.0, y), x + math.inf)


@shared("expm1_below_88", "e^x - 1 for x < 88, accurate near zero too.")
def _small_expm1(b: Builder, x: Value) -> Value:
    x = at_least(b, x, -18.0)
    n, power = _nearest(b, x, _LOG2_E, _BIAS)
    r, scale = _remainder(b, x, n), b.bitcast(power, FLOAT).named("power")
    return b.fma(scale * r, polynomial(b, r, _EXPM1).named("series"), b.opaque(scale - 1.0))


def expm1(b: Builder, x: Value, *, negative: bool = False) -> Value:
    """`negative` promises that x <= 0, which halves the work."""
    return _small_expm1(b, x) if negative else b.select(x > 17.0, exp(b, x), _small_expm1(b, x))


@shared("fast_sigmoid", "1 / (1 + e^-x), within 3e-7. With e^x as a ratio of polynomials, it takes one division.")
def sigmoid(b: Builder, x: Value) -> Value:
    x = _saturated(b, x, -88.0, 20.0, (0.0, 1.0))  # at -88 the exponent field is 0, and so is the result
    if b.machine.fused_multiply_add or _leaves_early(b, x):
        power, f = _binary(b, x, 1.0)
    else:  # rounding x log2(e) would cost a tiny result its relative accuracy
        n, bits = _nearest(b, x, _LOG2_E, _BIAS)
        power, f = b.bitcast(bits, FLOAT), _remainder(b, x, n) * _LOG2_E
    even = b.fma(f, f, _PADE[0]).named("even")
    if b.machine.fused_multiply_add:
        above, below = b.fma(f, _PADE[1], even), b.fma(f, -_PADE[1], even)
        return power * above / b.fma(power, above, below)
    odd = (f * _PADE[1]).named("odd")
    above = (power * (even + odd)).named("above")
    return above / (above + (even - odd))


@shared("fast_tanh", "tanh x, within 3e-7: the addition formula joins tanh(n ln 2 / 2) and the tanh of the rest.")
def tanh(b: Builder, x: Value) -> Value:
    power, f = _binary(b, _saturated(b, x, -16.0, 16.0, (-1.0, 1.0)), 2.0)
    rest = (f * polynomial(b, (f * f).named("square"), _TANH)).named("rest")
    less, more = b.opaque(power - 1.0).named("less"), b.opaque(power + 1.0).named("more")
    return b.fma(rest, more, less) / b.fma(rest, less, more)
