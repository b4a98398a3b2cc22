"""Weights under training, and the step that changes them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopgrad import optim, pytree, storage
from loopgrad.autodiff import value_and_grad
from loopgrad.graph.core import Node
from loopgrad.graph.source import NeedsValues
from loopgrad.jitted import jit
from loopgrad.jitted.state import WholeTrace, tracing, turn_of
from loopgrad.nn.checks import under
from loopgrad.parallel import World
from loopgrad.show.nonfinite import find_origin
from loopgrad.tasks.model import Weights
from loopgrad.tasks.task import Batch, Task


class Learner:
    """Every rank holds the same weights and optimizer, and the carried state of its own rows.

    A step is one compiled call, or two with the sum over ranks between them.
    """

    _watched = ("optimizer",)  # the rest of what the compiled calls read from it never changes

    def __init__(self, task: Task, weights: Weights, world: World) -> None:
        self.task, self.world, self.settings = task, world, task.model.settings
        self.weights = weights
        self.average = weights if self.settings.average else None
        self.optimizer = optim.AdamW(self.settings.lr, weight_decay=self.settings.weight_decay)
        self.state: Any = None
        self._rng: np.random.Generator | None = None
        self._compiled = {f: jit(f) for f in (self._loss, self._gradient, self._update, self._both)}

    @property
    def result(self) -> Weights:
        """The weights to score and keep."""
        return self.weights if self.average is None else self.average

    def step(self, batch: Batch, lr: float, seed: Sequence[int]) -> float | None:
        """Learns from this rank's rows of a whole batch. Gives the whole batch's mean loss, if it has one."""
        rows, total = self.world.rows(len(batch.counts)), float(batch.counts.sum())
        batch, idle = batch.padded(), rows.start == rows.stop
        part = batch.part(rows, seed)
        data = part.steps, part.rows, part.counts, None if batch.fresh else self.state, total or 1.0
        self._rng = part.rng
        if total == 0:
            self.state = None if idle else self._call(self._loss, self.weights, *data)[1]
            return None

        self.optimizer.lr = lr
        # A short memory at first, so that the untrained weights are soon forgotten.
        share = max(1 - self.settings.average, 9 / (10 + self.optimizer.steps))
        if self.world.size == 1:
            (mean, state), (weights, average, norm) = self._call(
                self._both, self.weights, data, self.average, share
            )
        else:
            if idle:
                (value, state), own = (0.0, None), pytree.map_leaves(np.zeros_like, self.weights)
            else:
                (value, state), own = self._call(self._gradient, self.weights, data)
            mean, grads = self.world.sum((np.float32(value), own))
            weights, average, norm = self._call(self._update, self.weights, grads, self.average, share)
        if not (math.isfinite(mean) and math.isfinite(norm)):
            self.optimizer.steps -= 1
            raise self._not_finite(mean, batch, rows, seed, data)
        self.weights, self.average, self.state = weights, average, state
        return float(mean)

    def _call(self, f: Callable[..., Any], *args: Any) -> Any:
        try:
            return self._compiled.get(f, f)(*args)
        except NeedsValues:  # a user's cell that only the plain loop can run
            if self._compiled.pop(f, None) is None:
                raise
            return f(*args)

    def _loss(self, weights: Weights, steps: Any, rows: Any, counts: Any, state: Any, total: Any) -> Any:
        trace, rng = tracing.get(), self._rng
        if trace is not None:
            rng = trace.states[id(self)] = _Draws(trace, self)
        summed, state = self.task.loss(weights, Batch(steps, rows, counts, state is None, rng), state)
        return summed / total, state

    def _gradient(self, weights: Weights, data: tuple[Any, ...]) -> Any:
        return value_and_grad(self._loss, has_aux=True)(weights, *data)

    def _update(self, weights: Weights, grads: Weights, average: Weights | None, share: Any) -> Any:
        norm = optim.global_norm(grads)
        weights = self.optimizer.step(weights, optim.clipped(grads, norm, self.settings.clip))
        if average is not None:
            average = pytree.map_leaves(lambda a, w: a + share * (w - a), average, weights)
        return weights, average, norm

    def _both(self, weights: Weights, data: tuple[Any, ...], average: Weights | None, share: Any) -> Any:
        result, grads = self._gradient(weights, data)
        return result, self._update(weights, grads, average, share)

    def _not_finite(
        self, mean: float, batch: Batch, rows: slice, seed: Sequence[int], data: tuple[Any, ...]
    ) -> FloatingPointError:
        """The error, with the first rank's account of where the NaN or infinity arose."""

        def loss(weights: Weights) -> Any:
            self._rng = batch.part(rows, seed).rng
            return self._loss(weights, *data)

        origin = None
        if rows.start != rows.stop:
            (value, _), own = value_and_grad(loss, has_aux=True)(self.weights)
            if not (math.isfinite(value) and math.isfinite(optim.global_norm(own))):
                origin = find_origin(loss, self.weights, first_row=rows.start)
        causes = self.world.gather(str(origin or ""))
        fault = "the gradient is not finite" if math.isfinite(mean) else f"the loss became {mean}"
        return FloatingPointError(f"{fault.replace('nan', 'NaN')}. {next(filter(None, causes), '')}".strip())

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


class _Draws(np.random.Generator):
    """Stands in for the learner's generator while the loss is traced. Each call draws anew."""

    def __init__(self, trace: WholeTrace, learner: Learner) -> None:
        super().__init__(np.random.PCG64(0))
        self.trace, self.learner, self.turn = trace, learner, turn_of(learner)
        self.inputs: list[Node] = []
        self.outputs: list[Any] = []

    def random(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        drawn = self.trace.input(tuple(size), np.dtype(dtype))
        self.inputs.append(drawn.node)
        return drawn

    def read(self) -> list[Any]:
        rng = self.learner._rng
        assert rng is not None
        return [rng.random(x.shape, x.dtype) for x in self.inputs]

    def write(self, outputs: list[Any]) -> None:
        pass
