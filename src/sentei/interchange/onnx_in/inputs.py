"""The graph's inputs: what the file declares, and what the user's example, `dynamic` and `constants` make of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sentei.codegen.index import Expr, Index, symbol
from sentei.errors import SenteiError, UnsupportedError
from sentei.graph.ir import Graph
from sentei.interchange.free_axes import Dynamic, free_axes, symbol_name
from sentei.interchange.onnx_in.file import dtype_of
from sentei.interchange.onnx_in.table import Tensor, constant, held_dtype, tagged

Declared = list[int | str | None]  # for each axis: a size, a name, or nothing


def bind_inputs(
    graph: Graph,
    proto: Any,
    example_inputs: Any,
    dynamic: Dynamic | None,
    constants: Mapping[str, Any] | None,
    ones: set[str],
) -> tuple[dict[str, Tensor], list[tuple[int, ...]]]:
    """Add the inputs that stay free to `graph`. Returns them and the fixed ones by name, and the example's shapes.

    The size symbols in `ones` are fixed at 1.
    """
    weights = {tensor.name for tensor in proto.initializer}  # older files list these as inputs too
    infos = {info.name: info for info in proto.input}
    if any(isinstance(info.name, bytes) for info in (*proto.input, *proto.output)):
        raise SenteiError("the name of an input or output is not UTF-8: the file is malformed")
    if constants is not None and not isinstance(constants, Mapping):
        raise SenteiError("constants maps an input's name to its value, as in {'sr': 16000}")
    constants = constants or {}
    offered = [name for name in infos if name not in weights]
    if unknown := [name for name in constants if name not in infos]:
        raise SenteiError(f"constants mentions {unknown[0]!r}, but the inputs are {', '.join(map(repr, offered))}")
    bound = {name: constant(graph, _fixed_value(infos[name], value)) for name, value in constants.items()}

    names = [name for name in offered if name not in constants]
    examples = _example_arrays(example_inputs, names, offered)
    declared = {name: _declared_shape(infos[name], examples.get(name)) for name in names}
    freed = free_axes(dynamic, {name: len(shape) for name, shape in declared.items()})
    taken = {name for axes in freed.values() for name in axes.values()}
    symbols: dict[object, str] = {}
    for name, shape in declared.items():
        sizes: list[Index] = []
        for axis, size in enumerate(shape):
            if name in freed and axis in freed[name]:
                sizes.append(symbol(freed[name][axis]))
            elif isinstance(size, int):
                sizes.append(size)
            elif name in freed:
                if name not in examples:
                    raise SenteiError(f"dynamic fixes axis {axis} of input {name!r}: give its size in example_inputs")
                sizes.append(examples[name].shape[axis])
            else:
                key = _tie(graph, symbols, size or (name, axis), examples.get(name), axis) or (name, axis)
                if key not in symbols:
                    symbols[key] = symbol_name(size or f"{name}_{axis}", {*taken, *symbols.values()})
                sizes.append(symbol(symbols[key]))
            if name in examples and isinstance(sizes[-1], Expr):
                graph.example.setdefault(str(sizes[-1]), examples[name].shape[axis])
        sizes = [1 if str(size) in ones else size for size in sizes]
        dtype = _declared_dtype(infos[name])
        bound[name] = tagged(graph.input(name, held_dtype(dtype), tuple(sizes)), dtype)
    return bound, [example.shape for example in examples.values()]


def _tie(graph: Graph, symbols: dict[object, str], key: object, example: np.ndarray | None, axis: int) -> object:
    """Axes of one name are one size, unless the example shows that the file uses the name loosely."""
    differs = key in symbols and example is not None and graph.example[symbols[key]] != example.shape[axis]
    return None if differs else key


def _example_arrays(example_inputs: Any, names: list[str], offered: list[str]) -> dict[str, np.ndarray]:
    """An array for each of `names`, or none at all. The example may also hold the inputs that are fixed."""
    if example_inputs is None:
        return {}
    if not isinstance(example_inputs, Mapping):
        given = example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,)
        if len(given) not in (len(names), len(offered)):
            raise SenteiError(f"example_inputs has {len(given)} arrays, but the model takes {', '.join(names)}")
        example_inputs = dict(zip(names if len(given) == len(names) else offered, given, strict=True))
    if not set(names) <= set(example_inputs) <= set(offered):
        raise SenteiError(f"example_inputs has {list(example_inputs)}, but the model takes {', '.join(names)}")
    return {name: _to_array(example_inputs[name]) for name in names}


def _to_array(given: Any) -> np.ndarray:
    return np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)


def _declared_dtype(info: Any) -> np.dtype:
    if not info.type.HasField("tensor_type"):
        raise UnsupportedError(f"input {info.name!r} is not a tensor, and sentei takes only tensors")
    try:
        return dtype_of(info.type.tensor_type.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"input {info.name!r}: {error} are not supported") from None


def _declared_shape(info: Any, example: np.ndarray | None) -> Declared:
    _declared_dtype(info)
    if not info.type.tensor_type.HasField("shape"):
        if example is None:
            raise SenteiError(f"the file does not say how many axes input {info.name!r} has: give example_inputs")
        return [None] * example.ndim
    shape: Declared = []
    for dim in info.type.tensor_type.shape.dim:  # some exporters write -1 or "?" for an unknown size
        known = dim.HasField("dim_value") and dim.dim_value >= 0
        shape.append(dim.dim_value if known else None if dim.dim_param in ("", "?", "None") else str(dim.dim_param))
    if example is not None and example.ndim != len(shape):
        raise SenteiError(f"input {info.name!r} has shape {list(example.shape)}, but the model takes {_show(shape)}")
    return shape


def _show(shape: Declared) -> str:
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def _fixed_value(info: Any, given: Any) -> np.ndarray:
    array, dtype = _to_array(given), _declared_dtype(info)
    with np.errstate(all="ignore"):
        value = array.astype(np.float32 if dtype.kind == "f" else dtype) if np.can_cast(array.dtype, float) else None
    if value is None or (dtype.kind != "f" and not np.array_equal(value, array)):
        raise SenteiError(f"constants gives {given!r} for input {info.name!r}, which holds {dtype}")
    if not info.type.tensor_type.HasField("shape"):
        return value
    shape = _declared_shape(info, None)
    if value.size == 1:  # a plain number will do for a tensor of one element
        value = value.reshape((1,) * len(shape))
    pairs = zip(shape, value.shape, strict=False)
    if value.ndim != len(shape) or any(isinstance(want, int) and want != have for want, have in pairs):
        raise SenteiError(f"constants gives shape {list(array.shape)} for input {info.name!r}, which is {_show(shape)}")
    return value
