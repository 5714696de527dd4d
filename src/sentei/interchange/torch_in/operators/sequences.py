"""The operators of opaque.py: recurrent layers and packed sequences."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.operators import FLOAT
from sentei.interchange.torch_in.operators.call import Call, Table, plain, weights
from sentei.kernels.activations import HARD_SIGMOID, HARD_TANH, RELU, SIGMOID, TANH
from sentei.kernels.cell import Cell


@dataclass(frozen=True)
class Packed:
    """The data of a packed sequence."""

    padded: Value  # [T, N, ...]


def _cell(kind: str, hard: bool, *arrays: Any) -> Cell:
    wx, wh, bias_x, bias_h, projection = arrays
    bias_x, bias_h = (np.zeros(len(wx), FLOAT) if each is None else each for each in (bias_x, bias_h))
    bias, hidden_bias = bias_x + bias_h, None
    if kind == "GRU":  # the reset gate scales the last third of the recurrent bias
        last = slice(len(wx) // 3 * 2, None)
        bias[last], hidden_bias = bias_x[last], bias_h[last]
    gate, squash = (HARD_SIGMOID, HARD_TANH) if hard else (SIGMOID, TANH)
    candidate = RELU if kind == "RNN_RELU" else squash
    name = kind.lower().partition("_")[0]
    return Cell(name, wx, wh, bias, gate, candidate, squash, hidden_bias=hidden_bias, projection=projection)


def _recurrent(
    call: Call, x: Value, h: Any, c: Any, lengths: Any, parameters: list[Any], kind: str, reverse: bool, hard: bool
) -> list[Value]:
    key = (kind, hard, *parameters)  # a cell in a loop is one set of weights
    if key not in call.shared:
        call.shared[key] = _cell(kind, hard, *(weights(each, "a recurrent layer") for each in parameters))
    h, c = (None if state is None or composite.uniform(state) == 0 else state for state in (h, c))
    return list(ops.recurrent(x, call.shared[key], h, c, lengths=lengths, reverse=reverse))


def _unpack(data: Any, *_: Any) -> Value:
    if not isinstance(data, Packed):
        raise UnsupportedError("a packed sequence that pack_padded_sequence did not make")
    return data.padded


def _unpadded(call: Call, x: Value, lengths: Value) -> Value:
    if not call.longest_matters:
        return x
    full = ops.apply("equal", ops.reduce(lengths, "max", [0]), x.shape[0])
    problem = "pad_packed_sequence would shorten the batch: cut the input to its longest length, or give total_length"
    return ops.check(x, full, problem)


OPERATORS: Table = {"recurrent": _recurrent, "pack": plain(Packed), "unpack": plain(_unpack), "unpadded": _unpadded}
