"""Activations other than those that recurrent cells share, which `ops.activate` applies."""

import math

from sentei.graph import ops
from sentei.graph.composite.arithmetic import clip, greater, where
from sentei.graph.ir import Operand, Value
from sentei.graph.ops import apply
from sentei.kernels.activations import HARD_SIGMOID, Activation


def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":  # (1 + tanh z) / 2 is sigmoid(2 z)
        scale = 2 * math.sqrt(2 / math.pi)
        return x * apply("sigmoid", x * (x * x * (scale * 0.044715) + scale))
    return x * (apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


def silu(x: Value) -> Value:
    return x * apply("sigmoid", x)


def hardswish(x: Value) -> Value:
    return x * ops.activate(x, HARD_SIGMOID)


def prelu(x: Value, slope: Operand) -> Value:
    """`slope` broadcasts as in NumPy."""
    return where(apply("less", x, 0), x * slope, x)


def softplus(x: Value, beta: float = 1.0, threshold: float = math.inf) -> Value:
    """Linear where `beta x` is above the threshold."""
    scaled = x if beta == 1 else x * beta
    y = ops.activate(scaled, Activation("softplus"))
    y = y if beta == 1 else y / beta
    return y if threshold >= 17 else where(greater(scaled, threshold), x, y)  # past 17, float32 cannot tell


def log_sigmoid(x: Value) -> Value:
    return -softplus(-x)


def mish(x: Value) -> Value:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), and is 1 in float32 long before e overflows.
    e = apply("exp", apply("min", x, 20.0))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


def elu(x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    below = apply("expm1", x if input_scale == 1 else x * input_scale) * (alpha * scale)
    return where(apply("less", x, 0.0), below, x if scale == 1 else x * scale)


def celu(x: Value, alpha: float = 1.0) -> Value:
    return elu(x, alpha, input_scale=1 / alpha)


def selu(x: Value, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Value:
    return elu(x, alpha, scale)


def hard_shrink(x: Value, limit: float) -> Value:
    return where(apply("less_equal", apply("abs", x), limit), 0, x)


def soft_shrink(x: Value, limit: float) -> Value:
    return x - clip(x, -limit, limit)


def glu(x: Value, axis: int) -> Value:
    half = x.shape[axis] // 2
    return ops.narrow(x, axis, 0, half) * apply("sigmoid", ops.narrow(x, axis, half, half))
