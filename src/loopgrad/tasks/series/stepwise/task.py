"""Trains a model of ``--horizon 0``, by backpropagation through random windows of the series.

The model gives a number or a class at each step, as the mean of several nets, its *members*. The *last fit*
trains a little more on all rows, once validation has chosen the best epoch.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

import loopgrad as lg
from loopgrad.graph.types import Array
from loopgrad.pytree import PyTree
from loopgrad.readers.arguments import option
from loopgrad.readers.times.date_math import as_dates
from loopgrad.tasks.continuing import grown
from loopgrad.tasks.model import FlowCase, Meta, Model, Weights
from loopgrad.tasks.pictures import Confusion, Curves
from loopgrad.tasks.score import Score, figure
from loopgrad.tasks.series.data import (
    FLATTERED,
    LARGEST_BATCH,
    LAST_FIT_SHARE,
    dropout_mask,
    periods_seen_since,
)
from loopgrad.tasks.series.model import periods_seen
from loopgrad.tasks.series.stepwise.data import MEMBERS, StepwiseData
from loopgrad.tasks.series.stepwise.model import StepClassifier, StepRegressor, Stepwise, members
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.task import Batch, Task

if TYPE_CHECKING:
    from loopgrad.parallel import World

LONGEST_WINDOW = 1000
"""Unless the user says otherwise."""
NAMELESS = 0.05
"""The share of windows that are shown as the average series, so that the nets can serve a new one."""
NOISE = 0.3
"""In standard deviations: the noise that is added to the inputs of every other window."""
FEWEST_BATCHES, MOST_BATCHES = 40, 100
"""In an epoch."""
NO_FLOOR = -1e4
"""The floor, as a standard score, of a target that can be negative."""
PICTURED_SERIES, PICTURED_STEPS = 3, 1000


class StepwiseTask(Task):
    """Trains a ``StepRegressor`` or a ``StepClassifier``. ``choices`` are the user's settings."""

    model: Stepwise
    has_last_fit = True

    def __init__(self, data: StepwiseData, choices: Meta) -> None:
        self.data, self.fingerprint, self.notes, self.start = data, data.fingerprint, data.notes, data.start
        longest, training_count = int(np.diff(data.timeline.starts).max()), int(data.training.sum())
        settings = _settings(longest, choices)
        self.window, self.rows = min(settings.window, longest), min(settings.batch, training_count)
        if self.rows * self.window * MEMBERS * (2 * data.inputs.shape[1] + settings.hidden) > LARGEST_BATCH:
            raise ValueError(
                f"a batch of {self.rows:,} windows of {self.window:,} steps takes gigabytes: it may hold "
                f"{LARGEST_BATCH:,} values at most; lower {option('batch')} or {option('window')}"
            )
        # Noise keeps a net from learning a short record by heart; a long one needs less.
        self.noise = NOISE * min(1, math.sqrt(5000 / training_count))
        three_passes = 3 * training_count / (self.rows * self.window)
        self.steps_per_epoch = int(np.clip(three_passes, FEWEST_BATCHES, MOST_BATCHES))

        self.model = data.kind(settings, data.meta)
        self.features = self.model.features(data.timeline, data.inputs)
        self.groups = self.model.groups(data.timeline)
        self._draw_on(data.training)

    def _draw_on(self, chosen: np.ndarray) -> None:
        """Makes the ``chosen`` steps those that train: sets their targets, weights and meta."""
        timeline, actual, start = self.data.timeline, self.data.actual, self.data.start
        meta = dict(self.model.meta)
        if start is None:
            meta["seen"] = periods_seen(timeline, actual, chosen)
        else:
            meta["seen"] = periods_seen_since(start, timeline, actual, chosen)
        self.taught = np.flatnonzero(chosen & ~np.isnan(actual))
        self.loss_weights = np.zeros(len(chosen), np.float32)
        self.loss_weights[self.taught] = 1
        self.targets: np.ndarray
        if isinstance(self.model, StepRegressor):
            meta |= self._floors(chosen)
            center, scale, spread = (
                np.array(meta[name])[self.groups]
                for name in ("target_center", "target_scale", "target_spread")
            )
            self.targets = (np.nan_to_num((actual - center) / scale) * self.loss_weights).astype(np.float32)
            self.loss_weights *= (scale / spread) ** 2  # As in NSE, a series' errors count by its variance.
        else:
            self.targets = np.nan_to_num(actual).astype(np.int64)
        self.model = dataclasses.replace(self.model, meta=meta)

    def _floors(self, chosen: np.ndarray) -> Meta:
        """The meta's entries on which series have been ``negative``, and the ``floor`` of the others.

        A floor is the standard score of 0, towards which the nets' outputs bend, so as to stay above it.
        """
        meta, start = self.model.meta, self.data.start
        negative = np.bincount(self.groups, chosen & (self.data.actual < 0), len(meta["groups"])) > 0
        if start is not None:
            negative[: len(start.meta["groups"])] |= start.meta["negative"][:-1]
        negative = np.append(negative, negative.any())
        zero = -np.divide(meta["target_center"], meta["target_scale"])
        return {"negative": negative.tolist(), "floor": np.where(negative, NO_FLOOR, zero).tolist()}

    def first_weights(self, rng: np.random.Generator) -> Weights:
        """New weights, or those of ``--from`` with rows added for new series and classes."""
        if self.data.start is None:
            return self.model.fresh_weights(rng)
        first, *others = (self._grown(net) for net in members(self.data.start.weights))
        return first | {"others": others}

    def _grown(self, net: Weights) -> Weights:
        """A member of the earlier model, in which each new series and class starts as the average one."""
        net, meta = dict(net), self.model.meta
        if "identity" in net:  # The average series' row is the last, and copies of it fill the new places.
            net["identity"] = grown(net["identity"], len(meta["groups"]) + 1, net["identity"][-1])
        if "labels" in meta:
            weight, bias = (
                grown(x, len(meta["labels"]), x.mean(axis=0)) for x in (net["head"].weight, net["head"].bias)
            )
            net["head"] = net["head"].replace(weight=weight, bias=bias)
        return net

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Random windows, (T, B, members). Each member gets its own, so that their errors differ.

        A window starts from a blank state, so its first quarter only warms the state up, unless it opens its
        series.
        """
        timeline, settings, window = self.data.timeline, self.model.settings, self.window
        offsets, size = np.arange(window)[:, None, None], (self.rows, MEMBERS)
        warm_up, average_series = window // 4, len(self.model.meta["groups"])
        for _ in range(self.steps_per_epoch):
            chosen = rng.choice(self.taught, size)
            series = timeline.series[chosen]
            starts = np.maximum(chosen - rng.integers(warm_up, window, size), timeline.starts[series])
            ends = timeline.starts[1:][series]
            steps = np.minimum(starts + offsets, ends - 1)
            counting = (starts + offsets < ends) & ((offsets >= warm_up) | (timeline.age[starts] == 0))
            group = np.where(rng.random(size) < NAMELESS, average_series, self.groups[steps])
            weight, features = self.loss_weights[steps] * counting, self.features[steps]
            noise = (self.noise * (rng.random((*size, 1)) < 0.5)).astype(np.float32)
            features += noise * rng.standard_normal(features.shape, np.float32)
            arrays = {"x": features, "y": self.targets[steps], "group": group, "weight": weight}
            keep = dropout_mask(rng, settings.dropout, *size, settings.hidden)
            yield Batch(arrays, {"keep": keep}, np.count_nonzero(weight, axis=(0, 2)))

    def loss(self, weights: Weights, batch: Batch, state: PyTree) -> tuple[Array, None]:
        """The weighted sum of squared errors or cross-entropies, each member on its own windows.

        Each window starts from a blank state, so ``state`` is unused and None is returned for it.
        """
        totals = []
        for index, net in enumerate(members(weights)):
            x, y, group, weight = (batch[name][:, :, index] for name in ("x", "y", "group", "weight"))
            outputs = self.model.run_member(net, x, group, keep=batch["keep"][:, index])[0]
            if isinstance(self.model, StepRegressor):
                losses = (outputs[..., 0] - y) ** 2
            else:
                losses = lg.cross_entropy(outputs, y)
            totals.append(np.sum(weight * losses))
        return sum(totals[1:], totals[0]), None

    def _validation(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        """The validation steps that have a target, and the outputs there, after four windows of warm-up."""
        training, spans = self.data.training, []
        for span in self.data.timeline.spans:
            if not training[span].all():
                first = span.start + int(training[span].argmin())
                spans.append(slice(max(span.start, first - 4 * self.window), span.stop))
        steps = np.flatnonzero(~training & ~np.isnan(self.data.actual))
        return steps, self.model.outputs(weights, self.features, self.groups, spans)[steps]

    def validate(self, weights: Weights, world: "World") -> Score:
        """The score on the validation steps; never conclusive if the model of ``--from`` trained on them."""
        (steps, outputs), data = self._validation(weights), self.data
        score = self.model.score_steps(
            outputs, data.actual[steps], data.timeline.series[steps], self.groups[steps]
        )
        if data.is_validation_new:
            return score
        return dataclasses.replace(
            score, extra=score.extra | {"conclusive": False}, remarks=[*score.remarks, FLATTERED]
        )

    def use_all_rows(self, best: Score) -> None:
        """Prepares the last fit, by letting batches be drawn from the validation steps too."""
        self._draw_on(np.ones_like(self.data.training))

    def last_fit_epochs(self, best_epoch: int, scores: Mapping[int, Score]) -> float:
        """How long the last fit trains, which is longer if later epochs were about as good as the best.

        It is a fixed share of ``best_epoch``, plus the later epochs up to the last within two standard errors
        of its loss. Where errors last for weeks, validation has few independent ones, and stopping at its
        best is luck.
        """
        best = scores[best_epoch]
        doubt = 2 * math.sqrt(2 / best.extra.get("effective_count", math.inf))
        latest = max(
            epoch for epoch, score in scores.items() if score.objective <= (1 + doubt) * best.objective
        )
        return LAST_FIT_SHARE * best_epoch + latest - best_epoch

    def pictures(self, model: Model, validated: Weights) -> list[Confusion | Curves]:
        """The report's pictures of validation: a confusion matrix, or predicted and actual curves."""
        timeline, actual = self.data.timeline, self.data.actual
        steps, outputs = self._validation(validated)
        if isinstance(self.model, StepClassifier):
            return [self.model.picture(outputs, actual[steps].astype(int))]
        times = as_dates(timeline.times[steps]) if timeline.clock.spelling else timeline.times[steps]
        time_label = ", ".join(timeline.clock.roles.values()) or "row"
        pictures: list[Confusion | Curves] = []
        for series in np.unique(timeline.series[steps])[:PICTURED_SERIES]:
            scored = np.flatnonzero(timeline.series[steps] == series)
            own, at = scored[-PICTURED_STEPS:], steps[scored]
            training_mean = np.array(self.model.meta["target_mean"])[self.groups[steps[own]]]
            note = ""
            lines = {"actual": (times[own], actual[steps[own]]), "predicted": (times[own], outputs[own, 0])}
            title = f"Predictions for the last {len(own):,} steps of the validation part"
            if timeline.names[series]:
                title += f": {timeline.names[series]}, one of {len(timeline.names):,} series"
                score = self.model.score_steps(
                    outputs[scored], actual[at], timeline.series[at], self.groups[at]
                )
                note = (
                    f"{timeline.names[series]} has RMSE {figure(score.value)}, and its baseline "
                    f"{figure(score.baseline)}. Its NSE is {figure(score.extra['nse'])}."
                )
            target = model.meta["layout"]["target"]
            pictures.append(Curves(title, time_label, target, lines, (times[own], training_mean), note))
        return pictures

    def flow_example(self, model: Model) -> FlowCase:
        """The prediction whose gradient the report follows back in time: the last of the training table."""
        assert isinstance(model, Stepwise)
        return model.flow_at_end(self.data.timeline, self.data.inputs)


def _settings(longest: int, choices: Meta) -> Settings:
    """The default settings for series of up to ``longest`` steps, overridden by ``choices``."""
    defaults: Meta = {
        "cell": "lstm",
        "hidden": 32,
        "batch": int(np.clip(3000 // longest, 8, 64)),
        "window": min(longest, LONGEST_WINDOW),
        "lr": 0.01,
        "epochs": 12,
        "weight_decay": 0.01,
        "average": 0.97,
    }
    return Settings(**defaults | choices)
