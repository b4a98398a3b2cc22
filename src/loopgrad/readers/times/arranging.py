"""``lay_out``: arranges the rows of a long table as the steps of a ``Timeline``.

It reads each row's time, sorts the rows by series and time, leaves out those that belong to no step, settles
the step, and inserts a step for each gap. Training and prediction both come through here. A *key* is a column
that tells the series apart, and an *instant* is a time in UTC, which orders rows across summer time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.columns import needed
from loopgrad.readers.levels import find_levels, level_codes
from loopgrad.readers.table import Column, Table, counted
from loopgrad.readers.times import questions
from loopgrad.readers.times.clock import Clock
from loopgrad.readers.times.date_math import DAY, HOUR, WEEK, months_of
from loopgrad.readers.times.row_times import YEARLY_AVERAGES, read_times
from loopgrad.readers.times.step_size import with_step
from loopgrad.readers.times.timeline import Timeline

GAP_LIMITS = (1000, 100, 10, 1)
"""The most steps from one row to the next. The first that keeps the gaps to twice the rows is taken."""
MOST_STEPS = 20_000_000
"""The limit where no gap may be shortened."""
_TOLERANCE = 0.1  # of a step, by which a row may miss it and still count as on time
_FEWEST_DISTANCES = 8  # between rows, that can show a table's step to be another than the model's


@dataclass(frozen=True)
class _Sorted:
    """Rows of a table, sorted by series and then by time. Each array has an entry for each of those rows."""

    rows: np.ndarray
    series: np.ndarray
    times: np.ndarray
    instants: np.ndarray

    @property
    def follows(self) -> np.ndarray:
        """(rows - 1,): whether the next row is in the same series."""
        return np.diff(self.series) == 0

    def take(self, chosen: np.ndarray) -> "_Sorted":
        """The rows that a mask or an array of indices picks, in that order."""
        return _Sorted(self.rows[chosen], self.series[chosen], self.times[chosen], self.instants[chosen])

    def ticks(self, clock: Clock) -> np.ndarray:
        """Each row's time in the clock's own unit, such as months, in which steps are evenly spaced.

        Zoned steps of under a day count in UTC, so that summer time makes no gap or overlap.
        """
        return clock.ticks(self.instants if clock.counts_elapsed_time else self.times)


def lay_out(
    table: Table, clock: Clock, keys: Sequence[Column], target: Column | None, fit: bool, sparse: bool = False
) -> Timeline:
    """Arranges a table's rows as series.

    Args:
        table: A long table. Whatever is left out of it is noted there.
        clock: The time's columns; and unless ``fit``, the step that the table must keep to.
        keys: The columns that tell the series apart.
        target: The column to predict, if the table has it.
        fit: Whether this is training, in which the step is found from the table.
        sparse: Whether every gap is kept whole, and every series runs on to the table's last time.
    """
    clock, times, offsets, zone = _local_times(table, clock, fit)
    levels = [find_levels(table, key) for key in keys]
    codes = np.array(list(map(level_codes, keys, levels)) or [np.zeros(len(table), int)])  # (keys, rows)
    rows = _usable_rows(table, clock, keys, np.isnan(times), codes.max(axis=0) < 0, fit)

    instants = times - np.nan_to_num(offsets)
    rows = rows[np.lexsort((instants[rows], *codes[::-1, rows]))]
    series = np.r_[0, np.cumsum(np.diff(codes[:, rows]).any(axis=0))]
    data = _Sorted(rows, series, times[rows], instants[rows])
    if target is not None and clock.roles:
        data = _without_events(table, clock, data, target, fit, sparse)
    data = _without_repeats(table, clock, data, keys, target)
    firsts = np.flatnonzero(np.r_[True, ~data.follows])  # each series' first index into data
    if not clock.roles:  # Each series counts its own rows.
        data = replace(data, times=np.arange(len(data.rows), dtype=float) - firsts[data.series])

    if fit:
        clock = _find_step(table, clock, data, sparse)
    else:
        _check_step(table, clock, data, sparse)
    steps_of_row = _steps_of_rows(table, clock, data, sparse)  # its own, and those of the gap after it
    first_step = np.r_[0, np.cumsum(steps_of_row)]
    owner = np.repeat(np.arange(len(data.rows)), steps_of_row)  # for each step, the latest row up to it
    steps_since = np.arange(first_step[-1]) - first_step[owner]
    is_gap = steps_since > 0

    # The code of a missing key is -1, which picks the blank after the levels.
    key_cells = {
        key.name: np.array([*its_levels, ""], object)[its_codes[data.rows[firsts]]]
        for key, its_levels, its_codes in zip(keys, levels, codes)
    }
    return Timeline(
        clock,
        names=[" / ".join(cells) for cells in zip(*key_cells.values())] or [""],
        starts=np.r_[first_step[firsts], first_step[-1]],
        times=np.where(is_gap, clock.after(data.times[owner], steps_since, data.times), data.times[owner]),
        rows=np.where(is_gap, -1, data.rows[owner]),
        keys=key_cells,
        offsets=offsets[data.rows[owner]],
        zone=zone,
    )


def _local_times(
    table: Table, clock: Clock, fit: bool
) -> tuple[Clock, np.ndarray, np.ndarray, tzinfo | None]:
    """The clock with the table's spelling; each row's time and offset from UTC; and a frame's zone.

    A model has learned the hours of one zone, so times from another are moved into that.
    """
    times, offsets, spelling = read_times(table, clock)
    zoned = not np.isnan(offsets).all()
    zone = table.column(clock.roles["date"]).zone if zoned else None
    if fit:
        latest = np.nan_to_num(times, nan=-np.inf).argmax()
        clock = replace(clock, offset=float(np.nan_to_num(offsets[latest])))
    # Summer time moves an offset by an hour, within the same zone.
    elif zoned and (clock.offset is None or (clock.zoned and np.nanmin(abs(offsets - clock.offset)) > HOUR)):
        shift = offsets - (clock.offset or 0)
        times, offsets, zone = times - np.nan_to_num(shift), offsets - shift, None
    return replace(clock, spelling=spelling, zoned=zoned), times, offsets, zone


def _usable_rows(
    table: Table, clock: Clock, keys: Sequence[Column], untimed: np.ndarray, unnamed: np.ndarray, fit: bool
) -> np.ndarray:
    """The indices of the rows that have a time and a key. ``untimed`` and ``unnamed`` mask the others."""
    for what, lacking in (("time", untimed), ("group", unnamed)):
        if lacking.any():
            where = f"{counted(lacking.sum(), 'row')}, the first on {table.place(lacking.argmax())}"
            table.note(f"left out for want of a {what}: {where}")
    time_columns = needed(table, list(clock.roles.values()))
    if fit:
        is_expected = np.minimum.accumulate(untimed)  # what stands above the first time
        for column in time_columns:
            if column.floats is None:
                is_expected |= column.each(lambda cell: cell in YEARLY_AVERAGES, bool)
        questions.ask_about_lacking(table, untimed & ~is_expected, "time", time_columns)
        questions.ask_about_lacking(table, unnamed & ~untimed, "group", keys)
    rows = np.flatnonzero(~untimed & ~unnamed)
    if not len(rows):
        first = ", ".join(f"{column.name} {column.cell(0)!r}" for column in [*time_columns, *keys])
        wanted = "a time and a group" if keys else "a time"
        raise ValueError(f"{table.origin} has no row with {wanted}; the first has {first}")
    return rows


def _without_events(
    table: Table, clock: Clock, data: _Sorted, target: Column, fit: bool, sparse: bool
) -> _Sorted:
    """Leaves out *events*: rows with no target that lie between the regular steps of those that have one.

    Loggers write such rows as they start and stop. They would otherwise pass for the steps to forecast.
    """
    has_target = (~np.isnan(target.numbers) if target.holds == "numbers" else target.has_value())[data.rows]
    if has_target.all() or not has_target.any() or clock.periods:
        return data
    if fit:
        basis = data.take(has_target) if sparse else data  # A sparse step is the least distance of all.
        if not basis.follows.any():
            return data
        clock = with_step(clock, basis.times, basis.follows, sparse)
    position = data.ticks(clock) / clock.step
    distances = np.diff(position[has_target])[data.take(has_target).follows]
    jitter = np.abs(distances - np.round(distances))
    if np.sum(jitter > _TOLERANCE) > len(jitter) / 10:  # The readings are irregular themselves.
        return data
    is_exact = not ((jitter > 1e-6) & (jitter <= _TOLERANCE)).any()

    index = np.arange(len(position))
    before = np.maximum.accumulate(np.where(has_target, index, 0))
    after = np.minimum.accumulate(np.where(has_target, index, index[-1])[::-1])[::-1]
    shares_a_step = np.zeros(len(index), bool)
    misses_steps = np.zeros(len(index), bool)
    for reading in (after, before):  # The reading before a row decides where the steps lie, if there is one.
        exists = has_target[reading] & (data.series[reading] == data.series)
        distance = position - position[reading]
        shares_a_step |= exists & (np.round(distance) == 0) & (data.instants != data.instants[reading])
        is_off = np.abs(distance - np.round(distance)) > (1e-6 if is_exact else _TOLERANCE)
        misses_steps = np.where(exists, is_off, misses_steps)
    is_event = ~has_target & (shares_a_step | misses_steps)
    if is_event.any():
        table.note(
            f"left out for lying between steps of {clock.describe_step()} with no {target.name}: "
            f"{counted(is_event.sum(), 'row')}, the first on {table.place(data.rows[is_event].min())}"
        )
    return data.take(~is_event)


def _without_repeats(
    table: Table, clock: Clock, data: _Sorted, keys: Sequence[Column], target: Column | None
) -> _Sorted:
    """Refuses a repeated time, but for the hour that comes twice when clocks go back.

    That hour's rows are put in order, the whole first pass before the second.
    """
    file_steps = np.diff(data.rows)[data.follows]
    if (file_steps < 0).any():
        table.note("the rows were put in time order")
    distances = np.diff(data.instants)
    repeats = data.follows & (distances == 0)  # whether the next row has the same time
    if not repeats.any():
        return data

    is_excused = np.zeros(len(repeats), bool)
    if clock.spelling and not clock.zoned and 0 < np.median(distances[data.follows]) <= HOUR:
        comes_thrice = np.r_[repeats[1:], False]
        is_excused = _clocks_may_go_back(data.instants[1:]) & ~comes_thrice
    if (repeats & ~is_excused).any():
        raise ValueError(
            _repeat_message(table, clock, data, int((repeats & ~is_excused).argmax()), keys, target)
        )

    first = replace(clock, step=HOUR).label(data.instants[repeats.argmax()])
    table.note(f"the hour from {first} comes twice, as when clocks go back; both are kept")
    newest_is_first = np.median(file_steps) < 0
    is_second_pass = np.r_[repeats, False] if newest_is_first else np.r_[False, repeats]
    return data.take(np.lexsort((data.instants, is_second_pass, data.instants // HOUR, data.series)))


def _clocks_may_go_back(times: np.ndarray) -> np.ndarray:
    """A mask of the times from 23:00 on a Saturday to 04:00 on Sunday, in spring or autumn.

    That is when summer time ends, in either hemisphere, so a repeated time there is no error.
    """
    later = times + HOUR  # so that the night begins at Sunday's midnight, 3 days after 1970's Thursday
    month = months_of(later).astype(int) % 12 + 1
    return np.isin(month, (2, 3, 4, 9, 10, 11)) & ((later - 3 * DAY) % WEEK < 5 * HOUR)


def _repeat_message(
    table: Table, clock: Clock, data: _Sorted, i: int, keys: Sequence[Column], target: Column | None
) -> str:
    """Says that sorted rows ``i`` and ``i + 1`` have the same time, and which options may tell them apart."""
    row, other = data.rows[i], data.rows[i + 1]
    time_names = list(clock.roles.values())
    fixes = [
        f"if the table holds several series, name each column that tells them apart with {option('group')}"
    ]
    if "number" in clock.roles or not (data.instants % DAY).any():
        unused = [c for c in table.columns if c.name not in time_names and c not in (*keys, target)]
        counters = [
            c.name for c in unused if c.holds == "numbers" and abs(c.numbers[other] - c.numbers[row]) == 1
        ]
        options = option("time", [*time_names, *(counters[:1] or ["COLUMN"])])
        subject = counters[0] if counters else "another column"
        fix = f"if {subject} holds a smaller part of the time, such as a period of the day, pass {options}"
        fixes.insert(0 if counters else 1, fix)
    if "number" in clock.roles:
        fixes.append(
            f"if {clock.roles['number']} is not the time, leave it out with {option('ignore')} or name the "
            f"time with {option('time')}"
        )
    elif table.lines is not None and table.lines[row] == table.lines[other]:
        fixes = [
            (
                f"with {option('wide', True)}, the header must tell the times apart; else give each time a "
                "row of its own"
            )
        ]

    time = replace(clock, step=DAY).label(data.instants[i])
    within = "".join(f" for {key.name} {key.cell(row)}" for key in keys)
    return (
        f"{table.origin}: the time {time} ({', '.join(time_names)}) is repeated{within}, on "
        f"{table.place(row)} and {table.place(other)}; {'; '.join(fixes)}"
    )


def _find_step(table: Table, clock: Clock, data: _Sorted, sparse: bool) -> Clock:
    """The clock with the step of a training table."""
    clock = with_step(clock, data.times, data.follows, sparse)
    if clock.spelling and not clock.freq and not data.follows.any():
        table.note(
            f"no series has two times, so a step is taken to be {clock.describe_step()}; else pass "
            f"{option('freq')}"
        )
    questions.ask_about_drift(table, clock, data.times, data.follows)
    return clock


def _check_step(table: Table, clock: Clock, data: _Sorted, sparse: bool) -> None:
    """Refuses a later table whose own step is far from the model's.

    It applies to a table that is given to a trained model. A sparse table skips steps, so its rows may lie
    further apart.
    """
    if clock.freq or data.follows.sum() < _FEWEST_DISTANCES:  # ``_steps_of_rows`` checks a stated step.
        return
    own = with_step(clock, data.times, data.follows, sparse)
    if not 0.7 < own.seconds / clock.seconds < (np.inf if sparse else 1.4):
        raise ValueError(
            f"{table.origin} moves in steps of {own.describe_step()}, "
            f"but the model learned steps of {clock.describe_step()}"
        )


def _steps_of_rows(table: Table, clock: Clock, data: _Sorted, sparse: bool) -> np.ndarray:
    """(rows,): the steps from each row to the next of its series, which is 1 where there is no gap."""
    ticks = data.ticks(clock)
    moves_on = data.follows & (np.diff(data.instants) > 0)  # not so where a repeated hour begins again
    exact = np.r_[np.where(moves_on, np.diff(ticks) / clock.step, 1), 1]
    if clock.freq:
        _check_stated_step(table, clock, exact[:-1][moves_on], sparse)
    if sparse and clock.roles:
        is_last = np.r_[~data.follows, True]
        exact[is_last] += np.round((ticks.max() - ticks[is_last]) / clock.step)

    steps = np.maximum(1, np.round(exact))
    if uneven := np.count_nonzero(np.abs(exact - steps) > _TOLERANCE):
        table.note(
            f"{counted(uneven, 'row')} fall between steps of {clock.describe_step()}, and take the nearest"
        )
    if sparse:
        if steps.sum() > MOST_STEPS:
            raise ValueError(f"{table.origin}: with its gaps, it is past the limit of {MOST_STEPS:,} steps")
        limit, outcome = MOST_STEPS, ", read as 0"
    else:
        limit = next(limit for limit in GAP_LIMITS if np.minimum(steps, limit).sum() <= 3 * len(steps))
        outcome = f"; none is kept longer than {counted(limit - 1, 'step')}" if steps.max() > limit else ""
    if gaps := np.count_nonzero(steps > 1):
        table.note(
            f"{counted(gaps, 'gap')} in time, of {counted(int((steps - 1).sum()), 'step')} in all{outcome}"
        )
    return np.minimum(steps, limit).astype(int)


def _check_stated_step(table: Table, clock: Clock, distances: np.ndarray, sparse: bool) -> None:
    """Refuses a ``--freq`` far too long or too short for the ``distances`` between rows, in steps."""
    crowded = np.count_nonzero(distances <= 0.5)
    if crowded > len(distances) / 10:
        raise ValueError(
            f"{table.origin}: {counted(crowded, 'row')} would share a step of {clock.describe_step()} with "
            f"the row before. {option('freq', clock.freq)} does not resample, so give the table's own step"
        )
    if not sparse and len(distances) >= _FEWEST_DISTANCES and np.median(distances) > 3:
        raise ValueError(
            f"{table.origin}: its rows are usually {np.median(distances):.0f} steps of "
            f"{clock.describe_step()} apart, so {option('freq', clock.freq)} would leave most steps empty"
        )
