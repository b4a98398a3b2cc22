"""Takes out of a table what stands in the way of its numbers: codes for a missing value, and units."""

import re
from collections import Counter
from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad.readers.numbers import parse_number
from loopgrad.readers.table import Column, Table, counted, kind_of, listed
from loopgrad.runtime.activity import tracked

_SENTINEL = re.compile(
    r"-?99+(\.9+)?|-(6{3,}|7{3,}|8{3,}|[67]999|32768)|-?(32767|65535|1e\+[23]0|3\.4\d*e\+38)|9\.9692\d*e\+36"
)
FLAG = re.compile(r"(?<=\d)( ?\*+| ?[(\[][a-zA-Z][)\]]| [bdepru]{1,3})$")  # provisional, estimated, ...
_MEASURE = re.compile(r"([^\d\s.,+-]{1,4}\.? ?)?([-+]?\d[\d.,]{0,30})( ?[^\d\s.,:/-]\D{0,11}\d?)?")


def cleaned(
    table: Table, missing: Any = (), spare: Container[str] = (), labels: str = "", times: Container[str] = ()
) -> Table:
    """Blanks the codes in ``missing`` (``CODE`` or ``COLUMN=CODE``) and sentinels; strips units and flags.

    The code "" says that no number is a sentinel. Nothing is guessed in the columns to ``spare``, and only
    a code with their name applies there. Among a few ``labels``, a number is no sentinel. Columns of
    ``times`` lose their flags though they are spared.
    """
    given = [
        str(code).rpartition("=") for code in np.atleast_1d(np.array(missing, object)) if code is not None
    ]
    codes = [(table.column(name).name if name else None, code) for name, _, code in given]
    plans = {}
    for column in table.columns:
        own = [code for name, code in codes if name == column.name or not (name or column.name in spare)]
        guesses = column.name not in spare and "" not in own
        guesses &= column.name != labels or len(column.distinct) > 12
        is_open = column.name not in spare and column.floats is None
        flags = column.name in times or (is_open and _may_have_flags(column))
        unit = _unit(table, column) if is_open and not (flags and column.holds == "words") else None
        plans[column.name] = {"codes": own, "unit": unit, "guesses": guesses, "flags": flags}
    return cleaned_like(table, plans, asks=not codes)


def cleaned_like(table: Table, plans: dict[str, Any], asks: bool = False) -> Table:
    """Cleans as an earlier table's ``cleaning`` says."""
    done, new = {}, {}
    for name, plan in tracked(plans.items(), "Reading the columns", len(plans)):
        if (old := table.find(name)) is None:
            continue
        column, codes = old, plan["codes"]
        if plan["unit"]:
            before, after = plan["unit"]
            column = Column(
                old.name, (c.removeprefix(before).removesuffix(after).strip() for c in old.cells())
            )
            table.note(f"column {name!r} is read as numbers of {before}{after}")
        elif plan.get("flags") and old.floats is None and (flagged := [*filter(FLAG.search, old.distinct)]):
            column = Column(old.name, old.each(lambda cell: FLAG.sub("", cell), object))
            table.note(f"column {name!r}: the flags are dropped from {listed(flagged, 3)}")
        if plan["guesses"] and column.holds == "numbers":
            codes = list(dict.fromkeys(codes + _sentinels(table, name, column.numbers, asks)))
        if any(codes):
            blank = np.isin(column.numbers, [parse_number(code) for code in codes])
            blank |= column.floats is None and column.each(set(filter(None, codes)).__contains__, bool)
            if blank.any():
                found = listed([column.distinct[code] for code in np.unique(column.codes[blank])])
                table.note(f"column {name!r}: {found} is taken as missing, in {counted(blank.sum(), 'row')}")
                column = column.filled(blank)
        done[name], new[old.name] = plan | {"codes": codes}, column
    return replace(table, columns=[new.get(c.name, c) for c in table.columns], cleaning=done)


def _sentinels(table: Table, name: str, values: np.ndarray, asks: bool) -> list[str]:
    """The usual codes, such as -999 and 9999.9, where they lie far from the column's other values."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    ends = {i for i in (0, 1, 2, len(distinct) - 2, len(distinct) - 1) if 0 <= i < len(distinct)}
    suspects = [i for i in sorted(ends) if _SENTINEL.fullmatch(f"{distinct[i]:.7g}")]
    rest = np.delete(distinct, suspects)
    low, high = (rest[0], rest[-1]) if len(rest) else (0, np.inf)

    def is_far(value: float, count: int) -> bool:
        if value < 0:
            return low >= 0 or low - value > high - low
        # A price or a count can be 99 or 999.
        is_clear = (value >= 999 or value > 3 * high) if count > 1 else value >= max(999, 10 * high)
        return len(values) >= 20 and len(rest) > 2 and is_clear and value - high > max(high - low, high / 2)

    far = [i for i in suspects if is_far(distinct[i], counts[i])]
    doubts = [distinct[i] for i in suspects if i not in far and distinct[i] - high > high - low]
    if asks and len(rest) > 12:
        is_odd = low <= -99 or rest[1] - low > high - rest[1] or (low == -1 and rest[1] % 1 + rest[2] % 1 > 0)
        doubts += [low] if low < 0 <= rest[1] and is_odd else []
        for doubt in (value for value in doubts if (values == value).sum() > 2):
            raise ValueError(
                f"{table.origin}: column {name!r} often has {doubt:.10g}, unlike its other values; pass "
                f"--missing {doubt:.10g} if that means missing, or --missing '' if it is a value"
            )
    return [f"{distinct[i]:.17g}" for i in far]


def _may_have_flags(column: Column) -> bool:
    """Whether it has many numbers or dates, flags aside. Among a few, ``2*`` is a grade of its own."""
    if len(column.distinct) <= 12 or column.holds != "words":
        return len(column.distinct) > 12
    kinds = Counter(kind_of(FLAG.sub("", cell)) for cell in column.distinct[:100])
    return kinds["words"] < kinds.total() / 10


def _unit(table: Table, column: Column) -> list[str] | None:
    """What stands before and after each number, as in ``1.63 kg``, if they are too many to be categories."""
    sample = column.distinct[:: max(1, len(column.distinct) // 200)]
    found = [m for cell in sample if (m := _MEASURE.fullmatch(cell))]
    worded = [m for m in found if (m[1] or m[3]) and kind_of(m[0]) == "words"]
    is_amount = any("." in m[2] or "," in m[2] or (m[3] or "")[:1] == " " for m in worded)  # unlike seat 12A
    units = Counter(((m[1] or "").strip(), (m[3] or "").strip()) for m in worded)
    if len(worded) <= 12 or len(found) < 0.8 * len(sample) or len(units) > 6:
        return None
    if len(units) == 1 and len(found) <= len(worded) + 1:  # 0 needs no unit
        return list(*units) if is_amount or not worded[0][1] else None
    if is_amount:
        names = ["".join(unit) for unit in units] + ["none"] * (len(found) > len(worded))
        raise ValueError(
            f"{table.origin}: column {column.name!r} has numbers in several units ({listed(names)}); "
            "write them in one, or --ignore the column"
        )
    return None
