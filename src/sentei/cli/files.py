"""Reading NumPy's files, within limits."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

from sentei.errors import SenteiError

MOST_BYTES = 8 << 30  # of the arrays in one file, unpacked

# What NumPy and zipfile raise on a damaged file.
_DAMAGE = (ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error, RuntimeError)


def check_file(path: Path, most_bytes: int = MOST_BYTES) -> None:
    size = path.stat().st_size
    if not path.is_file():
        raise SenteiError(f"{path} is not a regular file")
    if size == 0:
        raise SenteiError(f"{path} is empty")
    check_size(path, size, most_bytes)


def check_size(path: Path, size: int, most_bytes: int = MOST_BYTES) -> None:
    if size > most_bytes:
        raise SenteiError(f"{path} holds {size / 2**20:,.0f} MiB, and the limit is {most_bytes >> 20:,} MiB")


def is_numpy(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an .npz by name; that of an .npy is named ""."""
    if not is_numpy(path):
        raise SenteiError(f"{path} must be an .npy or .npz file")
    check_file(path)
    try:
        if path.suffix.lower() == ".npy":
            with open(path, "rb") as file:
                return {"": _read_array(file, path.stat().st_size, path)}
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            check_size(path, sum(entry.file_size for entry in entries))
            return {e.filename.removesuffix(".npy"): _read_array(archive.open(e), e.file_size, path) for e in entries}
    except _DAMAGE as error:
        raise SenteiError(f"{path} is damaged, or is not an {path.suffix} file: {error}") from error


def read_array(path: Path) -> np.ndarray:
    arrays = read_arrays(path)
    if len(arrays) != 1:
        raise SenteiError(f"{path} should hold one array, but holds {list(arrays)}")
    return arrays.popitem()[1]


def _read_array(file: IO[bytes], size: int, path: Path) -> np.ndarray:
    """The header is checked first, since NumPy would allocate whatever it asks for."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.kind not in "biuf":
        raise SenteiError(f"{path} holds an array of {dtype}; only numbers can be read")
    if math.prod(shape) * dtype.itemsize > size - file.tell():
        raise SenteiError(f"{path} is truncated: it is too short for an array of shape {list(shape)}")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False).astype(dtype.newbyteorder("="), copy=False)
