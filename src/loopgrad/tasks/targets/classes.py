"""A target of labels: its classes for a task, and the softmax, score and predictions for a model."""

from collections.abc import Sequence

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.graph.types import Array
from loopgrad.readers import Column, Table
from loopgrad.readers.arguments import option
from loopgrad.readers.levels import MISSING, UNSEEN, find_levels, level_codes
from loopgrad.readers.table import as_column, counted, listed
from loopgrad.tasks.continuing import grown
from loopgrad.tasks.model import Data, Meta
from loopgrad.tasks.pictures import Confusion
from loopgrad.tasks.score import Score
from loopgrad.tasks.targets.predictor import Cells, Predictor, note_unlabelled, split

MOST_CLASSES = 5000


class Labelled:
    """A column of labels as class indices, with its rows split for training and validation.

    Attributes:
        names: The classes, in the order of the model's outputs. An earlier model's come first.
        actual: ``(rows,)``, each row's class index, negative if it has no label. Scores compare with this.
        wanted: What the loss compares with, which for labels is ``actual``.
        training: The indices of the rows that train.
        validation: The indices of the rows that validate.
        shares: Each class's share of the training rows.
        meta: What the model keeps of the target.
        notes: Lines for the user on the target and the split.
    """

    def __init__(
        self,
        table: Table,
        column: Column,
        seed: int,
        order: np.ndarray | None = None,
        earlier: Meta | None = None,
    ) -> None:
        """Finds the column's classes, checks that they can be learned, and splits the rows by ``seed``.

        ``order`` lists the rows from first to latest, if they follow one another in time; the latest then
        validate. ``earlier`` is the meta of a model that the run starts from, whose classes keep their
        indices.
        """
        old = earlier["labels"] if earlier else []
        new = unseen_levels(find_levels(table, column, labels=True), old)
        self.names = [*old, *new]
        self.actual = self.wanted = codes = level_codes(column, self.names)
        counts = np.bincount(codes[codes >= 0], minlength=len(self.names))
        where = f"{table.origin}: column {column.name!r}"
        if len(self.names) < 2:
            raise ValueError(
                f"{where} has {listed(self.names) or 'no label'} in every row; two classes are needed"
            )
        if len(self.names) > MOST_CLASSES or len(new) > counts.sum() / 2:
            raise ValueError(
                f"{where} has {len(new):,} {'new' if old else 'different'} values in {counts.sum():,} rows, "
                f"too many to be classes; name the column of labels with {option('target')}"
            )
        if counts.sum() < 2:
            raise ValueError(f"{where} has {counted(counts.sum(), 'label')}; training needs at least 2")
        note_unlabelled(table, codes == MISSING)
        self.training, self.validation = split(codes, np.random.default_rng(seed), order)
        if lone := [repr(self.names[code]) for code in np.flatnonzero(counts == 1)]:
            table.note(f"column {column.name!r}: only one row has the label {listed(lone)}")
        self.shares = np.bincount(codes[self.training]) / len(self.training)
        are_numbers = column.floats is not None
        if earlier:
            are_numbers = earlier["numeric_labels"] and (are_numbers or not new)
        self.meta = {
            "labels": self.names,
            "commonest": int(self.shares.argmax()),
            "numeric_labels": are_numbers,
        }

        self.notes = [f"{column.name}: the target, with {len(self.names):,} classes ({listed(self.names)})"]
        if column.holds == "numbers" and len(self.names) > 2 and not old:
            self.notes[0] += f"; if these are measurements, pass {option('classes', False)}"
        if old and new:
            self.notes.append(f"classes that are new to the model: {listed(new)}")
        if absent := [name for name, count in zip(self.names, counts) if not count]:
            self.notes.append(f"no row here has the label {listed(absent)}, which the model may forget")
        self.notes.append(f"{len(self.training):,} rows train and {len(self.validation):,} validate")

    def matrix(self, rows: np.ndarray) -> np.ndarray:
        """Those rows' targets for a ridge regression: one-hot, ``(rows, classes)``."""
        return (self.wanted[rows, None] == np.arange(len(self.names))).astype(np.float32)

    def continued(self, head: nn.Linear) -> nn.Linear:
        """An earlier model's last layer, with an output for each new class.

        Its logit starts as the mean of the others, so that no row's likeliest class changes.
        """
        assert head.bias is not None
        weight, bias = (grown(x, len(self.names), x.mean(axis=0)) for x in (head.weight, head.bias))
        return head.replace(weight=weight, bias=bias)


def unseen_levels(levels: list[str], known: list[str]) -> list[str]:
    """The levels that are not among the ``known`` ones, under any spelling.

    A level is one distinct value of a column of labels or categories. When training goes on from an earlier
    model, these are the ones that it must make room for.
    """
    if not known or not levels:
        return levels
    codes = level_codes(as_column("", levels), known)
    # A word such as NA reads as missing here, but whoever found it to be a level has the last word.
    return [level for level, code in zip(levels, codes) if code in (UNSEEN, MISSING)]


class Classifier(Predictor):
    """A model whose outputs are the probabilities of the classes that ``meta["labels"]`` names."""

    @property
    def labels(self) -> np.ndarray:
        """The classes in the order of the outputs: numbers if training was given numbers, or else texts."""
        names = self.meta["labels"]
        if not self.meta["numeric_labels"]:
            return np.array(names)
        numbers = np.array(names, float)
        return numbers if (numbers % 1).any() else numbers.astype(int)

    def predict(self, data: Data) -> np.ndarray:
        """Predicts each row's likeliest class.

        Args:
            data: A table's rows or a list of sequences, given as in training. No target is needed.

        Returns:
            The labels, ``(rows,)``.

        Raises:
            ValueError: If the data lack a column or a channel that the model reads.

        Examples:
            >>> from loopgrad.tasks.table import train_table
            >>> model = train_table(np.arange(40) / 3, ["low"] * 20 + ["high"] * 20, epochs=20).model
            >>> model.predict([0, 13]).tolist()
            ['low', 'high']
        """
        return self.labels[self.probabilities(data).argmax(axis=1)]

    def probabilities(self, data: Data) -> np.ndarray:
        """Gives each row's probability of each class.

        Args:
            data: A table's rows or a list of sequences, given as in training. No target is needed.

        Returns:
            ``(rows, classes)``, in the order of the model's ``labels``.

        Raises:
            ValueError: If the data lack a column or a channel that the model reads.

        Examples:
            >>> from loopgrad.tasks.table import train_table
            >>> model = train_table(np.arange(40) / 3, ["low"] * 20 + ["high"] * 20, epochs=20).model
            >>> model.probabilities([0, 6, 13]).shape
            (3, 2)
        """
        return self.results(data)

    @classmethod
    def reads(cls, meta: Meta) -> bool:
        """Whether a model file with this meta holds a classifier, so that loading picks this class for it."""
        return "labels" in meta

    @property
    def output_count(self) -> int:
        return len(self.meta["labels"])

    def activation(self, logits: Array) -> Array:
        return lg.softmax(logits)

    def summed_loss(self, logits: Array, wanted: Array) -> Array:
        """The training loss: the cross-entropy against the class indices ``wanted``, summed over the rows."""
        return np.sum(lg.cross_entropy(logits, wanted))

    def own_columns(self, probabilities: np.ndarray) -> dict[str, Cells]:
        """The columns that ``loopgrad predict`` writes: the likeliest label, and each class's probability."""
        labels = self.meta["labels"]
        own: dict[str, Cells] = {"prediction": [labels[code] for code in probabilities.argmax(axis=1)]}
        return own | {f"p({label})": column for label, column in zip(labels, probabilities.T)}

    def score(self, probabilities: np.ndarray, codes: np.ndarray, remarks: Sequence[str] = ()) -> Score:
        """The accuracy. A negative code is a label that the model does not know, and counts as wrong."""
        of_right_class = np.where(codes >= 0, probabilities[np.arange(len(codes)), np.maximum(codes, 0)], 0)
        loss = float(-np.log(np.maximum(of_right_class, 1e-12)).mean())
        accuracy = float((probabilities.argmax(axis=1) == codes).mean())
        baseline = float((codes == self.meta["commonest"]).mean())
        extra = {"cross_entropy": loss}
        return Score("accuracy", accuracy, baseline, len(codes), "the commonest class", loss, extra, remarks)

    def score_column(self, probabilities: np.ndarray, table: Table, column: Column) -> Score:
        """Scores probabilities against a table's column of labels, for ``evaluate``.

        Rows without a label are left out, and a label that training did not see counts as wrong. Both get a
        note.
        """
        if len(column) != len(probabilities):
            raise ValueError(f"there are {len(probabilities):,} rows but {len(column):,} labels")
        codes = level_codes(column, self.meta["labels"])
        note_unlabelled(table, codes == MISSING)
        if not (codes >= 0).any():
            raise ValueError(
                f"{table.origin}: no row of column {column.name!r} has one of the model's labels "
                f"({listed(self.meta['labels'])})"
            )
        if len(new := np.flatnonzero(codes == UNSEEN)):
            table.note(
                f"counted as wrong, with a label that training did not see: {counted(len(new), 'row')} "
                f"(first {column.cell(new[0])!r} on {table.place(new[0])})"
            )
        return self.score(probabilities[codes != MISSING], codes[codes != MISSING], table.notes)

    def picture(self, probabilities: np.ndarray, codes: np.ndarray) -> Confusion:
        """The report's confusion matrix, from the validation rows' probabilities and true class indices."""
        return Confusion(self.meta["labels"], codes, probabilities.argmax(axis=1))
