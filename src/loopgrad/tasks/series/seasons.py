"""The length of a series' season."""

import math

import numpy as np

from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.series.model import filled

LONGEST_SEASON = 400  # that is looked for, or that the net takes as one step unless it is named
MOST_SERIES = 200  # that are searched


def find_seasons(timeline: Timeline, actual: np.ndarray, training: np.ndarray) -> list[int]:
    """Lengths of season, best first: the calendar's, or else the lag at which changes repeat most."""
    values, lengths = filled(timeline, actual), np.bincount(timeline.series, training)
    if seasons := [season for season in timeline.clock.seasons() if 2 * season <= lengths.max()]:
        steps = np.flatnonzero(training & (timeline.age >= max(seasons)))
        return sorted(seasons, key=lambda season: np.nansum((actual[steps] - values[steps - season]) ** 2))

    lags = np.arange(2, int(min(lengths.max() // 3, LONGEST_SEASON)) + 1)
    likeness, count = np.zeros(len(lags) + 3), 0
    for series in np.argsort(-lengths, kind="stable")[:MOST_SERIES]:
        span = timeline.spans[series]
        changes = np.diff(values[span][training[span]])
        changes = changes[~np.isnan(changes)]
        if len(changes) >= 12 and changes.std() > 0:
            spectrum = np.fft.rfft((changes - changes.mean()) / changes.std(), 2 * (len(changes) + len(lags)))
            likeness += np.fft.irfft(np.abs(spectrum) ** 2)[: len(likeness)]
            count += len(changes)
    peaks = lags[(likeness[lags] > likeness[lags - 1]) & (likeness[lags] >= likeness[lags + 1])]
    peaks = peaks[likeness[peaks] > 3 * math.sqrt(count)]
    # Multiples of the season are about as high as the season itself.
    return [int(peaks[np.argmax(likeness[peaks] > 0.8 * likeness[peaks].max())])] if len(peaks) else []
