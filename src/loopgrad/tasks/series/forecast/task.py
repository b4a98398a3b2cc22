"""Trains the forecaster's net, and decides how much weight it gets beside exponential smoothing.

Each epoch is judged by the net's own validation loss. The net's share then starts from 0, and rises only as
far as the validation errors give evidence (``evidence.likeliest_share``). Until the last fit, nothing that
is fitted sees the validation part, except for the choice of the linear path's form.

The *linear path* is a ridge regression from the latest values to each future step, which the net corrects. An
*origin* is a step from which a forecast is made. The *last fit* trains a little more on all rows, once
validation has chosen the best epoch.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from loopgrad import pytree
from loopgrad.graph.types import Array
from loopgrad.pytree import PyTree
from loopgrad.tasks.model import FlowCase, Meta, Model, Weights
from loopgrad.tasks.score import Score
from loopgrad.tasks.series.data import FLATTERED, LAST_FIT_SHARE, describe_split, dropout_mask, later_steps
from loopgrad.tasks.series.evidence import FEW, SHARES, likeliest_share
from loopgrad.tasks.series.forecast import linear
from loopgrad.tasks.series.forecast.data import ForecastData
from loopgrad.tasks.series.forecast.forecaster import HEAD, Dropout, Forecaster, blend, describe_blend
from loopgrad.tasks.series.forecast.past import Past
from loopgrad.tasks.series.forecast.recipe import net_recipe
from loopgrad.tasks.series.forecast.scores import ForecastAt, Scorer, pinball
from loopgrad.tasks.series.forecast.smoother import SMOOTHING, Smoother
from loopgrad.tasks.series.forecast.smoothing_task import SmoothingTask
from loopgrad.tasks.series.forecast.windows import LEVEL, RECENT, NetInputs
from loopgrad.tasks.series.steps import leads_of, mean_change_so_far, origins_of, whole_origins
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.task import Batch

if TYPE_CHECKING:
    from loopgrad.parallel import World

MEAN_WEIGHT = 0.25
"""The weight of the mean's squared error in the loss, beside the quantiles' pinball loss."""
WILD = 50
"""In usual errors: beyond this, the mean's loss grows no faster than the error (a Huber loss)."""
FORGIVEN = 0.97
"""The share that is not counted of how far a quantile lies below 0, where the actual value is above 0."""
BACKTEST = "smoothing never sees a later row, so it is scored on the last two thirds of the rows"
RECENCY = 2.0
"""Among many series: the logarithm of how much more often a series' last window is drawn than its first."""


class ForecastTask(SmoothingTask):
    """Trains a ``Forecaster``.

    Args:
        data: The prepared table.
        choices: The settings that the user chose.
        net_alone: Whether to leave smoothing out, as the run of a format 2 file did that is being resumed.
    """

    model: Forecaster
    has_last_fit = True
    starts_fitted = True  # The head starts at 0, so epoch 0 is the linear path alone.

    def __init__(self, data: ForecastData, choices: Meta, net_alone: bool = False) -> None:
        self.data, self.fingerprint, self.start, self.net_alone = (
            data,
            data.fingerprint,
            data.start,
            net_alone,
        )
        self.earlier = data.start if isinstance(data.start, Forecaster) else None
        """The model of ``--from``, if it has a net to go on with."""
        settings, shape, self.steps_per_epoch = net_recipe(data, choices)
        self.scorer = self.scorer_of(~data.training)
        meta = data.meta | {"variant": Forecaster.variant, "shape": dataclasses.asdict(shape)}
        meta |= {"least_values": self._least_values(), "net_share": self._first_share()}
        self._fit(settings, meta, data.training)

        self.smoothed = self.scorer.precomputed(self._smoothed_at, 1 + len(self.model.quantiles))
        self._backtest: Score | None = None
        self.notes = [
            *data.notes,
            describe_split(data.timeline, data.actual, data.training),
            f"{self.describe_season()}; "
            f"the net reads the last {shape.length:,} steps, {shape.patch} at a time",
        ]
        if not net_alone:
            self.notes.append(
                f"each epoch is scored as a blend with {SMOOTHING}, and chosen by the net alone"
            )

    def _least_values(self) -> int:
        """The values that a series needs for the net to forecast it. Series that are all short need fewer."""
        if self.net_alone:
            return 0
        if self.earlier is not None and self.earlier.meta["least_values"]:
            return self.earlier.meta["least_values"]
        values = np.bincount(self.data.timeline.series, self.data.training & ~np.isnan(self.data.actual))
        return int(np.clip(np.median(values) // 2, 2, RECENT))

    def _first_share(self) -> float:
        """The net's share in the files that are written before the last fit, in case the run is cut short."""
        if self.earlier is not None:
            return self.earlier.meta["net_share"]
        return 1.0 if self.net_alone or self.scorer.separate_forecasts >= FEW else 0.0

    # What is fitted without gradients.

    def _fit(self, settings: Settings, meta: Meta, chosen: np.ndarray) -> None:
        """Makes the ``chosen`` steps those that train, and fits the scales and the linear path to them."""
        data = self.data
        meta = self.with_scales(meta, chosen)
        self.past = Past(Forecaster(settings, meta), data.timeline, data.inputs, chosen)
        if "form" not in meta:
            meta["form"] = linear.choose_form(Forecaster(settings, meta), self.past, chosen, data.seasons)
            meta["shown"] = [int(LEVEL in meta["form"]["extras"]), *meta["shown"][1:]]
        self.model = Forecaster(settings, meta | self._linear_path(Forecaster(settings, meta), chosen))
        self._draw_on(chosen)

    def _linear_path(self, model: Forecaster, chosen: np.ndarray) -> Meta:
        """The meta's entries for the linear path: its weights, and the spread of its errors at each lead."""
        data, form, levels = self.data, model.meta["form"], model.quantiles
        if not len(whole_origins(data.timeline, data.actual, chosen, model.shape.horizon)):
            return {}  # Only an earlier model's path gets so few rows, and it stays as it is.
        rows = linear.rows_of(model, self.past, chosen, form["lags"])
        if self.earlier is not None:  # Its net counts in the earlier spreads, so they stay.
            return {"linear": linear.update(np.array(self.earlier.meta["linear"]), rows, form).tolist()}
        weights = linear.fit(rows, form)
        errors = rows.y - rows.x @ weights
        error = np.maximum(np.abs(errors).mean(axis=0), 1e-4)
        quantiles = np.quantile(errors, levels, axis=0).T
        return {
            "linear": weights.tolist(),
            "error": error.tolist(),
            "median": quantiles[:, levels.index(0.5)].tolist(),
            "quantile_gaps": np.maximum(np.diff(quantiles), np.diff(levels) * error[:, None]).tolist(),
        }

    def _draw_on(self, chosen: np.ndarray) -> None:
        """Sets what batches are drawn from: the targets, their units, the origins and their chances.

        Only the steps in the mask ``chosen`` are targets. Each series is drawn about equally often, unless it
        is very short; among many series, later windows are preferred.
        """
        timeline, meta = self.data.timeline, self.model.meta
        self.targets = np.where(chosen, self.past.adjusted, np.nan)
        # As in MASE, a series' errors count by its seasonal changes, whatever its length.
        seasonal, single = (
            mean_change_so_far(timeline, self.targets, lag) for lag in (meta["season"] or 1, 1)
        )
        self.units = np.where(seasonal > 0, seasonal, single)
        self.origins = origins_of(timeline, self.data.actual, ~np.isnan(self.targets), meta["horizon"])
        series = timeline.series[self.origins]
        counts = np.bincount(series)[series]
        chances = 1 / np.maximum(counts, np.median(counts) / 4)
        if len(timeline.names) > 1:
            lateness = (np.arange(len(series)) - np.searchsorted(series, series)) / counts
            chances = chances * np.exp(RECENCY * lateness)
        self.cumulative_chances = np.cumsum(chances) / chances.sum()

    # Training.

    def first_weights(self, rng: np.random.Generator) -> Weights:
        """The weights of ``--from``, or new ones whose output layers are 0, so the net adds nothing yet."""
        if self.earlier is not None:
            return self.earlier.weights
        weights = self.model.fresh_weights(rng)
        outputs = {name: weights[name] for name in ("head", "gates", "lead_head") if name in weights}
        return weights | pytree.map_leaves(np.zeros_like, outputs)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Windows at random origins, or at all of them if they fit into one batch."""
        settings = self.model.settings
        for _ in range(self.steps_per_epoch):
            origins = self.origins
            if settings.batch < len(origins):
                origins = origins[np.searchsorted(self.cumulative_chances[:-1], rng.random(settings.batch))]
            yield self._batch(origins, rng)

    def _batch(self, origins: np.ndarray, rng: np.random.Generator) -> Batch:
        """The net's inputs at those origins, and its targets: distances from the linear path, in sizes."""
        timeline, settings = self.data.timeline, self.model.settings
        view = self.model.view(self.past, origins)
        path, inputs = self.model.net_inputs(view)
        steps, exist = leads_of(timeline, origins, self.model.shape.horizon)
        counting = exist & ~np.isnan(self.targets[steps])
        target = np.where(counting, (self.targets[steps] - path) / view.size, 0).astype(np.float32)
        # The weight turns an error in sizes into one in MASE's units, within limits.
        units = self.units[origins, None]
        weight = np.minimum(view.size / np.where(units > 0, units, np.inf), 4) + 0.05
        height = self.data.actual[steps] / (self.past.scale[timeline.series[origins], None] * view.size)
        has_floor = self.past.floor[origins, None] == 0
        rows = inputs._asdict() | {
            "target": target,
            "weight": (counting * weight / self.model.constant("error").mean()).astype(np.float32),
            "floor": (target - np.where(counting, height, 0)).astype(np.float32),  # where a value of 0 lies
            "forgiven": (has_floor * np.where(height > 0, FORGIVEN, 1)).astype(np.float32),
            "keep inputs": dropout_mask(
                rng, settings.dropout, len(origins), settings.hidden + inputs.latest.shape[1]
            ),
            "keep hidden": dropout_mask(rng, settings.dropout, len(origins), HEAD * settings.hidden),
        }
        return Batch({"patches": rows.pop("patches")}, rows, counting.sum(axis=1))

    def loss(self, weights: Weights, batch: Batch, state: PyTree) -> tuple[Array, None]:
        """The batch's weighted sum of the quantiles' pinball loss and the mean's Huber loss.

        Each window starts from a blank state, so ``state`` is unused and None is returned for it.
        """
        inputs = NetInputs(*(batch[name] for name in NetInputs._fields))
        outputs = self.model.net(weights, inputs, Dropout(batch["keep inputs"], batch["keep hidden"]))
        errors = batch["target"][..., None] - outputs
        usual, distance = self.model.constant("error"), abs(errors[..., 0])
        capped = np.minimum(distance, WILD * usual)
        mean_loss = capped * (distance - capped / 2) * (MEAN_WEIGHT / usual)
        # A quantile below 0 will be given as 0, and is judged nearly so; that lets it be exactly 0.
        below = np.minimum(outputs[..., 1:] - batch["floor"][..., None], 0) * batch["forgiven"][..., None]
        quantile_loss = np.mean(pinball(errors[..., 1:] + below, self.model.constant("quantiles")), axis=2)
        return np.sum(batch["weight"] * (2 * quantile_loss + mean_loss)), None

    def use_all_rows(self, best: Score) -> None:
        """Prepares the last fit: fixes the net's share as in the ``best`` epoch, and refits on all steps."""
        # The epochs of a format 2 file recorded no share.
        share = 1.0 if self.net_alone else best.extra["net_share"]
        self._fit(
            self.model.settings, self.model.meta | {"net_share": share}, np.ones_like(self.data.training)
        )

    def last_fit_epochs(self, best_epoch: int, scores: Mapping[int, Score]) -> float:
        """How long the last fit trains: a fixed share of the epochs that it took to reach the best score."""
        return LAST_FIT_SHARE * best_epoch

    # Validation.

    def validate(self, weights: Weights, world: "World") -> Score:
        """The score of the blend that the evidence supports. Its ``loss`` is that of the net alone."""
        quantiles = self.model.quantiles
        net = self.scorer.precomputed(
            lambda origins: self.model.blended_at(weights, self.past, origins, 1), 1 + len(quantiles)
        )

        def blended(share: float) -> ForecastAt:
            return lambda origins: blend(self.smoothed(origins), net(origins), share)

        losses = {share: self.scorer.loss(blended(share), quantiles) for share in SHARES}
        share = self._share(losses)
        score = self.scorer.score(blended(share), quantiles) if share else self._smoothing_score()
        extra = score.extra | {"method": describe_blend(share), "net_share": share}
        remarks = list(score.remarks)
        if share and not self.data.is_validation_new:
            extra["conclusive"] = False
            remarks.append(FLATTERED)
        return dataclasses.replace(score, loss=losses[1], extra=extra, remarks=remarks)

    def _share(self, losses: Mapping[float, float]) -> float:
        """The net's share, given the loss at each. It starts from 0, or from the earlier model's."""
        if self.net_alone:
            return 1.0
        count = self.scorer.separate_forecasts if self.data.is_validation_new else 0
        return likeliest_share(losses, count, self.earlier.meta["net_share"] if self.earlier else 0.0)

    def _smoothed_at(self, origins: np.ndarray) -> np.ndarray:
        """Exponential smoothing's forecasts from those origins, as a function that a ``Scorer`` can call."""
        return self.model.smoothed_at(self.past, origins)

    def _smoothing_scorer(self) -> Scorer:
        """The scorer for smoothing alone, which covers the last two thirds of the rows.

        Smoothing learns nothing from the training part, so most of that can test it too. The known columns'
        effects were fitted there, so a model that has any is scored on the validation part only.
        """
        if self.model.meta["known"]:
            return self.scorer
        return self.scorer_of(later_steps(self.data.timeline, self.data.actual, 1 / 3) | ~self.data.training)

    def _smoothing_score(self) -> Score:
        """The score if the net has no share, which is the same for every epoch."""
        if self._backtest is None:
            scorer = self._smoothing_scorer()
            remarks = [] if scorer is self.scorer else [BACKTEST]
            self._backtest = scorer.score(self._smoothed_at, self.model.quantiles, remarks)
        return self._backtest

    def validation_of(self, model: Smoother, validated: Weights) -> tuple[Scorer, ForecastAt]:
        """The scorer and the forecasts behind the reported score, which the report draws.

        They use the final ``model``'s share, but the ``validated`` weights, from before the last fit.
        """
        share = model.meta["net_share"]
        scorer = self.scorer if share else self._smoothing_scorer()
        return scorer, lambda origins: self.model.blended_at(validated, self.past, origins, share)

    def flow_example(self, model: Model) -> FlowCase | None:
        """The last forecast of the training table, for the report; None if the recurrent net adds nothing."""
        assert isinstance(model, Forecaster)
        if not model.meta["net_share"] or not model.weights["head"].weight.any():
            return None
        return model.flow_at_end(self.data.timeline, self.data.inputs)

    def describe_result(self, model: Model, best_epoch: int) -> str:
        """Tells the user which forecaster training ended with (smoothing, the net or a blend), and why."""
        share = model.meta["net_share"]
        if not share:
            return f"{SMOOTHING}, since validation gave no evidence that the net does better"
        net = f"the net is that of epoch {best_epoch}, the best on validation"
        if best_epoch == 0 and self.earlier is None:
            net = "the net is its linear path alone (epoch 0), which did best on validation"
        return f"{describe_blend(share)}; {net}, after a last fit, and the score is from before that fit"
