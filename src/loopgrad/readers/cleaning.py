"""Takes out of a table what stands in the way of its numbers: codes for a missing value, and units."""

import re
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad.activity import tracked
from loopgrad.readers.numbers import parse_number
from loopgrad.readers.table import Column, Table, counted, listed

_SENTINEL = re.compile(r"-?99+(\.9+)?|-(7777|8888|3276[78])|-?1e\+20|9\.9692\d*e\+36")
_MEASURE = re.compile(r"[-+]?\d[\d.,]{0,30}( ?)([^\d\s.,:/-][^\d\s]{0,11}\d?)")


def cleaned(table: Table, missing: Iterable[Any] = (), spare: Container[str] = (), labels: str = "") -> Table:
    """Blanks the codes in ``missing`` (``CODE`` or ``COLUMN=CODE``) and sentinels, and strips units.

    The code "" says that no number is a sentinel. Nothing is guessed in the columns to ``spare``, and only
    a code with their name applies there. Among a few ``labels``, a number is no sentinel.
    """
    given = [str(code).rpartition("=") for code in ([missing] if np.isscalar(missing) else missing)]  # type: ignore[list-item]
    codes = [(table.column(name).name if name else None, code) for name, _, code in given]
    plans = {}
    for column in table.columns:
        own = [code for name, code in codes if name == column.name or not (name or column.name in spare)]
        guesses = column.name not in spare and "" not in own
        guesses &= column.name != labels or len(column.distinct) > 12
        plans[column.name] = {"codes": own, "unit": "", "guesses": guesses}
        if column.name not in spare and column.holds == "words":
            plans[column.name]["unit"] = _unit(table, column)
    return cleaned_like(table, plans, asks=not codes)


def cleaned_like(table: Table, plans: dict[str, Any], asks: bool = False) -> Table:
    """Cleans as an earlier table's ``cleaning`` says."""
    done, new = {}, {}
    for name, plan in tracked(plans.items(), "Reading the columns", len(plans)):
        if (old := table.find(name)) is None:
            continue
        column, codes, unit = old, plan["codes"], plan["unit"]
        if unit:
            column = Column(old.name, old.each(lambda cell, u=unit: cell.removesuffix(u).strip(), object))
            table.note(f"column {name!r} is read as numbers of {unit}")
        values = np.full(len(column), np.nan)
        if column.holds == "numbers" and (codes or plan["guesses"]):
            values = column.each(_number) if column.floats is None else column.floats
            guessed = _sentinels(table, name, values, asks) if plan["guesses"] else []
            codes = list(dict.fromkeys(codes + guessed))
        blank = np.isin(values, [_number(code) for code in codes])
        if any(codes) and column.floats is None:
            blank |= column.each({code for code in codes if code}.__contains__, bool)
        if blank.any():
            found = listed([column.distinct[code] for code in np.unique(column.codes[blank])])
            table.note(f"column {name!r}: {found} is taken as missing, in {counted(blank.sum(), 'row')}")
            kept = column.each(str, object) if column.floats is None else column.floats
            column = Column(old.name, np.where(blank, "" if column.floats is None else np.nan, kept))
        done[name], new[old.name] = plan | {"codes": codes}, column
    return replace(table, columns=[new.get(c.name, c) for c in table.columns], cleaning=done)


def _number(cell: str) -> float:
    number = parse_number(cell)
    return parse_number(cell, ",") if number != number else number


def _sentinels(table: Table, name: str, values: np.ndarray, asks: bool) -> list[str]:
    """The usual codes, such as -999 and 9999.9, where they lie far from the column's other values."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    ends = {i for i in (0, 1, 2, len(distinct) - 2, len(distinct) - 1) if 0 <= i < len(distinct)}
    suspects = [i for i in sorted(ends) if _SENTINEL.fullmatch(f"{distinct[i]:.7g}")]
    rest = np.delete(distinct, suspects)
    low, high = (rest[0], rest[-1]) if len(rest) else (0, np.inf)
    if asks and len(rest) > 12 and low < 0 <= rest[1] and (values == low).sum() > 2:  # noqa: SIM102
        if low <= -99 or rest[1] - low > high - rest[1]:
            raise ValueError(
                f"{table.origin}: column {name!r} often has {low:g}, far below its other values; pass "
                f"--missing {low:g} if that means missing, or --missing '' if it is a value"
            )

    def is_far(value: float, count: int) -> bool:
        if value < 0:
            return low >= 0 or low - value > high - low
        is_clear = count > 1 or (value >= 999 and value > 10 * high)
        return len(values) >= 20 and len(rest) > 2 and is_clear and value - high > max(high - low, high / 2)

    return [f"{distinct[i]:.17g}" for i in suspects if is_far(distinct[i], counts[i])]


def _unit(table: Table, column: Column) -> str:
    """The unit of a column such as ``1.63 kg``, ``2 kg``, where the numbers are too many to be categories."""
    found = [m for cell in column.distinct[:1000] if (m := _MEASURE.fullmatch(cell))]
    units = Counter(m[2] for m in found)
    if len(found) <= 12 or len(found) < 0.8 * len(column.distinct[:1000]):
        return ""
    if 1 < len(units) <= 6 and any(m[1] or "." in m[0] for m in found):
        raise ValueError(
            f"{table.origin}: column {column.name!r} has numbers in several units ({listed(list(units))}); "
            "write them in one, or --ignore the column"
        )
    return found[0][2] if len(units) == 1 else ""
