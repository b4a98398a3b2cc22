"""Writes Neural Amp Modeler's file: a stack of LSTMs and a linear head, in one flat list of numbers."""

import json
from typing import Any

import numpy as np

from loopgrad.export.audio import dry_gain, plain_weights
from loopgrad.export.trained import TrainedModel
from loopgrad.storage import PathLike, write_atomically

VERSION = "0.5.4"
REFERENCE_DB = -15.0  # the RMS level of the pink noise that Neural Amp Modeler measures loudness with
LOWEST_HZ = 2  # where that noise starts


def to_nam(model: TrainedModel, path: PathLike | None = None) -> dict[str, Any]:
    """Exports an audio model for Neural Amp Modeler's players.

    The scaling is folded into the weights. Our model adds its input to its output and the format cannot, so
    each layer gets one more unit, which carries the sound. ``metadata["loudness"]``, by which players level
    their models, is the RMS in dB of this model's output for one second of pink noise at -15 dB.

    Args:
        model: A trained audio model of LSTM layers, with one channel in and out.
        path: The ``.nam`` file to write, if any.

    Returns:
        The file's JSON object.

    Raises:
        ValueError: If the format cannot hold the model. The message says why, and nothing is written.

    Examples:
        >>> from loopgrad.tasks.audio import train_audio
        >>> sound = np.sin(np.arange(4000) / 9)
        >>> model = train_audio(sound, np.tanh(2 * sound), hidden=4, epochs=1).model
        >>> lg.export.to_nam(model, "amp.nam")["config"]
        {'input_size': 1, 'hidden_size': 5, 'num_layers': 1}
    """
    if reason := _why_unfit(model):
        raise ValueError(f"a .nam file {reason}; export it to .c or .onnx instead")
    weights, layers = plain_weights(model, passed_gain=dry_gain(model)), int(model.settings.layers)
    rnn, arrays = weights.rnn, []
    for layer in range(layers):
        arrays.append(np.hstack([rnn[f"weight_ih_l{layer}"], rnn[f"weight_hh_l{layer}"]]))
        arrays.append(rnn[f"bias_ih_l{layer}"] + rnn[f"bias_hh_l{layer}"])
        arrays.append(np.zeros((2, weights.hidden_size)))  # the first h and c
    arrays += [weights.head["weight"], weights.head["bias"]]
    loudness = _loudness(model)
    result = {
        "version": VERSION,
        "architecture": "LSTM",
        "config": {"input_size": 1, "hidden_size": weights.hidden_size, "num_layers": layers},
        "sample_rate": model.meta["rate"],
        "metadata": {} if loudness is None else {"loudness": loudness},
        "weights": np.concatenate([x.ravel() for x in arrays]).astype(np.float32).tolist(),
    }
    if path is not None:
        write_atomically(path, json.dumps(result, allow_nan=False).encode())
    return result


def _why_unfit(model: TrainedModel) -> str | None:
    """Why the format cannot hold this model, as the end of a sentence. None if it can."""
    if model.kind != "audio":
        return f"holds audio models, and this is a {model.kind} model"
    if model.settings.cell != "lstm":
        return f"holds an LSTM, and this model's cell is {model.settings.cell_name}"
    if (inputs := len(model.meta["mean"])) != 1:
        return f"reads the sound alone, and this model reads {inputs} channels"
    if model.meta["outputs"] != 1:
        return f"holds one output channel, and this model has {model.meta['outputs']}"
    return None


def _loudness(model: TrainedModel) -> float | None:
    """The RMS in dB of the model's output for the reference noise. None if that output is silent."""
    noise = reference_noise(int(model.meta["rate"]))
    outputs, _ = model.forward(model.weights, noise[:, None, None], None, None)
    power = np.mean(np.square(outputs, dtype=float))
    return float(10 * np.log10(power)) if power > 0 else None


def reference_noise(rate: int) -> np.ndarray:
    """One second of pink noise, (rate,), at ``REFERENCE_DB``. It is the same on every call.

    Neural Amp Modeler's trainer uses a recording. This has its level and its spectrum, with other phases.
    """
    hertz = np.arange(LOWEST_HZ, rate // 2 + 1)
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, len(hertz))
    spectrum = np.zeros(rate // 2 + 1, complex)
    spectrum[hertz] = np.exp(1j * phases) / np.sqrt(hertz)  # equal power in each octave
    noise = np.fft.irfft(spectrum, rate)
    return (noise * 10 ** (REFERENCE_DB / 20) / noise.std()).astype(np.float32)
