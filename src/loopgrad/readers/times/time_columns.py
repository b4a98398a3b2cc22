"""Finds the columns of a table that tell the time, and reads them."""

import calendar
import re
from collections.abc import Sequence

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.columns import fits_date_format, name_words, needed
from loopgrad.readers.dates import formats, parse_dates, time_of_day
from loopgrad.readers.table import name_key
from loopgrad.readers.times import questions

DAY = 86_400.0
MONTHS = {n.lower(): i for ns in (calendar.month_name, calendar.month_abbr) for i, n in enumerate(ns) if n}
MONTHS |= {
    "januar": 1,
    "februar": 2,
    "märz": 3,
    "mai": 5,
    "juni": 6,
    "juli": 7,
    "oktober": 10,
    "dezember": 12,
}
PARTS = {
    "year": {"year", "yr", "yy", "yyyy", "jahr", "isoyear", "epiyear", "mmwryear", "년", "연도", "년도"},
    "quarter": {"quarter", "qtr", "분기"},
    "month": {"month", "mnth", "mon", "mo", "mm", "monat", "월"},
    "week": {"week", "wk", "weekofyear", "weeknumber", "isoweek", "epiweek", "mmwrweek", "kw", "주", "주차"},
    "day": {"day", "dy", "dd", "tag", "일"},
    "yday": {"doy", "dayofyear", "yday", "jday", "julianday"},
    "hour": {"hour", "hr", "hh", "stunde", "시"},
    "minute": {"minute", "min", "분"},
}
_DATES_IN_PARTS = [["year", "month", "day"], ["year", "yday"], ["year", "week"], ["year", "month"]]
_DATES_IN_PARTS += [["year", "quarter"], ["month", "day", "hour"], ["yday", "hour"]]
AVERAGES = ("M13", "Q05")  # a year's, among its months or quarters
_DATE_NAMES = {"date", "datetime", "timestamp", "ds", "yyyymmdd", "datum", "날짜", "일자", "일시"}
_CLOCK_NAMES = _DATE_NAMES | {"time", "times", "t", "step", "timestep", "timeidx", "period", "week", "시간"}
_CLOCK_NAMES |= {"timeperiod", "year", "quarter", "month", "day", "hour", "연도", "시점"}
# Dates that are kept as numbers: the range that gives each away, its zero in seconds since 1970, its unit.
_COUNTS = {
    "spreadsheet days": (15_000, 80_000, -25_569 * DAY, DAY),
    "unix seconds": (1e8, 5e9, 0, 1),
    "unix milliseconds": (1e11, 5e12, 0, 1e-3),
}


def find_time_columns(table: Table, columns: Sequence[Column], given: Column | None) -> dict[str, str]:
    """The columns' names by role: "date", "number", "clock", or one of ``_COUNTS`` or ``PARTS``."""
    named, clocks = _parts(table, columns), [c for c in columns if c.holds == "clocks"]
    day = next(({p: named[p] for p in ps} for ps in _DATES_IN_PARTS if set(ps) <= named.keys()), {})
    dated = [c for c in ([given] if given else columns) if _has_dates(table, c, c is given)]
    if not (given or clocks or "hour" in named or len(table) == 1):
        dated = [c for c in dated if len(c.distinct) > 1]  # One date for all rows tells when they were saved.
    if dated:
        day = {"date": max(dated, key=_likelihood)}
        questions.ask_about_periods(table, day["date"])
    elif given and (given not in day.values() or len(given.distinct) == len(table)):
        day = {}
    # A time of day may stand beside whole days.
    if day.keys() & {"day", "yday"} or (dated and _has_whole_days(day["date"])):
        if clocks and "hour" not in day:
            day["clock"] = clocks[0]
        elif "hour" in named and not (dated and len(day["date"].distinct) == len(table)):
            day |= {part: named[part] for part in ("hour", "minute") if part in named}
    if "hour" in day and np.nanmax(table.numbers(day["hour"])) > 24:
        raise ValueError(f"{table.origin}: column {day['hour'].name!r} goes past 24; write 1330 as 13:30")
    if day:
        return {role: column.name for role, column in day.items()}
    counting = [c for c in columns if c.holds == "numbers" and _counts_time(c)]
    counting = counting or [c for c in columns if table.indexed == 1 and _is_running_index(c)]
    found = given or max(counting + clocks, key=lambda c: len(c.distinct), default=None)
    if table.date_format:
        raise ValueError(f"{table.origin}: no column of times fits --date-format '{table.date_format}'")
    for column in (c for c in ([found] if found else columns) if c.holds == "words"):
        if found or questions.looks_like_times(column) or name_key(column.name) in _DATE_NAMES:
            questions.ask_about_unread(table, column)
    if found is None or found.holds == "clocks":
        return {"clock": found.name} if found else {}
    questions.ask_about_periods(table, found)
    values, name = found.numbers, name_key(found.name)
    for role, (least, most, _, unit) in _COUNTS.items():
        plausible = name in _DATE_NAMES or (unit != DAY and name in ("time", "month", "day"))
        if plausible and least <= np.nanmin(values) and np.nanmax(values) <= most:
            return {role: found.name}
    if given is None and (name in _DATE_NAMES or name == "month"):
        questions.ask_about_digits(table, found)
    return {"number": found.name}


def _likelihood(column: Column) -> tuple[bool, ...]:
    return len(column.distinct) > 1, column.holds == "dates", name_key(column.name) in _DATE_NAMES


def _has_whole_days(column: Column) -> bool:
    """Workbooks and frames give a day as its midnight."""
    stamped = [cell for cell in column.distinct[:100] if ":" in cell]
    return not stamped or (len(column.distinct) < len(column) and all(" 00:00:00" in c for c in stamped))


def _is_running_index(column: Column) -> bool:
    return column.name == "index" and abs(np.sign(np.diff(column.numbers)).sum()) == len(column) - 1


def _counts_time(column: Column) -> bool:
    key = name_key(column.name)
    return (key in _CLOCK_NAMES and (key != "quarter" or np.nanmax(column.numbers) > 4)) or has_years(column)


def has_years(column: Column) -> bool:
    """Whether it runs through the years, one a row or backwards."""
    years = column.numbers[(column.numbers > 1500) & (column.numbers < 2100)]
    if len(years) < max(7, 0.8 * len(column)):
        return False
    steps = np.diff(years)
    return bool(np.ptp(years) >= 6 and (np.mean(steps == 1) > 0.8 or np.isin(steps, (-1, 0)).all()))


def _parts(table: Table, columns: Sequence[Column]) -> dict[str, Column]:
    """The columns that hold parts of a date, by their names or by codes such as M01, Q1 and W44."""
    named = {}
    for column in columns[::-1]:
        role = next((role for role, names in PARTS.items() if name_key(column.name) in names), None)
        if column.holds == "words" and all(re.fullmatch(r"[MQW]\d\d?|", cell) for cell in column.distinct):
            named[{"M": "month", "Q": "quarter", "W": "week"}[max(column.distinct)[0]]] = column
        elif role == "month" and column.name == "mm" and any(c.name == "MM" for c in columns):
            named["minute"] = column
        elif role and (
            column.holds == "numbers" or (column.holds == "words" and role in ("month", "quarter"))
        ):
            named[role] = column
    is_of_year = "day" in named and ("year" not in named or np.nanmax(table.numbers(named["day"])) > 31)
    return named | ({"yday": named["day"]} if is_of_year and "month" not in named else {})


def _has_dates(table: Table, column: Column, is_given: bool) -> bool:
    """Also for dates that look like numbers (20240131, 2024.01), which under a plain name must be many."""
    if "week" in name_key(column.name) and re.fullmatch(r"\d{4}-\d\d", column.cell(0)):
        return True
    if column.holds != "numbers" or table.date_format:
        return column.holds == "dates" or fits_date_format(table, column)
    hinted = is_given or bool((_CLOCK_NAMES | {"ym", "년월", "연월"}).intersection(name_words(column.name)))
    first = column.cell(0) if column.floats is None else str(column.floats[0]).removesuffix(".0")
    if not re.fullmatch(r"\d{6,14}|\d{4}\.\d\d?", first) or not formats(first):
        return False
    cells = [cell for cell in column.distinct[:500] if cell[:1].isdecimal()]
    lengths = {len(cell) + cell.endswith(".1") for cell in cells}  # October, as a number, ends in .1
    if lengths == {6} and "." in first:
        return False
    is_even = len(lengths) == 1 and (hinted or len(cells) >= (8 if len(first) > 7 else 20))
    # A year's average may be written as month 13, and not every calendar's week 53 is ISO's.
    usual = [cell for cell in cells if cell[4:] not in ("13", "53")] or cells
    return (
        is_even
        and not np.isnat(parse_dates(usual).values).any()
        and (hinted or lengths != {7} or "." in first)
    )


def read_times(
    table: Table, roles: dict[str, str], spelling: str | None
) -> tuple[np.ndarray, np.ndarray, str | None]:
    """Each row's local time (dates as seconds since 1970) and offset from UTC, or NaN; and the format."""
    columns = dict(zip(roles, needed(table, list(roles.values()))))
    times, offsets = np.zeros(len(table)) if roles else np.arange(len(table)), np.full(len(table), np.nan)
    if "date" in roles:
        dash = "-" * ("-" in columns["date"].cell(0))  # Only its name tells week 5 from May.
        weekly = f"%G{dash}%V" if "week" in name_key(roles["date"]) else None
        dates, spelling, offsets = table.dates(columns["date"], spelling or weekly)
        times = seconds(dates) + np.nan_to_num(offsets)
        for row in np.flatnonzero(np.isnan(times)).tolist() if "%V" in spelling else ():
            if columns["date"].cell(row).endswith("53"):
                raise ValueError(
                    f"{table.origin}, {table.place(row)}: that year has no ISO week 53; for weeks that "
                    "begin on Sunday, give the year and the week a column each"
                )
    elif roles.keys() & {"year", "day", "yday"}:
        times, spelling = _from_parts(table, columns, spelling)
    for role in roles.keys() & _COUNTS.keys():
        times = np.round(_COUNTS[role][2] + _COUNTS[role][3] * table.numbers(columns[role]), 3)
        minutes, spelling = 60 * np.round(times / 60), "%Y-%m-%d"
        if _COUNTS[role][3] == DAY and np.nanmax(np.abs(times - minutes)) < 0.5:  # days with five decimals
            times = minutes
    for role, unit in (("number", 1), ("hour", 3600), ("minute", 60)):
        times = times + unit * table.numbers(columns[role]) if role in roles else times
    if roles.keys() == {"clock"}:
        times = columns["clock"].each(time_of_day)
        past_midnights = np.unwrap(times, period=DAY)
        is_run = len(set(np.sign(np.diff(past_midnights))) - {0}) == 1
        return past_midnights if is_run else times, offsets, spelling
    return times + (columns["clock"].each(time_of_day) if "clock" in roles else 0.0), offsets, spelling


def _from_parts(table: Table, columns: dict[str, Column], spelling: str | None) -> tuple[np.ndarray, str]:
    def number(cell: str) -> float:
        digits = re.search(r"\d+", cell[:20])
        return min(int(digits[0]), 10_000) if digits else MONTHS.get(cell.lower(), np.nan)

    columns = {role: c for role, c in columns.items() if role not in ("hour", "minute", "clock")}
    part = {
        role: c.each(lambda cell: np.nan if cell in AVERAGES else number(cell)) for role, c in columns.items()
    }
    known = ~np.isnan(sum(part.values()))
    part = {role: np.where(known, values, 1).astype(int) for role, values in part.items()}
    month = part.get("month", 3 * part.get("quarter", 1) - 2)
    is_leap = np.any((month == 2) & (part.get("day") == 29))
    year = part.get("year", np.full(len(table), 1972 if is_leap else 1970))  # Without one, any will do.
    if {"year", "month"} <= part.keys() and not spelling:  # A trained model has one.
        questions.ask_about_years(table, year, part["month"])
    first = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    end = seconds(first + np.timedelta64(12 if part.keys() & {"week", "yday"} else 1, "M"))
    middle = times = seconds(first) + (part.get("day", part.get("yday", 1)) - 1) * DAY
    if "week" in part:
        monday, sunday = (week_start(year, part["week"], weekday) for weekday in (0, 6))
        is_iso = spelling != "%Y-%m-%d" and (monday + 3 * DAY < end).all()
        times, spelling = (monday, "%G-W%V") if is_iso else (sunday, "%Y-%m-%d")
        middle = times + 3 * DAY
    else:
        spelling = "%Y-%m-%d" if part.keys() & {"day", "yday"} else "%Y-%m"
    wrong = (month < 1) | (month > 12) | (middle < seconds(first)) | (middle >= end) | (year % 10_000 == 0)
    for row in np.flatnonzero(known & wrong)[:1] if part.keys() & {"year", "month"} else ():
        parts = ", ".join(f"{c.name} {c.cell(row)}" for c in columns.values())
        raise ValueError(f"{table.origin}, {table.place(row)}: {parts} is not a date")
    return np.where(known, times, np.nan), spelling


def week_start(year: np.ndarray, week: np.ndarray, weekday: int = 0) -> np.ndarray:
    """Week 1 holds the 4th of January. ISO's begin on Monday, and epidemiologists' on Sunday, weekday 6."""
    fourth = seconds((year - 1970).astype("datetime64[Y]")) + 3 * DAY
    return fourth - (fourth / DAY + 3 - weekday) % 7 * DAY + 7 * DAY * (week - 1)


def part_code(table: Table, roles: dict[str, str]) -> str:
    """The format of a part that is written with a letter, such as M{:02}."""
    found = filter(None, (re.fullmatch(r"([MQW])(\d+)", table.column(n).cell(0)) for n in roles.values()))
    return next((f"{match[1]}{{:0{len(match[2])}}}" for match in found), "")


def seconds(dates: np.ndarray) -> np.ndarray:
    return (dates.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def as_dates(times: np.ndarray) -> np.ndarray:
    return np.round(times * 1e6).astype(np.int64).astype("datetime64[us]")
