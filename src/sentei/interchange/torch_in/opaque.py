"""Operators that stand in for recurrent layers and packed sequences while a model is traced.

PyTorch's own would fix the length: a recurrent layer unrolls, and the size of a packed sequence depends on its data.
Here a packed sequence keeps its padding, and its lengths travel beside it.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from sentei.channels.recurrent import Outputs, Weights, compute_stack, run_stack, split_weights
from sentei.interchange.torch_in.substitutes import SUBSTITUTES

_library = torch.library.Library("sentei", "DEF")
_sentei = torch.ops.sentei


def _define(schema: str, shapes: Callable[..., Any]) -> None:
    _library.define(schema)
    torch.library.register_fake(f"sentei::{schema.partition('(')[0]}", shapes, lib=_library)


def _recurrent_shapes(x: Tensor, h: Tensor, c: Tensor | None, lengths: Tensor | None, weights: list, *_: Any) -> Any:
    steps, batch, features = x.shape
    torch._check(features == weights[0].shape[1])
    torch._check(h.shape[1] == weights[1].shape[1])
    for each in (h, c, lengths):
        if each is not None:
            torch._check(each.shape[0] == batch)
    return x.new_empty(steps, *h.shape), h.new_empty(h.shape), h.new_empty((h if c is None else c).shape)


_define(
    "recurrent(Tensor x, Tensor h, Tensor? c, Tensor? lengths, Tensor?[] weights, str kind, bool reverse, bool hard)"
    " -> (Tensor, Tensor, Tensor)",
    _recurrent_shapes,
)
_define("pack(Tensor x) -> Tensor", lambda x: x.new_empty(x.shape[0] * x.shape[1], *x.shape[2:]))
_define("unpack(Tensor x, SymInt steps, SymInt batch) -> Tensor", lambda x, *size: x.new_empty(*size, *x.shape[1:]))
_define("unpadded(Tensor x, Tensor lengths) -> Tensor", lambda x, lengths: x.new_empty(x.shape))
# These two have no lowering. They go unused unless the model looks inside a packed sequence.
_define("batch_sizes(Tensor x) -> Tensor", lambda x: x.new_empty(x.shape[0], dtype=torch.int64))
_define("sorted_indices(Tensor lengths) -> Tensor", lambda lengths: lengths.new_empty(lengths.shape))

_STACKS = {torch.lstm: "LSTM", torch.gru: "GRU", torch.rnn_tanh: "RNN_TANH", torch.rnn_relu: "RNN_RELU"}
_CELLS = {getattr(torch, f"{kind.lower()}_cell"): kind for kind in _STACKS.values()}


def _direction(
    lengths: Tensor | None, kind: str, x: Tensor, h: Tensor, c: Any, w: Weights, reverse: bool, hard: bool, _: None
) -> Outputs:
    y, h, last_c = _sentei.recurrent(x, h, c, lengths, list(w), kind, reverse, hard)
    return y, h, None if c is None else last_c


class _ListOfLengths:
    """Stands in for `lengths.tolist()` on its way to `pack_padded_sequence`. Any other use is an error."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: object) -> bool:
        raise TypeError("the values of a tensor cannot be compared in Python")


def tolist(original: Callable[[Tensor], Any], tensor: Tensor) -> Any:
    """Replaces the method of traced tensors, which does not pass through a `TorchFunctionMode`."""
    known = getattr(tensor, "constant", None) is not None
    return _ListOfLengths(tensor) if tensor.dim() == 1 and not known else original(tensor)


def _frame_of(function: Callable) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame


class OpaqueLayers(TorchFunctionMode):
    """Puts the operators above, and the `SUBSTITUTES`, in place of PyTorch's."""

    def __init__(self) -> None:
        super().__init__()
        self._lengths: dict[Tensor, Tensor] = {}  # for each stand-in for batch_sizes
        self._orders: set[Tensor] = set()  # the stand-ins for sorted_indices; nothing is really sorted
        self._unpadded: dict[Tensor, int] = {}  # what pad_packed_sequence cuts to the longest length, and on which axis
        self.longest_matters = False  # whether the model would notice if these were not cut

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is run_stack:
            return self._stack(*args)
        if func in _STACKS:
            return self._torch_stack(_STACKS[func], *args)
        if func in _CELLS:
            return self._cell(_CELLS[func], *args)
        if func is torch.sort and _frame_of(pack_padded_sequence):
            self._orders.add(order := _sentei.sorted_indices(args[0]))
            return args[0], order
        if func is Tensor.numpy and args[0].dim() == 1:
            return _ListOfLengths(args[0])
        if func is torch.as_tensor and args and isinstance(args[0], _ListOfLengths):
            return args[0].tensor.to(kwargs.get("dtype", args[0].tensor.dtype))
        if func is torch._pack_padded_sequence:
            return self._pack(*args)
        if func is torch._pad_packed_sequence:
            return self._pad(*args)
        if self._lengths or self._orders:
            shortcut = self._shortcut(getattr(func, "__name__", ""), args, kwargs)
            if shortcut is not None:
                return shortcut
        if func in SUBSTITUTES and (result := SUBSTITUTES[func](*args, **kwargs)) is not NotImplemented:
            return result
        return func(*args, **kwargs)

    def _stack(self, kind: str, x: Tensor, *rest: Any) -> Outputs:
        h, c, weights, directions, hard, dropout, batch_sizes = rest
        lengths = None if batch_sizes is None else self._lengths[batch_sizes]
        x = x if lengths is None else _sentei.unpack(x, batch_sizes.shape[0], lengths.shape[0])
        y, h, c = compute_stack(kind, x, h, c, weights, directions, hard, dropout, None, partial(_direction, lengths))
        return y if lengths is None else _sentei.pack(y), h, c

    def _torch_stack(self, kind: str, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        if isinstance(rest[2], bool):
            batch_sizes, (state, flat, has_bias, layers, dropout, training, both, batch_first) = None, rest
        else:
            batch_first, (batch_sizes, state, flat, has_bias, layers, dropout, training, both) = False, rest
        h, c = state if kind == "LSTM" else (state, None)
        weights = split_weights(flat, has_bias, layers * (1 + both))
        x = x.transpose(0, 1) if batch_first else x
        y, h, c = self._stack(kind, x, h, c, weights, 1 + both, False, dropout * training, batch_sizes)
        y = y.transpose(0, 1) if batch_first else y
        return (y, h) if c is None else (y, h, c)

    def _cell(self, kind: str, x: Tensor, state: Any, *weights: Tensor) -> Any:
        h, c = state if kind == "LSTM" else (state, None)
        _, h, c = _direction(None, kind, x.unsqueeze(0), h, c, Weights(*weights), False, False, None)
        return h if c is None else (h, c)

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        batch_sizes = _sentei.batch_sizes(x)
        self._lengths[batch_sizes] = lengths
        return _sentei.pack(x), batch_sizes

    def _pad(self, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, total: int) -> Any:
        lengths, steps = self._lengths[batch_sizes], batch_sizes.shape[0]
        x = _sentei.unpack(data, steps, lengths.shape[0])
        frame = _frame_of(pad_packed_sequence)
        cut = frame is None or frame.f_locals["total_length"] is None
        x = _sentei.unpadded(x, lengths) if cut else F.pad(x, (0, 0) * (x.dim() - 1) + (0, total - steps))
        past = torch.arange(x.shape[0]).unsqueeze(1) >= lengths
        x = x.masked_fill(past.reshape(*past.shape, *[1] * (x.dim() - 2)), fill)
        x = x.transpose(0, 1) if batch_first else x
        if cut:
            self._unpadded[x] = int(batch_first)
            self.longest_matters |= fill != 0
        return x, lengths

    def _shortcut(self, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The result of a call on a stand-in, or None for any other call."""
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if first in self._lengths and name == "__getitem__" and isinstance(args[1], int) and args[1] == 0:
            return self._lengths[first].shape[0]
        if first in self._orders and name in ("to", "cpu", "empty_like", "scatter_"):
            return first
        if name in ("index_select", "__getitem__") and isinstance(args[-1], Tensor) and args[-1] in self._orders:
            return first
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        if any(isinstance(leaf, Tensor) and leaf in self._unpadded for leaf in leaves):
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            summed = name == "sum" and first is not None and isinstance(axis, int) and axis == self._unpadded[first]
            self.longest_matters |= not summed
        return None

    def note_outputs(self, outputs: list[Any]) -> None:
        self.longest_matters |= any(isinstance(y, Tensor) and y in self._unpadded for y in outputs)
