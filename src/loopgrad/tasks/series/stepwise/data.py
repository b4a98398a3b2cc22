"""Prepares a table for ``StepwiseTask``: its target, inputs, split and scales.

``prepare`` does so from the user's options, and ``prepare_like`` from an earlier model, for ``--from``.
"""

from dataclasses import dataclass

import numpy as np

from loopgrad.readers import Table, columns
from loopgrad.readers.arguments import option
from loopgrad.readers.features import choose_features, input_names
from loopgrad.readers.levels import find_levels
from loopgrad.readers.table import counted, listed
from loopgrad.readers.times.series import SeriesData
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.model import Meta
from loopgrad.tasks.series.data import (
    describe_split,
    group_input,
    training_steps,
    unseen_split,
    with_new_series,
)
from loopgrad.tasks.series.model import timeline_inputs
from loopgrad.tasks.series.stepwise.model import StepClassifier, StepRegressor, Stepwise
from loopgrad.tasks.series.stepwise.scales import input_scales, scales_after, target_scales
from loopgrad.tasks.series.updating import NewRows
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.targets.classes import MOST_CLASSES, unseen_levels
from loopgrad.tasks.targets.regression import holds_labels, number_target
from loopgrad.tasks.task import fingerprint

MEMBERS = 5
FEWEST_STEPS = 8
"""With a target, in the training part."""


@dataclass(frozen=True)
class StepwiseData:
    """A table, ready for ``StepwiseTask``."""

    kind: type[Stepwise]
    timeline: Timeline
    inputs: np.ndarray
    """(steps, columns + waves) in the table's units."""
    actual: np.ndarray
    """(steps,): the value or the class index; NaN where missing."""
    training: np.ndarray
    """A mask of the steps that train."""
    meta: Meta
    """With the scales."""
    fingerprint: str
    notes: list[str]
    start: Stepwise | None = None
    """The model of ``--from``."""
    is_validation_new: bool = True
    """False if ``start`` was trained on the steps that validate."""


def prepare(data: SeriesData, classes: bool | None) -> StepwiseData:
    """Prepares a table. ``classes`` says whether the target holds labels, or is None to have that guessed."""
    table, column, timeline = data.table, data.target, data.timeline
    meta = dict(data.meta)
    kind: type[Stepwise]
    if holds_labels(table, column, graded=False) if classes is None else classes:
        kind, labels = StepClassifier, find_levels(table, column, labels=True)
        if not 2 <= len(labels) <= min(MOST_CLASSES, len(table) / 2):
            raise ValueError(
                f"{table.origin}: column {column.name!r} has {counted(len(labels), 'value')} in "
                f"{len(table):,} rows, which cannot be classes; name the column to predict with "
                f"{option('target')}"
            )
        meta |= {"labels": labels, "numeric_labels": column.floats is not None}
        target_note = (
            f"{column.name}: the target at each step, with {len(labels):,} classes ({listed(labels)})"
        )
    else:
        kind, meta["target"] = StepRegressor, number_target(table, column)
        target_note = f"{column.name}: the target at each step, a number"
    actual = kind(Settings(), meta).targets(table, timeline)
    training = _split(table, timeline, actual, column.name)

    features, ids, readings = choose_features(
        table, data.others, timeline.rows[training & (timeline.rows >= 0)]
    )
    if not features:
        problem = (
            f"{table.origin} has no other column to predict {column.name!r} from, and "
            f"{option('horizon', 0)} never reads the target itself"
        )
        raise ValueError("; ".join([problem, *readings]))
    waves = timeline.clock.calendar_names()
    inputs = timeline_inputs(table, timeline, features, noting_unseen=False)
    meta |= {
        "variant": kind.variant,
        "layout": meta["layout"] | {"ids": ids + meta["layout"]["ids"]},
        "features": features,
        "inputs": input_names(features) + waves + group_input(data.meta),
        "waves": len(waves),
        "groups": timeline.names,
        "horizon": 0,
        "members": MEMBERS,
    }
    digest = fingerprint(inputs, actual, timeline.times, meta)
    meta |= input_scales(timeline, inputs, training, meta)
    if kind is StepRegressor:
        meta |= target_scales(timeline, actual, training)
    else:
        meta["commonest"] = _commonest(actual, training)
    notes = [*table.notes, target_note, *data.notes, *readings, describe_split(timeline, actual, training)]
    return StepwiseData(kind, timeline, inputs, actual, training, meta, digest, notes)


def prepare_like(start: Stepwise, rows: NewRows) -> StepwiseData:
    """Prepares new rows, to go on from an earlier model. New series and classes follow the model's own."""
    table, timeline, inputs, meta = rows
    index, name = start.group_indices(timeline), start.meta["layout"]["target"]
    if isinstance(start, StepClassifier):
        (column,) = columns.needed(table, [name])
        new = unseen_levels(find_levels(table, column, labels=True), meta["labels"])
        if len(new) > min(MOST_CLASSES - len(meta["labels"]), len(table) / 2):
            raise ValueError(
                f"{table.origin}: column {name!r} has {len(new):,} new values, too many to be classes"
            )
        if new:
            table.note(f"classes that are new to the model: {listed(new)}")
            meta["labels"] = [*meta["labels"], *new]
            meta["numeric_labels"] = meta["numeric_labels"] and column.floats is not None
    actual = type(start)(start.settings, meta).targets(table, timeline)
    training, is_validation_new = unseen_split(start, timeline, actual, _split(table, timeline, actual, name))

    own = input_scales(timeline, inputs, training, meta)
    if isinstance(start, StepRegressor):
        own |= target_scales(timeline, actual, training)
    else:
        meta["commonest"] = _commonest(actual, training)
    meta |= scales_after(start.meta, own, index)
    meta["groups"] = with_new_series(start.meta["groups"], timeline.names, index)
    digest = fingerprint(inputs, actual, timeline.times, meta)
    notes = [*table.notes, describe_split(timeline, actual, training)]
    return StepwiseData(
        type(start), timeline, inputs, actual, training, meta, digest, notes, start, is_validation_new
    )


def _split(table: Table, timeline: Timeline, actual: np.ndarray, target: str) -> np.ndarray:
    """The mask of the steps that train. Refuses a table too short for both parts."""
    training, known = training_steps(timeline, actual, 0), ~np.isnan(actual)
    if np.sum(training & known) < FEWEST_STEPS or not np.any(known & ~training):
        values = counted(known.sum(), "value")
        raise ValueError(
            f"{table.origin} is too short: {values} of {target!r} cannot both train and validate"
        )
    return training


def _commonest(codes: np.ndarray, training: np.ndarray) -> int:
    """The commonest class of the training steps, which is the baseline's answer."""
    return int(np.bincount(codes[training & ~np.isnan(codes)].astype(int)).argmax())
