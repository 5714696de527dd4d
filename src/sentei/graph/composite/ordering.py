"""The positions of the largest and smallest elements. NaN counts as the largest, and ties go to the first."""

from sentei.codegen.index import Index
from sentei.graph import ops
from sentei.graph.composite.arithmetic import is_nan, where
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


def arg_top(x: Value, axis: int, count: Index, *, largest: bool = True) -> Value:
    """The positions of the `count` largest or smallest elements, in order."""
    x = ops.move_axis(ops.cast(x, INT32) if x.dtype == BOOL else x, axis, -1)
    return ops.move_axis(x.graph.add("top", x, count=count, largest=largest), -1, axis)
