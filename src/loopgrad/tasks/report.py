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
from loopgrad.tasks.pictures import COLOURS
from loopgrad.tasks.run import Run
from loopgrad.tasks.score import Score
from loopgrad.tasks.task import Task


def write_report(path: str | Path, run: Run, task: Task) -> None:
    """Writes the page, with the task's own ``pictures`` and ``flow_example``."""
    title = f"loopgrad: {run.model.kind} model" + (f" {run.path.name}" if run.path else "")
    parts = [_verdict(run.score), _score(run.score)]
    parts += [picture.html() for picture in task.pictures(run.model, run.validated or run.model.weights)]
    parts += ["<h2>Learning curve</h2>", plots.figures(_learning_curves(run))]
    if (case := task.flow_example(run.model)) is not None:
        parts.append(_flow(case))
    parts += ["<h2>How the data were read</h2>", _list(task.notes), "<h2>Settings</h2>", _settings(run)]
    write_atomically(path, plots.document(title, "\n".join(parts)))


def _verdict(score: Score) -> str:
    verdict = score.verdict()
    if verdict.is_good:
        return f'<p class="lead"><b>{escape(verdict.headline)}:</b> {escape(verdict.reason)}</p>'
    return f'<p class="warning">{escape(verdict.headline)}: {escape(verdict.reason)}</p>'


def _score(score: Score) -> str:
    return (
        f"<p>Validation {score.metric_name} <b>{score.value:#.4g}</b> "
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
            axes, {e.number: e.train_loss for e in run.history if e.train_loss is not None}, color=COLOURS[0]
        )

    def validation(axes: Any) -> None:
        epochs(axes, {e.number: e.score.value for e in run.history}, color=COLOURS[1], label="model")
        axes.axhline(
            run.score.baseline, color="gray", linestyle="--", label=short(run.score.baseline_name, 44)
        )
        axes.plot(
            run.best_epoch, run.score.value, "o", color=COLOURS[2], label=f"kept: epoch {run.best_epoch}"
        )

    measure = run.score.metric_name
    return [
        Panel("Training loss", 2.8, training, True),
        Panel(f"Validation {measure}", 2.4, validation, True),
    ]


def _flow(case: FlowCase) -> str:
    flows = lg.gradient_flow(case.loss, *case.args)
    body = page.body(flows, case.labels, unseen=case.unseen)
    return f"<h2>Gradient flow</h2><p>Of {escape(case.description)}.</p>{body}"
