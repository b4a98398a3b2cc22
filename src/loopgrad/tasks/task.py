"""What the training loop needs from a kind of task: batches, a loss and a score."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from loopgrad.parallel import World
from loopgrad.tasks.model import FlowCase, Model, Weights
from loopgrad.tasks.pictures import Picture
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


@dataclass(frozen=True)
class Earlier:
    """The earlier models that a run goes on from. The loop hands this to the task that it builds."""

    start: Model | None = None
    """The model of ``--from``. The task takes its columns, scaling and first weights from it."""
    resumed: Model | None = None
    """The model of ``--resume``. The task must be built as that run's was, even by an earlier release."""


FROM_SCRATCH = Earlier()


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
    """Whether training ends with a last fit, which goes on from the best epoch with the validation rows
    too. Such a task defines ``use_all_rows`` and ``last_fit_epochs``."""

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
        return f"{words}, after a last fit; the score is from before it" if self.has_last_fit else words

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
