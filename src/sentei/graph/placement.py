"""Decides where each value lives. A result goes straight into the output, concatenation or padding that wants it."""

from collections.abc import Sequence

import numpy as np

from sentei.codegen.index import product
from sentei.codegen.ir import Buffer
from sentei.graph.ir import Graph, Node, Value
from sentei.kernels.views import View


def constant_view(name: str, data: np.ndarray, order: Sequence[int] | None = None) -> View:
    """Stores only one position of each axis along which `data` repeats."""
    shape = data.shape
    for axis in range(data.ndim):
        first = data[(slice(None),) * axis + (slice(1),)]
        if data.strides[axis] == 0 or (data.tobytes() == np.broadcast_to(first, data.shape).tobytes()):
            data = first
    stored = np.array(data.transpose(order or range(data.ndim)), order="C")
    return View.dense(Buffer(name, data.dtype, data.size, "constant", stored), data.shape, order).expanded(shape)


def scratch_view(value: Value, order: Sequence[int] | None = None) -> View:
    return View.dense(Buffer("tensor", value.dtype, product(value.shape), "scratch"), value.shape, order)


def part_of(whole: View, node: Node, position: int) -> View:
    """Where an input of a `concat` or `pad` goes in its result."""
    shape = node.inputs[position].shape
    if node.op == "pad":
        for axis, start in enumerate(node.attrs["before"]):
            whole = whole.sliced(axis, start, shape[axis])
        return whole
    axis = node.attrs["axis"]
    return whole.sliced(axis, sum(x.shape[axis] for x in node.inputs[:position]), shape[axis])


class Placement:
    def __init__(self, graph: Graph) -> None:
        self.readers = graph.readers()
        self.inputs = [_whole(x, f"input{i or ''}", "input") for i, x in enumerate(graph.inputs.values())]
        self.outputs = [_whole(y, f"output{i or ''}", "output") for i, y in enumerate(graph.outputs.values())]
        self._output_of = dict(zip(graph.outputs.values(), self.outputs, strict=True))
        self._views = dict(zip(graph.inputs.values(), self.inputs, strict=True))

    def __getitem__(self, value: Value) -> View:
        if value not in self._views and value.data is not None:
            self._views[value] = constant_view("constant", value.data)
        return self._views[value]

    def __setitem__(self, value: Value, view: View) -> None:
        self._views[value] = view

    def is_output(self, value: Value) -> bool:
        return value in self._output_of

    def is_read(self, value: Value) -> bool:
        return bool(self.readers[value]) or self.is_output(value)

    def allocate(self, value: Value, order: Sequence[int] | None = None) -> View:
        """Room for a result that is best written with its axes in `order`. Only the innermost is sure to be so."""
        if value not in self._views:
            order = list(order or range(value.rank))
            home = self._home(value, order)
            innermost = [axis for axis in order if value.shape[axis] != 1][-1:]
            if home is None or any(home.strides[axis] != 1 for axis in innermost):
                home = scratch_view(value, order)
            self._views[value] = home
        return self._views[value]

    def _home(self, value: Value, order: list[int]) -> View | None:
        """A place that would save a later copy."""
        if self.is_output(value):
            return self._output_of[value]
        for node in self.readers[value]:
            home = None
            if node.op in ("concat", "pad"):
                home = part_of(self.allocate(node.output, order), node, node.inputs.index(value))
            elif node.op == "transpose":
                back = np.argsort(node.attrs["order"]).tolist()
                home = self._home(node.output, [back[axis] for axis in order])
                home = home and home.transposed(back)
            elif node.op == "reshape":
                home = self._home(node.output, list(range(node.output.rank)))
                home = home and home.reshaped(value.shape)
            if home:
                return home
        return None


def _whole(value: Value, name: str, role: str) -> View:
    return View.dense(Buffer(name, value.dtype, product(value.shape), role), value.shape)  # type: ignore[arg-type]
