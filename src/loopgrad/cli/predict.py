"""``loopgrad predict``: writes a model's predictions for a file, as CSV or as sound."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from loopgrad.cli.common import CellOption, ForceOption, ModelArgument, say
from loopgrad.cli.option_groups import with_option_groups
from loopgrad.cli.reading import ReadingOptions
from loopgrad.readers import Sound
from loopgrad.readers.csv_text import csv_text
from loopgrad.readers.wav import clipped_samples, sound_bytes, sound_format
from loopgrad.storage import write_atomically
from loopgrad.tasks.cells import cell_file
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.paths import check_output, fresh_path


@with_option_groups
def predict(
    path: ModelArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Data of the kind that it was trained on.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where to write; else CSV is printed and a WAV gets a fresh name."),
    ] = None,
    force: ForceOption = False,
    cell: CellOption = None,
    *,
    reading: ReadingOptions,
) -> None:
    """Write a model's labels, forecasts or sound for a file."""
    model = load_model(path, cell)
    if not hasattr(model, "predict_file"):
        raise ValueError(f"{path} is a {model.kind} model, which writes with `loopgrad sample`")
    if out is not None:
        check_output(out, [path, file, cell_file(cell)], force)
    form = sound_format(out) if out is not None and model.kind == "audio" else "WAV"
    result, notes = model.predict_file(reading.source(file))
    for note in notes:
        say(note)
    if isinstance(result, Sound):
        out = out or fresh_path(f"{file.stem}-predicted", ".wav")
        content = sound_bytes(result, form)
        if clipped := clipped_samples(result, form):
            say(
                f"{form} holds nothing past full scale, so {clipped:,} samples are clipped; a .wav keeps them"
            )
    else:
        content = csv_text(result).encode()
    if out is None:
        sys.stdout.buffer.write(content)
    else:
        write_atomically(out, content)
        say(f"Wrote {out}")
