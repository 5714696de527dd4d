"""The few pieces of the C interfaces of Python and NumPy that generated code calls."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

_PYTHON = (
    "PyObject_Vectorcall",
    "PyTuple_GetItem",
    "PyTuple_Pack",
    "PyTuple_Size",
    "PyErr_NoMemory",
    "PyErr_SetObject",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyMem_RawMalloc",
    "PyMem_RawFree",
    "Py_DecRef",
    "Py_IncRef",
)
_NUMPY = {"PyArray_New": 93, "PyArray_MultiplyList": 158}  # places in NumPy's table of functions, which its ABI fixes
_HEAD = object.__basicsize__  # every object starts with a header, which ends in its class
# The offset and LLVM type of fields of an array, then of a dtype. NumPy's macros build these into every extension.
FIELDS = {
    "class": (_HEAD - 8, "ptr"),
    "data": (_HEAD, "ptr"),
    "rank": (_HEAD + 8, "i32"),
    "shape": (_HEAD + 16, "ptr"),
    "dtype": (_HEAD + 40, "ptr"),
    "flags": (_HEAD + 48, "i32"),
    "byte order": (_HEAD + 10, "i8"),
    "number": (_HEAD + 12, "i32"),
}
CONTIGUOUS, WRITABLE = 0x001 | 0x100, 0x400  # an array's flags; the first also asks that it be aligned
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def _function(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    """A private prototype: those on `ctypes.pythonapi` are shared with every other library."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@cache
def register_symbols() -> None:
    for name in _PYTHON:
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    open_capsule = _function("PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    table = open_capsule(_multiarray_umath._ARRAY_API, None)
    for name, place in _NUMPY.items():
        llvm.add_symbol(name, table[place])


def builtin(address: int, context: tuple[Any, ...], name: str = "net", doc: str = "") -> Callable[..., Any]:
    """A built-in function whose code is at `address`. That code gets `context`, which lives as long as the function."""
    definition = _MethodDef(name.encode(), address, _FASTCALL_WITH_KEYWORDS, doc.encode())
    create = _function("PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return create(ctypes.addressof(definition), (*context, definition), None)
