"""The graph: values with symbolic shapes, the nodes that make them, and what the sizes must satisfy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sentei.codegen.index import Expr, Index, is_non_negative
from sentei.errors import SenteiError
from sentei.graph import operators
from sentei.graph.operators import ELEMENTWISE, FLOAT, Shape


@dataclass(eq=False, repr=False)
class Value:
    """A tensor. Arithmetic on it adds nodes to its graph; a Python number takes the tensor's dtype."""

    graph: Graph
    node: Node
    dtype: np.dtype
    shape: Shape

    __array_ufunc__ = None  # so that array * value reaches __rmul__

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def data(self) -> np.ndarray | None:
        """The contents, if they are known before the graph runs."""
        return self.node.attrs["data"] if self.node.op == "constant" else None

    def __repr__(self) -> str:
        return f"{self.node.op}: {self.dtype}{list(self.shape)}"

    def __add__(self, other: Operand) -> Value:
        return self.graph.apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.graph.apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.graph.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.graph.apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.graph.apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.graph.apply("div", other, self)

    def __neg__(self) -> Value:
        return self.graph.apply("neg", self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand = Value | np.ndarray | Expr | float


@dataclass(eq=False, repr=False)
class Node:
    """One use of an operator. Attributes are plain data: numbers, indices, strings, tuples, arrays or a `Cell`."""

    op: str
    inputs: tuple[Value, ...]
    attrs: dict[str, Any]
    layer: str  # the user's name for the layer that it came from; any text
    outputs: tuple[Value, ...] = ()

    @property
    def output(self) -> Value:
        return self.outputs[0]


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in an order that runs. Each size symbol is the whole extent of at least one input axis."""

    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    requirements: dict[Index, str] = field(default_factory=dict)  # each must be >= 0, for the reason given
    example: dict[str, int] = field(default_factory=dict)  # the size symbols in the user's example, where known
    # What a call returns: an output's name, None, or {"tuple": [...]}, {"list": [...]}, {"dict": {...}} of them.
    structure: Any = None
    layer: str = ""

    @contextmanager
    def within(self, layer: str) -> Iterator[None]:
        """Credit the nodes made inside to the named layer."""
        outer, self.layer = self.layer, layer
        try:
            yield
        finally:
            self.layer = outer

    def input(self, name: str, dtype: Any, shape: Shape) -> Value:
        self.inputs[name] = self._append("input", (), {"name": name}, [(operators.checked_dtype(dtype), shape)]).output
        return self.inputs[name]

    def constant(self, data: Any, dtype: Any = None) -> Value:
        """Floats of any width become float32."""
        data = np.asarray(data, dtype)
        if data.dtype.kind == "f":
            with np.errstate(over="ignore"):
                data = data.astype(FLOAT, copy=False)
        return self._append("constant", (), {"data": data}, [(operators.checked_dtype(data.dtype), data.shape)]).output

    def add(self, op: str, *inputs: Value, **attrs: Any) -> Value:
        """Add a primitive with one output. graph/operators.py lists them, and graph/ops.py has friendlier forms."""
        return self.add_all(op, *inputs, **attrs)[0]

    def add_all(self, op: str, *inputs: Value, **attrs: Any) -> tuple[Value, ...]:
        """Add a primitive, or its result if that is known already."""
        operator = operators.OPERATORS[op]
        types = operator.infer(self, *inputs, **attrs)
        if op == "check" and inputs[1].data is not None and inputs[1].data.all() and types[0][1] == inputs[0].shape:
            return inputs[:1]
        known = all(x.data is not None for x in inputs) and not operators.free_symbols(attrs)
        if not known:
            return self._append(op, inputs, attrs, types).outputs
        results = operators.compute(op, [x.data for x in inputs], attrs)
        return tuple(self.constant(result, dtype) for result, (dtype, _) in zip(results, types, strict=True))

    def apply(self, op: str, *operands: Operand, **attrs: Any) -> Value:
        """Add an elementwise operator. Operands broadcast as in NumPy, but dtypes are never promoted."""
        numbers = [x for x, role in zip(operands, ELEMENTWISE[op].roles, strict=True) if role != "b"]
        dtype = next((x.dtype for x in numbers if isinstance(x, Value)), FLOAT)
        inputs = [
            self.lift(x, bool if role == "b" else dtype)
            for x, role in zip(operands, ELEMENTWISE[op].roles, strict=True)
        ]
        return self.add(op, *inputs, **attrs)

    def lift(self, operand: Operand, dtype: Any) -> Value:
        """A value as it is; a number, array or symbolic size as a value of `dtype`."""
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Expr):
            size = self.add("size", size=operand)
            return size if size.dtype == dtype else self.add("cast", size, dtype=np.dtype(dtype).name)
        return self.constant(operand, dtype)

    def require(self, slack: Index, reason: str) -> None:
        """Insist on `slack >= 0`: now if that can be decided, and otherwise on every call."""
        if is_non_negative(slack):
            return
        reason = f"{self.layer}: {reason}" if self.layer else reason
        if isinstance(slack, int):
            raise SenteiError(reason)
        self.requirements.setdefault(slack, reason)

    def require_equal(self, a: Index, b: Index, reason: str) -> Index:
        """Insist on `a == b`, and return the simpler of the two."""
        if a != b:
            self.require(a - b, f"{reason} ({a} and {b} must be equal)")
            self.require(b - a, f"{reason} ({a} and {b} must be equal)")
        return b if isinstance(b, int) else a

    def readers(self) -> dict[Value, list[Node]]:
        """For every value, the nodes that read it, once each."""
        readers: dict[Value, list[Node]] = {value: [] for node in self.nodes for value in node.outputs}
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
        return readers

    def _append(self, op: str, inputs: tuple[Value, ...], attrs: dict[str, Any], types: operators.Types) -> Node:
        node = Node(op, inputs, attrs, self.layer)
        node.outputs = tuple(Value(self, node, dtype, tuple(shape)) for dtype, shape in types)
        self.nodes.append(node)
        return node

    def __str__(self) -> str:
        number = {value: i for i, value in enumerate(value for node in self.nodes for value in node.outputs)}
        lines = []
        for node in self.nodes:
            plain = [f"{k}={v}" for k, v in node.attrs.items() if isinstance(v, int | str | tuple | Expr)]
            arguments = ", ".join([f"%{number[x]}" for x in node.inputs] + plain)
            results = ", ".join(f"%{number[y]}: {y.dtype}{list(y.shape)}" for y in node.outputs)
            lines.append(f"{results} = {node.op}({arguments})  # {node.layer}")
        return "\n".join([*lines, "return " + ", ".join(f"{k}=%{number[y]}" for k, y in self.outputs.items())])
