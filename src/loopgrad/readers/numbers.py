"""Parses one cell as a number or as a missing value, in the many ways that people write them."""

import math
import re
import unicodedata
from collections.abc import Iterable

MISSING = frozenset({"", "na", "n/a", "n.a.", "nan", "null", "<na>", "nat", "?", "#n/a", "\\n"})
"""The spellings, in lower case, that mean a missing value in any column."""

_SPREADSHEET_ERRORS = {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_PLACEHOLDERS = {"none", "nil", "missing", "unknown", "no data", "n.d.", "n/d", "-nan", ":"}
NO_NUMBER = MISSING | _SPREADSHEET_ERRORS | _PLACEHOLDERS
"""The spellings that are missing only among numbers and dates, since elsewhere "None" can be a real label."""

_DASHES_AND_DOTS = "-–—.,…"
_LONGEST_NUMBER = 64  # characters; the patterns below take quadratic time on a long run of digits
_DECISIVE_LEAD = 30  # votes for one decimal mark, after which no more cells are looked at

_CURRENCY_OR_PERCENT = re.compile(r"^([-+]?)[$€£¥₩] ?| ?[%$€£¥₩]$")
_ACCOUNTING_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")  # (5) or 5-
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_LAKHS = r"[1-9]\d?(,\d\d)+,\d{3}"  # 1,23,456, as in India

# The next three tables are keyed by the decimal mark.
_WHOLE_PART = {".": rf"[1-9]\d{{0,2}}([, '’]\d{{3}})+|{_LAKHS}|\d+", ",": r"[1-9]\d{0,2}([. '’]\d{3})+|\d+"}
_NUMBER = {
    mark: re.compile(rf"[-+]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?", re.ASCII)
    for mark, whole in _WHOLE_PART.items()
}
_TO_PYTHON = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}


def is_missing(cell: str) -> bool:
    """Whether the cell means a missing value in any column, as ``NA`` does."""
    return cell.lower() in MISSING


def is_no_number(cell: str) -> bool:
    """Whether the cell means a missing value among numbers or dates, as ``unknown`` and ``---`` also do."""
    return cell.lower() in NO_NUMBER or not cell.strip(_DASHES_AND_DOTS)


def parse_number(cell: str, decimal: str = ".") -> float:
    """The cell's value when ``decimal`` is the decimal mark, or NaN if the cell is no number."""
    if len(cell) > _LONGEST_NUMBER:
        return math.nan
    if decimal == "." and _PLAIN.fullmatch(cell):
        return float(cell)
    cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(cell):
        cell = "-" + (negative[1] or negative[2])
    cell = _CURRENCY_OR_PERCENT.sub(r"\1", cell)
    if _NUMBER[decimal].fullmatch(cell) or _INFINITY.fullmatch(cell):
        return float(cell.translate(_TO_PYTHON[decimal]))
    return math.nan


def is_number(cell: str) -> bool:
    """Whether the cell is a number with either decimal mark."""
    return not (math.isnan(parse_number(cell, ".")) and math.isnan(parse_number(cell, ",")))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that most cells prove, or None.

    A cell proves a mark if it is a number only with that mark. So ``1,5`` and ``1.234,5`` prove the comma,
    and ``1,234`` and ``12`` prove nothing.
    """
    lead_of_point = 0
    for cell in cells:
        if "," in cell or "." in cell:
            lead_of_point += math.isnan(parse_number(cell, ",")) - math.isnan(parse_number(cell, "."))
            if abs(lead_of_point) > _DECISIVE_LEAD:
                break
    if lead_of_point == 0:
        return None
    return "." if lead_of_point > 0 else ","
