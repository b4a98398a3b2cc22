"""``loopgrad sample``: writes text with a text model, a character at a time."""

from typing import Annotated

import typer

from loopgrad.cli.common import CellOption, ModelArgument, say
from loopgrad.cli.progress import end_signs
from loopgrad.tasks.model_file import load_model
from loopgrad.tasks.text import UNKNOWN, TextModel


def sample(
    path: ModelArgument,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="How the text begins.")] = "",
    length: Annotated[int, typer.Option(metavar="N", help="Characters to add.")] = 500,
    temperature: Annotated[
        float, typer.Option(metavar="X", help="0 takes the likeliest; more is bolder.")
    ] = 0.8,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The same seed gives the same text.")] = None,
    cell: CellOption = None,
) -> None:
    """Write with a text model: the prompt, then what follows."""
    model = load_model(path, cell)
    if not isinstance(model, TextModel):
        raise ValueError(
            f"{path} is a {model.kind} model, and only text models write; use `loopgrad predict`"
        )
    characters = model.characters(prompt, length, temperature, seed)
    if unseen := int((model.ids(prompt) == UNKNOWN).sum()):
        say(f"The model never saw {unseen} of the prompt's characters, and reads them as one unknown.")
    first = next(characters, "")  # The first takes longest, so signs of life go on until it comes.
    end_signs()
    print(prompt + first, end="")
    for character in characters:
        print(character, end="")
    print()
