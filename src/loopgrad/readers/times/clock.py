"""``Clock``: how a series' time moves, which calendar cycles it has, and how its times are written.

Months and working days are not evenly spaced in seconds. So a clock converts times to *ticks*, a count of
its own unit in which every step has the same size. A model stores its clock, to lay out later tables and to
date its forecasts. ``step_size`` chooses the unit and the step.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from loopgrad.readers.dates import write_date
from loopgrad.readers.table import counted
from loopgrad.readers.times.date_math import (
    DAY,
    HOUR,
    LAST_DAY,
    MINUTE,
    MONDAY_TO_FRIDAY,
    MONTH,
    WEEK,
    YEAR,
    anchor_in_months,
    as_dates,
    day_in_months,
    days_into_month,
    days_or_last,
    iso_weeks,
    months_of,
    week_start,
)

CYCLES = {"day": DAY, "week": WEEK, "year": YEAR}
HARMONICS = 3
"""The most sine waves that describe one calendar cycle to a model."""

_EPOCH = datetime(1970, 1, 1)
_YEARLESS_ROLES = {"month", "day", "yday", "hour", "hour ending", "minute", "second", "hhmm", "period"}
_EXTRA_PERIOD = 0.01  # of a period; see ``Clock.period_offsets``


@dataclass(frozen=True)
class Clock:
    """A series' time. Times are local seconds since 1970 if there is a ``spelling``, else plain numbers.

    Attributes:
        roles: The name of each of the time's columns, by its role (see ``row_times``). It is empty where
            rows are taken in the file's order.
        spelling: The format of the dates, or None if the times are not dates.
        zoned: Whether the times have offsets from UTC.
        unit: What ticks count. "plain": the times themselves. "month": months. "week": weeks, of 52 in every
            year. "weekday": the ``slots`` of each week, such as working days or opening hours. "monthday":
            the ``slots`` of each month. "near monthday": the same, but a time takes the nearest slot.
        step: The ticks from one step to the next.
        cycles: The keys of ``CYCLES`` that the model gets as inputs.
        grain: The seconds in a slot of the week.
        slots: The slots that have rows: grains since the week began on Thursday, or days of the month from 0.
        anchor: For the unit "month", a day that moves, such as the last weekday; one of ``ANCHORS``.
        offset: The offset from UTC at the end of training; None for old models, which learned times in UTC.
        counter: What to call the number of a step, where there are no times.
        code: The format of the part after the year, if it is not a bare number: ``M{:02}``.
        freq: The user's ``--freq``, if they stated the step.
        periods: For the role "period", how many make up the part before it: a day, an hour or a number.
        first_period: The number of the first of those periods.
    """

    roles: dict[str, str]
    spelling: str | None = None
    zoned: bool = False
    unit: str = "plain"
    step: float = 1.0
    cycles: Sequence[str] = ()
    grain: float = DAY
    slots: Sequence[int] = MONDAY_TO_FRIDAY
    anchor: str | None = None
    offset: float | None = None
    counter: str = "row"
    code: str = ""
    freq: str | None = None
    periods: int = 0
    first_period: int = 1

    def as_meta(self) -> dict[str, Any]:
        """The fields for a model file.

        Newer ones are left out when unused, so that files from before they existed pass --resume's check.
        """
        fields = asdict(self)
        if self.freq is None:
            del fields["freq"]
        if not self.periods:
            del fields["periods"], fields["first_period"]
        return fields

    @property
    def seconds(self) -> float:
        """About how long a step lasts."""
        if self.unit in ("monthday", "near monthday"):
            return self.step * (MONTH / len(self.slots))
        return self.step * {"plain": 1, "month": MONTH, "week": WEEK, "weekday": self.grain}[self.unit]

    @property
    def counts_elapsed_time(self) -> bool:
        """Whether steps go on evenly when summer time begins or ends."""
        return self.zoned and self.unit == "plain" and self.step < DAY

    def ticks(self, times: np.ndarray, late: bool = True) -> np.ndarray:
        """The times in the clock's unit. One between slots takes the later if ``late``, else the earlier."""
        if self.unit == "plain":
            return times
        if self.unit == "month":
            return months_of(times).astype(float)
        if self.unit == "week":
            year, week = iso_weeks(times)
            return 52.0 * year + np.minimum(week, 52) - 1
        if self.unit == "near monthday":
            return self._nearest_monthday(times)
        if self.unit == "monthday":
            cycle, position = months_of(times).astype(float), days_or_last(times)
        else:
            cycle, position = np.divmod(times // self.grain, WEEK // self.grain)
        if late:
            return cycle * len(self.slots) + np.searchsorted(self.slots, position)
        return cycle * len(self.slots) + np.searchsorted(self.slots, position, side="right") - 1

    def _nearest_monthday(self, times: np.ndarray) -> np.ndarray:
        """The tick of the slot nearest to each time, which may be in the month before or after."""
        months = months_of(times) - np.timedelta64(1, "M")
        candidates = [
            day_in_months(months + np.timedelta64(k, "M"), day) for k in range(3) for day in self.slots
        ]
        nearest = np.abs(np.array(candidates) - times).argmin(axis=0)
        return months.astype(float) * len(self.slots) + nearest

    def after(self, times: np.ndarray, steps: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Each time moved on by its number of steps. Months keep the day of the times in ``among``."""
        if self.periods and self.spelling:
            return self._period_start(self._moved(self._period_start(times), steps, among))
        return self._moved(times, steps, among)

    def _moved(self, times: np.ndarray, steps: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Adds the steps in ticks, and converts the result back to times."""
        ticks = self.ticks(times, late=False) + steps * self.step
        if self.unit == "plain":
            return ticks
        if self.unit == "week":
            return week_start(ticks.astype(int) // 52, ticks % 52 + 1)
        if self.unit == "month":
            return self._day_like(times, ticks.astype(int).astype("datetime64[M]"), among) + times % DAY
        cycle, index = np.divmod(ticks.astype(int), len(self.slots))
        slot = np.array(self.slots)[index]
        if self.unit == "weekday":
            return WEEK * cycle + slot * self.grain + times % self.grain
        return day_in_months(cycle.astype("datetime64[M]"), slot) + times % DAY

    def _day_like(self, times: np.ndarray, months: np.ndarray, among: np.ndarray) -> np.ndarray:
        """The midnight in each of ``months`` that corresponds to the day of each of ``times``.

        A monthly series keeps its day in this way when it is continued, such as the 15th or the month's end.
        ``among`` has the series' other times.
        """
        if self.anchor:
            return anchor_in_months(months, self.anchor)
        # The 28th of February may stand for any day from the 28th on; the series' other times show which.
        latest = LAST_DAY if (days_or_last(among) == LAST_DAY).all() else days_into_month(among).max()
        day = days_or_last(times)
        return day_in_months(months, np.where(day == LAST_DAY, latest, day))

    @property
    def period_seconds(self) -> float:
        """The length of a numbered period. They divide the hour if that has a column, or else the day."""
        return (HOUR if self.roles.keys() & {"hour", "hour ending"} else DAY) / self.periods

    def period_offsets(self, numbers: np.ndarray) -> np.ndarray:
        """The seconds from the start of the day (or hour) to each numbered period.

        The day on which clocks go back has extra periods, such as 49 and 50. They are squeezed into the last
        usual one, which keeps them in order and out of the next day.
        """
        index = numbers - self.first_period
        usual = np.minimum(index, self.periods - 1)
        return (usual + _EXTRA_PERIOD * (index - usual)) * self.period_seconds

    def _split_periods(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of ``period_offsets``: the start of each time's day or hour, and its period from 0."""
        exact = times / self.period_seconds
        whole = np.floor(exact + _EXTRA_PERIOD / 2)
        day, index = np.divmod(whole, self.periods)
        extra = np.round((exact - whole) / _EXTRA_PERIOD)
        return day * round(self.periods * self.period_seconds), index + extra

    def _period_start(self, times: np.ndarray) -> np.ndarray:
        """The start of the usual period that each time lies in.

        An extra period, on the day when clocks go back, counts as the last usual one, so that steps from it
        stay on the grid.
        """
        start, index = self._split_periods(times)
        return start + np.minimum(index, self.periods - 1) * self.period_seconds

    def seasons(self) -> list[int]:
        """The steps in each cycle of the calendar, rounded. Cycles of under two steps are left out."""
        if not self.spelling:
            steps = np.array([self.periods / self.step])
        elif self.unit == "weekday":
            daily = np.bincount((np.array(self.slots) * self.grain // DAY).astype(int))
            steps = np.array([daily.max(), len(self.slots), len(self.slots) * YEAR / WEEK]) / self.step
        else:
            steps = np.array(list(CYCLES.values())) / self.seconds
        return [round(count) for count in steps if round(count) >= 2]

    def _waves(self) -> list[tuple[str, int]]:
        """Each cycle with each of its harmonics that lasts longer than two steps.

        Each gives a model a sine and a cosine of the calendar. A quicker one could not be seen at this step.
        """
        harmonics = range(1, HARMONICS + 1)
        return [
            (cycle, k) for cycle in self.cycles for k in harmonics if 2 * k * self.seconds < CYCLES[cycle]
        ]

    def calendar_names(self) -> list[str]:
        """A name for each column of ``calendar``."""
        return [f"{f}({k} x phase of the {cycle})" for cycle, k in self._waves() for f in ("sin", "cos")]

    def calendar(self, times: np.ndarray) -> np.ndarray:
        """(T, waves): the sines and cosines that tell a model the time of day, of the week and of the year.

        A phase is 2 pi times the seconds since 1970 over the cycle's length.
        """
        angles = [2 * np.pi * k * (times / CYCLES[cycle] % 1) for cycle, k in self._waves()]
        return np.array([f(angle) for angle in angles for f in (np.sin, np.cos)]).reshape(-1, len(times)).T

    def describe_step(self) -> str:
        """The step in words, such as ``3 months`` or ``1 hour (40 a week)``."""
        if self.unit == "weekday" and (self.grain, *self.slots) == (DAY, *MONDAY_TO_FRIDAY):
            return counted(int(self.step), "weekday")
        if self.unit == "month" or (self.unit == "near monthday" and len(self.slots) == 1):
            return counted(int(self.step), "month")
        if self.unit in ("monthday", "near monthday"):
            return f"{self.step:g}/{len(self.slots)} month"
        if not self.spelling and "clock" not in self.roles:
            return f"{self.step:g}"
        units = (("week", WEEK), ("day", DAY), ("hour", HOUR), ("minute", MINUTE))
        whole = (counted(int(self.seconds / size), name) for name, size in units if self.seconds % size == 0)
        how_many = {"week": " (52 a year)", "weekday": f" ({len(self.slots)} a week)"}.get(self.unit, "")
        return next(whole, f"{self.seconds:g} s") + how_many

    def written(self, times: np.ndarray, offsets: float | np.ndarray = np.nan) -> dict[str, list[str | int]]:
        """The cells of each of the time's columns, spelled as the table spelled them."""
        if not self.spelling:
            return self._written_numbers(times)
        if as_dates(times.max()) >= np.datetime64("9999-12-29"):
            raise ValueError("the dates run past the year 9999; leave a date empty where it is not known")
        cells: dict[str, list[str | int]] = {}
        if "period" in self.roles:
            times, index = self._split_periods(times)
            cells["period"] = (index.astype(int) + self.first_period).tolist()
        if "week" in self.roles:  # A week belongs to the year of its middle day.
            times = times + 3 * DAY
        moments = as_dates(times).tolist()
        with_clock = len(self.roles) == 1 and bool(self.seconds < DAY or (times % DAY).any() or self.zoned)
        each_offset = np.broadcast_to(offsets, len(times)).tolist()
        for role in self.roles.keys() - {"period"}:
            cells[role] = [self._cell(role, *pair, with_clock) for pair in zip(moments, each_offset)]
        return {name: cells[role] for role, name in self.roles.items()}

    def _written_numbers(self, times: np.ndarray) -> dict[str, list[str | int]]:
        """The cells of the time's columns where times are not dates: times of day, periods or numbers."""
        if "clock" in self.roles:
            return {self.roles["clock"]: [str(timedelta(seconds=time % DAY)) for time in times]}
        if "period" in self.roles:
            number, index = np.divmod(np.round(times).astype(int), self.periods)
            return {
                self.roles["number"]: number.tolist(),
                self.roles["period"]: (index + self.first_period).tolist(),
            }
        numbers = times if self.roles else times + 1  # Rows are numbered from 1.
        decimals = max(0, 7 - int(np.log10(self.step)))  # The step has nine significant digits.
        return {
            self.roles.get("number", self.counter): [f"{round(number, decimals):.15g}" for number in numbers]
        }

    def _cell(self, role: str, moment: datetime, offset: float, with_clock: bool) -> str | int:
        """What the column with that role holds at a moment.

        ``offset`` is in seconds east of UTC, or NaN. ``with_clock`` adds the time of day to a whole date.
        """
        if role == "clock":
            return moment.time().isoformat()
        day_of_year = moment.timetuple().tm_yday if "year" in self.roles else (moment - _EPOCH).days + 1
        parts = {
            "year": moment.year,
            "quarter": (moment.month + 2) // 3,
            "month": moment.month,
            "week": (day_of_year + 6) // 7,
            "day": moment.day,
            "yday": day_of_year,
            "hour": moment.hour,
            "hour ending": moment.hour + 1,
            "minute": moment.minute,
            "second": moment.second,
            "hhmm": 100 * moment.hour + moment.minute,
        }
        if role not in parts:
            return write_date(moment, str(self.spelling), with_clock, offset)
        return (
            self.code.format(parts[role])
            if self.code and role in ("month", "week", "quarter")
            else parts[role]
        )

    def label(self, time: float) -> str:
        """One time as a short text, for a message or a picture: a date, or its parts if it has no year."""
        if self.spelling and self.roles.keys() - _YEARLESS_ROLES:
            return str(replace(self, roles={"date": ""}, zoned=False).written(np.array([time]))[""][0])
        cells = self.written(np.array([time]))
        return ", ".join(
            str(cell) if len(self.roles) == 1 else f"{name} {cell}" for name, (cell,) in cells.items()
        )
