"""OpenCV's parameters for an LSTM layer, and for the layers that can be fused onto its output."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from sentei.errors import SenteiError, UnsupportedError
from sentei.kernels.activations import SIGMOID, TANH, Activation

# OpenCV's type, in lower case: sentei's formula, and OpenCV's parameters with their defaults.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "sigmoid": ("sigmoid", {}),
    "tanh": ("tanh", {}),
    "relu": ("leaky_relu", {"negative_slope": 0.0}),
    "relu6": ("clip", {"min_value": 0.0, "max_value": 6.0}),
    "hardtanh": ("clip", {"min_value": -1.0, "max_value": 1.0}),
    "hardsigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "elu": ("elu", {"alpha": 1.0}),
    "softsign": ("softsign", {}),
    "softplus": ("softplus", {}),
    "thresholdedrelu": ("thresholded_relu", {"alpha": 1.0}),
}


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise SenteiError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def _refuse_others(params: Mapping[str, Any], known: Any, owner: str) -> None:
    if unknown := [name for name in params if name not in known]:
        raise SenteiError(f"{owner} has no parameter {unknown[0]!r}: it takes {', '.join(known)}")


def read_activation(given: Any) -> Activation | None:
    """From a layer's type, or a dict of it and its parameters. None if it is no activation that sentei has."""
    params = given if isinstance(given, Mapping) else {"type": given}
    if not isinstance(params.get("type"), str) or params["type"].lower() not in _ACTIVATIONS:
        return None
    formula, defaults = _ACTIVATIONS[params["type"].lower()]
    _refuse_others(params, ["type", "name", *defaults], params["type"])
    activation = Activation(formula, *(_number(name, params.get(name, value)) for name, value in defaults.items()))
    return Activation("relu") if activation == Activation("leaky_relu") else activation


def as_blob(name: str, given: Any) -> np.ndarray:
    """A private float32 copy that cannot be changed, since compiled code would not follow."""
    try:
        blob = np.array(given.detach().cpu().numpy() if hasattr(given, "detach") else given)
        blob = blob.astype(np.float32, order="C", casting="same_kind")
    except (TypeError, ValueError) as error:
        raise SenteiError(f"{name} is not an array of numbers: {error}") from error
    blob.flags.writeable = False
    return blob


class ScaleShift(NamedTuple):
    scale: np.ndarray
    shift: np.ndarray


def read_scale_shift(given: Any) -> ScaleShift | None:
    """From a pair (scale, shift), or the dict of a Scale or BatchNorm layer. None if it is something else."""
    if isinstance(given, tuple) and len(given) == 2:
        scale, shift = (default if each is None else each for each, default in zip(given, (1, 0), strict=True))
        return ScaleShift(as_blob("scale", scale).ravel(), as_blob("shift", shift).ravel())
    if not isinstance(given, Mapping) or given.get("type") not in ("Scale", "BatchNorm"):
        return None
    blobs = [as_blob("a blob", blob).ravel() for blob in given.get("blobs", ())]
    if given["type"] == "Scale":
        _refuse_others(given, ["type", "name", "blobs", "bias_term"], "Scale")
        biased = bool(given.get("bias_term"))
        if len(blobs) not in (1, 1 + biased):
            raise SenteiError("Scale takes its scales as a blob, and with bias_term its shifts")
        return read_scale_shift((blobs[0] if len(blobs) > biased else None, blobs[-1] if biased else None))
    _refuse_others(given, ["type", "name", "blobs", "eps", "has_weight", "has_bias"], "BatchNorm")
    weighted, biased = bool(given.get("has_weight")), bool(given.get("has_bias"))
    if len(blobs) != 2 + weighted + biased or len({blob.shape for blob in blobs}) > 1:
        raise SenteiError("BatchNorm takes a mean, a variance, and what has_weight and has_bias say, all of one length")
    scale = (blobs[2] if weighted else 1) / np.sqrt(blobs[1] + _number("eps", given.get("eps", 1e-5)))
    return read_scale_shift((scale, (blobs[-1] if biased else 0) - blobs[0] * scale))


@dataclass(frozen=True)
class Settings:
    use_timestamp_dim: bool = True
    produce_cell_output: bool = False
    forget_bias: float = 0.0
    use_cell_clip: bool = False
    cell_clip: float = 0.0
    use_peephole: bool = False
    reverse: bool = False
    bidirectional: bool = False
    layout: int = 0
    activations: tuple[Activation, ...] = (SIGMOID, TANH, TANH)

    @staticmethod
    def of(params: Mapping[str, Any]) -> "Settings":
        kinds = {field.name: field.type for field in fields(Settings)}
        _refuse_others(params, [*kinds, "name", "type", "blobs"], "LSTMLayer")
        values: dict[str, Any] = {}
        for name in kinds.keys() & params.keys():
            value = params[name]
            if name == "activations":
                values[name] = _three_activations(value)
            elif kinds[name] is float:
                values[name] = _number(name, value)
            elif isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
                values[name] = (int if name == "layout" else bool)(value)
            else:
                raise SenteiError(f"{name} must be {'0 or 1' if name == 'layout' else 'True or False'}, not {value!r}")
        settings = Settings(**values)
        if settings.reverse and settings.bidirectional:
            raise SenteiError("an LSTMLayer cannot be both reverse and bidirectional")
        if settings.use_cell_clip and settings.cell_clip < 0:
            raise SenteiError(f"cell_clip must not be negative, but it is {settings.cell_clip}")
        return settings

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional


def _three_activations(given: Any) -> tuple[Activation, ...]:
    if not isinstance(given, list | tuple) or len(given) != 3:
        raise SenteiError("activations must be three: for the gates, the candidate and the cell")
    found = []
    for each in given:
        if (activation := read_activation(each)) is None:
            raise UnsupportedError(f"the activation {each!r} is not supported: only {', '.join(_ACTIVATIONS)}")
        found.append(activation)
    return tuple(found)
