"""The positions of the largest and smallest elements. NaN counts as the largest, and ties go to the first."""

from sentei.codegen.index import Index
from sentei.graph import ops
from sentei.graph.composite.arithmetic import greater, is_nan, where
from sentei.graph.composite.indexing import positions_along
from sentei.graph.ir import Value
from sentei.graph.operators import BOOL, FLOAT, INT32, INT64
from sentei.graph.ops import apply
from sentei.kernels.identity import identity


def arg_extreme(x: Value, kind: str, axis: int, *, keep: bool = False, last: bool = False) -> Value:
    """Where the "max" or "min" is, as int64. As in NumPy, a NaN is both."""
    x = ops.cast(x, INT32) if x.dtype == BOOL else x
    x.graph.require(x.shape[axis] - 1, f"an empty axis has no {kind}")
    found = apply("equal", x, ops.reduce(x, kind, [axis], keep=True))
    if x.dtype == FLOAT:
        found = apply("or", found, is_nan(x))
    positions = ops.cast(positions_along(x.graph, x.shape, axis), INT32)  # twice as many fit in a vector
    candidates = where(found, positions, -1 if last else identity("min", INT32))
    return ops.cast(ops.reduce(candidates, "max" if last else "min", [axis], keep=keep), INT64)


def _ranks(x: Value, largest: bool) -> Value:
    """[..., n]: how many elements of the last axis come before each, by comparing every pair."""
    this, other = ops.unsqueeze(x, -1), ops.unsqueeze(x, -2)
    high, low = (other, this) if largest else (this, other)
    ahead, tied = greater(high, low), apply("equal", this, other)
    if x.dtype == FLOAT:
        ahead = apply("or", ahead, apply("and", is_nan(high), apply("equal", low, low)))
        tied = apply("or", tied, apply("and", is_nan(high), is_nan(low)))
    positions = ops.iota(x.graph, x.shape[-1])
    earlier = apply("less", positions, ops.unsqueeze(positions, 1))
    return ops.reduce(ops.cast(apply("or", ahead, apply("and", tied, earlier)), INT32), "sum", [-1])


def _few_largest(x: Value, count: int) -> Value:
    """One pass over the last axis for each."""
    positions, free = ops.iota(x.graph, x.shape[-1]), x.graph.constant(True)
    chosen = []
    for _ in range(count):
        peak = ops.reduce(where(free, x, identity("max", x.dtype)), "max", [-1], keep=True)
        found = apply("and", free, apply("or", apply("equal", x, peak), is_nan(x)))
        chosen.append(ops.reduce(where(found, positions, x.shape[-1]), "min", [-1], keep=True))
        free = apply("and", free, apply("not", apply("equal", positions, chosen[-1])))
    return ops.concat(chosen, -1)


def arg_top(x: Value, axis: int, count: Index, *, largest: bool = True) -> Value:
    """The positions of the `count` largest or smallest elements, in order. Meant for short axes or small counts."""
    x.graph.require(x.shape[axis] - count, f"an axis of {x.shape[axis]} has no {count} elements")
    x = ops.move_axis(ops.cast(x, INT32) if x.dtype == BOOL else x, axis, -1)
    if largest and isinstance(count, int) and 1 <= count <= 10:
        return ops.move_axis(_few_largest(x, count), -1, axis)
    places = ops.unsqueeze(ops.cast(ops.iota(x.graph, count), INT32), 1)
    holds = apply("equal", ops.unsqueeze(_ranks(x, largest), -2), places)  # [..., count, n]
    return ops.move_axis(ops.reduce(where(holds, ops.iota(x.graph, x.shape[-1]), 0), "sum", [-1]), -1, axis)
