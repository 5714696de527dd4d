"""A CSV file of numbers, as programs and spreadsheets save it. What is ambiguous is refused, with the way out."""

import contextlib
import csv
import itertools
import math
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from sentei.cli.columns import fold, listing, match_columns
from sentei.cli.files import check_file
from sentei.errors import SenteiError
from sentei.runtime import Names

MOST_BYTES = 512 << 20
SUFFIXES = (".csv", ".tsv", ".txt")
_LOOK = 50  # the rows in which the separator and the header are sought
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]?([eE][-+]?\d+)?")
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+"  # 1,234,567 with any mark
_MARKS = {"point": ".", "comma": ","}


@dataclass(frozen=True)
class Layout:
    """What the user said about the file. A column is a name, or a number from 1."""

    sample_shape: tuple[int, ...] | None = None
    columns: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    header: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    label: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()


class Sheet(NamedTuple):
    names: tuple[str, ...] | None  # of the columns of `values`, if the file has a header
    values: np.ndarray  # [rows, columns] float64
    labels: np.ndarray  # [rows, label columns] float64
    unused: tuple[str, ...]  # the header's other names

    def described(self) -> str:
        """Where names cannot be matched the order decides, so the user should see it."""
        return listing(self.names) if self.names else f"{self.values.shape[1]:,} columns"


class _Row(NamedTuple):
    line: int
    cells: list[str]  # with no empty cell at the end


def read_sheet(path: Path, layout: Layout, wanted: Names | None = None) -> Sheet:
    """If the file has a header, its columns are put in the order of those `wanted`."""
    if path.suffix.lower() not in SUFFIXES:
        raise SenteiError(f"cannot read {path}: save it as .csv, .npy or .npz")
    check_file(path, MOST_BYTES)
    text = path.read_text(encoding="utf-8-sig", errors="replace")  # numbers are ASCII in any such encoding
    if "\0" in text:
        raise SenteiError(f"{path} is not UTF-8 text: save it as CSV UTF-8")
    text = text.removeprefix("# ")  # how numpy.savetxt starts a header
    try:
        return _Reader(path, text, layout, wanted or Names()).read()
    except csv.Error as error:
        raise SenteiError(f"{path} is not a CSV file: {error}") from error


class _Reader:
    def __init__(self, path: Path, text: str, layout: Layout, wanted: Names) -> None:
        self.path, self.text, self.layout, self.wanted = path, text, layout, wanted
        self.separator = self._separator()
        top = list(itertools.islice(self._rows(self.separator), _LOOK))
        self.header, self.start = self._find_start(top)
        rows = [self.header] if self.header else [row for row in top if row.line >= self.start.line]
        self.margin = min(next(i for i, cell in enumerate(row.cells) if cell.strip()) for row in (*rows, self.start))
        self.width = len(rows[0].cells)
        self.names = [cell.strip() for cell in self.header.cells] if self.header else None

    def read(self) -> Sheet:
        features, labels = self._choose_columns()
        words = labels if self.layout.classes else []
        numeric = features + ([] if words else labels)
        mark = _MARKS[self.layout.decimal] if self.layout.decimal else self._decimal_mark(numeric)
        parse = _parser(mark)
        quickly = float if mark == "." else parse
        numbers, classes, lines = array("d"), array("d"), array("q")
        for row in self._body():
            try:
                numbers.fromlist(list(map(quickly, map(row.cells.__getitem__, numeric))))
            except ValueError:
                numbers.fromlist([self._number(row, i, parse) for i in numeric])
            classes.extend([self._class_of(row, i) for i in words])
            lines.append(row.line)
        values = np.array(numbers).reshape(len(lines), -1)
        for i, j in np.argwhere(~(np.abs(values) <= np.finfo(np.float32).max))[:1]:
            raise SenteiError(f"{self._place(lines[i], numeric[j])}: {values[i, j]} is not a finite float32")
        targets = np.array(classes).reshape(len(lines), -1) if words else values[:, len(features) :]
        names = tuple(self.names[i] for i in features) if self.names else None
        unused = tuple(name for i, name in enumerate(self.names or ()) if name and i not in features)
        return Sheet(names, values[:, : len(features)], targets, unused)

    def _lines(self) -> Iterator[str]:
        return (match[0] for match in re.finditer(r".*\n|.+", self.text))

    def _rows(self, separator: str) -> Iterator[_Row]:
        reader = csv.reader(self._lines(), delimiter=separator, skipinitialspace=True)
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield _Row(reader.line_num, cells)

    def _body(self) -> Iterator[_Row]:
        for row in self._rows(self.separator):
            if row.line < self.start.line or (self.header and row.cells == self.header.cells):
                continue
            if len(row.cells) > self.width:
                first = (self.header or self.start).line
                cause = f"has {len(row.cells)} cells, but line {first} has {self.width}"
                raise SenteiError(f"{self.path}, line {row.line} {cause}")
            row.cells.extend([""] * (self.width - len(row.cells)))
            yield row

    def _separator(self) -> str:
        """The one that splits most of the rows with digits. Commas come last, since they may be decimal marks."""
        lines = [line for line in itertools.islice(self._lines(), _LOOK) if re.search(r"\d", line)]
        bare = [re.sub(r'"[^"]*"', "", line).strip() for line in lines[len(lines) // 2 :]]
        for separator in "\t;|":
            if 2 * sum(separator in line for line in bare) > len(bare):
                return separator
        spaced = bare and all(" " in line and "," not in line for line in bare)  # as numpy.savetxt writes
        return " " if spaced else ","

    def _find_start(self, top: list[_Row]) -> tuple[_Row | None, _Row]:
        """The header, if any, and the first row of data. Lines above them with no number in them are a title."""
        widest = max((_filled(row) for row in top), default=0)
        rows = list(itertools.dropwhile(lambda row: _is_title(row, widest), top))
        has_header = self.layout.header
        if rows and has_header is None:
            has_header = self._is_header(rows)
        if len(rows) <= bool(has_header):
            raise SenteiError(f"{self.path} has no rows of numbers")
        return (rows[0], rows[1]) if has_header else (None, rows[0])

    def _is_header(self, rows: list[_Row]) -> bool:
        first = [cell.strip() for cell in rows[0].cells]
        numbers = [cell for cell in first if _NUMBER.fullmatch(cell)]
        if not numbers or (self.wanted.columns and set(self.wanted.columns) <= set(first)):
            return True
        # Words are a sign of a header only in columns that go on with numbers.
        below = rows[1].cells if len(rows) > 1 else []
        words = any(_is_word(cell) and _is_number(under) for cell, under in zip(first, below, strict=False))
        counting = len(numbers) > 2 and any(numbers == [str(i + n) for i in range(len(numbers))] for n in (0, 1))
        if words == counting:  # as pandas names columns: 0,1,2,label
            return words
        raise SenteiError(f"{self.path}, line {rows[0].line} may be names or data: say --header or --no-header")

    def _choose_columns(self) -> tuple[list[int], list[int]]:
        layout = self.layout
        labels, dropped = ([self._index(name) for name in names] for names in (layout.label, layout.drop))
        if layout.classes and len(labels) != 1:
            raise SenteiError("--classes needs one --label column")
        features = [self._index(name) for name in layout.columns] or list(range(self.margin, self.width))
        features = [i for i in features if i not in labels + dropped]
        if self.names and not layout.columns and (unnamed := [i for i in features if not self.names[i]]):
            if unnamed != [self.margin] or not self._counts_rows(self.margin):
                choice = f"name it, or leave it out with --drop {unnamed[0] + 1}"
                raise SenteiError(f"{self.path}: column {unnamed[0] + 1} has no name in the header: {choice}")
            features.remove(self.margin)  # the row numbers that pandas and R write
        if self.names and self.wanted.columns:
            found = {i: self.names[i] for i in features}
            features = match_columns(self.path, found, self.wanted, chosen=bool(layout.columns))
        if not features:
            raise SenteiError(f"{self.path} has no column left for the inputs")
        return features, labels

    def _counts_rows(self, column: int) -> bool:
        cells = [row.cells[column].strip() for row in self._body()]
        return all(cell.isdecimal() for cell in cells) and len(set(cells)) == len(cells)

    def _index(self, column: str) -> int:
        names = self.names or []
        found = [i for i, name in enumerate(names) if name == column]
        found = found or [i for i, name in enumerate(names) if fold(name) == fold(column)]
        if len(found) > 1:
            raise SenteiError(f"{self.path} has {len(found)} columns named {column!r}: give its number, from 1")
        if found:
            return found[0]
        if column.isdecimal() and 1 <= int(column) <= self.width:
            return int(column) - 1
        way = f"its columns are {listing(names)}" if names else f"it has no header, so give 1 to {self.width}"
        raise SenteiError(f"{self.path} has no column {column!r}: {way}")

    def _decimal_mark(self, columns: list[int]) -> str:
        """The first number that can be read only one way settles it. With commas between cells, 1.234 is one."""
        if self.separator == "," and '"' not in self.text:
            return "."
        doubt = None
        for row in self._body():
            for i in columns:
                cell = row.cells[i].strip()
                marks = [character for character in cell if character in ".,"]
                if not marks or not _is_number(cell):
                    continue
                if not re.fullmatch(_GROUPED.format(f"[{marks[0]}]"), cell) or (marks, self.separator) == (["."], ","):
                    return marks[-1]
                if len(marks) > 1:
                    return "," if marks[0] == "." else "."
                doubt = doubt or f"{self._place(row.line, i)}: {cell!r}"
        if doubt:
            raise SenteiError(f"{doubt} may be a fraction or thousands: say --decimal point or --decimal comma")
        return "."

    def _class_of(self, row: _Row, column: int) -> int:
        word = row.cells[column].strip()
        if word not in self.layout.classes:
            raise SenteiError(f"{self._place(row.line, column)}: {word[:40]!r} is not one of --classes")
        return self.layout.classes.index(word)

    def _number(self, row: _Row, column: int, parse: Callable[[str], float]) -> float:
        cell = row.cells[column].strip()
        with contextlib.suppress(ValueError):
            return parse(cell)
        place = self._place(row.line, column)
        if not cell:
            raise SenteiError(f"{place} is empty: fill it in, or remove the row")
        if _is_number(cell):
            raise SenteiError(f"{place}: {cell[:40]!r} does not have the decimal mark of the other numbers")
        labels = [self._index(name) for name in self.layout.label]
        way = ", or leave the column out with --drop" if not (self.names and self.wanted.columns) else ""
        way = ", or list the labels with --classes" if column in labels else way
        raise SenteiError(f"{place}: {cell[:40]!r} is not a number: correct it{way}")

    def _place(self, line: int, column: int) -> str:
        name = self.names[column] if self.names else ""
        return f"{self.path}, line {line}, column {repr(name[:40]) if name else column + 1}"


def is_whole(values: np.ndarray) -> bool:
    return bool(np.all((values == values.round()) & (np.abs(values) < 2**53)))


def as_samples(path: Path, values: np.ndarray, shape: Sequence[int], whole_rows: bool = False) -> np.ndarray:
    """[samples, *shape]. A sample is one row or, unless `whole_rows`, as many rows as make up its leading axes."""
    size, (rows, columns) = math.prod(shape), values.shape
    spans = not whole_rows and any(math.prod(shape[axis:]) == columns for axis in range(1, len(shape) + 1))
    if columns != size and not (spans and values.size % size == 0):
        have = f"{rows:,} rows of {columns:,} input columns"
        raise SenteiError(f"{path} has {have}, which do not make samples of shape {list(shape)}")
    return values.reshape(-1, *shape)


def _parser(mark: str) -> Callable[[str], float]:
    """Reads numbers with this decimal mark. The other mark may only stand between thousands."""
    other = "," if mark == "." else "."
    grouped = re.compile(_GROUPED.format(f"[{other} \u00a0\u202f'’]") + f"(?:[{mark}]\\d*)?")

    def parse(cell: str) -> float:
        cell = cell.strip().replace("−", "-")
        if grouped.fullmatch(cell):
            cell = re.sub(f"[^-\\d{mark}]", "", cell)
        if other in cell:
            raise ValueError(cell)
        return float(cell.replace(mark, "."))

    return parse


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(re.sub(r"[\s'’−]", "", cell)) is not None


def _is_word(cell: str) -> bool:
    return bool(cell.strip()) and not _is_number(cell)


def _filled(row: _Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _is_title(row: _Row, widest: int) -> bool:
    if row.cells[0].lower().startswith("sep="):
        return True
    return 2 * _filled(row) <= widest and not any(_is_number(cell) for cell in row.cells)
