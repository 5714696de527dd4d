"""Putting a command's files in place, so that no input and no earlier output is lost."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from sentei.errors import SenteiError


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
