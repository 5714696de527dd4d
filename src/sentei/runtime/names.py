"""What a net's input columns and output classes are called. The net itself knows only their positions."""

from dataclasses import asdict, dataclass
from typing import Any

from sentei.errors import SenteiError


@dataclass(frozen=True)
class Names:
    """`sentei shrink` takes them from a CSV file, and `sentei run` matches other files to them."""

    columns: tuple[str, ...] = ()  # of one row of the first input, in the model's order
    classes: tuple[str, ...] = ()  # along the last axis of the first output
    unused: tuple[str, ...] = ()  # further columns that a file may have, such as the targets

    def __post_init__(self) -> None:
        for field, names in vars(self).items():
            if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
                raise SenteiError(f"{field} must be a list of strings, not {names!r:.60}")
            object.__setattr__(self, field, tuple(names))

    def record(self) -> dict[str, Any]:
        """The fields that are set, for JSON. `Names(**record)` reads them back."""
        return {field: list(names) for field, names in asdict(self).items() if names}
