"""An ONNX graph under construction: unique names, weights, and symbolic sizes as tensors."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from sentei.codegen import index
from sentei.codegen.index import Atom, Expr, Index
from sentei.graph.ir import Graph, Value

Input = Value | np.ndarray | str | None  # a string names a tensor, and None leaves an optional input out

_SIZE_OPERATORS = {"div": "Div", "min": "Min", "max": "Max"}


class Writer:
    """Nodes that turn out not to be needed are dropped by `finish`, so patterns may overlap."""

    def __init__(self, graph: Graph, outer: "Writer | None" = None) -> None:
        """`outer` is the writer of the graph that this one is a body in."""
        self.graph = graph
        self.layer = ""
        self.names: dict[Value, str] = {}
        self._taken: dict[str, int] = outer._taken if outer else {}
        self._nodes: list[onnx.NodeProto] = []
        self._weights: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._sizes: dict[Any, str] = {}
        for name, x in graph.inputs.items():
            self.names[x] = self._unique(name)
        self._outputs = [self._unique(name) for name in graph.outputs]

    def _unique(self, name: str) -> str:
        stem = name = name or "value"
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken[name] = 0
        return name

    def name(self, x: Input) -> str:
        if isinstance(x, Value):
            return self.names[x] if x.data is None else self.name(x.data)
        if x is None or isinstance(x, str):
            return x or ""
        array = np.asarray(x)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._weights:
            self._weights[key] = numpy_helper.from_array(array, self._unique(f"{self.layer}/constant"))
        return self._weights[key].name

    def add(self, op: str, *inputs: Input, **attrs: Any) -> str:
        return self.add_all(op, 1, *inputs, **attrs)[0]

    def add_all(self, op: str, count: int, *inputs: Input, **attrs: Any) -> list[str]:
        """Add a node with `count` outputs. Attributes that are None are left out."""
        names = [self.name(x) for x in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self._unique(f"{self.layer}/{op}") for _ in range(count)]
        self._nodes.append(helper.make_node(op, names, outputs, name=self._unique(f"{outputs[0]}.node"), **attrs))
        return outputs

    def cast(self, x: Input, dtype: Any) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def sizes(self, sizes: Sequence[Index]) -> str:
        """An int64 vector."""
        if not any(isinstance(size, Expr) for size in sizes):
            return self.name(np.array(sizes, np.int64))
        key = tuple(sizes)
        if key not in self._sizes:
            parts = [self._polynomial(size) if isinstance(size, Expr) else self.sizes([size]) for size in sizes]
            self._sizes[key] = self.add("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
        return self._sizes[key]

    def scalar(self, size: Index) -> str:
        """An int64 without axes."""
        if isinstance(size, int):
            return self.name(np.array(size, np.int64))
        return self.add("Squeeze", self.sizes([size]), self.sizes([0]))

    def _polynomial(self, size: Expr) -> str:
        if size not in self._sizes:
            terms = []
            for monomial, coefficient in index.terms(size).items():
                factors = [self._atom(atom) for atom in monomial]
                factors += [self.sizes([coefficient])] if coefficient != 1 or not factors else []
                terms.append(reduce(lambda a, b: self.add("Mul", a, b), factors))
            self._sizes[size] = reduce(lambda a, b: self.add("Add", a, b), terms)
        return self._sizes[size]

    def _atom(self, atom: Atom) -> str:
        if atom.text not in self._sizes:
            if atom.args:
                name = self.add(_SIZE_OPERATORS[atom.op], *(self.sizes([arg]) for arg in atom.args))
            else:
                size = index.symbol(atom.text)
                x = next(x for x in self.graph.inputs.values() if size in x.shape)
                name = self.add("Gather", self.add("Shape", x), self.sizes([x.shape.index(size)]), axis=0)
            self._sizes[atom.text] = name
        return self._sizes[atom.text]

    def finish(self, title: str) -> onnx.GraphProto:
        made = {name for node in self._nodes for name in node.output}
        renamed: dict[str, str] = {}
        for name, y in zip(self._outputs, self.graph.outputs.values(), strict=True):
            if self.name(y) in made and self.name(y) not in renamed:
                renamed[self.name(y)] = name
            else:  # an input, a constant, or the same as another output
                self._nodes.append(helper.make_node("Identity", [self.name(y)], [name], name=self._unique("identity")))
        needed, nodes = set(self._outputs), []
        for node in reversed(self._nodes):
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                nodes.append(node)
        inputs = [_describe(self.names[x], x) for x in self.graph.inputs.values()]
        outputs = [_describe(name, y) for name, y in zip(self._outputs, self.graph.outputs.values(), strict=True)]
        weights = [tensor for tensor in self._weights.values() if tensor.name in needed]
        return helper.make_graph(nodes[::-1], title, inputs, outputs, weights)


def _describe(name: str, value: Value) -> onnx.ValueInfoProto:
    """A size that is a formula stays unnamed."""
    shape = [size if isinstance(size, int) else str(size) if str(size).isidentifier() else None for size in value.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
