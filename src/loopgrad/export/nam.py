"""Neural Amp Modeler's file: a stack of LSTMs and a linear read-out, in one list of numbers."""

import json
from typing import Any

import numpy as np

from loopgrad.export.guitarml import unscaled
from loopgrad.storage import PathLike, write_atomically

VERSION = "0.5.4"
SMALL = 2.0**-12  # at this share of the sound, tanh is straight to float32's precision
OPEN = 30.0  # a gate's bias, at which it is 1 in float32


def to_nam(model: Any, path: PathLike | None = None) -> dict[str, Any]:
    """The JSON object of a trained audio model, with its scaling folded into the weights.

    The format does not add the input to the output, so each layer has one more unit, which carries it.
    """
    if reason := _unfit(model):
        raise ValueError(f"a .nam file {reason}; export it to .c or .onnx instead")
    rnn, head = unscaled(model)
    size, layers, parts = int(model.settings.hidden), int(model.settings.layers), []
    for layer in range(layers):
        from_x, from_h = (rnn[f"weight_{kind}_l{layer}"].reshape(4, size, -1) for kind in ("ih", "hh"))
        from_x = np.pad(from_x, [(0, 0), (0, 1), (0, 1 if layer else 0)])
        from_x[2, -1, -1] = 1 if layer else SMALL  # the gates are i, f, g, o
        bias = (rnn[f"bias_ih_l{layer}"] + rnn[f"bias_hh_l{layer}"]).reshape(4, size)
        parts.append(np.concatenate([from_x, np.pad(from_h, [(0, 0), (0, 1), (0, 1)])], axis=2))
        parts += [np.column_stack([bias, [OPEN, -OPEN, 0, OPEN]]), np.zeros((2, size + 1))]
    parts += [head["weight"], np.array(1 / SMALL), head["bias"]]
    result = {
        "version": VERSION,
        "architecture": "LSTM",
        "config": {"input_size": 1, "hidden_size": size + 1, "num_layers": layers},
        "sample_rate": model.meta["rate"],
        "metadata": {},
        "weights": np.concatenate(list(map(np.ravel, parts))).astype(np.float32).tolist(),
    }
    if path is not None:
        write_atomically(path, json.dumps(result, allow_nan=False).encode())
    return result


def _unfit(model: Any) -> str | None:
    if model.kind != "audio":
        return f"holds audio models, and this is a {model.kind} model"
    if model.settings.cell != "lstm":
        return f"holds an LSTM, and this model's cell is {model.settings.cell_name}"
    if (inputs := len(model.meta["mean"])) != 1:
        return f"reads the sound alone, and this model reads {inputs} channels"
    if model.meta["outputs"] != 1:
        return f"holds one output channel, and this model has {model.meta['outputs']}"
    return None
