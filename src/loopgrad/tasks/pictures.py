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
