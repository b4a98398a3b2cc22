"""``loopgrad evaluate``."""

from pathlib import Path
from typing import Annotated

import typer

from loopgrad.cli.common import (
    CellOption,
    DateFormatOption,
    EncodingOption,
    JsonOption,
    ModelArgument,
    print_json,
    say,
    score_lines,
)
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.source import Source


def evaluate(
    path: ModelArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Data of the kind that it was trained on.")],
    target: Annotated[Path | None, typer.Argument(metavar="TARGET.wav", help="For an audio model.")] = None,
    last: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Score only a series' last N rows; the rest is history."),
    ] = None,
    cell: CellOption = None,
    encoding: EncodingOption = None,
    date_format: DateFormatOption = None,
    json: JsonOption = False,
) -> None:
    """Score a model on a file, beside a plain baseline."""
    model = load_model(path, cell)
    score = model.evaluate_file(
        Source(file, encoding, date_format), None if target is None else Source(target), last
    )
    if json:
        print_json(score.summary())
    for line in score_lines(score):
        (say if json else print)(line)
