"""What every ``loopgrad train`` command shares: its options, and the run from first message to last."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from loopgrad import parallel
from loopgrad.cli.common import JsonOption, print_json, say, score_lines
from loopgrad.cli.progress import ProgressWatcher
from loopgrad.runtime.extras import require
from loopgrad.tasks.cells import cell_file
from loopgrad.tasks.loop import Builder, train
from loopgrad.tasks.model import Model
from loopgrad.tasks.paths import check_output, check_picture, fresh_path
from loopgrad.tasks.report import write_report
from loopgrad.tasks.run import Run
from loopgrad.tasks.settings import Choices
from loopgrad.tasks.task import Earlier, Task

_SETTINGS = ("cell", "hidden", "layers", "epochs", "batch", "window", "lr", "dropout", "seed")
_INTERRUPTED = 130  # the shell's exit status for Ctrl-C

_Out = Annotated[Path | None, typer.Option(metavar="MODEL", help="Where to write; else a fresh name.")]
_From = Annotated[
    Path | None,
    typer.Option("--from", metavar="MODEL", help="Start from this model's weights, settings and columns."),
]
_Cell = Annotated[
    str | None, typer.Option("--cell", metavar="CELL", help="rnn, gru, lstm, or your own as FILE.py:NAME.")
]
_Window = Annotated[
    int | None,
    typer.Option(metavar="N", help="Steps that a gradient goes back. A forecaster reads only these steps."),
]
_Seed = Annotated[int | None, typer.Option(metavar="N", help="Of the first weights and the batches.")]


@dataclass(frozen=True)
class TrainingOptions:
    """The options of every ``train`` command. A setting of None is the earlier model's, or the task's."""

    out: _Out = None
    start_from: _From = None
    cell: _Cell = None
    hidden: Annotated[int | None, typer.Option(metavar="N", help="Units in each layer.")] = None
    layers: Annotated[int | None, typer.Option(metavar="N", help="Stacked layers.")] = None
    epochs: Annotated[int | None, typer.Option(metavar="N", help="Passes over the data, at most.")] = None
    batch: Annotated[int | None, typer.Option(metavar="N", help="Rows in a step, over all ranks.")] = None
    window: _Window = None
    lr: Annotated[float | None, typer.Option(metavar="X", help="The first learning rate.")] = None
    dropout: Annotated[float | None, typer.Option(metavar="X", help="The share of units to drop.")] = None
    seed: _Seed = None
    resume: Annotated[bool, typer.Option("--resume", help="Go on training the model at --out.")] = False
    force: Annotated[bool, typer.Option("--force", help="Replace the model at --out.")] = False
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page on the run.")] = None
    json: JsonOption = False

    def train(
        self, build: Builder, classes: Sequence[type[Model]], inputs: Sequence[Path], name: str = ""
    ) -> Run[Model]:
        """Trains with these options, showing the progress and then the score, and writes the report.

        Args:
            build: Makes the task, as for ``loop.train``.
            classes: The model classes of the task's kind.
            inputs: The data files, which are never written over.
            name: The stem of the model's name if there is no ``--out``; by default the first input's.
        """
        world, out = parallel.connect(), self.out
        if out is None and not self.resume:
            out = fresh_path(name or inputs[0].stem, ".safetensors")
        if world.rank == 0:
            self._check_outputs(out, [*inputs, cell_file(self.cell), self.start_from])
        watcher = ProgressWatcher(out, world.size)
        built: list[Task] = []  # The report needs the task, which the loop builds.

        def build_and_keep(choices: Choices, earlier: Earlier) -> Task:
            built.append(build(choices, earlier=earlier))
            return built[0]

        try:
            with contextlib.closing(watcher):
                run = train(
                    build_and_keep,
                    classes,
                    out=out,
                    resume=self.resume,
                    force=self.force,
                    start_from=self.start_from,
                    watcher=watcher,
                    world=world,
                    **{setting: getattr(self, setting) for setting in _SETTINGS},
                )
        except KeyboardInterrupt:
            say(f"Interrupted. {_what_is_left(watcher)}")
            raise SystemExit(_INTERRUPTED) from None
        except Exception as error:
            if watcher.saved_epoch is not None:
                error.add_note(_what_is_left(watcher))
            raise
        if world.rank == 0:
            self._announce(run, built[0])
            if self.report is not None:
                write_report(self.report, run, built[0])
                say(f"Wrote {self.report}")
        return run

    def _check_outputs(self, out: Path | None, inputs: Sequence[Path | None]) -> None:
        """Refuses a model or a report that could not be written, before any time is spent on training."""
        if out is not None:
            check_output(out, inputs)
        if self.report is None:
            return
        require("matplotlib", "data")
        if self.report.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"the report is a web page, so its name must end in .html, unlike {self.report}")
        if out is not None and self.report.resolve() == out.resolve():
            raise ValueError("--report and --out name the same file")
        check_picture(self.report, inputs)

    def _announce(self, run: Run[Model], task: Task) -> None:
        """Says what the file holds, and prints the score: as JSON, or else in words."""
        say(f"{run.path} holds {task.describe_result(run.model, run.best_epoch)}")
        if self.json:
            of_run = {"model": str(run.path), "best_epoch": run.best_epoch, "epochs": run.history[-1].number}
            print_json(run.score.summary() | of_run)
        for line in score_lines(run.score):
            (say if self.json else print)(line)


def _what_is_left(watcher: ProgressWatcher) -> str:
    """What a run that stopped has left on disk, and how to go on from there."""
    if watcher.saved_epoch is None:
        return "No epoch was finished, so nothing was written."
    return (
        f"{watcher.path} holds the last good model, from epoch {watcher.saved_epoch}; "
        f"go on with --out {watcher.path} --resume"
    )
