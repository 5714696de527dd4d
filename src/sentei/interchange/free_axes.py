"""Reading `dynamic`, the user's word on which axes of the inputs stay free, and naming the size symbols."""

import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import Any

from sentei.errors import SenteiError

Dynamic = Mapping[Any, Sequence[int] | Mapping[int, str] | int | None]

# Symbols become variables in generated C, so none may be one of its words.
_KEYWORDS = """auto bool break case char const continue default do double else enum extern false float for goto if
inline int long register restrict return short signed sizeof static struct switch true typedef union unsigned void
volatile while"""


def symbol_name(text: str, taken: Collection[str] = ()) -> str:
    """A C identifier that resembles `text` and is not in `taken`."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40]
    if not stem or stem[0].isdigit() or stem in _KEYWORDS.split():
        stem = f"size_{stem}".rstrip("_")
    name, count = stem, 1
    while name in taken:
        count += 1
        name = f"{stem}_{count}"
    return name


def free_axes(dynamic: Dynamic | None, ranks: Mapping[str, int]) -> dict[str, dict[int, str]]:
    """For each input that `dynamic` mentions, its free axes (never negative) and their symbols.

    `ranks` lists the inputs in order. A key of `dynamic` is an input's name or position. Its value is a sequence of
    axes, each of which gets a symbol of its own, or a mapping from axis to name, where equal names tie axes. The other
    axes of a mentioned input are fixed; inputs that are not mentioned keep the importer's guess.
    """
    if dynamic is None:
        return {}
    if not isinstance(dynamic, Mapping):
        raise SenteiError("dynamic maps an input's name or position to its free axes, as in {'x': [0, 1]}")
    names = list(ranks)
    symbols: dict[object, str] = {}
    result: dict[str, dict[int, str]] = {}
    for key, axes in dynamic.items():
        name = names[key] if isinstance(key, int) and -len(names) <= key < len(names) else key
        if name not in ranks:
            raise SenteiError(f"dynamic mentions {key!r}, but the inputs are {', '.join(map(repr, names))}")
        if name in result:
            raise SenteiError(f"dynamic mentions input {name!r} twice")
        result[name] = {}
        for axis, label in _labels(name, axes).items():
            if not isinstance(axis, Integral) or not -ranks[name] <= int(axis) < ranks[name]:
                raise SenteiError(f"dynamic frees axis {axis!r} of input {name!r}, which has {ranks[name]} axes")
            position = int(axis) % ranks[name]
            tie = (name, position) if label is None else str(label)
            if tie not in symbols:
                symbols[tie] = symbol_name(f"{name}_{position}" if label is None else str(label), symbols.values())
            result[name][position] = symbols[tie]
    return result


def _labels(name: str, axes: Any) -> dict[Any, Any]:
    if isinstance(axes, Mapping):
        return dict(axes)
    if axes is None or isinstance(axes, Integral):
        return {} if axes is None else {axes: None}
    if isinstance(axes, str) or not isinstance(axes, Collection):
        raise SenteiError(f"dynamic gives {axes!r} for input {name!r}: give a list of axes, or a dict of axis: name")
    return dict.fromkeys(axes)
