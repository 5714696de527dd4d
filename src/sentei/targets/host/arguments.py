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
        array = given.numpy(force=True) if hasattr(given, "detach") else np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SenteiError(f"input {name!r} is not an array: {error}") from error
    if not 0 < array.size <= LONGEST_AXIS and max(array.shape) > LONGEST_AXIS:
        raise SenteiError(f"input {name!r} has shape {list(array.shape)}, but an axis holds at most {LONGEST_AXIS}")
    if array.dtype is not dtype:
        _check_conversion(name, array, dtype, literal=not hasattr(given, "shape"))
    return array.astype(dtype, order="C", copy=not array.flags.aligned)


def _check_conversion(name: str, array: np.ndarray, dtype: np.dtype, literal: bool) -> None:
    """A `literal` such as [[0, 1]] may stand for floats."""
    kind = array.dtype.kind.replace("u", "i")
    if kind != dtype.kind and not (literal and kind == "i" and dtype.kind == "f"):
        raise SenteiError(f"input {name!r} has dtype {array.dtype}, but the model takes {dtype}")
    if dtype.kind == "i" and array.size and not np.can_cast(array.dtype, dtype):
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:
            raise SenteiError(f"input {name!r} has values that do not fit the model's {dtype}")


def _leaves(name: str, given: Any, names: Sequence[str]) -> dict[str, Any]:
    """An argument such as `state=(h, c)` holds the inputs `state_0` and `state_1`."""
    if name in names or not _holds_arrays(given):
        return {name: given}
    items = given.items() if isinstance(given, Mapping) else enumerate(given)
    return {k: v for key, item in items if item is not None for k, v in _leaves(f"{name}_{key}", item, names).items()}


def _unnest(names: Sequence[str], args: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Open the tuples, lists and dicts that stand for several inputs."""
    flat: list[Any] = []
    for given in args:
        ahead = names[len(flat) :]
        parts = ahead[0].split("_") if ahead and _holds_arrays(given) else []
        options = (_leaves("_".join(parts[:cut]), given, names) for cut in range(1, len(parts)))
        leaves = next((each for each in options if set(each) == set(ahead[: len(each)])), None)
        flat += [leaves[name] for name in ahead[: len(leaves)]] if leaves else [given]
    return flat, {k: v for name, given in named.items() for k, v in _leaves(name, given, names).items()}


def _holds_arrays(given: Any) -> bool:
    items = given.values() if isinstance(given, Mapping) else given if isinstance(given, tuple | list) else ()
    return any(hasattr(item, "shape") or _holds_arrays(item) for item in items)


def converted(graph: Graph, args: Sequence[Any], named: Mapping[str, Any]) -> list[np.ndarray]:
    """Inputs given by position or by name, in the graph's order and dtypes. Their shapes are not checked."""
    if named or len(args) != len(graph.inputs) or not all([hasattr(given, "shape") for given in args]):
        args = _in_order(list(graph.inputs), args, named)
    return [as_array(name, given, x.dtype) for (name, x), given in zip(graph.inputs.items(), args, strict=True)]


def _in_order(names: list[str], args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    args, named = _unnest(names, args, named)
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names) or set(named) != set(names) - set(given):
        got = ", ".join([f"{len(args)} by position", *map(repr, named)])
        raise SenteiError(f"the model takes the inputs {', '.join(map(repr, names))}, but got {got}")
    given.update(named)
    return [given[name] for name in names]


def arrays_for(graph: Graph, args: Sequence[Any], named: Mapping[str, Any]) -> list[np.ndarray]:
    """The `converted` inputs, once their shapes are known to suit the graph."""
    arrays = converted(graph, args, named)
    bind_sizes(graph, [array.shape for array in arrays])
    return arrays
