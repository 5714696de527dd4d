"""Fixed-point arithmetic against float64, and the ranges that it claims against the integers that it makes."""

import numpy as np
import pytest

from sentei.graph.integer_reference import apply
from sentei.kernels import fixed
from sentei.kernels.fixed import Fixed

EXACT = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def number(rng, width):
    edge = 1 << width - 1
    raw = np.concatenate([rng.choice([-edge, edge - 1, 0, 1, -1], 200), rng.integers(-edge, edge, 200)])
    return Fixed(apply, raw.astype(np.int32), int(rng.integers(-5, 40)), -edge, edge - 1)


def real(x):
    return np.ldexp(x.raw, -x.bits, dtype=np.float64)


def reach(x):
    return x.peak * 2.0**-x.bits


@pytest.mark.parametrize("op", EXACT)
def test_no_operation_overflows(op):
    rng = np.random.default_rng(0)
    for _ in range(300):
        a, b = (number(rng, int(rng.choice([2, 8, 16, 17, 24, 31]))) for _ in range(2))
        y = fixed.apply(apply, op, a, b)
        assert -(1 << 30) <= y.low <= y.raw.min() <= y.raw.max() <= y.high <= 1 << 30
        tolerance = reach(a) * reach(b) * 2.0**-14 if op == "mul" else max(reach(a), reach(b)) * 2.0**-27
        np.testing.assert_allclose(real(y), EXACT[op](real(a), real(b)), rtol=0, atol=tolerance)


def test_narrowing_rounds_and_saturates():
    rng = np.random.default_rng(1)
    for _ in range(500):
        x, bits = number(rng, int(rng.choice([8, 16, 31]))), int(rng.integers(-30, 60))
        y = x.to(bits)
        np.testing.assert_array_equal(y.raw, np.floor(real(x) * 2.0**bits + 0.5).clip(-32768, 32767))
        assert y.low <= y.raw.min() <= y.raw.max() <= y.high


@pytest.mark.parametrize(
    ("op", "exact", "bound"), [("tanh", np.tanh, 2.5e-4), ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 1.5e-4)]
)
def test_gates(op, exact, bound):
    x = Fixed(apply, np.arange(-(1 << 19), 1 << 19, dtype=np.int32), 14, -(1 << 19), 1 << 19)
    y = fixed.apply(apply, op, x)
    assert np.abs(real(y) - exact(real(x))).max() < bound
    assert (np.diff(y.raw) >= 0).all()
    assert real(y)[1 << 19] == exact(0)
