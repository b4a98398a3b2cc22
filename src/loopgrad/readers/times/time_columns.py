"""Finds the columns of a table that tell the time, where ``--time`` names at most one.

The result is each such column's name by its role, which ``row_times`` defines and reads. In order of
preference, the time is a column of dates, named parts such as year and month, or a column of numbers.
"""

import re
from collections.abc import Sequence

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.columns import fits_date_format, name_words
from loopgrad.readers.dates import parse_dates, possible_formats
from loopgrad.readers.table import Column, Table, name_key
from loopgrad.readers.times import questions
from loopgrad.readers.times.date_math import DAY
from loopgrad.readers.times.row_times import COUNTED_DATES

PART_NAMES = {
    "year": {"year", "yr", "yy", "yyyy", "jahr", "isoyear", "epiyear", "mmwryear", "년", "연도", "년도"},
    "quarter": {"quarter", "qtr", "분기"},
    "month": {"month", "mnth", "mon", "mo", "mm", "monat", "월"},
    "week": {"week", "wk", "weekofyear", "weeknumber", "isoweek", "epiweek", "mmwrweek", "kw", "주", "주차"},
    "day": {"day", "dy", "dd", "tag", "일"},
    "yday": {"doy", "dayofyear", "yday", "jday", "julianday"},
    "hour": {"hour", "hr", "hh", "stunde", "시"},
    "minute": {"minute", "min", "분"},
}
"""The names of the columns that hold each part of a time, largest part first."""

_DATES_IN_PARTS = [  # the first that the table has is taken
    ["year", "month", "day"],
    ["year", "yday"],
    ["year", "week"],
    ["year", "month"],
    ["year", "quarter"],
    ["month", "day", "hour"],
    ["yday", "hour"],
]
_PART_OF_LETTER = {"M": "month", "Q": "quarter", "W": "week"}
_DATE_NAMES = {"date", "datetime", "timestamp", "ds", "yyyymmdd", "datum", "날짜", "일자", "일시"}
_TIME_NAMES = _DATE_NAMES | {"time", "times", "t", "step", "timestep", "timeidx", "period", "week", "시간"}
_TIME_NAMES |= {"timeperiod", "year", "quarter", "month", "day", "hour", "연도", "시점"}
_YEAR_AND_MONTH_NAMES = {"ym", "년월", "연월"}


def find_time_columns(table: Table, columns: Sequence[Column], given: Column | None) -> dict[str, str]:
    """The names of the time's columns by role, from among ``columns``; empty if the table has no time.

    ``given`` is the column that ``--time`` names, which may still be joined by others, such as its hour.
    """
    return _find_dates(table, columns, given) or _find_numbers(table, columns, given)


def _find_dates(table: Table, columns: Sequence[Column], given: Column | None) -> dict[str, str]:
    """A column of dates or a date's parts, with any time of day that stands beside them."""
    parts = named_parts(table, columns)
    clocks = [column for column in columns if column.holds == "clocks"]
    dated = [
        column for column in ([given] if given else columns) if has_dates(table, column, column is given)
    ]
    if not (given or clocks or "hour" in parts or len(table) == 1):
        dated = [c for c in dated if len(c.distinct) > 1]  # One date for all rows tells when they were saved.

    if dated:
        date = max(dated, key=_rank_as_the_time)
        questions.ask_about_periods(table, date)
        found, is_whole_days = {"date": date}, _has_whole_days(date)
        needs_hour = len(date.distinct) < len(table)
    else:
        roles = next((roles for roles in _DATES_IN_PARTS if set(roles) <= parts.keys()), [])
        found = {role: parts[role] for role in roles}
        if given and (given not in found.values() or len(given.distinct) == len(table)):
            return {}
        is_whole_days, needs_hour = "day" in found or "yday" in found, True

    if is_whole_days and clocks and "hour" not in found:
        found["clock"] = clocks[0]
    elif is_whole_days and needs_hour and "hour" in parts:
        found |= {role: parts[role] for role in ("hour", "minute") if role in parts}
    names = {role: column.name for role, column in found.items()}
    if "hour" in found and np.nanmax(table.numbers(found["hour"])) > 24:
        raise ValueError(
            f"{table.origin}: column {names['hour']!r} goes past 24; if it numbers the periods of a day or "
            f"holds times such as 1330, pass {option('time', list(names.values()))}, or write 1330 as 13:30"
        )
    return names


def _find_numbers(table: Table, columns: Sequence[Column], given: Column | None) -> dict[str, str]:
    """A column of plain numbers, of times of day, or of dates that are kept as a count of days or seconds."""
    if table.date_format:
        raise ValueError(
            f"{table.origin}: no column of times fits {option('date_format', table.date_format)}"
        )
    candidates = [column for column in columns if column.holds == "numbers" and _counts_time(column)]
    if not candidates and table.indexed == 1:
        candidates = [column for column in columns if _is_running_index(column)]
    candidates += [column for column in columns if column.holds == "clocks"]
    found = given or max(candidates, key=lambda column: len(column.distinct), default=None)

    if found is None:
        for column in columns:
            if column.holds == "words" and (
                name_key(column.name) in _DATE_NAMES or questions.looks_like_times(column)
            ):
                questions.ask_about_unread(table, column)
        return {}
    if found.holds == "words":
        questions.ask_about_unread(table, found)
    if found.holds == "clocks":
        return {"clock": found.name}

    questions.ask_about_periods(table, found)
    name = name_key(found.name)
    for role, count in COUNTED_DATES.items():
        # Under "time" or "day", 45000 may be a plain count, but no count is as large as a Unix time.
        is_named = name in _DATE_NAMES or (count.unit != DAY and name in ("time", "month", "day"))
        if is_named and count.covers(found.numbers):
            return {role: found.name}
    if given is None and (name in _DATE_NAMES or name == "month"):
        questions.ask_about_digits(table, found)
    return {"number": found.name}


def _rank_as_the_time(column: Column) -> tuple[bool, bool, bool]:
    """Orders several columns of dates: the greatest is taken as the time."""
    return len(column.distinct) > 1, column.holds == "dates", name_key(column.name) in _DATE_NAMES


def _has_whole_days(column: Column) -> bool:
    """Whether dates have no time of day. Workbooks and frames give a day as its midnight, repeated.

    Only then may another column, such as the hour, add the time of day.
    """
    with_clock = [cell for cell in column.distinct[:100] if ":" in cell]
    repeats = len(column.distinct) < len(column)
    return not with_clock or (repeats and all(" 00:00:00" in cell for cell in with_clock))


def _is_running_index(column: Column) -> bool:
    """Whether the column is a frame's unnamed index, and only rises or only falls.

    Such an index serves as the time where no column is named like one.
    """
    return column.name == "index" and abs(np.sign(np.diff(column.numbers)).sum()) == len(column) - 1


def _counts_time(column: Column) -> bool:
    """Whether a column of numbers is named like a time, or runs through years."""
    key = name_key(column.name)
    is_quarter_of_year = key == "quarter" and np.nanmax(column.numbers) <= 4
    return (key in _TIME_NAMES and not is_quarter_of_year) or has_years(column)


def has_years(column: Column) -> bool:
    """Whether a column runs through seven or more years: forwards at one a row, or backwards."""
    years = column.numbers[(column.numbers > 1500) & (column.numbers < 2100)]
    if len(years) < max(7, 0.8 * len(column)):
        return False
    steps = np.diff(years)
    return bool(np.ptp(years) >= 6 and (np.mean(steps == 1) > 0.8 or np.isin(steps, (-1, 0)).all()))


def named_parts(table: Table, columns: Sequence[Column]) -> dict[str, Column]:
    """The columns that hold parts of a time, known by their names or by codes such as M01, Q1 and W44."""
    parts = {}
    for column in reversed(columns):  # so that the first of two columns for one part stays
        role = next((role for role, names in PART_NAMES.items() if name_key(column.name) in names), None)
        is_words = column.holds == "words"
        if is_words and all(re.fullmatch(r"[MQW]\d\d?|", cell) for cell in column.distinct):
            parts[_PART_OF_LETTER[max(column.distinct)[0]]] = column
        elif column.name == "mm" and any(other.name == "MM" for other in columns):
            parts["minute"] = column
        elif role and (column.holds == "numbers" or (is_words and role in ("month", "quarter"))):
            parts[role] = column
    if "day" in parts and "month" not in parts:
        counts_through_the_year = "year" not in parts or np.nanmax(table.numbers(parts["day"])) > 31
        if counts_through_the_year:
            parts["yday"] = parts["day"]
    return parts


def has_dates(table: Table, column: Column, is_given: bool) -> bool:
    """Whether a column holds dates. ``is_given`` says that the user named it with ``--time``."""
    if "week" in name_key(column.name) and re.fullmatch(r"\d{4}-\d\d", column.cell(0)):
        return True
    if column.holds != "numbers" or table.date_format:
        return column.holds == "dates" or fits_date_format(table, column)
    has_time_name = bool((_TIME_NAMES | _YEAR_AND_MONTH_NAMES).intersection(name_words(column.name)))
    return _numbers_are_dates(column, is_expected=is_given or has_time_name)


def _numbers_are_dates(column: Column, is_expected: bool) -> bool:
    """Whether numbers such as 20240131 and 2024.01 are dates. Unless that is expected, they must be many."""
    first = column.cell(0) if column.floats is None else str(column.floats[0]).removesuffix(".0")
    if not re.fullmatch(r"\d{6,14}|\d{4}\.\d\d?", first) or not possible_formats(first):
        return False
    cells = [cell for cell in column.distinct[:500] if cell[:1].isdecimal()]
    lengths = {len(cell) + cell.endswith(".1") for cell in cells}  # October, as a number, ends in .1
    if len(lengths) != 1 or (lengths == {6} and "." in first):  # 2024.2 may be a quarter
        return False
    if not is_expected:
        is_day_of_year = lengths == {7} and "." not in first  # Too many other numbers look like 2024031.
        if is_day_of_year or len(cells) < (8 if len(first) > 7 else 20):
            return False
    # A year's average may be written as month 13, and not every calendar's week 53 is ISO's.
    usual = [cell for cell in cells if cell[4:] not in ("13", "53")] or cells
    return not np.isnat(parse_dates(usual).values).any()


def part_code(table: Table, roles: dict[str, str]) -> str:
    """The format of a part that is written with a letter, such as ``M{:02}`` for M01; or an empty text.

    The clock keeps it, so that forecasts' times are written as the table wrote its own.
    """
    for name in roles.values():
        if coded := re.fullmatch(r"([MQW])(\d+)", table.column(name).cell(0)):
            return f"{coded[1]}{{:0{len(coded[2])}}}"
    return ""
