"""Shape arithmetic. A file computes shapes with ordinary operators; this reads those nodes back as symbolic sizes.

So each operator is imported in one way only, and the arithmetic is left behind as dead nodes unless it is used as data.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import numpy as np

from sentei.codegen import index
from sentei.codegen.index import Expr, Index
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph import operators, ops
from sentei.graph.ir import Graph, Node, Value

_MOST_ENTRIES = 64
_MOVES = ("reshape", "transpose", "expand", "slice", "concat", "pad")


class NotConstantError(UnsupportedError):
    """Something that must be known before the model runs depends on the contents of `inputs`."""

    def __init__(self, role: str, value: Value) -> None:
        self.inputs = [node.attrs["name"] for node in ancestors(value) if node.op == "input"]
        if self.inputs:
            example = ", ".join(f"{name!r}: ..." for name in self.inputs)
            cause = f"the contents of an input; if that never changes, fix it with constants={{{example}}}"
        else:
            cause = "a free size; fix that size with dynamic="
        super().__init__(f"{role} that depends on {cause}")


def ancestors(value: Value) -> list[Node]:
    """The nodes that `value` is computed from, in order."""
    found = {value.node}
    for node in reversed(value.graph.nodes):
        if node in found:
            found.update(x.node for x in node.inputs)
    return [node for node in value.graph.nodes if node in found]


@dataclass(frozen=True)
class Ratio:
    """A float that is made from sizes, such as a height times 0.5."""

    top: Index
    bottom: int = 1  # positive


class _Unknown(Exception):
    """A value is not a function of the sizes that an `Index` can express."""


class Sizes:
    """The symbolic contents of a graph's small values."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._entries: dict[Value, np.ndarray] = {}  # object arrays of Index, Ratio or bool
        self._opaque: set[Value] = set()  # those that cannot be read without deciding anything

    def holds(self, slack: Index, reason: str, default: bool | None = None) -> bool:
        """Whether `slack >= 0`. Where that varies, the example or else `default` decides, and calls must agree."""
        for answer, claim in ((True, slack), (False, -slack - 1)):
            if index.is_non_negative(claim) or claim in self.graph.requirements:
                return answer
        if self.graph.example:
            default = index.evaluate(slack, self.graph.example) >= 0
        if default is None:
            raise SenteiError(f"{reason}, here {', '.join(sorted(index.symbols(slack)))}: give example_inputs")
        claim = slack if default else -slack - 1
        self.graph.require(claim, f"{reason}, and it was compiled for {claim} >= 0")
        return default

    def fixed(self, size: Index, reason: str) -> int:
        """A size that must be a number: the example's, which calls must then keep."""
        if isinstance(size, int):
            return size
        if not self.graph.example:
            raise SenteiError(f"{reason}, but it is {size}: give example_inputs")
        number = index.evaluate(size, self.graph.example)
        self.graph.require_equal(size, number, reason)
        return number

    def simplify(self, value: Value) -> Value:
        """`value`, cut loose from the arithmetic that made it if it is a constant or a few sizes."""
        if value.data is not None or (entries := self.entries(value)) is None:
            return value
        plain = [entry.top if isinstance(entry, Ratio) else entry for entry in entries.flat]
        if not any(isinstance(entry, Expr) for entry in plain):
            numbers = [index.static(x.top) / x.bottom if isinstance(x, Ratio) else x for x in entries.flat]
            return self.graph.constant(np.reshape(numbers, entries.shape), value.dtype)
        return self.tensor(plain, entries.shape) if value.dtype == np.int64 else value

    def tensor(self, sizes: list[Index], shape: tuple[int, ...]) -> Value:
        """Sizes as an int64 value."""
        if not any(isinstance(size, Expr) for size in sizes):
            return self.graph.constant(np.reshape(np.array(sizes, np.int64), shape))
        value = ops.reshape(ops.concat([ops.reshape(self.graph.lift(size, np.int64), [1]) for size in sizes], 0), shape)
        self._entries[value] = _objects(sizes, shape)
        return value

    def read(self, value: Value, role: str) -> list[Index]:
        """The integers or booleans in `value`, flattened. Comparisons of free sizes are decided as in `holds`."""
        if value.dtype.kind == "f":
            raise SenteiError(f"{role} must be integers, not floats")
        if value.data is not None:
            return [int(entry) for entry in value.data.flat]
        entries = self.entries(value, decide=True)
        if entries is not None:
            return [entry if isinstance(entry, Expr) else int(entry) for entry in entries.flat]
        return [int(entry) for entry in self.array(value, role).flat]

    def array(self, value: Value, role: str) -> np.ndarray:
        """The contents of `value`. Sizes that they depend on are fixed at the example's."""
        if value.data is not None:
            return value.data
        nodes = ancestors(value)
        if any(node.op == "input" for node in nodes) or not self.graph.example:
            raise NotConstantError(role, value)
        arrays: dict[Value, Any] = {}
        reason = f"{role} depends on this size"
        for node in nodes:
            attrs = {name: self._fixed_attribute(attr, reason) for name, attr in node.attrs.items()}
            inputs = [arrays[x] for x in node.inputs]
            results = (attrs["data"],) if node.op == "constant" else operators.compute(node.op, inputs, attrs)
            arrays.update((y, np.asarray(result, y.dtype)) for y, result in zip(node.outputs, results, strict=True))
        return np.asarray(arrays[value])

    def _fixed_attribute(self, attr: Any, reason: str) -> Any:
        if type(attr) is tuple:
            return tuple(self._fixed_attribute(item, reason) for item in attr)
        return self.fixed(attr, reason) if isinstance(attr, Expr) else attr

    def entries(self, value: Value, decide: bool = False) -> np.ndarray | None:
        """`value` as an object array, or None if it is not a small function of the sizes."""
        if value in self._entries or (value in self._opaque and not decide):
            return self._entries.get(value)
        try:
            self._entries[value] = self._interpret(value, decide)
        except _Unknown:
            self._opaque.add(value)
        return self._entries.get(value)

    def _interpret(self, value: Value, decide: bool) -> np.ndarray:
        node, count = value.node, index.product(value.shape)
        if isinstance(count, Expr) or count > _MOST_ENTRIES or index.symbols(*value.shape):
            raise _Unknown
        if node.op == "size":
            return _objects([node.attrs["size"]], ())
        if value.data is not None:
            numbers = value.data.ravel().tolist()
            return _objects([_ratio(x) if isinstance(x, float) else x for x in numbers], value.data.shape)
        known = node.op in (*_MOVES, *operators.ELEMENTWISE, "gather", "reduce")
        if not known or operators.free_symbols(node.attrs):
            raise _Unknown
        inputs = []
        for x in node.inputs:
            if (entries := self.entries(x, decide)) is None:
                raise _Unknown
            inputs.append(entries)
        if node.op == "gather":
            if any(isinstance(entry, Expr) for entry in inputs[1].flat):
                raise _Unknown
            inputs[1] = inputs[1].astype(np.int64)
        if node.op in (*_MOVES, "gather"):
            return np.asarray(operators.compute(node.op, inputs, node.attrs)[0], object)
        if node.op == "reduce":
            if value.shape != (1,) or not inputs[0].size:
                raise _Unknown
            op = "add" if node.attrs["kind"] == "sum" else node.attrs["kind"]
            return _objects([reduce(partial(self._scalar, op, value.dtype, decide), inputs[0].flat)], (1,))
        columns = [x.ravel() for x in np.broadcast_arrays(*inputs)]
        results = [self._scalar(node.op, value.dtype, decide, *row) for row in zip(*columns, strict=True)]
        return _objects(results, tuple(map(index.static, value.shape)))

    def _scalar(self, op: str, dtype: np.dtype, decide: bool, *operands: Any) -> Any:
        def holds(slack: Index) -> bool:
            if not (decide or index.is_non_negative(slack) or index.is_non_negative(-slack - 1)):
                raise _Unknown
            return self.holds(slack, "the model's path depends on a size")

        def truncated(top: Index, bottom: Index) -> Index:
            if isinstance(bottom, int) and bottom <= 0:
                return truncated(-top, -bottom) if bottom else 0
            if (exact := index.exact_quotient(top, bottom)) is not None:
                return exact
            if decide:
                self.holds(top, "the model divides a size", default=True)
            return top // bottom if holds(top) else -(-top // bottom)

        if op in ("and", "or", "not", "where"):
            first, *rest = operands
            return (rest[0] if first else rest[1]) if op == "where" else _LOGIC[op](first, *rest)
        if op == "check" and operands[1]:
            return operands[0]
        a, b = (x if isinstance(x, Ratio) else Ratio(x + 0) for x in (operands[0], operands[-1]))
        left, right, bottom = a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom
        match op:
            case "less":
                return holds(right - left - 1)
            case "less_equal":
                return holds(right - left)
            case "equal":
                apart = index.is_non_negative(left - right - 1) or index.is_non_negative(right - left - 1)
                return not apart and holds(left - right) and holds(right - left)
            case "cast" if dtype.kind == "b":
                return not self._scalar("equal", dtype, decide, a, 0)
            case "cast" if dtype.kind == "f":
                return a
            case "cast" if dtype.itemsize >= 4:
                return truncated(a.top, a.bottom)
            case "div" if dtype.kind == "i":
                return truncated(left, right)
            case "div" if isinstance(right, int) and right > 0:
                result = Ratio(left, right)
            case "add" | "sub":
                result = Ratio(left + right if op == "add" else left - right, bottom)
            case "min" | "max":
                result = Ratio(index.minimum(left, right) if op == "min" else index.maximum(left, right), bottom)
            case "mul":
                result = Ratio(a.top * b.top, bottom)
            case "neg" | "abs":
                result = Ratio(a.top if op == "abs" and holds(a.top) else -a.top, a.bottom)
            case "floor":
                result = Ratio(a.top // a.bottom)
            case _:
                raise _Unknown
        return result if dtype.kind == "f" else result.top


_LOGIC: dict[str, Any] = {"and": lambda a, b: a and b, "or": lambda a, b: a or b, "not": lambda a: not a}


def _ratio(number: float) -> Ratio:
    """Only a short fraction: with a longer one, float32 would round where exact arithmetic does not."""
    if not abs(number) < 2**24 or Fraction(number).denominator > 256:
        raise _Unknown
    return Ratio(*number.as_integer_ratio())


def _objects(entries: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    array = np.empty(len(entries), object)
    array[:] = entries
    return array.reshape(shape)
