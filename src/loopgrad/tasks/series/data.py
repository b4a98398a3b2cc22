"""What the series tasks share in preparing data: which steps validate, and how columns are scaled."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from loopgrad.readers.table import counted
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.model import Meta
from loopgrad.tasks.scaling import moments
from loopgrad.tasks.series.model import SeriesModel, periods_seen
from loopgrad.tasks.series.steps import known_before, series_moments

VALIDATION_SHARE = 0.15
LAST_FIT_SHARE = 0.4
"""The length of the last fit, as a share of the epochs that gave the best score."""
LARGEST_BATCH = 2**27
"""The values that a batch may hold."""

Row = TypeVar("Row")


def training_steps(timeline: Timeline, actual: np.ndarray, horizon: int) -> np.ndarray:
    """A mask of the steps that train. The latest 15% of the values validate, and at least a horizon.

    With dates, all series are cut at the same one. Counted steps say nothing of which moments are the same,
    so such series are lined up at their ends.
    """
    known = ~np.isnan(actual)
    if not known.any():
        return known
    ends = np.maximum.reduceat(np.where(known, timeline.age, 0), timeline.starts[:-1])
    times = timeline.times if timeline.clock.spelling else timeline.age - ends[timeline.series]
    known_times = np.sort(times[known])
    cut_by_share = known_times[int(len(known_times) * (1 - VALIDATION_SHARE))]
    cut_by_horizon = np.unique(known_times)[-horizon - 2 :][0]
    training = times < min(cut_by_share, cut_by_horizon)
    # A series that begins after the cut has no past to be scaled by, so its first fifth becomes one.
    is_late = np.bincount(timeline.series, training & known)[timeline.series] == 0
    values = np.bincount(timeline.series, known)[timeline.series]
    return training | (is_late & (known_before(timeline, actual) <= values // 5))


def later_steps(timeline: Timeline, actual: np.ndarray, skipped: float) -> np.ndarray:
    """A mask of each series' steps after the first ``skipped`` share of its values, and after its first.

    These are the steps on which smoothing is backtested, since each has some history to be forecast from.
    """
    values = np.bincount(timeline.series, ~np.isnan(actual))[timeline.series]
    return known_before(timeline, actual) >= np.maximum(np.floor(skipped * values), 1)


def describe_split(timeline: Timeline, actual: np.ndarray, training: np.ndarray) -> str:
    """The note that tells the user which steps train, and which validate."""
    known = ~np.isnan(actual)
    has_one_cut = timeline.clock.spelling or len(timeline.names) == 1
    since = f", from {timeline.clock.label(timeline.times[~training].min())}" if has_one_cut else ""
    trained = counted(int(np.sum(training & known)), "step")
    return f"{trained} train and the latest {np.sum(~training & known):,} validate{since}"


def shared_scales(
    timeline: Timeline, values: np.ndarray, training: np.ndarray, is_number: Iterable[bool]
) -> list[list[float] | None]:
    """For each column of ``values``, the center and scale that all series share, or None if each has its own.

    A 0/1 column stays as it is. A number that is constant within each series tells the series apart, which
    their own scales would hide.
    """
    means = series_moments(timeline, values, training)[0][timeline.series]
    deviations = np.where(training[:, None], values - means, np.nan)
    is_constant = ~(np.abs(deviations) > 1e-9 * np.abs(means)).any(axis=0) & (len(timeline.names) > 1)
    is_binary = (np.isin(values[training], (0, 1)) | np.isnan(values[training])).all(axis=0)
    center, spread = moments(values[training])
    scales: list[list[float] | None] = []
    for column, number in enumerate(is_number):
        if is_binary[column] or not number:
            scales.append([0.0, 1.0])
        elif is_constant[column]:
            scales.append([center[column], spread[column] or 1.0])
        else:
            scales.append(None)
    return scales


def trending(timeline: Timeline, values: np.ndarray, training: np.ndarray) -> np.ndarray:
    """(columns,): whether a column often leaves its earlier range in the last fifth of training.

    A forecaster reads only the changes of such a column, since its future levels would be new to the model.
    """
    outside, count = np.zeros(values.shape[1]), 0
    for span in timeline.spans:
        past = values[span][training[span]]
        if len(past) >= 5:
            early, late = np.split(past, [len(past) * 4 // 5])
            outside += np.sum((late < np.fmin.reduce(early)) | (late > np.fmax.reduce(early)), axis=0)
            count += len(late)
    return outside > 0.2 * count


def dropout_mask(rng: np.random.Generator, rate: float, *shape: int) -> np.ndarray:
    """0 with probability ``rate``, and otherwise the factor that keeps the mean at 1."""
    return (rng.random(shape, np.float32) >= rate) / np.float32(1 - rate)


def group_input(meta: Meta) -> list[str]:
    """The name of the model's extra input that holds the series' index, as a list; empty for one series.

    It goes at the end of ``meta["inputs"]``, and is named after the columns of ``--group``.
    """
    return [", ".join(meta["group"])] if meta["group"] else []


# For ``--from``. The earlier model's series keep their places in the meta, and new ones follow them.


def with_new_series(earlier: Sequence[Row], own: Sequence[Row], index: np.ndarray) -> list[Row]:
    """An earlier model's row for each of its series, then the ``own`` rows of a timeline's new series.

    ``index`` is the earlier model's ``group_indices`` of that timeline.

    It is negative for a new series. Training with ``--from`` extends the meta's lists in this way, so that
    the known series keep their indices.
    """
    return [*earlier, *(row for row, place in zip(own, index) if place < 0)]


def periods_seen_since(
    start: SeriesModel, timeline: Timeline, actual: np.ndarray, chosen: np.ndarray
) -> list[list[float]]:
    """Each series' period that training has seen, for a model that goes on from ``start`` (``--from``).

    A period is ``[first time, last time, checksum of the first values]``. Those of ``start`` are widened by
    the ``chosen`` steps. The result is ``meta["seen"]``, by which ``evaluate`` notes a flattering score.
    """
    index, own = start.group_indices(timeline), periods_seen(timeline, actual, chosen)
    periods = with_new_series(start.meta["seen"], own, index)
    overlaps = np.bincount(timeline.series, start.seen_steps(timeline, actual)) > 0
    for series in np.flatnonzero(index >= 0):
        first, last, checksum = own[series]
        if timeline.clock.roles or overlaps[series]:  # Otherwise the row numbers are another file's.
            earlier_first, earlier_last, earlier_checksum = periods[index[series]]
            checksum = checksum if last > earlier_last else earlier_checksum
            first, last = min(first, earlier_first), max(last, earlier_last)
        periods[index[series]] = [first, last, checksum]
    return periods


def unseen_split(
    start: SeriesModel, timeline: Timeline, actual: np.ndarray, training: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Moves the steps that ``start`` saw from validation to training, since they would flatter it.

    Returns:
        The mask of the steps that train, and whether those that validate are all new to ``start``. If none
            is new, the split stays as it was.
    """
    widened = training | start.seen_steps(timeline, actual)
    if np.any(~widened & ~np.isnan(actual)):
        return widened, True
    return training, False


FLATTERED = "the earlier model was trained on the rows that validate, so this score flatters it"
