"""A model of an audio effect, sample by sample: the first input channel plus a recurrent net's output."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from loopgrad import nn
from loopgrad.readers import Sound, read_wav
from loopgrad.readers.table import counted
from loopgrad.runtime.activity import tracked
from loopgrad.tasks.alignment import measure_delay, shifted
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
LONGEST_DELAY = 5  # seconds, either way, that are searched
SAME = 1e-5  # of a channel's power: two that differ by less, as by dither, are one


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

    def _inputs(self, samples: Any) -> np.ndarray:
        samples, count = _channels(samples), len(self.meta["mean"])
        inputs = samples if samples.shape[1] == count else _without_copies(samples)
        if inputs.shape[1] != count:
            raise ValueError(
                f"the input has {counted(samples.shape[1], 'channel')}, but the model reads "
                f"{count}: the sound, then any controls"
            )
        return inputs

    def predict(self, samples: Any, weights: Weights | None = None) -> np.ndarray:
        """The effect on samples (T,) or (T, channels), as (T, output channels), with no delay."""
        samples, state, parts = self._inputs(samples), None, []
        for start in tracked(range(0, len(samples), CHUNK), "Running the model", len(samples) // CHUNK + 1):
            outputs, state = self.forward(
                weights or self.weights, samples[start : start + CHUNK, None], state
            )
            parts.append(outputs[:, 0])
        return np.concatenate(parts)

    def evaluate(self, samples: Any, target: Any, last: int | None = None) -> Score:
        """The score on the ``last`` samples that the recordings share, or on all."""
        inputs, target = self._inputs(samples), _channels(target)
        targets = target if target.shape[1] == self.meta["outputs"] else _without_copies(target)
        if targets.shape[1] != self.meta["outputs"]:
            raise ValueError(f"the target has {target.shape[1]} channels, not {self.meta['outputs']}")
        outputs = self.predict(inputs)
        delay = self._delay(outputs, targets)
        inputs, outputs, targets = shifted(inputs, targets, delay)[0], *shifted(outputs, targets, delay)
        if last is not None and not 1 <= last <= len(inputs):
            raise ValueError(f"--last must be from 1 to the {len(inputs):,} samples that there are")
        scored = slice(-(last or len(inputs)), None)
        score = _score(inputs[scored], outputs[scored], targets[scored], delay)
        return replace(score, remarks=[_describe(delay)] if delay else [])

    def _delay(self, outputs: np.ndarray, targets: np.ndarray) -> int:
        """The delay of training, unless these recordings clearly have another."""
        usual = self.meta.get("delay")
        if usual is None and len(outputs) == len(targets):  # a model of format 1 has learned its delay
            return 0
        found = measure_delay(outputs[:, 0], targets[:, 0], LONGEST_DELAY * self.meta["rate"])
        if found is None:
            _check_lengths(outputs, targets)

        def error(delay: int) -> float:
            a, b = shifted(outputs, targets, delay)
            return float(np.mean((a - b) ** 2) / (np.mean(b**2) + SILENCE)) if len(a) else math.inf

        near = range(
            -4, 5
        )  # What is measured is the response's start; here it is the best match that counts.
        other = min([0, *(() if found is None else (found + step for step in near))], key=error)
        return other if error(other) < 0.7 * error(usual or 0) else usual or 0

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
        return self.evaluate(self.read(source).samples, self.read(target).samples, last)

    def predict_file(self, source: Source) -> tuple[Sound, list[str]]:
        return Sound(self.predict(self.read(source).samples), self.meta["rate"]), []

    def flow_case(self, source: str | Source) -> FlowCase:
        if isinstance(source, str):
            raise ValueError(f"an audio model follows a WAV file, and there is no file {source!r}")
        return self.flow_at_peak(self.read(source).samples)

    def flow_at_peak(self, samples: np.ndarray, start: int = 0) -> FlowCase:
        """The gradient of the output at the loudest sample from ``start`` on, over two windows."""
        samples = self._inputs(samples)
        steps = min(2 * self.settings.window, len(samples))
        start = max(start, steps - 1)
        end = start + 1 + int(np.abs(samples[start:, 0]).argmax())

        def output(weights: Weights, inputs: np.ndarray) -> Any:
            return np.sum(self.forward(weights, inputs)[0][-1])

        description = f"the output at the loudest sample, {(end - 1) / self.meta['rate']:.3f} s in"
        return FlowCase(output, (self.weights, samples[end - steps : end, None]), None, description)


class AudioTask(Task):
    model: AudioModel

    def __init__(
        self, source: Sound, target: Sound, choices: dict[str, Any], delay: int | None = None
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
        return _score(*self._validation(weights), self.model.meta["delay"])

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


def _without_copies(samples: np.ndarray) -> np.ndarray:
    """Without the channels that repeat the first, as a mono sound saved in stereo does."""
    first = samples[:, 0]
    least = SAME * np.sum(first**2, dtype=float)
    return samples[
        :, [not i or np.sum((x - first) ** 2, dtype=float) > least for i, x in enumerate(samples.T)]
    ]


def _pair(source: Sound, target: Sound, delay: int | None) -> tuple[np.ndarray, np.ndarray, int, list[str]]:
    """The recordings lined up, the delay between them, and notes on what was done."""
    if source.rate != target.rate:
        raise ValueError(
            f"the sample rates differ: {source.rate} Hz for the input and {target.rate} Hz for the target"
        )
    given = {"input": _channels(source.samples), "target": _channels(target.samples)}
    inputs, targets = kept = [_without_copies(samples) for samples in given.values()]
    notes = [
        f"the {name} has equal channels, which are read as one"
        for (name, before), after in zip(given.items(), kept)
        if after.shape != before.shape
    ]
    if delay is None:
        delay = measure_delay(inputs[:, 0], targets[:, 0], LONGEST_DELAY * source.rate)
        if delay is None:
            _check_lengths(inputs, targets)
            notes.append("no delay between the recordings could be measured; if there is one, give --delay N")
    elif not isinstance(delay, Integral) or not -len(inputs) < delay < len(targets):
        raise ValueError(f"--delay must be a whole number of samples, within the recordings, not {delay!r}")
    delay = int(delay or 0)
    notes += [f"{_describe(delay)}; --delay 0 keeps it"] if delay else []
    inputs, targets = shifted(inputs, targets, delay)
    if len(given["input"]) != len(given["target"]):
        notes.append(f"the lengths differ, so the {len(inputs):,} samples that both cover are used")
    return inputs, targets, delay, notes


def _check_lengths(inputs: np.ndarray, targets: np.ndarray) -> None:
    """Where nothing shows that two recordings belong together, their lengths must."""
    if abs(len(inputs) - len(targets)) > len(inputs) / 10:
        raise ValueError(
            f"the lengths differ: {len(inputs):,} samples of input and {len(targets):,} of target, and no "
            "delay lines them up; if they are of one performance, cut them to match, or train with --delay N"
        )


def _describe(delay: int) -> str:
    return (
        f"the target {'lags' if delay > 0 else 'leads'} by {counted(abs(delay), 'sample')}, which is removed"
    )


def _validation_start(targets: np.ndarray) -> int:
    """The last tenth validates; more, up to a half, where the recording ends too quietly to be scored."""
    energy = np.cumsum(np.sum(targets**2, axis=1), dtype=np.float64)
    loud_enough = np.searchsorted(energy, 0.98 * energy[-1], side="right")
    return int(np.clip(loud_enough, len(targets) // 2, len(targets) * 9 // 10))


def _score(inputs: np.ndarray, outputs: np.ndarray, targets: np.ndarray, delay: int) -> Score:
    dry, targets = inputs[:, :1].astype(np.float64), targets.astype(np.float64)
    gain = np.mean(dry * targets, axis=0) / (np.mean(dry**2) or 1)
    errors = (np.mean((guess - targets) ** 2) for guess in (outputs, gain * dry))
    value, baseline = (float(error / (np.mean(targets**2) + SILENCE)) for error in errors)
    return Score("esr", value, baseline, len(targets), "the best plain gain", extra={"delay": delay})


def train_audio(
    samples: Any, target: Any, rate: int = 44_100, *, delay: int | None = None, **options: Any
) -> Run:
    """Trains on float samples, (T,) or (T, channels); channels after the first are controls.

    ``delay`` is the samples by which the target lags, and is measured if None.
    ``options`` are those of ``loopgrad.tasks.loop.train``.
    """
    return train(partial(AudioTask, Sound(samples, rate), Sound(target, rate), delay=delay), **options)
