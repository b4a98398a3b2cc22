"""A class or a number for each row of a table: a linear model, with hidden layers on request."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

import loopgrad as lg
from loopgrad import nn
from loopgrad.readers import Table, as_table, columns
from loopgrad.readers.cleaning import cleaned
from loopgrad.readers.features import choose_features, feature_matrix, input_names, number_inputs
from loopgrad.readers.source import Source
from loopgrad.readers.table import as_column
from loopgrad.readers.times.row_order import time_order
from loopgrad.tasks.loop import train
from loopgrad.tasks.model import Model, Weights
from loopgrad.tasks.pictures import Confusion, Curves
from loopgrad.tasks.run import Run
from loopgrad.tasks.scaling import moments, reciprocal
from loopgrad.tasks.score import Score
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.targets.classes import Classifier, Labelled
from loopgrad.tasks.targets.predictor import Predictor
from loopgrad.tasks.targets.regression import Measured, Regressor, holds_labels
from loopgrad.tasks.targets.ridge import affordable, fit_ridge
from loopgrad.tasks.task import FROM_SCRATCH, Batch, Earlier, Task, fingerprint

if TYPE_CHECKING:
    from loopgrad.parallel import World

LIMIT = 6.0  # standard deviations, or as far as training went; one wild cell should not decide a row
GIVEN = "(labels)"  # the column of targets that were given apart
BEND = 2.0  # standard deviations, past which a classifier's inputs grow only as the logarithm
UPDATES = 3000
LAST_FIT = 0.5  # of the best epoch's number
CHUNK = 2**22  # of a hidden layer's values at a time


class TableNet(Predictor):
    """Reads a float32 matrix (rows, inputs) in the table's units, whose columns ``meta["inputs"]`` names."""

    kind = "table"

    @property
    def width(self) -> int:
        """Of what ``encode`` gives."""
        return len(self.meta["inputs"]) * (1 + any(self.meta["flagged"]))

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        if self.settings.layers > 1:  # One layer has no square matrix.
            self.settings.check_size()
        sizes = [self.width]
        sizes += [self.settings.hidden] * self.settings.layers if self.settings.hidden else []
        hidden = tuple(nn.Linear(a, b, rng=rng) for a, b in pairwise(sizes))
        return {"hidden": hidden, "head": nn.Linear(sizes[-1], self.output_count, rng=rng)}

    def encode(self, weights: Weights, inputs: Any) -> Any:
        """Standard scores, 0 where missing; then flags for the inputs that training saw missing."""
        mean, gain, flagged = (np.array(self.meta[key], np.float32) for key in ("mean", "gain", "flagged"))
        missing = np.isnan(inputs)
        reach = np.array(self.meta["reach"], np.float32)
        scaled = np.minimum(np.maximum((np.where(missing, mean, inputs) - mean) * gain, -reach), reach)
        if bend := self.meta["bend"]:
            scaled = bend * np.arcsinh(scaled / bend)
        if not flagged.any():
            return scaled
        return np.concatenate([scaled, np.where(missing, flagged, np.float32(0))], axis=-1)

    def logits(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any:
        for layer in weights["hidden"]:
            ys = lg.relu(layer(ys))
        return weights["head"](ys)

    def example_input(self) -> np.ndarray:
        return np.array([self.meta["mean"]] * 2, np.float32)

    def matrix(self, data: Any) -> np.ndarray:
        """The ``inputs`` of ``forward`` for a table, a DataFrame, a dict of columns or a matrix."""
        table = columns.named_like(as_table(data), self.meta["layout"])
        return feature_matrix(table, self.meta["features"]).astype(np.float32)

    def run(self, weights: Weights, encoded: np.ndarray) -> np.ndarray:
        parts = np.array_split(encoded, 1 + len(encoded) * self.settings.hidden // CHUNK)
        return self.reported(
            np.concatenate([self.activation(self.logits(weights, None, x, None)) for x in parts])
        )

    def results(self, data: Any) -> np.ndarray:
        return self.run(self.weights, self.encode(self.weights, self.matrix(data)))

    def evaluate(self, data: Any, labels: Any = None) -> Score:
        """The score on rows whose targets are given apart, or else are in the target column."""
        table = columns.named_like(as_table(data), self.meta["layout"])
        if labels is None:
            (column,) = columns.needed(table, [self.meta["layout"]["target"]])
        else:
            column = as_column("labels", labels)
        return self.score_column(self.results(table), table, column)

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        self.refuse_options(target, last)
        return self.evaluate(columns.read_like(source, self.meta["layout"]))

    def predict_file(self, source: Source) -> tuple[dict[str, Any], list[str]]:
        """The columns to write, and notes on how the file was read."""
        table = columns.read_like(source, self.meta["layout"])
        used = [feature["name"] for feature in self.meta["features"]]
        ids = columns.id_columns(table, self.meta["layout"], used)
        return self.prediction_columns(self.results(table), ids), table.notes


class TableModel(TableNet, Classifier):
    @property
    def format_version(self) -> int:
        return 2 if self.meta["bend"] else 1


class TableRegressor(TableNet, Regressor):
    """A ridge regression, and a net that learns what that leaves."""

    def fitted_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.width, 1), "bias": (1,)}

    def logits(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any:
        line = ys @ self.fitted["weight"] + self.fitted["bias"]
        return line + self.meta["left"] * super().logits(weights, inputs, ys, lengths)


MODELS = (TableModel, TableRegressor)


class TableTask(Task):
    model: TableNet
    has_last_fit = True

    def __init__(
        self,
        data: Table | Source,
        target: str | int | None,
        ignore: Iterable[str | int],
        choices: dict[str, Any],
        missing: Iterable[Any] = (),
        classes: bool | None = None,
        earlier: Earlier = FROM_SCRATCH,
    ) -> None:
        table = data.table() if isinstance(data, Source) else data
        table = cleaned(
            table, missing, columns.other_columns(table, [], ignore)[1], table.column(target).name
        )
        column = table.column(target)
        seed, classes = Settings(**choices).seed, holds_labels(table, column) if classes is None else classes
        if (
            not classes
            and target is None
            and column.name != GIVEN
            and (kind := columns.id_kind(table, column))
        ):
            raise ValueError(
                f"{table.origin}: its last column, {column.name!r}, is {kind}; name the --target"
            )
        order, why = time_order(table, column, classes)
        self.target = goal = (Labelled if classes else Measured)(table, column, seed, order)
        others, ignored = columns.other_columns(table, [column], ignore)
        features, ids, readings = choose_features(table, others, goal.training)
        if not features:
            raise ValueError(
                f"{table.origin} has no column to learn from. {'; '.join(readings)}"
                + (". For texts, use 'train sequences'" if any("free text" in r for r in readings) else "")
            )
        exact = feature_matrix(table, features, noting_unseen=False)
        self.inputs = exact.astype(np.float32)
        varying, lost = moments(exact)[1], moments(exact - self.inputs)[1]
        for name in np.array(input_names(features))[(varying > 0) & (lost > 0.1 * varying)]:
            table.note(
                f"column {str(name)!r} varies only past its seventh digit, which the model's float32 input "
                "does not keep; subtract a constant from it"
            )
        mean, spread = moments(self.inputs[goal.training])
        # Scaling a rare level's 0/1 input would make it the loudest.
        gain = np.where(number_inputs(features), reciprocal(spread), 1)
        meta = goal.meta | {
            "layout": columns.layout_of(table, column, ids + ignored),
            "features": features,
            "inputs": input_names(features),
            "mean": mean.tolist(),
            "gain": gain.tolist(),
            "reach": np.fmax.reduce(abs(self.inputs[goal.training] - mean) * gain, initial=LIMIT).tolist(),
            "bend": BEND if classes else None,
            "flagged": np.isnan(self.inputs[goal.training]).any(axis=0).tolist(),
        }
        settings = _recipe(len(goal.training), choices if classes else {"hidden": 64} | choices)
        self.model = (TableModel if classes else TableRegressor)(settings, meta)
        self.encoded = self.model.encode({}, self.inputs)
        self.fingerprint = fingerprint(self.inputs, goal.actual, meta)
        self.notes = [*table.notes, *readings, *(f"{name}: ignored" for name in ignored), *goal.notes, *why]
        self.starts_fitted = not classes
        self._learn_from(goal.training)

    def _learn_from(self, rows: np.ndarray) -> None:
        model, self.rows = self.model, rows
        self.steps_per_epoch = math.ceil(len(rows) / model.settings.batch)
        if isinstance(model, TableRegressor):
            rows = affordable(rows, model.width, np.random.default_rng(model.settings.seed))
            line = fit_ridge(self.encoded[rows], wanted := self.target.matrix(rows))
            fitted = {"weight": line.weight.astype(np.float32), "bias": line.bias.astype(np.float32)}
            meta = {"left": float(np.std(wanted - line.left_out))} | model.meta
            self.model = replace(model, meta=meta, fitted=fitted)

    def use_all_rows(self, best: Score) -> None:
        self._learn_from(np.union1d(self.target.training, self.target.validation))

    def last_fit_epochs(self, best_epoch: int, scores: Mapping[int, Score]) -> float:
        return math.ceil(LAST_FIT * best_epoch)

    def first_weights(self, rng: np.random.Generator) -> Weights:
        weights = self.model.fresh_weights(rng)
        head = weights["head"]
        bias = np.log(self.target.shares if isinstance(self.target, Labelled) else [1]).astype(np.float32)
        return weights | {"head": head.replace(weight=np.zeros_like(head.weight), bias=bias - bias.mean())}

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        for rows in np.array_split(rng.permutation(self.rows), self.steps_per_epoch):
            yield Batch({}, {"x": self.encoded[rows], "y": self.target.wanted[rows]}, np.ones(len(rows)))

    def loss(self, weights: Weights, batch: Batch, state: Any) -> tuple[Any, Any]:
        return self.model.summed_loss(self.model.logits(weights, None, batch["x"], None), batch["y"]), None

    def _validation(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        rows = self.target.validation
        return self.model.run(weights, self.encoded[rows]), self.target.actual[rows]

    def validate(self, weights: Weights, world: "World") -> Score:
        return self.model.score(*self._validation(weights))

    def pictures(self, model: Model, validated: Weights) -> list[Confusion | Curves]:
        return [self.model.picture(*self._validation(validated))]


def _recipe(rows: int, choices: dict[str, Any]) -> Settings:
    batch = Settings(**{"batch": int(np.clip(rows // 20, 16, 256)), **choices}).batch
    epochs = int(np.clip(UPDATES // math.ceil(rows / batch), 20, 150))
    recipe: dict[str, Any] = {"hidden": 0, "batch": batch, "epochs": epochs, "patience": max(8, epochs // 4)}
    recipe |= {"lr": 0.005 if choices.get("hidden") else 0.02, "weight_decay": 0.02, "average": 0.95}
    return Settings(**recipe | choices)


def train_table(
    data: Any,
    labels: Any = None,
    *,
    target: str | int | None = None,
    ignore: Iterable[str | int] = (),
    missing: Iterable[Any] = (),
    classes: bool | None = None,
    **options: Any,
) -> Run:
    """Trains a classifier or a regression on a matrix, a dict of columns, a DataFrame or a read table.

    The targets are given apart, or are the ``target`` column (by default the last); ``classes`` says whether
    numbers there are labels. ``options`` are those of ``loopgrad.tasks.loop.train``.
    """
    table = as_table(data)
    if labels is not None:
        column = as_column(GIVEN, labels)
        if len(column) != len(table):
            raise ValueError(f"there are {len(table):,} rows but {len(column):,} labels")
        table, target = replace(table, columns=[*table.columns, column]), None
    return train(
        partial(TableTask, table, target, ignore, missing=missing, classes=classes), MODELS, **options
    )
