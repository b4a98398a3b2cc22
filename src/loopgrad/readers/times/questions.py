"""Stops the reading where times would be misread, or passed over, without a word from the user.

Each ``ask_about_...`` function looks for one such case. If it finds it, it raises a ``ValueError`` that names
the option which settles it; otherwise it returns.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NoReturn

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.table import Column, Table, counted
from loopgrad.readers.times.clock import Clock
from loopgrad.readers.times.date_math import DAY, MONTH, months_of, seconds

_YEAR = r"(?:1[89]|20)\d\d"
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_LIKE_A_TIME = re.compile(
    rf"(^|\D){_YEAR}(\d{{4}})?(\D|$)|\d\W?{_MONTH}|{_MONTH}[a-z]*\W?\d|^\d\d?\W?[qh]\W?\d\d?$", re.IGNORECASE
)
_FEWEST_TIMES = 8  # that can show a pattern
# The ranges of years, Julian or spreadsheet days, and Unix times, each with its longest usual step.
_RANGES_OF_TIMES = [(1500, 2100, 1), (15_000, 80_000, 92), (2.3e6, 2.5e6, 92), (1e8, 5e12, np.inf)]
_LAST_PARTS = (12, 23, 31, 52, 53, 365, 366)  # the last month, hour, day and week of a larger part


def ask_about_unread(table: Table, column: Column) -> NoReturn:
    """Asks for the format of a column that seems to hold dates.

    Taking the rows in their order instead would run backwards in a file that has the newest first.
    """
    raise ValueError(
        f"{table.origin}: cannot read {column.cell(0)!r} in column {column.name!r} as a date; give its form "
        f"with {option('date_format')} (such as '%d/%m/%Y', or '%qQ%y' for 1Q24), or leave the column out "
        f"with {option('ignore')} to take the rows in their order"
    )


def looks_like_times(column: Column) -> bool:
    """Whether most rows have a text of their own, with a year, a month or a quarter in it."""
    cells = column.distinct[:50]
    timely = sum(len(cell) <= 60 and bool(_LIKE_A_TIME.search(cell)) for cell in cells)
    return 2 * len(column.distinct) > len(column) and timely > 0.8 * len(cells)


def ask_about_unnamed_time(table: Table, columns: Sequence[Column]) -> None:
    """Where no time was found, asks about numbers that move as a time or its parts do."""
    numeric = [column for column in columns if column.holds == "numbers"]
    if len(table) < _FEWEST_TIMES:
        return
    for first, column in enumerate(numeric):
        names = [column.name]
        for larger, smaller in pairwise(numeric[first : first + 3]):  # a year, a month and a day
            if not _is_next_part(larger.numbers, smaller.numbers):
                break
            names.append(smaller.name)
        if len(names) == 1 and not _moves_like_a_time(column.numbers):
            continue
        raise ValueError(
            f"{table.origin}: no column of times was found, but {', '.join(map(repr, names))} may tell the "
            f"time. Name it with {option('time')}, once for each part and largest first "
            f"({option('time', list(names))}), or leave such columns out with {option('ignore')} to take "
            "the rows in their order"
        )


def _moves_like_a_time(values: np.ndarray) -> bool:
    """Whether numbers lie in the range of years or of counted dates, and move one way by small steps."""
    values = values[np.isfinite(values)]
    steps = np.diff(values)
    steps = steps[steps != 0]
    if not len(steps):
        return False
    for least, most, longest_step in _RANGES_OF_TIMES:
        if least <= values.min() and values.max() <= most:
            usual = np.median(steps)
            # A growing amount may lie in the same range, but its steps are not alike.
            is_alike = np.abs(steps - usual) <= 0.15 * abs(usual)
            return bool(abs(usual) <= longest_step and is_alike.mean() > 0.75)
    return False


def _is_next_part(larger: np.ndarray, smaller: np.ndarray) -> bool:
    """Whether two columns turn like year and month: the larger goes up by one as the smaller restarts."""
    is_known = np.isfinite(larger) & np.isfinite(smaller)
    larger, smaller = larger[is_known], smaller[is_known]
    if len(larger) < _FEWEST_TIMES or np.ptp(smaller) == 0 or (larger % 1).any() or (smaller % 1).any():
        return False
    is_year = larger.min() >= 1500 and larger.max() <= 2100
    if smaller.min() < 0 or smaller.max() > 366 or not (is_year or smaller.max() in _LAST_PARTS):
        return False
    turns, steps = np.diff(larger), np.diff(smaller)
    for direction in (1, -1):  # The newest row may be first.
        goes_on = (turns == 0) & np.isin(direction * steps, (0, 1))
        restarts = (turns == direction) & (direction * steps < 0)
        if np.mean(goes_on | restarts) > 0.9 and (restarts.any() or is_year):
            return True
    return False


def ask_about_periods(table: Table, column: Column) -> None:
    """Asks about quarters, spans of two years and days without a year, which can all pass for months."""
    cells = [cell for cell in column.distinct[:500] if cell]
    if table.date_format or len(cells) < _FEWEST_TIMES:
        return
    where = f"{table.origin}: {cells[0]!r} in column {column.name!r} may be"
    if all(re.fullmatch(rf"{_YEAR}[-./ ]?[1-4](/4)?", cell) for cell in cells):
        form = re.sub(r"^\d{4}(\D?)\d", r"%Y\1%q", cells[0])
        raise ValueError(
            f"{where} a quarter; say so with {option('date_format', form)}, or put %m for a month"
        )
    if all(re.fullmatch(rf"{_YEAR}[-/]\d\d", c) and (int(c[:4]) + 1) % 100 == int(c[5:]) for c in cells):
        raise ValueError(
            f"{where} a span of two years; write one of the years, or leave the column out with "
            f"{option('ignore')}"
        )
    if all(re.fullmatch(rf"{_MONTH}-([0-2]\d|3[01])", cell, re.IGNORECASE) for cell in cells):
        changes_of_month = sum(a[:3] != b[:3] for a, b in pairwise(cells))
        if changes_of_month < len(cells) / 2:
            raise ValueError(
                f"{where} a day or a month; pass {option('date_format', '%b-%d')} or "
                f"{option('date_format', '%b-%y')}"
            )


def ask_about_digits(table: Table, column: Column) -> None:
    """Asks about dates such as ``25032024``, ``240325`` and ``03.2024``, which would be sorted as numbers."""
    cells = [cell for cell in column.distinct[:500] if cell]
    steps = np.diff(np.unique(column.numbers[~np.isnan(column.numbers)]))
    has_jumps = len(steps) >= _FEWEST_TIMES and steps.max() > 50 * steps.min()
    if has_jumps and all(re.fullmatch(rf"\d{{3,8}}|\d\d?\.{_YEAR}", cell) for cell in cells):
        ask_about_unread(table, column)


def ask_about_years(table: Table, year: np.ndarray, month: np.ndarray) -> None:
    """Asks about fiscal and water years. They do not turn in January, so sorting would scramble them."""
    turns = np.flatnonzero(np.abs(np.diff(year)) == 1)
    month_runs_on = np.diff(month)[turns] == np.diff(year)[turns]
    if 2 * month_runs_on.sum() > max(2, len(turns)):
        raise ValueError(
            f"{table.origin}, {table.place(turns[month_runs_on][0] + 1)}: the year turns in another month "
            "than January, as fiscal and water years do; write the calendar's years, or in a long table "
            f"leave out the columns of the date with {option('ignore')}, to take the rows in their order"
        )


def ask_about_lacking(table: Table, lacking: np.ndarray, what: str, columns: Sequence[Column]) -> None:
    """Asks if many rows are ``lacking`` a time or a group, which means that the table was misunderstood."""
    if lacking.sum() > max(3, len(lacking) / 10):
        row = lacking.argmax()
        cells = ", ".join(f"{column.name} {column.cell(row)!r}" for column in columns)
        fix = (
            f"give the form of the dates with {option('date_format')}"
            if what == "time"
            else f"add keys with {option('group')}"
        )
        raise ValueError(
            f"{table.origin}: {counted(lacking.sum(), 'row')} of {len(lacking):,} have no {what}, such as "
            f"{table.place(row)} ({cells}); {fix}, fill in every row, or remove those rows"
        )


def ask_about_drift(table: Table, clock: Clock, times: np.ndarray, follows: np.ndarray) -> None:
    """Asks for ``--freq`` if dates keep near one or two days of the month, but the step is a count of days.

    Forecasts at such a step would drift through the month. The arguments are as in ``step_size``.
    """
    moments = np.unique(times)
    if clock.freq or not clock.spelling or clock.unit != "plain" or len(moments) < _FEWEST_TIMES:
        return
    if clock.step < 12 * DAY or (np.diff(times)[follows] % clock.step == 0).all():
        return
    months = months_of(moments)
    phase = (moments - seconds(months)) / (seconds(months + np.timedelta64(1, "M")) - seconds(months))
    per_month = 2 if clock.step < 0.75 * MONTH else 1
    # As unit vectors, the phases add up to nearly their count if they agree, and cancel if they drift.
    if abs(np.exp(2j * np.pi * per_month * phase).mean()) > 0.8:
        count = round(clock.step / MONTH)
        alias = "SMS" if per_month == 2 else {1: "MS", 3: "QS", 12: "YS"}.get(count, f"{count}MS")
        days = "two days" if per_month == 2 else "one day"
        fixed = f"{round(clock.step / DAY)}D"
        raise ValueError(
            f"{table.origin}: the dates keep near {days} of the month, but are not evenly spaced; pass "
            f"{option('freq', alias)} if they follow the months, or {option('freq', fixed)} for a fixed "
            "number of days"
        )
