"""Labelled sequences from a ``.ts`` file, a table of texts, or Python lists."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from loopgrad.readers import Column, Table, columns, read_ts
from loopgrad.readers.cleaning import cleaned
from loopgrad.readers.levels import find_levels, level_codes
from loopgrad.readers.source import Source
from loopgrad.readers.table import as_column, counted
from loopgrad.readers.text import format_of


@dataclass(frozen=True)
class Examples:
    """Sequences, the table whose last column has their labels, and what a model keeps of their file."""

    sequences: Any
    table: Table
    meta: dict[str, Any]
    notes: Sequence[str] = ()
    classes: bool | None = None  # whether the targets are labels, if that is known

    @classmethod
    def from_ts(cls, source: Source) -> "Examples":
        cases = read_ts(source.path, source.encoding)
        column = as_column(
            "target" if cases.is_measured else "class", cases.labels or [""] * len(cases.sequences)
        )
        return cls(
            cases.sequences, Table([column], origin=str(source.path)), {}, classes=not cases.is_measured
        )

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
            sequences, found = row_cases(table, target, ignore)
            layout = columns.layout_of(table, found.column(), columns.other_columns(table, [], ignore)[1])
            notes = ["each row is a sequence of numbers"]
            return cls(sequences, found, {"layout": layout}, notes, True if target is None else None)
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
        raise ValueError(f"{table.origin}: name the column to predict with --target, such as --target 1")
    return _sequences(table, [c for c in kept if c not in ends], ends)


def _sequences(
    table: Table, steps: Sequence[Column], ends: Sequence[Column]
) -> tuple[list[np.ndarray], Table]:
    values = np.column_stack([table.numbers(c) for c in steps])
    lengths = values.shape[1] - np.argmax(~np.isnan(values[:, ::-1]), axis=1)  # short cases are padded
    column = ends[0] if ends else as_column("target", [""] * len(table))
    return [row[:length] for row, length in zip(values, lengths)], replace(table, columns=[column])


def read_cases(source: Source, meta: dict[str, Any]) -> tuple[list[np.ndarray], Table]:
    """The sequences of numbers in a file, and the table of their targets, for a model with that meta."""
    if is_ts(source.path):
        examples = Examples.from_ts(source)
        return examples.sequences, examples.table
    layout = meta.get("layout")
    is_plain = not layout or (
        not layout["ids"] and layout["target"] in (layout["names"][0], layout["names"][-1])
    )
    if "labels" in meta and is_plain:
        return row_cases(source.table(), labels=meta["labels"])
    if not layout:
        raise ValueError(
            f"this model cannot tell which column of {source.path} is a target; give it a .ts file"
        )
    table = columns.read_like(source, layout)
    target, *ignored = (table.find(name) for name in (layout["target"], *layout["ids"]))
    steps = [c for c in table.columns if c not in (target, *ignored) and not columns.has_id_name(c.name)]
    return _sequences(table, steps, [] if target is None else [target])


def time_first(sequences: Any, channels_first: bool | None) -> Any:
    """Each case as (steps, channels). Unless told, asks about cases that look like (channels, steps)."""
    if channels_first:
        return [item if isinstance(item, str) else np.transpose(item) for item in sequences]
    shapes = set() if channels_first is False else {np.shape(x) for x in sequences if not isinstance(x, str)}
    if shapes and {len(shape) for shape in shapes} == {2} and len({shape[0] for shape in shapes}) == 1:
        rows, width = max(shapes)
        if width > rows or len(shapes) > 1:
            raise ValueError(
                f"does a case of shape {(rows, width)} have {counted(rows, 'channel')} of "
                f"{counted(width, 'step')}, as in aeon? Then pass channels_first=True; for "
                f"{counted(rows, 'step')} of {counted(width, 'channel')}, channels_first=False"
            )
    return sequences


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
