"""An .onnx or .sentei file as a `Net`, and example inputs for it. Nothing here loads torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from sentei import runtime, storage
from sentei.cli.feeds import Feed, by_name, made_up
from sentei.cli.files import is_numpy, read_array, read_arrays
from sentei.cli.options import sizes
from sentei.cli.samples import read_samples
from sentei.cli.spreadsheet import Layout
from sentei.cli.terminal import note
from sentei.errors import SenteiError
from sentei.graph.evaluate import bind_sizes
from sentei.graph.ir import Graph
from sentei.runtime import Names, Net


@dataclass(frozen=True)
class NetSource:
    path: Path
    constants: Mapping[str, Any] = field(default_factory=dict)
    precision: str | None = None
    calibration: Path | None = None
    threads: int = 1

    def __post_init__(self) -> None:
        if self.path.suffix.lower() not in (".onnx", ".sentei"):
            way = "sentei.save(sentei.compile(model, example), 'net.sentei') makes one from PyTorch"
            raise SenteiError(f"{self.path} is not an .onnx or .sentei file; {way}")
        if not self.is_onnx and (self.constants or self.precision or self.calibration):
            raise SenteiError(
                f"{self.path} is compiled already: --constant, --precision and --calibration are for ONNX"
            )

    @property
    def is_onnx(self) -> bool:
        return self.path.suffix.lower() == ".onnx"

    @cached_property
    def outline(self) -> Graph:
        """A graph with the model's inputs. For an ONNX file that needs an example to be read, it has nothing else."""
        if not self.is_onnx:
            return self._saved.graph
        from sentei.interchange.onnx_in import ModelFile, bind_inputs, read_onnx

        try:
            return read_onnx(self.path, constants=self.constants)
        except SenteiError:  # a fault of the file itself shows again, here or in `net`
            graph = Graph()
            bind_inputs(graph, ModelFile(self.path).model.graph, None, None, self.constants, set())
            return graph

    @cached_property
    def names(self) -> Names:
        """Those of a saved net, or of an ONNX file that was exported from one."""
        if not self.is_onnx:
            return self._saved.names
        from sentei.interchange.onnx_in.file import NAMES_KEY, ModelFile

        metadata = {entry.key: entry.value for entry in ModelFile(self.path).model.metadata_props}
        try:
            return Names(**json.loads(metadata.get(NAMES_KEY, "{}")))
        except (ValueError, TypeError, SenteiError) as error:
            raise SenteiError(f"{self.path} has a damaged {NAMES_KEY} in its metadata: {error}") from error

    def net(self, example: Feed | None = None) -> Net:
        if not self.is_onnx:
            saved = self._saved
            same = saved.threads == self.threads
            return saved if same else Net(saved.graph, saved.precision, self.threads, saved.names)
        calibration = None
        if self.calibration:
            calibration = tuple(self.complete(self.read([str(self.calibration)])).values())
        settings: dict[str, Any] = {"precision": self.precision or "float32", "calibration": calibration}
        return runtime.compile(self.path, example, constants=self.constants, threads=self.threads, **settings)

    def read(self, items: list[str], layout: Layout | None = None, stream: bool = False) -> Feed:
        """An .npy or CSV file for each input, or one .npz whose arrays are named as the inputs."""
        names = list(self.outline.inputs)
        if len(items) == 1 and items[0].lower().endswith(".npz") and ("=" not in items[0] or Path(items[0]).exists()):
            arrays = read_arrays(Path(items[0]))
            if len(arrays) == len(names) == 1:
                return {names[0]: arrays.popitem()[1]}
            if not arrays.keys() & names:
                raise SenteiError(f"{items[0]} holds {list(arrays)}, but the model's inputs are {names}")
            return {name: arrays[name] for name in names if name in arrays}
        feed: Feed = {}
        for name, file in by_name(items, names):
            if is_numpy(Path(file)):
                feed[name] = read_array(Path(file))
            else:
                feed[name] = read_samples(Path(file), self.outline, name, self.names, layout or Layout(), stream)
        return feed

    def complete(self, feed: Feed) -> Feed:
        """Check that every input is there, and put them in order."""
        names = list(self.outline.inputs)
        if missing := [name for name in names if name not in feed]:
            way = "NAME=FILE, or fix a number with --constant" if self.is_onnx else "NAME=FILE"
            raise SenteiError(f"nothing was given for the input {', '.join(map(repr, missing))}: write {way}")
        return {name: feed[name] for name in names}

    def example(self, files: list[str], shapes: list[str], guess: bool = True) -> Feed:
        """The inputs that were given, and made-up ones for the rest. With `guess`, a size left open is 1."""
        graph = self.outline
        feed = self.read(files)
        wanted = {name: sizes(text) for name, text in by_name(shapes, [n for n in graph.inputs if n not in feed])}
        wanted |= {name: array.shape for name, array in feed.items()}
        known = graph.example | bind_sizes(Graph({name: graph.inputs[name] for name in wanted}), list(wanted.values()))
        for name, value in graph.inputs.items():
            if name in feed:
                continue
            if free := [str(size) for size in value.shape if not isinstance(size, int) and str(size) not in known]:
                problem = f"input {name!r} has shape {list(value.shape)}"
                if not guess:
                    raise SenteiError(f"{problem}, and C needs fixed sizes: give them with --shape")
                note(f"The {problem}: taking 1 for {' and '.join(free)}. --shape sets other sizes.")
                known |= dict.fromkeys(free, 1)
            shape = [size if isinstance(size, int) else known[str(size)] for size in value.shape]
            feed[name] = made_up(shape, value.dtype)
        return self.complete(feed)

    @cached_property
    def _saved(self) -> Net:
        try:
            return storage.load(self.path)
        except SenteiError as error:
            if storage.container.read(self.path).kind != "model":
                raise
            way = "use the net.sentei that shrink wrote beside it, or give it to FILE.py:NAME as --weights"
            raise SenteiError(f"{self.path} holds a PyTorch model, not a compiled net: {way}") from error
