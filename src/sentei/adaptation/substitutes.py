"""Choose the activation that stands in for another, and the gain that softens the change."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sentei.adaptation.records import Edit
from sentei.channels.activations import activate

PAIRS = {"tanh": "hardtanh", "sigmoid": "hardsigmoid", "silu": "hardswish", "softplus": "relu"}
FLAT = ("relu", "relu6", "hardtanh", "hardsigmoid", "hardswish")  # with a stretch whose derivative is exactly zero
SOFTER = {"relu": "gelu", "relu6": "gelu", "hardtanh": "tanh", "hardsigmoid": "sigmoid", "hardswish": "silu"}

_RECTIFIERS = ("relu", "relu6", "gelu", "gelu_tanh", "silu", "hardswish", "mish", "leaky_relu")
_GAINS = torch.logspace(-1, 1, 41, base=2)
_TYPICAL = 1.5 * torch.special.ndtri(torch.linspace(0.002, 0.998, 250))  # a gate's input, which a fused layer hides


def substitute(old: str, values: Tensor) -> str | None:
    """The flat activation from the table, or else the one closest to `old` on these values. None if `old` is flat."""
    name = old.split()[0]
    if name in FLAT:
        return None
    return PAIRS.get(name) or min(FLAT, key=lambda new: float((activate(new, values) - activate(old, values)).norm()))


def disturbance(new: str, values: Tensor) -> float:
    """How much inserting `new` changes a feature map, relative to the map's size."""
    return float((activate(new, values) - values).norm() / values.norm().clamp_min(1e-30))


def gain(old: str, new: str, values: Tensor = _TYPICAL) -> float:
    """The factor g for which new(g × values) is most like old(values)."""
    if old == "identity":  # no factor brings the lost half back, so keep the mean square instead
        return math.sqrt(2) if new.split()[0] in _RECTIFIERS else 1.0
    errors = (activate(new, _GAINS[:, None] * values) - activate(old, values)).square().mean(1)
    return float(_GAINS[(errors + 1e-9 * _GAINS.log().abs()).argmin()])  # on a tie, the one nearest to 1


def gate_gains(kind: str) -> tuple[float, ...]:
    """The gain of each block of rows in a recurrent layer's weights."""
    gate, squash = gain("sigmoid", "hardsigmoid"), gain("tanh", "hardtanh")
    return {"LSTM": (gate, gate, squash, gate), "GRU": (gate, gate, squash), "RNN_TANH": (squash,)}[kind]


def softened(edits: Sequence[Edit]) -> Iterator[Edit]:
    """The same edits with smooth activations where they had flat ones: GELU for ReLU, sigmoid for hard sigmoid."""
    replaced = {edit.source for edit in edits if edit.kind == "replace"}
    for edit in edits:
        if edit.kind == "insert":
            yield replace(edit, new=SOFTER.get(edit.new, edit.new))
        elif edit.kind == "move":  # a replacement is simply dropped, which brings the user's own activation back
            yield edit
            if edit.source not in replaced and edit.old in SOFTER:
                yield Edit("replace", edit.layer, edit.old, SOFTER[edit.old], edit.source)
