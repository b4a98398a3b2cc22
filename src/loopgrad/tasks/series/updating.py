"""Reads the new rows of a run with ``--from`` as the earlier model's table was read.

Options that say how to read a table come from that model. The user may repeat them, but not change them.
"""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from loopgrad.readers import Table
from loopgrad.readers.arguments import option
from loopgrad.readers.source import Source
from loopgrad.readers.table import listed
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.continuing import check_columns, kept, with_missing_codes
from loopgrad.tasks.model import Meta
from loopgrad.tasks.series.model import SeriesModel


class NewRows(NamedTuple):
    """A table, as an earlier model reads it."""

    table: Table
    timeline: Timeline
    inputs: np.ndarray
    """(steps, columns + waves) in the table's units."""
    meta: Meta
    """The earlier model's, with any new codes of ``--missing``."""


def read_new_rows(
    start: SeriesModel, data: Table | Source, target: str | int | None, reading: Meta
) -> NewRows:
    """Reads a table for ``start``, and refuses a ``target`` or ``reading`` options that contradict it."""
    # A resumed run reads the meta from a file, and its fingerprint must match, so take it as JSON would.
    meta = json.loads(json.dumps(start.meta, default=lambda array: array.tolist()))
    meta["layout"] = with_missing_codes(meta["layout"], reading.get("missing", ()))
    if isinstance(meta["gaps"], str):
        kept("gaps", reading.get("gaps"), meta["gaps"])
    else:  # A forecaster of format 2 lost this option, so the user has to say it again.
        meta["gaps"] = reading.get("gaps") or "missing"
    kept("freq", reading.get("freq"), meta["clock"].get("freq"))
    if reading.get("wide") and "wide" not in meta:
        raise ValueError(
            f"the model of {option('start_from')} was trained without {option('wide', True)}; leave that out"
        )
    table, timeline, inputs = dataclasses.replace(start, meta=meta).read(data)

    keys, times = meta["group"] or [], list(timeline.clock.roles.values())
    features = [feature["name"] for feature in meta["features"]]
    kept_columns("group", table, _as_list(reading.get("group")), keys)
    if not {table.column(name).name for name in _as_list(reading.get("time"))} <= set(times):
        kept_columns("time", table, _as_list(reading["time"]), times)
    ignore = [name for name in reading.get("ignore", ()) if name not in meta.get("wide", ())]
    ignored = check_columns(
        table, {"target": (target, meta["layout"]["target"])}, [*features, *keys, *times], ignore
    )

    known = [table.find(name) for name in (*meta["layout"]["names"], *ignored)]
    if new := [column.name for column in table.columns if column not in known]:
        table.note(f"{listed(new)}: left out, since the earlier model has no such column")
    if new := [name for name, index in zip(timeline.names, start.group_indices(timeline)) if index < 0]:
        table.note(f"series that are new to the model: {listed(new)}")
    return NewRows(table, timeline, inputs, meta)


def kept_columns(role: str, table: Table, given: Sequence[str | int], earlier: Sequence[str]) -> None:
    """Refuses an option that is given, and names other columns than the earlier model's did."""
    if given:
        kept(role, sorted({table.column(name).name for name in given}), sorted(earlier))


def _as_list(names: str | int | Iterable[str | int] | None) -> list[str | int]:
    """The columns of an option that takes none, one or several."""
    return [names] if isinstance(names, str | int) else list(names or ())
