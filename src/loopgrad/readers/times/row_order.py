"""Tells the table task whether its rows follow one another in time.

If they do, neighbouring rows are alike, and validating on rows drawn at random would flatter the model. So
the task then validates on the latest rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loopgrad.readers.columns import id_kind
from loopgrad.readers.table import Column, Table
from loopgrad.readers.times.clock import Clock
from loopgrad.readers.times.row_times import read_times
from loopgrad.readers.times.time_columns import find_time_columns
from loopgrad.runtime.extras import MissingExtra

FEWEST_ROWS = 30
MOST_COLUMNS = 100
"""Only this many columns are looked at."""
ALIKE = 0.7
"""Rows are alike if the median column has this correlation between a row and the next."""
_UNDATED_ROLES = {"number", "clock", "month", "day", "hour", "yday"}


class _Time(NamedTuple):
    """The time of a table's rows."""

    values: np.ndarray
    names: list[str]
    is_dated: bool
    """False for mere numbers, which need not be the time of the row, whatever their name."""


def time_order(table: Table, target: Column, has_labels: bool) -> tuple[np.ndarray | None, list[str]]:
    """The rows' indices from first to latest, or None if they have no such order; and a note on why."""
    if len(table) < FEWEST_ROWS:
        return None, []
    table = replace(table, notes=[])  # This is only a look, so what it passes over is no news.
    others = [column for column in table.columns if column is not target]
    time = _find_time(table, others)
    numeric = [c for c in others if c.holds == "numbers" and not (time and c.name in time.names)]
    measured = [column for column in numeric[:MOST_COLUMNS] if not id_kind(table, column)]
    values = [column.numbers for column in measured]
    if has_labels:  # Rows that are merely grouped by class are alike too.
        values = [_less_class_means(x, target.codes) for x in values]

    if time:
        steps = np.diff(time.values[~np.isnan(time.values)])
        forward = np.mean(steps[steps != 0] > 0)
        is_sorted = max(forward, 1 - forward) >= (0.9 if time.is_dated else 1) and np.sum(steps != 0) >= 4
        order = np.argsort(np.nan_to_num(time.values, nan=-np.inf), kind="stable")
        if is_sorted or (time.is_dated and _are_alike([x[order] for x in values])):
            return order, [f"the rows follow one another by {', '.join(time.names)}, so the latest validate"]

    # A table that is sorted by a column, or by its target, has like neighbours for that reason alone.
    sorted_columns = sum(_is_sorted(column.numbers) for column in measured)
    is_sorted_by_column = sorted_columns > 0 and len(measured) - sorted_columns < 2
    is_sorted_by_target = not has_labels and _is_sorted(target.numbers)
    if not is_sorted_by_column and not is_sorted_by_target and _are_alike(values):
        return np.arange(len(table)), ["each row is much like the one before, so the last rows validate"]
    return None, []


def _find_time(table: Table, others: Sequence[Column]) -> _Time | None:
    """The rows' time, if the table has one that can be read and that varies."""
    try:
        roles = find_time_columns(table, others, None)
        times = read_times(table, Clock(roles)).times
    except (ValueError, MissingExtra):  # Unlike a series, a table needs no times.
        return None
    if not roles or len(np.unique(times[~np.isnan(times)])) < 2:
        return None
    return _Time(times, list(roles.values()), is_dated=bool(roles.keys() - _UNDATED_ROLES))


def _less_class_means(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Each value minus the mean of its class, whose index is in ``codes``.

    Rows that are only grouped by class then no longer look alike, as rows in time order would.
    """
    means = np.bincount(codes, np.nan_to_num(values)) / np.maximum(np.bincount(codes, ~np.isnan(values)), 1)
    return values - means[codes]


def _is_sorted(values: np.ndarray) -> bool:
    """Whether the values vary, and only rise or only fall."""
    steps = np.diff(values[~np.isnan(values)])
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _are_alike(columns: Sequence[np.ndarray]) -> bool:
    """Whether each row is much like the one before, by the columns' median autocorrelation at lag 1."""
    known = (x[~np.isnan(x)] for x in columns)
    correlations = [1 - np.mean(np.diff(x) ** 2) / (2 * np.var(x)) for x in known if len(x) and np.ptp(x)]
    return bool(correlations and np.median(correlations) > ALIKE)
