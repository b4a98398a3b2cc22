"""The forecaster: scaling, filling, a linear path, and a recurrent net that corrects it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.readers import Table
from loopgrad.readers.table import as_column, listed
from loopgrad.tasks import columns, ragged
from loopgrad.tasks.levels import level_codes
from loopgrad.tasks.model import FlowCase, Model, Weights
from loopgrad.tasks.series.reading import read_series_like
from loopgrad.tasks.series.scores import Scorer
from loopgrad.tasks.series.timeline import Timeline
from loopgrad.tasks.source import Source
from loopgrad.tasks.task import Score

LIMIT = 8.0  # standard deviations, for what the net and the linear path read beside the target's changes
FADE = 1 / 32  # the share of the newest step in the running size of the changes


@dataclass(frozen=True)
class Followed:
    """What ``SeriesModel.follow`` gives at each step of a timeline, and each step's scale."""

    features: np.ndarray  # (steps, F)
    level: np.ndarray  # (steps, 1)
    change: np.ndarray  # (steps, 1)
    linear: np.ndarray  # (steps, horizon)
    center: np.ndarray  # (steps, 1)
    scale: np.ndarray  # (steps, 1)


class SeriesModel(Model):
    """Reads (T, B, inputs) in the table's units, NaN where missing, and gives forecasts (T, B, horizon).

    ``meta["inputs"]`` names the inputs: the target, the other columns, the calendar's waves and, for a
    model of many series, the index into ``meta["groups"]``.
    """

    kind = "series"

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        rnn = self.settings.recurrent(len(self.meta["shown"]) + 2, rng)
        return {"rnn": rnn, "head": nn.Linear(self.settings.hidden, self.meta["horizon"], rng=rng)}

    @cached_property
    def _fixed(self) -> dict[str, np.ndarray]:
        names = ("change_gain", "shown", "linear", "residual", "center", "scale")
        return {name: np.array(self.meta[name], np.float32) for name in names}

    def initial_state(self, batch_size: int) -> Any:
        """Zeros: the latest values, whether each has been known, the target's changes and its unrest."""
        measured, lags = len(self.meta["change_gain"]), len(self.meta["linear"]) - len(self.meta["shown"]) - 1
        memory = tuple(np.zeros((batch_size, size), np.float32) for size in (measured, measured, lags, 1))
        return memory, self.weights["rnn"].initial_state(batch_size) if self.weights else None

    def follow(self, scaled: Any, memory: Any = None, lengths: Any = None) -> tuple[Any, Any]:
        """Runs what comes before the net. A missing value is the latest known one, never a later one."""
        gain, shown, linear = (self._fixed[name] for name in ("change_gain", "shown", "linear"))
        measured, width = len(gain), len(shown)
        bias, on_features, on_changes = linear[0], linear[1 : 1 + width], linear[1 + width :]
        calendar = len(shown) > 2 * measured + 1

        def step(memory: Any, x: Any) -> tuple[Any, Any]:
            latest, seen, changes, unrest = memory
            missing = np.isnan(x[:, :measured]).astype(np.float32)
            level = np.where(missing > 0, latest, x[:, :measured])
            change = (level - latest) * seen * gain
            changes = np.concatenate([change[:, :1], changes[:, :-1]], axis=1)
            parts = [level, change, missing[:, :1], *([x[:, measured:]] if calendar else [])]
            features = np.clip(np.concatenate(parts, axis=1), -LIMIT, LIMIT) * shown
            ahead = bias + features @ on_features + changes @ on_changes
            # A running mean square of the changes, less the 1 that it has over all of training.
            unrest = unrest + FADE * (1 - missing[:, :1]) * (change[:, :1] ** 2 - 1 - unrest)
            # The net is also told what the linear path expects, which brings it the seasons.
            told = np.concatenate([ahead[:, :1] * gain[0], np.sqrt(np.maximum(1 + unrest, 0))], axis=1)
            features = np.concatenate([features, np.clip(told, -LIMIT, LIMIT)], axis=1)
            outputs = features, level[:, :1], change[:, :1], level[:, :1] + ahead
            return (level, np.maximum(seen, 1 - missing), changes, unrest), outputs

        memory = self.initial_state(scaled.shape[1])[0] if memory is None else memory
        return lg.scan(step, memory, scaled, lengths=lengths)

    def correct(self, weights: Weights, features: Any, ys: Any) -> Any:
        """The net's correction, in step with the size of recent changes: a calm spell gets a small one."""
        return weights["head"](ys) * features[..., -1:]

    def transformed(self, inputs: Any) -> Any:
        """With the target's logarithm, if that is what the model forecasts."""
        if self.meta["log_floor"] is None:
            return inputs
        is_target = np.arange(inputs.shape[-1]) == 0
        return np.where(is_target, np.log(np.maximum(inputs, self.meta["log_floor"])), inputs)

    def in_units(self, linear: Any, correction: Any, center: Any, scale: Any) -> Any:
        forecasts = center + scale * (linear + self._fixed["residual"] * correction)
        return forecasts if self.meta["log_floor"] is None else np.exp(forecasts)

    def _scaled(self, inputs: Any) -> tuple[Any, Any, Any]:
        """The scaled inputs, and the target's center and scale."""
        center, scale = self._fixed["center"], self._fixed["scale"]
        if self.meta["group"] is None:
            center, scale = center[0], scale[0]
        else:
            inputs, group = inputs[..., :-1], inputs[..., -1].astype(np.int64)
            center, scale = lg.take(center, group), lg.take(scale, group)
        return (self.transformed(inputs) - center) / scale, center[..., :1], scale[..., :1]

    def encode(self, weights: Weights, inputs: Any) -> Any:
        return self.follow(self._scaled(inputs)[0])[1][0]

    def decode(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any:
        scaled, center, scale = self._scaled(inputs)
        features, _, _, linear = self.follow(scaled)[1]
        return self.in_units(linear, self.correct(weights, features, ys), center, scale)

    def forward(
        self, weights: Weights, inputs: Any, state: Any = None, lengths: Any = None
    ) -> tuple[Any, Any]:
        """The state is a pair: the memory of ``follow``, and the recurrent layer's."""
        memory, hidden = (None, None) if state is None else state
        scaled, center, scale = self._scaled(inputs)
        memory, (features, _, _, linear) = self.follow(scaled, memory, lengths)
        ys, hidden = weights["rnn"](features, hidden, lengths)
        return self.in_units(linear, self.correct(weights, features, ys), center, scale), (memory, hidden)

    def example_input(self) -> np.ndarray:
        return np.zeros((3, 2, len(self.meta["inputs"])), np.float32)

    # Tables. Unlike ``forward``, these scale in float64, and can take a series that training did not see.

    def lay_out(self, data: Any) -> tuple[Table, Timeline, np.ndarray]:
        """The table, its timeline, and the inputs (steps, inputs) without the group's index."""
        table, timeline = read_series_like(data, self.meta)
        return table, timeline, timeline_inputs(table, timeline, self.meta, noting_unseen=True)

    def scales(
        self, timeline: Timeline, inputs: np.ndarray, history: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each series' center and scale: from training, or for a new series from its ``history`` steps."""
        known = self._group_indices(timeline)
        center, scale = (np.array(self.meta[name])[np.maximum(known, 0)] for name in ("center", "scale"))
        for series, span in enumerate(timeline.spans):
            if known[series] < 0:
                past = self.transformed(inputs[span][history[span]])
                center[series], scale[series] = own_scale(past, self.meta["is_number"])
        return center, scale

    def _group_indices(self, timeline: Timeline) -> np.ndarray:
        if self.meta["group"] is None:
            return np.zeros(1, int)
        return level_codes(as_column("", timeline.names), self.meta["groups"])

    def follow_all(self, timeline: Timeline, inputs: np.ndarray, history: np.ndarray) -> Followed:
        center, scale = (values[timeline.series] for values in self.scales(timeline, inputs, history))
        scaled = ((self.transformed(inputs) - center) / scale).astype(np.float32)
        parts = ragged.along(timeline.spans, scaled, lambda xs, lengths: self.follow(xs, None, lengths)[1])
        return Followed(*parts, center[:, :1].copy(), scale[:, :1].copy())  # type: ignore[call-arg]

    def forecasts(self, weights: Weights, followed: Followed, spans: list[slice]) -> np.ndarray:
        """(steps, horizon) in the table's units; outside the spans, from the linear path alone."""

        def corrections(xs: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray]:
            return (self.correct(weights, xs, weights["rnn"](xs, None, lengths)[0]),)

        (correction,) = ragged.along(spans, followed.features, corrections)
        return self.in_units(followed.linear, correction, followed.center, followed.scale)

    def evaluate(self, data: Any, last: int | None = None) -> Score:
        """The error on each series' ``last`` rows, or on all, with the earlier rows as history."""
        table, timeline, inputs = self.lay_out(data)
        rows = np.bincount(timeline.series[timeline.rows >= 0])
        if last is not None and not 1 <= last <= rows.max():
            raise ValueError(f"--last must be from 1 to the {rows.max():,} rows that a series here has")
        new = self._group_indices(timeline) < 0
        chosen = timeline.last_rows(np.minimum(last or rows, np.where(new, rows - rows // 5 - 1, rows)))
        if new.any():
            names = listed([name for name, is_new in zip(timeline.names, new) if is_new])
            table.note(f"new to the model, so scaled by rows that are not scored (at least a fifth): {names}")
        scorer = Scorer(timeline, inputs[:, 0], chosen, self.meta["horizon"])
        if not len(scorer.steps):
            raise ValueError(f"{table.origin} has no row to score: each needs a target, and an earlier one")
        forecasts = self.forecasts(self.weights, self.follow_all(timeline, inputs, ~chosen), timeline.spans)
        return scorer.score(forecasts, self.meta["season"], table.notes)

    def _ahead(self, data: Any) -> tuple[Table, Timeline, np.ndarray]:
        table, timeline, inputs = self.lay_out(data)
        for name, span in zip(timeline.names, timeline.spans):
            if np.isnan(inputs[span, 0]).all():
                which = f" for {name}" if name else ""
                raise ValueError(f"{table.origin} has no value of the target{which} to forecast from")
        if (shortest := np.diff(timeline.starts).min()) <= (lags := self.initial_state(1)[0][2].shape[1]):
            table.note(f"the model looks {lags + 1} steps back, but a series here has only {shortest}")
        followed = self.follow_all(timeline, inputs, np.ones(len(inputs), bool))
        return (
            table,
            timeline,
            self.forecasts(self.weights, followed, timeline.spans)[timeline.starts[1:] - 1],
        )

    def predict(self, data: Any) -> np.ndarray:
        """The values after the data's end: (horizon,), or (series, horizon), sorted by name."""
        forecasts = self._ahead(data)[2]
        return forecasts if self.meta["group"] else forecasts[0]

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        if target is not None:
            raise ValueError("a series model is scored on one file, which holds its target column")
        return self.evaluate(source, last)

    def predict_file(self, source: Source) -> tuple[dict[str, Any], list[str]]:
        table, timeline, forecasts = self._ahead(source)
        series, leads = np.indices(forecasts.shape).reshape(2, -1)
        times = timeline.after(timeline.starts[series + 1] - 1, leads + 1)
        return timeline.written(series, times) | {"prediction": forecasts.ravel()}, table.notes

    def flow_case(self, source: str | Source) -> FlowCase:
        if isinstance(source, str):
            raise ValueError(f"a series model follows a table, and there is no file {source!r}")
        _, timeline, inputs = self.lay_out(source)
        return self.flow_at_end(timeline, self.follow_all(timeline, inputs, np.ones(len(inputs), bool)))

    def flow_at_end(self, timeline: Timeline, followed: Followed) -> FlowCase:
        """The gradient of the last forecast of the longest series, back through two training windows."""
        longest = int(np.diff(timeline.starts).argmax())
        span = timeline.spans[longest]
        span = slice(max(span.start, span.stop - 2 * self.settings.window), span.stop)

        in_use = self.weights["head"].weight.any()

        def correction(weights: Weights, features: np.ndarray) -> Any:
            ys, _ = weights["rnn"](features)
            return np.sum((self.correct(weights, features, ys) if in_use else ys)[-1])

        labels = [timeline.clock.label(time) for time in timeline.times[span]]
        end = f"{labels[-1]} {timeline.names[longest]}".strip()
        description = f"the net's part of the forecast after {end}"
        if not in_use:
            description = f"the untrained net's state at {end}, since the linear path alone forecast best"
        return FlowCase(correction, (self.weights, followed.features[span, None]), labels, description)


def timeline_inputs(
    table: Table, timeline: Timeline, meta: dict[str, Any], noting_unseen: bool
) -> np.ndarray:
    values = timeline.spread(columns.feature_matrix(table, meta["features"], noting_unseen))
    return np.concatenate([values, timeline.clock.calendar(timeline.times)], axis=1)


def own_scale(values: np.ndarray, is_number: list[bool]) -> tuple[np.ndarray, np.ndarray]:
    """The center and scale of one series' inputs. Categories and waves stay as they are."""
    mean, spread = columns.moments(values)
    spread = np.where(spread > 0, spread, np.where(mean == 0, 1, np.abs(mean)))
    return np.where(is_number, mean, 0), np.where(is_number, spread, 1)
