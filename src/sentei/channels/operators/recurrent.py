"""LSTM, GRU and plain RNN layers and cells.

A unit is its rows in every gate, its column of the recurrent weights and its readers' columns. It is proved dead only
when it stays at zero, since any other value would take some steps to settle.
"""

import math

import numpy as np
from torch import Tensor

from sentei.channels.operators.layers import connect, output_constants, read_through
from sentei.channels.operators.table import rule
from sentei.channels.recurrent import GATES, Weights, split_weights
from sentei.channels.shadows import Axis, Call, NoRuleError

CANDIDATE_GATE = {"LSTM": 2, "GRU": 2, "RNN_TANH": 0, "RNN_RELU": 0}  # the gate that brings in new values


def _direction(
    call: Call, name: str, kind: str, source: Axis | None, weights: Weights, steps: int, at_rest: np.ndarray
) -> tuple[Axis, Axis]:
    """Couple one direction of one layer, and return its outputs and its units. `at_rest`: the units that start at 0."""
    width = len(weights.hh) // GATES[kind]
    rows = call.axes(weights.hh)[0]
    units = call.fixed(width) if rows is None else Axis.of(rows.labels[:width])
    tiled = units.take(np.tile(np.arange(width), GATES[kind]))
    for tensor in weights[:4]:
        if tensor is not None:
            call.join([tiled, call.axes(tensor)[0]])
    connect(call, source, weights.ih, 1, steps)
    read_through(call, source, weights.ih, weights.ih[None, :, :, None], weights.bias_ih)

    candidate = slice(CANDIDATE_GATE[kind] * width, (CANDIDATE_GATE[kind] + 1) * width)
    from_input = output_constants(call, source, weights.ih, weights.ih[None, :, :, None], weights.bias_ih)[candidate]
    from_state = output_constants(call, None, weights.hh, weights.hh[None, :, :, None], weights.bias_hh)[candidate]
    if kind == "RNN_RELU":
        silent = from_input + from_state <= 0
    else:
        silent = (np.abs(from_input) <= call.shadows.test.threshold) & (
            np.abs(from_state) <= call.shadows.test.threshold
        )
    outputs = units = Axis(units.labels, np.where(silent & at_rest, 0.0, np.nan))
    call.writes(name, units.labels)
    if weights.hr is not None:
        blocks = weights.hr[None, :, :, None]
        labels = connect(call, units, weights.hr, 1, steps)
        read_through(call, units, weights.hr, blocks, None)
        labels = call.fixed(len(weights.hr)).labels if labels is None else labels
        outputs = Axis(labels, output_constants(call, units, weights.hr, blocks, None))
        call.writes(f"{name} projection", labels)
    return outputs, units


def _recur(call: Call, outputs: Axis, initial: np.ndarray, weights: Weights, steps: int) -> None:
    """The recurrent weights read the initial state, and then the layer's own outputs."""
    state = Axis(outputs.labels, np.where((outputs.values == 0) & (initial == 0), 0.0, np.nan))
    connect(call, state, weights.hh, 1, steps)
    read_through(call, state, weights.hh, weights.hh[None, :, :, None], None, uniform=False)


def _initial_values(call: Call, state: Tensor | None, row: int, width: int) -> np.ndarray:
    if state is None:
        return np.zeros(width)
    shadow = call.shadow(state)
    axis = shadow.axes[-1] if shadow.rows is None else shadow.rows[row]
    return np.full(width, shadow.fill) if axis is None else axis.values[:width]


def _couple_initial(call: Call, state: Tensor | None, rows: list[Axis]) -> None:
    """Couple an initial state [layers × directions, batch, width] to the layers' units."""
    if state is None:
        return
    shadow = call.shadow(state)
    *leading, last = shadow.axes
    for axis in leading:
        call.pin(axis)
    if shadow.rows is not None:
        for pair in zip(shadow.rows, rows, strict=True):
            call.join(pair)
    elif len(rows) > 1 and last and id(last.labels) in call.record.made and (last.values == last.values[0]).all():
        # One number throughout suits layers of any widths, as long as the state is as wide as the widest.
        for earlier, others in call.record.widest:
            if earlier is last.labels:
                for index in range(max(len(rows), len(others))):
                    call.labels.join(rows[index % len(rows)].labels, others[index % len(others)])
        call.record.widest.append((last.labels, [row.labels for row in rows]))
    elif all(len(row.labels) == state.shape[-1] for row in rows):
        call.join([*rows, last])
    else:
        raise NoRuleError


def _stack(
    call: Call, kind: str, x: Tensor, initial: list[Tensor | None], weights: list[Weights], directions: int
) -> tuple[Axis | None, list[list[Axis]]]:
    """Couple every layer. Return the last one's outputs, and the rows of the final h and c."""
    *positions, source = call.axes(x)
    for axis in positions:
        call.pin(axis)
    steps, (h0, c0) = math.prod(x.shape[:-1]), initial
    hs: list[Axis] = []
    cs: list[Axis] = []
    for row, part in enumerate(weights):
        layer, reverse = divmod(row, directions)
        name = call.path or type(call.module).__name__
        name += f" layer {layer}" * (len(weights) > directions) + " reverse" * reverse
        at_rest = _initial_values(call, c0 if kind == "LSTM" else h0, row, len(part.hh) // GATES[kind]) == 0
        outputs, units = _direction(call, name, kind, source, part, steps, at_rest)
        _recur(call, outputs, _initial_values(call, h0, row, len(outputs.labels)), part, steps)
        hs.append(outputs)
        cs.append(units)
        if reverse == directions - 1:
            last = hs[-directions:]
            source = Axis(np.concatenate([h.labels for h in last]), np.concatenate([h.values for h in last]))
    _couple_initial(call, h0, hs)
    _couple_initial(call, c0, cs)
    return source, [hs, cs]


def _put_results(call: Call, source: Axis | None, states: list[list[Axis]]) -> None:
    output, *finals = call.result
    call.put(output, [*[None] * (output.dim() - 1), source])
    for final, rows in zip(finals, states, strict=False):
        if final is not None and len(rows) == 1:
            call.put(final, [None, None, rows[0]])
        elif final is not None:
            call.put(final, [None, None, None], rows=tuple(rows))


@rule("lstm gru rnn_tanh rnn_relu")
def fused(call: Call) -> None:
    packed = isinstance(call.args[3], list | tuple)  # batch sizes then come second
    state, flat, has_bias, layers, _, _, bidirectional = call.args[1 + packed : 8 + packed]
    weights = split_weights(flat, has_bias, layers * (1 + bidirectional))
    initial = list(state) if call.name == "lstm" else [state, None]
    _put_results(call, *_stack(call, call.name.upper(), call.input, initial, weights, 1 + bidirectional))


@rule("run_stack")
def drop_in(call: Call) -> None:
    kind, x, h0, c0, weights, directions = call.args[:6]
    _put_results(call, *_stack(call, kind, x, [h0, c0], weights, directions))


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def cell(call: Call) -> None:
    kind = call.name.removesuffix("_cell").upper()
    x, state, *weights = call.args
    initial = list(state) if kind == "LSTM" else [state, None]
    outputs, _ = _stack(call, kind, x, initial, [Weights(*weights)], 1)
    for result in call.result if kind == "LSTM" else [call.result]:
        call.put(result, [None, outputs])
