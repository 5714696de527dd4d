"""The positions of the first elements of each row in sorted order.

A short row is ranked by counting, a few of a long row are kept by insertion, and otherwise a shortlist of the
row takes a radix sort. Elements are compared as integer keys, least first. Among equals the earlier position
leads.
"""

import math
from collections.abc import Callable

import numpy as np

from sentei.codegen.builder import FLOAT, INT32, INT64, Builder
from sentei.codegen.index import Index, ceil_div, is_non_negative, maximum, minimum, round_up, typical
from sentei.codegen.ir import Pointer, Value
from sentei.kernels import elementwise
from sentei.kernels.exponential import bits_of
from sentei.kernels.formula import only_span
from sentei.kernels.identity import identity
from sentei.kernels.loops import Axis, nest, spans
from sentei.kernels.views import SCALAR, Span, View

Keys = Callable[[Index, Span], Value]  # of one row, from a position on


def top(b: Builder, x: View, positions: View, largest: bool) -> None:
    """`x` is [..., size] and `positions` is [..., count]."""
    size, count = x.shape[-1], positions.shape[-1]
    dtype = INT64 if x.buffer.dtype == INT64 else INT32
    few = isinstance(count, int) and count <= 64
    short = min(max(32, 16 * b.machine.lanes), 8 * typical(count, 1024))  # the longest row that is ranked
    room = 2 * round_up(maximum(count, minimum(size, short)) if few else size, b.machine.lanes) + 1
    keys, places = b.scratch("keys", room, dtype) + 1, b.scratch("places", room, INT32) + 1
    for at in nest(b, [Axis(*each) for each in enumerate(x.shape[:-1])], [0] * (len(x.shape) - 1), "n"):

        def read(start: Index, span: Span) -> Value:
            key = b.splat(_key(b, x.load(b, [*at, start], span._replace(axis=-1)), dtype), span.lanes)  # noqa: B023
            return key ^ -1 if largest else key

        with b.when(short + 1 - size):
            _rank(b, read, size, keys, places)
        with b.when(size - short):
            if few:
                _insert(b, read, size, count, keys, places)
            elif not is_non_negative(short - size):  # its table of counts takes memory even if it never runs
                _copy(b, read, size, keys)
                _radix_sort(b, _shortlist(b, size, count, keys, places), keys, places)
        with b.loop(count, "j") as j:
            positions.store(b, [*at, j], SCALAR, b.convert(b.load(places + j), INT64))


def _key(b: Builder, x: Value, dtype: np.dtype) -> Value:
    """An integer in the same order, where both zeros are equal and NaN is the largest."""
    if x.dtype != FLOAT:
        return b.convert(x, dtype)
    bits = b.bitcast(x, INT32).named("bits")
    size = (bits & 0x7FFFFFFF).named("size")
    return b.select(size > bits_of(math.inf), 0x7FFFFFFF, b.select(bits < 0, 0 - size, size))


def _insert(b: Builder, read: Keys, size: Index, count: Index, keys: Pointer, places: Pointer) -> None:
    """Keep the best so far in order. Most vectors hold nothing better than the last of them, and are passed over."""
    lanes, vectors = b.machine.lanes, ceil_div(count, b.machine.lanes)
    for array in (keys, places):
        dtype = array.array.dtype
        b.store(array + -1, b.constant(identity("max", dtype), dtype))  # nothing passes the slot before the first
        with b.loop(vectors, "j") as j:
            b.store(array + j * lanes, b.constant(identity("min", dtype), dtype, lanes))

    def enters(key: Value, position: Index) -> Value:
        return (key < b.load(keys + (count - 1))) | (b.number(position, INT32) < b.number(count, INT32))

    for ((start, span),) in spans(b, Axis(0, size)):
        whole = span.count == span.lanes > 1
        worthwhile = enters(elementwise.fold(b, "min", read(start, span)), start) if whole else 1
        with b.when(worthwhile), b.loop(span.count, "i") as i:
            key = read(start + i, SCALAR)
            with b.when(enters(key, start + i)):
                _sink(b, key, b.number(start + i, INT32), vectors, keys, places)


def _sink(b: Builder, key: Value, place: Value, vectors: Index, keys: Pointer, places: Pointer) -> None:
    """From the end, the slots that the new key passes move down by one, and it takes the first of them."""
    lanes = b.machine.lanes
    with b.loop(vectors, "j") as j:
        slot = b.let("slot", (vectors - 1 - j) * lanes)
        here, before = ([b.load(array + (slot - back), lanes) for array in (keys, places)] for back in (0, 1))
        passes = [(key < old[0]) | (place < old[1]) for old in (here, before)]  # only an empty slot has a later place
        for array, new, stays, moves in zip((keys, places), (key, place), here, before, strict=True):
            b.store(array + slot, b.select(passes[1], moves, b.select(passes[0], new, stays)))


def _copy(b: Builder, read: Keys, size: Index, keys: Pointer) -> None:
    for ((start, span),) in spans(b, Axis(0, size)):
        b.store(keys + start, read(start, span))


def _rank(b: Builder, read: Keys, size: Index, keys: Pointer, places: Pointer) -> None:
    """An element's place in the order is the number of those that lead it."""
    lanes, ranks = b.machine.lanes, places + size
    _copy(b, read, size, keys)
    with b.loop(ceil_div(size, lanes), "v") as v:
        own, positions = b.load(keys + v * lanes, lanes), b.number(v * lanes, INT32, lanes)
        total = b.variable("total", b.constant(0, INT32, lanes))
        with b.loop(size, "j") as j:
            other = b.load(keys + j)
            leads = (other < own) | (b.op("equal", other, own) & (b.number(j, INT32) < positions))
            b.set(total, b.get(total) + b.convert(leads, INT32))
        b.store(ranks + v * lanes, b.get(total))
    with b.loop(size, "i") as i:
        b.store(places + b.let("rank", b.load(ranks + i)), b.number(i, INT32))


def _shortlist(b: Builder, size: Index, count: Index, keys: Pointer, places: Pointer) -> Index:
    """Move the least `count` keys and not many more to the front, in the row's order. Returns their number."""
    if count == size or b.machine.lanes == 1:  # without vectors, the search for a bound costs more than it saves
        for ((start, span),) in spans(b, Axis(0, size)):
            b.store(places + start, b.number(start, INT32, span.lanes))
        return size
    bound, kept = _bound(b, size, count, keys), b.variable("kept", b.constant(0, INT32))
    with b.loop(size, "i") as i:
        key, slot = b.load(keys + i), b.let("slot", b.get(kept))
        b.store(keys + slot, key)
        b.store(places + slot, b.number(i, INT32))
        b.set(kept, b.get(kept) + b.convert(key <= bound, INT32))
    return b.let("listed", b.get(kept))


def _bound(b: Builder, size: Index, count: Index, keys: Pointer) -> Value:
    """A key that at least `count` do not exceed. Its range is halved until few more than that pass."""
    dtype, lanes = keys.array.dtype, b.machine.lanes
    bits = 8 * dtype.itemsize
    low, bound = (b.variable("edge", b.constant(identity(kind, dtype), dtype)) for kind in ("max", "min"))
    passing = b.variable("passing", b.number(size, INT32))
    with b.loop(bits, "bit") as bit, b.when(b.get(passing) - b.number(count, INT32) > b.number(count // 4, INT32)):
        middle = b.get(low) + (b.constant(1, dtype) << b.number(bits - 1 - bit, dtype))
        totals = [b.variable("total", b.constant(0, INT32, lanes)) for _ in range(4)]
        for group in spans(b, Axis(0, size), len(totals)):
            for total, (start, span) in zip(totals, group, strict=False):
                less = b.convert(b.load(keys + start, lanes) < middle, INT32)
                b.set(total, b.get(total) + only_span(b, less, span._replace(lanes=lanes), 0))
        below = elementwise.fold(b, "add", elementwise.combine(b, "add", [b.get(total) for total in totals]))
        enough = below >= b.number(count, INT32)
        b.set(low, b.select(enough, b.get(low), middle))
        b.set(bound, b.select(enough, middle - 1, b.get(bound)))
        b.set(passing, b.select(enough, below, b.get(passing)))
    return b.get(bound)


def _radix_sort(b: Builder, size: Index, keys: Pointer, places: Pointer) -> None:
    """A byte at a time from the lowest, back and forth between the two halves of the working arrays."""
    width = keys.array.dtype.itemsize
    counts = b.scratch("counts", 256 * width, INT32)  # of each value of each byte; then where the next one goes

    def counter(key: Value, byte: int) -> Pointer:
        digit = ((key >> 8 * byte) & 255) ^ (128 if byte == width - 1 else 0)  # the last has the sign
        return counts + (256 * byte + b.let("digit", digit))

    def take(pointer: Pointer) -> Value:
        value = b.load(pointer)
        b.store(pointer, value + 1)
        return value

    with b.loop(256 * width, "i") as i:
        b.store(counts + i, b.constant(0, INT32))
    with b.loop(size, "i") as i:
        key = b.load(keys + i)
        for byte in range(width):
            take(counter(key, byte))
    with b.loop(width, "byte") as row:
        total = b.variable("total", b.constant(0, INT32))
        with b.loop(256, "i") as i:
            before = b.get(total)
            b.set(total, before + b.load(counts + (256 * row + i)))
            b.store(counts + (256 * row + i), before)
    for byte in range(width):
        source, target = (size, 0) if byte % 2 else (0, size)
        with b.loop(size, "i") as i:
            key, place = b.load(keys + (source + i)), b.load(places + (source + i))
            slot = target + b.let("slot", take(counter(key, byte)))
            b.store(keys + slot, key)
            b.store(places + slot, place)
