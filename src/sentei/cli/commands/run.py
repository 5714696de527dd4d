"""`sentei run`: inputs from files, through a net, to the terminal or a file."""

import io
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

from sentei.atomic import write_atomically
from sentei.cli import terminal
from sentei.cli.files import is_numpy, protect, read_array
from sentei.cli.nets import Feed, NetSource, by_name, named_outputs, read_examples
from sentei.cli.spreadsheet import Layout, as_samples, read_sheet
from sentei.errors import SenteiError
from sentei.graph.batching import find_batch
from sentei.graph.ir import Graph
from sentei.runtime import Net


def run_net(
    source: NetSource, items: list[str], layout: Layout, out: Path | None, *, argmax: bool, stream: bool, as_json: bool
) -> None:
    graph = source.outline
    paths = {name: Path(file) for name, file in by_name(items, list(graph.inputs))}
    if out:
        if out.suffix.lower() not in (".npy", ".npz", ".csv"):
            raise SenteiError(f"--out must end in .npy, .npz or .csv, but is {out}")
        protect([source.path, source.calibration, *paths.values()], [out])
    sheets = [name for name, path in paths.items() if not is_numpy(path)]
    if sheets:
        feed = {name: _read(path, graph, name, layout, stream) for name, path in paths.items()}
    elif layout != Layout():
        raise SenteiError("the options for CSV files do not apply to NumPy's files")
    else:
        feed = read_examples(items, graph)
    feed = source.complete(feed)

    if stream:
        outputs = _streamed(source.net(), feed)
    elif sheets and all(x.shape[:1] == (1,) for x in graph.inputs.values()):
        outputs = _one_by_one(source, feed)
    else:
        outputs = _at_once(source.net(feed), feed, samples_first=bool(sheets))
    if argmax:
        outputs = {name: _argmax(name, y) for name, y in outputs.items()}
    _deliver(outputs, out, as_json)


def _read(path: Path, graph: Graph, name: str, layout: Layout, stream: bool) -> np.ndarray:
    """A CSV file's rows are samples, or the steps of a stream."""
    if is_numpy(path):
        return read_array(path)
    sheet, wanted = read_sheet(path, layout), graph.inputs[name]
    values = sheet.values
    terminal.note(f"Reading {sheet.described()} from {len(values):,} rows of {path}.")
    if wanted.dtype.kind != "f":
        if not np.all((values == values.round()) & (np.abs(values) < 2**53)):
            raise SenteiError(f"input {name!r} takes whole numbers, but {path} has fractions")
        values = values.astype(bool if wanted.dtype.kind == "b" else np.int64)
    if stream:
        step_shape = layout.sample_shape or (values.shape[1:] if wanted.rank > 2 else ())
        return as_samples(path, values, step_shape, whole_rows=True)
    batch = find_batch(graph) if graph.outputs else None
    axis = (batch and batch.inputs[list(graph.inputs).index(name)]) or 0
    sample = [size for i, size in enumerate(wanted.shape) if i != axis]
    shape = layout.sample_shape or _sample_shape(path, values, sample, graph.example)
    samples = as_samples(path, values, shape, whole_rows=layout.sample_shape is None)
    if len(shape) > 1:
        terminal.note(f"They make {len(samples):,} samples of shape {list(shape)}.")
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


def _at_once(net: Net, feed: Feed, samples_first: bool) -> Feed:
    outputs = named_outputs(net.graph, net(**feed))
    batch = find_batch(net.graph) if samples_first else None
    if batch is None:
        return outputs
    return {name: np.moveaxis(outputs[name], axis, 0) for name, axis in zip(outputs, batch.outputs, strict=True)}


def _one_by_one(source: NetSource, feed: Feed) -> Feed:
    """For a model whose batch is fixed at one."""
    samples = _rows(feed)
    net = source.net(samples[0])
    return _stacked([named_outputs(net.graph, net(**sample)) for sample in samples])


def _streamed(net: Net, feed: Feed) -> Feed:
    stream = net.stream()
    return _stacked([named_outputs(net.graph, stream.step(*step.values())) for step in _rows(feed)])


def _rows(feed: Feed) -> list[Feed]:
    """Each row of the inputs as a batch of one."""
    counts = {len(x) if x.ndim else 0 for x in feed.values()}
    if len(counts) != 1 or 0 in counts:
        raise SenteiError(f"each input needs the same number of rows, and at least one, but they have {sorted(counts)}")
    return [{name: x[i : i + 1] for name, x in feed.items()} for i in range(counts.pop())]


def _stacked(answers: list[Feed]) -> Feed:
    stacks = {name: np.stack([answer[name] for answer in answers]) for name in answers[0]}
    return {name: y[:, 0] if y.shape[1:2] == (1,) else y for name, y in stacks.items()}


def _argmax(name: str, y: np.ndarray) -> np.ndarray:
    if y.ndim == 0 or y.shape[-1] < 2:
        raise SenteiError(f"--argmax needs several values on the last axis, but {name!r} has shape {list(y.shape)}")
    if np.isnan(y).any():
        raise SenteiError(f"--argmax has no answer, since {name!r} contains NaN")
    return y.argmax(-1)


def _deliver(outputs: Feed, out: Path | None, as_json: bool) -> None:
    if out:
        write_atomically(out, _encode(outputs, out.suffix.lower()))
        terminal.note(f"Wrote {out}: " + ", ".join(f"{name} {list(y.shape)}" for name, y in outputs.items()))
    if as_json:
        terminal.show_json({name: y.tolist() for name, y in outputs.items()})
    elif not out:
        for name, y in outputs.items():
            sys.stdout.write((f"# {name} {list(y.shape)}\n" if len(outputs) > 1 else "") + _as_csv(y))


def _encode(outputs: Feed, suffix: str) -> bytes:
    data = io.BytesIO()
    if suffix == ".npz":
        np.savez(data, **outputs)  # type: ignore[arg-type]
        return data.getvalue()
    if len(outputs) > 1:
        raise SenteiError(f"the model has the outputs {list(outputs)}, so --out must be an .npz file")
    (y,) = outputs.values()
    if suffix == ".csv":
        return _as_csv(y).encode()
    np.save(data, y)
    return data.getvalue()


def _as_csv(y: np.ndarray) -> str:
    """A row for each position of the first axis, with the fewest digits that read back as the same number."""
    y = np.atleast_1d(y.astype(np.int8) if y.dtype == bool else y)
    rows = y.reshape(len(y), math.prod(y.shape[1:])).astype(str).tolist()
    return "".join(",".join(row) + "\n" for row in rows)
