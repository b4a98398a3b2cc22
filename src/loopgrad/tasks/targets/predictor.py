"""What classifiers and regressions share: a result for each row, and the choice of validation rows."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from loopgrad.graph.types import Array
from loopgrad.readers import Column, Table
from loopgrad.readers.arguments import option
from loopgrad.readers.source import Source
from loopgrad.readers.table import counted
from loopgrad.tasks.model import Data, Meta, Model, Weights
from loopgrad.tasks.pictures import Confusion, Curves
from loopgrad.tasks.score import Score

VALIDATION_SHARE = 0.15
VALIDATION_ROWS = 1500  # enough to put the standard error of an accuracy near 0.01
LEAST_VALIDATION_SHARE = 0.02

Cells: TypeAlias = Sequence[Any] | np.ndarray
"""One column of what ``loopgrad predict`` writes."""


class Predictor(Model):
    """A model that gives one class or one number for each row.

    A value passes through three forms. The net's last layer gives *logits*. ``activation`` makes *outputs* of
    them: probabilities, or the target's standard scores. ``reported`` makes the *results* that users see:
    probabilities ``(rows, classes)``, or values ``(rows,)`` in the target's units.
    """

    @abstractmethod
    def predict(self, data: Data) -> np.ndarray:
        """Each row's likeliest label, or its value: ``(rows,)``."""

    def probabilities(self, data: Data) -> np.ndarray:
        """A classifier's probabilities, ``(rows, classes)``. A regression has none, and raises an error."""
        raise ValueError("this model is a regression, so it has no classes; use predict")

    @classmethod
    def reads(cls, meta: Meta) -> bool:
        """False, so that loading a file never picks a class that lacks ``Classifier`` or ``Regressor``.

        Those two override this, and each accepts the files whose meta is of its kind.
        """
        return False

    def decode(self, weights: Weights, inputs: Array, ys: Array, lengths: Array | None) -> Array:
        """The last stage of ``forward``: from the net's values ``ys`` to probabilities or unscaled values."""
        return self.in_units(self.activation(self.logits(weights, inputs, ys, lengths)))

    # What the net defines.

    @abstractmethod
    def logits(self, weights: Weights, inputs: Array, ys: Array, lengths: Array | None) -> Array:
        """The last layer's values, ``(rows, output_count)``. The arguments are those of ``decode``."""

    @abstractmethod
    def results(self, data: Data) -> np.ndarray:
        """Reads users' data and runs the net: each row's probabilities, or its value."""

    # What ``Classifier`` and ``Regressor`` define.

    @property
    @abstractmethod
    def output_count(self) -> int:
        """The width of the last layer: the number of classes, or 1."""

    @abstractmethod
    def activation(self, logits: Array) -> Array:
        """From logits to outputs, which keep their shape."""

    def in_units(self, outputs: Array) -> Array:
        """From outputs to what ``forward`` gives, which keeps their shape.

        A classifier's probabilities need no change. A regression overrides this to undo its target's scaling.
        """
        return outputs

    def reported(self, outputs: np.ndarray) -> np.ndarray:
        """From outputs to the results that users see. Only a regression has anything to change."""
        return outputs

    @abstractmethod
    def summed_loss(self, logits: Array, wanted: Array) -> Array:
        """The training loss, summed over the rows. ``wanted`` has class indices or standard scores."""

    @abstractmethod
    def score(self, results: np.ndarray, actual: np.ndarray, remarks: Sequence[str] = ()) -> Score:
        """Scores results against class indices or values.

        The score's ``loss`` is a row's mean negative log-likelihood, up to a constant.
        """

    @abstractmethod
    def score_column(self, results: np.ndarray, table: Table, column: Column) -> Score:
        """Scores results against a table's column of targets. Rows without one are left out, with a note."""

    @abstractmethod
    def own_columns(self, results: np.ndarray) -> dict[str, Cells]:
        """The columns of predictions that ``loopgrad predict`` writes."""

    @abstractmethod
    def picture(self, results: np.ndarray, actual: np.ndarray) -> Confusion | Curves:
        """The report's picture of the validation rows."""

    # Shared by the commands.

    def prediction_columns(self, results: np.ndarray, copied: Mapping[str, Cells]) -> dict[str, Cells]:
        """The columns ``copied`` from the input, renamed where they would clash, and then the predictions."""
        own = self.own_columns(results)
        return {f"{name} (input)" if name in own else name: cells for name, cells in copied.items()} | own

    def refuse_options(self, target: Source | None, last: int | None) -> None:
        """Refuses the arguments of ``evaluate_file`` that are for audio and series."""
        if target is not None or last is not None:
            raise ValueError(
                f"a {self.kind} model is scored on one whole file: no second file and no {option('last')}"
            )


def split(
    codes: np.ndarray, rng: np.random.Generator, order: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Splits rows into those that train and those that validate, stratified by class.

    Args:
        codes: ``(rows,)``, each row's class index. A row with a negative one neither trains nor validates.
        rng: Chooses the validation rows, if there is no order.
        order: The rows from first to latest, if they follow one another in time. The latest then validate;
            each class's own latest, if a class would otherwise lose most of its rows.

    Returns:
        The sorted indices of the training rows and of the validation rows.
    """
    rows = rng.permutation(np.flatnonzero(codes >= 0)) if order is None else order[codes[order] >= 0]
    counts, places = np.bincount(codes[rows]), np.arange(len(rows))
    share = min(VALIDATION_SHARE, max(LEAST_VALIDATION_SHARE, VALIDATION_ROWS / len(rows)))
    if order is not None:
        latest = places >= len(rows) - max(1, round(share * len(rows)))
        if np.all(np.bincount(codes[rows[latest]], minlength=len(counts)) <= counts / 2):
            return np.sort(rows[~latest]), np.sort(rows[latest])

    rows = rows[np.argsort(codes[rows], kind="stable")]  # class by class
    class_sizes = counts[codes[rows]]
    if order is None:  # Evenly spaced rows give each class the same share.
        validates = np.diff(np.floor(np.arange(len(rows) + 1) * share + 0.5)) > 0
    else:
        from_class_end = np.cumsum(counts)[codes[rows]] - places
        validates = from_class_end <= share * class_sizes + 0.5
    validates &= class_sizes > 1  # A class's only row must train.
    if not validates.any():
        validates[np.argmax(class_sizes)] = True
    return np.sort(rows[~validates]), np.sort(rows[validates])


def note_unlabelled(table: Table, lacking: np.ndarray, what: str = "a label") -> None:
    """Notes on the table that the rows where ``lacking`` is true are left out, for want of ``what``."""
    if len(rows := np.flatnonzero(lacking)):
        table.note(
            f"left out for want of {what}: {counted(len(rows), 'row')}, the first on {table.place(rows[0])}"
        )
