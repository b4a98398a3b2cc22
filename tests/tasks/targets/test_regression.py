import numpy as np
import pytest

from loopgrad.readers import as_table
from loopgrad.tasks.targets.regression import holds_labels
from loopgrad.tasks.targets.ridge import PENALTIES, fit_ridge


@pytest.mark.parametrize(
    ("name", "draw", "is_labels"),
    [
        ("quality", lambda rng: rng.binomial(5, 0.5, 500) + 3, True),
        ("digit", lambda rng: rng.integers(0, 60, 500), True),
        ("zip code", lambda rng: rng.choice(rng.integers(10_000, 99_999, 50), 500), True),
        ("version", lambda rng: rng.choice([1.1, 1.2, 2.5], 500), True),
        ("age", lambda rng: rng.integers(18, 90, 500), False),
        ("visits", lambda rng: rng.geometric(0.1, 500), False),
        ("label", lambda rng: rng.uniform(0, 5, 500).round(1), False),
    ],
)
def test_labels_are_told_from_measurements(name, draw, is_labels):
    table = as_table({name: draw(np.random.default_rng(0))})
    assert holds_labels(table, table.column()) == is_labels


@pytest.mark.parametrize("shape", [(30, 4), (12, 40)])
def test_the_ridge_is_the_best_of_its_penalties_with_each_row_left_out(shape):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape) + 3
    y = x[:, :2] + rng.standard_normal((len(x), 2))

    def outputs(rows, penalty):
        centered = x - x[rows].mean(axis=0)
        gram = centered[rows].T @ centered[rows] + penalty * np.eye(shape[1])
        return y[rows].mean(axis=0) + centered @ np.linalg.solve(gram, centered[rows].T @ y[rows])

    every = np.arange(len(x))
    penalties = PENALTIES * np.sum((x - x.mean(axis=0)) ** 2) / min(shape)
    left_out = {p: np.array([outputs(every != row, p)[row] for row in every]) for p in penalties}
    best, ridge = min(left_out, key=lambda p: np.sum((left_out[p] - y) ** 2)), fit_ridge(x, y)
    np.testing.assert_allclose(ridge.left_out, left_out[best], atol=1e-5)
    np.testing.assert_allclose(x @ ridge.weight + ridge.bias, outputs(every, best), atol=1e-5)
