"""Exponential smoothing and Theta, fitted by one ``scan`` to windows that have no seasonal pattern left.

Every model here is a case of the damped-trend recursion:

    error = value - (level + damping * trend)
    level = level + damping * trend + alpha * error
    trend = damping * trend + beta * error

A *form* fixes how the trend behaves, and a *candidate* is a form with one value of ``alpha``. No optimizer
picks a best candidate, since a short series cannot tell which is best. All run side by side, and their
forecasts are averaged by likelihood, so that doubt about the form and about ``alpha`` widens the band.
The recursion runs as a Kalman filter, which learns the first level and trend, skips missing values, and
knows how uncertain its state is.
"""

from typing import NamedTuple

import numpy as np

import loopgrad as lg
from loopgrad.graph.types import Array


class Form(NamedTuple):
    """How the trend of a smoothing model behaves."""

    prior: float
    """The form's weight before any value is seen."""
    damping: float = 1.0
    """The share of the trend that is left after a step."""
    trend_rate: float = 0.0
    """``beta`` over ``alpha``: how fast the trend follows the errors."""
    trend_doubt: float = 0.0
    """The standard deviation of the first trend, in one-step errors."""
    slope_share: float = 0.0
    """The first trend, as a share of the slope of the window's least-squares line."""


FORMS = {
    "level": Form(prior=0.32),
    "theta": Form(prior=0.2, slope_share=0.5),  # smoothing with half of the slope as its drift
    "drift": Form(prior=0.4, trend_doubt=2.0),
    "damped": Form(prior=0.05, damping=0.9, trend_rate=0.2, trend_doubt=1.0),
    "local trend": Form(prior=0.03, damping=0.98, trend_rate=0.1, trend_doubt=3.0),
}
ALPHAS = (0.02, 0.1, 0.2, 0.3, 0.45, 0.7, 1.0, 1.4)
"""The rates at which the level follows the errors. Above 1, a change is expected to go on."""
TEMPERING = 0.45
"""Scales the log-likelihood. No candidate is the true model, so the plain likelihood is overconfident."""
FADING = 0.98
"""The weight of an error, beside that of the next step's."""
TREND_STEPS = 4
"""With this many values and a season more, the forms with a trend have half of their prior."""
LEAST_VARIANCE = 1e-11
"""About the rounding error of float32, for values of unit size."""


class _Candidates(NamedTuple):
    """Every form with every ``alpha``. Each field is (K,), for K candidates."""

    prior: np.ndarray
    damping: np.ndarray
    alpha: np.ndarray
    beta: np.ndarray
    trend_doubt: np.ndarray
    slope_share: np.ndarray


def _all_candidates() -> _Candidates:
    """Pairs every form with every ``alpha``, as one array for each parameter, so all can run side by side."""
    rows = [
        (form.prior, form.damping, alpha, alpha * form.trend_rate, form.trend_doubt, form.slope_share)
        for form in FORMS.values()
        for alpha in ALPHAS
    ]
    return _Candidates(*np.array(rows, np.float32).T.copy())


CANDIDATES = _all_candidates()


class Filter(NamedTuple):
    """The carry of the scan: each field is (B, K). Variances are in units of the one-step error's."""

    level: Array
    trend: Array
    level_variance: Array
    covariance: Array
    trend_variance: Array
    squared_errors: Array
    """The fading sum of the squared errors, each over its variance."""
    log_variances: Array
    """The fading sum of the logarithms of those variances."""


class Smoothed(NamedTuple):
    """The candidates' average forecast for B windows."""

    level: Array
    """(B, 1), at the window's end."""
    rise: Array
    """(B, horizon): what the trend adds to the level."""
    variance: Array
    """(B, horizon), of the forecast's error."""
    error_variance: Array
    """(B, 1), of a one-step error."""
    log_likelihood: Array
    """(B, 1), up to a constant that depends only on which values are known."""


def error_weights(known: Array) -> Array:
    """(B, W): how much each step's error counts in the likelihood, which is less the older it is.

    ``known`` is 1 where a value was observed. The first known value gets 0, as nothing predicts it.
    """
    ages = np.arange(known.shape[1] - 1, -1, -1, dtype=np.float32)
    return known * _has_begun(known) * np.float32(FADING) ** ages


def smooth(values: Array, known: Array, season: int, horizon: int, assumed_variance: Array) -> Smoothed:
    """Fits every candidate to each window, and averages their forecasts.

    Args:
        values: (B, W) float32, finite and of about unit size.
        known: (B, W), 1 where the value was observed and 0 elsewhere.
        season: The steps in the season that was taken out; 1 for none.
        horizon: The steps to forecast.
        assumed_variance: (B, 1), added to the variance of the one-step errors that the window shows.
    """
    final = run_filters(values, known)
    count = np.sum(error_weights(known), axis=1, keepdims=True)
    error_variances = final.squared_errors / np.maximum(count, 0.1) + assumed_variance + LEAST_VARIANCE
    log_likelihoods = -TEMPERING / 2 * (count * np.log(error_variances) + final.log_variances)
    # A slope over a few values, or over part of a season, is seldom a trend that lasts.
    shortness = (TREND_STEPS + season) / np.maximum(np.sum(known, axis=1, keepdims=True), 1)
    has_trend = CANDIDATES.trend_doubt + CANDIDATES.slope_share > 0
    scores = log_likelihoods + np.log(CANDIDATES.prior) - has_trend * np.log1p(shortness**4)
    shares = lg.softmax(scores, axis=1)

    def average(terms: Array) -> Array:
        return np.sum(shares * terms, axis=1, keepdims=True)

    # Both are (K, horizon): how many trends a lead adds to the level, and the variance of the errors to come.
    reach = np.cumsum(CANDIDATES.damping[:, None] ** np.arange(1, horizon + 1, dtype=np.float32), axis=1)
    echoes = (CANDIDATES.alpha[:, None] + CANDIDATES.beta[:, None] * reach) ** 2
    future_errors = 1 + np.cumsum(echoes, axis=1) - echoes

    level = average(final.level)
    rise = (shares * final.trend) @ reach
    # The variance of a mixture is the mean of its parts' variances plus the variance of their means.
    offset = final.level - level
    variance = (
        (shares * error_variances) @ future_errors
        + average(error_variances * final.level_variance + offset**2)
        + (2 * shares * (error_variances * final.covariance + offset * final.trend)) @ reach
        + (shares * (error_variances * final.trend_variance + final.trend**2)) @ reach**2
        - rise**2
    )
    error_variance = average(error_variances)
    best = np.max(scores, axis=1, keepdims=True)
    log_likelihood = (best + np.log(np.sum(np.exp(scores - best), axis=1, keepdims=True))) / TEMPERING
    return Smoothed(level, rise, np.maximum(variance, error_variance), error_variance, log_likelihood)


def run_filters(values: Array, known: Array) -> Filter:
    """Runs every candidate's Kalman filter over ``values`` (B, W), and gives the last state.

    The step holds no season, horizon or window length, so one compiled kernel serves every series.
    """
    alpha, beta, damping = CANDIDATES.alpha, CANDIDATES.beta, CANDIDATES.damping
    first_trend = _slope(values, known) * CANDIDATES.slope_share
    zeros = np.zeros_like(first_trend)

    def step(state: Filter, x: tuple[Array, Array, Array]) -> tuple[Filter, None]:
        value, is_known, has_begun = (part[:, None] for part in x)
        state = _without_variance_gradients(state)
        expected = state.level + damping * state.trend
        error = value - expected
        # The variance of the expected value, and its covariance with the damped trend.
        doubt = state.level_variance + damping * (2 * state.covariance + damping * state.trend_variance)
        shared = damping * (state.covariance + damping * state.trend_variance)
        # Once the state is certain, these gains are alpha and beta. A missing value has no gain.
        precision = is_known / (1 + doubt)
        level_gain, trend_gain = (doubt + alpha) * precision, (shared + beta) * precision
        updated = Filter(
            level=expected + level_gain * error,
            trend=damping * state.trend + trend_gain * error,
            level_variance=doubt + alpha * alpha - level_gain * (doubt + alpha),
            covariance=shared + alpha * beta - level_gain * (shared + beta),
            trend_variance=damping * damping * state.trend_variance
            + beta * beta
            - trend_gain * (shared + beta),
            squared_errors=FADING * state.squared_errors + precision * error * error,
            log_variances=FADING * state.log_variances + is_known * np.log(1 + doubt),
        )
        # Up to the first known value the filter starts afresh, from that value alone.
        fresh: tuple[Array | float, ...]
        fresh = value, first_trend, (1 - alpha) ** 2, 0, CANDIDATES.trend_doubt**2, 0, 0
        return Filter(*(np.where(has_begun > 0, new, start) for new, start in zip(updated, fresh))), None

    steps = values.T, known.T, _has_begun(known).T
    final, _ = lg.scan(step, Filter(*[zeros] * len(Filter._fields)), steps)
    return _without_variance_gradients(final)


def _without_variance_gradients(state: Filter) -> Filter:
    """The same state, with gradients stopped at the filter's variances.

    They do not depend on the values, so their cotangents would only mislead ``loopgrad flow``.
    """
    names = "level_variance", "covariance", "trend_variance", "log_variances"
    return state._replace(**{name: lg.stop_gradient(getattr(state, name)) for name in names})


def _has_begun(known: Array) -> Array:
    """(B, W): 1 at the steps that have a known value before them.

    Only there can the filter predict a value, and so have an error; before, it starts afresh.
    """
    return np.minimum(np.cumsum(known, axis=1) - known, 1)


def _slope(values: Array, known: Array) -> Array:
    """(B, 1): the slope of the least-squares line through the known values; 0 for fewer than two.

    The Theta form takes a share of it as its trend.
    """
    times = np.arange(1 - values.shape[1], 1, dtype=np.float32)
    count = np.maximum(np.sum(known, axis=1, keepdims=True), 1)
    centred = (times - np.sum(times * known, axis=1, keepdims=True) / count) * known
    spread = np.sum(centred * centred, axis=1, keepdims=True)
    return np.sum(centred * values, axis=1, keepdims=True) / np.maximum(spread, 0.5)
