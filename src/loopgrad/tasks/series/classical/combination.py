"""From windows of a series' history to the classical forecast: its mean and quantiles at every lead.

Each window is fitted twice, by ``seasonal`` and then ``smoothing``: as it is, for errors and seasons that
add, and as logarithms, for those that multiply. The two forecasts are averaged, quantile by quantile.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

import loopgrad as lg
from loopgrad.graph.types import Array
from loopgrad.tasks.series.classical.seasonal import fit_pattern
from loopgrad.tasks.series.classical.smoothing import error_weights, smooth

SMOOTHED_STEPS = 128
"""The latest steps, from which the level and the trend are fitted."""
RECENT = slice(-SMOOTHED_STEPS, None)
LEAST_SEASONS = 6
"""The seasons that a window has room for, at least."""
ABSURD = 1000
"""In typical changes: a lone value this far from both of its neighbours is taken as missing."""
GUESSED_ERROR = 0.2
"""The error, as a share of the value, that is assumed of a series which has shown no change yet."""
GUESS_FADING = 0.2
"""What each further value leaves of that guess's variance, once the series has changed."""
FEW_VALUES = 8
"""From this many values on, a series that has changed needs no guess."""
UNFORESEEN = 1.0
"""The share by which the variance grows at a lead as long as the history."""
SCALE_EVIDENCE = 3.5
"""The two scales are weighed by their mean log-likelihood, as if it came from this many errors."""
ZERO_FADING = 0.95
"""The weight of a step, beside that of the next, in the share of recent values that are 0."""


def history_length(season: int) -> int:
    """The steps of history that ``forecast`` can use: a whole number of seasons."""
    return season * max(math.ceil(SMOOTHED_STEPS / season), LEAST_SEASONS)


def forecast(history: Array, known: Array, season: int, horizon: int, quantiles: Sequence[float]) -> Array:
    """Forecasts each window of history by exponential smoothing and Theta.

    Args:
        history: (B, W) in any units, oldest first. W is two or more whole seasons, usually
            ``history_length(season)``. A shorter series is padded in front with unknown values.
        known: (B, W), 1 where the value was observed. Elsewhere ``history`` is not read.
        season: The steps in a season; 1 for none.
        horizon: The steps to forecast.
        quantiles: Rising levels between 0 and 1.

    Returns:
        (B, horizon, 1 + quantiles) in the units and type of ``history``: the mean, then each quantile.
        A window with no known value is taken as one 0.

    Examples:
        >>> from loopgrad.tasks.series.classical import forecast
        >>> history = np.array([[10.0, 20, 12, 22, 14, 24, 16, 26]])
        >>> forecast(history, np.ones((1, 8)), season=2, horizon=2, quantiles=[0.5])[0, :, 0].round()
        array([18., 28.])
    """
    known = known.astype(np.float32)
    history = np.where(known > 0, history, 0)
    known = known * ~_is_absurd(history, known)
    rows, count = history.shape[0], np.sum(known, axis=1, keepdims=True)

    # Both scales measure from the last known value, so that float32 can hold small changes in a large one.
    last = np.sum(history * known * (np.cumsum(known, axis=1) == count), axis=1, keepdims=True)
    size = np.max(np.abs(history) * known, axis=1, keepdims=True)
    size = np.where(size > 0, size, 1)
    changes = (history - last) * known / size
    is_positive = (np.sum(known * (history <= 0), axis=1, keepdims=True) == 0) & (count > 0)
    has_log = is_positive & (known > 0)
    logs = np.log(np.where(has_log, history, 1) / np.where(has_log, last, 1))

    both = _fit(np.concatenate([changes, logs]), np.concatenate([known, known]), season, horizon)
    plain, logged = _Fit(*(part[:rows] for part in both)), _Fit(*(part[rows:] for part in both))

    # The first column is for the mean. On the plain scale that is the median; on the other it lies above.
    deviations = _student_quantiles([0.5, *quantiles], count)[:, None]
    is_mean = np.arange(1 + len(quantiles)) == 0
    moves = (plain.start + plain.rise)[..., None] + plain.deviation[..., None] * deviations
    added = last[..., None] + size[..., None] * moves
    measured_variance = np.minimum(logged.error_variance, 1) * (count >= FEW_VALUES)  # not a guessed one
    skew = measured_variance[..., None] / 2 * is_mean
    median = last * np.exp(logged.start) * _tame_exp(logged.rise)
    multiplied = median[..., None] * _tame_exp(logged.deviation[..., None] * deviations + skew)

    # A likelihood is a density, so the logarithms' needs their Jacobian to be set beside that of ``changes``.
    weights = error_weights(known[:, RECENT])
    log_values = logs[:, RECENT] + np.log(np.where(is_positive, last / size, 1))
    log_jacobian = -np.sum(weights * log_values, axis=1, keepdims=True)
    advantage = logged.log_likelihood + log_jacobian - plain.log_likelihood
    errors = np.maximum(np.sum(weights, axis=1, keepdims=True), FEW_VALUES)
    log_share = is_positive * lg.sigmoid(SCALE_EVIDENCE * advantage / errors)
    combined = added + log_share[..., None] * (multiplied - added)
    return _with_zeros(combined, history, known, quantiles).astype(history.dtype)


class _Fit(NamedTuple):
    """The forecast of B windows on one scale, in that scale's units."""

    start: Array
    """(B, horizon): the level at the window's end, plus each lead's seasonal effect."""
    rise: Array
    """(B, horizon): what the trend adds."""
    deviation: Array
    """(B, horizon): the standard deviation of the forecast's error."""
    error_variance: Array
    """(B, 1), of a one-step error."""
    log_likelihood: Array
    """(B, 1)."""


def _fit(moves: Array, known: Array, season: int, horizon: int) -> _Fit:
    """Takes the seasonal pattern out of ``moves`` (B, W), smooths what is left, and puts the pattern back.

    ``moves`` are distances from the last known value, as shares of the series' size, and 0 where unknown.
    """
    count = np.maximum(np.sum(known, axis=1, keepdims=True), 1)
    extent = np.max(np.abs(moves), axis=1, keepdims=True)
    has_changed = extent > 0
    extent = np.where(has_changed, np.maximum(extent, 1e-15), 1)
    values = (moves / extent).astype(np.float32)

    # A few values, or equal ones, say little about the size of the errors, so a guess stands in.
    fading = np.exp(math.log(GUESS_FADING) * (count - 1)) * (count < FEW_VALUES)
    guess = np.where(has_changed, fading, 1 / count**2) * (GUESSED_ERROR / extent) ** 2

    pattern = fit_pattern(values, known, season)
    adjusted = (values - pattern.effects)[:, RECENT]
    smoothed = smooth(adjusted, known[:, RECENT], season, horizon, guess.astype(np.float32))
    same_phase = moves.shape[1] - season + np.arange(horizon) % season
    # The pattern has absorbed some noise, which hides it from the errors and puts it into the forecast.
    absorbed = np.minimum(pattern.leverage, 0.75)
    hidden_variance = smoothed.error_variance * (2 * absorbed / (1 - absorbed))
    # The longer a lead is beside the history, the likelier is a change that the history never showed.
    reach = np.minimum(np.arange(1, horizon + 1, dtype=np.float32) / np.maximum(count, FEW_VALUES), 1)
    variance = (smoothed.variance + hidden_variance) * (1 + UNFORESEEN * reach)
    errors = np.sum(error_weights(known[:, RECENT]), axis=1, keepdims=True)
    return _Fit(
        start=extent * (smoothed.level + pattern.effects[:, same_phase]),
        rise=extent * smoothed.rise,
        deviation=extent * np.sqrt(variance),
        error_variance=extent**2 * smoothed.error_variance,
        log_likelihood=smoothed.log_likelihood - errors * np.log(extent),
    )


def _is_absurd(history: Array, known: Array) -> Array:
    """(B, W): whether a value is a lone spike, such as a typing error, that would swamp all the others."""
    jumps = np.abs(history[:, 1:] - history[:, :-1]) * known[:, 1:] * known[:, :-1]
    moved = jumps > 0
    # A geometric mean is hardly moved by the spike itself.
    log_total = np.sum(np.log(np.where(moved, jumps, 1)), axis=1, keepdims=True)
    typical = np.exp(log_total / np.maximum(np.sum(moved.astype(np.float32), axis=1, keepdims=True), 1))
    is_wild = jumps / ABSURD > typical
    never = np.zeros_like(is_wild[:, :1])
    jumps_in, jumps_out = np.concatenate([never, is_wild], axis=1), np.concatenate([is_wild, never], axis=1)
    # A missing neighbour cannot vouch for a value. But a jump into the last one may be a real shift.
    after_gap = np.concatenate([~never, known[:, :-1] == 0], axis=1)
    is_followed = np.cumsum(known, axis=1) < np.sum(known, axis=1, keepdims=True)
    before_gap = np.concatenate([known[:, 1:] == 0, never], axis=1) & is_followed
    return (jumps_out & (jumps_in | after_gap)) | (jumps_in & before_gap)


def _tame_exp(x: Array) -> Array:
    """``exp(x)``, but growing only linearly above 0, so that no short history extrapolates to millions."""
    return np.exp(np.minimum(x, 0)) + np.maximum(x, 0)


def _student_quantiles(levels: Sequence[float], count: Array) -> Array:
    """(B, levels): quantiles of Student's t, for a variance that was estimated from ``count`` (B, 1) values.

    The approximation is the first three terms of Fisher's expansion about the normal quantile.
    """
    z = np.array([NormalDist().inv_cdf(level) for level in levels], np.float32)
    freedom = np.maximum(count - 2, 2)
    return z + (z**3 + z) / 4 / freedom + (5 * z**5 + 16 * z**3 + 3 * z) / 96 / freedom**2


def _with_zeros(forecasts: Array, history: Array, known: Array, quantiles: Sequence[float]) -> Array:
    """Sets to 0 the quantiles that fall among a series' zeros, which a bell curve would smear out.

    This is for intermittent demand: if 70% of the recent values are 0, so is the median. A lead whose mean
    is far above 0, such as a weekday of a shop that shuts on Sundays, is left as it is.
    """
    weights = known * np.float32(ZERO_FADING) ** np.arange(history.shape[1] - 1, -1, -1, dtype=np.float32)
    total = np.sum(weights, axis=1, keepdims=True) + 1
    zero_share = np.sum(weights * (history == 0), axis=1, keepdims=True) / total
    usual = np.sum(weights * history, axis=1, keepdims=True) / np.maximum(total * (1 - zero_share) - 1, 1e-6)
    never_negative = np.min(history, axis=1, keepdims=True) >= 0
    # The mean is the chance of a value above 0, times the usual such value.
    chance = np.minimum(zero_share, 1 - forecasts[..., 0] / np.where(usual > 0, usual, np.inf))
    levels = np.array([2, *quantiles], np.float32)  # No chance reaches 2, so the mean is kept.
    is_zero = never_negative[..., None] & (levels < chance[..., None])
    return np.where(never_negative[..., None], np.where(is_zero, 0, np.maximum(forecasts, 0)), forecasts)
