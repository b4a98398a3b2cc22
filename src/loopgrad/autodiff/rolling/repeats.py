"""Finds the stretches of a sequence of integers that repeat, such as ``a b c a b c a b c``.

``sweep.py`` gives it one integer for each operation of a trace. What it finds is only a proposal, which
``matching.py`` then checks operand by operand.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np

_PERIODS_PER_WIDTH = 24  # each period that is tried costs one vectorized pass over the sequence


class Repeat(NamedTuple):
    """The items from ``start`` to ``stop``, of which each equals the one ``period`` places later."""

    start: int
    stop: int
    period: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def shifted(self, offset: int) -> "Repeat":
        return Repeat(self.start + offset, self.stop + offset, self.period)

    @property
    def steps(self) -> int:
        """How many whole periods it holds."""
        return self.length // self.period


def numbered(items: Iterable[Hashable]) -> np.ndarray:
    """An integer for each item, which is the same for equal items."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int64)


def find_repeats(items: np.ndarray, least_steps: int) -> list[Repeat]:
    """The longest stretches that hold ``least_steps`` periods or more, by rising period. They may overlap."""
    found: dict[tuple[int, int], Repeat] = {}
    for period in _likely_periods(items, least_steps):
        is_equal = np.concatenate([[False], items[:-period] == items[period:], [False]])
        starts, stops = np.flatnonzero(is_equal[1:] != is_equal[:-1]).reshape(-1, 2).T
        is_long = stops - starts >= (least_steps - 1) * period
        for start, stop in zip(starts[is_long].tolist(), (stops[is_long] + period).tolist()):
            found.setdefault((start, stop), Repeat(start, stop, period))  # and not a multiple of its period
    return list(found.values())


def _likely_periods(items: np.ndarray, least_steps: int) -> list[int]:
    """The commonest distances from a window of 1, 2, 4, ... items to the next equal window.

    Inside a repeat, a window that is as wide as the period next occurs exactly one period later.
    """
    longest, width = len(items) // least_steps, 1
    periods: set[int] = set()
    windows = items.astype(np.uint64)  # a hash of the window that starts at each place
    while width < 2 * longest and len(windows) > 1:
        order = np.argsort(windows, kind="stable")
        distances = np.diff(order)[windows[order[1:]] == windows[order[:-1]]]
        counts = np.bincount(distances[distances <= min(longest, 2 * width)])
        commonest = np.argsort(-counts, kind="stable")[:_PERIODS_PER_WIDTH]
        periods.update(commonest[counts[commonest] >= least_steps - 1].tolist())
        mixed = (windows[:-width] + np.uint64(width)) * np.uint64(0x9E3779B97F4A7C15)
        windows, width = (mixed ^ (mixed >> np.uint64(29))) + windows[width:], 2 * width
    return sorted(periods)


def without_overlap(
    repeats: Iterable[Repeat], size: int, least_steps: int, trim: Callable[[Repeat], Repeat] = lambda x: x
) -> list[Repeat]:
    """The repeats by their place in a sequence of ``size`` items. Where they overlap, the first wins.

    ``trim`` gives the part of a repeat that is wanted, which leaves the rest to the others.
    """
    is_free = np.ones(size, bool)
    chosen = []
    for repeat in repeats:
        free = np.concatenate([[False], is_free[repeat.start : repeat.stop], [False]])
        for start, stop in (np.flatnonzero(free[1:] != free[:-1]).reshape(-1, 2) + repeat.start).tolist():
            if stop - start >= least_steps * repeat.period:
                chosen.append(trim(Repeat(start, stop, repeat.period)))
                is_free[chosen[-1].start : chosen[-1].stop] = False
    return sorted(chosen)
