"""What the training loop needs from a kind of task: batches, a loss and a score.

Each kind (text, table, ...) subclasses ``Task``. Its constructor reads the data, splits them into a training
part and a validation part, and makes a model without weights. ``loop.train`` does the rest.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loopgrad.graph.types import Array
from loopgrad.parallel import World
from loopgrad.pytree import PyTree
from loopgrad.tasks.model import FlowCase, Model, Weights
from loopgrad.tasks.pictures import Picture
from loopgrad.tasks.score import Score


@dataclass(frozen=True)
class Batch:
    """The data for one update. Under MPI a task gets only some of the rows, so rows must not interact.

    ``batch[name]`` looks an array up in ``steps`` or in ``rows``.

    Attributes:
        steps: Time-major arrays, ``(T, B, ...)``.
        rows: Arrays with one entry for each row, ``(B, ...)``.
        counts: ``(B,)``, the items that each row adds to the loss. The summed loss is divided by their total.
            If that is 0, the batch only moves the state on.
        fresh: False where the rows go on from the state that the previous batch left.
        rng: The generator for dropout, which the loop sets. A row gets the same mask on any rank.
    """

    steps: dict[str, np.ndarray]
    rows: dict[str, np.ndarray]
    counts: np.ndarray
    fresh: bool = True
    rng: np.random.Generator | None = None

    def __getitem__(self, name: str) -> np.ndarray:
        return self.steps[name] if name in self.steps else self.rows[name]

    def padded(self) -> Batch:
        """If the rows have ``lengths``, pads T with zeros up to the next of 8, 16, 24, 32, 48, 64, 96, ...

        Each new T is traced anew, and this leaves only a few of them.
        """
        if "lengths" not in self.rows or not self.steps:
            return self
        T = len(next(iter(self.steps.values())))
        multiple = 1 << max(T.bit_length() - 2, 3)
        steps = {
            name: np.concatenate([array, np.zeros((-T % multiple, *array.shape[1:]), array.dtype)])
            for name, array in self.steps.items()
        }
        return replace(self, steps=steps)

    def part(self, rows: slice, seed: Sequence[int]) -> Batch:
        """One rank's rows of the batch, with the generator of their dropout masks."""
        return Batch(
            {name: array[:, rows] for name, array in self.steps.items()},
            {name: array[rows] for name, array in self.rows.items()},
            self.counts[rows],
            self.fresh,
            _RowGenerator(seed, rows, len(self.counts)),
        )


class _RowGenerator(np.random.Generator):
    """A generator whose ``random((..., B, H))`` draws for the whole batch, and keeps one rank's rows."""

    def __init__(self, seed: Sequence[int], rows: slice, total: int) -> None:
        super().__init__(np.random.PCG64(seed))
        self.rows, self.total = rows, total

    def random(self, size: Any = None, dtype: Any = np.float64, out: object = None) -> Any:
        """Uniform numbers of the shape ``size``, whose last axis but one has this rank's rows.

        Drawing them for the whole batch gives a row the same dropout mask however many MPI ranks share the
        work.
        """
        return super().random((*size[:-2], self.total, size[-1]), dtype)[..., self.rows, :]


@dataclass(frozen=True)
class Earlier:
    """The earlier models that a run goes on from. The loop hands this to the task that it builds.

    Attributes:
        start: The model of ``--from``. The task takes its columns, scaling and first weights from it.
        resumed: The model of ``--resume``. The task must be built as that run's was, even if an earlier
            release would have made other choices.
    """

    start: Model | None = None
    resumed: Model | None = None


FROM_SCRATCH = Earlier()


class Task(ABC):
    """Data, split for training and validation, and the model that is to learn them.

    Attributes:
        model: The model, with its settings and meta but no weights yet.
        fingerprint: A digest of the data and of how they were read. Resuming refuses a change in it.
        steps_per_epoch: The batches in an epoch; 0 if the first weights are final.
        notes: What the user should know before training, such as how each column was read.
        unit: What ``Batch.counts`` counts, such as "characters", for the speed in the progress bar.
        start: The model of ``Earlier.start``. A task sets this to show that it has started from it.
        starts_fitted: Whether the first weights are good enough to be scored, as epoch 0. Those of
            ``start`` always are.
        has_last_fit: Whether training ends with a last fit, which goes on from the best epoch with the
            validation rows too. Such a task defines ``use_all_rows`` and ``last_fit_epochs``.
    """

    model: Model
    fingerprint: str
    steps_per_epoch: int
    notes: Sequence[str] = ()
    unit = ""
    start: Model | None = None
    starts_fitted = False
    has_last_fit = False

    def first_weights(self, rng: np.random.Generator) -> Weights:
        """The weights that training begins with."""
        return self.model.fresh_weights(rng)

    @abstractmethod
    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """One epoch's batches, with all ranks' rows. They must depend on nothing but the data and ``rng``."""

    @abstractmethod
    def loss(self, weights: Weights, batch: Batch, state: PyTree) -> tuple[Array, PyTree]:
        """The loss summed over the batch's items, and the state to carry to the next batch (or None).

        It runs under ``jit``, so the batch's arrays are traced, and the task itself must not change.
        """

    @abstractmethod
    def validate(self, weights: Weights, world: World) -> Score:
        """The score on the validation part.

        Every rank calls this, so it may share the work through ``world``. Rank 0's result counts.
        """

    # The last fit.

    def use_all_rows(self, best: Score) -> None:
        """Joins the validation rows to those that train, and refits whatever gradients do not train.

        The last fit calls this on a shallow copy of the task, so rebind attributes and never mutate them.

        Args:
            best: The best epoch's score.
        """
        raise NotImplementedError

    def last_fit_epochs(self, best_epoch: int, scores: Mapping[int, Score]) -> float:
        """The length of the last fit in epochs, which need not be whole, given each epoch's score."""
        raise NotImplementedError

    # What the command and the report say of the result.

    def pictures(self, model: Model, validated: Weights) -> Sequence[Picture]:
        """The report's pictures.

        Args:
            model: The final model.
            validated: The best epoch's weights, which unlike a last fit's never saw the validation rows.
        """
        return []

    def flow_example(self, model: Model) -> FlowCase | None:
        """The loss whose gradient the report follows back through time, or None for no such section."""
        return None

    def describe_result(self, model: Model, best_epoch: int) -> str:
        """What the final model is, in words that follow "FILE holds"."""
        words = f"the weights of epoch {best_epoch}, the best on validation"
        if self.start is not None and best_epoch == 0:
            words = "the weights that it started from, which no epoch bettered on validation"
        return f"{words}, after a last fit; the score is from before it" if self.has_last_fit else words


def fingerprint(*parts: object) -> str:
    """A SHA-256 digest of arrays, and of anything else with a stable and complete ``repr``.

    Model files keep it. So a task that changes its parts, even the order of a dict, can no longer resume the
    files of earlier releases.
    """
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype != object:
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(part.tobytes())
        else:
            digest.update(ascii(part.tolist() if isinstance(part, np.ndarray) else part).encode())
    return digest.hexdigest()
