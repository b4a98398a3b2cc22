"""An audio model's weights, rewritten for the plug-in formats of ``export.nam`` and ``export.guitarml``.

Our model computes ``dry_gain * x + output_scale * head(rnn((x - mean) * gain))``, where the *dry* sound x is
the input itself. Those formats hold only ``head(rnn(x))``, and GuitarML's players add x to that. So the
scaling is folded into the weights, and the dry sound can be given a *pass-through unit*: one more in each
layer, which forgets its state at every step and hands on a tiny copy of x, for the head to scale up again.
"""

from dataclasses import dataclass

import numpy as np

from loopgrad.export.trained import TrainedModel

_TINY = 2.0**-12  # at this share of the sound, tanh is straight to float32's precision
_OPEN = 30.0  # a gate's bias, at which it is 1 in float32; at -30 it is shut
_PASS_THROUGH_BIASES = {
    "lstm": [_OPEN, -_OPEN, 0.0, _OPEN],  # input, forget, candidate, output
    "gru": [0.0, -_OPEN, 0.0],  # reset, update, candidate
}
_CANDIDATE = 2  # the gate that goes through tanh, in both cells


@dataclass(frozen=True)
class AudioWeights:
    """The float64 weights of ``head(rnn(x))``, each part named and shaped as in PyTorch's ``state_dict``."""

    rnn: dict[str, np.ndarray]
    head: dict[str, np.ndarray]

    @property
    def hidden_size(self) -> int:
        return self.head["weight"].shape[1]


def dry_gain(model: TrainedModel) -> float:
    """How much of its input an audio model adds to its output."""
    return model.meta["dry_gain"]


def plain_weights(model: TrainedModel, passed_gain: float) -> AudioWeights:
    """The model's LSTM or GRU and its head, for unscaled sound in and out.

    Unless ``passed_gain`` is 0, a pass-through unit adds so much of the dry sound to the output.
    """
    rnn = {name: x.astype(float) for name, x in model.weights["rnn"].state_dict().items()}
    rnn["weight_ih_l0"] *= np.array(model.meta["gain"], np.float32)
    rnn["bias_ih_l0"] -= rnn["weight_ih_l0"] @ np.array(model.meta["mean"], np.float32)
    scale = model.meta["output_scale"]
    head = {name: scale * x.astype(float) for name, x in model.weights["head"].state_dict().items()}
    if passed_gain:
        for layer in range(model.settings.layers):
            rnn |= _with_pass_through(rnn, layer, _PASS_THROUGH_BIASES[str(model.settings.cell)])
        head["weight"] = np.pad(head["weight"], [(0, 0), (0, 1)], constant_values=passed_gain / _TINY)
    return AudioWeights(rnn, head)


def _with_pass_through(rnn: dict[str, np.ndarray], layer: int, biases: list[float]) -> dict[str, np.ndarray]:
    """The four arrays of one layer, with a last unit whose gates have these biases."""

    def widened(name: str, new_columns: int) -> np.ndarray:
        """As (gates, units + 1, columns + new_columns), with zeros in the new places."""
        array = rnn[f"{name}_l{layer}"]
        by_gate = array.reshape(len(biases), len(array) // len(biases), -1)
        return np.pad(by_gate, [(0, 0), (0, 1), (0, new_columns)])

    if layer == 0:  # the unit reads the sound, which is the first input
        weight_ih = widened("weight_ih", 0)
        weight_ih[_CANDIDATE, -1, 0] = _TINY
    else:  # it reads the pass-through unit of the layer below
        weight_ih = widened("weight_ih", 1)
        weight_ih[_CANDIDATE, -1, -1] = 1
    bias_ih = widened("bias_ih", 0)
    bias_ih[:, -1, 0] = biases
    return {
        f"weight_ih_l{layer}": np.concatenate(weight_ih),
        f"weight_hh_l{layer}": np.concatenate(widened("weight_hh", 1)),
        f"bias_ih_l{layer}": bias_ih.ravel(),
        f"bias_hh_l{layer}": widened("bias_hh", 0).ravel(),
    }
