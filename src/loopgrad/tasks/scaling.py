"""The means and gains that turn a model's inputs into standard scores."""

import numpy as np


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation without its NaNs; 0 and 0 where it has only those."""
    known = ~np.isnan(values)
    count = np.maximum(known.sum(axis=0), 1)
    mean = np.where(known, values, 0).sum(axis=0, dtype=np.float64) / count
    spread = np.sqrt((np.where(known, values - mean, 0) ** 2).sum(axis=0) / count)
    return mean, np.where(spread > 1e-12 * np.abs(mean), spread, 0)


def reciprocal(spread: np.ndarray) -> np.ndarray:
    """The gain that scales to a spread of 1. A column that never varied taught nothing, and gets 0."""
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
