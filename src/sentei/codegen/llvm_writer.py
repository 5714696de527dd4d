"""Writes the text of one LLVM function: its names, index arithmetic, addresses and control flow."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from sentei.codegen.index import Atom, Expr, Index, split_constant, symbols, terms


class _Preheader(NamedTuple):
    """The instructions just ahead of a loop, and what is known there."""

    lines: list[str]
    known: dict[Any, str]


class Writer:
    def __init__(self, declarations: dict[str, str]) -> None:
        self.declarations = declarations  # shared by the module
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.block = "%entry"
        self.known: dict[Any, str] = {}  # what is already computed in a block that dominates this one
        self._count = 0
        self._loops: list[_Preheader] = []

    def name(self) -> str:
        self._count += 1
        return f"%.{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def value(self, instruction: str) -> str:
        name = self.name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def allocate(self, type: str, align: int = 8) -> str:
        name = self.name()
        self.allocations.append(f"{name} = alloca {type}, align {align}")
        return name

    def call(self, result: str, function: str, *args: str) -> str:
        """Call an intrinsic or a C function. Each argument is its type, a space and its value."""
        types = (arg[: arg.index(">") + 1] if arg[0] == "<" else arg.split()[0] for arg in args)
        self.declarations.setdefault(function, f"declare {result} {function}({', '.join(types)})")
        if result != "void":
            return self.value(f"call {result} {function}({', '.join(args)})")
        self.do(f"call void {function}({', '.join(args)})")
        return ""

    def start(self, label: str) -> None:
        self.lines.append(f"{label[1:]}:")
        self.block = label

    def define(self, name: str, text: str) -> None:
        """Give a symbol its value, an i64."""
        self.known[Atom(name)] = text

    def is_defined(self, name: str) -> bool:
        return Atom(name) in self.known

    def index(self, index: Index) -> str:
        if isinstance(index, int):
            return str(index)
        if index not in self.known:
            total = ""
            for monomial, coefficient in terms(index).items():
                factors = [self._atom(atom) for atom in monomial]
                if coefficient != 1 or not factors:
                    factors.append(str(coefficient))
                term = factors[0]
                for factor in factors[1:]:
                    term = self._once(f"mul i64 {term}, {factor}")
                total = self._once(f"add i64 {total}, {term}") if total else term
            self.known[index] = total
        return self.known[index]

    def _once(self, instruction: str) -> str:
        if instruction not in self.known:
            self.known[instruction] = self.value(instruction)
        return self.known[instruction]

    def _atom(self, atom: Atom) -> str:
        if atom not in self.known:
            a, b = map(self.index, atom.args)
            if atom.op == "div":
                self.known[atom] = self._once(f"udiv i64 {a}, {b}")
            else:
                self.known[atom] = self.call("i64", f"@llvm.s{atom.op}.i64", f"i64 {a}", f"i64 {b}")
        return self.known[atom]

    def positive(self, index: Index) -> str:
        return self.value(f"icmp sgt i64 {self.index(index)}, 0")

    @contextmanager
    def _scope(self) -> Iterator[None]:
        outer, self.known = self.known, dict(self.known)
        yield
        self.known = outer

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        body, after = self.name(), self.name()
        self.do(f"br i1 {condition}, label {body}, label {after}")
        self.start(body)
        with self._scope():
            yield
        if not self.lines[-1].startswith(("ret ", "br ")):
            self.do(f"br label {after}")
        self.start(after)

    @contextmanager
    def loop(self, counter: str, count: Index) -> Iterator[None]:
        limit = self.index(count)
        with self._scope() if isinstance(count, int) and count > 0 else self.when(self.positive(count)):
            before, head, after, following = self.block, self.name(), self.name(), self.name()
            entrance = len(self.lines)
            self._loops.append(_Preheader([], self.known))
            self.known = dict(self.known)
            self.do(f"br label {head}")
            self.start(head)
            phi = len(self.lines)
            current = self.value(f"phi i64 [0, {before}]")
            self.define(counter, current)
            yield
            self.lines[phi] += f", [{following}, {self.block}]"
            self.do(f"{following} = add nuw nsw i64 {current}, 1")
            self.do(f"br i1 {self.value(f'icmp ne i64 {following}, {limit}')}, label {head}, label {after}")
            self.start(after)
            self.lines[entrance:entrance] = self._loops.pop().lines

    def address(self, base: str, element: str, offset: Index) -> str:
        """`base` must be set before any loop.

        What the innermost loop does not change is added ahead of it, and frozen so that LLVM's strength reduction
        does not search through it, which took half the compile time. The constant goes last, so that neighbouring
        accesses share one register.
        """
        varying, constant = split_constant(offset)
        if (base, varying) not in self.known:
            self.known[base, varying] = self._hoisted(base, element, varying)
        return self._step(self.known[base, varying], element, constant)

    def _hoisted(self, base: str, element: str, varying: Index) -> str:
        if self._loops and varying != 0:
            ahead = self._loops[-1]
            fixed: Index = 0
            for monomial, coefficient in terms(varying).items():
                term = Expr({monomial: coefficient})
                if all(Atom(name) in ahead.known for name in symbols(term)):
                    fixed = fixed + term
            if fixed != 0:
                inside = self.lines, self.known
                self.lines, self.known = ahead
                base = self._once(f"freeze ptr {self._step(base, element, fixed)}")
                self.lines, self.known = inside
                varying = varying - fixed
        return self._step(base, element, varying)

    def _step(self, base: str, element: str, offset: Index) -> str:
        return base if offset == 0 else self._once(f"getelementptr {element}, ptr {base}, i64 {self.index(offset)}")

    def body(self) -> str:
        return "\n".join(["{", "entry:", *self.allocations, *self.lines, "}"])
