"""The entries of a stepwise model's meta that scale its inputs and its target.

Each has a row for every series, and a last row for the average series, which serves a new one.
"""

import numpy as np

from loopgrad.readers.features import number_inputs
from loopgrad.readers.times.timeline import Timeline
from loopgrad.tasks.model import Meta
from loopgrad.tasks.scaling import moments, reciprocal
from loopgrad.tasks.series.data import with_new_series
from loopgrad.tasks.series.steps import series_moments

UNLIKE = 10
"""Series whose spreads differ by more than this factor are each scaled by their own."""


def input_scales(timeline: Timeline, inputs: np.ndarray, training: np.ndarray, meta: Meta) -> Meta:
    """``center`` and ``scale`` for the columns, and ``change_gain``, which scales each column's changes."""
    is_number = number_inputs(meta["features"])
    values = inputs[:, : len(is_number)]
    center, scale = _centers_and_scales(timeline, values, training)
    center, scale = np.where(is_number, center, 0), np.where(is_number, scale, 1)
    scaled = (values - center[timeline.series]) / scale[timeline.series]
    changes = np.diff(scaled, axis=0)[(training & (timeline.age > 0))[1:]]
    gain = reciprocal(moments(changes)[1]) / 2
    return {"center": center.tolist(), "scale": scale.tolist(), "change_gain": gain.tolist()}


def target_scales(timeline: Timeline, actual: np.ndarray, training: np.ndarray) -> Meta:
    """The center and scale of the target's units, and each series' own mean and spread.

    The center and scale turn the nets' outputs into those units. A series' mean is the baseline of its
    score. Its spread divides its errors, in training and in choosing the best epoch, and has a floor so
    that a nearly constant series does not swamp the loss.
    """
    values = actual[:, None]
    center, scale = _centers_and_scales(timeline, values, training)
    own_mean, own_spread = series_moments(timeline, values, training)
    mean, spread = moments(values[training])
    scales = {
        "target_center": center,
        "target_scale": scale,
        "target_mean": np.r_[own_mean, [mean]],
        "target_spread": np.maximum(np.r_[own_spread, [spread]], scale / UNLIKE),
    }
    return {name: rows[:, 0].tolist() for name, rows in scales.items()}


def scales_after(earlier: Meta, own: Meta, index: np.ndarray) -> Meta:
    """The ``earlier`` model's scales, with rows for a timeline's new series before the last one.

    Where the earlier series shared a scale, a new one shares it too; otherwise it takes its ``own``.
    ``index`` is the earlier model's ``group_indices`` of that timeline.
    """
    scales = {}
    for name, rows in own.items():
        if name == "change_gain":
            continue
        *known, average = earlier[name]
        new_rows = rows[:-1]
        if name not in ("target_mean", "target_spread"):
            is_shared = (np.array(known) == np.array(average)).all(axis=0)
            new_rows = np.where(is_shared, average, new_rows).tolist()
        scales[name] = [*with_new_series(known, new_rows, index), average]
    return scales


def _centers_and_scales(
    timeline: Timeline, values: np.ndarray, training: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The centers and scales of ``values`` (steps, columns); both are (series + 1, columns).

    Unless their sizes are unlike, series share a scale: a millimetre of rain is the same everywhere.
    """
    center, scale = series_moments(timeline, values, training)
    mean, spread = moments(values[training])
    spread = np.where(spread > 0, spread, np.where(mean == 0, 1, np.abs(mean)))
    deviations = np.where(training[:, None], values - center[timeline.series], np.nan)
    varies = np.add.reduceat(np.abs(deviations) > 1e-9 * scale[timeline.series], timeline.starts[:-1]) > 0
    are_unlike = spread > UNLIKE * np.where(varies, scale, np.inf).min(axis=0)
    return np.r_[np.where(are_unlike, center, mean), [mean]], np.r_[
        np.where(are_unlike, scale, spread), [spread]
    ]
