"""What a row of an operator table is given, and the wrappers that keep most rows to one line."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sentei.codegen.index import Expr
from sentei.errors import UnsupportedError
from sentei.graph import composite, ops
from sentei.graph.ir import Graph, Value
from sentei.graph.operators import BOOL, FLOAT, INT16, INT32, INT64

Row = Callable[..., Any]
Table = dict[str, Row]

_WHOLE = {torch.bool: BOOL, torch.int8: np.dtype(np.int8), torch.int16: INT16, torch.int32: INT32, torch.int64: INT64}
_WHOLE[torch.uint8] = INT16  # which holds every value; a result that would wrap around is refused


def dtype_of(dtype: torch.dtype) -> np.dtype:
    if dtype.is_floating_point:
        return FLOAT
    if dtype not in _WHOLE:
        raise UnsupportedError(f"tensors of {dtype}")
    return _WHOLE[dtype]


def lift(graph: Graph, tensor: torch.Tensor) -> Value:
    dtype = dtype_of(tensor.dtype)
    tensor = tensor.detach().to_dense()
    return graph.constant((tensor.float() if dtype == FLOAT else tensor).numpy(), dtype)


@dataclass
class Call:
    graph: Graph
    fake: Any  # the result as PyTorch traced it, without data
    longest_matters: bool  # see OpaqueLayers
    shared: dict[Any, Any]  # kept from one call to the next
    squeezed: list[Expr]  # the free sizes that PyTorch would drop when they are 1, and the graph keeps

    @property
    def dtype(self) -> np.dtype:
        """Of the result, or of the parts of a complex one."""
        return dtype_of((self.fake[0] if isinstance(self.fake, tuple | list) else self.fake).dtype.to_real())

    def convert(self, x: Any, dtype: np.dtype | None = None) -> Value:
        """A value, number or size as a value of `dtype`, which defaults to the result's."""
        dtype = self.dtype if dtype is None else dtype
        if not isinstance(x, Value):
            return self.graph.lift(x, dtype)
        return composite.truth(x) if dtype == BOOL else ops.cast(x, dtype)


def plain(function: Row) -> Row:
    """A row that needs only the operator's arguments."""
    return lambda call, *args, **kwargs: function(*args, **kwargs)


def promoted(function: Row, count: int = 1) -> Row:
    """A row whose first `count` operands, where they are given, take the dtype of the result."""

    def row(call: Call, *args: Any, **kwargs: Any) -> Any:
        if getattr(call.fake, "dtype", None) == torch.uint8:
            raise UnsupportedError("arithmetic in uint8")
        return function(*(x if x is None else call.convert(x) for x in args[:count]), *args[count:], **kwargs)

    return row


def same(call: Call, x: Value, *_: Any, **__: Any) -> Value:
    """The row of an operator that changes no value."""
    return x


def weights(x: Value | None, what: str) -> Any:
    """The array of something that has to be a constant, or None."""
    if x is not None and x.data is None:
        raise UnsupportedError(f"{what} with weights that depend on the input")
    return None if x is None else x.data
