"""Tells a table's header from the titles above it, and its data from the lines round them.

``read_table`` hands over a file's records, which may be laid out like this::

    Hilltop station           a title, or a longer preamble
    year  tmax  rain          the header
          degC  mm            rows of units or of other metadata
    2015  15.1  62.9          the data
    Source: the station       a footer

Rows well down the file show what each column holds. A column is *typed* if that is numbers, dates or times
of day, and a cell *fits* if it is of its column's kind. Data fit; names and units do not.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.cleaning import FLAG
from loopgrad.readers.numbers import is_no_number, is_number
from loopgrad.readers.records import Record
from loopgrad.readers.table import kind_of, name_key

SAMPLED_ROWS = 1000
"""The header is looked for among this many records."""
SAMPLED_COLUMNS = 200
_TYPICAL_ROWS = 40  # the last of the sampled rows, which show what each column holds
_MANY_ROWS = 10  # of data, which are too many to pass over as a preamble
_TOTAL = re.compile(
    r"((grand )?totals?|sum|summe|gesamt|average|mean|합계|총계|合計|合计|总计):?", re.IGNORECASE
)
_TIME = re.compile(r"(1[89]|20)\d\d(\d\d){0,2}|[2-5]\d{4}")  # a year, a date, or a spreadsheet's day


class Top(NamedTuple):
    """Where a table begins, as indices of records."""

    header: int | None
    """None if the columns have no names."""
    data: int


class HeaderFinder:
    """Judges a file's first and last records against what the columns hold between them.

    Methods take the index ``i`` of a record. ``width`` is the usual number of cells in a record, and
    ``ragged`` says that rows may differ in length.
    """

    def __init__(self, origin: str, records: list[Record], width: int, ragged: bool) -> None:
        self.origin, self.records, self.width, self.ragged = origin, records, width, ragged
        self.rows = [record.cells for record in records[:SAMPLED_ROWS]]
        fewest_cells = 2 if ragged else width - (width > 2)  # R writes no name above its row names
        # The indices of the rows that are wide enough to be the header or data.
        self.full = [i for i, row in enumerate(self.rows) if len(row) >= fewest_cells] or [0]
        full = [self.rows[i] for i in self.full]
        self.typical = [row for row in full[len(full) // 2 :][-_TYPICAL_ROWS:] if row != full[0]] or full
        # For each column, how often each cell occurs.
        self.counts = [Counter(_column(full, j)) for j in range(min(width, SAMPLED_COLUMNS))]
        self.kinds: dict[int, str] = {}  # of the typed columns, by position
        for j in range(len(self.counts)):
            kinds = Counter(kind for cell in _column(self.typical, j) if (kind := kind_of(cell)))
            for kind, count in kinds.items():
                if kind != "words" and 2 * count > kinds.total():
                    self.kinds[j] = kind

    def find(self, has_header: bool | None, expected: Sequence[str]) -> Top:
        """Finds the header: by the ``expected`` names of a model if they are there, or else by its looks."""
        first = next((i for i in self.full if not self._is_title(i)), 0)
        keys = set(map(name_key, expected))
        # A table of words does not show whether it has a header, so it is taken to be like the model's.
        expects_no_names = keys and all(re.fullmatch(r"column\d+", key) for key in keys)
        if has_header is False or (expects_no_names and not self.kinds):
            return Top(None, first)
        if keys and (header := self._row_with_names(keys)) is not None:
            return Top(header, self.first_data_row(header))

        rows = [i for i in self.full if i >= first]
        candidates = [i for i in self._rows_above_data(rows) if self._has_names(i)]
        self._ask_if_preamble_goes_on()
        if not candidates:
            return Top(first, first + 1) if has_header else Top(None, first)
        header = max(candidates, key=lambda i: self._header_rank(i, first))
        top = Top(header, self.first_data_row(header))
        self._ask_if_unsure(header, top.data)
        return top

    def first_data_row(self, header: int, is_stated: bool = False) -> int:
        """The first record after the header and after the rows of units and metadata under it.

        A row with a label in its first cell, such as ``No. Obs,80,80``, could also be data with one stray.
        It counts as metadata if the user stated the header, or beside a row in which no cell fits.
        """
        end = after_units = header + 1 + self._is_units(header + 1)
        is_proven = is_stated or after_units > header + 1
        for i in range(after_units, len(self.rows)):
            fits, row = self._fits(i), self.rows[i]
            has_value = any(_is_marked_number(row[j]) for j in self.kinds if j < len(row))
            is_all_words = len(fits) > 1 and not any(fits) and not has_value
            is_labelled = 0 in self.kinds and kind_of(row[0]) == "words" and not re.search(r"\d", row[0])
            if is_all_words or is_labelled:
                end = i + 1
                is_proven = is_proven or is_all_words
            elif (any(fits) or has_value) and (0 not in self.kinds or kind_of(row[0])):
                break
        return end if is_proven else after_units

    def footer(self, rows: list[Record]) -> str | None:
        """What the last of ``rows`` is, in words for a note, or None if it is data."""
        cells = rows[-1].cells
        position, label = next(((j, cell) for j, cell in enumerate(cells) if cell), (0, ""))
        if kind_of(label) != "words":
            return None
        if any(row.cells[position : position + 1] == [label] for row in rows[-SAMPLED_ROWS:-1]):
            return None
        rest = Counter(map(kind_of, cells[position + 1 :]))
        if _TOTAL.fullmatch(label) and rest["numbers"] and not rest["words"]:
            return "a row of totals"

        is_short = len(cells) < (2 if self.ragged else self.width)
        most_numbers = 0 if label[:2].isdecimal() else 1  # "2019-11 (p)" and a value are data
        # Between aligned columns, a footnote is split at its spaces.
        is_phrase = bool(re.search("[ :]", label)) or (
            is_short and position in self.kinds and rest["words"] > 0
        )
        is_prose = _count_filled(cells) == 1 or (is_phrase and rest["numbers"] <= most_numbers)
        is_out_of_place = position in self.kinds or is_short
        if position == 0 and is_prose and is_out_of_place and (self.width > 1 or " " in label):
            return "a footnote"
        return None

    def _row_with_names(self, keys: set[str]) -> int | None:
        """The row with the most of a model's names, if they are over half of its cells or of the names."""
        matches = {}
        for i in self.full:
            matches[i] = sum(name_key(cell) in keys for cell in self.rows[i] if cell)
            if matches[i] >= len(keys) or (len(matches) >= 100 and self._is_data(i)):
                break
        best = max(matches, key=matches.__getitem__)
        return best if 2 * matches[best] > min(len(keys), _count_filled(self.rows[best])) > 0 else None

    def _rows_above_data(self, rows: list[int]) -> list[int]:
        """Those of ``rows`` that come before the first row of data, and so may be the header."""
        if not self.kinds:  # Among words, only the first two rows are considered.
            return rows[: next((n for n, i in enumerate(rows[:2]) if self._is_data(i)), 2)]
        # A column that begins late leaves blanks in the first rows, so a run of fitting rows counts too.
        fitting = 0
        for n, i in enumerate(rows):
            fitting = fitting + 1 if self._fits_wholly(i) else 0
            if fitting >= 10 * _MANY_ROWS or self._is_data(i):
                return rows[:n]
        return rows[:2]

    def _header_rank(self, i: int, first: int) -> tuple[bool, int, bool, bool]:
        """Orders the candidates for the header: the greatest is taken, and on a tie the earliest."""
        row = self.rows[i]
        follows_blank_line = i > 0 and self.records[i].line > self.records[i - 1].line + 1
        # A preamble may be a small table of its own, such as a site's name and latitude.
        follows_values = i > first and any(self._fits(i - 1)) and self._fits(i).count(False) > 1
        is_within_width = not any(row[self.width :])
        is_no_setting = not row[0].endswith(":")
        return is_within_width, _count_filled(row), is_no_setting, follows_blank_line or follows_values

    def _ask_if_preamble_goes_on(self) -> None:
        """Asks for ``--header-line`` if rows near the end are nothing like all those that were sampled."""
        late = range(len(self.rows), len(self.records))[-_TYPICAL_ROWS :: _TYPICAL_ROWS // 5]
        if len(late) == 5 and all(self._fits(i) and not any(self._fits(i)) for i in late):
            raise ValueError(
                f"{self.origin}: line {self.records[late[0]].line} is unlike the first {len(self.rows):,} "
                "lines, so the table may begin far down; give the line of its header with "
                f"{option('header_line')}"
            )

    def _ask_if_unsure(self, header: int, data: int) -> None:
        """Asks for ``--header-line`` if a lower row would serve as well, or data lie above the header."""
        line = self.records[header].line
        if sum(self._fits_wholly(i) and len(self._fits(i)) > 1 for i in range(header)) >= _MANY_ROWS:
            raise ValueError(
                f"{self.origin}: line {line} seems to name the columns, but rows of data stand above it; "
                f"pass {option('header_line', line)} to leave those out, or give the line that does name "
                "the columns"
            )
        after_units = header + 1 + self._is_units(header + 1)
        rivals = [i for i in range(after_units, len(self.rows) - 1) if self._is_rival(i, header, data)]
        if rivals:
            rival = self.records[rivals[-1]]
            likelier = rival.line if rivals[-1] + 1 >= data else line
            raise ValueError(
                f"{self.origin}: line {line} ({_preview(self.rows[header])}) and line {rival.line} "
                f"({_preview(rival.cells)}) may each name the columns; say which line does, as in "
                f"{option('header_line', likelier)}"
            )

    def _is_rival(self, i: int, header: int, data: int) -> bool:
        """Whether a row below the header has a name of its own above every typed column.

        It could then be the header just as well, so the user is asked. ``data`` is the first row of data.
        """
        row = self.rows[i]
        names = [row[j] for j in self.kinds if j < len(row)]
        if len(names) < max(2, len(self.kinds)) or len(set(names)) < len(names):
            return False
        if not all(name[:1].isalpha() for name in names) or any(self._fits(i) or [True]):
            return False
        is_full = _count_filled(row) >= _count_filled(self.rows[header])
        return is_full and row != self.rows[header] and (i < data or self._fits_wholly(i + 1))

    def _is_title(self, i: int) -> bool:
        """Whether a row is a comment, or a lone text that does not recur in its column."""
        row = self.rows[i]
        if row[0].startswith(("# ", "sep=", "```")) and _count_filled(row) != self.width:
            return True
        is_lone = self.width > 1 and _count_filled(row) == 1 and kind_of(row[0]) == "words"
        return is_lone and i + 1 < len(self.rows) and self.counts[0][row[0]] < 2

    def _fits(self, i: int) -> list[bool]:
        """For each of a row's filled cells in a typed column, whether it is of that column's kind."""
        row = self.records[i].cells
        found = {j: kind_of(row[j]) for j in self.kinds if j < len(row)}
        return [kind == self.kinds[j] for j, kind in found.items() if kind]

    def _fits_wholly(self, i: int) -> bool:
        """Whether a row has cells in typed columns, all of them fit, and it is no ``Setting:,5``."""
        return all(self._fits(i) or [False]) and not self.rows[i][0].endswith(":")

    def _is_data(self, i: int) -> bool:
        """Whether a row is surely data, and not a header or a part of the preamble."""
        row = self.rows[i]
        if self.kinds:
            is_filled = self.ragged or _count_filled(row) >= min(map(_count_filled, self.typical))
            return is_filled and self._fits_wholly(i) and not self._is_numbered_header(i)
        # All the columns hold words. One with few different cells holds labels, and a name is no label.
        labels = [
            (cell, counts) for cell, counts in zip(row, self.counts) if 2 * len(counts) <= len(self.full) + 1
        ]
        if any(cell and counts[cell] > 1 for cell, counts in labels):
            return True
        # A sentence beside a label is data too; in a questionnaire's header, every name is a sentence.
        return any(map(_is_sentence, row)) and not any(_is_sentence(cell) for cell, _ in labels)

    def _has_names(self, i: int) -> bool:
        """Whether a row could be the header, since most of its cells do not fit their columns."""
        fits = self._fits(i)
        names_dates = self.kinds.get(0) == "dates" and kind_of(self.rows[i][0]) == "words"
        return not self.kinds or 2 * sum(fits) < len(fits) or names_dates or self._is_numbered_header(i)

    def _is_numbered_header(self, i: int) -> bool:
        """Whether the columns are named by a run of numbers, as in ``0,1,2`` or ``city,2021,2022,2023``."""
        has_words = not all(self._fits(i))
        run = _kind_of_run(self.rows[i], has_words)
        below = self.rows[i + 1 : i + 51]
        if not run or not below:
            return False
        # Under a row that is as wide, 1, 2, 3 is a series that happens to count.
        if run == "counts" and any(
            _count_filled(row) >= _count_filled(self.rows[i]) - 1 for row in self.rows[:i]
        ):
            return False
        return all(_kind_of_run(row, has_words) != run for row in below)

    def _is_units(self, i: int) -> bool:
        """Whether a row has only words in typed columns, and only blanks or ``(units)`` in the others."""
        if i >= len(self.rows) or not self.kinds:
            return False
        row = self.rows[i]
        if any(kind_of(cell) not in ("", "words") for cell in row):
            return False
        if any(cell.strip("-") and cell[0] not in "([" for j, cell in enumerate(row) if j not in self.kinds):
            return False
        return any(cell == "-" or cell.startswith("---") or not is_no_number(cell) for cell in row)


def _kind_of_run(row: list[str], has_words: bool) -> str | None:
    """Gives "times" if a row's numbers are evenly spaced years or dates, "counts" if they go up by one.

    Such a row may be a header whose names are numbers. ``has_words`` says that it has a word above a typed
    column, which makes even a short run count.
    """
    cells = [cell for cell in row[:SAMPLED_COLUMNS] if kind_of(cell) == "numbers"]
    if len(cells) < 3 or not all(cell.isdecimal() and len(cell) < 12 for cell in cells):
        return None
    steps = np.diff(np.array(cells, np.int64))
    is_monotonic = (steps > 0).all() or (steps < 0).all()
    is_even = np.median(abs(steps - np.median(steps))) <= 1
    if is_monotonic and is_even and all(map(_TIME.fullmatch, cells)):
        return "times"
    # A short row of data may be 1, 2, 3 by chance.
    if (steps == 1).all() and (row[0] == "0" or len(row) > 5 or has_words):
        return "counts"
    return None


def _column(rows: list[list[str]], position: int) -> list[str]:
    """The cells at that position, of the rows that reach it."""
    return [row[position] for row in rows if position < len(row)]


def _is_marked_number(cell: str) -> bool:
    """Whether a cell is a number once its marks are gone, as ``1.5 e`` and ``<0.5`` are."""
    return is_number(FLAG.sub("", cell).lstrip("<>≤≥~ "))


def _is_sentence(cell: str) -> bool:
    """Whether a cell is long enough to be prose, which is likelier to be data than a column's name."""
    return len(cell.split()) > 4 or len(cell) > 60


def _count_filled(row: list[str]) -> int:
    """How many of a row's cells are not blank."""
    return sum(map(bool, row))


def _preview(row: list[str]) -> str:
    """The start of a row, for a message."""
    return ", ".join(cell[:24] for cell in row[:3] if cell)
