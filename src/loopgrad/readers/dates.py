"""Dates and times as people write them. A whole column settles the format, and pandas reads by it."""

import calendar
import re
import unicodedata
from collections.abc import Sequence
from datetime import datetime, time, timedelta, timezone
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from loopgrad.runtime.extras import require

# What a date's parts can mean, by their shapes: Y has four digits, j three and n fewer; b names a month;
# q follows a Q, and w a W. The meanings are strptime's letters.
_MEANINGS = {"Ynn": "Ymd", "nnY": "dmY mdY", "nnn": "dmy mdy ymd", "Yn": "Ym", "nY": "mY", "Yj": "Yj"}
_MEANINGS |= {"nbY": "dbY", "nbn": "dby", "bnY": "bdY", "bnn": "bdy", "Ybn": "Ybd", "bn": "by"}
_MEANINGS |= {
    "bY": "bY",
    "Yb": "Yb",
    "Yq": "Yq",
    "qY": "qY",
    "qn": "qy",
    "Yw": "GV",
    "wY": "VG",
    "Ywn": "GVu",
}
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
_DOTTED_CLOCK = re.compile(r"(?<=[-./]\d\d|\d{3})[ T]\d\d?(\.\d\d){1,2}$")  # after a date


class Dates(NamedTuple):
    values: np.ndarray  # datetime64[us], in UTC where a cell had an offset; NaT where a cell did not fit
    format: str  # as for --date-format
    offsets: np.ndarray  # seconds east of UTC; NaN where a cell had none


def time_of_day(cell: str) -> float | None:
    """The seconds since midnight for a cell that is only a time, such as ``2:30 PM`` or ``14.30.00``."""
    day, clock, _ = _split(cell.replace(".", ":") if cell.count(".") == 2 else cell)
    return clock if cell and not day else None


def is_date(cell: str) -> bool:
    day = _split(cell)[0]
    return not day.isdecimal() and any(_fitting([day], spelling) for spelling in formats(day))


def formats(day: str) -> list[str]:
    """The formats that a date's shape allows."""
    if day.isdecimal():
        return _DIGITS.get(len(day), "").split() if "17" <= day[:2] <= "20" else []
    if len(day) > 40 or re.fullmatch(r"[\d ,]*|[A-Za-z]+ \d\d?", day):
        return []
    pieces = re.split(r"([0-9]+|[A-Za-z]{3,})", day)
    marks, words = pieces[::2], pieces[1::2]
    if not all(re.fullmatch(r"[-/., 년월일年月日]*[MQWmqw]?", mark) for mark in marks):
        return []
    shapes = [
        "?nnjY?"[min(len(word), 5)] if word.isdecimal() else _LETTERS.get(word.lower(), "?") for word in words
    ]
    shapes = [mark[-1].lower() if mark.endswith(tuple("QWqw")) else s for mark, s in zip(marks, shapes)]
    found = []
    if shapes == ["n"] * 3 and marks[1:3] == [" ", "/"]:  # a fraction, 12 1/2
        return []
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
    unsplit = ~np.isnat(_parse(cells, whole)) if whole else np.zeros(len(cells), bool)
    texts, clocks, zones = zip(
        *((c, 0.0, np.nan) if is_whole else _split(c) for c, is_whole in zip(cells, unsplit))
    )
    which, days = require("pandas", "data").factorize(np.array(texts, object))
    months = {day[5:] for day in days if day[4:5] == "."}
    if "1" in months and not months & set("23456789") and (len(months) > 1 or usual == "%Y.%m"):
        # October has lost its zero, as in a column of numbers.
        days = np.array([re.sub(r"^\d{4}\.1$", r"\g<0>0", day) for day in days], object)
    best, read = _best_reading(days, given, usual, name)
    offsets = np.array(zones)
    late = np.round((clocks - np.nan_to_num(offsets)) * 1e6).astype(np.int64).astype("timedelta64[us]")
    values = (_in_one_run(read) if "%y" in best else read)[which] + late
    if "%z" in best:
        local = _parse([re.sub(r"(:\d\d[.\d]* ?)[-+][\d:]+", r"\1+0000", day) for day in days], best)
        offsets = ((local - read) / np.timedelta64(1, "s"))[which]
    # Rows that were added later are often spelled another way.
    rest = [i for i in np.flatnonzero(np.isnat(values)).tolist() if not given and is_date(cells[i])]
    if 0 < len(rest) < len(cells):
        values[rest], other_format, offsets[rest] = parse_dates([cells[i] for i in rest], name=name)
        is_early = values - values.astype("datetime64[M]") < np.timedelta64(12, "D")
        # A spreadsheet of another country converts, wrongly, just the dates up to the 12th.
        is_converted = len(rest) > 12 and rest in (
            np.flatnonzero(side).tolist() for side in (is_early, ~is_early)
        )
        if is_converted or {best[:5], other_format[:5]} in ({"%d/%m", "%m/%d"}, {"%d-%m", "%m-%d"}):
            raise ValueError(
                f"{name}: some dates have the day first and some the month, such as {cells[rest[0]]!r}; "
                "spell them alike, or name the right form with --date-format"
            )
        if ("%q" in best) != ("%q" in other_format):
            raise ValueError(f"{name}: quarters are mixed with other dates; keep the rows of one kind")
    return Dates(values, best, offsets)


def _best_reading(
    days: np.ndarray, given: str | None, usual: str | None, name: str
) -> tuple[str, np.ndarray]:
    """The format that fits the most days, and the days as it reads them."""
    known = [usual, re.split("[ T,]*%[HI]", usual)[0]] if usual else []
    sample = days[:: max(1, len(days) // 12)]
    spellings = [given] if given else [*dict.fromkeys(known + [s for day in sample for s in formats(day)])]
    # Several years with no week past 31 have something else: months and their average, or days.
    if max(day[4:] for day in days) <= "31" and len({day[:4] for day in days if day}) > 1:
        spellings = [s for s in spellings if s != "%G%V" or s in (given, usual)]
    counts = {s: _fitting(days, s) for s in spellings if _fitting(sample, s)}
    best = max(counts, key=counts.__getitem__, default=given or "%Y-%m-%d")
    read = _parse(days, best)
    for rival in (s for s in counts if "%d" in s and counts[s] == counts[best] and best not in (s, *known)):
        other = _parse(days, rival)
        differ = (other < read) | (other > read)
        if differ.any() and (not rival.startswith("%y") or _span(other) < _span(read)):
            raise ValueError(
                f"{name}: {days[differ][0]!r} can be read in two ways; "
                f"say which with --date-format '{best}' or --date-format '{rival}'"
            )
    return best, read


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


def _span(days: np.ndarray) -> np.timedelta64:
    return np.nanmax(days) - np.nanmin(days)


def _in_one_run(days: np.ndarray) -> np.ndarray:
    """Gives two-digit years the centuries that keep them closest together, the last from 1950 to 2049."""
    months, years = days.astype("datetime64[M]"), days.astype("datetime64[Y]").astype(int) + 1970
    seen = np.unique(years[~np.isnat(days)] % 100).tolist() or [0]
    _, last = max(((after - year) % 100, year) for year, after in zip(seen, seen[1:] + seen[:1]))
    last += 2000 if last < 50 else 1900
    return months + (12 * (last - (last - years) % 100 - years)).astype("timedelta64[M]") + (days - months)


def _split(cell: str) -> tuple[str, float, float]:
    """The date as written, the seconds since its midnight, and the offset from UTC or NaN."""
    cell = unicodedata.normalize("NFKC", cell[:80]).replace("Sept ", "Sep ").replace("Sept-", "Sep-")
    cell = _DOTTED_CLOCK.sub(lambda clock: clock[0].replace(".", ":"), cell)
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
    offset = past.utcoffset()
    return (since, np.nan if offset is None else offset.total_seconds()) if hours <= 24 else None


def _fitting(texts: Any, spelling: str) -> int:
    return int(np.sum(~np.isnat(_parse(texts, spelling))))


def _parse(texts: Any, spelling: str) -> np.ndarray:
    """NaT where a text does not fit. ``%q`` is a quarter, and a week stands for its Monday."""
    if "%q" in spelling:
        tries = {spelling.replace("%q", f"{q:0{width}}"): 3 * q - 2 for q in (1, 2, 3, 4) for width in (1, 2)}
        return np.fmin.reduce([_parse([f"{t} {m}" for t in texts], f"{s} %m") for s, m in tries.items()])
    if "%V" in spelling and "%u" not in spelling:
        return _parse([f"{text} 1" for text in texts], f"{spelling} %u")
    # pandas would look at the clock for "today", and guess at each text under the format "mixed".
    texts = ["" if text in ("now", "today") or "%" not in spelling else text for text in texts]
    try:
        read = require("pandas", "data").to_datetime(texts, format=spelling, errors="coerce", utc=True)
    except (ValueError, re.error):
        return np.full(len(texts), "NaT", "datetime64[us]")
    values = read.tz_convert(None).to_numpy("datetime64[us]", copy=True)
    # pandas 2 differs from pandas 3 in two ways. It holds only the years 1678 to 2261 ...
    for i in np.flatnonzero(np.isnat(values)):
        values[i] = _distant_date(texts[i], spelling)
    # ... and it lets a week 53 that the year lacks run on into the next year.
    for i in np.flatnonzero(~np.isnat(values)) if "%V" in spelling else ():
        if f"{values[i].item().isocalendar().year:04}" not in texts[i]:
            values[i] = np.datetime64("NaT", "us")
    return values


def _distant_date(text: str, spelling: str) -> np.datetime64:
    """The date, if it lies outside the years that pandas 2 can hold; otherwise NaT."""
    try:
        moment = datetime.strptime(text, spelling)
    except (ValueError, re.error):
        return np.datetime64("NaT", "us")
    if 1678 <= moment.year <= 2261:
        return np.datetime64("NaT", "us")
    offset = np.timedelta64(moment.utcoffset() or timedelta(), "us")
    return np.datetime64(moment.replace(tzinfo=None), "us") - offset
