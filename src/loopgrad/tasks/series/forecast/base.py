"""What every forecaster does with a table: forecast from each series' end, and score its forecasts.

A subclass supplies the forecasts from any origin (``forecasting``). They come as an array
``(origins, horizon, 1 + quantiles)`` in the table's units: the mean, then each quantile.

An *origin* is the step from which a forecast is made, and a *lead* is how many steps ahead it looks.
"""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from loopgrad.readers import Table
from loopgrad.readers.source import Source
from loopgrad.readers.table import listed
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.model import Data
from loopgrad.tasks.score import Score
from loopgrad.tasks.series.forecast.scores import ForecastAt, Scorer
from loopgrad.tasks.series.model import Columns, SeriesModel
from loopgrad.tasks.series.steps import last_known, leads_of


class _Ahead(NamedTuple):
    """The forecasts from the end of each of a table's series."""

    table: Table
    timeline: Timeline
    origins: np.ndarray
    """(series,)."""
    forecasts: np.ndarray
    """(series, horizon, 1 + quantiles); NaN where not ``given``."""
    given: np.ndarray
    """(series, horizon): the leads that could be forecast."""


class Forecasting(SeriesModel):
    """A model that forecasts its first input, the target, 1 to ``meta["horizon"]`` steps ahead."""

    @property
    def quantiles(self) -> list[float]:
        """The levels of the quantiles that it gives after the mean, rising. 0.5 is always among them."""
        return self.meta["quantiles"]

    @abstractmethod
    def forecasting(self, timeline: Timeline, inputs: np.ndarray, scaling: np.ndarray) -> ForecastAt:
        """The function from origins to their forecasts.

        A series that is new to the model is scaled by its steps in the mask ``scaling``.
        """

    @abstractmethod
    def origins(self, table: Table, timeline: Timeline, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each series' origin for ``predict``, and how many leads can be given from it; both (series,)."""

    def _evaluate(self, data: Data | Source, last: int | None, by: str | None) -> Score:
        """Scores the forecasts of each series' ``last`` rows, or of all, for ``evaluate``.

        A series that is new to the model must be scaled by its own rows, so its first fifth is never scored.
        ``by`` adds a table of scores by "lead" or by "series".
        """
        table, timeline, inputs = self.read(data)
        actual, is_new = inputs[:, 0], self.group_indices(timeline) < 0
        chosen = self.last_rows(timeline, actual, last)
        if is_new.any():
            rows = np.bincount(timeline.series[timeline.rows >= 0])
            chosen &= timeline.last_rows(np.where(is_new, rows - rows // 5 - 1, rows))
            names = named(timeline, is_new)
            table.note(f"new to the model, so scaled by rows that are not scored (at least a fifth): {names}")
        scorer = Scorer(timeline, actual, chosen, self.meta["horizon"], self.meta["season"])
        if not len(scorer.origins):
            raise ValueError(f"{table.origin} has no row to score: each needs a target, and an earlier one")
        overlap = self.note_overlap(table, timeline, actual, scorer.counts.by_step > 0)
        score = scorer.score(self.forecasting(timeline, inputs, ~chosen), self.quantiles, table.notes, by)
        score.extra["seen_in_training"] = overlap
        return score

    def predict(self, data: Data) -> np.ndarray:
        """Forecasts the steps after each series' last known target.

        Args:
            data: The history to forecast from, in any form that ``train_series`` takes.

        Returns:
            The means: ``(horizon,)``, or ``(series, horizon)`` sorted by name for a model of many series.
                A series with no value is NaN, and so is a lead that has no row for the known columns.
                ``predict_frame`` adds the times and the quantiles.

        Raises:
            ValueError: If a column is absent, or no series can be forecast.

        Examples:
            >>> from loopgrad.tasks.series import train_series
            >>> train_series([7.0, 7.0, 7.0], horizon=2).model.predict([40.0, 40.0]).round()
            array([40., 40.])
        """
        means = self._forecast_ahead(data).forecasts[..., 0]
        return means if self.meta["group"] else means[0]

    def predicted_columns(self, data: Data | Source, typed: bool) -> tuple[Columns, list[str]]:
        """The table that ``predict`` writes, with a row for each series and lead; and notes for the user.

        If ``typed``, times are dates or numbers; otherwise they are text, spelled as the input spelled them.
        """
        table, timeline, origins, forecasts, given = self._forecast_ahead(data)
        own = {"prediction": forecasts[given, 0]}
        for level in self.meta["written"]:
            own[f"q{level:g}"] = forecasts[given, 1 + self.quantiles.index(level)]

        # A lead that has a row takes that row's time; the others continue the series' clock.
        series, leads = np.nonzero(given)
        steps, exist = (part[given] for part in leads_of(timeline, origins, self.meta["horizon"]))
        ends = timeline.starts[1:][series] - 1
        later = timeline.after(ends, np.maximum(origins[series] + leads + 1 - ends, 1))
        times = np.where(exist, timeline.times[steps], later)
        keys = timeline.written(series, times, typed, np.where(exist, steps, ends))
        keys = {f"{name} (input)" if name in own else name: cells for name, cells in keys.items()}
        return keys | own, table.notes

    def _forecast_ahead(self, data: Data | Source) -> _Ahead:
        """Forecasts from each series' end. One that has no value is left out, with a note."""
        table, timeline, inputs = self.read(data)
        is_empty = last_known(timeline, inputs[:, 0]) < 0
        if is_empty.all():
            raise ValueError(f"{table.origin} has no value of the target to forecast from")
        if is_empty.any():
            table.note(f"not forecast, for want of any value of the target: {named(timeline, is_empty)}")
        origins, leads = self.origins(table, timeline, inputs)
        given = (np.arange(self.meta["horizon"]) < leads[:, None]) & ~is_empty[:, None]
        forecasts = np.full((*given.shape, 1 + len(self.quantiles)), np.nan)
        forecast_at = self.forecasting(timeline, inputs, np.ones(len(inputs), bool))
        forecasts[~is_empty] = forecast_at(origins[~is_empty])
        forecasts[~given] = np.nan
        return _Ahead(table, timeline, origins, forecasts, given)


def named(timeline: Timeline, chosen: np.ndarray) -> str:
    """The names of the series in the mask ``chosen`` (series,), as a short list for a message."""
    return listed([name for name, is_chosen in zip(timeline.names, chosen) if is_chosen])
