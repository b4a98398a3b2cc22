"""The model of an audio effect: the dry sound plus a recurrent net's output, sample by sample.

The input's first channel is the *sound*, and any others are *controls*, such as a knob. The *target* is the
effect's output. The score is the *error to signal* ratio (ESR): the error's mean square over the target's.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from loopgrad import nn
from loopgrad.graph.types import Array
from loopgrad.readers import Sound, read_wav
from loopgrad.readers.arguments import option
from loopgrad.readers.source import Source
from loopgrad.readers.table import counted
from loopgrad.runtime.activity import tracked
from loopgrad.show.language import translate
from loopgrad.tasks.audio.alignment import EARLY, measure_delay, shifted
from loopgrad.tasks.model import FlowCase, Model, Weights
from loopgrad.tasks.score import Score

SILENCE = 1e-24  # a mean square of -240 dB, below which a recording is silent
SILENT_REFERENCE = 1e-10  # the mean square, -100 dB, that errors are compared with where the target is silent
CHUNK = 2**17  # samples run at once, which bounds the memory of a long recording
LONGEST_DELAY = 5  # seconds, either way, that are searched
MOST_CHANNELS = 64
SAME = 1e-5  # of a channel's power: two that differ by less, as by dither, are one


class AudioModel(Model):
    """Imitates an audio effect.

    For ``x`` of shape ``(T, B, channels)``, ``forward`` gives
    ``dry_gain * x[..., :1] + output_scale * head(rnn((x - mean) * gain))``. Those four scalings are in
    ``meta``, with the sample ``rate``, the number of ``outputs``, and the ``delay`` that training removed.

    Examples:
        >>> from loopgrad.tasks.audio import train_audio
        >>> sound = np.random.default_rng(0).uniform(-0.5, 0.5, 4000)
        >>> model = train_audio(sound, np.tanh(6 * sound) / 2, rate=8000, hidden=4, epochs=1).model
        >>> model.predict(sound).shape, model.evaluate(sound, np.tanh(6 * sound) / 2).metric
        ((4000, 1), 'esr')
    """

    kind = "audio"

    def predict(self, samples: ArrayLike, weights: Weights | None = None) -> np.ndarray:
        """Plays a sound through the model.

        Args:
            samples: Floats ``(T,)`` or ``(T, channels)``, at the model's rate and with full scale at 1.
            weights: Weights to use in place of the model's own.

        Returns:
            ``(T, output channels)``, in step with the input: the delay that training removed is not put back.

        Raises:
            ValueError: If the samples are not finite floats, or have other channels than the model reads.
        """
        inputs, state, parts = self.checked_inputs(samples), None, []
        for start in tracked(range(0, len(inputs), CHUNK), "Running the model", len(inputs) // CHUNK + 1):
            outputs, state = self.forward(weights or self.weights, inputs[start : start + CHUNK, None], state)
            parts.append(outputs[:, 0])
        return np.concatenate(parts)

    def evaluate(self, samples: ArrayLike, target: ArrayLike, last: int | None = None) -> Score:
        """Scores the model on a sound and the effect's real output.

        The delay of training is removed first, or another where that clearly fits these recordings better.

        Args:
            samples: As for ``predict``.
            target: Floats ``(T,)`` or ``(T, output channels)``.
            last: Score only that many last samples; the earlier ones warm the state up.

        Returns:
            The error to signal ratio, beside that of the input times the best gain.

        Raises:
            ValueError: If the channels are not the model's, or the recordings cannot be lined up.
        """
        inputs, targets = self.checked_inputs(samples), self.checked_targets(target)
        outputs = self.predict(inputs)
        delay = self._best_delay(outputs, targets)
        inputs = shifted(inputs, targets, delay)[0]
        outputs, targets = shifted(outputs, targets, delay)
        if last is not None and not 1 <= last <= len(inputs):
            raise ValueError(f"{option('last')} must be from 1 to the {len(inputs):,} samples that there are")
        scored = slice(-(last or len(inputs)), None)
        score = error_to_signal(inputs[scored], outputs[scored], targets[scored], delay)
        return replace(score, remarks=[describe_delay(delay)] if delay else [])

    @property
    def format_version(self) -> int:
        """The oldest file format that can hold this model. Formats 1 and 2 have no ``dry_gain`` but 1."""
        return 1 if self.meta["dry_gain"] == 1 else 3

    def fresh_weights(self, rng: np.random.Generator) -> Weights:
        """An untrained recurrent layer on all input channels, and a linear head for the output channels."""
        rnn = self.settings.recurrent(len(self.meta["mean"]), rng)
        return {"rnn": rnn, "head": nn.Linear(self.settings.hidden, self.meta["outputs"], rng=rng)}

    def encode(self, weights: Weights, inputs: Array) -> Array:
        """Centres and scales each channel of ``inputs``, so that the net reads numbers of about size 1."""
        return (inputs - np.array(self.meta["mean"], np.float32)) * np.array(self.meta["gain"], np.float32)

    def decode(self, weights: Weights, inputs: Array, ys: Array, lengths: Array | None) -> Array:
        """The output sound: the input sound times its gain, plus the scaled head of the net's ``ys``."""
        dry = inputs[..., :1]
        if self.meta["dry_gain"] != 1:
            dry = self.meta["dry_gain"] * dry
        return dry + self.meta["output_scale"] * weights["head"](ys)

    def example_input(self) -> np.ndarray:
        """Silence of 3 steps and 2 rows, from which exporters take the shape and type of the inputs."""
        return np.zeros((3, 2, len(self.meta["mean"])), np.float32)

    def checked_inputs(self, samples: ArrayLike) -> np.ndarray:
        """The samples as ``(T, channels)`` with the model's input channels, or an error."""
        given, count = as_channels(samples), len(self.meta["mean"])
        inputs = given if given.shape[1] == count else without_copies(given)
        if inputs.shape[1] != count:
            raise ValueError(
                f"the input has {counted(given.shape[1], 'channel')}, but the model reads "
                f"{count}: the sound, then any controls"
            )
        return inputs

    def checked_targets(self, samples: ArrayLike) -> np.ndarray:
        """The samples as ``(T, channels)`` with the model's output channels, or an error."""
        given, count = as_channels(samples), self.meta["outputs"]
        targets = given if given.shape[1] == count else without_copies(given)
        if targets.shape[1] != count:
            raise ValueError(f"the target has {counted(given.shape[1], 'channel')}, not {count}")
        return targets

    def _best_delay(self, outputs: np.ndarray, targets: np.ndarray) -> int:
        """The delay to score with: that of training, unless another fits these recordings clearly better."""
        if self.meta["delay"] is None and len(outputs) == len(targets):
            return 0  # A model of format 1 has learned its delay.
        trained, candidates = self.meta["delay"] or 0, [0]
        measured = measure_delay(outputs[:, 0], targets[:, 0], LONGEST_DELAY * self.meta["rate"])
        if measured is None:
            check_lengths(outputs, targets)
        else:  # What is measured errs early, on purpose. Here it is the best match that counts.
            candidates += range(measured - 4, measured + EARLY + 1)
        errors = {delay: error_at_delay(outputs, targets, delay) for delay in (*candidates, trained)}
        best = min(candidates, key=errors.__getitem__)
        return best if errors[best] < 0.7 * errors[trained] else trained

    def check_rate(self, rate: int, name: object) -> None:
        """Refuses a recording, called ``name`` in the message, whose sample rate is not the model's."""
        if rate != self.meta["rate"]:
            raise ValueError(
                f"{name} is sampled at {rate} Hz, but the model at {self.meta['rate']} Hz; resample it"
            )

    def _read(self, source: Source) -> np.ndarray:
        """A file's samples, which must have the model's rate."""
        sound = read_wav(source.path)
        self.check_rate(sound.rate, source.path)
        return sound.samples

    def evaluate_file(self, source: Source, target: Source | None = None, last: int | None = None) -> Score:
        """Scores the model for ``loopgrad evaluate``, on WAV files of a sound and the effect's output.

        With ``last``, only that many last samples are scored.
        """
        if target is None:
            raise ValueError(
                "an audio model is scored on two files: loopgrad evaluate MODEL INPUT.wav TARGET.wav"
            )
        return self.evaluate(self._read(source), self._read(target), last)

    def predict_file(self, source: Source) -> tuple[Sound, list[str]]:
        """The sound that ``loopgrad predict`` writes, and no notes."""
        return Sound(self.predict(self._read(source)), self.meta["rate"]), []

    def flow_case(self, source: str | Source) -> FlowCase:
        """The output at a WAV file's loudest sample, whose gradient ``loopgrad flow`` follows back.

        A ``str`` is text that the user typed and that names no file, which only models of text can use.
        """
        if isinstance(source, str):
            raise ValueError(f"an audio model follows a WAV file, and there is no file {source!r}")
        return self.flow_at_peak(self._read(source))

    def flow_at_peak(self, samples: np.ndarray, start: int = 0) -> FlowCase:
        """The output at the loudest sample from ``start`` on, as a function of the two windows before it.

        ``loopgrad flow`` and the report follow its gradient back in time, to show how long the model's memory
        is. A window is the number of samples that training backpropagates through.
        """
        samples = self.checked_inputs(samples)
        steps = min(2 * self.settings.window, len(samples))
        start = max(start, steps - 1)
        end = start + 1 + int(np.abs(samples[start:, 0]).argmax())

        def output(weights: Weights, inputs: Array) -> Array:
            return np.sum(self.forward(weights, inputs)[0][-1])

        seconds = (end - 1) / self.meta["rate"]
        description = translate("the output at the loudest sample, {seconds:.3f} s in", seconds=seconds)
        return FlowCase(output, (self.weights, samples[end - steps : end, None]), None, description)


MODELS = (AudioModel,)


def as_channels(samples: ArrayLike) -> np.ndarray:
    """Checks that samples are finite floats, and gives them as float32 ``(T, channels)``."""
    array = np.asarray(samples)
    if array.ndim not in (1, 2) or not array.size or (array.ndim == 2 and array.shape[1] > MOST_CHANNELS):
        raise ValueError(
            f"sound has the shape (samples,) or (samples, up to {MOST_CHANNELS} channels), not {array.shape}"
        )
    if array.dtype.kind != "f" or not np.isfinite(array).all():
        raise ValueError("sound must be finite floats, with full scale at 1; divide 16-bit integers by 32768")
    return array.reshape(len(array), -1).astype(np.float32, copy=False)


def without_copies(samples: np.ndarray) -> np.ndarray:
    """Drops the channels that repeat the first, as those of a mono sound saved in stereo do."""
    first, *others = samples.T
    least = SAME * np.sum(first**2, dtype=float)
    differs = [np.sum((channel - first) ** 2, dtype=float) > least for channel in others]
    return samples[:, [True, *differs]]


def check_lengths(inputs: np.ndarray, targets: np.ndarray) -> None:
    """Refuses recordings whose lengths differ by over a tenth, for when no delay shows that they match."""
    if abs(len(inputs) - len(targets)) > len(inputs) / 10:
        raise ValueError(
            f"the lengths differ: {len(inputs):,} samples of input and {len(targets):,} of target, and no "
            "delay lines them up; if they are of one performance, cut them to match, or train with "
            f"{option('delay', metavar='N')}"
        )


def describe_delay(delay: int) -> str:
    """The note on a delay that is not 0."""
    verb = "lags" if delay > 0 else "leads"
    return f"the target {verb} by {counted(abs(delay), 'sample')}, which is removed"


def mean_square(samples: np.ndarray) -> float:
    """The power of a recording, summed in float64."""
    return float(np.mean(np.square(samples, dtype=np.float64)))


def reference_power(targets: np.ndarray) -> float:
    """The mean square that errors are divided by: the target's, however quiet, unless it is silent."""
    power = mean_square(targets)
    return power if power > SILENCE else SILENT_REFERENCE


def error_at_delay(outputs: np.ndarray, targets: np.ndarray, delay: int) -> float:
    """The error to signal ratio once the targets are moved ``delay`` samples earlier.

    Callers compare it for several delays, to choose the one that lines two recordings up best.
    """
    outputs, targets = shifted(outputs, targets, delay)
    return mean_square(outputs - targets) / reference_power(targets) if len(targets) else math.inf


def error_to_signal(inputs: np.ndarray, outputs: np.ndarray, targets: np.ndarray, delay: int) -> Score:
    """Scores outputs that are in step with their targets, beside the dry sound times its best gain."""
    dry, targets = inputs[:, :1].astype(np.float64), targets.astype(np.float64)
    best_gain = np.mean(dry * targets, axis=0) / (mean_square(dry) or 1)
    power = reference_power(targets)
    value, baseline = (mean_square(guess - targets) / power for guess in (outputs, best_gain * dry))
    return Score("esr", value, baseline, len(targets), "the best plain gain", extra={"delay": delay})
