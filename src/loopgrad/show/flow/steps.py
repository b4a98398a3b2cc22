"""Helpers for arrays over time: which steps each row of a scan runs, and norms that hold at any magnitude.

A *row* is one sequence of the batch. With ``lengths``, its steps beyond its length are *padding*.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np


def norms(arrays: Iterable[np.ndarray], leading: tuple[int, ...]) -> np.ndarray:
    """The Euclidean norm over all the arrays together, for each index into their ``leading`` shape.

    Entries are scaled by their peak first, since the square of anything below 1e-162 is 0.
    """
    total = np.zeros(leading)
    for array in arrays:
        if array.size:
            sizes = np.abs(array).astype(np.float64, copy=False).reshape(*leading, -1)
            peak = sizes.max(-1)
            can_scale = np.isfinite(peak) & (peak > 0)
            with np.errstate(all="ignore"):
                sizes /= np.where(can_scale, peak, 1)[..., None]
                total = np.hypot(total, np.where(can_scale, peak * np.linalg.norm(sizes, axis=-1), peak))
    return total


def lined_up(flags: np.ndarray, like: np.ndarray, axis: int | None = 1) -> np.ndarray:
    """Reshape ``flags`` from ``(T, rows)`` to broadcast against ``like``, whose batch axis is ``axis``.

    If ``like`` has no batch axis, a step is flagged where any row is.
    """
    if axis is None or flags.shape[1] == 1:
        return flags.any(1).reshape(-1, *[1] * (like.ndim - 1))
    return np.expand_dims(flags, [i for i in range(1, like.ndim) if i != axis])


@dataclass
class Steps:
    """The schedule of a scan of ``count`` steps. Flags and sizes here have the shape ``(T, rows)``.

    Without lengths all rows run alike, so they count as a single row.
    """

    count: int
    lengths: np.ndarray | None
    reverse: bool

    @cached_property
    def ends(self) -> np.ndarray:
        """``(rows,)``: the length of each row."""
        return np.array([self.count]) if self.lengths is None else self.lengths

    @cached_property
    def live(self) -> np.ndarray:
        """True where a row runs a step, and False in its padding."""
        return np.arange(self.count)[:, None] < self.ends

    @cached_property
    def remaining(self) -> np.ndarray:
        """How many steps a row runs after this one; -1 in padding."""
        t = np.arange(self.count)[:, None]
        return np.where(self.live, t if self.reverse else self.ends - 1 - t, -1)

    def latest(self, flags: np.ndarray) -> np.ndarray:
        """``flags`` with only one kept in each row: that of the flagged step which the row runs last.

        With the steps that have a gradient flagged, this finds where each row's backward pass begins.
        """
        flags = flags & self.live
        return flags & (self.remaining == np.min(self.remaining, 0, where=flags, initial=self.count))

    def by_distance(self, sizes: np.ndarray) -> np.ndarray:
        """The norm of ``sizes`` over the rows, at 0, 1, 2... steps back from each row's last nonzero one."""
        starts = self.latest(sizes != 0)
        distance = self.remaining - np.sum(self.remaining, 0, where=starts)
        counted = self.live & starts.any(0) & (distance >= 0)
        aligned = np.zeros((np.max(distance, where=counted, initial=-1) + 1, sizes.shape[1]))
        _, rows = counted.nonzero()
        aligned[distance[counted], rows] = sizes[counted]
        return norms([aligned], aligned.shape[:1])

    def fill_padding(self, states: np.ndarray, initial: np.ndarray) -> np.ndarray:
        """Fill the padding in ``states``, ``(T, B, ...)``, with the state at which each row rests there.

        That is its last state, or its ``initial`` one if it is empty or the scan runs in reverse.
        """
        if self.live.all():
            return states
        last = states[np.maximum(self.ends - 1, 0), np.arange(len(self.ends))]
        has_run = (self.ends > 0) & (not self.reverse)
        resting = np.where(has_run.reshape(-1, *[1] * (last.ndim - 1)), last, initial)
        return np.where(lined_up(self.live, states), states, resting)
