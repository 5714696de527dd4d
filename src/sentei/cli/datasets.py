"""The files of `shrink --data`, as training, validation and test arrays."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sentei.cli.files import is_numpy, read_array, read_arrays
from sentei.cli.spreadsheet import Layout, as_samples, is_whole, read_sheet
from sentei.cli.terminal import note
from sentei.errors import SenteiError
from sentei.runtime import Names

HELD_OUT = 0.2  # the share of the data that validates, where no other is given

# The names that arrays go by in an .npz. They are compared in lower case.
_ROLES = {"x": "x", "inputs": "x", "images": "x", "y": "y", "targets": "y", "labels": "y"}
_PARTS = {"": "train", "train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}

Part = tuple[np.ndarray, ...]  # (inputs, targets), or (inputs,)


@dataclass(frozen=True)
class DataFiles:
    data: Path
    labels: Path | None
    val: Path | None
    test: Path | None
    layout: Layout

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.data, self.labels, self.val, self.test) if path]

    def read(self, seed: int, takes_tokens: bool) -> tuple[dict[str, Part], Names]:
        """The parts, keyed as `shrink` takes them, and a CSV file's names. Such a file cannot say if it has tokens."""
        given = {name: path for name, path in {"train": self.data, "val": self.val, "test": self.test}.items() if path}
        if all(map(is_numpy, given.values())):
            if self.layout != Layout():
                raise SenteiError(f"the options for CSV files do not apply to {self.data}")
            parts, names = _read_numpy(given), Names()
        elif any(map(is_numpy, given.values())):
            raise SenteiError("--data, --val and --test must be all CSV files or all NumPy files")
        else:
            parts, names = _read_sheets(given, self.layout, takes_tokens)
        if self.labels:
            if len(parts["train"]) > 1:
                raise SenteiError(f"{self.data} has targets of its own, so --labels has no place")
            parts["train"] += (read_array(self.labels),)
        for name, part in parts.items():
            if len({array.shape[:1] for array in part}) > 1 or part[0].ndim == 0:
                shapes = " and ".join(str(list(array.shape)) for array in part)
                raise SenteiError(f"the {name} data needs one row a sample in each array, but has {shapes}")
        if len(parts["train"]) == 1:
            note("The training data has no targets, so the smaller model will imitate the original.")
        return (parts if "val" in parts else parts | _split(parts["train"], seed)), names


def _split(whole: Part, seed: int) -> dict[str, Part]:
    order = np.random.default_rng(seed).permutation(len(whole[0]))
    count = int(len(order) * HELD_OUT)
    if count == 0:
        raise SenteiError(f"{len(order)} samples are too few to set some aside for validation")
    note(
        f"Validating on {count:,} of the {len(order):,} samples. If the model was trained on those, "
        "its score is flattered and the goal is harder to meet: give unseen data with --val."
    )
    return {"train": tuple(a[order[count:]] for a in whole), "val": tuple(a[order[:count]] for a in whole)}


def _read_numpy(given: dict[str, Path]) -> dict[str, Part]:
    parts = _read_parts(given["train"])
    if "train" not in parts:
        raise SenteiError(f"{given['train']} has no training inputs: name them x or x_train")
    for name in sorted(given.keys() - {"train"}):
        found = _read_parts(given[name])
        if len(found) > 1 and name not in found:
            raise SenteiError(f"{given[name]} has several parts, and none is named {name}")
        parts[name] = found.get(name) or found.popitem()[1]
    return parts


def _read_parts(path: Path) -> dict[str, Part]:
    arrays = read_arrays(path)
    if len(arrays) == 1:
        return {"train": tuple(arrays.values())}
    found: dict[str, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        first, _, second = name.lower().partition("_")
        role, part = (first, second) if first in _ROLES else (second, first)
        if role not in _ROLES or part not in _PARTS or _ROLES[role] in found.get(_PARTS[part], ()):
            wanted = "x and y, or x_train, y_train, x_val, y_val, x_test and y_test"
            raise SenteiError(f"{path} has an array named {name!r}, but the names must be {wanted}")
        found.setdefault(_PARTS[part], {})[_ROLES[role]] = array
    if not found or any("x" not in roles for roles in found.values()):
        raise SenteiError(f"{path} lacks inputs: it holds {list(arrays)}")
    return {part: tuple(roles[role] for role in sorted(roles)) for part, roles in found.items()}


def _read_sheets(given: dict[str, Path], layout: Layout, takes_tokens: bool) -> tuple[dict[str, Part], Names]:
    train = read_sheet(given["train"], layout)
    note(f"Reading {train.described()} from {len(train.values):,} rows of {given['train']}.")
    names = Names(train.names or (), layout.classes, train.unused)
    sheets = {name: train if name == "train" else read_sheet(path, layout, names) for name, path in given.items()}
    input_type = np.int64 if takes_tokens and all(is_whole(sheet.values) for sheet in sheets.values()) else np.float64
    label_type = np.int64 if all(is_whole(sheet.labels) for sheet in sheets.values()) else np.float64
    parts: dict[str, Part] = {}
    for name, sheet in sheets.items():
        if sheet.values.shape[1] != train.values.shape[1]:
            counts = f"{sheet.values.shape[1]} input columns, and --data {train.values.shape[1]}"
            raise SenteiError(f"{given[name]} has {counts}")
        inputs: np.ndarray = sheet.values.astype(input_type, copy=False)
        if layout.sample_shape:
            inputs = as_samples(given[name], inputs, layout.sample_shape, whole_rows=bool(layout.label))
        labels: np.ndarray = sheet.labels.astype(label_type)
        parts[name] = (inputs, labels[:, 0] if labels.shape[1] == 1 else labels) if layout.label else (inputs,)
    return parts, names
