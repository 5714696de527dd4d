"""An ONNX file's protobuf messages, and the arrays in them or beside them."""

import importlib.util
import math
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from sentei.errors import SenteiError, UnsupportedError

MOST_ELEMENTS = 2**30  # in any one tensor
NAMES_KEY = "sentei.names"  # the entry of the metadata that holds the names of columns and classes, as JSON

# For each of TensorProto's types: its dtype, and the field that holds it when it is not raw bytes.
_STORAGE = {
    "FLOAT": ("<f4", "float_data"),
    "DOUBLE": ("<f8", "double_data"),
    "FLOAT16": ("<f2", "int32_data"),
    "BFLOAT16": ("<f2", "int32_data"),  # only the width is right: `to_array` widens the bits
    "BOOL": ("?", "int32_data"),
    "INT8": ("i1", "int32_data"),
    "INT16": ("<i2", "int32_data"),
    "INT32": ("<i4", "int32_data"),
    "INT64": ("<i8", "int64_data"),
    "UINT8": ("u1", "int32_data"),
    "UINT16": ("<u2", "int32_data"),
    "UINT32": ("<u4", "uint64_data"),
}


@cache
def _messages() -> Any:
    """The onnx package's protobuf classes, without the package: importing that takes longer than compiling a model."""
    if "onnx.onnx_ml_pb2" in sys.modules:
        return sys.modules["onnx.onnx_ml_pb2"]
    package = importlib.util.find_spec("onnx")
    if package is None or package.origin is None:
        raise SenteiError("reading an ONNX file needs the onnx package")
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", Path(package.origin).with_name("onnx_ml_pb2.py"))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def dtype_of(code: int) -> np.dtype:
    """The NumPy dtype for one of TensorProto's types."""
    return np.dtype(_STORAGE[_type_name(code)][0])


def _type_name(code: int) -> str:
    types = _messages().TensorProto.DataType
    name = types.Name(code) if code in types.values() else f"type {code}"
    if name not in _STORAGE:
        raise UnsupportedError(f"tensors of {name.lower()}")
    return str(name)


class ModelFile:
    """A parsed model. Tensors are decoded when they are asked for, so a branch that is not taken costs nothing."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        try:
            if self.path.stat().st_size >= 2**31:
                raise SenteiError(f"{self.path} is over 2 GiB, which no ONNX file can be")
            content = self.path.read_bytes()
        except OSError as error:
            raise SenteiError(f"cannot read {self.path}: {error.strerror}") from error
        if content.startswith(b"version https://git-lfs"):
            raise SenteiError(f"{self.path} is a Git LFS pointer, not the model: fetch it with `git lfs pull`")
        problem = f"{self.path} is not an ONNX model, or it is truncated or damaged"
        try:
            self.model = _messages().ModelProto.FromString(content)
        except DecodeError as error:
            raise SenteiError(problem) from error
        if not self.model.graph.output or not self.model.opset_import:
            raise SenteiError(f"{problem}: it has no outputs or no operator set")

    def to_array(self, tensor: Any) -> np.ndarray:
        kind = _type_name(tensor.data_type)
        dtype, field = np.dtype(_STORAGE[kind][0]), _STORAGE[kind][1]
        shape = _checked_shape(tensor.name, tensor.dims)
        size = math.prod(shape) * dtype.itemsize
        if tensor.data_location == tensor.EXTERNAL:
            content = self._external(tensor, size)
        elif tensor.HasField("raw_data"):
            content = tensor.raw_data
        else:  # 16-bit floats are stored as their bits
            content = np.array(getattr(tensor, field)).astype("<u2" if dtype == np.float16 else dtype).tobytes()
        if len(content) != size:
            raise SenteiError(f"tensor {tensor.name!r} has {len(content)} bytes, but shape {list(shape)} needs {size}")
        array = np.frombuffer(content, dtype).reshape(shape)
        if kind == "BFLOAT16":
            return np.asarray(array.view("<u2").astype(np.uint32) << 16).view(np.float32)
        return np.asarray(array.view(np.uint8) != 0) if kind == "BOOL" else array

    def sparse_to_array(self, sparse: Any) -> np.ndarray:
        values, indices = self.to_array(sparse.values), self.to_array(sparse.indices)
        dense = np.zeros(_checked_shape(sparse.values.name, sparse.dims), values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        return dense

    def attribute(self, attribute: Any) -> Any:
        """An attribute as plain Python. Graphs stay messages."""
        match attribute.AttributeType.Name(attribute.type):
            case "TENSOR":
                return self.to_array(attribute.t)
            case "SPARSE_TENSOR":
                return self.sparse_to_array(attribute.sparse_tensor)
            case "STRING":
                return attribute.s.decode(errors="replace")
            case "STRINGS":
                return [text.decode(errors="replace") for text in attribute.strings]
            case "INTS" | "FLOATS" as kind:
                return list(getattr(attribute, kind.lower()))
            case "INT" | "FLOAT" | "GRAPH" as kind:
                return getattr(attribute, kind[0].lower())
            case kind:
                raise UnsupportedError(f"attribute {attribute.name} of type {kind.lower()}")

    def _external(self, tensor: Any, size: int) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        subject = f"tensor {tensor.name!r} is stored in {location!r}"
        path = self.path.parent / location
        try:
            # A model that is itself a link, as in a download cache, may have its data beside the link's target.
            folders = (self.path.parent.resolve(), self.path.resolve().parent)
            escapes = Path(location).is_absolute() or ".." in Path(location).parts
            if escapes or not any(path.resolve().is_relative_to(folder) for folder in folders):
                raise SenteiError(f"{subject}, outside the model's folder, where sentei does not read")
            if not path.is_file():
                raise SenteiError(f"{subject}, which is missing: keep that file beside {self.path.name}")
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
            if length != size:
                raise SenteiError(f"{subject} as {length} bytes, but its shape needs {size}")
            if not 0 <= offset <= path.stat().st_size - size:
                raise SenteiError(f"{subject} at bytes {offset} to {offset + size}, but that file is too short")
            with path.open("rb") as stream:
                stream.seek(offset)
                return stream.read(size)
        except (OSError, ValueError) as error:
            raise SenteiError(f"{subject}, which cannot be read: {error}") from error


def _checked_shape(name: str, dims: Any) -> tuple[int, ...]:
    if min(dims, default=0) < 0 or math.prod(size for size in dims if size) > MOST_ELEMENTS:
        raise SenteiError(f"tensor {name!r} has shape {list(dims)}; the limit is {MOST_ELEMENTS:,} elements")
    return tuple(dims)
