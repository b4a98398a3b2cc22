"""Fits the part of a sequences model that needs no gradients: random kernels, and a ridge on them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import loopgrad as lg
from loopgrad.tasks import ragged
from loopgrad.tasks.continuing import as_fitted, as_layer
from loopgrad.tasks.model import Model
from loopgrad.tasks.sequences import kernels
from loopgrad.tasks.sequences.model import SequencesNet, each_case
from loopgrad.tasks.targets.classes import Labelled
from loopgrad.tasks.targets.regression import Measured
from loopgrad.tasks.targets.ridge import affordable, fit_ridge

SAMPLED_STEPS = 2**17  # that thresholds are drawn from
SHARPNESS = np.geomspace(0.1, 100, 40)  # the factors that are tried, from a ridge's outputs to logits


def with_read_out(
    model: SequencesNet,
    arrays: Sequence[np.ndarray],
    target: Labelled | Measured,
    rows: np.ndarray,
    start: Model | None = None,
) -> SequencesNet:
    """The model with its ``fitted`` arrays: kernels, and a read-out that is fitted to the cases ``rows``.

    A ``start`` model's kernels are kept. The ridge is then fitted to the errors of its read-out and added to
    that, so that a few new cases do not undo many old ones.
    """
    rng, emphasis = np.random.default_rng(model.settings.seed), kernels.emphasis(len(model.meta["dilations"]))
    rows = affordable(rows, len(emphasis), rng)
    if start is None:
        model = replace(model, fitted=_draw_kernels(model, arrays, rows, rng))
    else:
        model = replace(model, fitted=start.fitted | as_fitted(target.continued(as_layer(start.fitted))))
    features, wanted = each_case(model.kernel_features, [arrays[row] for row in rows]), target.matrix(rows)

    weight, bias = model.fitted.get("weight", 0), model.fitted.get("bias", 0)
    earlier_logits, errors = np.zeros_like(wanted), wanted
    if start is not None:
        earlier_logits = features @ weight + bias
        errors = wanted - model.activation(earlier_logits)
    gain = (emphasis / (features.std(axis=0) + 1e-3)).astype(np.float32)
    ridge = fit_ridge(features * gain, errors)
    sharpness = _sharpness(earlier_logits, ridge.left_out, wanted) if isinstance(target, Labelled) else 1
    read_out = {
        "weight": weight + sharpness * (gain[:, None] * ridge.weight),
        "bias": bias + sharpness * ridge.bias,
    }
    return replace(model, fitted=model.fitted | {name: x.astype(np.float32) for name, x in read_out.items()})


def _draw_kernels(
    model: SequencesNet, arrays: Sequence[np.ndarray], rows: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draws kernels for a sample of the cases ``rows``, each cut at twice the median length."""
    longest = 2 * int(np.median([len(arrays[row]) for row in rows]))
    sample = rng.permutation(rows)[: 1 + SAMPLED_STEPS // longest]
    inputs, lengths = ragged.padded([arrays[row][:longest] for row in sample])
    return kernels.draw(model.encode({}, inputs), lengths, model.meta["dilations"], rng)


def _sharpness(earlier_logits: np.ndarray, left_out: np.ndarray, wanted: np.ndarray) -> float:
    """The factor on a ridge's leave-one-out outputs that, added to earlier logits, gives the least loss.

    All three are ``(cases, classes)``. One extra error is assumed, so that a few cases without any
    do not make the model certain.
    """
    doubt = 1 / (len(wanted) + 2)
    wanted = (1 - doubt) * wanted + doubt / wanted.shape[1]
    return max(
        SHARPNESS, key=lambda factor: np.sum(wanted * lg.log_softmax(earlier_logits + factor * left_out))
    )
