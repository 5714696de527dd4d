"""Symbolic integers: the sizes of a graph, and the loop counters, strides and offsets of a kernel.

An `Index` is a plain int or an `Expr`, a polynomial over atoms. Every atom is non-negative, so the printers may divide
without regard to sign. Arithmetic keeps one form: `==` means "provably equal", and a constant is always an int.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias


class Atom(NamedTuple):
    """A symbol, or `div`, `min` or `max` of two non-negative indices."""

    text: str  # a symbol's name; also orders the atoms
    op: str = "symbol"
    args: tuple[Index, ...] = ()


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A sum of products of atoms, with integer coefficients. The constant term has the empty monomial."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Index) -> Index:
        if not isinstance(other, Expr) and not hasattr(other, "__index__"):
            return NotImplemented
        total = dict(self.terms)
        for monomial, coefficient in terms(other).items():
            if coefficient := total.pop(monomial, 0) + coefficient:
                total[monomial] = coefficient
        return Expr(total) if any(total) else total.get((), 0)

    def __mul__(self, other: Index) -> Index:
        if not isinstance(other, Expr) and not hasattr(other, "__index__"):
            return NotImplemented
        total: dict[Monomial, int] = {}
        for right, b in terms(other).items():
            for left, a in self.terms.items():
                monomial = tuple(sorted(left + right)) if right else left
                total[monomial] = total.get(monomial, 0) + a * b
        return _collect(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _divide(other, self)

    def __mod__(self, other: Index) -> Index:
        return self - self // other * other

    def __repr__(self) -> str:
        return spell(self)


Index: TypeAlias = int | Expr


def symbol(name: str) -> Expr:
    """A non-negative unknown. The name must be a C identifier."""
    return Expr({(Atom(name),): 1})


def terms(index: Index) -> dict[Monomial, int]:
    if isinstance(index, Expr):
        return index.terms
    return {(): operator.index(index)} if index else {}


def _collect(total: dict[Monomial, int]) -> Index:
    kept = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}
    return Expr(kept) if any(kept) else kept.get((), 0)


def _apply(op: str, a: Index, b: Index) -> Expr:
    return Expr({(Atom(f"{op}({spell(a)}, {spell(b)})", op, (a, b)),): 1})


def exact_quotient(a: Index, b: Index) -> Index | None:
    """`a / b` where `b` provably divides `a`, by long division on the leading terms."""
    if b == 0:
        return None

    def leading(index: Index) -> tuple[Monomial, int]:
        return max(terms(index).items(), key=lambda term: (len(term[0]), term[0][::-1]))

    lead, factor = leading(b)
    quotient: Index = 0
    while a != 0:
        monomial, coefficient = leading(a)
        rest = list(monomial)
        for atom in lead:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % factor:
            return None
        part = _collect({tuple(rest): coefficient // factor})
        quotient, a = quotient + part, a - part * b
    return quotient


def _divide(a: Index, b: Index) -> Index:
    if isinstance(b, Expr):
        exact = exact_quotient(a, b)
        return _apply("div", maximum(a, 0), maximum(b, 1)) if exact is None else exact
    if b < 0:
        return -a // -b
    whole = _collect({monomial: coefficient // b for monomial, coefficient in terms(a).items()})
    rest = a - whole * b  # coefficients in [0, b)
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(coefficient for monomial, coefficient in rest.terms.items() if monomial))
    if common > 1:
        return whole + rest // common // (b // common)
    for monomial, coefficient in rest.terms.items():
        if coefficient == 1 and len(monomial) == 1 and monomial[0].op == "div":
            inner, divisor = monomial[0].args
            if isinstance(divisor, int):  # (x // d + y) // b is (x + d y) // (d b)
                return whole + (inner + (rest - Expr({monomial: 1})) * divisor) // (divisor * b)
    return whole + _apply("div", rest, b)


def minimum(a: Index, b: Index) -> Index:
    return _extreme("min", a, b)


def maximum(a: Index, b: Index) -> Index:
    return _extreme("max", a, b)


def _extreme(op: str, a: Index, b: Index) -> Index:
    # Taking out what both sides share leaves two non-negative arguments.
    left, right = terms(a), terms(b)
    shared = _collect({monomial: min(left.get(monomial, 0), right.get(monomial, 0)) for monomial in left | right})
    a, b = sorted((a - shared, b - shared), key=spell, reverse=True)
    if a == 0 or b == 0:
        return shared if op == "min" else shared + a + b
    return shared + _apply(op, a, b)


def ceil_div(a: Index, b: Index) -> Index:
    return (a + b - 1) // b


def round_up(a: Index, multiple: int) -> Index:
    return ceil_div(a, multiple) * multiple


def product(factors: Iterable[Index]) -> Index:
    total: Index = 1
    for factor in factors:
        total = total * factor
    return total


def is_non_negative(index: Index) -> bool:
    """Whether `index >= 0` is certain. False means "not proven"."""
    return all(coefficient >= 0 for coefficient in terms(index).values())


def split_constant(index: Index) -> tuple[Index, int]:
    """The varying part and the constant term."""
    constant = terms(index).get((), 0)
    return (index - constant if constant else index), constant


def symbols(*indices: Index) -> set[str]:
    found: set[str] = set()
    for index in indices:
        for monomial in terms(index):
            for atom in monomial:
                found |= symbols(*atom.args) if atom.args else {atom.text}
    return found


_OPERATIONS: dict[str, Callable[[Index, Index], Index]] = {"div": operator.floordiv, "min": minimum, "max": maximum}


def substitute(index: Index, values: Mapping[str, Index]) -> Index:
    """`index` with the named symbols replaced."""
    if not isinstance(index, Expr):
        return index

    def value(atom: Atom) -> Index:
        if atom.args:
            return _OPERATIONS[atom.op](*(substitute(arg, values) for arg in atom.args))
        return values[atom.text] if atom.text in values else symbol(atom.text)

    return sum(product(map(value, monomial)) * coefficient for monomial, coefficient in index.terms.items())


def evaluate(index: Index, values: Mapping[str, int]) -> int:
    return static(substitute(index, values))


def typical(index: Index, size: int = 64) -> int:
    """The value when every symbol is `size`: for choices that affect speed, never results."""
    return evaluate(index, dict.fromkeys(symbols(index), size))


def static(index: Index) -> int:
    """An index that the caller knows to be constant."""
    if isinstance(index, Expr):
        raise ValueError(f"{index} is not a constant")
    return index


def spell(index: Index, atom_text: Callable[[Atom], str] = operator.attrgetter("text")) -> str:
    """Infix text, largest coefficient first and the constant last."""
    text = ""
    ordered = sorted(terms(index).items(), key=lambda term: (not term[0], term[1] < 0, -abs(term[1]), term[0]))
    for monomial, coefficient in ordered:
        factors = [atom_text(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if coefficient < 0 else " + ") if text else ("-" if coefficient < 0 else "")
        text += sign + " * ".join(factors)
    return text or "0"
