"""Sequences that arrive a chunk at a time, and the state that joins one chunk to the next.

Every sequence in a stream has one entry for each step of the chunk. Where a layer has shortened it or lowered its rate,
some entries are not real: `first` and `period` say which are.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

from sentei.codegen import index
from sentei.codegen.index import Index
from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.composite import where
from sentei.graph.ir import Graph, Value
from sentei.graph.operators import INT64, Shape
from sentei.graph.ops import apply


class State(NamedTuple):
    """An extra input, which starts as zeros, and the extra output that is its value for the next call."""

    name: str
    next_name: str


@dataclass(frozen=True)
class Timed:
    """The part of a sequence that belongs to the current chunk. Its position p is known at step first + p period."""

    value: Value
    axis: int
    length: Index  # of the whole sequence
    first: int = 0  # negative where padding comes before the first step
    period: int = 1
    fill: float = 0  # that padding
    late: str = ""  # the layer that made `first` positive
    merged: tuple[Index, Index] = (1, 1)  # the sizes that a reshape has joined to the axis, outside and inside


def resized(shape: Shape, axis: int, size: Index) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _factors(size: Index) -> list[Index]:
    """An axis as axes that an input may have: 4 batch becomes [batch, 4]."""
    if isinstance(size, int):
        return [size]
    (monomial, coefficient), *others = size.terms.items()
    if others or any(atom.args for atom in monomial):
        raise UnsupportedError(f"the model cannot be streamed: its state would have an axis of size {size}")
    return [*(index.symbol(atom.text) for atom in monomial), *[coefficient] * (coefficient != 1)]


def _along(steps: Value, like: Timed) -> Value:
    return ops.reshape(steps, (-1,) + (1,) * (like.value.rank - 1 - like.axis))


class Clock:
    """Builds the state of a stream's graph. `size` is the number of steps in a chunk."""

    def __init__(self, graph: Graph, size: Index, taken: set[str]) -> None:
        self.graph, self.size, self._taken = graph, size, taken
        self.updates: dict[State, Value] = {}
        self._elapsed: Value | None = None

    def state(self, role: str, dtype: Any, shape: Shape) -> tuple[State, Value]:
        """A new input. The caller puts its next value into `updates`."""
        stem = name = re.sub(r"\W+", "_", role, flags=re.ASCII).strip("_")
        count = 1
        while {name, f"next_{name}"} & self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken |= {name, f"next_{name}"}
        value = self.graph.input(name, dtype, tuple(factor for size in shape for factor in _factors(size)))
        return State(name, f"next_{name}"), ops.reshape(value, shape)

    def remembered(self, role: str, initial: Value) -> tuple[State, Value]:
        """A state of the current layer that reads as `initial` until the first step has been taken."""
        state, value = self.state(f"{self.graph.layer}_{role}", initial.dtype, initial.shape)
        if composite.uniform(initial) == 0:
            return state, value
        return state, where(apply("equal", self.elapsed(), 0), initial, value)

    def elapsed(self) -> Value:
        """The number of steps before this chunk, as a scalar."""
        if self._elapsed is None:
            state, count = self.state("steps", INT64, (1,))
            self.updates[state] = count + self.size
            self._elapsed = ops.reshape(count, ())
        return self._elapsed

    def times(self) -> Value:
        """[size]: the number of each step of this chunk."""
        return ops.iota(self.graph, self.size) + self.elapsed()

    def so_far(self, size: Index, time: str) -> Value:
        """A size of the whole-sequence graph, for a sequence that ends with this chunk."""

        def atom(each: index.Atom) -> Value:
            if each.args:
                return apply(each.op, *(self.so_far(argument, time) for argument in each.args))
            return self.elapsed() + self.size if each.text == time else self.graph.lift(index.symbol(each.text), INT64)

        total = self.graph.lift(0, INT64)
        for monomial, coefficient in index.terms(size).items():
            total += reduce(Value.__mul__, map(atom, monomial), self.graph.lift(coefficient, INT64))
        return total

    def with_past(self, x: Timed, count: int, every: int = 1) -> Value:
        """The chunk, with the `count` steps before it in front, or only one in `every` of them."""
        if count == 0:
            return x.value
        # Kernels keep channels innermost. State in the same order moves along by one plain copy.
        channels = 1 if x.axis > 1 else -1
        new = ops.move_axis(x.value, channels, -1)
        axis = x.axis - (x.axis > 1)
        initial = ops.full(self.graph, resized(new.shape, axis, count), x.fill if x.first < 0 else 0, new.dtype)
        state, past = self.remembered("past", initial)
        joined = ops.concat([ops.narrow(past, axis, 0, count // every, every), new], axis)
        if self.size == 1:
            self.updates[state] = ops.concat([ops.narrow(past, axis, 1, count - 1), new], axis)
        else:
            self.updates[state] = ops.narrow(joined, axis, self.size, count)
        return ops.move_axis(joined, -1, channels)

    def delayed(self, x: Timed, first: int) -> Timed:
        """The same sequence, starting no earlier than step `first`."""
        if x.first >= first:
            return x
        return replace(x, value=ops.narrow(self.with_past(x, first - x.first), x.axis, 0, self.size), first=first)

    def only_real(self, x: Timed, fill: float) -> Value:
        """The chunk with `fill` in every entry that is not real."""
        if x.first <= 0 and x.period == 1:
            return x.value
        since = self.times() - x.first
        real = apply("and", apply("less_equal", 0, since), apply("equal", composite.fmod(since, x.period), 0))
        return where(_along(real, x), x.value, fill)

    def real_entries(self, x: Timed) -> tuple[Value, Value]:
        """Where this chunk's first real entry is, and how many it has."""
        wait = x.first - self.elapsed()
        start = where(apply("less", wait, 0), composite.remainder(wait, x.period), wait)
        return start, apply("max", (self.size + x.period - 1 - start) / x.period, 0)

    def take(self, x: Value, axis: int, positions: Value) -> Value:
        """Entries by position. Those that are out of range are not real, and so may be anything."""
        if x.shape[axis] == 1 == self.size:
            return x
        return self.graph.add("gather", x, composite.clip(positions, 0, x.shape[axis] - 1), axis=axis)
