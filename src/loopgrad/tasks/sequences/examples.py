"""Labelled sequences from a ``.ts`` file, a table of texts, or Python lists."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from loopgrad.readers import Table, read_table, read_ts
from loopgrad.readers.cleaning import cleaned
from loopgrad.readers.table import as_column
from loopgrad.readers.text import format_of
from loopgrad.tasks import columns
from loopgrad.tasks.levels import find_levels, level_codes
from loopgrad.tasks.source import Source


@dataclass(frozen=True)
class Examples:
    """Sequences, the table whose last column has their labels, and what a model keeps of their file."""

    sequences: Any
    table: Table
    meta: dict[str, Any]
    notes: Sequence[str] = ()

    @classmethod
    def from_ts(cls, source: Source) -> "Examples":
        return cls(*read_cases(source), {})

    @classmethod
    def from_table(
        cls,
        table: Table,
        target: str | int | None = None,
        text: str | int | None = None,
        ignore: Iterable[str] = (),
    ) -> "Examples":
        """The text is the one column of free text. The labels are in the last of the others."""
        if text is None and _is_numeric(table):
            return cls(*row_cases(table, target, ignore), {}, ["each row is a sequence of numbers"])
        named = [table.column(wanted) for wanted in (text, target) if wanted is not None]
        others, ignored = columns.other_columns(table, named, ignore)
        if text is None:
            worded = [c for c in others if c.holds == "words" and not columns.has_id_name(c.name)]
            varied = [c for c in worded if len(c.distinct) > len(c) / 4]
            texts = [c for c in varied if not columns.id_kind(table, c)] or varied or worded
            if len(texts) != 1:
                choice = f"which of {', '.join(c.name for c in texts)}" if texts else "which column"
                raise ValueError(f"{table.origin}: say {choice} holds the texts with --text COLUMN")
        column = texts[0] if text is None else named[0]
        others = [c for c in others if c is not column]
        ids = [c.name for c in others if columns.id_kind(table, c)]
        labels = named[-1:] if target is not None else [c for c in others if c.name not in ids]
        if not labels or labels[-1] is column:
            raise ValueError(f"{table.origin} needs a column of labels beside the texts in {column.name!r}")
        notes = [f"{column.name}: the text, read by character"]
        notes += [f"{c.name}: left out{' (an id)' * (c.name in ids)}" for c in others if c is not labels[-1]]
        notes += [f"{name}: ignored" for name in ignored]
        meta = {"layout": columns.layout_of(table, labels[-1], ids + ignored), "text": column.name}
        return cls(column.cells(), replace(table, columns=labels[-1:]), meta, notes)

    def without(self, missing: Iterable[str]) -> "Examples":
        """With those labels taken as missing."""
        name = self.table.column().name
        return replace(self, table=cleaned(self.table, [f"{name}={code}" for code in missing], spare=[name]))


def is_ts(path: Path) -> bool:
    return format_of(path) == ".ts"


def _is_numeric(table: Table) -> bool:
    """Whether the table has numbers and at most a label, and so no texts."""
    numbers = sum(c.holds in ("numbers", "nothing") for c in table.columns)
    return numbers >= max(4, len(table.columns) - 1) and all(
        c.holds != "words" or len(c.distinct) <= len(c) / 4 for c in table.columns
    )


def row_cases(
    table: Table, target: str | int | None = None, ignore: Iterable[str] = (), labels: Sequence[str] = ()
) -> tuple[list[np.ndarray], Table]:
    """A sequence from each row, as in UCR's ``.tsv``. The label is the first or the last column.

    With a model's ``labels``, it is a column that holds only those, and there need be none.
    """
    ids = [c for c in table.columns if columns.has_id_name(c.name)]
    kept = [c for c in columns.other_columns(table, [], ignore)[0] if c not in ids]
    ends = [kept[0], kept[-1]]
    if target is not None:
        ends = [table.column(target)]
    elif labels:
        ends = [c for c in ends if np.mean(level_codes(c, labels) >= 0) > 0.5]
    else:
        ends = [c for c in ends if c.holds == "words"] or [
            c
            for c in ends
            if 1 < len(find_levels(table, c)) <= len(c) / 2 and not (table.numbers(c) % 1).any()
        ]
    if len(ends) > 1 or not (ends or labels):
        raise ValueError(
            f"{table.origin}: say which column holds the labels with --target, such as --target 1"
        )
    values = np.column_stack([table.numbers(c) for c in kept if c not in ends])
    lengths = values.shape[1] - np.argmax(~np.isnan(values[:, ::-1]), axis=1)  # short cases are padded
    column = ends[0] if ends else as_column("class", [""] * len(table))
    return [row[:length] for row, length in zip(values, lengths)], replace(table, columns=[column])


def read_cases(source: Source, labels: Sequence[str] = ()) -> tuple[list[np.ndarray], Table]:
    if not is_ts(source.path):
        return row_cases(read_table(source.path, source.encoding), labels=labels)
    cases = read_ts(source.path, source.encoding)
    column = as_column("class", cases.labels or [""] * len(cases.sequences))
    return cases.sequences, Table([column], origin=str(source.path))


def checked(sequences: Any) -> list[Any]:
    """Texts in NFC, or float32 arrays (T, channels)."""
    items = [] if isinstance(sequences, str) else list(sequences)
    if not items:
        raise ValueError(
            "give a list of texts, or of arrays (steps,) or (steps, channels), with at least one"
        )
    if any(isinstance(item, str) for item in items):
        return [unicodedata.normalize("NFC", item) if isinstance(item, str) else "" for item in items]
    arrays = [np.asarray(item, np.float32) for item in items]
    for number, array in enumerate(arrays):
        if array.ndim not in (1, 2) or not array.size or array.shape[1:] != arrays[0].shape[1:]:
            raise ValueError(
                f"sequence {number} has the shape {array.shape}; each must be (steps,) or (steps, channels), "
                "with at least one step and the same channels"
            )
        if np.isinf(array).any():
            raise ValueError(f"sequence {number} has an infinite value; use NaN for a missing one")
    return [array.reshape(len(array), -1) for array in arrays]
