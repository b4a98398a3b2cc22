"""Tells a table's header from the titles above it, and its data from the lines that follow."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from loopgrad.readers.numbers import is_no_number
from loopgrad.readers.records import Record
from loopgrad.readers.table import kind_of, name_key

SAMPLE = 1000  # rows that show what each column holds
_TOTAL = re.compile(
    r"((grand )?totals?|sum|summe|gesamt|average|mean|합계|총계|合計|合计|总计):?", re.IGNORECASE
)
_TIME = re.compile(r"(1[89]|20)\d\d(\d\d){0,2}|[2-5]\d{4}")  # a year, a date, or a spreadsheet's day


class Margins:
    """Judges the first and last records against what the columns hold between them."""

    def __init__(self, records: list[Record], width: int, ragged: bool) -> None:
        self.records, self.width, self.ragged = records, width, ragged
        self.rows = [record.cells for record in records[:SAMPLE]]
        least = 2 if ragged else width - (width > 2)  # R writes no name above its row names
        self.full = [i for i, row in enumerate(self.rows) if len(row) >= least] or [0]
        full = [self.rows[i] for i in self.full]
        self.lower = [row for row in full[len(full) // 2 :][-40:] if row != full[0]] or full
        self.counts = [Counter(row[j] for row in full if j < len(row)) for j in range(min(width, 200))]
        self.kinds = {}  # of the columns that do not hold words
        for j in range(len(self.counts)):
            kinds = Counter(filter(None, (kind_of(row[j]) for row in self.lower if j < len(row))))
            if (
                kinds
                and 2 * kinds[kind := max(kinds, key=kinds.__getitem__)] > kinds.total()
                and kind != "words"
            ):
                self.kinds[j] = kind

    def header(self, given: bool | None, expected: Sequence[str]) -> tuple[int | None, int]:
        """The indices of the header, if there is one, and of the first row of data."""
        first = next((i for i in self.full if not self._is_title(i)), 0)
        top, keys = [i for i in self.full if i >= first][:100], set(map(name_key, expected))
        if given is False or (keys and not self.kinds and all(re.fullmatch(r"column\d+", k) for k in keys)):
            return None, first
        known = {i: sum(name_key(cell) in keys for cell in self.rows[i] if cell) for i in self.full[:100]}
        head = max(known, key=known.__getitem__)
        if 2 * known[head] > min(len(keys), _filled(self.rows[head])) > 0:
            return head, self._after_units(head)
        data = next((n for n, i in enumerate(top) if self._is_data(i)), 2)
        heads = [i for i in top[: data if self.kinds else min(data, 2)] if self._has_names(i)]
        if not heads:
            return (first, first + 1) if given else (None, first)

        def likelihood(i: int) -> tuple[int, ...]:
            row, set_apart = self.rows[i], i > 0 and self.records[i].line > self.records[i - 1].line + 1
            set_apart |= (
                i > first and any(self._fits(i - 1)) and self._fits(i).count(False) > 1
            )  # by a site's data
            return not any(row[self.width :]), _filled(row), not row[0].endswith(":"), set_apart

        head = max(heads, key=likelihood)
        return head, self._after_units(head)

    def footer(self, rows: list[Record]) -> str | None:
        """What the last row is, unless it is data."""
        cells = rows[-1].cells
        j, first = next(((j, cell) for j, cell in enumerate(cells) if cell), (0, ""))
        if kind_of(first) != "words" or any(row.cells[j : j + 1] == [first] for row in rows[-SAMPLE:-1]):
            return None
        rest = Counter(map(kind_of, cells[j + 1 :]))
        if _TOTAL.fullmatch(first) and rest["numbers"] and not rest["words"]:
            return "a row of totals"
        most_numbers = 0 if first[:2].isdecimal() else 1  # "2019-11 (p)" and a value are data
        is_prose = _filled(cells) == 1 or (bool(re.search("[ :]", first)) and rest["numbers"] <= most_numbers)
        is_odd = j in self.kinds or len(cells) < (2 if self.ragged else self.width)
        return "a footnote" if j == 0 and is_prose and is_odd and (self.width > 1 or " " in first) else None

    def _is_title(self, i: int) -> bool:
        row = self.rows[i]
        if row[0].startswith(("# ", "sep=", "```")) and _filled(row) != self.width:
            return True
        is_lone = self.width > 1 and _filled(row) == 1 and kind_of(row[0]) == "words"
        return is_lone and i + 1 < len(self.rows) and self.counts[0][row[0]] < 2

    def _fits(self, i: int) -> list[bool]:
        """For each filled cell above numbers or dates, whether it is of their kind."""
        found = {j: kind_of(cell) for j, cell in enumerate(self.rows[i][:200]) if j in self.kinds}
        return [kind == self.kinds[j] for j, kind in found.items() if kind]

    def _is_data(self, i: int) -> bool:
        row = self.rows[i]
        if self.kinds:
            is_whole = self.ragged or _filled(row) >= min(map(_filled, self.lower))
            return (
                is_whole and all(self._fits(i) or [False]) and not (row[0].endswith(":") or self._is_run(i))
            )
        labels = [(j, c) for j, c in enumerate(row[: len(self.counts)]) if self._repeats(self.counts[j])]
        if any(cell and self.counts[j][cell] > 1 for j, cell in labels):
            return True
        # A sentence beside a label is data too; in a questionnaire's header, every name is a sentence.
        return any(map(_is_sentence, row)) and not any(_is_sentence(cell) for _, cell in labels)

    def _repeats(self, counts: Counter[str]) -> bool:
        return 2 * len(counts) <= len(self.full) + 1

    def _has_names(self, i: int) -> bool:
        fits = self._fits(i)
        names_dates = self.kinds.get(0) == "dates" and kind_of(self.rows[i][0]) == "words"
        return not self.kinds or 2 * sum(fits) < len(fits) or names_dates or self._is_run(i)

    def _is_run(self, i: int) -> bool:
        """Whether the columns are named by a run of numbers, as in ``0,1,2`` or ``city,2021,2022,2023``."""

        def run(row: list[str]) -> str:
            cells = [cell for cell in row[:200] if kind_of(cell) == "numbers"]
            if len(cells) < 3 or not all(cell.isdecimal() and len(cell) < 12 for cell in cells):
                return ""
            steps = np.diff(np.array(cells, np.int64))
            is_even = np.median(abs(steps - np.median(steps))) <= 1 and abs(np.sign(steps).sum()) == len(
                steps
            )
            if is_even and all(map(_TIME.fullmatch, cells)):
                return "times"
            return (
                "counts"
                if (steps == 1).all() and (row[0] == "0" or len(row) > 5 or not all(self._fits(i)))
                else ""
            )

        kind, below = run(self.rows[i]), self.rows[i + 1 : i + 51]
        is_second = any(_filled(row) >= _filled(self.rows[i]) - 1 for row in self.rows[:i])
        return bool(kind and below) and not (is_second and kind == "counts") and kind not in map(run, below)

    def _after_units(self, head: int) -> int:
        row = self.rows[head + 1] if head + 1 < len(self.rows) and self.kinds else []
        words = [cell for j, cell in enumerate(row) if j not in self.kinds and cell not in ("", "-")]
        if any(word[0] not in "([" for word in words) or any(kind_of(c) not in ("", "words") for c in row):
            return head + 1
        return head + 1 + any(cell == "-" or not is_no_number(cell) for cell in row)


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > 4 or len(cell) > 60


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))
