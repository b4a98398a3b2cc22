"""The forecasts in a training report, as plots and as tables.

A task calls ``picture_forecasts``, and ``tasks.report`` puts each result's ``html()`` into the page.
"""

from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from loopgrad.readers.times.date_math import as_dates
from loopgrad.show import plots
from loopgrad.show.plots import Panel, line, short
from loopgrad.tasks.model import Meta
from loopgrad.tasks.pictures import BASELINE_STYLE, COLOURS, Picture, few_ticks, html_table
from loopgrad.tasks.score import figure
from loopgrad.tasks.series.forecast.base import Forecasting
from loopgrad.tasks.series.forecast.scores import ForecastAt, Scorer
from loopgrad.tasks.series.steps import last_known

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PICTURED = 6
"""The series that a report shows, at most."""
CLOSE_UP = 120
"""The validation steps that a close-up has before the forecast, at least."""
CONTEXT = 1 / 3
"""The training steps that a plot starts with, for each later step. They take a quarter of its width."""
CHECKED_STEPS = 500
"""The latest steps whose validation forecasts are drawn, at least."""


@dataclass(frozen=True)
class Forecast:
    """One series with its forecasts. Times are ``datetime64`` or numbers, and a missing value is NaN."""

    name: str
    """Empty where the model has one series."""
    time_label: str
    target: str
    times: np.ndarray
    actual: np.ndarray
    validation_start: int
    """An index into ``times``."""
    checked: dict[int, np.ndarray]
    """For some leads, each time's forecast from that many steps before; NaN outside the validation part."""
    baseline: np.ndarray | None
    """The same as the longest lead of ``checked``, by the baseline."""
    score: Meta | None
    """This series' own row of scores, if it has a validation part."""
    ahead: np.ndarray
    """The times after the end, at which ``mean``, ``low`` and ``high`` are forecast."""
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    band: tuple[float, float]
    """The levels of the quantiles ``low`` and ``high``."""

    @property
    def band_name(self) -> str:
        """Such as "80% band"; empty if the model has only a median."""
        low, high = self.band
        return f"{100 * (high - low):.3g}% band" if high > low else ""

    def html(self) -> str:
        """The series' own score, a plot of its forecast, and a table of that.

        A long validation part gets two plots: a close-up of its end, and the whole of it.
        """
        count, start = len(self.times), self.validation_start
        subject = f"{self.target} of {self.name}" if self.name else self.target
        close_up = max(0, count - max(CLOSE_UP, 3 * len(self.ahead)))
        first = max(0, start - max(1, int(CONTEXT * (count - start + len(self.ahead)))))
        if start == count:  # With nothing to check, the history is all that there is to see.
            first = close_up
        panels = [_plot(self, f"The forecast of {subject}", close_up if start < close_up else first)]
        if start < close_up:
            panels.append(_plot(self, f"The whole validation part, for {subject}", first))
        heading = f"<h3>{escape(self.name)}</h3>" if self.name else ""
        return f"{heading}{_own_score(self)}{plots.figures(panels)}{_table(self)}"


@dataclass(frozen=True)
class _Introduction:
    """The start of the report's section on forecasts. ``baseline`` is empty if nothing was scored."""

    shown: int
    series_count: int
    baseline: str

    def html(self) -> str:
        words = "Each plot ends with the forecast from the last known value, and with its band."
        if self.baseline:
            words += (
                " Before that, it compares the validation part with the forecasts that were made for it, by "
                f"the model and by the baseline ({escape(self.baseline)})."
            )
        if self.shown < self.series_count:
            words += (
                f" Shown are {self.shown} of the {self.series_count:,} series. The score above covers them "
                "all, and <code>loopgrad predict</code> writes the forecasts of all."
            )
        return f"<h2>Forecasts</h2><p>{words}</p>"


def picture_forecasts(
    model: Forecasting, inputs: np.ndarray, scorer: Scorer, validated: ForecastAt
) -> list[Picture]:
    """Gathers what the report shows of the first few series, preferring those that validate.

    Args:
        model: The final model, which forecasts from each series' end.
        inputs: (steps, columns + waves), whose first column is the target.
        scorer: That of the reported score, with the series and the steps that were scored.
        validated: The forecasts that were scored.
    """
    timeline, validation = scorer.timeline, scorer.chosen
    actual, horizon = inputs[:, 0], model.meta["horizon"]
    ends, final = last_known(timeline, actual), model.forecasting(timeline, inputs, np.ones_like(validation))
    as_axis = as_dates if timeline.clock.spelling else np.asarray
    validating = np.unique(timeline.series[validation & ~np.isnan(actual)])
    shown = []
    for series in (validating if len(validating) else np.flatnonzero(ends >= 0))[:PICTURED]:
        steps = np.arange(timeline.starts[series], ends[series] + 1)
        origins = steps[-(max(CHECKED_STEPS, 3 * horizon) + horizon + 1) :]
        means = validated(origins)[..., 0]
        checked = {lead: _made_before(means, lead, validation[steps]) for lead in sorted({1, horizon})}
        checked = {lead: made for lead, made in checked.items() if not np.isnan(made).all()}
        score, baseline = scorer.of_series(series, validated, model.quantiles), None
        if checked and score:
            baseline = _made_before(scorer.baseline_at(origins), max(checked), validation[steps])
        ahead = final(steps[-1:])[0]
        forecast = Forecast(
            name=timeline.names[series],
            time_label=", ".join(timeline.clock.roles.values()) or "row",
            target=model.meta["layout"]["target"],
            times=as_axis(timeline.times[steps]),
            actual=actual[steps],
            validation_start=int(np.sum(~validation[steps])),
            checked=checked,
            baseline=baseline,
            score=score,
            ahead=as_axis(timeline.after(np.full(horizon, steps[-1]), np.arange(1, horizon + 1))),
            mean=ahead[:, 0],
            low=ahead[:, 1],
            high=ahead[:, -1],
            band=(model.quantiles[0], model.quantiles[-1]),
        )
        shown.append(forecast)
    rule = scorer.strongest_rule if len(scorer.origins) else ""
    return [_Introduction(len(shown), len(timeline.names), rule), *shown]


def _made_before(forecasts: np.ndarray, lead: int, is_scored: np.ndarray) -> np.ndarray:
    """For each step of a series, its forecast from ``lead`` steps before; NaN unless it ``is_scored``.

    ``forecasts`` (origins, horizon) are from the series' last steps.
    """
    padded = np.r_[np.full(len(is_scored) + lead, np.nan), forecasts[:, lead - 1]]
    return np.where(is_scored, padded[:-lead][-len(is_scored) :], np.nan)


def _own_score(series: Forecast) -> str:
    """A paragraph with the scores of one series among several. A lone series' are at the top of the page."""
    row = series.score
    if not series.name:
        return ""
    if row is None:
        return "<p>This series is too short to have a score of its own.</p>"
    words = f"This series has RMSE <b>{figure(row['rmse'])}</b>, and its baseline {figure(row['baseline'])}."
    if np.isfinite(row["mase"]):
        words += f" Its MASE is {figure(row['mase'])}."
    if series.band_name:
        words += f" The {series.band_name} held {row['coverage']:.0%} of its values."
    return f'<p class="score">{words}</p>'


def _before(lead: int) -> str:
    return "1 step before" if lead == 1 else f"{lead:,} steps before"


def _plot(series: Forecast, title: str, first: int) -> Panel:
    """The series from the index ``first`` on, with its validation forecasts and the forecast from its end."""

    def draw(axes: "Axes") -> None:
        times, start = series.times[first:], series.validation_start
        line(axes, times, series.actual[first:], color=COLOURS[0], label="actual", zorder=3)
        for (lead, values), colour in zip(series.checked.items(), COLOURS[1:]):
            line(axes, times, values[first:], color=colour, label=f"forecast {_before(lead)}", linewidth=1)
        if series.baseline is not None:
            label, style = f"baseline {_before(max(series.checked))}", BASELINE_STYLE
            line(axes, times, series.baseline[first:], label=label, **style)
        line(axes, series.ahead, series.mean, color=COLOURS[3], label="forecast from the end", zorder=4)
        if series.band_name:
            draw_band, width = (axes.fill_between, 0) if len(series.ahead) > 1 else (axes.vlines, 6)
            draw_band(
                series.ahead,
                series.low,
                series.high,
                linewidth=width,
                color=COLOURS[3],
                alpha=0.3,
                label=series.band_name,
            )
        if first <= start < len(series.times):
            axes.axvline(series.times[start], color="0.4", linestyle=":", label="validation starts")
        axes.set(xlabel=short(series.time_label, 40), ylabel=short(series.target, 30))
        few_ticks(axes)

    return Panel(title, 3.0, draw)


def _table(series: Forecast) -> str:
    """The forecast as a table and a note, with the digits that its band leaves meaningful."""
    columns = {"forecast": series.mean}
    note = ""
    if series.band_name:
        columns |= {"low": series.low, "high": series.high}
        low, high = (f"{100 * level:g}%" for level in series.band)
        note = f"Low and high bound the {series.band_name}: the {low} and {high} quantiles."
    if series.validation_start < len(series.times):
        note += f" Validation starts at {_written(series.times[[series.validation_start]])[0]}."

    widths, sizes = series.high - series.low, np.abs(series.mean)
    least = min(widths[widths > 0], default=min(sizes[sizes > 0], default=1))
    decimals = int(np.clip(2 - np.floor(np.log10(least)), 0, 20))
    rows = []
    for time, *values in zip(_written(series.ahead), *columns.values()):
        cells = [time, *(f"{value:,.{decimals}f}" if np.isfinite(value) else "" for value in values)]
        rows.append("".join(f"<td>{cell}</td>" for cell in cells))
    table = html_table("The forecast", [escape(series.time_label), *columns], rows)
    return f'{table}<p class="note">{note}</p>'


def _written(times: np.ndarray) -> list[str]:
    """Dates in the coarsest unit that holds them all, or numbers in full."""
    if times.dtype.kind != "M":
        return [f"{time:.15g}" for time in times]
    for unit in ("D", "m", "s", "ms"):
        coarse = times.astype(f"M8[{unit}]")
        if np.all(coarse == times):
            times = coarse
            break
    return [time.replace("T", " ") for time in np.datetime_as_string(times)]
