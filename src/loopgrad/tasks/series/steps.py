"""Array helpers over the steps of a ``Timeline``, which lays all of a table's series end to end.

Every series model and task uses these, and none of them lets one series' values reach another's. A *step*
is an index into the timeline. An *origin* is a step from which a forecast is made, and a *lead* counts the
steps from the origin to the forecast value, from 1 to the horizon. Missing values are NaN.
"""

import numpy as np

from loopgrad.readers.times.timeline import Timeline


def latest_known(timeline: Timeline, values: np.ndarray) -> np.ndarray:
    """For each entry of ``values`` (steps, ...), the latest step of its series with a known value, or -1."""
    along_steps = (-1,) + (1,) * (values.ndim - 1)
    steps = np.arange(len(values)).reshape(along_steps)
    latest = np.maximum.accumulate(np.where(np.isnan(values), -1, steps))
    return np.where(latest >= timeline.starts[timeline.series].reshape(along_steps), latest, -1)


def filled(timeline: Timeline, values: np.ndarray, before: float = np.nan) -> np.ndarray:
    """Fills ``values`` (steps, ...) forward. Up to a series' first known value, ``before`` stands in."""
    latest = latest_known(timeline, values)
    return np.where(latest >= 0, np.take_along_axis(values, latest, axis=0), before)


def last_known(timeline: Timeline, actual: np.ndarray) -> np.ndarray:
    """(series,): each series' last step where ``actual`` (steps,) is known, or -1 if there is none."""
    return latest_known(timeline, actual)[timeline.starts[1:] - 1]


def known_before(timeline: Timeline, actual: np.ndarray) -> np.ndarray:
    """(steps,): how many of its series' earlier steps have a known value."""
    known = ~np.isnan(actual)
    before = np.cumsum(known) - known
    return before - before[timeline.starts[:-1]][timeline.series]


def series_moments(
    timeline: Timeline, values: np.ndarray, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each series' mean and scale, both (series, columns), of ``values`` (steps, columns).

    Only the steps in the mask ``chosen`` count. The scale is the standard deviation, but never 0: a column
    that does not vary gets the size of its mean, or 1 if that is 0.
    """
    known = chosen[:, None] & ~np.isnan(values)
    count = np.maximum(np.add.reduceat(known, timeline.starts[:-1], dtype=int), 1)
    mean = np.add.reduceat(np.where(known, values, 0), timeline.starts[:-1]) / count
    squares = np.where(known, values - mean[timeline.series], 0) ** 2
    spread = np.sqrt(np.add.reduceat(squares, timeline.starts[:-1]) / count)
    return mean, np.where(spread > 1e-12 * np.abs(mean), spread, np.where(mean == 0, 1, np.abs(mean)))


def has_changed(timeline: Timeline, actual: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """(series,): whether the known values among the ``chosen`` steps differ by more than rounding."""
    values = np.where(chosen, actual, np.nan)
    highest = np.fmax.reduceat(values, timeline.starts[:-1])
    lowest = np.fmin.reduceat(values, timeline.starts[:-1])
    return highest - lowest > 1e-11 * np.abs(highest)


def mean_change(timeline: Timeline, values: np.ndarray, chosen: np.ndarray, lag: int) -> np.ndarray:
    """(series,): the mean absolute change over ``lag`` steps, at the ``chosen`` steps; 0 if there is none."""
    later = np.flatnonzero(chosen & (timeline.age >= lag))
    changes = np.abs(values[later] - values[later - lag])
    is_known = ~np.isnan(changes)
    series, count = timeline.series[later[is_known]], len(timeline.names)
    summed = np.bincount(series, changes[is_known], count)
    return summed / np.maximum(np.bincount(series, minlength=count), 1)


def mean_change_so_far(timeline: Timeline, values: np.ndarray, lag: int) -> np.ndarray:
    """(steps,): as ``mean_change``, over the series' steps up to each step, so that no future leaks in."""
    changes = np.where(timeline.age >= lag, np.abs(values - np.roll(values, lag)), np.nan)
    summed, count = np.cumsum(np.nan_to_num(changes)), np.cumsum(~np.isnan(changes))
    first = timeline.starts[timeline.series]
    return (summed - summed[first]) / np.maximum(count - count[first], 1)


def leads_of(timeline: Timeline, origins: np.ndarray, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps after each origin, and whether each exists; both are (origins, horizon).

    A lead beyond its series' end gets the series' last step, so the result is always safe as an index.
    """
    steps = origins[:, None] + np.arange(1, horizon + 1)
    ends = timeline.starts[1:][timeline.series[origins], None]
    return np.minimum(steps, ends - 1), steps < ends


def window_of(timeline: Timeline, origins: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The ``length`` steps that end at each origin, and whether each is in the origin's own series."""
    back = np.arange(length - 1, -1, -1)
    return np.maximum(origins[:, None] - back, 0), back <= timeline.age[origins, None]


def origins_of(timeline: Timeline, actual: np.ndarray, wanted: np.ndarray, horizon: int) -> np.ndarray:
    """The origins that forecast a step in the mask ``wanted``, and have a known value to forecast from."""
    before, steps = np.r_[0, np.cumsum(wanted)], np.arange(len(actual))
    ends = np.minimum(steps + horizon + 1, timeline.starts[1:][timeline.series])
    return np.flatnonzero((before[ends] > before[steps + 1]) & ~np.isnan(filled(timeline, actual)))


def whole_origins(timeline: Timeline, actual: np.ndarray, part: np.ndarray, horizon: int) -> np.ndarray:
    """The origins whose every lead lies in the mask ``part``, and not after their series' last value."""
    origins = origins_of(timeline, actual, part & ~np.isnan(actual), 1)
    ends = last_known(timeline, actual)[timeline.series[origins]]
    origins = origins[origins + horizon <= ends]
    return origins[part[origins + horizon]]
