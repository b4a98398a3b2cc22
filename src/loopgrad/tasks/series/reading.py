"""From a user's table, long or wide, to the long table and the timeline that a forecaster reads."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from loopgrad.readers import Column, Table, as_table, read_table
from loopgrad.readers.cleaning import cleaned, cleaned_like
from loopgrad.readers.numbers import is_no_number
from loopgrad.readers.table import kind_of, listed
from loopgrad.tasks import columns
from loopgrad.tasks.series.clock import Clock
from loopgrad.tasks.series.time_columns import MONTHS, find_time_columns
from loopgrad.tasks.series.timeline import Timeline, lay_out
from loopgrad.tasks.source import Source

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
    table: Table,
    target: Name = None,
    group: Name | Sequence[str | int] = (),
    time: Name = None,
    ignore: Iterable[str | int] = (),
    wide: bool = False,
    gaps: str = "missing",
    missing: Iterable[Any] = (),
) -> SeriesData:
    """Reads a table to train on. The arguments are the options of ``loopgrad train series``."""
    if gaps not in ("missing", "zero"):
        raise ValueError(f"--gaps is 'missing' or 'zero', not {gaps!r}")
    wanted = [group] if isinstance(group, str | int) else list(group or ())
    keys = list(dict.fromkeys(table.column(name).name for name in wanted))
    if wide:
        if target is not None or time is not None:
            raise ValueError("with --wide a row is a series, so --target and --time do not apply")
        skipped = columns.other_columns(table, [], ignore)[1]
        table, ignore = _long(table, skipped), skipped
        ignore = [name for name in skipped if table.find(name)]
        keys = (
            keys
            or [n for n in table.names[:-1] if n not in (*ignore, "time") and "month" not in table.names][:1]
        )
    name, timing = table.column(target).name, None if time is None else table.column(time)
    others, ignored = columns.other_columns(table, map(table.column, [name, *keys]), ignore)
    if name in keys or (timing and timing.name in (name, *keys)):
        raise ValueError(f"{table.origin}: the target, the time and the keys must differ; see --target")
    roles = find_time_columns(table, others, timing)
    if not wide and time is None and "date" not in roles:
        _refuse_wide(table, roles, others, target is not None)
    table = cleaned(table, missing, spare=[*keys, *roles.values(), *ignored])
    coded = (re.fullmatch(r"([MQW])(\d+)", table.column(name).cell(0)) for name in roles.values())
    code = next((f"{found[1]}{{:0{len(found[2])}}}" for found in coded if found), "")
    timeline = lay_out(
        table,
        Clock(roles, counter="step" if wide else "row", code=code),
        columns.needed(table, keys),
        True,
        gaps == "zero",
    )
    table, timeline = _with_zeros(table, timeline, name) if gaps == "zero" else (table, timeline)

    others = columns.needed(table, [c.name for c in others if c.name not in roles.values()])
    layout = columns.layout_of(table, table.column(name), ignored)
    meta = {"layout": layout, "clock": asdict(timeline.clock), "group": keys or None, "gaps": gaps}
    notes = [f"{', '.join(roles.values())}: the time, in steps of {timeline.clock.describe_step()}"]
    notes = notes if roles else ["no column of times was found, so the values are taken in the file's order"]
    notes += [f"{', '.join(keys)}: {len(timeline.names):,} series"] if keys else []
    notes += [f"{c.name}: left out (a second date)" for c in others if c.holds == "dates"]
    notes += [f"{name}: ignored" for name in ignored]
    meta |= {"wide": skipped} if wide else {}
    return SeriesData(
        table, timeline, table.column(name), [c for c in others if c.holds != "dates"], meta, notes
    )


def read_series_like(data: Any, meta: dict[str, Any]) -> tuple[Table, Timeline]:
    """Reads a file (a ``Source``) or a table as the training table was read."""
    layout, group, zeros = meta["layout"], meta["group"] or [], meta.get("gaps") == "zero"
    if isinstance(data, Source):
        data = read_table(
            data.path, data.encoding, data.date_format, wide="wide" in meta, expected=layout["names"]
        )
    table = as_table(data)
    if "wide" in meta and not all(map(table.find, layout["names"])):
        table = _long(table, meta["wide"])
    table = cleaned_like(table, layout["cleaning"]) if "wide" in meta else columns.named_like(table, layout)
    keys = columns.needed(table, [group] if isinstance(group, str) else group)
    timeline = lay_out(table, Clock(**meta["clock"]), keys, False, zeros)
    return _with_zeros(table, timeline, layout["target"]) if zeros else (table, timeline)


def _is_time(name: str) -> bool:
    return kind_of(name) in ("numbers", "dates") or name.lower() in MONTHS


def _refuse_wide(table: Table, roles: dict[str, str], others: list[Column], has_target: bool) -> None:
    names = [c.name for c in table.columns if c.holds == "numbers"] if table.has_header else []
    is_dated = sum(_is_time(name) and not re.fullmatch(r"\d{1,3}", name) for name in names) > max(
        2, len(names) / 2
    )
    is_named = bool(others) and others[0].holds == "words" and len(others[0].distinct) == len(table)
    is_counted = len(table.columns) > 8 and len({re.sub(r"\d+$", "", name) for name in table.names[1:]}) == 1
    if (is_dated and not (roles and has_target)) or (is_named and is_counted and not roles):
        raise ValueError(
            f"{table.origin} seems to have its times across ({listed(table.names[1:], 3)}); pass "
            "--wide to read a series from each row, or name the column of times with --time"
        )


def _long(table: Table, skipped: list[str]) -> Table:
    """A row for each value: the columns that name its series, its time if the header has times, and it."""
    kept = [c for c in table.columns if c.name not in skipped]
    timed = [c for c in kept if table.has_header and _is_time(c.name)]
    first = next((j for j, c in enumerate(kept) if j and c.holds != "words"), len(kept))
    timed = timed if 2 * len(timed) > len(kept) - first else []
    names, across = (kept[: kept.index(timed[0])], timed) if timed else (kept[:first], kept[first:])
    if not across:
        raise ValueError(f"{table.origin} has no values: with --wide, a row has a name and then its values")
    if names and not table.has_header and names[0].holds == "numbers" and (table.numbers(names[0]) % 1).any():
        names, across = [], names + across
    if rest := [c.name for c in kept if c not in {*names, *across}]:
        table.note(f"left out, since no time names them: {listed(rest)}")
    names = names or [Column("series", np.arange(1, len(table) + 1))]
    is_numeric = all(c.floats is not None for c in across)
    cells = np.column_stack([c.floats if is_numeric else c.each(str, object) for c in across])
    known = ~np.column_stack([c.each(is_no_number, bool) for c in across])
    inside = np.maximum.accumulate(known, axis=1) & np.maximum.accumulate(known[:, ::-1], axis=1)[:, ::-1]
    if empty := [names[0].cell(row) for row in np.flatnonzero(~known.any(axis=1))]:
        table.note(f"left out for want of a value: {listed(empty)}")
    if not timed and len(names[0].distinct) < len(table) and len(names) == 1:
        raise ValueError(
            f"{table.origin}: with --wide, each row needs a name of its own in {names[0].name!r}"
        )
    rows, at = np.nonzero(inside)
    unit = "month" if timed and timed[0].name.lower() in MONTHS else "time"
    long = [c.take(rows) for c in names] + ([Column(unit, [c.name for c in timed]).take(at)] if timed else [])
    lines = None if table.lines is None else table.lines[rows]
    return replace(table, columns=[*long, Column("value", cells[inside])], lines=lines, has_header=True)


def _with_zeros(table: Table, timeline: Timeline, target: str) -> tuple[Table, Timeline]:
    """The table with a row for every step. In a new row the target is 0 and all else is missing."""
    absent, own = timeline.rows < 0, table.find(target)
    table = table.take(np.where(absent, 0, timeline.rows))
    filled = []
    for column in table.columns:
        is_target, is_text = own is not None and column.name == own.name, column.floats is None
        blank = ("0" if is_target else "") if is_text else 0 if is_target else np.nan
        cells = column.each(str, object) if is_text else column.floats
        filled.append(Column(column.name, np.where(absent, blank, cells)))
    return replace(table, columns=filled), replace(timeline, rows=np.arange(len(absent)))
