"""A target of labels: its classes, the score and the predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import loopgrad as lg
from loopgrad.readers import Column, Table
from loopgrad.readers.levels import MISSING, find_levels, level_codes
from loopgrad.readers.table import counted, listed
from loopgrad.tasks.pictures import Confusion
from loopgrad.tasks.score import Score
from loopgrad.tasks.targets.predictor import Predictor, note_unlabelled, split

MOST_CLASSES = 5000


class Labelled:
    """A column of labels, as class indices, with its rows split for training and validation."""

    def __init__(self, table: Table, column: Column, seed: int, order: np.ndarray | None = None) -> None:
        self.names = find_levels(table, column, labels=True)
        self.actual = self.wanted = codes = level_codes(column, self.names)
        counts = np.bincount(codes[codes >= 0], minlength=len(self.names))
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
        note_unlabelled(table, codes == MISSING)
        self.training, self.validation = split(codes, np.random.default_rng(seed), order)
        if lone := [repr(self.names[code]) for code in np.flatnonzero(counts == 1)]:
            table.note(f"column {column.name!r}: only one row has the label {listed(lone)}")
        self.shares = np.bincount(codes[self.training]) / len(self.training)
        self.meta = {
            "labels": self.names,
            "commonest": int(self.shares.argmax()),
            "numeric_labels": column.floats is not None,
        }
        could_be_measured = column.holds == "numbers" and len(self.names) > 2
        self.notes = [
            f"{column.name}: the target, with {len(self.names):,} classes ({listed(self.names)})"
            + ("; if these are measurements, pass --regression" if could_be_measured else ""),
            f"{len(self.training):,} rows train and {len(self.validation):,} validate",
        ]

    def matrix(self, rows: np.ndarray) -> np.ndarray:
        """(rows, classes), with a 1 for each row's class."""
        return (self.wanted[rows, None] == np.arange(len(self.names))).astype(np.float32)


class Classifier(Predictor):
    """``meta`` has ``labels``, the classes in the order of the outputs."""

    @classmethod
    def reads(cls, meta: dict[str, Any]) -> bool:
        return "labels" in meta

    @property
    def output_count(self) -> int:
        return len(self.meta["labels"])

    def probabilities(self, data: Any) -> np.ndarray:
        """(rows, classes), in the order of ``labels``."""
        return self.results(data)

    @property
    def labels(self) -> np.ndarray:
        names = self.meta["labels"]
        if not self.meta["numeric_labels"]:
            return np.array(names)
        numbers = np.array(names, float)
        return numbers if (numbers % 1).any() else numbers.astype(int)

    def activation(self, logits: Any) -> Any:
        return lg.softmax(logits)

    def summed_loss(self, logits: Any, wanted: Any) -> Any:
        return np.sum(lg.cross_entropy(logits, wanted))

    def predict(self, data: Any) -> np.ndarray:
        """The likeliest label of each row."""
        return self.labels[self.probabilities(data).argmax(axis=1)]

    def own_columns(self, probabilities: np.ndarray) -> dict[str, Any]:
        labels = self.meta["labels"]
        own = {"prediction": [labels[code] for code in probabilities.argmax(axis=1)]}
        return own | {f"p({label})": column for label, column in zip(labels, probabilities.T)}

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
        note_unlabelled(table, codes == MISSING)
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

    def picture(self, probabilities: np.ndarray, codes: np.ndarray) -> Confusion:
        return Confusion(self.meta["labels"], codes, probabilities.argmax(axis=1))
