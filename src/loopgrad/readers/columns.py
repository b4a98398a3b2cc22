"""The roles of a table's columns (target, ids, ignored), and how a model finds them in a later table.

In training, a task sorts the columns with ``other_columns`` and ``id_kind``, and stores ``layout_of`` the
table in the model. ``read_like`` and ``named_like`` use that layout to read a later table in the same way.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NotRequired, TypedDict

import numpy as np

from loopgrad.readers.cleaning import cleaned_like
from loopgrad.readers.dates import parse_dates
from loopgrad.readers.numbers import is_no_number
from loopgrad.readers.source import Source
from loopgrad.readers.table import CleaningPlan, Column, StatedHeader, Table, counted, listed, name_key

_ID_WORDS = {"id", "uuid", "guid", "identifier", "아이디"}
_COUNTER_NAMES = {"no", "nr", "index", "idx", "row", "rowid", "rownumber", "unnamed0", "번호", "순번"}
_FEWEST_ROWS = 8  # in which values that all differ are a sign of an id


class Layout(TypedDict):
    """What a model remembers of its training table, to find its columns in another."""

    names: list[str]
    has_header: bool
    target: str
    ids: list[str]
    """The columns that were left out in training, and are copied beside predictions."""
    cleaning: NotRequired[dict[str, CleaningPlan]]
    """Each column's unit and codes for a missing value."""
    stated_header: NotRequired[StatedHeader]
    """Only there if the user gave ``--header-line``."""


def id_kind(table: Table, column: Column) -> str | None:
    """Gives "an id" or "a row counter" for a column that names its rows and does not describe them."""
    rows = len(column)
    if has_id_name(column.name) and len(column.distinct) > min(50, rows / 4):
        return "an id"
    if rows < _FEWEST_ROWS:
        return None
    if column.holds == "words":
        is_text = any(" " in cell for cell in column.distinct[:100])
        return "an id" if not is_text and len(column.distinct) > 0.9 * rows else None
    if column.holds == "numbers" and _is_counter(column.name, table.numbers(column)):
        return "a row counter"
    return None


def _is_counter(name: str, values: np.ndarray) -> bool:
    """Whether the values count the rows, even if shuffled, thinned out, or begun again in each batch."""
    rows, values = len(values), values[~np.isnan(values)]
    if len(values) < 0.9 * rows or (values % 1).any():
        return False
    distinct, steps = len(np.unique(values)), np.diff(values)
    all_differ = distinct == len(values)
    is_shuffled = all_differ and rows >= 30 and np.ptp(values) < 1.5 * rows
    counts_up = distinct >= rows / 4 and np.isin(steps, (1, 2)).mean() >= 0.9 and (steps == 1).mean() >= 0.5
    return bool(is_shuffled or counts_up or (all_differ and name_key(name) in _COUNTER_NAMES))


def name_words(name: str) -> list[str]:
    """A name's words in lower case: ``user`` and ``id`` for ``userId``, ``user_id`` and ``User ID``."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def has_id_name(name: str) -> bool:
    """Whether a name begins or ends with a word such as ``id``."""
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
            f"{table.origin} lacks the model's column {listed(absent)}; "
            f"it has {listed(table.names, 20)}{table.header_hint}"
        )
    return [column for column in found if column is not None]


def other_columns(
    table: Table, taken: Iterable[Column], ignore: Iterable[str | int]
) -> tuple[list[Column], list[str]]:
    """The columns that are neither ``taken`` nor ignored, and the ignored ones' names.

    An entry of ``ignore`` is a name, a position from 1, or several of those with commas between.
    """
    taken = list(taken)
    ignored = []
    for wanted in [ignore] if isinstance(ignore, str) else ignore:
        if isinstance(wanted, str) and table.find(wanted) is None:
            ignored += [table.column(name) for name in wanted.split(",")]
        else:
            ignored.append(table.column(wanted))
    for column in ignored:
        if column in taken:
            raise ValueError(f"column {column.name!r} cannot be both used and ignored")
    others = [column for column in table.columns if column not in taken and column not in ignored]
    return others, [column.name for column in ignored]


def layout_of(table: Table, target: Column, ids: list[str]) -> Layout:
    """What a model should remember of its training table."""
    layout = Layout(
        names=table.names, has_header=table.has_header, target=target.name, ids=ids, cleaning=table.cleaning
    )
    # The entry is left out at its default, so that files from before it existed still pass --resume's check.
    if table.stated_header:
        layout["stated_header"] = table.stated_header
    return layout


def read_for_model(source: Source, layout: Layout, wide: bool = False) -> Table:
    """Reads a file with the help of what a model knows of its header. The columns are not cleaned yet."""
    return source.table(wide=wide, expected=layout["names"], expected_header=layout.get("stated_header"))


def read_like(source: Source, layout: Layout) -> Table:
    """Reads a file as a model's training table was read."""
    return named_like(read_for_model(source, layout), layout)


def named_like(table: Table, layout: Layout) -> Table:
    """The table with the model's names for its columns, cleaned as the training table was."""
    if table.cleaning:  # It has been through here before.
        return table
    return cleaned_like(_with_model_names(table, layout), layout.get("cleaning", {}))


def _with_model_names(table: Table, layout: Layout) -> Table:
    """Where either table had no header, names the columns by position, with or without the target."""
    names = layout["names"]
    if table.has_header and (layout["has_header"] or any(table.find(name) for name in names)):
        return table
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


def id_columns(table: Table, layout: Layout, used: Sequence[str]) -> dict[str, list[str]]:
    """The cells that go beside predictions: the model's ids, and any other id that is not ``used``."""
    ids = [table.find(name) for name in layout["ids"]]
    inputs = [table.find(name) for name in used]
    copied = [c for c in table.columns if c in ids or (has_id_name(c.name) and c not in inputs)]
    return {column.name: column.cells() for column in copied}
