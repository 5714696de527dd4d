"""`compile`, the `Net` that it gives, and streams."""

from sentei.runtime.compiling import compile
from sentei.runtime.names import Names
from sentei.runtime.net import Net
from sentei.runtime.stream import Stream

__all__ = ["Names", "Net", "Stream", "compile"]
