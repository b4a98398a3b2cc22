"""The models of ``--horizon 0``, which give a number or a class at each step and never read the target.

Each is an ensemble: the mean of several recurrent nets, its *members*. A member reads each column's level
and change, the calendar, and a learned vector for the series, its *identity*.
"""

import dataclasses
from abc import abstractmethod

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.graph.types import Array
from loopgrad.pytree import PyTree
from loopgrad.readers import Table, columns
from loopgrad.readers.arguments import option
from loopgrad.readers.features import feature_matrix
from loopgrad.readers.levels import MISSING, level_codes
from loopgrad.readers.source import Source
from loopgrad.readers.table import counted, listed
from loopgrad.readers.times.timeline import Timeline
from loopgrad.show.language import translate
from loopgrad.tasks import ragged
from loopgrad.tasks.model import Data, FlowCase, Meta, Weights
from loopgrad.tasks.score import Score
from loopgrad.tasks.series.evidence import (
    FEW,
    describe_interval,
    effective_count,
    is_conclusive,
    rmse_interval,
)
from loopgrad.tasks.series.model import Columns, SeriesModel
from loopgrad.tasks.targets.classes import Classifier
from loopgrad.tasks.targets.predictor import Predictor
from loopgrad.tasks.targets.regression import Regressor, rmse_score

LIMIT = 20.0
"""In standard deviations, where inputs are clipped. It is wide, as rare events such as storms matter most."""
IDENTITY = 8
"""The size of a series' identity."""


class Stepwise(SeriesModel, Predictor):
    """The mean of ``meta["members"]`` nets.

    The first member's layers are at the top of ``weights``, and the others are in ``weights["others"]``.
    Whatever is stored for each series has one more row, at the index ``len(meta["groups"])``. That row is the
    average series, and serves any series that is new to the model.
    """

    @property
    def description(self) -> str:
        return f"the mean of {self.meta['members']} recurrent nets"

    @abstractmethod
    def combine(self, outputs: list[Array], group: Array) -> Array:
        """From the members' outputs (..., n) to probabilities, or to values in the table's units."""

    @abstractmethod
    def targets(self, table: Table, timeline: Timeline) -> np.ndarray:
        """(steps,): each step's value or class index; NaN where it is missing."""

    @abstractmethod
    def score_steps(
        self, outputs: np.ndarray, actual: np.ndarray, series: np.ndarray, groups: np.ndarray
    ) -> Score:
        """The score of some steps, given each one's ``series`` in the table and its group in the model."""

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        """New random layers for every member: a recurrent one, a head, and identities if there are groups."""
        width = 2 * self.constant("center").shape[1] + self.meta["waves"]
        outputs = len(self.meta["labels"]) if "labels" in self.meta else 1

        def member() -> Weights:
            net: Weights = {"head": nn.Linear(self.settings.hidden + width, outputs, rng=rng)}
            if not self.meta["group"]:
                return net | {"rnn": self.settings.recurrent(width, rng)}
            identity = rng.normal(0, 0.3, (len(self.meta["groups"]) + 1, IDENTITY)).astype(np.float32)
            return net | {"identity": identity, "rnn": self.settings.recurrent(width + IDENTITY, rng)}

        return member() | {"others": [member() for _ in range(self.meta["members"] - 1)]}

    def initial_state(self, batch_size: int) -> PyTree:
        """The state before any step: the memory of ``follow``, and each member's state."""
        memory = tuple(np.zeros((batch_size, self.constant("center").shape[1]), np.float32) for _ in range(2))
        return memory, [net["rnn"].initial_state(batch_size) for net in members(self.weights)]

    def follow(
        self, scaled: Array, memory: PyTree = None, lengths: Array | None = None
    ) -> tuple[PyTree, Array]:
        """From standard scores (T, B, inputs) to the next memory and the features that the members read.

        The features are each column's level and change, and the calendar. The memory holds each column's
        latest value, which stands in for a missing one, and whether the column has been known yet.
        """
        gain = self.constant("change_gain")
        measured = len(gain)

        def step(memory: PyTree, x: Array) -> tuple[PyTree, Array]:
            (latest, seen), missing = memory, np.isnan(x[:, :measured])
            level = np.where(missing, latest, x[:, :measured])
            parts = [level, (level - latest) * seen * gain]
            if self.meta["waves"]:
                parts.append(x[:, measured:])
            features = np.clip(np.concatenate(parts, axis=1), -LIMIT, LIMIT)
            return (level, np.maximum(seen, (~missing).astype(np.float32))), features

        zeros = np.zeros((scaled.shape[1], measured), np.float32)
        return lg.scan(step, (zeros, zeros) if memory is None else memory, scaled, lengths=lengths)

    def run_member(
        self,
        net: Weights,
        features: Array,
        group: Array,
        state: PyTree = None,
        lengths: Array | None = None,
        keep: Array | int = 1,
    ) -> tuple[Array, PyTree]:
        """One member's outputs (T, B, n) and next state. ``group`` is (T, B), and ``keep`` a dropout mask."""
        inputs = features
        if "identity" in net:
            inputs = np.concatenate([features, lg.take(net["identity"], group)], axis=2)
        ys, state = net["rnn"](inputs, state, lengths)
        outputs = net["head"](np.concatenate([ys * keep, features], axis=2))
        if "floor" in self.meta:  # A target that is never negative bends towards 0, as a river's flow does.
            outputs = outputs + lg.softplus(lg.take(self.constant("floor"), group)[..., None] - outputs)
        return outputs, state

    def _scaled(self, inputs: Array, center: Array, scale: Array) -> Array:
        """The columns as standard scores, then the calendar's waves, without the group's index."""
        measured = center.shape[-1]
        scaled = (inputs[..., :measured] - center) / scale
        waves = inputs[..., measured : measured + self.meta["waves"]]
        return np.concatenate([scaled, waves], axis=-1) if self.meta["waves"] else scaled

    def forward(
        self, weights: Weights, inputs: Array, state: PyTree = None, lengths: Array | None = None
    ) -> tuple[Array, PyTree]:
        """Gives (T, B, 1) in the table's units, or (T, B, classes) probabilities, and the next state."""
        group = (
            inputs[..., -1].astype(np.int64) if self.meta["group"] else np.zeros(inputs.shape[:2], np.int64)
        )
        memory, states = (None, [None] * self.meta["members"]) if state is None else state
        center, scale = lg.take(self.constant("center"), group), lg.take(self.constant("scale"), group)
        memory, features = self.follow(self._scaled(inputs, center, scale), memory, lengths)
        outputs, next_states = [], []
        for net, own_state in zip(members(weights), states):
            output, next_state = self.run_member(net, features, group, own_state, lengths)
            outputs.append(output)
            next_states.append(next_state)
        return self.combine(outputs, group), (memory, next_states)

    def logits(self, weights: Weights, inputs: Array, ys: Array, lengths: Array | None) -> Array:
        """Not supported: ``Predictor`` asks for it, but an ensemble runs only whole, through ``forward``."""
        raise NotImplementedError("a series model runs only as a whole, through forward")

    # Tables. Unlike ``forward``, these scale in float64.

    def groups(self, timeline: Timeline) -> np.ndarray:
        """(steps,): each step's index into what the model stores for each series."""
        index = self.group_indices(timeline)
        return np.where(index < 0, len(self.meta["groups"]), index)[timeline.series]

    def features(self, timeline: Timeline, inputs: np.ndarray) -> np.ndarray:
        """(steps, n): what the members read at each step of a table: levels, changes and the calendar.

        They depend on no weights, so training computes them once and cuts its windows from them.
        """
        groups = self.groups(timeline)
        center, scale = np.array(self.meta["center"])[groups], np.array(self.meta["scale"])[groups]
        scaled = self._scaled(inputs, center, scale).astype(np.float32)
        return ragged.along(timeline.spans, scaled, lambda xs, lengths: [self.follow(xs, None, lengths)[1]])[
            0
        ]

    def outputs(
        self, weights: Weights, features: np.ndarray, groups: np.ndarray, spans: list[slice]
    ) -> np.ndarray:
        """(steps, n): the ensemble's values or probabilities, from ``features`` that are already computed.

        Only the steps in ``spans`` are run, each span from a blank state, so that validation can skip the
        rest.
        """

        def run(xs: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
            group = xs[..., -1].astype(np.int64)
            return [self.run_member(net, xs[..., :-1], group, None, lengths)[0] for net in members(weights)]

        joined = np.concatenate([features, groups[:, None]], axis=1, dtype=np.float32)
        return self.combine([output.astype(float) for output in ragged.along(spans, joined, run)], groups)

    def _run(self, data: Data | Source) -> tuple[Table, Timeline, np.ndarray]:
        """Reads a table, and gives it with its timeline and each step's outputs."""
        table, timeline, inputs = self.read(data)
        new = [name for name, index in zip(timeline.names, self.group_indices(timeline)) if index < 0]
        if new:
            table.note(f"new to the model, so taken as an average series: {listed(new)}")
        features = self.features(timeline, inputs)
        return table, timeline, self.outputs(self.weights, features, self.groups(timeline), timeline.spans)

    def as_results(self, outputs: np.ndarray) -> np.ndarray:
        """Shapes outputs (steps, n) for the user: probabilities stay, and a regressor drops the last axis."""
        return outputs

    def results(self, data: Data) -> np.ndarray:
        """Each row's value or probabilities, in the table's order; NaN without a time or a group."""
        table, timeline, outputs = self._run(data)
        by_row = np.full((len(table), outputs.shape[1]), np.nan)
        by_row[timeline.rows[timeline.rows >= 0]] = outputs[timeline.rows >= 0]
        return self.as_results(by_row)

    def predicted_columns(self, data: Data | Source, typed: bool) -> tuple[Columns, list[str]]:
        """The table that ``predict`` writes, in the input's order of rows; and notes for the user.

        If ``typed``, times are dates or numbers; otherwise they are text, spelled as the input spelled them.
        """
        table, timeline, outputs = self._run(data)
        steps = np.flatnonzero(timeline.rows >= 0)
        steps = steps[np.argsort(timeline.rows[steps])]
        used = [feature["name"] for feature in self.meta["features"]]
        ids = columns.id_columns(table, self.meta["layout"], used)
        keys: Columns = {name: [cells[row] for row in timeline.rows[steps]] for name, cells in ids.items()}
        keys |= timeline.written(timeline.series[steps], timeline.times[steps], typed, steps)
        return self.prediction_columns(self.as_results(outputs[steps]), keys), table.notes

    def _evaluate(self, data: Data | Source, last: int | None, by: str | None) -> Score:
        """Scores each series' ``last`` rows, or all, for ``evaluate``; ``by="series"`` adds a table."""
        if by not in (None, "series"):
            raise ValueError(f"a model of {option('horizon', 0)} can be scored by series, but not by {by}")
        table, timeline, outputs = self._run(data)
        actual, groups = self.targets(table, timeline), self.groups(timeline)
        chosen = self.last_rows(timeline, actual, last) & ~np.isnan(actual)
        if not chosen.any():
            raise ValueError(f"{table.origin} has no row with a target to score")

        def score_of(steps: np.ndarray) -> Score:
            return self.score_steps(outputs[steps], actual[steps], timeline.series[steps], groups[steps])

        score = score_of(np.flatnonzero(chosen))
        score.extra["seen_in_training"] = self.note_overlap(table, timeline, actual, chosen)
        if by is not None:
            score.extra["by_series"] = [
                _table_row(name, score_of(span.start + np.flatnonzero(chosen[span])))
                for name, span in zip(timeline.names, timeline.spans)
                if chosen[span].any()
            ]
        return dataclasses.replace(score, remarks=[*score.remarks, *table.notes])

    def flow_at_end(self, timeline: Timeline, inputs: np.ndarray) -> FlowCase:
        """What ``loopgrad flow`` differentiates: the first member's last output on the longest series.

        For a classifier, that is the logit of the likeliest class.
        """
        longest = int(np.diff(timeline.starts).argmax())
        steps = np.arange(len(inputs))[timeline.spans[longest]][-2 * self.settings.window :]
        group = self.groups(timeline)[steps, None]
        first = {name: layer for name, layer in self.weights.items() if name != "others"}
        features = self.features(timeline, inputs)[steps, None]
        likeliest = int(self.run_member(first, features, group)[0][-1].argmax())

        def output(net: Weights, features: Array) -> Array:
            return self.run_member(net, features, group)[0][-1, 0, likeliest]

        labels = [timeline.clock.label(time) for time in timeline.times[steps]]
        end = f"{labels[-1]} {timeline.names[longest]}".strip()
        description = translate("the first net's prediction at {end}", end=end)
        return FlowCase(output, (first, features), labels, description)


def members(weights: Weights) -> list[Weights]:
    """Each member's layers."""
    return [weights, *weights["others"]]


def _table_row(series: str, score: Score) -> Meta:
    """One series' row in the table of ``--by series``."""
    row = {"series": series, "count": score.count, score.metric: score.value, "baseline": score.baseline}
    if "nse" in score.extra:
        row["nse"] = score.extra["nse"]
    return row


class StepRegressor(Stepwise, Regressor):
    """Predicts a number at each step of a series, from the other columns up to that step.

    Examples:
        >>> from loopgrad.tasks.series import train_series
        >>> rain = np.random.default_rng(0).exponential(size=40)
        >>> table = {"rain": rain, "flow": rain + np.roll(rain, 1)}
        >>> model = train_series(table, horizon=0, hidden=4, epochs=1).model
        >>> model.predict({"rain": rain}).shape
        (40,)
    """

    variant = "number at each step"

    def combine(self, outputs: list[Array], group: Array) -> Array:
        """The members' mean in the table's units, clipped at 0 for a series that was never negative."""
        mean = sum(outputs[1:], outputs[0]) / len(outputs)
        center, scale, negative = (
            lg.take(np.array(self.meta[name], mean.dtype), group)[..., None]
            for name in ("target_center", "target_scale", "negative")
        )
        values = center + scale * mean
        return np.where(negative > 0, values, np.maximum(values, 0))

    def targets(self, table: Table, timeline: Timeline) -> np.ndarray:
        """(steps,): the target column's number at each step of the timeline; NaN where it is missing."""
        return timeline.spread(feature_matrix(table, [self.meta["target"]]))[:, 0]

    def score_steps(
        self, outputs: np.ndarray, actual: np.ndarray, series: np.ndarray, groups: np.ndarray
    ) -> Score:
        """The RMSE of some steps beside that of the training mean, with the Nash-Sutcliffe efficiency (NSE).

        ``series`` is each step's series in the table, and ``groups`` its index in the model. The ``loss``,
        which picks the best epoch, counts each series' errors in its own spread.
        """
        errors, training_mean = outputs[:, 0] - actual, np.array(self.meta["target_mean"])[groups]
        score = rmse_score(outputs[:, 0], actual, training_mean)
        nse, count = _nash_sutcliffe(errors, actual, series), effective_count(errors)
        interval = rmse_interval(errors**2, score.value, count)
        series_count = len(np.unique(series))
        remarks = [
            f"NSE {nse:.4g}" + (f", the mean over {series_count:,} series" if series_count > 1 else "")
        ]
        if count < FEW:
            remarks.append(describe_interval(interval))
        loss = float(np.mean((errors / np.array(self.meta["target_spread"])[groups]) ** 2))
        conclusive = is_conclusive(
            np.abs(errors), np.abs(training_mean - actual), score.value < score.baseline
        )
        extra = {
            "horizon": 0,
            "nse": nse,
            "interval": interval,
            "effective_count": count,
            "conclusive": conclusive,
        }
        return dataclasses.replace(score, loss=loss, extra=score.extra | extra, remarks=remarks)

    def as_results(self, outputs: np.ndarray) -> np.ndarray:
        """One number for each step: the outputs (steps, 1) without their last axis."""
        return outputs[:, 0]


def _nash_sutcliffe(errors: np.ndarray, actual: np.ndarray, series: np.ndarray) -> float:
    """NSE: 1 less the squared error over the actual values' variance, averaged over the series that vary."""
    series = np.unique(series, return_inverse=True)[1]
    means = np.bincount(series, actual) / np.bincount(series)
    squared_errors, variation = (
        np.bincount(series, errors**2),
        np.bincount(series, (actual - means[series]) ** 2),
    )
    varies = variation > 1e-24 * np.bincount(series, actual**2)
    return float(np.mean(1 - squared_errors[varies] / variation[varies])) if varies.any() else np.nan


class StepClassifier(Stepwise, Classifier):
    """Predicts a class at each step of a series, from the other columns up to that step.

    Examples:
        >>> from loopgrad.tasks.series import train_series
        >>> light = np.random.default_rng(0).uniform(size=40)
        >>> table = {"light": light, "room": np.where(light > 0.5, "in use", "empty")}
        >>> model = train_series(table, horizon=0, hidden=4, epochs=1).model
        >>> model.predict(table).shape, model.probabilities(table).shape
        ((40,), (40, 2))
    """

    variant = "class at each step"

    def combine(self, outputs: list[Array], group: Array) -> Array:
        """The ensemble's class probabilities: the mean of each member's softmax."""
        probabilities = [lg.softmax(output) for output in outputs]
        return sum(probabilities[1:], probabilities[0]) / len(outputs)

    def targets(self, table: Table, timeline: Timeline) -> np.ndarray:
        """(steps,): each step's class index; NaN where missing, and negative for a label new to the model."""
        codes = level_codes(columns.needed(table, [self.meta["layout"]["target"]])[0], self.meta["labels"])
        return timeline.spread(np.where(codes == MISSING, np.nan, codes)[:, None])[:, 0]

    def score_steps(
        self, outputs: np.ndarray, actual: np.ndarray, series: np.ndarray, groups: np.ndarray
    ) -> Score:
        """The accuracy at some steps, and whether it differs from the commonest class's beyond chance."""
        unseen = int(np.sum(actual < 0))
        remark = f"counted as wrong, with a label that training did not see: {counted(unseen, 'row')}"
        score = self.score(outputs, actual.astype(int), [remark] if unseen else [])
        wrong, baseline_wrong = outputs.argmax(axis=1) != actual, self.meta["commonest"] != actual
        conclusive = is_conclusive(
            wrong.astype(float), baseline_wrong.astype(float), score.value > score.baseline
        )
        return dataclasses.replace(score, extra=score.extra | {"conclusive": conclusive})
