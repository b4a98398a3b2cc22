"""The page of ``--report``: a run's verdict and score, its pictures, learning curves and gradient flow.

The page is one HTML file that needs no network. Users' text is escaped wherever it enters.
"""

from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

import loopgrad as lg
from loopgrad.show import plots
from loopgrad.show.flow import page
from loopgrad.show.plots import Panel, line, short
from loopgrad.storage import write_atomically
from loopgrad.tasks.model import FlowCase, Model
from loopgrad.tasks.pictures import COLOURS
from loopgrad.tasks.run import Run
from loopgrad.tasks.score import Score
from loopgrad.tasks.task import Task


def write_report(path: str | Path, run: Run[Model], task: Task) -> None:
    """Writes the page on a finished run of that task."""
    model = run.model
    title = f"loopgrad: {model.kind} model" + (f" {run.path.name}" if run.path else "")
    held = f"<p>The model file holds {escape(task.describe_result(model, run.best_epoch))}.</p>"
    parts = [_verdict(run.score), _score(run), held]
    parts += [picture.html() for picture in task.pictures(model, run.validated or model.weights)]
    if run.history[-1].number > 0:  # A model that was fitted outright has no curve.
        parts += ["<h2>Learning curve</h2>", plots.figures(_learning_curves(run))]
    if (case := task.flow_example(model)) is not None:
        parts.append(_gradient_flow(case))
    parts += ["<h2>How the data were read</h2>", _bullets(task.notes)]
    if model.weights:
        parts += ["<h2>Settings</h2>", _settings(model)]
    write_atomically(path, plots.document(title, "\n".join(parts)))


def _verdict(score: Score) -> str:
    """The opening sentence, on whether the model is worth using."""
    verdict = score.verdict()
    if verdict.is_good:
        return f'<p class="lead"><b>{escape(verdict.headline)}:</b> {escape(verdict.reason)}</p>'
    return f'<p class="warning">{escape(verdict.headline)}: {escape(verdict.reason)}</p>'


def _score(run: Run[Model]) -> str:
    """The validation score beside the baseline's, and the remarks on it."""
    score, remarks = run.score, list(run.score.remarks)
    if not score.count:
        return _bullets(remarks)
    if run.history[-1].number > 0:
        remarks.append("these rows also chose the best epoch, so new data may score a little worse")
    return (
        f"<p>Validation {score.metric_name} <b>{_digits(score.value)}</b> on {score.count:,} items; "
        f"{escape(score.baseline_name)} gives <b>{_digits(score.baseline)}</b>.</p>{_bullets(remarks)}"
    )


def _digits(value: float) -> str:
    """Four significant digits, without the point that Python leaves after a whole number such as 1634."""
    return f"{value:#.4g}".removesuffix(".")


def _bullets(lines: Iterable[str]) -> str:
    """Lines of plain text, such as the task's notes, as an escaped HTML list."""
    return "<ul>" + "".join(f"<li>{escape(text)}</li>" for text in lines) + "</ul>"


def _settings(model: Model) -> str:
    """The settings that apply to the model, as one paragraph."""
    settings = vars(model.settings) | {"cell": model.settings.cell_name}
    if "rnn" not in model.weights:
        del settings["cell"], settings["window"]
    return f"<p>{escape(', '.join(f'{name} {value}' for name, value in settings.items()))}</p>"


def _learning_curves(run: Run[Model]) -> list[Panel]:
    """Plots by epoch: the training loss, the validation score, and any other loss that chose the epoch."""
    score, kept = run.score, f"kept: epoch {run.best_epoch}"

    def by_epoch(axes: Any, values: dict[int, float], **style: str) -> None:
        line(axes, list(values), np.array(list(values.values()), float), **style)
        axes.set_xlabel("epoch")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)

    def training_loss(axes: Any) -> None:
        losses = {epoch.number: epoch.train_loss for epoch in run.history if epoch.train_loss is not None}
        by_epoch(axes, losses, color=COLOURS[0])

    def validation_score(axes: Any) -> None:
        by_epoch(axes, {e.number: e.score.value for e in run.history}, color=COLOURS[1], label="model")
        axes.axhline(score.baseline, color="gray", linestyle="--", label=short(score.baseline_name, 44))
        axes.plot(run.best_epoch, score.value, "o", color=COLOURS[2], label=kept)

    def validation_loss(axes: Any) -> None:
        by_epoch(axes, {e.number: e.score.objective for e in run.history}, color=COLOURS[1], label="model")
        axes.plot(run.best_epoch, score.objective, "o", color=COLOURS[2], label=kept)

    panels = [
        Panel("Training loss", 2.8, training_loss, True),
        Panel(f"Validation {score.metric_name}", 2.4, validation_score, True),
    ]
    if score.loss is not None:
        panels.append(Panel("Validation loss, which chose the epoch", 2.4, validation_loss, True))
    return panels


def _gradient_flow(case: FlowCase) -> str:
    """The section on how far back in time the gradient of the task's example reaches."""
    flows = lg.gradient_flow(case.loss, *case.args)
    body = page.body(flows, case.labels, unseen=case.unseen)
    return f"<h2>Gradient flow</h2><p>Of {escape(case.description)}.</p>{body}"
