"""A table in memory: named columns whose cells are read as numbers, dates or words on request."""

import copy
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from loopgrad.readers.dates import Dates, is_date, parse_dates
from loopgrad.readers.numbers import decimal_mark, is_no_number, is_number, parse_number


def name_key(name: str) -> str:
    """What is left of a column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


def unnamed(position: int) -> str:
    return f"column {position + 1}"


class Column:
    """Row ``i`` holds ``distinct[codes[i]]``, so each spelling is stored and parsed once."""

    floats: np.ndarray | None = None  # where the column was given as numbers

    def __init__(self, name: str, cells: Iterable[str]) -> None:
        self.name = name
        self._coded = _code(cells)

    @property
    def distinct(self) -> list[str]:
        return self._coded[0]

    @property
    def codes(self) -> np.ndarray:
        return self._coded[1]

    def __len__(self) -> int:
        return len(self.codes)

    def cell(self, row: int) -> str:
        return self.distinct[self.codes[row]]

    def cells(self) -> list[str]:
        distinct = self.distinct
        return [distinct[code] for code in self.codes.tolist()]

    def where(self, test: Any) -> np.ndarray:
        """For each row, whether ``test(cell)`` holds."""
        return np.array([bool(test(cell)) for cell in self.distinct], bool)[self.codes]

    def named(self, name: str) -> "Column":
        column = copy.copy(self)
        column.name = name
        return column

    def take(self, rows: Any) -> "Column":
        return Column(self.name, (self.distinct[code] for code in self.codes[rows].tolist()))

    @cached_property
    def holds(self) -> str:
        """What most of the cells that are not missing are: "numbers", "dates", "words" or "nothing"."""
        present = np.flatnonzero(~self.where(is_no_number))
        if not len(present):
            return "nothing"
        sample = [self.cell(row) for row in present[:: max(1, len(present) // 100)]]
        for kind, test in (("numbers", is_number), ("dates", is_date)):
            if 2 * sum(map(test, sample)) > len(sample):
                return kind
        return "words"


class NumberColumn(Column):
    """A column that was given as numbers, and is spelled out only if something asks for its text."""

    floats: np.ndarray

    def __init__(self, name: str, values: np.ndarray) -> None:
        self.name, self.given, self.floats = name, values, values.astype(np.float64)
        self.holds = "nothing" if np.isnan(self.floats).all() else "numbers"

    @cached_property
    def _coded(self) -> tuple[list[str], np.ndarray]:  # type: ignore[override]
        return _code(map(str, self.given))

    def __len__(self) -> int:
        return len(self.floats)

    def take(self, rows: Any) -> Column:
        return NumberColumn(self.name, self.given[rows])


@dataclass
class Table:
    columns: list[Column]
    lines: np.ndarray | None = None  # each row's line in the file
    origin: str = "the data"
    has_header: bool = True
    separator: str | None = None
    decimal: str | None = None  # as the user gave it
    date_format: str | None = None  # as the user gave it
    notes: list[str] = field(default_factory=list)  # everything that was passed over or taken as missing

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def take(self, rows: Any) -> "Table":
        """The table of just those rows, given as a slice, indices or booleans."""
        lines = None if self.lines is None else self.lines[rows]
        return replace(self, columns=[c.take(rows) for c in self.columns], lines=lines, notes=[*self.notes])

    def place(self, row: int) -> str:
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def find(self, name: str) -> Column | None:
        """The column of that name, whatever its case, spacing and punctuation."""
        exact, alike = self._by_name
        return exact.get(unicodedata.normalize("NFC", name), alike.get(name_key(name)))

    @cached_property
    def _by_name(self) -> tuple[dict[str, Column], dict[str, Column | None]]:
        alike: dict[str, Column | None] = {}
        for column in self.columns:
            key = name_key(column.name)
            alike[key] = None if key in alike else column
        return {column.name: column for column in self.columns}, alike

    def column(self, wanted: str | int | None = None) -> Column:
        """A column by its name or its position from 1; by default the last."""
        if wanted is None:
            return self.columns[-1]
        found = self.find(wanted) if isinstance(wanted, str) else None
        if found is None and str(wanted).isdecimal() and 1 <= int(wanted) <= len(self.columns):
            found = self.columns[int(wanted) - 1]
        if found is None:
            raise ValueError(f"{self.origin} has no column {wanted!r}; it has {listed(self.names, 30)}")
        return found

    def numbers(self, column: Column, usual_decimal: str | None = None) -> np.ndarray:
        """(rows,) float64, NaN where missing. A stray word is missing too, and is noted."""
        values = column.floats
        if values is None:
            mark = self.decimal_of(column, usual_decimal)
            values = np.array([parse_number(cell, mark) for cell in column.distinct])[column.codes]
            self._note_strays(column, np.isnan(values), "number")
        for row in np.flatnonzero(np.abs(values) > 1e30)[:1]:
            raise ValueError(
                f"{self.origin}, {self.place(row)}: {column.cell(row)!r} in column {column.name!r} is "
                "infinite or too large to train on; leave the cell empty if the value is missing"
            )
        return values

    def decimal_of(self, column: Column, usual: str | None = None) -> str:
        """The decimal mark that the column's cells prove, or else that the other columns' do."""
        if column.floats is not None:
            return "."
        mark = self.decimal or decimal_mark(column.distinct) or self._common_decimal or usual
        if mark or self.separator == ",":
            return mark or "."
        for row in np.flatnonzero(column.where(lambda cell: "," in cell and is_number(cell)))[:1]:
            raise ValueError(
                f"{self.origin}, {self.place(row)}: the comma in {column.cell(row)!r} (column "
                f"{column.name!r}) may mark decimals or thousands; train with --decimal , or "
                "--decimal . or save the file with decimal points"
            )
        return "."

    def decimal_to_keep(self, column: Column) -> str | None:
        """The column's mark, if it shows what a comma means there."""
        mark = self.decimal_of(column)
        has_commas = column.floats is None and any("," in cell for cell in column.distinct)
        return mark if mark == "," or has_commas else None

    @cached_property
    def _common_decimal(self) -> str | None:
        marks = {decimal_mark(c.distinct) for c in self.columns if c.floats is None and c.holds == "numbers"}
        marks.discard(None)
        return marks.pop() if len(marks) == 1 else None

    def dates(self, column: Column, usual_format: str | None = None) -> Dates:
        """A datetime64 for each row, NaT where missing. A cell that is no date is missing, and is noted."""
        name = f"{self.origin}, column {column.name!r}"
        read = parse_dates(column.distinct, self.date_format, usual_format, name)
        values = read.values[column.codes]
        if self.date_format and np.isnat(values).all():
            raise ValueError(f"{name}: {column.cell(0)!r} does not fit --date-format '{self.date_format}'")
        self._note_strays(column, np.isnat(values), f"date of the form {read.format}")
        return replace(read, values=values)

    def _note_strays(self, column: Column, unread: np.ndarray, kind: str) -> None:
        strays = np.flatnonzero(unread & ~column.where(is_no_number) if unread.any() else unread)
        if not len(strays):
            return
        first = f"{column.cell(strays[0])!r} on {self.place(strays[0])}"
        if 2 * len(strays) > len(strays) + np.count_nonzero(~unread):
            raise ValueError(f"{self.origin}: column {column.name!r} has {first}, where a {kind} should be")
        more = f", and {counted(len(strays) - 1, 'other cell')}" if len(strays) > 1 else ""
        self.note(f"column {column.name!r}: {first} is not a {kind} and is taken as missing{more}")


def as_table(data: Any) -> Table:
    """A table from a dict of columns, a pandas DataFrame, a matrix (rows, columns) or one vector."""
    if isinstance(data, Table):
        return data
    named = isinstance(data, Mapping) or hasattr(data, "columns")
    if named:
        columns = [as_column(str(name), data[name]) for name in data]
    else:
        matrix = data if isinstance(data, np.ndarray) else np.array(data, object)
        if matrix.ndim not in (1, 2):
            raise ValueError(f"a table is a matrix (rows, columns), but this has the shape {matrix.shape}")
        columns = [as_column(unnamed(j), values) for j, values in enumerate(np.atleast_2d(matrix.T))]
    if not columns or not len(columns[0]):
        raise ValueError("the table is empty")
    if len({len(column) for column in columns}) > 1:
        raise ValueError(f"the columns differ in length: { {c.name: len(c) for c in columns} }")
    return Table(columns, has_header=named)


def as_column(name: str, values: Any) -> Column:
    # A list of texts as a fixed-width array would take the longest one's room for each.
    array = np.array(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name!r} needs one value for each row, but has the shape {array.shape}")
    if array.dtype == object and all(isinstance(value, Real | np.bool_) for value in array):
        array = np.array(array.tolist())
    if array.dtype.kind in "biuf":
        return NumberColumn(name, array.astype(int) if array.dtype == bool else array)
    cells = ("" if v is None or (isinstance(v, float) and math.isnan(v)) else str(v) for v in array)
    return Column(name, (unicodedata.normalize("NFC", cell).strip() for cell in cells))


def counted(count: int | np.integer, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[Any], most: int = 6) -> str:
    shown = ", ".join(text if len(text := str(item)) <= 44 else text[:40] + "..." for item in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def _code(cells: Iterable[str]) -> tuple[list[str], np.ndarray]:
    seen: dict[str, int] = {}
    codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in cells), np.int32)
    return list(seen), codes
