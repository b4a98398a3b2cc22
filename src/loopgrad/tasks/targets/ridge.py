"""Ridge regression, with the penalty that does best when each row in turn is left out."""

from dataclasses import dataclass

import numpy as np

PENALTIES = np.logspace(-7, 2, 19)  # times the mean of the Gram matrix's eigenvalues
MOST_SIDE = 2500  # of the Gram matrix, whose cost is cubic
MOST_CELLS = 2**23


@dataclass(frozen=True)
class Ridge:
    weight: np.ndarray  # (features, outputs)
    bias: np.ndarray
    left_out: np.ndarray  # (rows, outputs): each row's outputs from the fit to all the others


def affordable(rows: np.ndarray, features: int, rng: np.random.Generator) -> np.ndarray:
    """As many of the rows as a fit can take in seconds."""
    most = MOST_SIDE if features > MOST_SIDE else MOST_CELLS // features
    return rows if len(rows) <= most else np.sort(rng.choice(rows, most, replace=False))


def fit_ridge(x: np.ndarray, y: np.ndarray) -> Ridge:
    """Fits y (rows, outputs) to x (rows, features) of like scales. The bias has no penalty."""
    center, usual = x.mean(axis=0, dtype=float), y.mean(axis=0, dtype=float)
    x, rows = x - center, len(x)
    is_wide = rows < x.shape[1]
    squares, vectors = np.linalg.eigh(x @ x.T if is_wide else x.T @ x)
    kept = squares > 1e-11 * squares[-1]
    unit, squares, vectors = squares.mean(), squares[kept], vectors[:, kept]
    basis = vectors if is_wide else x @ (vectors / np.sqrt(squares))
    along, leverage = basis.T @ (y - usual), basis**2

    def errors(penalty: float) -> np.ndarray:
        share = squares / (squares + penalty)
        own = np.maximum(1 - 1 / rows - leverage @ share, 1e-12)
        return (y - usual - basis @ (share[:, None] * along)) / own[:, None]

    penalty = min(unit * PENALTIES, key=lambda penalty: np.sum(errors(penalty) ** 2))
    weight = x.T @ (basis @ (along / (squares + penalty)[:, None]))
    return Ridge(weight, usual - center @ weight, y - errors(penalty))
