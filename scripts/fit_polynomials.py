"""Fit the polynomials of sentei/kernels/ and print their coefficients, lowest degree first."""

import math

import numpy as np


def minimax(x: np.ndarray, y: np.ndarray, weight: np.ndarray, terms: int) -> tuple[list[float], float]:
    """Lawson's iteration: least squares, reweighted until the largest weighted error is least."""
    basis, target = np.vander(x, terms, increasing=True) * weight[:, None], y * weight
    emphasis = np.ones_like(x)
    for _ in range(500):
        root = np.sqrt(emphasis)
        coefficients = np.linalg.lstsq(basis * root[:, None], target * root)[0]
        error = np.abs(basis @ coefficients - target)
        emphasis *= error + 1e-30
        emphasis /= emphasis.sum()
    return [float(f"{c:.9g}") for c in coefficients], float(error.max())


def nodes(low: float, high: float, count: int = 2000) -> np.ndarray:
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(count) + 0.5) / count)


def main() -> None:
    r = nodes(-math.log(2) / 2, math.log(2) / 2)
    print("(e^r - 1) / r, for the relative error of e^r:", *minimax(r, np.expm1(r) / r, np.abs(r) / np.exp(r), 5))
    f = nodes(1e-4, 0.5)
    t = np.tanh(f * math.log(2) / 2)
    print("tanh(f ln 2 / 2) / f in f^2, for its relative error:", *minimax(f * f, t / f, f / t, 3))
    (c0, c1), error = minimax(f * f, f / t, 2 * t * t / f / (1 - t * t), 2)
    print("a and b of 2^f = (a + f^2 + b f) / (a + f^2 - b f):", [c0 / c1, 1 / c1], error)
    x = nodes(0, 4)
    erfc = np.array([math.erfc(each) for each in x])
    print("log(erfc x) / x, for that of erf x:", *minimax(x, np.log(erfc) / x, x * erfc / (1 - erfc), 8))


if __name__ == "__main__":
    main()
