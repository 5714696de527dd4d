"""The value that each reduction starts from."""

import math

import numpy as np


def identity(kind: str, dtype: np.dtype) -> float:
    if kind == "sum":
        return 0
    if dtype.kind == "f":
        return -math.inf if kind == "max" else math.inf
    return int(np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max)
