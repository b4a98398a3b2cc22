"""``loopgrad notebooks``: copies the notebooks that come with the package into a folder."""

from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from loopgrad.cli.common import say


def notebooks(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="Where to put them. It is made if need be.")
    ],
    language: Annotated[str, typer.Option(help="The language of the text and the outputs: en or ko.")] = "en",
    solutions: Annotated[
        bool, typer.Option("--solutions", help="Write the notebooks of solutions instead.")
    ] = False,
) -> None:
    """Write three notebooks with exercises on backpropagation. A file that exists is kept."""
    shipped = {x.name: x for x in (resources.files("loopgrad") / "notebooks").iterdir() if x.is_dir()}
    if language not in shipped:
        raise ValueError(f"--language must be {' or '.join(sorted(shipped))}, not {language!r}")
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file; name a folder")
    folder.mkdir(parents=True, exist_ok=True)
    for source in sorted(shipped[language].iterdir(), key=lambda x: x.name):
        if not source.name.endswith(".ipynb") or source.name.endswith("-solutions.ipynb") != solutions:
            continue
        path = folder / source.name
        try:
            with path.open("xb") as file:
                file.write(source.read_bytes())
        except FileExistsError:  # It may hold a student's answers.
            say(f"Kept {path}, which exists already")
        else:
            say(f"Wrote {path}")
