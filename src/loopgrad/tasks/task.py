"""What the training loop needs from a kind of task: batches, a loss and a score."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loopgrad.parallel import World
from loopgrad.tasks.model import Model, Weights
from loopgrad.tasks.score import Score


@dataclass(frozen=True)
class Batch:
    """One step's data. The loop may hand a task only some of the rows, so rows must not interact."""

    steps: dict[str, np.ndarray]
    """Time-major arrays, ``(T, B, ...)``."""
    rows: dict[str, np.ndarray]
    """Arrays with one entry for each row, ``(B, ...)``."""
    counts: np.ndarray
    """``(B,)``: each row's real items. The summed loss is divided by their total; if that is 0, the
    batch only moves the state on."""
    fresh: bool = True
    """False where the rows go on from the state that the previous batch left."""
    rng: np.random.Generator | None = None
    """Set by the loop, for dropout: a row gets the same mask whichever rank holds it."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.steps[name] if name in self.steps else self.rows[name]

    def padded(self) -> Batch:
        """Where rows have lengths, with T raised to one of two sizes in each octave, since each is traced."""
        if "lengths" not in self.rows or not self.steps:
            return self
        T = len(next(iter(self.steps.values())))
        grain = 1 << max(T.bit_length() - 2, 3)
        steps = {
            name: np.concatenate([array, np.zeros((-T % grain, *array.shape[1:]), array.dtype)])
            for name, array in self.steps.items()
        }
        return replace(self, steps=steps)

    def part(self, rows: slice, seed: Sequence[int]) -> Batch:
        return Batch(
            {name: array[:, rows] for name, array in self.steps.items()},
            {name: array[rows] for name, array in self.rows.items()},
            self.counts[rows],
            self.fresh,
            _RowGenerator(seed, rows, len(self.counts)),
        )


class _RowGenerator(np.random.Generator):
    """Its ``random((..., B, H))`` draws for the whole batch and keeps some rows."""

    def __init__(self, seed: Sequence[int], rows: slice, total: int) -> None:
        super().__init__(np.random.PCG64(seed))
        self.rows, self.total = rows, total

    def random(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        return super().random((*size[:-2], self.total, size[-1]), dtype)[..., self.rows, :]


class Task(ABC):
    """Data, split for training and validation, and the model that is to learn it."""

    model: Model
    """With its settings and meta, but no weights yet."""
    fingerprint: str
    """Of the data and of how it was read: resuming refuses a change."""
    steps_per_epoch: int
    notes: Sequence[str] = ()
    """What the user should know before training, such as how each column was read."""
    unit = ""
    """What ``Batch.counts`` counts, such as "characters", for the progress bar's speed."""
    starts_fitted = False
    """Whether the first weights are good enough to compete for best."""
    has_last_fit = False
    """Whether training ends with the batches of ``last_fit``."""

    def last_fit(self, scores: Mapping[int, Score]) -> Task:
        """Given each epoch's score, the task with validation joined to training; its one epoch is the fit."""
        raise NotImplementedError

    def first_weights(self, rng: np.random.Generator) -> Weights:
        return self.model.fresh_weights(rng)

    @abstractmethod
    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """One epoch's whole batches. They must depend on nothing but the data and ``rng``."""

    @abstractmethod
    def loss(self, weights: Weights, batch: Batch, state: Any) -> tuple[Any, Any]:
        """The loss summed over the rows, and the state to carry on (or None).

        It runs under ``jit``, so the batch's arrays are traced, and the task itself must not change.
        """

    @abstractmethod
    def validate(self, weights: Weights, world: World) -> Score:
        """Every rank calls this, so it may share the work through ``world``. Rank 0's result counts."""


def fingerprint(*parts: Any) -> str:
    """A digest of arrays, and of anything else with a stable and complete ``repr``."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype != object:
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(part.tobytes())
        else:
            digest.update(ascii(part.tolist() if isinstance(part, np.ndarray) else part).encode())
    return digest.hexdigest()
