"""Subscripts, gathers and scatters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sentei.channels.changes import Change
from sentei.channels.operators.table import rule
from sentei.channels.record import Count
from sentei.channels.shadows import Axes, Axis, Call, NoRuleError, unknown, zeros_only


@dataclass(frozen=True)
class Window:
    """A slice of an axis that can shrink."""

    entry: int  # its place in the subscript
    dim: int
    labels: np.ndarray  # of the whole axis
    start: int
    stop: int


def _entries(index: Any) -> list[Any]:
    entries = list(index) if isinstance(index, tuple) else [index]
    return [torch.as_tensor(entry) if isinstance(entry, list | np.ndarray | range) else entry for entry in entries]


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dim() > 0


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, bool):
        raise NoRuleError
    if entry is None or entry is Ellipsis:
        return 0
    return entry.dim() if isinstance(entry, Tensor) and entry.dtype == torch.bool else 1


def _subscript(call: Call, source: Axes, rank: int) -> tuple[Axes, list[Window]]:
    """The `rank` axes that the call's subscript picks out of `source`."""
    entries = _entries(call.args[1])
    for tensor in call.tensors:
        if any(tensor is entry for entry in entries):
            for axis in call.axes(tensor):
                call.pin(axis)
    if not any(entry is Ellipsis for entry in entries):
        entries.append(Ellipsis)
    axes: Axes = []
    windows, gathered_at, dim = [], set(), 0
    for place, entry in enumerate(entries):
        taken = len(source) - sum(map(_axes_taken, entries)) if entry is Ellipsis else _axes_taken(entry)
        if entry is None:
            axes.append(None)
        elif entry is Ellipsis:
            axes += source[dim : dim + taken]
        elif isinstance(entry, slice):
            axis = source[dim]
            axes.append(axis and _sliced(call, axis, entry))
            if axis is not None and entry.step in (None, 1):
                windows.append(Window(place, dim, axis.labels, *entry.indices(len(axis.labels))[:2]))
        else:
            for axis in source[dim : dim + taken]:
                call.pin(axis)
            if _is_array(entry):
                gathered_at.add(len(axes))
        dim += taken
    at = gathered_at.pop() if len(gathered_at) == 1 else 0  # arrays that are not neighbours put their axes first
    axes[at:at] = [None] * (rank - len(axes))
    return axes, windows


def _sliced(call: Call, axis: Axis, entry: slice) -> Axis:
    length = len(axis.labels)
    start, stop, step = entry.indices(length)
    if step > 1 and length % step == 0 and start < step and entry.stop is None:
        call.labels.join_along(axis.labels.reshape(-1, step), 1)  # as in x[..., 0::2] and x[..., 1::2]
    elif step > 1:
        call.pin(axis)
    return axis if (start, stop, step) == (0, length, 1) else axis.take(slice(start, stop, step))


def _expect_windows(call: Call, windows: list[Window]) -> None:
    def repair(args: tuple[Any, ...], kwargs: dict[str, Any], count: Count) -> Change | None:
        given, entries = _entries(args[1]), {}
        for window in windows:
            length = args[0].shape[window.dim]
            entry = given[window.entry] if window.entry < len(given) else slice(None)
            wanted = count(window.labels[: window.start]), count(window.labels[: window.stop])
            changed = not length == count(window.labels) == len(window.labels)
            if changed and entry.indices(length)[:2] != wanted:
                entries[window.entry] = slice(*wanted)
        return Change(entries=entries) if entries else None

    if windows:
        call.step.repair = repair


@rule("getitem")
def get_item(call: Call) -> None:
    x, entries = call.input, _entries(call.args[1])
    shadow = call.shadow(x)
    if shadow.rows is not None and isinstance(entries[0], int):
        axes, windows = _state_row(call, shadow.rows[entries[0]], entries)
    elif shadow.rows is not None and isinstance(entries[0], slice) and (rows := shadow.rows[entries[0]]):
        axes, windows = _state_row(call, call.agree(rows) or rows[0], entries)
    else:
        axes, windows = _subscript(call, call.axes(x), call.result.dim())
    _expect_windows(call, windows)
    call.put(call.result, axes, fill=shadow.fill)


def _state_row(call: Call, row: Axis, entries: list[Any]) -> tuple[Axes, list[Window]]:
    """One layer of a stacked recurrent state. If the cut leaves it narrower than another, its padding is sliced off."""
    x = call.input
    source = [*call.shadow(x).axes[:-1], row]
    axes, windows = _subscript(call, source, call.result.dim())
    if not any(window.dim == x.dim() - 1 for window in windows):
        taken = sum(map(_axes_taken, entries))
        if taken == x.dim() or (entries[-1] is not Ellipsis and any(entry is Ellipsis for entry in entries)):
            raise NoRuleError
        skipped = 0 if entries[-1] is Ellipsis else x.dim() - 1 - taken
        windows.append(Window(len(entries) + skipped, x.dim() - 1, row.labels, 0, len(row.labels)))
    return axes, windows


@rule("setitem")
def set_item(call: Call) -> None:
    target, index, value = call.args
    before, shape = call.axes(target), target[index].shape
    axes, windows = _subscript(call, before, len(shape))
    _expect_windows(call, windows)
    written: dict[int, Axis | None] = {}
    if isinstance(value, Tensor):
        for back, axis in enumerate(reversed(call.axes(value)), 1):
            if value.shape[-back] > 1:
                written[id(axes[-back])] = call.agree([axes[-back], axis])
    elif value == 0:
        written = {id(axis): zeros_only(axis) for axis in before}
    call.put(target, [axis and written.get(id(axis), unknown(axis)) for axis in before])


@rule("index_select")
def index_select(call: Call) -> None:
    x, dim = call.input, call.arg(1, "dim")
    shadow = call.shadow(x)
    rows = shadow.rows if dim % x.dim() not in (0, x.dim() - 1) else None
    axes = call.axes(x) if rows is None else list(shadow.axes)
    for axis in (axes[dim], *call.axes(call.arg(2, "index"))):
        call.pin(axis)
    axes[dim] = None
    call.put(call.result, axes, rows=rows)


@rule("gather take_along_dim")
def gather(call: Call) -> None:
    x = call.input
    dim, index = (call.arg(1, "dim"), call.arg(2, "index"))
    if call.name == "take_along_dim":
        index, dim = call.arg(1, "indices"), call.arg(2, "dim")
    axes = call.axes(x)
    for other, picks in enumerate(call.axes(index)):
        if other != dim % x.dim() and index.shape[other] == x.shape[other]:
            call.join([axes[other], picks])
        elif other == dim % x.dim() or call.result.shape[other] != x.shape[other]:
            call.pin(axes[other])
            call.pin(picks)
            axes[other] = None
    call.put(call.result, axes)


@rule("index_add index_copy index_reduce scatter scatter_add scatter_reduce")
def scatter(call: Call) -> None:
    """Rows of a source go into a target, as in a graph network. Zeros into zeros stay zero."""
    target, dim, index = call.input, call.arg(1, "dim") % call.input.dim(), call.arg(2, "index")
    source = call.arg(3, "source" if call.name.startswith("index") else "src")
    if not isinstance(source, Tensor):
        raise NoRuleError
    picks = call.axes(index) if call.name.startswith("scatter") else []
    for axis in picks[dim : dim + 1] or call.axes(index):
        call.pin(axis)
    axes: Axes = []
    for other, pair in enumerate(zip(call.axes(target), call.axes(source), strict=True)):
        if other == dim:
            call.pin(pair[0])
            call.pin(pair[1])
            axes.append(None)
        else:
            call.join([*pair, *picks[other : other + 1]])
            axes.append(zeros_only(call.agree(pair)))
    call.put(call.result, axes)
