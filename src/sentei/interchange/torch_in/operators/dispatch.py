"""All the tables as one, and how a row is applied to packed sequences and complex tensors."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from sentei.errors import UnsupportedError
from sentei.graph import ops
from sentei.graph.ir import Value
from sentei.interchange.torch_in.operators import (
    creation,
    elementwise,
    indexing,
    layers,
    reductions,
    sequences,
    spectra,
    views,
)
from sentei.interchange.torch_in.operators.call import Call, Table
from sentei.interchange.torch_in.operators.sequences import Packed
from sentei.interchange.torch_in.operators.spectra import Complex

FAMILIES: dict[str, Table] = {
    "Layers": layers.OPERATORS,
    "Activations": elementwise.ACTIVATIONS,
    "Arithmetic and logic": elementwise.ARITHMETIC,
    "Reductions": reductions.OPERATORS,
    "Shapes": views.OPERATORS,
    "Indexing": indexing.OPERATORS,
    "New tensors": creation.OPERATORS,
    "Spectra": spectra.TRANSFORMS | spectra.ON_COMPLEX,
}
OPERATORS: Table = {
    name: row for table in [sequences.OPERATORS, *reversed(FAMILIES.values())] for name, row in table.items()
}

# These treat each row of a matrix alone, so they may be applied to a packed sequence with its padding left in.
_ROWWISE = {*elementwise.ACTIVATIONS, *elementwise.ARITHMETIC, "linear", "embedding", "dropout", "clone"}
_ROWWISE -= {"softmax", "_softmax", "log_softmax", "_log_softmax", "glu", "prelu"}
# These may be applied to the real and the imaginary part in turn, if the other operands are real.
_PARTWISE = {"view", "reshape", "_unsafe_view", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "mT"}
_PARTWISE |= {"slice", "select", "narrow", "alias", "clone", "contiguous", "mul", "div"}


def apply_row(name: str, call: Call, args: list[Any], keywords: dict[str, Any]) -> Any:
    operands = [x for x in tree_leaves((args, keywords)) if isinstance(x, Value | Packed | Complex)]
    if any(isinstance(x, Packed) for x in operands) and name != "unpack":
        # A constant with a row for each step of each sequence would not line up with the padded data.
        widest = 2 if name in ("linear", "embedding") else 1
        others = [x for x in operands if not isinstance(x, Packed)]
        if name not in _ROWWISE or not all(
            isinstance(x, Value) and x.data is not None and x.rank <= widest for x in others
        ):
            raise UnsupportedError(f"{name} on the data of a packed sequence")
        return Packed(apply_row(name, call, [x.padded if isinstance(x, Packed) else x for x in args], keywords))
    if count := sum(isinstance(x, Complex) for x in operands):
        z, *rest = args
        if name in spectra.ON_COMPLEX:
            return spectra.ON_COMPLEX[name](call, z)
        if name in ("sym_size", "sym_numel"):
            return OPERATORS[name](call, z.real, *rest)
        if (
            name not in _PARTWISE
            or count > 1
            or not isinstance(z, Complex)
            or any(isinstance(x, complex) for x in rest)
        ):
            raise UnsupportedError(f"{name} on complex tensors")
        return Complex(*(OPERATORS[name](call, part, *rest, **keywords) for part in (z.real, z.imag)))
    if name in spectra.ON_COMPLEX.keys() - elementwise.ARITHMETIC.keys():
        raise UnsupportedError(f"{name} of a real tensor")
    if name not in spectra.TRANSFORMS and isinstance(call.fake, Tensor) and call.fake.is_complex():
        raise UnsupportedError(f"{name} on complex tensors")
    result = OPERATORS[name](call, *args, **keywords)
    return ops.cast(result, call.dtype) if isinstance(result, Value) and isinstance(call.fake, Tensor) else result
