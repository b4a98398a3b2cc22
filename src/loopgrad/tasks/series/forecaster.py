"""The forecaster. From a window of the past, a linear path and a net give every lead's mean and quantiles."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.readers import Table
from loopgrad.readers.table import counted, listed
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.model import FlowCase, Weights
from loopgrad.tasks.score import Score
from loopgrad.tasks.series.model import SeriesModel, filled, last_known, mean_change, series_moments
from loopgrad.tasks.series.scores import Scorer, leads_of
from loopgrad.tasks.series.windows import LIMIT, Shape, View, Windows

HEAD = 4  # the head's units for each of the recurrent layer's
LEAD_UNITS = 16  # of the layer that reads each lead's known columns
ABSURD = 10_000  # usual distances from the median
CHUNK = 2**20  # window values at a time
_SOFTPLUS_OF_1 = np.float32(np.log(np.e - 1))


class Forecasting(SeriesModel):
    """A model that forecasts ``meta["horizon"]`` steps. The target is its first input."""

    @property
    def quantiles(self) -> list[float]:
        """Those that the model gives beside the mean, rising. The median is always among them."""
        return self.meta["quantiles"]

    @abstractmethod
    def forecasting(
        self, timeline: Timeline, inputs: np.ndarray, history: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """A function from steps to the forecasts made there, (steps, horizon, 1 + quantiles).

        A series that is new to the model is scaled by its ``history`` steps.
        """

    @abstractmethod
    def origins(self, table: Table, timeline: Timeline, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each series' step to predict from, and how many leads to give."""

    def evaluate(self, data: Any, last: int | None = None, by: str | None = None) -> Score:
        table, timeline, inputs = self.read(data)
        actual, new = inputs[:, 0], self.group_indices(timeline) < 0
        chosen = self.last_rows(timeline, actual, last)
        if new.any():
            rows = np.bincount(timeline.series[timeline.rows >= 0])
            chosen &= timeline.last_rows(np.where(new, rows - rows // 5 - 1, rows))
            names = listed([name for name, is_new in zip(timeline.names, new) if is_new])
            table.note(f"new to the model, so scaled by rows that are not scored (at least a fifth): {names}")
        scorer = Scorer(timeline, actual, chosen, self.meta["horizon"], self.meta["season"])
        if not len(scorer.origins):
            raise ValueError(f"{table.origin} has no row to score: each needs a target, and an earlier one")
        overlap = self.note_overlap(table, timeline, actual, scorer.counts.by_step > 0)
        score = scorer.score(self.forecasting(timeline, inputs, ~chosen), self.quantiles, table.notes, by)
        score.extra["seen_in_training"] = overlap
        return score

    def _ahead(self, data: Any) -> tuple[Table, Timeline, np.ndarray, np.ndarray, np.ndarray]:
        """The table, its timeline, each series' origin, its forecasts, and which leads of them to give."""
        table, timeline, inputs = self.read(data)
        for series in np.flatnonzero(last_known(timeline, inputs[:, 0]) < 0)[:1]:
            which = f" for {name}" if (name := timeline.names[series]) else ""
            raise ValueError(f"{table.origin} has no value of the target{which} to forecast from")
        origins, leads = self.origins(table, timeline, inputs)
        forecasts = self.forecasting(timeline, inputs, np.ones(len(inputs), bool))(origins)
        return table, timeline, origins, forecasts, np.arange(self.meta["horizon"]) < leads[:, None]

    def predict(self, data: Any) -> np.ndarray:
        """The mean forecasts after the last known target: (horizon,), or (series, horizon), sorted by name.

        A lead for which the known columns have no row is NaN. ``predict_frame`` adds quantiles and times.
        """
        *_, forecasts, given = self._ahead(data)
        means = np.where(given, forecasts[..., 0], np.nan)
        return means if self.meta["group"] else means[0]

    def predicted_columns(self, data: Any, typed: bool) -> tuple[dict[str, Any], list[str]]:
        table, timeline, origins, forecasts, given = self._ahead(data)
        series, leads = np.nonzero(given)
        steps, exist = (part[given] for part in leads_of(timeline, origins, self.meta["horizon"]))
        ends = timeline.starts[1:][series] - 1
        later = timeline.after(ends, np.maximum(origins[series] + leads + 1 - ends, 1))
        own = {"prediction": forecasts[given, 0]}
        for level in self.meta["written"]:
            own[f"q{level:g}"] = forecasts[given, 1 + self.quantiles.index(level)]
        times = np.where(exist, timeline.times[steps], later)
        keys = timeline.written(series, times, typed, np.where(exist, steps, ends))
        return {f"{name} (input)" if name in own else name: x for name, x in keys.items()} | own, table.notes


class Past:
    """A timeline's inputs, scaled and filled, from which windows are cut."""

    def __init__(self, model: "Forecaster", timeline: Timeline, inputs: np.ndarray, history: np.ndarray):
        self.model, self.timeline = model, timeline
        meta, series, index = model.meta, timeline.series, model.group_indices(timeline)
        scales = {name: np.array(meta[name])[np.maximum(index, 0)] for name in _PER_SERIES}
        if (new := index < 0).any():
            for name, own in series_scales(timeline, inputs, history, meta).items():
                scales[name][new] = own[new]
        measured = scales["center"].shape[1]
        self.center, self.scale = scales["center"][:, 0], scales["scale"][:, 0]
        self.quiet = scales["quiet"].astype(np.float32)

        scaled = (inputs[:, :measured] - scales["center"][series]) / scales["scale"][series]
        self.others = np.clip(filled(timeline, scaled[:, 1:], 0), -LIMIT, LIMIT).astype(np.float32)
        self.known = self.others[:, meta["known"]]
        self.plain = scaled[:, 0] - self.known @ model.fixed("effects")  # NaN where missing
        target = filled(timeline, self.plain)
        self.steps = np.array([np.nan_to_num(target), ~np.isnan(self.plain), ~np.isnan(target)], np.float32)
        self.waves = inputs[:, measured:].astype(np.float32)
        negative = filled(timeline, np.where(inputs[:, 0] < 0, 1, np.nan), 0) + scales["negative"][series]
        self.floor = np.where(negative > 0, -np.inf, 0)

    def view(self, origins: np.ndarray) -> View:
        shape, series = self.model.shape, self.timeline.series[origins]
        back = np.arange(shape.length - 1, -1, -1)
        inside, steps = back <= self.timeline.age[origins, None], np.maximum(origins[:, None] - back, 0)
        target, present, begun = (part[steps] * inside for part in self.steps)
        windows = Windows(
            target,
            present,
            begun,
            self.others[steps] * inside[..., None],
            self.waves[origins],
            self.known[leads_of(self.timeline, origins, shape.horizon)[0]],
            self.quiet[series, None],
            (-self.center[series, None] / self.scale[series, None]).astype(np.float32),
        )
        return View(windows, shape, self.model.fixed("shown"))

    def chunks(self, origins: np.ndarray) -> list[np.ndarray]:
        width = self.model.shape.width(self.others.shape[1])
        return np.array_split(origins, min(len(origins), 1 + len(origins) * width // CHUNK))

    def forecasts(self, weights: Weights, origins: np.ndarray) -> np.ndarray:
        """(origins, horizon, 1 + quantiles) in the table's units."""
        parts = [self.model.scaled(weights, self.view(some)) for some in self.chunks(origins)]
        series = self.timeline.series[origins, None, None]
        values = self.center[series] + self.scale[series] * np.concatenate(parts)
        return np.maximum(values, self.floor[origins, None, None])


_PER_SERIES = ("center", "scale", "quiet", "negative")


def series_scales(
    timeline: Timeline, inputs: np.ndarray, steps: np.ndarray, meta: dict[str, Any]
) -> dict[str, np.ndarray]:
    """What the meta keeps of each series, from those steps. ``meta["pooled"]`` has the shared scales."""
    pooled = meta["pooled"]
    values = inputs[:, : len(pooled)].copy()
    for span in timeline.spans:
        # One absurd value would set a scale on which float32 cannot tell the others apart.
        target = values[span, 0]
        if len(known := target[steps[span] & ~np.isnan(target)]):
            away = np.abs(known - (middle := np.median(known)))
            target[np.abs(target - middle) > ABSURD * np.median(away[away > 0] if away.any() else 0)] = np.nan
    center, scale = series_moments(timeline, values, steps)
    for column, shared in enumerate(pooled):
        if shared is not None:
            center[:, column], scale[:, column] = shared
    own = mean_change(timeline, values[:, 0], steps, 1)
    small = np.quantile(own[own > 0], 0.1) if own.any() else 1e-3
    quiet = np.minimum(small, np.where(own > 0, own, np.where(center[:, 0] == 0, small, scale[:, 0] / 1000)))
    negative = np.bincount(timeline.series, steps & (inputs[:, 0] < 0)) > 0
    return dict(zip(_PER_SERIES, (center, scale, quiet / scale[:, 0], negative.astype(int))))


class Forecaster(Forecasting):
    """``forward`` gives the mean forecasts (T, B, horizon). Its state is the latest window.

    Its inputs are the target, the other columns, the calendar's waves, and each lead's known columns.
    """

    variant = "forecast"

    @cached_property
    def shape(self) -> Shape:
        return Shape(**self.meta["shape"])

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        blank = self._windows(self.example_input()[:1], None, None)[0]
        inputs = self.net_inputs(blank)[1]
        hidden, outputs = self.settings.hidden, 1 + len(self.quantiles)
        read = hidden + inputs["latest"].shape[1]
        weights = {
            "rnn": self.settings.recurrent(inputs["patches"].shape[2], rng),
            "dense": nn.Linear(read, HEAD * hidden, rng=rng),
            "head": nn.Linear(HEAD * hidden, self.shape.horizon * outputs, rng=rng),
            "gates": nn.Linear(HEAD * hidden, 2 * inputs["rules"].shape[1], rng=rng),
        }
        if self.meta["known"]:
            weights["lead_known"] = nn.Linear(len(self.meta["known"]), LEAD_UNITS, rng=rng)
            weights["lead_past"] = nn.Linear(HEAD * hidden, LEAD_UNITS, rng=rng)
            weights["lead_head"] = nn.Linear(LEAD_UNITS, outputs, rng=rng)
        return weights

    def net_inputs(self, view: View) -> tuple[Any, dict[str, Any]]:
        """The linear path's forecast (B, horizon), and what ``net`` reads."""
        linear = view.last + view.regressors(self.meta["form"]["lags"]) @ self.fixed("linear")
        return linear, view.net_inputs(linear, self.fixed("error"))

    def net(self, weights: Weights, inputs: Any, masks: tuple[Any, Any] = (1, 1)) -> Any:
        """(B, horizon, 1 + quantiles): how far the mean and each quantile lie from the linear path, in sizes.

        The head gives each lead a value of its own, and says how far to follow each plain rule. Quantiles
        are the median plus or minus gaps above 0, so they cannot cross. ``masks`` are dropout's.
        """
        last = weights["rnn"](inputs["patches"])[0][-1]
        read = np.concatenate([last, inputs["latest"]], axis=1) * masks[0]
        hidden = np.maximum(weights["dense"](read), 0) * masks[1]
        rows, rules = hidden.shape[0], inputs["rules"]
        own = weights["head"](hidden).reshape(rows, self.shape.horizon, 1 + len(self.quantiles))
        if self.meta["known"]:
            lead = weights["lead_known"](inputs["ahead"]) + weights["lead_past"](hidden)[:, None]
            own = own + weights["lead_head"](np.maximum(lead, 0))
        gates = weights["gates"](hidden).reshape(rows, rules.shape[1], 2) / rules.shape[1] ** 0.5
        moves = own[..., :2] * self.fixed("error")[:, None] + np.swapaxes(rules, 1, 2) @ gates
        mean, median = moves[..., :1], moves[..., 1:]
        quantiles = median + self.fixed("median")[:, None]
        if len(self.quantiles) > 1:
            gaps = lg.softplus(own[..., 2:] + _SOFTPLUS_OF_1) * self.fixed("gaps")
            quantiles = quantiles + gaps @ self._signs
        return np.concatenate([mean, quantiles], axis=2)

    @cached_property
    def _signs(self) -> np.ndarray:
        """(gaps, quantiles): 1 or -1 where the gap lies between the median and the quantile."""
        gap, level = np.ogrid[: len(self.quantiles) - 1, : len(self.quantiles)]
        return (gap < level).astype(np.float32) - (gap < self.quantiles.index(0.5))

    def scaled(self, weights: Weights, view: View) -> Any:
        """The forecasts (B, horizon, 1 + quantiles) as standard scores of their series."""
        linear, inputs = self.net_inputs(view)
        if self.meta["known"]:
            linear = linear + np.sum(view.windows.ahead * self.fixed("effects"), axis=2)
        return linear[..., None] + view.size[..., None] * self.net(weights, inputs)

    # A stream of steps, for ``forward`` and exports.

    def initial_state(self, batch_size: int) -> Any:
        """Zeros: the window (B, steps, 2 + columns), and whether the target has been negative."""
        window = np.zeros((batch_size, self.shape.length, 2 + len(self.meta["pooled"])), np.float32)
        return window, np.zeros((batch_size, 1), np.float32)

    def _windows(self, inputs: Any, state: Any, lengths: Any) -> tuple[View, tuple[Any, Any, Any], Any]:
        """The T * B windows that end at each step; the center, scale and floor of each; and the state."""
        (T, B), measured, known = (
            inputs.shape[:2],
            len(self.meta["pooled"]),
            np.array(self.meta["known"], int),
        )
        group = inputs[..., -1].astype(np.int64) if self.meta["group"] else np.zeros((T, B), np.int64)
        center, scale, quiet, was_negative = (lg.take(self.fixed(name), group) for name in _PER_SERIES)

        def step(state: Any, x: Any) -> tuple[Any, Any]:
            (window, negative), (scaled, raw) = state, x
            latest, target = window[:, -1], scaled[:, :1]
            others = []
            if measured > 1:
                others = [
                    np.where(np.isnan(scaled[:, 1:]), latest[:, 3:], np.clip(scaled[:, 1:], -LIMIT, LIMIT))
                ]
            if len(known):
                target = target - others[0][:, known] @ self.fixed("effects")[:, None]
            present = (~np.isnan(target)).astype(np.float32)
            new = [np.where(present > 0, target, latest[:, :1]), present, np.maximum(latest[:, 2:3], present)]
            window = np.concatenate([window[:, 1:], np.concatenate(new + others, axis=1)[:, None]], axis=1)
            state = window, np.maximum(negative, (raw < 0).astype(np.float32))
            return state, state

        xs = (inputs[..., :measured] - center) / scale, inputs[..., :1]
        state = self.initial_state(B) if state is None else state
        state, outputs = lg.scan(step, state, xs, lengths=lengths)
        window, negative, inputs, center, scale, quiet, was_negative = (
            x.reshape(T * B, *x.shape[2:]) for x in (*outputs, inputs, center, scale, quiet, was_negative)
        )
        start, count = measured + self.meta["waves"], self.shape.horizon * len(known)
        ahead = np.zeros((T * B, self.shape.horizon, 0), np.float32)
        if len(known):
            ahead = inputs[:, start : start + count].reshape(T * B, self.shape.horizon, len(known))
            ahead = np.clip((ahead - center[:, None, 1 + known]) / scale[:, None, 1 + known], -LIMIT, LIMIT)
            ahead = np.where(np.isnan(ahead), window[:, -1:, 3 + known], ahead)
        center, scale = center[:, :1], scale[:, :1]
        windows = Windows(
            *(window[..., 0], window[..., 1], window[..., 2], window[..., 3:]),
            *(inputs[:, measured:start], ahead, quiet[:, None], -center / scale),
        )
        floor = np.where(negative + was_negative[:, None] > 0, np.float32(-np.inf), np.float32(0))
        return View(windows, self.shape, self.fixed("shown")), (center, scale, floor), state

    def forward(
        self, weights: Weights, inputs: Any, state: Any = None, lengths: Any = None
    ) -> tuple[Any, Any]:
        view, (center, scale, floor), state = self._windows(inputs, state, lengths)
        values = np.maximum(
            center[..., None] + scale[..., None] * self.scaled(weights, view), floor[..., None]
        )
        values = values.reshape(*inputs.shape[:2], *values.shape[1:])
        return values if self.meta.get("gives_quantiles") else values[..., 0], state

    def with_quantiles(self) -> "Forecaster":
        """The model whose ``forward``, and export, give (T, B, horizon, 1 + quantiles), the mean first."""
        return Forecaster(self.settings, self.meta | {"gives_quantiles": True}, self.weights)

    # Tables. Unlike ``forward``, these scale in float64, and can take a series that training did not see.

    def lay_out(self, data: Any) -> tuple[Table, Timeline, np.ndarray]:
        table, timeline, inputs = self.read(data)
        steps = leads_of(timeline, np.arange(len(inputs)), self.shape.horizon)[0]
        ahead = filled(timeline, inputs[:, 1:][:, self.meta["known"]])[steps]
        return table, timeline, np.concatenate([inputs, ahead.reshape(len(inputs), -1)], axis=1)

    def forecasting(
        self, timeline: Timeline, inputs: np.ndarray, history: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        past = Past(self, timeline, inputs, history)
        return lambda origins: past.forecasts(self.weights, origins)

    def origins(self, table: Table, timeline: Timeline, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the last known target. Known columns need a row for each lead."""
        origins, horizon = last_known(timeline, inputs[:, 0]), self.shape.horizon
        later, needed = timeline.starts[1:] - 1 - origins, self.meta["form"]["lags"] + 1
        if (shortest := timeline.age[origins].min() + 1) < needed:
            table.note(f"the model looks at least {needed} steps back, but a series here has only {shortest}")
        if later.max() > horizon:
            table.note(
                f"{counted(later.max(), 'step')} follow the last known target, but the model forecasts "
                f"{horizon}; train with --horizon {later.max()} to forecast them all"
            )
        if not self.meta["known"]:
            return origins, np.full(len(origins), horizon)
        names = listed(self.meta["known_columns"])
        steps, exist = leads_of(timeline, origins, horizon)
        blank = np.isnan(inputs[:, 1:][:, self.meta["known"]][steps]) & exist[..., None]
        for series in np.flatnonzero((blank | ~exist[..., None]).all(axis=(1, 2)))[:1]:
            which = f" of {name}" if (name := timeline.names[series]) else ""
            raise ValueError(
                f"{table.origin}: the model reads {names} in advance, so the last target{which} must be "
                f"followed by a row for each step to forecast, with {names} and an empty target"
            )
        if count := int(blank.any(axis=2).sum()):
            table.note(
                f"{names}: missing in {counted(count, 'step')} to forecast; the latest value stands in"
            )
        if later.min() < horizon:
            table.note(f"only the steps that have a row for {names} are forecast, not all {horizon}")
        return origins, np.minimum(later, horizon)

    def flow_at_end(self, timeline: Timeline, inputs: np.ndarray) -> FlowCase:
        longest, shape = int(np.diff(timeline.starts).argmax()), self.shape
        origin = max(last_known(timeline, inputs[:, 0])[longest], timeline.starts[longest])
        past = Past(self, timeline, inputs, np.ones(len(inputs), bool))
        read, in_use = self.net_inputs(past.view(np.array([origin])))[1], self.weights["head"].weight.any()

        def forecast(weights: Weights, patches: np.ndarray) -> Any:
            if in_use:
                return np.sum(
                    self.net(weights, read | {"patches": patches})[..., 1 + self.quantiles.index(0.5)]
                )
            return np.sum(weights["rnn"](patches)[0][-1])

        ends = origin - shape.patch * np.arange(shape.patches)[::-1]
        labels = [
            timeline.clock.label(timeline.times[t]) if t >= timeline.starts[longest] else "" for t in ends
        ]
        end = f"{labels[-1]} {timeline.names[longest]}".strip()
        description = f"the median forecast after {end}"
        if not in_use:
            description = f"the untrained net's state at {end}, since the linear path alone forecast best"
        if shape.patch > 1:
            description += f"; each of the net's steps reads {shape.patch} of the series'"
        return FlowCase(forecast, (self.weights, read["patches"]), labels, description)
