"""The forecasts in a training report, as plots and as tables."""

from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from loopgrad.show import plots
from loopgrad.show.plots import Panel, line, short
from loopgrad.tasks.pictures import COLOURS, few_ticks, html_table

CLOSE_UP = 120  # steps before a forecast


@dataclass(frozen=True)
class Forecast:
    """One series with its forecasts. Times are ``datetime64`` or numbers; a missing value is NaN."""

    name: str  # empty where there is one series
    among: int  # how many series the model has
    time_label: str
    target: str
    times: np.ndarray
    actual: np.ndarray
    validation_start: int  # an index into the times
    checked: dict[int, np.ndarray]  # lead: each time's forecast from that many steps before, or NaN
    ahead: np.ndarray  # the times after the end
    mean: np.ndarray  # at those times, as are the band's edges
    low: np.ndarray
    high: np.ndarray
    band: tuple[float, float]  # the quantiles that the edges are


@dataclass(frozen=True)
class Forecasts:
    """The report's section on the series that are shown."""

    shown: list[Forecast]

    def html(self) -> str:
        return _forecasts(self.shown)


def _forecasts(shown: list[Forecast]) -> str:
    if not shown:
        return ""
    parts = ["<h2>Forecasts</h2>"]
    if len(shown) < shown[0].among:
        parts.append(
            f"<p>Shown are {len(shown)} of the {shown[0].among:,} series. The score covers them all, "
            "and <code>loopgrad predict</code> writes the forecasts of all.</p>"
        )
    for series in shown:
        count, start = len(series.times), series.validation_start
        near = max(0, count - max(CLOSE_UP, 3 * len(series.ahead)))
        of = series.target + f" of {series.name}" * bool(series.name)
        panels = [_series(series, f"The forecast of {of}", near)]
        if start <= near:
            panels.append(
                _series(
                    series, f"The whole validation part, for {of}", max(0, start - (count - start) // 4 - 1)
                )
            )
        parts += [plots.figures(panels), _stated(series)]
    return "\n".join(parts)


def _band(series: Forecast) -> str:
    return f"{100 * (series.band[1] - series.band[0]):.3g}% band" * (series.band[1] > series.band[0])


def _series(series: Forecast, title: str, first: int) -> Panel:
    def draw(axes: Any) -> None:
        times, start = series.times[first:], series.validation_start
        line(axes, times, series.actual[first:], color=COLOURS[0], label="actual", zorder=3)
        for (lead, values), colour in zip(series.checked.items(), COLOURS[1:]):
            label = f"forecast {lead:,} step{'s' * (lead != 1)} before"
            line(axes, times, values[first:], color=colour, label=label, linewidth=1)
        line(axes, series.ahead, series.mean, color=COLOURS[3], label="forecast from the end", zorder=4)
        look = {"color": COLOURS[3], "alpha": 0.3, "label": _band(series)}
        if len(series.ahead) > 1 and _band(series):
            axes.fill_between(series.ahead, series.low, series.high, linewidth=0, **look)
        elif _band(series):
            axes.vlines(series.ahead, series.low, series.high, linewidth=6, **look)
        if first <= start < len(series.times):
            axes.axvline(series.times[start], color="0.4", linestyle="--", label="validation starts")
        axes.set(xlabel=short(series.time_label, 40), ylabel=short(series.target, 30))
        few_ticks(axes)

    return Panel(title, 3.0, draw)


def _written(times: np.ndarray) -> list[str]:
    """Dates in the coarsest unit that holds them all, or numbers in full."""
    if times.dtype.kind != "M":
        return [f"{time:.15g}" for time in times]
    unit: Any = next((u for u in ("D", "m", "s", "ms") if np.all(times.astype(f"M8[{u}]") == times)), None)
    return [time.replace("T", " ") for time in np.datetime_as_string(times, unit)]


def _stated(series: Forecast) -> str:
    """The forecast as a table, with the digits that its band leaves meaningful."""
    columns = np.stack([series.mean, series.low, series.high][: 3 if _band(series) else 1], axis=1)
    least = min(
        [x for x in series.high - series.low if x > 0] or [x for x in abs(series.mean) if x > 0] or [1]
    )
    decimals = int(np.clip(2 - np.floor(np.log10(least)), 0, 20))
    start = _written(series.times[series.validation_start :][:1])
    rows = [
        f"<td>{time}</td>"
        + "".join(f"<td>{x:,.{decimals}f}</td>" if np.isfinite(x) else "<td></td>" for x in row)
        for time, row in zip(_written(series.ahead), columns)
    ]
    table = html_table(
        "The forecast", [escape(series.time_label), "forecast", "low", "high"][: 1 + columns.shape[1]], rows
    )
    low, high = (f"{100 * quantile:g}%" for quantile in series.band)
    words = f"Low and high bound the {_band(series)}: the {low} and {high} quantiles." * bool(_band(series))
    return f'{table}<p class="note">{words}{"".join(f" Validation starts at {time}." for time in start)}</p>'
