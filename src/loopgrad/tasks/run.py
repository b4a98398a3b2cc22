"""What a training run gives back, and how to watch it meanwhile."""

from dataclasses import dataclass
from pathlib import Path

from loopgrad.tasks.file_format import Epoch
from loopgrad.tasks.model import Model, Weights
from loopgrad.tasks.score import Score
from loopgrad.tasks.task import Task

__all__ = ["Epoch", "Run", "Watcher", "best_of"]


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

    def last_fit(self, batches: int) -> None:
        """Before the last fit, with the number of its batches, which also learn from the validation part."""

    def note(self, text: str) -> None:
        pass
