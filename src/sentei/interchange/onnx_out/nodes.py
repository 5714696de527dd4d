"""Each primitive as ONNX nodes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sentei.codegen.index import Expr, Index, product
from sentei.errors import UnsupportedError
from sentei.graph.ir import Node, Value
from sentei.graph.operators import BOOL, FLOAT, INT32, INT64, broadcast
from sentei.interchange.onnx_out import layers, patterns, recurrent
from sentei.interchange.onnx_out.writer import Input, Writer

_RENAMED = {
    **{
        op: op.capitalize() for op in ("add", "sub", "mul", "div", "max", "min", "neg", "abs", "sqrt", "floor", "round")
    },
    **{op: op.capitalize() for op in ("exp", "log", "sin", "cos", "sigmoid", "tanh", "erf", "less", "equal")},
    **{op: op.capitalize() for op in ("and", "or", "not", "where")},
    "less_equal": "LessOrEqual",
    "matmul": "MatMul",
}


def translate(writer: Writer) -> None:
    """Add every node of the writer's graph."""
    for node in writer.graph.nodes:
        if node.op in ("input", "constant"):
            continue
        writer.layer = node.layer
        if node.op == "recurrent":
            writer.names.update(recurrent.translate(writer, node, translate))
        elif node.op in _RENAMED or node.op in _WRITERS:
            writer.names[node.output] = patterns.recognise(writer, node.output) or _primitive(writer, node)
        else:
            raise UnsupportedError(f"{node.layer}: {node.op} cannot be written as ONNX")


def _primitive(writer: Writer, node: Node) -> str:
    if node.op in _WRITERS:
        return _WRITERS[node.op](writer, *node.inputs, **node.attrs)
    dtype = node.inputs[-1].dtype
    if node.op == "div" and dtype != FLOAT and not np.all(node.inputs[1].data):
        return _divide_integers(writer, *node.inputs)
    if dtype.itemsize >= 4 or (dtype == BOOL and node.op != "where"):
        return writer.add(_RENAMED[node.op], *node.inputs)
    # Runtimes lack kernels for the narrow types.
    wide: list[Input] = [
        x if (node.op, i) == ("where", 0) else writer.cast(x, INT32) for i, x in enumerate(node.inputs)
    ]
    return writer.cast(writer.add(_RENAMED[node.op], *wide), node.output.dtype)


def _divide_integers(writer: Writer, a: Value, b: Value) -> str:
    """Division by zero gives 0, where a runtime would fail."""
    top, bottom = writer.cast(a, INT64), writer.cast(b, INT64)
    zero = writer.add("Equal", bottom, writer.scalar(0))
    quotient = writer.add("Div", top, writer.add("Where", zero, writer.scalar(1), bottom))
    return writer.cast(writer.add("Where", zero, writer.scalar(0), quotient), a.dtype)


def _near_zero(writer: Writer, x: Value, far: str, second: float, third: float) -> str:
    """x + second x² + third x³ where x is small, since `far` loses its digits there."""
    number = partial(np.array, dtype=FLOAT)
    series = writer.add("Add", writer.add("Mul", x, number(third)), number(second))
    series = writer.add("Add", writer.add("Mul", writer.add("Mul", x, x), series), x)
    return writer.add("Where", writer.add("Less", writer.add("Abs", x), number(0.02)), series, far)


def _expm1(writer: Writer, x: Value) -> str:
    return _near_zero(writer, x, writer.add("Sub", writer.add("Exp", x), np.ones((), FLOAT)), 1 / 2, 1 / 6)


def _log1p(writer: Writer, x: Value) -> str:
    return _near_zero(writer, x, writer.add("Log", writer.add("Add", x, np.ones((), FLOAT))), -1 / 2, 1 / 3)


def _check(writer: Writer, x: Value, ok: Value, message: str) -> str:
    """ONNX has no assertion. A Gather checks its own indices."""
    return writer.name(x) if ok.rank == 0 or x.shape == ok.shape else writer.add("Expand", x, writer.add("Shape", ok))


def _iota(writer: Writer, size: Index) -> str:
    return writer.add("Range", writer.scalar(0), writer.scalar(size), writer.scalar(1))


def _dropped_ones(longer: tuple[Index, ...], shorter: tuple[Index, ...]) -> list[int] | None:
    """The axes of size 1 that `shorter` lacks, if that is all that it lacks."""
    axes: list[int] = []
    for axis, size in enumerate(longer):
        kept = axis - len(axes)
        if shorter[kept : kept + 1] != (size,):
            axes.append(axis)
    return axes if all(longer[axis] == 1 for axis in axes) and len(longer) - len(axes) == len(shorter) else None


def _reshape(writer: Writer, x: Value, shape: tuple[Index, ...]) -> str:
    if axes := _dropped_ones(x.shape, shape):
        return writer.add("Squeeze", x, writer.sizes(axes))
    if axes := _dropped_ones(shape, x.shape):
        return writer.add("Unsqueeze", x, writer.sizes(axes))
    # A size of 0 copies the input's and -1 takes the rest, which usually saves computing the shape.
    target = [
        0 if isinstance(size, Expr) and x.shape[axis : axis + 1] == (size,) else size for axis, size in enumerate(shape)
    ]
    if sum(isinstance(size, Expr) for size in target) <= 1 and product(shape) != 0:
        return writer.add("Reshape", x, writer.sizes([-1 if isinstance(size, Expr) else size for size in target]))
    return writer.add("Reshape", x, writer.sizes(shape), allowzero=1)


def _transpose(writer: Writer, x: Value, order: tuple[int, ...]) -> str:
    return writer.add("Transpose", x, perm=order) if order else writer.name(x)


def _expand(writer: Writer, x: Value, shape: tuple[Index, ...]) -> str:
    return writer.add(
        "Expand", x, writer.sizes([1 if have == want else want for have, want in zip(x.shape, shape, strict=True)])
    )


def _slice(writer: Writer, x: Value, axis: int, start: Index, size: Index, step: int) -> str:
    length, direction = x.shape[axis], 1 if step > 0 else -1
    stop = start + (size - 1) * step + direction

    def position(at: Index) -> Index:
        """Counted from the end where that makes it a number."""
        if at in (length, -1):
            return direction * (2**31 - 1)
        back = at - length
        return back if isinstance(at, Expr) and isinstance(back, int) else at

    if size == 0:
        start, stop, step = 0, 0, 1
    elif step > 0 or isinstance(stop, int):
        start, stop = position(start), position(stop)
    else:  # it may be -1 on some call, which would count from the end
        start, stop = position(start), stop - length
    return writer.add("Slice", x, *(writer.sizes([each]) for each in (start, stop, axis, step)))


def _pad(writer: Writer, x: Value, before: tuple[Index, ...], after: tuple[Index, ...], fill: float) -> str:
    return writer.add("Pad", x, writer.sizes(before + after), None if fill == 0 else np.array(fill, x.dtype))


def _gather(writer: Writer, x: Value, indices: Value, axis: int) -> str:
    if indices.node.op == "check" and (found := patterns.match(patterns.WRAPPED, indices.node.inputs[0])):
        unwrapped, size = found["x"], found["size"]
        if size.node.attrs.get("size", size.data) == x.shape[axis] and unwrapped.shape == indices.shape:
            indices = unwrapped  # Gather counts negative indices from the end itself
    return writer.add("Gather", x, indices if indices.dtype.itemsize >= 4 else writer.cast(indices, INT64), axis=axis)


def _widened(writer: Writer, x: Value) -> Input:
    """Runtimes lack kernels for the narrow types."""
    return x if x.dtype.itemsize >= 4 else writer.cast(x, INT32)


def _scatter(writer: Writer, x: Value, indices: Value, updates: Value, axis: int, kind: str) -> str:
    """ONNX's operator does not broadcast, and in this opset has no maximum or minimum."""
    others = broadcast(x.graph, *((*each.shape[:axis], 1, *each.shape[axis + 1 :]) for each in (x, indices, updates)))
    count = updates.shape[axis] if indices.shape[axis] == 1 else indices.shape[axis]
    old, places, new = (
        writer.add("Expand", _widened(writer, each), writer.sizes((*others[:axis], size, *others[axis + 1 :])))
        for each, size in ((x, x.shape[axis]), (indices, count), (updates, count))
    )
    if kind in ("set", "sum"):
        y = writer.add("ScatterElements", old, places, new, axis=axis, reduction="add" if kind == "sum" else "none")
    else:  # each place looks through all the updates, which lie along a new last axis
        places, new = (
            writer.add("Transpose", writer.add("Unsqueeze", each, writer.sizes([x.rank])), perm=_swap(x.rank, axis))
            for each in (places, new)
        )
        own = writer.add("Unsqueeze", _iota(writer, x.shape[axis]), writer.sizes(range(1, x.rank - axis + 1)))
        hits = writer.add("Equal", writer.cast(places, INT64), own)
        chosen = writer.add("Where", hits, new, writer.add("Unsqueeze", old, writer.sizes([x.rank])))
        best = writer.add(f"Reduce{kind.capitalize()}", chosen, axes=[x.rank], keepdims=0)
        y = writer.add(kind.capitalize(), old, best)
    return y if x.dtype.itemsize >= 4 else writer.cast(y, x.dtype)


def _swap(last: int, axis: int) -> list[int]:
    return [*range(axis), last, *range(axis + 1, last), axis]


def _top(writer: Writer, x: Value, count: Index, largest: bool) -> str:
    keys = _widened(writer, x)
    if x.dtype == FLOAT:  # runtimes put NaN anywhere
        keys = writer.add("Where", writer.add("IsNaN", x), np.array(np.inf, FLOAT), x)
    return writer.add_all("TopK", 2, keys, writer.sizes([count]), largest=int(largest))[1]


def _cumsum(writer: Writer, x: Value, axis: int) -> str:
    y = writer.add("CumSum", _widened(writer, x), writer.scalar(axis))
    return y if x.dtype.itemsize >= 4 else writer.cast(y, x.dtype)


def _reduce(writer: Writer, x: Value, kind: str, axes: tuple[int, ...]) -> str:
    if not axes:
        return writer.name(x)
    wide = _widened(writer, x)
    if kind == "sum":
        y = writer.add("ReduceSum", wide, writer.sizes(axes))
    else:
        y = writer.add(f"Reduce{kind.capitalize()}", wide, axes=axes)
    return y if wide is x else writer.cast(y, x.dtype)


_WRITERS: dict[str, Callable[..., Any]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "cast": Writer.cast,
    "check": _check,
    "size": Writer.scalar,
    "iota": _iota,
    "reshape": _reshape,
    "transpose": _transpose,
    "expand": _expand,
    "slice": _slice,
    "concat": lambda writer, *parts, axis: writer.add("Concat", *parts, axis=axis),
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
    "top": _top,
    "cumsum": _cumsum,
    "reduce": _reduce,
    "linear": layers.linear,
    "conv": layers.conv,
    "pool": layers.pool,
}
