"""The errors of forecasts, beside those of plain rules."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.score import Score
from loopgrad.tasks.series.model import filled, mean_change

CHUNK = 2**17  # forecast values at a time
FEW = 100  # independent errors; a score on fewer is given with its interval
RECENT_STEPS = 12  # that the recent mean covers, at least
SEASONAL = "the value a season earlier"


class Scorer:
    """Scores the chosen steps, each as forecast from 1 to ``horizon`` steps before.

    With ``most``, only that many of the origins are used, the same ones every time.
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
        self.filled = filled(timeline, actual)
        self.wanted = chosen & ~np.isnan(actual)
        self.origins = origins_of(timeline, actual, self.wanted, horizon)
        if most is not None and len(self.origins) > most:
            self.origins = np.sort(np.random.default_rng(0).choice(self.origins, most, replace=False))
        # MASE divides by a series' seasonal changes before the scored steps; failing that, among them.
        lag, every = season or 1, np.ones_like(chosen)
        early = np.bincount(timeline.series, ~chosen & (timeline.age >= lag)) > 0
        self.units = np.where(
            early, *(mean_change(timeline, actual, steps, lag) for steps in (~chosen, every))
        )

    def chunks(self) -> Iterator[np.ndarray]:
        yield from np.array_split(self.origins, 1 + len(self.origins) * self.horizon // CHUNK)

    def _rules(self, origins: np.ndarray) -> dict[str, np.ndarray]:
        age, last = self.timeline.age[origins], self.filled[origins, None]
        rules = {"the last value": last}
        if self.season:
            leads = np.arange(1, self.horizon + 1)
            back = self.season * -(-leads // self.season) - leads
            earlier = self.filled[np.maximum(origins[:, None] - back, 0)]
            rules[SEASONAL] = np.where((age[:, None] < back) | np.isnan(earlier), last, earlier)
        recent = max(RECENT_STEPS, self.season or 1)
        sums, counts = self._running
        for name, steps in ((f"the mean of the last {recent} steps", recent), ("the mean so far", age + 1)):
            start, end = origins + 1 - np.minimum(steps, age + 1), origins + 1
            count = (counts[end] - counts[start])[:, None]
            rules[name] = np.where(count > 0, (sums[end] - sums[start])[:, None] / np.maximum(count, 1), last)
        return rules

    @cached_property
    def _running(self) -> tuple[np.ndarray, np.ndarray]:
        return np.r_[0, np.nancumsum(self.actual)], np.r_[0, np.cumsum(~np.isnan(self.actual))]

    def _sums(self, terms: Callable[[np.ndarray, np.ndarray], dict[str, Any]]) -> dict[str, "Sums"]:
        """Adds up ``terms(origins, actual values)``, each (origins, horizon), over the scored steps."""
        sums: dict[str, Sums] = {}
        for origins in self.chunks():
            steps, scored = leads_of(self.timeline, origins, self.horizon)
            scored &= self.wanted[steps]
            for name, term in terms(origins, self.actual[steps]).items():
                sums.setdefault(name, Sums(self.timeline, self.horizon)).add(steps, np.where(scored, term, 0))
        return sums

    @cached_property
    def counts(self) -> "Sums":
        return self._sums(lambda origins, actual: {"": 1.0})[""]

    @cached_property
    def rules(self) -> dict[str, "Sums"]:
        """Each plain rule's squared errors."""
        return self._sums(lambda at, actual: {name: (x - actual) ** 2 for name, x in self._rules(at).items()})

    def score(
        self,
        forecast: Callable[[np.ndarray], np.ndarray],
        quantiles: Sequence[float],
        remarks: Sequence[str] = (),
        by: str | None = None,
    ) -> Score:
        """``forecast(origins)`` gives (origins, horizon, 1 + quantiles): the mean, then each quantile."""
        levels = np.array(quantiles)

        def terms(origins: np.ndarray, actual: np.ndarray) -> dict[str, np.ndarray]:
            errors = actual[..., None] - forecast(origins)
            found = {"error": errors[..., 0], "squared": errors[..., 0] ** 2}
            if len(levels):
                found["absolute"] = np.abs(errors[..., 1 + list(quantiles).index(0.5)])
                found["pinball"] = np.mean(pinball(errors[..., 1:], levels), axis=-1)
                found["inside"] = (errors[..., 1] >= 0) & (errors[..., -1] <= 0)
            return found

        sums, counts = self._sums(terms), self.counts
        baselines = {name: math.sqrt(rule.total / counts.total) for name, rule in self.rules.items()}
        strongest = min(baselines, key=baselines.__getitem__)
        value, scored = math.sqrt(sums["squared"].total / counts.total), counts.by_step > 0
        count = effective_count(sums["error"].by_step[scored] / counts.by_step[scored])
        interval = rmse_interval(sums["squared"].by_step[scored] / counts.by_step[scored], value, count)
        extra: dict[str, Any] = {"horizon": self.horizon, "season": self.season, "interval": interval}
        extra |= {"seasonal_baseline": baselines.get(SEASONAL), "baselines": baselines}
        lines = [
            "; ".join(f"{name} gives {rmse:.4g}" for name, rmse in baselines.items() if name != strongest)
        ]
        if count < FEW:
            lines.append(describe_interval(interval))

        loss, present = None, counts.by_series > 0
        with np.errstate(all="ignore"):
            means = {name: each.by_series / counts.by_series for name, each in sums.items()}
            units = np.where(present & (self.units > 0), self.units, np.nan)
        if len(levels):
            extra["mase"] = _mean(means["absolute"] / units)
            extra["coverage"] = sums["inside"].total / counts.total
            loss = _mean((means["absolute"] + 2 * means["pinball"] + np.sqrt(means["squared"]) / 2) / units)
            loss = loss if np.isfinite(units).any() else value
            band = f"{extra['coverage']:.0%} of the values lie from q{quantiles[0]:g} to q{quantiles[-1]:g}"
            lines.insert(0, f"MASE {extra['mase']:.4g}" + (f"; {band}" if len(levels) > 1 else ""))
        if by is not None:
            extra[f"by_{by}"] = self._table(by, sums, self.rules[strongest])
        remarks = [*lines, *remarks]
        return Score("rmse", value, baselines[strongest], int(scored.sum()), strongest, loss, extra, remarks)

    @np.errstate(all="ignore")
    def _table(self, by: str, sums: dict[str, "Sums"], rule: "Sums") -> list[dict[str, Any]]:
        if by not in ("lead", "series"):
            raise ValueError(f"scores can be given by lead or by series, not by {by!r}")
        axis = 0 if by == "lead" else 1
        count = self.counts.cells.sum(axis)
        table = {
            by: range(1, self.horizon + 1) if by == "lead" else self.timeline.names,
            "count": count.astype(int).tolist(),
            "rmse": np.sqrt(sums["squared"].cells.sum(axis) / count).tolist(),
            "baseline": np.sqrt(rule.cells.sum(axis) / count).tolist(),
        }
        if "absolute" in sums:
            errors, units = sums["absolute"], np.where(self.units > 0, self.units, np.nan)
            if by == "lead":
                table["mase"] = [_mean(lead / units) for lead in (errors.cells / self.counts.cells).T]
            else:
                table["mase"] = (errors.by_series / count / units).tolist()
            table["coverage"] = (sums["inside"].cells.sum(axis) / count).tolist()
        return [row for cells in zip(*table.values()) if (row := dict(zip(table, cells)))["count"]]


class Sums:
    """One term of a score, added up for each step, and for each series and lead."""

    def __init__(self, timeline: Timeline, horizon: int) -> None:
        self.series = timeline.series
        self.by_step, self.cells = np.zeros(len(timeline.times)), np.zeros((len(timeline.names), horizon))

    def add(self, steps: np.ndarray, terms: np.ndarray) -> None:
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


def pinball(errors: Any, levels: np.ndarray) -> Any:
    """The loss whose mean is least at those quantiles. An error is the actual value less the forecast."""
    return np.maximum(levels * errors, (levels - 1) * errors)


def leads_of(timeline: Timeline, origins: np.ndarray, horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """(origins, horizon): the steps after each origin, held at its series' end, and which of them exist."""
    steps = origins[:, None] + np.arange(1, horizon + 1)
    ends = timeline.starts[1:][timeline.series[origins], None]
    return np.minimum(steps, ends - 1), steps < ends


def origins_of(timeline: Timeline, actual: np.ndarray, wanted: np.ndarray, horizon: int) -> np.ndarray:
    """The steps that have a target by then, and a wanted step within the horizon after them."""
    before, steps = np.r_[0, np.cumsum(wanted)], np.arange(len(actual))
    ends = np.minimum(steps + horizon + 1, timeline.starts[1:][timeline.series])
    return np.flatnonzero((before[ends] > before[steps + 1]) & ~np.isnan(filled(timeline, actual)))


def effective_count(errors: np.ndarray) -> float:
    """How many independent errors these are worth, given how like its neighbour each one is."""
    likeness = max(0.0, float(errors[1:] @ errors[:-1] / (errors @ errors or 1)))
    return max(1.0, len(errors) * (1 - likeness**2) / (1 + likeness**2))


def describe_interval(interval: list[float]) -> str:
    return (
        f"with so few independent errors, the RMSE could be from {interval[0]:.4g} to {interval[1]:.4g} (95%)"
    )


def rmse_interval(squares: np.ndarray, rmse: float, count: float) -> list[float]:
    """95% for the RMSE of ``count`` independent errors, whose squares vary no less than normal errors'."""
    variation = max(2.0, float(squares.var() / squares.mean() ** 2) if squares.any() else 0.0)
    # Wilson and Hilferty's quantiles of a chi-square with that variation, over its degrees of freedom.
    ninth = min(variation / (9 * count), 0.16)
    return [rmse / (1 - ninth + z * math.sqrt(ninth)) ** 1.5 for z in (1.96, -1.96)]


def _mean(values: np.ndarray) -> float:
    return float(np.nanmean(values)) if not np.isnan(values).all() else math.nan
