"""Delimited text to records, by Python's ``csv``: which separator, and which quotes are real."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from loopgrad.readers.numbers import is_number

# On a tie the earlier wins: commas turn up inside fields, as decimal marks, more than the others do.
SEPARATORS = "\t;|,"
ALIGNED = " "  # columns set apart by runs of spaces
ONE_COLUMN = "\x1f"
_BLANKS = " \t\0\xa0\u3000\ufeff"


class Record(NamedTuple):
    line: int
    cells: list[str]


def find_separator(lines: list[str], ragged: bool) -> tuple[str, int]:
    """The separator that gives the most lines the same number of fields, and that number."""
    declared = re.fullmatch(r'"?sep=(.)"?', lines[0].rstrip("\n"))
    best, best_share = (ONE_COLUMN, 1), 0.4
    for separator in declared[1] if declared else SEPARATORS + ALIGNED:
        sample = [r.cells for r in islice(split(lines[:2000], separator), 500) if any(r.cells)]
        sample = [cells for cells in sample if not cells[0].startswith("#")] or sample
        # Counted from the end, so that in a tie the data outvotes a title.
        widths = Counter(len(cells) for cells in reversed(sample) if len(cells) > 1)
        width, count = max(widths.items(), key=lambda pair: pair[1], default=(1, 0))
        count = widths.total() if ragged else count
        if separator == ALIGNED:
            cells = [cell for row in sample for cell in row[:50]]
            if best[0] in ";|," or 2 * sum(map(is_number, cells)) <= len(cells):
                continue
        if count > best_share * len(sample):
            best, best_share = (separator, width), count / len(sample)
    return best


def split(lines: list[str], separator: str, width: int = 0) -> Iterator[Record]:
    """Every record, with its cells stripped. Valid quoting is read as RFC 4180 says.

    A line whose quoting is not valid is split as it stands. So, between tabs, is one that would take in
    further whole rows of ``width`` fields: many such files do not quote, and a text may open with a quote.
    """
    if separator == ALIGNED:
        yield from (Record(number, line.split()) for number, line in enumerate(lines, 1))
        return
    csv.field_size_limit(2**31 - 1)
    start = 0
    while start < len(lines):
        first = start
        rest = (lines[index] for index in range(first, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                end = first + reader.line_num
                is_suspect = separator == "\t" and end > start + 1
                if is_suspect and all(line.count("\t") + 1 == width for line in lines[start:end]):
                    break
                yield Record(start + 1, [cell.strip(_BLANKS) for cell in cells])
                start = end
            else:
                return
        except csv.Error:
            pass
        line = lines[start].rstrip("\n")
        cells = line.split(separator)
        if len(cells) != width:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        start += 1
        yield Record(start, [cell.strip(_BLANKS) for cell in cells])
