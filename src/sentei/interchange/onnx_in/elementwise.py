"""Arithmetic, comparisons, activations, casts and quantisation."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from sentei.codegen.index import product
from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.operators import BOOL, FLOAT, INT32, INT64
from sentei.graph.ops import apply
from sentei.interchange.onnx_in.file import dtype_of
from sentei.interchange.onnx_in.table import Scope, Tensor, Unsigned, held, held_dtype, operator, tagged
from sentei.kernels.activations import RELU, Activation

_UNARY: dict[str, Callable[[Value], Value]] = {
    **{
        name: partial(apply, name.lower())
        for name in "Abs Cos Erf Exp Expm1 Floor Log Log1p Neg Not Round Sigmoid Sin Sqrt Tanh".split()  # noqa: SIM905
    },
    **{
        name: getattr(composite, name.lower())
        for name in "Acos Acosh Asin Asinh Atan Atanh Ceil Cosh Mish Sign Sinh Softplus Tan".split()  # noqa: SIM905
    },
    "HardSwish": composite.hardswish,
    "IsNaN": composite.is_nan,
    "Reciprocal": lambda x: 1.0 / x,
    "Relu": lambda x: ops.activate(x, RELU),
    "Softsign": lambda x: ops.activate(x, Activation("softsign")),
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    **{name: partial(apply, name.lower()) for name in ("Add", "And", "Div", "Equal", "Less", "Mul", "Or", "Sub")},
    "Greater": composite.greater,
    "GreaterOrEqual": composite.greater_equal,
    "LessOrEqual": partial(apply, "less_equal"),
    "PRelu": composite.prelu,
    "Pow": composite.power,
    "Xor": composite.not_equal,
}


def _unary(function: Callable[[Value], Value], x: Value) -> Value:
    return function(x)


def _binary(function: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return function(a, b)


def _fold(op: str, first: Value, *rest: Value) -> Value:
    return reduce(partial(apply, op), rest, first)


for _name, _function in _UNARY.items():
    operator(_name)(partial(_unary, _function))
for _name, _pairwise in _BINARY.items():
    operator(_name)(partial(_binary, _pairwise))
for _name, _op in {"Max": "max", "Min": "min", "Sum": "add"}.items():
    operator(_name)(partial(_fold, _op))


@operator("Mean")
def mean(first: Value, *rest: Value) -> Value:
    return _fold("add", first, *rest) / (1 + len(rest))


@operator("Mod")
def mod(scope: Scope, a: Value, b: Value, *, fmod: Literal[0, 1] = 0) -> Value:
    sizes, divisor = scope.sizes.entries(a), composite.uniform(b)
    if sizes is not None and a.dtype == INT64 and not fmod and b.rank <= a.rank and product(b.shape) == 1 and divisor:
        return scope.sizes.tensor([size % int(divisor) for size in sizes.flat], sizes.shape)
    rest = composite.fmod(a, b)
    if a.dtype == FLOAT:  # the quotient is 0, but 0 times infinity is not
        rest = composite.where(apply("less", apply("abs", a), apply("abs", b)), a, rest)
    return rest if fmod else composite.where(apply("less", composite.sign(rest) * b, 0), rest + b, rest)


@operator("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return composite.where(condition, a, b)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    below = apply("equal", x, -math.inf if detect_negative else math.nan)
    return apply("or", below, apply("equal", x, math.inf if detect_positive else math.nan))


@operator("Clip")
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    return composite.clip(x, min, max)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.activate(x, Activation("leaky_relu", alpha))


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.activate(x, Activation("thresholded_relu", alpha))


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.activate(x, Activation("hard_sigmoid", alpha, beta))


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return composite.elu(x, alpha)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return composite.celu(x, alpha)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return composite.selu(x, alpha, gamma)


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return composite.gelu(x, approximate)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return composite.silu(x) if alpha == 1 else x * apply("sigmoid", x * alpha)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    above = composite.where(composite.greater(x, lambd), x - bias, 0)
    return composite.where(apply("less", x, -lambd), x + bias, above)


@operator("Identity")
def identity(x: Any) -> Any:
    return x


@operator("Dropout")
def dropout(
    scope: Scope, x: Value, ratio: Value | None = None, training_mode: np.ndarray | None = None, *, seed: int = 0
) -> tuple[Value, Value]:
    if training_mode is not None and training_mode.any() and (ratio is None or composite.uniform(ratio) != 0):
        raise UnsupportedError("training_mode on")
    return x, ops.full(scope.graph, x.shape, True, BOOL)


def _convert(x: Tensor, dtype: np.dtype) -> Tensor:
    value = held(x)
    if dtype.kind == "u" and value.dtype != BOOL and not (isinstance(x, Unsigned) and x.dtype <= dtype):
        span = 2 ** (8 * dtype.itemsize)
        value = composite.remainder(ops.cast(value, np.int64), span)
    return tagged(ops.cast(value, held_dtype(dtype)), dtype)


# saturate and round_mode concern only the 8-bit floats, which are refused.
@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _convert(x, dtype_of(to))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _convert(x, like.dtype)


def _per_axis(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point shaped to broadcast against `x`."""
    if block_size:
        return ops.narrow(composite.repeat_each(parameter, axis, block_size), axis, 0, x.shape[axis])
    if all(size == 1 for size in parameter.shape):
        return ops.reshape(parameter, ())
    return ops.reshape(parameter, (-1,) + (1,) * (x.rank - 1 - ops.axis_of(x.rank, axis)))


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Value,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0, 1, 10, 16] = 0,
) -> Value:
    y = held(x)
    if zero_point is not None:
        y = ops.cast(y, INT32) - _per_axis(ops.cast(held(zero_point), INT32), y, axis, block_size)
    return ops.cast(y, FLOAT) * _per_axis(scale, y, axis, block_size)


@operator("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1] = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero_point.dtype if zero_point is not None else dtype_of(output_dtype) if output_dtype else np.dtype("u1")
    y = apply("round", ops.cast(x, FLOAT) / _per_axis(scale, x, axis, block_size))
    if zero_point is not None:
        y = y + _per_axis(ops.cast(held(zero_point), FLOAT), x, axis, block_size)
    return tagged(ops.cast(composite.clip(y, np.iinfo(dtype).min, np.iinfo(dtype).max), held_dtype(dtype)), dtype)
