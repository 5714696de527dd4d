"""`save` and `load`: choose between the two kinds of file. Each kind's module is imported only when it is needed."""

import os
import sys
from importlib import import_module
from typing import Any

from sentei.errors import SenteiError
from sentei.storage import container


def save(model_or_net: Any, path: str | os.PathLike[str]) -> None:
    """Write a PyTorch model, cut or not, or a compiled Net. The file appears whole or not at all."""
    torch, runtime = sys.modules.get("torch"), sys.modules.get("sentei.runtime")
    if torch and isinstance(model_or_net, torch.nn.Module):
        import_module("sentei.storage.models").save_model(model_or_net, path)
    elif runtime and isinstance(model_or_net, runtime.Net):
        import_module("sentei.storage.nets").save_net(model_or_net, path)
    else:
        raise SenteiError(
            f"save(model_or_net, path) takes a torch.nn.Module or a Net, not {type(model_or_net).__name__}"
        )


def load(path: str | os.PathLike[str], model: Any = None) -> Any:
    """Read a Net, or rebuild a PyTorch model inside `model`, a fresh instance of its class, and return that."""
    file = container.read(path)
    if file.kind == "net" and model is not None:
        raise SenteiError(f"{file.path} holds a compiled Net, which needs no model: call load(path)")
    if file.kind == "model" and model is None:
        raise SenteiError(f"{file.path} holds a PyTorch model: pass a fresh instance, as in load(path, MyModel())")
    with file.interpreting():
        if file.kind == "net":
            return import_module("sentei.storage.nets").load_net(file)
        if file.kind == "model":
            return import_module("sentei.storage.models").load_model(file, model)
    raise SenteiError(f"{file.path} holds a {file.kind!r}, not a model or a Net")
