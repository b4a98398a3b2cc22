"""Whether a table's rows follow one another in time. Rows drawn at random then flatter a model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from loopgrad.readers import Column, Table, columns
from loopgrad.readers.times.time_columns import find_time_columns, read_times
from loopgrad.runtime.extras import MissingExtra

FEWEST_ROWS = 30
MOST_COLUMNS = 100  # that are looked at
ALIKE = 0.7  # the correlation of a row with the next, in the median column


def time_order(table: Table, target: Column, has_labels: bool) -> tuple[np.ndarray | None, list[str]]:
    """The rows from first to latest, if they have such an order, and a note on why."""
    if len(table) < FEWEST_ROWS:
        return None, []
    table = replace(table, notes=[])  # This is only a look, so what it passes over is no news.
    others = [c for c in table.columns if c is not target]
    times, names, is_dated = _times(table, others)
    numeric = [c for c in others if c.holds == "numbers" and c.name not in names][:MOST_COLUMNS]
    values = [c.numbers for c in numeric if not columns.id_kind(table, c)]
    if has_labels:  # Rows that are merely grouped by class are alike too.
        values = [_less_class_means(x, target.codes) for x in values]
    if times is not None:
        steps = np.diff(times[~np.isnan(times)])
        forward = np.mean(steps[steps != 0] > 0)
        order = np.argsort(np.nan_to_num(times, nan=-np.inf), kind="stable")
        is_sorted = max(forward, 1 - forward) >= (0.9 if is_dated else 1) and np.sum(steps != 0) >= 4
        if is_sorted or (is_dated and _are_alike([x[order] for x in values])):
            return order, [f"the rows follow one another by {', '.join(names)}, so the latest validate"]
    # A table that is sorted by a column has like neighbours for that reason alone.
    keys = [c for c in numeric if not columns.id_kind(table, c) and _is_sorted(c.numbers)]
    is_explained = (keys and len(values) - len(keys) < 2) or (not has_labels and _is_sorted(target.numbers))
    if not is_explained and _are_alike(values):
        return np.arange(len(table)), ["each row is much like the one before, so the last rows validate"]
    return None, []


def _times(table: Table, others: Sequence[Column]) -> tuple[np.ndarray | None, list[str], bool]:
    """Each row's time, the columns that tell it, and whether it is a date and no mere number."""
    try:
        roles = find_time_columns(table, others, None)
        times = read_times(table, roles, None)[0]
    except (ValueError, MissingExtra):  # Unlike a series, a table needs no times.
        return None, [], False
    if not roles or len(np.unique(times[~np.isnan(times)])) < 2:
        return None, [], False
    return (
        times,
        list(roles.values()),
        bool(roles.keys() - {"number", "clock", "month", "day", "hour", "yday"}),
    )


def _less_class_means(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    means = np.bincount(codes, np.nan_to_num(values)) / np.maximum(np.bincount(codes, ~np.isnan(values)), 1)
    return values - means[codes]


def _is_sorted(values: np.ndarray) -> bool:
    steps = np.diff(values[~np.isnan(values)])
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _are_alike(values: Sequence[np.ndarray]) -> bool:
    known = (x[~np.isnan(x)] for x in values)
    likeness = [1 - np.mean(np.diff(x) ** 2) / (2 * np.var(x)) for x in known if len(x) and np.ptp(x)]
    return bool(likeness and np.median(likeness) > ALIKE)
