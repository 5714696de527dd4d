"""Reductions, softmax, running sums and orderings."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from sentei.codegen.index import product
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.operators import BOOL, FLOAT
from sentei.graph.ops import apply
from sentei.interchange.onnx_in.table import Indices, Ints, Scope, operator


def _sum(x: Value, axes: list[int], keep: bool) -> Value:
    return ops.reduce(x, "sum", axes, keep=keep)


def _extreme(kind: str, x: Value, axes: list[int], keep: bool) -> Value:
    if x.dtype == BOOL:
        return (composite.any_of if kind == "max" else composite.all_of)(x, axes, keep=keep)
    return ops.reduce(x, kind, axes, keep=keep)


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": lambda x, axes, keep: _sum(apply("abs", x), axes, keep),
    "ReduceL2": lambda x, axes, keep: ops.cast(apply("sqrt", ops.cast(_sum(x * x, axes, keep), FLOAT)), x.dtype),
    "ReduceLogSum": lambda x, axes, keep: apply("log", _sum(x, axes, keep)),
    "ReduceLogSumExp": composite.log_sum_exp,
    "ReduceMax": partial(_extreme, "max"),
    "ReduceMean": composite.mean,
    "ReduceMin": partial(_extreme, "min"),
    "ReduceProd": composite.prod,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes, keep: _sum(x * x, axes, keep),
}


def _reduce(
    function: Callable[..., Value],
    x: Value,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    return function(x, axes or ([] if noop_with_empty_axes else list(range(x.rank))), keep=bool(keepdims))


def _arg_extreme(kind: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return composite.arg_extreme(x, kind, axis, keep=bool(keepdims), last=bool(select_last_index))


def _hardmax(x: Value, axis: int) -> Value:
    peak = composite.arg_extreme(x, "max", axis, keep=True)
    return ops.cast(apply("equal", composite.positions_along(x.graph, x.shape, axis), peak), FLOAT)


def _normalise(function: Callable[[Value, int], Value], scope: Scope, x: Value, *, axis: int | None = None) -> Value:
    if scope.opset >= 13:
        return function(x, ops.axis_of(x.rank, -1 if axis is None else axis))
    first = ops.axis_of(x.rank, 1 if axis is None else axis)  # older sets take all the axes from there as one
    return ops.reshape(function(ops.reshape(x, (*x.shape[:first], product(x.shape[first:]))), first), x.shape)


for _name, _function in _REDUCTIONS.items():
    operator(_name)(partial(_reduce, _function))
operator("ArgMax")(partial(_arg_extreme, "max"))
operator("ArgMin")(partial(_arg_extreme, "min"))
operator("Hardmax")(partial(_normalise, _hardmax))
operator("LogSoftmax")(partial(_normalise, composite.log_softmax))
operator("Softmax")(partial(_normalise, composite.softmax))


@operator("CumSum")
def cumsum(x: Value, axis: Ints, *, exclusive: int = 0, reverse: int = 0) -> Value:
    return composite.cumsum(x, *axis, exclusive=bool(exclusive), reverse=bool(reverse))


@operator("TopK")
def top_k(x: Value, k: Indices, *, axis: int = -1, largest: int = 1, sorted: Literal[0, 1] = 1) -> tuple[Value, Value]:
    """The result is always sorted, which `sorted=0` allows."""
    positions = composite.arg_top(x, axis, *k, largest=bool(largest))
    return composite.take_along_axis(x, positions, axis, wrap=False), positions
