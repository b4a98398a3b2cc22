"""``loopgrad train text``: trains a model of the next character, and prints a sample of it."""

from pathlib import Path
from typing import Annotated

import typer

from loopgrad import parallel
from loopgrad.cli.common import say
from loopgrad.cli.option_groups import with_option_groups
from loopgrad.cli.reading import EncodingOption
from loopgrad.cli.training import TrainingOptions
from loopgrad.readers.source import Source
from loopgrad.tasks.settings import Choices
from loopgrad.tasks.task import Earlier
from loopgrad.tasks.text import MODELS, TextModel, TextTask, built_in_text, read_text

_QUICK = {"epochs": 4}  # A first try should end within a minute on a laptop.


@with_option_groups
def text(
    file: Annotated[
        Path | None,
        typer.Argument(metavar="FILE", help="Plain text; without it, Python's own help topics."),
    ] = None,
    encoding: EncodingOption = None,
    *,
    options: TrainingOptions,
) -> None:
    """Learn to predict the next character. The last 10% of the text validates."""

    def build(choices: Choices, earlier: Earlier) -> TextTask:
        if file is None:
            return TextTask(built_in_text(), _QUICK | choices, earlier)
        return TextTask(read_text(Source(file, encoding)), choices, earlier)

    run = options.train(
        build, MODELS, inputs=[] if file is None else [file], name="" if file else "python-help"
    )
    if parallel.connect().rank == 0:
        assert isinstance(run.model, TextModel)
        (say if options.json else print)("\n" + run.model.sample(length=300, seed=run.model.settings.seed))
