"""What a training run gives back, and how to watch it meanwhile."""

from dataclasses import dataclass
from pathlib import Path

from loopgrad.tasks.model import Model, Weights
from loopgrad.tasks.task import Score, Task


@dataclass(frozen=True)
class Epoch:
    number: int
    """From 1; 0 stands for first weights that were fitted before training."""
    train_loss: float | None
    """The mean over the epoch's items; None for epoch 0."""
    score: Score
    seconds: float


def best_of(history: list[Epoch]) -> Epoch:
    return min(history, key=lambda epoch: epoch.score.objective)


@dataclass(frozen=True)
class Run:
    model: Model
    """With the best epoch's weights, trained on by the last fit if the task has one."""
    history: list[Epoch]
    path: Path | None
    validated: Weights | None = None
    """After a last fit, the best epoch's own weights, which ``score`` describes."""

    @property
    def score(self) -> Score:
        """The best epoch's, on the validation part."""
        return best_of(self.history).score

    @property
    def best_epoch(self) -> int:
        return best_of(self.history).number


class Watcher:
    """Told of a run's progress, on rank 0 alone. Override what you need."""

    def start(self, task: Task, epochs_done: int) -> None:
        pass

    def step(self, loss: float | None, count: float) -> None:
        """After each batch, with its mean loss and its items; the loss is None where it has none."""

    def epoch(self, epoch: Epoch, is_best: bool, path: Path | None) -> None:
        """After each epoch has been scored, and written to ``path``."""

    def last_fit(self, task: Task) -> None:
        """Before the ``task.steps_per_epoch`` batches that also learn from the validation part."""

    def note(self, text: str) -> None:
        pass
