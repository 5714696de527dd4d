"""Activations as formulas over the elementwise operators, so that NumPy, the graph and the kernels share each one."""

from collections.abc import Callable
from typing import Any, NamedTuple

Apply = Callable[..., Any]  # (operator name, *operands) -> result; an operand may be a Python number


class Activation(NamedTuple):
    """A row of `FORMULAS` and its parameters."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0


def _clip(f: Apply, x: Any, low: float, high: float) -> Any:
    return f("min", f("max", x, low), high)


def _softplus(f: Apply, x: Any) -> Any:
    return f("max", x, 0.0) + f("log1p", f("exp", -f("abs", x)))


FORMULAS: dict[str, Callable[[Apply, Any, float, float], Any]] = {
    "identity": lambda f, x, a, b: x,
    "sigmoid": lambda f, x, a, b: f("sigmoid", x),
    "tanh": lambda f, x, a, b: f("tanh", x),
    "relu": lambda f, x, a, b: f("max", x, 0.0),
    "clip": lambda f, x, a, b: _clip(f, x, a, b),
    "hard_sigmoid": lambda f, x, a, b: _clip(f, x * a + b, 0.0, 1.0),
    "affine": lambda f, x, a, b: x * a + b,
    "leaky_relu": lambda f, x, a, b: f("where", f("less", x, 0.0), x * a, x),
    "thresholded_relu": lambda f, x, a, b: f("where", f("less_equal", x, a), 0.0, x),
    "scaled_tanh": lambda f, x, a, b: f("tanh", x * b) * a,
    "elu": lambda f, x, a, b: f("where", f("less", x, 0.0), f("expm1", x) * a, x),
    "softsign": lambda f, x, a, b: x / (f("abs", x) + 1.0),
    "softplus": lambda f, x, a, b: _softplus(f, x),
}

SIGMOID = Activation("sigmoid")
TANH = Activation("tanh")
RELU = Activation("relu")
HARD_SIGMOID = Activation("hard_sigmoid", 1 / 6, 0.5)  # PyTorch's slope; ONNX's default is 0.2
HARD_TANH = Activation("clip", -1.0, 1.0)


def activate(apply: Apply, activation: Activation, x: Any) -> Any:
    return FORMULAS[activation.name](apply, x, activation.alpha, activation.beta)
