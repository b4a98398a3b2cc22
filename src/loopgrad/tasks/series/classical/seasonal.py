"""Estimates the additive seasonal pattern of windows of history, for ``combination`` to take out.

A step's *phase* is its place in the season, such as its month. As in a classical decomposition, the pattern
is what is left at each phase once a moving average is subtracted. The seasons are then averaged with
exponentially fading weights, so that the pattern may change, and the result is shrunk towards 0 as far as
noise could explain it. A series with no seasonal pattern is thus left nearly as it is.
"""

from typing import NamedTuple

import numpy as np

import loopgrad as lg
from loopgrad.graph.types import Array

MEMORIES = (0.4, 0.7, 0.9)
"""The weight of a neighbouring season, where a season's own is 1. Each is tried."""
TEMPERING = 0.1
"""Scales the log-likelihood by which the memories are weighed, since errors are far from independent."""
ENOUGH_REPEATS = 8
"""Values whose phase was seen more than once. With fewer, noise is hard to judge, and less is kept."""
TINY = 1e-12


class Pattern(NamedTuple):
    """A seasonal pattern, fitted to B windows of W steps."""

    effects: Array
    """(B, W): what the season adds at each step."""
    leverage: Array
    """(B, 1): how much of a value's own noise its effect absorbs, from 0 to 1."""


def fit_pattern(values: Array, known: Array, season: int) -> Pattern:
    """Fits the seasonal pattern of each window.

    Args:
        values: (B, W), finite and of about unit size. W is a multiple of ``season``.
        known: (B, W), 1 where the value was observed and 0 elsewhere.
        season: The steps in a season; 1 for none.
    """
    if season == 1:
        return Pattern(np.zeros_like(values), np.zeros_like(values[:, :1]))

    # Near an end or a gap the moving average is one-sided, so a trend would bias it. Remove the trend first.
    paired = known[:, season:] * known[:, :-season]
    rises = (values[:, season:] - values[:, :-season]) * paired
    slope = np.sum(rises, axis=1, keepdims=True) / np.maximum(np.sum(paired, axis=1, keepdims=True), 1)
    values = values - slope / season * np.arange(1 - values.shape[1], 1, dtype=np.float32)

    coverage = _moving_average(known, season)

    def level_of(adjusted: Array) -> Array:
        return _moving_average(adjusted * known, season) / np.maximum(coverage, 0.5 / season)

    # An average over part of a season still holds some of the pattern, so the first pass all but ignores
    # such steps. The second can use them, as it averages values from which the first pattern is gone.
    first = _average_seasons(values - level_of(values), known * coverage**8, season, shrink=False)
    return _average_seasons(values - level_of(values - first.effects), known * coverage, season, shrink=True)


def _moving_average(values: Array, season: int) -> Array:
    """(B, W): the mean over one season centred on each step, taking values beyond the ends as 0."""
    half, length = season // 2, values.shape[1]
    margin = np.zeros_like(values[:, : half + 1])
    totals = np.cumsum(np.concatenate([margin, values, margin[:, 1:]], axis=1), axis=1)
    sums = totals[:, 2 * half + 1 :] - totals[:, :length]
    if season % 2 == 0:  # An even season has no middle step, so its two outermost steps count half.
        sums = (sums + totals[:, 2 * half : -1] - totals[:, 1 : length + 1]) / 2
    return sums / season


def _average_seasons(detrended: Array, weights: Array, season: int, shrink: bool) -> Pattern:
    """Averages each phase of ``detrended`` (B, W) over nearby seasons, with each step's ``weights`` (B, W).

    Each of ``MEMORIES`` gives a pattern. They are blended by how well each predicts a value from the
    *other* seasons (leave-one-out). With ``shrink``, each keeps only the share of its variance that is
    more than noise would give.
    """
    rows, seasons = detrended.shape[0], detrended.shape[1] // season
    # The axes are (window, memory, season, phase).
    values = detrended.reshape(rows, 1, seasons, season)
    weights = weights.reshape(rows, 1, seasons, season)
    apart = np.abs(np.arange(seasons)[:, None] - np.arange(seasons))
    fading = np.maximum(np.array(MEMORIES)[:, None, None] ** apart, 1e-4)
    neighbours = np.where(apart > 0, fading, 0).astype(np.float32)

    def from_others(kernel: np.ndarray, terms: Array) -> Array:
        return np.einsum("mpq,bqs->bmps", kernel, terms[:, 0])

    def mean(terms: Array, by: Array) -> Array:
        total = np.sum(by, axis=(2, 3), keepdims=True)
        return np.sum(terms * by, axis=(2, 3), keepdims=True) / (total + TINY)

    others_sum, others_weight = from_others(neighbours, values * weights), from_others(neighbours, weights)
    total_weight = others_weight + weights + TINY
    effects = (others_sum + values * weights) / total_weight
    effects = effects - np.mean(effects, axis=3, keepdims=True)
    leverage = mean(weights / total_weight, weights)

    repeated = weights * (others_weight > 0)  # A phase that was seen once cannot be checked.
    repeats = np.sum(repeated, axis=(2, 3), keepdims=True)
    squared_errors = (values - others_sum / (others_weight + TINY)) ** 2
    if shrink:
        # A weighted mean of noise has the noise's variance times the sum of its squared weights.
        others_squares = from_others(neighbours**2, weights)
        noise = mean(squared_errors / (1 + others_squares / (others_weight**2 + TINY)), repeated)
        chance = noise * mean((others_squares + weights) / (total_weight**2 + TINY), weights)
        kept = np.maximum(1 - chance / (mean(effects**2, weights) + TINY), 0)
        kept = kept * np.minimum(repeats / min(ENOUGH_REPEATS, season), 1)
        effects, leverage = effects * kept, leverage * kept

    shares = lg.softmax(-TEMPERING * repeats * np.log(mean(squared_errors, repeated) + TINY), axis=1)
    return Pattern(
        np.sum(shares * effects, axis=1).reshape(detrended.shape), np.sum(shares * leverage, axis=1)[:, 0]
    )
