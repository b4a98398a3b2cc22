"""How a series' time moves: its step, its calendar cycles, and how its times are written."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np

from loopgrad.readers.dates import write_dates
from loopgrad.readers.table import counted
from loopgrad.tasks.series.time_columns import DAY, as_dates, seconds

YEAR = 365.2425 * DAY
CYCLES = {"day": DAY, "week": 7 * DAY, "year": YEAR}
HARMONICS = 3


@dataclass(frozen=True)
class Clock:
    """Times are floats: seconds since 1970 where there is a ``spelling``, else the table's own numbers."""

    roles: dict[str, str]  # the time's columns; none where rows are taken in the file's order
    spelling: str | None = None
    zoned: bool = False
    unit: str = "plain"  # or "month" or "weekday", which are not all equally long
    step: float = 1.0  # in units
    cycles: tuple[str, ...] = ()

    def fitted(self, times: np.ndarray, follows: np.ndarray) -> "Clock":
        """With the step of sorted times; ``follows[i]`` is whether time i + 1 is in time i's series."""
        clock = replace(self, unit="plain")
        days = _usual(np.diff(times)[follows]) / DAY
        if self.spelling:
            monthly = replace(self, unit="month")
            whole_months = days > 27.9 and abs(days / 30.44 - round(days / 30.44)) < 0.1
            if whole_months and np.diff(monthly.ticks(times))[follows].all() and _same_day(times):
                clock = monthly
            elif days == 1 and np.ptp(times) > 14 * DAY and np.is_busday(_days(times)).all():
                clock = replace(self, unit="weekday")
        clock = replace(clock, step=_usual(np.diff(clock.ticks(times))[follows]))
        fits = (name for name, period in CYCLES.items() if 3 * clock.seconds < period < np.ptp(times) / 2)
        return replace(clock, cycles=tuple(fits) if self.spelling else ())

    @property
    def seconds(self) -> float:
        return self.step * {"plain": 1, "weekday": DAY, "month": YEAR / 12}[self.unit]

    def ticks(self, times: np.ndarray) -> np.ndarray:
        """The times in the clock's unit."""
        if self.unit == "month":
            return as_dates(times).astype("datetime64[M]").astype(float)
        if self.unit == "weekday":
            return np.busday_count(np.datetime64(0, "D"), _days(times)).astype(float)
        return times

    def after(self, times: np.ndarray, steps: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Each time moved on by its number of steps. Months keep the day of the times they are ``among``."""
        if self.unit == "plain":
            return times + steps * self.step
        units = (steps * self.step).astype(int)
        if self.unit == "weekday":
            return seconds(np.busday_offset(_days(times), units, roll="backward")) + times % DAY
        month = as_dates(times).astype("datetime64[M]")
        # The 28th of February may stand for any day from the 28th on.
        latest = ((among - seconds(as_dates(among).astype("datetime64[M]"))) // DAY).max()
        end = 31 if _ends_month(among).all() else latest
        day = np.where(_ends_month(times), end, (times - seconds(month)) // DAY)
        last_day = seconds(month + units + 1) - DAY
        return np.minimum(seconds(month + units) + day * DAY, last_day) + times % DAY

    def seasons(self) -> list[int]:
        """The calendar's cycles that last a whole number of steps, or nearly."""
        periods = {"day": DAY, "week": (5 if self.unit == "weekday" else 7) * DAY}
        periods["year"] = YEAR * (5 / 7 if self.unit == "weekday" else 1)
        steps = [round(period / self.seconds) for period in periods.values()] if self.spelling else []
        return [count for count in steps if count >= 2]

    def _waves(self) -> list[tuple[str, int]]:
        return [
            (c, k) for c in self.cycles for k in range(1, HARMONICS + 1) if 2 * k * self.seconds < CYCLES[c]
        ]

    def calendar_names(self) -> list[str]:
        return [f"{f}({k} x phase of the {cycle})" for cycle, k in self._waves() for f in ("sin", "cos")]

    def calendar(self, times: np.ndarray) -> np.ndarray:
        """(T, waves). A phase is 2 pi times the seconds since 1970 over the cycle's length."""
        angles = [2 * np.pi * k * (times / CYCLES[cycle] % 1) for cycle, k in self._waves()]
        return np.array([f(angle) for angle in angles for f in (np.sin, np.cos)]).reshape(-1, len(times)).T

    def describe_step(self) -> str:
        if self.unit != "plain":
            return counted(int(self.step), self.unit)
        if not self.spelling and "clock" not in self.roles:
            return f"{self.step:g}"
        for name, length in (("day", DAY), ("hour", 3600), ("minute", 60)):
            if self.step % length == 0:
                return counted(int(self.step / length), name)
        return f"{self.step:g} s"

    def written(self, times: np.ndarray) -> dict[str, Any]:
        """The cells of the time's columns, spelled as the table spelled them."""
        if not self.spelling:
            if "clock" in self.roles:
                return {self.roles["clock"]: [str(timedelta(seconds=time % DAY)) for time in times]}
            return {self.roles.get("number", "row"): [f"{time + (not self.roles):.15g}" for time in times]}
        dates = as_dates(times)
        if dates.max() >= np.datetime64("10000-01-01"):
            raise ValueError("the dates run past the year 9999; leave a date empty where it is not known")
        with_clock = len(self.roles) == 1 and bool(self.seconds < DAY or (times % DAY).any())
        cells: dict[str, Any] = {}
        for role, name in self.roles.items():
            if role == "clock":
                cells[name] = [moment.time().isoformat() for moment in dates.tolist()]
            elif role == "quarter":
                cells[name] = [(moment.month + 2) // 3 for moment in dates.tolist()]
            elif role in ("year", "month", "day", "hour", "minute"):
                cells[name] = [getattr(moment, role) for moment in dates.tolist()]
            else:
                cells[name] = write_dates(dates, self.spelling, with_clock, self.zoned)
        return cells

    def label(self, time: float) -> str:
        whole = replace(self, roles={"date": ""}) if self.spelling else self
        (cells,) = whole.written(np.array([time])).values()
        return cells[0] if self.roles else f"row {cells[0]}"


def _usual(steps: np.ndarray) -> float:
    """The commonest step, or the median where times are too irregular to have one."""
    if not len(steps):
        return 1.0
    scale = 10.0 ** np.floor(np.log10(np.median(steps)) - 5)
    _, first, counts = np.unique(np.round(steps / scale), return_index=True, return_counts=True)
    usual = steps[first[counts.argmax()]] if 4 * counts.max() >= len(steps) else np.median(steps)
    return float(f"{usual:.9g}")


def _days(times: np.ndarray) -> np.ndarray:
    return as_dates(times).astype("datetime64[D]")


def _ends_month(times: np.ndarray) -> np.ndarray:
    days = _days(times)
    return (days + 1).astype("datetime64[M]") != days.astype("datetime64[M]")


def _same_day(times: np.ndarray) -> bool:
    """Whether the times keep near one day of the month, as steps of exactly 30 days do not."""
    days = _days(times)
    return bool(np.ptp((days - days.astype("datetime64[M]")).astype(int)) <= 6)
