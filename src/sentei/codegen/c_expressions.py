"""Prints one scalar instruction as a C expression.

The builder's integers wrap, while signed overflow in C is undefined. So each integer expression carries its range.
Where the result provably fits, the operator is printed; elsewhere, a helper that goes through unsigned arithmetic.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from sentei.codegen.builder import BOOL, FLOAT, INT32
from sentei.codegen.index import Atom, Index, spell, terms
from sentei.codegen.ir import Value

Range = tuple[int, int]
Use = Callable[[str], str]  # notes that a helper is needed, and gives its name in the file


class Binding(IntEnum):
    """How tightly an expression holds together. Operators whose order people misremember share one level."""

    CHOICE = 0
    LOGIC = 1
    COMPARISON = 2
    BITS = 3
    SUM = 4
    PRODUCT = 5
    UNARY = 6
    ATOM = 7


@dataclass(frozen=True)
class Expression:
    text: str
    binding: Binding = Binding.ATOM
    range: Range | None = None  # of an integer, where it is narrower than that of its type
    negated: "Expression | None" = None  # where this starts with a minus that a sum can take over

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_BITS = {"and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"}
OPERATORS = _ARITHMETIC | _BITS
COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_MIRRORED = {"<": ">", "<=": ">=", "==": "==", "!=": "!="}
_CALLS = {"abs": "magnitude", "sqrt": "square_root"}
_EXACT: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "shift_left": lambda a, n: a << min(max(n, 0), 64),
    "shift_right": lambda a, n: a >> max(n, 0),
}


def type_name(dtype: np.dtype) -> str:
    return "float" if dtype == FLOAT else "bool" if dtype == BOOL else f"{dtype.name}_t"


def literal(number: float, dtype: np.dtype, use: Use) -> str:
    """The shortest text that reads back as exactly this number."""
    if dtype == BOOL:
        return "true" if number else "false"
    if dtype != FLOAT:
        return f"INT{8 * dtype.itemsize}_MIN" if dtype.itemsize >= 4 and number == _limits(dtype)[0] else str(number)
    if math.isfinite(number):
        return f"{np.float32(number)!s}f"
    infinity = use("FLOAT_INFINITY")
    return infinity.replace("INFINITY", "NAN") if math.isnan(number) else "-" * (number < 0) + infinity


def constant(value: Value, use: Use) -> Expression:
    text = literal(value.detail, value.dtype, use)
    if value.dtype == INT32 and value.detail >= 1 << 16:
        text = f"0x{value.detail:X}"
    known = (value.detail, value.detail) if value.dtype.kind == "i" else None
    if text[0] != "-":
        return Expression(text, Binding.ATOM, known)
    return Expression(text, Binding.UNARY, known, Expression(text[1:]))


def index(number: Index, names: Mapping[str, str]) -> Expression:
    def atom(part: Atom) -> str:
        if not part.args:
            return names[part.text]
        a, b = (index(arg, names) for arg in part.args)
        if part.op == "div":
            return f"({a.within(Binding.PRODUCT)} / {b.within(Binding.UNARY)})"
        return f"({a.text} {'<' if part.op == 'min' else '>'} {b.text} ? {a.text} : {b.text})"

    text = spell(number, atom)
    return Expression(
        text, Binding.ATOM if text.isalnum() else Binding.SUM if len(terms(number)) > 1 else Binding.PRODUCT
    )


def call(name: str, *args: Expression) -> Expression:
    return Expression(f"{name}({', '.join(arg.text for arg in args)})")


def cast(x: Expression, dtype: np.dtype, known: Range | None = None) -> Expression:
    return Expression(f"({type_name(dtype)}){x.within(Binding.UNARY)}", Binding.UNARY, known)


def negated(x: Expression) -> Expression:
    return Expression(f"-{x.within(Binding.ATOM)}", Binding.UNARY, negated=x)


def instruction(value: Value, args: list[Expression], use: Use) -> Expression:
    """Any instruction that reads nothing but its arguments."""
    op, dtype = value.op, value.dtype
    if op in COMPARISONS:
        return _compare(value, *args)
    if op == "select":
        condition, yes, no = (arg.within(Binding.LOGIC) for arg in args)
        ranges = [_range(arg, dtype) for arg in args[1:]] if dtype.kind == "i" else []
        known = (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None
        return Expression(f"{condition} ? {yes} : {no}", Binding.CHOICE, known)
    if op == "convert":
        return _convert(value, args[0], use)
    if op == "bitcast":
        return (
            args[0] if value.args[0].dtype == dtype else call(use("float_of" if dtype == FLOAT else "bits_of"), *args)
        )
    if op == "neg":
        return negated(*args)
    if op == "fma":  # C has none without libm
        return infix("add", infix("mul", *args[:2]), args[2])
    if op not in OPERATORS:
        return call(use(_CALLS.get(op, op)), *args)
    if dtype == BOOL:
        return _logic(op, *args)
    return infix(op, *args) if dtype == FLOAT else _integer(op, dtype, args[0], args[1], use)


def _limits(dtype: np.dtype) -> Range:
    half = 1 << 8 * dtype.itemsize - 1
    return -half, half - 1


def _range(x: Expression, dtype: np.dtype) -> Range:
    return x.range or _limits(dtype)


def _fits(known: Range, dtype: np.dtype) -> bool:
    low, high = _limits(dtype)
    return low <= known[0] and known[1] <= high


def infix(op: str, a: Expression, b: Expression) -> Expression:
    if op in _BITS:
        return Expression(f"{a.within(Binding.UNARY)} {_BITS[op]} {b.within(Binding.UNARY)}", Binding.BITS)
    if op == "add" and b.negated:
        op, b = "sub", b.negated
    elif op == "add" and a.negated:
        return infix("sub", b, a.negated)
    elif op == "mul" and b.negated and b.range is None:
        return replace(infix(op, a, replace(b, negated=None)), negated=infix(op, a, b.negated))
    binding = Binding.SUM if op in ("add", "sub") else Binding.PRODUCT
    return Expression(f"{a.within(binding)} {_ARITHMETIC[op]} {b.within(binding + 1)}", binding)


def _logic(op: str, a: Expression, b: Expression) -> Expression:
    if op == "xor" and b.text == "true":
        return Expression(f"!{a.within(Binding.ATOM)}", Binding.UNARY)
    if op == "xor":
        return Expression(f"{a.within(Binding.ATOM)} != {b.within(Binding.ATOM)}", Binding.COMPARISON)
    sign = "&&" if op == "and" else "||"
    return Expression(f"{a.within(Binding.COMPARISON)} {sign} {b.within(Binding.COMPARISON)}", Binding.LOGIC)


def _integer(op: str, dtype: np.dtype, a: Expression, b: Expression, use: Use) -> Expression:
    """An int64 expression always has that type in C, but for a constant. Narrower ones are promoted to int."""
    left, right = _range(a, dtype), _range(b, dtype)
    if dtype.itemsize == 8 and left[0] == left[1] and (right[0] == right[1] or op.startswith("shift")):
        a = cast(a, dtype)
    if op not in _EXACT:
        masks = [high for low, high in (left, right) if low >= 0]
        return replace(infix(op, a, b), range=(0, min(masks)) if op == "and" and masks else None)
    corners = [_EXACT[op](x, y) for x in left for y in right]
    known = (min(corners), max(corners))
    wide = dtype if dtype.itemsize >= 4 else INT32
    if _fits(known, wide) and (op != "shift_left" or left[0] >= 0):
        result = infix(op, a, b)
    else:
        result = call(use(f"{'shl' if op == 'shift_left' else op}{8 * wide.itemsize}"), a, b)
    if _fits(known, dtype):
        return replace(result, range=known)
    return result if wide == dtype else cast(result, dtype)


def _compare(value: Value, a: Expression, b: Expression) -> Expression:
    sign, dtype = COMPARISONS[value.op], value.args[0].dtype
    # Compilers warn of a comparison whose answer is certain.
    if dtype != FLOAT and a.text == b.text:
        return Expression("true" if sign in ("<=", "==") else "false")
    if dtype.kind == "i":
        left, right = _range(a, dtype), _range(b, dtype)
        least, most = left[0] - right[1], left[1] - right[0]
        differences = {least, most, min(max(0, least), most)}
        answers = {{"<": d < 0, "<=": d <= 0, "==": d == 0, "!=": d != 0}[sign] for d in differences}
        if len(answers) == 1:
            unused = [
                f"(void){x.within(Binding.UNARY)}, "
                for x, arg in zip((a, b), value.args, strict=True)
                if arg.op != "constant"
            ]
            return Expression(f"({''.join(unused)}{'true' if answers.pop() else 'false'})")
    if value.args[0].op == "constant":
        a, b, sign = b, a, _MIRRORED[sign]
    binding = Binding.ATOM if dtype == BOOL else Binding.SUM
    return Expression(f"{a.within(binding)} {sign} {b.within(binding)}", Binding.COMPARISON)


def _convert(value: Value, x: Expression, use: Use) -> Expression:
    source, dtype = value.args[0].dtype, value.dtype
    if dtype == FLOAT:
        return cast(x, dtype)
    if source == FLOAT:
        if value.detail == "fits":  # the kernel has bounded it
            return cast(x, dtype)
        whole = call(use(f"to_int{max(32, 8 * dtype.itemsize)}"), x)
        return whole if dtype.itemsize >= 4 else cast(whole, dtype)
    known = (0, 1) if source == BOOL else _range(x, source)
    if source != BOOL and source.itemsize < dtype.itemsize <= 4:
        return replace(x, range=known)
    return cast(x, dtype, known if _fits(known, dtype) else None)
