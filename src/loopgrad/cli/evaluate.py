"""``loopgrad evaluate``: scores a model on a file."""

from pathlib import Path
from typing import Annotated

import typer

from loopgrad.cli.common import CellOption, JsonOption, ModelArgument, print_json, say, score_lines
from loopgrad.cli.option_groups import with_option_groups
from loopgrad.cli.reading import ReadingOptions
from loopgrad.readers.source import Source
from loopgrad.tasks.model import Model
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.score import figure
from loopgrad.tasks.series import SeriesModel


@with_option_groups
def evaluate(
    path: ModelArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Data of the kind that it was trained on.")],
    target: Annotated[Path | None, typer.Argument(metavar="TARGET.wav", help="For an audio model.")] = None,
    last: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Score only a series' last N rows; the rest is history."),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="lead|series", help="Also score a series model by lead or by series."),
    ] = None,
    cell: CellOption = None,
    json: JsonOption = False,
    *,
    reading: ReadingOptions,
) -> None:
    """Score a model on a file, beside a plain baseline."""
    model: Model = load_model(path, cell)
    source = reading.source(file)
    if by is None:
        score = model.evaluate_file(source, None if target is None else Source(target), last)
    elif isinstance(model, SeriesModel) and target is None:
        score = model.evaluate(source, last, by)
    else:
        raise ValueError("--by is for a series model, scored on one file")
    if json:
        print_json(score.summary())
    for line in score_lines(score):
        (say if json else print)(line)
    if by is not None and not json:
        _print_table(score.extra[f"by_{by}"])


def _print_table(rows: list[dict[str, object]]) -> None:
    """Prints rows that have the same keys, right-aligned under those keys."""
    lines = [list(rows[0])]
    lines += [[figure(x) if isinstance(x, float) else str(x) for x in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths)))
