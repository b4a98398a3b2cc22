"""Learning rates that change with the number of steps. Any function of that number can serve as one."""

import math
from dataclasses import dataclass

import numpy as np

from loopgrad.graph.core import Value
from loopgrad.graph.tracer import Tracer


@dataclass(frozen=True)
class CosineSchedule:
    """A learning rate that rises in a line to ``lr``, and then falls along half a cosine to 0.

    Args:
        lr: The highest rate.
        steps: The number of steps at which the rate reaches 0, where it then stays.
        warmup: The number of steps over which it rises.

    Examples:
        >>> schedule = lg.optim.CosineSchedule(0.1, steps=100)
        >>> [round(schedule(step), 3) for step in (0, 50, 100)]
        [0.1, 0.05, 0.0]
        >>> optimizer = lg.optim.Adam(schedule)
    """

    lr: float
    steps: int
    warmup: int = 0

    def __call__(self, step: Value) -> Value:
        """The learning rate at one point of the schedule.

        Args:
            step: The number of steps taken so far: an integer, or a traced one.

        Returns:
            The rate.
        """
        rising = self.lr * (step + 1) / (self.warmup + 1)
        done = (step - self.warmup) / max(1, self.steps - self.warmup)
        if type(step) is Tracer:
            falling = self.lr * (1 + np.cos(np.pi * np.minimum(done, 1))) / 2
            return np.where(step < self.warmup, rising, falling)
        if step < self.warmup:
            return rising
        return self.lr * (1 + math.cos(math.pi * min(done, 1))) / 2
