"""Which of a table's columns a model reads, and how they become a matrix of numbers."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

import numpy as np

from loopgrad.readers import Column, Table, read_table
from loopgrad.readers.cleaning import cleaned_like
from loopgrad.readers.dates import parse_dates
from loopgrad.readers.numbers import is_no_number, is_number
from loopgrad.readers.table import counted, listed, name_key
from loopgrad.tasks.levels import MISSING, UNSEEN, find_levels, level_codes
from loopgrad.tasks.source import Source

MOST_LEVELS = 200  # of one column; rarer ones count as missing
_ID_WORDS = {"id", "uuid", "guid", "identifier", "아이디"}
_COUNTER_NAMES = {"no", "nr", "index", "idx", "row", "rowid", "rownumber", "unnamed0", "번호", "순번"}


class Feature(TypedDict):
    """A column that a model reads, as its file records it."""

    name: str
    kind: str  # "number", "date" (days since 1970) or "category" (one 0/1 input for each level)
    spelling: str | None  # the decimal mark or the date format, for files that leave it open
    levels: list[str]


class Layout(TypedDict):
    """What a model remembers of its training table, to find its columns in another."""

    names: list[str]
    has_header: bool
    target: str
    ids: list[str]  # left out in training, and copied beside predictions
    cleaning: NotRequired[dict[str, Any]]  # each column's unit and codes for a missing value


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


def id_kind(table: Table, column: Column) -> str | None:
    """Why the column names its rows and does not describe them, or None."""
    rows = len(column)
    if has_id_name(column.name) and len(column.distinct) > min(50, rows / 4):
        return "an id"
    if column.holds == "words":
        lone = not any(" " in cell for cell in column.distinct[:100])
        return "an id" if lone and rows >= 8 and len(column.distinct) > 0.9 * rows else None
    if column.holds != "numbers" or rows < 8:
        return None
    values = table.numbers(column)
    values = values[~np.isnan(values)]
    if len(values) < 0.9 * rows or (values % 1).any():
        return None
    distinct, steps = len(np.unique(values)), np.diff(values)
    # A counter may have been shuffled, thinned out by a split, or begun again in each batch of rows.
    shuffled = distinct == len(values) and rows >= 30 and np.ptp(values) < 1.5 * rows
    counting = distinct >= rows / 4 and np.isin(steps, (1, 2)).mean() >= 0.9 and (steps == 1).mean() >= 0.5
    named = name_key(column.name) in _COUNTER_NAMES and distinct == len(values)
    return "a row counter" if shuffled or counting or named else None


def name_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def has_id_name(name: str) -> bool:
    words = name_words(name)
    return bool(words) and (words[0] in _ID_WORDS or words[-1] in _ID_WORDS)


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


def fits_date_format(table: Table, column: Column) -> bool:
    """Whether the user gave a date format, and this is a column that it reads."""
    if not table.date_format:
        return False
    cells = [cell for cell in column.distinct[:50] if not is_no_number(cell)]
    return bool(cells) and not np.isnat(parse_dates(cells, table.date_format).values).any()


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


def needed(table: Table, names: Sequence[str]) -> list[Column]:
    """The columns of those names, or an error that lists the absent ones."""
    found = [table.find(name) for name in names]
    if absent := [repr(name) for name, column in zip(names, found) if column is None]:
        raise ValueError(
            f"{table.origin} lacks the model's column {listed(absent)}; it has {listed(table.names, 20)}"
        )
    return [column for column in found if column is not None]


def other_columns(
    table: Table, taken: Iterable[Column], ignore: Iterable[str | int]
) -> tuple[list[Column], list[str]]:
    """The columns that are neither taken nor ignored, and the ignored ones' names."""
    taken = list(taken)
    ignored = []
    for wanted in [ignore] if isinstance(ignore, str) else ignore:
        whole = not isinstance(wanted, str) or table.find(wanted) is not None
        ignored += [table.column(name) for name in ([wanted] if whole else str(wanted).split(","))]
    for column in ignored:
        if column in taken:
            raise ValueError(f"column {column.name!r} cannot be both used and ignored")
    return [c for c in table.columns if c not in taken and c not in ignored], [c.name for c in ignored]


def layout_of(table: Table, target: Column, ids: list[str]) -> Layout:
    layout = Layout(names=table.names, has_header=table.has_header, target=target.name, ids=ids)
    return layout | {"cleaning": table.cleaning}


def read_like(source: Source, layout: Layout) -> Table:
    """Reads a file for a trained model."""
    table = read_table(source.path, source.encoding, source.date_format, expected=layout["names"])
    return named_like(table, layout)


def named_like(table: Table, layout: Layout) -> Table:
    """The table with the model's names for its columns, cleaned as the training table was."""
    return table if table.cleaning else cleaned_like(_matched(table, layout), layout.get("cleaning", {}))


def _matched(table: Table, layout: Layout) -> Table:
    """Where either table had no header, columns match by position, with or without the target."""
    if table.has_header and (layout["has_header"] or any(table.find(name) for name in layout["names"])):
        return table
    names = layout["names"]
    if table.indexed and not layout["has_header"] and all(name.startswith("column ") for name in names):
        table = replace(table, columns=table.columns[table.indexed :])  # the model knows no index
    if len(table.columns) != len(names):
        names = [name for name in names if name != layout["target"]]
    if len(table.columns) != len(names):
        raise ValueError(
            f"{table.origin} has {counted(len(table.columns), 'column')} that cannot be matched by name; the "
            f"model needs the {len(layout['names'])} that it was trained on, in order, or all but the target"
        )
    if table.has_header:
        for column, name in zip(table.columns, names):
            if has_id_name(column.name) and name not in layout["ids"]:
                raise ValueError(
                    f"{table.origin}: the model was trained without a header, so columns match by position, "
                    f"and the id {column.name!r} would be read as its {name}; remove that column"
                )
        table.note("the model was trained without a header, so columns are matched by position")
    return replace(table, columns=[column.named(name) for column, name in zip(table.columns, names)])


def id_columns(table: Table, layout: Layout, used: Sequence[str]) -> dict[str, Any]:
    """The cells of the columns that go beside predictions."""
    kept, read = [table.find(name) for name in layout["ids"]], [table.find(name) for name in used]
    return {c.name: c.cells() for c in table.columns if c in kept or (has_id_name(c.name) and c not in read)}


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation without its NaNs; 0 and 0 where it has only those."""
    known = ~np.isnan(values)
    count = np.maximum(known.sum(axis=0), 1)
    mean = np.where(known, values, 0).sum(axis=0, dtype=np.float64) / count
    spread = np.sqrt((np.where(known, values - mean, 0) ** 2).sum(axis=0) / count)
    return mean, np.where(spread > 1e-12 * np.abs(mean), spread, 0)


def reciprocal(spread: np.ndarray) -> np.ndarray:
    """The gain that scales to a spread of 1. A column that never varied taught nothing, and gets 0."""
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
