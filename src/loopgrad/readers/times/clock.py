"""How a series' time moves: its step, its calendar cycles, and how its times are written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from loopgrad.readers.dates import write_date
from loopgrad.readers.table import counted
from loopgrad.readers.times.time_columns import DAY, PARTS, as_dates, seconds, week_start
from loopgrad.runtime.extras import require

YEAR = 365.2425 * DAY
CYCLES = {"day": DAY, "week": 7 * DAY, "year": YEAR}
HARMONICS = 3
_EPOCH = datetime(1970, 1, 1)
_WEEKDAYS = (0, 1, 4, 5, 6)  # 1970 began on a Thursday
_WEEKS_OF_MONTH = ("LWOM-", "WOM-1", "WOM-2", "WOM-3", "WOM-4")
_ANCHORS = ["ME", "BME", "BMS"] + [
    w + day for w in _WEEKS_OF_MONTH for day in ("MON", "TUE", "WED", "THU", "FRI")
]


@dataclass(frozen=True)
class Clock:
    """Times are floats: local seconds since 1970 where there is a ``spelling``, else the table's numbers."""

    roles: dict[str, str]  # the time's columns; none where rows are taken in the file's order
    spelling: str | None = None
    zoned: bool = False
    # Or "month"; "week", of 52 in every year; "weekday" or "monthday": the ``slots`` of each week or month.
    unit: str = "plain"
    step: float = 1.0  # in units
    cycles: Sequence[str] = ()
    grain: float = DAY  # the seconds in a slot
    slots: Sequence[int] = _WEEKDAYS
    anchor: str | None = None  # pandas' name for a day of the month that moves, such as the last weekday
    offset: float | None = None  # from UTC, at the end of training; None where times were learned in UTC
    counter: str = "row"  # what numbers the steps where there are no times
    code: str = ""  # how the part after the year is written, if not as a bare number: M{:02}

    def fitted(self, times: np.ndarray, follows: np.ndarray, sparse: bool = False) -> "Clock":
        """With the step of sorted times; ``follows[i]`` is whether time i + 1 is in time i's series.

        In ``sparse`` times, most steps may be absent.
        """
        clock = replace(self, unit="plain", anchor=None)
        moments, step = np.unique(times), _usual(np.diff(times)[follows], sparse)
        if self.spelling and step > 27.9 * DAY:
            days = (moments - seconds(_months(moments))) // DAY  # Steps of 30 days drift through the month.
            if np.diff(_months(times).astype(int))[follows].all() and (
                np.ptp(days) <= 6 or _anchor(moments[-48:])
            ):
                clock = replace(clock, unit="month", anchor=_anchor(moments[-48:]) if np.ptp(days) else None)
        elif (
            self.spelling and 8 * DAY < step < 18 * DAY and len(moments) > 7 and len(set(_days(moments))) <= 3
        ):
            clock = replace(clock, unit="monthday", slots=np.unique(_days(moments)).tolist())
        elif "%V" in (self.spelling or "") and step == 7 * DAY and _skips_week_53(moments):
            clock = replace(clock, unit="week")
        elif self.spelling and (slots := _open_slots(moments, step, sparse)):
            clock = replace(clock, unit="weekday", grain=step, slots=slots)
        clock = replace(clock, step=_usual(np.diff(clock.ticks(times))[follows], sparse))
        clock = replace(clock, step=round(clock.step, 6)) if self.spelling else clock  # as fine as dates are
        cycles = (name for name, period in CYCLES.items() if 3 * clock.seconds < period < np.ptp(times) / 2)
        return replace(clock, cycles=tuple(cycles) if self.spelling else ())

    @property
    def seconds(self) -> float:
        month = YEAR / 12 / (len(self.slots) if self.unit == "monthday" else 1)
        return self.step * {"plain": 1, "week": 7 * DAY, "weekday": self.grain}.get(self.unit, month)

    @property
    def counts_elapsed_time(self) -> bool:
        """Whether steps go on evenly when summer time begins or ends."""
        return self.zoned and self.unit == "plain" and self.step < DAY

    def ticks(self, times: np.ndarray, late: bool = True) -> np.ndarray:
        """The times in the clock's unit. A time between slots takes the later one, or the earlier."""
        if self.unit in ("plain", "month"):
            return times if self.unit == "plain" else _months(times).astype(float)
        if self.unit == "week":
            year, week = _iso_weeks(times)
            return 52.0 * year + np.minimum(week, 52) - 1
        turn, slot = np.divmod(times // self.grain, 7 * DAY // self.grain)
        if self.unit == "monthday":
            turn, slot = _months(times).astype(float), _days(times)
        return turn * len(self.slots) + np.searchsorted(self.slots, slot + (not late)) - (not late)

    def after(self, times: np.ndarray, steps: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Each time moved on by its number of steps. Months keep the day of the times they are ``among``."""
        ticks = self.ticks(times, late=False) + steps * self.step
        if self.unit == "plain":
            return ticks
        if self.unit == "week":
            return week_start(ticks.astype(int) // 52, ticks % 52 + 1)
        turn, slot = np.divmod(ticks.astype(int), 1 if self.unit == "month" else len(self.slots))
        months, day = turn.astype("datetime64[M]"), np.array(self.slots)[slot]
        if self.unit == "weekday":
            return 7 * DAY * turn + day * self.grain + times % self.grain
        if self.anchor:
            return _anchored(months, self.anchor) + times % DAY
        if self.unit == "month":  # The 28th of February may stand for any day from the 28th on.
            latest = 30 if (_days(among) == 30).all() else ((among - seconds(_months(among))) // DAY).max()
            day = np.where(_days(times) == 30, latest, _days(times))
        last = seconds(months + np.timedelta64(1, "M")) - DAY
        return np.minimum(seconds(months) + day * DAY, last) + times % DAY

    def seasons(self) -> list[int]:
        """The calendar's cycles that last a whole number of steps, or nearly."""
        steps = np.array(list(CYCLES.values())) / self.seconds
        if self.unit == "weekday":
            daily = np.bincount((np.array(self.slots) * self.grain // DAY).astype(int))
            steps = np.array([daily.max(), len(self.slots), len(self.slots) * YEAR / (7 * DAY)]) / self.step
        return [round(count) for count in steps if round(count) >= 2 and self.spelling]

    def _waves(self) -> list[tuple[str, int]]:
        harmonics = range(1, HARMONICS + 1)
        return [(c, k) for c in self.cycles for k in harmonics if 2 * k * self.seconds < CYCLES[c]]

    def calendar_names(self) -> list[str]:
        return [f"{f}({k} x phase of the {cycle})" for cycle, k in self._waves() for f in ("sin", "cos")]

    def calendar(self, times: np.ndarray) -> np.ndarray:
        """(T, waves). A phase is 2 pi times the seconds since 1970 over the cycle's length."""
        angles = [2 * np.pi * k * (times / CYCLES[cycle] % 1) for cycle, k in self._waves()]
        return np.array([f(angle) for angle in angles for f in (np.sin, np.cos)]).reshape(-1, len(times)).T

    def describe_step(self) -> str:
        is_weekdays = self.unit == "weekday" and (self.grain, *self.slots) == (DAY, *_WEEKDAYS)
        if self.unit == "month" or is_weekdays:
            return counted(int(self.step), self.unit)
        if self.unit == "monthday":
            return f"{self.step:g}/{len(self.slots)} month"
        if not self.spelling and "clock" not in self.roles:
            return f"{self.step:g}"
        units = (("week", 7 * DAY), ("day", DAY), ("hour", 3600), ("minute", 60))
        whole = (counted(int(self.seconds / size), name) for name, size in units if self.seconds % size == 0)
        how_many = {"week": " (52 a year)", "weekday": f" ({len(self.slots)} a week)"}.get(self.unit, "")
        return next(whole, f"{self.seconds:g} s") + how_many

    def written(self, times: np.ndarray, offsets: Any = np.nan) -> dict[str, Any]:
        """The cells of the time's columns, spelled as the table spelled them."""
        if not self.spelling:
            if "clock" in self.roles:
                return {self.roles["clock"]: [str(timedelta(seconds=time % DAY)) for time in times]}
            name = self.roles.get("number", self.counter)
            digits = 7 - int(np.log10(self.step))  # The step has nine.
            return {name: [f"{round(time + (not self.roles), max(0, digits)):.15g}" for time in times]}
        if as_dates(times.max()) >= np.datetime64("9999-12-29"):
            raise ValueError("the dates run past the year 9999; leave a date empty where it is not known")
        moments = as_dates(times + 3 * DAY * ("week" in self.roles)).tolist()  # a week's year is its middle's
        with_clock = len(self.roles) == 1 and bool(self.seconds < DAY or (times % DAY).any() or self.zoned)

        def cell(role: str, moment: Any, offset: float) -> Any:
            day = moment.timetuple().tm_yday if "year" in self.roles else (moment - _EPOCH).days + 1
            parts = {"yday": day, "week": (day + 6) // 7, "quarter": (moment.month + 2) // 3}
            if role in PARTS:
                value = parts[role] if role in parts else getattr(moment, role)
                return (
                    self.code.format(value) if self.code and role in ("month", "week", "quarter") else value
                )
            date = write_date(moment, str(self.spelling), with_clock, offset)
            return moment.time().isoformat() if role == "clock" else date

        pairs = list(zip(moments, np.broadcast_to(offsets, len(times)).tolist()))
        return {name: [cell(role, *pair) for pair in pairs] for role, name in self.roles.items()}

    def label(self, time: float) -> str:
        is_dated = self.spelling and self.roles.keys() - {"month", "day", "yday", "hour", "minute"}
        cells = (replace(self, roles={"date": ""}, zoned=False) if is_dated else self).written(
            np.array([time])
        )
        is_bare = is_dated or len(self.roles) == 1
        return ", ".join(str(cell) if is_bare else f"{name} {cell}" for name, (cell,) in cells.items())


def _usual(steps: np.ndarray, sparse: bool) -> float:
    """The commonest step, or the median where times are too irregular to have one; the least if sparse."""
    if not len(steps := steps[steps > 0]):
        return 1.0
    scale = 10.0 ** np.floor(np.log10(np.median(steps)) - 5)
    _, first, counts = np.unique(np.round(steps / scale), return_index=True, return_counts=True)
    usual = steps[first[counts.argmax()]] if 4 * counts.max() >= len(steps) else np.median(steps)
    return float(f"{steps.min() if sparse else usual:.9g}")


def _months(times: np.ndarray) -> np.ndarray:
    return as_dates(times).astype("datetime64[M]")


def _days(times: np.ndarray) -> np.ndarray:
    """The day of the month from 0, and 30 for its last."""
    is_last = _months(times + DAY) != _months(times)
    return np.where(is_last, 30, (times - seconds(_months(times))) // DAY).astype(int)


def _iso_weeks(times: np.ndarray) -> np.ndarray:
    """The years and the weeks."""
    return require("pandas", "data").DatetimeIndex(as_dates(times)).isocalendar().to_numpy(int).T[:2]


def _skips_week_53(moments: np.ndarray) -> bool:
    """Whether no year has a week 53, though the calendar gave one to a year among them."""
    return 53 not in _iso_weeks(moments)[1] and 53 in _iso_weeks(moments[:-1] + 7 * DAY)[1]


def _open_slots(moments: np.ndarray, step: float, sparse: bool) -> list[int]:
    """The steps of a week in which the series has rows, if it keeps opening hours or working days."""
    is_regular = 60 <= step <= DAY and DAY % step == 0 and (step == DAY or np.ptp(moments % step) == 0)
    if not is_regular or np.ptp(moments) <= 3 * DAY:
        return []
    period = DAY * (7 if np.ptp(moments) > 14 * DAY else 1)  # A short file shows only the hours of a day.
    counts = np.bincount((moments % period // step).astype(int), minlength=int(period / step))
    seen = np.flatnonzero(counts > (0 if sparse else counts.max() / 8))  # One Sunday opens no others.
    # Where rows are few, a step of the week may be empty by chance.
    if len(seen) == len(counts) or counts[seen].mean() < min(10, 0.75 * np.ptp(moments) / period):
        return []
    return np.add.outer(np.arange(0, 7 * DAY, period) // step, seen).ravel().astype(int).tolist()


def _anchor(moments: np.ndarray) -> str | None:
    """The day of the month that most of the moments fall on. Holidays move the others."""
    fits = {name: np.mean(_anchored(_months(moments), name) == moments // DAY * DAY) for name in _ANCHORS}
    best = max(fits, key=fits.__getitem__)
    return best if fits[best] > 0.75 else None


def _anchored(months: np.ndarray, anchor: str) -> np.ndarray:
    """That day of each month."""
    first, last = months.astype("datetime64[D]"), (months + np.timedelta64(1, "M")) - np.timedelta64(1, "D")
    if anchor == "ME":
        return seconds(last)
    weekdays = anchor[-3:].title() if "WOM" in anchor else "Mon Tue Wed Thu Fri"
    if anchor.startswith(("BME", "LWOM")):
        return seconds(np.busday_offset(last, 0, "backward", weekdays))
    return seconds(np.busday_offset(first, 0 if anchor == "BMS" else int(anchor[4]) - 1, "forward", weekdays))
