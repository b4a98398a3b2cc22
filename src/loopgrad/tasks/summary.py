"""What a run's history alone can tell, as HTML: the verdict, the score and the learning curves.

The report opens with these, and a notebook shows them for a ``Run``.
"""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import numpy as np

from loopgrad.runtime.extras import MissingExtra
from loopgrad.show import notebook, plots
from loopgrad.show.plots import Panel, line
from loopgrad.tasks.file_format import Epoch
from loopgrad.tasks.pictures import BASELINE_STYLE, COLOURS
from loopgrad.tasks.score import figure
from loopgrad.tasks.terms import with_definitions

# What ``Score.loss`` is, by an entry that only such scores have among their ``extra``.
_LOSSES = {
    "net_share": "the errors of the net alone, for its mean and its quantiles together, in units of MASE",
    "cross_entropy": "the cross-entropy, which unlike accuracy also counts how sure each answer is",
    "nse": "the mean squared error, with each series counted in units of its own spread",
}
_REGRESSION_LOSS = "the logarithm of the RMSE, in units of the target's spread"


def verdict_and_score(history: Sequence[Epoch], best: Epoch) -> str:
    """Whether the model is worth using, and then its validation score beside the baseline's, with remarks."""
    score, verdict = best.score, best.score.verdict()
    headline, reason, remarks = escape(verdict.headline), escape(verdict.reason), list(score.remarks)
    opening = f'<p class="warning">{headline}: {reason}</p>'
    if verdict.is_good:
        opening = f'<p class="lead"><b>{headline}:</b> {reason}</p>'
    if not score.count:
        return opening + bullets(remarks)
    if history[-1].number > 0:
        remarks.append("these rows also chose the best epoch, so new data may score a little worse")
    return (
        f"{opening}<p>Validation {score.metric_name} <b>{figure(score.value)}</b> on {score.count:,} items; "
        f"the baseline, {escape(score.baseline_name)}, gives <b>{figure(score.baseline)}</b>.</p>"
        f"{bullets(remarks)}"
    )


def bullets(lines: Iterable[str]) -> str:
    """Lines of plain text, such as the task's notes, as an escaped HTML list."""
    return "<ul>" + "".join(f"<li>{escape(text)}</li>" for text in lines) + "</ul>"


def learning_curves(history: Sequence[Epoch], best: Epoch) -> list[str]:
    """The section of plots by epoch, as blocks of HTML. A model that was fitted outright has none."""
    if history[-1].number == 0:
        return []
    return [
        f"<h2>Learning curve</h2><p>{escape(_choice_of(best))}</p>",
        plots.figures(_panels(history, best)),
    ]


def _choice_of(best: Epoch) -> str:
    """Says which epoch was kept, and by what measure."""
    score = best.score
    if score.loss is None:
        return f"Epoch {best.number} was kept, since it has the best validation {score.metric_name}."
    meaning = next((words for key, words in _LOSSES.items() if key in score.extra), _REGRESSION_LOSS)
    choice = f"Epoch {best.number} was kept, since it has the lowest validation loss. That is {meaning}."
    if score.extra.get("net_share") == 0:
        choice += " Even at that epoch the net earned no part in the forecasts."
    return choice


def _panels(history: Sequence[Epoch], best: Epoch) -> list[Panel]:
    """Plots by epoch. The measure that chose the epoch comes first, and alone has a dot on that epoch."""
    score, kept = best.score, f"kept: epoch {best.number}"

    def by_epoch(axes: Any, values: dict[int, float], **style: str) -> None:
        line(axes, list(values), np.array(list(values.values()), float), **style)
        axes.set_xlabel("epoch")
        axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)

    def training_loss(axes: Any) -> None:
        losses = {epoch.number: epoch.train_loss for epoch in history if epoch.train_loss is not None}
        by_epoch(axes, losses, color=COLOURS[0])

    def validation_score(axes: Any) -> None:
        by_epoch(axes, {e.number: e.score.value for e in history}, color=COLOURS[1], label="model")
        # A forecaster is scored on more rows while its net has no share, so the baseline can move.
        baselines = {epoch.number: epoch.score.baseline for epoch in history}
        style = BASELINE_STYLE | {"label": "baseline"}
        if len(set(baselines.values())) > 1:
            by_epoch(axes, baselines, **style)
        else:
            axes.axhline(score.baseline, **style)
        if score.loss is None:
            axes.plot(best.number, score.value, "o", color=COLOURS[2], label=kept)

    def validation_loss(axes: Any) -> None:
        by_epoch(axes, {e.number: e.score.objective for e in history}, color=COLOURS[1], label="model")
        axes.plot(best.number, score.objective, "o", color=COLOURS[2], label=kept)

    panels = [
        Panel(f"Validation {score.metric_name}", 2.4, validation_score, True),
        Panel("Training loss", 2.4, training_loss, True),
    ]
    if score.loss is not None:
        panels.insert(0, Panel("Validation loss, which chose the epoch", 2.4, validation_loss, True))
    return panels


def in_a_notebook(title: str, history: Sequence[Epoch], best: Epoch, fallback: str) -> str:
    """A run as a notebook shows it. Without Matplotlib it is the plain text ``fallback``."""
    try:
        body = with_definitions([verdict_and_score(history, best), *learning_curves(history, best)])
        page = plots.document(title, body).decode()
    except MissingExtra:
        return f"<pre>{escape(fallback)}</pre>"
    return notebook.inline(page, title, fallback)
