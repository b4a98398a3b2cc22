"""What a task shows of its trained model on the validation part, as plain data for the report to draw."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Confusion:
    labels: Sequence[str]
    actual: np.ndarray  # indices into the labels
    predicted: np.ndarray


@dataclass(frozen=True)
class Curves:
    title: str
    x_label: str
    y_label: str
    lines: dict[str, tuple[np.ndarray, np.ndarray]]  # name: (x, y)


@dataclass(frozen=True)
class Forecast:
    """One series with its forecasts. Times are ``datetime64`` or numbers; a missing value is NaN."""

    name: str  # empty where there is one series
    among: int  # how many series the model has
    time_label: str
    target: str
    times: np.ndarray
    actual: np.ndarray
    validation_start: int  # an index into the times
    checked: dict[int, np.ndarray]  # lead: each time's forecast from that many steps before, or NaN
    ahead: np.ndarray  # the times after the end
    mean: np.ndarray  # at those times, as are the band's edges
    low: np.ndarray
    high: np.ndarray
    band: tuple[float, float]  # the quantiles that the edges are
