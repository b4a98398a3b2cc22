"""A target of measurements: how it is told from labels, and how it is scaled, scored and predicted."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopgrad import nn
from loopgrad.graph.types import Array
from loopgrad.readers import Column, Table, columns
from loopgrad.readers.arguments import option
from loopgrad.readers.features import Feature
from loopgrad.tasks.model import Data, Meta
from loopgrad.tasks.pictures import Curves
from loopgrad.tasks.scaling import far_note, moments
from loopgrad.tasks.score import Score
from loopgrad.tasks.targets.predictor import Cells, Predictor, note_unlabelled, split

FEWEST_ROWS = 8
PICTURED_ROWS = 300
_LABEL_WORDS = {"class", "label", "category", "code", "id"}


def holds_labels(table: Table, column: Column, graded: bool = True) -> bool:
    """Guesses whether a target column holds labels, and not measurements.

    Words are labels. So are exactly two whole numbers, and whole numbers that recur under a name such as
    ``class``. If ``graded``, so are a few numbers that recur, such as a wine's grades, and codes that count
    from 0 or 1 without a gap, each on several rows.
    """
    if column.holds != "numbers":
        return column.holds != "nothing"
    numbers = column.numbers[~np.isnan(column.numbers)]
    values, counts = np.unique(numbers, return_counts=True)
    are_whole, rows_per_value = not (values % 1).any(), len(numbers) / len(values)
    has_label_name = bool(_LABEL_WORDS.intersection(columns.name_words(column.name)[-1:]))
    if are_whole and (len(values) == 2 or (has_label_name and rows_per_value >= 2)):
        return True
    if not graded:
        return False
    if len(values) <= 10 and rows_per_value >= 2:
        return True
    are_few = len(values) <= 20 and rows_per_value >= 4
    are_codes = values[0] in (0, 1) and np.ptp(values) < len(values) and counts.min() > 1
    return are_whole and bool(are_few or are_codes)


def number_target(table: Table, column: Column) -> Feature:
    """Checks that a column can be the target of a regression, and records how its numbers are written."""
    if column.holds != "numbers":
        raise ValueError(
            f"{table.origin}: column {column.name!r} has no numbers to predict; name the target with "
            f"{option('target')}"
        )
    return Feature(name=column.name, kind="number", spelling=table.decimal_to_keep(column), levels=[])


def rmse_score(predicted: np.ndarray, actual: np.ndarray, training_mean: float | np.ndarray) -> Score:
    """The RMSE of predictions (rows,) beside that of the training mean, which may differ from row to row."""
    rmse, baseline = (math.sqrt(np.mean((actual - guess) ** 2)) for guess in (predicted, training_mean))
    extra = {
        "mae": float(np.mean(np.abs(actual - predicted))),
        "r2": float(1 - rmse**2 / np.var(actual)) if np.ptp(actual) else math.nan,
    }
    return Score("rmse", rmse, baseline, len(actual), "the training mean", extra=extra)


class Measured:
    """A column of measurements, with its rows split for training and validation.

    Attributes:
        actual: ``(rows,)``, the values, NaN where missing. Scores compare with this.
        wanted: The values as standard scores, which the loss compares with.
        training: The indices of the rows that train.
        validation: The indices of the rows that validate.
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
        """Reads the column's numbers as standard scores, and splits the rows by ``seed``.

        ``order`` lists the rows from first to latest, if they follow one another in time; the latest then
        validate. ``earlier`` is the meta of a model that the run starts from, whose spread is kept.
        """
        where = f"{table.origin}: column {column.name!r}"
        decimal = earlier["target_decimal"] if earlier else None
        if decimal is None or column.holds != "numbers":
            decimal = number_target(table, column)["spelling"]
        self.actual = values = table.numbers(column, decimal)
        known = ~np.isnan(values)
        if known.sum() < FEWEST_ROWS:
            raise ValueError(f"{where} has {known.sum()} values; a regression needs at least {FEWEST_ROWS}")
        note_unlabelled(table, ~known, "a target")
        self.training, self.validation = split(np.where(known, 0, -1), np.random.default_rng(seed), order)
        (mean,), (spread,) = moments(values[self.training, None])

        self.notes = [
            f"{column.name}: the target, a measurement from {np.nanmin(values):g} to {np.nanmax(values):g}"
        ]
        self._earlier_mean = 0.0  # as a standard score
        if earlier:  # Its weights need its spread. The mean is the baseline, so it follows the new rows.
            spread = earlier["target_spread"]
            self._earlier_mean = float(earlier["target_mean"] - mean) / spread
            self.notes += far_note([column.name], (values[:, None] - earlier["target_mean"]) / spread)
        elif not spread:
            raise ValueError(f"{where} has {mean:g} in every training row, so there is nothing to learn")
        elif not (values[known] % 1).any():
            self.notes[0] += f"; if these are labels, pass {option('classes', True)}"
        self.notes.append(f"{len(self.training):,} rows train and {len(self.validation):,} validate")
        self.wanted = ((values - mean) / spread).astype(np.float32)
        self.meta = {
            "target": column.name,
            "target_mean": float(mean),
            "target_spread": float(spread),
            "target_decimal": decimal,
        }

    def matrix(self, rows: np.ndarray) -> np.ndarray:
        """Those rows' targets for a ridge regression: standard scores, ``(rows, 1)``."""
        return self.wanted[rows, None]

    def continued(self, head: nn.Linear) -> nn.Linear:
        """An earlier model's last layer, shifted to predict the same values about the new mean."""
        assert head.bias is not None
        return head.replace(bias=head.bias + np.float32(self._earlier_mean))


class Regressor(Predictor):
    """A model whose output is a number. ``forward`` gives ``(rows, 1)``, in the target's units."""

    format_version = 2
    output_count = 1

    def predict(self, data: Data) -> np.ndarray:
        """Predicts each row's value.

        Args:
            data: A table's rows or a list of sequences, given as in training. No target is needed.

        Returns:
            The values in the target's units, ``(rows,)``.

        Raises:
            ValueError: If the data lack a column or a channel that the model reads.

        Examples:
            >>> from loopgrad.tasks.table import train_table
            >>> x = np.arange(40) / 3
            >>> train_table(x, 2 * x + 1, epochs=1).model.predict([5]).round(1)
            array([11.])
        """
        return self.results(data)

    @classmethod
    def reads(cls, meta: Meta) -> bool:
        """Whether a model file with this meta holds a regression, so that loading picks this class for it."""
        return "labels" not in meta

    def activation(self, logits: Array) -> Array:
        """The last layer's values as they are. Only a classifier needs an activation, its softmax."""
        return logits

    def summed_loss(self, logits: Array, wanted: Array) -> Array:
        """The training loss: the squared error against the standard scores ``wanted``, summed over rows."""
        return np.sum((logits[:, 0] - wanted) ** 2)

    def in_units(self, outputs: Array) -> Array:
        """Undoes the target's scaling: the net predicts standard scores, and users get their own units."""
        return self.meta["target_mean"] + self.meta["target_spread"] * outputs

    def reported(self, outputs: np.ndarray) -> np.ndarray:
        """The net's standard scores ``(rows, 1)`` as users see them: ``(rows,)``, in the target's units."""
        return self.in_units(outputs[:, 0].astype(float))

    def own_columns(self, results: np.ndarray) -> dict[str, Cells]:
        """The one column of predictions that ``loopgrad predict`` writes."""
        return {"prediction": results}

    def score(self, results: np.ndarray, actual: np.ndarray, remarks: Sequence[str] = ()) -> Score:
        """The RMSE of the predictions beside that of the training mean, with the loss that ranks epochs."""
        score = rmse_score(results, actual, self.meta["target_mean"])
        # With Gaussian errors of unknown size, the negative log-likelihood is the logarithm of the RMSE.
        loss = math.log(score.value / self.meta["target_spread"] + 1e-12)
        return replace(score, loss=loss, remarks=remarks)

    def score_column(self, results: np.ndarray, table: Table, column: Column) -> Score:
        """Scores predictions against a table's column, for ``evaluate``, skipping rows without a target."""
        if len(column) != len(results):
            raise ValueError(f"there are {len(results):,} rows but {len(column):,} targets")
        if column.holds != "numbers":
            raise ValueError(f"{table.origin}: column {column.name!r} has no numbers to score against")
        actual = table.numbers(column, self.meta["target_decimal"])
        missing = np.isnan(actual)
        note_unlabelled(table, missing, "a target")
        return self.score(results[~missing], actual[~missing], table.notes)

    def picture(self, results: np.ndarray, actual: np.ndarray) -> Curves:
        """The report's plot of predicted and actual values, for a sample of rows sorted by the actual."""
        ranks = np.unique(np.linspace(0, len(actual) - 1, PICTURED_ROWS).astype(int))
        rows = np.argsort(actual, kind="stable")[ranks]
        lines = {"actual": (ranks + 1, actual[rows]), "predicted": (ranks + 1, results[rows])}
        return Curves(
            "Predictions on the validation part", "rows, by actual value", self.meta["target"], lines
        )
