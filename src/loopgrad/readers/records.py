"""Splits delimited text into records with Python's ``csv``, after finding the separator.

A *record* is the cells of one line, or of several lines where a quoted cell has line breaks. Whether a record
is a title, the header or data is decided later, in ``header``.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from loopgrad.readers.numbers import is_number

# On a tie the earlier wins: commas turn up inside fields, as decimal marks, more than the others do.
SEPARATORS = "\t;|,"
ALIGNED = " "
"""Stands for columns that are set apart by runs of spaces."""
ONE_COLUMN = "\x1f"
"""A separator that text does not hold, for a table of one column."""

_BLANKS = " \t\0\xa0\u3000\ufeff"
_SAMPLED_LINES = 2000
_SAMPLED_RECORDS = 500
_LEAST_SHARE = 0.4  # of the records, which a separator must split alike


class Record(NamedTuple):
    """The cells of a line of text or of a workbook's row. ``line`` is where it begins, from 1."""

    line: int
    cells: list[str]


def find_separator(lines: list[str], ragged: bool) -> tuple[str, int]:
    """The separator that gives the most lines the same number of fields, and that number.

    If rows may be ``ragged``, it is the separator that splits the most lines at all. A first line such as
    Excel's ``sep=;`` settles it.
    """
    declared = re.fullmatch(r'"?sep=(.)"?', lines[0].rstrip("\n"))
    best, best_width, best_share = ONE_COLUMN, 1, _LEAST_SHARE
    for separator in declared[1] if declared else SEPARATORS + ALIGNED:
        records = islice(split(lines[:_SAMPLED_LINES], separator), _SAMPLED_RECORDS)
        sample = [record.cells for record in records if any(record.cells)]
        sample = [cells for cells in sample if not cells[0].startswith("#")] or sample
        # Sentences have spaces too, so spaces separate only numbers, and only where no punctuation does.
        if separator == ALIGNED and (best in ";|," or not _are_mostly_numbers(sample)):
            continue
        # Counted from the end, so that in a tie the data outvote a title.
        widths = Counter(len(cells) for cells in reversed(sample) if len(cells) > 1)
        width, count = max(widths.items(), key=lambda pair: pair[1], default=(1, 0))
        if ragged:
            count = widths.total()
        if count > best_share * len(sample):
            best, best_width, best_share = separator, width, count / len(sample)
    return best, best_width


def _are_mostly_numbers(rows: list[list[str]]) -> bool:
    """Whether over half of the cells are numbers, though they may be flagged as ``8.9*`` is.

    Only then are spaces taken as the separator, since sentences have spaces too.
    """
    cells = [cell.rstrip("*#") for row in rows for cell in row[:50]]
    return 2 * sum(map(is_number, cells)) > len(cells)


def split(lines: list[str], separator: str, width: int = 0) -> Iterator[Record]:
    """Every record, with its cells stripped. Valid quoting is read as RFC 4180 says.

    A line whose quoting is not valid is split as it stands. So, between tabs, is one that would take in
    further whole rows of ``width`` fields: many such files do not quote, and a text may open with a quote.
    """
    if separator == ALIGNED:
        yield from (Record(number, line.split()) for number, line in enumerate(lines, 1))
        return
    csv.field_size_limit(2**31 - 1)
    start = 0  # the index of the first line that no record has taken yet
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
        # The strict reader stopped at this line. Split it by itself, and start a new reader below it.
        yield Record(start + 1, _split_badly_quoted(lines[start].rstrip("\n"), separator, width))
        start += 1


def _split_badly_quoted(line: str, separator: str, width: int) -> list[str]:
    """A line's cells with its quotes kept as text if that gives ``width`` cells, or else read leniently."""
    cells = line.split(separator)
    if len(cells) != width:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip(_BLANKS) for cell in cells]
