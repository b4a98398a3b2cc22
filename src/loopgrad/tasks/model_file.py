"""Opens a model file of any kind. This is the one module that knows every kind of model."""

from loopgrad.storage import PathLike
from loopgrad.tasks import audio, sequences, series, table, text
from loopgrad.tasks.file_format import Checkpoint, read_file
from loopgrad.tasks.model import Model
from loopgrad.tasks.restoring import CellChoice, restore

MODELS = (*text.MODELS, *table.MODELS, *series.MODELS, *sequences.MODELS, *audio.MODELS)


def load_model(path: PathLike, cell: CellChoice = None) -> Model:
    """Opens a model. That runs no code, so one trained with a user's own cell needs ``cell`` again."""
    return read(path, cell)[0]


def read(path: PathLike, cell: CellChoice = None) -> tuple[Model, Checkpoint | None]:
    """As ``load_model``, with the state of training too if the file has it."""
    stored, checkpoint = read_file(path)
    return restore(path, stored, checkpoint, MODELS, cell), checkpoint
