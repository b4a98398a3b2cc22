"""What classifiers and regressions share: one result for each row, and a part of the rows to validate."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.source import Source
from loopgrad.readers.table import counted
from loopgrad.tasks.model import Model, Weights
from loopgrad.tasks.pictures import Confusion, Curves
from loopgrad.tasks.score import Score

VALIDATION_SHARE = 0.15
VALIDATION_ROWS = 1500  # enough to put the standard error of an accuracy near 0.01


class Predictor(Model):
    """The net ends in ``logits``. ``activation`` makes outputs of them, and ``reported`` results."""

    @classmethod
    def reads(cls, meta: dict[str, Any]) -> bool:
        return False

    @property
    @abstractmethod
    def output_count(self) -> int: ...

    @abstractmethod
    def logits(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any: ...

    @abstractmethod
    def activation(self, logits: Any) -> Any:
        """Probabilities, or the target's standard scores."""

    @abstractmethod
    def summed_loss(self, logits: Any, wanted: Any) -> Any: ...

    def in_units(self, outputs: Any) -> Any:
        return outputs

    def reported(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def decode(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any:
        return self.in_units(self.activation(self.logits(weights, inputs, ys, lengths)))

    @abstractmethod
    def results(self, data: Any) -> np.ndarray:
        """Each row's probabilities, or its value."""

    @abstractmethod
    def score(self, results: np.ndarray, actual: np.ndarray, remarks: Sequence[str] = ()) -> Score:
        """Its ``loss`` is a row's negative log-likelihood, up to a constant."""

    @abstractmethod
    def score_column(self, results: np.ndarray, table: Table, column: Column) -> Score: ...

    @abstractmethod
    def own_columns(self, results: np.ndarray) -> dict[str, Any]: ...

    @abstractmethod
    def picture(self, results: np.ndarray, actual: np.ndarray) -> Confusion | Curves: ...

    def prediction_columns(self, results: np.ndarray, ids: dict[str, Any]) -> dict[str, Any]:
        own = self.own_columns(results)
        return {f"{name} (input)" if name in own else name: cells for name, cells in ids.items()} | own

    def refuse_options(self, target: Source | None, last: int | None) -> None:
        if target is not None or last is not None:
            raise ValueError(f"a {self.kind} model is scored on one whole file: no second file and no --last")


def split(
    codes: np.ndarray, rng: np.random.Generator, order: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that train and those that validate. A row with a negative code does neither.

    Every class gives validation the same share of its rows, and keeps at least one to train on. With the
    rows' ``order`` in time the latest validate; each class's latest, where one would lose most of its rows.
    """
    rows = rng.permutation(np.flatnonzero(codes >= 0)) if order is None else order[codes[order] >= 0]
    counts, share = np.bincount(codes[rows]), min(VALIDATION_SHARE, max(0.02, VALIDATION_ROWS / len(rows)))
    latest = np.arange(len(rows)) >= len(rows) - max(1, round(share * len(rows)))
    if order is not None and np.all(np.bincount(codes[rows[latest]], minlength=len(counts)) <= counts / 2):
        return np.sort(rows[~latest]), np.sort(rows[latest])
    rows = rows[np.argsort(codes[rows], kind="stable")]
    if order is None:
        held = np.diff(np.floor(np.arange(len(rows) + 1) * share + 0.5)) > 0
    else:
        held = (np.cumsum(counts)[codes[rows]] - np.arange(len(rows))) <= share * counts[codes[rows]] + 0.5
    held &= counts[codes[rows]] > 1
    if not held.any():
        held[np.argmax(counts[codes[rows]])] = True
    return np.sort(rows[~held]), np.sort(rows[held])


def note_unlabelled(table: Table, lacking: np.ndarray, what: str = "a label") -> None:
    if len(rows := np.flatnonzero(lacking)):
        table.note(
            f"left out for want of {what}: {counted(len(rows), 'row')}, the first on {table.place(rows[0])}"
        )
