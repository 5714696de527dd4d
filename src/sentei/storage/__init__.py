"""The `.sentei` file, which holds a PyTorch model or a compiled Net."""

from sentei.storage.files import load, save

__all__ = ["load", "save"]
