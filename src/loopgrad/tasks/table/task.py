"""Trains a model of a table's rows: chooses the target and the features, scales them, and makes batches.

A *feature* is a column that the model reads, and an *input* is a column of the matrix made from them. The
*meta* is the plain JSON that a model keeps about its data. ``start`` is the earlier model that ``--from``
names. The *last fit* goes on from the best epoch, with the validation rows too.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Unpack

import numpy as np

from loopgrad.graph.types import Array
from loopgrad.parallel import World
from loopgrad.pytree import PyTree
from loopgrad.readers import Column, Table, as_table, columns
from loopgrad.readers.arguments import option
from loopgrad.readers.cleaning import cleaned
from loopgrad.readers.features import Feature, choose_features, feature_matrix, input_names, number_inputs
from loopgrad.readers.source import Source
from loopgrad.readers.table import as_column
from loopgrad.readers.times.row_order import time_order
from loopgrad.tasks.continuing import kept_kind
from loopgrad.tasks.loop import train
from loopgrad.tasks.model import Data, Meta, Model, Weights
from loopgrad.tasks.options import TrainOptions
from loopgrad.tasks.pictures import Picture
from loopgrad.tasks.run import Run
from loopgrad.tasks.scaling import continued_gain, far_note, moments, reciprocal
from loopgrad.tasks.score import Score
from loopgrad.tasks.settings import Choices, Settings
from loopgrad.tasks.table import updating
from loopgrad.tasks.table.model import LABELS_NAME, MODELS, TableModel, TableNet, TableRegressor
from loopgrad.tasks.targets.classes import Labelled
from loopgrad.tasks.targets.regression import Measured, holds_labels
from loopgrad.tasks.targets.ridge import affordable, fit_ridge
from loopgrad.tasks.task import FROM_SCRATCH, Batch, Earlier, Task, fingerprint

# Inputs are clipped at this many standard deviations, or as far as training went if that is further, so that
# one wild cell cannot decide a row.
LEAST_REACH = 6.0
BEND = 2.0  # standard deviations, past which a classifier's inputs grow only as the logarithm
UPDATES = 3000  # that the default epochs add up to
LAST_FIT_SHARE = 0.5  # of the best epoch's number


@dataclass(frozen=True)
class _Reading:
    """A table with its columns' roles settled."""

    table: Table
    target: Labelled | Measured
    features: list[Feature]
    layout: columns.Layout
    notes: list[str]


class TableTask(Task):
    """Trains a classifier or a regression on a table. The arguments are those of ``train_table``."""

    model: TableNet
    has_last_fit = True

    def __init__(
        self,
        data: Table | Source,
        target: str | int | None,
        ignore: Iterable[str | int],
        choices: Choices,
        missing: Iterable[str | float] = (),
        classes: bool | None = None,
        labels: Column | None = None,
        earlier: Earlier = FROM_SCRATCH,
    ) -> None:
        self.start = start = earlier.start
        seed = Settings(**choices).seed
        if isinstance(start, TableNet):
            classes = kept_kind(classes, start)
            reading = _read_like(start, data, labels, target, ignore, missing, classes, seed)
        else:
            reading = _read(data, labels, target, ignore, missing, classes, seed)
        table, self.target, training = reading.table, reading.target, reading.target.training
        is_classifier = isinstance(self.target, Labelled)

        self.inputs = _float32_inputs(table, reading.features)
        meta = self.target.meta | {
            "layout": reading.layout,
            "features": reading.features,
            "inputs": input_names(reading.features),
            **_scaling(table, reading.features, self.inputs[training], is_classifier, start),
        }
        settings = _settings(len(training), choices if is_classifier else {"hidden": 64} | choices)
        self.model = (TableModel if is_classifier else TableRegressor)(settings, meta)
        self.continued = None  # the earlier model, laid out for this one's inputs and classes
        if isinstance(start, TableNet):
            self.continued = updating.continued_model(start, self.model, self.target)
        self.encoded = self.model.encode({}, self.inputs)
        self.fingerprint = fingerprint(self.inputs, self.target.actual, meta)
        self.notes = [*table.notes, *reading.notes]
        self.starts_fitted = not is_classifier
        self._learn_from(training)

    def _learn_from(self, rows: np.ndarray) -> None:
        """Makes those the rows that batches draw on, and fits a regression's ridge to them."""
        self.rows = rows
        self.steps_per_epoch = math.ceil(len(rows) / self.model.settings.batch)
        if isinstance(self.target, Measured):
            self.model = self._with_ridge(rows)

    def _with_ridge(self, rows: np.ndarray) -> TableNet:
        """The model with a ridge regression fitted to those rows.

        After an earlier model, the ridge is fitted to that model's errors and added to its own. The penalty
        then pulls towards the earlier model and not towards 0, so a few new rows do not undo many old ones.
        """
        model, continued = self.model, self.continued
        rows = affordable(rows, model.width, np.random.default_rng(model.settings.seed))
        encoded, wanted = self.encoded[rows], self.target.matrix(rows)
        if continued is None:
            ridge = fit_ridge(encoded, wanted)
            weight, bias, left = ridge.weight, ridge.bias, float(np.std(wanted - ridge.left_out))
        else:
            ridge = fit_ridge(encoded, wanted - continued.outputs(continued.weights, encoded))
            weight, bias = ridge.weight + continued.fitted["weight"], ridge.bias + continued.fitted["bias"]
            left = continued.meta["left"]
        fitted = {"weight": weight.astype(np.float32), "bias": bias.astype(np.float32)}
        # The last fit keeps the first fit's "left", by which the net's weights are scaled.
        return replace(model, meta={"left": left} | model.meta, fitted=fitted)

    def use_all_rows(self, best: Score) -> None:
        """Prepares the last fit: the validation rows join those that train, and any ridge is fitted again."""
        self._learn_from(np.union1d(self.target.training, self.target.validation))

    def last_fit_epochs(self, best_epoch: int, scores: Mapping[int, Score]) -> float:
        """The length of the last fit: a fixed share of the epochs that it took to reach the best score."""
        return math.ceil(LAST_FIT_SHARE * best_epoch)

    def first_weights(self, rng: np.random.Generator) -> Weights:
        """The weights to begin with: the earlier model's, or else fresh ones whose head's matrix is 0.

        The head's bias makes a classifier start by predicting each class's share of the rows. A regression
        starts as its ridge alone.
        """
        if self.continued is not None:
            return self.continued.weights
        weights = self.model.fresh_weights(rng)
        head = weights["head"]
        bias = np.zeros(1, np.float32)
        if isinstance(self.target, Labelled):
            bias = np.log(self.target.shares).astype(np.float32)
        return weights | {"head": head.replace(weight=np.zeros_like(head.weight), bias=bias - bias.mean())}

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """One epoch's batches: the training rows, shuffled, as encoded inputs ``x`` and targets ``y``."""
        for rows in np.array_split(rng.permutation(self.rows), self.steps_per_epoch):
            yield Batch({}, {"x": self.encoded[rows], "y": self.target.wanted[rows]}, np.ones(len(rows)))

    def loss(self, weights: Weights, batch: Batch, state: PyTree) -> tuple[Array, PyTree]:
        """The loss summed over the batch's rows. A table has no time steps, so no state is carried on."""
        return self.model.summed_loss(self.model.encoded_logits(weights, batch["x"]), batch["y"]), None

    def _validation(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        """The results on the validation rows, and their actual targets."""
        rows = self.target.validation
        return self.model.reported(self.model.outputs(weights, self.encoded[rows])), self.target.actual[rows]

    def validate(self, weights: Weights, world: World) -> Score:
        """The score of these weights on the validation rows, by which the best epoch is chosen."""
        return self.model.score(*self._validation(weights))

    def pictures(self, model: Model, validated: Weights) -> list[Picture]:
        """The report's picture of the validation rows: a confusion matrix, or predicted beside actual values.

        It uses ``validated``, the best epoch's weights, since the last fit has trained the final ``model`` on
        those rows.
        """
        return [self.model.picture(*self._validation(validated))]


def _read(
    data: Table | Source,
    labels: Column | None,
    target: str | int | None,
    ignore: Iterable[str | int],
    missing: Iterable[str | float],
    classes: bool | None,
    seed: int,
) -> _Reading:
    """Cleans a table for a new model, and chooses its target and features."""
    table = data.table() if isinstance(data, Source) else data
    if labels is not None:
        table, target = replace(table, columns=[*table.columns, labels]), None
    table = cleaned(table, missing, columns.other_columns(table, [], ignore)[1], table.column(target).name)
    column = table.column(target)
    if classes is None:
        classes = holds_labels(table, column)
    is_guessed_number = not classes and target is None and labels is None
    if is_guessed_number and (kind := columns.id_kind(table, column)):
        raise ValueError(
            f"{table.origin}: its last column, {column.name!r}, is {kind}; name the column to predict with "
            f"{option('target')}"
        )
    order, order_notes = time_order(table, column, classes)
    goal = (Labelled if classes else Measured)(table, column, seed, order)
    others, ignored = columns.other_columns(table, [column], ignore)
    features, ids, readings = choose_features(table, others, goal.training)
    if not features:
        advice = ". For texts, use 'train sequences'" if any("free text" in line for line in readings) else ""
        raise ValueError(f"{table.origin} has no column to learn from. {'; '.join(readings)}{advice}")
    notes = [*readings, *(f"{name}: ignored" for name in ignored), *goal.notes, *order_notes]
    return _Reading(table, goal, features, columns.layout_of(table, column, ids + ignored), notes)


def _read_like(
    start: TableNet,
    data: Table | Source,
    labels: Column | None,
    target: str | int | None,
    ignore: Iterable[str | int],
    missing: Iterable[str | float],
    classes: bool,
    seed: int,
) -> _Reading:
    """Reads a table with an earlier model's target and features."""
    table, column, layout = updating.read_new_rows(start, data, labels, target, ignore, missing)
    order, order_notes = time_order(table, column, classes)
    goal = (Labelled if classes else Measured)(table, column, seed, order, start.meta)
    features = updating.with_new_levels(table, start.meta["features"], goal.training)
    return _Reading(table, goal, features, layout, [*goal.notes, *order_notes])


def _float32_inputs(table: Table, features: list[Feature]) -> np.ndarray:
    """The matrix ``(rows, inputs)`` in float32, with a note on each input that is too fine for that."""
    exact = feature_matrix(table, features, noting_unseen=False)
    inputs = exact.astype(np.float32)
    spread, rounding = moments(exact)[1], moments(exact - inputs)[1]
    for name in np.array(input_names(features))[(spread > 0) & (rounding > 0.1 * spread)]:
        table.note(
            f"column {str(name)!r} varies only past its seventh digit, which the model's float32 input "
            "does not keep; subtract a constant from it"
        )
    return inputs


def _scaling(
    table: Table, features: list[Feature], inputs: np.ndarray, is_classifier: bool, start: Model | None
) -> Meta:
    """The entries of the meta that ``encode`` reads, from the training rows' ``inputs``.

    An input's ``reach`` is where its standard score is clipped, and ``bend`` is where scores start to grow
    only as the logarithm. An input is ``flagged`` if training saw it missing.

    An earlier model's inputs keep their mean and gain, while their reach and flags cover the new rows too.
    """
    mean, spread = moments(inputs)
    # A level's 0/1 input is not scaled, which would make the rarest level the loudest.
    gain = np.where(number_inputs(features), reciprocal(spread), 1)
    reach, flagged = np.full(len(mean), LEAST_REACH), np.isnan(inputs).any(axis=0)
    bend = BEND if is_classifier else None
    if start is not None:
        old = updating.old_inputs(start.meta, features)
        mean[old], reach[old], bend = start.meta["mean"], start.meta["reach"], start.meta["bend"]
        gain[old] = continued_gain(start.meta["gain"], gain[old])
        flagged[old] |= start.meta["flagged"]
        for note in far_note(input_names(features), (inputs - mean) * gain):
            table.note(note)
    reach = np.fmax(reach, np.fmax.reduce(abs(inputs - mean) * gain))
    return {
        "mean": mean.tolist(),
        "gain": gain.tolist(),
        "reach": reach.tolist(),
        "bend": bend,
        "flagged": flagged.tolist(),
    }


def _settings(rows: int, choices: Choices) -> Settings:
    """The user's choices, completed by the defaults for that many training rows."""
    batch = choices.get("batch", int(np.clip(rows // 20, 16, 256)))
    epochs = int(np.clip(UPDATES // math.ceil(rows / batch), 20, 150))
    defaults: Choices = {
        "hidden": 0,
        "batch": batch,
        "epochs": epochs,
        "patience": max(8, epochs // 4),
        "lr": 0.005 if choices.get("hidden") else 0.02,
        "weight_decay": 0.02,
        "average": 0.95,
    }
    return Settings(**defaults | choices)


def train_table(
    data: Data,
    labels: Iterable[object] | None = None,
    *,
    target: str | int | None = None,
    ignore: Iterable[str | int] = (),
    missing: Iterable[str | float] = (),
    classes: bool | None = None,
    **options: Unpack[TrainOptions],
) -> Run[TableNet]:
    """Trains a classifier or a regression on the rows of a table.

    A column is given by its name, or by its position from 1.

    Args:
        data: A matrix ``(rows, columns)``, a vector, a dict of columns, a pandas DataFrame, or the result of
            ``read_table``. Cells may be numbers, dates or categories, and may be missing.
        labels: Each row's label or value, if these are not a column of the data.
        target: Without ``labels``, the column to predict; by default the last.
        ignore: Columns to leave out.
        missing: Values that mean missing, each as ``CODE`` or ``"COLUMN=CODE"``.
        classes: Whether a target of numbers holds labels or measurements; by default guessed.
        **options: The settings and outputs that all tasks share; see ``TrainOptions``.

    Returns:
        The run, with the trained ``model`` and its validation ``score``: the accuracy, or the RMSE.

    Raises:
        ValueError: If a column cannot be read with certainty, there is nothing to learn from, or an option is
            wrong.
        FloatingPointError: If the loss or its gradient stops being finite.

    Examples:
        >>> from loopgrad.tasks.table import train_table
        >>> x = np.random.default_rng(0).standard_normal((100, 2))
        >>> model = train_table(x, np.where(x[:, 0] > x[:, 1], "left", "right"), epochs=10).model
        >>> model.predict([[1, -1]]).tolist()
        ['left']
    """
    table = as_table(data)
    column = None if labels is None else as_column(LABELS_NAME, labels)
    if column is not None and len(column) != len(table):
        raise ValueError(f"there are {len(table):,} rows but {len(column):,} labels")
    build = partial(TableTask, table, target, ignore, missing=missing, classes=classes, labels=column)
    return train(build, MODELS, **options)
