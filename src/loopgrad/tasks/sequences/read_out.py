"""Fits the path of a sequences model that needs no gradients: kernels, and a ridge regression on them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import loopgrad as lg
from loopgrad.tasks import ragged
from loopgrad.tasks.sequences import kernels
from loopgrad.tasks.sequences.model import SequencesNet, each_case
from loopgrad.tasks.targets.classes import Labelled
from loopgrad.tasks.targets.regression import Measured
from loopgrad.tasks.targets.ridge import affordable, fit_ridge

SAMPLED_STEPS = 2**17  # that thresholds are drawn from
SHARPNESS = np.geomspace(0.1, 100, 40)


def with_read_out(
    model: SequencesNet, arrays: Sequence[np.ndarray], target: Labelled | Measured, rows: np.ndarray
) -> SequencesNet:
    """The model with kernels for those rows, and a read-out that is fitted to them."""
    rng, dilations = np.random.default_rng(model.settings.seed), model.meta["dilations"]
    rows = affordable(rows, len(emphasis := kernels.emphasis(len(dilations))), rng)
    longest = 2 * int(np.median([len(arrays[row]) for row in rows]))
    sample = rng.permutation(rows)[: 1 + SAMPLED_STEPS // longest]
    inputs, lengths = ragged.padded([arrays[row][:longest] for row in sample])
    model = replace(model, fitted=kernels.draw(model.encode({}, inputs), lengths, dilations, rng))

    features, wanted = each_case(model.kernel_features, [arrays[row] for row in rows]), target.matrix(rows)
    gain = (emphasis / (features.std(axis=0) + 1e-3)).astype(np.float32)
    ridge = fit_ridge(features * gain, wanted)
    sharpness = _sharpness(ridge.left_out, wanted) if isinstance(target, Labelled) else 1
    read_out = {"weight": gain[:, None] * ridge.weight, "bias": ridge.bias}
    model.fitted |= {name: (sharpness * array).astype(np.float32) for name, array in read_out.items()}
    return model


def _sharpness(outputs: np.ndarray, wanted: np.ndarray) -> float:
    """The factor that makes the best logits of outputs on unseen cases.

    One error more is assumed, so that a few cases without any do not make the model certain.
    """
    doubt = 1 / (len(wanted) + 2)
    wanted = (1 - doubt) * wanted + doubt / wanted.shape[1]
    return max(SHARPNESS, key=lambda factor: np.sum(wanted * lg.log_softmax(factor * outputs)))
