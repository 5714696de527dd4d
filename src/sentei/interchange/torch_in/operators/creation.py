"""New tensors whose sizes depend on the input's. PyTorch itself makes the rest."""

from __future__ import annotations

from typing import Any

from sentei.codegen.index import Expr, Index, ceil_div
from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.ops import apply
from sentei.interchange.torch_in.operators.call import Call, Row, Table
from sentei.interchange.torch_in.sizes import fixed


def _full(call: Call, shape: Any, fill: Any) -> Value:
    return ops.expand(call.convert(fill), shape)


def _filled(name: str, fill: int) -> dict[str, Row]:
    return {
        name: lambda call, shape: _full(call, shape, fill),
        f"{name}_like": lambda call, x: _full(call, x.shape, fill),
        f"new_{name}": lambda call, x, shape: _full(call, shape, fill),
    }


def _arange(call: Call, *bounds: Any) -> Value:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    start, end, step = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, end, step))
    if not all(isinstance(x, int | Expr) for x in (start, end, step)):
        fixed([x for x in bounds if isinstance(x, Expr)], "the model counts up to it in fractions")
        raise UnsupportedError("arange with a fractional bound that depends on a size")
    step = fixed(step, "the model counts in steps of it")
    count = ceil_div(end - start, step) if step > 0 else ceil_div(start - end, -step)
    y = ops.iota(call.graph, count)
    y = y if step == 1 else y * step
    return y if start == 0 else y + start


def _eye(call: Call, rows: Index, columns: Index | None = None) -> Value:
    across = ops.iota(call.graph, rows if columns is None else columns)
    return apply("equal", ops.unsqueeze(ops.iota(call.graph, rows), 1), across)


def _one_hot(call: Call, x: Value, classes: Index) -> Value:
    if classes == -1:
        raise UnsupportedError("one_hot without num_classes, whose size depends on the data")
    return composite.one_hot(x, classes)


OPERATORS: Table = {
    **_filled("zeros", 0),
    **_filled("ones", 1),
    **_filled("empty", 0),
    "full": _full,
    **dict.fromkeys(("full_like", "fill"), lambda call, x, fill: _full(call, x.shape, fill)),
    "new_full": lambda call, x, shape, fill: _full(call, shape, fill),
    "zero": lambda call, x: _full(call, x.shape, 0),
    **dict.fromkeys(("scalar_tensor", "tensor"), lambda call, number, **_: call.convert(number)),
    "arange": _arange,
    "eye": _eye,
    "one_hot": _one_hot,
}
