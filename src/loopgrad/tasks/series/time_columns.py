"""Finds the columns of a table that tell the time, and reads them."""

import calendar
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.dates import parse_dates, time_of_day
from loopgrad.readers.numbers import is_number
from loopgrad.readers.table import name_key
from loopgrad.tasks.columns import fits_date_format, name_words, needed

DAY = 86_400.0
_PARTS = {
    "year": {"year", "yr", "yyyy", "jahr", "년", "연도", "년도"},
    "quarter": {"quarter", "qtr", "분기"},
    "month": {"month", "mnth", "mon", "mo", "mm", "monat", "월"},
    "day": {"day", "dy", "dd", "tag", "일"},
    "hour": {"hour", "hr", "hh", "stunde", "시"},
    "minute": {"minute", "min", "분"},
}
_DATE_NAMES = {"date", "datetime", "timestamp", "ds", "datum", "날짜", "일자", "일시"}
_CLOCK_NAMES = _DATE_NAMES | {"time", "times", "t", "step", "timestep", "timeidx", "period", "week", "시간"}
_CLOCK_NAMES |= {"year", "month", "day", "hour", "연도"}
_STAMP_NAMES = {"yearmonth", "yyyymm", "ym", "period", "년월", "연월", "시점", "기간"}
_COMPACT = {"0" * 6: "%Y%m", "0" * 8: "%Y%m%d", "0" * 10: "%Y%m%d%H", "0" * 12: "%Y%m%d%H%M"}
_COMPACT |= {"0" * 14: "%Y%m%d%H%M%S", "0000.00": "%Y.%m"}
_MONTHS = {
    name.lower(): i for names in (calendar.month_name, calendar.month_abbr) for i, name in enumerate(names)
}
# Dates that are kept as numbers: the range that gives each away, its zero in seconds since 1970, its unit.
_COUNTS = {
    "spreadsheet days": (15_000, 80_000, -25_569 * DAY, DAY),
    "unix seconds": (1e8, 5e9, 0, 1),
    "unix milliseconds": (1e11, 5e12, 0, 1e-3),
}


def find_time_columns(table: Table, columns: Sequence[Column], given: Column | None) -> dict[str, str]:
    """The columns' names by role: "date", "number", one of ``_COUNTS``, "clock" or a part such as "year"."""
    named = {role: c for c in columns[::-1] for role, names in _PARTS.items() if name_key(c.name) in names}
    dated = [c for c in ([given] if given else columns) if c.holds == "dates" or fits_date_format(table, c)]
    if dated:
        roles = {"date": dated[0].name}
        if not any(":" in cell for cell in dated[0].distinct[:100]):
            if clocks := [c for c in columns if c.holds == "words" and time_of_day(c.cell(0)) is not None]:
                roles["clock"] = clocks[0].name
            elif "hour" in named and len(dated[0].distinct) < len(table):
                roles["hour"] = named["hour"].name
        return roles
    if given is None and "year" in named and ("month" in named or "quarter" in named):
        roles = {}
        for role in ["year", "month", "day", "hour", "minute"] if "month" in named else ["year", "quarter"]:
            if role not in named or (
                role != "month" and named[role].holds != "numbers" and role != "quarter"
            ):
                break
            roles[role] = named[role].name
        return roles
    counting = [c for c in columns if name_key(c.name) in _CLOCK_NAMES and c.holds == "numbers"]
    clocks = [c for c in columns if c.holds == "words" and time_of_day(c.cell(0)) is not None]
    column = given or max(counting + clocks, key=lambda c: len(c.distinct), default=None)
    if given is None:
        stamps = [c for c in columns if c.holds == "numbers" and _number_role(table, c) != "number"]
        column = max([*filter(None, [column]), *stamps], key=lambda c: len(c.distinct), default=None)
    if column is None:
        if table.date_format:
            raise ValueError(f"{table.origin}: no column of times fits --date-format '{table.date_format}'")
        for column in (c for c in columns if name_key(c.name) in _DATE_NAMES and c.holds == "words"):
            raise ValueError(
                f"{table.origin}: cannot read {column.cell(0)!r} in column {column.name!r} as a date; "
                "give its form with --date-format (such as '%d/%m/%Y'), or --ignore the column"
            )
        return {}
    return {"clock" if column in clocks else _number_role(table, column, given is not None): column.name}


def _number_role(table: Table, column: Column, is_given: bool = False) -> str:
    """Whether numbers are dates. The less their name says so, the more their form must."""
    name = name_key(column.name)
    named = name in _DATE_NAMES | {"time", "month", "day"}
    dated = is_given or bool(_DATE_NAMES.intersection(name_words(column.name)))
    hinted = named or dated or name in _STAMP_NAMES
    if not hinted and (column.floats is not None or len(column.distinct) < 8):
        return "number"
    if (spelling := _compact_format(column)) and (hinted or "%d" in spelling):
        return "date"
    if named:
        values = table.numbers(column)
        for role, (least, most, _, unit) in _COUNTS.items():
            plausible = unit != DAY or name in _DATE_NAMES
            if plausible and least <= np.nanmin(values) and np.nanmax(values) <= most:
                return role
    return "number"


def _compact_format(column: Column) -> str | None:
    """The format of dates written as digits alone, such as 20240131, or as a year and month: 2024.01."""
    cells = [cell for cell in column.distinct[:200] if is_number(cell)]
    if not cells or not all(cell.startswith(("17", "18", "19", "20")) for cell in cells):
        return None
    spelling = _COMPACT.get(re.sub(r"\d", "0", cells[0]))
    if spelling is None or any(len(cell) != len(cells[0]) for cell in cells):
        return None
    return None if np.isnat(parse_dates(cells, spelling).values).any() else spelling


def read_times(
    table: Table, roles: dict[str, str], usual_format: str | None
) -> tuple[np.ndarray, str | None, bool]:
    """Each row's time (dates as seconds since 1970; NaN if missing), the format, and if it has a zone."""
    columns = dict(zip(roles, needed(table, list(roles.values()))))
    times, spelling, zoned = np.zeros(len(table)), None, False
    if not roles:
        times = np.arange(len(table), dtype=float)
    elif "number" in roles:
        times = table.numbers(columns["number"])
    elif "date" in roles:
        compact = _compact_format(columns["date"]) if not table.date_format else None
        dates = (replace(table, date_format=compact) if compact else table).dates(
            columns["date"], usual_format
        )
        times, spelling, zoned = seconds(dates.values), dates.format, dates.zoned
    elif "year" in roles:
        times, spelling = _from_parts(table, columns), "%Y-%m-%d" if "day" in roles else "%Y-%m"
    for role in roles.keys() & _COUNTS.keys():
        times = np.round(_COUNTS[role][2] + _COUNTS[role][3] * table.numbers(columns[role]), 3)
        spelling = "%Y-%m-%d"
    for role, unit in (("hour", 3600), ("minute", 60)):
        times = times + unit * table.numbers(columns[role]) if role in roles else times
    if "clock" in roles:
        clocks = [time_of_day(cell) for cell in columns["clock"].distinct]
        times = (
            times
            + np.array([np.nan if c is None else c.total_seconds() for c in clocks])[columns["clock"].codes]
        )
    return times, spelling, zoned


def _from_parts(table: Table, columns: dict[str, Column]) -> np.ndarray:
    year = table.numbers(columns["year"])
    if "quarter" in columns:
        digits = [cell.upper().strip("Q") for cell in columns["quarter"].distinct]
        month = np.array([3 * int(d) - 2 if d.isdecimal() else np.nan for d in digits])[
            columns["quarter"].codes
        ]
    elif (column := columns["month"]).holds == "words":
        month = np.array([_MONTHS.get(cell.lower()) or np.nan for cell in column.distinct])[column.codes]
    else:
        month = table.numbers(column)
    day = table.numbers(columns["day"]) if "day" in columns else np.ones(len(table))
    known = ~np.isnan(year + month + day)
    months = np.where(known, (np.clip(year, 0, 10_000) - 1970) * 12 + month - 1, 0).astype("datetime64[M]")
    times = seconds(months) + (day - 1) * DAY
    wrong = (
        (month < 1) | (month > 12) | (day < 1) | (times >= seconds(months + 1)) | (year < 1) | (year > 9999)
    )
    for row in np.flatnonzero(known & wrong)[:1]:
        parts = ", ".join(f"{c.name} {c.cell(row)}" for c in columns.values())
        raise ValueError(f"{table.origin}, {table.place(row)}: {parts} is not a date")
    return np.where(known, times, np.nan)


def seconds(dates: np.ndarray) -> np.ndarray:
    return (dates.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def as_dates(times: np.ndarray) -> np.ndarray:
    return np.round(times * 1e6).astype(np.int64).astype("datetime64[us]")
