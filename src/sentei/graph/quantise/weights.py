"""int8 weights with a scale for each row, such that no input can overflow the 32-bit sum."""

import math
from collections.abc import Sequence

import numpy as np

from sentei.kernels.fixed import bits_for
from sentei.kernels.fixed_cell import Weights

_LARGEST_SUM = 2**31 - 1
_MOST_DROPPED = 5  # bits of the activations; past that, the weights give way
_BLOCK = 64


def round_weights(
    weight: np.ndarray, bias: np.ndarray | None, input_bits: int, peak: int, inputs: Sequence[np.ndarray] = ()
) -> tuple[Weights, int]:
    """For inputs with `input_bits` fraction bits and no integer beyond ±`peak`. Also gives the result's fraction bits.

    The factors are rounded first and the weights fitted to them, so a small factor is still exact. `inputs` are typical
    rows for the weights to multiply.
    """
    rows = np.ldexp(weight.reshape(len(weight), -1).astype(np.float64), -input_bits)
    shift = np.zeros(len(rows)) if bias is None else bias.astype(np.float64)
    # The real value of one unit of each row's sum.
    unit = np.maximum(np.abs(rows).max(1, initial=0) / 127, (np.abs(rows).sum(1) * peak + np.abs(shift)) / _LARGEST_SUM)
    feedback = _feedback(np.concatenate(inputs)) if inputs else None
    while True:
        bits = bits_for(float(unit.max()) * 1.001 or 2.0**-30, 16) - 16
        factors = np.maximum(np.ceil(np.ldexp(unit, bits + 16)), 1)
        unit = np.ldexp(factors, -bits - 16)
        rounded = Weights(
            _rounded(rows / unit[:, None], feedback).astype(np.int8).reshape(weight.shape),
            None if bias is None else np.rint(shift / unit).astype(np.int32),
            factors.astype(np.int16),
        )
        over = rounded.largest_sums(peak) > _LARGEST_SUM
        if not over.any():
            return rounded, bits
        unit[over] *= 1.02


def _feedback(inputs: np.ndarray) -> np.ndarray | None:
    """[depth, depth], strictly upper: how much of the rounding error in each weight each later one should take on.

    Where inputs move together, errors can cancel in the sum. This is the LDL form of Frantar et al.'s GPTQ.
    """
    x = inputs[np.isfinite(inputs).all(1)].astype(np.float64)
    moments = x.T @ x
    # Damping keeps the errors small for inputs unlike these, and more so when there are few.
    damping = np.trace(moments) / len(moments) * (0.02 + 0.1 * len(moments) / max(len(x), 1))
    if not damping:
        return None
    upper = np.linalg.cholesky((moments + damping * np.eye(len(moments)))[::-1, ::-1])[::-1, ::-1]
    return np.triu(upper / np.diag(upper), 1)


def _rounded(rows: np.ndarray, feedback: np.ndarray | None) -> np.ndarray:
    if feedback is None:
        return np.asarray(np.rint(rows))
    exact, errors = rows.T, np.zeros(rows.shape[::-1])  # [depth, rows]
    for start in range(0, len(exact), _BLOCK):
        wanted = exact[start : start + _BLOCK] + feedback[:start, start : start + _BLOCK].T @ errors[:start]
        for k, target in enumerate(wanted, start):
            errors[k] = exact[k] - np.rint(target + feedback[start:k, k] @ errors[start:k]).clip(-127, 127)
    return np.asarray(np.rint(exact - errors).T)


def input_width(weight: np.ndarray) -> int:
    """The bits of activation that leave a long product room for whole int8 weights."""
    rows = np.abs(weight.reshape(len(weight), -1).astype(np.float64))
    totals = 127 * rows.sum(1) / np.maximum(rows.max(1, initial=0), 1e-300)
    excess = float(totals.max()) * 32768 / _LARGEST_SUM
    return 16 if excess < 1.5 else 16 - min(math.ceil(math.log2(excess)), _MOST_DROPPED)


def round_rows(table: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """An embedding as int8 rows, an int16 factor for each, and the fraction bits of their product."""
    rounded, bits = round_weights(table, None, 0, 1)
    return rounded.weight, rounded.factors, bits + 16
