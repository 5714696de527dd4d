"""The primitive operators: for each, the rule that checks its inputs and gives its types, and its meaning in NumPy.

The rules are the graph's verifier. Kernels do not check bounds, so whatever keeps a kernel inside its buffers is
required here. Axes are never negative, and tensors are in PyTorch's logical order; memory layout is chosen later.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sentei.codegen.index import Expr, Index, product, symbols
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph import integer_reference, reference
from sentei.kernels.cell import Cell

if TYPE_CHECKING:
    from sentei.graph.ir import Graph, Value

Shape = tuple[Index, ...]
Types = Sequence[tuple[np.dtype, Shape]]

FLOAT, BOOL = np.dtype(np.float32), np.dtype(np.bool_)
INT16, INT32, INT64 = np.dtype(np.int16), np.dtype(np.int32), np.dtype(np.int64)
DTYPES = (FLOAT, BOOL, np.dtype(np.int8), INT16, INT32, INT64)


class Operator(NamedTuple):
    infer: Callable[..., Types]  # (graph, *inputs, **attrs)
    compute: Callable[..., Any]  # (*arrays, **attrs), with the sizes in attrs known


class Elementwise(NamedTuple):
    # A letter an operand. f: float; i: integer; n: either; a: any dtype; w: int32; b: bool. All but b share one dtype.
    roles: str
    compute: Callable[..., Any]
    gives_bool: bool = False


ELEMENTWISE = {
    "add": Elementwise("nn", np.add),
    "sub": Elementwise("nn", np.subtract),
    "mul": Elementwise("nn", np.multiply),
    "div": Elementwise("nn", reference.divide),  # integers round towards zero, and x / 0 is 0
    "max": Elementwise("nn", np.maximum),
    "min": Elementwise("nn", np.minimum),
    "neg": Elementwise("n", np.negative),
    "abs": Elementwise("n", np.abs),
    "sqrt": Elementwise("f", np.sqrt),
    "floor": Elementwise("f", np.floor),
    "round": Elementwise("f", np.rint),  # halves go to the even neighbour
    "exp": Elementwise("f", np.exp),
    "expm1": Elementwise("f", np.expm1),
    "log": Elementwise("f", np.log),
    "log1p": Elementwise("f", np.log1p),
    "sin": Elementwise("f", np.sin),
    "cos": Elementwise("f", np.cos),
    "sigmoid": Elementwise("f", lambda x: 1 / (1 + np.exp(-x))),
    "tanh": Elementwise("f", np.tanh),
    "erf": Elementwise("f", np.vectorize(math.erf, otypes=[np.float32])),
    "less": Elementwise("nn", np.less, gives_bool=True),
    "less_equal": Elementwise("nn", np.less_equal, gives_bool=True),
    "equal": Elementwise("aa", np.equal, gives_bool=True),
    "and": Elementwise("bb", np.logical_and, gives_bool=True),
    "or": Elementwise("bb", np.logical_or, gives_bool=True),
    "not": Elementwise("b", np.logical_not, gives_bool=True),
    "where": Elementwise("baa", np.where),
    "cast": Elementwise("a", lambda x, dtype: x.astype(dtype)),  # floats round towards zero
    "check": Elementwise("ab", reference.check),  # (x, ok, message=): x, and the call fails unless all are ok
    # For int8 models:
    "quantise": Elementwise("fw", integer_reference.quantise),  # (x, fraction bits), giving int16
    "dequantise": Elementwise("i", integer_reference.dequantise),  # (x, bits=), giving float32
    "mul_high": Elementwise("ww", integer_reference.mul_high),
    "shift_right": Elementwise("i", lambda x, shift: x >> shift),
    "rescale": Elementwise("w", integer_reference.rescale),  # (x, shift=, width=)
    "lookup": Elementwise("w", integer_reference.lookup),  # (x, table=, low=, shift=)
}
_CONVERSIONS = {"quantise": INT16, "dequantise": FLOAT}
_KINDS = {"f": "f", "i": "i", "w": "i", "n": "fi", "a": "fib", "b": "b"}


def checked_dtype(dtype: Any) -> np.dtype:
    if np.dtype(dtype) not in DTYPES:
        raise UnsupportedError(f"tensors of {np.dtype(dtype)} are not supported: only {', '.join(map(str, DTYPES))}")
    return np.dtype(dtype)


def free_symbols(attrs: Mapping[str, Any]) -> set[str]:
    items = [item for value in attrs.values() for item in (value if isinstance(value, tuple) else (value,))]
    return symbols(*(item for item in items if isinstance(item, Expr)))


def compute(op: str, arrays: Sequence[Any], attrs: Mapping[str, Any]) -> tuple[Any, ...]:
    with np.errstate(all="ignore"):
        result = OPERATORS[op].compute(*arrays, **attrs)
    return result if isinstance(result, tuple) else (result,)


def broadcast(graph: Graph, *shapes: Shape) -> Shape:
    """Only a size that is literally 1 stretches; a symbolic size must match on every call."""
    rank = max(map(len, shapes))
    result: list[Index] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                shown = " and ".join(str(list(each)) for each in shapes)
                result[axis] = graph.require_equal(result[axis], size, f"shapes {shown} do not broadcast")
    return tuple(result)


def _expect(graph: Graph, ok: bool, problem: str) -> None:
    if not ok:
        raise SenteiError(f"{graph.layer}: {problem}" if graph.layer else problem)


def _elementwise(op: str, graph: Graph, *inputs: Value, dtype: str | None = None, **attrs: Any) -> Types:
    roles = ELEMENTWISE[op].roles
    shared = {x.dtype for x, role in zip(inputs, roles, strict=True) if role != "b"}
    fits = all(x.dtype.kind in _KINDS[role] for x, role in zip(inputs, roles, strict=True))
    fits &= all(x.dtype == INT32 for x, role in zip(inputs, roles, strict=True) if role == "w")
    alike = len(shared) <= 1 or op in _CONVERSIONS
    _expect(graph, fits and alike, f"{op} does not take {', '.join(str(x.dtype) for x in inputs)}")
    _expect(graph, integer_reference.are_valid(**attrs), f"{op} has attributes that are out of range")
    result = BOOL if ELEMENTWISE[op].gives_bool else checked_dtype(dtype or _CONVERSIONS.get(op) or shared.pop())
    return [(result, broadcast(graph, *(x.shape for x in inputs)))]


def _sizes(graph: Graph, shape: Shape) -> Shape:
    for size in shape:
        graph.require(size, f"a size would be negative ({size})")
    return shape


def _reshape(graph: Graph, x: Value, shape: Shape) -> Types:
    graph.require_equal(product(x.shape), product(shape), f"cannot reshape {list(x.shape)} to {list(shape)}")
    return [(x.dtype, _sizes(graph, shape))]


def _transpose(graph: Graph, x: Value, order: tuple[int, ...]) -> Types:
    _expect(graph, sorted(order) == list(range(x.rank)), f"{order} is no order of {x.rank} axes")
    return [(x.dtype, tuple(x.shape[axis] for axis in order))]


def _expand(graph: Graph, x: Value, shape: Shape) -> Types:
    _expect(graph, x.rank == len(shape), f"cannot expand {list(x.shape)} to {list(shape)}")
    for have, want in zip(x.shape, shape, strict=True):
        if have != 1:
            graph.require_equal(have, want, f"cannot expand {list(x.shape)} to {list(shape)}")
    return [(x.dtype, _sizes(graph, shape))]


def _slice(graph: Graph, x: Value, axis: int, start: Index, size: Index, step: int) -> Types:
    _expect(graph, 0 <= axis < x.rank and step != 0, f"cannot slice axis {axis} of {list(x.shape)} by steps of {step}")
    if size != 0:
        last = start + (size - 1) * step
        low, high = (start, last) if step > 0 else (last, start)
        reason = f"positions {low} to {high} are not all on an axis of {x.shape[axis]}"
        graph.require(low, reason)
        graph.require(x.shape[axis] - 1 - high, reason)
    return [(x.dtype, _sizes(graph, (*x.shape[:axis], size, *x.shape[axis + 1 :])))]


def _concat(graph: Graph, *parts: Value, axis: int) -> Types:
    first = parts[0]
    problem = f"cannot join {', '.join(f'{x.dtype}{list(x.shape)}' for x in parts[:8])} along axis {axis}"
    alike = all(x.rank == first.rank and x.dtype == first.dtype for x in parts)
    _expect(graph, alike and 0 <= axis < first.rank, problem)
    shape = list(first.shape)
    for part in parts[1:]:
        for i, size in enumerate(part.shape):
            shape[i] = shape[i] + size if i == axis else graph.require_equal(shape[i], size, problem)
    return [(first.dtype, tuple(shape))]


def _pad(graph: Graph, x: Value, before: Shape, after: Shape, fill: float) -> Types:
    _expect(graph, len(before) == len(after) == x.rank, f"padding must name all {x.rank} axes")
    _sizes(graph, before + after)
    return [(x.dtype, tuple(b + size + a for b, size, a in zip(before, x.shape, after, strict=True)))]


def _gather(graph: Graph, x: Value, indices: Value, axis: int) -> Types:
    _expect(graph, indices.dtype.kind == "i", f"indices must be integers, not {indices.dtype}")
    _expect(graph, 0 <= axis < x.rank, f"{list(x.shape)} has no axis {axis}")
    graph.require(x.shape[axis] - 1, "cannot index an empty axis")
    return [(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))]


def _scatter(graph: Graph, x: Value, indices: Value, updates: Value, axis: int, kind: str) -> Types:
    """The other axes broadcast, and so do `indices` and `updates` along this one."""
    _gather(graph, x, indices, axis)
    known = kind == "set" or (kind in ("sum", "max", "min") and x.dtype != BOOL)
    fits = x.rank == indices.rank == updates.rank and x.dtype == updates.dtype
    _expect(graph, known and fits, f"cannot scatter the {kind} of {updates} at {indices} into {x}")
    shape = broadcast(graph, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices.shape, updates.shape)
    return [(x.dtype, (*shape[:axis], x.shape[axis], *shape[axis + 1 :]))]


def _top(graph: Graph, x: Value, count: Index, largest: bool) -> Types:
    _expect(graph, x.rank >= 1 and x.dtype != BOOL, f"cannot sort {x}")
    graph.require(x.shape[-1] - count, f"an axis of {x.shape[-1]} has no {count} elements")
    return [(INT64, _sizes(graph, (*x.shape[:-1], count)))]


def _cumsum(graph: Graph, x: Value, axis: int) -> Types:
    _expect(graph, 0 <= axis < x.rank and x.dtype != BOOL, f"cannot add up {x} along axis {axis}")
    return [(x.dtype, x.shape)]


def _reduce(graph: Graph, x: Value, kind: str, axes: tuple[int, ...]) -> Types:
    _expect(graph, kind in ("sum", "max", "min") and x.dtype != BOOL, f"cannot take the {kind} of {x.dtype}")
    _expect(graph, len(set(axes) & set(range(x.rank))) == len(axes), f"{list(x.shape)} has no axes {list(axes)}")
    return [(x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))]


def _product_dtype(graph: Graph, x: Value, weight: np.ndarray, bias: np.ndarray | None) -> np.dtype:
    """float32 throughout, or int16 activations and int8 or int16 weights, summed with the bias in int32."""
    narrow = x.dtype == INT16 and weight.dtype in (np.int8, np.int16)
    _expect(graph, narrow or x.dtype == weight.dtype == FLOAT, f"cannot multiply {x.dtype} by {weight.dtype} weights")
    dtype = INT32 if narrow else FLOAT
    fits = bias is None or (bias.shape == weight.shape[:1] and bias.dtype == dtype)
    _expect(graph, fits, f"the bias must be {dtype}[{len(weight)}]")
    return dtype


def _linear(graph: Graph, x: Value, weight: np.ndarray, bias: np.ndarray | None) -> Types:
    _expect(graph, x.rank >= 1 and weight.ndim == 2, f"cannot multiply {list(x.shape)} by {list(weight.shape)}")
    graph.require_equal(x.shape[-1], weight.shape[1], "wrong number of input features")
    return [(_product_dtype(graph, x, weight, bias), (*x.shape[:-1], len(weight)))]


def _matmul(graph: Graph, a: Value, b: Value) -> Types:
    _expect(graph, a.rank == b.rank >= 2 and a.dtype == b.dtype == FLOAT, f"cannot multiply {a} by {b}")
    graph.require_equal(a.shape[-1], b.shape[-2], f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    return [(FLOAT, (*broadcast(graph, a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))]


def _positions(graph: Graph, x: Value, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Shape:
    """How many windows fit along each axis of [N, C, ...]."""
    fits = x.rank - 2 == len(kernel) == len(stride) == len(dilation) and min(*kernel, *stride, *dilation) >= 1
    _expect(graph, fits, f"a window of {list(kernel)} by steps of {list(stride)} does not suit {list(x.shape)}")
    counts = []
    for size, k, s, d in zip(x.shape[2:], kernel, stride, dilation, strict=True):
        span = d * (k - 1) + 1
        graph.require(size - span, f"a window of {span} does not fit a padded size of {size}")
        counts.append((size - span) // s + 1)
    return tuple(counts)


def _conv(graph: Graph, x: Value, weight: np.ndarray, bias: np.ndarray | None, groups: int, **window: Any) -> Types:
    positions = _positions(graph, x, weight.shape[2:], **window)
    _expect(graph, groups >= 1 and len(weight) % groups == 0, f"{len(weight)} channels do not make {groups} groups")
    graph.require_equal(x.shape[1], weight.shape[1] * groups, "wrong number of input channels")
    return [(_product_dtype(graph, x, weight, bias), (x.shape[0], len(weight), *positions))]


def _pool(graph: Graph, x: Value, kind: str, **window: Any) -> Types:
    _expect(graph, kind in ("sum", "max") and x.dtype != BOOL, f"cannot pool the {kind} of {x.dtype}")
    return [(x.dtype, (*x.shape[:2], *_positions(graph, x, **window)))]


def _recurrent(graph: Graph, x: Value, *rest: Value, cell: Cell, reverse: bool) -> Types:
    hidden, width, rows = cell.hidden, cell.width, cell.gates * cell.hidden
    expected: list[tuple[np.ndarray | None, Sequence[tuple[int, ...]]]] = [
        (cell.wx, [(rows, cell.wx.shape[-1])]),
        (cell.wh, [(rows, hidden if cell.projection is None else width)]),
        (cell.bias, [(rows,)]),
        (cell.hidden_bias, [(hidden,)]),
        (cell.projection, [(width, hidden)]),
        (cell.peephole, [(3, hidden), (3, hidden, hidden)][: 2 if cell.bits is None else 1]),
        (cell.factors, [(2 * rows + (0 if cell.projection is None else width),)]),
    ]
    agree = all(array is None or array.shape in shapes for array, shapes in expected)
    _expect(graph, agree and hidden > 0, f"the weights of the {cell.kind} layer do not agree in shape")
    h, c = (FLOAT, FLOAT) if cell.bits is None else (INT16, INT32)
    _expect(graph, x.rank == 3 and x.dtype == h, f"a recurrent layer takes {h}[T, N, I], not {x}")
    steps, batch, features = x.shape
    graph.require_equal(features, cell.wx.shape[1], "wrong number of input features")
    states = [(batch, width), (batch, hidden)][: 2 if cell.kind == "lstm" else 1]
    wanted = [*zip((h, c), states, strict=False), (None, (batch,))]
    _expect(graph, len(states) <= len(rest) <= len(wanted), f"a {cell.kind} layer takes {len(states)} initial states")
    for value, (dtype, shape) in zip(rest, wanted, strict=False):
        problem = f"the initial state or lengths should be {list(shape)}, not {value}"
        suits = value.dtype.kind == "i" if dtype is None else value.dtype == dtype
        _expect(graph, value.rank == len(shape) and suits, problem)
        for have, want in zip(value.shape, shape, strict=True):
            graph.require_equal(have, want, problem)
    shapes = [(steps, batch, width), *states] + ([(steps, batch, hidden)] if cell.kind == "lstm" else [])
    return list(zip((h, h, c, c), shapes, strict=False))


OPERATORS = {
    **{op: Operator(partial(_elementwise, op), row.compute) for op, row in ELEMENTWISE.items()},
    "size": Operator(lambda graph, size: [(INT64, ())], lambda size: np.int64(size)),
    "iota": Operator(lambda graph, size: [(INT64, _sizes(graph, (size,)))], lambda size: np.arange(size)),
    "reshape": Operator(_reshape, lambda x, shape: x.reshape(shape)),
    "transpose": Operator(_transpose, lambda x, order: x.transpose(order)),
    "expand": Operator(_expand, lambda x, shape: np.broadcast_to(x, shape)),
    "slice": Operator(_slice, lambda x, axis, start, size, step: x.take(start + step * np.arange(size), axis)),
    "concat": Operator(_concat, lambda *parts, axis: np.concatenate(parts, axis)),
    "pad": Operator(_pad, reference.pad),
    "gather": Operator(_gather, lambda x, indices, axis: x.take(indices, axis, mode="clip")),
    "scatter": Operator(_scatter, reference.scatter),  # of several that "set" one place, the last stays
    "top": Operator(_top, reference.top),  # positions on the last axis; NaN is largest, and the first of equals leads
    "cumsum": Operator(_cumsum, lambda x, axis: x.cumsum(axis, x.dtype)),
    "reduce": Operator(_reduce, reference.reduce),  # reduced axes stay, with size 1
    "linear": Operator(_linear, reference.linear),  # weight [out, in]
    "matmul": Operator(_matmul, np.matmul),
    "conv": Operator(_conv, reference.conv),  # weight [out, in / groups, ...]; stride, dilation; padding is a `pad`
    "pool": Operator(_pool, reference.pool),  # kernel, stride, dilation; padding is a `pad`
    "recurrent": Operator(_recurrent, reference.recurrent),  # (x, h0, [c0], [lengths]) -> (all h, h, [c, all c])
}
