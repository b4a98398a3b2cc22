"""From a user's table, long or wide, to the long table and the timeline that a series model reads.

``read_series`` does it for training, and records in a ``meta`` what it decided. ``read_series_like`` reads a
later table by that record, for ``predict``, ``evaluate`` and ``--from``.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from loopgrad.readers import columns
from loopgrad.readers.arguments import option
from loopgrad.readers.cleaning import cleaned
from loopgrad.readers.source import Source
from loopgrad.readers.table import Column, Table, as_table
from loopgrad.readers.times import questions
from loopgrad.readers.times.arranging import lay_out
from loopgrad.readers.times.clock import Clock
from loopgrad.readers.times.stated_parts import clock_of_parts
from loopgrad.readers.times.time_columns import find_time_columns, part_code
from loopgrad.readers.times.timeline import Timeline
from loopgrad.readers.times.wide import long_table, refuse_wide

Names: TypeAlias = str | int | Iterable[str | int] | None
"""None, one or several columns, each by its name or its position from 1."""


@dataclass(frozen=True)
class SeriesData:
    """A training table that was read as series."""

    table: Table
    """In long form, with a row for each series and time."""
    timeline: Timeline
    target: Column
    others: list[Column]
    """The columns that are left to be features."""
    meta: dict[str, Any]
    """What the model must keep for ``read_series_like``."""
    notes: list[str]
    """How the time, the keys and the ignored columns were read."""


def read_series(
    data: Table | Source,
    target: str | int | None = None,
    group: Names = (),
    time: Names = None,
    ignore: Iterable[str | int] = (),
    wide: bool = False,
    gaps: str | None = None,
    missing: Iterable[str | float] = (),
    freq: str | None = None,
) -> SeriesData:
    """Reads a table to train on. ``train_series`` explains the arguments."""
    table = data.table(wide=wide) if isinstance(data, Source) else data
    gaps = "missing" if gaps is None else gaps
    if gaps not in ("missing", "zero"):
        raise ValueError(f"{option('gaps')} is 'missing' or 'zero', not {gaps!r}")
    keys = [column.name for column in _columns_named(table, group)]
    stated_time = _columns_named(table, time)
    if wide:
        if target is not None or stated_time:
            raise ValueError(
                f"with {option('wide', True)} a row is a series, so {option('target')} and {option('time')} "
                "do not apply"
            )
        ignored_in_wide = columns.other_columns(table, [], ignore)[1]
        table, ignore = long_table(table, ignored_in_wide, keys), ()
    target_name = table.column(target).name
    others, ignored = columns.other_columns(table, map(table.column, [target_name, *keys]), ignore)
    if target_name in keys or any(column.name in (target_name, *keys) for column in stated_time):
        raise ValueError(
            f"{table.origin}: the target, the time and the keys must differ; see {option('target')}"
        )

    if len(stated_time) > 1:
        clock = clock_of_parts(table, stated_time, freq)
    else:
        clock = Clock(find_time_columns(table, others, stated_time[0] if stated_time else None), freq=freq)
    clock = replace(clock, counter="step" if wide else "row", code=part_code(table, clock.roles))
    time_names = list(clock.roles.values())
    if wide:
        keys = keys or [column.name for column in others if column.name not in time_names][:1]
    elif not stated_time and "date" not in clock.roles:
        refuse_wide(table, others, has_time=bool(time_names), has_target=target is not None)
        if not time_names:
            questions.ask_about_unnamed_time(table, others)

    used = [*keys, *time_names]
    table = cleaned(table, missing, spare=used + ignored, times=time_names)
    table, timeline = _arranged(table, clock, keys, target_name, gaps, fit=True)
    others = columns.needed(table, [column.name for column in others if column.name not in used])

    meta = {
        "layout": columns.layout_of(table, table.column(target_name), ignored),
        "clock": timeline.clock.as_meta(),
        "group": keys or None,
        "gaps": gaps,
    }
    if wide:
        meta["wide"] = ignored_in_wide
    notes = [_describe_time(timeline.clock, with_roles=len(stated_time) > 1)]
    if keys:
        notes.append(f"{', '.join(keys)}: {len(timeline.names):,} series")
    notes += [f"{column.name}: left out (a second date)" for column in others if column.holds == "dates"]
    notes += [f"{name}: ignored" for name in ignored]
    features = [column for column in others if column.holds != "dates"]
    return SeriesData(table, timeline, table.column(target_name), features, meta, notes)


def read_series_like(data: Source | Table | Iterable[object], meta: dict[str, Any]) -> tuple[Table, Timeline]:
    """Reads a file or Python data as the training table of ``meta`` was read."""
    layout, wide, keys = meta["layout"], "wide" in meta, meta["group"] or []
    table = columns.read_for_model(data, layout, wide) if isinstance(data, Source) else as_table(data)
    if wide and not all(map(table.find, layout["names"])):  # A model of a wide table takes a long one too.
        table = long_table(table, meta["wide"], [name for name in keys if table.find(name)])
    table = columns.named_like(table, layout)
    return _arranged(table, Clock(**meta["clock"]), keys, layout["target"], meta["gaps"], fit=False)


def _columns_named(table: Table, names: Names) -> list[Column]:
    """The columns of an option that may be repeated, each only once."""
    wanted = [names] if isinstance(names, str | int) else list(() if names is None else names)
    return list(dict.fromkeys(map(table.column, wanted)))


def _describe_time(clock: Clock, with_roles: bool) -> str:
    """The note on the time's columns and its step."""
    if not clock.roles:
        return "no column of times was found, so the values are taken in the file's order"
    names = [f"{name} ({role})" if with_roles else name for role, name in clock.roles.items()]
    return f"{', '.join(names)}: the time, in steps of {clock.describe_step()}"


def _arranged(
    table: Table, clock: Clock, keys: Sequence[str], target: str, gaps: str, fit: bool
) -> tuple[Table, Timeline]:
    """The table and its timeline. With ``gaps="zero"`` the table gains a row for every step that had none.

    Such a row is blank, but for a target of 0 up to the table's last known target.
    """
    timeline = lay_out(
        table, clock, columns.needed(table, keys), table.find(target), fit, sparse=gaps == "zero"
    )
    if gaps != "zero":
        return table, timeline
    is_new, table = timeline.rows < 0, table.take(timeline.rows)
    filled = [column.filled(is_new) for column in table.columns]
    if (column := table.find(target)) is not None:
        last_known = timeline.times[~is_new & column.has_value()].max(initial=-np.inf)
        position = table.columns.index(column)
        filled[position] = filled[position].filled(is_new & (timeline.times <= last_known), "0")
    return replace(table, columns=filled), replace(timeline, rows=np.arange(len(is_new)))
