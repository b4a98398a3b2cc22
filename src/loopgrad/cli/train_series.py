"""``loopgrad train series``: declares its options, and hands them to ``series_task``."""

from functools import partial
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
from loopgrad.tasks.series import MODELS, series_task


@with_option_groups
def series(
    file: TableFile,
    target: Target = None,
    horizon: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Steps to forecast, else 1; 0 for each step's target from other columns."
        ),
    ] = None,
    group: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="What tells the series apart. Repeatable.")
    ] = None,
    wide: Annotated[bool, typer.Option("--wide", help="Each row is a series: a name, then values.")] = False,
    time: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The column of times. Repeat it for their parts, largest first."),
    ] = None,
    freq: Annotated[
        str | None, typer.Option(metavar="ALIAS", help="The step, as a pandas offset such as 30min or SMS.")
    ] = None,
    season: Annotated[int | None, typer.Option(metavar="N", help="Steps in a season; 1 for none.")] = None,
    known: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="A column known in advance. Repeatable.")
    ] = None,
    quantiles: Annotated[
        str | None, typer.Option(metavar="P,P,...", help="Quantiles to forecast; else 0.1,0.5,0.9.")
    ] = None,
    classes: Classes = None,
    gaps: Annotated[
        str | None, typer.Option(metavar="missing|zero", help="What an absent row means; else missing.")
    ] = None,
    missing: MissingOption = None,
    ignore: Ignore = None,
    *,
    reading: ReadingOptions,
    options: TrainingOptions,
) -> None:
    """Forecast one column from the past of all, or predict it at each step from the others."""
    try:
        levels = None if quantiles is None else [float(level) for level in quantiles.split(",")]
    except ValueError:
        raise ValueError(f"--quantiles takes numbers such as 0.05,0.5,0.95, not {quantiles!r}") from None
    task = partial(
        series_task,
        reading.source(file),
        target=target,
        horizon=horizon,
        season=season,
        known=known or (),
        quantiles=levels,
        classes=classes,
        group=group or (),
        time=time,
        freq=freq,
        ignore=ignore or (),
        wide=wide,
        gaps=gaps,
        missing=missing or (),
    )
    options.train(task, MODELS, [file])
