"""What the two classifiers share: labels, the split for validation, the score and the predictions."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

import loopgrad as lg
from loopgrad.readers import Column, Table
from loopgrad.readers.table import counted, listed
from loopgrad.tasks.levels import MISSING, find_levels, level_codes
from loopgrad.tasks.model import Model, Weights
from loopgrad.tasks.pictures import Confusion
from loopgrad.tasks.source import Source
from loopgrad.tasks.task import Score

MOST_CLASSES = 5000
VALIDATION_SHARE = 0.15
VALIDATION_ROWS = 1500  # enough to put the standard error of an accuracy near 0.01


class Labelled:
    """A column of labels, as class indices, with its rows split for training and validation."""

    def __init__(self, table: Table, column: Column, seed: int) -> None:
        self.names = find_levels(table, column, labels=True)
        self.codes = level_codes(column, self.names)
        counts = np.bincount(self.codes[self.codes >= 0], minlength=len(self.names))
        name = f"{table.origin}: column {column.name!r}"
        if len(self.names) < 2:
            raise ValueError(
                f"{name} has {listed(self.names) or 'no label'} in every row; two classes are needed"
            )
        if len(self.names) > min(MOST_CLASSES, counts.sum() / 2):
            raise ValueError(
                f"{name} has {len(self.names):,} different values in {counts.sum():,} rows, too many to be "
                "classes; name the column of labels with --target"
            )
        note_unlabelled(table, self.codes)
        self.training, self.validation = _split(self.codes, counts, np.random.default_rng(seed))
        if lone := [repr(self.names[code]) for code in np.flatnonzero(counts == 1)]:
            table.note(f"column {column.name!r}: only one row has the label {listed(lone)}")
        self.shares = np.bincount(self.codes[self.training]) / len(self.training)
        self.meta = {
            "labels": self.names,
            "commonest": int(self.shares.argmax()),
            "numeric_labels": column.floats is not None,
        }
        self.notes = [
            f"{column.name}: the target, with {len(self.names):,} classes ({listed(self.names)})",
            f"{len(self.training):,} rows train and {len(self.validation):,} validate",
        ]


def _split(codes: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Every class gives validation the same share of its rows, and keeps at least one to train on."""
    rows = rng.permutation(np.flatnonzero(codes >= 0))
    rows = rows[np.argsort(codes[rows], kind="stable")]
    share = min(VALIDATION_SHARE, max(0.02, VALIDATION_ROWS / len(rows)))
    held = np.diff(np.floor(np.arange(len(rows) + 1) * share + 0.5)) > 0
    held &= counts[codes[rows]] > 1
    if not held.any():
        held[np.argmax(counts[codes[rows]])] = True
    return np.sort(rows[~held]), np.sort(rows[held])


def note_unlabelled(table: Table, codes: np.ndarray) -> None:
    if len(rows := np.flatnonzero(codes == MISSING)):
        table.note(
            f"left out for want of a label: {counted(len(rows), 'row')}, the first on {table.place(rows[0])}"
        )


class Classifier(Model):
    """``meta`` has ``labels``, the classes in the order of the outputs."""

    @abstractmethod
    def logits(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any: ...

    @abstractmethod
    def probabilities(self, data: Any) -> np.ndarray:
        """(rows, classes), in the order of ``labels``."""

    @property
    def labels(self) -> np.ndarray:
        names = self.meta["labels"]
        if not self.meta["numeric_labels"]:
            return np.array(names)
        numbers = np.array(names, float)
        return numbers if (numbers % 1).any() else numbers.astype(int)

    def decode(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any:
        return lg.softmax(self.logits(weights, inputs, ys, lengths))

    def predict(self, data: Any) -> np.ndarray:
        """The likeliest label of each row."""
        return self.labels[self.probabilities(data).argmax(axis=1)]

    def prediction_columns(self, probabilities: np.ndarray, ids: dict[str, Any]) -> dict[str, Any]:
        labels = self.meta["labels"]
        own = {"prediction": [labels[code] for code in probabilities.argmax(axis=1)]}
        own |= {f"p({label})": column for label, column in zip(labels, probabilities.T)}
        return {f"{name} (input)" if name in own else name: cells for name, cells in ids.items()} | own

    def score(self, probabilities: np.ndarray, codes: np.ndarray, remarks: Sequence[str] = ()) -> Score:
        """A negative code is a label that the model does not know, and counts as wrong."""
        chances = np.where(codes >= 0, probabilities[np.arange(len(codes)), np.maximum(codes, 0)], 0)
        loss = float(-np.log(np.maximum(chances, 1e-12)).mean())
        accuracy = float((probabilities.argmax(axis=1) == codes).mean())
        baseline = float((codes == self.meta["commonest"]).mean())
        extra = {"cross_entropy": loss}
        return Score("accuracy", accuracy, baseline, len(codes), "the commonest class", loss, extra, remarks)

    def score_column(self, probabilities: np.ndarray, table: Table, column: Column) -> Score:
        if len(column) != len(probabilities):
            raise ValueError(f"there are {len(probabilities):,} rows but {len(column):,} labels")
        codes = level_codes(column, self.meta["labels"])
        note_unlabelled(table, codes)
        if not (codes >= 0).any():
            raise ValueError(
                f"{table.origin}: no row of column {column.name!r} has one of the model's labels "
                f"({listed(self.meta['labels'])})"
            )
        if len(new := np.flatnonzero(codes < MISSING)):
            table.note(
                f"counted as wrong, with a label that training did not see: {counted(len(new), 'row')} "
                f"(first {column.cell(new[0])!r} on {table.place(new[0])})"
            )
        return self.score(probabilities[codes != MISSING], codes[codes != MISSING], table.notes)

    def confusion(self, probabilities: np.ndarray, codes: np.ndarray) -> Confusion:
        return Confusion(self.meta["labels"], codes, probabilities.argmax(axis=1))

    def refuse_options(self, target: Source | None, last: int | None) -> None:
        if target is not None or last is not None:
            raise ValueError(f"a {self.kind} model is scored on one whole file: no second file and no --last")
