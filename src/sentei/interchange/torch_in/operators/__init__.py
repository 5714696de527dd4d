"""The lowering of each PyTorch operator, in a table for each family.

A row takes a `Call` and then the operator's arguments as its schema orders them, with defaults filled in and without
`dtype`, `device` and their like. One row serves every overload, and the in-place form.
"""

from sentei.interchange.torch_in.operators import creation, elementwise, indexing, layers, reductions, sequences, views
from sentei.interchange.torch_in.operators.call import Call, Table, dtype_of, lift
from sentei.interchange.torch_in.operators.sequences import Packed

FAMILIES: dict[str, Table] = {
    "Layers": layers.OPERATORS,
    "Activations": elementwise.ACTIVATIONS,
    "Arithmetic and logic": elementwise.ARITHMETIC,
    "Reductions": reductions.OPERATORS,
    "Shapes": views.OPERATORS,
    "Indexing": indexing.OPERATORS,
    "New tensors": creation.OPERATORS,
}
OPERATORS: Table = {name: row for table in [*FAMILIES.values(), sequences.OPERATORS] for name, row in table.items()}

# These treat each row of a matrix alone, so they may be applied to a packed sequence with its padding left in.
ROWWISE = {*elementwise.ACTIVATIONS, *elementwise.ARITHMETIC, "linear", "embedding", "dropout", "to", "clone"}
ROWWISE -= {"softmax", "_softmax", "log_softmax", "_log_softmax", "glu", "prelu"}

__all__ = ["FAMILIES", "OPERATORS", "ROWWISE", "Call", "Packed", "dtype_of", "lift"]
