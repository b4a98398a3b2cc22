"""``loopgrad train table``, ``series``, ``sequences`` and ``audio``."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from loopgrad.cli.common import DateFormatOption, EncodingOption, MissingOption
from loopgrad.cli.training import TrainingOptions, with_training_options
from loopgrad.readers import read_table, read_wav
from loopgrad.tasks.audio import AudioTask
from loopgrad.tasks.sequences import Examples, SequencesTask, is_ts
from loopgrad.tasks.series import series_task
from loopgrad.tasks.source import Source
from loopgrad.tasks.table import TableTask

TableFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="A table: CSV or the like, Parquet or a workbook.")
]
Target = Annotated[
    str | None,
    typer.Option(metavar="COLUMN", help="What to predict: a name or a position from 1; else the last."),
]
Ignore = Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Leave a column out. Repeatable.")]
Header = Annotated[
    bool | None, typer.Option("--header/--no-header", help="Whether the first row names the columns.")
]
Classes = Annotated[
    bool | None, typer.Option("--classes/--regression", help="Whether a target of numbers holds labels.")
]
Decimal = Annotated[
    str | None, typer.Option(metavar="MARK", help="The decimal mark, where 1,234 is unclear.")
]


@with_training_options
def table(
    file: TableFile,
    target: Target = None,
    classes: Classes = None,
    ignore: Ignore = None,
    encoding: EncodingOption = None,
    date_format: DateFormatOption = None,
    header: Header = None,
    decimal: Decimal = None,
    missing: MissingOption = None,
    *,
    options: TrainingOptions,
) -> None:
    """Give each row of a table a class or a number; --hidden sets a hidden layer."""
    if options.cell is not None or options.window is not None:
        raise ValueError("a table's rows have no time steps, so --cell and --window do not apply")
    rows = read_table(file, encoding, date_format, header=header, decimal=decimal)
    options.train(
        partial(TableTask, rows, target, ignore or (), missing=missing or (), classes=classes), [file]
    )


@with_training_options
def series(
    file: TableFile,
    target: Target = None,
    horizon: Annotated[
        int, typer.Option(metavar="N", help="Steps to forecast; 0 for each step's target from other columns.")
    ] = 1,
    group: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="What tells the series apart. Repeatable.")
    ] = None,
    wide: Annotated[bool, typer.Option("--wide", help="Each row is a series: a name, then values.")] = False,
    time: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of times, if it is not found.")
    ] = None,
    season: Annotated[int | None, typer.Option(metavar="N", help="Steps in a season; 1 for none.")] = None,
    known: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column known in advance. Repeatable.")
    ] = None,
    quantiles: Annotated[
        str | None, typer.Option(metavar="P,P,...", help="Quantiles to forecast; else 0.1,0.5,0.9.")
    ] = None,
    classes: Classes = None,
    gaps: Annotated[str, typer.Option(metavar="missing|zero", help="What an absent row means.")] = "missing",
    missing: MissingOption = None,
    ignore: Ignore = None,
    encoding: EncodingOption = None,
    date_format: DateFormatOption = None,
    header: Header = None,
    decimal: Decimal = None,
    *,
    options: TrainingOptions,
) -> None:
    """Forecast one column from the past of all, or predict it at each step from the others."""
    try:
        levels = None if quantiles is None else [float(level) for level in quantiles.split(",")]
    except ValueError:
        raise ValueError(f"--quantiles takes numbers such as 0.05,0.5,0.95, not {quantiles!r}") from None
    task = partial(
        series_task,
        read_table(file, encoding, date_format, header=header, decimal=decimal, wide=wide),
        target=target,
        horizon=horizon,
        season=season,
        known=known or (),
        quantiles=levels,
        classes=classes,
        group=group or (),
        time=time,
        ignore=ignore or (),
        wide=wide,
        gaps=gaps,
        missing=missing or (),
    )
    options.train(task, [file])


@with_training_options
def sequences(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .ts file, or a table with labels.")],
    target: Target = None,
    classes: Classes = None,
    text: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column of texts, if it is not plain which.")
    ] = None,
    ignore: Ignore = None,
    encoding: EncodingOption = None,
    header: Header = None,
    missing: Annotated[
        list[str] | None, typer.Option(metavar="LABEL", help="A label that means none.")
    ] = None,
    *,
    options: TrainingOptions,
) -> None:
    """Give each sequence, of numbers or of characters, one class or number."""
    if not is_ts(file):
        examples = Examples.from_table(read_table(file, encoding, header=header), target, text, ignore or ())
    elif target or text or ignore:
        raise ValueError("a .ts file has no columns, so --target, --text and --ignore do not apply")
    else:
        examples = Examples.from_ts(Source(file, encoding))
    examples = examples if classes is None else replace(examples, classes=classes)
    options.train(partial(SequencesTask, examples.without(missing or ())), [file])


@with_training_options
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
    options.train(task, [source, target], target.stem)
