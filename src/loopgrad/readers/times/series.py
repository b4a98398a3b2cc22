"""From a user's table, long or wide, to the long table and the timeline that a forecaster reads."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from loopgrad.readers import Column, Table, as_table, columns
from loopgrad.readers.cleaning import cleaned
from loopgrad.readers.numbers import is_no_number
from loopgrad.readers.source import Source
from loopgrad.readers.times.clock import Clock
from loopgrad.readers.times.time_columns import find_time_columns, part_code
from loopgrad.readers.times.timeline import Timeline, lay_out
from loopgrad.readers.times.wide import long_table, refuse_wide

Name = str | int | None


@dataclass(frozen=True)
class SeriesData:
    table: Table  # long: a row for each series and time
    timeline: Timeline
    target: Column
    others: list[Column]  # what is left to be features
    meta: dict[str, Any]  # for ``read_series_like``
    notes: list[str]


def read_series(
    data: Table | Source,
    target: Name = None,
    group: Name | Sequence[str | int] = (),
    time: Name = None,
    ignore: Iterable[str | int] = (),
    wide: bool = False,
    gaps: str | None = None,
    missing: Iterable[Any] = (),
) -> SeriesData:
    """Reads a table to train on. The arguments are the options of ``loopgrad train series``."""
    table = data.table(wide=wide) if isinstance(data, Source) else data
    gaps = "missing" if gaps is None else gaps
    if gaps not in ("missing", "zero"):
        raise ValueError(f"--gaps is 'missing' or 'zero', not {gaps!r}")
    wanted = [group] if isinstance(group, str | int) else list(group or ())
    keys = list(dict.fromkeys(table.column(name).name for name in wanted))
    if wide:
        if target is not None or time is not None:
            raise ValueError("with --wide a row is a series, so --target and --time do not apply")
        skipped = columns.other_columns(table, [], ignore)[1]
        table, ignore = long_table(table, skipped, keys), ()
    name, timing = table.column(target).name, None if time is None else table.column(time)
    others, ignored = columns.other_columns(table, map(table.column, [name, *keys]), ignore)
    if name in keys or (timing and timing.name in (name, *keys)):
        raise ValueError(f"{table.origin}: the target, the time and the keys must differ; see --target")
    roles = find_time_columns(table, others, timing)
    if wide:
        keys = keys or [c.name for c in others if c.name not in roles.values()][:1]
    elif time is None and "date" not in roles:
        refuse_wide(table, others, bool(roles), target is not None)
    used = [*keys, *roles.values()]
    table = cleaned(table, missing, spare=used + ignored, times=roles.values())
    clock = Clock(roles, counter="step" if wide else "row", code=part_code(table, roles))
    timeline = lay_out(table, clock, columns.needed(table, keys), fit=True, sparse=gaps == "zero")
    table, timeline = _with_zeros(table, timeline, name) if gaps == "zero" else (table, timeline)

    others = columns.needed(table, [c.name for c in others if c.name not in used])
    layout = columns.layout_of(table, table.column(name), ignored)
    meta = {"layout": layout, "clock": asdict(timeline.clock), "group": keys or None, "gaps": gaps}
    notes = [f"{', '.join(roles.values())}: the time, in steps of {timeline.clock.describe_step()}"]
    notes = notes if roles else ["no column of times was found, so the values are taken in the file's order"]
    notes += [f"{', '.join(keys)}: {len(timeline.names):,} series"] if keys else []
    notes += [f"{c.name}: left out (a second date)" for c in others if c.holds == "dates"]
    notes += [f"{name}: ignored" for name in ignored]
    meta |= {"wide": skipped} if wide else {}
    others = [c for c in others if c.holds != "dates"]
    return SeriesData(table, timeline, table.column(name), others, meta, notes)


def read_series_like(data: Any, meta: dict[str, Any]) -> tuple[Table, Timeline]:
    """Reads a file (a ``Source``) or a table as the training table was read."""
    layout, wide, zeros = meta["layout"], "wide" in meta, meta["gaps"] == "zero"
    group = meta["group"] or []
    if isinstance(data, Source):
        data = data.table(wide=wide, expected=layout["names"])
    table = as_table(data)
    if wide and not all(map(table.find, layout["names"])):
        table = long_table(table, meta["wide"], [name for name in group if table.find(name)])
    table = columns.named_like(table, layout)
    keys = columns.needed(table, group)
    timeline = lay_out(table, Clock(**meta["clock"]), keys, False, zeros)
    return _with_zeros(table, timeline, layout["target"]) if zeros else (table, timeline)


def _with_zeros(table: Table, timeline: Timeline, target: str) -> tuple[Table, Timeline]:
    """The table with a row for every step. A new row is blank, but for a 0 up to the last known target."""
    absent, table = timeline.rows < 0, table.take(timeline.rows)
    filled = [column.filled(absent) for column in table.columns]
    if (own := table.find(target)) is not None:
        known = ~absent & ~own.each(is_no_number, bool)
        is_past = timeline.times <= timeline.times[known].max(initial=-np.inf)
        filled[table.columns.index(own)] = own.filled(absent).filled(absent & is_past, "0")
    return replace(table, columns=filled), replace(timeline, rows=np.arange(len(absent)))
