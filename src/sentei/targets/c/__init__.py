"""Writes a graph as a folder of dependency-free C99."""

from sentei.targets.c.machines import MACHINES
from sentei.targets.c.package import write_package

__all__ = ["MACHINES", "write_package"]
