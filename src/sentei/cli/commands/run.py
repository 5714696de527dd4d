"""`sentei run`: inputs from files, through a net, to the terminal or a file."""

from pathlib import Path

import numpy as np

from sentei.cli.answers import deliver
from sentei.cli.feeds import Feed, by_name, named_outputs
from sentei.cli.files import is_numpy
from sentei.cli.nets import NetSource
from sentei.cli.publishing import protect
from sentei.cli.spreadsheet import Layout
from sentei.errors import SenteiError
from sentei.graph.batching import find_batch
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
    sheets = not all(map(is_numpy, paths.values()))
    if not sheets and layout != Layout():
        raise SenteiError("the options for CSV files do not apply to NumPy's files")
    feed = source.complete(source.read(items, layout, stream))

    if stream:
        outputs = _streamed(source.net(), feed)
    elif sheets and all(x.shape[:1] == (1,) for x in graph.inputs.values()):
        outputs = _one_by_one(source, feed)
    else:
        outputs = _at_once(source.net(feed), feed, samples_first=sheets)
    if not argmax:
        deliver(outputs, outputs, out, as_json)
        return
    indices = {name: _argmax(name, y) for name, y in outputs.items()}
    first, classes = next(iter(outputs)), np.array(source.names.classes)
    words = {first: classes[indices[first]]} if outputs[first].shape[-1] == len(classes) else {}
    deliver(indices, indices | words, out, as_json)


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
