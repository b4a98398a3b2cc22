"""A target of measurements: how it is told from labels, scaled, scored and predicted."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad.readers import Column, Table, columns
from loopgrad.readers.features import Feature
from loopgrad.tasks.pictures import Curves
from loopgrad.tasks.scaling import moments
from loopgrad.tasks.score import Score
from loopgrad.tasks.targets.predictor import Predictor, note_unlabelled, split

FEWEST_ROWS = 8
PICTURED = 300  # rows
_LABEL_WORDS = {"class", "label", "category", "code", "id"}


def holds_labels(table: Table, column: Column, graded: bool = True) -> bool:
    """Whether a target has labels, and not measurements.

    Words do, as do two whole numbers, and whole numbers under a name such as ``class``. If ``graded``, so do
    a few numbers that recur, and codes that count from 0 or 1 without a gap, each on several rows.
    """
    if column.holds != "numbers":
        return column.holds != "nothing"
    numbers = column.numbers[~np.isnan(column.numbers)]
    values, counts = np.unique(numbers, return_counts=True)
    is_whole, repeats = not (values % 1).any(), len(numbers) / len(values)
    is_named = bool(_LABEL_WORDS.intersection(columns.name_words(column.name)[-1:]))
    if is_whole and (len(values) == 2 or (is_named and repeats >= 2)):
        return True
    is_few = (len(values) <= 10 and repeats >= 2) or (is_whole and len(values) <= 20 and repeats >= 4)
    are_codes = is_whole and values[0] in (0, 1) and np.ptp(values) < len(values) and counts.min() > 1
    return graded and bool(is_few or are_codes)


def number_target(table: Table, column: Column) -> Feature:
    """Checks that a column can be the target of a regression, and records how its numbers are written."""
    if column.holds != "numbers":
        raise ValueError(
            f"{table.origin}: column {column.name!r} has no numbers to predict; name the target with --target"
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
    """A column of measurements, with its rows split for training and validation."""

    def __init__(self, table: Table, column: Column, seed: int, order: np.ndarray | None = None) -> None:
        name = f"{table.origin}: column {column.name!r}"
        written = number_target(table, column)
        self.actual = values = table.numbers(column)
        known = ~np.isnan(values)
        if known.sum() < FEWEST_ROWS:
            raise ValueError(f"{name} has {known.sum()} values; a regression needs at least {FEWEST_ROWS}")
        note_unlabelled(table, ~known, "a target")
        self.training, self.validation = split(np.where(known, 0, -1), np.random.default_rng(seed), order)
        (mean,), (spread,) = moments(values[self.training, None])
        if not spread:
            raise ValueError(f"{name} has {mean:g} in every training row, so there is nothing to learn")
        self.wanted = ((values - mean) / spread).astype(np.float32)
        self.meta = {
            "target": column.name,
            "target_mean": float(mean),
            "target_spread": float(spread),
            "target_decimal": written["spelling"],
        }
        span = f"from {np.nanmin(values):g} to {np.nanmax(values):g}"
        self.notes = [
            f"{column.name}: the target, a measurement {span}"
            + ("" if (values[known] % 1).any() else "; if these are labels, pass --classes"),
            f"{len(self.training):,} rows train and {len(self.validation):,} validate",
        ]

    def matrix(self, rows: np.ndarray) -> np.ndarray:
        return self.wanted[rows, None]


class Regressor(Predictor):
    """``forward`` gives (rows, 1), in the target's units."""

    format_version = 2
    output_count = 1

    @classmethod
    def reads(cls, meta: dict[str, Any]) -> bool:
        return "labels" not in meta

    def activation(self, logits: Any) -> Any:
        return logits

    def summed_loss(self, logits: Any, wanted: Any) -> Any:
        return np.sum((logits[:, 0] - wanted) ** 2)

    def in_units(self, outputs: Any) -> Any:
        return self.meta["target_mean"] + self.meta["target_spread"] * outputs

    def reported(self, outputs: np.ndarray) -> np.ndarray:
        return self.in_units(outputs[:, 0].astype(float))

    def predict(self, data: Any) -> np.ndarray:
        """A value for each row."""
        return self.results(data)

    def own_columns(self, results: np.ndarray) -> dict[str, Any]:
        return {"prediction": results}

    def score(self, results: np.ndarray, actual: np.ndarray, remarks: Sequence[str] = ()) -> Score:
        score = rmse_score(results, actual, self.meta["target_mean"])
        return replace(
            score, loss=math.log(score.value / self.meta["target_spread"] + 1e-12), remarks=remarks
        )

    def score_column(self, results: np.ndarray, table: Table, column: Column) -> Score:
        if len(column) != len(results):
            raise ValueError(f"there are {len(results):,} rows but {len(column):,} targets")
        if column.holds != "numbers":
            raise ValueError(f"{table.origin}: column {column.name!r} has no numbers to score against")
        actual = table.numbers(column, self.meta["target_decimal"])
        note_unlabelled(table, missing := np.isnan(actual), "a target")
        return self.score(results[~missing], actual[~missing], table.notes)

    def picture(self, results: np.ndarray, actual: np.ndarray) -> Curves:
        ranks = np.unique(np.linspace(0, len(actual) - 1, PICTURED).astype(int))
        rows = np.argsort(actual, kind="stable")[ranks]
        lines = {"actual": (ranks + 1, actual[rows]), "predicted": (ranks + 1, results[rows])}
        return Curves(
            "Predictions on the validation part", "rows, by actual value", self.meta["target"], lines
        )
