"""One class or number for each sequence, of numbers or of characters.

``examples`` reads the sequences, ``model`` is the net, ``kernels`` and ``read_out`` are the random
convolutions that help it on numbers, and ``task`` trains them.
"""

from loopgrad.tasks.sequences.examples import Examples
from loopgrad.tasks.sequences.model import MODELS, SequencesModel, SequencesNet, SequencesRegressor
from loopgrad.tasks.sequences.task import SequencesTask, train_sequences

__all__ = [
    "MODELS",
    "Examples",
    "SequencesModel",
    "SequencesNet",
    "SequencesRegressor",
    "SequencesTask",
    "train_sequences",
]
