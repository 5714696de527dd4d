"""Strided views of buffers. Transposing, slicing, broadcasting and sliding a window only change the view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sentei.codegen.builder import Builder
from sentei.codegen.index import Index, exact_quotient, product, typical
from sentei.codegen.ir import Buffer, Pointer, Value

Coordinates = Sequence[Index]


class Span(NamedTuple):
    """`count` neighbours along an axis, held in a vector of `lanes`."""

    axis: int
    count: Index  # type: ignore[assignment]
    lanes: int


SCALAR = Span(-1, 1, 1)


@dataclass(frozen=True)
class View:
    """Offset and strides count elements. An axis of size 1 has stride 0, so it broadcasts as it is."""

    buffer: Buffer
    offset: Index
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    shift: Index = 0  # a further offset, which may depend on the kernel's loops

    def __post_init__(self) -> None:
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", strides)

    @staticmethod
    def dense(buffer: Buffer, shape: Sequence[Index], order: Sequence[int] | None = None) -> View:
        """All of a buffer, with the axes laid out in `order`, outermost first."""
        strides: list[Index] = [0] * len(shape)
        stride: Index = 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], stride = stride, stride * shape[axis]
        return View(buffer, 0, tuple(shape), tuple(strides))

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost. Those that do not advance come first."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(typical(self.strides[axis]) or 1 << 200))

    def transposed(self, order: Sequence[int]) -> View:
        return replace(self, shape=tuple(self.shape[a] for a in order), strides=tuple(self.strides[a] for a in order))

    def expanded(self, shape: Sequence[Index]) -> View:
        """Broadcast as NumPy does."""
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def sliced(self, axis: int, start: Index, size: Index, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step
        return replace(
            self, offset=self.offset + start * self.strides[axis], shape=tuple(shape), strides=tuple(strides)
        )

    def rows(self, at: Coordinates, count: Index) -> View:
        """`count` rows of one matrix, from the row `at`, which gives every coordinate but the last."""
        shape = (*[1] * (len(at) - 1), count, self.shape[-1])
        return replace(self, shape=shape, shift=self._distance(at))

    def reshaped(self, shape: Sequence[Index]) -> View | None:
        """The same elements in the same row-major order, if strides can express that."""
        runs = merge_runs(list(zip(self.shape, self.strides, strict=True)))
        strides: list[Index] = []
        for size in reversed(shape):
            if size == 1 or not runs:
                strides.append(0)
                continue
            length, stride = runs.pop()
            rest = exact_quotient(length, size)
            if rest is None:
                if runs:
                    return None
                rest = length // size if size != 0 else 0  # the graph has required the totals to agree
            if rest != 1:
                runs.append((rest, stride * size))
            strides.append(stride)
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def windows(
        self, positions: Coordinates, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
    ) -> View:
        """[N, C, ...] as [N, C, *positions, *kernel]."""
        steps = [base * factor for base, factor in zip(self.strides[2:] * 2, (*stride, *dilation), strict=True)]
        return replace(self, shape=(*self.shape[:2], *positions, *kernel), strides=(*self.strides[:2], *steps))

    def pointer(self, b: Builder, at: Coordinates = (), name: str | None = None) -> Pointer:
        """The element at `at`; missing coordinates are zero."""
        return b.bind(self.buffer, self.offset, name) + self._distance(at)

    def _distance(self, at: Coordinates) -> Index:
        pairs = zip(at, self.strides, strict=False)
        return self.shift + sum(i * stride for i, stride in pairs if i != 0 and stride != 0)

    def load(self, b: Builder, at: Coordinates, span: Span) -> Value:
        """A vector, or a scalar where the view does not advance along the span."""
        if span.lanes == 1 or self.strides[span.axis] == 0:
            return b.load(self.pointer(b, at))
        return b.load(self.pointer(b, at), span.lanes, span.count, self.strides[span.axis])

    def store(self, b: Builder, at: Coordinates, span: Span, value: Value) -> None:
        stride = 1 if span.lanes == 1 else self.strides[span.axis]
        b.store(self.pointer(b, at), b.splat(value, span.lanes), span.count, stride)

    @property
    def size(self) -> Index:
        return product(self.shape)


def merge_runs(axes: Sequence[tuple[Index, Index]]) -> list[tuple[Index, Index]]:
    """(size, stride) pairs, outermost first, with neighbours joined where they step as one."""
    runs: list[tuple[Index, Index]] = []
    for size, stride in axes:
        if runs and size != 1 and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size != 1:
            runs.append((size, stride))
    return runs
