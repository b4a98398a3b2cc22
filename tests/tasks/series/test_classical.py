"""Exponential smoothing and Theta on arrays. What a trained model does with them is in test_short.py."""

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.tasks.series import classical
from loopgrad.tasks.series.classical.smoothing import CANDIDATES, FADING, run_filters

LEVELS = [0.1, 0.5, 0.9]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def forecast(values, season=1, horizon=3, length=None):
    """For rows of values, NaN where missing: (rows, horizon, mean and quantiles)."""
    values = np.atleast_2d(np.asarray(values, float))
    length = length or classical.history_length(season)
    history = np.pad(values, [(0, 0), (length, 0)], constant_values=np.nan)[:, -length:]
    return classical.forecast(history, ~np.isnan(history), season, horizon, LEVELS)


def test_each_filter_gives_the_exact_gaussian_posterior(rng):
    """The oracle writes every value as a linear function of the first state and the errors."""
    values, known = rng.normal(size=12).cumsum(), np.ones(12)
    known[[0, 5, 6, 11]] = 0
    final = run_filters(np.float32([values, values]), np.float32([known, known]))
    seen = np.flatnonzero(known)
    slope = np.polyfit(seen, values[seen], 1)[0]
    for k, (_, damping, alpha, beta, doubt, slope_share) in enumerate(np.array(CANDIDATES, float).T):
        # The terms are a constant, the first trend's deviation, and the errors of steps 1 to 11.
        one, deviation, *errors = np.eye(13)
        level = values[1] * one - (1 - alpha) * errors[0]
        trend, rows = slope_share * slope * one + doubt * deviation, {}
        for t in range(2, 12):
            rows[t] = level + damping * trend + errors[t - 1]
            level, trend = rows[t] - (1 - alpha) * errors[t - 1], damping * trend + beta * errors[t - 1]
        observed, state = np.array([rows[t] for t in seen[1:]]), np.array([level, trend])
        covariance, surprise = observed[:, 1:] @ observed[:, 1:].T, values[seen[1:]] - observed[:, 0]
        gain = state[:, 1:] @ observed[:, 1:].T @ np.linalg.inv(covariance)
        variance = state[:, 1:] @ state[:, 1:].T - gain @ covariance @ gain.T
        root, weights = np.linalg.cholesky(covariance), FADING ** (11 - seen[1:])
        sums = weights @ np.linalg.solve(root, surprise) ** 2, weights @ np.log(np.diag(root) ** 2)
        expected = [*(state[:, 0] + gain @ surprise), *variance[0], variance[1, 1], *sums]
        np.testing.assert_allclose([part[0, k] for part in final], expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("series", "season"),
    [
        (lambda t: 5 + 0 * t, 1),
        (lambda t: 0 * t, 4),
        (lambda t: -3.0 * t, 1),
        (lambda t: 1e9 + t, 1),
        (lambda t: 50 + 2 * t + 20 * np.sin(t * np.pi / 6), 12),
        (lambda t: 100 * 1.01**t * (1 + 0.3 * (t % 7 == 2)), 7),
    ],
)
def test_exact_series_are_continued_across_missing_values(series, season):
    values = series(np.arange(54.0))
    history = np.where(np.isin(np.arange(50), [0, 20, 21, 49]), np.nan, values[:50])
    means = forecast(history, season, 4)[0, :, 0]
    np.testing.assert_allclose(means, values[50:], rtol=0, atol=0.01 * np.ptp(values) + 0.001)


@pytest.mark.parametrize("length", [12, 60])
@pytest.mark.parametrize("kind", ["noise", "walk", "season"])
def test_the_band_holds_about_its_share(kind, length, rng):
    noise = rng.normal(size=(400, length + 4))
    pattern = np.tile(3 * rng.normal(size=(400, 4)), length // 4 + 1)
    values = 100 + {"noise": noise, "walk": noise.cumsum(axis=1), "season": noise + pattern}[kind]
    found = forecast(values[:, :-4], 4, 4)
    assert 0.72 < np.mean((found[..., 1] < values[:, -4:]) & (values[:, -4:] < found[..., 3])) < 0.93


def test_a_season_that_is_not_there_costs_little(rng):
    values = 100 + rng.normal(size=(300, 48))
    errors = [np.std(forecast(values[:, :36], season, 12)[..., 0] - values[:, 36:]) for season in (1, 12)]
    assert errors[1] < 1.05 * errors[0] < 1.2


def test_the_less_is_known_the_wider_is_the_band():
    found = np.array([forecast([5000] * count, 7, 1)[0, 0] for count in (1, 3, 200)])
    np.testing.assert_allclose(found[:, 2], 5000)
    one, three, many = found[:, 3] - found[:, 1]
    assert one > 2500 > three > 50 > many > 1


def test_intermittent_demand_has_a_median_of_zero_but_open_days_do_not(rng):
    found = forecast(rng.poisson(0.25, 100) * 4, 12)[0]
    assert (found[:, 1:3] == 0).all() and (found[:, 3] > 2).all() and (found[:, 0] > 0.4).all()
    week = forecast((50 + rng.normal(size=70)) * (np.arange(70) % 7 < 5), 7, 7)[0]
    assert (week[:5, 1] > 45).all() and (week[5:, 2] < 1).all()


def test_any_history_gives_finite_quantiles_that_do_not_cross(rng):
    values = rng.standard_cauchy((300, 30)) * 10.0 ** rng.integers(-20, 20, (300, 1))
    values[:100], values[100:150] = np.abs(values[:100]), values[100:150].round()
    values[rng.random(values.shape) < rng.random((300, 1))] = np.nan
    values[0] = np.nan
    found = forecast(values, 4, 1000)
    assert np.isfinite(found).all() and (np.diff(found[..., 1:]) >= 0).all() and (found[:100] >= 0).all()


def test_units_padding_and_one_absurd_value_change_nothing(rng):
    values = 50 + rng.normal(size=30).cumsum() + 5 * (np.arange(30) % 4)
    values[10] = np.nan
    expected = forecast(values, 4)
    np.testing.assert_allclose(forecast(values * 1e-12, 4) * 1e12, expected, rtol=1e-4)
    np.testing.assert_allclose(forecast(values, 4, length=32), expected, rtol=1e-4)
    np.testing.assert_allclose(forecast(np.r_[1e12, values], 4), expected, rtol=1e-4)
    np.testing.assert_allclose(forecast(np.nan_to_num(values, nan=1e12), 4), expected, rtol=1e-4)
    beside_gap = [forecast(np.r_[values[:9], typo, values[10:]], 4) for typo in (1e12, np.nan)]
    np.testing.assert_allclose(*beside_gap, rtol=1e-4)


@pytest.mark.slow
def test_the_traced_forecast_is_the_eager_one(rng):
    history = np.float32(20 + rng.normal(size=(3, 24)).cumsum(axis=1))
    arguments = history, np.float32(rng.random((3, 24)) < 0.9), 4, 5, tuple(LEVELS)
    traced = lg.jit(classical.forecast, static_argnums=(2, 3, 4))(*arguments)
    assert traced.dtype == np.float32
    np.testing.assert_allclose(traced, classical.forecast(*arguments), rtol=1e-4)
