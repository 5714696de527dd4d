"""What the longer primitives mean, in plain NumPy. Constant folding and calibration use these."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sentei.errors import SenteiError
from sentei.graph import integer_reference
from sentei.kernels.activations import Activation, activate
from sentei.kernels.cell import Cell
from sentei.kernels.identity import identity


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def check(x: np.ndarray, ok: np.ndarray, message: str) -> np.ndarray:
    if not np.all(ok):
        raise SenteiError(message)
    return np.broadcast_arrays(x, ok)[0]


def pad(x: np.ndarray, before: Sequence[int], after: Sequence[int], fill: float) -> np.ndarray:
    return np.pad(x, list(zip(before, after, strict=True)), constant_values=fill)


def reduce(x: np.ndarray, kind: str, axes: tuple[int, ...]) -> np.ndarray:
    return np.asarray(getattr(np, kind)(x, axes, keepdims=True, initial=identity(kind, x.dtype)), x.dtype)


def scatter(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, axis: int, kind: str) -> np.ndarray:
    shape = np.broadcast_shapes((*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape, updates.shape)
    y = np.broadcast_to(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :])).copy()
    places: list[np.ndarray] = list(np.indices(shape, sparse=True))
    places[axis] = np.broadcast_to(indices.clip(0, x.shape[axis] - 1), shape)
    if kind == "set":
        y[tuple(places)] = updates
    else:
        {"sum": np.add, "max": np.maximum, "min": np.minimum}[kind].at(y, tuple(places), updates)
    return y


def top(x: np.ndarray, count: int, largest: bool) -> np.ndarray:
    if largest:  # the reverse of the order of the reversed row, which keeps equals as they were
        return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :count]
    return np.argsort(x, kind="stable")[..., :count]


def linear(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    # Integer sums are exact in float64, where NumPy multiplies far faster.
    y = x @ weight.T if x.dtype.kind == "f" else (x.astype(np.float64) @ weight.T).astype(np.int64).astype(np.int32)
    return np.asarray(y if bias is None else y + bias)


def windows_of(x: np.ndarray, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> np.ndarray:
    """[N, C, ...] as [N, C, *positions, *kernel]."""
    spans = tuple(d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True))
    view = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    return view[tuple(slice(None, None, step) for step in (1, 1, *stride, *dilation))]


def conv(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, groups: int, **window: Any) -> np.ndarray:
    windows = np.moveaxis(windows_of(x, weight.shape[2:], **window), 1, x.ndim - 1)  # [N, *positions, C, *kernel]
    rows = windows.reshape(*windows.shape[: x.ndim - 1], groups, weight[0].size)
    parts = [linear(rows[..., g, :], w.reshape(len(w), -1), None) for g, w in enumerate(np.split(weight, groups))]
    y = np.concatenate(parts, -1)
    return np.moveaxis(y if bias is None else y + bias, -1, 1)


def pool(x: np.ndarray, kind: str, **window: Any) -> np.ndarray:
    windows = windows_of(x, **window)
    return reduce(windows, kind, tuple(range(x.ndim, windows.ndim))).reshape(windows.shape[: x.ndim])


def _activate(activation: Activation, x: np.ndarray, clip: float | None = None) -> np.ndarray:
    from sentei.graph.operators import compute  # that table refers to this module

    x = x if clip is None else np.clip(x, -clip, clip)
    return np.asarray(activate(lambda op, *operands: compute(op, operands, {})[0], activation, x), np.float32)


def recurrent_step(cell: Cell, x: np.ndarray, h: np.ndarray, c: np.ndarray | None = None) -> list[np.ndarray]:
    """The next [h], or [h, c], from x [N, I]."""

    def gate(z: np.ndarray) -> np.ndarray:
        return _activate(cell.gate, z, cell.clip)

    def peek(row: int, state: np.ndarray) -> Any:
        if cell.peephole is None:
            return 0
        return state * cell.peephole[row] if cell.peephole.ndim == 2 else state @ cell.peephole[row].T

    from_x, from_h = x @ cell.wx.T + cell.bias, h @ cell.wh.T
    if cell.kind == "rnn":
        return [_activate(cell.candidate, from_x + from_h, cell.clip)]
    if cell.kind == "gru":
        (xr, xz, xn), (hr, hz, hn) = np.split(from_x, 3, 1), np.split(from_h, 3, 1)
        r, bias = gate(xr + hr), 0 if cell.hidden_bias is None else cell.hidden_bias
        hn = (r * h) @ cell.wh[2 * cell.hidden :].T + bias if cell.reset_first else r * (hn + bias)
        n = _activate(cell.candidate, xn + hn, cell.clip)
        return [n + gate(xz + hz) * (h - n)]
    assert c is not None
    i, f, g, o = np.split(from_x + from_h, 4, 1)
    i = gate(i + peek(0, c))
    c = (1 - i if cell.coupled else gate(f + peek(1, c))) * c + i * _activate(cell.candidate, g, cell.clip)
    c = np.asarray(c if cell.cell_clip is None else np.clip(c, -cell.cell_clip, cell.cell_clip))
    h = gate(o + peek(2, c)) * _activate(cell.output, c)
    return [h if cell.projection is None else h @ cell.projection.T, c]


def recurrent(x: np.ndarray, *rest: np.ndarray, cell: Cell, reverse: bool) -> tuple[np.ndarray, ...]:
    """Past its length, a sequence keeps its state and gives zeros."""
    count = 2 if cell.kind == "lstm" else 1
    states = list(rest[:count])
    lengths = rest[count] if len(rest) > count else np.full(x.shape[1], len(x))
    sequences = [np.zeros((len(x), *state.shape), state.dtype) for state in states]
    step = recurrent_step if cell.bits is None else integer_reference.recurrent_step
    for t in range(len(x))[:: -1 if reverse else 1]:
        live = (t < lengths)[:, None]
        for i, state in enumerate(step(cell, x[t], *states)):
            states[i] = np.where(live, state, states[i])
            sequences[i][t] = np.where(live, state, 0)
    return sequences[0], *states, *sequences[1:]
