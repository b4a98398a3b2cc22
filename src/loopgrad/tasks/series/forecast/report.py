"""The forecasts in a training report, as plots and as tables.

A task calls ``picture_forecasts``, and ``tasks.report`` puts the result's ``html()`` into the page.
"""

from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from loopgrad.readers.times.date_math import as_dates
from loopgrad.readers.times.timeline import Timeline
from loopgrad.show import plots
from loopgrad.show.plots import Panel, line, short
from loopgrad.tasks.pictures import COLOURS, few_ticks, html_table
from loopgrad.tasks.series.forecast.base import Forecasting
from loopgrad.tasks.series.forecast.scores import ForecastAt
from loopgrad.tasks.series.steps import last_known

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PICTURED = 6
"""The series that a report shows, at most."""
CLOSE_UP = 120
"""The steps that are drawn before a forecast, at least."""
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


@dataclass(frozen=True)
class Forecasts:
    """The report's section on forecasts."""

    shown: list[Forecast]
    series_count: int
    """Of all series, shown or not."""

    def html(self) -> str:
        """The section as HTML: for each series, a close-up of its forecast, and a table of it.

        A second plot shows the whole validation part, if that does not fit into the close-up.
        """
        parts = ["<h2>Forecasts</h2>"]
        if len(self.shown) < self.series_count:
            parts.append(
                f"<p>Shown are {len(self.shown)} of the {self.series_count:,} series. The score covers them "
                "all, and <code>loopgrad predict</code> writes the forecasts of all.</p>"
            )
        for series in self.shown:
            count, start = len(series.times), series.validation_start
            close_up_start = max(0, count - max(CLOSE_UP, 3 * len(series.ahead)))
            subject = f"{series.target} of {series.name}" if series.name else series.target
            panels = [_plot(series, f"The forecast of {subject}", close_up_start)]
            if start <= close_up_start:
                first = max(0, start - (count - start) // 4 - 1)
                panels.append(_plot(series, f"The whole validation part, for {subject}", first))
            parts += [plots.figures(panels), _table(series)]
        return "\n".join(parts)


def picture_forecasts(
    model: Forecasting, timeline: Timeline, inputs: np.ndarray, validation: np.ndarray, validated: ForecastAt
) -> Forecasts:
    """Gathers what the report shows of the first few series, preferring those that validate.

    Args:
        model: The final model, which forecasts from each series' end.
        timeline: The series.
        inputs: (steps, columns + waves), whose first column is the target.
        validation: A mask of the steps that were scored.
        validated: The forecasts that were scored.
    """
    actual, horizon = inputs[:, 0], model.meta["horizon"]
    ends, final = last_known(timeline, actual), model.forecasting(timeline, inputs, np.ones_like(validation))
    as_axis = as_dates if timeline.clock.spelling else np.asarray
    validating = np.unique(timeline.series[validation & ~np.isnan(actual)])
    shown = []
    for series in (validating if len(validating) else np.flatnonzero(ends >= 0))[:PICTURED]:
        steps = np.arange(timeline.starts[series], ends[series] + 1)
        origins = steps[-(max(CHECKED_STEPS, 3 * horizon) + horizon + 1) :]
        means, checked = validated(origins)[..., 0], {}
        for lead in sorted({1, horizon}):
            padded = np.r_[np.full(len(steps) + lead, np.nan), means[:, lead - 1]]
            made = np.where(validation[steps], padded[:-lead][-len(steps) :], np.nan)
            if not np.isnan(made).all():
                checked[lead] = made
        ahead = final(steps[-1:])[0]
        forecast = Forecast(
            name=timeline.names[series],
            time_label=", ".join(timeline.clock.roles.values()) or "row",
            target=model.meta["layout"]["target"],
            times=as_axis(timeline.times[steps]),
            actual=actual[steps],
            validation_start=int(np.sum(~validation[steps])),
            checked=checked,
            ahead=as_axis(timeline.after(np.full(horizon, steps[-1]), np.arange(1, horizon + 1))),
            mean=ahead[:, 0],
            low=ahead[:, 1],
            high=ahead[:, -1],
            band=(model.quantiles[0], model.quantiles[-1]),
        )
        shown.append(forecast)
    return Forecasts(shown, len(timeline.names))


def _plot(series: Forecast, title: str, first: int) -> Panel:
    """The series from the index ``first`` on, with its validation forecasts and the forecast from its end."""

    def draw(axes: "Axes") -> None:
        times, start = series.times[first:], series.validation_start
        line(axes, times, series.actual[first:], color=COLOURS[0], label="actual", zorder=3)
        for (lead, values), colour in zip(series.checked.items(), COLOURS[1:]):
            label = "forecast 1 step before" if lead == 1 else f"forecast {lead:,} steps before"
            line(axes, times, values[first:], color=colour, label=label, linewidth=1)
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
            axes.axvline(series.times[start], color="0.4", linestyle="--", label="validation starts")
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
