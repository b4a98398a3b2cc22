"""Parses dates and times as people write them. A whole column settles the format, and pandas reads by it.

A cell is first split into its *day* (``25/03/2024``) and its *clock* (``14:30+09:00``). The shapes of a few
days suggest some formats, and the one that fits the most days is taken. A format, also called a *spelling*,
is in the codes of ``strptime``, with ``%q`` added for a quarter. ``Table.dates`` is the main caller.
"""

import calendar
import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime, time, timedelta, timezone
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.runtime.extras import require

# What a date's parts can mean (in strptime's letters), by their shapes. In a shape, Y is a number of four
# digits, j of three and n of fewer; b is a month's name; q is a number after a Q, and w one after a W.
_MEANINGS = {
    "Ynn": ["Ymd"],
    "nnY": ["dmY", "mdY"],
    "nnn": ["dmy", "mdy", "ymd"],
    "Yn": ["Ym"],
    "nY": ["mY"],
    "Yj": ["Yj"],
    "nbY": ["dbY"],
    "nbn": ["dby"],
    "bnY": ["bdY"],
    "bnn": ["bdy"],
    "Ybn": ["Ybd"],
    "bn": ["by"],
    "bY": ["bY"],
    "Yb": ["Yb"],
    "Yq": ["Yq"],
    "qY": ["qY"],
    "qn": ["qy"],
    "Yw": ["GV"],
    "wY": ["VG"],
    "Ywn": ["GVu"],
}
_SHAPE_OF_NUMBER = {1: "n", 2: "n", 3: "j", 4: "Y"}  # by its count of digits
_FORMATS_OF_DIGITS = {  # for a date without separators, by its length
    6: ["%Y%m", "%G%V"],
    7: ["%Y%j"],
    8: ["%Y%m%d"],
    10: ["%Y%m%d%H"],
    12: ["%Y%m%d%H%M"],
    14: ["%Y%m%d%H%M%S"],
}
_NAMES = {
    "B": list(calendar.month_name),
    "A": list(calendar.day_name),
    "b": list(calendar.month_abbr),
    "a": list(calendar.day_abbr),
}
_LETTER_OF_NAME = {name.lower(): letter for letter, names in _NAMES.items() for name in names}
_CLOCK = re.compile(
    r"(?:^|T|,? +)(오전|오후)? ?(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?) ?([AaPp][Mm])? ?"
    r"(?:(Z|(?:UTC|GMT)?[-+]\d\d(?::?\d\d)?|UTC|GMT)|[A-Z]{2,3}T)?$"
)
_DOTTED_CLOCK = re.compile(r"(?<=[-./]\d\d|\d{3})[ T]\d\d?(\.\d\d){1,2}$")  # after a date
_HOUR_CODE = re.compile("%[HI]")
_NO_DATE = np.datetime64("NaT", "us")
_YEARS_OF_PANDAS_2 = range(1678, 2262)

Texts = Sequence[str] | np.ndarray


class Dates(NamedTuple):
    """A column that was read as dates."""

    values: np.ndarray
    """datetime64[us]: in UTC where a cell had an offset, and NaT where a cell did not fit."""
    format: str
    """The format that fitted, as ``--date-format`` would give it."""
    offsets: np.ndarray
    """Seconds east of UTC; NaN where a cell had no offset."""


class _DayAndClock(NamedTuple):
    """A cell in its parts. One that has no clock is at midnight, with an offset of NaN."""

    day: str
    seconds: float = 0.0
    offset: float = np.nan


def time_of_day(cell: str) -> float | None:
    """The seconds since midnight for a cell that is only a time, such as ``2:30 PM`` or ``14.30.00``."""
    parts = _split_clock(cell.replace(".", ":") if cell.count(".") == 2 else cell)
    return parts.seconds if cell and not parts.day else None


def is_date(cell: str) -> bool:
    """Whether some format reads the cell. Bare digits do not count, since only a column can show that."""
    day = _split_clock(cell).day
    return not day.isdecimal() and any(_count_fitting([day], spelling) for spelling in possible_formats(day))


def possible_formats(day: str) -> list[str]:
    """The formats that a date's shape allows: ``%d/%m/%Y`` and ``%m/%d/%Y`` for ``01/02/2024``."""
    if day.isdecimal():
        has_century = "17" <= day[:2] <= "20"
        return _FORMATS_OF_DIGITS.get(len(day), []) if has_century else []
    if len(day) > 40 or re.fullmatch(r"[\d ,]*|[A-Za-z]+ \d\d?", day):  # a text, 1 234, or May 5
        return []
    pieces = re.split(r"([0-9]+|[A-Za-z]{3,})", day)
    marks, words = pieces[::2], pieces[1::2]  # Each word follows the mark of the same index.
    if not all(re.fullmatch(r"[-/., 년월일年月日]*[MQWmqw]?", mark) for mark in marks):
        return []
    shapes = [_shape(mark, word) for mark, word in zip(marks, words)]
    if shapes == ["n"] * 3 and marks[1:3] == [" ", "/"]:  # a fraction, 12 1/2
        return []

    found = []
    without_weekdays = re.sub("[aA]", "", "".join(shapes))
    for meaning in _MEANINGS.get(without_weekdays.replace("B", "b"), []):
        letters_of_numbers = iter(meaning.replace("b", ""))
        letters = [shape if shape in _NAMES else next(letters_of_numbers) for shape in shapes]
        found.append("".join(f"{mark}%{letter}" for mark, letter in zip(marks, letters)) + marks[-1])
    found = [spelling for spelling in found if not spelling.startswith("%m.%d")]  # With dots, days are first.
    if "May" in day:  # It is both a whole name and a short one.
        found += [spelling.replace("%b", "%B") for spelling in found]
    return found


def _shape(mark: str, word: str) -> str:
    """The letter for the look of one part of a date, such as Y for four digits; ``?`` if unknown.

    ``word`` is the part, and ``mark`` the text before it. A date's letters are looked up in ``_MEANINGS``.
    """
    if mark.endswith(tuple("QWqw")):
        return mark[-1].lower()
    if word.isdecimal():
        return _SHAPE_OF_NUMBER.get(len(word), "?")
    return _LETTER_OF_NAME.get(word.lower(), "?")


def parse_dates(
    cells: Sequence[str], given: str | None = None, usual: str | None = None, name: str = "the dates"
) -> Dates:
    """Reads a column's distinct cells as dates.

    Args:
        cells: The cells.
        given: The user's ``--date-format``. Without it, the format that fits the most cells is taken.
        usual: The format that a model saw in training. It settles whether the day or the month is first.
        name: What errors call the column.
    """
    # A format with an hour in it reads the whole cell. Cells that it does not fit are split as usual.
    with_hour = next(
        (spelling for spelling in (given, usual) if spelling and _HOUR_CODE.search(spelling)), None
    )
    stays_whole = ~np.isnat(_parse(cells, with_hour)) if with_hour else np.zeros(len(cells), bool)
    parts = [_DayAndClock(cell) if whole else _split_clock(cell) for cell, whole in zip(cells, stays_whole)]

    day_of_cell, days = require("pandas", "data").factorize(np.array([part.day for part in parts], object))
    days = _restore_october(days, usual)
    spelling, dates = _best_reading(days, given, usual, name)
    offsets = np.array([part.offset for part in parts])
    seconds = np.array([part.seconds for part in parts]) - np.nan_to_num(offsets)
    since_midnight = np.round(seconds * 1e6).astype(np.int64).astype("timedelta64[us]")
    values = (_choose_centuries(dates) if "%y" in spelling else dates)[day_of_cell] + since_midnight
    if "%z" in spelling:  # pandas gives only UTC, so the offsets come from a second reading without them.
        local = _parse([re.sub(r"(:\d\d[.\d]* ?)[-+][\d:]+", r"\1+0000", day) for day in days], spelling)
        offsets = ((local - dates) / np.timedelta64(1, "s"))[day_of_cell]

    # Rows that were added later are often spelled another way.
    rest = [] if given else [i for i in np.flatnonzero(np.isnat(values)).tolist() if is_date(cells[i])]
    if 0 < len(rest) < len(cells):
        values[rest], other_spelling, offsets[rest] = parse_dates([cells[i] for i in rest], name=name)
        is_swapped = {spelling[:5], other_spelling[:5]} in ({"%d/%m", "%m/%d"}, {"%d-%m", "%m-%d"})
        if is_swapped or _splits_at_the_12th(values, rest):
            raise ValueError(
                f"{name}: some dates have the day first and some the month, such as {cells[rest[0]]!r}; "
                f"spell them alike, or name the right form with {option('date_format')}"
            )
        if ("%q" in spelling) != ("%q" in other_spelling):
            raise ValueError(f"{name}: quarters are mixed with other dates; keep the rows of one kind")
    return Dates(values, spelling, offsets)


def _restore_october(days: np.ndarray, usual: str | None) -> np.ndarray:
    """Turns ``2024.1`` back into ``2024.10`` among months such as ``2024.09`` that were saved as numbers."""
    months = {day[5:] for day in days if day[4:5] == "."}
    if "1" in months and not months & set("23456789") and (len(months) > 1 or usual == "%Y.%m"):
        return np.array([re.sub(r"^\d{4}\.1$", r"\g<0>0", day) for day in days], object)
    return days


def _splits_at_the_12th(values: np.ndarray, indices: list[int]) -> bool:
    """Whether ``indices`` are exactly the dates up to the 12th of a month, or exactly the others.

    A spreadsheet of another country leaves this trace. It takes the day for the month wherever it can, and
    leaves the other dates as text.
    """
    is_early = values - values.astype("datetime64[M]") < np.timedelta64(12, "D")
    sides = np.flatnonzero(is_early).tolist(), np.flatnonzero(~is_early).tolist()
    return len(indices) > 12 and indices in sides


def _best_reading(
    days: np.ndarray, given: str | None, usual: str | None, name: str
) -> tuple[str, np.ndarray]:
    """The format that fits the most days, and the days as it reads them. A tie that matters is a question."""
    known = [usual, re.split("[ T,]*%[HI]", usual)[0]] if usual else []  # with its clock, and without
    sample = days[:: max(1, len(days) // 12)]
    suggested = [spelling for day in sample for spelling in possible_formats(day)]
    spellings = [given] if given else list(dict.fromkeys(known + suggested))
    # Several years with no week past 31 have something else: months and their average, or days.
    if max(day[4:] for day in days) <= "31" and len({day[:4] for day in days if day}) > 1:
        spellings = [spelling for spelling in spellings if spelling != "%G%V" or spelling in (given, usual)]
    counts = {each: _count_fitting(days, each) for each in spellings if _count_fitting(sample, each)}
    best = max(counts, key=counts.__getitem__, default=given or "%Y-%m-%d")
    dates = _parse(days, best)

    for rival, count in counts.items():
        if best in (rival, *known) or "%d" not in rival or count < counts[best]:
            continue
        other = _parse(days, rival)
        differ = (other < dates) | (other > dates)  # unlike !=, false for NaT
        # A two-digit year seldom comes first, so that reading counts only if it draws the dates together.
        if differ.any() and (not rival.startswith("%y") or _span(other) < _span(dates)):
            raise ValueError(
                f"{name}: {days[differ][0]!r} can be read in two ways; say which with "
                f"{option('date_format', best)} or {option('date_format', rival)}"
            )
    return best, dates


def write_date(moment: datetime, spelling: str, with_clock: bool = False, offset: float = np.nan) -> str:
    """Spells a local time as ``parse_dates`` reads it. ``offset`` is in seconds east of UTC, or NaN."""
    if not np.isnan(offset):
        moment = moment.replace(tzinfo=timezone(timedelta(seconds=offset)))
    spelling = spelling.replace("%q", str((moment.month + 2) // 3))
    # A directive at a time: on Windows, strftime refuses characters that the locale lacks.
    text = re.sub("%.", lambda directive: moment.strftime(directive[0]), spelling)
    if with_clock and not _HOUR_CODE.search(spelling):
        return f"{text} {moment.timetz().isoformat()}"
    return text


def _span(dates: np.ndarray) -> np.timedelta64:
    """The time from the first date to the last. Of two readings of a column, the shorter is likelier."""
    return np.nanmax(dates) - np.nanmin(dates)


def _choose_centuries(dates: np.ndarray) -> np.ndarray:
    """Gives two-digit years the centuries that keep them closest together, the last from 1950 to 2049."""
    months = dates.astype("datetime64[M]")
    years = dates.astype("datetime64[Y]").astype(int) + 1970
    seen = np.unique(years[~np.isnat(dates)] % 100).tolist() or [0]
    # On a circle of 100 years, the last year is the one before the widest gap.
    _, last = max(((after - year) % 100, year) for year, after in zip(seen, seen[1:] + seen[:1]))
    last += 2000 if last < 50 else 1900
    chosen = last - (last - years) % 100
    return months + (12 * (chosen - years)).astype("timedelta64[M]") + (dates - months)


def _split_clock(cell: str) -> _DayAndClock:
    """Splits a cell into the date as written, the seconds since its midnight, and the offset from UTC."""
    cell = unicodedata.normalize("NFKC", cell[:80]).replace("Sept ", "Sep ").replace("Sept-", "Sep-")
    cell = _DOTTED_CLOCK.sub(lambda clock: clock[0].replace(".", ":"), cell)
    found = _CLOCK.search(cell) if ":" in cell else None
    if found and (clock := _read_clock(*found.groups())):
        return _DayAndClock(cell[: found.start()], *clock)
    return _DayAndClock(cell)


@lru_cache(maxsize=4096)
def _read_clock(korean_half: str, hour: str, rest: str, half: str, zone: str) -> tuple[float, float] | None:
    """The seconds since midnight and the offset (or NaN), from the groups of ``_CLOCK``; None if invalid."""
    hours = int(hour)
    if half_of_day := korean_half or half:
        hours = hours % 12 + (12 if half_of_day.lower() in ("pm", "오후") else 0)
    iso_zone = (zone.lstrip("UTCGM") or "Z") if zone else ""
    try:
        past = time.fromisoformat(f"00{rest}{iso_zone}")  # The hour is left out, since it may be 24.
    except ValueError:
        return None
    if hours > 24:
        return None
    seconds = 3600 * hours + 60 * past.minute + past.second + past.microsecond / 1e6
    offset = past.utcoffset()
    return seconds, np.nan if offset is None else offset.total_seconds()


def _count_fitting(texts: Texts, spelling: str) -> int:
    """How many of the texts this format reads as dates, by which rival formats are ranked."""
    return int(np.sum(~np.isnat(_parse(texts, spelling))))


def _parse(texts: Texts, spelling: str) -> np.ndarray:
    """The texts as datetime64[us], NaT where one does not fit. A quarter or a week gives its first day."""
    if "%q" in spelling:
        # pandas has no code for a quarter. So try each one as literal text, with its first month appended.
        readings = []
        for quarter in (1, 2, 3, 4):
            with_month = [f"{text} {3 * quarter - 2}" for text in texts]
            for written in (f"{quarter}", f"0{quarter}"):
                readings.append(_parse(with_month, spelling.replace("%q", written) + " %m"))
        return np.fmin.reduce(readings)
    if "%V" in spelling and "%u" not in spelling:
        return _parse([f"{text} 1" for text in texts], f"{spelling} %u")

    # pandas would look at the clock for "today", and guess at each text under the format "mixed".
    texts = ["" if text in ("now", "today") or "%" not in spelling else text for text in texts]
    try:
        read = require("pandas", "data").to_datetime(texts, format=spelling, errors="coerce", utc=True)
    except (ValueError, re.error):
        return np.full(len(texts), _NO_DATE)
    values = read.tz_convert(None).to_numpy("datetime64[us]", copy=True)

    # pandas 2 differs from pandas 3 in two ways. It cannot hold distant years ...
    for i in np.flatnonzero(np.isnat(values)):
        values[i] = _distant_date(texts[i], spelling)
    # ... and it lets a week 53 that the year lacks run on into the next year.
    if "%V" in spelling:
        for i in np.flatnonzero(~np.isnat(values)):
            if f"{values[i].item().isocalendar().year:04}" not in texts[i]:
                values[i] = _NO_DATE
    return values


def _distant_date(text: str, spelling: str) -> np.datetime64:
    """The date, if it lies outside the years that pandas 2 can hold; otherwise NaT."""
    try:
        moment = datetime.strptime(text, spelling)
    except (ValueError, re.error):
        return _NO_DATE
    if moment.year in _YEARS_OF_PANDAS_2:
        return _NO_DATE
    offset = np.timedelta64(moment.utcoffset() or timedelta(), "us")
    return np.datetime64(moment.replace(tzinfo=None), "us") - offset
