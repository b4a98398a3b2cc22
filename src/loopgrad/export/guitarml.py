"""The JSON that GuitarML's plug-ins load: one recurrent layer and a linear one, added to the first input."""

import json
from typing import Any

import numpy as np

from loopgrad.storage import PathLike, write_atomically

_RATE = 44_100
_PLUG_INS = {"Proteus": 40, "NeuralPi": 20}  # each is compiled for an LSTM of one size


def _obstacle(model: Any) -> str | None:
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


def to_guitarml(model: Any, path: PathLike | None = None) -> dict[str, Any]:
    """The JSON object of a trained audio model, with its scaling folded into the weights."""
    if obstacle := _obstacle(model):
        raise ValueError(f"GuitarML's JSON {obstacle}; export it to .onnx instead")
    weights = {f"rec.{name}": x.astype(float) for name, x in model.weights["rnn"].state_dict().items()}
    weights["rec.weight_ih_l0"] *= np.array(model.meta["gain"], np.float32)
    weights["rec.bias_ih_l0"] -= weights["rec.weight_ih_l0"] @ np.array(model.meta["mean"], np.float32)
    for name, x in model.weights["head"].state_dict().items():
        weights[f"lin.{name}"] = model.meta["output_scale"] * x.astype(float)
    result = {
        "model_data": {
            "model": "SimpleRNN",
            "input_size": len(model.meta["mean"]),
            "skip": 1,
            "output_size": 1,
            "unit_type": model.settings.cell.upper(),
            "num_layers": 1,
            "hidden_size": int(model.settings.hidden),
            "bias_fl": True,
        },
        "state_dict": {name: x.astype(np.float32).tolist() for name, x in weights.items()},
    }
    if path is not None:
        write_atomically(path, json.dumps(result, allow_nan=False).encode())
    return result


def plug_ins(model: Any) -> str:
    """Which plug-ins take a model of this size, in words."""
    settings, inputs, rate = model.settings, len(model.meta["mean"]), model.meta["rate"]
    takers = [name for name, size in _PLUG_INS.items() if (settings.cell, settings.hidden) == ("lstm", size)]
    if not takers:
        sizes = ", and ".join(f"{name} needs --cell lstm --hidden {size}" for name, size in _PLUG_INS.items())
        return f"No ready-made plug-in takes this {settings.cell.upper()} of {settings.hidden}: {sizes}."
    words = f"{takers[0]} takes this size, an LSTM of {settings.hidden}."
    if inputs > 1:
        words += f" It must be a version that reads {inputs} inputs: the sound, and then each control."
    if rate != _RATE:
        words += (
            f" But it is made for {_RATE:,} Hz, and this model learned at {rate:,} Hz, so it will sound off."
        )
    return words
