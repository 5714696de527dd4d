"""Reads calibration data, in whatever form the user has it, as a few batches that the graph can take."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from sentei.codegen.index import symbols
from sentei.errors import SenteiError
from sentei.graph.batching import find_batch
from sentei.graph.evaluate import bind_sizes, evaluate
from sentei.graph.ir import Graph, Value
from sentei.targets.host.arguments import as_array

Arrays = list[np.ndarray]  # one for each input
_MOST_SAMPLES, _MOST_ELEMENTS = 2048, 1 << 23  # that are kept, evenly spread over those read
_MOST_READ = 1 << 16  # samples of an iterable, which may never end
_BATCH_ELEMENTS = 1 << 15


def read_calibration(graph: Graph, data: Any) -> list[Arrays]:
    reader = _Reader(graph)
    samples = _thinned(sample for item in reader.items(data) for sample in reader.samples(item))
    if not samples:
        raise SenteiError("calibration is empty")
    by_shape = defaultdict(list)
    for sample in samples:
        by_shape[tuple(x.shape for x in sample)].append(sample)
    batches = [batch for alike in by_shape.values() for batch in reader.batches(alike)]
    return batches + reader.shortened(batches[0])


def _is_array(thing: Any) -> bool:
    return hasattr(thing, "__array__")


def _thinned(samples: Iterable[Arrays]) -> list[Arrays]:
    kept: list[Arrays] = []
    every, elements = 1, 0
    for i, sample in enumerate(itertools.islice(samples, _MOST_READ)):
        if i % every == 0:
            kept.append([x.copy() for x in sample])  # a loader may reuse its memory
            elements += sum(x.size for x in sample)
        if len(kept) > _MOST_SAMPLES or (elements > _MOST_ELEMENTS and len(kept) > 32):
            kept, every, elements = kept[::2], 2 * every, elements // 2
    return kept


class _Reader:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.batch = graph, find_batch(graph)

    def items(self, data: Any) -> Iterable[Any]:
        """Each item is a sample or a batch, perhaps with its targets."""
        if self.is_item(data):
            return [data]
        is_dataset = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not hasattr(data, "__iter__")
        if is_dataset:
            return (data[i] for i in range(0, len(data), -(-len(data) // _MOST_SAMPLES) or 1))
        if not isinstance(data, Iterable) or isinstance(data, str | bytes):
            raise SenteiError(
                f"calibration must be arrays, a Dataset or an iterable of batches, not {type(data).__name__}"
            )
        return data

    def is_item(self, data: Any) -> bool:
        if not isinstance(data, tuple | list) or not data:
            return _is_array(data) or isinstance(data, Mapping)
        if len(self.graph.inputs) > 1 or not _is_array(data[0]):
            return any(map(_is_array, data))
        # One input: these are batches, unless they are (inputs, targets).
        alike = all(_is_array(x) and np.ndim(x) == np.ndim(data[0]) for x in data)
        return not alike or (
            len(data) == 2 and (isinstance(data, tuple) or np.shape(data[0])[1:] != np.shape(data[1])[1:])
        )

    def arrays(self, item: Any) -> Arrays:
        inputs = self.graph.inputs
        if isinstance(item, Mapping):
            if missing := [name for name in inputs if name not in item]:
                raise SenteiError(f"calibration has {', '.join(map(repr, item))}, but no {missing[0]!r}")
            given = [item[name] for name in inputs]
        elif not isinstance(item, tuple | list):
            given = [item]
        elif item and isinstance(item[0], Mapping):
            return self.arrays(item[0])
        else:
            given = list(_leaves(item))
        if len(given) < len(inputs):
            raise SenteiError(
                f"calibration gives {len(given)} arrays, but the model takes {', '.join(map(repr, inputs))}"
            )
        return [as_array(name, x, value.dtype) for (name, value), x in zip(inputs.items(), given, strict=False)]

    def samples(self, item: Any) -> Iterator[Arrays]:
        """Inputs that the graph takes as they are, with a batch of one where the batch is free."""
        try:
            axes = self.batch.inputs if self.batch else [None] * len(self.graph.inputs)
            triples = zip(self.arrays(item), self.graph.inputs.values(), axes, strict=True)
            stacks = [_stacked(x, value, axis) for x, value, axis in triples]
            count = max(map(len, stacks), default=0)
            if any(len(stack) not in (1, count) for stack in stacks):
                raise SenteiError(f"its inputs have {' and '.join(str(len(stack)) for stack in stacks)} samples")
            bind_sizes(self.graph, [stack.shape[1:] for stack in stacks])
        except SenteiError as error:
            raise SenteiError(f"cannot use the calibration data: {error}") from None
        for i in range(0, count, -(-count // _MOST_SAMPLES) or 1):
            yield [stack[i % len(stack), ...] for stack in stacks]

    def batches(self, alike: list[Arrays]) -> list[Arrays]:
        """Each is spread over the whole of the data."""
        if self.batch is None or None in self.batch.inputs:
            return alike
        count = min(len(alike), -(-len(alike) * sum(x.size for x in alike[0]) // _BATCH_ELEMENTS) or 1)
        return [
            [
                np.concatenate(parts, axis)
                for parts, axis in zip(zip(*alike[i::count], strict=True), self.batch.inputs, strict=True)
            ]
            for i in range(count)
        ]

    def shortened(self, batch: Arrays) -> list[Arrays]:
        """The start of each sequence, as a stream sees it: a mean or a softmax over few steps has another range."""
        values = list(self.graph.inputs.values())
        free = symbols(*(size for x in values for size in x.shape)) - {self.batch.size if self.batch else ""}
        for length in (2**n for n in range(12) if free):
            cuts = [tuple(slice(length if str(size) in free else None) for size in x.shape) for x in values]
            short = [np.asarray(x[cut]) for x, cut in zip(batch, cuts, strict=True)]
            try:
                evaluate(self.graph, short)
            except SenteiError:
                continue
            return [short]
        return []


def _leaves(item: Any) -> Iterator[Any]:
    if isinstance(item, tuple | list) and not (item and np.isscalar(item[0])):
        for part in item:
            yield from _leaves(part)
    else:
        yield item


def _stacked(x: np.ndarray, value: Value, axis: int | None) -> np.ndarray:
    """[samples, *one input]. `x` is a sample without its batch axis, a batch, or a stack of whole inputs."""
    if x.ndim == value.rank + 1:
        return x
    if x.ndim == value.rank - 1:
        ones = [a for a, size in enumerate(value.shape) if size == 1 or not isinstance(size, int)]
        return np.expand_dims(x, axis if axis is not None else ones[0] if ones else 0)[None]
    if x.ndim != value.rank:
        return x[None]
    if axis is not None:
        return np.expand_dims(np.moveaxis(x, axis, 0), axis + 1)
    for a, size in enumerate(value.shape):  # a batch of fixed size
        if isinstance(size, int) and 0 < size < x.shape[a]:
            whole = x.take(range(x.shape[a] // size * size), a)
            return np.moveaxis(whole.reshape(*x.shape[:a], -1, size, *x.shape[a + 1 :]), a, 0)
    return x[None]
