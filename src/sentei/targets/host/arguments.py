"""Turns what a user passes into the arrays that compiled code takes, or says what is wrong with it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sentei.errors import SenteiError
from sentei.graph.evaluate import bind_sizes
from sentei.graph.ir import Graph
from sentei.targets.host.entry import LONGEST_AXIS


def as_array(name: str, given: Any, dtype: np.dtype) -> np.ndarray:
    """Floats of any width, and integers that fit, are converted. Kinds are never changed: that would hide a mistake."""
    try:
        array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SenteiError(f"input {name!r} is not an array: {error}") from error
    kind = array.dtype.kind.replace("u", "i")
    literal = kind == "i" and dtype.kind == "f" and isinstance(given, list | tuple | int)  # as in [[0, 1]]
    if kind != dtype.kind and not literal:
        raise SenteiError(f"input {name!r} has dtype {array.dtype}, but the model takes {dtype}")
    if max(array.shape, default=0) > LONGEST_AXIS:
        raise SenteiError(f"input {name!r} has shape {list(array.shape)}, but an axis holds at most {LONGEST_AXIS}")
    if dtype.kind == "i" and array.size and not np.can_cast(array.dtype, dtype):
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:
            raise SenteiError(f"input {name!r} has values that do not fit the model's {dtype}")
    if array.dtype.byteorder == "=" or array.dtype.byteorder == "|":
        return np.require(array, dtype, "CA")
    return array.astype(dtype, order="C")  # even an explicit "<" shows in the buffer's format


def arrays_for(graph: Graph, args: Sequence[Any], named: Mapping[str, Any]) -> list[np.ndarray]:
    """Inputs given by position or by name, checked and in the graph's order."""
    names = list(graph.inputs)
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names) or set(named) != set(names) - set(given):
        got = ", ".join([f"{len(args)} by position", *map(repr, named)])
        raise SenteiError(f"the model takes the inputs {', '.join(map(repr, names))}, but got {got}")
    given.update(named)
    arrays = [as_array(name, given[name], value.dtype) for name, value in graph.inputs.items()]
    bind_sizes(graph, [array.shape for array in arrays])
    return arrays
