"""Shows that a command is at work: a line now and then while it is silent, and a bar for training."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import numpy as np
from rich.progress import BarColumn, Progress, TextColumn

from loopgrad import pytree
from loopgrad.cli.common import console, measure, say
from loopgrad.runtime import activity
from loopgrad.tasks.run import Epoch, Watcher
from loopgrad.tasks.score import figure
from loopgrad.tasks.task import Task

_LOG_SECONDS = 15  # between lines of progress, where there is no terminal for a bar
_EPOCH_LINES = 40  # A run of more epochs than this reports only some of them.
_FIRST_SIGN, _NEXT_SIGN = 1.2, 4.0  # seconds
_has_own_progress = threading.Event()


@contextlib.contextmanager
def signs_of_life(what: str, repeat: bool = True) -> Iterator[None]:
    """While the block runs, a thread prints what is under way, until ``end_signs`` is called.

    Args:
        what: What to say when no ``activity.tracked`` loop is running to give a name and a percentage.
        repeat: Whether to go on every few seconds, after the first line.
    """
    began = time.perf_counter() - min(time.process_time(), _FIRST_SIGN)  # The imports count too.

    def watch() -> None:
        pause = max(0.2, began + _FIRST_SIGN - time.perf_counter())
        while not _has_own_progress.wait(pause):
            doing = [f"{name}: {share:.0%}" for name, share in activity.under_way.copy().values()]
            say(f"{doing[0] if doing else what} ({time.perf_counter() - began:.0f} s)")
            pause = _NEXT_SIGN if repeat else threading.TIMEOUT_MAX

    _has_own_progress.clear()
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        end_signs()
        thread.join()


def end_signs() -> None:
    """Stops the lines of ``signs_of_life``, for a command that shows its own progress from here on."""
    _has_own_progress.set()


class ProgressWatcher(Watcher):
    """Shows training on standard error: notes on the data, a line for each epoch, and a bar on a terminal.

    Attributes:
        path: The model file.
        saved_epoch: The last epoch that the file holds, or None if nothing has been written.
    """

    def __init__(self, path: Path | None, ranks: int) -> None:
        self.path, self.ranks = path, ranks
        self.saved_epoch: int | None = None
        self.bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[status]}"),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )

    def start(self, task: Task, epochs_done: int) -> None:
        """Called before the first epoch: prints the notes on the data and the net's size, and opens the bar.

        ``epochs_done`` is above 0 for a run that is resumed.
        """
        end_signs()
        self.task, self.epochs = task, task.model.settings.epochs
        self.saved_epoch = epochs_done or None
        self.stage = f"epoch {epochs_done + 1}/{self.epochs}"
        self.batches, self.all_batches = 0, (self.epochs - epochs_done) * task.steps_per_epoch
        self.items, self.smoothed_loss = 0.0, math.nan
        self.began = self.last_line = time.perf_counter()
        for note in task.notes:
            say(note)
        if not task.steps_per_epoch:  # The model was fitted outright.
            return
        verb = f"Resuming after epoch {epochs_done}" if epochs_done else "Training"
        if task.start is not None and not epochs_done:
            verb = "Training further"
        ranks = f" on {self.ranks} ranks" if self.ranks > 1 else ""
        say(f"{verb}{ranks}: {_describe_size(task)}; the model goes to {self.path}")
        self.row = self.bar.add_task(self.stage, total=self.all_batches, status="compiling")
        if console.is_terminal:
            self.bar.start()

    def step(self, loss: float | None, count: float) -> None:
        """Called after each batch of ``count`` items: updates the smoothed loss, speed and time left.

        Without a terminal there is no bar, so a line is printed now and then.
        """
        now = time.perf_counter()
        self.batches += 1
        if loss is not None:
            self.smoothed_loss = (
                loss if math.isnan(self.smoothed_loss) else 0.9 * self.smoothed_loss + 0.1 * loss
            )
        if (
            self.batches == 1
        ):  # Its time is mostly compilation, which would spoil the estimate of what is left.
            self.began = now
            return
        self.items += count
        seconds = now - self.began
        rate = (self.batches - 1) / seconds
        speed = (
            f"{self.items / seconds:,.0f} {self.task.unit}/s" if self.task.unit else f"{rate:,.1f} batches/s"
        )
        left = timedelta(seconds=round(max(0, self.all_batches - self.batches) / rate))
        status = f"loss {figure(self.smoothed_loss)}  {speed}  {left} left"
        self.bar.update(self.row, completed=self.batches, description=self.stage, status=status)
        if not console.is_terminal and now - self.last_line > _LOG_SECONDS:
            self.last_line = now
            say(f"{self.stage}  {status}")

    def epoch(self, epoch: Epoch, is_best: bool, path: Path | None) -> None:
        """Called after each epoch: prints its loss and validation score, or only some in a long run.

        It also records which epoch the file holds, for the message after an interruption.
        """
        self.saved_epoch, self.path = epoch.number, path
        self.stage = f"epoch {epoch.number + 1}/{self.epochs}"
        every = math.ceil(self.epochs / _EPOCH_LINES)
        is_reported = epoch.number % every == 0 or epoch.number in (1, self.epochs)
        if not (is_reported and self.task.steps_per_epoch):
            return
        self.last_line = time.perf_counter()
        if epoch.train_loss is not None:
            loss = f"loss {figure(epoch.train_loss)}"
        else:
            loss = "as fitted" if self.task.start is None else "as started"
        best = "  (best)" if is_best else ""
        say(
            f"epoch {epoch.number}/{self.epochs}  {loss}  validation {measure(epoch.score)}  "
            f"{epoch.seconds:.1f} s{best}"
        )

    def last_fit(self, batches: int) -> None:
        """Announces the final training on all rows, and lengthens the bar by its ``batches``."""
        say("a last fit learns from the validation part too")
        self.stage, self.all_batches = "last fit", self.batches + batches
        self.bar.update(self.row, total=self.all_batches)

    def note(self, text: str) -> None:
        """Prints a message from the training loop."""
        say(text)

    def close(self) -> None:
        """Takes the bar off the terminal."""
        if self.bar.live.is_started:
            self.bar.stop()


def _describe_size(task: Task) -> str:
    """The net in a few words, such as "gru, 1 × 64, 13,057 weights"."""
    settings, weights = task.model.settings, task.model.fresh_weights(np.random.default_rng(0))
    layers = f"{settings.cell_name}, {settings.layers} × {settings.hidden}, " if "rnn" in weights else ""
    return f"{layers}{sum(map(np.size, pytree.leaves(weights))):,} weights"
