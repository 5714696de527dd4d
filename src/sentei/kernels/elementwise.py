"""The elementwise operators of the graph, on scalars or vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sentei.codegen.builder import FLOAT, Builder
from sentei.codegen.ir import Operand, Value
from sentei.kernels import exponential, integer, special


def _extreme(bound: Callable[[Builder, Value, Operand], Value]) -> Callable[[Builder, Operand, Operand], Value]:
    """max or min that gives NaN if either side is."""

    def apply(b: Builder, left: Operand, right: Operand) -> Value:
        x, y = b.unify(left, right)
        if x.op == "constant":
            x, y = y, x
        if x.dtype != FLOAT or (y.op == "constant" and y.detail == y.detail):
            return bound(b, x, y)
        return b.select(b.op("not_equal", y, y), y, bound(b, x, y))

    return apply


def _negate(b: Builder, x: Value) -> Value:
    return -x if x.dtype == FLOAT else 0 - x


def _divide(b: Builder, left: Operand, right: Operand) -> Value:
    x, y = b.unify(left, right)
    if x.dtype == FLOAT or (y.op == "constant" and y.detail > 0):
        return x / y
    traps = b.op("equal", y, 0) | b.op("equal", y, -1)  # the processor faults on x / 0 and on the least x / -1
    return b.select(traps, x * y, x / b.select(traps, 1, y))


def _instruction(op: str) -> Callable[..., Value]:
    return lambda b, *operands: b.op(op, *operands)


CHEAP: dict[str, Callable[..., Value]] = {
    **{op: _instruction(op) for op in ("add", "sub", "mul", "sqrt", "less", "less_equal", "equal", "and", "or")},
    "div": _divide,
    "max": _extreme(exponential.at_least),
    "min": _extreme(exponential.at_most),
    "neg": _negate,
    "abs": lambda b, x: b.op("abs", x) if x.dtype == FLOAT else b.select(x < 0, 0 - x, x),
    "not": lambda b, x: x ^ True,
    "where": lambda b, condition, yes, no: b.select(condition, yes, no),
    "cast": lambda b, x, dtype: b.convert(x, np.dtype(dtype)),
    "shift_right": lambda b, x, shift: x >> shift,
    "rescale": integer.rescale,
    "mul_high": integer.mul_high,
    "dequantise": integer.dequantise,
}
LONG: dict[str, Callable[..., Value]] = {
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "sigmoid": exponential.sigmoid,
    "tanh": exponential.tanh,
    "floor": special.floor,
    "round": special.nearest,
    "log": special.log,
    "log1p": special.log1p,
    "erf": special.erf,
    "sin": special.sin,
    "cos": special.cos,
    "lookup": integer.lookup,
    "quantise": integer.quantise,
}
FUNCTIONS = CHEAP | LONG
COMBINE = {"sum": "add", "max": "max", "min": "min"}  # the operator behind each kind of reduction


def apply(b: Builder, op: str, *operands: Operand, **attrs: Any) -> Value:
    return FUNCTIONS[op](b, *operands, **attrs)


def combine(b: Builder, op: str, values: list[Value]) -> Value:
    """Join values pairwise, which is quicker and rounds less than a chain."""
    half = len(values) // 2
    return apply(b, op, combine(b, op, values[:half]), combine(b, op, values[half:])) if half else values[0]


def fold(b: Builder, op: str, x: Value) -> Value:
    """Join the lanes of a vector into a scalar."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = apply(b, op, b.shuffle(x, range(half)), b.shuffle(x, range(half, x.lanes)))
    return x
