"""The roles of a table's columns (ids, ignored, target), and how a model finds them in a later table."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

import numpy as np

from loopgrad.readers import Column, Table
from loopgrad.readers.cleaning import cleaned_like
from loopgrad.readers.dates import parse_dates
from loopgrad.readers.numbers import is_no_number
from loopgrad.readers.source import Source
from loopgrad.readers.table import counted, listed, name_key

_ID_WORDS = {"id", "uuid", "guid", "identifier", "아이디"}
_COUNTER_NAMES = {"no", "nr", "index", "idx", "row", "rowid", "rownumber", "unnamed0", "번호", "순번"}


class Layout(TypedDict):
    """What a model remembers of its training table, to find its columns in another."""

    names: list[str]
    has_header: bool
    target: str
    ids: list[str]  # left out in training, and copied beside predictions
    cleaning: NotRequired[dict[str, Any]]  # each column's unit and codes for a missing value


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


def fits_date_format(table: Table, column: Column) -> bool:
    """Whether the user gave a date format, and this is a column that it reads."""
    if not table.date_format:
        return False
    cells = [cell for cell in column.distinct[:50] if not is_no_number(cell)]
    return bool(cells) and not np.isnat(parse_dates(cells, table.date_format).values).any()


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
    table = source.table(expected=layout["names"])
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
