"""Ridge regression, solved directly, with the penalty chosen by leave-one-out cross-validation.

Tables use it for the linear part of a regression, and sequences to read out their random convolutions.
"""

from dataclasses import dataclass

import numpy as np

PENALTIES = np.logspace(-7, 2, 19)  # those that are tried, times the mean of the Gram matrix's eigenvalues
MOST_SIDE = 2500  # of the Gram matrix, whose cost is cubic
MOST_CELLS = 2**23  # rows × features


@dataclass(frozen=True)
class Ridge:
    """A fit, whose outputs are ``x @ weight + bias``."""

    weight: np.ndarray  # (features, outputs)
    bias: np.ndarray  # (outputs,)
    left_out: np.ndarray  # (rows, outputs): each row's outputs from the fit to all the others


def affordable(rows: np.ndarray, features: int, rng: np.random.Generator) -> np.ndarray:
    """The indices ``rows``, or a random part of them if a fit to all would take more than seconds."""
    most = MOST_SIDE if features > MOST_SIDE else MOST_CELLS // features
    return rows if len(rows) <= most else np.sort(rng.choice(rows, most, replace=False))


def fit_ridge(x: np.ndarray, y: np.ndarray) -> Ridge:
    """Fits ``y`` (rows, outputs) to ``x`` (rows, features), whose columns should have like scales.

    The bias has no penalty. One eigendecomposition serves every penalty, and each row's leave-one-out error
    is its residual over one less its leverage, so nothing is fitted twice.
    """
    x_mean, y_mean = x.mean(axis=0, dtype=float), y.mean(axis=0, dtype=float)
    x, rows = x - x_mean, len(x)
    is_wide = rows < x.shape[1]
    eigenvalues, vectors = np.linalg.eigh(x @ x.T if is_wide else x.T @ x)  # the smaller Gram matrix
    penalties = eigenvalues.mean() * PENALTIES
    nonzero = eigenvalues > 1e-11 * eigenvalues[-1]
    eigenvalues, vectors = eigenvalues[nonzero], vectors[:, nonzero]
    basis = vectors if is_wide else x @ (vectors / np.sqrt(eigenvalues))  # the left singular vectors of x
    coordinates, basis_squared = basis.T @ (y - y_mean), basis**2

    def left_out_errors(penalty: float) -> np.ndarray:
        shrinkage = eigenvalues / (eigenvalues + penalty)
        residuals = y - y_mean - basis @ (shrinkage[:, None] * coordinates)
        return residuals / np.maximum(1 - 1 / rows - basis_squared @ shrinkage, 1e-12)[:, None]

    penalty = min(penalties, key=lambda penalty: np.sum(left_out_errors(penalty) ** 2))
    weight = x.T @ (basis @ (coordinates / (eigenvalues + penalty)[:, None]))
    return Ridge(weight, y_mean - x_mean @ weight, y - left_out_errors(penalty))
