"""The columns that a model learns from (its features), and how they become a matrix of numbers."""

from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.columns import fits_date_format, id_kind, needed
from loopgrad.readers.levels import MISSING, UNSEEN, find_levels, level_codes
from loopgrad.readers.numbers import is_no_number, is_number
from loopgrad.readers.table import counted, listed

MOST_LEVELS = 200  # of one column; rarer ones count as missing


class Feature(TypedDict):
    """A column that a model reads, as its file records it."""

    name: str
    kind: str  # "number", "date" (days since 1970) or "category" (one 0/1 input for each level)
    spelling: str | None  # the decimal mark or the date format, for files that leave it open
    levels: list[str]


def choose_features(
    table: Table, columns: Iterable[Column], training: np.ndarray
) -> tuple[list[Feature], list[str], list[str]]:
    """The features, with levels from the training rows; the id columns' names; and a line on each column."""
    features: list[Feature] = []
    ids, readings = [], []
    for column in columns:
        found = id_kind(table, column)
        if found:
            ids.append(column.name)
        feature = found or _feature(table, column, training)
        if isinstance(feature, str):
            readings.append((column.name, f"left out ({feature})"))
        else:
            features.append(feature)
            readings.append((column.name, _describe(table, column, feature)))
    by_reading: dict[str, list[str]] = {}
    for name, reading in readings:
        by_reading.setdefault(reading, []).append(name)
    return features, ids, [f"{listed(names, 100)}: {reading}" for reading, names in by_reading.items()]


def _feature(table: Table, column: Column, training: np.ndarray) -> Feature | str:
    """The feature, or why there is none."""
    if column.holds == "nothing":
        return "no values"
    if column.holds == "dates" or fits_date_format(table, column):
        return Feature(name=column.name, kind="date", spelling=table.dates(column).format, levels=[])
    words = [] if column.floats is not None else _words_among_numbers(table, column)
    if column.holds == "numbers" and not words:
        return Feature(name=column.name, kind="number", spelling=table.decimal_to_keep(column), levels=[])
    levels = find_levels(table, column, training)
    codes = level_codes(column, levels)[training]
    counts = np.bincount(codes[codes >= 0], minlength=len(levels))
    if len(levels) > max(20, counts.sum() / 2):
        return "free text"
    if len(levels) < 2 and (not levels or (codes >= 0).all()):
        return "the same in every training row"
    if words:
        table.note(
            f"column {column.name!r} is read as categories, since it has {listed(words)} among numbers"
        )
    kept = np.sort(np.argsort(-counts, kind="stable")[:MOST_LEVELS])
    return Feature(name=column.name, kind="category", spelling=None, levels=[levels[i] for i in kept])


def _words_among_numbers(table: Table, column: Column) -> list[str]:
    """The words of a column such as 1, 2, 3, "more", where they are too common to be strays."""
    if column.holds == "numbers" and len(column.distinct) > 12:
        return []
    worded = column.each(lambda cell: not is_number(cell) and not is_no_number(cell), bool)
    is_rare = column.holds == "numbers" and worded.sum() < max(3, len(table) / 10)
    if is_rare or not any(map(is_number, column.distinct)):
        return []
    return [repr(column.distinct[code]) for code in np.unique(column.codes[worded])]


def _describe(table: Table, column: Column, feature: Feature) -> str:
    if feature["kind"] == "category":
        reading = f"category ({listed(feature['levels'], 4)})"
        missing = int(np.sum(level_codes(column, feature["levels"]) == MISSING))
    else:
        reading = f"date ({feature['spelling']})" if feature["kind"] == "date" else "number"
        reading += " with a decimal comma" if feature["spelling"] == "," else ""
        missing = int(np.isnan(_values(table, column, feature)).sum())
    return reading + (f", {missing:,} missing" if missing else "")


def input_names(features: Sequence[Feature]) -> list[str]:
    """A name for each column of the feature matrix."""
    return [
        name
        for feature in features
        for name in [f"{feature['name']}={level}" for level in feature["levels"]] or [feature["name"]]
    ]


def number_inputs(features: Sequence[Feature]) -> list[bool]:
    """For each column of the feature matrix, whether it is a quantity and not a level's 0/1."""
    return [not feature["levels"] for feature in features for _ in range(len(feature["levels"]) or 1)]


def feature_matrix(table: Table, features: Sequence[Feature], noting_unseen: bool = True) -> np.ndarray:
    """(rows, inputs) float64 in the table's units. Missing values and unseen categories are NaN."""
    blocks = [np.empty((len(table), 0))]
    for feature, column in zip(features, needed(table, [feature["name"] for feature in features])):
        if feature["kind"] != "category":
            blocks.append(_values(table, column, feature)[:, None])
            continue
        codes = level_codes(column, feature["levels"])[:, None]
        blocks.append(np.where(codes < 0, np.nan, codes == np.arange(len(feature["levels"]))))
        unseen = np.flatnonzero(codes == UNSEEN)
        if len(unseen) and noting_unseen:
            table.note(
                f"column {column.name!r}: a category unseen in training is taken as missing in "
                f"{counted(len(unseen), 'row')} ({column.cell(unseen[0])!r} on {table.place(unseen[0])})"
            )
    return np.concatenate(blocks, axis=1)


def _values(table: Table, column: Column, feature: Feature) -> np.ndarray:
    if feature["kind"] == "date":
        since = table.dates(column, feature["spelling"]).values - np.datetime64(0, "D")
        return since / np.timedelta64(1, "D")
    return table.numbers(column, feature["spelling"])
