"""LSTM, GRU and RNN."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from sentei.codegen.index import Index
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.interchange.onnx_in.table import Scope, operator
from sentei.kernels.activations import Activation
from sentei.kernels.cell import GATES, ONNX_GATES, Cell, reorder_gates

Direction = Literal["forward", "reverse", "bidirectional"]

# For each of ONNX's names: sentei's, and the defaults of the alpha and beta that it takes. None has no default.
ACTIVATIONS: dict[str, tuple[str, tuple[float | None, ...]]] = {
    "Sigmoid": ("sigmoid", ()),
    "Tanh": ("tanh", ()),
    "Relu": ("relu", ()),
    "Softsign": ("softsign", ()),
    "Softplus": ("softplus", ()),
    "LeakyRelu": ("leaky_relu", (0.01,)),
    "ThresholdedRelu": ("thresholded_relu", (1.0,)),
    "Elu": ("elu", (1.0,)),
    "HardSigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "Affine": ("affine", (1.0, 0.0)),
    "ScaledTanh": ("scaled_tanh", (None, None)),
}
# The fields of a `Cell` that a node's activations fill, for each direction, and ONNX's defaults for them.
ROLES = {
    "lstm": {"gate": "Sigmoid", "candidate": "Tanh", "output": "Tanh"},
    "gru": {"gate": "Sigmoid", "candidate": "Tanh"},
    "rnn": {"candidate": "Tanh"},
}


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each activation takes the next alpha and beta if it has a use for them."""
    known = {name.lower(): row for name, row in ACTIVATIONS.items()}
    if unknown := [name for name in names if name.lower() not in known]:
        raise UnsupportedError(f"activation {unknown[0]!r}")
    rows = [known[name.lower()] for name in names]
    parameters: list[list[Any]] = [list(defaults) for _, defaults in rows]
    for position, given in enumerate((alphas, betas)):
        users = [i for i, each in enumerate(parameters) if len(each) > position]
        if len(given) > len(users) and any(given[i : i + 1] != [given[turn]] for turn, i in enumerate(users)):
            raise SenteiError(
                f"{list(given)} is more than {list(names)} take, and it is unclear which values are meant"
            )
        for i, value in zip(users, given, strict=False):
            parameters[i][position] = value
    if any(None in each for each in parameters):
        raise SenteiError("ScaledTanh needs an activation_alpha and an activation_beta")
    return [Activation(name, *each) for (name, _), each in zip(rows, parameters, strict=True)]


def _cells(
    kind: str,
    w: np.ndarray,
    r: np.ndarray,
    b: np.ndarray | None,
    direction: str,
    hidden_size: int | None,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    **settings: Any,
) -> list[Cell]:
    count, hidden = 2 if direction == "bidirectional" else 1, r.shape[-1]
    rows = len(GATES[kind]) * hidden
    b = np.zeros((count, 2 * rows), np.float32) if b is None else b
    if (w.shape[:-1], r.shape[:-1], b.shape) != ((count, rows), (count, rows), (count, 2 * rows)):
        raise SenteiError(
            f"weights of {list(w.shape)}, {list(r.shape)} and {list(b.shape)} do not make a {direction} layer"
        )
    if hidden_size not in (None, hidden):
        raise SenteiError(f"hidden_size is {hidden_size}, but the weights have {hidden} units")
    if settings["clip"] is not None and not settings["clip"] > 0:
        raise SenteiError(f"clip is {settings['clip']}, but it must be positive")
    roles = ROLES[kind]
    names = names or [*roles.values()] * count
    if len(names) != len(roles) * count and (kind, len(names)) != ("rnn", 2):  # RNN's default lists two
        raise SenteiError(f"it needs {len(roles) * count} activations, not {len(names)}")
    activations = iter(_activations(names, alphas, betas))
    cells = []
    for i in range(count):
        wx, wh, bx, bh = (
            reorder_gates(each, ONNX_GATES[kind], GATES[kind]) for each in (w[i], r[i], *np.split(b[i], 2))
        )
        fields: dict[str, Any] = settings | {role: next(activations) for role in roles}
        if kind == "gru":  # the reset gate scales the candidate's share of the recurrent bias
            fields["hidden_bias"], bh[2 * hidden :] = bh[2 * hidden :].copy(), 0
        cells.append(Cell(kind, wx, wh, bx + bh, **fields))
    return cells


def _all_whole(scope: Scope, lengths: Value, steps: Index) -> bool:
    """Some exporters give every sequence the input's length, which would cost speed and rule out streaming."""
    while lengths.node.op in ("expand", "reshape") or (lengths.node.op == "cast" and lengths.dtype.itemsize >= 4):
        lengths = lengths.node.inputs[0]
    entries = scope.sizes.entries(lengths)
    return entries is not None and all(entry == steps for entry in entries.flat)


def _run(
    scope: Scope,
    cells: list[Cell],
    x: Value,
    lengths: Value | None,
    states: list[Value | None],
    direction: str,
    layout: int,
) -> tuple[Value, ...]:
    """Y [T, directions, N, H] and the last states [directions, N, H]; with `layout`, N comes first in each."""
    if layout:
        x, states = ops.move_axis(x, 0, 1), [state and ops.move_axis(state, 0, 1) for state in states]
    for state in filter(None, states):
        if state.rank != 3:
            raise SenteiError(f"an initial state must have 3 axes, not {list(state.shape)}")
        x.graph.require_equal(state.shape[0], len(cells), "there must be an initial state for each direction")
    if lengths is not None and _all_whole(scope, lengths, x.shape[0]):
        lengths = None
    results = []
    for i, cell in enumerate(cells):
        initial = [state and ops.select(state, 0, i) for state in states]
        results.append(ops.recurrent(x, cell, *initial, lengths=lengths, reverse=i == 1 or direction == "reverse"))
    y, *last = (composite.stack([each[i] for each in results], 0 if i else 1) for i in range(1 + len(states)))
    return (ops.move_axis(y, 2, 0), *(ops.move_axis(state, 1, 0) for state in last)) if layout else (y, *last)


@operator("LSTM")
def lstm(
    scope: Scope,
    x: Value,
    w: np.ndarray,
    r: np.ndarray,
    b: np.ndarray | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: np.ndarray | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Value, ...]:
    functions = (activations, activation_alpha, activation_beta)
    cells = _cells("lstm", w, r, b, direction, hidden_size, *functions, clip=clip, coupled=bool(input_forget))
    if peepholes is not None and peepholes.any():
        rows = [reorder_gates(each, "iof", "ifo").reshape(3, -1) for each in peepholes]
        cells = [replace(cell, peephole=each) for cell, each in zip(cells, rows, strict=True)]
    return _run(scope, cells, x, lengths, [h, c], direction, layout)


@operator("GRU")
def gru(
    scope: Scope,
    x: Value,
    w: np.ndarray,
    r: np.ndarray,
    b: np.ndarray | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    functions = (activations, activation_alpha, activation_beta)
    cells = _cells("gru", w, r, b, direction, hidden_size, *functions, clip=clip, reset_first=not linear_before_reset)
    return _run(scope, cells, x, lengths, [h], direction, layout)


@operator("RNN")
def rnn(
    scope: Scope,
    x: Value,
    w: np.ndarray,
    r: np.ndarray,
    b: np.ndarray | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Value, ...]:
    cells = _cells("rnn", w, r, b, direction, hidden_size, activations, activation_alpha, activation_beta, clip=clip)
    return _run(scope, cells, x, lengths, [h], direction, layout)
