"""The distinct values of a column of categories, labels or groups, however each was spelled."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.numbers import is_missing, parse_number
from loopgrad.readers.table import listed

MISSING, UNSEEN = -1, -2


def find_levels(table: Table, column: Column, rows: Any = slice(None), labels: bool = False) -> list[str]:
    """The sorted levels in those rows. ``Male`` and ``MALE.`` are one, as are ``5`` and ``5.0``.

    ``NA`` is a level among codes like it, such as ``EU``; among ``labels``, so is any such common word.
    """
    counts = np.bincount(column.codes[rows], minlength=len(column.distinct))
    spellings: dict[str | float, list[tuple[str, int]]] = {}
    shapes = Counter(_shape(cell) for cell in column.distinct[:1000] if not is_missing(cell))
    for code in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]:
        is_level = not is_missing(cell := column.distinct[code])
        if not is_level and cell[:1].isalpha() and column.holds == "words":
            is_common = labels and 4 * counts[code] * np.count_nonzero(counts) >= counts.sum()
            if is_level := is_common or (len(cell) == 2 and 2 * shapes[_shape(cell)] > shapes.total()):
                table.note(
                    f"column {column.name!r}: {cell!r} is a value like the others; else pass --missing {cell}"
                )
        if is_level:
            spellings.setdefault(_key(cell), []).append((cell, counts[code]))
    levels, merged = [], []
    for (usual, count), *others in spellings.values():
        levels.append(usual)
        for other, other_count in others:
            if _is_version(other, usual) or (_is_own_code(other, usual) and 4 * other_count >= count):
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


def _shape(cell: str) -> tuple[int, bool]:
    return len(cell), cell.isupper()


def _is_version(a: str, b: str) -> bool:
    """Whether equal numbers differ as ``1.1`` and ``1.10`` do, or ``01`` and ``1``."""
    return (
        len({re.sub(r"[.,]0*$", "", cell).replace(",", ".") for cell in (a, b)}) > 1
        and a[:1].isdecimal()
        and isinstance(_key(a), float)
    )


def _is_own_code(a: str, b: str) -> bool:
    """Whether case can tell two short codes apart, as in the letters a and A or the genotypes Aa and AA."""
    return len(a) <= 3 and a.isalpha() and b.isalpha() and a.lower() not in ("yes", "no")
