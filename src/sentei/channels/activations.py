"""The activations that an edit can put into a model, by name. Numbers after a name are arguments: "leaky_relu 0.2"."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from sentei.errors import SenteiError

ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "hardtanh": F.hardtanh,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "celu": F.celu,
    "selu": F.selu,
    "softplus": F.softplus,
}
_NEVER_IN_PLACE = {"tanh", "sigmoid", "gelu", "gelu_tanh", "softplus"}


def activate(activation: str, x: Tensor, in_place: bool = False) -> Tensor:
    """Apply an edit's activation. What runs under this frame is not the user's code, so it has no call site."""
    name, *numbers = activation.split(" ")
    function, arguments = ACTIVATIONS[name], [float(number) for number in numbers]
    if not in_place or name == "identity":
        return function(x, *arguments)
    if name in _NEVER_IN_PLACE:
        return x.copy_(function(x.clone(), *arguments))
    return function(x, *arguments, inplace=True)  # unlike a copy, this lets `prune` see that a channel is constant


def check_activations(*activations: str | None) -> None:
    for activation in activations:
        try:
            if activation is not None:
                activate(activation, torch.zeros(1))
        except (KeyError, ValueError, TypeError, AttributeError, RuntimeError):
            raise SenteiError(f"unknown activation {activation!r}: choose from {', '.join(ACTIVATIONS)}") from None
