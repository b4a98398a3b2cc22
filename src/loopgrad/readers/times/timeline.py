"""``Timeline``: a table's rows as series that are grouped, in time order, and have a step for every gap.

``arranging.lay_out`` makes one. The series task and its models use it to move between a table's *rows* and a
model's *steps*, and to write the keys and times beside predictions.
"""

from dataclasses import dataclass, field
from datetime import timedelta, timezone, tzinfo
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from loopgrad.readers.times.clock import Clock
from loopgrad.readers.times.date_math import DAY, as_dates
from loopgrad.runtime.extras import require

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Timeline:
    """Every series' steps, laid end to end.

    Attributes:
        clock: How the time moves.
        names: Each series' name, which is its keys joined by " / ". They are sorted.
        starts: ``(series + 1,)``: the first step of each series, and then the number of steps.
        times: ``(steps,)``: each step's time, as ``Clock`` defines it.
        rows: ``(steps,)``: each step's row of the table, or -1 in a gap.
        keys: For each key column, each series' cell.
        offsets: ``(steps,)``: each step's offset from UTC, or NaN.
        zone: The time zone of a DataFrame's times.
    """

    clock: Clock
    names: list[str]
    starts: np.ndarray
    times: np.ndarray
    rows: np.ndarray
    keys: dict[str, np.ndarray] = field(default_factory=dict)
    offsets: float | np.ndarray = np.nan
    zone: tzinfo | None = None

    @cached_property
    def series(self) -> np.ndarray:
        """(steps,): the index of each step's series."""
        return np.repeat(np.arange(len(self.names)), np.diff(self.starts))

    @cached_property
    def age(self) -> np.ndarray:
        """(steps,): how many steps of its series come before each step."""
        return np.arange(len(self.times)) - self.starts[self.series]

    @cached_property
    def spans(self) -> list[slice]:
        """Each series' slice of the steps."""
        return [slice(start, end) for start, end in zip(self.starts, self.starts[1:])]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Moves values from the table's (rows, columns) to (steps, columns), with NaN in the gaps."""
        return np.where(self.rows[:, None] >= 0, values[self.rows], np.nan)

    def last_rows(self, count: int | np.ndarray) -> np.ndarray:
        """(steps,): a mask of the last ``count`` rows of each series, and of the gaps between them."""
        rows_so_far = np.cumsum(self.rows >= 0)
        rows_to_come = rows_so_far[self.starts[1:] - 1][self.series] - rows_so_far
        return rows_to_come < np.broadcast_to(count, len(self.names))[self.series]

    def after(self, steps: np.ndarray, leads: ArrayLike) -> np.ndarray:
        """The times that lie ``leads`` steps after those steps."""
        return self.clock.after(self.times[steps], np.asarray(leads), self.times)

    def written(
        self, series: np.ndarray, times: np.ndarray, typed: bool = False, steps: np.ndarray | None = None
    ) -> dict[str, Any]:
        """The key and time columns that go beside predictions.

        Args:
            series: ``(N,)``: each prediction's series.
            times: ``(N,)``: each prediction's time.
            typed: Whether to give numbers and dates, for a DataFrame, and not text as the table spelled it.
            steps: ``(N,)``: the step whose offset from UTC each time has; by default its series' last.
        """
        steps = self.starts[1:][series] - 1 if steps is None else steps
        offsets = np.broadcast_to(self.offsets, len(self.times))[steps]
        keys = {name: cells[series] for name, cells in self.keys.items()}
        written = self.clock.written(times, offsets)
        if not typed:
            return keys | written

        typed_cells = {}
        for role, name in (self.clock.roles or {"number": self.clock.counter}).items():
            if role == "number":
                numbers = np.array(written[name], float)
                typed_cells[name] = numbers if (numbers % 1).any() else numbers.astype(int)
            elif role != "clock" and isinstance(written[name][0], str):
                # With several columns, the time of day stands beside the date.
                dates = times if len(self.clock.roles) == 1 else times // DAY * DAY
                typed_cells[name] = self._in_zone(dates, offsets) if self.clock.zoned else as_dates(dates)
        return keys | written | typed_cells

    def _in_zone(self, times: np.ndarray, offsets: np.ndarray) -> "pd.DatetimeIndex":
        """Local times as dates in the frame's zone, or else at the last offset."""
        pandas, offsets = require("pandas", "data"), np.nan_to_num(offsets)
        if self.zone and not self.clock.counts_elapsed_time:
            takes_first_pass = np.ones(len(times), bool)  # of an hour that comes twice
            local = pandas.DatetimeIndex(as_dates(times))
            return local.tz_localize(self.zone, takes_first_pass, nonexistent="shift_forward")
        zone = self.zone or timezone(timedelta(seconds=offsets[-1]))
        return pandas.DatetimeIndex(as_dates(times - offsets), tz="UTC").tz_convert(zone)
