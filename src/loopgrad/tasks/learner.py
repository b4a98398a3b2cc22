"""Weights under training, and the step that changes them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from loopgrad import optim, pytree, storage
from loopgrad.autodiff import value_and_grad
from loopgrad.nn.checks import under
from loopgrad.parallel import World
from loopgrad.show.nonfinite import find_origin
from loopgrad.tasks.model import Weights
from loopgrad.tasks.task import Batch, Task


class Learner:
    """Every rank holds the same weights and optimizer, and the carried state of its own rows."""

    def __init__(self, task: Task, weights: Weights, world: World) -> None:
        self.task, self.world, self.settings = task, world, task.model.settings
        self.weights = weights
        self.average = weights if self.settings.average else None
        self.optimizer = optim.AdamW(self.settings.lr, weight_decay=self.settings.weight_decay)
        self.state: Any = None

    @property
    def result(self) -> Weights:
        """The weights to score and keep."""
        return self.weights if self.average is None else self.average

    def step(self, batch: Batch, lr: float, seed: Sequence[int]) -> float | None:
        """Learns from this rank's rows of a whole batch. Gives the whole batch's mean loss, if it has one."""
        rows, total = self.world.rows(len(batch.counts)), float(batch.counts.sum())
        before = None if batch.fresh else self.state
        idle = rows.start == rows.stop

        def loss(weights: Weights) -> tuple[Any, Any]:
            summed, state = self.task.loss(weights, batch.part(rows, seed), before)
            return summed / (total or 1), state

        if total == 0:
            self.state = None if idle else loss(self.weights)[1]
            return None
        if idle:
            value, own = 0.0, pytree.map_leaves(np.zeros_like, self.weights)
        else:
            (value, self.state), own = value_and_grad(loss, has_aux=True)(self.weights)
        mean, grads = self.world.sum((np.float32(value), own))
        norm = optim.global_norm(grads)
        if not (math.isfinite(mean) and math.isfinite(norm)):
            sound = math.isfinite(value) and math.isfinite(optim.global_norm(own))
            origin = None if sound else find_origin(loss, self.weights, first_row=rows.start)
            causes = self.world.gather(str(origin or ""))
            fault = (
                "the gradient is not finite"
                if math.isfinite(mean)
                else f"the loss became {mean}".replace("nan", "NaN")
            )
            raise FloatingPointError(f"{fault}. {next(filter(None, causes), '')}".strip())

        if norm > self.settings.clip:
            grads = pytree.map_leaves(lambda g: g * (self.settings.clip / norm), grads)
        self.optimizer.lr = lr
        self.weights = self.optimizer.step(self.weights, grads)
        if self.average is not None:
            # A short memory at first, so that the untrained weights are soon forgotten.
            share = max(1 - self.settings.average, 9 / (9 + self.optimizer.steps))
            self.average = pytree.map_leaves(lambda a, w: a + share * (w - a), self.average, self.weights)
        return float(mean)

    def arrays(self) -> dict[str, np.ndarray]:
        """With the optimizer's count of steps, all that ``restore`` needs."""
        state = self.optimizer.state_dict()
        del state["steps"]
        return storage.named_arrays({"weights": self.weights, "average": self.average, **state})

    def restore(self, arrays: dict[str, np.ndarray], steps: int) -> None:
        self.weights = storage.fill(self.weights, under("weights.", arrays))
        if self.average is not None:
            saved = under("average.", arrays)
            self.average = storage.fill(self.weights, saved) if saved else self.weights
        template = pytree.leaves(self.weights) if steps else []
        slots = {
            name: storage.fill(template, under(f"{name}.", arrays)) for name in ("exp_avg", "exp_avg_sq")
        }
        self.optimizer.load_state_dict({"steps": steps, **slots})
