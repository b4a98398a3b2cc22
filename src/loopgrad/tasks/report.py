"""One self-contained page on a training run: its score, its pictures, and how its gradient flows."""

import io
import warnings
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

import loopgrad as lg
from loopgrad.extras import require
from loopgrad.storage import write_atomically
from loopgrad.tasks.model import FlowCase
from loopgrad.tasks.pictures import Confusion, Curves
from loopgrad.tasks.run import Run
from loopgrad.tasks.task import Task

MOST_CLASSES = 24
_MEASURES = {"nats_per_char": "nats per character", "rmse": "RMSE", "esr": "error to signal"}
_COLOURS = ["#222222", "#0072b2", "#e69f00", "#009e73"]
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 58rem; margin: 2rem auto; padding: 0 1rem }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem }
svg { max-width: 100%; height: auto } li { overflow-wrap: anywhere }
.score { font-size: 1.2rem } .warning { background: #fdecc8; padding: .5rem 1rem; font-weight: bold }
.wide { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
td, th { padding: .25rem .6rem; text-align: right; overflow-wrap: anywhere; max-width: 12rem }
td { border: 1px solid #ddd; min-width: 1.6rem }
"""


def write_report(path: str | Path, run: Run, task: Task) -> None:
    """Shows whatever the task offers of ``pictures(weights)`` and ``flow_example(model)``."""
    title = f"loopgrad: {run.model.kind} model" + (f" {run.path.name}" if run.path else "")
    parts = [f"<h1>{escape(title)}</h1>", _score(run), "<h2>Learning curve</h2>", _learning_curve(run)]
    for picture in task.pictures(run.model.weights) if hasattr(task, "pictures") else []:
        parts.append(_confusion(picture) if isinstance(picture, Confusion) else _curves(picture))
    if hasattr(task, "flow_example"):
        parts.append(_flow(task.flow_example(run.model)))
    parts += ["<h2>How the data were read</h2>", _list(task.notes), "<h2>Settings</h2>", _settings(run)]
    page = (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n" + "\n".join(parts) + "\n</html>\n"
    )
    write_atomically(path, page.encode())


def _score(run: Run) -> str:
    score = run.score
    return (
        f'<p class="score">Validation {_MEASURES.get(score.metric, score.metric)} <b>{score.value:#.4g}</b> '
        f"on {score.count:,} items; {escape(score.baseline_name)} gives <b>{score.baseline:#.4g}</b>.</p>"
        + (
            ""
            if score.beats_baseline
            else '<p class="warning">This model is no better than the baseline.</p>'
        )
        + _list(
            [*score.remarks, "these rows also chose the best epoch, so new data may score a little worse"]
        )
    )


def _list(lines: Any) -> str:
    return "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in lines) + "</ul>"


def _settings(run: Run) -> str:
    settings = vars(run.model.settings) | {"cell": run.model.settings.cell_name}
    unused = () if "rnn" in run.model.weights else ("cell", "window")
    return f"<p>{escape(', '.join(f'{k} {v}' for k, v in settings.items() if k not in unused))}</p>"


def _learning_curve(run: Run) -> str:
    def draw(figure: Any) -> None:
        left, right = figure.subplots(1, 2, sharex=True)
        trained = [epoch for epoch in run.history if epoch.train_loss is not None]
        dot = "." if len(run.history) < 30 else ""
        left.plot([e.number for e in trained], [e.train_loss for e in trained], marker=dot, color=_COLOURS[0])
        values = [epoch.score.value for epoch in run.history]
        right.plot([e.number for e in run.history], values, marker=dot, color=_COLOURS[1], label="model")
        right.axhline(run.score.baseline, color="gray", linestyle="--", label=run.score.baseline_name)
        right.plot(
            run.best_epoch, run.score.value, "o", color=_COLOURS[2], label=f"kept: epoch {run.best_epoch}"
        )
        left.set(xlabel="epoch", ylabel="training loss")
        right.set(xlabel="epoch", ylabel=f"validation {_MEASURES.get(run.score.metric, run.score.metric)}")
        left.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        right.legend(frameon=False)

    return _svg(draw)


def _curves(curves: Curves) -> str:
    def draw(figure: Any) -> None:
        axes = figure.subplots()
        for (name, (x, y)), colour in zip(curves.lines.items(), _COLOURS):
            axes.plot(x, y, color=colour, linewidth=1.2, label=name, marker="." if len(x) < 40 else "")
        axes.set(xlabel=curves.x_label, ylabel=curves.y_label)
        figure.legend(frameon=False, loc="outside upper center", ncols=len(curves.lines))

    return f"<h2>{escape(curves.title)}</h2>{_svg(draw)}"


def _svg(draw: Any) -> str:
    """Text stays text: the browser's fonts show any script, and a $ in a name starts no formula."""
    matplotlib = require("matplotlib", "data")
    style = {
        "svg.fonttype": "none",
        "text.parse_math": False,
        "text.usetex": False,
        "date.converter": "concise",
    }
    style |= {"axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": "loopgrad"}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = require("matplotlib.figure", "data").Figure((9.5, 3.4), layout="constrained")
        draw(figure)
        file = io.StringIO()
        figure.savefig(file, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return file.getvalue()[file.getvalue().index("<svg") :]


def _confusion(confusion: Confusion) -> str:
    sizes = np.bincount(confusion.actual, minlength=len(confusion.labels))
    shown = np.sort(np.argsort(-sizes, kind="stable")[:MOST_CLASSES])
    names = [escape(confusion.labels[code]) for code in shown]
    if len(shown) < len(sizes):
        names.append(f"{len(sizes) - len(shown):,} rarer classes")
    place = np.full(len(sizes), len(shown))
    place[shown] = np.arange(len(shown))
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (place[confusion.actual], place[confusion.predicted]), 1)
    rows = ["<tr><th>actual \\ predicted</th>" + "".join(f"<th>{name}</th>" for name in names) + "</tr>"]
    for i, (name, row) in enumerate(zip(names, counts)):
        cells = (
            f'<td style="background: rgba({"86, 180, 233" if i == j else "230, 159, 0"}, '
            f'{np.sqrt(count / max(row.sum(), 1)):.2f})">{count or ""}</td>'
            for j, count in enumerate(row)
        )
        rows.append(f"<tr><th>{name}</th>{''.join(cells)}</tr>")
    table = f"<table>{''.join(rows)}</table>"
    return f'<h2>Confusion matrix, on the validation part</h2><div class="wide">{table}</div>'


def _flow(case: FlowCase) -> str:
    from loopgrad.show.flow import page

    flows = lg.gradient_flow(case.loss, *case.args)
    return f"<h2>Gradient flow</h2><p>Of {escape(case.description)}.</p>{page.fragment(flows, case.labels)}"
