"""Sums, extremes, norms and orderings."""

from functools import partial
from typing import Any

from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Value
from sentei.graph.operators import BOOL, INT32, broadcast
from sentei.graph.ops import apply
from sentei.interchange.torch_in.operators.call import Call, Row, Table, plain, promoted


def _axes(x: Value, dim: Any) -> list[int]:
    if dim is None or dim == [] or x.rank == 0:
        return list(range(x.rank))
    return [dim] if isinstance(dim, int) else list(dim)


def _over(function: Row) -> Row:
    """The arguments of most reductions."""
    return lambda x, dim=None, keepdim=False: function(x, _axes(x, dim), keep=keepdim)


def _reduce(kind: str, x: Value, axes: list[int], keep: bool) -> Value:
    if x.dtype == BOOL:
        return composite.truth(ops.reduce(ops.cast(x, INT32), kind, axes, keep=keep))
    return ops.reduce(x, kind, axes, keep=keep)


def _extreme(kind: str, call: Call, x: Value, other: Any = None, keepdim: bool = False) -> Any:
    """`max` is three operators: of everything, of two tensors, and along an axis with its positions."""
    if other is None:
        return _reduce(kind, x, _axes(x, None), False)
    if isinstance(other, Value):
        return apply(kind, call.convert(x), call.convert(other))
    return [_reduce(kind, x, [other], keepdim), composite.arg_extreme(x, kind, other, keep=keepdim)]


def _position(kind: str, x: Value, dim: int | None, keepdim: bool) -> Value:
    if dim is not None:
        return composite.arg_extreme(x, kind, dim, keep=keepdim)
    return ops.with_rank(composite.arg_extreme(ops.reshape(x, [-1]), kind, 0), x.rank * keepdim)


def _variance(x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None) -> Any:
    """The variance and the mean."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = unbiased if correction is None else correction
    if correction != int(correction):
        raise UnsupportedError("a variance with a fractional correction")
    axes = _axes(x, dim)
    return [
        composite.variance(x, axes, correction=int(correction), keep=keepdim),
        composite.mean(x, axes, keep=keepdim),
    ]


def _deviation(*args: Any, **kwargs: Any) -> Any:
    variance, mean = _variance(*args, **kwargs)
    return [apply("sqrt", variance), mean]


def _norm(x: Value, order: Any = 2, dim: Any = None, keepdim: bool = False) -> Value:
    return composite.vector_norm(x, 2 if order is None else order, _axes(x, dim), keep=keepdim)


def _linalg_norm(x: Value, order: Any, dim: Any, keepdim: bool) -> Value:
    if len(_axes(x, dim)) > 1 and order not in (None, "fro"):
        raise UnsupportedError(f"the matrix norm of order {order}")
    return _norm(x, None if order == "fro" else order, dim, keepdim)


def _cosine(a: Value, b: Value, dim: int, eps: float) -> Value:
    shape = broadcast(a.graph, a.shape, b.shape)
    a, b = ops.expand(a, shape), ops.expand(b, shape)
    lengths = [apply("max", _norm(each, 2, dim), eps) for each in (a, b)]
    return ops.reduce(a * b, "sum", [dim]) / lengths[0] / lengths[1]


def _distances(a: Value, b: Value, order: float, mode: Any) -> Value:
    return _norm(ops.unsqueeze(a, -2) - ops.unsqueeze(b, -3), order, -1)


def _top(x: Value, count: Any, dim: int, largest: bool, *_: Any) -> list[Value]:
    positions = composite.arg_top(x, dim, count, largest=largest)
    return [composite.take_along_axis(x, positions, dim, wrap=False), positions]


def _sort(x: Value, dim: int, descending: bool, stable: bool = True) -> list[Value]:
    return _top(x, x.shape[dim], dim, descending)


def _median(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(ops.reshape(x, [-1]), 0)[0]
    middle = ops.narrow(_sort(x, dim, False)[1], dim, (x.shape[dim] - 1) // 2, 1)
    spoilt = composite.any_of(composite.is_nan(x), [dim], keep=True)
    middle = composite.where(spoilt, composite.arg_extreme(x, "max", dim, keep=True), middle)
    return [y if keepdim else ops.squeeze(y, [dim]) for y in (composite.take_along_axis(x, middle, dim), middle)]


OPERATORS: Table = {
    "sum": promoted(_over(partial(_reduce, "sum"))),
    "amax": plain(_over(partial(_reduce, "max"))),
    "amin": plain(_over(partial(_reduce, "min"))),
    "mean": promoted(_over(composite.mean)),
    "prod": promoted(_over(composite.prod)),
    "logsumexp": promoted(_over(composite.log_sum_exp)),
    "any": plain(_over(composite.any_of)),
    "all": plain(_over(composite.all_of)),
    "count_nonzero": lambda call, x, dim: ops.reduce(call.convert(composite.truth(x)), "sum", _axes(x, dim)),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "argmax": plain(partial(_position, "max")),
    "argmin": plain(partial(_position, "min")),
    "var": plain(lambda *args, **kwargs: _variance(*args, **kwargs)[0]),
    "std": plain(lambda *args, **kwargs: _deviation(*args, **kwargs)[0]),
    "var_mean": plain(_variance),
    "std_mean": plain(_deviation),
    **dict.fromkeys(("norm", "linalg_vector_norm"), promoted(_norm)),
    "linalg_norm": promoted(_linalg_norm),
    "frobenius_norm": promoted(lambda x, dim, keepdim: _norm(x, 2, dim, keepdim)),
    "cosine_similarity": promoted(_cosine, 2),
    "pairwise_distance": promoted(lambda a, b, order, eps, keepdim: _norm(a - b + eps, order, -1, keepdim), 2),
    "cdist": plain(_distances),
    "cumsum": promoted(composite.cumsum),
    "topk": plain(_top),
    "sort": plain(_sort),
    "argsort": plain(lambda *args, **kwargs: _sort(*args, **kwargs)[1]),
    "median": plain(_median),
}
