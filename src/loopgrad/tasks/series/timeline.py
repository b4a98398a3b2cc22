"""A table's rows as series: grouped, in time order, and with a step for every gap."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.table import counted
from loopgrad.tasks.levels import find_levels, level_codes
from loopgrad.tasks.series.clock import Clock
from loopgrad.tasks.series.time_columns import DAY, read_times

GAP_LIMITS = (1000, 100, 10, 1)  # the first that keeps gaps to twice the rows is taken


@dataclass(frozen=True)
class Timeline:
    """Every series' steps, laid end to end."""

    clock: Clock
    names: list[str]
    starts: np.ndarray  # (series + 1,)
    times: np.ndarray  # (steps,)
    rows: np.ndarray  # (steps,) the table's row, or -1 in a gap

    @cached_property
    def series(self) -> np.ndarray:
        """Each step's series."""
        return np.repeat(np.arange(len(self.names)), np.diff(self.starts))

    @cached_property
    def age(self) -> np.ndarray:
        """How many steps of its series come before each step."""
        return np.arange(len(self.times)) - self.starts[self.series]

    @property
    def spans(self) -> list[slice]:
        return [slice(start, end) for start, end in zip(self.starts, self.starts[1:])]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From (rows, columns) to (steps, columns), NaN in the gaps."""
        return np.where(self.rows[:, None] >= 0, values[self.rows], np.nan)

    def last_rows(self, count: int | np.ndarray) -> np.ndarray:
        """For each step, whether it is among the last ``count`` rows of its series, or a gap between them."""
        seen = np.cumsum(self.rows >= 0)
        return (
            seen[self.starts[1:] - 1][self.series] - seen
            < np.broadcast_to(count, len(self.names))[self.series]
        )


def lay_out(table: Table, clock: Clock, group: Column | None, fit: bool) -> Timeline:
    """With ``fit``, the clock's step is found from the table; otherwise the table must keep to it."""
    times, spelling, zoned = read_times(table, clock.roles, clock.spelling)
    clock = replace(clock, spelling=spelling, zoned=zoned)
    names = find_levels(table, group) if group else [""]
    series = level_codes(group, names) if group else np.zeros(len(table), int)
    for what, lacking in (("time", np.isnan(times)), ("group", series < 0)):
        if lacking.any():
            where = f"{counted(lacking.sum(), 'row')}, the first on {table.place(int(lacking.argmax()))}"
            table.note(f"left out for want of a {what}: {where}")
    rows = np.flatnonzero(~np.isnan(times) & (series >= 0))
    if not len(rows):
        raise ValueError(f"{table.origin} has no row with a time{' and a group' if group else ''}")
    rows = rows[np.lexsort((times[rows], series[rows]))]
    present, series = np.unique(series[rows], return_inverse=True)
    follows = np.diff(series) == 0
    firsts = np.flatnonzero(np.r_[True, ~follows])
    times = times[rows] if clock.roles else np.arange(len(rows), dtype=float) - firsts[series]
    _refuse_repeats(table, clock, rows, times, follows, group)
    if (np.diff(rows)[follows] < 0).any():
        table.note("the rows were put in time order")

    found = clock.fitted(times, follows)
    if not fit and follows.sum() >= 8 and not 0.7 < found.seconds / clock.seconds < 1.4:
        raise ValueError(
            f"{table.origin} moves in steps of {found.describe_step()}, "
            f"but the model learned steps of {clock.describe_step()}"
        )
    clock = found if fit else clock
    steps = np.r_[_steps(table, clock, times, follows), 1]  # from each row to the next
    at = np.r_[0, np.cumsum(steps)]
    source = np.repeat(np.arange(len(rows)), steps)
    late = np.arange(at[-1]) - at[source]
    moments = np.where(late == 0, times[source], clock.after(times[source], late, times))
    starts = np.r_[at[firsts], at[-1]]
    return Timeline(
        clock, [names[i] for i in present], starts, moments, np.where(late == 0, rows[source], -1)
    )


def _steps(table: Table, clock: Clock, times: np.ndarray, follows: np.ndarray) -> np.ndarray:
    exact = np.where(follows, np.diff(clock.ticks(times)) / clock.step, 1)
    steps = np.maximum(1, np.round(exact))
    if uneven := np.count_nonzero(np.abs(exact - steps) > 0.1):
        table.note(
            f"{counted(uneven, 'row')} fall between steps of {clock.describe_step()}, and take the nearest"
        )
    limit = next(limit for limit in GAP_LIMITS if np.minimum(steps, limit).sum() <= 3 * len(times))
    if gaps := np.count_nonzero(steps > 1):
        shortened = f"; none is kept longer than {counted(limit - 1, 'step')}" if steps.max() > limit else ""
        table.note(
            f"{counted(gaps, 'gap')} in time, of {counted(int((steps - 1).sum()), 'step')} in all{shortened}"
        )
    return np.minimum(steps, limit).astype(int)


def _refuse_repeats(
    table: Table, clock: Clock, rows: np.ndarray, times: np.ndarray, follows: np.ndarray, group: Column | None
) -> None:
    for i in np.flatnonzero(follows & (np.diff(times) == 0))[:1]:
        fix = "if the table holds several series, name the column that tells them apart with --group"
        if group:
            fix = f"each {group.name} can have only one row for a time"
        if "number" in clock.roles:
            fix += f"; if {clock.roles['number']} is not the time, --ignore it or name the time with --time"
        time = f"{replace(clock, step=DAY).label(times[i])} ({', '.join(clock.roles.values())})"
        raise ValueError(
            f"{table.origin}: the time {time} is repeated, on "
            f"{table.place(rows[i])} and {table.place(rows[i + 1])}; {fix}"
        )
