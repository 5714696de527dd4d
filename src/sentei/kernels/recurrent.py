"""One direction of an LSTM, GRU or plain recurrent layer.

Sequences go in blocks, and each block's steps in chunks, so that working memory does not grow with the input. A chunk's
input products are taken together, which reuses those weights; only the recurrent product is left for each step.

A single sequence of a small layer goes a step at a time instead. Its weights are in the nearest cache anyway, and the
next input product then fills the time that the gates spend waiting for one another.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sentei.codegen.builder import Builder
from sentei.codegen.index import Index, minimum, static
from sentei.codegen.ir import Pointer, Value
from sentei.kernels.activations import Activation, activate
from sentei.kernels.cell import Cell
from sentei.kernels.cell_arithmetic import arithmetic_for
from sentei.kernels.cell_products import Table
from sentei.kernels.loops import Axis, blocks, spans
from sentei.kernels.views import SCALAR, View

Number = Any  # a float Value or a Fixed


@dataclass(frozen=True)
class Ports:
    """What the layer reads and writes. `initial`, `final` and `sequences` have h, then for an LSTM c."""

    x: View  # [T, N, I]
    initial: list[View]  # [N, width]
    lengths: View | None  # [N]
    final: list[View | None]  # [N, width], or None if nothing reads it
    sequences: list[View | None]  # [T, N, width]


def recurrent(b: Builder, cell: Cell, ports: Ports, reverse: bool) -> None:
    steps, batch, _ = ports.x.shape
    weight_bytes = sum(weight.nbytes for weight, _ in cell.matrices.values())
    if b.machine.lanes == 1 and cell.bits is not None:  # integer sums have too few registers for several rows
        _run(b, cell, ports, reverse, 1)
    elif weight_bytes <= b.machine.near_cache and steps != 1:
        for most, suits in ((1, 2 - batch), (b.machine.recurrent_rows, batch - 1)):
            if not isinstance(suits, int) or suits > 0:
                with b.when(suits):
                    _run(b, cell, ports, reverse, most)
    else:
        _run(b, cell, ports, reverse, b.machine.recurrent_rows)


def _run(b: Builder, cell: Cell, ports: Ports, reverse: bool, most: int) -> None:
    """`most` is the number of rows, sequences times steps, that a product may have."""
    steps, batch, features = ports.x.shape
    layer = _LAYERS[cell.kind](b, cell, minimum(batch, most), minimum(steps * batch, most))
    # One sequence can be read where it lies, which saves a small machine the copy and its memory.
    in_place = b.machine.lanes == 1 and batch == 1 and ports.x.strides[2] == 1
    inputs = layer.numbers.table("inputs", minimum(steps * batch, most), static(features))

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
            if in_place:
                pitch = static(ports.x.strides[0])
                inputs = Table("inputs", ports.x.pointer(b, [time(start)]), -pitch if reverse else pitch)
            else:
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

        A value spans several registers, whose long chains of dependent instructions then interleave. GCC would
        take such a value apart lane by lane.
        """
        b, lanes = self.b, self.b.machine.lanes
        with b.loop(self.count, "n") as n:
            live = self.is_live(n)
            with b.when(1 if live is None else live):
                wide = lanes * (1 if b.machine.printed or pitch == lanes else 2)
                for ((start, span),) in spans(b, Axis(0, pitch), lanes=wide):
                    yield n, start, static(span.count)


class _Layer:
    """What the kinds share: the state, the input product and the activations."""

    def __init__(self, b: Builder, cell: Cell, sequences: Index, rows: Index) -> None:
        self.b, self.cell, self.sequences = b, cell, sequences
        self.numbers = arithmetic_for(b, cell)
        self.h = self.numbers.table("h", sequences, cell.width)
        self.states = [self.h]
        self.from_x = self.numbers.matrix("x", "x", cell.gates, rows)
        self.prepare()

    def prepare(self) -> None:
        self.from_h = self.numbers.matrix("h", "h", self.cell.gates, self.sequences)

    def step(self, step: _Step) -> None:
        """Update the state, given the input product and the recurrent one."""
        for n, j, lanes in step.units(self.h.pitch):
            self.store(self.h, n, j, self.squash(self.cell.candidate, self.total(step, n, 0, j, lanes)))

    def load(self, state: Table, n: Index, j: Index, lanes: int) -> Number:
        return self.numbers.load(state.name, state.at(n, j), lanes)

    def store(self, state: Table, n: Index, j: Index, number: Number) -> None:
        self.numbers.store(state.name, state.at(n, j), number)

    def total(self, step: _Step, n: Index, gate: int, j: Index, lanes: int) -> Number:
        return self.from_x.load(step.row + n, gate, j, lanes) + self.from_h.load(n, gate, j, lanes)

    def squash(self, activation: Activation, x: Number) -> Number:
        return activate(self.numbers.apply, activation, self.bounded(x, self.cell.clip))

    def bounded(self, x: Number, limit: float | None) -> Number:
        return x if limit is None else activate(self.numbers.apply, Activation("clip", -limit, limit), x)


class _GRU(_Layer):
    def prepare(self) -> None:
        if not self.cell.reset_first:
            return super().prepare()
        split = 2 * self.cell.hidden
        self.from_h = self.numbers.matrix("h", "h", 2, self.sequences, slice(split))
        self.from_reset = self.numbers.matrix("reset", "h", 1, self.sequences, slice(split, None))
        self.reset = self.numbers.table("reset", self.sequences, self.cell.hidden)

    def step(self, step: _Step) -> None:
        cell, fma = self.cell, self.numbers.fma
        if cell.reset_first:
            for n, j, lanes in step.units(self.h.pitch):
                reset = self.squash(cell.gate, self.total(step, n, 0, j, lanes))
                self.store(self.reset, n, j, reset * self.load(self.h, n, j, lanes))
            self.from_reset.multiply(self.reset, step.count, step.time)
        for n, j, lanes in step.units(self.h.pitch):
            fresh = self.from_x.load(step.row + n, 2, j, lanes)
            if cell.reset_first:
                fresh = fresh + self.from_reset.load(n, 0, j, lanes)
            else:
                reset = self.squash(cell.gate, self.total(step, n, 0, j, lanes))
                fresh = fma(reset, self.from_h.load(n, 2, j, lanes), fresh)
            keep = self.squash(cell.gate, self.total(step, n, 1, j, lanes))
            fresh = self.squash(cell.candidate, fresh)
            self.store(self.h, n, j, fma(keep, self.load(self.h, n, j, lanes) - fresh, fresh))


class _LSTM(_Layer):
    def prepare(self) -> None:
        super().prepare()
        cell, numbers = self.cell, self.numbers
        self.c = numbers.table("c", self.sequences, cell.hidden)
        self.states.append(self.c)
        if cell.projection is not None:
            self.wide = numbers.table("wide", self.sequences, cell.hidden)
            self.projection = numbers.matrix("projection", "wide", 1, self.sequences)
        if cell.peephole is not None and cell.peephole.ndim == 2:
            self.peephole = self.b.table("peephole", np.pad(cell.peephole, [(0, 0), (0, self.c.pitch - cell.hidden)]))
        elif cell.peephole is not None:
            self.from_old = numbers.matrix("old_c", "c", 2, self.sequences, slice(2 * cell.hidden))
            self.from_new = numbers.matrix("new_c", "c", 1, self.sequences, slice(2 * cell.hidden, None))

    def gate(self, step: _Step, n: Index, which: int, j: Index, lanes: int, c: Number) -> Number:
        """Gate i, f or o, by its row among the peepholes."""
        numbers, peephole = self.numbers, self.cell.peephole
        total = self.total(step, n, (0, 1, 3)[which], j, lanes)
        if peephole is not None and peephole.ndim == 2:
            total = numbers.fma(c, numbers.load("peephole", self.peephole + (which * self.c.pitch + j), lanes), total)
        elif peephole is not None:
            total = total + (
                self.from_old.load(n, which, j, lanes) if which < 2 else self.from_new.load(n, 0, j, lanes)
            )
        return self.squash(self.cell.gate, total)

    def step(self, step: _Step) -> None:
        cell = self.cell
        full_peephole = cell.peephole is not None and cell.peephole.ndim == 3
        if full_peephole:
            self.from_old.multiply(self.c, step.count, step.time)
        for n, j, lanes in step.units(self.c.pitch):
            c = self.load(self.c, n, j, lanes)
            admit = self.gate(step, n, 0, j, lanes, c)
            keep = 1.0 - admit if cell.coupled else self.gate(step, n, 1, j, lanes, c)
            fresh = self.squash(cell.candidate, self.total(step, n, 2, j, lanes))
            self.store(self.c, n, j, self.bounded(self.numbers.fma(keep, c, admit * fresh), cell.cell_clip))
        if full_peephole:
            self.from_new.multiply(self.c, step.count, step.time)
        target = self.h if cell.projection is None else self.wide
        for n, j, lanes in step.units(self.c.pitch):
            c = self.load(self.c, n, j, lanes)
            self.store(target, n, j, self.gate(step, n, 2, j, lanes, c) * activate(self.numbers.apply, cell.output, c))
        if cell.projection is not None:
            self.projection.multiply(self.wide, step.count, step.time)
            for n, j, lanes in step.units(self.h.pitch):
                self.store(self.h, n, j, self.projection.load(n, 0, j, lanes))


_LAYERS = {"rnn": _Layer, "gru": _GRU, "lstm": _LSTM}
