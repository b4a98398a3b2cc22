"""Dates and times as people write them. A whole column settles which number is the day."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from functools import lru_cache

import numpy as np

_DAY_FIRST = [f"%d{s}%m{s}{year}" for year in ("%Y", "%y") for s in "/-."]
_MONTH_FIRST = [f"%m{s}%d{s}{year}" for year in ("%Y", "%y") for s in "/-"]
_NAMED = ["%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %y", "%d%b%Y", "%b %d, %Y", "%b %d %Y", "%b %Y", "%b-%Y"]
_NAMED += ["%b-%y", "%Y-%b", "%Y %b", "%Y-%b-%d"]
QUARTERS = ["%YQ%q", "%Y-Q%q", "%Y Q%q", "Q%q %Y"]
FORMATS = [
    *["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y. %m. %d.", "%Y. %m. %d", "%Y.%m.%d.", "%Y-%m", "%Y/%m"],
    *["%m/%Y", "%m-%Y", "%YM%m", "%Y년 %m월 %d일", "%Y년 %m월", "%Y年%m月%d日", "%Y年%m月"],
    *_DAY_FIRST,
    *_MONTH_FIRST,
    *_NAMED,
    *[named.replace("%b", "%B") for named in _NAMED],
    *QUARTERS,
    *["%a, %d %b %Y", "%a %d %b %Y", "%a, %b %d, %Y", "%a %b %d %Y"],
    *["%A, %d %B %Y", "%A %d %B %Y", "%A, %B %d, %Y"],
]
_CLOCK = re.compile(
    r"(?:^|T|,? +)(?P<before>오전|오후)? ?(?P<hour>\d{1,2})(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)"
    r" ?(?P<half>[AaPp][Mm])? ?(?P<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?$"
)
_HAS_A_DATE = re.compile(r"\d[-/. 년年QM]+ ?\d|\d[- ]?[A-Za-z]{3}|[A-Za-z]{3}[- ]\d")


@dataclass(frozen=True)
class Dates:
    values: np.ndarray  # datetime64[us], NaT where a cell did not fit
    format: str  # as for --date-format
    zoned: bool = False  # cells had offsets, and the values are in UTC


def time_of_day(cell: str) -> timedelta | None:
    """The time since midnight for a cell that holds only a time, such as ``14:30`` or ``2:30 PM``."""
    day, clock, _ = _split(cell)
    return clock if cell and not day else None


def is_date(cell: str) -> bool:
    if len(cell) > 56 or not _HAS_A_DATE.search(cell):
        return False
    return any(_day(_split(cell)[0], spelling) for spelling in FORMATS)


def parse_dates(
    cells: Sequence[str], given: str | None = None, usual: str | None = None, name: str = "the dates"
) -> Dates:
    """Reads distinct cells by the format ``given``, or else by the one that fits the most of them.

    Where day and month could be either way round, ``usual`` settles it, or it is an error.
    """
    if not given and usual and re.search("%[HI]", usual):
        if any(_day(cell, usual) for cell in cells[:12]):
            return _with_others(parse_dates(cells, usual), cells, name)
        usual = re.split("[ T,]*%[HI]", usual)[0]
    parts = [_split(cell) for cell in cells]
    if given and re.search("%[HI]", given):
        parts = [(cell, timedelta(), False) for cell in cells]
    days = list(dict.fromkeys(day for day, _, _ in parts))
    sample = days[:: max(1, len(days) // 12)]
    spellings = [given] if given else dict.fromkeys([*([usual] if usual else []), *FORMATS])
    readings = {s: [_day(day, s) for day in days] for s in spellings if any(_day(day, s) for day in sample)}
    if not readings:
        return Dates(np.full(len(cells), "NaT", "datetime64[us]"), given or FORMATS[0])
    fits = {spelling: sum(day is not None for day in read) for spelling, read in readings.items()}
    best = max(fits, key=fits.__getitem__)
    for rival, read in readings.items():
        if fits[rival] == fits[best] and read != readings[best] and best != usual:
            cell = next(day for day, a, b in zip(days, read, readings[best]) if a != b)
            raise ValueError(
                f"{name}: {cell!r} could have the day or the month first; "
                f"say which with --date-format '{best}' or --date-format '{rival}'"
            )
    known = dict(zip(days, _in_one_run(readings[best]) if "%y" in best else readings[best]))
    moments = [midnight + clock if (midnight := known[day]) else None for day, clock, _ in parts]
    zoned = "%z" in best or any(zoned for _, _, zoned in parts)
    dates = Dates(np.array(moments, "datetime64[us]"), best, zoned)
    return dates if given else _with_others(dates, cells, name)


def _with_others(dates: Dates, cells: Sequence[str], name: str) -> Dates:
    """Rows that were added later are often spelled another way."""
    rest = [i for i in np.flatnonzero(np.isnat(dates.values)).tolist() if _HAS_A_DATE.search(cells[i])]
    if rest:
        others = parse_dates([cells[i] for i in rest], name=name)
        dates.values[rest], swapped = others.values, {dates.format[:5], others.format[:5]}
        if swapped in ({"%d/%m", "%m/%d"}, {"%d-%m", "%m-%d"}):
            raise ValueError(
                f"{name}: some dates have the day first and some the month, such as {cells[rest[0]]!r}; "
                "spell them alike, or name the right form with --date-format"
            )
    return dates


def write_dates(values: np.ndarray, spelling: str, with_clock: bool, zoned: bool = False) -> list[str]:
    """Spells datetime64 values as ``parse_dates`` reads them."""
    written = []
    for moment in values.astype("datetime64[us]").tolist():
        moment = moment.replace(tzinfo=UTC) if zoned else moment
        text = moment.strftime(spelling.replace("%q", str((moment.month + 2) // 3)))
        if with_clock and not re.search("%[HI]", spelling):
            text += " " + moment.timetz().isoformat()
        written.append(text)
    return written


def _in_one_run(days: list[datetime | None]) -> list[datetime | None]:
    """Gives two-digit years the centuries that keep them closest together, the last from 1950 to 2049."""
    years = sorted({day.year % 100 for day in days if day})
    _, last = max(((after - year) % 100, year) for year, after in zip(years, years[1:] + years[:1]))
    last += 2000 if last < 50 else 1900
    return [day and day.replace(year=last - (last - day.year) % 100) for day in days]


def _split(cell: str) -> tuple[str, timedelta, bool]:
    """The date as written, the time to add to its midnight (in UTC, given a zone), and if it had a zone."""
    cell = unicodedata.normalize("NFKC", cell)
    found = _CLOCK.search(cell) if ":" in cell else None
    clock = _clock(*found.group("before", "hour", "rest", "half", "zone")) if found else None
    if found is None or clock is None:
        return cell, timedelta(), False
    return cell[: found.start()], clock, bool(found["zone"])


@lru_cache(maxsize=4096)
def _clock(before: str | None, hour: str, rest: str, half: str | None, zone: str | None) -> timedelta | None:
    hours = int(hour)
    if before or half:
        hours = hours % 12 + 12 * ((before or half or "").lower() in ("pm", "오후"))
    try:
        past = time.fromisoformat("00" + rest + ("Z" if zone in ("UTC", "GMT") else zone or ""))
    except ValueError:
        return None
    since = timedelta(hours=hours, minutes=past.minute, seconds=past.second, microseconds=past.microsecond)
    return since - (past.utcoffset() or timedelta()) if hours <= 24 else None


def _day(text: str, spelling: str) -> datetime | None:
    if "%q" in spelling:
        text = re.sub(r"Q([1-4])", lambda quarter: f"Q{int(quarter[1]) * 3 - 2:02}", text)
        spelling = spelling.replace("%q", "%m")
    try:
        day = datetime.strptime(text, spelling)
    except (ValueError, re.error):
        return None
    return day.astimezone(UTC).replace(tzinfo=None) if day.tzinfo else day
