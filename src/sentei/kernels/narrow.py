"""The scales that let a float product be taken in 16 bits.

Each row of activations and each row of weights is scaled by its Euclidean length. By the Cauchy-Schwarz inequality no
partial sum can then pass the product of the two lengths, which is kept under 2^31.
"""

import math
from typing import Any

import numpy as np

from sentei.codegen.machine import Machine
from sentei.kernels.activations import Apply

_ACTIVATIONS, _WEIGHTS = 32767, 65535  # the greatest lengths, as integers
_DEEPEST = 8192  # the error grows with the root of the depth, and beyond this would pass 1e-3


def _before_rounding(length: int, depth: int) -> float:
    """Leaves room for every element to be rounded outwards, and for the error of a float32 sum."""
    return 0.995 * length - math.sqrt(depth) / 2


def narrow_weights(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[rows, ...] as int16, and the value of one unit in each row."""
    rows = weight.reshape(len(weight), -1).astype(np.float64)
    units = np.maximum(
        np.linalg.norm(rows, axis=1) / _before_rounding(_WEIGHTS, rows.shape[1]), np.abs(rows).max(1) / 32767
    )
    rounded = np.rint(rows / np.where(units > 0, units, 1)[:, None])
    return rounded.astype(np.int16).reshape(weight.shape), units.astype(np.float32)


def row_scales(f: Apply, square: Any, depth: int) -> tuple[Any, Any]:
    """From a row's sum of squares: the value of one unit, which is NaN unless the sum is finite, and its inverse."""
    # The addend stands in for squares that were too small to count, and spares an empty row its division by zero.
    unit = f("sqrt", square + depth * 1.2e-38) * (1 / _before_rounding(_ACTIVATIONS, depth))
    return unit * 0.0 + unit, 1.0 / unit


def pays(machine: Machine, columns: int, depth: int, reuse: float = 1) -> bool:
    """Whether 16 bits are quicker. `reuse` is the number of rows that each activation is part of."""
    if not 0 < depth <= _DEEPEST:
        return False
    if not machine.pairs:  # then the only gain is in reading half the bytes
        return reuse == 1 and columns >= 64 and 4 * columns * depth > machine.near_cache
    # Scaling an activation, and scaling a sum back, each undo the gain on twenty-odd multiply-adds.
    return 24 / (columns * reuse) + 20 / depth < 0.82
