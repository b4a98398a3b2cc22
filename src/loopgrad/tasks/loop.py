"""The one training loop: epochs, validation, early stopping, the last fit, the model file and resuming.

Each ``train_*`` function, and each ``loopgrad train`` command, calls ``train`` with a function that builds
its ``Task``. The task gives batches, a loss and a score, and a ``Learner`` makes each update.

The **last fit** ends the runs of some tasks. Validation has by then chosen the best epoch, so training goes
on from that epoch's weights with the validation rows too, and no row is wasted.

A *rank* is one MPI process, and the *world* is all of them; without MPI there is only rank 0. The *earlier
model* is that of ``--from`` (``start``) or of ``--resume``.
"""

import copy
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from loopgrad import optim, storage
from loopgrad.nn.checks import under
from loopgrad.parallel import World
from loopgrad.readers.arguments import option
from loopgrad.storage import PathLike
from loopgrad.tasks.continuing import kept
from loopgrad.tasks.file_format import Checkpoint, StoredModel, read_file, write_file
from loopgrad.tasks.learner import Learner
from loopgrad.tasks.model import Model, Weights
from loopgrad.tasks.paths import check_output, fresh_path
from loopgrad.tasks.restoring import CellChoice, restore, with_cell
from loopgrad.tasks.run import Epoch, Run, Watcher, best_of
from loopgrad.tasks.settings import Choices, Settings
from loopgrad.tasks.task import Earlier, Task

M = TypeVar("M", bound=Model)
T = TypeVar("T")

# Three random streams. Each generator is seeded by the run's seed, its stream and its place in the run, so
# neither resuming nor the number of ranks changes what it draws.
_WEIGHTS, _BATCHES, _DROPOUT = range(3)
# A fresh optimizer's first steps are its largest, and would spoil trained weights. So on those, the learning
# rate rises over this many batches.
_WARM_UP_BATCHES = 20
_FIXED_ON_RESUMING = ("hidden", "layers", "batch", "window", "seed")  # beside the cell


class Builder(Protocol):
    """Reads the data and makes the task, given the settings that the user chose."""

    def __call__(self, choices: Choices, /, *, earlier: Earlier) -> Task: ...


def train(
    build: Builder,
    classes: Sequence[type[M]],
    *,
    out: PathLike | None = None,
    resume: bool = False,
    force: bool = False,
    start_from: Model | PathLike | None = None,
    watcher: Watcher | None = None,
    world: World | None = None,
    **choices: Any,
) -> Run[M]:
    """Builds a task and trains it. The keywords are those of ``TrainOptions``.

    Args:
        build: Makes the task. It is called once, after the options have been checked.
        classes: The model classes of the task's kind, by which earlier models are read.
    """
    world = world or World()
    watcher = watcher if watcher is not None and world.rank == 0 else Watcher()
    path = None if out is None else Path(out)
    choices = {name: value for name, value in choices.items() if value is not None}
    Settings(**choices)  # Mistakes are refused before any data are read.
    _on_first_rank(world, lambda: _check_path(path, resume, force, start_from))

    cell = choices.get("cell")
    start = (
        None if start_from is None else _on_first_rank(world, lambda: _open_start(start_from, classes, cell))
    )
    checkpoint, earlier = None, Earlier(start)
    if resume and path is not None:
        earlier, checkpoint = _on_first_rank(world, lambda: _open_resumed(path, classes, cell, start))
    task = build(_with_earlier_settings(choices, earlier), earlier=earlier)
    if task.start is not earlier.start:
        raise ValueError(f"this {task.model.kind} task cannot start from an earlier model")
    if len(set(world.gather(task.fingerprint))) > 1:
        raise ValueError("the ranks read different data; each needs the same copy of the input")

    training = _Training(task, classes, world, watcher, path, may_replace=resume or force)
    if earlier.resumed is not None and checkpoint is not None:
        _check_resumable(path, earlier.resumed, checkpoint, task)
        return training.resume(earlier.resumed, checkpoint)
    return training.begin()


class _Training(Generic[M]):
    """A run under way: its history, its best weights, and the file that it writes after each epoch."""

    def __init__(
        self,
        task: Task,
        classes: Sequence[type[M]],
        world: World,
        watcher: Watcher,
        path: Path | None,
        may_replace: bool,
    ) -> None:
        self.task, self.classes, self.settings = task, tuple(classes), task.model.settings
        self.world, self.watcher, self.path = world, watcher, path
        self.may_replace = may_replace  # whether a file at the path is ours, or the user gave it up
        self.history: list[Epoch] = []
        self.best: Weights = {}
        # A task without batches was fitted outright when it was built: it has only epoch 0.
        self.last_epoch = self.settings.epochs if task.steps_per_epoch else 0
        self.has_last_fit = task.has_last_fit and task.steps_per_epoch > 0

    def begin(self) -> Run[M]:
        """Trains from the task's first weights."""
        task, first = self.task, None
        if self.world.rank == 0:
            rng = np.random.default_rng([self.settings.seed, _WEIGHTS])
            first = dataclasses.replace(task.model, weights=task.first_weights(rng))
        self.best = self.world.broadcast(first).weights  # A model pickles even with a user's own cell.
        learner = Learner(task, self.best, self.world)
        self.watcher.start(task, 0)
        self._run_epochs(learner, first=0 if task.starts_fitted or task.start is not None else 1)
        return self._finish(learner)

    def resume(self, saved: Model, checkpoint: Checkpoint) -> Run[M]:
        """Goes on from a file's checkpoint, with whatever remains of the epochs and of the last fit."""
        learner = Learner(self.task, saved.weights, self.world)
        learner.restore(checkpoint.arrays, checkpoint.steps)
        self.history = list(checkpoint.history)
        # After a last fit, the file's model is no longer the best epoch's, which is kept apart.
        validated = under("validated.", checkpoint.arrays)
        self.best = storage.fill(saved.weights, validated) if validated else saved.weights
        done = self.history[-1].number if self.history else 0
        has_more_epochs = self.settings.epochs > saved.settings.epochs
        epochs_are_over = done >= self.last_epoch or (self._has_stalled() and not has_more_epochs)
        if epochs_are_over and (validated or not self.has_last_fit):
            advice = f"; raise {option('epochs')} to go on" if self.last_epoch else ""
            self.watcher.note(f"{self.path} has finished training, at epoch {done}{advice}")
            return self._result(saved, self.path, self.best if validated else None)
        self.watcher.start(self.task, done)
        if not epochs_are_over:
            self._run_epochs(learner, first=done + 1)
        return self._finish(learner)

    def _run_epochs(self, learner: Learner, first: int) -> None:
        """Trains, scores and writes each epoch from ``first`` on, until the last or an early stop."""
        for number in range(first, self.last_epoch + 1):
            epoch = _run_epoch(number, learner, self.watcher)
            self.history.append(epoch)
            is_best = best_of(self.history) is epoch
            if is_best:
                self.best = learner.result
            self._write(dataclasses.replace(self.task.model, weights=self.best), learner)
            self.watcher.epoch(epoch, is_best, self.path)
            if self._has_stalled() and number < self.last_epoch:
                self.watcher.note(f"stopping early: no better score in {self.settings.patience} epochs")
                return

    def _has_stalled(self) -> bool:
        """Whether ``patience`` epochs have passed since the best one."""
        patience = self.settings.patience
        return patience is not None and self.history[-1].number - best_of(self.history).number >= patience

    def _finish(self, learner: Learner) -> Run[M]:
        """Makes the last fit, if the task has one, and returns the run."""
        if not self.has_last_fit:
            model = dataclasses.replace(self.task.model, weights=self.best)
            return self._result(model, self.world.broadcast(self.path), None)
        model = _last_fit(self.task, self.history, self.best, self.world, self.watcher)
        self._write(model, learner, validated=self.best)
        return self._result(model, self.world.broadcast(self.path), self.best)

    def _result(self, model: Model, path: Path | None, validated: Weights | None) -> Run[M]:
        """The ``Run`` that the user gets. After a last fit, ``validated`` has the best epoch's weights."""
        assert isinstance(model, self.classes)
        return Run(model, self.history, path, validated)

    def _write(self, model: Model, learner: Learner, validated: Weights | None = None) -> None:
        """Writes the model with a checkpoint, on rank 0. A file that is not ours is never replaced."""
        if self.path is None or self.world.rank > 0:
            return
        if not self.may_replace and self.path.is_file():
            taken, self.path = self.path, fresh_path(self.path.with_suffix(""), self.path.suffix)
            self.watcher.note(
                f"something else has written {taken} meanwhile, so this model goes to {self.path}"
            )
        arrays = learner.arrays() | storage.named_arrays({"validated": validated})
        start = None if self.task.start is None else self.task.start.stored()
        checkpoint = Checkpoint(self.task.fingerprint, self.history, learner.optimizer.steps, arrays, start)
        write_file(self.path, model.stored(), checkpoint)
        self.may_replace = True


@np.errstate(all="ignore")  # What is not finite is found and explained here; NumPy's warnings add nothing.
def _run_epoch(number: int, learner: Learner, watcher: Watcher) -> Epoch:
    """Trains on one epoch's batches, and scores the result. Epoch 0 only scores the first weights."""
    task, settings, began = learner.task, learner.settings, time.perf_counter()
    batches = task.batches(np.random.default_rng([settings.seed, _BATCHES, number])) if number else ()
    summed_loss = items = 0.0
    learner.state = None
    for index, batch in enumerate(batches):
        lr = _learning_rate(task, (number - 1) * task.steps_per_epoch + index)
        try:
            loss = learner.step(batch, lr, [settings.seed, _DROPOUT, number, index])
        except FloatingPointError as error:
            advice = (
                f"\nEarlier batches were sound, so a lower {option('lr')} may help."
                if learner.optimizer.steps
                else ""
            )
            raise FloatingPointError(f"in epoch {number}, batch {index + 1}, {error}{advice}") from None
        count = float(batch.counts.sum())
        summed_loss += (loss or 0) * count
        items += count
        watcher.step(loss, count)
    score = learner.world.broadcast(task.validate(learner.result, learner.world))
    if not math.isfinite(optim.global_norm(learner.weights)):
        raise FloatingPointError(
            f"after epoch {number} the weights are NaN or infinite; try a lower {option('lr')}"
        )
    if not math.isfinite(score.objective):
        raise FloatingPointError(
            f"after epoch {number} the validation loss is NaN or infinite; try a lower {option('lr')}"
        )
    return Epoch(number, summed_loss / items if items else None, score, time.perf_counter() - began)


def _learning_rate(task: Task, batches_done: int) -> float:
    """The learning rate of the batch that has ``batches_done`` before it in the run."""
    settings = task.model.settings
    lr = settings.lr
    if settings.schedule == "cosine":
        lr = optim.CosineSchedule(lr, settings.epochs * task.steps_per_epoch)(batches_done)
    return lr if task.start is None else lr * _warm_up(batches_done)


def _warm_up(batches_done: int) -> float:
    """The share of the learning rate that a fresh optimizer gets, on weights that are already trained."""
    return min(1, (batches_done + 1) / _WARM_UP_BATCHES)


@np.errstate(all="ignore")
def _last_fit(task: Task, history: list[Epoch], weights: Weights, world: World, watcher: Watcher) -> Model:
    """Goes on from the best epoch's ``weights`` with the validation rows too, at half the learning rate."""
    best, task = best_of(history), copy.copy(task)
    epochs = task.last_fit_epochs(best.number, {epoch.number: epoch.score for epoch in history})
    if task.start is not None:
        # The earlier model may have won epoch 0 only because it had seen the validation rows.
        epochs = max(epochs, 1)
    task.use_all_rows(best.score)
    count, seed = math.ceil(epochs * task.steps_per_epoch), task.model.settings.seed
    rng = np.random.default_rng([seed, _BATCHES, 0])
    batches = itertools.chain.from_iterable(task.batches(rng) for _ in range(math.ceil(epochs)))
    learner = Learner(task, weights, world)
    schedule = optim.CosineSchedule(task.model.settings.lr / 2, max(1, count))
    watcher.last_fit(count)
    for index, batch in enumerate(itertools.islice(batches, count)):
        try:
            loss = learner.step(batch, _warm_up(index) * schedule(index), [seed, _DROPOUT, 0, index])
        except FloatingPointError as error:
            raise FloatingPointError(f"in the last fit, batch {index + 1}, {error}") from None
        watcher.step(loss, float(batch.counts.sum()))
    return dataclasses.replace(task.model, weights=learner.result)


def _on_first_rank(world: World, action: Callable[[], T]) -> T:
    """Runs an action on rank 0, which alone need see the model files. Every rank gets its result or error."""
    try:
        result = action() if world.rank == 0 else None
    except (ValueError, OSError) as error:
        world.broadcast(error)
        raise
    shared: Any = world.broadcast(result)
    if isinstance(shared, Exception):
        raise shared
    return shared


def _check_path(path: Path | None, resume: bool, force: bool, start_from: Model | PathLike | None) -> None:
    """Refuses, before any work, an output file that cannot be resumed or may not be written."""
    if path is None:
        if resume:
            raise ValueError(
                f"{option('resume', True)} needs {option('out')}, naming the model to go on with"
            )
        return
    if resume and not path.exists():
        raise ValueError(f"there is no model at {path} to resume")
    check_output(path, [] if start_from is None or isinstance(start_from, Model) else [Path(start_from)])
    if path.is_file() and not (resume or force):
        raise ValueError(
            f"{path} exists; pass {option('resume', True)} to go on training it, or {option('force', True)} "
            "to replace it"
        )


def _open_start(given: Model | PathLike, classes: Sequence[type[Model]], cell: CellChoice) -> Model:
    """The model of ``start_from``, which must be of the task's kind and have the cell that the user names."""
    found: Model | StoredModel = given if isinstance(given, Model) else read_file(given)[0]
    name = "the model" if isinstance(given, Model) else str(given)
    if found.kind != classes[0].kind:
        raise ValueError(
            f"cannot start from {name}: it is a {found.kind} model, not a {classes[0].kind} model"
        )
    if isinstance(found, StoredModel):
        return restore(name, found, None, classes, cell)
    if cell is not None:
        with_cell(name, found.settings, cell)
    return found


def _open_resumed(
    path: Path, classes: Sequence[type[Model]], cell: CellChoice, given_start: Model | None
) -> tuple[Earlier, Checkpoint]:
    """Opens the file to resume, with the model that its run started from, of which it keeps a copy.

    ``given_start`` is there if the user repeats ``--from`` beside ``--resume``, and must be that same model.
    """
    stored, checkpoint = read_file(path)
    if stored.kind != classes[0].kind:
        raise ValueError(f"cannot resume {path}: it is a {stored.kind} model, not a {classes[0].kind} model")
    saved = restore(path, stored, checkpoint, classes, cell)
    if checkpoint is None:
        raise ValueError(
            f"{path} was saved without its optimizer's state, so it cannot be resumed; "
            f"{option('start_from')} trains it further"
        )
    start = None if checkpoint.start is None else restore(path, checkpoint.start, None, classes, cell)
    if given_start is not None and (start is None or not _have_same_arrays(start, given_start)):
        raise ValueError(
            f"cannot resume {path}: it did not start from the model of {option('start_from')}; leave that out"
        )
    return Earlier(start, resumed=saved), checkpoint


def _have_same_arrays(first: Model, second: Model) -> bool:
    """Whether two models have equal weights and fitted arrays.

    This is how resuming checks that a repeated ``--from`` names the model that the run did start from.
    """
    a, b = first.stored().arrays, second.stored().arrays
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)


def _with_earlier_settings(choices: Choices, earlier: Earlier) -> Choices:
    """The user's choices, with the earlier model's setting for each one that they left out."""
    if earlier.resumed is not None:
        return vars(earlier.resumed.settings) | choices
    if earlier.start is None:
        return choices
    for name in ("hidden", "layers"):
        kept(name, choices.get(name), getattr(earlier.start.settings, name))
    return vars(earlier.start.settings) | choices


def _check_resumable(path: Path | None, saved: Model, checkpoint: Checkpoint, task: Task) -> None:
    """Refuses to resume unless the task is the one that wrote the file: the same sizes and the same data."""
    if saved.format_version != task.model.format_version:
        raise ValueError(
            f"cannot resume {path}: it holds an earlier release's {saved.kind} model, which still predicts; "
            f"train a new one without {option('resume', True)}"
        )
    for name in _FIXED_ON_RESUMING:
        before, now = getattr(saved.settings, name), getattr(task.model.settings, name)
        if before != now:
            raise ValueError(
                f"cannot resume {path} with {option(name, now)}: it was trained with {option(name, before)}"
            )
    if checkpoint.fingerprint != task.fingerprint:
        raise ValueError(
            f"cannot resume {path}: the data, or the options for reading them, have changed since; to train "
            f"it further on new data, give it as {option('start_from')}"
        )
