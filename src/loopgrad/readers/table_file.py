"""``read_table``: from a file of delimited text, a workbook or Parquet to a ``Table``.

Text and workbooks are first turned into records, each the cells of one line. ``header`` says which of those
are the names and which the data. What remains here is to note the others, and to cut the data into columns.
"""

import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.cleaning import FLAG
from loopgrad.readers.header import SAMPLED_COLUMNS, SAMPLED_ROWS, HeaderFinder, Top
from loopgrad.readers.numbers import is_no_number
from loopgrad.readers.records import ALIGNED, ONE_COLUMN, SEPARATORS, Record, find_separator, split
from loopgrad.readers.table import (
    Column,
    StatedHeader,
    Table,
    as_table,
    counted,
    kind_of,
    listed,
    name_key,
    unnamed,
)
from loopgrad.readers.text import format_of, read_text
from loopgrad.runtime.activity import tracked
from loopgrad.runtime.extras import require

MOST_COLUMNS = 100_000
LONGEST_CELL = 250_000
_MOST_NOTES = 5  # on lines that are left out for one reason
_REMEMBERED_CELLS = 50  # of a stated header
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_UNREAD = {".tsf": "a Monash .tsf archive", ".arff": "a Weka ARFF file", ".json": "JSON", ".ts": "a .ts file"}


@dataclass
class _Sheet:
    """A file's records that are not blank, from the stated header on if there is one."""

    records: list[Record]
    width: int
    """The usual number of cells in a record."""
    header_line: int | None
    notes: list[str]
    separator: str | None = None
    lines: Sequence[str] = ()
    """The text's lines, as they were before splitting."""


def read_table(
    path: str | Path,
    encoding: str | None = None,
    date_format: str | None = None,
    *,
    header: bool | None = None,
    header_line: int | None = None,
    decimal: str | None = None,
    wide: bool = False,
    expected: Sequence[str] = (),
    expected_header: StatedHeader | None = None,
) -> Table:
    """Reads a table from delimited text, a workbook or Parquet.

    Each line with anything on it becomes a row, a note or an error.

    Args:
        path: The file. Text may be compressed, as ``.gz``, ``.bz2``, ``.xz`` or ``.zip``.
        encoding: The text's encoding, if not UTF-8.
        date_format: How dates are written, in the codes of ``strptime`` and with ``%q`` for a quarter. By
            default it is found from the dates.
        header: Whether the columns have names. By default this is found from the first rows.
        header_line: The line, or the workbook's row, that names the columns, from 1. The lines above it and
            rows of metadata under it are left out, with a note. With ``header=False`` that line is left out
            too, and the columns are numbered.
        decimal: The decimal mark, ``"."`` or ``","``. By default it is found from the numbers.
        wide: Whether rows may differ in length, as they do when each row is a series.
        expected: The names of the columns that a model was trained on, which help to find the header.
        expected_header: The ``stated_header`` of the table that a model was trained on. The line that has
            the same names stands in for ``header_line``.

    Returns:
        The table. Its ``notes`` list the lines that were left out.

    Raises:
        ValueError: If the file is no table, or cannot be read safely without an option, which the message
            names.

    Examples:
        >>> from pathlib import Path
        >>> from loopgrad.readers import read_table
        >>> _ = Path("a.csv").write_text("Site,Roof\\nyear,kwh\\nUnit,1000\\n2023,5.5\\n2024,6\\n")
        >>> table = read_table("a.csv", header_line=2)
        >>> table.names, table.numbers(table.column("kwh")).tolist()
        (['year', 'kwh'], [5.5, 6.0])
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"{option('decimal')} is . or , but {decimal!r} was given")
    if header_line is not None and (not isinstance(header_line, int | np.integer) or header_line < 1):
        raise ValueError(
            f"{option('header_line')} is the number of a line, counted from 1, not {header_line!r}"
        )
    kind = format_of(path)
    if kind in _UNREAD:
        raise ValueError(f"{path} is {_UNREAD[kind]}, which is not read as a table; convert it to CSV")
    if kind in (".parquet", ".pq"):
        if header_line is not None:
            raise ValueError(
                f"{path} is Parquet, which names its own columns; leave {option('header_line')} out"
            )
        table = as_table(_read_with_pandas("read_parquet", path))
        return replace(table, origin=str(path), date_format=date_format)

    # What the user says of this file overrules what the model remembers.
    remembered = expected_header if header_line is None and header is None else None
    if kind in _WORKBOOKS:
        sheet = _read_workbook(path, header_line, remembered)
    else:
        lines = io.StringIO(read_text(path, encoding)).readlines() or [""]
        header_line = _find_in_text(lines, remembered) if remembered else header_line
        sheet = _split_text(path, lines, header_line, header, decimal, wide, expected)
    if remembered and sheet.header_line:
        header = remembered["names_columns"]
    _check_records(path, sheet)

    width = max(len(record.cells) for record in sheet.records) if wide else sheet.width
    finder = HeaderFinder(str(path), sheet.records, width, wide)
    stated = None
    if sheet.header_line is None:
        top = finder.find(header, expected)
    else:
        top = Top(None if header is False else 0, finder.first_data_row(0, is_stated=True))
        cells = sheet.records[0].cells[:_REMEMBERED_CELLS]
        stated = StatedHeader(line=int(sheet.header_line), cells=cells, names_columns=header is not False)
    names = [] if top.header is None else sheet.records[top.header].cells
    rows = _data_rows(sheet, finder, top)
    if not rows:
        raise ValueError(f"{path} has a header but no rows of data")

    if sheet.separator == ALIGNED and names[:1] == ["#"] and len(names) == width + 1:
        names = names[1:]  # The header is written as a comment.
    if not wide:
        rows, width = _without_remarks(rows, names, width, sheet.notes)
        rows = _with_omitted_blanks(rows, names, width)
        if _has_row_names(sheet, rows, names, width):
            names = ["", *names]
    if sheet.separator == "," and not (names or decimal or expected) and _ends_in_cents(rows):
        raise ValueError(
            f"{path}: put numbers with decimal commas in quotes, or pass {option('decimal', '.')} if it has "
            "none"
        )
    return Table(
        _cut_into_columns(path, rows, names, len(names) if len(names) == width - 1 else width, wide),
        lines=np.array([row.line for row in rows]),
        origin=str(path),
        has_header=top.header is not None,
        separator=sheet.separator,
        decimal=decimal,
        date_format=date_format,
        notes=sheet.notes,
        stated_header=stated,
    )


def _read_with_pandas(reader: str, path: str | Path, **options: object) -> Any:
    """Calls ``pandas.<reader>`` on the file, and turns any failure into a ``ValueError``."""
    pandas = require("pandas", "data")
    with open(path, "rb") as file:
        if not file.peek(1):
            raise ValueError(f"{path} is empty")
        try:
            return getattr(pandas, reader)(file, **options)
        except Exception as error:  # Each of its engines has errors of its own.
            raise ValueError(f"{path} cannot be read as {format_of(path)}: {error}") from None


def _read_workbook(path: str | Path, header_line: int | None, remembered: StatedHeader | None) -> _Sheet:
    """The records of a workbook's largest sheet.

    ``remembered`` is the ``--header-line`` that a model stored in training, which is found again by its
    cells.
    """
    sheets = _read_with_pandas(
        "read_excel", path, sheet_name=None, header=None, dtype=object, na_filter=False
    )
    name = max(sheets, key=lambda name: sheets[name].size)
    notes = [f"the largest sheet is read, {name!r}"] if len(sheets) > 1 else []
    rows = [[str(cell).strip() for cell in row] for row in sheets[name].values]
    records = [Record(number, cells) for number, cells in enumerate(rows, 1) if any(cells)]
    if remembered:
        header_line = _find_remembered(records[:SAMPLED_ROWS], remembered)
    records = [record for record in records if record.line >= (header_line or 1)]
    return _Sheet(records, sheets[name].shape[1], header_line, notes)


def _split_text(
    path: str | Path,
    lines: list[str],
    header_line: int | None,
    header: bool | None,
    decimal: str | None,
    wide: bool,
    expected: Sequence[str],
) -> _Sheet:
    """The records of delimited text. The arguments are those of ``read_table``."""
    # The lines above a stated header are not even split, so nothing in them can mislead.
    skipped = (header_line or 1) - 1
    rest = lines[skipped:] or [""]
    separator, width = find_separator(rest, wide)
    if _is_one_column(path, rest, separator, expected, decimal, bool(header or header_line)):
        separator, width = ONE_COLUMN, 1
    records = []
    for number, cells in tracked(split(rest, separator, width), f"Reading {path}", len(rest)):
        # In a table of one column, "" stands for a missing value, where a blank line stands for nothing.
        if any(cells) or (width == 1 and '"' in rest[number - 1]):
            records.append(Record(skipped + number, cells))
    return _Sheet(records, width, header_line, [], separator, lines)


def _find_in_text(lines: list[str], remembered: StatedHeader) -> int | None:
    """The number of the line that has the header which the user named in training, or None.

    The model has ``remembered`` its names. Every separator is tried, since this file's is not known yet.
    """
    numbers = range(1, min(len(lines), remembered["line"] + SAMPLED_ROWS) + 1)
    # Quotes need no care here, since names are compared without their punctuation.
    records = [
        Record(number, lines[number - 1].split(separator, SAMPLED_COLUMNS)[:SAMPLED_COLUMNS])
        for number in numbers
        for separator in (*SEPARATORS, None, ONE_COLUMN)
    ]
    return _find_remembered(records, remembered)


def _find_remembered(records: list[Record], remembered: StatedHeader) -> int | None:
    """The line with the most of the remembered names, if that is over half of them; the same line on a tie.

    The line's number alone is not enough: the next export often has a longer preamble, or none.
    """
    keys = {name_key(cell) for cell in remembered["cells"] if cell}
    best_line, most = None, len(keys) // 2
    for line, cells in sorted(records, key=lambda record: record.line != remembered["line"]):
        matches = len(keys.intersection(map(name_key, cells[:SAMPLED_COLUMNS])))
        if matches > most:
            best_line, most = line, matches
        if most == len(keys):
            break
    return best_line


def _check_records(path: str | Path, sheet: _Sheet) -> None:
    """Refuses a file that is empty, has nothing on its stated header line, or is past the limits."""
    if sheet.header_line and (not sheet.records or sheet.records[0].line != sheet.header_line):
        following = (
            f"the next one with text is {sheet.records[0].line}" if sheet.records else "so is the rest"
        )
        raise ValueError(
            f"{path}: {option('header_line')} is {sheet.header_line}, but that line is empty; {following}"
        )
    if not sheet.records:
        raise ValueError(f"{path} is empty")
    for line, cells in sheet.records:
        if len(cells) > MOST_COLUMNS or max(map(len, cells)) > LONGEST_CELL:
            raise ValueError(
                f"{path}, line {line} is past the limit of {MOST_COLUMNS:,} columns, or of "
                f"{LONGEST_CELL:,} characters in a cell; look for a quotation mark that is never closed"
            )


def _data_rows(sheet: _Sheet, finder: HeaderFinder, top: Top) -> list[Record]:
    """The records that are data. The others, but for the header, get a note in ``sheet.notes``."""
    records, rows = sheet.records, sheet.records[top.data :]
    if sheet.header_line and sheet.header_line > 1:
        sheet.notes.append(f"left out above the header: {counted(sheet.header_line - 1, 'line')}")
    left_out = {"a title": records[: top.data if top.header is None else top.header]}
    if top.header is not None:
        under_header = records[top.header + 1 : top.data]
        left_out["a row of units" if len(under_header) == 1 else "metadata"] = under_header
    while len(rows) > 1 and (reason := finder.footer(rows)):
        left_out.setdefault(reason, []).insert(0, rows.pop())
    if top.header is not None and finder.width > 1:  # Files that were joined repeat their header.
        names = records[top.header].cells
        left_out["the header again"] = [row for row in rows if row.cells == names]
        rows = [row for row in rows if row.cells != names]

    for reason, some in left_out.items():
        for line, cells in some[:_MOST_NOTES]:
            sheet.notes.append(f"line {line} is left out as {reason}: {' '.join(cells).strip()[:60]!r}")
        if len(some) > _MOST_NOTES:
            sheet.notes.append(f"so are {counted(len(some) - _MOST_NOTES, 'more line')}")
    return rows


def _without_remarks(
    rows: list[Record], names: list[str], width: int, notes: list[str]
) -> tuple[list[Record], int]:
    """Drops words such as ``Provisional`` that follow the last column in some rows. Gives rows and width.

    Extra cells can also come from an unquoted separator, which shifts the rest of the row. So they are
    dropped only if they begin with a word, and a value stands where the last column should.
    """
    count = len(names) or min(len(row.cells) for row in rows)
    longer = [row for row in rows if any(row.cells[count:])]
    exact = [row for row in rows if len(row.cells) == count]
    if not longer or not exact:
        return rows, width

    def ends_in_value(row: Record) -> bool:
        return kind_of(FLAG.sub("", row.cells[count - 1])) != "words"

    def has_remark(row: Record) -> bool:
        remark = next(filter(None, row.cells[count:]))
        return ends_in_value(row) and kind_of(remark) == "words"

    sample = exact[:100]
    if 2 * sum(map(ends_in_value, sample)) <= len(sample) or not all(map(has_remark, longer)):
        return rows, width
    remark = " ".join(longer[0].cells[count:]).strip()[:40]
    notes.append(
        f"a remark after the last column is left out in {counted(len(longer), 'row')}, "
        f"such as {remark!r} on line {longer[0].line}"
    )
    return [Record(row.line, row.cells[:count]) for row in rows], count


def _with_omitted_blanks(rows: list[Record], names: list[str], width: int) -> list[Record]:
    """Fills out short rows, where the last columns hold only remarks and most rows end before them."""
    if len(names) <= width or any(len(row.cells) < width for row in rows):
        return rows
    remarks = {cell for row in rows for cell in row.cells[width:] if cell}
    if not remarks or any(kind_of(remark) != "words" for remark in remarks):
        return rows
    return [Record(line, cells + [""] * (len(names) - len(cells))) for line, cells in rows]


def _has_row_names(sheet: _Sheet, rows: list[Record], names: list[str], width: int) -> bool:
    """Whether the header is one name short because the first column has row names, as R writes them."""
    is_one_short = len(names) == width - 1 and any(any(row.cells[width - 1 :]) for row in rows)
    if not is_one_short or len({row.cells[0] for row in rows}) < len(rows):
        return False
    # An unquoted decimal comma adds a field too. R quotes its row names, and writes decimal points.
    return sheet.separator != "," or bool(re.match(r'"|.*\d\.\d', sheet.lines[rows[-1].line - 1][:10_000]))


def _ends_in_cents(rows: list[Record]) -> bool:
    """Whether every row ends in a whole number and two digits, as an unquoted ``100,05`` would.

    The digits must include a leading zero, and go past 60, which minutes and seconds do not.
    """
    sample = rows[:SAMPLED_ROWS]
    if not all(row.cells[-2:][0].lstrip("-").isdecimal() for row in sample):
        return False
    ends = [row.cells[-1] for row in sample]
    return all(re.fullmatch(r"\d\d", end) for end in ends) and min(ends) < "10" and max(ends) > "60"


def _is_one_column(
    path: str | Path,
    lines: list[str],
    separator: str,
    expected: Sequence[str],
    decimal: str | None,
    has_header: bool,
) -> bool:
    """Whether the separators are inside the cells of a lone column: decimal commas, or a text's own."""
    first, *rest = [line.strip() for line in lines[:SAMPLED_ROWS] if line.strip()] or [""]
    keys = set(map(name_key, expected))
    if first in expected or (separator not in first and name_key(first) in keys):
        # The first line is one of the model's names. It is only a title if a fuller header follows.
        return not any(len(keys & set(map(name_key, line.split(separator)))) > 1 for line in rest[:20])

    # What remains is a file whose lines all look like 100,59.
    pairs = [re.fullmatch(r"(-?\d+)(?:,(\d+))?", line) for line in [first, *rest] if not is_no_number(line)]
    has_several_names = bool(pairs) and not pairs[0] and "," in first
    if separator != "," or not all(pairs[1:]) or has_several_names:
        return False
    if "," not in first:
        return True
    if decimal or has_header or expected:
        return decimal == "," or len(expected) == 1
    is_counter = len({int(b[1]) - int(a[1]) for a, b in pairwise(pairs) if a and b}) <= 1
    is_label = not any(pair and int(pair[2] or 0) > 4 for pair in pairs)
    if not is_counter and not is_label:
        raise ValueError(
            f"{path}: {first!r} may be one number or two; pass {option('decimal', ',')} for one column, or "
            f"{option('decimal', '.')} for two"
        )
    return False


def _cut_into_columns(
    path: str | Path, rows: list[Record], names: list[str], width: int, wide: bool
) -> list[Column]:
    """The columns, without those that have neither a name nor a value. A repeated name becomes ``a (2)``."""
    cells = list(zip_longest(*(row.cells for row in rows), fillvalue=""))
    names = [" ".join(name.split()) for name in names]
    is_used = [bool(name) or any(column) for name, column in zip_longest(names, cells, fillvalue="")]
    used = [j for j, in_use in enumerate(is_used) if in_use and (wide or j < max(width, len(names)))]
    count = max(used, default=0) + 1
    if not wide:
        for row in rows:
            if len(row.cells) < count or any(row.cells[count:]):
                raise ValueError(
                    f"{path}, line {row.line} has {counted(len(row.cells), 'field')} where the table has "
                    f"{count}: {listed(row.cells, 8)}. Look for a lost separator, or for a text or 1,5 "
                    "without quotes. If the table begins on another line, give its header with "
                    f"{option('header_line')}"
                )

    columns, times_used = [], Counter[str]()
    for j, (name, column) in enumerate(zip_longest(names[:count], cells[:count], fillvalue="")):
        name = name or unnamed(j)
        times_used[name] += 1
        if times_used[name] > 1:
            name = f"{name} ({times_used[name]})"
        if is_used[j] or not names:
            columns.append(Column(name, column or [""] * len(rows)))
    return columns
