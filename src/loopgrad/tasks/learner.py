"""Weights under training, and the compiled step that updates them.

The loop gives a ``Learner`` one batch at a time. It differentiates the task's loss, sums the gradient over
MPI ranks, clips it, takes an AdamW step, and keeps a moving average of the weights if the settings ask for
one.

A *rank* is one MPI process, which works on some rows of each batch. Without MPI there is just one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from loopgrad import optim, pytree, storage
from loopgrad.autodiff import value_and_grad
from loopgrad.graph.core import Node, Value
from loopgrad.graph.source import NeedsValues
from loopgrad.graph.types import Array
from loopgrad.jitted import jit
from loopgrad.jitted.state import WholeTrace, tracing, turn_of
from loopgrad.nn.checks import under
from loopgrad.parallel import World
from loopgrad.pytree import PyTree
from loopgrad.show.nonfinite import find_origin
from loopgrad.tasks.model import Weights
from loopgrad.tasks.task import Batch, Task

R = TypeVar("R")


class _Inputs(NamedTuple):
    """One rank's rows of a batch, as a pytree that ``jit`` can take. The first three are ``Batch``'s."""

    steps: dict[str, Array]
    rows: dict[str, Array]
    counts: Array
    state: PyTree  # what the previous batch left, or None to start afresh
    total: float  # the items of all ranks' rows, by which the summed loss is divided


class _Gradient(NamedTuple):
    """One rank's share of the batch's mean loss, its gradient, and the state after the batch."""

    loss: Array
    grads: Weights
    state: PyTree


class _Update(NamedTuple):
    """The weights and their moving average after a step, and the gradient's norm before clipping."""

    weights: Weights
    average: Weights | None
    norm: float


class Learner:
    """Trains a task's weights, a batch at a time.

    Every rank holds the same weights and optimizer, and the carried state of its own rows. A step is one
    compiled call, or two with the sum over ranks between them.
    """

    # Tells jit that nothing else that the compiled calls read here ever changes. The task's class is listed
    # so that jit can follow the loss of a task that is not one of ours.
    _watched = ("optimizer", "_task_class")

    def __init__(self, task: Task, weights: Weights, world: World) -> None:
        self.task, self.world, self.settings = task, world, task.model.settings
        self._task_class = type(task)
        self.weights = weights
        self.average = weights if self.settings.average else None
        self.optimizer = optim.AdamW(self.settings.lr, weight_decay=self.settings.weight_decay)
        self.state: PyTree = None
        self.dropout_rng: np.random.Generator | None = None
        methods = (self._loss, self._gradient, self._update, self._whole_step)
        self._compiled: dict[object, Callable[..., Any]] = {method: jit(method) for method in methods}

    @property
    def result(self) -> Weights:
        """The weights to score and keep: the moving average, if there is one."""
        return self.weights if self.average is None else self.average

    def step(self, batch: Batch, lr: float, seed: Sequence[int]) -> float | None:
        """Learns from this rank's rows of a batch.

        Args:
            batch: The whole batch, which is the same on every rank.
            lr: The learning rate.
            seed: The seed of the dropout masks.

        Returns:
            The whole batch's mean loss, or None if it has no items and only moves the state on.

        Raises:
            FloatingPointError: If the loss or the gradient is not finite. The weights stay as they were.
        """
        rows, total = self.world.rows(len(batch.counts)), float(batch.counts.sum())
        batch, has_rows = batch.padded(), rows.start != rows.stop
        part = batch.part(rows, seed)
        inputs = _Inputs(
            part.steps, part.rows, part.counts, None if batch.fresh else self.state, total or 1.0
        )
        self.dropout_rng = part.rng
        if total == 0:
            self.state = self._call(self._loss, self.weights, inputs)[1] if has_rows else None
            return None

        self.optimizer.lr = lr
        # The new weights' share in the average is large at first, so that untrained ones are soon forgotten.
        share = max(1 - self.settings.average, 9 / (10 + self.optimizer.steps))
        if self.world.size == 1:
            loss, state, update = self._call(self._whole_step, self.weights, inputs, self.average, share)
        else:
            if has_rows:
                own_loss, own_grads, state = self._call(self._gradient, self.weights, inputs)
            else:
                own_loss, own_grads, state = (
                    np.zeros(()),
                    pytree.map_leaves(np.zeros_like, self.weights),
                    None,
                )
            loss, grads = self.world.sum((np.float32(own_loss), own_grads))
            update = self._call(self._update, self.weights, grads, self.average, share)
        if not (math.isfinite(loss) and math.isfinite(update.norm)):
            self.optimizer.steps -= 1
            raise self._explain_not_finite(float(loss), batch, rows, seed, inputs)
        self.weights, self.average, self.state = update.weights, update.average, state
        return float(loss)

    def _call(self, method: Callable[..., R], *args: PyTree) -> R:
        """Calls a method's compiled form; or the method itself, from now on, if ``jit`` cannot trace it."""
        try:
            return self._compiled.get(method, method)(*args)
        except NeedsValues:  # A user's cell branches on values, say, so only the plain loop can run it.
            if self._compiled.pop(method, None) is None:
                raise
            return method(*args)

    def _loss(self, weights: Weights, inputs: _Inputs) -> tuple[Array, PyTree]:
        """This rank's share of the batch's mean loss, and the state after the batch."""
        # Under jit, dropout's random numbers must be inputs of the program, or each batch would get the same.
        trace, rng = tracing.get(), self.dropout_rng
        if trace is not None:
            rng = trace.states[id(self)] = _TracedDraws(trace, self)
        batch = Batch(inputs.steps, inputs.rows, inputs.counts, inputs.state is None, rng)
        summed, state = self.task.loss(weights, batch, inputs.state)
        return summed / inputs.total, state

    def _gradient(self, weights: Weights, inputs: _Inputs) -> _Gradient:
        """This rank's share of the batch's mean loss, its gradient, and the state after the batch.

        It is compiled apart from the update, so that under MPI the gradients can be summed in between.
        """
        (loss, state), grads = value_and_grad(self._loss, has_aux=True)(weights, inputs)
        return _Gradient(loss, grads, state)

    def _update(self, weights: Weights, grads: Weights, average: Weights | None, share: float) -> _Update:
        """Clips the gradient, steps the optimizer, and moves the average ``share`` of the way there."""
        norm = optim.global_norm(grads)
        weights = self.optimizer.step(weights, optim.clipped(grads, norm, self.settings.clip))
        if average is not None:
            average = pytree.map_leaves(lambda old, new: old + share * (new - old), average, weights)
        return _Update(weights, average, norm)

    def _whole_step(
        self, weights: Weights, inputs: _Inputs, average: Weights | None, share: float
    ) -> tuple[Array, PyTree, _Update]:
        """The loss, the state and the update in one call, for a single rank."""
        loss, grads, state = self._gradient(weights, inputs)
        return loss, state, self._update(weights, grads, average, share)

    def _explain_not_finite(
        self, mean_loss: float, batch: Batch, rows: slice, seed: Sequence[int], inputs: _Inputs
    ) -> FloatingPointError:
        """Runs the batch again to find where a NaN or infinity arose, and returns the error that says so.

        Each rank searches its own rows, and the first that finds something gives the account.
        """

        def loss(weights: Weights) -> tuple[Array, PyTree]:
            self.dropout_rng = batch.part(rows, seed).rng  # so that each run draws the same masks
            return self._loss(weights, inputs)

        origin = None
        if rows.start != rows.stop:
            (value, _), grads = value_and_grad(loss, has_aux=True)(self.weights)
            if not (math.isfinite(value) and math.isfinite(optim.global_norm(grads))):
                origin = find_origin(loss, self.weights, first_row=rows.start)
        cause = next(filter(None, self.world.gather(str(origin or ""))), "")
        if math.isfinite(mean_loss):
            fault = "the gradient is not finite"
        else:
            fault = f"the loss became {'NaN' if math.isnan(mean_loss) else mean_loss}"
        return FloatingPointError(f"{fault}. {cause}".strip())

    def arrays(self) -> dict[str, np.ndarray]:
        """The weights, their average and the optimizer's moments, by name, for a checkpoint."""
        state = self.optimizer.state_dict()
        del state["steps"]
        return storage.named_arrays({"weights": self.weights, "average": self.average, **state})

    def restore(self, arrays: dict[str, np.ndarray], steps: int) -> None:
        """Takes up a checkpoint: what ``arrays`` gave, and the optimizer's count of steps."""
        self.weights = storage.fill(self.weights, under("weights.", arrays))
        if self.average is not None:
            saved = under("average.", arrays)
            self.average = storage.fill(self.weights, saved) if saved else self.weights
        template = pytree.leaves(self.weights) if steps else []
        moments = {
            name: storage.fill(template, under(f"{name}.", arrays)) for name in ("exp_avg", "exp_avg_sq")
        }
        self.optimizer.load_state_dict({"steps": steps, **moments})


class _TracedDraws(np.random.Generator):
    """Stands in for the dropout generator while the loss is traced.

    Numbers drawn during tracing would become constants, and every batch would get the same masks. So each
    draw becomes an input of the program instead. This object is also a ``jitted.state.State``, through which
    ``jit`` fills those inputs from the real generator on each call.
    """

    def __init__(self, trace: WholeTrace, learner: Learner) -> None:
        super().__init__(np.random.PCG64(0))
        self.trace, self.learner, self.turn = trace, learner, turn_of(learner)
        self.inputs: list[Node] = []
        self.outputs: list[Value] = []

    def random(self, size: Any = None, dtype: Any = np.float64, out: object = None) -> Any:
        """Records a draw of the shape ``size`` as a new input of the traced program, and gives its tracer."""
        drawn = self.trace.input(tuple(size), np.dtype(dtype))
        self.inputs.append(drawn.node)
        return drawn

    def read(self) -> list[Any]:
        """Fresh random numbers for each recorded draw, which ``jit`` passes to the program on each call."""
        rng = self.learner.dropout_rng
        assert rng is not None
        return [rng.random(node.shape, node.dtype) for node in self.inputs]

    def write(self, outputs: list[Any]) -> None:
        """There is nothing to write back: the real generator advanced as it was read."""
