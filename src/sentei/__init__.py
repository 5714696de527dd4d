"""Shrink a trained PyTorch model, then run it on vector kernels or export it as C."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sentei.errors import SenteiError, UnsupportedError

if TYPE_CHECKING:
    from sentei import dnn, fastmath
    from sentei.adaptation import adapt, restore
    from sentei.channels import inspect, prune
    from sentei.runtime import Net, Stream, compile
    from sentei.shrinking import Result, shrink
    from sentei.storage import load, save

__version__ = "0.1.0"
__all__ = [
    "Net",
    "Result",
    "SenteiError",
    "Stream",
    "UnsupportedError",
    "adapt",
    "compile",
    "dnn",
    "fastmath",
    "inspect",
    "load",
    "prune",
    "restore",
    "save",
    "shrink",
]

# Names load on first use, so that running an ONNX or .sentei file never imports torch.
_HOMES = {
    "adaptation": ("adapt", "restore"),
    "channels": ("inspect", "prune"),
    "runtime": ("Net", "Stream", "compile"),
    "shrinking": ("Result", "shrink"),
    "storage": ("load", "save"),
}


def __getattr__(name: str) -> Any:
    if name in ("dnn", "fastmath"):
        return import_module(f"sentei.{name}")
    for package, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"sentei.{package}"), name)
    raise AttributeError(f"module 'sentei' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
