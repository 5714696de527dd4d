"""Split a batch, in whatever form the user's data yields it, into the model's arguments and the targets."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from sentei.errors import SenteiError

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: Any  # None where the data has none
    samples: int
    rows: Tensor | None = None  # where its samples lie, if the data can be read by row

    def feed(self, model: nn.Module) -> Any:
        """The model's outputs. It gets copies, since a `forward` may write into its arguments."""
        if not self.kwargs and all(isinstance(arg, Tensor) for arg in self.args):
            return model(*[arg.clone() for arg in self.args])
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (self.args, self.kwargs))
        return model(*args, **kwargs)


class BatchReader:
    """Reads batches for one model. Its `forward` signature tells the inputs from the targets."""

    def __init__(self, model: nn.Module) -> None:
        weight = next((p for p in model.parameters() if p.is_floating_point()), None)
        if weight is None:
            raise SenteiError(f"{type(model).__name__} has no floating-point parameters, so there is nothing to shrink")
        if weight.dtype not in (torch.float32, torch.float64):
            raise SenteiError(f"the model's weights are {weight.dtype}, too coarse to refit: call model.float() first")
        self.device, self.dtype = weight.device, weight.dtype
        self.signature = inspect.signature(model.forward)
        parameters = list(self.signature.parameters.values())
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.names = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.required = [p.name for p in positional if p.default is p.empty]
        self.most = float("inf") if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(positional)
        self.any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def read(self, raw: Any, rows: Tensor | None = None) -> Batch:
        args, kwargs, targets = self._split(raw)
        args = tuple(self._place(value) for value in args)
        kwargs = {name: self._place(value) for name, value in kwargs.items()}
        targets = self._place(targets)
        return Batch(args, kwargs, targets, _count_samples(args, kwargs, targets), rows)

    def in_order(self, batch: Batch) -> tuple[Any, ...]:
        """The batch's arguments by position."""
        if not batch.kwargs:
            return batch.args
        bound = self.signature.bind(*batch.args, **batch.kwargs)
        if bound.kwargs:
            raise SenteiError(f"precision= compiles the model, which cannot take {list(bound.kwargs)} by position")
        return bound.args

    def _split(self, raw: Any) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        if isinstance(raw, Mapping):
            return self._split_mapping(dict(raw))
        if not _is_sequence(raw):
            return (raw,), {}, None
        if len(raw) == 2 and (_is_sequence(raw[0]) or isinstance(raw[0], Mapping)):
            return *self._spread(raw[0]), raw[1]
        if len(raw) == 1:
            return *self._spread(raw[0]), None
        if len(raw) <= len(self.required):
            return tuple(raw), {}, None
        count = int(min(len(raw) - 1, self.most))
        rest = raw[count:]
        return tuple(raw[:count]), {}, rest[0] if len(rest) == 1 else tuple(rest)

    def _spread(self, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A tuple or dict of inputs is several arguments, unless `forward` takes it as one."""
        if isinstance(inputs, Mapping):
            return ((), dict(inputs)) if self._takes_by_name(inputs) else ((dict(inputs),), {})
        if _is_sequence(inputs) and self.most >= len(inputs):
            # A list for a `forward` with one required argument is that argument: ragged sequences, say.
            same_kind = len({(getattr(x, "ndim", None), getattr(x, "dtype", None)) for x in inputs}) == 1
            if isinstance(inputs, tuple) or len(self.required) != 1 or not same_kind:
                return tuple(inputs), {}
        return (inputs,), {}

    def _takes_by_name(self, inputs: Mapping[str, Any]) -> bool:
        if self.required:
            return all(name in inputs for name in self.required)
        return self.any_keyword or any(name in self.names for name in inputs)

    def _split_mapping(self, raw: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        key = next((key for key in TARGET_KEYS if key in raw and key not in self.required), None)
        targets = raw.pop(key) if key else None
        if not self._takes_by_name(raw):
            return (next(iter(raw.values())) if len(raw) == 1 else raw,), {}, targets
        inputs = {name: value for name, value in raw.items() if name in self.names or self.any_keyword}
        unused = [name for name in raw if name not in inputs]
        if key is None and unused:
            raise SenteiError(
                f"the batch has the keys {unused}, which the model does not take. If one holds the targets, "
                f"call it one of {list(TARGET_KEYS)}; if there are no targets, leave these keys out"
            )
        return (), inputs, targets

    def _place(self, value: Any) -> Any:
        """Arrays become tensors on the model's device, and floats take the model's type."""

        def place(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
                leaf = torch.from_numpy(np.array(leaf))
            if isinstance(leaf, PackedSequence):
                return leaf.to(device=self.device, dtype=self.dtype)  # type: ignore[call-arg]
            if isinstance(leaf, Tensor):
                return leaf.detach().to(self.device, self.dtype if leaf.is_floating_point() else None)
            return leaf

        if isinstance(value, Tensor):
            return place(value)
        return tree_map(place, value, is_leaf=lambda node: isinstance(node, PackedSequence))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) and not isinstance(value, PackedSequence)


def _count_samples(args: tuple[Any, ...], kwargs: dict[str, Any], targets: Any) -> int:
    for leaf in tree_leaves((targets, args, kwargs), is_leaf=lambda node: isinstance(node, PackedSequence)):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        if isinstance(leaf, Tensor) and leaf.dim() > 0:
            return len(leaf)
    raise SenteiError("a batch holds no tensor or array; expected inputs, or inputs and targets")
