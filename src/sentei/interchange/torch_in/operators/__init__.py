"""The lowering of each PyTorch operator, in a table for each family.

A row takes a `Call` and then the operator's arguments as its schema orders them, with defaults filled in and without
`dtype`, `device` and their like. One row serves every overload, and the in-place form.
"""

from sentei.interchange.torch_in.operators.call import Call, dtype_of, lift
from sentei.interchange.torch_in.operators.dispatch import FAMILIES, OPERATORS, apply_row
from sentei.interchange.torch_in.operators.sequences import Packed
from sentei.interchange.torch_in.operators.spectra import Complex

__all__ = ["FAMILIES", "OPERATORS", "Call", "Complex", "Packed", "apply_row", "dtype_of", "lift"]
