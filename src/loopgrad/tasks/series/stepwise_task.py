"""Trains a model of a target at each step, by backpropagation through windows of the series."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import loopgrad as lg
from loopgrad.readers.features import choose_features, input_names, number_inputs
from loopgrad.readers.levels import find_levels
from loopgrad.readers.table import counted, listed
from loopgrad.readers.times.series import SeriesData
from loopgrad.readers.times.time_columns import as_dates
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.model import FlowCase, Model, Weights
from loopgrad.tasks.pictures import Confusion, Curves
from loopgrad.tasks.scaling import moments, reciprocal
from loopgrad.tasks.score import Score
from loopgrad.tasks.series.data import (
    LARGEST_BATCH,
    LAST_FIT_SHARE,
    describe_split,
    dropout_mask,
    group_input,
    training_steps,
)
from loopgrad.tasks.series.model import periods_seen, series_moments, timeline_inputs
from loopgrad.tasks.series.stepwise import StepClassifier, StepRegressor, Stepwise, members
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.targets.classes import MOST_CLASSES
from loopgrad.tasks.targets.regression import holds_labels, number_target
from loopgrad.tasks.task import Batch, Task, fingerprint

if TYPE_CHECKING:
    from loopgrad.parallel import World

MEMBERS = 5
LONGEST_WINDOW = 1000  # unless the user says otherwise
UNLIKE = 10  # series whose spreads differ by more than this factor are each scaled by their own
NAMELESS = 0.05  # the share of windows whose series is hidden, so that the net can serve a new one
NOISE = 0.3  # standard deviations, added to the inputs of every other window
STEPS = 40  # in an epoch, at least
PICTURED = 3


class StepwiseTask(Task):
    model: Stepwise
    has_last_fit = True

    def __init__(self, data: SeriesData, classes: bool | None, choices: dict[str, Any]) -> None:
        table, column, timeline = data.table, data.target, data.timeline
        self.timeline = timeline
        kind: type[Stepwise] = StepRegressor
        meta = dict(data.meta)
        if holds_labels(table, column, graded=False) if classes is None else classes:
            kind, labels = StepClassifier, find_levels(table, column, labels=True)
            if not 2 <= len(labels) <= min(MOST_CLASSES, len(table) / 2):
                raise ValueError(
                    f"{table.origin}: column {column.name!r} has {counted(len(labels), 'value')} in "
                    f"{len(table):,} rows, which cannot be classes; name the column to predict with --target"
                )
            meta |= {"labels": labels, "numeric_labels": column.floats is not None}
            target = (
                f"{column.name}: the target at each step, with {len(labels):,} classes ({listed(labels)})"
            )
        else:
            meta["target"] = number_target(table, column)
            target = f"{column.name}: the target at each step, a number"
        self.actual = actual = kind(Settings(), meta).targets(table, timeline)
        self.training = training = training_steps(timeline, actual, 0)
        known = ~np.isnan(actual)
        if np.sum(training & known) < 8 or not np.any(known & ~training):
            values = counted(known.sum(), "value")
            raise ValueError(
                f"{table.origin} is too short: {values} of {column.name!r} cannot both train and validate"
            )

        rows = timeline.rows[training & (timeline.rows >= 0)]
        features, ids, readings = choose_features(table, data.others, rows)
        if not features:
            raise ValueError(
                f"{table.origin} has no other column to predict {column.name!r} from, and --horizon 0 never "
                f"reads the target itself{''.join(f'; {line}' for line in readings)}"
            )
        waves = timeline.clock.calendar_names()
        self.inputs = timeline_inputs(table, timeline, features, noting_unseen=False)
        meta |= {
            "variant": kind.variant,
            "layout": meta["layout"] | {"ids": ids + meta["layout"]["ids"]},
            "features": features,
            "inputs": input_names(features) + waves + group_input(data.meta),
            "waves": len(waves),
            "groups": timeline.names,
            "horizon": 0,
            "members": MEMBERS,
        }
        self.fingerprint = fingerprint(self.inputs, actual, timeline.times, meta)
        settings = self._recipe(choices)
        self._scale(kind, settings, meta, number_inputs(features))
        self._draw_on(training)
        self.notes = [
            *table.notes,
            target,
            *data.notes,
            *readings,
            describe_split(timeline, actual, training),
        ]

    def _recipe(self, choices: dict[str, Any]) -> Settings:
        """Also sets the window and the batches in an epoch."""
        longest = int(np.diff(self.timeline.starts).max())
        recipe: dict[str, Any] = {
            "cell": "lstm",
            "hidden": 32,
            "batch": int(np.clip(3000 // longest, 8, 64)),
            "window": min(longest, LONGEST_WINDOW),
            "lr": 0.01,
        }
        recipe |= {"epochs": 12, "weight_decay": 0.01, "average": 0.97}
        settings = Settings(**recipe | choices)
        self.window, self.rows = min(settings.window, longest), min(settings.batch, int(self.training.sum()))
        if self.rows * self.window * MEMBERS * (2 * self.inputs.shape[1] + settings.hidden) > LARGEST_BATCH:
            raise ValueError(
                f"a batch of {self.rows:,} windows of {self.window:,} steps takes gigabytes: it may hold "
                f"{LARGEST_BATCH:,} values at most; lower --batch or --window"
            )
        # Noise keeps a net from learning a short record by heart; a long one needs less.
        self.noise = NOISE * min(1, math.sqrt(5000 / self.training.sum()))
        self.steps_per_epoch = int(np.clip(3 * self.training.sum() / (self.rows * self.window), STEPS, 100))
        return settings

    def _scale(
        self, kind: type[Stepwise], settings: Settings, meta: dict[str, Any], is_number: list[bool]
    ) -> None:
        """Sets the model, with scales from the training steps, and the features."""
        timeline, training = self.timeline, self.training
        center, scale = _scales(timeline, self.inputs[:, : len(is_number)], training)
        center, scale = np.where(is_number, center, 0), np.where(is_number, scale, 1)
        scaled = (self.inputs[:, : len(is_number)] - center[timeline.series]) / scale[timeline.series]
        changes = np.diff(scaled, axis=0)[(training & (timeline.age > 0))[1:]]
        gain = reciprocal(moments(changes)[1]) / 2
        meta |= {"center": center.tolist(), "scale": scale.tolist(), "change_gain": gain.tolist()}
        if kind is StepRegressor:
            values = self.actual[:, None]
            own = series_moments(timeline, values, training)
            mean, spread = (np.r_[x, [pooled]] for x, pooled in zip(own, moments(values[training])))
            center, scale = _scales(timeline, values, training)
            scales = {
                "center": center,
                "scale": scale,
                "mean": mean,
                "spread": np.maximum(spread, scale / UNLIKE),
            }
            meta |= {f"target_{name}": x[:, 0].tolist() for name, x in scales.items()}
        else:
            meta["commonest"] = int(
                np.bincount(self.actual[training & ~np.isnan(self.actual)].astype(int)).argmax()
            )
        self.model = kind(settings, meta)
        self.features, self.groups = self.model.features(timeline, self.inputs), self.model.groups(timeline)

    def _draw_on(self, steps: np.ndarray) -> None:
        """Lets batches draw on those steps."""
        timeline, meta = (
            self.timeline,
            self.model.meta | {"seen": periods_seen(self.timeline, self.actual, steps)},
        )
        self.taught = np.flatnonzero(steps & ~np.isnan(self.actual))
        self.targets, self.weights = (
            np.nan_to_num(self.actual).astype(np.int64),
            np.zeros(len(steps), np.float32),
        )
        self.weights[self.taught] = 1
        if isinstance(self.model, StepRegressor):
            negative = (np.bincount(timeline.series, steps & (self.actual < 0)) > 0).tolist()
            meta["negative"] = [*negative, any(negative)]
            zero = -np.divide(meta["target_center"], meta["target_scale"])
            meta["floor"] = np.where(meta["negative"], -1e4, zero).tolist()
            center, scale, spread = (
                np.array(meta[f"target_{x}"])[self.groups] for x in ("center", "scale", "spread")
            )
            self.targets = (np.nan_to_num((self.actual - center) / scale) * self.weights).astype(np.float32)
            self.weights *= (scale / spread) ** 2  # as in NSE, each series' errors count by its own variance
        self.model = type(self.model)(self.model.settings, meta)

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Random windows, (T, B, members): nets that saw the same ones would err alike.

        Each starts from a blank state, so its first quarter only warms the state up.
        """
        timeline, settings, window = self.timeline, self.model.settings, self.window
        offsets, size = np.arange(window)[:, None, None], (self.rows, MEMBERS)
        for _ in range(self.steps_per_epoch):
            chosen = rng.choice(self.taught, size)
            series = timeline.series[chosen]
            starts = np.maximum(chosen - rng.integers(window // 4, window, size), timeline.starts[series])
            ends = timeline.starts[1:][series]
            steps = np.minimum(starts + offsets, ends - 1)
            counting = (starts + offsets < ends) & ((offsets >= window // 4) | (timeline.age[starts] == 0))
            group = np.where(rng.random(size) < NAMELESS, len(timeline.names), self.groups[steps])
            weight, features = self.weights[steps] * counting, self.features[steps]
            noise = (self.noise * (rng.random((*size, 1)) < 0.5)).astype(np.float32)
            features += noise * rng.standard_normal(features.shape, np.float32)
            arrays = {"x": features, "y": self.targets[steps], "group": group, "weight": weight}
            keep = dropout_mask(rng, settings.dropout, *size, settings.hidden)
            yield Batch(arrays, {"keep": keep}, np.count_nonzero(weight, axis=(0, 2)))

    def loss(self, weights: Weights, batch: Batch, state: Any) -> tuple[Any, Any]:
        total = 0
        for index, net in enumerate(members(weights)):
            x, y, group, weight = (batch[name][:, :, index] for name in ("x", "y", "group", "weight"))
            outputs = self.model.member(net, x, group, keep=batch["keep"][:, index])[0]
            if isinstance(self.model, StepRegressor):
                losses = (outputs[..., 0] - y) ** 2
            else:
                losses = lg.cross_entropy(outputs, y)
            total = total + np.sum(weight * losses)
        return total, None

    def _validation(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        """The validation steps that have a target, and the outputs there."""
        spans = []
        for span in self.timeline.spans:
            if not self.training[span.stop - 1]:
                first = span.start + int(self.training[span].sum())
                spans.append(slice(max(span.start, first - 4 * self.window), span.stop))
        steps = np.flatnonzero(~self.training & ~np.isnan(self.actual))
        return steps, self.model.outputs(weights, self.features, self.groups, spans)[steps]

    def validate(self, weights: Weights, world: "World") -> Score:
        steps, outputs = self._validation(weights)
        return self.model.score_steps(
            outputs, self.actual[steps], self.timeline.series[steps], self.groups[steps]
        )

    def use_all_rows(self, best: Score) -> None:
        self._draw_on(np.ones_like(self.training))

    def last_fit_epochs(self, best_epoch: int, scores: Mapping[int, Score]) -> float:
        """Also makes up the later epochs that validation cannot tell from the best, by two standard errors.

        Where errors last for weeks, validation has few independent ones, and its best epoch is luck.
        """
        best = scores[best_epoch]
        doubt = 2 * math.sqrt(2 / best.extra.get("effective_count", math.inf))
        latest = max(n for n, score in scores.items() if score.objective <= (1 + doubt) * best.objective)
        return LAST_FIT_SHARE * best_epoch + latest - best_epoch

    def pictures(self, model: Model, validated: Weights) -> list[Confusion | Curves]:
        timeline, (steps, outputs) = self.timeline, self._validation(validated)
        if isinstance(self.model, StepClassifier):
            return [self.model.picture(outputs, self.actual[steps].astype(int))]
        times = (as_dates if timeline.clock.spelling else np.asarray)(timeline.times[steps])
        pictures: list[Confusion | Curves] = []
        for series in np.unique(timeline.series[steps])[:PICTURED]:
            own, name = np.flatnonzero(timeline.series[steps] == series)[-1000:], timeline.names[series]
            lines = {
                "actual": (times[own], self.actual[steps[own]]),
                "predicted": (times[own], outputs[own, 0]),
            }
            title = f"Predictions for the last {len(own):,} steps of the validation part"
            title += f": {name}, one of {len(timeline.names):,} series" if name else ""
            time = ", ".join(timeline.clock.roles.values()) or "row"
            pictures.append(Curves(title, time, model.meta["layout"]["target"], lines))
        return pictures

    def flow_example(self, model: Model) -> FlowCase:
        assert isinstance(model, Stepwise)
        return model.flow_at_end(self.timeline, self.inputs)


def _scales(timeline: Timeline, values: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(series + 1, columns) centers and scales; the last row, for a new series, is that of all together.

    Unless their sizes are unlike, series share a scale: a millimetre of rain is the same everywhere.
    """
    center, scale = series_moments(timeline, values, steps)
    mean, spread = moments(values[steps])
    spread = np.where(spread > 0, spread, np.where(mean == 0, 1, np.abs(mean)))
    deviations = np.where(steps[:, None], values - center[timeline.series], np.nan)
    varies = np.add.reduceat(np.abs(deviations) > 1e-9 * scale[timeline.series], timeline.starts[:-1]) > 0
    own = spread > UNLIKE * np.where(varies, scale, np.inf).min(axis=0)
    return np.r_[np.where(own, center, mean), [mean]], np.r_[np.where(own, scale, spread), [spread]]
