"""Name the place in the user's source that is calling an operator.

A site is "the second `view(...)` in `forward` of the module at `features`". The name comes from the method's code and
not from a run, so branches and loops do not shift it, and neither do comments, new lines or another Python version.
Operators that run deeper down (in a helper function, or in one of torch's own modules) belong to the site that called
that code, and are told apart by the order of their visits.
"""

import dis
import inspect
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch import nn

from sentei.channels.activations import activate

_LIBRARIES = ("torch", "sentei")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_SUBSCRIPTS = ("BINARY_SUBSCR", "BINARY_SLICE")
_STORES = ("STORE_SUBSCR", "STORE_SLICE")
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_SUPER_ATTR")


@dataclass(frozen=True, order=True)
class Call:
    """The `ordinal`-th of the `count` calls that a method spells as `callee` ("view", "+=", "[]")."""

    callee: str
    ordinal: int
    count: int


NO_CALL = Call("", 0, 0)  # the whole of a `forward` that torch wrote, such as nn.Sequential's


@dataclass(frozen=True, order=True)
class Site:
    """The operator `op`, as reached from one call in one method of the module at the path `module`."""

    module: str
    method: str
    call: Call
    op: str

    def __str__(self) -> str:
        method = f"{self.module}.{self.method}".lstrip(".")
        if self.call == NO_CALL:
            return f"{self.op} in {method}"
        return f"{self.call.callee} #{self.call.ordinal + 1} in {method}"

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Site":
        """The inverse of `dataclasses.asdict`."""
        return Site(**{**data, "call": Call(**data["call"])})


@dataclass(frozen=True)
class Visit:
    """The `index`-th time that a site is reached during `run`, which is one call of its method."""

    site: Site
    run: object
    index: int


@dataclass(frozen=True)
class Caller:
    """The innermost user's method on the stack. `call` is None where it is not at a call or an operator."""

    module: nn.Module
    method: str
    call: Call | None
    frame: FrameType
    is_replayed: bool  # gradient checkpointing will run the operator again, outside the method and its rules


class SiteFinder:
    """Gives the site of each operator that a `TorchFunctionMode` sees. Use one finder for one forward pass."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._visits: Counter[tuple[Site, object]] = Counter()
        self.replayed: set[Site] = set()  # seen under gradient checkpointing, where no rule can hold
        self._boundary = {id(frame): frame for frame in _frames(sys._getframe(1))}

    def visit(self, op: str) -> Visit | None:
        """Count this call of `op`, and say where it is. None means that no rule could reach it."""
        frames = []
        for frame in _frames(sys._getframe(1)):
            if id(frame) in self._boundary:
                break
            frames.append(frame)
        if any(frame.f_code is activate.__code__ for frame in frames):
            return None
        caller = find_caller(frames)
        run: object
        if caller is None:
            site, run = Site("", "forward", NO_CALL, op), self
        elif caller.call is None or id(caller.module) not in self._paths:
            return None
        else:
            site, run = Site(self._paths[id(caller.module)], caller.method, caller.call, op), caller.frame
            if caller.is_replayed:
                self.replayed.add(site)
                return None
        self._visits[site, run] += 1
        return Visit(site, run, self._visits[site, run] - 1)


def find_caller(frames: list[FrameType]) -> Caller | None:
    """Find the first of `frames` (innermost first) that is a method of a module, written by the user."""
    for depth, frame in enumerate(frames):
        code = frame.f_code
        if not code.co_argcount or not is_users(frame.f_globals):
            continue
        module = frame.f_locals.get(code.co_varnames[0])
        cls: type = type(module)
        method = _methods(cls).get(code) if isinstance(module, nn.Module) else None
        if module is None or method is None:
            continue
        table = _call_table(code)
        inner = next(f for f in frames[: depth + 1] if f.f_code in table)  # a comprehension has a frame of its own
        replayed = any(f.f_globals.get("__name__") == "torch.utils.checkpoint" for f in frames[:depth])
        return Caller(module, method, table[inner.f_code][inner.f_lasti // 2], frame, replayed)
    return None


def has_call(cls: type, method: str, call: Call) -> bool:
    """Whether the class's source still has this call, and no more or fewer of its kind."""
    codes = [code for code, name in _methods(cls).items() if name == method]
    if call == NO_CALL:
        return not codes and hasattr(cls, method)
    return any(call in calls for code in codes for calls in _call_table(code).values())


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_users(scope: Mapping[str, Any]) -> bool:
    """Whether these globals are those of the user's code."""
    return scope.get("__name__", "").partition(".")[0] not in _LIBRARIES


@lru_cache(maxsize=1024)
def _methods(cls: type) -> dict[CodeType, str]:
    """The code of each method that the user wrote, with decorators peeled off."""
    found: dict[CodeType, str] = {}
    for name in sorted(dir(cls), key=lambda name: name != "forward"):
        member = inspect.getattr_static(cls, name)
        function = inspect.unwrap(member) if inspect.isfunction(member) else None
        if inspect.isfunction(function) and is_users(function.__globals__):
            found.setdefault(function.__code__, name)
    return found


@lru_cache(maxsize=1024)
def _call_table(method: CodeType) -> dict[CodeType, list[Call | None]]:
    """For the method and the code nested in it, the call that each two-byte code unit belongs to."""
    codes = list(_nested(method))
    callees = {span: callee for code in codes for span, callee in _callees(code)}
    counts, seen = Counter(callees.values()), Counter[str]()
    calls = {}
    for span in sorted(callees, key=_end):  # by where each call ends, which is the order in which they run
        callee = callees[span]
        calls[span] = Call(callee, seen[callee], counts[callee])
        seen[callee] += 1
    return {code: [calls.get(span) for span in code.co_positions()] for code in codes}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _callees(code: CodeType) -> Iterator[tuple[tuple, str]]:
    """The source span (first line, last line, first column, last column) and the spelling of each call."""
    located = [(tuple(i.positions), i) for i in dis.get_instructions(code) if i.positions and None not in i.positions]
    loads = [(span, i.argval) for span, i in located if i.opname in _NAMED_LOADS]
    for span, instruction in located:
        if instruction.opname == "BINARY_OP":
            yield span, instruction.argrepr
        elif instruction.opname in _SUBSCRIPTS:
            yield span, "[]"
        elif instruction.opname in _STORES:
            yield span, "[]="
        elif instruction.opname in _CALLS:
            # The callee is the longest name that starts where the call starts: `a.b(x).c` of `a.b(x).c(y)`.
            names = [(_end(s), name) for s, name in loads if _start(s) == _start(span) and _end(s) < _end(span)]
            if names or instruction.arg or instruction.opname == "CALL_FUNCTION_EX":  # else Python 3.11's comprehension
                yield span, max(names)[1] if names else "()"


def _start(span: tuple) -> tuple[int, int]:
    return span[0], span[2]


def _end(span: tuple) -> tuple[int, int]:
    return span[1], span[3]
