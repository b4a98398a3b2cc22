"""Dates and times as people write them. A whole column settles which number is the day."""

import calendar
import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime, time, timedelta, timezone
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

# What a date's parts can mean, by their shapes: Y has four digits, j three and n fewer; b names a month;
# q follows a Q, and w a W. The meanings are strptime's letters.
_MEANINGS = {"Ynn": "Ymd", "nnY": "dmY mdY", "nnn": "dmy mdy ymd", "Yn": "Ym", "nY": "mY", "Yj": "Yj"}
_MEANINGS |= {"nbY": "dbY", "nbn": "dby", "bnY": "bdY", "bnn": "bdy", "Ybn": "Ybd", "bn": "by"}
_MEANINGS |= {"bY": "bY", "Yb": "Yb", "Yq": "Yq", "qY": "qY", "Yw": "GV", "wY": "VG", "Ywn": "GVu"}
_DIGITS = {6: "%Y%m %G%V", 7: "%Y%j", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_NAMES: dict[str, Any] = {
    "B": calendar.month_name,
    "A": calendar.day_name,
    "b": calendar.month_abbr,
    "a": calendar.day_abbr,
}
_LETTERS = {name.lower(): letter for letter, names in _NAMES.items() for name in names}
_CLOCK = re.compile(
    r"(?:^|T|,? +)(오전|오후)? ?(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?) ?([AaPp][Mm])? ?"
    r"(?:(Z|(?:UTC|GMT)?[-+]\d\d(?::?\d\d)?|UTC|GMT)|[A-Z]{2,3}T)?$"
)


class Dates(NamedTuple):
    values: np.ndarray  # datetime64[us], in UTC where a cell had an offset; NaT where a cell did not fit
    format: str  # as for --date-format
    offsets: np.ndarray  # seconds east of UTC; NaN where a cell had none


def time_of_day(cell: str) -> float | None:
    """The seconds since midnight for a cell that holds only a time, such as ``14:30`` or ``2:30 PM``."""
    day, clock, _ = _split(cell)
    return clock if cell and not day else None


def is_date(cell: str) -> bool:
    day = _split(cell)[0]
    return not day.isdecimal() and any(_parse(day, spelling) for spelling in formats(day))


def formats(day: str) -> list[str]:
    """The formats that a date's shape allows."""
    if day.isdecimal():
        return _DIGITS.get(len(day), "").split() if "17" <= day[:2] <= "20" else []
    if len(day) > 40 or re.fullmatch(r"[\d ,]*|[A-Za-z]+ \d\d?", day):
        return []
    pieces = re.split(r"([0-9]+|[A-Za-z]{3,})", day)
    marks, words = pieces[::2], pieces[1::2]
    if not all(re.fullmatch(r"[-/., 년월일年月日]*[MQW]?", mark) for mark in marks):
        return []
    shapes = [
        "?nnjY?"[min(len(word), 5)] if word.isdecimal() else _LETTERS.get(word.lower(), "?") for word in words
    ]
    shapes = [mark[-1].lower() if mark.endswith(("Q", "W")) else s for mark, s in zip(marks, shapes)]
    found = []
    for meaning in _MEANINGS.get(re.sub("[aA]", "", "".join(shapes)).replace("B", "b"), "").split():
        letters = iter(meaning.replace("b", ""))
        parts = [
            f"{mark}%{shape if shape in 'aAbB' else next(letters)}" for mark, shape in zip(marks, shapes)
        ]
        found.append("".join(parts) + marks[-1])
    # With dots the day is first. May is both a whole name and a short one.
    found = [spelling for spelling in found if not spelling.startswith("%m.%d")]
    return found + [spelling.replace("%b", "%B") for spelling in found if "May" in day]


def parse_dates(
    cells: Sequence[str], given: str | None = None, usual: str | None = None, name: str = "the dates"
) -> Dates:
    """Reads distinct cells by the format ``given``, or else by the one that fits the most of them.

    Where the day could be in either of two places, ``usual`` settles it, or it is an error.
    """
    whole = next((s for s in (given, usual) if s and re.search("%[HI]", s)), None)  # it reads the clock too
    parts = [(cell, 0.0, np.nan) if whole and _parse(cell, whole) else _split(cell) for cell in cells]
    days = list(dict.fromkeys(day for day, _, _ in parts))
    sample = days[:: max(1, len(days) // 12)]
    known = [usual, re.split("[ T,]*%[HI]", usual)[0]] if usual else []
    spellings = [given] if given else dict.fromkeys(known + [s for day in sample for s in formats(day)])
    readings = {s: [_parse(day, s) for day in days] for s in spellings if any(_parse(d, s) for d in sample)}
    best = max(readings, key=lambda s: sum(map(bool, readings[s])), default=given or "%Y-%m-%d")
    read = readings.get(best, [None] * len(days))
    for rival, other in readings.items():
        is_rival = "%d" in rival and best not in known and sum(map(bool, other)) == sum(map(bool, read))
        if is_rival and other != read and (not rival.startswith("%y") or _span(other) < _span(read)):
            raise ValueError(
                f"{name}: {next(day for day, a, b in zip(days, read, other) if a != b)!r} can be read in "
                f"two ways; say which with --date-format '{best}' or --date-format '{rival}'"
            )
    found = dict(zip(days, _in_one_run(read) if "%y" in best else read))
    midnights = [found[day] for day, _, _ in parts]
    offsets = np.array([o if not m or not m.tzinfo else _offset(m) for m, (_, _, o) in zip(midnights, parts)])
    late = np.array([clock for _, clock, _ in parts]) - np.nan_to_num(offsets)
    values = np.array([m and m.replace(tzinfo=None) for m in midnights], "datetime64[us]")
    values += np.round(late * 1e6).astype(np.int64).astype("timedelta64[us]")
    # Rows that were added later are often spelled another way.
    rest = [i for i in np.flatnonzero(np.isnat(values)).tolist() if not given and is_date(cells[i])]
    if 0 < len(rest) < len(cells):
        values[rest], other_format, offsets[rest] = parse_dates([cells[i] for i in rest], name=name)
        if {best[:5], other_format[:5]} in ({"%d/%m", "%m/%d"}, {"%d-%m", "%m-%d"}):
            raise ValueError(
                f"{name}: some dates have the day first and some the month, such as {cells[rest[0]]!r}; "
                "spell them alike, or name the right form with --date-format"
            )
    return Dates(values, best, offsets)


def write_date(moment: datetime, spelling: str, with_clock: bool = False, offset: float = np.nan) -> str:
    """Spells a local time as ``parse_dates`` reads it."""
    if not np.isnan(offset):
        moment = moment.replace(tzinfo=timezone(timedelta(seconds=offset)))
    spelling = spelling.replace("%q", str((moment.month + 2) // 3))
    # A directive at a time: on Windows, strftime refuses characters that the locale lacks.
    text = re.sub("%.", lambda directive: moment.strftime(directive[0]), spelling)
    return (
        f"{text} {moment.timetz().isoformat()}" if with_clock and not re.search("%[HI]", spelling) else text
    )


def _offset(moment: datetime) -> float:
    return (moment.utcoffset() or timedelta()).total_seconds()


def _span(days: list[datetime | None]) -> timedelta:
    return max(filter(None, days)) - min(filter(None, days))


def _in_one_run(days: list[datetime | None]) -> list[datetime | None]:
    """Gives two-digit years the centuries that keep them closest together, the last from 1950 to 2049."""
    years = sorted({day.year % 100 for day in days if day}) or [0]
    _, last = max(((after - year) % 100, year) for year, after in zip(years, years[1:] + years[:1]))
    last += 2000 if last < 50 else 1900
    return [day and day.replace(year=last - (last - day.year) % 100) for day in days]


def _split(cell: str) -> tuple[str, float, float]:
    """The date as written, the seconds since its midnight, and the offset from UTC or NaN."""
    cell = unicodedata.normalize("NFKC", cell[:80]).replace("Sept ", "Sep ").replace("Sept-", "Sep-")
    found = _CLOCK.search(cell) if ":" in cell else None
    clock = found and _clock(*found.groups())
    return (cell[: found.start()], *clock) if found and clock else (cell, 0.0, np.nan)


@lru_cache(maxsize=4096)
def _clock(before: str, hour: str, rest: str, half: str, zone: str) -> tuple[float, float] | None:
    hours = (
        int(hour) % 12 + 12 * ((before or half).lower() in ("pm", "오후")) if before or half else int(hour)
    )
    try:
        past = time.fromisoformat("00" + rest + ((zone.lstrip("UTCGM") or "Z") if zone else ""))
    except ValueError:
        return None
    since = 3600 * hours + 60 * past.minute + past.second + past.microsecond / 1e6
    return (since, _offset(datetime.combine(datetime.min, past)) if zone else np.nan) if hours <= 24 else None


def _parse(text: str, spelling: str) -> datetime | None:
    if "%q" in spelling:
        text = re.sub(r"Q0?([1-4])", lambda quarter: f"Q{int(quarter[1]) * 3 - 2:02}", text)
    if "%V" in spelling and "%u" not in spelling:  # A week stands for its Monday.
        text, spelling = text + " 1", spelling + " %u"
    try:
        return datetime.strptime(text, spelling.replace("%q", "%m"))
    except (ValueError, re.error):
        return None
