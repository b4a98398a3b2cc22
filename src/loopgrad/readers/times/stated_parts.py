"""Gives a role to each column of a repeated ``--time``, which names the parts of the time, largest first.

A part's role comes from its name if that is a usual one, or else from its place and its range::

    2024  3  25  14       year, month, day, hour
    2024  85              year, yday (the day of the year)
    2024-03-25  29        date, period (the 29th of that day's 48)
    7  3                  number, period (the third of those that make up number 7)
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.table import Column, Table
from loopgrad.readers.times.clock import Clock
from loopgrad.readers.times.date_math import DAY
from loopgrad.readers.times.row_times import part_numbers
from loopgrad.readers.times.step_size import parse_frequency
from loopgrad.readers.times.time_columns import PART_NAMES, has_dates, named_parts

_PART_OF_YEAR = {4: "quarter", 12: "month", 52: "week", 53: "week", 365: "yday", 366: "yday"}
"""The part that follows a year, by its largest value."""


def clock_of_parts(table: Table, columns: Sequence[Column], freq: str | None) -> Clock:
    """A clock with the roles of two or more ``columns``, and the count of any numbered periods."""
    named = {column: role for role, column in named_parts(table, columns).items()}
    rest = list(columns)
    if len(named) == len(columns):  # Names say more than an order does.
        rest.sort(key=lambda column: list(PART_NAMES).index(named[column]))

    for column in rest[1:]:
        if column.holds == "numbers" and 1500 < np.nanmin(column.numbers) <= np.nanmax(column.numbers) < 2200:
            _refuse(table, column, "seems to hold the year, so name it first")

    roles = _take_date(table, rest, named)
    if "number" in roles and len(rest) == 1:
        roles["period"] = rest.pop()
    elif roles.keys() & {"date", "day", "yday"}:
        roles |= _take_time_of_day(table, rest, named)
    if rest:
        _refuse(
            table,
            rest[0],
            f"cannot follow {', '.join(f'{c.name} (the {role})' for role, c in roles.items())}",
        )

    clock = Clock({role: column.name for role, column in roles.items()}, freq=freq)
    return _with_periods(table, clock, roles["period"]) if "period" in roles else clock


def _take_date(table: Table, rest: list[Column], named: dict[Column, str]) -> dict[str, Column]:
    """Removes from ``rest`` the leading columns that tell the date, and gives them by role."""
    first = rest.pop(0)
    if has_dates(table, first, is_given=True):
        if not any(code in table.dates(first).format for code in ("%d", "%j", "%u")):
            _refuse(table, first, "has no day, so nothing can follow it")
        return {"date": first}
    if named.get(first) == "month" and named.get(rest[0]) == "day":
        return {"month": first, "day": rest.pop(0)}

    years = _whole_numbers(table, first)
    if (np.diff(years) == -99).any() and years[0] not in (0, 99):
        _refuse(table, first, "runs from 99 to 0; write years with four digits")
    has_four_digits = years.min() >= 1000 and years.max() < 3000
    if named.get(first) != "year" and not has_four_digits and len(rest) == 1:
        return {"number": first}

    part = _whole_numbers(table, rest[0])
    is_one_year = np.ptp(years) == 0  # Then the part's largest value need not be its last.
    role: str | None
    if named.get(rest[0]) in ("quarter", "month", "week", "yday"):
        role = named[rest[0]]
    elif len(rest) > 1:  # A day or an hour follows.
        role = "month" if part.max() <= 12 else "yday"
    elif part.max() <= 12 and (rest[0].holds == "words" or part.min() > 1 or is_one_year):
        role = "month"  # The table has some of a year's months.
    elif is_one_year and part.max() < 52:
        _refuse(table, rest[0], "may hold weeks or days of the year; call it week or doy in a header")
    elif is_one_year and part.max() > 53:
        role = "yday"
    else:
        role = _PART_OF_YEAR.get(int(part.max())) if part.min() >= 1 else None
    if role is None:  # Halves of a year, or its 13 or 36 periods, are not dates.
        return {"number": first}
    roles = {"year": first, role: rest.pop(0)}
    if role == "month" and rest:
        roles["day"] = rest.pop(0)
    return roles


def _take_time_of_day(table: Table, rest: list[Column], named: dict[Column, str]) -> dict[str, Column]:
    """Removes from ``rest`` the leading columns that tell the time within a day, and gives them by role."""
    if not rest:
        return {}
    first = rest.pop(0)
    if first.holds == "clocks":
        return {"clock": first}
    values = np.unique(_whole_numbers(table, first))
    low, high, stride = values[0], values[-1], np.gcd.reduce(np.diff(values), initial=0)
    if 100 <= high <= 2400 and low >= 0 and (values % 100 < 60).all():
        return {"hhmm": first}
    counts_from_1 = low == 1 and stride == 1
    if not rest:
        is_hour = high <= 24 and (
            named.get(first) == "hour" or low > 1 or stride > 1 or (low, high) == (0, 23)
        )
        # Hours from 1 to 24 are periods, so that a forecast's last hour of the day is 24 too.
        return {"hour" if is_hour and not (counts_from_1 and high == 24) else "period": first}

    if high > 24:
        _refuse(table, first, "goes past 24, so it is no hour, and no smaller part can follow it")
    roles = {"hour ending" if counts_from_1 and high == 24 else "hour": first}
    within_hour = np.unique(_whole_numbers(table, rest[0]))
    if 1 < len(within_hour) <= 12 and within_hour.tolist() == list(range(1, len(within_hour) + 1)):
        return roles | {"period": rest.pop(0)}
    for role in ("minute", "second"):
        if rest and _whole_numbers(table, rest[0]).max() <= 60:
            roles[role] = rest.pop(0)
    return roles


def _with_periods(table: Table, clock: Clock, column: Column) -> Clock:
    """The clock with the count of numbered periods, and the number of the first."""
    numbers = _whole_numbers(table, column)
    values = np.unique(numbers)
    if np.gcd.reduce(np.diff(values), initial=0) > 1:
        _refuse(
            table, column, "does not count up by one, as numbered periods do; write a time of day as 13:30"
        )
    if "number" in clock.roles:
        return replace(clock, periods=int(np.ptp(values)) + 1, first_period=int(values[0]))

    first = min(int(values[0]), 1)
    count = int(values[-1]) - first + 1
    # On the one day of the year when clocks go back, periods run on for a 25th hour.
    usual = count * 24 // 25
    if count % 25 == 0 and np.sum(numbers == values[-1]) < np.sum(numbers == first + usual - 1):
        count = usual
    if clock.freq and not clock.roles.keys() & {"hour", "hour ending"}:
        # The table may lack the day's last periods, but their length tells how many there are.
        unit, size = parse_frequency(clock.freq)
        if unit == "second" and DAY % size == 0 and count <= DAY // size:
            count = int(DAY // size)
    return replace(clock, periods=count, first_period=first)


def _whole_numbers(table: Table, column: Column) -> np.ndarray:
    """A part's values as integers, without the missing ones."""
    values = part_numbers(column) if column.holds == "words" else column.numbers
    values = values[np.isfinite(values)]
    if not len(values) or (values % 1).any():
        _refuse(table, column, f"has {column.cell(0)!r}, where whole numbers should be")
    return values.astype(np.int64)


def _refuse(table: Table, column: Column, reason: str) -> NoReturn:
    """Raises the error for a column that cannot be a part of the time, and says how to name the parts."""
    raise ValueError(
        f"{table.origin}: column {column.name!r} {reason}. A repeated {option('time')} names the parts of "
        "the time, largest first: year, month and day; or a date and a numbered period of that day"
    )
