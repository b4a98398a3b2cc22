"""The forecaster's linear path: a ridge regression, solved directly, whose form validation chooses."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

RIDGES = (1e-7, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)
MOST_REGRESSORS = 600
Sums = tuple[np.ndarray, np.ndarray, float]


class Rows(NamedTuple):
    x: np.ndarray  # (origins, n), ending in the target's changes, the latest last
    y: np.ndarray  # (origins, horizon)
    age: np.ndarray  # (origins,), how many of those changes the series is old enough to have


class Form(TypedDict):
    extras: list[int]  # the regressors read beside the changes
    lags: int
    ridge: float


def choose_form(training: Rows, validation: Rows, orders: Iterable[int], sets: Sequence[list[int]]) -> Form:
    """Tries every number of lags, set of further regressors and ridge.

    A short validation part would pick a lucky one, so the cross-validated training error has a say too.
    """
    say = 0.5 * 2000 / (2000 + len(validation.x))
    sets = [extras for extras in sets if len(extras) <= min(MOST_REGRESSORS, len(training.x))]
    every = sorted(set().union(*sets))
    best, least = Form(extras=[], lags=1, ridge=RIDGES[-1]), np.inf
    for lags in sorted(orders):
        rows = _old_enough(training, lags)
        fitted, held = (_sums(part, np.r_[every, -lags:0].astype(int)) for part in (rows, validation))
        for extras, ridge in itertools.product(sets, RIDGES):
            used = np.r_[np.searchsorted(every, extras), -lags:0].astype(int)
            weights, freedom = _solve(fitted, used, ridge)
            if freedom > 0.6 * len(rows.x):
                continue
            crossed = _error(fitted, weights) / (1 - freedom / len(rows.x)) ** 2
            if (error := crossed**say * _error(held, weights) ** (1 - say)) < least:
                best, least = Form(extras=extras, lags=lags, ridge=ridge), error
    return best


def fit(rows: Rows, form: Form) -> np.ndarray:
    """Weights (n, horizon), 0 for what the form does not read."""
    used = np.r_[form["extras"], -form["lags"] : 0].astype(int)
    weights = np.zeros((rows.x.shape[1], rows.y.shape[1]))
    sums = _sums(_old_enough(rows, form["lags"]), used)
    weights[used] = _solve(sums, np.arange(len(used)), form["ridge"])[0]
    return weights


def known_effects(target: np.ndarray, known: np.ndarray) -> np.ndarray:
    """What a unit of each known column adds to the target, from their changes (n,) and (n, columns)."""
    sound = ~np.isnan(target) & ~np.isnan(known).any(axis=1)
    if not sound.any() or not known.shape[1]:
        return np.zeros(known.shape[1])
    sums = _sums(Rows(known[sound], target[sound, None], sound), np.arange(known.shape[1]))
    return _solve(sums, np.arange(known.shape[1]), known.shape[1] / sound.sum())[0][:, 0]


def _old_enough(rows: Rows, lags: int) -> Rows:
    kept = rows.age >= min(lags, rows.age.max())
    return Rows(*(part[kept] for part in rows))


def _sums(rows: Rows, used: np.ndarray) -> Sums:
    """The means of x x', x y' and y'y."""
    x, y = rows.x[:, used].astype(float), rows.y.astype(float)
    return x.T @ x / len(x), x.T @ y / len(x), float(np.sum(y**2)) / len(x)


def _solve(sums: Sums, used: np.ndarray, ridge: float) -> tuple[np.ndarray, float]:
    """The weights, 0 where not used, and their effective number."""
    xx, xy, _ = sums
    gram = xx[np.ix_(used, used)]
    inverse = np.linalg.inv(gram + np.diag(ridge * np.diag(gram) + 1e-9))
    weights = np.zeros_like(xy)
    weights[used] = inverse @ xy[used]
    return weights, float(np.sum(inverse * gram))


def _error(sums: Sums, weights: np.ndarray) -> float:
    xx, xy, yy = sums
    return max(float(yy + np.sum(weights * (xx @ weights - 2 * xy))), 1e-10 * yy)
