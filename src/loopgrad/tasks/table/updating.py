"""Starts a table model from an earlier one: reads new rows as it did, and makes room for new categories.

A new level of a category is a new input, whose weights start at 0. All else keeps its scaling and its
weights.

A *feature* is a column that the model reads. It gives one *input* for a number, or one for each level of a
category.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from loopgrad import nn
from loopgrad.readers import Column, Table, columns
from loopgrad.readers.cleaning import cleaned_like
from loopgrad.readers.features import MOST_LEVELS, Feature
from loopgrad.readers.levels import find_levels, level_codes
from loopgrad.readers.source import Source
from loopgrad.readers.table import listed
from loopgrad.tasks.continuing import as_fitted, as_layer, check_columns, with_missing_codes
from loopgrad.tasks.model import Meta
from loopgrad.tasks.table.model import LABELS_NAME, TableNet
from loopgrad.tasks.targets.classes import Labelled, unseen_levels
from loopgrad.tasks.targets.regression import Measured


def read_new_rows(
    start: TableNet,
    data: Table | Source,
    labels: Column | None,
    target: str | int | None,
    ignore: Iterable[str | int],
    missing: Iterable[str | float],
) -> tuple[Table, Column, columns.Layout]:
    """Reads a table as the earlier model's was read, and refuses options that contradict that model.

    Returns:
        The table, its column of targets, and the earlier layout with any new ``missing`` codes.
    """
    layout = with_missing_codes(start.meta["layout"], missing)
    table = columns.read_like(data, layout) if isinstance(data, Source) else columns.named_like(data, layout)
    known = [*map(table.find, layout["names"])]
    if labels is None and target is not None and layout["target"] == LABELS_NAME:
        # The earlier targets were given apart and have no name, so the user may name any column.
        labels, target = table.column(target), None
        known.append(labels)
    used = [feature["name"] for feature in start.meta["features"]]
    ignored = check_columns(table, {"target": (target, layout["target"])}, used, ignore)
    if new := [column.name for column in table.columns if column not in known and column.name not in ignored]:
        table.note(f"{listed(new)}: left out, since the earlier model has no such column")
    if labels is None:
        return table, columns.needed(table, [layout["target"]])[0], layout
    alone = Table([labels.named(layout["target"])], notes=table.notes)
    return table, cleaned_like(alone, layout.get("cleaning", {})).column(), layout


def with_new_levels(table: Table, features: list[Feature], training: np.ndarray) -> list[Feature]:
    """The features, with each category's new levels in the training rows after its old ones.

    Where there is no room for them all, the commonest are taken.
    """
    result = []
    for feature, column in zip(features, columns.needed(table, [feature["name"] for feature in features])):
        new = []
        if feature["kind"] == "category":
            new = unseen_levels(find_levels(table, column, training), feature["levels"])
        if new:
            codes = level_codes(column, new)[training]
            commonest = np.argsort(-np.bincount(codes[codes >= 0], minlength=len(new)), kind="stable")
            new = [new[i] for i in np.sort(commonest[: max(0, MOST_LEVELS - len(feature["levels"]))])]
        if new:
            table.note(f"column {column.name!r}: categories that are new to the model: {listed(new)}")
        result.append(feature | {"levels": [*feature["levels"], *new]})
    return result


def old_inputs(earlier: Meta, features: list[Feature]) -> np.ndarray:
    """Where each of the earlier model's inputs lies among those of the new ``features``.

    A category's new levels shift all later inputs. The earlier weights and scaling are copied to these
    positions.
    """
    places: list[int] = []
    first = 0
    for old, new in zip(earlier["features"], features):
        places += range(first, first + (len(old["levels"]) or 1))
        first += len(new["levels"]) or 1
    return np.array(places)


def continued_model(start: TableNet, model: TableNet, target: Labelled | Measured) -> TableNet:
    """The new ``model``, with the earlier one's weights and ridge laid out for its inputs and classes."""
    places = old_inputs(start.meta, model.meta["features"])
    if any(start.meta["flagged"]):
        places = np.concatenate([places, len(model.meta["inputs"]) + places])

    def widened(layer: nn.Linear) -> nn.Linear:
        weight = np.zeros((len(layer.weight), model.width), np.float32)
        weight[:, places] = layer.weight
        return layer.replace(weight=weight)

    layers: list[nn.Linear] = [*start.weights["hidden"], start.weights["head"]]
    layers[0] = widened(layers[0])
    hidden, head = layers[:-1], layers[-1]
    if isinstance(target, Labelled):
        return replace(model, weights={"hidden": tuple(hidden), "head": target.continued(head)})
    fitted = as_fitted(target.continued(widened(as_layer(start.fitted))))
    meta = {"left": start.meta["left"]} | model.meta
    return replace(model, meta=meta, weights={"hidden": tuple(hidden), "head": head}, fitted=fitted)
