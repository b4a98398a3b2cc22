"""Chooses a clock's unit and step: from the distances between a table's times, or from ``--freq``.

``arranging`` calls ``with_step`` once the rows are sorted. Throughout, ``times`` has each series' times in
order, series after series; ``follows[i]`` says whether time ``i + 1`` is in the series of time ``i``; and
``moments`` are the distinct times. In *sparse* data, as with ``--gaps zero``, most steps may have no row.
"""

import re
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.times.clock import CYCLES, Clock
from loopgrad.readers.times.date_math import (
    ANCHORS,
    DAY,
    HOUR,
    LAST_DAY,
    MINUTE,
    MONDAY_TO_FRIDAY,
    WEEK,
    anchor_in_months,
    day_in_months,
    days_into_month,
    days_or_last,
    iso_weeks,
    months_of,
)
from loopgrad.runtime.extras import require

# Aliases that pandas 2 and pandas 3 treat differently, with one that both take for the same step.
_SAME_STEP = {
    "A": "YE",
    "Y": "YE",
    "AS": "YS",
    "Q": "QE",
    "M": "ME",
    "SM": "SME",
    "H": "h",
    "T": "min",
    "S": "s",
}
_SAME_STEP |= {
    "BA": "BYE",
    "BY": "BYE",
    "BAS": "BYS",
    "BQ": "BQE",
    "BM": "BME",
    "BH": "bh",
    "d": "D",
    "w": "W",
}
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "min": MINUTE, "h": HOUR, "D": DAY, "W": WEEK}
_MONTHS = {"M": 1, "Q": 3, "Y": 12}
_OFFICE_HOURS = [24 * day + hour for day in MONDAY_TO_FRIDAY for hour in range(9, 17)]


class Frequency(NamedTuple):
    """A step that the user stated: ``3MS`` and ``QE`` are both 3 of "month"."""

    unit: str
    """One of "second", "weekday", "office hour", "half month" and "month"."""
    size: float


def parse_frequency(alias: str) -> Frequency:
    """Reads ``--freq``, which is a pandas offset. It gives the step's size; the table gives its days."""
    plain = re.sub(r"LWOM-\w+", "ME", str(alias).strip())
    plain = re.sub(r"(?<![-A-Za-z])[A-Za-z]+", lambda name: _SAME_STEP.get(name[0], name[0]), plain)
    unknown = ValueError(
        f"{option('freq', alias)} is not a step that loopgrad knows; give a pandas offset such as 30min, h, "
        "D, B (weekdays), W, SMS (twice a month), MS, QS or YS"
    )
    to_offset = require("pandas", "data").tseries.frequencies.to_offset
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # pandas 2 only warns as it reads 30m as 30 months.
        try:
            offset = to_offset(plain)
        except (ValueError, OverflowError, Warning):
            raise unknown from None
    name, count = offset.rule_code.split("-")[0], offset.n
    if count < 1:
        raise ValueError(f"{option('freq')} must be a step forward in time, not {alias}")
    if name in _SECONDS:
        return Frequency("second", count * _SECONDS[name])
    if months := re.fullmatch(r"B?([MQY])[SE]|WO(M)", name):
        return Frequency("month", count * _MONTHS[months[1] or months[2]])
    units = {"B": "weekday", "bh": "office hour", "SMS": "half month", "SME": "half month"}
    if name not in units:
        raise unknown
    return Frequency(units[name], count)


def with_step(clock: Clock, times: np.ndarray, follows: np.ndarray, sparse: bool = False) -> Clock:
    """The clock with its unit and step, and with the calendar's cycles that the times span twice or more."""
    clock = replace(clock, unit="plain", anchor=None)
    if clock.freq:
        clock = _with_stated_step(clock, parse_frequency(clock.freq), times, follows)
    elif clock.spelling and not follows.any():
        clock = _with_step_of_spelling(clock, times)
    else:
        clock = _with_found_unit(clock, times, follows, sparse) if clock.spelling else clock
        step = _usual_step(np.diff(clock.ticks(times))[follows], sparse)
        clock = replace(clock, step=round(step, 6) if clock.spelling else step)  # Dates have microseconds.
    if not clock.spelling:
        return replace(clock, cycles=())
    cycles = [name for name, length in CYCLES.items() if 3 * clock.seconds < length < np.ptp(times) / 2]
    return replace(clock, cycles=tuple(cycles))


def _with_found_unit(clock: Clock, times: np.ndarray, follows: np.ndarray, sparse: bool) -> Clock:
    """The clock with the calendar's unit that the dates keep to, if there is one."""
    moments, step = np.unique(times), _usual_step(np.diff(times)[follows], sparse)
    if step > 27.9 * DAY:
        return _monthly(clock, times, follows) or clock
    if 8 * DAY < step < 18 * DAY and len(moments) > 7 and (days := _fixed_days(moments)):
        # On the 14th and 28th, February's second row is also its last day, which "monthday" would misplace.
        is_plain = days == np.unique(days_or_last(moments)).tolist()
        return replace(clock, unit="monthday" if is_plain else "near monthday", slots=days)
    if step == WEEK and _has_52_weeks(clock, moments):
        return replace(clock, unit="week")
    if slots := _open_slots(moments, step, sparse):
        return replace(clock, unit="weekday", grain=step, slots=slots)
    return clock


def _with_stated_step(clock: Clock, frequency: Frequency, times: np.ndarray, follows: np.ndarray) -> Clock:
    """The clock with the step of ``--freq``."""
    unit, size = frequency
    if not clock.spelling:
        if "clock" in clock.roles and unit == "second":
            return replace(clock, step=size)
        are_years = clock.roles.keys() == {"number"} and 1000 <= times.min() <= times.max() < 3000
        if are_years and unit == "month" and size % 12 == 0:
            return replace(clock, step=size / 12)
        found = f"{', '.join(clock.roles.values())} holds plain numbers" if clock.roles else "none were found"
        raise ValueError(
            f"{option('freq', clock.freq)} needs dates, but {found}; name their column with "
            f"{option('time')} and their form with {option('date_format')}, or leave {option('freq')} out"
        )

    moments = np.unique(times)
    if unit == "second" and size == WEEK and _has_52_weeks(clock, moments):
        return replace(clock, unit="week", step=1.0)
    clock = replace(clock, step=float(size))
    if unit == "second":
        return clock
    if unit == "weekday":
        return replace(clock, unit="weekday", grain=DAY, slots=MONDAY_TO_FRIDAY)
    if unit == "office hour":
        return replace(clock, unit="weekday", grain=HOUR, slots=_OFFICE_HOURS)

    hits = _days_hit(moments).sum(axis=1)
    first = int(hits.argmax())
    if unit == "half month":
        # The second day is the commonest of those about half a month away. Ties go to the one just opposite.
        distance = _days_apart(np.arange(LAST_DAY + 1), first)
        second = int(np.where(distance >= 8, hits + distance / 100, -1).argmax())
        if not hits[second] and first in (0, 14):  # The table does not show it, so take pandas' days.
            second = 14 if first == 0 else (0 if "SMS" in str(clock.freq) else LAST_DAY)
        return replace(clock, unit="near monthday", slots=sorted([first, second]))
    if monthly := _monthly(clock, times, follows):
        is_month_end = (days_or_last(moments) == LAST_DAY).all()
        return replace(monthly, anchor="ME") if is_month_end else monthly
    # The days vary. Either each row is somewhere in its own month, or they scatter round a month's turn.
    clocks = replace(clock, unit="month"), replace(clock, unit="near monthday", slots=[first])
    return max(clocks, key=lambda each: np.sum(np.diff(each.ticks(times))[follows] == size))


def _with_step_of_spelling(clock: Clock, times: np.ndarray) -> Clock:
    """Where no series has two rows, steps by the finest unit that the dates are written in."""
    spelling = str(clock.spelling)
    if "period" in clock.roles:
        return replace(clock, step=clock.period_seconds)
    if (times % DAY).any() or re.search("%[HI]", spelling) or clock.roles.keys() & {"hour", "clock"}:
        return replace(clock, step=next((size for size in (HOUR, MINUTE) if not (times % size).any()), 1.0))
    if "week" in clock.roles or ("%V" in spelling and "%u" not in spelling):
        return replace(clock, step=WEEK)
    if re.search("%[dju]", spelling):
        return replace(clock, step=DAY)
    if "quarter" in clock.roles or "%q" in spelling:
        return replace(clock, unit="month", step=3.0)
    return replace(clock, unit="month", step=1.0 if re.search("%[mbB]", spelling) else 12.0)


def _usual_step(distances: np.ndarray, sparse: bool) -> float:
    """The commonest distance, or the median if times are too irregular to have one; the least if sparse."""
    distances = distances[distances > 0]
    if not len(distances):
        return 1.0
    # Distances that agree to about six digits count as the same.
    precision = 10.0 ** np.floor(np.log10(np.median(distances)) - 5)
    _, first, counts = np.unique(np.round(distances / precision), return_index=True, return_counts=True)
    usual = distances[first[counts.argmax()]] if 4 * counts.max() >= len(distances) else np.median(distances)
    return float(f"{distances.min() if sparse else usual:.9g}")


def _monthly(clock: Clock, times: np.ndarray, follows: np.ndarray) -> Clock | None:
    """The clock in months, if no series has two rows in one, and all are on about the same day.

    Steps of exactly 30 days fail this, since they drift through the month.
    """
    if not np.diff(months_of(times).astype(int))[follows].all():
        return None
    moments = np.unique(times)
    spread = np.ptp(days_into_month(moments))
    anchor = _common_anchor(moments[-48:]) if spread else None
    return replace(clock, unit="month", anchor=anchor) if anchor or spread <= 6 else None


def _common_anchor(moments: np.ndarray) -> str | None:
    """The moving day, such as a month's last weekday, that most moments fall on; or None.

    It is one of ``ANCHORS``, and later months are dated by it. Not all need agree, as holidays move some.
    """
    months, midnights = months_of(moments), moments // DAY * DAY
    shares = {anchor: np.mean(anchor_in_months(months, anchor) == midnights) for anchor in ANCHORS}
    best = max(shares, key=shares.__getitem__)
    return best if shares[best] > 0.75 else None


def _days_hit(moments: np.ndarray) -> np.ndarray:
    """(31, moments): whether each moment is on that day of its month. A last day is on all later ones too.

    Summing over the moments shows which days of the month a series keeps to.
    """
    return day_in_months(months_of(moments), np.arange(LAST_DAY + 1)[:, None]) == moments // DAY * DAY


def _days_apart(days: np.ndarray, other: int | np.ndarray) -> np.ndarray:
    """The distance between days of the month, the short way round."""
    distance = np.abs(days - other)
    return np.minimum(distance, LAST_DAY + 1 - distance)


def _fixed_days(moments: np.ndarray) -> list[int]:
    """The two or three days of the month that all the moments are on, or none if there are no such days.

    Such a series, as on the 1st and the 15th, steps through those days and not by a fixed number of days.
    """
    hits = _days_hit(moments)  # of the moments that no chosen day has yet
    days: list[int] = []
    while hits.size and len(days) < 3:
        days.append(int(hits.sum(axis=1).argmax()))
        hits = hits[:, ~hits[days[-1]]]
    days.sort()
    # Neighbouring days are one day that sometimes slips, and not two steps.
    are_apart = _days_apart(np.array(days), np.roll(days, 1)).min() >= 5
    return days if are_apart and not hits.size else []


def _has_52_weeks(clock: Clock, moments: np.ndarray) -> bool:
    """Whether numbered weeks never reach 53, though the calendar gave a week 53 to a year among them.

    The table's years then all have 52 weeks, and the absent week must not be taken for a gap.
    """
    if "%V" not in str(clock.spelling):
        return False
    return 53 not in iso_weeks(moments)[1] and 53 in iso_weeks(moments[:-1] + WEEK)[1]


def _open_slots(moments: np.ndarray, step: float, sparse: bool) -> list[int]:
    """The steps of a week in which the series has rows, if it keeps opening hours or working days.

    They are counted from Thursday's midnight. Nights and weekends are then no gaps. The list is empty for a
    series that runs all the time.
    """
    span = np.ptp(moments)
    is_regular = MINUTE <= step <= DAY and DAY % step == 0 and (step == DAY or np.ptp(moments % step) == 0)
    if not is_regular or span <= 3 * DAY:
        return []
    cycle = WEEK if span > 2 * WEEK else DAY  # A short file shows only the hours of a day.
    counts = np.bincount((moments % cycle // step).astype(int), minlength=int(cycle / step))
    is_open = counts > (0 if sparse else counts.max() / 8)  # One Sunday opens no others.
    # Where rows are few, a step of the week may be empty by chance.
    if is_open.all() or counts[is_open].mean() < min(10, 0.75 * span / cycle):
        return []
    cycle_starts = np.arange(0, WEEK, cycle) // step
    return np.add.outer(cycle_starts, np.flatnonzero(is_open)).ravel().astype(int).tolist()
