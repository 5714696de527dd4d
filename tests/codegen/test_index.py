"""Symbolic integers against Python's own."""

import operator
import random

import pytest

from sentei.codegen.index import evaluate, exact_quotient, maximum, minimum, symbol

N, T = symbol("N"), symbol("T")
PAIRS = [(op, op) for op in (operator.add, operator.sub, operator.mul)] + [(minimum, min), (maximum, max)]


def expression(rng, depth):
    """An index, and the same as a function of N and T."""
    if depth == 0:
        k = rng.randint(-5, 9)
        return rng.choice([(N, lambda n, t: n), (T, lambda n, t: t), (k, lambda n, t: k)])
    a, f = expression(rng, depth - 1)
    if rng.random() < 0.35:
        k, op = rng.choice([-2, 1, 2, 3, 4, 6]), rng.choice([operator.floordiv, operator.mod])
        return op(a, k), lambda n, t: op(f(n, t), k)
    (b, g), (symbolic, plain) = expression(rng, rng.randrange(depth)), rng.choice(PAIRS)
    return symbolic(a, b), lambda n, t: plain(f(n, t), g(n, t))


@pytest.mark.parametrize("seed", range(5))
def test_random_expressions(seed):
    rng = random.Random(seed)
    for _ in range(100):
        index, function = expression(rng, 4)
        for n, t in [(0, 0), (1, 7), (rng.randrange(50), rng.randrange(50))]:
            assert evaluate(index, {"N": n, "T": t}) == function(n, t), index


def test_equal_sizes_look_equal():
    assert (T + 2 - 3) // 2 + 1 == (T + 1) // 2
    assert T // 2 // 2 == T // 4
    assert minimum(T + 2, T) == T
    assert exact_quotient(6 * N * T + 6 * N, T + 1) == 6 * N
    assert exact_quotient(N * T + 1, T) is None
