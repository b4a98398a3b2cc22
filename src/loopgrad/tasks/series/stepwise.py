"""A target at each step, from the other columns up to that step: a number, or a class."""

import dataclasses
from abc import abstractmethod
from typing import Any

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.readers import Table, columns
from loopgrad.readers.features import feature_matrix
from loopgrad.readers.levels import MISSING, level_codes
from loopgrad.readers.table import counted, listed
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks import ragged
from loopgrad.tasks.model import FlowCase, Weights
from loopgrad.tasks.score import Score
from loopgrad.tasks.series.model import SeriesModel
from loopgrad.tasks.series.scores import FEW, describe_interval, effective_count, rmse_interval
from loopgrad.tasks.targets.classes import Classifier
from loopgrad.tasks.targets.predictor import Predictor
from loopgrad.tasks.targets.regression import Regressor, rmse_score

LIMIT = 20.0  # standard deviations; rain is mostly 0, and its rare storms matter most
IDENTITY = 8  # numbers that a net learns for each series


class Stepwise(SeriesModel, Predictor):
    """The mean of ``meta["members"]`` nets. Its inputs are the columns and the calendar, never the target.

    A series that is new to the model has the index ``len(meta["groups"])``.
    """

    @abstractmethod
    def finish(self, outputs: list[Any], group: Any) -> Any:
        """From the members' outputs (..., n) to probabilities, or to values in the table's units."""

    @abstractmethod
    def targets(self, table: Table, timeline: Timeline) -> np.ndarray:
        """Each step's value or class index; NaN where it is missing."""

    @abstractmethod
    def score_steps(
        self, outputs: np.ndarray, actual: np.ndarray, series: np.ndarray, groups: np.ndarray
    ) -> Score:
        """The score of steps, given each one's series in the table and its group in the model."""

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        width = 2 * self.fixed("center").shape[1] + self.meta["waves"]
        outputs = len(self.meta.get("labels", [0]))

        def member() -> Weights:
            net: Weights = {"head": nn.Linear(self.settings.hidden + width, outputs, rng=rng)}
            if self.meta["group"]:
                net["identity"] = rng.normal(0, 0.3, (len(self.meta["groups"]) + 1, IDENTITY)).astype(
                    np.float32
                )
            return net | {"rnn": self.settings.recurrent(width + IDENTITY * ("identity" in net), rng)}

        return member() | {"others": [member() for _ in range(self.meta["members"] - 1)]}

    def initial_state(self, batch_size: int) -> Any:
        """Zeros: the columns' latest values, whether each has been known, and each member's state."""
        memory = tuple(np.zeros((batch_size, self.fixed("center").shape[1]), np.float32) for _ in range(2))
        return memory, [net["rnn"].initial_state(batch_size) for net in members(self.weights)]

    def follow(self, scaled: Any, memory: Any = None, lengths: Any = None) -> tuple[Any, Any]:
        """Each column's level and change, and the calendar. A missing value is the latest known one."""
        gain = self.fixed("change_gain")

        def step(memory: Any, x: Any) -> tuple[Any, Any]:
            (latest, seen), missing = memory, np.isnan(x[:, : len(gain)])
            level = np.where(missing, latest, x[:, : len(gain)])
            parts = [
                level,
                (level - latest) * seen * gain,
                *([x[:, len(gain) :]] if self.meta["waves"] else []),
            ]
            features = np.clip(np.concatenate(parts, axis=1), -LIMIT, LIMIT)
            return (level, np.maximum(seen, (~missing).astype(np.float32))), features

        zeros = np.zeros((scaled.shape[1], len(gain)), np.float32)
        return lg.scan(step, (zeros, zeros) if memory is None else memory, scaled, lengths=lengths)

    def member(
        self, net: Weights, features: Any, group: Any, state: Any = None, lengths: Any = None, keep: Any = 1
    ) -> tuple[Any, Any]:
        """One net's outputs (T, B, n) and state. ``group`` is (T, B), and ``keep`` a dropout mask."""
        read = (
            np.concatenate([features, lg.take(net["identity"], group)], 2) if "identity" in net else features
        )
        ys, state = net["rnn"](read, state, lengths)
        outputs = net["head"](np.concatenate([ys * keep, features], axis=2))
        if "floor" in self.meta:  # A target that is never negative bends towards 0, as a river's flow does.
            outputs = outputs + lg.softplus(lg.take(self.fixed("floor"), group)[..., None] - outputs)
        return outputs, state

    def _scaled(self, inputs: Any, center: Any, scale: Any) -> Any:
        measured = center.shape[-1]
        scaled = (inputs[..., :measured] - center) / scale
        waves = inputs[..., measured : measured + self.meta["waves"]]
        return np.concatenate([scaled, waves], axis=-1) if self.meta["waves"] else scaled

    def forward(
        self, weights: Weights, inputs: Any, state: Any = None, lengths: Any = None
    ) -> tuple[Any, Any]:
        """(T, B, 1) in the table's units, or (T, B, classes) probabilities."""
        group = (
            inputs[..., -1].astype(np.int64) if self.meta["group"] else np.zeros(inputs.shape[:2], np.int64)
        )
        memory, hidden = (None, [None] * self.meta["members"]) if state is None else state
        scaled = self._scaled(inputs, *(lg.take(self.fixed(name), group) for name in ("center", "scale")))
        memory, features = self.follow(scaled, memory, lengths)
        outputs, hidden = zip(
            *(self.member(n, features, group, h, lengths) for n, h in zip(members(weights), hidden))
        )
        return self.finish(list(outputs), group), (memory, list(hidden))

    # Tables. Unlike ``forward``, these scale in float64.

    def groups(self, timeline: Timeline) -> np.ndarray:
        """Each step's index into the model's groups."""
        index = self.group_indices(timeline)
        return np.where(index < 0, len(self.meta["groups"]), index)[timeline.series]

    def features(self, timeline: Timeline, inputs: np.ndarray) -> np.ndarray:
        scales = (np.array(self.meta[name])[self.groups(timeline)] for name in ("center", "scale"))
        scaled = self._scaled(inputs, *scales).astype(np.float32)
        return ragged.along(timeline.spans, scaled, lambda xs, lengths: self.follow(xs, None, lengths)[1:])[0]

    def outputs(
        self, weights: Weights, features: np.ndarray, groups: np.ndarray, spans: list[slice]
    ) -> np.ndarray:
        """(steps, n), as from ``forward``; meaningless outside the spans."""

        def run(xs: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
            group = xs[..., -1].astype(np.int64)
            return [self.member(net, xs[..., :-1], group, None, lengths)[0] for net in members(weights)]

        joined = np.concatenate([features, groups[:, None]], axis=1, dtype=np.float32)
        return self.finish([output.astype(float) for output in ragged.along(spans, joined, run)], groups)

    def _run(self, data: Any) -> tuple[Table, Timeline, np.ndarray]:
        table, timeline, inputs = self.read(data)
        if new := [name for name, i in zip(timeline.names, self.group_indices(timeline)) if i < 0]:
            table.note(f"new to the model, so taken as an average series: {listed(new)}")
        features = self.features(timeline, inputs)
        return table, timeline, self.outputs(self.weights, features, self.groups(timeline), timeline.spans)

    def as_results(self, outputs: np.ndarray) -> np.ndarray:
        """From outputs (steps, n) to what ``results`` gives."""
        return outputs

    def logits(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any:
        raise NotImplementedError("a series model runs only as a whole, through forward")

    def results(self, data: Any) -> np.ndarray:
        """Each row's value or probabilities, in the table's order; NaN without a time or a group."""
        table, timeline, outputs = self._run(data)
        by_row = np.full((len(table), outputs.shape[1]), np.nan)
        by_row[timeline.rows[timeline.rows >= 0]] = outputs[timeline.rows >= 0]
        return self.as_results(by_row)

    def predicted_columns(self, data: Any, typed: bool) -> tuple[dict[str, Any], list[str]]:
        table, timeline, outputs = self._run(data)
        steps = np.flatnonzero(timeline.rows >= 0)
        steps = steps[np.argsort(timeline.rows[steps])]
        ids = columns.id_columns(
            table, self.meta["layout"], [feature["name"] for feature in self.meta["features"]]
        )
        keys = {name: [cells[row] for row in timeline.rows[steps]] for name, cells in ids.items()}
        keys |= timeline.written(timeline.series[steps], timeline.times[steps], typed, steps)
        return self.prediction_columns(self.as_results(outputs[steps]), keys), table.notes

    def evaluate(self, data: Any, last: int | None = None, by: str | None = None) -> Score:
        if by not in (None, "series"):
            raise ValueError(f"a model of --horizon 0 can be scored by series, but not by {by}")
        table, timeline, outputs = self._run(data)
        actual, groups = self.targets(table, timeline), self.groups(timeline)
        chosen = self.last_rows(timeline, actual, last) & ~np.isnan(actual)
        if not chosen.any():
            raise ValueError(f"{table.origin} has no row with a target to score")
        overlap = self.note_overlap(table, timeline, actual, chosen)

        def score(steps: np.ndarray) -> Score:
            return self.score_steps(outputs[steps], actual[steps], timeline.series[steps], groups[steps])

        whole = score(np.flatnonzero(chosen))
        whole.extra["seen_in_training"] = overlap
        if by is not None:
            spans = zip(timeline.names, timeline.spans)
            parts = {name: score(s.start + np.flatnonzero(chosen[s])) for name, s in spans if chosen[s].any()}
            whole.extra["by_series"] = [
                {"series": name, "count": part.count, part.metric: part.value, "baseline": part.baseline}
                | ({"nse": part.extra["nse"]} if "nse" in part.extra else {})
                for name, part in parts.items()
            ]
        return dataclasses.replace(whole, remarks=[*whole.remarks, *table.notes])

    def flow_at_end(self, timeline: Timeline, inputs: np.ndarray) -> FlowCase:
        longest = int(np.diff(timeline.starts).argmax())
        steps = np.arange(len(inputs))[timeline.spans[longest]][-2 * self.settings.window :]
        group = self.groups(timeline)[steps, None]
        first = {name: layer for name, layer in self.weights.items() if name != "others"}
        features = self.features(timeline, inputs)[steps, None]
        likeliest = int(self.member(first, features, group)[0][-1].argmax())

        def output(net: Weights, features: np.ndarray) -> Any:
            return self.member(net, features, group)[0][-1, 0, likeliest]

        labels = [timeline.clock.label(time) for time in timeline.times[steps]]
        end = f"{labels[-1]} {timeline.names[longest]}".strip()
        return FlowCase(output, (first, features), labels, f"the first net's prediction at {end}")


def members(weights: Weights) -> list[Weights]:
    return [weights, *weights["others"]]


class StepRegressor(Stepwise, Regressor):
    variant = "number at each step"

    def finish(self, outputs: list[Any], group: Any) -> Any:
        mean = sum(outputs[1:], outputs[0]) / len(outputs)
        center, scale, negative = (
            lg.take(np.array(self.meta[name], mean.dtype), group)[..., None]
            for name in ("target_center", "target_scale", "negative")
        )
        values = center + scale * mean
        return np.where(negative > 0, values, np.maximum(values, 0))

    def targets(self, table: Table, timeline: Timeline) -> np.ndarray:
        return timeline.spread(feature_matrix(table, [self.meta["target"]]))[:, 0]

    def score_steps(
        self, outputs: np.ndarray, actual: np.ndarray, series: np.ndarray, groups: np.ndarray
    ) -> Score:
        """NSE is 1 less the squared error over the scored values' variance, averaged over series."""
        squares, series = (outputs[:, 0] - actual) ** 2, np.unique(series, return_inverse=True)[1]
        counts, errors = np.bincount(series), np.bincount(series, squares)
        variation = np.bincount(series, (actual - (np.bincount(series, actual) / counts)[series]) ** 2)
        varies = variation > 1e-24 * np.bincount(series, actual**2)
        nse = float(np.mean(1 - errors[varies] / variation[varies])) if varies.any() else np.nan
        score = rmse_score(outputs[:, 0], actual, np.array(self.meta["target_mean"])[groups])
        count = effective_count(outputs[:, 0] - actual)
        interval = rmse_interval(squares, score.value, count)
        remarks = [f"NSE {nse:.4g}" + (f", the mean over {len(counts):,} series" if len(counts) > 1 else "")]
        if count < FEW:
            remarks.append(describe_interval(interval))
        loss = float(np.mean(squares / np.array(self.meta["target_spread"])[groups] ** 2))
        extra = {"horizon": 0, "nse": nse, "interval": interval, "effective_count": count}
        return dataclasses.replace(score, loss=loss, extra=score.extra | extra, remarks=remarks)

    def as_results(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0]


class StepClassifier(Stepwise, Classifier):
    variant = "class at each step"

    def finish(self, outputs: list[Any], group: Any) -> Any:
        return sum(map(lg.softmax, outputs[1:]), lg.softmax(outputs[0])) / len(outputs)

    def targets(self, table: Table, timeline: Timeline) -> np.ndarray:
        codes = level_codes(columns.needed(table, [self.meta["layout"]["target"]])[0], self.meta["labels"])
        return timeline.spread(np.where(codes == MISSING, np.nan, codes)[:, None])[:, 0]

    def score_steps(
        self, outputs: np.ndarray, actual: np.ndarray, series: np.ndarray, groups: np.ndarray
    ) -> Score:
        unseen = int(np.sum(actual < 0))
        remark = f"counted as wrong, with a label that training did not see: {counted(unseen, 'row')}"
        return self.score(outputs, actual.astype(int), [remark] if unseen else [])
