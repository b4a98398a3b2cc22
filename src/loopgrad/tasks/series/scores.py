"""A forecast's error beside those of two plain rules: the last value, and the value a season earlier."""

import math
from collections.abc import Sequence

import numpy as np

from loopgrad.tasks.series.timeline import Timeline
from loopgrad.tasks.task import Score

LONGEST_SEASON = 400


class Scorer:
    """Scores the chosen steps, each as forecast from 1 to ``horizon`` steps before."""

    def __init__(self, timeline: Timeline, actual: np.ndarray, chosen: np.ndarray, horizon: int) -> None:
        self.timeline, self.actual, self.horizon = timeline, actual, horizon
        latest = np.maximum.accumulate(np.where(np.isnan(actual), -1, np.arange(len(actual))))
        self.filled = np.where(latest >= timeline.starts[timeline.series], actual[latest], np.nan)
        self.steps = np.flatnonzero(chosen & ~np.isnan(actual))
        self.steps = self.scored(1)

    def scored(self, lead: int) -> np.ndarray:
        """The steps whose series had a value by ``lead`` steps before."""
        steps = self.steps[self.timeline.age[self.steps] >= lead]
        return steps[~np.isnan(self.filled[steps - lead])]

    def rmse(self, forecasts: np.ndarray) -> float:
        """``forecasts[t, h]`` is for step t + h + 1."""
        leads = enumerate(map(self.scored, range(1, self.horizon + 1)))
        return _rms([forecasts[steps - h - 1, h] - self.actual[steps] for h, steps in leads])

    def rule(self, season: int) -> float:
        """The error of repeating the latest known season; a season of 1 is the last value."""
        errors = []
        for lead in range(1, self.horizon + 1):
            steps, back = self.scored(lead), season * math.ceil(lead / season)
            earlier = np.where(
                self.timeline.age[steps] >= back, self.filled[np.maximum(steps - back, 0)], np.nan
            )
            errors.append(
                np.where(np.isnan(earlier), self.filled[steps - lead], earlier) - self.actual[steps]
            )
        return _rms(errors)

    def score(self, forecasts: np.ndarray, season: int | None, remarks: Sequence[str] = ()) -> Score:
        value = self.rmse(forecasts)
        extra = {"horizon": self.horizon, "season": season, "seasonal_baseline": season and self.rule(season)}
        remark = "no season was found, so there is no seasonal rule to compare with"
        if (seasonal := extra["seasonal_baseline"]) is not None:
            remark = f"the value a season ({season} steps) earlier gives {seasonal:.4g}"
            remark += "" if value < seasonal else ": the model is no better than this seasonal rule"
        remarks = [remark, *remarks]
        return Score("rmse", value, self.rule(1), len(self.steps), "the last value", None, extra, remarks)


def find_seasons(timeline: Timeline, actual: np.ndarray, training: np.ndarray) -> list[int]:
    """Lengths of season, best first: the calendar's, or else the lag at which changes repeat most."""
    scorer = Scorer(timeline, actual, training, 1)
    longest = np.bincount(timeline.series[training])
    seasons = [season for season in timeline.clock.seasons() if 2 * season <= longest.max()]
    if seasons:
        # Compared only where every rule applies.
        return sorted(
            seasons, key=Scorer(timeline, actual, training & (timeline.age >= max(seasons)), 1).rule
        )
    changes = np.diff(scorer.filled[training & (timeline.series == longest.argmax())])
    changes = changes[~np.isnan(changes)]
    if len(changes) < 12:
        return []
    power = np.abs(np.fft.rfft(changes - changes.mean(), 2 * len(changes))) ** 2
    likeness = np.fft.irfft(power)[: min(len(changes) // 3, LONGEST_SEASON) + 2]
    lags = np.arange(2, len(likeness) - 1)
    peaks = lags[(likeness[lags] > likeness[lags - 1]) & (likeness[lags] >= likeness[lags + 1])]
    peaks = peaks[likeness[peaks] > 3 * likeness[0] / math.sqrt(len(changes))]
    # Multiples of the season are about as high as the season itself.
    return [int(peaks[np.argmax(likeness[peaks] > 0.8 * likeness[peaks].max())])] if len(peaks) else []


def _rms(errors: list[np.ndarray]) -> float:
    count = sum(map(len, errors))
    return math.sqrt(sum(float(np.sum(e**2)) for e in errors) / count) if count else math.nan
