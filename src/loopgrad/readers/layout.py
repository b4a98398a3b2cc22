"""Reads a table from a file: tells the header from the titles above it, and the data from what follows."""

import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from loopgrad.readers.dates import is_date, time_of_day
from loopgrad.readers.numbers import is_no_number, is_number
from loopgrad.readers.records import ONE_COLUMN, Record, find_separator, split
from loopgrad.readers.table import Column, Table, counted, listed, name_key, unnamed
from loopgrad.readers.text import read_text

SAMPLE = 1000  # rows that show what each column holds
_TOTAL = re.compile(r"(grand )?totals?|sum|summe|gesamt|average|mean|합계|총계|合計|合计|总计", re.IGNORECASE)


def read_table(
    path: str | Path,
    encoding: str | None = None,
    date_format: str | None = None,
    *,
    header: bool | None = None,
    decimal: str | None = None,
    expected: Sequence[str] = (),
) -> Table:
    """Reads delimited text. Each line with anything on it becomes a row, a note or an error.

    ``expected`` holds the column names that a model was trained on, which help to find the header.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"--decimal is . or , but {decimal!r} was given")
    lines = io.StringIO(read_text(path, encoding)).readlines()
    if not any(line.strip() for line in lines):
        raise ValueError(f"{path} is empty")
    if "\0" in lines[0].rstrip("\0\n")[:4]:
        raise ValueError(f"{path} is not plain text; if it is UTF-16, pass --encoding utf-16-le or utf-16-be")
    separator, width = find_separator(lines)
    if _is_one_column(lines, separator, expected, decimal):
        separator, width = ONE_COLUMN, 1
    # In a table of one column, "" stands for a missing value, where a blank line stands for nothing.
    records = [
        r for r in split(lines, separator, width) if any(r.cells) or (width == 1 and '"' in lines[r.line - 1])
    ]
    if not records:
        raise ValueError(f"{path} has only empty rows")
    notes: list[str] = []

    def passed_over(record: Record, what: str) -> None:
        notes.append(f"line {record.line} is left out as {what}: {lines[record.line - 1].strip()[:60]!r}")

    top = _Top(records, width, expected)
    head, start = top.find(header)
    for record in records[: start if head is None else head][:5]:
        passed_over(record, "a title")
    if (above := start if head is None else head) > 5:
        notes.append(f"so are the next {counted(above - 5, 'line')}")
    names = [] if head is None else records[head].cells
    for record in [] if head is None else records[head + 1 : start]:
        passed_over(record, "a row of units")
    rows = records[start:]
    while len(rows) > 1 and (what := _footer(rows, width)):
        passed_over(rows.pop(), what)
    if repeats := [row for row in rows if row.cells == names and width > 1]:
        rows = [row for row in rows if row.cells != names]
        notes.append(f"the header is repeated, and left out, on line {listed([r.line for r in repeats])}")
    if not rows:
        raise ValueError(f"{path} has a header but no rows of data")

    if len(names) == width - 1 and any(any(row.cells[width - 1 :]) for row in rows):
        names = ["", *names]  # R writes no name above its row names
    columns = _columns(path, rows, names, width)
    numbers = np.array([row.line for row in rows])
    return Table(columns, numbers, str(path), head is not None, separator, decimal, date_format, notes)


class _Top:
    """The first records, judged against what the columns hold further down."""

    def __init__(self, records: list[Record], width: int, expected: Sequence[str]) -> None:
        self.rows = [record.cells for record in records[:SAMPLE]]
        self.width = width
        self.expected = {name_key(name) for name in expected}
        full = [row for row in self.rows if self.fits(row)]
        self.counts = [Counter(row[j] for row in full if j < len(row)) for j in range(width)]
        lower = [row for row in full[len(full) // 2 :][-40:] if row != full[0]] or full
        present = [
            [row[j] for row in lower if j < len(row) and not is_no_number(row[j])] for j in range(width)
        ]
        self.valued = [j for j, cells in enumerate(present) if 2 * sum(map(_is_value, cells)) > len(cells)]
        self.repeating = [j for j, counts in enumerate(self.counts) if 2 * len(counts) <= len(full) + 1]

    def fits(self, row: list[str]) -> bool:
        return len(row) >= self.width - 1 + (self.width <= 2) and not any(row[self.width :])

    def find(self, header: bool | None) -> tuple[int | None, int]:
        """The indices of the header, if there is one, and of the first row of data."""
        wide = [i for i, row in enumerate(self.rows) if self.fits(row) or len(row) > self.width]
        first = next((i for i in wide if not self.is_title(i)), 0)
        if header is not None:
            return (first, first + 1) if header else (None, first)
        for i in wide[:100]:
            known = sum(name_key(cell) in self.expected for cell in self.rows[i] if cell)
            if 2 * known > min(len(self.expected), _filled(self.rows[i])) > 0:
                return i, self.after_units(i)
        if (
            self.expected
            and all(re.fullmatch(r"column\d+", name) for name in self.expected)
            and not self.valued
        ):
            return None, first
        if self.is_numbered(first):
            return first, first + 1
        data = next((i for i in wide if i >= first and self.is_data(self.rows[i])), len(self.rows))
        candidates = [i for i in wide if first <= i < data and self.has_names(self.rows[i])]
        if not self.valued:
            candidates = candidates[:2]
        if not candidates:
            return None, first
        head = max(candidates, key=lambda i: (len(self.rows[i]) <= self.width, _filled(self.rows[i])))
        return head, self.after_units(head)

    def is_title(self, i: int) -> bool:
        row = self.rows[i]
        if row[0].startswith(("# ", "sep=", "```")) and _filled(row) != self.width:
            return True
        if i + 1 == len(self.rows) or (len(row) <= self.width and self.counts[0][row[0]] > 1):
            return False
        return self.width > 1 and _filled(row) == 1 and bool(row[0]) and not _is_value(row[0])

    def is_data(self, row: list[str]) -> bool:
        if not self.fits(row):
            return False
        if self.valued:
            cells = [row[j] for j in self.valued if j < len(row) and not is_no_number(row[j])]
            return 2 * sum(map(_is_value, cells)) >= max(len(cells), 1)
        kinds = [(j, cell) for j, cell in enumerate(row) if j in self.repeating]
        if any(cell and self.counts[j][cell] > 1 for j, cell in kinds):
            return True
        # A sentence beside a label is data too; in a questionnaire's header, every name is a sentence.
        return any(map(_is_sentence, row)) and not any(_is_sentence(cell) for _, cell in kinds)

    def has_names(self, row: list[str]) -> bool:
        cells = [row[j] for j in self.valued if j < len(row)]
        return not self.valued or any(not _is_value(cell) and not is_no_number(cell) for cell in cells)

    def is_numbered(self, i: int) -> bool:
        """Whether the columns are named by a run of numbers, as in ``0,1,2`` or ``city,2021,2022,2023``."""

        def run(row: list[str]) -> bool:
            values = [int(cell) for cell in row if cell.isdecimal() and len(cell) < 9]
            steady = len(values) >= 3 and all(b == a + 1 for a, b in pairwise(values))
            return steady and sum(map(_is_value, row)) == len(values)

        row, below = self.rows[i], self.rows[i + 1 :]
        named = (
            row[0] == "0"
            or self.has_names(row)
            or len(row) > 5
            or bool(re.fullmatch(r"(19|20)\d\d", row[-1]))
        )
        return run(row) and named and bool(below) and not any(map(run, below[:50]))

    def after_units(self, head: int) -> int:
        if head + 1 >= len(self.rows) or not self.valued:
            return head + 1
        row = self.rows[head + 1]
        words = [cell for j, cell in enumerate(row) if j not in self.valued and cell not in ("", "-")]
        if any(word[0] not in "([" for word in words) or any(map(_is_value, row)):
            return head + 1
        return head + 2 if any(cell == "-" or not is_no_number(cell) for cell in row) else head + 1


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_date(cell) or time_of_day(cell) is not None


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > 4 or len(cell) > 60


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _is_one_column(lines: list[str], separator: str, expected: Sequence[str], decimal: str | None) -> bool:
    """Whether the separators are inside the cells of a lone column: decimal commas, or a text's own."""
    first, *rest = [line.strip() for line in lines[:SAMPLE] if line.strip()]
    is_name = first in expected or (separator not in first and name_key(first) in map(name_key, expected))
    if is_name and not any(_names_two(line, separator, expected) for line in rest[:20]):
        return True
    decimals = all(re.fullmatch(r"-?\d+(,\d+)?", line) or is_no_number(line) for line in rest)
    return separator == "," and decimals and ("," not in first or decimal == "," or len(expected) == 1)


def _names_two(line: str, separator: str, expected: Sequence[str]) -> bool:
    """Whether this is a header, so that a lone name above it was a title."""
    return len({name_key(cell) for cell in line.split(separator)} & set(map(name_key, expected))) > 1


def _footer(rows: list[Record], width: int) -> str | None:
    cells = rows[-1].cells
    j, first = next(((j, cell) for j, cell in enumerate(cells) if cell), (0, ""))
    if _is_value(first) or any(row.cells[j : j + 1] == [first] for row in rows[-SAMPLE:-1]):
        return None
    if _TOTAL.fullmatch(first.rstrip(":")) and all(is_number(c) or is_no_number(c) for c in cells[j + 1 :]):
        return "a row of totals" if _filled(cells) > 1 else None
    among_values = any(_is_value(row.cells[0]) for row in rows[-20:-1])
    if width > 1 and _filled(cells) == 1 and j == 0 and (len(cells) < width or among_values):
        return "a footnote"
    return None


def _columns(path: str | Path, rows: list[Record], names: list[str], width: int) -> list[Column]:
    named = max((j + 1 for j, name in enumerate(names) if name), default=0)
    used = max(
        named, max((j + 1 for j in range(width) if any(any(r.cells[j : j + 1]) for r in rows)), default=1)
    )
    for row in rows:
        if len(row.cells) < used or any(row.cells[used:]):
            raise ValueError(
                f"{path}, line {row.line} has {counted(len(row.cells), 'field')} where the table has {used}: "
                f"{listed(row.cells, 8)}. Look for a lost separator, or a text that needs quotes"
            )
    columns, taken = [], Counter[str]()
    for j in range(used):
        name = " ".join(names[j].split()) if j < len(names) else ""
        column = Column(name or unnamed(j), (row.cells[j] for row in rows))
        taken[column.name] += 1
        if taken[column.name] > 1:
            column.name += f" ({taken[column.name]})"
        if name or column.distinct != [""] or not names:
            columns.append(column)
    return columns
