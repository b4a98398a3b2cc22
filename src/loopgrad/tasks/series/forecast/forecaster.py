"""The forecaster with a net. Its answer is a weighted mean of the net's forecast and the classical one.

The *net's forecast* is a linear path (``linear``) plus the correction of a recurrent net, both of which read
a window of the past (``windows``). Its weight is ``meta["net_share"]``, which training sets by the evidence
of validation. ``task`` trains this model.

An *origin* is the step from which a forecast is made, and a *lead* is how many steps ahead it looks. *Known*
columns are those whose future values are given, such as a planned price.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.graph.types import Array
from loopgrad.pytree import PyTree
from loopgrad.readers import Table
from loopgrad.readers.times.timeline import Timeline
from loopgrad.show.language import translate
from loopgrad.tasks.model import FlowCase, Weights
from loopgrad.tasks.series.forecast.past import History, Past, in_chunks
from loopgrad.tasks.series.forecast.scores import ForecastAt
from loopgrad.tasks.series.forecast.smoother import (
    SMOOTHING,
    Smoother,
    Stream,
    by_origin,
    last_origin,
    step_labels,
)
from loopgrad.tasks.series.forecast.windows import RECENT, NetInputs, Shape, View, Windows

HEAD = 4
"""The units of the dense head, for each unit of the recurrent layer."""
LEAD_UNITS = 16
"""The units of the layer that reads each lead's known columns."""
_SOFTPLUS_OF_1 = np.float32(np.log(np.e - 1))  # The softplus of this is 1.


class Dropout(NamedTuple):
    """The masks by which training multiplies the head's inputs and its hidden units."""

    inputs: Array | int = 1
    hidden: Array | int = 1


NO_DROPOUT = Dropout()


class Forecaster(Smoother):
    """Forecasts by a recurrent net, by exponential smoothing and Theta, or by a weighted mean of the two.

    ``meta["net_share"]`` is the net's weight, from 0 to 1. Whatever it is, a series that has only a few
    values, or has never changed, is forecast by smoothing alone. Inputs and outputs are as for ``Smoother``.

    Examples:
        >>> from loopgrad.tasks.series import train_series
        >>> train_series(np.sin(np.arange(100) / 3), season=1, epochs=1).model.meta["net_share"]
        1.0
    """

    variant = "forecast"

    @property
    def description(self) -> str:
        return describe_blend(self.meta["net_share"])

    @cached_property
    def shape(self) -> Shape:
        """The layout of the net's window."""
        return Shape(**self.meta["shape"])

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        """New random layers: the recurrent one, the dense head, and those for the known columns, if any."""
        inputs = self.net_inputs(self._blank_view())[1]
        hidden, outputs = self.settings.hidden, 1 + len(self.quantiles)
        weights = {
            "rnn": self.settings.recurrent(inputs.patches.shape[2], rng),
            "dense": nn.Linear(hidden + inputs.latest.shape[1], HEAD * hidden, rng=rng),
            "head": nn.Linear(HEAD * hidden, self.shape.horizon * outputs, rng=rng),
            "gates": nn.Linear(HEAD * hidden, 2 * inputs.rules.shape[1], rng=rng),
        }
        if self.meta["known"]:
            weights["lead_known"] = nn.Linear(len(self.meta["known"]), LEAD_UNITS, rng=rng)
            weights["lead_past"] = nn.Linear(HEAD * hidden, LEAD_UNITS, rng=rng)
            weights["lead_head"] = nn.Linear(LEAD_UNITS, outputs, rng=rng)
        return weights

    def _blank_view(self) -> View:
        """One empty window, from whose inputs the layers take their sizes."""

        def zeros(*shape: int) -> np.ndarray:
            return np.zeros((1, *shape), np.float32)

        steps, others = zeros(self.shape.length), zeros(self.shape.length, len(self.meta["pooled"]) - 1)
        waves, ahead = zeros(self.meta["waves"]), zeros(self.shape.horizon, len(self.meta["known"]))
        windows = Windows(steps, steps, steps, others, waves, ahead, quiet=zeros(1) + 1, zero=zeros(1))
        return View(windows, self.shape, self.constant("shown"))

    def net_inputs(self, view: View) -> tuple[Array, NetInputs]:
        """The linear path's forecast (B, horizon) in standard scores, and what ``net`` reads."""
        linear = view.last + view.regressors(self.meta["form"]["lags"]) @ self.constant("linear")
        return linear, view.net_inputs(linear, self.constant("error"))

    def net(self, weights: Weights, inputs: NetInputs, dropout: Dropout = NO_DROPOUT) -> Array:
        """(B, horizon, 1 + quantiles): how far the mean and each quantile lie from the linear path.

        The unit is each window's ``View.size``. The head gives every lead a value of its own, and its gates
        say how far to follow each plain rule. Quantiles are the median plus or minus positive gaps, so they
        cannot cross.
        """
        last_state = weights["rnn"](inputs.patches)[0][-1]
        joined = np.concatenate([last_state, inputs.latest], axis=1) * dropout.inputs
        hidden = np.maximum(weights["dense"](joined), 0) * dropout.hidden
        rows, rules = hidden.shape[0], inputs.rules.shape[1]
        own = weights["head"](hidden).reshape(rows, self.shape.horizon, 1 + len(self.quantiles))
        if self.meta["known"]:
            lead = weights["lead_known"](inputs.ahead) + weights["lead_past"](hidden)[:, None]
            own = own + weights["lead_head"](np.maximum(lead, 0))
        # The first two outputs move the mean and the median; the others stretch the gaps.
        gates = weights["gates"](hidden).reshape(rows, rules, 2) / rules**0.5
        moves = own[..., :2] * self.constant("error")[:, None] + np.swapaxes(inputs.rules, 1, 2) @ gates
        mean, median = moves[..., :1], moves[..., 1:]
        quantiles = median + self.constant("median")[:, None]
        if len(self.quantiles) > 1:
            gaps = lg.softplus(own[..., 2:] + _SOFTPLUS_OF_1) * self.constant("quantile_gaps")
            quantiles = quantiles + gaps @ self._gap_signs
        return np.concatenate([mean, quantiles], axis=2)

    @cached_property
    def _gap_signs(self) -> np.ndarray:
        """(gaps, quantiles): 1 where a gap lies between the median and a higher quantile; -1 for a lower.

        Multiplying the gaps between neighbouring quantiles by this gives each quantile's offset from the
        median.
        """
        gap, level = np.ogrid[: len(self.quantiles) - 1, : len(self.quantiles)]
        return (gap < level).astype(np.float32) - (gap < self.quantiles.index(0.5))

    def _standard_forecasts(self, weights: Weights, view: View) -> Array:
        """(B, horizon, 1 + quantiles): the net's forecasts, as standard scores of their series."""
        linear, inputs = self.net_inputs(view)
        if self.meta["known"]:
            linear = linear + np.sum(view.windows.ahead * self.constant("effects"), axis=2)
        return linear[..., None] + view.size[..., None] * self.net(weights, inputs)

    def _net_applies(self, history: History) -> Array:
        """(B, 1): whether the net can forecast from that history.

        The net and the linear path measure everything in the series' own changes. Where there are none yet,
        or too few, their unit is arbitrary, and they would draw other series' patterns at any size.
        """
        is_known = history.known > 0
        count = np.sum(history.known, axis=1, keepdims=True)
        highest = np.max(np.where(is_known, history.values, -np.inf), axis=1, keepdims=True)
        lowest = np.min(np.where(is_known, history.values, np.inf), axis=1, keepdims=True)
        is_flat = (highest == lowest) & (count >= RECENT)
        return (history.varies > 0) & (count >= self.meta["least_values"]) & ~is_flat

    # A stream of steps, for ``forward`` and the exports.

    def initial_state(self, batch_size: int) -> PyTree:
        """All zeros: the state of smoothing, and the net's window if the net has a share."""
        state = super().initial_state(batch_size)
        if not self.meta["net_share"]:
            return state
        return state, np.zeros((batch_size, self.shape.length, 2 + len(self.meta["pooled"])), np.float32)

    def forward(
        self, weights: Weights, inputs: Array, state: PyTree = None, lengths: Array | None = None
    ) -> tuple[Array, PyTree]:
        """The blended forecast from every step of ``inputs`` (T, B, inputs), and the next state.

        This is the traceable form that the exports use. Where the net does not apply, smoothing stands alone.
        """
        share = self.meta["net_share"]
        if not share:
            return super().forward(weights, inputs, state, lengths)
        smoothing_state, window = self.initial_state(inputs.shape[1]) if state is None else state
        stream, smoothing_state = self.follow(inputs, smoothing_state, lengths)
        view, window = self._follow_windows(inputs, stream, window, lengths)
        center, scale = (
            by_origin(part[..., :1, None]) for part in (stream.scales.center, stream.scales.scale)
        )
        net = center + scale * self._standard_forecasts(weights, view)
        net = np.maximum(net, stream.history.floor[..., None])
        smoothed = self.smoothed(stream.history)
        applies = self._net_applies(stream.history)[..., None]
        forecasts = np.where(applies, blend(smoothed, net, share), smoothed)
        return self.as_outputs(forecasts, inputs), (smoothing_state, window)

    def _follow_windows(
        self, inputs: Array, stream: Stream, window: Array, lengths: Array | None
    ) -> tuple[View, Array]:
        """The net's T * B windows, one ending at each step; and the last, which is the state.

        A window's columns are ``target``, ``present`` and ``begun`` of ``Windows``, then the other columns.
        """
        measured = len(self.meta["pooled"])

        def step(window: Array, x: Array) -> tuple[Array, Array]:
            previous, target = window[:, -1], x[:, :1]
            present = (~np.isnan(target)).astype(np.float32)
            parts = [
                np.where(present > 0, target, previous[:, :1]),
                present,
                np.maximum(previous[:, 2:3], present),
            ]
            if measured > 1:
                parts.append(x[:, 1:])
            window = np.concatenate([window[:, 1:], np.concatenate(parts, axis=1)[:, None]], axis=1)
            return window, window

        xs = np.concatenate([stream.adjusted, stream.others], axis=2) if measured > 1 else stream.adjusted
        window, every = lg.scan(step, window, xs, lengths=lengths)
        every, scales = by_origin(every), stream.scales
        windows = Windows(
            target=every[..., 0],
            present=every[..., 1],
            begun=every[..., 2],
            others=every[..., 3:],
            waves=by_origin(inputs)[:, measured : measured + self.meta["waves"]],
            ahead=stream.ahead,
            quiet=by_origin(scales.quiet[..., None]),
            zero=by_origin(-scales.center[..., :1] / scales.scale[..., :1]),
        )
        return View(windows, self.shape, self.constant("shown")), window

    # Tables.

    def forecasting(self, timeline: Timeline, inputs: np.ndarray, scaling: np.ndarray) -> ForecastAt:
        """The function from origins in this table to their blended forecasts, for predicting and scoring.

        A series that is new to the model is scaled by its steps in the mask ``scaling``.
        """
        past = Past(self, timeline, inputs, scaling)
        return lambda origins: self.blended_at(self.weights, past, origins, self.meta["net_share"])

    def blended_at(self, weights: Weights, past: Past, origins: np.ndarray, share: float) -> np.ndarray:
        """The forecasts from those origins, if the net has that share. A part with no weight is not run."""
        if share == 0:
            return self.smoothed_at(past, origins)
        parts = []
        for some in self.chunks(origins, past.history_length):
            series = past.timeline.series[some, None, None]
            net = past.center[series] + past.scale[series] * self._standard_forecasts(
                weights, self.view(past, some)
            )
            net = np.maximum(net, past.floor[some, None, None])
            applies = self._net_applies(past.history(some))[:, 0]
            if not applies.all():
                net[~applies] = self.smoothed_at(past, some[~applies])
            parts.append(net if share == 1 else blend(self.smoothed_at(past, some), net, share))
        return np.concatenate(parts)

    def view(self, past: Past, origins: np.ndarray) -> View:
        """The net's windows at those origins."""
        return past.view(origins, self.shape, self.constant("shown"))

    def chunks(self, origins: np.ndarray, more: int = 0) -> list[np.ndarray]:
        """Splits origins so that the net's windows, and ``more`` values for each, take bounded memory."""
        return in_chunks(origins, self.shape.width(len(self.meta["pooled"]) - 1) + more)

    def origins(self, table: Table, timeline: Timeline, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each series' origin and number of leads, with a note if it is too short for the linear path."""
        origins, leads = super().origins(table, timeline, inputs)
        lengths, needed = timeline.age[origins] + 1, self.meta["form"]["lags"] + 1
        too_short = lengths[(self.meta["least_values"] <= lengths) & (lengths < needed)]
        if self.meta["net_share"] and len(too_short):
            table.note(
                f"the model looks at least {needed} steps back, but a series here has only {too_short.min()}"
            )
        return origins, leads

    def flow_at_end(self, timeline: Timeline, inputs: np.ndarray) -> FlowCase:
        """What ``loopgrad flow`` differentiates: the net's last median forecast, by its input patches.

        If the net has no part in that forecast, smoothing is followed. If its head is still all zeros, no
        gradient would pass, so the recurrent layer's last state is followed.
        """
        origin, shape = last_origin(timeline, inputs), self.shape
        past = Past(self, timeline, inputs, np.ones(len(inputs), bool))
        if not self.meta["net_share"] or not self._net_applies(past.history(np.array([origin]))).all():
            return super().flow_at_end(timeline, inputs)
        net_inputs = self.net_inputs(self.view(past, np.array([origin])))[1]
        is_trained, median = self.weights["head"].weight.any(), 1 + self.quantiles.index(0.5)

        def forecast(weights: Weights, patches: Array) -> Array:
            if is_trained:
                return np.sum(self.net(weights, net_inputs._replace(patches=patches))[..., median])
            return np.sum(weights["rnn"](patches)[0][-1])

        labels, end = step_labels(timeline, origin - shape.patch * np.arange(shape.patches)[::-1])
        description = translate("the net's median forecast after {end}", end=end)
        if not is_trained:
            description = translate(
                "the untrained net's state at {end}, since the linear path alone forecast best", end=end
            )
        if shape.patch > 1:
            description = translate(
                "{description}; each of the net's steps reads {count} of the series'",
                description=description,
                count=shape.patch,
            )
        return FlowCase(forecast, (self.weights, net_inputs.patches), labels, description)


def blend(smoothed: Array, net: Array, share: float) -> Array:
    """The weighted mean of two forecasts, quantile by quantile, which keeps the quantiles in order."""
    return (1 - share) * smoothed + share * net


def describe_blend(share: float) -> str:
    """The name of the model in which the net has that share."""
    if share == 0:
        return SMOOTHING
    if share == 1:
        return "a recurrent net with a linear path"
    return f"a blend of a recurrent net ({share:.0%}) with {SMOOTHING} ({1 - share:.0%})"
