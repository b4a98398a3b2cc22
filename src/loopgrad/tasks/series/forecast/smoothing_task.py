"""The task for series too short to train a net, whose model is exponential smoothing and Theta alone.

Gradients train nothing here, so the training loop only scores the model and writes its file. ``ForecastTask``
builds on this class for what every forecaster needs: scales, the known columns' effects, and the report.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from loopgrad.pytree import PyTree
from loopgrad.readers.arguments import option
from loopgrad.readers.table import counted
from loopgrad.tasks.model import Meta, Model, Weights
from loopgrad.tasks.pictures import Picture
from loopgrad.tasks.score import Score
from loopgrad.tasks.series.data import later_steps, periods_seen_since, with_new_series
from loopgrad.tasks.series.forecast import linear
from loopgrad.tasks.series.forecast.data import ForecastData
from loopgrad.tasks.series.forecast.past import Past, fit_scales
from loopgrad.tasks.series.forecast.report import picture_forecasts
from loopgrad.tasks.series.forecast.scores import ForecastAt, Scorer
from loopgrad.tasks.series.forecast.smoother import SMOOTHING, Smoother
from loopgrad.tasks.series.model import periods_seen
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.task import Batch, Task

if TYPE_CHECKING:
    from loopgrad.parallel import World

VALIDATION_ORIGINS = 4000
"""The origins that a validation score is made from, at most."""


class SmoothingTask(Task):
    """Fits a ``Smoother`` to all rows, and scores it by a backtest."""

    model: Smoother
    starts_fitted = True
    steps_per_epoch = 0

    def __init__(self, data: ForecastData, settings: Settings) -> None:
        self.data, self.fingerprint, self.start = data, data.fingerprint, data.start
        meta: Meta = data.meta | {"variant": Smoother.variant}
        self.model = Smoother(settings, self.with_scales(meta, np.ones_like(data.training)))
        # Smoothing reads only the steps before each origin, so nearly all steps can test it. The known
        # columns' effects are fitted once, so they keep more steps to be fitted on.
        tested = later_steps(data.timeline, data.actual, 2 / 3 if meta["known"] else 1 / 3)
        self.scorer = self.scorer_of(tested)
        self.tested_model = Smoother(settings, self.with_scales(meta, ~tested))
        values = counted(int(np.sum(~np.isnan(data.actual))), "value")
        self.notes = [
            *data.notes,
            self.describe_season(),
            f"too few for a net: {values}, to forecast {counted(meta['horizon'], 'step')} ahead",
        ]
        if len(meta["features"]) > 1 + len(meta["known_columns"]):
            self.notes = [
                *self.notes,
                f"smoothing reads no other columns than the target and those named by {option('known')}",
            ]

    def with_scales(self, meta: Meta, chosen: np.ndarray) -> Meta:
        """The meta, with the scales and the known columns' effects fitted to the ``chosen`` steps."""
        timeline, inputs, start = self.data.timeline, self.data.inputs, self.data.start
        own = {
            name: part.tolist() for name, part in fit_scales(timeline, inputs, chosen, meta)._asdict().items()
        }
        if start is None:
            meta = meta | own | {"seen": periods_seen(timeline, self.data.actual, chosen)}
        else:
            index = start.group_indices(timeline)
            meta = meta | _scales_after(start, own, index, self._fits_afresh)
            meta["groups"] = with_new_series(start.meta["groups"], timeline.names, index)
            meta["seen"] = periods_seen_since(start, timeline, self.data.actual, chosen)
        if self._fits_afresh:
            meta["effects"] = [0.0] * len(meta["known"])
            if meta["known"]:
                past = Past(Smoother(Settings(), meta), timeline, inputs, chosen)
                meta["effects"] = linear.known_effects(past, chosen).tolist()
        return meta

    @property
    def _fits_afresh(self) -> bool:
        """Whether scales and effects are fitted to this table, and not kept from the model of ``--from``.

        A trained net relies on its own. Without a net, they are kept only if this table is too small.
        """
        data, start = self.data, self.data.start
        if start is None or start.weights:
            return start is None
        return data.can_train_net or bool(start.seen_steps(data.timeline, data.actual).any())

    def scorer_of(self, chosen: np.ndarray) -> Scorer:
        """The scorer of the steps in that mask."""
        data = self.data
        horizon, season = data.meta["horizon"], data.meta["season"]
        return Scorer(data.timeline, data.actual, chosen, horizon, season, VALIDATION_ORIGINS)

    def describe_season(self) -> str:
        """The note on the season."""
        season = self.data.meta["season"]
        return (
            f"the season is {season} steps"
            if season
            else f"no season was found or named ({option('season')})"
        )

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """No batches, so that the shared training loop takes no gradient step."""
        return iter(())

    def loss(self, weights: Weights, batch: Batch, state: PyTree) -> tuple[PyTree, PyTree]:
        raise NotImplementedError("smoothing has no batches, and so no loss")

    def validate(self, weights: Weights, world: "World") -> Score:
        """The backtest's score; or NaN with a remark, if a single value leaves nothing to test on."""
        if len(self.scorer.origins):
            scorer, forecast_at = self.validation_of(self.model, weights)
            score = scorer.score(forecast_at, self.model.quantiles)
        else:
            extra = {
                "horizon": self.data.meta["horizon"],
                "season": self.data.meta["season"],
                "conclusive": False,
            }
            remark = "one value leaves none to test a forecast on, so the band is a guess"
            score = Score("rmse", math.nan, math.nan, 0, "the last value", 0.0, extra, [remark])
        return dataclasses.replace(score, extra=score.extra | {"method": SMOOTHING, "net_share": 0.0})

    def validation_of(self, model: Smoother, validated: Weights) -> tuple[Scorer, ForecastAt]:
        """The scorer and the forecasts behind the score of the final ``model``.

        The forecasts come from a twin whose scales and effects were fitted without the scored steps. The
        arguments are for ``ForecastTask``, which overrides this.
        """
        data = self.data
        return self.scorer, self.tested_model.forecasting(data.timeline, data.inputs, ~self.scorer.chosen)

    def describe_result(self, model: Model, best_epoch: int) -> str:
        """Tells the user which model training ended with, and why it has no net."""
        return f"{SMOOTHING}, with no net, since the rows are too few to train and test one"

    def pictures(self, model: Model, validated: Weights) -> list[Picture]:
        """The report's plots: the forecasts that were scored, and those from each series' end."""
        assert isinstance(model, Smoother)
        scorer, forecast_at = self.validation_of(model, validated)
        return picture_forecasts(model, self.data.inputs, scorer, forecast_at)


def _scales_after(start: Smoother, own: Meta, index: np.ndarray, afresh: bool) -> Meta:
    """The entries of ``Scales`` for the series of ``start``, followed by the new ones.

    ``own`` has the scales of a timeline's series, and ``index`` their places in ``start``. A known series
    takes its own only if ``afresh``, or if it had never changed before.
    """
    scales = {name: with_new_series(start.meta[name], rows, index) for name, rows in own.items()}
    for series in np.flatnonzero(index >= 0):
        place = index[series]
        if own["varies"][series] and (afresh or not start.meta["varies"][place]):
            for name, rows in own.items():
                scales[name][place] = rows[series]
        scales["negative"][place] = max(start.meta["negative"][place], own["negative"][series])
    return scales
