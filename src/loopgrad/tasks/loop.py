"""The one training loop: epochs, validation, early stopping, the model file and resuming."""

import copy
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from loopgrad import optim, storage
from loopgrad.nn.checks import under
from loopgrad.parallel import World
from loopgrad.tasks.file_format import Checkpoint, read_file, write_file
from loopgrad.tasks.learner import Learner
from loopgrad.tasks.model import Model, Weights
from loopgrad.tasks.paths import check_output, fresh_path
from loopgrad.tasks.restoring import CellChoice, restore
from loopgrad.tasks.run import Epoch, Run, Watcher, best_of
from loopgrad.tasks.settings import SIZES, Settings
from loopgrad.tasks.task import Earlier, Task

# Random streams. Each is drawn from the seed and the place in the run, so neither resuming nor the
# number of ranks changes it.
_WEIGHTS, _BATCHES, _NOISE = range(3)
_WARM_UP = 20  # batches


class Builder(Protocol):
    """Reads the data and makes the task, given the settings that the user chose."""

    def __call__(self, choices: dict[str, Any], /, *, earlier: Earlier) -> Task: ...


def train(
    build: Builder,
    classes: Sequence[type[Model]],
    *,
    out: storage.PathLike | None = None,
    resume: bool = False,
    force: bool = False,
    watcher: Watcher | None = None,
    world: World | None = None,
    **choices: Any,
) -> Run:
    """Trains the task that ``build(choices)`` gives; ``choices`` are any of the fields of ``Settings``.

    ``classes`` are the models of the task's kind, one of which reads a file that is resumed.
    With ``out``, the model is written there after each epoch; ``resume`` goes on from that file, and
    ``force`` replaces it. With ``world``, its ranks share each batch, and rank 0 alone writes.
    """
    world = world or World()
    watcher = watcher if watcher is not None and world.rank == 0 else Watcher()
    path = None if out is None else Path(out)
    choices = {name: value for name, value in choices.items() if value is not None}
    Settings(**choices)  # Mistakes are refused before any data are read.
    _together(world, lambda: _check_path(path, resume, force))

    saved: Model | None = None
    if resume:
        saved, checkpoint = _together(world, lambda: _read(Path(out or ""), classes, choices.get("cell")))
        choices = vars(saved.settings) | choices
    task = build(choices, earlier=Earlier(resumed=saved))
    settings = task.model.settings
    if len(set(world.gather(task.fingerprint))) > 1:
        raise ValueError("the ranks read different data; each needs the same copy of the input")
    best = saved or world.broadcast(
        dataclasses.replace(
            task.model, weights=task.first_weights(np.random.default_rng([settings.seed, _WEIGHTS]))
        )
        if world.rank == 0
        else None
    )
    learner, history, was_last_fitted = Learner(task, best.weights, world), [], False
    if saved is not None:
        _check_same(path, saved, checkpoint, task)
        learner.restore(checkpoint.arrays, checkpoint.steps)
        history = list(checkpoint.history)
        if was_last_fitted := bool(validated := under("validated.", checkpoint.arrays)):
            best = dataclasses.replace(task.model, weights=storage.fill(saved.weights, validated))
    done = history[-1].number if history else 0
    finished = saved is not None and (
        done >= settings.epochs or (_stalled(history, settings) and settings.epochs <= saved.settings.epochs)
    )
    if saved and finished and (was_last_fitted or not task.has_last_fit):
        watcher.note(f"{path} has finished training, at epoch {done}; raise --epochs to go on")
        return Run(saved, history, path, best.weights if was_last_fitted else None)

    watcher.start(task, done)
    ours = resume or force
    first = 0 if task.starts_fitted and not history else done + 1
    for number in () if finished else range(first, settings.epochs + 1):
        history.append(_epoch(number, learner, watcher))
        is_best = best_of(history) is history[-1]
        best = dataclasses.replace(task.model, weights=learner.result if is_best else best.weights)
        if path is not None and world.rank == 0:
            if not ours and path.is_file():
                taken, path = path, fresh_path(path.with_suffix(""), path.suffix)
                watcher.note(f"something else has written {taken} meanwhile, so this model goes to {path}")
            write_file(
                path,
                best.stored(),
                Checkpoint(task.fingerprint, history, learner.optimizer.steps, learner.arrays()),
            )
            ours = True
        watcher.epoch(history[-1], is_best, path)
        if _stalled(history, settings) and number < settings.epochs:
            watcher.note(f"stopping early: no better score in {settings.patience} epochs")
            break
    if not task.has_last_fit:
        return Run(best, history, world.broadcast(path))

    final = _last_fit(task, history, best.weights, world, watcher)
    if path is not None and world.rank == 0:
        arrays = learner.arrays() | storage.named_arrays({"validated": best.weights})
        write_file(
            path, final.stored(), Checkpoint(task.fingerprint, history, learner.optimizer.steps, arrays)
        )
    return Run(final, history, world.broadcast(path), best.weights)


@np.errstate(all="ignore")
def _last_fit(task: Task, history: list[Epoch], weights: Weights, world: World, watcher: Watcher) -> Model:
    """Goes on from the best epoch's weights with the validation rows too, at half the learning rate."""
    best, task = best_of(history), copy.copy(task)
    epochs = task.last_fit_epochs(best.number, {epoch.number: epoch.score for epoch in history})
    task.use_all_rows(best.score)
    count, seed = math.ceil(epochs * task.steps_per_epoch), task.model.settings.seed
    rng = np.random.default_rng([seed, _BATCHES, 0])
    batches = itertools.chain.from_iterable(task.batches(rng) for _ in range(math.ceil(epochs)))
    learner = Learner(task, weights, world)
    schedule = optim.CosineSchedule(task.model.settings.lr / 2, max(1, count))
    watcher.last_fit(count)
    for index, batch in enumerate(itertools.islice(batches, count)):
        warming = min(1, (index + 1) / _WARM_UP)  # A fresh optimizer's first steps are its largest.
        try:
            loss = learner.step(batch, warming * schedule(index), [seed, _NOISE, 0, index])
        except FloatingPointError as error:
            raise FloatingPointError(f"in the last fit, batch {index + 1}, {error}") from None
        watcher.step(loss, float(batch.counts.sum()))
    return dataclasses.replace(task.model, weights=learner.result)


@np.errstate(all="ignore")  # What is not finite is found and explained here; NumPy's warnings add nothing.
def _epoch(number: int, learner: Learner, watcher: Watcher) -> Epoch:
    task, settings, start = learner.task, learner.settings, time.perf_counter()
    schedule = optim.CosineSchedule(settings.lr, settings.epochs * task.steps_per_epoch)
    batches = task.batches(np.random.default_rng([settings.seed, _BATCHES, number])) if number else ()
    summed = items = 0.0
    learner.state = None
    for index, batch in enumerate(batches):
        lr = (
            schedule((number - 1) * task.steps_per_epoch + index)
            if settings.schedule == "cosine"
            else settings.lr
        )
        try:
            loss = learner.step(batch, lr, [settings.seed, _NOISE, number, index])
        except FloatingPointError as error:
            advice = "\nEarlier batches were sound, so a lower --lr may help." * (learner.optimizer.steps > 0)
            raise FloatingPointError(f"in epoch {number}, batch {index + 1}, {error}{advice}") from None
        count = float(batch.counts.sum())
        summed, items = summed + (loss or 0) * count, items + count
        watcher.step(loss, count)
    score = learner.world.broadcast(task.validate(learner.result, learner.world))
    if not math.isfinite(optim.global_norm(learner.weights)):
        raise FloatingPointError(f"after epoch {number} the weights are NaN or infinite; try a lower --lr")
    if not math.isfinite(score.objective):
        raise FloatingPointError(
            f"after epoch {number} the validation loss is NaN or infinite; try a lower --lr"
        )
    return Epoch(number, summed / items if items else None, score, time.perf_counter() - start)


def _stalled(history: list[Epoch], settings: Settings) -> bool:
    return settings.patience is not None and history[-1].number - best_of(history).number >= settings.patience


def _together(world: World, action: Callable[[], Any]) -> Any:
    """Runs on rank 0, which alone need see the model's folder; every rank gets the result or the refusal."""
    try:
        result = action() if world.rank == 0 else None
    except (ValueError, OSError) as error:
        world.broadcast(error)
        raise
    shared = world.broadcast(result)
    if isinstance(shared, Exception):
        raise shared
    return shared


def _check_path(path: Path | None, resume: bool, force: bool) -> None:
    if resume and path is None:
        raise ValueError("--resume needs --out, naming the model to go on with")
    if resume and path is not None and not path.exists():
        raise ValueError(f"there is no model at {path} to resume")
    if path is not None:
        if path.is_file() and not (resume or force):
            raise ValueError(f"{path} exists; pass --resume to go on training it, or --force to replace it")
        check_output(path)


def _read(path: Path, classes: Sequence[type[Model]], cell: CellChoice) -> tuple[Model, Checkpoint]:
    stored, checkpoint = read_file(path)
    if stored.kind != classes[0].kind:
        raise ValueError(f"cannot resume {path}: it is a {stored.kind} model, not a {classes[0].kind} model")
    model = restore(path, stored, checkpoint, classes, cell)
    if checkpoint is None:
        raise ValueError(f"{path} was saved without its optimizer's state, so it cannot be resumed")
    return model, checkpoint


def _check_same(path: Path | None, saved: Model, checkpoint: Checkpoint, task: Task) -> None:
    if saved.format_version != task.model.format_version:
        raise ValueError(
            f"cannot resume {path}: it holds an earlier release's {saved.kind} model, which still predicts; "
            "train a new one without --resume"
        )
    for name in SIZES:
        before, now = getattr(saved.settings, name), getattr(task.model.settings, name)
        if before != now:
            raise ValueError(
                f"cannot resume {path} with --{name} {now}: it was trained with --{name} {before}"
            )
    if checkpoint.fingerprint != task.fingerprint:
        raise ValueError(
            f"cannot resume {path}: the data, or the options for reading them, have changed since"
        )
