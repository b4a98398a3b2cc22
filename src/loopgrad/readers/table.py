"""A table in memory: named columns whose cells are read as numbers, dates or words on request."""

import copy
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from loopgrad.readers.dates import Dates, is_date, parse_dates, time_of_day
from loopgrad.readers.numbers import decimal_mark, is_no_number, is_number, parse_number


def name_key(name: str) -> str:
    """What is left of a column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


def unnamed(position: int) -> str:
    return f"column {position + 1}"


def kind_of(cell: str) -> str:
    """One of "numbers", "dates", "clocks" (times of day) and "words"; "" for a missing value."""
    if is_no_number(cell) or is_number(cell):
        return "" if is_no_number(cell) else "numbers"
    return "dates" if is_date(cell) else "words" if time_of_day(cell) is None else "clocks"


class Column:
    """Row ``i`` holds ``distinct[codes[i]]``, so each spelling is stored and parsed once."""

    zone: Any = None  # of a frame's times

    def __init__(self, name: str, cells: Any) -> None:
        """Cells that are given as an array of numbers are spelled out only if their text is asked for."""
        self.name, self._given = name, cells
        is_numeric = isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf"
        self.floats = np.asarray(cells, np.float64) if is_numeric else None
        if self.floats is None:
            self._coded, self._given = _code(cells), ()

    @cached_property
    def _coded(self) -> tuple[list[str], np.ndarray]:
        return _code("" if value != value else str(value) for value in self._given)

    distinct = property(lambda self: self._coded[0])
    codes = property(lambda self: self._coded[1])

    def __len__(self) -> int:
        return len(self.codes if self.floats is None else self.floats)

    def cell(self, row: int) -> str:
        return self.distinct[self.codes[row]]

    def cells(self) -> list[str]:
        return self.each(str, object).tolist()

    def each(self, read: Any, dtype: Any = float) -> np.ndarray:
        """``read(cell)`` for each row."""
        return np.array([read(cell) for cell in self.distinct], dtype)[self.codes]

    def named(self, name: str) -> "Column":
        column = copy.copy(self)
        column.name = name
        return column

    def take(self, rows: Any) -> "Column":
        return Column(self.name, (self.each(str, object) if self.floats is None else self._given)[rows])

    def filled(self, rows: np.ndarray, cell: str = "") -> "Column":
        """With that cell in the rows that are true."""
        if self.floats is None:
            return Column(self.name, np.where(rows, cell, self.each(str, object)))
        return Column(self.name, np.where(rows, parse_number(cell), self.floats))

    @cached_property
    def mark(self) -> str | None:
        """The decimal mark that the cells prove."""
        return decimal_mark(self.distinct) if self.floats is None else "."

    @cached_property
    def numbers(self) -> np.ndarray:
        """The values by the column's own mark; ``Table.numbers`` also checks them."""
        return (
            self.each(lambda cell: parse_number(cell, self.mark or "."))
            if self.floats is None
            else self.floats
        )

    @cached_property
    def holds(self) -> str:
        """The commonest ``kind_of`` its different cells, or "nothing"."""
        if self.floats is not None:
            return "nothing" if np.isnan(self.floats).all() else "numbers"
        sample = [cell for cell in self.distinct[:: max(1, len(self.distinct) // 100)] if kind_of(cell)]
        kinds = Counter(map(kind_of, sample))
        if kinds["clocks"] and None not in map(time_of_day, sample):  # 10.01.10 may be a date; 10.00.00 not
            return "clocks"
        usual = (kind for kind in ("numbers", "dates", "clocks") if 2 * kinds[kind] >= kinds.total())
        return next(usual, "words") if kinds else "nothing"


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
    indexed: int = 0  # how many of the first columns were a frame's index
    cleaning: dict[str, Any] = field(default_factory=dict)  # by column, what ``cleaned`` took out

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
        return self._by_name.get(unicodedata.normalize("NFC", name), self._by_name.get((name_key(name),)))

    @cached_property
    def _by_name(self) -> dict[Any, Column]:
        keys = Counter(map(name_key, self.names))
        alike = {(key,): c for c in self.columns if keys[key := name_key(c.name)] == 1}
        return alike | {column.name: column for column in self.columns}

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
        values = column.numbers
        if column.floats is None:
            if (mark := self.decimal_of(column, usual_decimal)) != (column.mark or "."):
                values = column.each(lambda cell: parse_number(cell, mark))
            self._note_strays(column, np.isnan(values), "number")
        for row in np.flatnonzero(np.abs(values) > 1e30)[:1]:
            raise ValueError(
                f"{self.origin}, {self.place(row)}: {column.cell(row)!r} in column {column.name!r} is "
                "infinite or too large to train on; leave the cell empty if the value is missing"
            )
        return values.copy()

    def decimal_of(self, column: Column, usual: str | None = None) -> str:
        """The decimal mark that the column's cells prove, or else that the other columns' do."""
        mark = self.decimal or column.mark or self._common_decimal or usual
        if mark or self.separator == ",":
            return mark or "."
        for row in np.flatnonzero(column.each(lambda cell: "," in cell and is_number(cell), bool))[:1]:
            raise ValueError(
                f"{self.origin}, {self.place(row)}: the comma in {column.cell(row)!r} (column "
                f"{column.name!r}) may mark decimals or thousands; train with --decimal , or "
                "--decimal . or save the file with decimal points"
            )
        return "."

    def decimal_to_keep(self, column: Column) -> str | None:
        """The column's mark, if it shows what a comma means there."""
        mark = None if column.floats is not None else self.decimal_of(column)
        if mark and not (self.decimal or column.mark or self._common_decimal):
            dotted = [cell for cell in column.distinct if re.fullmatch(r"-?\d+\.\d{3}", cell)]
            if dotted and any(re.fullmatch(r"-?\d{3}", cell) for cell in column.distinct):  # 998, 1.002
                raise ValueError(
                    f"{self.origin}: the dot in {dotted[0]!r} (column {column.name!r}) may mark thousands; "
                    "pass --decimal , if it does, or --decimal . if not"
                )
        return mark if mark == "," or (mark and any("," in cell for cell in column.distinct)) else None

    @cached_property
    def _common_decimal(self) -> str | None:
        marks = {c.mark for c in self.columns if c.floats is None and c.holds == "numbers" and c.mark}
        return marks.pop() if len(marks) == 1 else None

    def dates(self, column: Column, usual_format: str | None = None) -> Dates:
        """A datetime64 for each row, NaT where missing. A cell that is no date is missing, and is noted."""
        name = f"{self.origin}, column {column.name!r}"
        values, spelling, offsets = parse_dates(column.distinct, self.date_format, usual_format, name)
        if self.date_format and np.isnat(values).all():
            raise ValueError(f"{name}: {column.cell(0)!r} does not fit --date-format '{self.date_format}'")
        self._note_strays(column, np.isnat(values)[column.codes], f"date of the form {spelling}")
        return Dates(values[column.codes], spelling, offsets[column.codes])

    def _note_strays(self, column: Column, unread: np.ndarray, kind: str) -> None:
        strays = np.flatnonzero(unread & ~column.each(is_no_number, bool) if unread.any() else unread)
        if not len(strays):
            return
        first = f"{column.cell(strays[0])[:40]!r} on {self.place(strays[0])}"
        if len(np.unique(column.codes[strays])) > len(np.unique(column.codes[~unread])):
            raise ValueError(f"{self.origin}: column {column.name!r} has {first}, where a {kind} should be")
        more = f", and {counted(len(strays) - 1, 'other cell')}" if len(strays) > 1 else ""
        self.note(f"column {column.name!r}: {first} is not a {kind} and is taken as missing{more}")


def as_table(data: Any) -> Table:
    """A table from a dict of columns, a pandas DataFrame or Series, a matrix (rows, columns) or a vector."""
    if isinstance(data, Table):
        return data
    named, index = isinstance(data, Mapping) or hasattr(data, "columns"), []
    if named:
        pairs = list(data.items()) if hasattr(data, "items") else [(n, data[n]) for n in data.columns]
    elif hasattr(data, "iloc"):
        pairs = [(unnamed(0) if data.name is None else data.name, data)]
    else:
        matrix = data if isinstance(data, np.ndarray) else np.array(data, object)
        if matrix.ndim not in (1, 2):
            raise ValueError(f"a table is a matrix (rows, columns), but this has the shape {matrix.shape}")
        pairs = [(unnamed(j), values) for j, values in enumerate(np.atleast_2d(matrix.T))]
    for i, name in enumerate(data.index.names if hasattr(data, "iloc") else []):
        level, is_lone = data.index.get_level_values(i), data.index.nlevels == 1
        is_row_number = is_lone and name is None and level.dtype.kind in "iu"
        is_row_number = is_row_number and not (len(level) > 6 and _are_falling_years(level))
        level = level.total_seconds() if level.dtype.kind == "m" else level
        if not is_row_number and name not in dict(pairs):
            index.append((name or ("index" if is_lone else f"level_{i}"), level))
    columns = [as_column(str(name), values) for name, values in index + pairs]
    if not pairs or not len(columns[0]):
        raise ValueError("the table is empty")
    if len({len(column) for column in columns}) > 1:
        raise ValueError(f"the columns differ in length: { {c.name: len(c) for c in columns} }")
    if twice := [name for name, count in Counter(c.name for c in columns).items() if count > 1]:
        raise ValueError(f"more than one column is called {listed(twice)}")
    return Table(columns, has_header=named, indexed=len(index))


def _are_falling_years(index: Any) -> bool:
    return bool((np.diff(index) == -1).all() and 1500 < index[-1] < index[0] < 2100)


def as_column(name: str, values: Any) -> Column:
    zone = getattr(getattr(values, "dtype", None), "tz", None)
    if str(getattr(values, "dtype", "")).startswith("period"):
        values = values.array.to_timestamp()
    if hasattr(values, "isna") and np.asarray(values).dtype.kind not in "biuf":  # pandas has several blanks
        values = np.where(values.isna(), np.nan, np.asarray(values.astype(object)))
    # A list of texts as a fixed-width array would take the longest one's room for each.
    array = np.array(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name!r} needs one value for each row, but has the shape {array.shape}")
    if array.dtype == object and all(isinstance(value, Real | np.bool_) for value in array):
        array = np.array(array.tolist())
    if array.dtype.kind in "biuf":
        return Column(name, array.astype(int) if array.dtype == bool else array)
    cells = ("" if value is None or value != value else str(value) for value in array)
    column = Column(name, (unicodedata.normalize("NFC", cell).strip() for cell in cells))
    column.zone = zone
    return column


def counted(count: int | np.integer, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[Any], most: int = 6) -> str:
    shown = ", ".join(text if len(text := str(item)) <= 44 else text[:40] + "..." for item in items[:most])
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def _code(cells: Iterable[str]) -> tuple[list[str], np.ndarray]:
    seen: dict[str, int] = {}
    codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in cells), np.int32)
    return list(seen), codes
