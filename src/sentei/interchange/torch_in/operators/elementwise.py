"""Arithmetic, logic and activations."""

import math
from functools import partial
from typing import Any

import torch

from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.composite import where
from sentei.graph.ir import Value
from sentei.graph.operators import BOOL, FLOAT, INT64
from sentei.graph.ops import apply
from sentei.interchange.torch_in.operators.call import Call, Row, Table, plain, promoted
from sentei.kernels.activations import HARD_SIGMOID, Activation

_FLOAT32_MAX = torch.finfo(torch.float32).max


def _scaled(x: Value, factor: Any) -> Value:
    return x if factor == 1 else x * factor


def _add(a: Value, b: Value, alpha: Any = 1) -> Value:
    return apply("or", a, b) if a.dtype == BOOL else a + _scaled(b, alpha)


def _multiply(a: Value, b: Value) -> Value:
    return apply("and", a, b) if a.dtype == BOOL else a * b


def _divide(a: Value, b: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return composite.floor_divide(a, b)
    return composite.trunc(a / b) if rounding_mode == "trunc" and a.dtype == FLOAT else a / b


def _compare(function: Row) -> Row:
    def row(call: Call, *operands: Any) -> Value:
        dtypes = {x.dtype for x in operands if isinstance(x, Value)}
        if FLOAT in dtypes or any(isinstance(x, float) for x in operands):
            dtypes = {FLOAT}
        dtype = dtypes.pop() if len(dtypes) == 1 and dtypes & {FLOAT, INT64} else INT64
        return function(*(call.convert(x, dtype) for x in operands))

    return row


def _logical(function: Row, *, bitwise: bool = False) -> Row:
    def row(call: Call, *operands: Any) -> Value:
        if bitwise and call.dtype != BOOL:
            raise UnsupportedError("bitwise logic on integers")
        return function(*(call.convert(x, BOOL) for x in operands))

    return row


def _rounding(function: Row) -> Row:
    return lambda call, x: function(x) if x.dtype == FLOAT else x


def _round(x: Value, decimals: int = 0) -> Value:
    if x.dtype != FLOAT:
        return x
    return apply("round", x * 10.0**decimals) / 10.0**decimals if decimals else apply("round", x)


def _power(call: Call, base: Any, exponent: Any) -> Value:
    return composite.power(call.convert(base), exponent)


def _where(call: Call, condition: Value, *choices: Any) -> Value:
    if not choices:
        raise UnsupportedError("where with one argument, whose size depends on the data")
    return where(composite.truth(condition), *map(call.convert, choices))


def _nan_to_num(x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    if x.dtype != FLOAT:
        return x
    y = where(apply("equal", x, math.inf), _FLOAT32_MAX if high is None else high, x)
    y = where(apply("equal", x, -math.inf), -_FLOAT32_MAX if low is None else low, y)
    return where(composite.is_nan(x), nan or 0.0, y)


def _logit(x: Value, eps: float | None) -> Value:
    x = x if eps is None else composite.clip(x, eps, 1 - eps)
    return apply("log", x / (1.0 - x))


def _log_add_exp(a: Value, b: Value) -> Value:
    gap = where(apply("equal", a, b), 0.0, -apply("abs", a - b))  # equal infinities have no difference
    return apply("max", a, b) + apply("log1p", apply("exp", gap))


def _convert(call: Call, x: Value, *_: Any, **__: Any) -> Value:
    if call.fake.dtype == torch.uint8 and x.dtype != BOOL:
        return composite.remainder(ops.cast(x, INT64), 256)
    return call.convert(x)


def _named(name: str) -> Row:
    return promoted(lambda x, *parameters: ops.activate(x, Activation(name, *parameters)))


def _rrelu(x: Value, lower: float, upper: float, training: bool, generator: None) -> Value:
    if training:
        raise UnsupportedError("rrelu in training mode")
    return composite.prelu(x, (lower + upper) / 2)


def _along(function: Row) -> Row:
    return promoted(lambda x, axis, *_: ops.reshape(function(ops.with_rank(x, 1), axis), x.shape))


_PRIMITIVES = ("neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "erf")
_COMPOSITES = ("sign", "rsqrt", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "acosh", "atanh")
_CONNECTIVES: Table = {"and": partial(apply, "and"), "or": partial(apply, "or"), "xor": composite.not_equal}

ARITHMETIC: Table = {
    **{name: promoted(partial(apply, name)) for name in _PRIMITIVES},
    **{name: promoted(getattr(composite, name)) for name in _COMPOSITES},
    **{name: promoted(getattr(composite, name), 2) for name in ("fmod", "remainder", "floor_divide", "atan2")},
    "add": promoted(_add, 2),
    "sub": promoted(lambda a, b, alpha=1: a - _scaled(b, alpha), 2),
    "rsub": promoted(lambda a, b, alpha=1: b - _scaled(a, alpha), 2),
    **dict.fromkeys(("mul", "multiply"), promoted(_multiply, 2)),
    **dict.fromkeys(("div", "divide", "true_divide"), promoted(_divide, 2)),
    "addcmul": promoted(lambda x, a, b, value: x + _scaled(a * b, value), 3),
    "addcdiv": promoted(lambda x, a, b, value: x + _scaled(a / b, value), 3),
    "lerp": promoted(lambda a, b, weight: a + (b - a) * weight, 3),
    "maximum": promoted(partial(apply, "max"), 2),
    "minimum": promoted(partial(apply, "min"), 2),
    **dict.fromkeys(("clamp", "clip"), promoted(composite.clip, 3)),
    "clamp_min": promoted(lambda x, low: composite.clip(x, low, None), 2),
    "clamp_max": promoted(lambda x, high: composite.clip(x, None, high), 2),
    "pow": _power,
    "square": promoted(lambda x: x * x),
    "reciprocal": promoted(lambda x: 1.0 / x),
    "hypot": promoted(lambda a, b: apply("sqrt", a * a + b * b), 2),
    "exp2": promoted(lambda x: apply("exp", x * math.log(2))),
    "log2": promoted(lambda x: apply("log", x) / math.log(2)),
    "log10": promoted(lambda x: apply("log", x) / math.log(10)),
    "logit": promoted(_logit),
    "logaddexp": promoted(_log_add_exp, 2),
    "floor": _rounding(partial(apply, "floor")),
    "ceil": _rounding(composite.ceil),
    "trunc": _rounding(composite.trunc),
    "round": plain(_round),
    "eq": _compare(partial(apply, "equal")),
    "ne": _compare(composite.not_equal),
    "lt": _compare(partial(apply, "less")),
    "le": _compare(partial(apply, "less_equal")),
    "gt": _compare(composite.greater),
    "ge": _compare(composite.greater_equal),
    "isnan": plain(composite.is_nan),
    "isinf": plain(composite.is_inf),
    "isfinite": plain(lambda x: apply("less", apply("abs", ops.cast(x, FLOAT)), math.inf)),
    "nan_to_num": plain(_nan_to_num),
    **{f"logical_{name}": _logical(function) for name, function in _CONNECTIVES.items()},
    **{f"bitwise_{name}": _logical(function, bitwise=True) for name, function in _CONNECTIVES.items()},
    **{f"__{name}__": _logical(function, bitwise=True) for name, function in _CONNECTIVES.items()},
    "logical_not": _logical(partial(apply, "not")),
    "bitwise_not": _logical(partial(apply, "not"), bitwise=True),
    "where": _where,
    "masked_fill": lambda call, x, mask, fill: where(composite.truth(mask), call.convert(fill), x),
    **dict.fromkeys(("to", "_to_copy", "type_as"), _convert),
}

ACTIVATIONS: Table = {
    **{name: _named(name) for name in ("relu", "sigmoid", "tanh", "leaky_relu")},
    **{name: promoted(getattr(composite, name)) for name in ("gelu", "silu", "mish", "hardswish", "softplus")},
    **{name: promoted(getattr(composite, name)) for name in ("elu", "celu", "selu", "log_sigmoid", "glu")},
    "relu6": plain(lambda x: composite.clip(x, 0, 6)),
    "hardtanh": _named("clip"),
    "hardsigmoid": plain(lambda x: ops.activate(x, HARD_SIGMOID)),
    "hardshrink": plain(composite.hard_shrink),
    "softshrink": plain(composite.soft_shrink),
    "threshold": plain(lambda x, limit, fill: where(apply("less_equal", x, limit), fill, x)),
    "prelu": plain(lambda x, slope: composite.prelu(x, composite.per_channel(slope, x.rank))),
    "rrelu": plain(_rrelu),
    **dict.fromkeys(("softmax", "_softmax"), _along(composite.softmax)),
    **dict.fromkeys(("log_softmax", "_log_softmax"), _along(composite.log_softmax)),
}
