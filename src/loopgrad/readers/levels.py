"""Finds the *levels* of a column of categories, labels or groups: its values, however each was spelled.

Training calls ``find_levels``, and the model keeps the result. ``level_codes`` then turns any table's cells
into indices of those levels.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.numbers import is_missing, is_number, parse_number
from loopgrad.readers.table import Column, Rows, Table, listed

MISSING = -1
"""The code of a row that has no value."""
UNSEEN = -2
"""The code of a value that is not among the levels."""


def find_levels(table: Table, column: Column, rows: Rows = slice(None), labels: bool = False) -> list[str]:
    """The sorted levels in those rows, each in its commonest spelling.

    ``Male`` and ``MALE.`` are one level, as are ``5`` and ``5.0``. A word such as ``NA`` or ``null`` is
    missing, but for two cases: among codes like it (``EU``, ``AS``), and when it is common among ``labels``.
    """
    counts = np.bincount(column.codes[rows], minlength=len(column.distinct))
    commonest_first = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    count_of = {column.distinct[code]: int(counts[code]) for code in commonest_first}

    spellings: dict[str | float, list[str]] = {}
    for cell in count_of:
        if is_missing(cell):
            if not _is_a_value_after_all(cell, column, count_of, labels):
                continue
            table.note(
                f"column {column.name!r}: {cell!r} is a value like the others; else pass "
                f"{option('missing', [cell])}"
            )
        spellings.setdefault(_key(cell), []).append(cell)

    levels, merged = [], []
    for usual, *others in spellings.values():
        levels.append(usual)
        for other in others:
            is_common = 4 * count_of[other] >= count_of[usual]
            if _are_versions(other, usual) or (is_common and _case_may_matter(other, usual)):
                levels.append(other)
            else:
                merged.append(f"{other!r} as {usual!r}")
    if merged:
        table.note(f"column {column.name!r}: read {listed(merged, 4)}")
    # Numbers come first, by value, and then words.
    return sorted(levels, key=lambda level: (isinstance(_key(level), str), _key(level), level))


def level_codes(column: Column, levels: Sequence[str]) -> np.ndarray:
    """(rows,): the index of each row's level, or ``MISSING``, or ``UNSEEN``."""
    exact = {level: code for code, level in enumerate(levels)}
    alike = {_key(level): code for level, code in exact.items()}

    def code_of(cell: str) -> int:
        if cell in exact:
            return exact[cell]
        return MISSING if is_missing(cell) else alike.get(_key(cell), UNSEEN)

    return column.each(code_of, int)


def _is_a_value_after_all(cell: str, column: Column, count_of: dict[str, int], labels: bool) -> bool:
    """Whether a cell that usually means missing is a level here. ``count_of`` has each cell's rows.

    ``NA`` is a level among two-letter codes such as ``EU``. If the column holds ``labels``, so is any such
    word that is common beside other words.
    """
    if not cell[:1].isalpha():
        return False
    least_rows = sum(count_of.values()) / len(count_of) / 4  # a quarter of an average level's
    common = [other for other, count in count_of.items() if count >= least_rows]
    # Where all the other labels are numbers, as in 0, 1, NA, the word marks rows that were not labelled.
    has_words = column.holds == "words" or any(not is_missing(c) and not is_number(c) for c in common)
    if labels and has_words and cell in common:
        return True
    others = [other for other in column.distinct[:1000] if not is_missing(other)]
    shapes = Counter((len(other), other.isupper()) for other in others)
    return column.holds == "words" and len(cell) == 2 and 2 * shapes[2, cell.isupper()] > len(others)


def _key(cell: str) -> str | float:
    """What all the spellings of a level share: its number, or its text without case and a final dot."""
    number = parse_number(cell)
    if math.isnan(number):
        number = parse_number(cell, ",")
    if abs(number) < 1e15:  # longer codes differ in digits that a float does not keep
        return number
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split()).rstrip(".") or cell


def _are_versions(a: str, b: str) -> bool:
    """Whether equal numbers differ as ``1.1`` and ``1.10`` do, or ``01`` and ``1``, and so are two levels."""
    bare_a, bare_b = (re.sub(r"[.,]0*$", "", cell).replace(",", ".") for cell in (a, b))
    return bare_a != bare_b and a[:1].isdecimal() and isinstance(_key(a), float)


def _case_may_matter(a: str, b: str) -> bool:
    """Whether case can tell two short codes apart, as in the letters a and A or the genotypes Aa and AA."""
    return len(a) <= 3 and a.isalpha() and b.isalpha() and a.lower() not in ("yes", "no")
