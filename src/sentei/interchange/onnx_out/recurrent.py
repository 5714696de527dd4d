"""Recurrent layers as LSTM, GRU and RNN nodes, or as a Scan where those cannot express the cell."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sentei.codegen.index import symbol
from sentei.graph import composite, ops
from sentei.graph.ir import Graph, Node, Value
from sentei.graph.operators import BOOL, FLOAT, INT32
from sentei.graph.rewrite import rewrite
from sentei.interchange.onnx_in.recurrent import ACTIVATIONS, ROLES
from sentei.interchange.onnx_out import layers
from sentei.interchange.onnx_out.writer import Input, Writer
from sentei.kernels.activations import Activation
from sentei.kernels.cell import GATES, ONNX_GATES, Cell, reorder_gates

_NAMES = {ours: (theirs, len(parameters)) for theirs, (ours, parameters) in ACTIVATIONS.items()}


def translate(writer: Writer, node: Node, translate_body: Callable[[Writer], None]) -> dict[Value, str]:
    """The names of the node's outputs."""
    cell, reverse = node.attrs["cell"], node.attrs["reverse"]
    count = 2 if cell.kind == "lstm" else 1
    x, states, (lengths, *_) = node.inputs[0], node.inputs[1 : 1 + count], (*node.inputs[1 + count :], None)
    read = {*writer.graph.outputs.values(), *(value for each in writer.graph.nodes for value in each.inputs)}
    every_c = cell.kind == "lstm" and node.outputs[3] in read
    # With h = P m, an LSTM over m has the recurrent weights wh P. But no m may give a chosen first h.
    projects = cell.projection is None or _is_zero(states[0])
    plain = cell.cell_clip is None and (cell.peephole is None or cell.peephole.ndim == 2)
    if plain and projects and not every_c and all(each.name in _NAMES for each in _activations(cell)):
        names = _native(writer, cell, reverse, x, states, lengths)
    else:
        names = _scan(writer, cell, reverse, x, states, lengths, every_c, translate_body)
    return dict(zip(node.outputs, names, strict=False))


def _is_zero(x: Value) -> bool:
    if x.node.op in ("expand", "reshape", "transpose", "slice"):
        return _is_zero(x.node.inputs[0])
    return x.data is not None and not x.data.any()


def _activations(cell: Cell) -> list[Activation]:
    chosen = [getattr(cell, role) for role in ROLES[cell.kind]]
    return [Activation("affine", 1.0, 0.0) if each.name == "identity" else each for each in chosen]


def _native(
    writer: Writer, cell: Cell, reverse: bool, x: Value, states: tuple[Value, ...], lengths: Value | None
) -> list[str]:
    def stacked(array: np.ndarray) -> np.ndarray:
        return reorder_gates(array, GATES[cell.kind], ONNX_GATES[cell.kind])[None]

    wh, hidden_bias = cell.wh if cell.projection is None else cell.wh @ cell.projection, np.zeros_like(cell.bias)
    if cell.hidden_bias is not None:
        hidden_bias[2 * cell.hidden :] = cell.hidden_bias
    inputs: list[Input] = [x, stacked(cell.wx), stacked(wh), np.hstack([stacked(cell.bias), stacked(hidden_bias)])]
    inputs.append(lengths and writer.cast(lengths, INT32))
    inputs += [None if _is_zero(state) else writer.add("Unsqueeze", state, writer.sizes([0])) for state in states]
    if cell.peephole is not None:
        inputs.append(reorder_gates(cell.peephole, "ifo", "iof").reshape(1, -1))

    attrs: dict[str, Any] = {"hidden_size": cell.hidden, "direction": "reverse" if reverse else None}
    attrs["clip"] = None if cell.clip is None else float(cell.clip)
    attrs["input_forget"] = 1 if cell.coupled else None
    attrs["linear_before_reset"] = int(not cell.reset_first) if cell.kind == "gru" else None
    activations = _activations(cell)
    if (names := [_NAMES[each.name][0] for each in activations]) != list(ROLES[cell.kind].values()):
        attrs["activations"] = names
        attrs["activation_alpha"] = [float(each.alpha) for each in activations if _NAMES[each.name][1] > 0] or None
        attrs["activation_beta"] = [float(each.beta) for each in activations if _NAMES[each.name][1] > 1] or None
    y, *last = writer.add_all(cell.kind.upper(), 1 + len(states), *inputs, **attrs)

    outputs = [writer.add("Squeeze", y, writer.sizes([1]))]
    for name, state in zip(last, states, strict=True):
        outputs.append(writer.add("Squeeze", name, writer.sizes([0])))
        if lengths is not None and not _is_zero(state):  # runtimes give zeros for an empty sequence
            empty = writer.add(
                "Unsqueeze", writer.add("Equal", lengths, np.zeros((), lengths.dtype)), writer.sizes([1])
            )
            outputs[-1] = writer.add("Where", empty, state, outputs[-1])
    if cell.projection is not None:
        outputs[:2] = [writer.add("MatMul", name, cell.projection.T) for name in outputs[:2]]
    return outputs


def _step(cell: Cell, z: Value, h: Value, c: Value | None = None) -> list[Value]:
    """The next states, from z = wx x + bias."""

    def apply(activation: Activation, x: Value) -> Value:
        return ops.activate(x if cell.clip is None else composite.clip(x, -cell.clip, cell.clip), activation)

    def gates(x: Value) -> list[Value]:
        return composite.split(x, 1, [cell.hidden] * cell.gates)

    def peek(x: Value, row: int, state: Value) -> Value:
        if cell.peephole is not None:
            x += state * cell.peephole[row] if cell.peephole.ndim == 2 else ops.linear(state, cell.peephole[row])
        return apply(cell.gate, x)

    if cell.kind == "rnn":
        return [apply(cell.candidate, z + ops.linear(h, cell.wh))]
    if cell.kind == "gru":
        (xr, xz, xn), (wr, wz, wn) = gates(z), np.split(cell.wh, 3)
        reset = apply(cell.gate, xr + ops.linear(h, wr))
        hn = (
            ops.linear(reset * h, wn, cell.hidden_bias)
            if cell.reset_first
            else reset * ops.linear(h, wn, cell.hidden_bias)
        )
        n = apply(cell.candidate, xn + hn)
        return [n + apply(cell.gate, xz + ops.linear(h, wz)) * (h - n)]
    assert c is not None
    i, f, g, o = gates(z + ops.linear(h, cell.wh))
    i = peek(i, 0, c)
    c = (1.0 - i if cell.coupled else peek(f, 1, c)) * c + i * apply(cell.candidate, g)
    c = c if cell.cell_clip is None else composite.clip(c, -cell.cell_clip, cell.cell_clip)
    h = peek(o, 2, c) * ops.activate(c, cell.output)
    return [h if cell.projection is None else ops.linear(h, cell.projection), c]


def _body(cell: Cell, states: tuple[Value, ...], ragged: bool, every_c: bool) -> Graph:
    """(states, z, [live]) -> (states, h, [c]). Past its length, a sequence keeps its state and gives zeros."""
    body, batch = Graph(), states[0].shape[0]
    batch = batch if isinstance(batch, int) else symbol(str(batch) if str(batch).isidentifier() else "rows")
    old = [body.input(name, FLOAT, (batch, state.shape[1])) for name, state in zip("hc", states, strict=False)]
    new = shown = _step(cell, body.input("gates", FLOAT, (batch, len(cell.wx))), *old)
    if ragged:
        live = body.input("live", BOOL, (batch, 1))
        shown = [composite.where(live, state, 0.0) for state in new]
        new = [composite.where(live, after, before) for after, before in zip(new, old, strict=True)]
    body.outputs = dict(zip(("next_h", "next_c"), new, strict=False))
    body.outputs |= dict(zip(("step_h", "step_c")[: 1 + every_c], shown, strict=False))
    return rewrite(body)


def _scan(
    writer: Writer,
    cell: Cell,
    reverse: bool,
    x: Value,
    states: tuple[Value, ...],
    lengths: Value | None,
    every_c: bool,
    translate_body: Callable[[Writer], None],
) -> list[str]:
    scanned = [layers.linear(writer, x, cell.wx, cell.bias)]
    if lengths is not None:
        steps = writer.add("Range", writer.scalar(0), writer.scalar(x.shape[0]), writer.scalar(1))
        steps = writer.add("Unsqueeze", steps, writer.sizes([1, 2]))
        scanned.append(writer.add("Less", steps, writer.add("Unsqueeze", lengths, writer.sizes([1]))))  # [T, N, 1]
    inner = Writer(_body(cell, states, lengths is not None, every_c), writer)
    translate_body(inner)
    outputs = writer.add_all(
        "Scan",
        len(states) + 1 + every_c,
        *states,
        *scanned,
        body=inner.finish(f"{cell.kind} step"),
        num_scan_inputs=len(scanned),
        scan_input_directions=[1] * len(scanned) if reverse else None,
        scan_output_directions=[1] * (1 + every_c) if reverse else None,
    )
    last, (y, *cs) = outputs[: len(states)], outputs[len(states) :]
    return [y, *last, *cs]
