"""Drop-in recurrent layers with a width for each layer and direction, and optional hard gates.

They subclass torch's layers and keep their parameter names. Sizes are read from the weights. States keep torch's
layout, [layers × directions, batch, width], where the width is the largest and narrower rows end in zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import handle_torch_function, has_torch_function

from sentei.channels.subclasses import variant_of, vary

GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}

Outputs = tuple[Tensor, Tensor, Tensor | None]  # every step's output, the last h, and the last c of an LSTM


class Weights(NamedTuple):
    """One direction of one layer, with H units and P outputs (P = H without a projection)."""

    ih: Tensor  # [gates × H, inputs]
    hh: Tensor  # [gates × H, P]
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    hr: Tensor | None = None  # [P, H]


def split_weights(flat: Sequence[Tensor], has_bias: bool, count: int) -> list[Weights]:
    """Split torch's flat list of parameters into `count` directions."""
    size = len(flat) // count
    parts = [list(flat[start : start + size]) for start in range(0, len(flat), size)]
    return [Weights(*part) if has_bias else Weights(part[0], part[1], None, None, *part[2:]) for part in parts]


def run_stack(
    kind: str,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: list[Weights],
    directions: int,
    hard: bool,
    dropout: float,
    batch_sizes: Tensor | None,
) -> Outputs:
    """All that the drop-ins compute, which a `TorchFunctionMode` sees as one operator.

    `x` is [T, N, inputs], or [rows, inputs] with the `batch_sizes` of a packed sequence.
    """
    args = (kind, x, h0, c0, weights, directions, hard, dropout, batch_sizes)
    if not torch.compiler.is_dynamo_compiling() and has_torch_function((x,)):
        return handle_torch_function(run_stack, (x,), *args)
    return compute_stack(*args)


def compute_stack(
    kind: str,
    x: Tensor,
    h0: Tensor | None,
    c0: Tensor | None,
    weights: list[Weights],
    directions: int,
    hard: bool,
    dropout: float,
    batch_sizes: Tensor | None,
    direction: Callable[..., Outputs] | None = None,
) -> Outputs:
    """The body of `run_stack`. `direction` stands in for `run_direction`."""
    direction = direction or run_direction
    batch = x.shape[1] if batch_sizes is None else int(batch_sizes[0])
    units, outputs = widths(kind, weights)
    for name, state, width in (("h_0", h0, max(outputs)), ("c_0", c0, max(units))):
        if state is not None and tuple(state.shape) != (len(weights), batch, width):
            raise RuntimeError(f"Expected {name} of size {(len(weights), batch, width)}, got {tuple(state.shape)}")

    last_h, last_c = [], []
    for first in range(0, len(weights), directions):
        if first and dropout:
            x = F.dropout(x, dropout)
        results = []
        for k in range(first, first + directions):
            h = x.new_zeros(batch, outputs[k]) if h0 is None else _narrowed(h0[k], outputs[k])
            c = None
            if kind == "LSTM":
                c = x.new_zeros(batch, units[k]) if c0 is None else _narrowed(c0[k], units[k])
            y, h, c = direction(kind, x, h, c, weights[k], k > first, hard, batch_sizes)
            results.append(y)
            last_h.append(_padded(h, max(outputs)))
            if c is not None:
                last_c.append(_padded(c, max(units)))
        x = torch.cat(results, -1) if directions > 1 else results[0]
    return x, torch.stack(last_h), torch.stack(last_c) if last_c else None


def run_direction(
    kind: str, x: Tensor, h: Tensor, c: Tensor | None, w: Weights, reverse: bool, hard: bool, batch_sizes: Tensor | None
) -> Outputs:
    """One direction of one layer. `h` is [N, P] and `c` is [N, H]."""
    # torch's fused operator takes equal sizes of h and c to mean that there is no projection.
    stepwise = hard or (w.hr is not None and w.hr.shape[0] == w.hr.shape[1])
    x = _reversed(x, batch_sizes) if reverse else x
    y, h, c = _stepped(kind, x, h, c, w, hard, batch_sizes) if stepwise else _fused(kind, x, h, c, w, batch_sizes)
    return _reversed(y, batch_sizes) if reverse else y, h, c


def widths(kind: str, weights: list[Weights]) -> tuple[list[int], list[int]]:
    """Each direction's number of units, and of outputs."""
    return [w.hh.shape[0] // GATES[kind] for w in weights], [w.hh.shape[1] for w in weights]


def _narrowed(state: Tensor, width: int) -> Tensor:
    return state if state.shape[1] == width else state[:, :width].contiguous()


def _padded(state: Tensor, width: int) -> Tensor:
    return state if state.shape[1] == width else F.pad(state, (0, width - state.shape[1]))


def _reversed(x: Tensor, batch_sizes: Tensor | None) -> Tensor:
    """Each sequence backwards, within its own length."""
    if batch_sizes is None:
        return x.flip(0)
    present = torch.arange(int(batch_sizes[0])) < batch_sizes[:, None]  # [T, N]
    step, sequence = present.nonzero().unbind(1)
    starts = batch_sizes.cumsum(0) - batch_sizes
    return x[starts[present.sum(0)[sequence] - 1 - step] + sequence]


def _fused(kind: str, x: Tensor, h: Tensor, c: Tensor | None, w: Weights, batch_sizes: Tensor | None) -> Outputs:
    if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
        # torch.compile fails on these operators, and leaves torch's own layers out of its graphs too.
        return torch.compiler.disable(_fused)(kind, x, h, c, w, batch_sizes)
    op = getattr(torch, kind.lower())
    state = h[None] if c is None else (h[None], c[None])
    # One layer, no dropout, one direction. cuDNN keeps what a backward pass needs only when told that it is training.
    settings = ([t for t in w if t is not None], w.bias_ih is not None, 1, 0.0, torch.is_grad_enabled(), False)
    result = op(x, state, *settings, False) if batch_sizes is None else op(x, batch_sizes, state, *settings)
    return result[0], result[1][0], None if c is None else result[2][0]


def _stepped(
    kind: str, x: Tensor, h: Tensor, c: Tensor | None, w: Weights, hard: bool, batch_sizes: Tensor | None
) -> Outputs:
    projected = F.linear(x, w.ih, w.bias_ih)
    steps = projected.unbind(0) if batch_sizes is None else projected.split(batch_sizes.tolist())
    outputs, ended_h, ended_c = [], [], []
    for from_input in steps:
        if batch_sizes is not None and (running := len(from_input)) < len(h):  # the shortest sequences come last
            ended_h.append(h[running:])
            h = h[:running]
            if c is not None:
                ended_c.append(c[running:])
                c = c[:running]
        h, c = _step(kind, from_input, h, c, w, hard)
        outputs.append(h)
    if batch_sizes is None:
        return torch.stack(outputs), h, c
    return torch.cat(outputs), torch.cat([h, *ended_h[::-1]]), None if c is None else torch.cat([c, *ended_c[::-1]])


def _step(
    kind: str, from_input: Tensor, h: Tensor, c: Tensor | None, w: Weights, hard: bool
) -> tuple[Tensor, Tensor | None]:
    gate: Callable[[Tensor], Tensor] = F.hardsigmoid if hard else torch.sigmoid
    squash: Callable[[Tensor], Tensor] = F.hardtanh if hard else torch.tanh
    from_state = F.linear(h, w.hh, w.bias_hh)
    if c is not None:
        total = from_input + from_state
        i, f, _, o = gate(total).chunk(4, 1)  # one call over all four is quicker than three over slices
        c = torch.addcmul(f * c, i, squash(total.narrow(1, 2 * c.shape[1], c.shape[1])))
        h = o * squash(c)
        return h if w.hr is None else F.linear(h, w.hr), c
    if kind == "GRU":
        split = 2 * h.shape[1]
        r, z = gate(from_input[:, :split] + from_state[:, :split]).chunk(2, 1)
        n = squash(from_input[:, split:] + r * from_state[:, split:])
        return n + z * (h - n), None
    return (squash if kind == "RNN_TANH" else F.relu)(from_input + from_state), None


class _Stack(nn.RNNBase):
    """The `forward` of the three stacked drop-ins."""

    hard_gates = False

    def flatten_parameters(self) -> None:
        """cuDNN's single buffer has no room for unequal widths."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, widths={widths(self.mode, weights_of(self))[0]}, hard_gates={self.hard_gates}"

    def forward(self, input: Any, hx: Any = None) -> Any:
        states = [None, None] if hx is None else list(hx) if self.mode == "LSTM" else [hx, None]
        packed = isinstance(input, PackedSequence)
        if packed:
            x = input.data
            if input.sorted_indices is not None:
                states = [s if s is None else s.index_select(1, input.sorted_indices) for s in states]
        elif input.dim() == 2:
            x, states = input.unsqueeze(1), [s if s is None else s.unsqueeze(1) for s in states]
        elif input.dim() == 3:
            x = input.transpose(0, 1) if self.batch_first else input
        else:
            raise ValueError(f"{self.mode}: Expected input to be 2D or 3D, got {input.dim()}D instead")
        if x.shape[-1] != self.input_size:  # torch's fused operator does not check
            raise RuntimeError(
                f"input.size(-1) must be equal to input_size. Expected {self.input_size}, got {x.shape[-1]}"
            )

        dropout = self.dropout if self.training else 0.0
        settings = (1 + self.bidirectional, self.hard_gates, dropout, input.batch_sizes if packed else None)
        y, h, c = run_stack(self.mode, x, states[0], states[1], weights_of(self), *settings)

        last = [h] if c is None else [h, c]
        output: Any
        if packed:
            output = PackedSequence(y, input.batch_sizes, input.sorted_indices, input.unsorted_indices)
            if input.unsorted_indices is not None:
                last = [state.index_select(1, input.unsorted_indices) for state in last]
        elif input.dim() == 2:
            output, last = y.squeeze(1), [state.squeeze(1) for state in last]
        else:
            output = y.transpose(0, 1) if self.batch_first else y
        return output, last[0] if c is None else tuple(last)


class _Cell(nn.RNNCellBase):
    """The `forward` of the three cells: a stack of one layer, run for one step."""

    hard_gates = False

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, hard_gates={self.hard_gates}"

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        kind, batched = kind_of(self), input.dim() == 2

        def stacked(t: Tensor) -> Tensor:
            return t.unsqueeze(0) if batched else t.unsqueeze(0).unsqueeze(0)

        states = [None, None] if hx is None else hx if kind == "LSTM" else [hx, None]
        x, (h0, c0) = stacked(input), [t if t is None else stacked(t) for t in states]
        _, h, c = run_stack(kind, x, h0, c0, weights_of(self), 1, self.hard_gates, 0.0, None)
        last = [s.squeeze(0) if batched else s.squeeze(0).squeeze(0) for s in (h, c) if s is not None]
        return last[0] if c is None else tuple(last)


class LSTM(_Stack, nn.LSTM):
    """Stands in for `nn.LSTM`."""


class GRU(_Stack, nn.GRU):
    """Stands in for `nn.GRU`."""


class RNN(_Stack, nn.RNN):
    """Stands in for `nn.RNN`."""


class LSTMCell(_Cell, nn.LSTMCell):
    """Stands in for `nn.LSTMCell`."""


class GRUCell(_Cell, nn.GRUCell):
    """Stands in for `nn.GRUCell`."""


class RNNCell(_Cell, nn.RNNCell):
    """Stands in for `nn.RNNCell`."""


_DROP_INS = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN, nn.LSTMCell: LSTMCell, nn.GRUCell: GRUCell, nn.RNNCell: RNNCell}
RECURRENT: tuple[type[nn.Module], ...] = tuple(_DROP_INS)


def kind_of(layer: Any) -> str:
    """The layer's key in `GATES`."""
    if isinstance(layer, nn.RNNBase):
        return layer.mode
    if isinstance(layer, nn.RNNCell):
        return f"RNN_{layer.nonlinearity.upper()}"
    return "LSTM" if isinstance(layer, nn.LSTMCell) else "GRU"


def weights_of(layer: Any) -> list[Weights]:
    """The weights of each layer and direction of a recurrent module, torch's own or a drop-in."""
    if isinstance(layer, nn.RNNCellBase):
        return [Weights(layer.weight_ih, layer.weight_hh, layer.bias_ih, layer.bias_hh)]
    flat = [getattr(layer, name) for name in layer._flat_weights_names]
    return split_weights(flat, layer.bias, layer.num_layers * (1 + layer.bidirectional))


def has_hard_gates(layer: nn.Module) -> bool:
    return vars(layer).get("hard_gates", False)


def set_hard_gates(layer: nn.Module, hard: bool) -> None:
    """Switch between sigmoid and tanh, and hard sigmoid and hardtanh, in place."""
    vars(layer).pop("hard_gates", None)
    if hard:
        vars(layer)["hard_gates"] = True
    sync_recurrent(layer)


def sync_recurrent(layer: Any) -> None:
    """Read the sizes from the weights, and use the drop-in exactly when torch's own layer will not do."""
    weights = weights_of(layer)
    units, outputs = widths(kind_of(layer), weights)
    layer.input_size, layer.hidden_size = weights[0].ih.shape[1], max(units)
    needed = has_hard_gates(layer) or len(set(units)) > 1 or len(set(outputs)) > 1
    if weights[0].hr is not None:
        layer.proj_size = max(outputs)
        needed = needed or layer.proj_size >= layer.hidden_size
    if needed != bool(variant_of(layer).drop_in):
        drop_in = next(ours for theirs, ours in _DROP_INS.items() if isinstance(layer, theirs))
        vary(layer, drop_in=drop_in if needed else None)
    if isinstance(layer, nn.RNNBase):
        with torch.no_grad():  # a parametrized weight with a graph behind it cannot be deep-copied
            layer._init_flat_weights()
