"""The container: a safetensors file whose metadata holds a versioned JSON header. See docs/file-format.md."""

import contextlib
import io
import json
import os
import stat
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, BinaryIO, Literal

import numpy as np
from safetensors import SafetensorError

from sentei.atomic import write_atomically
from sentei.errors import SenteiError, UnsupportedError

VERSION = 2  # the newest that can be read. A file gets the oldest that can hold it.
MAX_HEADER_BYTES = 64 << 20
MAX_FILE_BYTES = 32 << 30
_BLANK = "00000000"  # in place of the checksum while it is computed

Framework = Literal["numpy", "torch"]

# What code that trusts a header runs into when the header is not what sentei writes.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, SafetensorError)


@dataclass(frozen=True)
class Container:
    """A file that has been read whole and has passed its checksum."""

    path: str
    version: int
    kind: str
    body: dict[str, Any]
    data: bytes

    def tensors(self, framework: Framework = "numpy") -> dict[str, Any]:
        return import_module(f"safetensors.{framework}").load(self.data)

    def interpreting(self) -> contextlib.AbstractContextManager[None]:
        """Report any stumble over the body or the tensors as a fault of the file."""
        return _interpreting(self.path)


def write(
    path: str | os.PathLike[str],
    kind: str,
    body: Mapping[str, Any],
    tensors: Mapping[str, Any],
    framework: Framework = "numpy",
    version: int = 1,
) -> None:
    """Save a JSON `body` and tensors. Those of torch must be contiguous, on the CPU, and share no memory."""
    _require_path(path)
    write_atomically(path, encode(kind, body, tensors, framework, version))


def encode(
    kind: str, body: Mapping[str, Any], tensors: Mapping[str, Any], framework: Framework = "numpy", version: int = 1
) -> bytes:
    """The contents of a file."""
    if framework == "numpy":
        tensors = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    serialise = import_module(f"safetensors.{framework}").save
    header = json.dumps({"crc32": _BLANK, "version": version, "kind": kind, "body": body}, separators=(",", ":"))
    header = header.replace(_BLANK, _checksum(header, serialise(dict(tensors))), 1)
    data = serialise(dict(tensors), {"sentei": header})  # one key, since safetensors writes several in a random order
    if _table_size(data) > MAX_HEADER_BYTES or len(data) > MAX_FILE_BYTES:
        raise UnsupportedError(f"too large for a .sentei file ({len(data):,} bytes, {len(header):,} in the header)")
    return data


def read(path: str | os.PathLike[str]) -> Container:
    """Read and check a file. A foreign, newer, truncated or oversized one is refused from its header alone."""
    _require_path(path)
    name = os.fspath(path)
    try:
        status = os.stat(name)
        if not stat.S_ISREG(status.st_mode):
            raise SenteiError(f"cannot read {name}: it is not a regular file")
        with open(name, "rb") as file:
            return _read_open(file, name, status.st_size)
    except OSError as error:
        raise SenteiError(f"cannot read {name}: {error.strerror or error}") from error


def decode(data: bytes) -> Container:
    """As `read`, from the contents of a file."""
    return _read_open(io.BytesIO(data), "the data", len(data))


def _read_open(file: BinaryIO, name: str, size: int) -> Container:
    with _interpreting(name):
        table = _read_table(file, name, size)
        metadata = table.pop("__metadata__", None) or {}
        if "sentei" not in metadata:
            raise SenteiError(f"{name} is a safetensors file, but sentei did not write it")
        header = json.loads(metadata["sentei"])
        if header["version"] > VERSION:
            raise SenteiError(
                f"{name} has format version {header['version']}, and this sentei reads up to version {VERSION}: "
                "upgrade sentei"
            )
        expected = file.tell() + max((entry["data_offsets"][1] for entry in table.values()), default=0)
        if size != expected:
            fault = "truncated" if size < expected else "damaged"
            raise SenteiError(f"{name} is {fault}: it has {size:,} bytes and should have {expected:,}")
        if expected > MAX_FILE_BYTES:
            raise SenteiError(f"{name} is too large: the limit is {MAX_FILE_BYTES >> 30} GiB")
        file.seek(0)
        data = file.read()
        if _checksum(metadata["sentei"].replace(header["crc32"], _BLANK, 1), data) != header["crc32"]:
            raise SenteiError(f"{name} is damaged: its checksum does not match")
        return Container(name, header["version"], header["kind"], header["body"], data)


def _read_table(file: Any, name: str, size: int) -> dict[str, Any]:
    """safetensors starts with the length of its JSON table, in 8 bytes."""
    start = file.read(9)
    if len(start) < 9:
        raise SenteiError(f"{name} is empty or truncated: it has {size} bytes")
    if start[8:] != b"{":
        raise SenteiError(f"{name} is not a .sentei file")
    length = _table_size(start)
    if length > MAX_HEADER_BYTES:
        raise SenteiError(
            f"{name} is not a .sentei file, or its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB"
        )
    if 8 + length > size:
        raise SenteiError(f"{name} is truncated: it ends inside its header")
    file.seek(8)
    return json.loads(file.read(length))


def _table_size(data: bytes) -> int:
    return int.from_bytes(data[:8], "little")


def _checksum(header: str, data: bytes) -> str:
    return f"{zlib.crc32(memoryview(data)[8 + _table_size(data) :], zlib.crc32(header.encode())):08x}"


def _require_path(path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise SenteiError(f"expected the path of a file, not {type(path).__name__}")


@contextlib.contextmanager
def _interpreting(name: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise SenteiError(f"{name} is damaged: {type(error).__name__}: {error}") from error
