"""Attention, and products written in Einstein's notation."""

import math
from collections.abc import Sequence

import numpy as np

from sentei.codegen.index import product
from sentei.errors import SenteiError
from sentei.graph import ops
from sentei.graph.composite.arithmetic import rsqrt, where
from sentei.graph.composite.indexing import repeat_each, triangle
from sentei.graph.ir import Value
from sentei.graph.operators import BOOL, FLOAT, broadcast
from sentei.graph.ops import apply


def attention(
    q: Value, k: Value, v: Value, mask: Value | None = None, *, causal: bool = False, scale: float | None = None
) -> Value:
    """q [..., heads, L, D], k [..., heads or fewer, S, D] and v [..., heads or fewer, S, E].

    A bool mask says what may be attended to, and a float one is added to the scores. A query that may attend to
    nothing gives zeros.
    """
    if q.rank == k.rank > 2 and k.shape[-3] not in (1, q.shape[-3]) and q.shape[-3] != 1:
        k, v = (repeat_each(each, -3, q.shape[-3] // each.shape[-3]) for each in (k, v))
    factor = rsqrt(q.graph.lift(q.shape[-1], FLOAT)) if scale is None else scale
    scores = ops.matmul(q, ops.move_axis(k, -1, -2)) * factor  # [..., L, S]
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
    if causal:
        scores = where(triangle(q.graph, q.shape[-2], k.shape[-2]), scores, -math.inf)
    peak = ops.reduce(scores, "max", [-1], keep=True)
    if mask is not None:
        peak = apply("max", peak, float(np.finfo(FLOAT).min))
    e = apply("exp", scores - peak)
    total = ops.reduce(e, "sum", [-1], keep=True)  # at least 1, unless every score is masked
    return ops.matmul(e, v) * (1.0 / (total if mask is None else apply("max", total, 1.0)))


def _labels(equation: str, operands: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    """A label for each axis of the operands and of the result. The axes of an ellipsis are numbered from its end."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise SenteiError(f"{equation!r} does not describe {len(operands)} tensors")
    hidden = [x.rank - len(term) + 1 if "." in term else 0 for term, x in zip(terms, operands, strict=True)]

    def spell(term: str, count: int) -> list[str]:
        numbered = [str(i) for i in range(count, 0, -1)]
        return [label for letter in term for label in (numbered if letter == "." else [letter])]

    if not arrow:
        right = "." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    labels = [spell(term, count) for term, count in zip(terms, hidden, strict=True)]
    if any(len(each) != x.rank for each, x in zip(labels, operands, strict=True)):
        raise SenteiError(f"{equation!r} does not suit the ranks of its tensors")
    return labels, spell(right, max(hidden))


def _simplify(x: Value, labels: list[str], needed: set[str]) -> tuple[Value, list[str]]:
    """Take the diagonal of repeated labels, and sum over those that nothing else needs."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        rest = [axis for axis in range(x.rank) if axis not in (first, second)]
        size = x.graph.require_equal(x.shape[first], x.shape[second], "a diagonal needs a square")
        flat = ops.reshape(ops.transpose(x, [*rest, first, second]), (*(x.shape[axis] for axis in rest), size * size))
        x = x.graph.add("gather", flat, ops.iota(x.graph, size) * (size + 1), axis=len(rest))
        labels = [labels[axis] for axis in (*rest, first)]
    summed = [axis for axis, label in enumerate(labels) if label not in needed]
    return ops.reduce(x, "sum", summed), [label for label in labels if label in needed]


def _contract(a: Value, left: list[str], b: Value, right: list[str], needed: set[str]) -> tuple[Value, list[str]]:
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]
    a = ops.transpose(a, [left.index(label) for label in batch + rows + inner])
    b = ops.transpose(b, [right.index(label) for label in batch + inner + columns])
    start, a_end, b_end = len(batch), len(batch + rows), len(batch + inner)
    depth = broadcast(a.graph, a.shape[a_end:], b.shape[start:b_end])
    row_sizes, column_sizes = a.shape[start:a_end], b.shape[b_end:]
    a = ops.expand(a, (*a.shape[:a_end], *depth))
    b = ops.expand(b, (*b.shape[:start], *depth, *column_sizes))
    a = ops.reshape(a, (*a.shape[:start], product(row_sizes), product(depth)))
    b = ops.reshape(b, (*b.shape[:start], product(depth), product(column_sizes)))
    y = ops.matmul(a, b) if inner else a * b
    return ops.reshape(y, (*y.shape[:start], *row_sizes, *column_sizes)), batch + rows + columns


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """The operands are multiplied from left to right."""
    labels, result = _labels(equation, operands)
    x, have = _simplify(operands[0], labels[0], set(result).union(*labels[1:]))
    for i in range(1, len(operands)):
        needed = set(result).union(*labels[i + 1 :])
        x, have = _contract(x, have, *_simplify(operands[i], labels[i], needed | set(have)), needed)
    if sorted(have) != sorted(result):
        raise SenteiError(f"the result of {equation!r} has labels that its tensors lack")
    return ops.transpose(x, [have.index(label) for label in result])
