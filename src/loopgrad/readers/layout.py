"""Reads a table from a file: delimited text, a workbook or Parquet."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from loopgrad.readers.header import SAMPLE, Margins
from loopgrad.readers.numbers import is_no_number
from loopgrad.readers.records import ONE_COLUMN, Record, find_separator, split
from loopgrad.readers.table import Column, Table, as_table, counted, listed, name_key, unnamed
from loopgrad.readers.text import format_of, read_text
from loopgrad.runtime.activity import tracked
from loopgrad.runtime.extras import require

MOST_COLUMNS = 100_000
LONGEST_CELL = 250_000
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_UNREAD = {".tsf": "a Monash .tsf archive", ".arff": "a Weka ARFF file", ".json": "JSON", ".ts": "a .ts file"}


def read_table(
    path: str | Path,
    encoding: str | None = None,
    date_format: str | None = None,
    *,
    header: bool | None = None,
    decimal: str | None = None,
    wide: bool = False,
    expected: Sequence[str] = (),
) -> Table:
    """Reads a table. Each line with anything on it becomes a row, a note or an error.

    With ``wide``, rows may differ in length. ``expected`` holds the column names that a model was trained
    on, which help to find the header.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal is . or , but {decimal!r} was given")
    kind, notes = format_of(path), []
    if kind in _UNREAD:
        raise ValueError(f"{path} is {_UNREAD[kind]}, which is not read as a table; convert it to CSV")
    if kind in (".parquet", ".pq"):
        return replace(as_table(_by_pandas("read_parquet", path)), origin=str(path), date_format=date_format)
    if kind in _WORKBOOKS:
        sheets = _by_pandas("read_excel", path, sheet_name=None, header=None, dtype=object, na_filter=False)
        name = max(sheets, key=lambda name: sheets[name].size)
        notes += [f"the largest sheet is read, {name!r}"] if len(sheets) > 1 else []
        records = [Record(i, [str(c).strip() for c in row]) for i, row in enumerate(sheets[name].values, 1)]
        records, separator, width = [r for r in records if any(r.cells)], None, sheets[name].shape[1]
    else:
        lines = io.StringIO(read_text(path, encoding)).readlines() or [""]
        separator, width = find_separator(lines, wide)
        if _is_one_column(path, lines, separator, expected, decimal, header):
            separator, width = ONE_COLUMN, 1
        # In a table of one column, "" stands for a missing value, where a blank line stands for nothing.
        found = tracked(split(lines, separator, width), f"Reading {path}", len(lines))
        records = [r for r in found if any(r.cells) or (width == 1 and '"' in lines[r.line - 1])]
    if not records:
        raise ValueError(f"{path} is empty")
    for line, cells in records:
        if len(cells) > MOST_COLUMNS or max(map(len, cells)) > LONGEST_CELL:
            raise ValueError(
                f"{path}, line {line} is past the limit of {MOST_COLUMNS:,} columns, or of "
                f"{LONGEST_CELL:,} characters in a cell; look for a quotation mark that is never closed"
            )

    width = max(len(record.cells) for record in records) if wide else width
    margins = Margins(records, width, wide)
    head, start = margins.header(header, expected)
    names, rows = [] if head is None else records[head].cells, records[start:]
    left_out = {"a title": records[: start if head is None else head]}
    left_out["a row of units"] = [] if head is None else records[head + 1 : start]
    while len(rows) > 1 and (what := margins.footer(rows)):
        left_out.setdefault(what, []).insert(0, rows.pop())
    left_out["the header again"] = [row for row in rows if row.cells == names and width > 1]
    rows = [row for row in rows if row.cells != names or width == 1]
    for what, some in left_out.items():
        notes += [
            f"line {r.line} is left out as {what}: {' '.join(r.cells).strip()[:60]!r}" for r in some[:5]
        ]
        notes += [f"so are {counted(len(some) - 5, 'more line')}"] if len(some) > 5 else []
    if not rows:
        raise ValueError(f"{path} has a header but no rows of data")

    # R writes no name above its row names, which differ. An unquoted decimal comma adds a field too.
    is_short = len(names) == width - 1 and any(any(row.cells[width - 1 :]) for row in rows)
    if is_short and not wide and len({row.cells[0] for row in rows}) == len(rows):
        is_split = separator == "," and not re.match(r'"|.*\d\.\d', lines[rows[-1].line - 1][:10_000])
        names = names if is_split else ["", *names]
    ends = [row.cells[-1] for row in rows[:SAMPLE] if row.cells[-2:][0].lstrip("-").isdecimal()]
    is_cents = len(ends) == len(rows[:SAMPLE]) and all(re.fullmatch(r"\d\d", end) for end in ends)
    if (
        separator == ","
        and not (names or decimal or expected)
        and is_cents
        and min(ends) < "10" < "60" < max(ends)
    ):
        raise ValueError(
            f"{path}: put numbers with decimal commas in quotes, or pass --decimal . if it has none"
        )
    columns = _columns(path, rows, names, len(names) if len(names) == width - 1 else width, wide)
    numbers = np.array([row.line for row in rows])
    return Table(columns, numbers, str(path), head is not None, separator, decimal, date_format, notes)


def _by_pandas(reader: str, path: str | Path, **options: Any) -> Any:
    pandas = require("pandas", "data")
    with open(path, "rb") as file:
        try:
            return getattr(pandas, reader)(file, **options)
        except Exception as error:  # Each of its engines has errors of its own.
            raise ValueError(f"{path} cannot be read as {format_of(path)}: {error}") from None


def _is_one_column(
    path: Any, lines: list[str], separator: str, expected: Sequence[str], decimal: Any, header: Any
) -> bool:
    """Whether the separators are inside the cells of a lone column: decimal commas, or a text's own."""
    first, *rest = [line.strip() for line in lines[:SAMPLE] if line.strip()] or [""]
    keys = set(map(name_key, expected))
    if first in expected or (separator not in first and name_key(first) in keys):
        return not any(len(keys & set(map(name_key, line.split(separator)))) > 1 for line in rest[:20])
    pairs = [re.fullmatch(r"(-?\d+)(?:,(\d+))?", line) for line in [first, *rest] if not is_no_number(line)]
    if separator != "," or not all(pairs[1:]) or (pairs and not pairs[0] and "," in first):
        return False
    if "," not in first or decimal or header or expected:
        return "," not in first or decimal == "," or len(expected) == 1
    steps = {int(b[1]) - int(a[1]) for a, b in pairwise(pairs) if a and b}
    if len(steps) > 1 and any(pair and int(pair[2] or 0) > 4 for pair in pairs):  # no counter, and no label
        raise ValueError(
            f"{path}: {first!r} may be one number or two; pass --decimal , for one column, "
            "or --decimal . for two"
        )
    return False


def _columns(path: str | Path, rows: list[Record], names: list[str], width: int, wide: bool) -> list[Column]:
    cells = list(zip_longest(*(row.cells for row in rows), fillvalue=""))
    names = [" ".join(name.split()) for name in names]
    in_use = [bool(name) or any(column) for name, column in zip_longest(names, cells, fillvalue="")]
    used = max((j + 1 for j, is_used in enumerate(in_use) if is_used and (wide or j < width)), default=1)
    used = max([used, *(j + 1 for j, name in enumerate(names) if name)])
    for row in [] if wide else rows:
        if len(row.cells) < used or any(row.cells[used:]):
            raise ValueError(
                f"{path}, line {row.line} has {counted(len(row.cells), 'field')} where the table has {used}: "
                f"{listed(row.cells, 8)}. Look for a lost separator, or for a text or 1,5 without quotes"
            )
    columns, taken = [], Counter[str]()
    for j, (name, column) in enumerate(zip_longest(names[:used], cells[:used], fillvalue="")):
        name = name or unnamed(j)
        taken[name] += 1
        if in_use[j] or not names:
            columns.append(Column(name + f" ({taken[name]})" * (taken[name] > 1), column or [""] * len(rows)))
    return columns
