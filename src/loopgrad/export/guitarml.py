"""The JSON that GuitarML's plug-ins load: one recurrent layer and a linear one, added to the first input."""

import json
from typing import Any

import numpy as np

from loopgrad.storage import PathLike, write_atomically

_RATE = 44_100
_PLUG_INS = {"Proteus": 40, "NeuralPi": 20}  # each is compiled for an LSTM of one size


def _unfit(model: Any) -> str | None:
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


def unscaled(model: Any) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The weights of an audio model's recurrent layer and read-out, with its scaling folded into them."""
    rnn = {name: x.astype(float) for name, x in model.weights["rnn"].state_dict().items()}
    rnn["weight_ih_l0"] *= np.array(model.meta["gain"], np.float32)
    rnn["bias_ih_l0"] -= rnn["weight_ih_l0"] @ np.array(model.meta["mean"], np.float32)
    head = model.weights["head"].state_dict()
    return rnn, {name: model.meta["output_scale"] * x.astype(float) for name, x in head.items()}


def to_guitarml(model: Any, path: PathLike | None = None) -> dict[str, Any]:
    """The JSON object of a trained audio model, with its scaling folded into the weights."""
    if reason := _unfit(model):
        raise ValueError(f"GuitarML's JSON {reason}; export it to .onnx instead")
    parts = zip(("rec", "lin"), unscaled(model))
    weights = {f"{part}.{name}": x for part, arrays in parts for name, x in arrays.items()}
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
    if inputs > 2:
        return f"{takers[0]} does not take it: it reads at most one control, and this model has {inputs - 1}."
    words = f"{takers[0]} takes this size, an LSTM of {settings.hidden}."
    if inputs > 1:
        words += " It sets the model's one control from its gain knob, between 0 and 1."
    if rate != _RATE:
        words += (
            f" But it is made for {_RATE:,} Hz, and this model learned at {rate:,} Hz, so it will sound off."
        )
    return words
