"""Finds the length of a series' season, where the user has not named it with ``--season``."""

import math

import numpy as np

from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.series.steps import filled

LONGEST_SEASON = 400
"""The longest season that is looked for, or that the net takes as one patch unless the user names it."""
MOST_SERIES = 200
"""Only this many series, the longest, are searched."""
FEWEST_CHANGES = 12
"""A series with fewer changes than this is not searched."""


def find_seasons(timeline: Timeline, actual: np.ndarray, training: np.ndarray) -> list[int]:
    """The steps in each season that the ``training`` steps show, the strongest first.

    These are the calendar's cycles that fit twice into a series, or else the lag at which changes repeat.
    """
    values, lengths = filled(timeline, actual), np.bincount(timeline.series, training)
    seasons = [season for season in timeline.clock.seasons() if 2 * season <= lengths.max()]
    if not seasons:
        return _repeating_lag(timeline, values, training, lengths)
    steps = np.flatnonzero(training & (timeline.age >= max(seasons)))

    def seasonal_naive_error(season: int) -> float:
        return np.nansum((actual[steps] - values[steps - season]) ** 2)

    return sorted(seasons, key=seasonal_naive_error)


def barely_seen_season(timeline: Timeline) -> list[int]:
    """The calendar's shortest cycle, if a series has begun it twice, which is enough for smoothing."""
    longest = min(int(timeline.age.max()), LONGEST_SEASON)
    return sorted(season for season in timeline.clock.seasons() if season <= longest)[:1]


def _repeating_lag(
    timeline: Timeline, values: np.ndarray, training: np.ndarray, lengths: np.ndarray
) -> list[int]:
    """The lag at which the series' changes have a clear peak of autocorrelation, if there is one."""
    lags = np.arange(2, int(min(lengths.max() // 3, LONGEST_SEASON)) + 1)
    products, count = np.zeros(len(lags) + 3), 0  # at each lag, the sum of products of standardised changes
    for series in np.argsort(-lengths, kind="stable")[:MOST_SERIES]:
        span = timeline.spans[series]
        changes = np.diff(values[span][training[span]])
        changes = changes[~np.isnan(changes)]
        if len(changes) >= FEWEST_CHANGES and changes.std() > 0:
            spectrum = np.fft.rfft((changes - changes.mean()) / changes.std(), 2 * (len(changes) + len(lags)))
            products += np.fft.irfft(np.abs(spectrum) ** 2)[: len(products)]
            count += len(changes)
    peaks = lags[(products[lags] > products[lags - 1]) & (products[lags] >= products[lags + 1])]
    peaks = peaks[products[peaks] > 3 * math.sqrt(count)]  # three standard errors
    if not len(peaks):
        return []
    # Multiples of the season peak about as high as the season itself, so take the first of the high ones.
    return [int(peaks[np.argmax(products[peaks] > 0.8 * products[peaks].max())])]
