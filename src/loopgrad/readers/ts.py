"""Reads the ``.ts`` format of the UEA and UCR archives, for the sequences task.

Lines that begin with ``@`` are tags that describe the file. Below ``@data``, each line is one *case*: a
sequence with its label. Colons set its channels apart, and commas their values: ``1,2,3:4,5,6:walking``.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from loopgrad.readers.numbers import is_missing, parse_number
from loopgrad.readers.table import LARGEST_VALUE, counted
from loopgrad.readers.text import read_text
from loopgrad.runtime.activity import tracked

_STAMPED = re.compile(r"\([^()]*,([^(),]*)\)")  # (time,value)


@dataclass(frozen=True)
class Cases:
    """The contents of a ``.ts`` file.

    Attributes:
        sequences: Each case as ``(T, channels)``, NaN where a value is missing. T may differ between cases.
        labels: Each case's label as written, or None if the file has none.
        is_measured: Whether the labels are numbers to predict (``@targetLabel``), and not classes.
    """

    sequences: list[np.ndarray]
    labels: list[str] | None
    is_measured: bool = False


def read_ts(path: str | Path, encoding: str | None = None) -> Cases:
    """Reads a ``.ts`` file of the UEA and UCR archives.

    Values are taken in the order written; time stamps, if there are any, are not used.

    Args:
        path: The file, which may be compressed.
        encoding: Its text encoding, if not UTF-8.

    Returns:
        A record with ``sequences``, each ``(T, channels)`` with NaN for a missing value; ``labels``, or None
            if the file has none; and ``is_measured``, which is true if the labels are numbers to predict.

    Raises:
        ValueError: If the file breaks the format. The message gives the line.

    Examples:
        >>> from pathlib import Path
        >>> from loopgrad.readers import read_ts
        >>> _ = Path("a.ts").write_text("@classLabel true up down\\n@data\\n1,2,3:up\\n5,4:down\\n")
        >>> cases = read_ts("a.ts")
        >>> [sequence.shape for sequence in cases.sequences], cases.labels
        ([(3, 1), (2, 1)], ['up', 'down'])
    """
    tags: dict[str, list[str]] = {}
    sequences: list[np.ndarray] = []
    labels: list[str] = []
    lines = read_text(path, encoding).split("\n")
    for number, line in enumerate(tracked(lines, f"Reading {path}", len(lines)), 1):
        line, place = line.strip(), f"{path}, line {number}"
        if not line or line.startswith(("#", "%")):
            continue
        if "@data" not in tags:
            if not line.startswith("@"):
                raise ValueError(
                    f"{place}: a .ts file has only @ lines and comments above @data: {line[:40]!r}"
                )
            tag, *words = line.split()
            tags[tag.lower()] = words
            continue
        if _is_on(tags, "@timestamps"):
            line = _STAMPED.sub(r"\1", line)
        channels = line.removesuffix(":").split(":")  # aeon ends a case that has no label with a colon
        if _is_on(tags, "@targetlabel") and not line.endswith(":"):
            labels.append(channels.pop().strip())
            if "," in labels[-1]:
                raise ValueError(
                    f"{place} ends in {labels[-1][:40]!r}, where one number to predict should be"
                )
        elif _is_on(tags, "@classlabel") and not line.endswith(":"):
            labels.append(_label(channels.pop().strip(), tags["@classlabel"][1:], place))
        sequences.append(_case(channels, place))
        if len(channels) != sequences[0].shape[1]:
            raise ValueError(f"{place} has {counted(len(channels), 'channel')}, not {sequences[0].shape[1]}")
    if not sequences:
        raise ValueError(f"{path} has no cases: a .ts file lists them below a line that says @data")
    if 0 < len(labels) < len(sequences):
        raise ValueError(f"{path} has labels for only {len(labels):,} of its {len(sequences):,} cases")
    return Cases(sequences, labels or None, _is_on(tags, "@targetlabel"))


def _is_on(tags: dict[str, list[str]], tag: str) -> bool:
    """Whether the file has that tag, followed by ``true``."""
    return [word.lower() for word in tags.get(tag, [])[:1]] == ["true"]


def _label(label: str, declared: list[str], place: str) -> str:
    """The label as ``@classLabel`` spells it. ``place`` is the file and line, for the error."""
    if label in declared or not declared:
        return label
    for known in declared:
        if known.casefold() == label.casefold() or parse_number(known) == parse_number(label):
            return known
    raise ValueError(f"{place} ends in {label[:40]!r}, which is not among the labels in @classLabel")


def _case(channels: list[str], place: str) -> np.ndarray:
    """(T, channels) from the text of each channel. Channels that end early are padded with NaN."""
    series = [_values(channel.split(","), place) for channel in channels]
    case = np.full((max(map(len, series), default=0), len(series)), np.nan)
    for j, values in enumerate(series):
        case[: len(values), j] = values
    present = np.flatnonzero(~np.isnan(case).all(axis=1))
    if not len(present):
        raise ValueError(f"{place} has no values")
    if np.nanmax(np.abs(case)) > LARGEST_VALUE:
        raise ValueError(f"{place} has a value that is infinite or too large; write ? for a missing one")
    return case[: present[-1] + 1]  # the archives pad short cases with missing values


def _values(cells: list[str], place: str) -> np.ndarray:
    """(T,): one channel's numbers, NaN where missing."""
    values = np.array([parse_number(cell.strip()) for cell in cells])
    for index in np.flatnonzero(np.isnan(values)):
        if not is_missing(cells[index].strip()):
            raise ValueError(f"{place}: {cells[index][:40]!r} is not a number; write ? for a missing one")
    return values
