"""Trains a model of an audio effect on two recordings."""

import math
from collections.abc import Iterator
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from loopgrad.readers import Sound
from loopgrad.readers.table import counted
from loopgrad.tasks.audio.alignment import measure_delay, shifted
from loopgrad.tasks.audio.model import (
    LONGEST_DELAY,
    SILENCE,
    AudioModel,
    as_channels,
    check_lengths,
    describe_delay,
    error_to_signal,
    without_copies,
)
from loopgrad.tasks.loop import train
from loopgrad.tasks.model import FlowCase, Model, Weights
from loopgrad.tasks.pictures import Curves
from loopgrad.tasks.run import Run
from loopgrad.tasks.scaling import moments, reciprocal
from loopgrad.tasks.score import Score
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.task import FROM_SCRATCH, Batch, Earlier, Task, fingerprint

if TYPE_CHECKING:
    from loopgrad.parallel import World

WARM_UP = 512  # samples that settle a fresh state before its errors count
SHORTEST = 2048
UPDATES = 3500


MODELS = (AudioModel,)


class AudioTask(Task):
    model: AudioModel

    def __init__(
        self,
        source: Sound,
        target: Sound,
        choices: dict[str, Any],
        delay: int | None = None,
        earlier: Earlier = FROM_SCRATCH,
    ) -> None:
        inputs, targets, delay, notes = _pair(source, target, delay)
        self.inputs, self.targets = inputs, targets
        if len(inputs) < SHORTEST:
            raise ValueError(f"the sound has {len(inputs):,} samples; training needs at least {SHORTEST:,}")
        self.cut = cut = _validation_start(targets)
        mean, spread = moments(inputs[:cut])
        self.power = float(np.mean(targets[:cut] ** 2, dtype=np.float64)) + SILENCE
        meta = {
            "rate": source.rate,
            "delay": delay,
            "outputs": targets.shape[1],
            "mean": mean.tolist(),
            "gain": reciprocal(spread).tolist(),
            "output_scale": float(max(math.sqrt(self.power), spread[0])),
        }
        recipe: dict[str, Any] = {"cell": "lstm", "hidden": 40, "batch": 8, "window": 512, "lr": 0.01}
        settings = Settings(**recipe | choices)
        # Each row follows its own stretch of the recording, a window at a time.
        self.warm_up = min(WARM_UP, cut // 8)
        self.window = min(settings.window, cut // 2)
        self.windows = max(1, (cut - self.warm_up) // (settings.batch * self.window))
        epochs = int(np.clip(UPDATES // self.windows, 4, 200))
        recipe |= {"epochs": epochs, "patience": max(3, epochs // 3), "average": 0.98}
        self.model = AudioModel(Settings(**recipe | choices), meta)
        self.steps_per_epoch = self.windows + 1
        self.fingerprint = fingerprint(inputs, targets, source.rate)
        controls = inputs.shape[1] - 1
        self.notes = [
            *notes,
            "input channel 1: the sound"
            + (f"; {counted(controls, 'more channel')}: controls" if controls else ""),
            f"{cut / source.rate:.2f} s at {source.rate} Hz train and the last "
            f"{(len(inputs) - cut) / source.rate:.2f} s validate",
        ]
        if self.power < 2 * SILENCE:
            self.notes.append("the target is silent, so the score compares the error with a level of -100 dB")

    def first_weights(self, rng: np.random.Generator) -> Weights:
        """An LSTM starts as averages over 2 to 30 samples. Its usual start forgets in one or two, and can
        sit for long before it finds an effect's slower parts."""
        weights = self.model.fresh_weights(rng)
        if self.model.settings.cell != "lstm":
            return weights
        cells = []
        for cell in weights["rnn"].cells:
            bias = cell.bias_ih.reshape(4, -1).copy()  # input, forget, candidate, output
            bias[1] = rng.uniform(0, math.log(30), bias.shape[1])
            bias[0] = -bias[1]
            cells.append(cell.replace(bias_ih=bias.ravel()))
        return weights | {"rnn": weights["rnn"].replace(cells=tuple(cells))}

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        rows = self.model.settings.batch
        # Evenly spread stretches from a random offset; those that would overhang an end are moved inside.
        length = self.warm_up + self.windows * self.window
        starts = (np.arange(rows) + rng.uniform(-0.5, 0.5)) * self.cut / rows
        position = np.clip(starts.astype(int), 0, self.cut - length)
        for number, steps in enumerate([self.warm_up] + [self.window] * self.windows):
            index = position + np.arange(steps)[:, None]
            position = position + steps
            # Errors are weighed against the whole recording's power, so that a quiet stretch counts little.
            energy = np.full(rows, self.targets[:steps].size if number else 0)
            yield Batch({"x": self.inputs[index], "y": self.targets[index]}, {}, energy, fresh=not number)

    def loss(self, weights: Weights, batch: Batch, state: Any) -> tuple[Any, Any]:
        outputs, state = self.model.forward(weights, batch["x"], state)
        return np.sum((outputs - batch["y"]) ** 2) / self.power, state

    def _validation(self, weights: Weights) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        before = min(self.cut, 8 * WARM_UP)
        outputs = self.model.predict(self.inputs[self.cut - before :], weights)[before:]
        return self.inputs[self.cut :], outputs, self.targets[self.cut :]

    def validate(self, weights: Weights, world: "World") -> Score:
        return error_to_signal(*self._validation(weights), self.model.meta["delay"])

    def pictures(self, model: Model, validated: Weights) -> list[Curves]:
        inputs, outputs, targets = self._validation(validated)
        peak = int(np.abs(targets[:, 0]).argmax())
        shown = np.arange(max(0, peak - 200), min(len(targets), peak + 200))
        time = (self.cut + shown) / self.model.meta["rate"]
        signals = {"target": targets, "model": outputs, "input": inputs}
        lines = {name: (time, samples[shown, 0]) for name, samples in signals.items()}
        return [
            Curves("Waveform, at the loudest moment of the validation part", "seconds", "amplitude", lines)
        ]

    def flow_example(self, model: Model) -> FlowCase:
        assert isinstance(model, AudioModel)
        return model.flow_at_peak(self.inputs, self.cut)


def _pair(source: Sound, target: Sound, delay: int | None) -> tuple[np.ndarray, np.ndarray, int, list[str]]:
    """The recordings lined up, the delay between them, and notes on what was done."""
    if source.rate != target.rate:
        raise ValueError(
            f"the sample rates differ: {source.rate} Hz for the input and {target.rate} Hz for the target"
        )
    given = {"input": as_channels(source.samples), "target": as_channels(target.samples)}
    inputs, targets = kept = [without_copies(samples) for samples in given.values()]
    notes = [
        f"the {name} has equal channels, which are read as one"
        for (name, before), after in zip(given.items(), kept)
        if after.shape != before.shape
    ]
    if delay is None:
        delay = measure_delay(inputs[:, 0], targets[:, 0], LONGEST_DELAY * source.rate)
        if delay is None:
            check_lengths(inputs, targets)
            notes.append("no delay between the recordings could be measured; if there is one, give --delay N")
    elif not isinstance(delay, Integral) or not -len(inputs) < delay < len(targets):
        raise ValueError(f"--delay must be a whole number of samples, within the recordings, not {delay!r}")
    delay = int(delay or 0)
    notes += [f"{describe_delay(delay)}; --delay 0 keeps it"] if delay else []
    inputs, targets = shifted(inputs, targets, delay)
    if len(given["input"]) != len(given["target"]):
        notes.append(f"the lengths differ, so the {len(inputs):,} samples that both cover are used")
    return inputs, targets, delay, notes


def _validation_start(targets: np.ndarray) -> int:
    """The last tenth validates; more, up to a half, where the recording ends too quietly to be scored."""
    energy = np.cumsum(np.sum(targets**2, axis=1), dtype=np.float64)
    loud_enough = np.searchsorted(energy, 0.98 * energy[-1], side="right")
    return int(np.clip(loud_enough, len(targets) // 2, len(targets) * 9 // 10))


def train_audio(
    samples: Any, target: Any, rate: int = 44_100, *, delay: int | None = None, **options: Any
) -> Run:
    """Trains on float samples, (T,) or (T, channels); channels after the first are controls.

    ``delay`` is the samples by which the target lags, and is measured if None.
    ``options`` are those of ``loopgrad.tasks.loop.train``.
    """
    return train(
        partial(AudioTask, Sound(samples, rate), Sound(target, rate), delay=delay), MODELS, **options
    )
