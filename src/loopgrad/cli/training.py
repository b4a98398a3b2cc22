"""What every ``loopgrad train`` command shares: its options, and the run from start to last message."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from loopgrad import parallel
from loopgrad.cli.common import JsonOption, check_output, fresh_path, print_json, say, score_lines
from loopgrad.cli.progress import ProgressWatcher
from loopgrad.runtime.extras import require
from loopgrad.tasks.loop import Builder, train
from loopgrad.tasks.model import Model
from loopgrad.tasks.paths import check_picture
from loopgrad.tasks.report import write_report
from loopgrad.tasks.run import Run
from loopgrad.tasks.task import Earlier, Task

_SETTINGS = ("cell", "hidden", "layers", "epochs", "batch", "window", "lr", "dropout", "seed")


@dataclass(frozen=True)
class TrainingOptions:
    """A setting left at None is chosen by the task, or read from the model when resuming."""

    out: Annotated[Path | None, typer.Option(metavar="MODEL", help="Where to write; else a fresh name.")] = (
        None
    )
    cell: Annotated[
        str | None,
        typer.Option("--cell", metavar="CELL", help="rnn, gru, lstm, or your own as FILE.py:NAME."),
    ] = None
    hidden: Annotated[int | None, typer.Option(metavar="N", help="Units in each layer.")] = None
    layers: Annotated[int | None, typer.Option(metavar="N", help="Stacked layers.")] = None
    epochs: Annotated[int | None, typer.Option(metavar="N", help="Passes over the data, at most.")] = None
    batch: Annotated[int | None, typer.Option(metavar="N", help="Rows in a step, over all ranks.")] = None
    window: Annotated[int | None, typer.Option(metavar="N", help="Steps that a gradient goes back.")] = None
    lr: Annotated[float | None, typer.Option(metavar="X", help="The first learning rate.")] = None
    dropout: Annotated[float | None, typer.Option(metavar="X", help="The share of units to drop.")] = None
    seed: Annotated[int | None, typer.Option(metavar="N", help="Of the first weights and the batches.")] = (
        None
    )
    resume: Annotated[bool, typer.Option("--resume", help="Go on training the model at --out.")] = False
    force: Annotated[bool, typer.Option("--force", help="Replace the model at --out.")] = False
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page on the run.")] = None
    json: JsonOption = False

    def train(
        self, build: Builder, classes: Sequence[type[Model]], inputs: Sequence[Path], name: str = ""
    ) -> Run:
        """Trains, showing progress and the score. Without ``--out``, the model takes the input's name."""
        world = parallel.connect()
        out = self.out or (None if self.resume else fresh_path(name or inputs[0].stem, ".safetensors"))
        if world.rank == 0:
            self._check_outputs(out, inputs)
        watcher = ProgressWatcher(out, world.size)
        tasks: list[Task] = []

        def build_and_keep(choices: dict[str, Any], earlier: Earlier) -> Task:
            tasks.append(build(choices, earlier=earlier))
            return tasks[0]

        choices = {name: getattr(self, name) for name in _SETTINGS}
        try:
            with contextlib.closing(watcher):
                run = train(
                    build_and_keep,
                    classes,
                    out=out,
                    resume=self.resume,
                    force=self.force,
                    watcher=watcher,
                    world=world,
                    **choices,
                )
        except KeyboardInterrupt:
            say(f"Interrupted. {_what_is_left(watcher)}")
            raise SystemExit(130) from None
        except Exception as error:
            if watcher.saved is not None:
                error.add_note(_what_is_left(watcher))
            raise
        if world.rank == 0:
            self._announce(run, tasks[0])
            if self.report is not None:
                write_report(self.report, run, tasks[0])
                say(f"Wrote {self.report}")
        return run

    def _check_outputs(self, out: Path | None, inputs: Sequence[Path]) -> None:
        cell_file = Path(self.cell.rpartition(":")[0]) if self.cell and ":" in self.cell else None
        if out is not None:
            check_output(out, [*inputs, cell_file])
        if self.report is not None:
            require("matplotlib", "data")
            if self.report.suffix.lower() not in (".html", ".htm"):
                raise ValueError(
                    f"the report is a web page, so its name must end in .html, unlike {self.report}"
                )
            if out is not None and self.report.resolve() == out.resolve():
                raise ValueError("--report and --out name the same file")
            check_picture(self.report, [*inputs, cell_file])

    def _announce(self, run: Run, task: Task) -> None:
        say(f"{run.path} holds {task.describe_result(run.model, run.best_epoch)}")
        if self.json:
            print_json(
                run.score.summary()
                | {"model": str(run.path), "best_epoch": run.best_epoch, "epochs": run.history[-1].number}
            )
        for line in score_lines(run.score):
            (say if self.json else print)(line)


def _what_is_left(watcher: ProgressWatcher) -> str:
    if watcher.saved is None:
        return "No epoch was finished, so nothing was written."
    return (
        f"{watcher.path} holds the last good model, from epoch {watcher.saved}; "
        f"go on with --out {watcher.path} --resume"
    )
