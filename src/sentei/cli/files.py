"""Reading NumPy's files within limits, and writing so that nothing is lost."""

import contextlib
import math
import os
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator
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


def protect(sources: Iterable[Path | None], outputs: Iterable[Path]) -> None:
    """Refuse to write over a file that the command reads."""
    present = [source for source in sources if source and source.exists()]
    for output in outputs:
        if output.is_dir():
            raise SenteiError(f"cannot write {output}: it is a folder")
        if output.exists() and any(output.samefile(source) for source in present):
            raise SenteiError(f"{output} is an input of this command and would be overwritten: choose another --out")


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A place to gather output before `publish`. Making it first finds an unwritable folder before any work is done."""
    if folder.exists() and not folder.is_dir():
        raise SenteiError(f"--out needs a folder, but {folder} is a file")
    made = [parent for parent in (folder, *folder.parents) if not parent.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=folder))
    except OSError as error:
        raise SenteiError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch)
        for parent in made:
            with contextlib.suppress(OSError):  # it stays unless it is empty
                parent.rmdir()


def publish(scratch: Path, folder: Path, names: Iterable[str]) -> list[Path]:
    """Move a set of files into place. One of an earlier set that the new set lacks is removed, as it would mislead."""
    targets = [folder / name for name in names]
    folder.mkdir(exist_ok=True)
    for target in targets:
        if (scratch / target.name).exists():
            os.replace(scratch / target.name, target)
        else:
            target.unlink(missing_ok=True)
    return [target for target in targets if target.exists()]
