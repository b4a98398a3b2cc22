"""The activations, losses and look-ups that loopgrad exports, such as ``lg.softmax`` and
``lg.cross_entropy``.

They take plain and traced arrays alike, and are composed from the primitives of ``graph.ops``. None overflows
or loses its digits for large arguments.
"""

import numpy as np
from numpy.typing import ArrayLike

from loopgrad.autodiff.scan_args import checked_lengths
from loopgrad.autodiff.scanning import fused
from loopgrad.graph import ops
from loopgrad.graph.numpy_api import indexing
from loopgrad.graph.numpy_api.operands import floating, operand, promoted, real_only
from loopgrad.graph.tracer import Tracer, is_explaining
from loopgrad.graph.types import Array

FUSED_SIZE = 4096  # from so many logits on, the cross-entropy is one kernel and not a dozen passes


def sigmoid(x: ArrayLike) -> Array:
    """The logistic function ``1 / (1 + exp(-x))``, entry by entry.

    Args:
        x: Real numbers of any shape. Integers are taken as float64.

    Returns:
        Numbers from 0 to 1, shaped like ``x``.

    Examples:
        >>> lg.sigmoid(np.array([-1000.0, 0.0, 1000.0]))
        array([0. , 0.5, 1. ])
    """
    return ops.SIGMOID(floating(x))


def relu(x: ArrayLike) -> Array:
    """``maximum(x, 0)``, entry by entry. Its slope at 0 is 0.

    Args:
        x: Real numbers of any shape.

    Returns:
        An array with the shape and dtype of ``x``.

    Examples:
        >>> lg.relu(np.array([-1.0, 2.0]))
        array([0., 2.])
    """
    return ops.RELU(real_only(operand(x)))


def softplus(x: ArrayLike) -> Array:
    """``log(1 + exp(x))``, entry by entry: a smooth ``relu``.

    Args:
        x: Real numbers of any shape. Integers are taken as float64.

    Returns:
        Numbers from 0 up, shaped like ``x``.

    Examples:
        >>> lg.softplus(np.array([0.0, 1000.0])).round(3).tolist()
        [0.693, 1000.0]
    """
    return ops.SOFTPLUS(floating(x))


def _shift(x: Array, axis: int | tuple[int, ...] | None) -> Array:
    """What to subtract from ``x`` so that ``exp`` cannot overflow: its maximum along ``axis``, where that is
    finite.

    The callers' results do not depend on it, so it is not differentiated.
    """
    peak = np.max(ops.STOP_GRADIENT(x) if not isinstance(x, np.ndarray) else x, axis, keepdims=True)
    return np.where(np.isfinite(peak), peak, 0)


def _log_sum_exp(shifted: Array, axis: int | tuple[int, ...] | None) -> Array:
    """``log(sum(exp(shifted)))`` along ``axis``, which is kept with size 1."""
    total = np.sum(ops.EXP(shifted), axis, keepdims=True)
    if type(total) is Tracer and not is_explaining():
        # As below, but with no choice in the derivative, so that no liveness mask has to follow the rows.
        is_empty, number = total == 0, total.dtype.type
        return ops.PATCH(is_empty, number(-np.inf), np.log(ops.PATCH(is_empty, number(1), total)))
    with np.errstate(divide="ignore"):
        return np.where(total == 0, -np.inf, np.log(total))  # the choice gives all -inf a gradient of 0


def logsumexp(x: ArrayLike, axis: int | tuple[int, ...] | None = -1, keepdims: bool = False) -> Array:
    """``log(sum(exp(x)))`` along an axis, without overflow.

    Args:
        x: Real numbers. Entries of -inf get a gradient of 0, even if all entries are -inf.
        axis: The axis or axes to sum over, or None for all.
        keepdims: Whether to keep those axes, with size 1.

    Returns:
        An array shaped like ``x`` without those axes.

    Examples:
        >>> float(lg.logsumexp(np.array([1000.0, 1000.0])).round(3))
        1000.693
    """
    x = floating(x)
    peak = _shift(x, axis)
    result = _log_sum_exp(ops.SUBTRACT(x, peak), axis) + peak
    return result if keepdims else np.squeeze(result, axis)[()]


def log_softmax(x: ArrayLike, axis: int | tuple[int, ...] | None = -1) -> Array:
    """The logarithm of ``softmax(x)``, computed as ``x - logsumexp(x)``.

    Args:
        x: Logits.
        axis: The axis or axes of the classes.

    Returns:
        Log-probabilities, shaped like ``x``.

    Examples:
        >>> lg.log_softmax(np.array([0.0, 1000.0])).tolist()
        [-1000.0, 0.0]
    """
    x = floating(x)
    shifted = ops.SUBTRACT(x, _shift(x, axis))
    return ops.SUBTRACT(shifted, _log_sum_exp(shifted, axis))


def softmax(x: ArrayLike, axis: int | tuple[int, ...] | None = -1) -> Array:
    """``exp(x) / sum(exp(x))`` along an axis, without overflow.

    Args:
        x: Logits.
        axis: The axis or axes of the classes.

    Returns:
        Probabilities that sum to 1 along ``axis``, shaped like ``x``.

    Examples:
        >>> lg.softmax(np.log([1.0, 3.0]))
        array([0.25, 0.75])
    """
    x = floating(x)
    s = ops.EXP(ops.SUBTRACT(x, _shift(x, axis)))
    return ops.DIVIDE(s, np.sum(s, axis, keepdims=True))


def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """The cross-entropy of each row of logits against its label, in nats. It is not summed or averaged.

    Args:
        logits: Scores of shape ``(..., classes)``.
        labels: Class numbers from 0, of shape ``(...)``, or float distributions shaped like ``logits``.

    Returns:
        The losses, of shape ``(...)``.

    Raises:
        ValueError: If ``labels`` has neither form.
        IndexError: If a label is negative or past the last class.

    Examples:
        >>> lg.cross_entropy(np.log([[0.5, 0.5], [0.1, 0.9]]), np.array([0, 1])).round(3)
        array([0.693, 0.105])
    """
    logits, labels = floating(logits), operand(labels)
    if labels.dtype.kind == "f" and labels.shape == logits.shape and logits.shape:
        log_q = log_softmax(logits)
        # A class that has no probability on either side adds 0, and not 0 * -inf.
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


def _label_loss(logits: Array, labels: Array) -> Array:
    """The cross-entropy for integer labels: ``logsumexp(logits)`` less the label's own logit."""
    ids = indexing.checked(labels, logits.shape[-1], wrap=False)
    shifted = ops.SUBTRACT(logits, _shift(logits, -1))
    return _log_sum_exp(shifted, -1)[..., 0] - ops.GATHER(shifted, ids, batch=ids.ndim)


def binary_cross_entropy(logits: ArrayLike, targets: ArrayLike) -> Array:
    """The cross-entropy of ``sigmoid(logits)`` against each target, in nats. It is not summed or averaged.

    Args:
        logits: Log-odds of any shape.
        targets: Numbers from 0 to 1, or booleans, which broadcast to the shape of ``logits``.

    Returns:
        The losses, shaped like ``logits``.

    Raises:
        ValueError: If ``targets`` does not broadcast to that shape.

    Examples:
        >>> lg.binary_cross_entropy(np.array([0.0, 1000.0]), np.array([1, 1])).round(3)
        array([0.693, 0.   ])
    """
    logits, targets = floating(logits), real_only(operand(targets))
    if np.broadcast_shapes(logits.shape, targets.shape) != logits.shape:
        raise ValueError(f"targets of shape {targets.shape} do not fit logits of shape {logits.shape}")
    if targets.dtype.kind != "f" or not targets.shape:
        targets = targets.astype(logits.dtype)
    # Written so that nothing large cancels: each term is small where the prediction is right.
    logits, targets = promoted([logits, targets])
    return ops.SCALE(1 - targets, softplus(logits)) + ops.SCALE(targets, softplus(-logits))


def take(table: ArrayLike, ids: ArrayLike, axis: int = 0) -> Array:
    """``np.take(table, ids, axis)``, also for a plain ``table`` with traced ``ids``, for which NumPy has no
    hook.

    Args:
        table: The array to look up in, such as embeddings of shape ``(V, H)``.
        ids: Integers of any shape. Negative ones count from the end.
        axis: The axis of ``table`` that they index.

    Returns:
        The entries found, with the axes of ``ids`` in place of ``axis``.

    Raises:
        IndexError: If an id is out of range, or is not an integer.

    Examples:
        >>> table = np.array([10.0, 20.0, 30.0])
        >>> lg.scan(lambda _, i: (None, lg.take(table, i)), None, np.array([2, 0]))[1]
        array([30., 10.])
    """
    return indexing.take(table, ids, axis)[()]


def mask(lengths: ArrayLike, T: int) -> Array:
    """Which steps of a padded batch are real, for weighting a loss.

    Args:
        lengths: The length of each row, as integers of shape ``(B,)``.
        T: The number of steps, padding included.

    Returns:
        Booleans of shape ``(T, B)``, true where the step is within the row's length.

    Raises:
        ValueError: If a length is negative or above ``T``.

    Examples:
        >>> lg.mask([2, 1], 3).tolist()
        [[True, True], [True, False], [False, False]]
    """
    return np.arange(T)[:, None] < checked_lengths(lengths, T)
