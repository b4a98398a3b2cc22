"""The means and gains that turn a model's inputs into standard scores, ``(x - mean) * gain``."""

from collections.abc import Sequence

import numpy as np

from loopgrad.readers.arguments import option
from loopgrad.readers.table import listed

FAR = 6.0  # standard deviations of the earlier data, beyond which new data are worth a note


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation of each column of ``(rows, columns)``, without its NaNs.

    Both are 0 for a column of NaNs alone. A deviation that is mere rounding is 0 too.
    """
    known = ~np.isnan(values)
    count = np.maximum(known.sum(axis=0), 1)
    mean = np.where(known, values, 0).sum(axis=0, dtype=np.float64) / count
    spread = np.sqrt((np.where(known, values - mean, 0) ** 2).sum(axis=0) / count)
    return mean, np.where(spread > 1e-12 * np.abs(mean), spread, 0)


def reciprocal(spread: np.ndarray) -> np.ndarray:
    """The gain that scales each spread to 1. A column that never varied taught nothing, and gets 0."""
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)


def continued_gain(earlier: Sequence[float] | np.ndarray, new: np.ndarray) -> np.ndarray:
    """The gain of each column when training goes on from an earlier model.

    The ``earlier`` gains are kept, since the weights depend on them. A column that never varied then has a
    gain of 0, and takes its ``new`` one so that it can be learned from now.
    """
    return np.where(np.asarray(earlier) > 0, earlier, new)


def far_note(names: Sequence[str], standard_scores: np.ndarray) -> list[str]:
    """A note on each column of ``(rows, columns)`` that mostly lies far outside an earlier model's data."""
    is_far = np.sum(np.abs(standard_scores) > FAR, axis=0) > np.sum(~np.isnan(standard_scores), axis=0) / 2
    if not is_far.any():
        return []
    far = listed([name for name, is_own_far in zip(names, is_far) if is_own_far])
    note = (
        f"{far}: far from the earlier model's values, whose scaling is kept; if the units have changed, "
        f"convert them or train without {option('start_from')}"
    )
    return [note]
