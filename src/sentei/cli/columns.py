"""Matching a CSV file's columns by name to those that a model takes."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from sentei.errors import SenteiError
from sentei.runtime import Names


def fold(name: str) -> str:
    """A column's name, as names are compared."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def listing(names: Sequence[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown if len(shown) <= 10 else [*shown[:5], "...", *shown[-3:]])


def match_columns(path: Path, found: dict[int, str], wanted: Names, chosen: bool) -> list[int]:
    """The positions of the model's columns among those `found`, in the model's order.

    Columns that the user has `chosen` may have new names, and then stand for the model's in the order given.
    """
    known = [*wanted.columns, *wanted.unused]
    key = fold if len(set(map(fold, known))) == len(set(known)) else str  # "T" and "t" may be two columns
    columns, unused = list(map(key, wanted.columns)), set(map(key, wanted.unused))
    taken = set(columns)
    keys = {i: key(name) for i, name in found.items() if chosen or key(name) in taken or key(name) not in unused}
    if list(keys.values()) == columns:
        return list(keys)
    position = {name: i for i, name in keys.items()}
    if position.keys() == taken:
        if not len(keys) == len(taken) == len(columns):
            raise SenteiError(f"{path} cannot be matched to the model by name, since column names repeat")
        return [position[name] for name in columns]
    if chosen:
        for place, (i, name) in enumerate(keys.items()):
            if (name in taken or name in unused) and columns[place : place + 1] != [name]:
                order = f"the model takes {listing(wanted.columns)}"
                raise SenteiError(f"--columns has {found[i][:40]!r} of {path} in place {place + 1}, but {order}")
        return list(keys)
    missing = [name for name in wanted.columns if key(name) not in position]
    unknown = [found[i] for i, name in keys.items() if name not in taken]
    if not unknown:
        raise SenteiError(f"{path} lacks columns that the model takes: {listing(missing)}")
    if not missing:
        raise SenteiError(f"{path} has columns that the model does not take: {listing(unknown)}. Use --drop")
    garbled = any("\ufffd" in name for name in (*missing, *unknown))
    way = "save the files as CSV UTF-8" if garbled else "rename them, or list them in the model's order with --columns"
    raise SenteiError(f"{path} lacks the model's columns {listing(missing)}, and has {listing(unknown)}: {way}")
