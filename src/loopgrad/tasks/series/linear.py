"""The forecaster's linear path: a ridge autoregression, whose form is chosen on the validation part."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

LONGEST_LAG = 400
MOST_ROWS = 100_000  # a fit of a few hundred weights gains nothing from more
RIDGES = (1e-6, 1e-3, 1e-2, 1e-1, 1.0)


@dataclass(frozen=True)
class Problem:
    """Predict ``level[t + h] - level[t]`` from ``features[t]`` and ``changes[t], changes[t - 1], ...``."""

    features: np.ndarray  # (steps, F)
    changes: np.ndarray  # (steps,)
    level: np.ndarray  # (steps,)
    age: np.ndarray  # (steps,) steps since the series began
    horizon: int

    def sums(self, origins: np.ndarray, lags: int) -> tuple[np.ndarray, np.ndarray, float]:
        """The means of x x', x y' and y'y, where x is 1, the features and the lagged changes."""
        size = 1 + self.features.shape[1] + lags
        xx, xy, yy = np.zeros((size, size)), np.zeros((size, self.horizon)), 0.0
        for rows in np.array_split(origins[:, None], 1 + len(origins) // 4096):
            back = np.arange(lags)
            lagged = np.where(self.age[rows] >= back, self.changes[np.maximum(rows - back, 0)], 0)
            x = np.concatenate([np.ones(rows.shape), self.features[rows[:, 0]], lagged], axis=1)
            y = self.level[rows + np.arange(1, self.horizon + 1)].astype(float) - self.level[rows]
            xx, xy, yy = xx + x.T @ x, xy + x.T @ y, yy + float(np.sum(y**2))
        return xx / len(origins), xy / len(origins), yy / len(origins)


def fit_linear(
    problem: Problem,
    training: np.ndarray,
    validation: np.ndarray,
    seasons: Sequence[int],
    feature_sets: Sequence[np.ndarray],
) -> np.ndarray:
    """Weights (1 + F + lags, horizon), fitted on the training origins alone.

    Every number of lags, set of features and ridge is tried. A short validation part would pick a lucky
    one, so each is judged by the product of its validation error and its cross-validated training error.
    """
    rng = np.random.default_rng(0)
    training, validation = (np.sort(rng.permutation(rows)[:MOST_ROWS]) for rows in (training, validation))
    width = 1 + problem.features.shape[1]
    longest = min(LONGEST_LAG, (int(problem.age[training].max()) + 1) // 3 + 1)
    orders = {1, 2, 4, 8, 16, 32, *(lag for s in seasons for lag in (s, s + 1, 2 * s + 1))}
    best, best_error = np.zeros((width + 1, problem.horizon)), np.inf
    for lags in sorted(order for order in orders if order <= longest):
        rows = training[problem.age[training] >= lags]
        if not len(rows):
            break
        fitted, held = problem.sums(rows, lags), problem.sums(validation, lags)
        for features, ridge in itertools.product(feature_sets, RIDGES):
            used = np.r_[0, 1 + features, width : width + lags]
            weights, freedom = _solve(fitted, used, ridge)
            if freedom > 0.6 * len(rows):
                continue
            error = _error(fitted, weights) / (1 - freedom / len(rows)) ** 2 * _error(held, weights)
            if error < best_error:
                best, best_error = weights, error
    return best


def _solve(
    sums: tuple[np.ndarray, np.ndarray, float], used: np.ndarray, ridge: float
) -> tuple[np.ndarray, float]:
    """The weights, 0 where not used, and their effective number."""
    xx, xy, _ = sums
    gram = xx[np.ix_(used, used)]
    penalty = np.r_[0, np.full(len(used) - 1, ridge)]
    inverse = np.linalg.inv(gram + np.diag(penalty))
    weights = np.zeros_like(xy)
    weights[used] = inverse @ xy[used]
    return weights, float(np.sum(inverse * gram))


def _error(sums: tuple[np.ndarray, np.ndarray, float], weights: np.ndarray) -> float:
    xx, xy, yy = sums
    return max(float(yy + np.sum(weights * (xx @ weights - 2 * xy))), 1e-12 * yy)
