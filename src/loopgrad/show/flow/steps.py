"""The order in which each row of a scan runs, and norms that hold at any magnitude."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np


def norms(arrays: Iterable[np.ndarray], lead: tuple[int, ...]) -> np.ndarray:
    """The Euclidean norm over all the arrays, for each index into their leading axes, shaped ``lead``.

    Entries are scaled first, since the square of anything below 1e-162 is 0.
    """
    total = np.zeros(lead)
    for array in arrays:
        if array.size:
            size = np.abs(array).astype(np.float64, copy=False).reshape(*lead, -1)
            peak = size.max(-1)
            usable = np.isfinite(peak) & (peak > 0)
            with np.errstate(all="ignore"):
                size /= np.where(usable, peak, 1)[..., None]
                total = np.hypot(total, np.where(usable, peak * np.linalg.norm(size, axis=-1), peak))
    return total


def lined_up(flags: np.ndarray, like: np.ndarray, axis: int | None = 1) -> np.ndarray:
    """``flags``, ``(T, rows)``, made to broadcast against ``like``, whose rows run along ``axis``."""
    if axis is None or flags.shape[1] == 1:
        return flags.any(1).reshape(-1, *[1] * (like.ndim - 1))
    return np.expand_dims(flags, [i for i in range(1, like.ndim) if i != axis])


@dataclass
class Steps:
    """Arrays here are ``(T, rows)``. Without lengths all rows run alike, so they count as one."""

    count: int
    lengths: np.ndarray | None
    reverse: bool

    @cached_property
    def ends(self) -> np.ndarray:
        return np.array([self.count]) if self.lengths is None else self.lengths

    @cached_property
    def live(self) -> np.ndarray:
        return np.arange(self.count)[:, None] < self.ends

    @cached_property
    def remaining(self) -> np.ndarray:
        """How many steps a row runs after this one; -1 in padding."""
        t = np.arange(self.count)[:, None]
        return np.where(self.live, t if self.reverse else self.ends - 1 - t, -1)

    def latest(self, flags: np.ndarray) -> np.ndarray:
        """Of each row's flagged steps, only the one that it runs last."""
        flags = flags & self.live
        return flags & (self.remaining == np.min(self.remaining, 0, where=flags, initial=self.count))

    def by_distance(self, sizes: np.ndarray) -> np.ndarray:
        """The norm over the rows at each distance back from a row's last step whose size is not 0."""
        starts = self.latest(sizes != 0)
        distance = self.remaining - np.sum(self.remaining, 0, where=starts)
        counted = self.live & starts.any(0) & (distance >= 0)
        aligned = np.zeros((np.max(distance, where=counted, initial=-1) + 1, sizes.shape[1]))
        aligned[distance[counted], counted.nonzero()[1]] = sizes[counted]
        return norms([aligned], aligned.shape[:1])

    def standing(self, states: np.ndarray, first: np.ndarray) -> np.ndarray:
        """``states`` with each row's padding filled by the state at which the row stands there."""
        if self.live.all():
            return states
        last = states[np.maximum(self.ends - 1, 0), np.arange(len(self.ends))]
        moved = (self.ends > 0) & (not self.reverse)
        still = np.where(moved.reshape(-1, *[1] * (last.ndim - 1)), last, first)
        return np.where(lined_up(self.live, states), states, still)
