"""Opens a model file of any kind. This is the one module that imports every kind of task."""

from typing import Any

from loopgrad.storage import PathLike
from loopgrad.tasks import audio, sequences, series, table, text
from loopgrad.tasks.file_format import Checkpoint, read_file
from loopgrad.tasks.model import Model
from loopgrad.tasks.restoring import CellChoice, restore

MODELS: tuple[type[Model], ...] = (
    *text.MODELS,
    *table.MODELS,
    *series.MODELS,
    *sequences.MODELS,
    *audio.MODELS,
)


def load_model(path: PathLike, cell: CellChoice = None) -> Any:
    """Opens a file that ``loopgrad train``, ``out=`` or ``model.save`` wrote. No code in it is run.

    Args:
        path: The model file, of this release or an earlier one.
        cell: For a model with your own cell, that cell again: its class, or ``"FILE.py:NAME"``.

    Returns:
        A ``Model``. Its class and methods depend on the file, so a type checker takes it as it comes.

    Raises:
        ValueError: If the file is damaged, is no model, has a newer format, or needs another ``cell``.

    Examples:
        >>> from loopgrad.tasks.model_file import load_model
        >>> from loopgrad.tasks.table import train_table
        >>> run = train_table(np.arange(20) / 3, ["low"] * 10 + ["high"] * 10, epochs=1, out="m.safetensors")
        >>> load_model("m.safetensors").labels.tolist()
        ['high', 'low']
    """
    return read(path, cell)[0]


def read(path: PathLike, cell: CellChoice = None) -> tuple[Model, Checkpoint | None]:
    """Opens a model file, and gives its model and its training checkpoint, which is None if it has none.

    ``cell`` names the user's own cell again, for a model that has one, since opening a file runs no code.
    """
    stored, checkpoint = read_file(path)
    return restore(path, stored, checkpoint, MODELS, cell), checkpoint
