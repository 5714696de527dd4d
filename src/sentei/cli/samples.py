"""A CSV file's rows as the input of a net."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from sentei.cli.columns import listing
from sentei.cli.spreadsheet import Layout, as_samples, is_whole, read_sheet
from sentei.cli.terminal import note
from sentei.errors import SenteiError
from sentei.graph.batching import find_batch
from sentei.graph.ir import Graph
from sentei.runtime import Names


def read_samples(path: Path, graph: Graph, name: str, names: Names, layout: Layout, stream: bool) -> np.ndarray:
    """The input called `name`. Rows are samples, or the steps of a stream."""
    position, wanted = list(graph.inputs).index(name), graph.inputs[name]
    names = names if position == 0 else Names()
    sheet = read_sheet(path, layout, names)
    values = sheet.values
    note(f"Reading {sheet.described()} from {len(values):,} rows of {path}.")
    if names.columns and not sheet.names:
        note(f"It has no header, so they must be in the order {listing(names.columns)}.")
    if wanted.dtype.kind != "f":
        if not is_whole(values):
            raise SenteiError(f"input {name!r} takes whole numbers, but {path} has fractions")
        values = values.astype(bool if wanted.dtype.kind == "b" else np.int64)
    if stream:
        step_shape = layout.sample_shape or (values.shape[1:] if wanted.rank > 2 else ())
        return as_samples(path, values, step_shape, whole_rows=True)
    batch = find_batch(graph) if graph.outputs else None
    axis = (batch and batch.inputs[position]) or 0
    sample = [size for i, size in enumerate(wanted.shape) if i != axis]
    shape = layout.sample_shape or _sample_shape(path, values, sample, graph.example)
    samples = as_samples(path, values, shape, whole_rows=layout.sample_shape is None)
    if len(shape) > 1:
        note(f"They make {len(samples):,} samples of shape {list(shape)}.")
    return np.moveaxis(samples, 0, axis) if axis < samples.ndim else samples


def _sample_shape(path: Path, values: np.ndarray, sample: list[Any], example: dict[str, int]) -> tuple[int, ...]:
    """What a row stands for: the model's own shape, with a free size taken from the example or from the row."""
    rows, columns = values.shape
    free = [size for size in sample if not isinstance(size, int)]
    usual = tuple(size if isinstance(size, int) else example.get(str(size), 0) for size in sample)
    rest = math.prod(size for size in sample if isinstance(size, int))
    problem = f"{path} has {columns:,} input columns, and the model takes samples of shape {list(sample)}"
    if free and columns == rest and rows > 1:
        shape = ",".join(str(size if isinstance(size, int) else rows) for size in sample)
        raise SenteiError(f"{problem}: if its rows are one sequence, say --stream or --sample-shape {shape}")
    if math.prod(usual) == columns:
        return usual
    if not free or columns % rest:
        raise SenteiError(f"{problem}: choose the columns with --drop or --columns")
    if len(free) > 1:
        raise SenteiError(f"{problem}: say what a row is with --sample-shape")
    return tuple(size if isinstance(size, int) else columns // rest for size in sample)
