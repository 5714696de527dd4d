"""Sizes: PyTorch's SymPy expressions as indices, and the arithmetic that a model does on its sizes in Python."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import Any

from sentei.codegen import index
from sentei.codegen.index import Expr, Index
from sentei.graph import composite, ops
from sentei.graph.ir import Graph, Value
from sentei.graph.operators import FLOAT


class MustBeFixed(Exception):
    """The model can be lowered only if these size symbols are given their values in the example."""

    def __init__(self, symbols: Iterable[str], reason: str) -> None:
        super().__init__(reason)
        self.symbols = set(symbols)


def fixed(sizes: Any, reason: str) -> Any:
    """A size, or a list of them, that has to be known before the model runs."""
    found = index.symbols(*(sizes if isinstance(sizes, list | tuple) else [sizes]))
    if found:
        raise MustBeFixed(found, reason)
    return sizes


@dataclass(frozen=True)
class Ratio:
    """A float made from sizes, kept exact so that rounding it gives a size again."""

    numerator: Index
    denominator: Index

    @staticmethod
    def of(number: Any) -> Ratio | None:
        if isinstance(number, float) and math.isfinite(number) and Fraction(number).denominator <= 1024:
            return Ratio(*number.as_integer_ratio())
        return Ratio(number, 1) if isinstance(number, int | Expr) else number if isinstance(number, Ratio) else None


def as_operand(graph: Graph, number: Any) -> Any:
    """A ratio as a float value. Anything else stays as it is."""
    return graph.lift(number.numerator, FLOAT) / number.denominator if isinstance(number, Ratio) else number


_ON_INDICES = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "neg", "pos")},
    **dict.fromkeys(("trunc", "floor", "ceil", "sym_int", "round"), lambda a: a),
    "mod": lambda a, b: a - a // b * b,
    "sym_min": index.minimum,
    "sym_max": index.maximum,
}
_ON_RATIOS: dict[str, Callable[..., Any]] = {
    "sym_float": Ratio,
    "add": lambda a, b, c, d: Ratio(a * d + c * b, b * d),
    "sub": lambda a, b, c, d: Ratio(a * d - c * b, b * d),
    "mul": lambda a, b, c, d: Ratio(a * c, b * d),
    "truediv": lambda a, b, c, d: Ratio(a * d, b * c),
    "neg": lambda a, b: Ratio(-a, b),
    "floor": operator.floordiv,
    "ceil": index.ceil_div,
}
_ON_VALUES = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "neg")},
    "pow": composite.power,
    "sym_float": lambda a: a,
    "sym_sqrt": lambda a: ops.apply("sqrt", a),
    "sqrt": lambda a: ops.apply("sqrt", a),
}


def scalar_operation(graph: Graph, name: str, operands: list[Any]) -> Any:
    """A Python operator on sizes, or None if the result cannot be kept symbolic."""
    if name == "sym_sum":
        return sum(operands[0])
    if all(isinstance(x, int | Expr) for x in operands):
        if name in _ON_INDICES:
            return _ON_INDICES[name](*operands)
        if name == "pow" and isinstance(operands[1], int) and operands[1] >= 0:
            return index.product([operands[0]] * operands[1])
    ratios = [ratio for ratio in map(Ratio.of, operands) if ratio]
    if len(ratios) == len(operands):
        if name in ("trunc", "sym_int"):
            graph.require(ratios[0].numerator, "a size would be negative")
            name = "floor"
        if name in _ON_RATIOS:
            return _ON_RATIOS[name](*(part for ratio in ratios for part in (ratio.numerator, ratio.denominator)))
    if name in _ON_VALUES:
        values: list[Value] = [graph.lift(as_operand(graph, x), FLOAT) for x in operands]
        return _ON_VALUES[name](*values)
    return None


_FUNCTIONS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Min": index.minimum,
    "Max": index.maximum,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), _ON_INDICES["mod"]),
}
_SLACKS = {  # of the left side less the right
    "==": lambda d: [d, -d],
    "!=": lambda d: [d * d - 1],
    ">=": lambda d: [d],
    ">": lambda d: [d - 1],
    "<=": lambda d: [-d],
    "<": lambda d: [-d - 1],
}


class Symbols:
    """What each of PyTorch's size symbols is in the graph: a symbol of ours, or a number."""

    def __init__(self, sizes: Mapping[Any, Index]) -> None:
        self.sizes = sizes

    def names(self, expression: Any) -> set[str]:
        return index.symbols(*(self.sizes.get(each, 0) for each in expression.free_symbols))

    def bound(self, expression: Any) -> Any:
        return expression.subs({each: size for each, size in self.sizes.items() if isinstance(size, int)})

    def index(self, expression: Any) -> Index:
        """Raises KeyError for what an index cannot express."""
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            return self.sizes[expression]
        parts = [self.index(argument) for argument in expression.args]
        if expression.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
            return index.product(parts[:1] * parts[1])
        return reduce(_FUNCTIONS[type(expression).__name__], parts)

    def slacks(self, condition: Any, reason: str) -> list[Index]:
        """Indices that are all at least zero exactly when the condition holds."""
        if not self.names(condition):
            return [-1] if self.bound(condition) == False else []  # noqa: E712 (SymPy's own false)
        if type(condition).__name__ == "And":
            return [slack for part in condition.args for slack in self.slacks(part, reason)]
        try:
            return _SLACKS[getattr(condition, "rel_op", "")](self.index(condition.lhs) - self.index(condition.rhs))
        except KeyError:
            raise MustBeFixed(self.names(condition), reason) from None
