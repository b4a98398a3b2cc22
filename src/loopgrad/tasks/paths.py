"""Names for output files, and checks that writing one will neither fail late nor destroy something."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

import safetensors

from loopgrad.readers.arguments import option


def fresh_path(stem: str | Path, suffix: str) -> Path:
    """The first of ``stem.suffix``, ``stem-2.suffix``, ... that does not exist."""
    name, number = f"{stem}{suffix}", 1
    while os.path.lexists(name):
        number += 1
        name = f"{stem}-{number}{suffix}"
    return Path(name)


def check_picture(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Refuses, before any work, a path for a page or a picture that is unwritable, an input, or a model file.

    An earlier page or picture may be replaced. ``inputs`` are the files that the command reads.
    """
    check_output(path, inputs)
    if path.is_file():
        with contextlib.suppress(safetensors.SafetensorError), safetensors.safe_open(path, framework="np"):
            raise ValueError(f"{path} holds a model; choose another name")


def check_output(path: Path, inputs: Iterable[Path | None] = (), force: bool = True) -> None:
    """Refuses, before any work, a path that cannot be written, or that is one of the ``inputs``.

    Without ``force`` it also refuses any file that exists.
    """
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file to write")
    if path.exists():
        if any(given is not None and Path(given).exists() and path.samefile(given) for given in inputs):
            raise ValueError(
                f"{path} is an input of this command, and is never written over; choose another name"
            )
        if not force:
            raise ValueError(
                f"{path} exists; choose another name, or pass {option('force', True)} to replace it"
            )
        if not path.is_file():  # A device or a pipe is written in place, so its folder does not matter.
            return
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {path}: the folder {folder} is read-only")
