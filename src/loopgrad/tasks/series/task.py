"""Trains the forecaster. All that is fitted, scales included, sees only steps before the validation part."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from loopgrad import nn
from loopgrad.readers import Table, as_table
from loopgrad.readers.table import counted
from loopgrad.tasks import columns
from loopgrad.tasks.loop import Run, train
from loopgrad.tasks.model import FlowCase, Weights
from loopgrad.tasks.pictures import Curves
from loopgrad.tasks.series.linear import Problem, fit_linear
from loopgrad.tasks.series.model import Followed, SeriesModel, own_scale, timeline_inputs
from loopgrad.tasks.series.reading import read_series
from loopgrad.tasks.series.scores import Scorer, find_seasons
from loopgrad.tasks.series.time_columns import as_dates
from loopgrad.tasks.series.timeline import Timeline
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.task import Batch, Score, Task, fingerprint

if TYPE_CHECKING:
    from loopgrad.parallel import World

VALIDATION_SHARE = 0.15
LONGEST_HORIZON = 1000
WARM_UP = 500  # steps that the net reads before the validation part
UPDATES = 1500
Name = str | int | None


class SeriesTask(Task):
    model: SeriesModel
    starts_fitted = True  # the net's read-out starts at 0, so epoch 0 is the linear path alone

    def __init__(
        self,
        table: Table,
        target: Name,
        horizon: int,
        group: Name,
        time: Name,
        ignore: Iterable[str | int],
        choices: dict[str, Any],
    ) -> None:
        if not 1 <= horizon <= LONGEST_HORIZON:
            raise ValueError(f"the horizon must be from 1 to {LONGEST_HORIZON} steps, not {horizon}")
        self.horizon = horizon
        meta, readings = self._read(table, target, group, time, ignore)
        self.fingerprint = fingerprint(self.inputs, self.timeline.times, meta)
        actual = self.inputs[:, 0]
        self.scorer = Scorer(self.timeline, actual, ~self.training, horizon)
        self.seasons = find_seasons(self.timeline, actual, self.training)
        meta["season"] = self.seasons[0] if self.seasons else None
        settings = _recipe(int(self.training.sum()), choices)

        # A series that grows by a rate, with swings that grow too, is linear in its logarithm.
        least = float(np.nanmin(actual[self.training]))
        fits = [
            self._fit_linear(settings, meta | {"log_floor": f}) for f in [None, *[least / 10] * (least > 0)]
        ]
        _, self.model, self.followed, self.residuals = min(fits, key=lambda fit: fit[0])
        self.steps_per_epoch = _steps_per_epoch(int(self.training.sum()), settings)
        self.notes = [*table.notes, *readings, *self._describe()]

    def _read(
        self, table: Table, target: Name, group: Name, time: Name, ignore: Iterable[str | int]
    ) -> tuple[dict[str, Any], list[str]]:
        """Sets the timeline, its inputs and which steps train; gives the meta, and notes on columns."""
        data = read_series(table, target, group, time, ignore)
        table, column, timeline = data.table, data.target, data.timeline
        if column.holds != "numbers":
            raise ValueError(
                f"{table.origin}: column {column.name!r} has no numbers to forecast; use --target"
            )
        self.timeline = timeline
        actual = timeline.spread(table.numbers(column)[:, None])[:, 0]
        self.training = _training_steps(timeline, actual, self.horizon)
        self.origins = [self._origins(actual, part) for part in (self.training, ~self.training)]
        if len(self.origins[0]) < 8 or not len(self.origins[1]):
            values = counted(np.sum(~np.isnan(actual)), "value")
            raise ValueError(
                f"{table.origin} is too short: {values} of {column.name!r} "
                f"cannot both train and validate a forecast {counted(self.horizon, 'step')} ahead"
            )

        rows = timeline.rows[self.training & (timeline.rows >= 0)]
        features, _, readings = columns.choose_features(table, data.others, rows)
        own = columns.Feature(
            name=column.name, kind="number", spelling=table.decimal_to_keep(column), levels=[]
        )
        features, waves = [own, *features], timeline.clock.calendar_names()
        meta = data.meta | {
            "features": features,
            "inputs": columns.input_names(features)
            + waves
            + ([", ".join(keys)] if (keys := data.meta["group"]) else []),
            "is_number": columns.number_inputs(features) + [False] * len(waves),
            "horizon": self.horizon,
        }
        self.inputs = timeline_inputs(table, timeline, meta, noting_unseen=False)
        missing = int(np.isnan(actual[timeline.rows >= 0]).sum())
        notes = [f"{column.name}: the target" + (f", {missing:,} missing" if missing else "")]
        return meta, notes + data.notes + readings

    def _origins(self, actual: np.ndarray, part: np.ndarray) -> np.ndarray:
        """The steps whose whole horizon lies in that part of their own series."""
        first = Scorer(self.timeline, actual, part, 1).steps
        first = first[first + self.horizon <= self.timeline.starts[1:][self.timeline.series[first]]]
        return first[part[first + self.horizon - 1]] - 1

    def _fit_linear(
        self, settings: Settings, meta: dict[str, Any]
    ) -> tuple[float, SeriesModel, Followed, np.ndarray]:
        """Completes the meta. Gives a measure of error, the model, its inputs and the net's targets."""
        timeline, training, horizon = self.timeline, self.training, self.horizon
        values = SeriesModel(settings, meta).transformed(self.inputs)
        spans = [(name, span) for name, span in zip(timeline.names, timeline.spans) if training[span].any()]
        scales = [own_scale(values[span][training[span]], meta["is_number"]) for _, span in spans]
        waves = len(timeline.clock.calendar_names())
        measured = values.shape[1] - waves
        width = 2 * measured + 1 + waves
        meta |= {
            "groups": [name for name, _ in spans],
            "center": [center.tolist() for center, _ in scales],
            "scale": [scale.tolist() for _, scale in scales],
            "change_gain": [1.0] * measured,
            "shown": [1.0] * width,
            "linear": np.zeros((width + 2, horizon)).tolist(),
            "residual": [1.0] * horizon,
        }
        bare = SeriesModel(settings, meta).follow_all(timeline, self.inputs, training)
        gain = columns.reciprocal(columns.moments(bare.features[training, measured : 2 * measured])[1])
        gain[0] = columns.reciprocal(columns.moments(bare.change[training])[1])[0] or 1
        shown = columns.moments(bare.features[training, :width])[1] > 0
        shown[:measured] &= ~_trending(timeline, values[:, :measured], training)
        meta |= {"change_gain": gain.tolist(), "shown": shown.astype(float).tolist()}

        bare = SeriesModel(settings, meta).follow_all(timeline, self.inputs, training)
        problem = Problem(
            bare.features[:, :width], bare.change[:, 0], bare.level[:, 0], timeline.age, horizon
        )
        calendar = np.arange(width - waves, width)
        extras = [calendar[:0], calendar, np.r_[1:measured, measured + 1 : width]]
        sets = {tuple(i for i in (*level, *extra) if shown[i]) for level in ([], [0]) for extra in extras}
        choices = [np.array(used, int) for used in sorted(sets)]
        meta["linear"] = fit_linear(problem, self.origins[0], self.origins[1], self.seasons, choices).tolist()

        followed = SeriesModel(settings, meta).follow_all(timeline, self.inputs, training)
        scaled = np.where(training, (values[:, 0] - followed.center[:, 0]) / followed.scale[:, 0], np.nan)
        residuals = np.full((len(scaled), horizon), np.nan, np.float32)
        taught = Scorer(timeline, scaled, training, horizon)
        for h in range(horizon):
            steps = taught.scored(h + 1)
            residuals[steps - h - 1, h] = scaled[steps] - followed.linear[steps - h - 1, h]
        spread = np.maximum(columns.moments(residuals)[1], 1e-6)
        model = SeriesModel(settings, meta | {"residual": spread.tolist()})
        forecasts = model.in_units(followed.linear, 0, followed.center, followed.scale)
        # As in choosing the lags, a short validation part is not trusted alone.
        settled = training & (timeline.age >= timeline.age[training].max() // 3)
        error = self.scorer.rmse(forecasts) * Scorer(timeline, self.inputs[:, 0], settled, horizon).rmse(
            forecasts
        )
        return error, model, followed, (residuals / spread).astype(np.float32)

    def _describe(self) -> list[str]:
        meta, first = self.model.meta, self.timeline.times[~self.training].min()
        since = (
            f", from {self.timeline.clock.label(first)}"
            if self.timeline.clock.roles or not meta["group"]
            else ""
        )
        lags = len(meta["linear"]) - len(meta["shown"]) - 1
        return [
            f"{self.training.sum():,} steps train and the latest {np.sum(~self.training):,} validate{since}",
            f"the linear path reads the last {counted(lags, 'change')} of the target"
            + ("'s logarithm" if meta["log_floor"] else ""),
        ]

    def first_weights(self, rng: np.random.Generator) -> Weights:
        weights = self.model.fresh_weights(rng)
        head = weights["head"]
        return weights | {"head": head.replace(weight=0 * head.weight, bias=0 * head.bias)}

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Random windows. Each starts from a blank state, so its first quarter only warms the state up."""
        timeline, settings = self.timeline, self.model.settings
        window = min(settings.window, int(timeline.age[self.training].max()) + 1)
        for _ in range(self.steps_per_epoch):
            ends = rng.choice(self.origins[0], settings.batch) + rng.integers(
                0, window - window // 4, settings.batch
            )
            ends = np.minimum(ends, len(timeline.times) - 1)
            starts = ends - np.minimum(timeline.age[ends], window - 1)
            offsets = np.arange(window)[:, None]
            steps = np.minimum(starts + offsets, ends)
            counting = (starts + offsets <= ends) & ((offsets >= window // 4) | (timeline.age[starts] == 0))
            targets = np.where(counting[..., None], self.residuals[steps], np.nan)
            known = np.sum(~np.isnan(targets), axis=(0, 2))
            yield Batch({"x": self.followed.features[steps], "y": targets}, {}, known)

    def loss(self, weights: Weights, batch: Batch, state: Any) -> tuple[Any, Any]:
        # With every column and the calendar in view, a net could learn each moment by heart.
        features = nn.dropout(batch["x"], self.model.settings.dropout, batch.rng)
        ys, _ = weights["rnn"](features, rng=batch.rng)
        known = ~np.isnan(batch["y"])
        errors = self.model.correct(weights, batch["x"], ys) - np.where(known, batch["y"], 0)
        return np.sum(np.where(known, errors**2, 0)), None

    def _forecasts(self, weights: Weights) -> np.ndarray:
        spans = []
        for span in self.timeline.spans:
            if not self.training[span.stop - 1]:
                first = span.start + int(self.training[span].sum())
                spans.append(slice(max(span.start, first - self.horizon - WARM_UP), span.stop))
        return self.model.forecasts(weights, self.followed, spans)

    def validate(self, weights: Weights, world: "World") -> Score:
        return self.scorer.score(self._forecasts(weights), self.model.meta["season"])

    def pictures(self, weights: Weights) -> list[Curves]:
        timeline, clock, forecasts = self.timeline, self.timeline.clock, self._forecasts(weights)
        axis = as_dates if clock.spelling else np.asarray
        pictures = []
        for series in np.unique(timeline.series[self.scorer.steps])[:3]:
            span = timeline.spans[series]
            steps = np.arange(span.start, span.stop)[-max(200, 3 * self.horizon) :]
            lines = {"actual": (axis(timeline.times[steps]), self.inputs[steps, 0])}
            for lead in sorted({1, self.horizon}):
                held = steps[~self.training[steps] & (timeline.age[steps] >= lead)]
                lines[f"forecast {counted(lead, 'step')} before"] = (
                    axis(timeline.times[held]),
                    forecasts[held - lead, lead - 1],
                )
            if self.horizon > 1:
                ahead = clock.after(
                    np.full(self.horizon, timeline.times[steps[-1]]),
                    1 + np.arange(self.horizon),
                    timeline.times,
                )
                lines["forecast from the end"] = axis(ahead), forecasts[steps[-1]]
            title = "Forecasts on the validation part" + (
                f": {name}" if (name := timeline.names[series]) else ""
            )
            time = ", ".join(clock.roles.values()) or "row"
            pictures.append(Curves(title, time, self.model.meta["layout"]["target"], lines))
        return pictures

    def flow_example(self, model: SeriesModel) -> FlowCase:
        return model.flow_at_end(self.timeline, self.followed)


def _training_steps(timeline: Timeline, actual: np.ndarray, horizon: int) -> np.ndarray:
    """The steps before one moment, the same for every series; or, with no times, each series' early ones."""
    known = ~np.isnan(actual)
    # Without times, series line up at their ends.
    times = (
        timeline.times if timeline.clock.roles else timeline.age - np.diff(timeline.starts)[timeline.series]
    )
    moments = np.sort(times[known])
    if not len(moments):
        return known
    cut = min(moments[int(len(moments) * (1 - VALIDATION_SHARE))], np.unique(moments)[-horizon - 2 :][0])
    training = times < cut
    # A series that begins after the cut has no past to be scaled by; its first fifth becomes one.
    late = np.bincount(timeline.series, training & known)[timeline.series] == 0
    seen = np.cumsum(known) - known
    seen -= seen[timeline.starts[:-1]][timeline.series]
    return training | (late & (seen <= np.bincount(timeline.series, known)[timeline.series] // 5))


def _trending(timeline: Timeline, values: np.ndarray, training: np.ndarray) -> np.ndarray:
    """For each input, whether it leaves its earlier range in the last fifth of training.

    The future would hold levels that training never saw, so only such an input's changes are read.
    """
    outside, count = np.zeros(values.shape[1]), 0
    for span in timeline.spans:
        past = values[span][training[span]]
        if len(past) >= 5:
            early, late = np.split(past, [len(past) * 4 // 5])
            outside += np.sum((late < np.fmin.reduce(early)) | (late > np.fmax.reduce(early)), axis=0)
            count += len(late)
    return outside > 0.2 * count


def _steps_per_epoch(steps: int, settings: Settings) -> int:
    return max(4, math.ceil(steps / (settings.batch * 0.75 * settings.window)))


def _recipe(steps: int, choices: dict[str, Any]) -> Settings:
    recipe: dict[str, Any] = {"hidden": 48, "batch": 16, "window": 64, "lr": 0.004, "weight_decay": 0.05}
    epochs = int(np.clip(UPDATES // _steps_per_epoch(steps, Settings(**recipe | choices)), 10, 80))
    recipe |= {"epochs": epochs, "patience": max(4, epochs // 4), "average": 0.95, "dropout": 0.1}
    return Settings(**recipe | choices)


def train_series(
    data: Any,
    target: Name = None,
    horizon: int = 1,
    *,
    group: Name = None,
    time: Name = None,
    ignore: Iterable[str | int] = (),
    **options: Any,
) -> Run:
    """Trains a forecaster on a vector, a matrix (steps, columns), a dict of columns, a DataFrame or a table.

    The target is by default the last column. ``options`` are those of ``loopgrad.tasks.loop.train``.
    """
    return train(partial(SeriesTask, as_table(data), target, horizon, group, time, ignore), **options)
