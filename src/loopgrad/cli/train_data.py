"""``loopgrad train table``, ``sequences`` and ``audio``."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from loopgrad.cli.option_groups import with_option_groups
from loopgrad.cli.reading import Classes, Ignore, MissingOption, ReadingOptions, TableFile, Target
from loopgrad.cli.training import TrainingOptions
from loopgrad.readers import read_wav
from loopgrad.tasks.audio import MODELS as AUDIO_MODELS
from loopgrad.tasks.audio import AudioTask
from loopgrad.tasks.sequences import MODELS as SEQUENCES_MODELS
from loopgrad.tasks.sequences import Examples, SequencesTask
from loopgrad.tasks.settings import Choices
from loopgrad.tasks.table import MODELS as TABLE_MODELS
from loopgrad.tasks.table import TableTask
from loopgrad.tasks.task import Earlier


@with_option_groups
def table(
    file: TableFile,
    target: Target = None,
    classes: Classes = None,
    ignore: Ignore = None,
    missing: MissingOption = None,
    *,
    reading: ReadingOptions,
    options: TrainingOptions,
) -> None:
    """Give each row of a table a class or a number; --hidden sets a hidden layer."""
    if options.cell is not None or options.window is not None:
        raise ValueError("a table's rows have no time steps, so --cell and --window do not apply")
    build = partial(
        TableTask, reading.source(file), target, ignore or (), missing=missing or (), classes=classes
    )
    options.train(build, TABLE_MODELS, [file])


@with_option_groups
def sequences(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .ts file, or a table with labels.")],
    target: Target = None,
    classes: Classes = None,
    text: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of texts, if it is not plain which.")
    ] = None,
    ignore: Ignore = None,
    missing: Annotated[
        list[str] | None, typer.Option(metavar="LABEL", help="A label that means none.")
    ] = None,
    convolutions: Annotated[
        bool | None,
        typer.Option(
            "--convolutions/--no-convolutions",
            help="Whether random convolutions help the net on numbers. An export is far smaller without.",
        ),
    ] = None,
    *,
    reading: ReadingOptions,
    options: TrainingOptions,
) -> None:
    """Give each sequence, of numbers or of characters, one class or number."""

    def build(choices: Choices, earlier: Earlier) -> SequencesTask:
        meta = earlier.start.meta if earlier.start else None
        examples = Examples.from_file(reading.source(file), target, text, ignore or (), meta)
        if classes is not None:
            examples = replace(examples, classes=classes)
        return SequencesTask(examples.without(missing or ()), choices, earlier, convolutions)

    options.train(build, SEQUENCES_MODELS, [file])


@with_option_groups
def audio(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT.wav", help="The sound; more channels are controls.")
    ],
    target: Annotated[Path, typer.Argument(metavar="TARGET.wav", help="The same sound through the effect.")],
    delay: Annotated[
        int | None, typer.Option(metavar="N", help="Samples by which the target lags; else it is measured.")
    ] = None,
    *,
    options: TrainingOptions,
) -> None:
    """Model an audio effect, sample by sample."""
    task = partial(AudioTask, read_wav(source), read_wav(target), delay=delay)
    options.train(task, AUDIO_MODELS, [source, target], target.stem)
