"""Prints the functions of a fixed-size program as C99 that a person can review.

A value that is read once is printed inside the expression that reads it, unless something that it depends on would
have changed by then. Values are named only where that helps: when they are read twice, or the line grows long.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from sentei.codegen import c_expressions as expressions
from sentei.codegen.builder import FLOAT
from sentei.codegen.c_expressions import Binding, Expression, type_name
from sentei.codegen.c_helpers import HELPERS, float_fences
from sentei.codegen.c_text import INDENT, Names, comment, wrapped
from sentei.codegen.c_vectors import Vectors
from sentei.codegen.index import Index, split_constant
from sentei.codegen.ir import (
    Access,
    Array,
    Assign,
    Comment,
    Fence,
    Function,
    If,
    Let,
    Loop,
    Pointer,
    Return,
    Routine,
    Statement,
    Store,
    Value,
    Variable,
)
from sentei.codegen.liveness import Liveness, target, walk

_LONGEST_INLINE = 64  # characters


class Printed(NamedTuple):
    """A step without its name, so that steps which differ only in their buffers are equal."""

    parameters: tuple[str, ...]
    body: str


class Library:
    """The helpers and routines that a file's functions need, each after those that it needs itself.

    With a `prefix`, every name gets it: a header shares its names with the files that include it.
    """

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.definitions: dict[str, str] = {}
        self.vectors = Vectors(self.definitions, self.use)
        self._fences: set[int] = set()

    def use(self, name: str) -> str:
        if name not in self.definitions:
            self.definitions[name] = re.sub(rf"\b{name}\b", self.prefix + name, HELPERS[name])
        return self.prefix + name

    def ready(self, count: int) -> str:
        """The macro that fences so many floats."""
        self._fences.add(count)
        self.definitions["READY"] = float_fences(sorted(self._fences))
        return f"READY_{count}"

    def routine(self, routine: Routine) -> str:
        result, scalar = self.vectors.name(routine.result.type), routine.result.lanes == 1
        key = routine.name if scalar else f"{result}_{routine.name}"
        name = self.prefix + key
        if key not in self.definitions:
            body = [*routine.body, Return(routine.result)]
            writer = _Writer(self, body, [x.name for x in routine.parameters])
            writer.known.update((x, _Known(Expression(x.name))) for x in routine.parameters)
            writer.block(body)
            parameters = [f"{self.vectors.name(x.type)} {x.name}" for x in routine.parameters]
            head = wrapped(f"{'static inline' if scalar else 'INLINE'} {result} {name}(", parameters, ")")
            self.definitions[key] = "\n".join([comment(routine.summary), head, "{", *writer.lines, "}"])
        return name

    def step(self, function: Function) -> tuple[Printed, list[Array]]:
        """The function, and the arrays that a call passes to it."""
        writer = _Writer(self, function.body, [array.name for array in function.arrays])
        arrays = [array for array in function.arrays if array in writer.liveness.needed]
        for array in arrays:
            if array.buffer is None:
                writer.line(f"{type_name(array.dtype)} {array.name}[{array.size}];")
        writer.block(function.body)
        passed = sorted((array for array in arrays if array.buffer is not None), key=lambda array: array.written)
        parameters = (f"{'' if x.written else 'const '}{type_name(x.dtype)} *restrict {x.name}" for x in passed)
        return Printed(tuple(parameters), "\n".join(writer.lines)), passed

    def text(self) -> str:
        return "\n\n".join(self.definitions.values())


@dataclass
class _Known:
    """A value's expression, and the arrays and variables whose change would make it stale."""

    expression: Expression
    reads: frozenset[Array | Variable] = frozenset()


@dataclass
class _Base:
    """A pointer to the first of several elements that lie at fixed distances from one another."""

    first: int
    name: str = ""  # once it has been declared


def _shared_bases(body: list[Statement]) -> dict[Pointer, _Base]:
    """By the varying part of their address."""
    constants = defaultdict(list)
    for each in body:
        if isinstance(each, Store) or (isinstance(each, Value) and each.op == "load"):
            pointer = (each.access if isinstance(each, Store) else each.detail).pointer
            varying, constant = split_constant(pointer.offset)
            constants[Pointer(pointer.array, varying)].append(constant)
    return {key: _Base(min(found)) for key, found in constants.items() if key.offset != 0 and len(set(found)) >= 4}


class _Writer:
    def __init__(self, library: Library, body: list[Statement], taken: list[str]) -> None:
        self.library, self.vectors = library, library.vectors
        self.liveness = Liveness(body)
        self.names = Names(taken)
        self.symbols: dict[str, str] = {}
        self.bases: dict[Pointer, _Base] = {}
        self.family: list[str] = []
        self.last_family = ("", "", 0)
        self.lines: list[str] = []
        self.indent = INDENT
        self.known: dict[Value, _Known] = {}
        self.waiting: dict[Value, int] = {}  # values not yet printed, and how many readers each still has
        self.variables: dict[Variable, str] = {}
        self.fenced = {x for each in walk(body) if isinstance(each, Fence) for x in each.values}

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def declaration(self, type: str, text: str, family: str) -> None:
        """Neighbours of one family, such as the sums of a tile, share a declaration."""
        if family and self.last_family == (type, family, len(self.lines)):
            self.lines.pop()
        else:
            self.family = []
        self.family.append(text)
        self.lines.append(wrapped(f"{type} ", self.family, ";", self.indent))
        self.last_family = (type, family, len(self.lines))

    def block(self, body: list[Statement]) -> None:
        body = list(filter(self.liveness.is_live, body))
        outer, self.bases = self.bases, _shared_bases(body)
        self.statements(body)
        self.bases = outer

    def statements(self, body: list[Statement]) -> None:
        for statement in body:
            match statement:
                case Value(op="prefetch", detail=access):
                    array, offset = access.pointer.array, self.operand(access.pointer.offset).text
                    self.line(f"{self.library.use('PREFETCH')}({array.name}, {offset});")
                case Value():
                    self.define(statement)
                case Store(access, value) if value.lanes > 1:
                    (address, *extent), x = self.access(access), self.operand(value)
                    self.outdate(access.pointer.array)
                    self.line(f"{self.vectors.store(value.type, address, x, *extent).text};")
                case Store(access, value):
                    self.assign(self.element(access.pointer), value, access.pointer.array)
                case Assign(variable, value) if variable in self.variables:
                    self.assign(self.variables[variable], value, variable)
                case Assign(variable, value):
                    family = variable.name.rstrip("0123456789")
                    name = self.variables[variable] = self.names.fresh(family, numbered=True)
                    self.declaration(self.vectors.name(value.type), f"{name} = {self.operand(value).text}", family)
                case Let(name, Value() as value):
                    text = self.operand(value).within(Binding.UNARY)
                    self.line(f"const int {self.name_symbol(name)} = (int){text};")
                case Let(name, index):
                    self.line(f"const int {self.name_symbol(name)} = {self.operand(index).text};")
                case Loop(counter, count, inner):
                    with self.scope(inner):
                        i = self.name_symbol(counter)
                        self.nested(f"for (int {i} = 0; {i} < {self.operand(count).text}; {i}++)", inner)
                case If(condition, inner):
                    text = self.operand(condition).text
                    with self.scope(inner):
                        self.nested(f"if ({text})" if isinstance(condition, Value) else f"if ({text} > 0)", inner)
                case Return(value):
                    self.line(f"return {self.operand(value).text};")
                case Fence(values):
                    self.fence([value for value in values if value in self.waiting])
                case Comment(text):
                    self.lines.append(comment(text, self.indent))

    def name_symbol(self, symbol: str) -> str:
        self.symbols[symbol] = self.names.fresh(symbol.rstrip("0123456789"))
        return self.symbols[symbol]

    @contextmanager
    def scope(self, body: list[Statement]) -> Iterator[None]:
        """Nothing is moved into the body, and the names given inside it are free again afterwards."""
        changed = {target(each) for each in walk(body) if isinstance(each, Store | Assign)}
        for value in list(self.waiting):
            if value.op != "get" or self.known[value].reads & changed:
                self.declare(value)
        outer, self.names = self.names, Names(self.names.taken)
        yield
        self.names = outer

    def fence(self, values: list[Value]) -> None:
        if values and all(value.dtype == FLOAT for value in values):
            self.lines.append(wrapped("const float ", [self.name(value) for value in values], ";", self.indent))
            names = [self.known[value].expression.text for value in values]
            self.line(f"{self.library.ready(len(values))}({', '.join(names)});")
        elif values:
            for value in values:
                self.declare(value)
            self.line(f"{self.library.use('END_OF_LOADS')}();")

    def nested(self, head: str, body: list[Statement]) -> None:
        self.line(head + " {")
        self.indent += INDENT
        self.block(body)
        self.indent = self.indent.removesuffix(INDENT)
        self.line("}")

    def assign(self, place: str, value: Value, changed: Array | Variable) -> None:
        expression = self.operand(value)
        self.outdate(changed)
        for sign in "+-":
            rest = expression.text.removeprefix(f"{place} {sign} ")
            if expression.binding == Binding.SUM and rest != expression.text and _is_one_term(rest):
                return self.line(f"{place} {sign}= {rest};")
        self.line(f"{place} = {expression.text};")

    def outdate(self, changed: Array | Variable) -> None:
        """Whatever still has to read the old contents does so now."""
        for other in list(self.waiting):
            if changed in self.known[other].reads:
                self.declare(other)

    def access(self, access: Access) -> tuple[Expression, Expression, Expression]:
        """The address, count and stride."""
        return Expression(f"&{self.element(access.pointer)}"), self.operand(access.count), self.operand(access.stride)

    def element(self, pointer: Pointer) -> str:
        array, (varying, constant) = pointer.array, split_constant(pointer.offset)
        base = self.bases.get(Pointer(array, varying))
        if base is None:
            return f"{array.name}[{self.operand(pointer.offset).text}]"
        if not base.name:
            base.name, type = (
                self.names.fresh(f"{array.name}_at"),
                "const " * (not array.written) + type_name(array.dtype),
            )
            self.line(f"{type} *{base.name} = &{array.name}[{self.operand(varying + base.first).text}];")
        return f"{base.name}[{constant - base.first}]"

    def operand(self, operand: Value | Index) -> Expression:
        return self.read(operand).expression if isinstance(operand, Value) else expressions.index(operand, self.symbols)

    def read(self, value: Value) -> _Known:
        if value.op == "constant":
            number = expressions.constant(value, self.library.use)
            return _Known(number if value.lanes == 1 else self.vectors.splat(value.type, number))
        if value in self.waiting:
            self.waiting[value] -= 1
            if not self.waiting[value]:
                del self.waiting[value]
        return self.known[value]

    def define(self, value: Value) -> None:
        if sum(len(self.known[x].expression.text) for x in value.args if x in self.waiting) > _LONGEST_INLINE:
            self.declare(max(filter(self.waiting.__contains__, value.args), key=self.length))
        args = [self.read(arg) for arg in value.args]
        operands = [arg.expression for arg in args]
        reads: frozenset[Any] = frozenset().union(*(arg.reads for arg in args))
        if value.op == "load" and value.lanes > 1:
            expression = self.vectors.load(value.type, *self.access(value.detail))
            reads = frozenset([value.detail.pointer.array])
        elif value.op == "gather":  # from a constant table
            table = Expression(f"&{self.element(value.detail)}")
            expression = self.vectors.gather(value.type, value.detail.array.dtype, table, *operands)
        elif value.op == "load":
            pointer = value.detail.pointer
            expression, reads = Expression(self.element(pointer)), frozenset([pointer.array])
            if value.dtype != pointer.array.dtype:
                expression = Expression(f"{self.library.use('load_word')}(&{expression.text})")
        elif value.op == "get":
            expression, reads = Expression(self.variables[value.detail]), frozenset([value.detail])
        elif value.op == "index":
            expression = self.operand(value.detail)
            if value.lanes > 1:
                expression = self.vectors.count_from(value.type, expression)
            elif value.dtype.itemsize != 4 or value.dtype.kind != "i":
                expression = expressions.cast(expression, value.dtype)
        elif value.op == "call":
            expression = expressions.call(self.library.routine(value.detail), *operands)
        elif any(x.lanes > 1 for x in (value, *value.args)):
            expression = self.vectors.instruction(value, operands)
        else:
            expression = expressions.instruction(value, operands, self.library.use)
        self.known[value] = _Known(expression, reads)
        self.waiting[value] = self.liveness.uses[value]
        if value not in self.fenced and (
            value.name or (self.waiting[value] > 1 and not expression.text.isidentifier())
        ):
            self.declare(value)

    def length(self, value: Value) -> int:
        return len(self.known[value].expression.text)

    def declare(self, value: Value) -> None:
        family = value.detail.pointer.array.name if value.op == "load" else ""
        self.declaration(f"const {self.vectors.name(value.type)}", self.name(value), family)

    def name(self, value: Value) -> str:
        """From here on the value goes by a name. Returns the text that defines it."""
        del self.waiting[value]
        expression = self.known[value].expression
        hint = value.name or (value.detail.pointer.array.name if value.op == "load" else "t")
        name = self.names.fresh(hint, numbered=not value.name or value in self.fenced)
        self.known[value] = _Known(Expression(name, range=expression.range))
        return f"{name} = {expression.text}"


def _is_one_term(text: str) -> bool:
    """Whether no sum or difference stands outside brackets."""
    count = 1
    while count:
        text, count = re.subn(r"\([^()]*\)|\[[^\[\]]*\]", "", text)
    return " + " not in text and " - " not in text
