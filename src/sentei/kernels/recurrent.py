"""One direction of an LSTM, GRU or plain recurrent layer.

Sequences go in blocks, and each block's steps in chunks, so that working memory does not grow with the input. A chunk's
input products are taken together, which reuses those weights; only the recurrent product is left for each step.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from sentei.codegen.builder import Builder
from sentei.codegen.index import Index, minimum, round_up, static
from sentei.codegen.ir import Pointer, Value
from sentei.kernels import elementwise
from sentei.kernels.activations import Activation, activate
from sentei.kernels.cell import Cell
from sentei.kernels.exponential import at_least, at_most
from sentei.kernels.loops import Axis, blocks, spans
from sentei.kernels.product import Rows, choose_tile, multiply, pack
from sentei.kernels.views import SCALAR, View


@dataclass(frozen=True)
class Ports:
    """What the layer reads and writes. `initial`, `final` and `sequences` have h, then for an LSTM c."""

    x: View  # [T, N, I]
    initial: list[View]  # [N, width]
    lengths: View | None  # [N]
    final: list[View | None]  # [N, width], or None if nothing reads it
    sequences: list[View | None]  # [T, N, width]


@dataclass(frozen=True)
class Table:
    """Working rows, `pitch` elements apart, each padded to whole vectors."""

    pointer: Pointer
    pitch: int

    def at(self, row: Index, column: Index = 0) -> Pointer:
        return self.pointer + (row * self.pitch + column)


def table(b: Builder, name: str, rows: Index, columns: int) -> Table:
    pitch = static(round_up(columns, b.machine.lanes))
    return Table(b.scratch(name, rows * pitch), pitch)


class Matrix:
    """Weights of [parts * width, depth], and the table that takes their product. Each part starts on a whole vector."""

    def __init__(
        self, b: Builder, name: str, weight: np.ndarray, bias: np.ndarray | None, parts: int, rows: Index
    ) -> None:
        def spread(array: np.ndarray) -> np.ndarray:
            stacked = array.reshape(parts, len(array) // parts, -1)
            padded = np.pad(stacked, [(0, 0), (0, -stacked.shape[1] % b.machine.lanes), (0, 0)])
            return padded.reshape(-1, *array.shape[1:])

        self.b, weight = b, spread(weight)
        tile = choose_tile(b.machine, rows, len(weight))
        self.panels = pack(b, f"{name}_weight", weight, None if bias is None else spread(bias), tile)
        self.result = table(b, f"from_{name}", rows, len(weight))
        self.part = len(weight) // parts
        self.outgrows_cache = 0 < b.machine.near_cache < weight.nbytes

    def multiply(self, source: Table, count: Index, turn: Index = 0) -> None:
        """`turn` counts the calls."""

        def write(line: Index, row: Index, column: Index, _: Index, sums: list[Value]) -> None:
            self.b.store(self.result.at(row, column), sums[0])

        rows = Rows(source.pointer, [(self.panels.depth, 1)], (count, source.pitch))
        multiply(self.b, rows, self.panels, write, flip=turn % 2 if self.outgrows_cache else 0)

    def multiply_zeros(self, count: Index) -> None:
        b, bias, lanes = self.b, self.panels.bias, self.b.machine.lanes
        with b.loop(count, "n") as n, b.loop(self.result.pitch // lanes, "j") as j:
            value = b.constant(0, lanes=lanes) if bias is None else b.load(bias + j * lanes, lanes)
            b.store(self.result.at(n, j * lanes), value)

    def load(self, row: Index, part: int, unit: Index, lanes: int) -> Value:
        return self.b.load(self.result.at(row, part * self.part + unit), lanes)


def recurrent(b: Builder, cell: Cell, ports: Ports, reverse: bool) -> None:
    steps, batch, features = ports.x.shape
    most = b.machine.recurrent_rows
    layer = _LAYERS[cell.kind](b, cell, minimum(batch, most), minimum(steps * batch, most))
    inputs = table(b, "inputs", minimum(steps * batch, most), static(features))

    first_h = ports.initial[0].buffer.data
    from_zeros = first_h is not None and not first_h.any()  # then the first step needs no recurrent product

    def time(step: Index) -> Index:
        return steps - 1 - step if reverse else step

    for first, count in blocks(b, batch, most, "block"):
        for view, state in zip(ports.initial, layer.states, strict=True):
            with b.loop(count, "n") as n:
                _read(b, view, [first + n], state.at(n))
        if from_zeros:
            layer.from_h.multiply_zeros(count)
        for start, length in blocks(b, steps, b.let("chunk_steps", most // count), "chunk"):
            with b.loop(length, "s") as s, b.loop(count, "n") as n:
                _read(b, ports.x, [time(start + s), first + n], inputs.at(s * count + n))
            layer.from_x.multiply(inputs, length * count)
            with b.loop(length, "s") as s:
                step = _Step(b, ports.lengths, first, count, time(start + s), s * count)
                with b.when(start + s if from_zeros else 1):
                    layer.from_h.multiply(layer.h, count, step.time)
                layer.step(step)
                for sequence, state in zip(ports.sequences, layer.states, strict=True):
                    if sequence:
                        with b.loop(count, "n") as n:
                            _write(b, state.at(n), sequence, [step.time, first + n], step.is_live(n))
        for final, state in zip(ports.final, layer.states, strict=True):
            if final:
                with b.loop(count, "n") as n:
                    _write(b, state.at(n), final, [first + n])


def _read(b: Builder, view: View, at: list[Index], row: Pointer) -> None:
    for ((start, span),) in spans(b, Axis(len(at), view.shape[-1])):
        b.store(row + start, b.splat(view.load(b, [*at, start], span), b.machine.lanes))


def _write(b: Builder, row: Pointer, view: View, at: list[Index], live: Value | None = None) -> None:
    for ((start, span),) in spans(b, Axis(len(at), view.shape[-1])):
        value = b.load(row + start, span.lanes)
        view.store(b, [*at, start], span, value if live is None else b.select(live, value, 0))


@dataclass(frozen=True)
class _Step:
    """One time step of a block of sequences."""

    b: Builder
    lengths: View | None
    first: Index
    count: Index
    time: Index
    row: Index  # where its input products start

    def is_live(self, n: Index) -> Value | None:
        if self.lengths is None:
            return None
        length = self.lengths.load(self.b, [self.first + n], SCALAR)
        return self.b.number(self.time, length.dtype) < length

    def units(self, pitch: int) -> Iterator[tuple[Index, Index, int]]:
        """(sequence, first unit, lanes) over the sequences that have not ended.

        A value spans several registers, whose long chains of dependent instructions then interleave.
        """
        b, lanes = self.b, self.b.machine.lanes
        with b.loop(self.count, "n") as n:
            live = self.is_live(n)
            with b.when(1 if live is None else live):
                wide = lanes * (1 if lanes == 1 or pitch == lanes else 2)
                for ((start, span),) in spans(b, Axis(0, pitch), lanes=wide):
                    yield n, start, static(span.count)


class _Layer:
    """What the kinds share: the state, the input product and the activations."""

    def __init__(self, b: Builder, cell: Cell, sequences: Index, rows: Index) -> None:
        self.b, self.cell, self.sequences = b, cell, sequences
        self.h = table(b, "h", sequences, cell.width)
        self.states = [self.h]
        self.from_x = Matrix(b, "x", cell.wx, cell.bias, cell.gates, rows)
        self.prepare()

    def prepare(self) -> None:
        self.from_h = Matrix(self.b, "h", self.cell.wh, None, self.cell.gates, self.sequences)

    def step(self, step: _Step) -> None:
        """Update the state, given the input product and the recurrent one."""
        for n, j, lanes in step.units(self.h.pitch):
            self.b.store(self.h.at(n, j), self.squash(self.cell.candidate, self.total(step, n, 0, j, lanes)))

    def total(self, step: _Step, n: Index, gate: int, j: Index, lanes: int) -> Value:
        return self.from_x.load(step.row + n, gate, j, lanes) + self.from_h.load(n, gate, j, lanes)

    def activate(self, activation: Activation, x: Value) -> Value:
        return activate(partial(elementwise.apply, self.b), activation, x)  # type: ignore[no-any-return]

    def squash(self, activation: Activation, x: Value) -> Value:
        return self.activate(activation, self.bounded(x, self.cell.clip))

    def bounded(self, x: Value, limit: float | None) -> Value:
        return x if limit is None else at_most(self.b, at_least(self.b, x, -limit), limit)


class _GRU(_Layer):
    def prepare(self) -> None:
        b, cell, split = self.b, self.cell, 2 * self.cell.hidden
        if cell.reset_first:
            self.from_h = Matrix(b, "h", cell.wh[:split], None, 2, self.sequences)
            self.from_reset = Matrix(b, "reset", cell.wh[split:], cell.hidden_bias, 1, self.sequences)
            self.reset = table(b, "reset", self.sequences, cell.hidden)
        else:
            bias = None if cell.hidden_bias is None else np.pad(cell.hidden_bias, (split, 0))
            self.from_h = Matrix(b, "h", cell.wh, bias, 3, self.sequences)

    def step(self, step: _Step) -> None:
        b, cell = self.b, self.cell
        if cell.reset_first:
            for n, j, lanes in step.units(self.h.pitch):
                reset = self.squash(cell.gate, self.total(step, n, 0, j, lanes))
                b.store(self.reset.at(n, j), reset * b.load(self.h.at(n, j), lanes))
            self.from_reset.multiply(self.reset, step.count, step.time)
        for n, j, lanes in step.units(self.h.pitch):
            fresh = self.from_x.load(step.row + n, 2, j, lanes)
            if cell.reset_first:
                fresh = fresh + self.from_reset.load(n, 0, j, lanes)
            else:
                reset = self.squash(cell.gate, self.total(step, n, 0, j, lanes))
                fresh = b.fma(reset, self.from_h.load(n, 2, j, lanes), fresh)
            keep = self.squash(cell.gate, self.total(step, n, 1, j, lanes))
            fresh = self.squash(cell.candidate, fresh)
            b.store(self.h.at(n, j), b.fma(keep, b.load(self.h.at(n, j), lanes) - fresh, fresh))


class _LSTM(_Layer):
    def prepare(self) -> None:
        super().prepare()
        b, cell = self.b, self.cell
        self.c = table(b, "c", self.sequences, cell.hidden)
        self.states.append(self.c)
        if cell.projection is not None:
            self.wide = table(b, "wide", self.sequences, cell.hidden)
            self.projection = Matrix(b, "projection", cell.projection, None, 1, self.sequences)
        if cell.peephole is not None and cell.peephole.ndim == 2:
            self.peephole = b.table("peephole", np.pad(cell.peephole, [(0, 0), (0, self.c.pitch - cell.hidden)]))
        elif cell.peephole is not None:
            self.from_old = Matrix(b, "old_c", np.concatenate(cell.peephole[:2]), None, 2, self.sequences)
            self.from_new = Matrix(b, "new_c", cell.peephole[2], None, 1, self.sequences)

    def gate(self, step: _Step, n: Index, which: int, j: Index, c: Value) -> Value:
        """Gate i, f or o, by its row among the peepholes."""
        b, peephole = self.b, self.cell.peephole
        total = self.total(step, n, (0, 1, 3)[which], j, c.lanes)
        if peephole is not None and peephole.ndim == 2:
            total = b.fma(c, b.load(self.peephole + (which * self.c.pitch + j), c.lanes), total)
        elif peephole is not None:
            total = total + (
                self.from_old.load(n, which, j, c.lanes) if which < 2 else self.from_new.load(n, 0, j, c.lanes)
            )
        return self.squash(self.cell.gate, total)

    def step(self, step: _Step) -> None:
        b, cell = self.b, self.cell
        full_peephole = cell.peephole is not None and cell.peephole.ndim == 3
        if full_peephole:
            self.from_old.multiply(self.c, step.count, step.time)
        for n, j, lanes in step.units(self.c.pitch):
            c = b.load(self.c.at(n, j), lanes)
            admit = self.gate(step, n, 0, j, c)
            keep = 1.0 - admit if cell.coupled else self.gate(step, n, 1, j, c)
            fresh = self.squash(cell.candidate, self.total(step, n, 2, j, lanes))
            b.store(self.c.at(n, j), self.bounded(b.fma(keep, c, admit * fresh), cell.cell_clip))
        if full_peephole:
            self.from_new.multiply(self.c, step.count, step.time)
        target = self.h if cell.projection is None else self.wide
        for n, j, lanes in step.units(self.c.pitch):
            c = b.load(self.c.at(n, j), lanes)
            b.store(target.at(n, j), self.gate(step, n, 2, j, c) * self.activate(cell.output, c))
        if cell.projection is not None:
            self.projection.multiply(self.wide, step.count, step.time)
            for n, j, lanes in step.units(self.h.pitch):
                b.store(self.h.at(n, j), self.projection.load(n, 0, j, lanes))


_LAYERS = {"rnn": _Layer, "gru": _GRU, "lstm": _LSTM}
