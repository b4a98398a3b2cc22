"""Wide tables, which have a series in each row."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.numbers import is_no_number
from loopgrad.readers.table import kind_of, listed
from loopgrad.tasks.series.time_columns import MONTHS


def refuse_wide(table: Table, others: Sequence[Column], has_time: bool, has_target: bool) -> None:
    """Asks for ``--wide`` where the header has times, or numbers the values beside each row's name."""
    names = [c.name for c in table.columns if c.holds == "numbers" and table.has_header]
    times = [name for name in names if _is_time(name) and not re.fullmatch(r"\d{1,3}", name)]
    is_timed = len(times) > max(2, len(names) / 2) and not (has_time and has_target)
    is_named = bool(others) and others[0].holds == "words" and len(others[0].distinct) == len(table)
    is_counted = len(table.columns) > 8 and len({re.sub(r"\d+$", "", name) for name in table.names[1:]}) == 1
    if is_timed or (is_named and is_counted and not has_time):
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
    is_matrix = table.lines is None and not table.has_header
    if timed or is_matrix or (kept[0].holds == "numbers" and (np.nan_to_num(kept[0].numbers) % 1).any()):
        first = kept.index(timed[0]) if timed else 0
    names, across = kept[:first] or [Column("series", np.arange(len(table)) + 1)], timed or kept[first:]
    if all(c.holds == "nothing" for c in across):
        raise ValueError(f"{table.origin} has no values: with --wide, a row has a name and then its values")
    if not timed and len(set(zip(*(c.codes for c in [*map(table.column, keys)] or names[:1])))) < len(table):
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
    unit = (
        "month"
        if across[0].name.lower() in MONTHS
        else "date"
        if re.match(r"[2-5]\d{4}$", across[0].name)
        else "time"
    )
    times = [Column(unit, [c.name for c in timed]).take(steps)] if timed else []
    columns = [*(c.take(rows) for c in names), *times, Column("value", cells[rows, steps])]
    return replace(
        table, columns=columns, lines=None if table.lines is None else table.lines[rows], has_header=True
    )


def _is_time(name: str) -> bool:
    return kind_of(name) in ("numbers", "dates") or name.lower() in MONTHS
