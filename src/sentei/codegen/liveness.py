"""Finds what a body of statements really needs, since a C compiler warns of anything that is printed but unused."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from sentei.codegen.index import Index, symbols
from sentei.codegen.ir import Assign, Comment, Fence, If, Let, Loop, Return, Statement, Store, Value


class Liveness:
    """`needed` holds values, variables, arrays and the names of symbols. `uses` counts the readers of each value."""

    def __init__(self, body: Sequence[Statement]) -> None:
        self.needed: set[Any] = set()
        self.uses: Counter[Value] = Counter()
        self._live: set[int] = set()  # statements, by identity
        self._parents: dict[int, Statement] = {}
        self._writers: dict[Any, list[Statement]] = defaultdict(list)
        self._work: list[Statement] = []
        for statement in walk(body):
            if isinstance(statement, Loop | If):
                self._parents.update((id(inner), statement) for inner in statement.body)
            elif _has_effect(statement):
                self._work.append(statement)
            elif isinstance(statement, Store | Assign | Let):
                self._writers[target(statement)].append(statement)
        while self._work:
            self._visit(self._work.pop())

    def is_live(self, statement: Statement) -> bool:
        return id(statement) in self._live or isinstance(statement, Comment | Fence)

    def _need(self, *things: Any) -> None:
        self.needed.update(things)
        for thing in things:
            self._work += self._writers.pop(thing, [])

    def _read(self, *operands: Value | Index) -> None:
        for operand in operands:
            if isinstance(operand, Value):
                self.uses[operand] += 1
                self._work.append(operand)
            else:
                self._need(*symbols(operand))

    def _visit(self, statement: Statement) -> None:
        if id(statement) in self._live:
            return
        self._live.add(id(statement))
        if id(statement) in self._parents:
            self._work.append(self._parents[id(statement)])
        match statement:
            case Value(op="load" | "prefetch", detail=access):
                self._need(access.pointer.array)
                self._read(access.pointer.offset, access.count, access.stride)
            case Value(op="gather", detail=table, args=args):
                self._need(table.array)
                self._read(table.offset, *args)
            case Value(op="get", detail=variable):
                self._need(variable)
            case Value(op="index", detail=index):
                self._read(index)
            case Value(args=args):
                self._read(*args)
            case Store(access, value):
                self._need(access.pointer.array)
                self._read(access.pointer.offset, access.count, access.stride, value)
            case Assign(_, operand) | Let(_, operand) | Loop(_, operand) | If(operand) | Return(operand):
                self._read(operand)


def _has_effect(statement: Statement) -> bool:
    if isinstance(statement, Value):
        return statement.op == "prefetch"
    return isinstance(statement, Return) or (isinstance(statement, Store) and target(statement).buffer is not None)


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop | If):
            yield from walk(statement.body)


def target(statement: Store | Assign | Let) -> Any:
    """The array, variable or symbol that a statement changes."""
    if isinstance(statement, Store):
        return statement.access.pointer.array
    return statement.variable if isinstance(statement, Assign) else statement.name
