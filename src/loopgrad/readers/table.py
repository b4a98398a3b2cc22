"""A table in memory: named columns whose cells are read as numbers, dates or words on request.

``read_table`` makes one from a file, and ``as_table`` from Python data. Every task takes its data from here.
Cells stay text until they are asked for, because only the task knows whether ``01`` is a number or a label.
A *stray* is a cell that does not fit its column, such as a word among numbers.
"""

import copy
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from loopgrad.readers.arguments import option
from loopgrad.readers.dates import Dates, is_date, parse_dates, time_of_day
from loopgrad.readers.numbers import decimal_mark, is_no_number, is_number, parse_number

if TYPE_CHECKING:
    import pandas as pd

LARGEST_VALUE = 1e30
"""Larger numbers are refused, since training is in float32."""

Rows: TypeAlias = slice | np.ndarray | Sequence[int]
"""A choice of rows: a slice, indices, or a boolean mask."""

CleaningPlan: TypeAlias = dict[str, Any]
"""How one column was cleaned, as a model file stores it. The module ``cleaning`` lists its entries."""


class StatedHeader(TypedDict):
    """The line that ``--header-line`` named, as a model file stores it."""

    line: int
    cells: list[str]
    """Its first cells, by which it is found again in a file whose preamble has another length."""
    names_columns: bool
    """False with ``--no-header``, where the line only marks the end of the preamble."""


def name_key(name: str) -> str:
    """A column's name without case, spaces and punctuation, so that ``Sale Price`` matches ``sale_price``."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()) or name


def unnamed(position: int) -> str:
    """The name of a column that has none, by its position from 0."""
    return f"column {position + 1}"


def kind_of(cell: str) -> str:
    """A cell's kind: "numbers", "dates", "clocks" (times of day) or "words"; "" for a missing value."""
    if is_no_number(cell):
        return ""
    if is_number(cell):
        return "numbers"
    if is_date(cell):
        return "dates"
    return "words" if time_of_day(cell) is None else "clocks"


class Column:
    """One named column of a ``Table``.

    Row ``i`` holds ``distinct[codes[i]]``, so each spelling is stored and parsed once. A column that is made
    from an array of numbers keeps them in ``floats``, and spells them out only if their text is asked for.

    Args:
        name: The column's name.
        cells: Each row's text, or an array ``(rows,)`` of numbers.

    Attributes:
        name: The column's name.
        floats: ``(rows,)`` float64 if the column was made from numbers, or else None.
        zone: The time zone, if the column was made from a DataFrame's times that had one.

    Examples:
        >>> from loopgrad.readers import Column
        >>> column = Column("size", ["1.5", "NA", "1.5"])
        >>> column.holds, column.distinct, column.cells()
        ('numbers', ['1.5', 'NA'], ['1.5', 'NA', '1.5'])
    """

    zone: tzinfo | None = None

    def __init__(self, name: str, cells: Iterable[str] | np.ndarray) -> None:
        self.name = name
        self.floats: np.ndarray | None = None
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf":
            self.floats = np.asarray(cells, np.float64)
            self._given = cells  # in their own dtype, so that an integer is spelled 5 and not 5.0
        else:
            self._coded = _factorize(cells)

    @cached_property
    def _coded(self) -> tuple[list[str], np.ndarray]:
        """The distinct cells and each row's index into them, for a column that was made from numbers.

        It is computed only if their text is asked for. For a column of text, ``__init__`` sets it directly.
        """
        return _factorize("" if np.isnan(value) else str(value) for value in self._given)

    @property
    def distinct(self) -> list[str]:
        """The different cells, in the order of their first rows."""
        return self._coded[0]

    @property
    def codes(self) -> np.ndarray:
        """(rows,): each row's index into ``distinct``."""
        return self._coded[1]

    def __len__(self) -> int:
        return len(self.codes if self.floats is None else self.floats)

    def cell(self, row: int | np.integer) -> str:
        """The text of one row."""
        return self.distinct[self.codes[row]]

    def cells(self) -> list[str]:
        """The text of every row."""
        return self.each(str, object).tolist()

    def each(self, read: Callable[[str], object], dtype: DTypeLike = float) -> np.ndarray:
        """(rows,): ``read(cell)`` for each row. ``read`` is called once for each distinct cell."""
        return np.array([read(cell) for cell in self.distinct], dtype)[self.codes]

    def has_value(self) -> np.ndarray:
        """(rows,): a mask of the cells that are not missing, as a column of numbers would count them."""
        return ~self.each(is_no_number, bool) if self.floats is None else ~np.isnan(self.floats)

    def named(self, name: str) -> "Column":
        """The same column under another name."""
        column = copy.copy(self)
        column.name = name
        return column

    def take(self, rows: Rows) -> "Column":
        """The column of just those rows."""
        cells = self.each(str, object) if self.floats is None else self._given
        return Column(self.name, cells[rows])

    def filled(self, rows: np.ndarray, cell: str = "") -> "Column":
        """A copy that has ``cell``, by default a blank, wherever the mask ``rows`` is true."""
        if self.floats is None:
            return Column(self.name, np.where(rows, cell, self.each(str, object)))
        return Column(self.name, np.where(rows, parse_number(cell), self.floats))

    @cached_property
    def mark(self) -> str | None:
        """The decimal mark that the cells prove, if any."""
        return decimal_mark(self.distinct) if self.floats is None else "."

    @cached_property
    def numbers(self) -> np.ndarray:
        """(rows,): a first look at the values, by the column's own mark. ``Table.numbers`` checks them."""
        if self.floats is not None:
            return self.floats
        return self.each(lambda cell: parse_number(cell, self.mark or "."))

    @cached_property
    def holds(self) -> str:
        """The kind (see ``kind_of``) of at least half of the distinct cells; else "words", or "nothing"."""
        if self.floats is not None:
            return "nothing" if np.isnan(self.floats).all() else "numbers"
        sample = [
            cell for cell in self.distinct[:: max(1, len(self.distinct) // 100)] if not is_no_number(cell)
        ]
        if not sample:
            return "nothing"
        kinds = Counter(map(kind_of, sample))
        if kinds["clocks"] and None not in map(time_of_day, sample):  # 10.01.10 may be a date; 10.00.00 not
            return "clocks"
        for kind in ("numbers", "dates", "clocks"):
            if 2 * kinds[kind] >= len(sample):
                return kind
        return "words"


@dataclass
class Table:
    """Columns of equal length, as ``read_table`` and ``as_table`` give them. Tasks take one as their data.

    Attributes:
        columns: The columns, in order.
        lines: ``(rows,)``: each row's line in the file, or None for data from Python.
        origin: The file's name, for messages.
        has_header: Whether the columns came with names. Otherwise they are ``column 1``, ``column 2``, ...
        separator: What set the cells apart in a text file.
        decimal: The decimal mark, if the user gave one.
        date_format: The format of the dates, if the user gave one.
        notes: A sentence on everything that was left out or taken as missing.
        indexed: How many of the first columns were a DataFrame's index.
        cleaning: By column, the units and codes that were taken out.
        stated_header: The header's line, if the user named it.

    Examples:
        >>> from loopgrad.readers import as_table
        >>> table = as_table({"Sale Price": ["1,250.5", "n/a"], "shop": ["a", "b"]})
        >>> table.names, len(table)
        (['Sale Price', 'shop'], 2)
        >>> table.numbers(table.column("sale_price")).tolist()
        [1250.5, nan]
    """

    columns: list[Column]
    lines: np.ndarray | None = None
    origin: str = "the data"
    has_header: bool = True
    separator: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    notes: list[str] = field(default_factory=list)
    indexed: int = 0
    cleaning: dict[str, CleaningPlan] = field(default_factory=dict)
    stated_header: StatedHeader | None = None

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def names(self) -> list[str]:
        """The columns' names, in order."""
        return [column.name for column in self.columns]

    def take(self, rows: Rows) -> "Table":
        """The table of just those rows."""
        lines = None if self.lines is None else self.lines[rows]
        columns = [column.take(rows) for column in self.columns]
        return replace(self, columns=columns, lines=lines, notes=list(self.notes))

    def place(self, row: int | np.integer) -> str:
        """Where the user finds a row: ``line 12`` of a file, or ``row 11`` of data from Python."""
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"

    def note(self, text: str) -> None:
        """Adds a note for the user, unless it is there already."""
        if text not in self.notes:
            self.notes.append(text)

    def find(self, name: str) -> Column | None:
        """The column of that name, whatever its case, spacing and punctuation; or None."""
        exact = self._by_name.get(unicodedata.normalize("NFC", name))
        return self._by_key.get(name_key(name)) if exact is None else exact

    @cached_property
    def _by_name(self) -> dict[str, Column]:
        """The columns by their exact names, which ``find`` tries before it ignores case and punctuation."""
        return {column.name: column for column in self.columns}

    @cached_property
    def _by_key(self) -> dict[str, Column]:
        """The columns by ``name_key``, without those that share their key with another."""
        keys = [name_key(name) for name in self.names]
        counts = Counter(keys)
        return {key: column for key, column in zip(keys, self.columns) if counts[key] == 1}

    def column(self, wanted: str | int | None = None) -> Column:
        """Finds a column.

        Args:
            wanted: Its name, whatever its case, spacing and punctuation, or its position from 1. By default
                the last column.

        Returns:
            The column.

        Raises:
            ValueError: If there is no such column.
        """
        if wanted is None:
            return self.columns[-1]
        if isinstance(wanted, str) and (found := self.find(wanted)) is not None:
            return found
        if str(wanted).isdecimal() and 1 <= int(wanted) <= len(self.columns):
            return self.columns[int(wanted) - 1]
        raise ValueError(
            f"{self.origin} has no column {wanted!r}; it has {listed(self.names, 30)}{self.header_hint}"
        )

    @property
    def header_hint(self) -> str:
        """The end of a message about an absent column, if the file's header may have been missed."""
        if self.lines is None or not len(self.lines):
            return ""
        if self.has_header and self.lines[0] == 2 and len(self.columns) > 1:  # Only one line could be it.
            return ""
        return f"; if another line names the columns, give its number with {option('header_line')}"

    def numbers(self, column: Column, usual_decimal: str | None = None) -> np.ndarray:
        """Reads a column as numbers. A stray word is taken as missing, with a note.

        Args:
            column: One of this table's columns.
            usual_decimal: The decimal mark to take if the table does not show its own.

        Returns:
            ``(rows,)`` float64, NaN where a value is missing.

        Raises:
            ValueError: If the column is mostly words, has an infinite value, or leaves its decimal mark open.
        """
        values = column.numbers
        if column.floats is None:
            mark = self.decimal_of(column, usual_decimal)
            if mark != (column.mark or "."):
                values = column.each(lambda cell: parse_number(cell, mark))
            self._note_strays(column, np.isnan(values), "number")
        is_huge = np.abs(values) > LARGEST_VALUE
        if is_huge.any():
            row = is_huge.argmax()
            raise ValueError(
                f"{self.origin}, {self.place(row)}: {column.cell(row)!r} in column {column.name!r} is "
                "infinite or too large to train on; leave the cell empty if the value is missing"
            )
        return values.copy()

    def decimal_of(self, column: Column, usual: str | None = None) -> str:
        """A column's decimal mark: the user's, or what its cells prove, or other columns', or ``usual``."""
        mark = self.decimal or column.mark or self._common_decimal or usual
        if mark or self.separator == ",":
            return mark or "."
        has_comma = column.each(lambda cell: "," in cell and is_number(cell), bool)
        if has_comma.any():
            row = has_comma.argmax()
            raise ValueError(
                f"{self.origin}, {self.place(row)}: the comma in {column.cell(row)!r} (column "
                f"{column.name!r}) may mark decimals or thousands; train with {option('decimal', ',')} or "
                f"{option('decimal', '.')} or save the file with decimal points"
            )
        return "."

    def decimal_to_keep(self, column: Column) -> str | None:
        """The decimal mark for a model to remember, or None if no cell shows what a comma means."""
        if column.floats is not None:
            return None
        mark = self.decimal_of(column)
        if not (self.decimal or column.mark or self._common_decimal):
            dotted = [cell for cell in column.distinct if re.fullmatch(r"-?\d+\.\d{3}", cell)]
            if dotted and any(re.fullmatch(r"-?\d{3}", cell) for cell in column.distinct):  # 998, 1.002
                raise ValueError(
                    f"{self.origin}: the dot in {dotted[0]!r} (column {column.name!r}) may mark thousands; "
                    f"pass {option('decimal', ',')} if it does, or {option('decimal', '.')} if not"
                )
        return mark if mark == "," or any("," in cell for cell in column.distinct) else None

    @cached_property
    def _common_decimal(self) -> str | None:
        """The decimal mark, if all the columns that prove one agree."""
        marks = {c.mark for c in self.columns if c.floats is None and c.holds == "numbers" and c.mark}
        return marks.pop() if len(marks) == 1 else None

    def dates(self, column: Column, usual_format: str | None = None) -> Dates:
        """A datetime64 for each row, NaT where missing. A cell that is no date is missing, and is noted."""
        name = f"{self.origin}, column {column.name!r}"
        values, spelling, offsets = parse_dates(column.distinct, self.date_format, usual_format, name)
        if self.date_format and np.isnat(values).all():
            raise ValueError(
                f"{name}: {column.cell(0)!r} does not fit {option('date_format', self.date_format)}"
            )
        self._note_strays(column, np.isnat(values)[column.codes], f"date of the form {spelling}")
        return Dates(values[column.codes], spelling, offsets[column.codes])

    def _note_strays(self, column: Column, unread: np.ndarray, kind: str) -> None:
        """Notes the ``unread`` rows that are not plainly missing, or raises if they outnumber the others."""
        if not unread.any():
            return
        strays = np.flatnonzero(unread & column.has_value())
        if not len(strays):
            return
        first = f"{column.cell(strays[0])[:40]!r} on {self.place(strays[0])}"
        if len(np.unique(column.codes[strays])) > len(np.unique(column.codes[~unread])):
            raise ValueError(f"{self.origin}: column {column.name!r} has {first}, where a {kind} should be")
        more = f", and {counted(len(strays) - 1, 'other cell')}" if len(strays) > 1 else ""
        self.note(f"column {column.name!r}: {first} is not a {kind} and is taken as missing{more}")


def as_table(data: Any) -> Table:
    """Makes a table of Python data.

    Each level of a pandas index becomes a column, unless the index only numbers the rows.

    Args:
        data: A dict of columns, a DataFrame or Series, a matrix ``(rows, columns)``, a vector ``(rows,)``,
            or a ``Table``, which is returned as it is.

    Returns:
        The table. Columns without a name are ``column 1``, ``column 2``, ...

    Raises:
        ValueError: If the data are empty, or the columns differ in length or share a name.

    Examples:
        >>> from loopgrad.readers import as_table
        >>> as_table(np.zeros((5, 2))).names
        ['column 1', 'column 2']
    """
    if isinstance(data, Table):
        return data
    # Frames are known by their attributes, so that pandas need not be imported and other libraries' pass too.
    has_names = isinstance(data, Mapping) or hasattr(data, "columns")
    is_pandas = hasattr(data, "iloc")
    if has_names:
        pairs = (
            list(data.items()) if hasattr(data, "items") else [(name, data[name]) for name in data.columns]
        )
    elif is_pandas:
        pairs = [(unnamed(0) if data.name is None else data.name, data)]
    else:
        matrix = data if isinstance(data, np.ndarray) else np.array(data, object)
        if matrix.ndim not in (1, 2):
            raise ValueError(f"a table is a matrix (rows, columns), but this has the shape {matrix.shape}")
        pairs = [(unnamed(j), values) for j, values in enumerate(np.atleast_2d(matrix.T))]

    index = _index_columns(data.index, taken={name for name, _ in pairs}) if is_pandas else []
    columns = index + [as_column(str(name), values) for name, values in pairs]
    if not pairs or not len(columns[0]):
        raise ValueError("the table is empty")
    if len({len(column) for column in columns}) > 1:
        raise ValueError(f"the columns differ in length: { {c.name: len(c) for c in columns} }")
    if twice := [name for name, count in Counter(c.name for c in columns).items() if count > 1]:
        raise ValueError(f"more than one column is called {listed(twice)}")
    return Table(columns, has_header=has_names, indexed=len(index))


def _index_columns(index: "pd.Index", taken: set[object]) -> list[Column]:
    """A column for each level of a pandas index, but for row numbers and for names that are ``taken``."""
    columns = []
    is_lone = index.nlevels == 1
    for i, name in enumerate(index.names):
        level = index.get_level_values(i)
        is_row_number = (
            is_lone and name is None and level.dtype.kind in "iu" and not _are_falling_years(level)
        )
        if is_row_number or name in taken:
            continue
        default_name = "index" if is_lone else f"level_{i}"
        is_duration = level.dtype.kind == "m"
        columns.append(as_column(str(name or default_name), level.total_seconds() if is_duration else level))
    return columns


def _are_falling_years(index: "pd.Index") -> bool:
    """Whether an index has the newest year first, so that taking it for row numbers would reverse time."""
    return bool(len(index) > 6 and (np.diff(index) == -1).all() and 1500 < index[-1] < index[0] < 2100)


def as_column(name: str, values: Any) -> Column:
    """Makes a column of a list, an array, or a pandas Series or Index. None and NaN become blanks."""
    dtype = getattr(values, "dtype", None)
    if str(dtype).startswith("period"):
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
    # Only NaN and NaT differ from themselves.
    cells = ("" if value is None or value != value else str(value) for value in array)
    column = Column(name, (unicodedata.normalize("NFC", cell).strip() for cell in cells))
    column.zone = getattr(dtype, "tz", None)
    return column


def counted(count: int | np.integer, noun: str) -> str:
    """A count with its noun, for a message: ``1 row``, ``1,200 rows``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Sequence[object], most: int = 6) -> str:
    """The first ``most`` items, for a message: ``a, b and 3 more``. A long item is cut short."""
    texts = [str(item) for item in items[:most]]
    shown = ", ".join(text if len(text) <= 44 else text[:40] + "..." for text in texts)
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def _factorize(cells: Iterable[str]) -> tuple[list[str], np.ndarray]:
    """The distinct cells, and each cell's index among them."""
    seen: dict[str, int] = {}
    codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in cells), np.int32)
    return list(seen), codes
