"""Turns the steps before a forecast's origin into what the linear path and the net read.

A *window* is those steps. The net takes it in *patches*, runs of steps that are one season long if there is
a season. Each window is measured in its own *size*, the mean of its recent absolute changes, so that one net
serves series of any scale. Nothing here has trained weights. The same code runs on NumPy arrays in training,
and traced in an export.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from loopgrad.graph.types import Array

LIMIT = 8.0
"""Every scaled input is clipped at this many standard deviations or sizes."""
RECENT = 8
"""The latest changes, which the net's head reads one by one."""
TRUST = 3.0
"""How far a plain rule may pull the forecast, in the linear path's usual errors."""

# The first columns of ``View.regressors``. The context starts at ``CONTEXT``.
DRIFT, TO_MEAN, INTERCEPT, LEVEL, CONTEXT = range(5)


class Windows(NamedTuple):
    """The windows of B origins, in their series' standard scores. Before a series began, all is 0."""

    target: Array
    """(B, W), less the known columns' effect. A missing value is the latest known one."""
    present: Array
    """(B, W): 1 where the target was known."""
    begun: Array
    """(B, W): 1 from the series' first known target on."""
    others: Array
    """(B, W, C): the other columns, filled forward likewise."""
    waves: Array
    """(B, waves): the calendar's sines and cosines at the origin."""
    ahead: Array
    """(B, horizon, known columns): the columns that are known in advance, at each lead."""
    quiet: Array
    """(B, 1): the size to assume where a window has no change."""
    zero: Array
    """(B, 1): the standard score of a target of 0."""


class NetInputs(NamedTuple):
    """What the net reads of B windows."""

    patches: Array
    """(patches, B, n), for the recurrent layer."""
    latest: Array
    """(B, n), for the head."""
    ahead: Array
    """(B, horizon, known columns)."""
    rules: Array
    """(B, n, horizon): how far each of n plain rules lies from the linear path, in sizes."""


@dataclass(frozen=True)
class Shape:
    """The layout of a window."""

    patch: int
    """The steps in a patch, which is one step of the recurrent layer."""
    patches: int
    horizon: int
    lag: int
    """A window's size is that of its changes over this many steps."""
    other_lags: int
    """How many of the other columns' latest changes are read."""

    @property
    def length(self) -> int:
        """The steps in a window."""
        return self.patch * self.patches

    def width(self, others: int) -> int:
        """About how many values one origin takes, given the number of other columns.

        Batches and chunks of origins are sized by this, to bound their memory.
        """
        return self.length * (3 + others) + 2 * self.patches * self.horizon

    @cached_property
    def earlier(self) -> np.ndarray:
        """(patches, horizon): the index in the window of the step 1, 2, ... patches before each lead.

        Where that step is still in the future, it is the latest one of the same phase.

        The seasonal plain rules, which repeat an earlier season, read their values at these indices.
        """
        leads = np.arange(1, self.horizon + 1)
        fewest = (leads + self.patch - 1) // self.patch
        back = np.maximum(np.arange(1, self.patches + 1)[:, None], fewest)
        return self.length - 1 + leads - back * self.patch


class View:
    """Windows, with the statistics by which each is centred and scaled.

    Those come from the window alone: a whole series' statistics would tell training of each window's future.

    Args:
        windows: B windows.
        shape: Their layout.
        shown: (columns,), from the target on: 1 if the column's level may be read, beside its changes.
    """

    def __init__(self, windows: Windows, shape: Shape, shown: np.ndarray) -> None:
        self.windows, self.shape, self.shown = windows, shape, shown
        target, begun = windows.target, windows.begun
        first_value = np.sum(target[:, 1:] * (begun[:, 1:] - begun[:, :-1]), axis=1, keepdims=True)
        self.values = target + (1 - begun) * first_value
        """(B, W): the target, with its first value repeated over the steps before the series began."""
        self.last = self.values[:, -1:]
        self.changes = self.values[:, 1:] - self.values[:, :-1]
        self.count = np.maximum(np.sum(begun, axis=1, keepdims=True), 1)
        self.mean = np.sum(self.values * begun, axis=1, keepdims=True) / self.count
        step_size = self._mean_change(1, 0)
        self.step_size = np.where(step_size > 1e-6, step_size, windows.quiet)
        """(B, 1): the mean change from one step to the next."""
        self.size = self.step_size
        """(B, 1): the mean change over ``shape.lag`` steps."""
        if shape.lag > 1:
            self.size = np.where(step_size > 1e-6, self._mean_change(shape.lag, step_size), windows.quiet)

    def _mean_change(self, lag: int, prior: Array | float) -> Array:
        """(B, 1): the recency-weighted mean absolute change over ``lag`` steps, shrunk towards ``prior``."""
        ages = np.arange(lag - self.shape.length, 0, dtype=np.float32)[:, None]
        fading = 0.1 + np.exp(ages / max(3 * lag, 24))
        counted = self.windows.present[:, lag:] * self.windows.begun[:, :-lag]
        summed = (abs(self.values[:, lag:] - self.values[:, :-lag]) * counted) @ fading
        return (summed + prior / 2) / (counted @ fading + 0.5)

    @cached_property
    def context(self) -> Array:
        """(B, n): the calendar's waves, then the other columns' levels, then their latest changes.

        This is all that the linear path and the net's head read beside the target itself.
        """
        others, lags = self.windows.others, self.shape.other_lags
        if not others.shape[2]:
            return self.windows.waves
        begun = self.windows.begun[:, -lags - 1 : -1, None]
        changes = (others[:, -lags:] - others[:, -lags - 1 : -1]) * begun
        changes = changes.reshape(others.shape[0], lags * others.shape[2])
        return _joined([self.windows.waves, others[:, -1] * self.shown[1:], changes])

    def regressors(self, lags: int) -> Array:
        """(B, n), for the linear path: ``DRIFT`` to ``LEVEL``, the context, and the last ``lags`` changes."""
        level = np.clip(self.last, -LIMIT, LIMIT)
        own = [self.size, self.mean - self.last, np.ones_like(level), level]
        return _joined([*own, self.context, self.changes[:, -lags:]])

    def net_inputs(self, linear: Array, error: np.ndarray) -> NetInputs:
        """The net's inputs, given the linear path's forecast (B, horizon) and its usual error (horizon,)."""
        windows, values, size = self.windows, self.values, self.size
        patch, lag = self.shape.patch, self.shape.lag
        center = np.mean(values[:, -patch:], axis=1, keepdims=True)
        spread = np.sum(abs(values - center) * windows.begun, axis=1, keepdims=True) / self.count + size / 4
        scaled = (values - center) * windows.begun / spread
        moves = (values[:, lag:] - values[:, :-lag]) * windows.begun[:, :-lag] / size
        moves = _joined([np.zeros_like(values[:, :lag]), moves])

        share_present = np.mean(self._by_patch(windows.present), axis=2, keepdims=True)
        patches = [self._by_patch(scaled), self._by_patch(moves), share_present]
        if windows.others.shape[2]:
            hidden_levels = windows.others[:, -1:] * (1 - self.shown[1:])
            patches.append(np.mean(self._by_patch(windows.others), axis=2) - hidden_levels)

        height = (center - windows.zero) / spread  # how far above 0 the window lies
        latest = [
            scaled[:, -patch:],
            moves[:, -patch:],
            self.changes[:, -RECENT:] / size,
            (linear - center) / spread,
            (linear[:, :1] - self.last) / size,
            np.log(size / spread),
            np.log(self.step_size / size),
            np.sign(height) * np.log1p(abs(height)),
            self.last * self.shown[:1],
            self.context,
        ]
        return NetInputs(
            patches=np.swapaxes(np.clip(_joined(patches), -LIMIT, LIMIT), 0, 1),
            latest=np.clip(_joined(latest), -LIMIT, LIMIT),
            ahead=windows.ahead,
            rules=self._rules(linear, center, error),
        )

    def _rules(self, linear: Array, center: Array, error: np.ndarray) -> Array:
        """(B, n, horizon): how far each of n plain forecasts lies from the ``linear`` path, in sizes.

        The plain forecasts repeat an earlier season, the last value, a mean, or 0. The net's gates choose how
        far to follow each. The distances are softly limited to ``TRUST`` times the path's usual ``error``.
        ``center`` (B, 1) is the last patch's mean.
        """
        begun, earlier = self.windows.begun, self.shape.earlier
        patch_means = np.mean(self._by_patch(self.values), axis=2, keepdims=True)
        patch_levels = (patch_means - center[:, None]) * self._by_patch(begun)[:, :, :1]
        rules = [
            (self.values[:, earlier] - linear[:, None]) * begun[:, earlier],  # each earlier season's values
            patch_levels + np.zeros_like(linear[:, None]),  # a shift to each earlier season's level
            (self.last - linear)[:, None],
            (center - linear)[:, None],
            (self.mean - linear)[:, None],
            (self.windows.zero - linear)[:, None],
        ]
        pulls = np.concatenate(rules, axis=1) / self.size[:, None]
        return pulls / np.sqrt(1 + np.mean((pulls / (TRUST * error)) ** 2, axis=2, keepdims=True))

    def _by_patch(self, steps: Array) -> Array:
        """From (B, W, ...) to (B, patches, patch, ...)."""
        return steps.reshape(steps.shape[0], self.shape.patches, self.shape.patch, *steps.shape[2:])


def _joined(parts: list[Array]) -> Array:
    """Concatenates along the last axis, without the empty parts, which the exports cannot hold."""
    return np.concatenate([part for part in parts if part.shape[-1]], axis=-1)
