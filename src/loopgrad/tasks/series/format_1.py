"""The forecaster of format 1 files: a linear path, corrected by a net. It gives means alone."""

from collections.abc import Callable
from typing import Any

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.readers import Table
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks import ragged
from loopgrad.tasks.model import FlowCase, Weights
from loopgrad.tasks.series.forecaster import Forecasting
from loopgrad.tasks.series.model import series_moments

LIMIT = 8.0  # standard deviations, for what the net and the linear path read beside the target's changes
FADE = 1 / 32  # the share of the newest step in the running size of the changes


class FirstForecaster(Forecasting):
    """``forward`` gives forecasts (T, B, horizon). Its state is the memory of ``follow``, and the net's."""

    variant = None
    format_version = 1

    @property
    def quantiles(self) -> list[float]:
        return []

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        rnn = self.settings.recurrent(len(self.meta["shown"]) + 2, rng)
        return {"rnn": rnn, "head": nn.Linear(self.settings.hidden, self.meta["horizon"], rng=rng)}

    def initial_state(self, batch_size: int) -> Any:
        """Zeros: the latest values, whether each has been known, the target's changes and its unrest."""
        measured, lags = len(self.meta["change_gain"]), len(self.meta["linear"]) - len(self.meta["shown"]) - 1
        memory = tuple(np.zeros((batch_size, size), np.float32) for size in (measured, measured, lags, 1))
        return memory, self.weights["rnn"].initial_state(batch_size) if self.weights else None

    def follow(self, scaled: Any, memory: Any = None, lengths: Any = None) -> tuple[Any, Any]:
        """Runs what comes before the net. A missing value is the latest known one, never a later one."""
        gain, shown, linear = (self.fixed(name) for name in ("change_gain", "shown", "linear"))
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
            outputs = features, level[:, :1] + ahead
            return (level, np.maximum(seen, 1 - missing), changes, unrest), outputs

        memory = self.initial_state(scaled.shape[1])[0] if memory is None else memory
        return lg.scan(step, memory, scaled, lengths=lengths)

    def _transformed(self, inputs: Any) -> Any:
        """With the target's logarithm, if that is what the model forecasts."""
        if self.meta["log_floor"] is None:
            return inputs
        is_target = np.arange(inputs.shape[-1]) == 0
        return np.where(is_target, np.log(np.maximum(inputs, self.meta["log_floor"])), inputs)

    def _standard(self, weights: Weights, scaled: Any, state: Any, lengths: Any) -> tuple[Any, Any]:
        """Forecasts as standard scores. The net's correction grows with the size of recent changes."""
        memory, hidden = (None, None) if state is None else state
        memory, (features, linear) = self.follow(scaled, memory, lengths)
        ys, hidden = weights["rnn"](features, hidden, lengths)
        return linear + self.fixed("residual") * weights["head"](ys) * features[..., -1:], (memory, hidden)

    def _in_units(self, standard: Any, center: Any, scale: Any) -> Any:
        forecasts = center[..., :1] + scale[..., :1] * standard
        return forecasts if self.meta["log_floor"] is None else np.exp(forecasts)

    def forward(
        self, weights: Weights, inputs: Any, state: Any = None, lengths: Any = None
    ) -> tuple[Any, Any]:
        center, scale = self.fixed("center"), self.fixed("scale")
        if self.meta["group"] is None:
            center, scale = center[0], scale[0]
        else:
            inputs, group = inputs[..., :-1], inputs[..., -1].astype(np.int64)
            center, scale = lg.take(center, group), lg.take(scale, group)
        standard, state = self._standard(
            weights, (self._transformed(inputs) - center) / scale, state, lengths
        )
        return self._in_units(standard, center, scale), state

    def _scaled(self, timeline: Timeline, inputs: np.ndarray, history: np.ndarray) -> tuple[np.ndarray, ...]:
        """The scaled inputs, and each step's center and scale."""
        index, values = self.group_indices(timeline)[:, None], self._transformed(inputs)
        own = series_moments(timeline, values, history)
        center, scale = (
            np.where(index >= 0, np.array(self.meta[name])[np.maximum(index[:, 0], 0)], new)[timeline.series]
            for name, new in zip(("center", "scale"), np.where(self.meta["is_number"], own, [[[0]], [[1]]]))
        )
        return ((values - center) / scale).astype(np.float32), center, scale

    def forecasting(
        self, timeline: Timeline, inputs: np.ndarray, history: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        scaled, center, scale = self._scaled(timeline, inputs, history)
        (standard,) = ragged.along(
            timeline.spans, scaled, lambda xs, lengths: self._standard(self.weights, xs, None, lengths)[:1]
        )
        return self._in_units(standard, center, scale)[..., None].__getitem__

    def origins(self, table: Table, timeline: Timeline, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return timeline.starts[1:] - 1, np.full(len(timeline.names), self.meta["horizon"])

    def flow_at_end(self, timeline: Timeline, inputs: np.ndarray) -> FlowCase:
        longest = int(np.diff(timeline.starts).argmax())
        span, steps = timeline.spans[longest], 2 * self.settings.window
        scaled = self._scaled(timeline, inputs, np.ones(len(inputs), bool))[0][span, None]
        in_use = self.weights["head"].weight.any()

        def correction(weights: Weights, features: np.ndarray) -> Any:
            last = weights["rnn"](features)[0][-1]
            return np.sum(weights["head"](last) * features[-1, :, -1:] if in_use else last)

        labels = [timeline.clock.label(time) for time in timeline.times[span][-steps:]]
        end = f"{labels[-1]} {timeline.names[longest]}".strip()
        description = f"the net's part of the forecast after {end}" if in_use else f"the net's state at {end}"
        return FlowCase(correction, (self.weights, self.follow(scaled)[1][0][-steps:]), labels, description)
