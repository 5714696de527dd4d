"""Watch a forward pass, giving each operator call a key that a cut does not change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from sentei.channels.record import CallKey
from sentei.channels.running import Inputs, repeatable

# These look at a tensor without reading its values. What comes of a size is caught by the check after the cut.
METADATA = frozenset(
    """
    size shape dim ndim ndimension numel nelement len stride storage_offset element_size itemsize dtype device layout
    type_name requires_grad grad grad_fn is_leaf is_contiguous is_floating_point is_complex is_nested is_cuda is_cpu
    is_meta is_sparse is_quantized is_mps is_xpu is_inference get_device result_type version base names hash repr
    format data_ptr untyped_storage set_grad_enabled retain_grad register_hook
    """.split()  # noqa: SIM905
)
NOISE = frozenset(("rand", "randn", "rand_like", "randn_like", "normal_", "uniform_"))


def operator_name(func: Callable[..., Any]) -> str:
    """One name for the function, method, dunder and in-place forms of an operator."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(func, "__self__", None), "__name__", "")
    return name.strip("_")


class Watcher(TorchFunctionMode):
    """Runs a model, which must be a private copy, and passes each call to `handle`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.running: list[tuple[str, nn.Module]] = []
        self._counts: Counter[tuple[str, str]] = Counter()

    def handle(self, key: CallKey, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def returned(self, path: str, module: nn.Module, output: Any) -> None:
        """Called after each module's forward."""

    def run(self, inputs: Inputs, training: bool) -> Any:
        self.model.train(training)
        self.running = [("", self.model)]
        self._counts.clear()
        hooks = []
        for path, module in self.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.append(module.register_forward_pre_hook(partial(self._enter, path), prepend=True))
                hooks.append(module.register_forward_hook(self._leave, always_call=True))
        try:
            with repeatable():
                inputs = inputs.copied(self.model)
                with self:
                    return inputs.call(self.model)
        finally:
            for hook in hooks:
                hook.remove()

    def _enter(self, path: str, module: nn.Module, args: Any) -> None:
        self.running.append((path, module))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        path, _ = self.running.pop()
        self.returned(path, module, output)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operator_name(func)
        if name in METADATA:
            return func(*args, **kwargs)
        # One sample has no batch statistics, and random numbers would fall on other channels after a cut.
        if "training" in kwargs and (args[1] is not None if func is F.batch_norm else "dropout" in name):
            kwargs = {**kwargs, "training": False}
        path = self.running[-1][0]
        key = (path, name, self._counts[path, name])
        self._counts[path, name] += 1
        result = self.handle(key, func, args, kwargs)
        return result.fill_(0.5) if getattr(func, "__name__", "") in NOISE and result.dim() else result
