"""A PyTorch model in a `.sentei` file: its tensors, and how it differs from a fresh instance of its class."""

import os
from typing import Any

import torch
from torch import nn

from sentei.channels.rebuild import describe, rebuild
from sentei.channels.running import unwrapped
from sentei.errors import SenteiError, UnsupportedError
from sentei.storage import container


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    description, tensors = describe(unwrapped(model))
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.dtype == torch.complex128:
            raise UnsupportedError(f"{name} is a sparse, quantised or complex128 tensor, which the format cannot hold")
    copies = {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}
    container.write(path, "model", description, copies, "torch")


def load_model(file: container.Container, model: Any) -> Any:
    if isinstance(model, type):
        raise SenteiError(f"load takes an instance, not a class: load(path, {model.__name__}())")
    rebuild(unwrapped(model), file.body, file.tensors("torch"))
    return model
