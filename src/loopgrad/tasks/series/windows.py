"""From the steps before a forecast's origin to what the linear path and the net read.

Nothing here has trained weights. The same functions serve training, on arrays, and an export, traced.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

LIMIT = 8.0  # for every scaled input
RECENT = 8  # the latest changes that the net's head reads one by one
TRUST = 3.0  # in usual errors: how far a plain rule may pull the forecast


class Windows(NamedTuple):
    """B origins, in their series' standard scores. Before a series began, all is 0."""

    target: Any  # (B, W), less the known columns' effect; a missing value is the latest known one
    present: Any  # (B, W), 1 where the target was known
    begun: Any  # (B, W), 1 from the series' first known target on
    others: Any  # (B, W, C), filled likewise
    waves: Any  # (B, waves) at the origin
    ahead: Any  # (B, horizon, known columns)
    quiet: Any  # (B, 1), the size of changes to assume where a window has none
    zero: Any  # (B, 1), where the target's 0 lies


@dataclass(frozen=True)
class Shape:
    """A window is ``patches`` runs of ``patch`` steps, each a season if any, and one step of the net."""

    patch: int
    patches: int
    horizon: int
    lag: int
    """Changes over this many steps are the measure of a window's errors."""
    other_lags: int
    """How many of the other columns' latest changes are read."""

    @property
    def length(self) -> int:
        return self.patch * self.patches

    def width(self, others: int) -> int:
        """About how many values one origin takes, given the number of other columns."""
        return self.length * (3 + others) + 2 * self.patches * self.horizon

    @cached_property
    def earlier(self) -> np.ndarray:
        """(patches, horizon): for each lead, the place in the window of 1, 2, ... patches before it."""
        leads = np.arange(1, self.horizon + 1)
        back = np.maximum(np.arange(1, self.patches + 1)[:, None], -(-leads // self.patch))
        return self.length - 1 + leads - back * self.patch


class View:
    """Windows, with the measures that each takes of itself."""

    def __init__(self, windows: Windows, shape: Shape, shown: np.ndarray) -> None:
        """``shown`` is 1 for each column, from the target on, whose level may be read beside its changes."""
        self.windows, self.shape, self.shown = windows, shape, shown
        target, begun = windows.target, windows.begun
        first = np.sum(target[:, 1:] * (begun[:, 1:] - begun[:, :-1]), axis=1, keepdims=True)
        self.values = target + (1 - begun) * first
        self.last = self.values[:, -1:]
        self.changes = self.values[:, 1:] - self.values[:, :-1]
        self.count = np.maximum(np.sum(begun, axis=1, keepdims=True), 1)
        self.mean = np.sum(self.values * begun, axis=1, keepdims=True) / self.count
        # A series' own statistics would tell training of each window's future, so only the window's serve.
        single = self._mean_change(1, 0)
        self.single = np.where(single > 1e-6, single, windows.quiet)
        self.size = self.single
        if shape.lag > 1:
            self.size = np.where(single > 1e-6, self._mean_change(shape.lag, single), windows.quiet)

    def _mean_change(self, lag: int, prior: Any) -> Any:
        """(B, 1). Recent steps count most, and ``prior`` as half a step."""
        ages = np.arange(lag - self.shape.length, 0, dtype=np.float32)[:, None]
        fading = 0.1 + np.exp(ages / max(3 * lag, 24))
        counted = self.windows.present[:, lag:] * self.windows.begun[:, :-lag]
        summed = (abs(self.values[:, lag:] - self.values[:, :-lag]) * counted) @ fading
        return (summed + prior / 2) / (counted @ fading + 0.5)

    @cached_property
    def context(self) -> Any:
        """(B, n): the calendar, then the other columns' levels, then their latest changes."""
        others, lags = self.windows.others, self.shape.other_lags
        if not others.shape[2]:
            return self.windows.waves
        changes = (others[:, -lags:] - others[:, -lags - 1 : -1]) * self.windows.begun[
            :, -lags - 1 : -1, None
        ]
        changes = changes.reshape(others.shape[0], lags * others.shape[2])
        return _joined([self.windows.waves, others[:, -1] * self.shown[1:], changes])

    def regressors(self, lags: int) -> Any:
        """(B, n): the size, for a drift; the way to the mean; 1; the level; context; the last changes."""
        level = np.clip(self.last, -LIMIT, LIMIT)
        own = [self.size, self.mean - self.last, np.ones_like(level), level]
        return _joined([*own, self.context, self.changes[:, -lags:]])

    def net_inputs(self, linear: Any, error: np.ndarray) -> dict[str, Any]:
        """Given the linear path's forecast (B, horizon), and its usual error at each lead, in sizes.

        ``patches`` (patches, B, n) feed the recurrent layer, and ``latest`` (B, n) the head.
        ``rules`` (B, n, horizon) say how far plain rules lie from the linear path, in sizes.
        """
        shape, windows, values, size = self.shape, self.windows, self.values, self.size
        rows, patch, lag = values.shape[0], shape.patch, shape.lag

        def by_patch(steps: Any) -> Any:
            return steps.reshape(rows, shape.patches, patch, *steps.shape[2:])

        center = np.mean(values[:, -patch:], axis=1, keepdims=True)
        spread = np.sum(abs(values - center) * windows.begun, axis=1, keepdims=True) / self.count + size / 4
        scaled = (values - center) * windows.begun / spread
        moves = (values[:, lag:] - values[:, :-lag]) * windows.begun[:, :-lag] / size
        moves = _joined([np.zeros_like(values[:, :lag]), moves])
        parts = [by_patch(scaled), by_patch(moves), np.mean(by_patch(windows.present), axis=2, keepdims=True)]
        if windows.others.shape[2]:
            hidden = windows.others[:, -1:] * (1 - self.shown[1:])
            parts.append(np.mean(by_patch(windows.others), axis=2) - hidden)

        height = (center - windows.zero) / spread
        latest = [
            scaled[:, -patch:],
            moves[:, -patch:],
            self.changes[:, -RECENT:] / size,
            (linear - center) / spread,
            (linear[:, :1] - self.last) / size,
            np.log(size / spread),
            np.log(self.single / size),
            np.sign(height) * np.log1p(abs(height)),
            self.last * self.shown[:1],
            self.context,
        ]

        means = np.mean(by_patch(values), axis=2, keepdims=True)
        rules = [
            (values[:, shape.earlier] - linear[:, None]) * windows.begun[:, shape.earlier],
            (means - center[:, None]) * by_patch(windows.begun)[:, :, :1] + np.zeros_like(linear[:, None]),
            (self.last - linear)[:, None],
            (center - linear)[:, None],
            (self.mean - linear)[:, None],
            (windows.zero - linear)[:, None],
        ]
        pulls = np.concatenate(rules, axis=1) / size[:, None]
        return {
            "patches": np.swapaxes(np.clip(_joined(parts), -LIMIT, LIMIT), 0, 1),
            "latest": np.clip(_joined(latest), -LIMIT, LIMIT),
            "ahead": windows.ahead,
            "rules": pulls / np.sqrt(1 + np.mean((pulls / (TRUST * error)) ** 2, axis=2, keepdims=True)),
        }


def _joined(parts: list[Any]) -> Any:
    return np.concatenate([part for part in parts if part.shape[-1]], axis=-1)
