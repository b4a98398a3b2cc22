"""Gathers labelled sequences from a ``.ts`` file, a table, or Python lists, for a task or a trained model.

A *case* is one sequence: a text, or numbers ``(steps, channels)``. A table holds either a text in one column,
or a sequence of numbers across each row.

A model's *meta* is the plain JSON that it keeps about its data. The *layout* in it records a table's columns.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from loopgrad.readers import Column, Table, columns, read_ts
from loopgrad.readers.arguments import option
from loopgrad.readers.cleaning import cleaned
from loopgrad.readers.levels import find_levels, level_codes
from loopgrad.readers.source import Source
from loopgrad.readers.table import as_column, counted
from loopgrad.readers.text import format_of
from loopgrad.tasks.continuing import check_columns
from loopgrad.tasks.model import Data, Meta

Cases: TypeAlias = list[str] | list[np.ndarray]
"""Texts, or arrays of numbers; never a mix."""


@dataclass(frozen=True)
class Examples:
    """Sequences to train on.

    Attributes:
        sequences: The cases, as they were given.
        table: A table of one column, which has each case's target.
        meta: What a model keeps of how the file was read.
        notes: Lines for the user on how it was read.
        classes: Whether the targets are labels, or None if that is yet to be guessed.
    """

    sequences: Data
    table: Table
    meta: Meta
    notes: Sequence[str] = ()
    classes: bool | None = None

    @classmethod
    def from_file(
        cls,
        source: Source,
        target: str | None = None,
        text: str | None = None,
        ignore: Sequence[str] = (),
        earlier: Meta | None = None,
    ) -> "Examples":
        """Reads the file of ``loopgrad train sequences``, with an ``earlier`` model's columns if given."""
        if is_ts(source.path):
            if target or text or ignore:
                raise ValueError(
                    f"a .ts file has no columns, so {option('target')}, {option('text')} and "
                    f"{option('ignore')} do not apply"
                )
            return cls.from_ts(source)
        layout = earlier.get("layout") if earlier else None
        if earlier is None or layout is None:
            return cls.from_table(source.table(), target, text, ignore)
        if "text" in earlier:
            table = columns.read_like(source, layout)
            roles = {"target": (target, layout["target"]), "text": (text, earlier["text"])}
            check_columns(table, roles, [], ignore)
            texts, labels = columns.needed(table, [earlier["text"], layout["target"]])
            return cls(texts.cells(), replace(table, columns=[labels]), {})
        # Rows of numbers may have another length than the earlier ones, so they cannot be matched by
        # position.
        table = source.table(expected_header=layout.get("stated_header"))
        if layout["has_header"] and table.has_header:
            check_columns(table, {"target": (target, layout["target"])}, [], ignore)
            target, ignore = layout["target"], [*ignore, *filter(table.find, layout["ids"])]
        elif target is None and layout["target"] in (layout["names"][0], layout["names"][-1]):
            target = table.names[0 if layout["target"] == layout["names"][0] else -1]
        return cls.from_table(table, target, text, ignore)

    @classmethod
    def from_ts(cls, source: Source) -> "Examples":
        """Reads a ``.ts`` file. If it has no targets, each is blank."""
        cases = read_ts(source.path, source.encoding)
        name = "target" if cases.is_measured else "class"
        column = as_column(name, cases.labels or [""] * len(cases.sequences))
        table = Table([column], origin=str(source.path))
        return cls(cases.sequences, table, {}, classes=not cases.is_measured)

    @classmethod
    def from_table(
        cls,
        table: Table,
        target: str | int | None = None,
        text: str | int | None = None,
        ignore: Iterable[str] = (),
    ) -> "Examples":
        """Takes a sequence from each row: its numbers, if the table has no texts, or else its text.

        By default, the text is the one column of free text, and the target the last other that is not an id.
        """
        if text is None and _has_no_texts(table):
            sequences, targets = _rows_as_cases(table, target, ignore)
            layout = columns.layout_of(table, targets.column(), columns.other_columns(table, [], ignore)[1])
            classes = True if target is None else None  # A target is found only by its looking like labels.
            return cls(sequences, targets, {"layout": layout}, ["each row is a sequence of numbers"], classes)

        named = [table.column(wanted) for wanted in (text, target) if wanted is not None]
        others, ignored = columns.other_columns(table, named, ignore)
        texts = _find_texts(table, others) if text is None else table.column(text)
        others = [column for column in others if column is not texts]
        ids = [column.name for column in others if columns.id_kind(table, column)]
        candidates = [column for column in others if column.name not in ids] if target is None else named
        if not candidates or candidates[-1] is texts:
            raise ValueError(f"{table.origin} needs a column of labels beside the texts in {texts.name!r}")
        labels = candidates[-1]
        notes = [f"{texts.name}: the text, read by character"]
        for column in others:
            if column is not labels:
                notes.append(f"{column.name}: left out" + (" (an id)" if column.name in ids else ""))
        notes += [f"{name}: ignored" for name in ignored]
        meta = {"layout": columns.layout_of(table, labels, ids + ignored), "text": texts.name}
        return cls(texts.cells(), replace(table, columns=[labels]), meta, notes)

    def without(self, missing: Iterable[str]) -> "Examples":
        """The same examples, with the labels that ``--missing`` names taken as no label at all."""
        name = self.table.column().name
        return replace(self, table=cleaned(self.table, [f"{name}={code}" for code in missing], spare=[name]))


def is_ts(path: Path) -> bool:
    """Whether the file's name ends in ``.ts``, before any ending for compression."""
    return format_of(path) == ".ts"


def _is_varied(column: Column) -> bool:
    """Whether a column of words has too many different cells to be labels."""
    return len(column.distinct) > len(column) / 4


def _has_no_texts(table: Table) -> bool:
    """Whether the table has at least four columns of numbers, and beside them at most one of labels.

    Each row of such a table is read as a sequence of numbers. Any other table is searched for a column of
    text.
    """
    numeric = sum(column.holds in ("numbers", "nothing") for column in table.columns)
    has_texts = any(column.holds == "words" and _is_varied(column) for column in table.columns)
    return numeric >= max(4, len(table.columns) - 1) and not has_texts


def _find_texts(table: Table, candidates: Sequence[Column]) -> Column:
    """The one column of free text among the candidates, or an error that asks for ``--text``."""
    worded = [c for c in candidates if c.holds == "words" and not columns.has_id_name(c.name)]
    varied = [c for c in worded if _is_varied(c)]
    texts = [c for c in varied if not columns.id_kind(table, c)] or varied or worded
    if len(texts) != 1:
        choice = f"which of {', '.join(c.name for c in texts)}" if texts else "which column"
        raise ValueError(
            f"{table.origin}: say {choice} holds the texts with {option('text', metavar='COLUMN')}"
        )
    return texts[0]


def _rows_as_cases(
    table: Table, target: str | int | None = None, ignore: Iterable[str] = (), labels: Sequence[str] = ()
) -> tuple[list[np.ndarray], Table]:
    """Takes a sequence from each row, as in UCR's ``.tsv`` files, and returns them with a table of targets.

    Unless ``target`` names it, the label is whichever of the first and the last column looks like one. Given
    a model's ``labels``, it is the one that mostly holds those, and there need be none.
    """

    def could_be_codes(column: Column) -> bool:
        return (
            1 < len(find_levels(table, column)) <= len(column) / 2 and not (table.numbers(column) % 1).any()
        )

    kept = [c for c in columns.other_columns(table, [], ignore)[0] if not columns.has_id_name(c.name)]
    ends = [kept[0], kept[-1]]
    if target is not None:
        found = [table.column(target)]
    elif labels:
        found = [c for c in ends if np.mean(level_codes(c, labels) >= 0) > 0.5]
    else:
        found = [c for c in ends if c.holds == "words"] or [c for c in ends if could_be_codes(c)]
    if len(found) > 1 or not (found or labels):
        raise ValueError(
            f"{table.origin}: name the column to predict with {option('target')}, such as "
            f"{option('target', 1)}"
        )
    return _cases_across(table, [c for c in kept if c not in found], found[0] if found else None)


def _cases_across(
    table: Table, steps: Sequence[Column], target: Column | None
) -> tuple[list[np.ndarray], Table]:
    """Each row's numbers in the columns ``steps``, and a table of the targets, blank if there are none."""
    values = np.column_stack([table.numbers(column) for column in steps])
    lengths = values.shape[1] - np.argmax(~np.isnan(values[:, ::-1]), axis=1)  # Short rows end in blanks.
    if target is None:
        target = as_column("target", [""] * len(table))
    return [row[:length] for row, length in zip(values, lengths)], replace(table, columns=[target])


def read_cases(source: Source, meta: Meta) -> tuple[Cases, Table]:
    """Reads a file's sequences of numbers, and a table of their targets, for a model with that meta."""
    if is_ts(source.path):
        examples = Examples.from_ts(source)
        return checked(examples.sequences), examples.table
    layout = meta.get("layout")  # A model that was trained on a .ts file, or in Python, has none.
    if "labels" in meta:
        ends = (layout["names"][0], layout["names"][-1]) if layout else ()
        if not layout or (layout["target"] in ends and not layout["ids"]):
            table = source.table(expected_header=layout.get("stated_header") if layout else None)
            return _rows_as_cases(table, labels=meta["labels"])  # which takes rows of any length
    if not layout:
        raise ValueError(
            f"this model cannot tell which column of {source.path} is a target; give it a .ts file"
        )
    table = columns.read_like(source, layout)
    target, *ignored = (table.find(name) for name in (layout["target"], *layout["ids"]))
    steps = [c for c in table.columns if c not in (target, *ignored) and not columns.has_id_name(c.name)]
    return _cases_across(table, steps, target)


def _listed_cases(sequences: Data) -> list[Any]:
    """The cases as a list. A lone text is refused, since it would pass for a list of characters."""
    items = [] if isinstance(sequences, str | Table) else list(sequences)
    if not items:
        raise ValueError(
            "give a list of texts, or of arrays (steps,) or (steps, channels), with at least one"
        )
    return items


def time_first(sequences: Data, channels_first: bool | None) -> Data:
    """The cases with time as their first axis.

    Where ``channels_first`` is None, cases that look like ``(channels, steps)`` raise an error that asks:
    those with more columns than rows, or with equal rows and unequal columns.
    """
    items = _listed_cases(sequences)
    if channels_first:
        return [item if isinstance(item, str) else np.transpose(item) for item in items]
    if channels_first is None:
        shapes = {np.shape(item) for item in items if not isinstance(item, str)}
        if {len(shape) for shape in shapes} == {2} and len({shape[0] for shape in shapes}) == 1:
            rows, width = max(shapes)
            if width > rows or len(shapes) > 1:
                raise ValueError(
                    f"does a case of shape {(rows, width)} have {counted(rows, 'channel')} of "
                    f"{counted(width, 'step')}, as in aeon? Then pass channels_first=True; for "
                    f"{counted(rows, 'step')} of {counted(width, 'channel')}, channels_first=False"
                )
    return items


def checked(sequences: Data) -> Cases:
    """The cases as texts in NFC, where a missing one is empty; or as float32 arrays ``(steps, channels)``."""
    items = _listed_cases(sequences)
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
