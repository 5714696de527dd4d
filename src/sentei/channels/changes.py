"""What a rule does to one call of an operator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from sentei.channels.activations import activate, check_activations

# Where an operator's sizes start among its arguments. Those of the first two kinds may be spelt out one by one.
_SIZES_AT = {
    **dict.fromkeys(("zeros", "ones", "empty", "rand", "randn"), 0),
    **dict.fromkeys(("view", "reshape", "expand", "repeat", "tile", "new_zeros", "new_ones", "new_empty"), 1),
    "full": 0,
    "new_full": 1,
    "broadcast_to": 1,
    "unflatten": 2,
}
_SIZE_KEYWORDS = ("size", "shape", "sizes", "repeats", "dims")


@dataclass(frozen=True)
class Change:
    """Changes to a call's arguments and to its result.

    sizes: new entries of the size list of `view`, `zeros` and their like, by axis. An entry of -1 is left alone.
    scales: (numerator, denominator) for entries that also depend on the input, such as batch × heads.
    arguments: new values by position or keyword.
    entries: new entries of the index in `x[...]`, by position. The others may depend on the input.
    replace: the activation to compute in place of the operator.
    after: an activation to apply to the result.
    """

    sizes: dict[int, int] = field(default_factory=dict)
    scales: dict[int, tuple[int, int]] = field(default_factory=dict)
    arguments: dict[int | str, Any] = field(default_factory=dict)
    entries: dict[int, Any] = field(default_factory=dict)
    replace: str | None = None
    after: str | None = None

    def __bool__(self) -> bool:
        return self != Change()

    def then(self, later: "Change") -> "Change":
        """The one change that equals this one followed by `later`, which was worked out with this one in force."""
        sizes, scales = dict(self.sizes), dict(self.scales)
        for axis, (numerator, denominator) in later.scales.items():
            if axis in sizes:
                sizes[axis] = sizes[axis] * numerator // denominator
            else:
                ratio = Fraction(*scales.get(axis, (1, 1))) * Fraction(numerator, denominator)
                scales[axis] = ratio.as_integer_ratio()
        sizes |= later.sizes
        scales = {axis: ratio for axis, ratio in scales.items() if axis not in sizes}
        arguments, entries = self.arguments | later.arguments, self.entries | later.entries
        return Change(sizes, scales, arguments, entries, later.replace or self.replace, later.after or self.after)

    def run(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Make the changed call."""
        op = func.__name__
        if self.replace:
            x = args[0] if args else kwargs["input"]
            result = activate(self.replace, x, op.endswith("_") or bool(kwargs.get("inplace")))
        else:
            positional, keywords = list(args), dict(kwargs)
            for key, value in self.arguments.items():
                if isinstance(key, int):
                    positional[key] = value
                else:
                    keywords[key] = value
            if self.entries:
                index = dict(enumerate(args[1] if isinstance(args[1], tuple) else args[1:2])) | self.entries
                positional[1] = tuple(index.get(position, slice(None)) for position in range(max(index) + 1))
            if self.sizes or self.scales:
                self._resize(op, positional, keywords)
            result = func(*positional, **keywords)
        return activate(self.after, result) if self.after else result

    def _resize(self, op: str, positional: list, keywords: dict[str, Any]) -> None:
        at = _SIZES_AT[op]
        keyword = next((name for name in _SIZE_KEYWORDS if name in keywords), None)
        if keyword:
            keywords[keyword] = self._resized(keywords[keyword])
        elif isinstance(positional[at], tuple | list):
            positional[at] = self._resized(positional[at])
        else:
            positional[at:] = [self._resized(positional[at:])]

    def _resized(self, given: Any) -> list:
        sizes = list(given)
        for axis in self.sizes.keys() | self.scales.keys():
            if isinstance(sizes[axis], int) and sizes[axis] == -1:
                continue
            if axis in self.sizes:
                sizes[axis] = self.sizes[axis]
            else:
                numerator, denominator = self.scales[axis]
                sizes[axis] = sizes[axis] * numerator // denominator
        return sizes

    def to_json(self) -> dict[str, Any]:
        """The fields that are set. Mappings become lists of pairs, because JSON's keys are text only."""
        return {
            name: [[key, encode(item)] for key, item in value.items()] if isinstance(value, dict) else value
            for name, value in vars(self).items()
            if value
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Change":
        fields: dict[str, Any] = {
            name: {key: decode(item) for key, item in value} if isinstance(value, list) else value
            for name, value in data.items()
        }
        change = Change(**fields)
        check_activations(change.replace, change.after)
        return change


def encode(value: Any) -> Any:
    """A number, text, list, tuple, slice or ellipsis as JSON that keeps its type."""
    if isinstance(value, tuple):
        return {"tuple": [encode(item) for item in value]}
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, slice):
        return {"slice": [value.start, value.stop, value.step]}
    return {"ellipsis": []} if value is Ellipsis else value


def decode(value: Any) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, items),) = value.items()
    makers: dict[str, Any] = {"tuple": tuple, "slice": lambda parts: slice(*parts), "ellipsis": lambda _: ...}
    return makers[kind](decode(items))
