"""The distinct values of a column of categories, labels or groups, however each was spelled."""

import math
import unicodedata
from collections.abc import Sequence

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.numbers import is_missing, parse_number
from loopgrad.readers.table import listed

MISSING, UNSEEN = -1, -2


def find_levels(table: Table, column: Column, rows: np.ndarray | slice = slice(None)) -> list[str]:
    """The sorted levels in those rows. ``Male`` and ``MALE.`` are one, as are ``5`` and ``5.0``."""
    counts = np.bincount(column.codes[rows], minlength=len(column.distinct))
    spellings: dict[str | float, list[tuple[str, int]]] = {}
    for code in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
        if not is_missing(cell := column.distinct[code]):
            spellings.setdefault(_key(cell), []).append((cell, counts[code]))
    levels, merged = [], []
    for (usual, count), *others in spellings.values():
        levels.append(usual)
        for other, other_count in others:
            if _is_own_code(other, usual) and 4 * other_count >= count:
                levels.append(other)
            else:
                merged.append(f"{other!r} as {usual!r}")
    if merged:
        table.note(f"column {column.name!r}: read {listed(merged, 4)}")
    return sorted(levels, key=lambda level: (isinstance(key := _key(level), str), key, level))


def level_codes(column: Column, levels: Sequence[str]) -> np.ndarray:
    """For each row the index of its level, or MISSING, or UNSEEN."""
    exact = {level: code for code, level in enumerate(levels)}
    alike = {_key(level): code for level, code in exact.items()}
    codes = [
        exact[cell] if cell in exact else MISSING if is_missing(cell) else alike.get(_key(cell), UNSEEN)
        for cell in column.distinct
    ]
    return np.array(codes)[column.codes]


def _key(cell: str) -> str | float:
    number = parse_number(cell)
    number = parse_number(cell, ",") if math.isnan(number) else number
    if abs(number) < 1e15:  # longer codes differ in digits that a float does not keep
        return number
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split()).rstrip(".") or cell


def _is_own_code(a: str, b: str) -> bool:
    """Whether case can tell two short codes apart, as in the letters a and A or the genotypes Aa and AA."""
    return len(a) <= 3 and a.isalpha() and b.isalpha() and a.lower() not in ("yes", "no")
