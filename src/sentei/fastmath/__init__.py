"""exp, sigmoid and tanh on float32 arrays: the same code that compiled models use. docs/fastmath.md has the bounds."""

from sentei.fastmath.arrays import array_function
from sentei.fastmath.header import export

__all__ = ["exp", "export", "sigmoid", "tanh"]

exp = array_function("exp", "e^x, within 2.5e-7 relative.")
sigmoid = array_function("sigmoid", "1 / (1 + e^-x), within 3e-7 absolute and 2e-6 relative.")
tanh = array_function("tanh", "tanh x, within 3e-7 absolute and 2e-6 relative.")
