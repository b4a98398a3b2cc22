"""``loopgrad train table``, ``sequences`` and ``audio``."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from loopgrad.cli.option_groups import with_option_groups
from loopgrad.cli.reading import (
    Classes,
    Ignore,
    MissingOption,
    ReadingOptions,
    TableFile,
    Target,
)
from loopgrad.cli.training import TrainingOptions
from loopgrad.readers import read_wav
from loopgrad.tasks.audio import MODELS as AUDIO_MODELS
from loopgrad.tasks.audio import AudioTask
from loopgrad.tasks.sequences import MODELS as SEQUENCES_MODELS
from loopgrad.tasks.sequences import Examples, SequencesTask, is_ts
from loopgrad.tasks.table import MODELS as TABLE_MODELS
from loopgrad.tasks.table import TableTask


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
    *,
    reading: ReadingOptions,
    options: TrainingOptions,
) -> None:
    """Give each sequence, of numbers or of characters, one class or number."""
    if not is_ts(file):
        examples = Examples.from_table(reading.source(file).table(), target, text, ignore or ())
    elif target or text or ignore:
        raise ValueError("a .ts file has no columns, so --target, --text and --ignore do not apply")
    else:
        examples = Examples.from_ts(reading.source(file))
    examples = examples if classes is None else replace(examples, classes=classes)
    options.train(partial(SequencesTask, examples.without(missing or ())), SEQUENCES_MODELS, [file])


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
