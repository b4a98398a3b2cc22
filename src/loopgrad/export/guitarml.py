"""Writes the JSON that GuitarML's plug-ins load: one recurrent layer and a linear one, added to the input."""

import json
from typing import Any

import numpy as np

from loopgrad.export.audio import dry_gain, plain_weights
from loopgrad.export.trained import TrainedModel
from loopgrad.readers.arguments import option
from loopgrad.storage import PathLike, write_atomically

_PLUG_IN_RATE = 44_100
_PLUG_IN_SIZES = {"Proteus": 40, "NeuralPi": 20}  # each is compiled for an LSTM of so many units


def to_guitarml(model: TrainedModel, path: PathLike | None = None) -> dict[str, Any]:
    """Exports an audio model in the ``SimpleRNN`` format of GuitarML's plug-ins.

    The scaling is folded into the weights. The plug-ins add all of their input to their output, so a model
    that adds less gets one more unit, which takes the rest away again.

    Args:
        model: A trained audio model with one LSTM or GRU layer and one output channel.
        path: The ``.json`` file to write, if any.

    Returns:
        The file's JSON object.

    Raises:
        ValueError: If the format cannot hold the model. The message says why, and nothing is written.

    Examples:
        >>> from loopgrad.tasks.audio import train_audio
        >>> sound = np.sin(np.arange(4000) / 9)
        >>> model = train_audio(sound, np.tanh(2 * sound), hidden=4, epochs=1).model
        >>> lg.export.to_guitarml(model, "amp.json")["model_data"]["unit_type"]
        'LSTM'
    """
    if reason := _why_unfit(model):
        raise ValueError(f"GuitarML's JSON {reason}; export it to .onnx instead")
    weights = plain_weights(model, passed_gain=dry_gain(model) - 1)
    arrays = {f"rec.{name}": x for name, x in weights.rnn.items()}
    arrays |= {f"lin.{name}": x for name, x in weights.head.items()}
    result = {
        "model_data": {
            "model": "SimpleRNN",
            "input_size": len(model.meta["mean"]),
            "skip": 1,
            "output_size": 1,
            "unit_type": model.settings.cell_name.upper(),
            "num_layers": 1,
            "hidden_size": weights.hidden_size,
            "bias_fl": True,
        },
        "state_dict": {name: x.astype(np.float32).tolist() for name, x in arrays.items()},
    }
    if path is not None:
        write_atomically(path, json.dumps(result, allow_nan=False).encode())
    return result


def _why_unfit(model: TrainedModel) -> str | None:
    """Why the format cannot hold this model, as the end of a sentence. None if it can."""
    settings = model.settings
    if model.kind != "audio":
        return f"holds audio models, and this is a {model.kind} model"
    if settings.cell not in ("lstm", "gru"):
        return f"holds an LSTM or a GRU, and this model's cell is {settings.cell_name}"
    if settings.layers != 1:
        return f"holds one recurrent layer, and this model has {settings.layers}"
    if model.meta["outputs"] != 1:
        return f"holds one output channel, and this model has {model.meta['outputs']}"
    return None


def plug_ins(model: TrainedModel) -> str:
    """Says which of GuitarML's plug-ins can load the file that ``to_guitarml`` writes for a model.

    Args:
        model: A model that ``to_guitarml`` accepts.

    Returns:
        A few sentences for the user. If no plug-in fits, they say which options to train with.

    Examples:
        >>> from loopgrad.tasks.audio import train_audio
        >>> sound = np.sin(np.arange(4000) / 9)
        >>> lg.export.plug_ins(train_audio(sound, np.tanh(2 * sound), hidden=4, epochs=1).model)
        "No ready-made plug-in takes this LSTM of 4: Proteus needs cell='lstm' with hidden=40, and ..."
    """
    cell, controls, rate = model.settings.cell_name, len(model.meta["mean"]) - 1, model.meta["rate"]
    added_units = 0 if dry_gain(model) == 1 else 1
    units = model.settings.hidden + added_units
    taker = next((name for name, size in _PLUG_IN_SIZES.items() if (cell, units) == ("lstm", size)), None)
    if taker is None:
        needs = [
            f"{name} needs {option('cell', 'lstm')} with {option('hidden', size - added_units)}"
            for name, size in _PLUG_IN_SIZES.items()
        ]
        return f"No ready-made plug-in takes this {cell.upper()} of {units}: {', and '.join(needs)}."
    if controls > 1:
        return f"{taker} does not take it: it reads at most one control, and this model has {controls}."
    sentences = [f"{taker} takes this size, an LSTM of {units}."]
    if controls:
        sentences.append("It sets the model's one control from its gain knob, between 0 and 1.")
    if rate != _PLUG_IN_RATE:
        sentences.append(
            f"But it is made for {_PLUG_IN_RATE:,} Hz, and this model learned at {rate:,} Hz, "
            "so it will sound off."
        )
    return " ".join(sentences)
