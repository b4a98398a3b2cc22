"""One label or number for each sequence, of numbers or of characters."""

from loopgrad.tasks.sequences.examples import Examples, is_ts
from loopgrad.tasks.sequences.model import SequencesModel, SequencesRegressor
from loopgrad.tasks.sequences.task import MODELS, SequencesTask, train_sequences

__all__ = [
    "MODELS",
    "Examples",
    "SequencesModel",
    "SequencesRegressor",
    "SequencesTask",
    "is_ts",
    "train_sequences",
]
