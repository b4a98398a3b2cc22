"""Scores a forecaster's errors, beside those of plain rules such as "the last value".

Training scores each epoch with a ``Scorer``, and ``evaluate`` a user's table. A scored step counts once for
each lead, as it is forecast from 1 to ``horizon`` steps before.

An *origin* is the step from which a forecast is made. MASE is the mean absolute error, over the series' mean
seasonal change.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.model import Meta
from loopgrad.tasks.score import Score, figure
from loopgrad.tasks.series.evidence import (
    FEW,
    describe_interval,
    effective_count,
    is_conclusive,
    is_lasting,
    rmse_interval,
)
from loopgrad.tasks.series.steps import filled, leads_of, mean_change, origins_of

CHUNK = 2**17
"""The forecast values that are scored at one time."""
MOST_KEPT = 2**22
"""The forecast values that ``Scorer.precomputed`` keeps, at most."""
RECENT_STEPS = 12
"""The steps that the rule of the recent mean covers, at least."""
SEASONAL = "the value a season earlier"

ForecastAt = Callable[[np.ndarray], np.ndarray]
"""From origins to their forecasts, (origins, horizon, 1 + quantiles): the mean, then each quantile."""
_Terms = Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]
"""From origins and their leads' actual values to named terms of a score, each (origins, horizon)."""


class Sums:
    """One term of a score, such as the squared error, added up in two ways."""

    def __init__(self, timeline: Timeline, horizon: int) -> None:
        self.series = timeline.series
        self.by_step = np.zeros(len(timeline.times))
        """For each step that was forecast."""
        self.cells = np.zeros((len(timeline.names), horizon))
        """For each series and lead."""

    def add(self, steps: np.ndarray, terms: np.ndarray) -> None:
        """Adds the terms of the steps that some rising origins forecast; both are (origins, horizon)."""
        first, last = steps.min(), steps.max()
        self.by_step[first : last + 1] += np.bincount(steps.ravel() - first, terms.ravel())
        series, starts = np.unique(self.series[steps[:, 0]], return_index=True)
        self.cells[series] += np.add.reduceat(terms, starts, dtype=float)

    @property
    def by_series(self) -> np.ndarray:
        return self.cells.sum(axis=1)

    @property
    def total(self) -> float:
        return float(self.cells.sum())


class Scorer:
    """Scores forecasts of the chosen steps of a timeline.

    Args:
        timeline: The series.
        actual: (steps,), the target.
        chosen: A mask of the steps to score.
        horizon: The leads of each forecast.
        season: The steps in a season, if there is one.
        most: If given, only this many of the origins are used, the same ones every time.
    """

    def __init__(
        self,
        timeline: Timeline,
        actual: np.ndarray,
        chosen: np.ndarray,
        horizon: int,
        season: int | None,
        most: int | None = None,
    ) -> None:
        self.timeline, self.actual, self.horizon, self.season = timeline, actual, horizon, season
        self.chosen, self.most, self.filled = chosen, most, filled(timeline, actual)
        self.wanted = chosen & ~np.isnan(actual)
        self.origins = origins_of(timeline, actual, self.wanted, horizon)
        if most is not None and len(self.origins) > most:
            self.origins = np.sort(np.random.default_rng(0).choice(self.origins, most, replace=False))

        lag = season if season and season <= timeline.age.max() else 1
        has_earlier = np.bincount(timeline.series, ~chosen & (timeline.age >= lag)) > 0
        earlier, overall = (
            mean_change(timeline, actual, part, lag) for part in (~chosen, np.ones_like(chosen))
        )
        units = np.where(has_earlier, earlier, overall)
        self.units = np.where(units > 0, units, np.nan)
        """MASE's unit: each series' mean seasonal change before the scored steps, or else among them."""

    @property
    def separate_forecasts(self) -> float:
        """How many forecasts of the whole horizon fit into the scored steps without overlapping.

        Overlapping forecasts share their errors, so this is the count by which evidence is weighed.
        """
        return min(len(self.origins), int(self.wanted.sum()) / self.horizon)

    def precomputed(self, forecast_at: ForecastAt, outputs: int) -> ForecastAt:
        """Runs a forecaster of that many outputs once for all origins, unless that takes too much memory."""
        if len(self.origins) * self.horizon * outputs > MOST_KEPT:
            return forecast_at
        forecasts = forecast_at(self.origins)
        return lambda origins: forecasts[np.searchsorted(self.origins, origins)]

    def score(
        self,
        forecast_at: ForecastAt,
        quantiles: Sequence[float],
        remarks: Sequence[str] = (),
        by: str | None = None,
    ) -> Score:
        """The RMSE of the mean, beside that of the strongest plain rule. docs/series.md lists its ``extra``.

        ``quantiles`` are the levels that ``forecast_at`` gives, and ``by`` is as for ``evaluate``.
        """
        sums, counts = self._error_sums(forecast_at, quantiles), self.counts
        value = math.sqrt(sums["squared"].total / counts.total)
        baselines = {name: math.sqrt(rule.total / counts.total) for name, rule in self._rule_sums.items()}
        strongest = self.strongest_rule
        rule = self._rule_sums[strongest]

        squares, count = (
            self._at_each_step(sums["squared"]),
            effective_count(self._at_each_step(sums["error"])),
        )
        interval = rmse_interval(squares, value, count)
        is_better = value < baselines[strongest]
        conclusive = is_conclusive(np.sqrt(squares), np.sqrt(self._at_each_step(rule)), is_better)
        if is_better:
            conclusive = conclusive and is_lasting(value, baselines[strongest], self.separate_forecasts)
        extra: Meta = {
            "horizon": self.horizon,
            "season": self.season,
            "interval": interval,
            "seasonal_baseline": baselines.get(SEASONAL),
            "baselines": baselines,
            "conclusive": conclusive,
        }
        lines, loss = [], None
        if quantiles:
            extra["mase"] = _mean(self._in_each_series(sums["absolute"]) / self.units)
            extra["coverage"] = sums["inside"].total / counts.total
            loss = self._loss(sums)
            band = f"{extra['coverage']:.0%} of the values lie from q{quantiles[0]:g} to q{quantiles[-1]:g}"
            mase = (
                "no MASE, for want of an earlier change"
                if math.isnan(extra["mase"])
                else f"MASE {extra['mase']:.4g}"
            )
            lines.append(f"{mase}; {band}" if len(quantiles) > 1 else mase)
        others = [f"{name} gives {figure(rmse)}" for name, rmse in baselines.items() if name != strongest]
        lines.append("; ".join(others))
        if count < FEW:
            lines.append(describe_interval(interval))
        if by is not None:
            extra[f"by_{by}"] = self._table(by, sums, rule)
        return Score(
            "rmse", value, baselines[strongest], len(squares), strongest, loss, extra, [*lines, *remarks]
        )

    @property
    def strongest_rule(self) -> str:
        """The name of the plain rule with the lowest RMSE, which is the baseline."""
        return min(self._rule_sums, key=lambda name: self._rule_sums[name].total)

    def baseline_at(self, origins: np.ndarray) -> np.ndarray:
        """The baseline's forecasts from those origins, (origins, horizon)."""
        return np.broadcast_to(self._rules(origins)[self.strongest_rule], (len(origins), self.horizon))

    def of_series(self, series: int, forecast_at: ForecastAt, quantiles: Sequence[float]) -> Meta | None:
        """One series' row of scores, beside the baseline of all; None if it has no step to score.

        It has origins of its own, since a sample of those of very many series might miss it.
        """
        chosen = self.chosen & (self.timeline.series == series)
        own = Scorer(self.timeline, self.actual, chosen, self.horizon, self.season, self.most)
        if not len(own.origins):
            return None
        sums, rule = own._error_sums(forecast_at, quantiles), own._rule_sums[self.strongest_rule]
        return own._table("series", sums, rule)[0]

    def loss(self, forecast_at: ForecastAt, quantiles: Sequence[float]) -> float:
        """One number for the errors of the median, the quantiles and the mean together; lower is better.

        It is the ``loss`` of ``score``, without the baselines and tests, for comparing blends cheaply.
        """
        return self._loss(self._error_sums(forecast_at, quantiles))

    def _loss(self, sums: dict[str, Sums]) -> float:
        """The errors of the median, the quantiles and the mean together, in each series' MASE unit."""
        absolute, pinball, squared = (
            self._in_each_series(sums[name]) for name in ("absolute", "pinball", "squared")
        )
        if np.isnan(self.units[self.counts.by_series > 0]).all():
            return math.sqrt(sums["squared"].total / self.counts.total)
        return _mean((absolute + 2 * pinball + np.sqrt(squared) / 2) / self.units)

    @cached_property
    def counts(self) -> Sums:
        """How many errors are scored."""
        return self._add_up(lambda origins, actual: {"count": np.ones(actual.shape)})["count"]

    def _at_each_step(self, sums: Sums) -> np.ndarray:
        """A term's mean over the leads, for each scored step."""
        scored = self.counts.by_step > 0
        return sums.by_step[scored] / self.counts.by_step[scored]

    @np.errstate(invalid="ignore")
    def _in_each_series(self, sums: Sums) -> np.ndarray:
        """A term's mean for each series; NaN for one with no scored step."""
        return sums.by_series / self.counts.by_series

    def _add_up(self, terms: _Terms) -> dict[str, Sums]:
        """Adds up the terms over the scored steps, a chunk of origins at a time."""
        sums: dict[str, Sums] = {}
        for origins in np.array_split(self.origins, 1 + len(self.origins) * self.horizon // CHUNK):
            steps, exist = leads_of(self.timeline, origins, self.horizon)
            scored = exist & self.wanted[steps]
            for name, term in terms(origins, self.actual[steps]).items():
                if name not in sums:
                    sums[name] = Sums(self.timeline, self.horizon)
                sums[name].add(steps, np.where(scored, term, 0))
        return sums

    def _error_sums(self, forecast_at: ForecastAt, quantiles: Sequence[float]) -> dict[str, Sums]:
        """The sums of the mean's errors and, if there are quantiles, of theirs."""

        def terms(origins: np.ndarray, actual: np.ndarray) -> dict[str, np.ndarray]:
            errors = actual[..., None] - forecast_at(origins)
            found = {"error": errors[..., 0], "squared": errors[..., 0] ** 2}
            if quantiles:
                found["absolute"] = np.abs(errors[..., 1 + quantiles.index(0.5)])
                found["pinball"] = np.mean(pinball(errors[..., 1:], np.array(quantiles)), axis=-1)
                found["inside"] = (errors[..., 1] >= 0) & (errors[..., -1] <= 0)
            return found

        return self._add_up(terms)

    @cached_property
    def _rule_sums(self) -> dict[str, Sums]:
        """The sums of each plain rule's squared errors."""

        def terms(origins: np.ndarray, actual: np.ndarray) -> dict[str, np.ndarray]:
            return {name: (forecast - actual) ** 2 for name, forecast in self._rules(origins).items()}

        return self._add_up(terms)

    def _rules(self, origins: np.ndarray) -> dict[str, np.ndarray]:
        """Each plain rule's forecasts, (origins, horizon or 1); the last value where it lacks history."""
        age, last = self.timeline.age[origins], self.filled[origins, None]
        rules = {"the last value": last}
        if self.season:
            back = -np.arange(1, self.horizon + 1) % self.season  # to the latest step of each lead's phase
            earlier = self.filled[np.maximum(origins[:, None] - back, 0)]
            rules[SEASONAL] = np.where((age[:, None] < back) | np.isnan(earlier), last, earlier)
        recent = max(RECENT_STEPS, self.season or 1)
        totals, counts = self._running_totals
        for name, steps in ((f"the mean of the last {recent} steps", recent), ("the mean so far", age + 1)):
            start, end = origins + 1 - np.minimum(steps, age + 1), origins + 1
            total, count = (totals[end] - totals[start])[:, None], (counts[end] - counts[start])[:, None]
            rules[name] = np.where(count > 0, total / np.maximum(count, 1), last)
        return rules

    @cached_property
    def _running_totals(self) -> tuple[np.ndarray, np.ndarray]:
        """(steps + 1,): the sum and the number of the known values before each step.

        The plain rules that forecast a mean get it for any window by one subtraction.
        """
        return np.r_[0, np.nancumsum(self.actual)], np.r_[0, np.cumsum(~np.isnan(self.actual))]

    @np.errstate(all="ignore")
    def _table(self, by: str, sums: dict[str, Sums], rule: Sums) -> list[Meta]:
        """A row of scores for each lead, or each series, that has a scored step."""
        if by not in ("lead", "series"):
            raise ValueError(f"scores can be given by lead or by series, not by {by!r}")
        axis = 0 if by == "lead" else 1
        count = self.counts.cells.sum(axis)
        columns = {
            by: range(1, self.horizon + 1) if by == "lead" else self.timeline.names,
            "count": count.astype(int).tolist(),
            "rmse": np.sqrt(sums["squared"].cells.sum(axis) / count).tolist(),
            "baseline": np.sqrt(rule.cells.sum(axis) / count).tolist(),
        }
        if "absolute" in sums:
            if by == "lead":
                columns["mase"] = [
                    _mean(lead / self.units) for lead in (sums["absolute"].cells / self.counts.cells).T
                ]
            else:
                columns["mase"] = (self._in_each_series(sums["absolute"]) / self.units).tolist()
            columns["coverage"] = (sums["inside"].cells.sum(axis) / count).tolist()
        rows = [dict(zip(columns, cells)) for cells in zip(*columns.values())]
        return [row for row in rows if row["count"]]


def pinball(errors: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """The loss whose mean is least at those quantiles. An error is the actual value less the forecast."""
    return np.maximum(levels * errors, (levels - 1) * errors)


def _mean(values: np.ndarray) -> float:
    """The mean of what is not NaN; NaN, with no warning, if that is nothing."""
    return float(np.nanmean(values)) if not np.isnan(values).all() else math.nan
