"""Trains a model of an audio effect: lines two recordings up, sets the levels, and cuts them into windows.

Each row of a batch follows its own stretch of the recording, a window at a time, with the state carried on
(truncated BPTT). The recording's end validates.

The *dry* sound is the effect's input. The *earlier model*, ``start``, is the one that ``--from`` names.
"""

import math
from collections.abc import Iterator
from functools import partial
from numbers import Integral
from typing import NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike

from loopgrad.graph.types import Array
from loopgrad.parallel import World
from loopgrad.pytree import PyTree
from loopgrad.readers import Sound
from loopgrad.readers.arguments import option
from loopgrad.readers.table import counted
from loopgrad.tasks.audio.alignment import measure_delay, shifted
from loopgrad.tasks.audio.model import (
    LONGEST_DELAY,
    MODELS,
    SILENCE,
    AudioModel,
    as_channels,
    check_lengths,
    describe_delay,
    error_at_delay,
    error_to_signal,
    mean_square,
    reference_power,
    without_copies,
)
from loopgrad.tasks.loop import train
from loopgrad.tasks.model import FlowCase, Meta, Model, Weights
from loopgrad.tasks.options import TrainOptions
from loopgrad.tasks.pictures import Curves
from loopgrad.tasks.run import Run
from loopgrad.tasks.scaling import continued_gain, moments, reciprocal
from loopgrad.tasks.score import Score
from loopgrad.tasks.settings import Choices, Settings
from loopgrad.tasks.task import FROM_SCRATCH, Batch, Earlier, Task, fingerprint

WARM_UP = 512  # samples that settle a fresh state before its errors count
SHORTEST = 2048  # samples that can be trained on
UPDATES = 7000  # that the default epochs add up to
UNLIKE_LEVELS = 2.0  # the ratio of amplitudes beyond which two recordings' levels are matched by a gain
PLUG_IN_UNITS = 40  # of the LSTM that GuitarML's Proteus loads
PICTURED_SAMPLES = 400


class _Recordings(NamedTuple):
    """Two recordings in step, ``(T, channels)`` each; the delay that was removed; and notes for the user."""

    inputs: np.ndarray
    targets: np.ndarray
    delay: int
    notes: list[str]


class AudioTask(Task):
    """Trains on a sound and the effect's output. ``delay`` is as for ``train_audio``."""

    model: AudioModel

    def __init__(
        self,
        source: Sound,
        target: Sound,
        choices: Choices,
        delay: int | None = None,
        earlier: Earlier = FROM_SCRATCH,
    ) -> None:
        self.start = earlier.start
        start = earlier.start if isinstance(earlier.start, AudioModel) else None
        if delay is None and earlier.resumed is not None:
            delay = earlier.resumed.meta["delay"]  # Another release may have measured another.
        inputs, targets, delay, self.notes = _line_up(source, target, delay, start)
        if len(inputs) < SHORTEST:
            raise ValueError(f"the sound has {len(inputs):,} samples; training needs at least {SHORTEST:,}")
        self.inputs, self.targets = inputs, targets
        self.split = split = _validation_start(targets)
        self.power = reference_power(targets[:split])
        if earlier.resumed is not None:
            scaling = earlier.resumed.meta
        elif start is not None:
            scaling = _continued_scaling(start, inputs[:split], targets[:split], self.notes)
        else:
            scaling = _scaling(inputs[:split], targets[:split])
        meta = scaling | {"rate": source.rate, "delay": delay, "outputs": targets.shape[1]}

        # A plug-in adds the dry sound at full level. To turn that down, an export needs one unit for itself.
        hidden = PLUG_IN_UNITS if meta["dry_gain"] == 1 else PLUG_IN_UNITS - 1
        defaults: Choices = {"cell": "lstm", "hidden": hidden, "batch": 8, "window": 256, "lr": 0.02}
        sizes = Settings(**defaults | choices)
        self.warm_up = min(WARM_UP, split // 8)
        self.window = min(sizes.window, split // 2)
        self.windows = max(1, (split - self.warm_up) // (sizes.batch * self.window))
        epochs = int(np.clip(UPDATES // self.windows, 4, 200))
        defaults |= {"epochs": epochs, "patience": max(3, epochs // 3), "average": 0.98}
        self.model = AudioModel(Settings(**defaults | choices), meta)
        self.steps_per_epoch = self.windows + 1
        self.fingerprint = fingerprint(inputs, targets, source.rate)

        controls = (
            f"; {counted(inputs.shape[1] - 1, 'more channel')}: controls" if inputs.shape[1] > 1 else ""
        )
        self.notes += [
            f"input channel 1: the sound{controls}",
            f"{split / source.rate:.2f} s at {source.rate} Hz train and the last "
            f"{(len(inputs) - split) / source.rate:.2f} s validate",
        ]
        if mean_square(targets[:split]) <= SILENCE:
            self.notes.append("the target is silent, so the score compares the error with a level of -100 dB")

    def first_weights(self, rng: np.random.Generator) -> Weights:
        """The earlier model's weights, or random ones in which an LSTM's units average over 2 to 30 samples.

        An LSTM's usual start forgets in one or two, and can take long to find an effect's slower parts.
        """
        if self.start is not None:
            return self.start.weights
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
        """One batch that only warms the state up, and then the windows that follow it."""
        rows = self.model.settings.batch
        # Evenly spread stretches from a random offset; those that would overhang an end are moved inside.
        length = self.warm_up + self.windows * self.window
        starts = (np.arange(rows) + rng.uniform(-0.5, 0.5)) * self.split / rows
        position = np.clip(starts.astype(int), 0, self.split - length)
        for number, steps in enumerate([self.warm_up] + [self.window] * self.windows):
            index = position + np.arange(steps)[:, None]
            position = position + steps
            counts = np.full(rows, steps * self.targets.shape[1] if number else 0)
            yield Batch({"x": self.inputs[index], "y": self.targets[index]}, {}, counts, fresh=number == 0)

    def loss(self, weights: Weights, batch: Batch, state: PyTree) -> tuple[Array, PyTree]:
        """The batch's summed squared error over the target's power, and the state for the next window."""
        # Errors are weighed against the whole recording's power, so that a quiet stretch counts little.
        outputs, state = self.model.forward(weights, batch["x"], state)
        return np.sum((outputs - batch["y"]) ** 2) / self.power, state

    def _validation_outputs(self, weights: Weights) -> np.ndarray:
        """The model's outputs on the validation part, with the state warmed up on the samples before it."""
        before = min(self.split, 8 * WARM_UP)
        return self.model.predict(self.inputs[self.split - before :], weights)[before:]

    def validate(self, weights: Weights, world: World) -> Score:
        """The error to signal ratio of these weights on the recording's end. It chooses the best epoch."""
        inputs, targets = self.inputs[self.split :], self.targets[self.split :]
        return error_to_signal(inputs, self._validation_outputs(weights), targets, self.model.meta["delay"])

    def pictures(self, model: Model, validated: Weights) -> list[Curves]:
        """The report's plot of the target, the output and the input, round the loudest validation sample.

        ``validated`` are the best epoch's weights.
        """
        targets = self.targets[self.split :]
        peak, half = int(np.abs(targets[:, 0]).argmax()), PICTURED_SAMPLES // 2
        shown = np.arange(max(0, peak - half), min(len(targets), peak + half))
        time = (self.split + shown) / self.model.meta["rate"]
        signals = {
            "target": targets,
            "model": self._validation_outputs(validated),
            "input": self.inputs[self.split :],
        }
        lines = {name: (time, samples[shown, 0]) for name, samples in signals.items()}
        return [
            Curves("Waveform, at the loudest moment of the validation part", "seconds", "amplitude", lines)
        ]

    def flow_example(self, model: Model) -> FlowCase:
        """The output at the loudest validation sample, whose gradient the report follows back in time."""
        assert isinstance(model, AudioModel)
        return model.flow_at_peak(self.inputs, self.split)


def _line_up(source: Sound, target: Sound, delay: int | None, start: AudioModel | None) -> _Recordings:
    """Checks two recordings, drops channels that are copies, and removes the delay (measured if None)."""
    if source.rate != target.rate:
        raise ValueError(
            f"the sample rates differ: {source.rate} Hz for the input and {target.rate} Hz for the target"
        )
    given_inputs, given_targets = as_channels(source.samples), as_channels(target.samples)
    if start is None:
        inputs, targets = without_copies(given_inputs), without_copies(given_targets)
    else:
        start.check_rate(source.rate, "the sound")
        inputs, targets = start.checked_inputs(given_inputs), start.checked_targets(given_targets)
    notes = []
    for name, given, kept in (("input", given_inputs, inputs), ("target", given_targets, targets)):
        if kept.shape != given.shape:
            notes.append(f"the {name} has equal channels, which are read as one")

    if delay is None:
        delay = measure_delay(inputs[:, 0], targets[:, 0], LONGEST_DELAY * source.rate)
        if delay is None:
            check_lengths(inputs, targets)
            notes.append(
                "no delay between the recordings could be measured; if there is one, give "
                f"{option('delay', metavar='N')}"
            )
        elif start is not None:
            delay = _continued_delay(start, inputs, targets, delay)
    elif not isinstance(delay, Integral) or not -len(inputs) < delay < len(targets):
        raise ValueError(
            f"{option('delay')} must be a whole number of samples, within the recordings, not {delay!r}"
        )
    delay = int(delay or 0)
    if delay:
        notes.append(f"{describe_delay(delay)}; {option('delay', 0)} keeps it")
    inputs, targets = shifted(inputs, targets, delay)
    if len(given_inputs) != len(given_targets):
        notes.append(f"the lengths differ, so the {len(inputs):,} samples that both cover are used")
    return _Recordings(inputs, targets, delay, notes)


def _continued_delay(start: AudioModel, inputs: np.ndarray, targets: np.ndarray, measured: int) -> int:
    """The delay to remove when training goes on from the earlier model ``start``.

    It is the ``measured`` one, unless that model was trained with a smaller delay and fits these recordings
    better with it. The model has then learned to wait out the difference, which removing would spoil.
    """
    trained = start.meta["delay"] or 0
    if trained >= measured:
        return measured
    outputs = start.predict(inputs)
    return min(measured, trained, key=lambda delay: error_at_delay(outputs, targets, delay))


def _validation_start(targets: np.ndarray) -> int:
    """The last tenth validates; more, up to a half, where the recording ends too quietly to be scored."""
    energy = np.cumsum(np.sum(targets**2, axis=1), dtype=np.float64)
    loud_enough = np.searchsorted(energy, 0.98 * energy[-1], side="right")
    return int(np.clip(loud_enough, len(targets) // 2, len(targets) * 9 // 10))


def _scaling(inputs: np.ndarray, targets: np.ndarray) -> Meta:
    """The model's scalings, which let the net read and write numbers near 1 at any recording level.

    The net's output is added to the dry sound. For a much quieter target, the net would first have to cancel
    that sound almost exactly, so the dry sound is turned down to the target's level.
    """
    mean, spread = moments(inputs)
    target_level, dry_level = math.sqrt(reference_power(targets)), math.sqrt(mean_square(inputs[:, 0]))
    dry_gain = target_level / dry_level if UNLIKE_LEVELS * target_level < dry_level else 1.0
    return {
        "mean": mean.tolist(),
        "gain": reciprocal(spread).tolist(),
        "dry_gain": dry_gain,
        "output_scale": float(max(target_level, dry_gain * spread[0])),
    }


def _continued_scaling(start: AudioModel, inputs: np.ndarray, targets: np.ndarray, notes: list[str]) -> Meta:
    """The earlier model's scalings, with its output brought to the new target's level if that is far off."""
    gain = continued_gain(start.meta["gain"], reciprocal(moments(inputs)[1]))
    meta = start.meta | {"gain": gain.tolist()}
    ratio = math.sqrt(reference_power(targets) / reference_power(start.predict(inputs)))
    if 1 / UNLIKE_LEVELS <= ratio <= UNLIKE_LEVELS:
        return meta
    notes.append(
        f"the earlier model's output is changed by {20 * math.log10(ratio):+.1f} dB, to the target's level"
    )
    return meta | {name: ratio * meta[name] for name in ("dry_gain", "output_scale")}


def train_audio(
    samples: ArrayLike,
    target: ArrayLike,
    rate: int = 44_100,
    *,
    delay: int | None = None,
    **options: Unpack[TrainOptions],
) -> Run[AudioModel]:
    """Trains a model of an audio effect, from a sound and the same sound through the effect.

    Args:
        samples: The sound as floats ``(T,)`` or ``(T, channels)``, with full scale at 1. Channels after the
            first are controls, such as a knob.
        target: The effect's output, ``(T,)`` or ``(T, output channels)``.
        rate: The samples in a second.
        delay: The samples by which the target lags the sound, which are removed; by default measured.
        **options: The settings and outputs that all tasks share; see ``TrainOptions``.

    Returns:
        The run, with the trained ``model`` and its validation ``score``, an error to signal ratio.

    Raises:
        ValueError: If the samples are not finite floats, number under 2,048, or cannot be lined up.
        FloatingPointError: If the loss or its gradient stops being finite.

    Examples:
        >>> from loopgrad.tasks.audio import train_audio
        >>> sound = np.random.default_rng(0).uniform(-0.5, 0.5, 4000)
        >>> run = train_audio(sound, np.tanh(6 * sound) / 2, rate=8000, hidden=4, epochs=1)
        >>> run.model.predict(sound).shape
        (4000, 1)
    """
    source, wanted = Sound(np.asarray(samples), rate), Sound(np.asarray(target), rate)
    return train(partial(AudioTask, source, wanted, delay=delay), MODELS, **options)
