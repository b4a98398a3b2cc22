"""What a training run returns, and how to watch it meanwhile."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from loopgrad.tasks.file_format import Epoch
from loopgrad.tasks.model import Model, Weights
from loopgrad.tasks.score import Score
from loopgrad.tasks.summary import in_a_notebook
from loopgrad.tasks.task import Task

__all__ = ["Epoch", "Run", "Watcher", "best_of"]

M_co = TypeVar("M_co", bound=Model, covariant=True)


def best_of(history: list[Epoch]) -> Epoch:
    """The epoch with the lowest validation objective; of equal ones, the first."""
    return min(history, key=lambda epoch: epoch.score.objective)


@dataclass(frozen=True, repr=False)
class Run(Generic[M_co]):
    """The result of a ``train_*`` function. It can be pickled. A notebook shows its scores and curves.

    Attributes:
        model: The model with the best epoch's weights, trained further by the last fit if the task has one.
        history: Each epoch's loss and score.
        path: The model file, or None if none was written.
        validated: After a last fit, the best epoch's own weights, which ``score`` describes; otherwise None.

    Examples:
        >>> from loopgrad.tasks.table import train_table
        >>> run = train_table(np.arange(20) / 3, ["low"] * 10 + ["high"] * 10, epochs=2)
        >>> [epoch.number for epoch in run.history], run.score.metric
        ([1, 2], 'accuracy')
    """

    model: M_co
    history: list[Epoch]
    path: Path | None
    validated: Weights | None = None

    @property
    def score(self) -> Score:
        """The best epoch's score on the validation part."""
        return best_of(self.history).score

    @property
    def best_epoch(self) -> int:
        """The number of the epoch that did best on the validation part."""
        return best_of(self.history).number

    def __repr__(self) -> str:
        score, path = self.score, None if self.path is None else str(self.path)
        return (
            f"Run({self.model.kind} model, {score.metric}={score.value:.4g}, baseline={score.baseline:.4g}, "
            f"best_epoch={self.best_epoch} of {self.history[-1].number}, path={path!r})"
        )

    def _repr_html_(self) -> str:
        """What a notebook shows: the verdict, the scores and the learning curves."""
        title = f"A run of the {self.model.kind} task"
        return in_a_notebook(title, self.history, best_of(self.history), fallback=repr(self))


class Watcher:
    """Is told of a run's progress. Override the methods that you need, and pass an instance as ``watcher=``.

    Under MPI, only rank 0's watcher is called.

    Examples:
        >>> from loopgrad.tasks.run import Watcher
        >>> from loopgrad.tasks.table import train_table
        >>> class Log(Watcher):
        ...     def start(self, task, epochs_done):
        ...         print(task.notes[-1])
        ...     def step(self, loss, count):
        ...         print("a batch of", int(count))
        ...     def epoch(self, epoch, is_best, path):
        ...         print("finished epoch", epoch.number)
        ...     def last_fit(self, batches):
        ...         print("batches in the last fit:", batches)
        ...     def note(self, text):
        ...         print(text)
        >>> x, labels = np.arange(20) / 3, ["low", "high"] * 10
        >>> run = train_table(x, labels, epochs=1, batch=20, watcher=Log())
        17 rows train and 3 validate
        a batch of 17
        finished epoch 1
        batches in the last fit: 1
        a batch of 20
    """

    def start(self, task: Task, epochs_done: int) -> None:
        """Called once the data have been read.

        Args:
            task: Its ``notes`` say how the data were read, and its ``model`` has the settings.
            epochs_done: The epochs that a resumed run has behind it; otherwise 0.
        """

    def step(self, loss: float | None, count: float) -> None:
        """Called after each batch.

        Args:
            loss: The batch's mean loss, or None if the batch only warmed the state up.
            count: The items that the loss is the mean of, such as characters or rows.
        """

    def epoch(self, epoch: Epoch, is_best: bool, path: Path | None) -> None:
        """Called after each epoch has been scored and written.

        Args:
            epoch: Its number, loss and score.
            is_best: Whether it is the best so far.
            path: The model file, if there is one.
        """

    def last_fit(self, batches: int) -> None:
        """Called before the last fit, which also learns from the validation part.

        Args:
            batches: The number of batches that will follow.
        """

    def note(self, text: str) -> None:
        """Called with a message for people, such as that training stops early.

        Args:
            text: The message.
        """
