"""Stream the user's training or validation data as batches, in an order that a seed fixes."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from sentei.errors import SenteiError
from sentei.shrinking.batches import Batch, BatchReader

BATCH = 64  # samples in a training step, where the user has not batched the data
PERMUTED = 2**21  # samples


class Source:
    """A DataLoader or other collection of batches, a Dataset, or arrays with one row a sample."""

    def __init__(self, data: Any, name: str, reader: BatchReader) -> None:
        if isinstance(data, list) and data and _is_one_sample(data[0]):
            data = Subset(data, range(len(data)))  # type: ignore[arg-type]
        self.data, self.name, self.reader = _from_frames(data), name, reader
        self._shuffled = _with_shuffling(self.data)
        if isinstance(data, Iterator):
            raise SenteiError(
                f"{name} is a one-shot iterator, but shrink reads it many times; pass a DataLoader or list"
            )
        self.rows = None if isinstance(data, Dataset | DataLoader) else _count_rows(self.data, name)
        self.is_arrays = self.rows is not None and not any(isinstance(c, list) for c in _columns(self.data))
        if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
            self.rows = len(data)  # type: ignore[arg-type]
        if self.rows is None and (not isinstance(data, Iterable) or isinstance(data, str | bytes)):
            raise SenteiError(
                f"{name} must be a DataLoader, a Dataset or an (inputs, targets) pair, not {type(data).__name__}"
            )
        # The samples that `at` can read, and how many of them make a step.
        self.addressable, self.batch_size = self.rows, BATCH
        if _is_plain_loader(data) and data.collate_fn is default_collate:  # another may reorder the samples
            self.addressable, self.batch_size = len(data.dataset), data.batch_size

    def steps_per_epoch(self) -> int | None:
        if self.rows is not None:
            return -(-self.rows // BATCH)
        try:
            return len(self.data) // (BATCH if isinstance(self.data, Dataset) else 1)
        except TypeError:
            return None

    def once(self, size: int = BATCH, shuffle: bool = False) -> Iterator[Batch]:
        """One pass. Shuffling, here or in the user's loader, draws on torch's global generator."""
        empty = True
        for batch in self._read(size, shuffle, int(torch.randint(2**62, ()))):
            if batch.samples:
                empty = False
                yield batch
        if empty:
            raise SenteiError(
                f"{self.name} is empty: it gave no batches (or gives them only the first time it is read)"
            )

    def forever(self, rank: int = 0, world: int = 1) -> Iterator[Batch]:
        """Training batches without end. Each process must have seeded torch differently."""
        sampler = getattr(self._shuffled, "sampler", None)

        def epochs() -> Iterator[Batch]:
            while True:
                if isinstance(sampler, DistributedSampler):
                    sampler.set_epoch(int(torch.initial_seed() % 2**30) - rank + next(epoch))
                yield from self.once(shuffle=True)

        epoch = itertools.count()
        shuffled = (
            self.rows is not None
            or isinstance(self.data, list)
            or isinstance(sampler, RandomSampler | DistributedSampler)
        )
        return epochs() if shuffled else itertools.islice(epochs(), rank, None, world)

    def some_rows(self, most: int) -> Tensor:
        """A random choice among the `addressable` samples, in ascending order."""
        assert self.addressable is not None
        return next(_order(self.addressable, min(most, self.addressable), torch.default_generator)).unique()

    def at(self, batches: Iterable[Tensor], size: int) -> Iterator[Batch]:
        """The samples in these rows. Those of unequal shapes are regrouped, in batches of up to `size`.

        A loader keeps to its own size of batch, and to `drop_last`: the model or the memory may depend on them.
        """
        pairs: Iterable[tuple[Any, Tensor]]
        if self.is_arrays:
            pairs = ((_take(self.data, rows), rows) for rows in batches)
        elif isinstance(self.data, DataLoader):
            singly = (row for rows in batches for row in rows.tolist())
            asked, given = itertools.tee(BatchSampler(singly, self.batch_size, self.data.drop_last))
            pairs = zip(_like(self.data, batch_sampler=asked), map(torch.tensor, given), strict=True)
        else:
            sample = self.data.__getitem__ if isinstance(self.data, Dataset) else partial(_take, self.data)
            pairs = _collate_by_shape(((sample(row), row) for rows in batches for row in rows.tolist()), size)
        return itertools.starmap(self.reader.read, pairs)

    def _read(self, size: int, shuffle: bool, seed: int) -> Iterator[Batch]:
        if self.rows is not None:
            return self.at(_order(self.rows, size, torch.Generator().manual_seed(seed) if shuffle else None), size)
        if isinstance(self.data, IterableDataset):
            raw = _collate_by_shape(self.data, size)
        elif shuffle and isinstance(self.data, list):
            raw = (self.data[index] for index in torch.randperm(len(self.data)).tolist())
        else:
            raw = _read_loader(self._shuffled if shuffle else self.data, seed)
        return map(self.reader.read, raw)


def _order(rows: int, size: int, generator: torch.Generator | None) -> Iterator[Tensor]:
    """The rows of each batch. A set too large to hold a permutation of is drawn from with replacement."""
    order = torch.randperm(rows, generator=generator) if generator and rows <= PERMUTED else None
    for start in range(0, rows, size):
        if order is not None:
            yield order[start : start + size]
        elif generator:
            yield torch.randint(rows, (size,), generator=generator)
        else:
            yield torch.arange(start, min(start + size, rows))


def _read_loader(loader: Any, seed: int) -> Iterator[Any]:
    """A loader with a generator of its own follows our seed, and gets its state back afterwards."""
    owners = (loader, getattr(loader, "sampler", None))
    generators = {g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)}
    states = [(generator, generator.get_state()) for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield from loader
    finally:
        for generator, state in states:
            generator.set_state(state)


def _is_plain_loader(loader: Any) -> bool:
    """Whether it batches every sample once, in order or shuffled."""
    if type(loader) is not DataLoader or type(loader.sampler) not in (SequentialSampler, RandomSampler):
        return False
    return loader.batch_size is not None and len(loader) > 0 and len(loader.sampler) == len(loader.dataset)  # type: ignore[arg-type]


def _like(loader: DataLoader[Any], **order: Any) -> DataLoader[Any]:
    names = ("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context")
    return DataLoader(loader.dataset, **order, **{name: getattr(loader, name) for name in names})


def _with_shuffling(loader: Any) -> Any:
    """A round may read only the start of the data, which would be one class if the data is sorted."""
    if _is_plain_loader(loader) and type(loader.sampler) is SequentialSampler:
        return _like(loader, shuffle=True, batch_size=loader.batch_size, drop_last=loader.drop_last)
    return loader


def _is_one_sample(item: Any) -> bool:
    """Whether an item of a list is a sample rather than a batch: its target is one number, or its input one vector."""
    if not isinstance(item, tuple) or len(item) < 2:
        return False
    vector = getattr(item[0], "ndim", None) == 1 and "float" in str(item[0].dtype)
    return vector or isinstance(item[-1], int | float) or getattr(item[-1], "ndim", None) == 0


def _from_frames(data: Any) -> Any:
    """Anything that NumPy can read as an array, such as a data frame, becomes one."""
    if type(data) is tuple:
        return tuple(_from_frames(part) for part in data)
    return np.asarray(data) if hasattr(data, "__array__") and not isinstance(data, Tensor | np.ndarray) else data


def _columns(data: Any) -> list[Any]:
    """The arrays, and the lists of one item a sample, that nested tuples and dicts hold."""
    return [leaf for leaf in tree_leaves(data, is_leaf=lambda node: isinstance(node, list)) if leaf is not None]


def _count_rows(data: Any, name: str) -> int | None:
    """The number of samples if `data` is arrays; None if it is a collection of batches."""
    if isinstance(data, list) and len(data) == 2 and all(isinstance(part, Tensor | np.ndarray) for part in data):
        if data[0].shape[1:] != data[1].shape[1:] or data[0].dtype != data[1].dtype:
            raise SenteiError(f"{name} is a list, which means a list of batches; write (inputs, targets) as a tuple")
        return None
    if not isinstance(data, tuple | Mapping | Tensor | np.ndarray):
        return None
    columns = _columns(data)
    for column in columns:
        if not isinstance(column, list | Tensor | np.ndarray) or getattr(column, "ndim", 1) == 0:
            raise SenteiError(f"{name} holds a {type(column).__name__} where an array with one row a sample belongs")
        if isinstance(column, np.ndarray) and column.dtype.kind not in "biuf":
            raise SenteiError(f"{name} holds an array of {column.dtype}; only numbers can be read")
    lengths = [len(column) for column in columns]
    if len(set(lengths)) > 1:
        raise SenteiError(f"the arrays in {name} differ in their number of samples: {lengths}")
    return lengths[0] if lengths else 0


def _take(data: Any, rows: int | Tensor) -> Any:
    def take(column: Any) -> Any:
        if column is None:
            return None
        return column[rows.numpy() if isinstance(column, np.ndarray) and isinstance(rows, Tensor) else rows]

    if type(data) is tuple:
        return tuple(_take(part, rows) for part in data if part is not None)
    return tree_map(take, data, is_leaf=lambda node: isinstance(node, list))


def _collate_by_shape(samples: Iterable[Any], size: int) -> Iterator[Any]:
    """Batch samples of equal shape together, so that ragged sequences need no padding."""
    waiting: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    count = 0
    for sample in samples:
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in tree_leaves(sample))
        waiting[shapes].append(sample)
        count += 1
        if len(waiting[shapes]) == size or count >= 16 * size:
            batch = waiting.pop(max(waiting, key=lambda key: len(waiting[key])))
            count -= len(batch)
            yield _collate(batch)
    yield from map(_collate, waiting.values())


def _collate(samples: list[Any]) -> Any:
    """Like torch's default, but tuples stay tuples: they mean several arguments."""
    if type(samples[0]) is tuple:
        return tuple(_collate(list(column)) for column in zip(*samples, strict=True))
    return default_collate(samples)
