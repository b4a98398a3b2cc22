"""A model of an audio effect, sample by sample: the first input channel plus a recurrent net's output."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from loopgrad import nn
from loopgrad.activity import tracked
from loopgrad.readers import Sound, read_wav
from loopgrad.readers.table import counted
from loopgrad.tasks.columns import moments, reciprocal
from loopgrad.tasks.loop import Run, train
from loopgrad.tasks.model import FlowCase, Model, Weights
from loopgrad.tasks.pictures import Curves
from loopgrad.tasks.settings import Settings
from loopgrad.tasks.source import Source
from loopgrad.tasks.task import Batch, Score, Task, fingerprint

if TYPE_CHECKING:
    from loopgrad.parallel import World

SILENCE = 1e-10  # a mean square of -100 dB, added to the signal's so that the ratio is always finite
WARM_UP = 512  # samples that settle a fresh state before its errors count
CHUNK = 2**17  # samples run at once, which bounds the memory of a long recording
SHORTEST = 2048
UPDATES = 3500


class AudioModel(Model):
    """``out = x[..., :1] + output_scale * head(rnn((x - mean) * gain))`` for x of shape (T, B, channels)."""

    kind = "audio"

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        rnn = self.settings.recurrent(len(self.meta["mean"]), rng)
        return {"rnn": rnn, "head": nn.Linear(self.settings.hidden, self.meta["outputs"], rng=rng)}

    def encode(self, weights: Weights, inputs: Any) -> Any:
        return (inputs - np.array(self.meta["mean"], np.float32)) * np.array(self.meta["gain"], np.float32)

    def decode(self, weights: Weights, inputs: Any, ys: Any, lengths: Any) -> Any:
        return inputs[..., :1] + self.meta["output_scale"] * weights["head"](ys)

    def example_input(self) -> np.ndarray:
        return np.zeros((3, 2, len(self.meta["mean"])), np.float32)

    def predict(self, samples: Any, weights: Weights | None = None) -> np.ndarray:
        """The effect on samples (T,) or (T, channels), as (T, output channels)."""
        samples, state, parts = _channels(samples), None, []
        if samples.shape[1] != len(self.meta["mean"]):
            raise ValueError(
                f"the input has {counted(samples.shape[1], 'channel')}, but the model reads "
                f"{len(self.meta['mean'])}: the sound, then any controls"
            )
        for start in tracked(range(0, len(samples), CHUNK), "Running the model", len(samples) // CHUNK + 1):
            outputs, state = self.forward(
                weights or self.weights, samples[start : start + CHUNK, None], state
            )
            parts.append(outputs[:, 0])
        return np.concatenate(parts)

    def evaluate(self, samples: Any, target: Any, last: int | None = None) -> Score:
        """The score on the ``last`` samples, or on all."""
        samples, target = _pair(Sound(samples, 1), Sound(target, 1))
        if target.shape[1] != self.meta["outputs"]:
            raise ValueError(f"the target has {target.shape[1]} channels, not {self.meta['outputs']}")
        if last is not None and not 1 <= last <= len(samples):
            raise ValueError(f"--last must be from 1 to the {len(samples):,} samples that there are")
        scored = slice(-(last or len(samples)), None)
        return _score(samples[scored], self.predict(samples)[scored], target[scored])

    def read(self, source: Source) -> Sound:
        sound = read_wav(source.path)
        if sound.rate != self.meta["rate"]:
            raise ValueError(
                f"{source.path} is sampled at {sound.rate} Hz, but the model at {self.meta['rate']} Hz; "
                "resample it"
            )
        return sound

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        if target is None:
            raise ValueError(
                "an audio model is scored on two files: loopgrad evaluate MODEL INPUT.wav TARGET.wav"
            )
        return self.evaluate(*_pair(self.read(source), self.read(target)), last)

    def predict_file(self, source: Source) -> tuple[Sound, list[str]]:
        return Sound(self.predict(self.read(source).samples), self.meta["rate"]), []

    def flow_case(self, source: str | Source) -> FlowCase:
        if isinstance(source, str):
            raise ValueError(f"an audio model follows a WAV file, and there is no file {source!r}")
        return self.flow_at_peak(self.read(source).samples)

    def flow_at_peak(self, samples: np.ndarray, start: int = 0) -> FlowCase:
        """The gradient of the output at the loudest sample from ``start`` on, over two windows."""
        steps = min(2 * self.settings.window, len(samples))
        start = max(start, steps - 1)
        end = start + 1 + int(np.abs(samples[start:, 0]).argmax())
        self.predict(samples[:1])  # checks the channels

        def output(weights: Weights, inputs: np.ndarray) -> Any:
            return np.sum(self.forward(weights, inputs)[0][-1])

        description = f"the output at the loudest sample, {(end - 1) / self.meta['rate']:.3f} s in"
        return FlowCase(output, (self.weights, samples[end - steps : end, None]), None, description)


class AudioTask(Task):
    model: AudioModel

    def __init__(self, source: Sound, target: Sound, choices: dict[str, Any]) -> None:
        self.inputs, self.targets = inputs, targets = _pair(source, target)
        if len(inputs) < SHORTEST:
            raise ValueError(f"the sound has {len(inputs):,} samples; training needs at least {SHORTEST:,}")
        self.cut = cut = _validation_start(targets)
        mean, spread = moments(inputs[:cut])
        self.power = float(np.mean(targets[:cut] ** 2, dtype=np.float64)) + SILENCE
        meta = {
            "rate": source.rate,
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
        return _score(*self._validation(weights))

    def pictures(self, weights: Weights) -> list[Curves]:
        inputs, outputs, targets = self._validation(weights)
        peak = int(np.abs(targets[:, 0]).argmax())
        shown = np.arange(max(0, peak - 200), min(len(targets), peak + 200))
        time = (self.cut + shown) / self.model.meta["rate"]
        signals = {"target": targets, "model": outputs, "input": inputs}
        lines = {name: (time, samples[shown, 0]) for name, samples in signals.items()}
        return [
            Curves("Waveform, at the loudest moment of the validation part", "seconds", "amplitude", lines)
        ]

    def flow_example(self, model: AudioModel) -> FlowCase:
        return model.flow_at_peak(self.inputs, self.cut)


def _channels(samples: Any) -> np.ndarray:
    samples = np.asarray(samples)
    if samples.ndim not in (1, 2) or not samples.size or (samples.ndim == 2 and samples.shape[1] > 64):
        raise ValueError(
            f"sound has the shape (samples,) or (samples, up to 64 channels), not {samples.shape}"
        )
    if samples.dtype.kind != "f" or not np.isfinite(samples).all():
        raise ValueError("sound must be finite floats, with full scale at 1; divide 16-bit integers by 32768")
    return samples.reshape(len(samples), -1).astype(np.float32, copy=False)


def _pair(source: Sound, target: Sound) -> tuple[np.ndarray, np.ndarray]:
    if source.rate != target.rate:
        raise ValueError(
            f"the sample rates differ: {source.rate} Hz for the input and {target.rate} Hz for the target"
        )
    inputs, targets = _channels(source.samples), _channels(target.samples)
    if len(inputs) != len(targets):
        raise ValueError(
            f"the lengths differ: {len(inputs):,} samples of input and {len(targets):,} of target; "
            "they must line up sample for sample"
        )
    return inputs, targets


def _validation_start(targets: np.ndarray) -> int:
    """The last tenth validates; more, up to a half, where the recording ends too quietly to be scored."""
    energy = np.cumsum(np.sum(targets**2, axis=1), dtype=np.float64)
    loud_enough = np.searchsorted(energy, 0.98 * energy[-1], side="right")
    return int(np.clip(loud_enough, len(targets) // 2, len(targets) * 9 // 10))


def _score(inputs: np.ndarray, outputs: np.ndarray, targets: np.ndarray) -> Score:
    dry, targets = inputs[:, :1].astype(np.float64), targets.astype(np.float64)
    gain = np.mean(dry * targets, axis=0) / (np.mean(dry**2) or 1)
    errors = (np.mean((guess - targets) ** 2) for guess in (outputs, gain * dry))
    value, baseline = (float(error / (np.mean(targets**2) + SILENCE)) for error in errors)
    return Score("esr", value, baseline, len(targets), "the best plain gain")


def train_audio(samples: Any, target: Any, rate: int = 44_100, **options: Any) -> Run:
    """Trains on float samples, (T,) or (T, channels); channels after the first are controls.

    ``options`` are those of ``loopgrad.tasks.loop.train``.
    """
    return train(partial(AudioTask, Sound(samples, rate), Sound(target, rate)), **options)
