"""Writes exported files without losing anyone's work.

A hash of each file is kept, so that a later export replaces only what sentei wrote and nobody has changed.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from sentei.atomic import write_atomically
from sentei.errors import SenteiError

MANIFEST = ".sentei-export.json"
_SEAL = re.compile(rb"(.*)/\* sentei-sha256: (\w+) \*/\r?\n", re.DOTALL)


class Manifest(NamedTuple):
    models: list[str]
    files: dict[str, str]  # hashes, by path within the folder


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST
    try:
        found = json.loads(path.read_bytes())
        models = [name for name in found["models"] if (directory / "src" / (name + ".c")).exists()]
        return Manifest(models, dict(found["files"]))
    except FileNotFoundError:
        return Manifest([], {})
    except OSError as error:
        raise SenteiError(f"cannot export to {directory}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise SenteiError(f"{path} is damaged, so the earlier export is not recognised: use another folder") from error


def write_folder(directory: Path, texts: Mapping[str, str], manifest: Manifest) -> None:
    """`manifest` has the models that the folder will hold, and the files that it held."""
    files = {file: text.encode() for file, text in texts.items()}
    hashes = {file: _hash(data) for file, data in files.items()}
    _write(directory, files, lambda file, old: _hash(old) in (manifest.files.get(file), hashes[file]))
    record = {"version": 1, "models": manifest.models, "files": manifest.files | hashes}
    write_atomically(directory / MANIFEST, json.dumps(record, indent=2, sort_keys=True).encode() + b"\n")


def write_single_file(path: Path, text: str) -> None:
    """C that stands alone carries its hash in a last comment."""

    def is_ours(file: str, old: bytes) -> bool:
        sealed = _SEAL.fullmatch(old)
        return sealed is not None and _hash(sealed[1]) == sealed[2].decode()

    _write(path.parent, {path.name: f"{text}/* sentei-sha256: {_hash(text.encode())} */\n".encode()}, is_ours)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()  # git may have changed the line endings


def _write(directory: Path, files: Mapping[str, bytes], is_ours: Callable[[str, bytes], bool]) -> None:
    def is_foreign(file: str) -> bool:
        path = directory / file
        return not is_ours(file, path.read_bytes()) if path.is_file() else os.path.lexists(path)

    try:
        foreign = ", ".join(filter(is_foreign, files))
        if foreign:
            problem = "files that sentei did not write, or that have been edited"
            raise SenteiError(f"exporting to {directory} would overwrite {problem}: {foreign}")
        for file in files:
            (directory / file).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SenteiError(f"cannot export to {directory}: {error.strerror}") from error
    for file, data in files.items():
        write_atomically(directory / file, data)
