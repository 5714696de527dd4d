"""How each operator couples channels. An operator that is not in `RULES` pins the channels that it touches."""

from sentei.channels.operators import (
    attention,
    elementwise,
    indexing,
    layers,
    norms,
    positional,
    products,
    recurrent,
    reductions,
    shapes,
    sizes,
)
from sentei.channels.operators.table import RULES

__all__ = [
    "RULES",
    "attention",
    "elementwise",
    "indexing",
    "layers",
    "norms",
    "positional",
    "products",
    "recurrent",
    "reductions",
    "shapes",
    "sizes",
]
