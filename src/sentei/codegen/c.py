"""Prints the functions of a one-lane, fixed-size program as C99 that a person can review.

A value that is read once is printed inside the expression that reads it, unless something that it depends on would
have changed by then. Values are named only where that helps: when they are read twice, or the line grows long.
"""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sentei.codegen import c_expressions as expressions
from sentei.codegen.c_expressions import Binding, Expression, type_name
from sentei.codegen.c_helpers import HELPERS
from sentei.codegen.index import Index
from sentei.codegen.ir import (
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

WIDTH = 120
INDENT = "    "
_LONGEST_INLINE = 64  # characters


def comment(text: str, indent: str = "") -> str:
    """Any text as a comment that it cannot leave: no terminator, line splice, trigraph or control character remains."""
    paragraphs = [re.sub(r"[^ -~]|\\", "_", line) for line in text.split("\n")]
    safe = [re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line) for line in paragraphs]
    lines = [part for line in safe for part in textwrap.wrap(line, WIDTH - len(indent) - 6) or [""]]
    return f"{indent}/* " + f"\n{indent} * ".join(lines).replace(" * \n", " *\n") + " */"


def wrapped(head: str, items: Sequence[str], tail: str, indent: str = "") -> str:
    """A list of parameters or arguments, broken between items where it is too long for a line."""
    lines, hang = [indent + head], indent + 2 * INDENT
    for i, item in enumerate(items):
        item += "," if i < len(items) - 1 else tail
        if i and len(lines[-1]) + 1 + len(item) > WIDTH:
            lines.append(hang + item)
        else:
            lines[-1] += " " * bool(i) + item
    return "\n".join(lines) if items else indent + head + tail


class Names:
    """Hands out identifiers, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._next: dict[str, int] = {}

    def fresh(self, hint: str, *, numbered: bool = False) -> str:
        stem = hint + "_" * hint[-1].isdigit()
        name = "" if numbered else hint
        while not name or name in self.taken:
            number = self._next.get(stem, 0 if numbered else 2)
            self._next[stem], name = number + 1, f"{stem}{number}"
        self.taken.add(name)
        return name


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

    def use(self, name: str) -> str:
        if name not in self.definitions:
            text, needs = HELPERS[name]
            for other in needs:
                self.use(other)
            own = "|".join([name, *needs, "FLOAT_NAN"])
            self.definitions[name] = re.sub(rf"\b({own})\b", lambda found: self._spelled(found[0]), text)
        return self._spelled(name)

    def routine(self, routine: Routine) -> str:
        name = self._spelled(routine.name)
        if routine.name not in self.definitions:
            body = [*routine.body, Return(routine.result)]
            writer = _Writer(self, body, [x.name for x in routine.parameters])
            writer.known.update((x, _Known(Expression(x.name))) for x in routine.parameters)
            writer.block(body)
            parameters = [f"{type_name(x.dtype)} {x.name}" for x in routine.parameters]
            head = wrapped(f"static inline {type_name(routine.result.dtype)} {name}(", parameters, ")")
            self.definitions[routine.name] = "\n".join([comment(routine.summary), head, "{", *writer.lines, "}"])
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

    def _spelled(self, name: str) -> str:
        return (self.prefix.upper() if name.isupper() else self.prefix) + name


@dataclass
class _Known:
    """A value's expression, and the arrays and variables whose change would make it stale."""

    expression: Expression
    reads: frozenset[Array | Variable] = frozenset()


class _Writer:
    def __init__(self, library: Library, body: list[Statement], taken: list[str]) -> None:
        self.library = library
        self.liveness = Liveness(body)
        given = [each.counter for each in walk(body) if isinstance(each, Loop)]
        given += [each.name for each in walk(body) if isinstance(each, Let)]
        self.names = Names([*taken, *given])
        self.lines: list[str] = []
        self.indent = INDENT
        self.known: dict[Value, _Known] = {}
        self.waiting: dict[Value, int] = {}  # values not yet printed, and how many readers each still has
        self.variables: dict[Variable, str] = {}
        self.fenced = {x for each in walk(body) if isinstance(each, Fence) for x in each.values}

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def block(self, body: list[Statement]) -> None:
        for statement in filter(self.liveness.is_live, body):
            match statement:
                case Value():
                    self.define(statement)
                case Store(access, value):
                    assert value.lanes == 1, "C is printed for one lane"
                    self.assign(self.element(access.pointer), value, access.pointer.array)
                case Assign(variable, value) if variable in self.variables:
                    self.assign(self.variables[variable], value, variable)
                case Assign(variable, value):
                    self.variables[variable] = self.names.fresh(variable.name.rstrip("0123456789"), numbered=True)
                    self.line(f"{type_name(value.dtype)} {self.variables[variable]} = {self.operand(value).text};")
                case Let(name, Value() as value):
                    self.line(f"const int {name} = (int){self.operand(value).within(Binding.UNARY)};")
                case Let(name, index):
                    self.line(f"const int {name} = {self.operand(index).text};")
                case Loop(counter, count, inner):
                    self.nested(f"for (int {counter} = 0; {counter} < {self.operand(count).text}; {counter}++)", inner)
                case If(condition, inner):
                    text = self.operand(condition).text
                    self.nested(f"if ({text})" if isinstance(condition, Value) else f"if ({text} > 0)", inner)
                case Return(value):
                    self.line(f"return {self.operand(value).text};")
                case Fence():
                    self.line(f"{self.library.use('END_OF_LOADS')}();")
                case Comment(text):
                    self.lines.append(comment(text, self.indent))

    def nested(self, head: str, body: list[Statement]) -> None:
        changed = {target(each) for each in walk(body) if isinstance(each, Store | Assign)}
        for value in list(self.waiting):
            if value.op != "get" or self.known[value].reads & changed:
                self.declare(value)
        self.line(head + " {")
        self.indent += INDENT
        self.block(body)
        self.indent = self.indent.removesuffix(INDENT)
        self.line("}")

    def assign(self, place: str, value: Value, changed: Array | Variable) -> None:
        expression = self.operand(value)
        for other in list(self.waiting):
            if changed in self.known[other].reads:
                self.declare(other)
        for sign in "+-":
            rest = expression.text.removeprefix(f"{place} {sign} ")
            if expression.binding == Binding.SUM and rest != expression.text and _is_one_term(rest):
                return self.line(f"{place} {sign}= {rest};")
        self.line(f"{place} = {expression.text};")

    def element(self, pointer: Pointer) -> str:
        return f"{pointer.array.name}[{expressions.index(pointer.offset).text}]"

    def operand(self, operand: Value | Index) -> Expression:
        return self.read(operand).expression if isinstance(operand, Value) else expressions.index(operand)

    def read(self, value: Value) -> _Known:
        if value.op == "constant":
            return _Known(expressions.constant(value, self.library.use))
        if value in self.waiting:
            self.waiting[value] -= 1
            if not self.waiting[value]:
                del self.waiting[value]
        return self.known[value]

    def define(self, value: Value) -> None:
        assert value.lanes == 1, "C is printed for one lane"
        if sum(len(self.known[x].expression.text) for x in value.args if x in self.waiting) > _LONGEST_INLINE:
            self.declare(max(filter(self.waiting.__contains__, value.args), key=self.length))
        args = [self.read(arg) for arg in value.args]
        operands = [arg.expression for arg in args]
        reads: frozenset[Any] = frozenset().union(*(arg.reads for arg in args))
        if value.op == "load":
            pointer = value.detail.pointer
            expression, reads = Expression(self.element(pointer)), frozenset([pointer.array])
            if value.dtype != pointer.array.dtype:
                expression = Expression(f"{self.library.use('load_word')}(&{expression.text})")
        elif value.op == "get":
            expression, reads = Expression(self.variables[value.detail]), frozenset([value.detail])
        elif value.op == "index":
            expression = expressions.index(value.detail)
            if value.dtype.itemsize != 4 or value.dtype.kind != "i":
                expression = expressions.cast(expression, value.dtype)
        elif value.op == "call":
            expression = expressions.call(self.library.routine(value.detail), *operands)
        else:
            expression = expressions.instruction(value, operands, self.library.use)
        self.known[value] = _Known(expression, reads)
        self.waiting[value] = self.liveness.uses[value]
        if value.name or value in self.fenced or (self.waiting[value] > 1 and not expression.text.isidentifier()):
            self.declare(value)

    def length(self, value: Value) -> int:
        return len(self.known[value].expression.text)

    def declare(self, value: Value) -> None:
        del self.waiting[value]
        expression = self.known[value].expression
        hint = value.name or (value.detail.pointer.array.name if value.op == "load" else "t")
        name = self.names.fresh(hint, numbered=not value.name)
        self.line(f"const {type_name(value.dtype)} {name} = {expression.text};")
        self.known[value] = _Known(Expression(name, range=expression.range))


def _is_one_term(text: str) -> bool:
    """Whether no sum or difference stands outside brackets."""
    count = 1
    while count:
        text, count = re.subn(r"\([^()]*\)|\[[^\[\]]*\]", "", text)
    return " + " not in text and " - " not in text
