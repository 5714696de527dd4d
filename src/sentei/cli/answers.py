"""A net's outputs, on the terminal or in a file."""

import csv
import io
import math
import sys
from pathlib import Path

import numpy as np

from sentei.atomic import write_atomically
from sentei.cli import terminal
from sentei.cli.feeds import Feed
from sentei.cli.files import is_numpy
from sentei.errors import SenteiError


def deliver(outputs: Feed, as_text: Feed, out: Path | None, as_json: bool) -> None:
    """`as_text` is the outputs with names in place of the numbers of classes. NumPy's files keep the numbers."""
    if out:
        write_atomically(out, _encode(outputs if is_numpy(out) else as_text, out.suffix.lower()))
        terminal.note(f"Wrote {out}: " + ", ".join(f"{name} {list(y.shape)}" for name, y in outputs.items()))
    if as_json:
        terminal.show_json({name: y.tolist() for name, y in as_text.items()})
    elif not out:
        for name, y in as_text.items():
            sys.stdout.write((f"# {name} {list(y.shape)}\n" if len(outputs) > 1 else "") + _as_csv(y))


def _encode(outputs: Feed, suffix: str) -> bytes:
    data = io.BytesIO()
    if suffix == ".npz":
        np.savez(data, **outputs)  # type: ignore[arg-type]
        return data.getvalue()
    if len(outputs) > 1:
        raise SenteiError(f"the model has the outputs {list(outputs)}, so --out must be an .npz file")
    (y,) = outputs.values()
    if suffix == ".csv":
        return _as_csv(y).encode()
    np.save(data, y)
    return data.getvalue()


def _as_csv(y: np.ndarray) -> str:
    """A row for each position of the first axis, with the fewest digits that read back as the same number."""
    y = np.atleast_1d(y.astype(np.int8) if y.dtype == bool else y)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(y.reshape(len(y), math.prod(y.shape[1:])).astype(str).tolist())
    return text.getvalue()
