"""The command line. `app` declares the commands; each one's work is in `commands`, which loads on demand."""

import io
import re
import sys
from collections.abc import Sequence

from sentei.cli.app import app
from sentei.errors import SenteiError

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit. A user's mistake is one line and status 1; any other error is a fault in sentei."""
    settings = {"traceback": False}
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every code page has µ and ×
    try:
        app(arguments, prog_name="sentei", obj=settings)
    except (SenteiError, OSError, MemoryError) as error:
        if settings["traceback"]:
            raise
        print("error:", _one_line(error), file=sys.stderr)
        sys.exit(1)


def _one_line(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    text = " ".join(str(error).split())
    text = re.sub(r"constants=\{'(\w+)': \.\.\.\}", r"--constant \1=NUMBER", text)  # as it is spelled here
    return "".join(character if character.isprintable() else "?" for character in text)  # no terminal escapes
