"""The page of ``--report``: a run's verdict and score, its pictures, learning curves and gradient flow.

The page is one HTML file that needs no network. Users' text is escaped wherever it enters.
"""

from html import escape
from pathlib import Path

import loopgrad as lg
from loopgrad.show import plots
from loopgrad.show.flow import page
from loopgrad.storage import write_atomically
from loopgrad.tasks.model import Model
from loopgrad.tasks.run import Run, best_of
from loopgrad.tasks.summary import bullets, learning_curves, verdict_and_score
from loopgrad.tasks.task import Task
from loopgrad.tasks.terms import with_definitions

_SETTINGS = {
    "cell": "the kind of recurrent layer",
    "hidden": "units in each layer",
    "layers": "layers, one on another",
    "epochs": "rounds of training, at most",
    "batch": "examples in each update",
    "window": "steps that a gradient goes back",
    "lr": "the first learning rate, which sets the size of an update",
    "seed": "of the random numbers",
    "clip": "the largest size of a gradient",
    "weight_decay": "the pull of each weight toward 0",
    "dropout": "the share of units that each update leaves out",
    "patience": "epochs with no better score before training stops",
    "schedule": "how the learning rate changes",
    "average": "how slowly a running average follows the weights",
}


def write_report(path: str | Path, run: Run[Model], task: Task) -> None:
    """Writes the page on a finished run of that task."""
    model, best = run.model, best_of(run.history)
    title = f"loopgrad: {model.kind} model" + (f" {run.path.name}" if run.path else "")
    blocks = [
        verdict_and_score(run.history, best),
        f"<p>The model file holds {escape(task.describe_result(model, run.best_epoch))}.</p>",
        *(picture.html() for picture in task.pictures(model, run.validated or model.weights)),
        *learning_curves(run.history, best),
    ]
    if (case := task.flow_example(model)) is not None:
        flows = lg.gradient_flow(case.loss, *case.args)
        blocks.append(f"<h2>Gradient flow</h2><p>The gradient of {escape(case.description)}.</p>")
        blocks.append(page.body(flows, case.labels, unseen=case.unseen))
    blocks.append(f"<h2>How the data were read</h2>{bullets(task.notes)}")
    if model.weights:
        blocks.append(f"<h2>Settings</h2>{_settings(model)}")
    write_atomically(path, plots.document(title, with_definitions(blocks)))


def _settings(model: Model) -> str:
    """The settings that apply to the model, each with its meaning."""
    settings = vars(model.settings) | {"cell": model.settings.cell_name}
    if "rnn" not in model.weights:
        del settings["cell"], settings["window"]
    return bullets(
        f"{name} {value} ({_SETTINGS[name]})" for name, value in settings.items() if value is not None
    )
