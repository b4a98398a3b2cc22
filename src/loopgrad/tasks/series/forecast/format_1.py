"""The forecaster of format 1 model files, which still predict. Nothing trains one any more.

It is a linear path on the latest changes, corrected by a recurrent net that reads the whole series one step
at a time. It gives means alone, with no quantiles.
"""

from typing import NamedTuple

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.graph.types import Array
from loopgrad.pytree import PyTree
from loopgrad.readers import Table
from loopgrad.readers.times.timeline import Timeline
from loopgrad.show.language import translate
from loopgrad.tasks import ragged
from loopgrad.tasks.model import FlowCase, Weights
from loopgrad.tasks.series.forecast.base import Forecasting
from loopgrad.tasks.series.forecast.scores import ForecastAt
from loopgrad.tasks.series.steps import filled, has_changed, series_moments

LIMIT = 8.0
"""In standard deviations: where all inputs but the target's changes are clipped."""
FADE = 1 / 32
"""The share of the newest step in the running mean square of the changes."""


class _Scaled(NamedTuple):
    """A timeline's inputs as standard scores, and each step's center and scale. All are (steps, inputs)."""

    values: np.ndarray
    center: np.ndarray
    scale: np.ndarray


class FirstForecaster(Forecasting):
    """``forward`` gives (T, B, horizon). Its state is the memory of ``follow``, and the net's."""

    variant = None
    format_version = 1

    @property
    def description(self) -> str:
        return "a recurrent net with a linear path, without quantiles"

    @property
    def quantiles(self) -> list[float]:
        return []

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        """New random layers of the right shapes, for a file's weights to be loaded into."""
        rnn = self.settings.recurrent(len(self.meta["shown"]) + 2, rng)
        return {"rnn": rnn, "head": nn.Linear(self.settings.hidden, self.meta["horizon"], rng=rng)}

    def initial_state(self, batch_size: int) -> PyTree:
        """The state before any step, which is all zeros.

        The memory holds each column's latest value, whether it has been known, the target's latest changes,
        and their running mean square less 1 (the *unrest*).
        """
        measured, lags = len(self.meta["change_gain"]), len(self.meta["linear"]) - len(self.meta["shown"]) - 1
        memory = tuple(np.zeros((batch_size, size), np.float32) for size in (measured, measured, lags, 1))
        return memory, self.weights["rnn"].initial_state(batch_size) if self.weights else None

    def follow(
        self, scaled: Array, memory: PyTree = None, lengths: Array | None = None
    ) -> tuple[PyTree, tuple[Array, Array]]:
        """Runs over standard scores (T, B, inputs), filling missing values forward.

        Returns:
            The next memory; and for each step, the net's inputs and the linear path's forecast.
        """
        gain, shown, linear = (self.constant(name) for name in ("change_gain", "shown", "linear"))
        measured, width = len(gain), len(shown)
        bias, on_features, on_changes = linear[0], linear[1 : 1 + width], linear[1 + width :]
        has_calendar = width > 2 * measured + 1

        def step(memory: PyTree, x: Array) -> tuple[PyTree, tuple[Array, Array]]:
            latest, seen, changes, unrest = memory
            missing = np.isnan(x[:, :measured]).astype(np.float32)
            level = np.where(missing > 0, latest, x[:, :measured])
            change = (level - latest) * seen * gain
            changes = np.concatenate([change[:, :1], changes[:, :-1]], axis=1)
            parts = [level, change, missing[:, :1]]
            if has_calendar:
                parts.append(x[:, measured:])
            features = np.clip(np.concatenate(parts, axis=1), -LIMIT, LIMIT) * shown
            ahead = bias + features @ on_features + changes @ on_changes
            unrest = unrest + FADE * (1 - missing[:, :1]) * (change[:, :1] ** 2 - 1 - unrest)
            # The net is also told what the linear path expects, which brings it the seasons.
            told = np.concatenate([ahead[:, :1] * gain[0], np.sqrt(np.maximum(1 + unrest, 0))], axis=1)
            features = np.concatenate([features, np.clip(told, -LIMIT, LIMIT)], axis=1)
            memory = level, np.maximum(seen, 1 - missing), changes, unrest
            return memory, (features, level[:, :1] + ahead)

        memory = self.initial_state(scaled.shape[1])[0] if memory is None else memory
        return lg.scan(step, memory, scaled, lengths=lengths)

    def _with_log_target(self, inputs: Array) -> Array:
        """The inputs with the target's logarithm in its place, if that is what the model forecasts."""
        if self.meta["log_floor"] is None:
            return inputs
        is_target = np.arange(inputs.shape[-1]) == 0
        return np.where(is_target, np.log(np.maximum(inputs, self.meta["log_floor"])), inputs)

    def _standard_forecasts(
        self, weights: Weights, scaled: Array, state: PyTree, lengths: Array | None
    ) -> tuple[Array, PyTree]:
        """The forecasts as standard scores, and the next state. The net's part grows with the unrest."""
        memory, hidden = (None, None) if state is None else state
        memory, (features, linear) = self.follow(scaled, memory, lengths)
        ys, hidden = weights["rnn"](features, hidden, lengths)
        return linear + self.constant("residual") * weights["head"](ys) * features[..., -1:], (memory, hidden)

    def _in_units(self, standard: Array, center: Array, scale: Array) -> Array:
        """From forecasts as standard scores to the table's units."""
        forecasts = center[..., :1] + scale[..., :1] * standard
        return forecasts if self.meta["log_floor"] is None else np.exp(forecasts)

    def forward(
        self, weights: Weights, inputs: Array, state: PyTree = None, lengths: Array | None = None
    ) -> tuple[Array, PyTree]:
        """The mean forecasts (T, B, horizon) from every step, in the table's units, and the next state.

        For a model of many series, the last input is the series' index, which picks its center and scale.
        """
        center, scale = self.constant("center"), self.constant("scale")
        if self.meta["group"] is None:
            center, scale = center[0], scale[0]
        else:
            inputs, group = inputs[..., :-1], inputs[..., -1].astype(np.int64)
            center, scale = lg.take(center, group), lg.take(scale, group)
        scaled = (self._with_log_target(inputs) - center) / scale
        standard, state = self._standard_forecasts(weights, scaled, state, lengths)
        return self._in_units(standard, center, scale), state

    def _scaled(self, timeline: Timeline, inputs: np.ndarray, scaling: np.ndarray) -> _Scaled:
        """Scales a known series as training did, and a new one by its steps in the mask ``scaling``."""
        index, values = self.group_indices(timeline), self._with_log_target(inputs)
        center, scale = series_moments(timeline, values, scaling)
        center, scale = (
            np.where(self.meta["is_number"], center, 0),
            np.where(self.meta["is_number"], scale, 1),
        )
        is_known = index >= 0
        center[is_known] = np.array(self.meta["center"])[index[is_known]]
        scale[is_known] = np.array(self.meta["scale"])[index[is_known]]
        center, scale = center[timeline.series], scale[timeline.series]
        return _Scaled(((values - center) / scale).astype(np.float32), center, scale)

    def forecasting(self, timeline: Timeline, inputs: np.ndarray, scaling: np.ndarray) -> ForecastAt:
        """Runs over the whole table once, and gives a function that looks up the forecasts of any origins.

        A series that is new to the model is scaled by its steps in the mask ``scaling``.
        """
        scaled = self._scaled(timeline, inputs, scaling)

        def run(xs: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
            return [self._standard_forecasts(self.weights, xs, None, lengths)[0]]

        (standard,) = ragged.along(timeline.spans, scaled.values, run)
        forecasts = self._in_units(standard, scaled.center, scaled.scale)
        # A new series that has never changed has no scale for the net to work in, so it keeps its last value.
        is_flat = (self.group_indices(timeline) < 0) & ~has_changed(timeline, inputs[:, 0], scaling)
        forecasts = np.where(is_flat[timeline.series, None], filled(timeline, inputs[:, :1]), forecasts)
        return lambda origins: forecasts[origins, :, None]

    def origins(self, table: Table, timeline: Timeline, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where ``predict`` starts, and how far it goes: each series' last step, and the whole horizon."""
        return timeline.starts[1:] - 1, np.full(len(timeline.names), self.meta["horizon"])

    def flow_at_end(self, timeline: Timeline, inputs: np.ndarray) -> FlowCase:
        """What ``loopgrad flow`` differentiates: the net's correction at the end of the longest series.

        A head that is all zeros would pass no gradient, so then the net's last state is followed.
        """
        longest = int(np.diff(timeline.starts).argmax())
        span, steps = timeline.spans[longest], 2 * self.settings.window
        scaled = self._scaled(timeline, inputs, np.ones(len(inputs), bool)).values[span, None]
        _, (features, _) = self.follow(scaled)
        is_trained = self.weights["head"].weight.any()

        def correction(weights: Weights, features: Array) -> Array:
            last = weights["rnn"](features)[0][-1]
            return np.sum(weights["head"](last) * features[-1, :, -1:] if is_trained else last)

        labels = [timeline.clock.label(time) for time in timeline.times[span][-steps:]]
        end = f"{labels[-1]} {timeline.names[longest]}".strip()
        if is_trained:
            description = translate("the net's part of the forecast after {end}", end=end)
        else:
            description = translate("the net's state at {end}", end=end)
        return FlowCase(correction, (self.weights, features[-steps:]), labels, description)
