"""A table's series, scaled and filled, from which a forecaster cuts the windows that end at its origins.

This is the path of tables, in training, ``predict`` and ``evaluate``. It scales in float64, and can take a
series that is new to the model. A forecaster's ``forward`` builds the same windows one step at a time.
"""

from typing import NamedTuple

import numpy as np

from loopgrad.graph.types import Array
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.model import Meta
from loopgrad.tasks.series import classical
from loopgrad.tasks.series.forecast.windows import LIMIT, Shape, View, Windows
from loopgrad.tasks.series.model import SeriesModel
from loopgrad.tasks.series.steps import filled, has_changed, leads_of, mean_change, series_moments, window_of

ABSURD = 10_000
"""In median distances from the median: a value further off than this does not count towards the scale."""
CHUNK = 2**20
"""The values of all the windows that are cut at one time, about."""


class Scales(NamedTuple):
    """What a forecaster's meta keeps of each series, under these names. The first axis is the series."""

    center: Array
    """(series, columns): the means. Column 0 is the target."""
    scale: Array
    """(series, columns): the standard deviations."""
    quiet: Array
    """(series,): in standard scores, the size of the changes to assume where a window has none."""
    negative: Array
    """(series,): 1 if the target has been below 0."""
    varies: Array
    """(series,): 1 if the target has changed. If not, its scale is a mere stand-in, of no use to the net."""


class History(NamedTuple):
    """What exponential smoothing reads at B origins, in the table's units."""

    values: Array
    """(B, W): the target, less the effect of the columns that are known in advance."""
    known: Array
    """(B, W): 1 where the target was known."""
    effects: Array
    """(B, horizon): the effect of those columns on each lead."""
    floor: Array
    """(B, 1): the least forecast, which is 0, or minus infinity for a series that has been negative."""
    varies: Array
    """(B, 1), as in ``Scales``."""


def fit_scales(timeline: Timeline, inputs: np.ndarray, chosen: np.ndarray, meta: Meta) -> Scales:
    """Each series' scales, from the ``chosen`` steps. Columns in ``meta["pooled"]`` keep a shared one."""
    pooled = meta["pooled"]
    values = inputs[:, : len(pooled)].copy()
    for span in timeline.spans:
        _blank_absurd(values[span, 0], chosen[span])
    center, scale = series_moments(timeline, values, chosen)
    for column, shared in enumerate(pooled):
        if shared is not None:
            center[:, column], scale[:, column] = shared

    change = mean_change(timeline, values[:, 0], chosen, 1)
    small_change = np.quantile(change[change > 0], 0.1) if change.any() else 1e-3
    stand_in = np.where(center[:, 0] == 0, small_change, scale[:, 0] / 1000)
    quiet = np.minimum(small_change, np.where(change > 0, change, stand_in))
    negative = np.bincount(timeline.series, chosen & (inputs[:, 0] < 0)) > 0
    varies = has_changed(timeline, inputs[:, 0], chosen)
    return Scales(center, scale, quiet / scale[:, 0], negative.astype(int), varies.astype(int))


def _blank_absurd(target: np.ndarray, chosen: np.ndarray) -> None:
    """Sets absurd values to NaN, in place. One would give a scale on which float32 loses all the others."""
    known = target[chosen & ~np.isnan(target)]
    if not len(known):
        return
    middle = np.median(known)
    distances = np.abs(known - middle)
    usual = np.median(distances[distances > 0]) if distances.any() else 0
    target[np.abs(target - middle) > ABSURD * usual] = np.nan


class Past:
    """A timeline's inputs as one model scales them.

    Args:
        model: A forecaster whose meta has the entries of ``Scales``, and the known columns' ``effects``.
        timeline: The series.
        inputs: (steps, columns + waves) in the table's units.
        scaling: A mask of the steps by which a series that is new to the model is scaled.
    """

    def __init__(self, model: SeriesModel, timeline: Timeline, inputs: np.ndarray, scaling: np.ndarray):
        self.timeline, self.horizon = timeline, model.meta["horizon"]
        self.history_length = classical.history_length(model.meta["season"] or 1)
        meta, series, index = model.meta, timeline.series, model.group_indices(timeline)
        scales = Scales(*(np.array(meta[name])[np.maximum(index, 0)] for name in Scales._fields))
        is_new = index < 0
        if is_new.any():
            for stored, own in zip(scales, fit_scales(timeline, inputs, scaling, meta)):
                stored[is_new] = own[is_new]
        measured = scales.center.shape[1]
        self.center, self.scale, self.varies = scales.center[:, 0], scales.scale[:, 0], scales.varies
        self.quiet = scales.quiet.astype(np.float32)

        scaled = (inputs[:, :measured] - scales.center[series]) / scales.scale[series]
        self.others = np.clip(filled(timeline, scaled[:, 1:], 0), -LIMIT, LIMIT).astype(np.float32)
        self.in_advance = self.others[:, meta["known"]]
        self.waves = inputs[:, measured:].astype(np.float32)
        scaled_effect = self.in_advance @ model.constant("effects")
        self.adjusted = scaled[:, 0] - scaled_effect
        """(steps,): the target's standard score, less the known columns' effect; NaN where missing."""
        target = filled(timeline, self.adjusted)
        self.target = np.nan_to_num(target).astype(np.float32)
        self.present = (~np.isnan(self.adjusted)).astype(np.float32)
        self.begun = (~np.isnan(target)).astype(np.float32)

        self.effect = scaled_effect * (self.scale * self.varies)[series]
        self.unscaled = np.nan_to_num(inputs[:, 0] - self.effect)
        negative_so_far = filled(timeline, np.where(inputs[:, 0] < 0, 1, np.nan), 0)
        self.floor = np.where(negative_so_far + scales.negative[series] > 0, -np.inf, 0)

    def history(self, origins: np.ndarray) -> History:
        """The windows that exponential smoothing reads."""
        steps, inside = window_of(self.timeline, origins, self.history_length)
        return History(
            values=self.unscaled[steps],
            known=self.present[steps] * inside,
            effects=self.effect[leads_of(self.timeline, origins, self.horizon)[0]],
            floor=self.floor[origins, None],
            varies=self.varies[self.timeline.series[origins], None],
        )

    def view(self, origins: np.ndarray, shape: Shape, shown: np.ndarray) -> View:
        """The windows that the linear path and the net read. ``View`` explains ``shape`` and ``shown``."""
        series = self.timeline.series[origins]
        steps, inside = window_of(self.timeline, origins, shape.length)
        windows = Windows(
            target=self.target[steps] * inside,
            present=self.present[steps] * inside,
            begun=self.begun[steps] * inside,
            others=self.others[steps] * inside[..., None],
            waves=self.waves[origins],
            ahead=self.in_advance[leads_of(self.timeline, origins, self.horizon)[0]],
            quiet=self.quiet[series, None],
            zero=(-self.center[series, None] / self.scale[series, None]).astype(np.float32),
        )
        return View(windows, shape, shown)


def in_chunks(origins: np.ndarray, width: int) -> list[np.ndarray]:
    """Splits origins that take ``width`` values each into chunks of bounded memory."""
    return np.array_split(origins, min(len(origins), 1 + len(origins) * width // CHUNK))
