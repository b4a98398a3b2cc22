"""Numbers, and missing values, as people write them."""

import math
import re
import unicodedata
from collections.abc import Iterable

# Spellings that are missing in any column. "None" and "-" can be real labels, so they are missing
# only among numbers and dates.
MISSING = frozenset({"", "na", "n/a", "n.a.", "nan", "null", "<na>", "nat", "?", "#n/a", "\\n"})
NO_NUMBER = MISSING | {"none", "nil", "missing", "unknown", "-", "--", "–", "—", ".", "..", "-nan"}
NO_NUMBER |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", ":", "...", "…"}

_UNIT = re.compile(r"^([-+]?)[$€£¥₩] ?| ?[%$€£¥₩]$")
_IN_ACCOUNTS = re.compile(r"\((.+)\)|(.+)-")  # negatives as (5) or 5-
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_LAKHS = r"[1-9]\d?(,\d\d)+,\d{3}"  # as in India
_WHOLE = {".": rf"[1-9]\d{{0,2}}([, '’]\d{{3}})+|{_LAKHS}|\d+", ",": r"[1-9]\d{0,2}([. '’]\d{3})+|\d+"}
_WRITTEN = {
    mark: re.compile(rf"[-+]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?", re.ASCII)
    for mark, whole in _WHOLE.items()
}
_GROUPING = {mark: str.maketrans(mark, ".", other + " '’") for mark, other in (".,", ",.")}


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def is_no_number(cell: str) -> bool:
    return cell.lower() in NO_NUMBER


def parse_number(cell: str, decimal: str = ".") -> float:
    """The value with that decimal mark, or NaN where the cell is no number."""
    if len(cell) > 64:  # The patterns take quadratic time on a long run of digits.
        return math.nan
    if decimal == "." and _PLAIN.fullmatch(cell):
        return float(cell)
    cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    if negative := _IN_ACCOUNTS.fullmatch(cell):
        cell = "-" + (negative[1] or negative[2])
    cell = _UNIT.sub(r"\1", cell)
    if _WRITTEN[decimal].fullmatch(cell) or _INFINITY.fullmatch(cell):
        return float(cell.translate(_GROUPING[decimal]))
    return math.nan


def is_number(cell: str) -> bool:
    return not (math.isnan(parse_number(cell, ".")) and math.isnan(parse_number(cell, ",")))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that most cells prove: ``1,5`` and ``1.234,5`` do, ``1,234`` and ``12`` do not."""
    votes = 0
    for cell in cells:
        if "," in cell or "." in cell:
            votes += math.isnan(parse_number(cell, ",")) - math.isnan(parse_number(cell, "."))
            if abs(votes) > 30:
                break
    return "." if votes > 0 else "," if votes < 0 else None
