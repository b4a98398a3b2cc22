"""How much a few forecast errors can show: the statistics behind a score's interval, verdict and blend.

Errors at neighbouring steps are alike, so each function here first asks how many *independent* errors they
are worth.
"""

import math
from collections.abc import Mapping

import numpy as np

from loopgrad.tasks.score import figure

FEW = 100
"""Fewer independent errors than this are few: their score is given an interval, and a win needs a margin."""
SQUARED_T, RELATIVE_T = 3.0, 4.0
"""The standard errors by which a gain in squared errors, or in relative ones, counts as more than chance."""
MARGIN = 2.0
"""The logarithm of the factor by which a single forecast must beat its baseline; see ``is_lasting``."""
SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
"""The weights that the net may have in a forecast."""
NET_DOUBT = 4.0
"""The logarithm of the odds against moving the net's share from 0 to 1, before validation is seen."""


def effective_count(errors: np.ndarray) -> float:
    """How many independent errors these are worth for their mean square, given their autocorrelation."""
    likeness = _autocorrelation(errors)
    return max(1.0, len(errors) * (1 - likeness**2) / (1 + likeness**2))


def _autocorrelation(values: np.ndarray) -> float:
    """How alike neighbouring values are: their lag-1 autocorrelation, uncentred, and clipped below at 0."""
    return max(0.0, float(values[1:] @ values[:-1] / (values @ values or 1)))


def rmse_interval(squares: np.ndarray, rmse: float, count: float) -> list[float]:
    """The 95% interval of an RMSE, given its squared errors, which are worth ``count`` independent ones.

    The squares are taken to vary at least as much as those of normal errors.
    """
    variation = max(2.0, float(squares.var() / squares.mean() ** 2) if squares.any() else 0.0)
    # Wilson and Hilferty's quantiles of a chi-square with that variation, over its degrees of freedom.
    ninth = min(variation / (9 * count), 0.16)
    return [rmse / (1 - ninth + z * math.sqrt(ninth)) ** 1.5 for z in (1.96, -1.96)]


def describe_interval(interval: list[float]) -> str:
    """The remark that goes under a score from few errors."""
    low, high = map(figure, interval)
    return f"with so few independent errors, the RMSE could be from {low} to {high} (95%)"


def is_conclusive(errors: np.ndarray, baseline_errors: np.ndarray, is_better: bool) -> bool:
    """Whether a paired t-test bears out that a model is better than its baseline, or that it is not.

    Args:
        errors: (steps,), the size of the model's error at each step, in time order.
        baseline_errors: The same for the baseline.
        is_better: Whether the model has the better score.
    """
    if not baseline_errors.any():  # Nothing can beat a rule that is exact.
        return len(errors) > 2
    smaller, larger = (errors, baseline_errors) if is_better else (baseline_errors, errors)
    # Squared errors are what an RMSE compares, but a few large ones swamp them. Relative errors count every
    # step alike, and so can show from few steps that a model is nearly exact.
    relative_gains = (larger - smaller) / np.where(larger + smaller > 0, larger + smaller, 1)
    return _is_above_0(larger**2 - smaller**2, SQUARED_T) or _is_above_0(relative_gains, RELATIVE_T)


def _is_above_0(gains: np.ndarray, standard_errors: float) -> bool:
    """Whether the mean of autocorrelated ``gains`` lies that many standard errors above 0."""
    likeness = _autocorrelation(gains - gains.mean())
    count = len(gains) * (1 - likeness) / (1 + likeness)
    if count <= 2:
        return False
    needed = standard_errors * math.sqrt(count / (count - 2))  # Like Student's quantile, it grows for few.
    return bool(gains.mean() >= needed * gains.std() / math.sqrt(count - 1))


def is_lasting(rmse: float, baseline: float, forecasts: float) -> bool:
    """Whether a win over that many separate forecasts is wide enough to be expected of later ones.

    A short history may be one long spell, such as a steady rise, in which every step favours the model. A
    t-test cannot see that: on competition series, nearly a quarter of its wins lost the next horizon,
    whatever its threshold. So few forecasts also need a margin, which shrinks as a standard error does.
    """
    return forecasts >= FEW or rmse < baseline * math.exp(-MARGIN / math.sqrt(forecasts))


def likeliest_share(losses: Mapping[float, float], count: float, before: float) -> float:
    """The net's share in the forecast: the mode of its posterior.

    Args:
        losses: The validation loss at each share. It is a mean absolute error of sorts, so for Laplace
            errors the log-likelihood is ``-count * log(loss)``.
        count: The independent errors behind those losses.
        before: The share that holds unless the evidence moves it.
    """

    def surprise(share: float) -> float:
        return count * math.log(losses[share] + 1e-9) + NET_DOUBT * abs(share - before)

    return min(losses, key=surprise)
