"""Reads the time's columns into one number for each row: seconds since 1970 for dates, else a plain number.

A column's *role* says what it adds to the time:

- "date": dates, with or without a time of day. Each key of ``COUNTED_DATES`` is dates kept as a number.
- "year", "quarter", "month", "week", "day" and "yday" (the day of the year): the parts of a date.
- "clock" (``14:30``), "hhmm" (``1430``), "hour", "hour ending" (1 to 24), "minute", "second": a time of day.
- "number": plain numbers, such as a count of steps.
- "period": a numbered period of a day, of an hour, or of a "number".
"""

import calendar
import re
from typing import NamedTuple

import numpy as np

from loopgrad.readers.columns import needed
from loopgrad.readers.dates import time_of_day
from loopgrad.readers.table import Column, Table, name_key
from loopgrad.readers.times import questions
from loopgrad.readers.times.clock import Clock
from loopgrad.readers.times.date_math import DAY, HOUR, MINUTE, seconds, week_start

MONTH_NUMBERS = {
    name.lower(): number
    for names in (calendar.month_name, calendar.month_abbr)
    for number, name in enumerate(names)
    if name
}
MONTH_NUMBERS |= {"januar": 1, "februar": 2, "märz": 3, "mai": 5, "juni": 6, "juli": 7}
MONTH_NUMBERS |= {"oktober": 10, "dezember": 12}
YEARLY_AVERAGES = ("M13", "Q05")
"""The codes under which statistics offices list a year's average among its months or quarters."""

_DATE_PARTS = ("year", "quarter", "month", "week", "day", "yday")


class CountedDates(NamedTuple):
    """Dates that are kept as a count since some origin. Counts from ``least`` to ``most`` give them away."""

    least: float
    most: float
    origin: float
    """In seconds since 1970."""
    unit: float
    """In seconds."""

    def covers(self, values: np.ndarray) -> bool:
        """Whether all the values could be such dates."""
        return bool(self.least <= np.nanmin(values) and np.nanmax(values) <= self.most)


COUNTED_DATES = {
    "spreadsheet days": CountedDates(15_000, 80_000, origin=-25_569 * DAY, unit=DAY),
    "unix seconds": CountedDates(1e8, 5e9, origin=0, unit=1),
    "unix milliseconds": CountedDates(1e11, 5e12, origin=0, unit=1e-3),
}


class RowTimes(NamedTuple):
    """The time of each row of a table."""

    times: np.ndarray
    """(rows,): on the local clock; NaN where a row has none."""
    offsets: np.ndarray
    """(rows,): seconds east of UTC; NaN where a row has none."""
    spelling: str | None
    """The format of the dates, or None if the times are not dates."""


def read_times(table: Table, clock: Clock) -> RowTimes:
    """Reads the columns that ``clock.roles`` names. Without any, the times are the rows' indices."""
    columns = dict(zip(clock.roles, needed(table, list(clock.roles.values()))))
    times = np.zeros(len(table)) if columns else np.arange(len(table))
    offsets, spelling = np.full(len(table), np.nan), clock.spelling
    if columns.keys() == {"clock"}:
        return RowTimes(_past_midnights(columns["clock"].each(time_of_day)), offsets, spelling)

    if "date" in columns:
        times, offsets, spelling = _read_dates(table, columns["date"], clock.roles["date"], spelling)
    elif columns.keys() & {"year", "day", "yday"}:
        parts = {role: column for role, column in columns.items() if role in _DATE_PARTS}
        times, spelling = _read_date_parts(table, parts, spelling)
    elif "number" in columns:
        times = table.numbers(columns["number"])
    for role in columns.keys() & COUNTED_DATES.keys():
        times, spelling = _read_counted_dates(table.numbers(columns[role]), COUNTED_DATES[role]), "%Y-%m-%d"

    for role, unit in (("hour", HOUR), ("minute", MINUTE), ("second", 1)):
        if role in columns:
            times = times + unit * table.numbers(columns[role])
    if "hour ending" in columns:
        times = times + HOUR * (table.numbers(columns["hour ending"]) - 1)
    if "hhmm" in columns:
        hours, minutes = np.divmod(table.numbers(columns["hhmm"]), 100)
        times = times + HOUR * hours + MINUTE * minutes
    if "clock" in columns:
        times = times + columns["clock"].each(time_of_day)
    if "period" in columns:
        times = _add_periods(table, clock, times, columns["period"])
    return RowTimes(times, offsets, spelling)


def _past_midnights(times: np.ndarray) -> np.ndarray:
    """Times of day with a day added at each midnight, if that makes them run in one direction."""
    unwrapped = np.unwrap(times, period=DAY)
    directions = set(np.sign(np.diff(unwrapped))) - {0}
    return unwrapped if len(directions) == 1 else times


def _read_dates(table: Table, column: Column, name: str, spelling: str | None) -> RowTimes:
    """Reads a column of dates. ``name`` and ``spelling`` are those that it had in training."""
    if not spelling and "week" in name_key(name):  # Only the name tells week 5 from May in 2024-05.
        spelling = "%G-%V" if "-" in column.cell(0) else "%G%V"
    dates, spelling, offsets = table.dates(column, spelling)
    times = seconds(dates) + np.nan_to_num(offsets)
    if "%V" in spelling:
        for row in np.flatnonzero(np.isnan(times)):
            if column.cell(row).endswith("53"):
                raise ValueError(
                    f"{table.origin}, {table.place(row)}: that year has no ISO week 53; for weeks that "
                    "begin on Sunday, give the year and the week a column each"
                )
    return RowTimes(times, offsets, spelling)


def _read_counted_dates(values: np.ndarray, count: CountedDates) -> np.ndarray:
    """Turns dates that are kept as a count, such as a spreadsheet's days, into seconds since 1970."""
    times = np.round(count.origin + count.unit * values, 3)
    minutes = MINUTE * np.round(times / MINUTE)
    # A spreadsheet's days with five decimals miss the minute by up to half a second.
    return minutes if count.unit == DAY and np.nanmax(np.abs(times - minutes)) < 0.5 else times


def _add_periods(table: Table, clock: Clock, times: np.ndarray, column: Column) -> np.ndarray:
    """The times moved on to each row's numbered period. Plain numbers become a count of periods."""
    numbers = part_numbers(column) if column.holds == "words" else table.numbers(column)
    is_plain = "number" in clock.roles
    last = clock.first_period + clock.periods - 1
    extra = 0 if is_plain else clock.periods // 24  # for the day on which clocks go back
    is_outside = (numbers < clock.first_period) | (numbers > last + extra)
    if is_outside.any():
        row = is_outside.argmax()
        raise ValueError(
            f"{table.origin}, {table.place(row)}: {column.name} is {column.cell(row)}, but the periods that "
            f"the model learned run from {clock.first_period} to {last}"
        )
    if is_plain:
        return times * clock.periods + numbers - clock.first_period
    return times + clock.period_offsets(numbers)


def part_numbers(column: Column) -> np.ndarray:
    """(rows,): the number in each cell of a part of a date, such as ``3``, ``M03`` or ``March``; else NaN."""

    def number(cell: str) -> float:
        if cell in YEARLY_AVERAGES:
            return np.nan
        digits = re.search(r"\d+", cell[:20])
        return min(int(digits[0]), 10_000) if digits else MONTH_NUMBERS.get(cell.lower(), np.nan)

    return column.each(number)


def _read_date_parts(
    table: Table, columns: dict[str, Column], spelling: str | None
) -> tuple[np.ndarray, str]:
    """The midnight of each row's date from its parts, and a format for such dates.

    ``spelling`` is the format that training chose, or None in training.
    """
    numbers = {role: part_numbers(column) for role, column in columns.items()}
    is_known = ~np.isnan(sum(numbers.values()))
    part = {role: np.where(is_known, values, 1).astype(int) for role, values in numbers.items()}
    month = part.get("month", 3 * part.get("quarter", 1) - 2)
    # Without a year, any will do that has the right length.
    is_leap = np.any((month == 2) & (part.get("day") == 29))
    year = part.get("year", np.full(len(table), 1972 if is_leap else 1970))
    if {"year", "month"} <= part.keys() and not spelling:
        questions.ask_about_years(table, year, part["month"])

    # A day must lie within its month, and a week or a day of the year within its year.
    first_month = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    start = seconds(first_month)
    end = seconds(first_month + np.timedelta64(12 if part.keys() & {"week", "yday"} else 1, "M"))
    if "week" in part:
        # Weeks are ISO's, unless the table has a week 53 in a year where only weeks from Sunday reach it.
        monday, sunday = week_start(year, part["week"]), week_start(year, part["week"], weekday=6)
        is_iso = spelling != "%Y-%m-%d" and (monday + 3 * DAY < end).all()
        times, spelling = (monday, "%G-W%V") if is_iso else (sunday, "%Y-%m-%d")
        middle = times + 3 * DAY
    else:
        middle = times = start + (part.get("day", part.get("yday", 1)) - 1) * DAY
        spelling = "%Y-%m-%d" if part.keys() & {"day", "yday"} else "%Y-%m"

    is_wrong = is_known & (
        (month < 1) | (month > 12) | (middle < start) | (middle >= end) | (year % 10_000 == 0)
    )
    if is_wrong.any() and part.keys() & {"year", "month"}:  # A lone count of days may begin at 0 or pass 365.
        row = is_wrong.argmax()
        cells = ", ".join(f"{column.name} {column.cell(row)}" for column in columns.values())
        raise ValueError(f"{table.origin}, {table.place(row)}: {cells} is not a date")
    return np.where(is_known, times, np.nan), spelling
