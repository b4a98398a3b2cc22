"""The forecaster that has no net: exponential smoothing and Theta, with the effects of known columns.

This is the whole model of a series too short to train a net, and the base of ``Forecaster``, which adds
one. The forecasts themselves come from ``classical``; this module feeds it from tables and from streams.

An *origin* is the step from which a forecast is made, and a *lead* is how many steps ahead it looks. *Known*
columns are those whose future values are given, such as a planned price.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

import loopgrad as lg
from loopgrad.graph.types import Array
from loopgrad.pytree import PyTree
from loopgrad.readers import Table
from loopgrad.readers.arguments import option
from loopgrad.readers.table import counted, listed
from loopgrad.readers.times.timeline import Timeline
from loopgrad.show.language import translate
from loopgrad.tasks.model import Data, FlowCase, Weights
from loopgrad.tasks.series import classical
from loopgrad.tasks.series.forecast.base import Forecasting, named
from loopgrad.tasks.series.forecast.past import History, Past, Scales, in_chunks
from loopgrad.tasks.series.forecast.scores import ForecastAt
from loopgrad.tasks.series.forecast.windows import LIMIT
from loopgrad.tasks.series.steps import filled, last_known, leads_of

SMOOTHING = "exponential smoothing and Theta"
WORKING_COPIES = 8
"""About how many arrays as large as its window and its forecasts an origin needs at one time."""


class Stream(NamedTuple):
    """What ``forward`` knows at each of T steps of B series."""

    scales: Scales
    """Each is (T, B, ...)."""
    adjusted: Array
    """(T, B, 1): the target's standard score, less the known columns' effect; NaN where missing."""
    others: Array
    """(T, B, columns - 1): the other columns' standard scores, filled forward."""
    ahead: Array
    """(T * B, horizon, known columns): the standard scores of each lead's known columns."""
    history: History
    """For the T * B origins."""


class Smoother(Forecasting):
    """Forecasts by exponential smoothing and Theta, which fit themselves to whatever history they are given.

    ``forward`` gives the mean forecasts ``(T, B, horizon)``, and its state holds the latest values. Its
    inputs are the target, the other columns, the calendar's waves, and each lead's known columns.

    Examples:
        >>> from loopgrad.tasks.series import Smoother, train_series
        >>> isinstance(train_series([3.0, 4.0, 6.0], horizon=2).model, Smoother)
        True
    """

    variant = "smoothing"
    format_version = 3

    @property
    def description(self) -> str:
        return SMOOTHING

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        """No weights: smoothing fits itself to each history, so nothing is trained by gradients."""
        return {}

    def with_quantiles(self) -> Self:
        """The same model, whose ``forward`` and exports give ``(T, B, horizon, 1 + quantiles)``.

        Returns:
            A model whose outputs have a last axis for the mean and then each of ``quantiles``.

        Examples:
            >>> from loopgrad.tasks.series import train_series
            >>> model = train_series([3.0, 4.0, 6.0], horizon=2).model.with_quantiles()
            >>> model.forward(model.weights, np.ones((5, 1, 1), np.float32))[0].shape
            (5, 1, 2, 4)
        """
        return dataclasses.replace(self, meta=self.meta | {"gives_quantiles": True})

    def smoothed(self, history: History) -> Array:
        """(B, horizon, 1 + quantiles): the classical forecasts, in the table's units."""
        season, horizon = self.meta["season"] or 1, self.meta["horizon"]
        forecasts = classical.forecast(history.values, history.known, season, horizon, self.quantiles)
        return np.maximum(forecasts + history.effects[..., None], history.floor[..., None])

    # A stream of steps, for ``forward`` and the exports.

    def initial_state(self, batch_size: int) -> PyTree:
        """The state before any step, which is all zeros.

        It holds the latest values, which of them were known, whether the target has been negative, and,
        if there are other columns, the latest value of each.
        """
        length = classical.history_length(self.meta["season"] or 1)
        widths = length, length, 1, len(self.meta["pooled"]) - 1
        return tuple(np.zeros((batch_size, width), np.float32) for width in widths if width)

    def forward(
        self, weights: Weights, inputs: Array, state: PyTree = None, lengths: Array | None = None
    ) -> tuple[Array, PyTree]:
        """The forecast from every step of ``inputs`` (T, B, inputs), and the next state, for exports."""
        stream, state = self.follow(inputs, state, lengths)
        return self.as_outputs(self.smoothed(stream.history), inputs), state

    def as_outputs(self, forecasts: Array, inputs: Array) -> Array:
        """Reshapes the forecasts of T * B origins to (T, B, horizon), which is what ``forward`` returns.

        Only the means are kept, unless the model came from ``with_quantiles``. ``inputs`` gives T and B.
        """
        forecasts = forecasts.reshape(*inputs.shape[:2], *forecasts.shape[1:])
        return forecasts if self.meta.get("gives_quantiles") else forecasts[..., 0]

    def follow(self, inputs: Array, state: PyTree, lengths: Array | None) -> tuple[Stream, PyTree]:
        """Scales ``inputs`` (T, B, inputs), and gives the history at each step, and the next state.

        A scan shifts each value into a window of the latest ones, which is the state. So ``forward`` can
        forecast from every step, and a stream can be fed in pieces.
        """
        (T, B), measured, horizon = inputs.shape[:2], len(self.meta["pooled"]), self.meta["horizon"]
        in_advance, effects = np.array(self.meta["known"], int), self.constant("effects")
        group = inputs[..., -1].astype(np.int64) if self.meta["group"] else np.zeros((T, B), np.int64)
        scales = Scales(*(lg.take(self.constant(name), group) for name in Scales._fields))
        scaled = (inputs[..., :measured] - scales.center) / scales.scale
        effect_unit = scales.scale[..., :1] * scales.varies[..., None]

        def step(state: PyTree, x: tuple[Array, Array, Array]) -> tuple[PyTree, PyTree]:
            (values, known, negative, *others), (target, scaled, unit) = state, x
            is_known = ~np.isnan(target)
            negative = np.maximum(negative, (target < 0).astype(np.float32))
            if measured > 1:
                others = [np.where(np.isnan(scaled[:, 1:]), others[0], np.clip(scaled[:, 1:], -LIMIT, LIMIT))]
            if len(in_advance):
                target = target - unit * (others[0][:, in_advance] @ effects[:, None])
            values = np.concatenate([values[:, 1:], np.where(is_known, target, 0)], axis=1)
            known = np.concatenate([known[:, 1:], is_known.astype(np.float32)], axis=1)
            state = values, known, negative, *others
            return state, state

        state = Smoother.initial_state(self, B) if state is None else state
        state, states = lg.scan(step, state, (inputs[..., :1], scaled, effect_unit), lengths=lengths)
        values, known, negative = states[:3]
        others = states[3] if measured > 1 else np.zeros((T, B, 0), np.float32)

        adjusted, ahead = scaled[..., :1], np.zeros((T * B, horizon, 0), np.float32)
        lead_effects = np.zeros((T * B, horizon), np.float32)
        if len(in_advance):
            latest = others[..., in_advance]
            adjusted = adjusted - latest @ effects[:, None]
            start = measured + self.meta["waves"]
            ahead = inputs[..., start : start + horizon * len(in_advance)].reshape(
                T, B, horizon, len(in_advance)
            )
            center, scale = scales.center[..., 1 + in_advance], scales.scale[..., 1 + in_advance]
            ahead = np.clip((ahead - center[:, :, None]) / scale[:, :, None], -LIMIT, LIMIT)
            ahead = by_origin(np.where(np.isnan(ahead), latest[:, :, None], ahead))
            lead_effects = by_origin(effect_unit) * np.sum(ahead * effects, axis=2)
        floor = np.where(negative + scales.negative[..., None] > 0, np.float32(-np.inf), np.float32(0))
        varies = by_origin(scales.varies[..., None])
        history = History(by_origin(values), by_origin(known), lead_effects, by_origin(floor), varies)
        return Stream(scales, adjusted, others, ahead, history), state

    # Tables.

    def lay_out(self, data: Data) -> tuple[Table, Timeline, np.ndarray]:
        """The table, its timeline, and the inputs of ``forward``, with each lead's known columns appended.

        ``forward`` sees one step at a time, so each step must bring the future values that it needs.
        """
        table, timeline, inputs = self.read(data)
        steps = leads_of(timeline, np.arange(len(inputs)), self.meta["horizon"])[0]
        ahead = filled(timeline, inputs[:, 1:][:, self.meta["known"]])[steps]
        return table, timeline, np.concatenate([inputs, ahead.reshape(len(inputs), -1)], axis=1)

    def forecasting(self, timeline: Timeline, inputs: np.ndarray, scaling: np.ndarray) -> ForecastAt:
        """The function from origins in this table to their forecasts, for predicting and scoring.

        A series that is new to the model is scaled by its steps in the mask ``scaling``.
        """
        past = Past(self, timeline, inputs, scaling)
        return lambda origins: self.smoothed_at(past, origins)

    def smoothed_at(self, past: Past, origins: np.ndarray) -> np.ndarray:
        """``smoothed`` for any number of origins, a chunk at a time."""
        width = WORKING_COPIES * (past.history_length + past.horizon * (1 + len(self.quantiles)))
        return np.concatenate([self.smoothed(past.history(some)) for some in in_chunks(origins, width)])

    def origins(self, table: Table, timeline: Timeline, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where ``predict`` starts in each series, and how many leads it can give; both are (series,).

        Each series starts at its last known target. With known columns, a lead needs a row after that.
        Whatever is left out is explained in a note on the table.
        """
        origins, horizon = last_known(timeline, inputs[:, 0]), self.meta["horizon"]
        origins = np.where(origins < 0, timeline.starts[1:] - 1, origins)
        later = timeline.starts[1:] - 1 - origins
        if later.max() > horizon:
            table.note(
                f"{counted(later.max(), 'step')} follow the last known target, but the model forecasts "
                f"{horizon}; train with {option('horizon', int(later.max()))} to forecast them all"
            )
        if not self.meta["known"]:
            return origins, np.full(len(origins), horizon)

        columns = listed(self.meta["known_columns"])
        steps, exist = leads_of(timeline, origins, horizon)
        blank = np.isnan(inputs[:, 1:][:, self.meta["known"]][steps]) & exist[..., None]
        has_future = ~(blank | ~exist[..., None]).all(axis=(1, 2))
        rule = (
            f"the model reads {columns} in advance, so the last target must be followed by a row for each "
            f"step to forecast, with {columns} and an empty target"
        )
        if not has_future.any():
            raise ValueError(f"{table.origin}: {rule}")
        left_out = ~has_future & ~np.isnan(inputs[origins, 0])
        if left_out.any():
            table.note(f"not forecast: {named(timeline, left_out)}; {rule}")
        if count := int(blank[has_future].any(axis=2).sum()):
            table.note(
                f"{columns}: missing in {counted(count, 'step')} to forecast; the latest value stands in"
            )
        if later[has_future].min() < horizon:
            table.note(f"only the steps that have a row for {columns} are forecast, not all {horizon}")
        return origins, np.minimum(later, horizon) * has_future

    def flow_at_end(self, timeline: Timeline, inputs: np.ndarray) -> FlowCase:
        """What ``loopgrad flow`` differentiates: the last median forecast, as a function of the history."""
        origin, season = last_origin(timeline, inputs), self.meta["season"] or 1
        history = Past(self, timeline, inputs, np.ones(len(inputs), bool)).history(np.array([origin]))
        length = season * max(
            2, timeline.age[origin] // season + 1
        )  # The padding in front would show nothing.
        known, median = history.known[:, -length:], 1 + self.quantiles.index(0.5)

        def forecast(values: Array) -> Array:
            return np.sum(self.smoothed(history._replace(values=values, known=known))[..., median])

        steps = np.arange(origin - min(length, classical.SMOOTHED_STEPS), origin) + 1
        labels, end = step_labels(timeline, steps)
        description = translate(
            "the median forecast after {end}, by exponential smoothing and Theta", end=end
        )
        return FlowCase(forecast, (history.values[:, -length:],), labels, description)


def by_origin(steps: Array) -> Array:
    """From (T, B, ...) to (T * B, ...): in ``forward``, every step of every series is an origin."""
    return steps.reshape(steps.shape[0] * steps.shape[1], *steps.shape[2:])


def last_origin(timeline: Timeline, inputs: np.ndarray) -> int:
    """The last known target of the series that has the most, or else the first step.

    ``loopgrad flow`` follows the forecast from this step.
    """
    fullest = np.bincount(timeline.series, ~np.isnan(inputs[:, 0])).argmax()
    return max(int(last_known(timeline, inputs[:, 0])[fullest]), 0)


def step_labels(timeline: Timeline, steps: np.ndarray) -> tuple[list[str], str]:
    """The times of rising steps, blank before the last one's series began; and that last step in words.

    They label the time axis of ``loopgrad flow``, and its description.
    """
    series = timeline.series[steps[-1]]
    labels = [timeline.clock.label(timeline.times[t]) if t >= timeline.starts[series] else "" for t in steps]
    return labels, f"{labels[-1]} {timeline.names[series]}".strip()
