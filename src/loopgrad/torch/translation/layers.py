"""The rules of the operators behind ``torch.nn``: normalizations, the LSTM, attention and losses."""

from collections.abc import Sequence

import numpy as np

from loopgrad import functions
from loopgrad.autodiff import scan
from loopgrad.graph import ops
from loopgrad.graph.core import Shape, Shaped, Value
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.graph.numpy_api.reductions import NORM
from loopgrad.torch.recording.events import NotCompiled
from loopgrad.torch.translation.indexing import gather
from loopgrad.torch.translation.pointwise import times
from loopgrad.torch.translation.products import linear
from loopgrad.torch.translation.reductions import mean
from loopgrad.torch.translation.rules import along, checked, promoted, reshape, rule, stopped

_NONE, _MEAN, _SUM = range(3)  # the reductions of a loss
_LSTM = 2  # among oneDNN's kinds of recurrent layer

# Normalizations


def _standardized(x: Value, axes: Shape, eps: float) -> tuple[Value, Value, Value]:
    """``x`` with mean 0 and variance 1 over ``axes``; and that mean and variance, with those axes kept."""
    center = mean(x, axes)
    deviations = x - center
    variance = mean(ops.WHOLE_POWER(deviations, n=2), axes)
    return deviations * (1 / np.sqrt(variance + eps)), center, variance


def _affine(x: Value, weight: Value | None, bias: Value | None, by_channel: bool) -> Value:
    if weight is not None:
        x = x * (along(weight, 1, x.ndim) if by_channel else weight)
    if bias is not None:
        x = x + (along(bias, 1, x.ndim) if by_channel else bias)
    return x


@rule("native_layer_norm")
def _layer_norm(
    out: Shaped, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    y, _, _ = _standardized(x, tuple(range(x.ndim - len(shape), x.ndim)), eps)
    return [_affine(y, weight, bias, by_channel=False), None, None]


@rule("native_group_norm")
def _group_norm(
    out: Shaped,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    rows: int,
    channels: int,
    positions: int,
    groups: int,
    eps: float,
) -> list[Value]:
    y, _, _ = _standardized(reshape(x, (rows, groups, channels // groups * positions)), (2,), eps)
    return [_affine(reshape(y, x.shape), weight, bias, by_channel=True), None, None]


@rule("native_batch_norm")
def _batch_norm(
    out: Shaped,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_variance: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    """After the three results come the new running statistics, where they change."""
    new_mean = new_variance = None
    if training:
        y, center, variance = _standardized(x, (0, *range(2, x.ndim)), eps)
        count = x.size // x.shape[1]
        if running_mean is not None:
            new_mean = momentum * reshape(center, running_mean.shape) + (1 - momentum) * running_mean
        if running_variance is not None:
            unbiased = reshape(variance, running_variance.shape) * (count / (count - 1))
            new_variance = momentum * unbiased + (1 - momentum) * running_variance
    else:
        center, variance = (along(stopped(v), 1, x.ndim) for v in (running_mean, running_variance))
        y = (x - center) * (1 / np.sqrt(variance + eps))
    return [_affine(y, weight, bias, by_channel=True), None, None, new_mean, new_variance]


@rule("_weight_norm_interface")
def _weight_norm(out: Shaped, direction: Value, length: Value, dim: int = 0) -> list[Value]:
    axes = tuple(axis for axis in range(direction.ndim) if axis != dim)
    return [direction * (length / NORM(direction, axes=axes, ord=2.0, count=1.0)), None]


# Layers


@rule("mkldnn_rnn_layer")
def _lstm_layer(
    out: Shaped,
    xs: Value,
    input_weight: Value,
    state_weight: Value,
    input_bias: Value,
    state_bias: Value,
    h: Value,
    c: Value,
    reverse: bool,
    batch_sizes: Sequence[int],
    mode: int,
    hidden_size: int,
    layer_count: int,
    has_biases: bool,
    *options: bool,
) -> list[Value]:
    """One layer and direction of ``nn.LSTM`` in float32, on ``xs`` of shape ``(T, B, features)``.

    In other cases, and for ``nn.GRU`` and ``nn.RNN``, PyTorch runs a loop of ordinary operators.
    """
    if mode != _LSTM or batch_sizes:
        raise NotCompiled("it uses a recurrent layer of oneDNN other than the plain LSTM")
    bias = input_bias + state_bias if has_biases else None

    def step(state: tuple[Value, Value], x: Value) -> tuple[tuple[Value, Value], Value]:
        h, c = state
        gates = linear(x, input_weight) + linear(h, state_weight)
        i, f, g, o = np.split(gates if bias is None else gates + bias, 4, -1)
        c = ops.SIGMOID(f) * c + ops.SIGMOID(i) * np.tanh(g)
        h = ops.SIGMOID(o) * np.tanh(c)
        return (h, c), h

    if len(xs) == 1:  # a decoder calls the layer in a loop of its own, whose step should hold no scan
        (h, c), _ = step((h, c), reshape(xs, xs.shape[1:]))
        return [reshape(h, out.shape), h, c, None]
    (h, c), hs = scan(step, (h, c), xs, reverse=reverse)
    return [hs, h, c, None]


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    out: Shaped,
    queries: Value,
    keys: Value,
    values: Value,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    """A query from which all keys are masked gives zeros."""
    if dropout or queries.shape[:-2] != keys.shape[:-2]:
        raise NotCompiled("it uses attention with dropout, or with keys that heads share")
    scores = queries @ np.swapaxes(keys, -1, -2) * (queries.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + stopped(attn_mask)
    if is_causal:
        scores = np.where(np.tri(scores.shape[-2], scores.shape[-1], 0, np.bool_), scores, -np.inf)
    if attn_mask is None:
        return [functions.softmax(scores) @ values, None]
    sees_nothing = np.all(scores == -np.inf, -1, keepdims=True)
    return [np.where(sees_nothing, 0, functions.softmax(np.where(sees_nothing, 0, scores))) @ values, None]


# Losses


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == _NONE:
        return losses
    return np.mean(losses) if reduction == _MEAN else np.sum(losses)


@rule("mse_loss")
def _squared_error(out: Shaped, x: Value, target: Value, reduction: int = _MEAN) -> Value:
    return _reduced(ops.WHOLE_POWER(ops.SUBTRACT(*promoted(x, target)), n=2), reduction)


@rule("huber_loss")
def _huber(out: Shaped, x: Value, target: Value, reduction: int = _MEAN, delta: float = 1.0) -> Value:
    error = ops.SUBTRACT(*promoted(x, target))
    return _reduced(np.where(abs(error) < delta, 0.5 * error**2, delta * (abs(error) - delta / 2)), reduction)


@rule("smooth_l1_loss")
def _smooth_l1(out: Shaped, x: Value, target: Value, reduction: int = _MEAN, beta: float = 1.0) -> Value:
    if beta == 0:
        return _reduced(abs(ops.SUBTRACT(*promoted(x, target))), reduction)
    return times(_huber(out, x, target, reduction, beta), 1 / beta)


@rule("binary_cross_entropy_with_logits")
def _cross_entropy_of_logits(
    out: Shaped,
    x: Value,
    target: Value,
    weight: Value | None = None,
    positive_weight: Value | None = None,
    reduction: int = _MEAN,
) -> Value:
    x, target = cast(x, out.dtype), cast(target, out.dtype)
    positive = target if positive_weight is None else target * stopped(cast(positive_weight, out.dtype))
    losses = (1 - target) * functions.softplus(x) + positive * functions.softplus(-x)
    return _reduced(losses if weight is None else losses * stopped(cast(weight, out.dtype)), reduction)


@rule("binary_cross_entropy")
def _cross_entropy_of_probabilities(
    out: Shaped, p: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    """PyTorch bounds the logarithms and, by another rule, the gradient. Such calls are left to it."""
    is_inside = (p * (1 - p) > 1e-12) & (target >= 0) & (target <= 1)
    p = checked(is_inside, p, "a probability is at 0 or 1, or beyond")
    losses = (target - 1) * np.log1p(-p) - target * np.log(p)
    return _reduced(losses if weight is None else losses * stopped(weight), reduction)


@rule("nll_loss_forward", "nll_loss2d_forward")
def _negative_log_likelihood(
    out: Shaped, x: Value, labels: Value, weight: Value | None, reduction: int, ignored: int
) -> list[Value]:
    """The classes are along the second axis of ``x``, or its only one."""
    x = reshape(x, (1, *x.shape)) if x.ndim == 1 else x
    labels = reshape(cast(labels, ops.INT), (x.shape[0], 1, *x.shape[2:]))
    counts = labels != ignored
    labels = np.where(counts, labels, 0)
    losses = -gather(None, x, 1, labels)
    weights = cast(counts, x.dtype)
    if weight is not None:
        weights = weights * functions.take(stopped(weight), labels)
        losses = losses * weights
    losses = np.where(counts, losses, 0)
    if reduction == _NONE:
        return [reshape(losses, out.shape), None]
    total = np.sum(losses)
    return [total / np.sum(weights) if reduction == _MEAN else total, None]
