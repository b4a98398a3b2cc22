"""Progress: a line now and then while a command is silent, and for training a bar on a terminal."""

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
from loopgrad.cli.common import console, figure, measure, say
from loopgrad.runtime import activity
from loopgrad.tasks.run import Epoch, Watcher
from loopgrad.tasks.task import Task

_LOG_SECONDS = 15
_EPOCH_LINES = 40  # A run of more epochs than this reports only some of them.
_FIRST_SIGN, _NEXT_SIGN = 1.2, 4.0  # seconds
_has_own_progress = threading.Event()


@contextlib.contextmanager
def signs_of_life(what: str, repeat: bool = True) -> Iterator[None]:
    """Says what is under way, or else ``what``, after the first second and then now and again."""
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
    """For a command that shows its own progress from here on."""
    _has_own_progress.set()


class ProgressWatcher(Watcher):
    def __init__(self, path: Path | None, ranks: int) -> None:
        self.path, self.ranks = path, ranks
        self.saved: int | None = None  # the last epoch that the file holds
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
        end_signs()
        settings = task.model.settings
        self.task, self.epochs, self.current = task, settings.epochs, epochs_done + 1
        self.saved = epochs_done or None
        self.total = (settings.epochs - epochs_done) * task.steps_per_epoch
        self.steps, self.items, self.loss = 0, 0.0, math.nan
        self.began = self.logged = time.perf_counter()
        for note in task.notes:
            say(note)
        weights = task.model.fresh_weights(np.random.default_rng(0))
        net = f"{settings.cell_name}, {settings.layers} × {settings.hidden}, " if "rnn" in weights else ""
        ranks = f" on {self.ranks} ranks" if self.ranks > 1 else ""
        verb = f"Resuming after epoch {epochs_done}" if epochs_done else "Training"
        size = sum(map(np.size, pytree.leaves(weights)))
        say(f"{verb}{ranks}: {net}{size:,} weights; the model goes to {self.path}")
        self.row = self.bar.add_task(self._title(), total=self.total, status="compiling")
        if console.is_terminal:
            self.bar.start()

    def step(self, loss: float | None, count: float) -> None:
        now = time.perf_counter()
        self.steps += 1
        if loss is not None:
            self.loss = loss if math.isnan(self.loss) else 0.9 * self.loss + 0.1 * loss
        if self.steps == 1:  # Its time is mostly compilation, which would spoil the forecast.
            self.began = now
            return
        self.items += count
        rate = (self.steps - 1) / (now - self.began)
        speed = (
            f"{self.items / (now - self.began):,.0f} {self.task.unit}/s"
            if self.task.unit
            else f"{rate:,.1f} batches/s"
        )
        left = timedelta(seconds=round(max(0, self.total - self.steps) / rate))
        status = f"loss {figure(self.loss)}  {speed}  {left} left"
        self.bar.update(self.row, completed=self.steps, description=self._title(), status=status)
        if not console.is_terminal and now - self.logged > _LOG_SECONDS:
            self.logged = now
            say(f"{self._title()}  {status}")

    def epoch(self, epoch: Epoch, is_best: bool, path: Path | None) -> None:
        self.saved, self.path, self.current = epoch.number, path, epoch.number + 1
        if epoch.number % -(-self.epochs // _EPOCH_LINES) and epoch.number not in (1, self.epochs):
            return
        self.logged = time.perf_counter()
        loss = "as fitted" if epoch.train_loss is None else f"loss {figure(epoch.train_loss)}"
        say(
            f"epoch {epoch.number}/{self.epochs}  {loss}  validation {measure(epoch.score)}  "
            f"{epoch.seconds:.1f} s{'  (best)' * is_best}"
        )

    def last_fit(self, batches: int) -> None:
        say("a last fit learns from the validation part too")
        self.total, self.current = self.steps + batches, 0
        self.bar.update(self.row, total=self.total)

    def note(self, text: str) -> None:
        say(text)

    def close(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def _title(self) -> str:
        return f"epoch {self.current}/{self.epochs}" if self.current else "last fit"
