"""Wide tables, which have a series in each row."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.cleaning import FLAG
from loopgrad.readers.numbers import is_no_number
from loopgrad.readers.table import kind_of, listed, name_key
from loopgrad.readers.times.time_columns import MONTHS, PARTS, has_years

# What a row of a year, a month or a day holds, by its number of values.
_FOLDS = {("year", 4): "quarter", ("year", 12): "month", ("month", 31): "day", ("date", 24): "hour"}


def refuse_wide(table: Table, others: Sequence[Column], has_time: bool, has_target: bool) -> None:
    """Asks for ``--wide`` where the header has times, or numbers the values beside each row's name."""
    names = [c.name for c in table.columns if c.holds == "numbers" and table.has_header]
    times = [name for name in names if _is_time(name) and not re.fullmatch(r"\d{1,3}", name)]
    is_timed = len(times) > max(2, len(names) / 2) and not (has_time and has_target)
    is_named = bool(others) and others[0].holds == "words" and len(others[0].distinct) == len(table)
    is_counted = len(table.columns) > 8 and len({re.sub(r"\d+$", "", name) for name in table.names[1:]}) == 1
    numbered = _numbered(table.columns) if table.has_header and not has_target else []
    is_folded = _fold(others, numbered) and re.fullmatch(r"(q|qtr|m|d|day)?0?1", name_key(numbered[0].name))
    if is_timed or is_folded or (is_named and is_counted and not has_time):
        raise ValueError(
            f"{table.origin} seems to have its times across ({listed(table.names[1:], 3)}); pass "
            "--wide to read a series from each row, or name the column of times with --time"
        )


def long_table(table: Table, ignored: Sequence[str], keys: Sequence[str]) -> Table:
    """A row for each value: the columns that name its series, its time if the header has times, and it."""
    kept = [c for c in table.columns if c.name not in ignored]
    timed = [c for c in kept if table.has_header and _is_time(c.name)]
    first = next(
        (j for j, c in enumerate(kept) if j and c.holds != "words" and c.name not in keys), len(kept)
    )
    timed = timed if 2 * len(timed) > len(kept) - first else []
    numbered = _numbered([c for c in kept if c.name not in keys]) if table.has_header else []
    has_fractions = kept[0].holds == "numbers" and (np.nan_to_num(kept[0].numbers) % 1).any()
    if (table.lines is None and not table.has_header) or (has_fractions and not has_years(kept[0])):
        first, numbered = 0, []
    across = timed or numbered or kept[first:]
    first = kept.index(across[0]) if across else first
    names, unit = kept[:first] or [Column("series", np.arange(len(table)) + 1)], _fold(kept[:first], across)
    labels = [_bare(c.name) for c in timed]
    if unit and (numbered or not table.has_header):
        start = 0 if re.fullmatch(r"\D*0+", across[0].name) else 1
        labels = [str(start + j) for j in range(len(across))]
    elif timed:
        unit = (
            "month"
            if labels[0].lower() in MONTHS
            else "date"
            if re.match(r"[2-5]\d{4}$", labels[0])
            else "time"
        )
    else:
        unit = None
    if unit in ("month", "quarter") and not any(name_key(c.name) in PARTS["year"] for c in names):
        names = [c.named("year") if has_years(c) else c for c in names]
    if all(c.holds == "nothing" for c in across):
        raise ValueError(f"{table.origin} has no values: with --wide, a row has a name and then its values")
    if not unit and len(set(zip(*(c.codes for c in [*map(table.column, keys)] or names[:1])))) < len(table):
        raise ValueError(f"{table.origin}: rows share a name; give each column that names them as --group")
    if rest := set(kept[first:]) - set(across):
        table.note(f"left out, since no time names them: {listed(sorted(c.name for c in rest))}")
    known = ~np.column_stack(
        [c.each(is_no_number, bool) if c.floats is None else np.isnan(c.floats) for c in across]
    )
    if empty := [names[0].cell(row) for row in np.flatnonzero(~known.any(axis=1)).tolist()]:
        table.note(f"left out for want of a value: {listed(empty)}")
    begun, unended = np.maximum.accumulate(known, 1), np.maximum.accumulate(known[:, ::-1], 1)[:, ::-1]
    rows, steps = np.nonzero(begun & unended)
    is_numeric = all(c.floats is not None for c in across)
    cells = np.column_stack([c.numbers if is_numeric else c.each(str, object) for c in across])
    times = [Column(unit, labels).take(steps)] if unit else []
    columns = [*(c.take(rows) for c in names), *times, Column("value", cells[rows, steps])]
    return replace(
        table, columns=columns, lines=None if table.lines is None else table.lines[rows], has_header=True
    )


def _numbered(columns: Sequence[Column]) -> list[Column]:
    """The columns of values whose names count up, such as ``d_1``, ``d_2``, ..., if most do."""
    found = {
        c: m for c in columns[1:] if c.holds != "words" and (m := re.fullmatch(r"(\D*)(\d{1,6})", c.name))
    }
    starts = {(match[1], int(match[2]) - j) for j, match in enumerate(found.values())}
    return list(found) if len(starts) == 1 and 2 * len(found) > len(columns) and min(starts)[1] < 3 else []


def _fold(names: Sequence[Column], across: Sequence[Column]) -> str | None:
    """The part of the time that runs across, where the rows have the rest of it."""
    roles = {role for role in ("year", "month") for c in names if name_key(c.name) in PARTS[role]}
    roles |= {"date" if c.holds == "dates" else "year" for c in names if c.holds == "dates" or has_years(c)}
    return next((_FOLDS[role, len(across)] for role in roles if (role, len(across)) in _FOLDS), None)


def _is_time(name: str) -> bool:
    return kind_of(_bare(name)) in ("numbers", "dates") or name.lower() in MONTHS


def _bare(name: str) -> str:
    """A header's time without what programs put round it, as in ``X2019`` and ``2019 [YR2019]``."""
    return re.sub(r"^(?:X|Y|F|FY|YR)_?(?=(1[89]|20)\d\d(\D|$))| \[\w+\]$", "", FLAG.sub("", name))
