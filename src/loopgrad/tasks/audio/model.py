"""A model of an audio effect, sample by sample: the first input channel plus a recurrent net's output."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from loopgrad import nn
from loopgrad.readers import Sound, read_wav
from loopgrad.readers.source import Source
from loopgrad.readers.table import counted
from loopgrad.runtime.activity import tracked
from loopgrad.tasks.audio.alignment import measure_delay, shifted
from loopgrad.tasks.model import FlowCase, Model, Weights
from loopgrad.tasks.score import Score

if TYPE_CHECKING:
    pass

SILENCE = 1e-10  # a mean square of -100 dB, added to the signal's so that the ratio is always finite
CHUNK = 2**17  # samples run at once, which bounds the memory of a long recording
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
        samples, count = as_channels(samples), len(self.meta["mean"])
        inputs = samples if samples.shape[1] == count else without_copies(samples)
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
        inputs, target = self._inputs(samples), as_channels(target)
        targets = target if target.shape[1] == self.meta["outputs"] else without_copies(target)
        if targets.shape[1] != self.meta["outputs"]:
            raise ValueError(f"the target has {target.shape[1]} channels, not {self.meta['outputs']}")
        outputs = self.predict(inputs)
        delay = self._delay(outputs, targets)
        inputs, outputs, targets = shifted(inputs, targets, delay)[0], *shifted(outputs, targets, delay)
        if last is not None and not 1 <= last <= len(inputs):
            raise ValueError(f"--last must be from 1 to the {len(inputs):,} samples that there are")
        scored = slice(-(last or len(inputs)), None)
        score = error_to_signal(inputs[scored], outputs[scored], targets[scored], delay)
        return replace(score, remarks=[describe_delay(delay)] if delay else [])

    def _delay(self, outputs: np.ndarray, targets: np.ndarray) -> int:
        """The delay of training, unless these recordings clearly have another."""
        usual = self.meta["delay"]
        if usual is None and len(outputs) == len(targets):  # a model of format 1 has learned its delay
            return 0
        found = measure_delay(outputs[:, 0], targets[:, 0], LONGEST_DELAY * self.meta["rate"])
        if found is None:
            check_lengths(outputs, targets)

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


def as_channels(samples: Any) -> np.ndarray:
    samples = np.asarray(samples)
    if samples.ndim not in (1, 2) or not samples.size or (samples.ndim == 2 and samples.shape[1] > 64):
        raise ValueError(
            f"sound has the shape (samples,) or (samples, up to 64 channels), not {samples.shape}"
        )
    if samples.dtype.kind != "f" or not np.isfinite(samples).all():
        raise ValueError("sound must be finite floats, with full scale at 1; divide 16-bit integers by 32768")
    return samples.reshape(len(samples), -1).astype(np.float32, copy=False)


def without_copies(samples: np.ndarray) -> np.ndarray:
    """Without the channels that repeat the first, as a mono sound saved in stereo does."""
    first = samples[:, 0]
    least = SAME * np.sum(first**2, dtype=float)
    return samples[
        :, [not i or np.sum((x - first) ** 2, dtype=float) > least for i, x in enumerate(samples.T)]
    ]


def check_lengths(inputs: np.ndarray, targets: np.ndarray) -> None:
    """Where nothing shows that two recordings belong together, their lengths must."""
    if abs(len(inputs) - len(targets)) > len(inputs) / 10:
        raise ValueError(
            f"the lengths differ: {len(inputs):,} samples of input and {len(targets):,} of target, and no "
            "delay lines them up; if they are of one performance, cut them to match, or train with --delay N"
        )


def describe_delay(delay: int) -> str:
    return (
        f"the target {'lags' if delay > 0 else 'leads'} by {counted(abs(delay), 'sample')}, which is removed"
    )


def error_to_signal(inputs: np.ndarray, outputs: np.ndarray, targets: np.ndarray, delay: int) -> Score:
    dry, targets = inputs[:, :1].astype(np.float64), targets.astype(np.float64)
    gain = np.mean(dry * targets, axis=0) / (np.mean(dry**2) or 1)
    errors = (np.mean((guess - targets) ** 2) for guess in (outputs, gain * dry))
    value, baseline = (float(error / (np.mean(targets**2) + SILENCE)) for error in errors)
    return Score("esr", value, baseline, len(targets), "the best plain gain", extra={"delay": delay})
