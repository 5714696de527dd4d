"""Fused elementwise expressions, which a kernel evaluates where it reads its input or writes its result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sentei.codegen.builder import INT32, Builder
from sentei.codegen.ir import Value
from sentei.kernels import elementwise
from sentei.kernels.views import Coordinates, Span, View


@dataclass(frozen=True, eq=False)
class Formula:
    """An elementwise operator with its attributes in `detail`, or a leaf:

    read     `detail` is a View
    literal  `detail` is a NumPy scalar
    size     `detail` is an Index
    result   what the kernel itself has computed
    """

    op: str
    args: tuple[Formula, ...] = ()
    detail: Any = None

    @cached_property
    def parts(self) -> list[Formula]:
        """Every distinct part, arguments first and this one last."""
        return [*dict.fromkeys(part for arg in self.args for part in arg.parts), self]

    @property
    def views(self) -> list[View]:
        """What it reads, the least broadcast first."""
        views = [part.detail for part in self.parts if part.op == "read"]
        return sorted(views, key=lambda view: view.strides.count(0))

    @property
    def is_long(self) -> bool:
        """Whether it is too much code to repeat for every register of a tile."""
        work = [part for part in self.parts if part.op != "cast"]
        return sum(8 if part.op in elementwise.LONG else bool(part.args) for part in work) > 4

    def with_views(self, change: Callable[[View], View]) -> Formula:
        changed: dict[Formula, Formula] = {}
        for part in self.parts:
            detail = change(part.detail) if part.op == "read" else part.detail
            changed[part] = Formula(part.op, tuple(changed[arg] for arg in part.args), detail)
        return changed[self]

    def evaluate(self, b: Builder, at: Coordinates, span: Span, result: Value | None = None) -> Value:
        """A vector, or a scalar if nothing in it varies along the span."""
        values: dict[Formula, Any] = {}
        for part in self.parts:
            args = [values[arg] for arg in part.args]
            if part.op == "read":
                values[part] = part.detail.load(b, at, span)
            elif part.op == "literal":
                values[part] = b.constant(part.detail, part.detail.dtype)
            elif part.op == "size":
                values[part] = b.number(part.detail)
            elif part.op == "result":
                values[part] = result
            elif part.op == "check":
                b.fail_if(elementwise.fold(b, "or", only_span(b, args[1] ^ True, span, False)), part.detail["message"])
                values[part] = args[0]
            else:
                values[part] = elementwise.apply(b, part.op, *args, **(part.detail or {}))
        return values[self]


RESULT = Formula("result")


def read(view: View) -> Formula:
    return Formula("read", detail=view)


def only_span(b: Builder, value: Value, span: Span, fill: float) -> Value:
    """`value`, with `fill` in the lanes past the end of the span."""
    if span.count == span.lanes:
        return value
    return b.select(b.number(0, INT32, span.lanes) < b.number(span.count, INT32), value, fill)


@dataclass(frozen=True)
class Sink:
    """Where a kernel's result goes, and what happens to it on the way. All the views have the shape of `view`."""

    view: View
    formula: Formula = RESULT

    @property
    def strides(self) -> list[Coordinates]:
        return [view.strides for view in (self.view, *self.formula.views)]

    def write(self, b: Builder, at: Coordinates, span: Span, result: Value | None = None) -> None:
        self.view.store(b, at, span, self.formula.evaluate(b, at, span, result))
