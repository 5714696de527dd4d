"""Runs a graph on this processor, through LLVM."""

from sentei.targets.host.executable import Executable

__all__ = ["Executable"]
