"""Activations, losses and look-ups, for plain and traced arrays alike, stable at any magnitude."""

from typing import Any

import numpy as np

from loopgrad.autodiff.scan_args import checked_lengths
from loopgrad.autodiff.scanning import fused
from loopgrad.graph import ops
from loopgrad.graph.core import Value
from loopgrad.graph.numpy_api import indexing
from loopgrad.graph.numpy_api.operands import floating, operand, promoted, real_only

FUSED_SIZE = 4096  # from so many logits on, the cross-entropy is one kernel and not a dozen passes


def sigmoid(x: Any) -> Value:
    """``1 / (1 + exp(-x))``."""
    return ops.SIGMOID(floating(x))


def relu(x: Any) -> Value:
    """``maximum(x, 0)``, with slope 0 at 0."""
    return ops.RELU(real_only(operand(x)))


def softplus(x: Any) -> Value:
    """``log(1 + exp(x))``."""
    return ops.SOFTPLUS(floating(x))


def _peak(x: Value, axis: Any) -> Value:
    """What to subtract before exp: the maximum, where that is finite. No result depends on it."""
    peak = np.max(ops.STOP_GRADIENT(x) if not isinstance(x, np.ndarray) else x, axis, keepdims=True)
    return np.where(np.isfinite(peak), peak, 0)


def _log_total(shifted: Value, axis: Any) -> Value:
    total = np.sum(ops.EXP(shifted), axis, keepdims=True)
    with np.errstate(divide="ignore"):
        return np.where(total == 0, -np.inf, np.log(total))  # the choice gives all -inf a gradient of 0


def logsumexp(x: Any, axis: Any = -1, keepdims: bool = False) -> Value:
    """``log(sum(exp(x)))`` along ``axis``. Entries of -inf get a gradient of 0."""
    x = floating(x)
    peak = _peak(x, axis)
    result = _log_total(ops.SUBTRACT(x, peak), axis) + peak
    return result if keepdims else np.squeeze(result, axis)[()]


def log_softmax(x: Any, axis: Any = -1) -> Value:
    """``x - logsumexp(x)`` along ``axis``."""
    x = floating(x)
    shifted = ops.SUBTRACT(x, _peak(x, axis))
    return ops.SUBTRACT(shifted, _log_total(shifted, axis))


def softmax(x: Any, axis: Any = -1) -> Value:
    """``exp(x) / sum(exp(x))`` along ``axis``."""
    x = floating(x)
    s = ops.EXP(ops.SUBTRACT(x, _peak(x, axis)))
    return ops.DIVIDE(s, np.sum(s, axis, keepdims=True))


def cross_entropy(logits: Any, labels: Any) -> Value:
    """The loss of each row, not reduced.

    ``labels`` are integers from 0, shaped ``logits.shape[:-1]``, or distributions shaped like ``logits``.
    """
    logits, labels = floating(logits), operand(labels)
    if labels.dtype.kind == "f" and labels.shape == logits.shape and logits.shape:
        log_q = log_softmax(logits)
        return -np.sum(labels * np.where((labels == 0) & (log_q == -np.inf), 0, log_q), -1)
    if labels.dtype.kind not in "iu" or labels.shape != logits.shape[:-1] or not logits.shape:
        raise ValueError(
            f"for logits of shape {logits.shape}, labels must be integers of shape "
            f"{logits.shape[:-1]} or float "
            f"distributions of shape {logits.shape}, not {labels.dtype} of shape {labels.shape}"
        )
    if logits.size < FUSED_SIZE or logits.ndim < 2:
        return _label_loss(logits, labels)
    if logits.ndim == 2:
        return fused(_label_loss, logits[None], labels[None])[0]
    return fused(_label_loss, logits, labels)


def _label_loss(logits: Value, labels: Value) -> Value:
    ids = indexing.checked(labels, logits.shape[-1], wrap=False)
    shifted = ops.SUBTRACT(logits, _peak(logits, -1))
    return _log_total(shifted, -1)[..., 0] - ops.GATHER(shifted, ids, batch=ids.ndim)


def binary_cross_entropy(logits: Any, targets: Any) -> Value:
    """The loss of each entry, not reduced, for ``targets`` from 0 to 1 shaped like ``logits``."""
    logits, targets = floating(logits), real_only(operand(targets))
    if np.broadcast_shapes(logits.shape, targets.shape) != logits.shape:
        raise ValueError(f"targets of shape {targets.shape} do not fit logits of shape {logits.shape}")
    if targets.dtype.kind != "f" or not targets.shape:
        targets = targets.astype(logits.dtype)
    # Written so that nothing large cancels: each term is small where the prediction is right.
    logits, targets = promoted([logits, targets])
    return ops.SCALE(1 - targets, softplus(logits)) + ops.SCALE(targets, softplus(-logits))


def take(table: Any, ids: Any, axis: int = 0) -> Value:
    """``np.take(table, ids, axis)``, also where ``table`` is a plain array and ``ids`` are traced."""
    return indexing.take(table, ids, axis)[()]


def mask(lengths: Any, T: int) -> Value:
    """Booleans of shape ``(T, B)``, true on each row's real steps."""
    return np.arange(T)[:, None] < checked_lengths(lengths, T)
