"""A model's arguments and results as flat, named tensors."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from sentei.channels.running import Inputs, tensors_in
from sentei.errors import SenteiError, UnsupportedError


def unique(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name += "_"
    return name


def _joined(path: Sequence[Any]) -> str:
    """A path into nested containers as one name."""
    return "_".join(str(dataclasses.astuple(key)[0]) for key in path)


class Signature:
    """The example's tensors by name, and the way to call the model with others in their place.

    Arguments that are not tensors, and those that `constants` names, are fixed for good.
    """

    def __init__(self, model: nn.Module, example: Any, constants: Mapping[str, Any] | None) -> None:
        given = Inputs.of(model, example)
        try:
            self._bound = inspect.signature(model.forward).bind_partial(*given.args, **given.kwargs)
        except TypeError as error:
            raise SenteiError(f"example_inputs do not suit {type(model).__name__}.forward: {error}") from None
        constants = dict(constants or {})
        fixed = constants.keys() & self._bound.signature.parameters.keys()
        self._bound.arguments.update({name: constants.pop(name) for name in fixed})
        floats = [p.dtype for p in model.parameters() if p.is_floating_point()]
        self._float = floats[0] if floats else torch.float32

        leaves, self._tree = pytree.tree_flatten_with_path(dict(self._bound.arguments))
        self._leaves: list[Any] = []
        self._slots: dict[str, int] = {}
        for path, leaf in leaves:
            parameter = self._bound.signature.parameters[_joined(path[:1])]
            name = unique(_joined(path[1:] if parameter.kind is parameter.VAR_KEYWORD else path), self._slots)
            if name in constants:
                leaf = torch.as_tensor(constants.pop(name), dtype=getattr(self._tensor(leaf), "dtype", None))
            elif parameter.name not in fixed and isinstance(leaf, Tensor | np.ndarray):
                self._slots[name] = len(self._leaves)
            elif not isinstance(leaf, Tensor) and tensors_in(leaf):
                raise UnsupportedError(f"input {name!r} is a {type(leaf).__name__}: pass its tensors one by one")
            self._leaves.append(self._tensor(leaf))
        if constants:
            known = ", ".join(map(repr, dict.fromkeys([*self._bound.signature.parameters, *self._slots])))
            raise SenteiError(f"constants mentions {next(iter(constants))!r}, but the arguments are {known}")
        if not self._slots:
            raise SenteiError("example_inputs hold no tensor")
        self.example: dict[str, Tensor] = {name: self._leaves[slot] for name, slot in self._slots.items()}

    def _tensor(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            leaf = torch.from_numpy(np.array(leaf, order="C"))
            return leaf.to(self._float) if leaf.is_floating_point() else leaf
        if isinstance(leaf, Tensor):
            if leaf.layout != torch.strided or leaf.is_nested:
                raise UnsupportedError("sparse and nested tensors are not supported")
            return leaf.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return leaf

    def call(self, model: nn.Module, tensors: Sequence[Tensor]) -> Any:
        leaves = list(self._leaves)
        for slot, tensor in zip(self._slots.values(), tensors, strict=True):
            leaves[slot] = tensor
        bound = inspect.BoundArguments(self._bound.signature, pytree.tree_unflatten(leaves, self._tree))
        return model(*bound.args, **bound.kwargs)


def flatten_result(result: Any, outputs: dict[str, Any], inputs: Mapping[str, Any], name: str = "") -> Any:
    """Put the tensors and numbers of `result` into `outputs`, and return the `Graph.structure` that rebuilds it."""
    if result is None:
        return None
    if isinstance(result, Tensor | int | float | torch.SymInt | torch.SymFloat):
        name = unique(name or "output", {**inputs, **outputs})
        outputs[name] = result
        return name
    if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
        result = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, Mapping) and all(isinstance(key, str) for key in result):
        prefix = f"{name}_" if name else ""
        return {"dict": {key: flatten_result(item, outputs, inputs, prefix + key) for key, item in result.items()}}
    if isinstance(result, tuple | list):
        items = [flatten_result(item, outputs, inputs, f"{name or 'output'}_{i}") for i, item in enumerate(result)]
        return {"list" if isinstance(result, list) else "tuple": items}
    raise UnsupportedError(
        f"the model returns a {type(result).__name__} as {name or 'its output'!r}: only tensors and numbers can be "
        "returned, in tuples, lists, dataclasses and dicts with text for keys"
    )
