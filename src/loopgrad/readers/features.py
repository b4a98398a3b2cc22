"""Chooses the columns that a model learns from (its *features*), and turns them into a matrix of numbers.

Training calls ``choose_features``, and the model keeps the result. ``feature_matrix`` then reads any table by
it. A number or a date is one *input* (a column of the matrix), and a category is one-hot encoded.
"""

from collections.abc import Iterable, Sequence
from typing import TypedDict

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.cleaning import FEW_VALUES
from loopgrad.readers.columns import fits_date_format, id_kind, needed
from loopgrad.readers.levels import MISSING, UNSEEN, find_levels, level_codes
from loopgrad.readers.numbers import is_no_number, is_number
from loopgrad.readers.table import Column, Table, counted, listed

MOST_LEVELS = 200
"""The levels that one column keeps; rarer ones count as missing."""
_FILLERS = "*#/_?-. "  # of which instruments make placeholders such as *** and ///


class Feature(TypedDict):
    """A column that a model reads, as its file records it."""

    name: str
    kind: str
    """One of "number", "date" (days since 1970) and "category" (one 0/1 input for each level)."""
    spelling: str | None
    """The decimal mark or the date format, for later files that leave it open."""
    levels: list[str]


def choose_features(
    table: Table, columns: Iterable[Column], training: np.ndarray
) -> tuple[list[Feature], list[str], list[str]]:
    """Decides how to read each of ``columns``. Levels are taken from the ``training`` rows only.

    Returns:
        The features, the names of the columns that are ids, and lines that tell the user how each was read.
    """
    features: list[Feature] = []
    ids = []
    names_by_reading: dict[str, list[str]] = {}
    for column in columns:
        kind_of_id = id_kind(table, column)
        if kind_of_id:
            ids.append(column.name)
        feature = kind_of_id or _as_feature(table, column, training)
        if isinstance(feature, str):
            reading = f"left out ({feature})"
        else:
            features.append(feature)
            reading = _describe(table, column, feature)
        names_by_reading.setdefault(reading, []).append(column.name)
    return features, ids, [f"{listed(names, 100)}: {reading}" for reading, names in names_by_reading.items()]


def _as_feature(table: Table, column: Column, training: np.ndarray) -> Feature | str:
    """The column as a feature, or the reason why it is left out."""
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
    # A single level still says something if it is blank in other rows.
    if not levels or (len(levels) == 1 and (codes >= 0).all()):
        return "the same in every training row"
    if words:
        table.note(
            f"column {column.name!r} is read as categories, since it has {listed(words)} among numbers; a "
            f"word that means missing can be named with {option('missing')}"
        )
    kept = np.sort(np.argsort(-counts, kind="stable")[:MOST_LEVELS])
    return Feature(name=column.name, kind="category", spelling=None, levels=[levels[i] for i in kept])


def _words_among_numbers(table: Table, column: Column) -> list[str]:
    """The words of a column such as 1, 2, 3, "more", where they are too common to be strays."""
    if column.holds == "numbers" and len(column.distinct) > FEW_VALUES:
        return []

    def is_word(cell: str) -> bool:
        return bool(cell.strip(_FILLERS)) and not is_number(cell) and not is_no_number(cell)

    has_word = column.each(is_word, bool)
    is_rare = column.holds == "numbers" and has_word.sum() < max(3, len(table) / 10)
    if is_rare or not any(map(is_number, column.distinct)):
        return []
    return [repr(column.distinct[code]) for code in np.unique(column.codes[has_word])]


def _describe(table: Table, column: Column, feature: Feature) -> str:
    """How a feature is read, for the user: ``number with a decimal comma, 3 missing``."""
    if feature["kind"] == "category":
        reading = f"category ({listed(feature['levels'], 4)})"
        missing = int(np.sum(level_codes(column, feature["levels"]) == MISSING))
    else:
        reading = f"date ({feature['spelling']})" if feature["kind"] == "date" else "number"
        if feature["spelling"] == ",":
            reading += " with a decimal comma"
        missing = int(np.isnan(_values(table, column, feature)).sum())
    return f"{reading}, {missing:,} missing" if missing else reading


def input_names(features: Sequence[Feature]) -> list[str]:
    """A name for each column of the feature matrix, such as ``age`` or ``sex=male``."""
    names = []
    for feature in features:
        names += [f"{feature['name']}={level}" for level in feature["levels"]] or [feature["name"]]
    return names


def number_inputs(features: Sequence[Feature]) -> list[bool]:
    """For each column of the feature matrix, whether it is a quantity and not a level's 0 or 1."""
    is_quantity = []
    for feature in features:
        is_quantity += [False] * len(feature["levels"]) or [True]
    return is_quantity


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
    """(rows,): the input of a number, or of a date as days since 1970."""
    if feature["kind"] == "date":
        since = table.dates(column, feature["spelling"]).values - np.datetime64(0, "D")
        return since / np.timedelta64(1, "D")
    return table.numbers(column, feature["spelling"])
