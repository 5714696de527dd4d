"""`compile`, the `Net` that it gives, and streams."""

from sentei.runtime.compiling import compile
from sentei.runtime.net import Net
from sentei.runtime.stream import Stream

__all__ = ["Net", "Stream", "compile"]
