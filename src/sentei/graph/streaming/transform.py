"""Finding a graph's time axis, and rebuilding the graph for one step or chunk of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from sentei.codegen import index
from sentei.codegen.index import Index
from sentei.errors import UnsupportedError
from sentei.graph import ops
from sentei.graph.ir import Graph, Value
from sentei.graph.rewrite import live_nodes, rewrite
from sentei.graph.streaming.clock import Clock, State, Timed, resized
from sentei.graph.streaming.rules import Part, Rules, refuse, value_of


class Streamed(NamedTuple):
    """The graph has the original's inputs and then the state, and the original's outputs and then the next state."""

    graph: Graph
    inputs: dict[str, int]  # the time axis of each of the original's inputs that has one
    outputs: dict[str, int | None]  # the time axis of each of its outputs. None: it is the answer so far
    state: list[State]


def step_graph(graph: Graph, *, chunk: bool = False) -> Streamed:
    """The graph for one step, without the time axis, or for a chunk of any length, with it."""
    recurrent = any(node.op == "recurrent" for node in live_nodes(graph))
    failures = []
    for axes, certain in _time_axes(graph, recurrent):
        attempt = _Attempt(_other_windows_fixed(graph, axes), axes, chunk)
        wanted = "recurrent" if recurrent else "window"
        try:
            streamed = attempt.build()
            if wanted in attempt.rules.met:
                return streamed
        except UnsupportedError as error:
            if certain or attempt.rules.met:
                failures.append(((wanted in attempt.rules.met, len(attempt.parts)), error))
    if failures:
        raise max(failures, key=lambda failure: failure[0])[1]
    raise UnsupportedError(
        "the model cannot be streamed: no recurrent layer or causal convolution runs along an axis of its input"
    )


def _window_symbols(graph: Graph) -> set[str]:
    windows = [node for node in live_nodes(graph) if node.op in ("conv", "pool")]
    return index.symbols(*(size for node in windows for size in node.output.shape[2:]))


def _other_windows_fixed(graph: Graph, axes: dict[str, int]) -> Graph:
    """The frames of a spectrogram keep the example's height, so that the state has a shape."""
    time = index.symbols(*(graph.inputs[name].shape[axis] for name, axis in axes.items()))
    others = (_window_symbols(graph) - time) & graph.example.keys()
    return rewrite(graph, sizes={name: graph.example[name] for name in others}) if others else graph


def _time_axes(graph: Graph, recurrent: bool) -> Iterator[tuple[dict[str, int], bool]]:
    """The ways in which the inputs might carry time, and whether the graph's symbols prove it."""
    lengths = [node.inputs[0].shape[0] for node in live_nodes(graph) if node.op == "recurrent"]
    names = sorted(index.symbols(*lengths) if recurrent else _window_symbols(graph))
    for time in map(index.symbol, names):
        yield {name: x.shape.index(time) for name, x in graph.inputs.items() if time in x.shape}, True
    if names:
        return
    for name, x in graph.inputs.items():
        for axis, size in enumerate(x.shape):
            if isinstance(size, int) and size > 1 and (recurrent or x.rank <= 3):  # the rows of an image are not time
                alike = {key: axis for key, y in graph.inputs.items() if y.shape[axis : axis + 1] == (size,)}
                yield alike, False
                if len(alike) > 1:
                    yield {name: axis}, False


class _Attempt:
    def __init__(self, old: Graph, axes: dict[str, int], chunk: bool) -> None:
        self.old, self.axes, self.chunk = old, axes, chunk
        self.length = next(old.inputs[name].shape[axis] for name, axis in axes.items())
        size: Index = 1
        if chunk:
            taken = index.symbols(*(size for x in old.inputs.values() for size in x.shape))
            size = self.length if index.symbols(self.length) else index.symbol("_".join(["chunk", *sorted(taken)]))
        self.clock = Clock(Graph(), size, {*old.inputs, *old.outputs})
        needed = {x for node in live_nodes(old) for x in node.inputs} | set(old.outputs.values())
        self.rules = Rules(self.clock, self.length, needed)
        self.parts: dict[Value, Part] = {}

    def build(self) -> Streamed:
        old, new, time = self.old, self.clock.graph, self.rules.time
        new.example = {name: size for name, size in old.example.items() if self.chunk or name not in time}
        new.requirements = {slack: why for slack, why in old.requirements.items() if not index.symbols(slack) & time}
        new.require(self.clock.size - 1, "a chunk needs at least one step")
        self.parts.update((x, self._input(name, x)) for name, x in old.inputs.items())
        for node in live_nodes(old):
            if node.op != "input":
                with new.within(node.layer):
                    outputs = self.rules.lower(node, [self.parts[x] for x in node.inputs])
                self.parts.update(zip(node.outputs, outputs, strict=True))
        axes = {name: self._output(name, y) for name, y in old.outputs.items()}
        state = sorted(self.clock.updates, key=lambda each: list(new.inputs).index(each.name))
        for each in state:
            new.outputs[each.next_name] = ops.reshape(self.clock.updates[each], new.inputs[each.name].shape)
        new.structure = {"tuple": list(new.outputs)}
        return Streamed(rewrite(new), self.axes, axes, state)

    def _input(self, name: str, x: Value) -> Part:
        new, axis = self.clock.graph, self.axes.get(name)
        if axis is None:
            return new.input(name, x.dtype, x.shape)
        if index.symbols(*resized(x.shape, axis, 1)) & self.rules.time:
            raise UnsupportedError(f"the model cannot be streamed: input {name!r} has time on two axes")
        if self.chunk:
            return Timed(new.input(name, x.dtype, resized(x.shape, axis, self.clock.size)), axis, self.length)
        step = new.input(name, x.dtype, x.shape[:axis] + x.shape[axis + 1 :])
        return Timed(ops.unsqueeze(step, axis), axis, self.length)

    def _output(self, name: str, y: Value) -> int | None:
        new, part = self.clock.graph, self.parts[y]
        if not isinstance(part, Timed):
            new.outputs[name] = value_of(part)
            return None
        if part.merged != (1, 1):
            refuse(y.node.layer, f"merges time with another axis in output {name!r}")
        with new.within(y.node.layer):
            part = self.rules.complete(self.clock.delayed(part, 0), y.node.layer)
        if (part.first, part.period) != (0, 1):
            refuse(part.late or y.node.layer, f"leaves output {name!r} with fewer steps than the input")
        new.outputs[name] = part.value if self.chunk else ops.squeeze(part.value, [part.axis])
        return part.axis
