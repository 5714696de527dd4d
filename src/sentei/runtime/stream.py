"""Running a model a step or a chunk at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from sentei.codegen import index
from sentei.errors import SenteiError
from sentei.graph.evaluate import bind_sizes
from sentei.graph.ir import Graph
from sentei.graph.passes import simplify
from sentei.graph.streaming import step_graph
from sentei.runtime import results
from sentei.runtime.precision import for_host
from sentei.targets.host import Executable
from sentei.targets.host.arguments import arrays_for, as_array


class _Compiled:
    """`call(*inputs, *state)` gives the outputs and then the next state."""

    def __init__(self, whole: Graph, precision: str, *, chunk: bool) -> None:
        graph, _, _, state = step_graph(whole, chunk=chunk)
        self.call = Executable(for_host(simplify(graph), precision)).call
        self.outputs = count = len(whole.outputs)
        self.assemble = itemgetter(slice(count)) if results.is_flat(whole) else results.assembler(whole)
        self.state = {each.name: graph.inputs[each.name] for each in state}
        inputs = {name: graph.inputs[name] for name in whole.inputs}
        self.signature = replace(graph, inputs=inputs)  # for checking the user's arguments alone


class StepCode:
    """What all the streams of one net share."""

    def __init__(self, graph: Graph, precision: str) -> None:
        self._graph, self._precision = graph, precision
        self.step = _Compiled(graph, precision, chunk=False)

    @cached_property
    def chunk(self) -> _Compiled:
        return _Compiled(self._graph, self._precision, chunk=True)


class Stream:
    """A batch of sequences in progress. `Net.stream` makes one.

    Streams share nothing that changes, so each may run in a thread of its own. A call that fails leaves the state as
    it was.
    """

    __slots__ = ("_assemble", "_call", "_code", "_outputs", "_state")

    def __init__(self, code: StepCode) -> None:
        self._code = code
        self._call: Callable[..., Any] = code.step.call
        self._assemble, self._outputs = code.step.assemble, code.step.outputs
        self._state: tuple[np.ndarray, ...] = ()  # made by the first call, which tells the batch size

    def step(self, *inputs: Any, **named: Any) -> Any:
        """The model's answer at the next step. Sequences are given, and come back, without their time axis."""
        state = self._state
        if named or not state:
            return self._checked(self._code.step, inputs, named)
        try:
            arrays = self._call(*inputs + state)
        except SenteiError:
            pass  # its message would speak of the state as an input
        else:
            self._state = arrays[self._outputs :]
            return self._assemble(arrays)
        return self._checked(self._code.step, inputs, named)

    def feed(self, *inputs: Any, **named: Any) -> Any:
        """The model's answer to the next chunk, of one step or more, laid out as for a whole sequence."""
        code = self._code.chunk
        if self._state and not named:
            try:
                return self._advance(code, code.call(*inputs + self._state))
            except SenteiError:
                pass
        return self._checked(code, inputs, named)

    def reset(self) -> None:
        """Start again, with any batch size."""
        self._state = ()

    @property
    def state(self) -> dict[str, np.ndarray]:
        """A copy of all that the stream remembers, by name; empty at the start. Assign to it to resume from there."""
        return {name: array.copy() for name, array in zip(self._code.step.state, self._state, strict=False)}

    @state.setter
    def state(self, given: Mapping[str, Any]) -> None:
        wanted = self._code.step.state
        if not isinstance(given, Mapping) or (given and given.keys() != wanted.keys()):
            raise SenteiError(f"the state of this stream is a dict with the keys {', '.join(map(repr, wanted))}")
        arrays = tuple(as_array(name, given[name], x.dtype).copy() for name, x in wanted.items() if given)
        if arrays:
            bind_sizes(Graph(inputs=wanted), [array.shape for array in arrays])
        self._state = arrays

    def _advance(self, code: _Compiled, arrays: tuple[np.ndarray, ...]) -> Any:
        self._state = arrays[code.outputs :]
        return code.assemble(arrays)

    def _checked(self, code: _Compiled, inputs: Sequence[Any], named: Mapping[str, Any]) -> Any:
        arrays = arrays_for(code.signature, inputs, named)
        sizes = bind_sizes(code.signature, [array.shape for array in arrays])
        shapes = [tuple(index.evaluate(size, sizes) for size in x.shape) for x in code.state.values()]
        state = self._state or [np.zeros(shape, x.dtype) for shape, x in zip(shapes, code.state.values(), strict=True)]
        for name, array, shape in zip(code.state, state, shapes, strict=True):
            if array.shape != shape:
                raise SenteiError(
                    f"the stream's state {name!r} has shape {list(array.shape)}, but this input needs {list(shape)}: "
                    "call reset() before changing the batch size"
                )
        return self._advance(code, code.call(*arrays, *state))

    def __repr__(self) -> str:
        listing = ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in self._code.step.state.items())
        return f"<Stream with state ({listing})>"
