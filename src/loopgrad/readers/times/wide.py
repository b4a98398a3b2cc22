"""Reshapes a *wide* table, which has a series in each row, into a *long* one with a row for each value::

    land,2001,2002          land,time,value
    a,1,2            ->     a,2001,1
                            a,2002,2

A *folded* table is one series cut into rows, such as a row of 12 months for each year. It is reshaped in the
same way, and the part of the time that ran across becomes a column.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.cleaning import FLAG
from loopgrad.readers.table import Column, Table, kind_of, listed, name_key
from loopgrad.readers.times.row_times import MONTH_NUMBERS
from loopgrad.readers.times.time_columns import PART_NAMES, has_years

# The part of the time that runs across, by what a row stands for and its number of values.
_FOLDS = {("year", 4): "quarter", ("year", 12): "month", ("month", 31): "day", ("date", 24): "hour"}


def refuse_wide(table: Table, others: Sequence[Column], has_time: bool, has_target: bool) -> None:
    """Asks for ``--wide`` where the header has times, or numbers the values beside each row's name.

    ``others`` are the columns beside the target; the flags say whether a time was found and a target named.
    """
    names = [column.name for column in table.columns if column.holds == "numbers" and table.has_header]
    times = [name for name in names if _is_time(name) and not re.fullmatch(r"\d{1,3}", name)]
    has_times_across = len(times) > max(2, len(names) / 2) and not (has_time and has_target)

    numbered = _numbered(table.columns) if table.has_header and not has_target else []
    is_folded = _folded_part(others, numbered) and re.fullmatch(
        r"(q|qtr|m|d|day)?0?1", name_key(numbered[0].name)
    )

    has_row_names = bool(others) and others[0].holds == "words" and len(others[0].distinct) == len(table)
    stems = {re.sub(r"\d+$", "", name) for name in table.names[1:]}
    has_counted_values = len(table.columns) > 8 and len(stems) == 1
    if has_times_across or is_folded or (has_row_names and has_counted_values and not has_time):
        raise ValueError(
            f"{table.origin} seems to have its times across ({listed(table.names[1:], 3)}); pass "
            f"{option('wide', True)} to read a series from each row, or name the column of times with "
            f"{option('time')}"
        )


def long_table(table: Table, ignored: Sequence[str], keys: Sequence[str]) -> Table:
    """A row for each value: the columns that name its series, its time if the header has times, and it."""
    kept = [column for column in table.columns if column.name not in ignored]
    first, timed, numbered = _value_columns(table, kept, keys)
    across = timed or numbered or kept[first:]
    if all(column.holds == "nothing" for column in across):
        raise ValueError(
            f"{table.origin} has no values: with {option('wide', True)}, a row has a name and then its values"
        )
    first = kept.index(across[0])
    names = kept[:first] or [Column("series", np.arange(len(table)) + 1)]

    # The header as a column: its name tells ``find_time_columns`` which part of the time it is.
    header = None
    part = _folded_part(kept[:first], across)
    if part and (numbered or not table.has_header):
        start = 0 if re.fullmatch(r"\D*0+", across[0].name) else 1
        header = Column(part, [str(start + j) for j in range(len(across))])
    elif timed:
        labels = [_bare_time(column.name) for column in timed]
        header = Column(_name_for_times(labels[0]), labels)

    if header is None:
        key_columns = [table.column(key) for key in keys] or names[:1]
        if len(set(zip(*(column.codes for column in key_columns)))) < len(table):
            raise ValueError(
                f"{table.origin}: rows share a name; give each column that names them as {option('group')}"
            )
    elif header.name in ("month", "quarter") and not any(
        name_key(c.name) in PART_NAMES["year"] for c in names
    ):
        names = [column.named("year") if has_years(column) else column for column in names]
    if rest := set(kept[first:]) - set(across):
        table.note(f"left out, since no time names them: {listed(sorted(column.name for column in rest))}")
    return _stacked(table, names, header, across)


def _value_columns(
    table: Table, kept: list[Column], keys: Sequence[str]
) -> tuple[int, list[Column], list[Column]]:
    """Three ways to tell a row's values from its names, of which the later two take precedence.

    Returns:
        The position after the leading names, the columns that times name, and the columns that are numbered.
    """
    could_be_values = (j for j, c in enumerate(kept) if j > 0 and c.holds != "words" and c.name not in keys)
    first = next(could_be_values, len(kept))
    timed = [column for column in kept if table.has_header and _is_time(column.name)]
    if 2 * len(timed) <= len(kept) - first:
        timed = []
    is_matrix = table.lines is None and not table.has_header
    has_fractions = kept[0].holds == "numbers" and (np.nan_to_num(kept[0].numbers) % 1).any()
    if is_matrix or (has_fractions and not has_years(kept[0])):  # The rows have no names.
        return 0, timed, []
    numbered = _numbered([column for column in kept if column.name not in keys]) if table.has_header else []
    return first, timed, numbered


def _stacked(table: Table, names: list[Column], header: Column | None, across: list[Column]) -> Table:
    """The long table, with each row's cells ``across`` from its first value to its last."""
    is_known = np.column_stack([column.has_value() for column in across])
    if empty := [names[0].cell(row) for row in np.flatnonzero(~is_known.any(axis=1))]:
        table.note(f"left out for want of a value: {listed(empty)}")
    has_begun = np.maximum.accumulate(is_known, axis=1)
    goes_on = np.maximum.accumulate(is_known[:, ::-1], axis=1)[:, ::-1]
    rows, steps = np.nonzero(has_begun & goes_on)

    is_numeric = all(column.floats is not None for column in across)
    cells = np.column_stack([column.numbers if is_numeric else column.each(str, object) for column in across])
    columns = [column.take(rows) for column in names]
    if header is not None:
        columns.append(header.take(steps))
    columns.append(Column("value", cells[rows, steps]))
    lines = None if table.lines is None else table.lines[rows]
    return replace(table, columns=columns, lines=lines, has_header=True)


def _numbered(columns: Sequence[Column]) -> list[Column]:
    """The columns of values whose names count up, such as ``d_1``, ``d_2``, ..., if most do."""
    found: list[Column] = []
    counts = set()
    for column in columns[1:]:
        if column.holds != "words" and (name := re.fullmatch(r"(\D*)(\d{1,6})", column.name)):
            counts.add((name[1], int(name[2]) - len(found)))  # its stem, and where its count would have begun
            found.append(column)
    if len(counts) != 1 or 2 * len(found) <= len(columns):
        return []
    ((_, start),) = counts
    return found if start <= 2 else []  # R calls the first value V2, after a name in V1.


def _folded_part(names: Sequence[Column], across: Sequence[Column]) -> str | None:
    """The part of the time that runs ``across``, where the columns in ``names`` have the rest of it.

    For example, 12 values beside a column of years are months. None if the table is not folded.
    """
    roles = {role for role in ("year", "month") for c in names if name_key(c.name) in PART_NAMES[role]}
    roles |= {"date" if c.holds == "dates" else "year" for c in names if c.holds == "dates" or has_years(c)}
    return next((_FOLDS[role, len(across)] for role in roles if (role, len(across)) in _FOLDS), None)


def _name_for_times(first: str) -> str:
    """The name for a column of the header's times, by the first of them.

    The columns of the time are later found by name, so this decides how those times are read.
    """
    if first.lower() in MONTH_NUMBERS:
        return "month"
    is_spreadsheet_day = re.fullmatch(r"[2-5]\d{4}", first)
    return "date" if is_spreadsheet_day else "time"


def _is_time(name: str) -> bool:
    """Whether a column's name is a number, a date or a month, as in a header that runs through time."""
    return kind_of(_bare_time(name)) in ("numbers", "dates") or name.lower() in MONTH_NUMBERS


def _bare_time(name: str) -> str:
    """A header's time without what programs put round it, as in ``X2019`` and ``2019 [YR2019]``."""
    return re.sub(r"^(?:X|Y|F|FY|YR)_?(?=(1[89]|20)\d\d(\D|$))| \[\w+\]$", "", FLAG.sub("", name))
