"""Run a user's model without touching it: its inputs, private copies, and the tensors in what it returns."""

from __future__ import annotations

import contextlib
import copy
import inspect
import random
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sentei.errors import SenteiError, UnsupportedError

Model = TypeVar("Model", bound=nn.Module)

_OPAQUE = (str, int, float, type(None), nn.Module, type, FunctionType, ModuleType)  # not searched for tensors


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(model: nn.Module, example: Any) -> Inputs:
        """Read `example_inputs`: a tuple of arguments, a mapping of keywords, or the one argument."""
        if isinstance(example, Inputs):
            return example
        if type(example) is tuple:
            return Inputs(example)
        if isinstance(example, Mapping) and _accepts(model, Inputs((), dict(example))):
            return Inputs((), dict(example))
        if type(example) is list and not _accepts(model, Inputs((example,))):
            return Inputs(tuple(example))
        return Inputs((example,))

    def copied(self, model: nn.Module) -> Inputs:
        """A copy on the model's device if it has moved, since a forward may write into its arguments."""
        devices = {parameter.device for parameter in model.parameters()}
        given = {tensor.device for tensor in tensors_in((self.args, self.kwargs))}
        device = devices.pop() if len(devices) == 1 and not devices & given else None
        args, kwargs = tree_map_only(Tensor, lambda t: t.detach().to(device, copy=True), (self.args, self.kwargs))
        return Inputs(args, kwargs)

    def longer(self, axis: int) -> Inputs:
        """A guess at other valid inputs: one more entry along this axis of every tensor that has it."""

        def extend(tensor: Tensor) -> Tensor:
            has_axis = tensor.dim() > axis and tensor.layout == torch.strided
            return torch.cat([tensor, tensor.split(1, axis)[-1]], axis) if has_axis else tensor

        return Inputs(*tree_map_only(Tensor, extend, (self.args, self.kwargs)))

    def call(self, model: nn.Module) -> Any:
        return model(*self.args, **self.kwargs)


def _accepts(model: nn.Module, inputs: Inputs) -> bool:
    try:
        inspect.signature(model.forward).bind(*inputs.args, **inputs.kwargs)
    except TypeError:
        return False
    return True


def require_eager(model: Any) -> None:
    """Refuse what cannot be watched as it runs."""
    if not isinstance(model, nn.Module):
        raise SenteiError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise UnsupportedError("a TorchScript model cannot be cut: pass the Python module that it was made from")
    for name, tensor in named_tensors(model).items():
        if nn.parameter.is_lazy(tensor):
            raise SenteiError(f"'{name}' is not initialised yet: run the model once first")
        if tensor.is_meta:
            raise SenteiError(f"'{name}' is on the meta device and has no values: load the weights first")


def unwrapped(model: Any) -> Any:
    """The user's own module inside the wrappers of data parallelism and of `torch.compile`."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in getattr(model, "_modules", ()) else model


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, under each of its names."""
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def copy_model(model: Model, values: Mapping[str, Tensor] | None = None) -> Model:
    """A deep copy, in which the named parameters and buffers hold `values` instead, whatever their shape."""
    memo: dict[int, Any] = {}
    tensors = named_tensors(model)
    for name, value in (values or {}).items():
        old = tensors[name]
        memo[id(old)] = nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
    # deepcopy refuses tensors with a history, which hook-based weight norm and cached activations leave behind.
    for tensor in tensors_in([vars(module) for module in model.modules()]):
        if not tensor.is_leaf:
            memo.setdefault(id(tensor), tensor.detach().clone())
    try:
        with torch.inference_mode(False):
            copied = copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise UnsupportedError(f"the model cannot be copied: {error}") from error
    for module in () if values else copied.modules():
        if isinstance(module, nn.RNNBase):  # copying scatters the weights, which cuDNN would gather again on every call
            module.flatten_parameters()
    return copied


def tensors_in(value: Any, seen: set[int] | None = None) -> list[Tensor]:
    """The tensors in containers, dataclasses and other plain objects, in a fixed order. Modules are not entered."""
    if isinstance(value, Tensor):
        return [value]
    seen = set() if seen is None else seen
    if isinstance(value, _OPAQUE) or id(value) in seen:
        return []
    seen.add(id(value))
    if isinstance(value, Mapping):
        parts = list(value.values())
    elif isinstance(value, list | tuple):
        parts = list(value)
    else:
        slots = [getattr(value, slot, None) for slot in getattr(value, "__slots__", ())]
        parts = [*getattr(value, "__dict__", {}).values(), *slots]
    return [tensor for part in parts for tensor in tensors_in(part, seen)]


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """Run eagerly, without gradients or fused attention, from fixed seeds. Everything is put back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        stack.enter_context(torch.random.fork_rng(devices))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and the import takes seconds
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(0)
        torch.backends.mha.set_fastpath_enabled(False)
        yield
