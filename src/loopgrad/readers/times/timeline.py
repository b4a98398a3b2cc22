"""A table's rows as series: grouped, in time order, and with a step for every gap."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta, timezone
from functools import cached_property
from typing import Any

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.columns import needed
from loopgrad.readers.levels import find_levels, level_codes
from loopgrad.readers.table import counted
from loopgrad.readers.times.clock import Clock
from loopgrad.readers.times.questions import ask_about_lacking
from loopgrad.readers.times.time_columns import AVERAGES, DAY, as_dates, read_times
from loopgrad.runtime.extras import require

GAP_LIMITS = (1000, 100, 10, 1)  # the first that keeps gaps to twice the rows is taken
MOST_STEPS = 20_000_000  # where no gap may be shortened


@dataclass(frozen=True)
class Timeline:
    """Every series' steps, laid end to end."""

    clock: Clock
    names: list[str]
    starts: np.ndarray  # (series + 1,)
    times: np.ndarray  # (steps,)
    rows: np.ndarray  # (steps,) the table's row, or -1 in a gap
    keys: dict[str, np.ndarray] = field(default_factory=dict)  # each series' cell of each key column
    offsets: Any = np.nan  # each step's offset from UTC
    zone: Any = None  # of a frame's times

    @cached_property
    def series(self) -> np.ndarray:
        """Each step's series."""
        return np.repeat(np.arange(len(self.names)), np.diff(self.starts))

    @cached_property
    def age(self) -> np.ndarray:
        """How many steps of its series come before each step."""
        return np.arange(len(self.times)) - self.starts[self.series]

    @cached_property
    def spans(self) -> list[slice]:
        return [slice(start, end) for start, end in zip(self.starts, self.starts[1:])]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From (rows, columns) to (steps, columns), NaN in the gaps."""
        return np.where(self.rows[:, None] >= 0, values[self.rows], np.nan)

    def last_rows(self, count: int | np.ndarray) -> np.ndarray:
        """For each step, whether it is among the last ``count`` rows of its series, or a gap between them."""
        seen = np.cumsum(self.rows >= 0)
        left = seen[self.starts[1:] - 1][self.series] - seen
        return left < np.broadcast_to(count, len(self.names))[self.series]

    def after(self, steps: Any, leads: Any) -> np.ndarray:
        """The times that lie ``leads`` steps after those steps."""
        return self.clock.after(self.times[steps], np.asarray(leads), self.times)

    def written(
        self, series: np.ndarray, times: np.ndarray, typed: bool = False, steps: Any = None
    ) -> dict[str, Any]:
        """The key and time columns: as the table spelled them, or ``typed`` as numbers and dates.

        A time has the offset from UTC of its step among ``steps``, by default its series' last.
        """
        steps = self.starts[1:][series] - 1 if steps is None else steps
        offsets = np.broadcast_to(self.offsets, len(self.times))[steps]
        cells = self.clock.written(times, offsets)
        for role, name in (self.clock.roles or {"number": self.clock.counter}).items() if typed else ():
            if role == "number":
                numbers = np.array(cells[name], float)
                cells[name] = numbers if (numbers % 1).any() else numbers.astype(int)
            elif role != "clock" and isinstance(cells[name][0], str):
                own = (
                    times if len(self.clock.roles) == 1 else times // DAY * DAY
                )  # The hour stands beside it.
                cells[name] = self._in_zone(own, offsets) if self.clock.zoned else as_dates(own)
        return {name: levels[series] for name, levels in self.keys.items()} | cells

    def _in_zone(self, times: np.ndarray, offsets: np.ndarray) -> Any:
        """Local times in the frame's zone, or else at the last offset."""
        index, offsets = require("pandas", "data").DatetimeIndex, np.nan_to_num(offsets)
        if self.zone and not self.clock.counts_elapsed_time:
            earlier = np.ones(len(times), bool)
            return index(as_dates(times)).tz_localize(self.zone, earlier, nonexistent="shift_forward")
        zone = self.zone or timezone(timedelta(seconds=offsets[-1]))
        return index(as_dates(times - offsets), tz="UTC").tz_convert(zone)


def lay_out(table: Table, clock: Clock, keys: Sequence[Column], fit: bool, sparse: bool = False) -> Timeline:
    """With ``fit``, the clock's step is found from the table; otherwise the table must keep to it.

    If ``sparse``, every gap is kept whole, and every series runs on to the table's last time.
    """
    clock, times, offsets, zone = _local_times(table, clock, fit)
    instants, levels = times - np.nan_to_num(offsets), [find_levels(table, key) for key in keys]
    codes = np.array(list(map(level_codes, keys, levels)) or [np.zeros(len(table), int)])
    untimed, unnamed = np.isnan(times), (codes < 0).all(axis=0)
    for what, lacking in (("time", untimed), ("group", unnamed)):
        if lacking.any():
            where = f"{counted(lacking.sum(), 'row')}, the first on {table.place(int(lacking.argmax()))}"
            table.note(f"left out for want of a {what}: {where}")
    timing = needed(table, list(clock.roles.values()))
    if fit:
        is_spare = np.any([c.each(AVERAGES.__contains__, bool) for c in timing if c.floats is None], axis=0)
        is_spare = is_spare | np.minimum.accumulate(untimed)  # what stands above the first time
        ask_about_lacking(table, untimed & ~is_spare, "time", timing)
        ask_about_lacking(table, unnamed & ~untimed, "group", keys)
    rows = np.flatnonzero(~untimed & ~unnamed)
    if not len(rows):
        first = ", ".join(f"{c.name} {c.cell(0)!r}" for c in [*timing, *keys])
        raise ValueError(
            f"{table.origin} has no row with a time{' and a group' * bool(keys)}; the first has {first}"
        )
    rows = rows[np.lexsort((instants[rows], *codes[::-1, rows]))]
    follows = np.count_nonzero(np.diff(codes[:, rows]), axis=0) == 0
    rows, again = _in_order(table, clock, rows, instants, follows, keys)
    firsts, series = np.flatnonzero(np.r_[True, ~follows]), np.r_[0, np.cumsum(~follows)]
    times = times[rows] if clock.roles else np.arange(len(rows), dtype=float) - firsts[series]
    found = clock.fitted(times, follows, sparse)
    is_like = 0.7 < found.seconds / clock.seconds < (np.inf if sparse else 1.4)
    if not fit and not is_like and follows.sum() >= 8:
        raise ValueError(
            f"{table.origin} moves in steps of {found.describe_step()}, "
            f"but the model learned steps of {clock.describe_step()}"
        )
    clock = found if fit else clock
    ticks = clock.ticks(instants[rows] if clock.counts_elapsed_time else times)
    exact = np.r_[np.where(follows & ~again, np.diff(ticks) / clock.step, 1), 1]  # from each row to the next
    lasts = np.r_[firsts[1:], len(rows)] - 1
    exact[lasts] += np.round((ticks.max() - ticks[lasts]) / clock.step) if sparse and clock.roles else 0
    steps = _steps(table, clock, exact, sparse)
    at, source = np.r_[0, np.cumsum(steps)], np.repeat(np.arange(len(rows)), steps)
    late = np.arange(at[-1]) - at[source]
    moments = np.where(late == 0, times[source], clock.after(times[source], late, times))
    own = zip(keys, levels, codes[:, rows[firsts]])
    cells = {key.name: np.array([*known, ""], object)[code] for key, known, code in own}  # MISSING is -1
    names = [" / ".join(parts) for parts in zip(*cells.values())] or [""]
    placed = np.where(late == 0, rows[source], -1)
    starts = np.r_[at[firsts], at[-1]]
    return Timeline(clock, names, starts, moments, placed, cells, offsets[rows[source]], zone)


def _local_times(table: Table, clock: Clock, fit: bool) -> tuple[Clock, np.ndarray, np.ndarray, Any]:
    """The times, their offsets and a frame's zone. Times of another zone are moved into the model's."""
    times, offsets, spelling = read_times(table, clock.roles, clock.spelling)
    zoned = not np.isnan(offsets).all()
    zone = table.column(clock.roles["date"]).zone if zoned else None
    if fit:
        clock = replace(
            clock, offset=float(np.nan_to_num(offsets[np.nan_to_num(times, nan=-np.inf).argmax()]))
        )
    elif zoned and (clock.offset is None or (clock.zoned and np.nanmin(abs(offsets - clock.offset)) > 3600)):
        shift = offsets - (clock.offset or 0)
        times, offsets, zone = times - np.nan_to_num(shift), offsets - shift, None
    return replace(clock, spelling=spelling, zoned=zoned), times, offsets, zone


def _steps(table: Table, clock: Clock, exact: np.ndarray, sparse: bool) -> np.ndarray:
    steps, size = np.maximum(1, np.round(exact)), clock.describe_step()
    if uneven := np.count_nonzero(np.abs(exact - steps) > 0.1):
        table.note(f"{counted(uneven, 'row')} fall between steps of {size}, and take the nearest")
    if sparse and steps.sum() > MOST_STEPS:
        raise ValueError(f"{table.origin}: with its gaps, it is past the limit of {MOST_STEPS:,} steps")
    limits = (limit for limit in GAP_LIMITS if np.minimum(steps, limit).sum() <= 3 * len(steps))
    limit = MOST_STEPS if sparse else next(limits)
    if gaps := np.count_nonzero(steps > 1):
        rest = f"; none is kept longer than {counted(limit - 1, 'step')}" if steps.max() > limit else ""
        total = counted(int((steps - 1).sum()), "step")
        table.note(f"{counted(gaps, 'gap')} in time, of {total} in all{', read as 0' if sparse else rest}")
    return np.minimum(steps, limit).astype(int)


def _in_order(
    table: Table, clock: Clock, rows: Any, times: np.ndarray, follows: np.ndarray, keys: Sequence[Column]
) -> tuple[np.ndarray, np.ndarray]:
    """Refuses a repeated time, but for the hour that comes twice when clocks go back.

    Gives the sorted rows with that hour's two passes in turn, and where a row's successor is no later.
    """
    order, now = np.diff(rows)[follows], times[rows]
    twice = follows & (np.diff(now) == 0)
    if (order < 0).any():
        table.note("the rows were put in time order")
    if not twice.any():
        return rows, twice
    may_fold = np.zeros(len(twice), bool)
    if clock.spelling and not clock.zoned and 0 < np.median(np.diff(now)[follows]) <= 3600:
        night = now[1:] + 3600  # from 23:00 on Saturday to 04:00 on Sunday, in spring or autumn
        month = as_dates(night).astype("datetime64[M]").astype(int) % 12 + 1
        may_fold = np.isin(month, (2, 3, 4, 9, 10, 11)) & ((night - 3 * DAY) % (7 * DAY) < 5 * 3600)
    for i in np.flatnonzero(twice & (~may_fold | np.r_[twice[1:], False]))[:1]:
        fix = "if the table holds several series, name each column that tells them apart with --group"
        if "number" in clock.roles:
            fix += f"; if {clock.roles['number']} is not the time, --ignore it or name the time with --time"
        elif table.lines is not None and table.lines[rows[i]] == table.lines[rows[i + 1]]:
            fix = "with --wide, the header must tell the times apart; else give each time a row of its own"
        elif clock.roles.keys() == {"date"} and not (now % DAY).any():
            fix += "; if a column holds the time of day, write it as 18:30"
        time = f"{replace(clock, step=DAY).label(now[i])} ({', '.join(clock.roles.values())})"
        within = "".join(f" for {key.name} {key.cell(rows[i])}" for key in keys)
        raise ValueError(
            f"{table.origin}: the time {time} is repeated{within}, on "
            f"{table.place(rows[i])} and {table.place(rows[i + 1])}; {fix}"
        )
    first = replace(clock, step=3600).label(now[twice.argmax()])
    table.note(f"the hour from {first} comes twice, as when clocks go back; both are kept")
    second = np.r_[twice, False] if np.median(order) < 0 else np.r_[False, twice]
    rows = rows[np.lexsort((now, second, now // 3600, np.r_[0, np.cumsum(~follows)]))]
    return rows, np.diff(times[rows]) <= 0
