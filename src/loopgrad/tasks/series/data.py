"""What both series tasks train on: the inputs at each step, and which steps validate."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from loopgrad.readers.table import counted
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.scaling import moments
from loopgrad.tasks.series.model import series_moments

VALIDATION_SHARE = 0.15
LAST_FIT_SHARE = 0.4  # of the updates that gave the best epoch
LARGEST_BATCH = 2**27  # values


def training_steps(timeline: Timeline, actual: np.ndarray, horizon: int) -> np.ndarray:
    """The steps before one date, the same for every series; or, with no dates, each series' early ones."""
    known = ~np.isnan(actual)
    if not known.any():
        return known
    # Counted steps say nothing of which moments are the same, so such series line up at their ends.
    ends = np.maximum.reduceat(np.where(known, timeline.age, 0), timeline.starts[:-1])
    times = timeline.times if timeline.clock.spelling else timeline.age - ends[timeline.series]
    moments = np.sort(times[known])
    cut = min(moments[int(len(moments) * (1 - VALIDATION_SHARE))], np.unique(moments)[-horizon - 2 :][0])
    training = times < cut
    # A series that begins after the cut has no past to be scaled by; its first fifth becomes one.
    late = np.bincount(timeline.series, training & known)[timeline.series] == 0
    seen = np.cumsum(known) - known
    seen -= seen[timeline.starts[:-1]][timeline.series]
    return training | (late & (seen <= np.bincount(timeline.series, known)[timeline.series] // 5))


def describe_split(timeline: Timeline, actual: np.ndarray, training: np.ndarray) -> str:
    known = ~np.isnan(actual)
    dated = timeline.clock.spelling or len(timeline.names) == 1
    since = f", from {timeline.clock.label(timeline.times[~training].min())}" if dated else ""
    trained = counted(int(np.sum(training & known)), "step")
    return f"{trained} train and the latest {np.sum(~training & known):,} validate{since}"


def shared_scales(
    timeline: Timeline, values: np.ndarray, training: np.ndarray, is_number: Iterable[bool]
) -> list[Any]:
    """For each column, the center and scale that all series share, or None if each has its own.

    A 0/1 column stays as it is. A number that is constant within each series tells the series apart, which
    their own scales would hide.
    """
    means = series_moments(timeline, values, training)[0][timeline.series]
    deviations = np.where(training[:, None], values - means, np.nan)
    constant = ~(np.abs(deviations) > 1e-9 * np.abs(means)).any(axis=0) & (len(timeline.names) > 1)
    binary = (np.isin(values[training], (0, 1)) | np.isnan(values[training])).all(axis=0)
    center, spread = moments(values[training])
    return [
        [0.0, 1.0] if binary[i] or not number else [center[i], spread[i] or 1.0] if constant[i] else None
        for i, number in enumerate(is_number)
    ]


def trending(timeline: Timeline, values: np.ndarray, training: np.ndarray) -> np.ndarray:
    """For each column, whether it leaves its earlier range in the last fifth of training."""
    outside, count = np.zeros(values.shape[1]), 0
    for span in timeline.spans:
        past = values[span][training[span]]
        if len(past) >= 5:
            early, late = np.split(past, [len(past) * 4 // 5])
            outside += np.sum((late < np.fmin.reduce(early)) | (late > np.fmax.reduce(early)), axis=0)
            count += len(late)
    return outside > 0.2 * count


def dropout_mask(rng: np.random.Generator, rate: float, *shape: int) -> np.ndarray:
    return (rng.random(shape, np.float32) >= rate) / np.float32(1 - rate)


def group_input(meta: dict[str, Any]) -> list[str]:
    """The name of the input that holds the series' index, if there is one."""
    return [", ".join(meta["group"])] if meta["group"] else []
