"""One self-contained page on a training run: its score, its pictures, and how its gradient flows."""

from html import escape
from pathlib import Path
from typing import Any

import numpy as np

import loopgrad as lg
from loopgrad.show import plots
from loopgrad.show.flow import page
from loopgrad.show.plots import Panel, line, short
from loopgrad.storage import write_atomically
from loopgrad.tasks.model import FlowCase
from loopgrad.tasks.pictures import Confusion, Curves, Forecast
from loopgrad.tasks.run import Run
from loopgrad.tasks.task import Score, Task

MOST_CLASSES = 24
CLOSE_UP = 120  # steps before a forecast
SLIGHT = 0.02  # of a baseline's error: a smaller gain may well be chance
_MEASURES = {"nats_per_char": "nats per character", "rmse": "RMSE", "esr": "error to signal"}
_COLOURS = ["#222222", "#0072b2", "#e69f00", "#009e73"]


def write_report(path: str | Path, run: Run, task: Task) -> None:
    """Shows what the task has of ``pictures(weights)`` and ``flow_example(model)``."""
    title = f"loopgrad: {run.model.kind} model" + (f" {run.path.name}" if run.path else "")
    pictures = task.pictures(run.model.weights) if hasattr(task, "pictures") else []
    if hasattr(task, "pictures_of"):  # a task with a last fit also shows the weights from before it
        pictures = task.pictures_of(run.model, run.validated)
    parts = [
        _verdict(run.score),
        _score(run.score),
        _forecasts([x for x in pictures if isinstance(x, Forecast)]),
    ]
    parts += [_confusion(x) for x in pictures if isinstance(x, Confusion)]
    parts += [plots.figures([_curves(x)]) for x in pictures if isinstance(x, Curves)]
    parts += ["<h2>Learning curve</h2>", plots.figures(_learning_curves(run))]
    if hasattr(task, "flow_example"):
        parts.append(_flow(task.flow_example(run.model)))
    parts += ["<h2>How the data were read</h2>", _list(task.notes), "<h2>Settings</h2>", _settings(run)]
    write_atomically(path, plots.document(title, "\n".join(parts)))


def _verdict(score: Score) -> str:
    """One sentence on whether the model is worth using, beside the strongest plain rule."""
    mine, rule = (1 - x if score.metric == "accuracy" else x for x in (score.value, score.baseline))
    name, error = escape(score.baseline_name), "error rate" if score.metric == "accuracy" else "error"
    if not score.beats_baseline:
        times = f"{mine / rule:,.1f} times" if rule > 0 and mine > 1.05 * rule else "no lower than"
        return f'<p class="warning">This model is not worth using: its {error} is {times} that of {name}.</p>'
    gain = 1 - mine / rule
    lower = f"its {error} is {min(100 * gain, 99.9) if mine else 100:.3g}% lower than that of {name}."
    if gain < SLIGHT:
        return f'<p class="warning">This model is hardly worth using: {lower}</p>'
    return f'<p class="lead"><b>This model is worth using:</b> {lower}</p>'


def _score(score: Score) -> str:
    return (
        f"<p>Validation {_MEASURES.get(score.metric, score.metric)} <b>{score.value:#.4g}</b> "
        f"on {score.count:,} items; {escape(score.baseline_name)} gives <b>{score.baseline:#.4g}</b>.</p>"
    ) + _list([*score.remarks, "these rows also chose the best epoch, so new data may score a little worse"])


def _list(lines: Any) -> str:
    return "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in lines) + "</ul>"


def _settings(run: Run) -> str:
    settings = vars(run.model.settings) | {"cell": run.model.settings.cell_name}
    unused = () if "rnn" in run.model.weights else ("cell", "window")
    return f"<p>{escape(', '.join(f'{k} {v}' for k, v in settings.items() if k not in unused))}</p>"


def _learning_curves(run: Run) -> list[Panel]:
    def epochs(axes: Any, found: dict[int, float], **style: Any) -> None:
        line(axes, list(found), np.array(list(found.values()), float), **style)
        axes.set_xlabel("epoch")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)

    def training(axes: Any) -> None:
        epochs(
            axes, {e.number: e.train_loss for e in run.history if e.train_loss is not None}, color=_COLOURS[0]
        )

    def validation(axes: Any) -> None:
        epochs(axes, {e.number: e.score.value for e in run.history}, color=_COLOURS[1], label="model")
        axes.axhline(
            run.score.baseline, color="gray", linestyle="--", label=short(run.score.baseline_name, 44)
        )
        axes.plot(
            run.best_epoch, run.score.value, "o", color=_COLOURS[2], label=f"kept: epoch {run.best_epoch}"
        )

    measure = _MEASURES.get(run.score.metric, run.score.metric)
    return [
        Panel("Training loss", 2.8, training, True),
        Panel(f"Validation {measure}", 2.4, validation, True),
    ]


def _curves(curves: Curves) -> Panel:
    def draw(axes: Any) -> None:
        for (name, (x, y)), colour in zip(curves.lines.items(), _COLOURS):
            line(axes, x, y, color=colour, label=short(name, 44))
        axes.set(xlabel=short(curves.x_label, 40), ylabel=short(curves.y_label, 30))
        _few_ticks(axes)

    return Panel(curves.title, 3.0, draw)


def _few_ticks(axes: Any) -> None:
    """As many as a narrow figure has room for."""
    most, locator = int(axes.figure.get_figwidth()) + 1, axes.xaxis.get_major_locator()
    if hasattr(locator, "maxticks"):  # of dates
        locator.minticks, locator.maxticks = 2, dict.fromkeys(locator.maxticks, most + 1)
    else:
        locator.set_params(nbins=most)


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
        line(axes, times, series.actual[first:], color=_COLOURS[0], label="actual", zorder=3)
        for (lead, values), colour in zip(series.checked.items(), _COLOURS[1:]):
            label = f"forecast {lead:,} step{'s' * (lead != 1)} before"
            line(axes, times, values[first:], color=colour, label=label, linewidth=1)
        line(axes, series.ahead, series.mean, color=_COLOURS[3], label="forecast from the end", zorder=4)
        look = {"color": _COLOURS[3], "alpha": 0.3, "label": _band(series)}
        if len(series.ahead) > 1 and _band(series):
            axes.fill_between(series.ahead, series.low, series.high, linewidth=0, **look)
        elif _band(series):
            axes.vlines(series.ahead, series.low, series.high, linewidth=6, **look)
        if first <= start < len(series.times):
            axes.axvline(series.times[start], color="0.4", linestyle="--", label="validation starts")
        axes.set(xlabel=short(series.time_label, 40), ylabel=short(series.target, 30))
        _few_ticks(axes)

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
    table = _table(
        "The forecast", [escape(series.time_label), "forecast", "low", "high"][: 1 + columns.shape[1]], rows
    )
    low, high = (f"{100 * quantile:g}%" for quantile in series.band)
    words = f"Low and high bound the {_band(series)}: the {low} and {high} quantiles." * bool(_band(series))
    return f'{table}<p class="note">{words}{"".join(f" Validation starts at {time}." for time in start)}</p>'


def _table(label: str, headings: list[str], rows: list[str]) -> str:
    """It scrolls where it does not fit, by key too."""
    rows = ["".join(f"<th>{heading}</th>" for heading in headings), *rows]
    table = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div class="table" tabindex="0" role="region" aria-label="{label}"><table>{table}</table></div>'


def _confusion(confusion: Confusion) -> str:
    actual, predicted = confusion.actual, confusion.predicted
    sizes = np.bincount(actual, minlength=len(confusion.labels))
    shown = np.sort(np.argsort(-sizes, kind="stable")[:MOST_CLASSES])
    names, rare = [escape(confusion.labels[code]) for code in shown], len(shown)
    place = np.full(len(sizes), rare)
    place[shown] = np.arange(rare)
    # The rarer classes share a row, but two columns, so that a mistake among them is off the diagonal.
    columns = place[predicted] + ((place[predicted] == rare) & (predicted != actual))
    is_folded = rare < len(sizes)
    counts = np.zeros((rare + is_folded, rare + 2 * is_folded), int)
    np.add.at(counts, (place[actual], columns), 1)
    rows = []
    for i, (name, row) in enumerate(zip([*names, f"{len(sizes) - rare:,} rarer classes"], counts)):
        cells = (
            f'<td style="background: rgba({"86, 180, 233" if i == j else "230, 159, 0"}, '
            f'{np.sqrt(count / max(row.sum(), 1)):.2f})">{count or ""}</td>'
            for j, count in enumerate(row)
        )
        rows.append(f"<th>{name}</th>{''.join(cells)}")
    headings = ["actual \\ predicted", *names, *["the right rarer class", "a wrong rarer class"] * is_folded]
    return (
        f"<h2>Confusion matrix, on the validation part</h2>{_table('The confusion matrix', headings, rows)}"
        '<p class="note">Blue is right, orange is wrong; darker is a larger share of the row.</p>'
    )


def _flow(case: FlowCase) -> str:
    flows = lg.gradient_flow(case.loss, *case.args)
    body = page.body(flows, case.labels, unseen=case.unseen)
    return f"<h2>Gradient flow</h2><p>Of {escape(case.description)}.</p>{body}"
