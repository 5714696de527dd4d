"""Elementwise mathematics beyond the primitives. Where there are two operands, at least one is a value."""

import math

import numpy as np

from sentei.errors import UnsupportedError
from sentei.graph import ops
from sentei.graph.ir import Operand, Value
from sentei.graph.operators import BOOL, FLOAT
from sentei.graph.ops import apply


def uniform(x: Operand) -> float | None:
    """The number, if `x` is known to hold one number everywhere."""
    while isinstance(x, Value) and x.node.op in ("reshape", "transpose", "expand", "slice"):
        x = x.node.inputs[0]
    data = x.data if isinstance(x, Value) else x
    if isinstance(data, int | float | np.ndarray | np.generic):
        data = np.asarray(data)
        if data.size and (data == data.flat[0]).all():
            return data.flat[0].item()
    return None


def where(condition: Value, a: Operand, b: Operand) -> Value:
    return apply("where", condition, a, b)


def greater(a: Operand, b: Operand) -> Value:
    return apply("less", b, a)


def greater_equal(a: Operand, b: Operand) -> Value:
    return apply("less_equal", b, a)


def not_equal(a: Operand, b: Operand) -> Value:
    return apply("not", apply("equal", a, b))


def truth(x: Value) -> Value:
    """Whether each element is not zero."""
    return x if x.dtype == BOOL else not_equal(x, 0)


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def is_inf(x: Value) -> Value:
    return apply("equal", apply("abs", ops.cast(x, FLOAT)), math.inf)


def clip(x: Value, low: Operand | None, high: Operand | None) -> Value:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


def ceil(x: Value) -> Value:
    return -apply("floor", -x)


def trunc(x: Value) -> Value:
    return where(apply("less", x, 0), ceil(x), apply("floor", x))


def sign(x: Value) -> Value:
    """Zero and NaN stay as they are."""
    return where(greater(x, 0), 1, where(apply("less", x, 0), -1, x))


def fmod(a: Operand, b: Operand) -> Value:
    """The remainder with the sign of `a`, as in C."""
    quotient = apply("div", a, b)
    return apply("sub", a, (trunc(quotient) if quotient.dtype == FLOAT else quotient) * b)


def remainder(a: Operand, b: Operand) -> Value:
    """The remainder with the sign of `b`, as in Python."""
    rest = fmod(a, b)
    return where(apply("less", sign(rest) * b, 0), rest + b, rest)


def floor_divide(a: Operand, b: Operand) -> Value:
    quotient = apply("sub", a, remainder(a, b)) / b
    return apply("round", quotient) if quotient.dtype == FLOAT else quotient


def rsqrt(x: Value) -> Value:
    return 1.0 / apply("sqrt", x)


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def power(base: Value, exponent: Operand) -> Value:
    """The result has the dtype of `base`."""
    graph, number = base.graph, uniform(exponent)
    exponent = ops.cast(graph.lift(exponent, FLOAT), FLOAT)
    if base.data is not None and exponent.data is not None:
        with np.errstate(all="ignore"):
            return graph.constant(np.power(base.data, exponent.data, dtype=np.float64).astype(base.dtype))
    if number is not None and exponent.rank <= base.rank and all(size == 1 for size in exponent.shape):
        if number == 0:
            return ops.full(graph, base.shape, 1, base.dtype)
        if float(number).is_integer() and abs(number) <= 64:
            whole = _whole_power(base, abs(int(number)))
            return whole if number > 0 else 1 / whole
        if abs(number) == 0.5 and base.dtype == FLOAT:
            return apply("sqrt", base) if number > 0 else rsqrt(base)
    if base.dtype != FLOAT:
        raise UnsupportedError("an integer raised to anything but one small whole number")
    if (number is not None and not float(number).is_integer()) or (base.data is not None and (base.data > 0).all()):
        return apply("exp", apply("log", base) * exponent)
    size = apply("exp", apply("log", apply("abs", base)) * exponent)
    parity = apply("abs", fmod(exponent, 2.0))
    negative = where(apply("equal", parity, 0.0), size, where(apply("equal", parity, 1.0), -size, math.nan))
    return where(apply("equal", exponent, 0.0), 1.0, where(apply("less", base, 0.0), negative, size))


def tan(x: Value) -> Value:
    return apply("sin", x) / apply("cos", x)


def sinh(x: Value) -> Value:
    return (apply("expm1", x) - apply("expm1", -x)) * 0.5


def cosh(x: Value) -> Value:
    return (apply("exp", x) + apply("exp", -x)) * 0.5


def atanh(x: Value) -> Value:
    return (apply("log1p", x) - apply("log1p", -x)) * 0.5


def asinh(x: Value) -> Value:
    size = apply("abs", x)
    near = apply("log1p", size + size * size / (apply("sqrt", size * size + 1.0) + 1.0))
    return sign(x) * where(greater(size, 1e4), apply("log", size) + math.log(2), near)


def acosh(x: Value) -> Value:
    return apply("log1p", x - 1.0 + apply("sqrt", x - 1.0) * apply("sqrt", x + 1.0))


def atan(x: Value) -> Value:
    # Reflection and one halving of the angle bring it under pi / 8, where eight terms of the series give 2e-8.
    size = apply("abs", x)
    far = greater(size, 1.0)
    t = where(far, 1.0 / size, size)
    t = t / (apply("sqrt", t * t + 1.0) + 1.0)
    square = t * t
    series = square * (-1 / 15) + 1 / 13
    for k in range(5, -1, -1):
        series = series * square + (-1) ** k / (2 * k + 1)
    angle = series * t * 2.0
    return sign(x) * where(far, math.pi / 2 - angle, angle)


def atan2(y: Value, x: Value) -> Value:
    angle = where(apply("equal", y, 0.0), x * 0.0, atan(y / x))
    below = apply("less", 1.0 / y, 0.0)  # true of -0 as well
    turn = where(below, -math.pi, math.pi)
    return where(apply("less", x, 0.0), angle + turn, angle)


def asin(x: Value) -> Value:
    return atan(x / apply("sqrt", (1.0 - x) * (1.0 + x)))


def acos(x: Value) -> Value:
    return atan(apply("sqrt", (1.0 - x) / (1.0 + x))) * 2.0
