"""Compiles one elementwise function into a built-in, with a slower way in for arguments that need mending."""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sentei.errors import SenteiError
from sentei.fastmath.entry import print_module
from sentei.targets.host import cpython
from sentei.targets.host.processor import Processor, this_processor


class ArrayFunction(Protocol):
    def __call__(self, x: ArrayLike, /, out: NDArray[np.float32] | None = None) -> NDArray[np.float32]: ...


def array_function(name: str, summary: str, processor: Processor | None = None) -> ArrayFunction:
    """`name` is an elementwise operator."""
    processor = processor or this_processor()
    cpython.register_symbols()
    engine = processor.load(print_module(name, processor))
    doc = f"{name}(x, /, out=None)\n--\n\n{summary} The result is float32; `out` may be `x` itself."

    def builtin(otherwise: Callable[..., Any]) -> Callable[..., Any]:
        context = (otherwise, sys.intern("out"), engine)
        return cpython.builtin(engine.get_function_address("entry"), context, name, doc)

    def mended(x: Any, /, out: Any = None) -> np.ndarray:
        array = _as_floats(name, x)
        if out is None:
            return strict(array)
        _check_out(name, out, array.shape)
        out[...] = strict(array)
        return out

    mended.__qualname__ = name  # for the message about a wrong number of arguments
    strict = builtin(_disagree)
    return builtin(mended)


def _as_floats(name: str, x: Any) -> np.ndarray:
    try:
        array = np.asarray(x.detach().cpu() if hasattr(x, "detach") else x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SenteiError(f"{name} takes an array: {error}") from error
    if array.dtype.kind not in "fiub":
        raise SenteiError(f"{name} takes real numbers, not {array.dtype}")
    if array.dtype == np.float32 and array.dtype.byteorder == "=":
        return np.require(array, requirements=["C", "A"])
    with np.errstate(over="ignore"):
        return array.astype(np.float32, order="C")


def _check_out(name: str, out: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(out, np.ndarray) or out.dtype != np.float32 or out.shape != shape:
        given = f"{out.dtype}{list(out.shape)}" if isinstance(out, np.ndarray) else type(out).__name__
        raise SenteiError(f"`out` of {name} must be a NumPy array of float32{list(shape)}, not {given}")
    if not out.flags.writeable:
        raise SenteiError(f"`out` of {name} is read-only")


def _disagree(x: np.ndarray) -> None:
    raise RuntimeError(f"compiled code rejected an array that passed its checks: {x.dtype}{list(x.shape)}")
