"""Write a file so that it appears whole or not at all."""

import os
import secrets
import shutil
from pathlib import Path

from sentei.errors import SenteiError


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace the file, or the one that it links to, keeping its permissions. On failure the old file stays."""
    target = Path(os.path.realpath(path))
    temporary = target.parent / f".{secrets.token_hex(8)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise SenteiError(f"cannot write {os.fspath(path)}: it is not a regular file")
        try:
            with open(temporary, "xb") as file:
                if target.exists():
                    shutil.copymode(target, temporary)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise SenteiError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error
