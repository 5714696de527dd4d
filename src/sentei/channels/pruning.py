"""`prune`: remove the channels that are dead already."""

import math
import warnings
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from torch import nn

from sentei.channels.cutting import checked_cut, cut_what_passes, watch
from sentei.channels.dead import compensation, find_dead
from sentei.channels.record import NEGLIGIBLE, DeadTest
from sentei.channels.running import Model
from sentei.errors import SenteiError

EXACT_TOLERANCE = 1e-5  # of the largest output


def dead_test(threshold: float, norm: str) -> DeadTest:
    if not isinstance(threshold, int | float) or not 0 <= threshold < math.inf:
        raise SenteiError(f"threshold must be a finite number of at least 0, not {threshold!r}")
    if norm not in ("l2", "max"):
        raise SenteiError(f"norm must be 'l2' or 'max', not {norm!r}")
    if norm == "l2":
        return DeadTest(threshold, 2)
    return DeadTest(float(np.nextafter(np.float32(threshold), np.float32(0))), math.inf)  # to reach it is to stay


def prune(
    model: Model,
    example_inputs: Any,
    *,
    threshold: float = NEGLIGIBLE,
    norm: Literal["l2", "max"] = "l2",
    ignore: Iterable[str | nn.Module] = (),
) -> Model:
    """Return a copy of the model without its dead channels, with the same outputs.

    Args:
        model: any eager PyTorch module. It is not changed.
        example_inputs: a tuple of arguments, a mapping of keyword arguments, or the one argument.
        threshold: incoming weights this small count as zero. Above the default, the outputs change by what they gave.
        norm: "l2" keeps a channel whose weights' norm is above the threshold; "max", one with a weight that reaches it.
        ignore: modules, or their names, whose parameters keep their shapes.
    """
    coupling, outputs = watch(model, example_inputs, ignore, dead_test(threshold, norm))
    keep, folds = find_dead(coupling)

    def attempt(choice: np.ndarray) -> Model:
        amendments = compensation(model, coupling, choice, folds)
        if threshold > NEGLIGIBLE:
            return checked_cut(model, coupling, choice, amendments)
        return checked_cut(model, coupling, choice, amendments, outputs, EXACT_TOLERANCE)

    result = cut_what_passes(coupling, keep, attempt)
    if result.refused:
        failures = "; ".join(f"'{name}' ({reason})" for name, reason in result.refused.items())
        warnings.warn(f"dead channels stay where the cut failed its check: {failures}", stacklevel=2)
    return result.model
