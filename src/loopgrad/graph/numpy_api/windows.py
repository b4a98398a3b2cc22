"""The handlers of ``sliding_window_view``, ``convolve``, ``correlate`` and ``gradient``.

A convolution is a matrix product with the sliding windows, so it needs no primitive of its own.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from loopgrad.graph.core import AxisArg
from loopgrad.graph.numpy_api.indexing import take
from loopgrad.graph.numpy_api.operands import cast, conjugate, floating, handles, operand, probe, promoted
from loopgrad.graph.tracer import Tracer
from loopgrad.graph.types import Array

SHORT = 32  # windows up to this width are slices side by side, and longer ones a look-up


@handles(sliding_window_view)
def windows(x: Array, window_shape: int | Sequence[int], axis: AxisArg = None) -> Array:
    sliding_window_view(probe(x), window_shape, axis)  # for NumPy's own errors
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    y = x
    for width, i in zip(np.ravel(window_shape).tolist(), axes):
        count = y.shape[i] - width + 1
        if 0 < width <= SHORT:
            y = np.stack([y[(*[slice(None)] * i, slice(k, k + count))] for k in range(width)], -1)
        else:
            y = np.moveaxis(take(y, np.arange(count)[:, None] + np.arange(width), i), i + 1, -1)
    # NumPy's result is a view that a write cannot be followed through.
    return x.viewed_as(y, None, {}) if type(x) is Tracer else y


def _correlate_valid(a: Array, v: Array) -> Array:
    """The product of ``v`` with each window of ``a``.

    The windows of a long ``v`` would take ``len(v)`` copies of ``a``. So it is cut into pieces of about the
    square root of its length, which share one set of short windows, and their results are shifted and added.
    """
    if len(v) <= SHORT:
        return windows(a, len(v)) @ v
    width, count = math.isqrt(len(v)), len(a) - len(v) + 1
    used = len(v) // width * width
    pieces = v[:used].reshape(-1, width) @ windows(a, width).T
    total = np.stack([pieces[k, k * width : k * width + count] for k in range(len(pieces))]).sum(0, a.dtype)
    return total + _correlate_valid(a[used:], v[used:]) if used < len(v) else total


def _correlated(a: Array, v: Array, mode: str) -> Array:
    """``np.correlate`` without the conjugate: pad ``a`` as ``mode`` says, then slide ``v`` along it."""
    a, v = promoted([operand(a), operand(v)])
    if a.ndim != 1 or v.ndim != 1 or not a.size or not v.size:
        raise ValueError(f"two vectors that are not empty are needed, not shapes {a.shape} and {v.shape}")
    if mode not in ("valid", "same", "full"):
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    if len(v) > len(a):
        return _correlated(v, a, mode)[::-1]
    margins = {"valid": 0, "same": (len(v) // 2, (len(v) - 1) // 2), "full": len(v) - 1}
    return _correlate_valid(np.pad(a, margins[mode]), v)  # type: ignore[call-overload]


@handles(np.correlate)
def correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    return _correlated(a, conjugate(operand(v)), mode)


@handles(np.convolve)
def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    a, v = np.atleast_1d(operand(a), operand(v))
    return _correlated(v, a[::-1], mode) if len(v) > len(a) else _correlated(a, v[::-1], mode)


def _finite_differences(f: Array, spacing: Array, edge_order: int) -> Array:
    """``np.gradient`` along the last axis: the slope of the parabola through each three neighbouring
    points."""
    if f.shape[-1] <= edge_order:
        raise ValueError(f"a gradient with edge_order={edge_order} needs at least {edge_order + 1} entries")
    if spacing.shape not in ((), f.shape[-1:]):
        raise ValueError(f"distances must be scalars, or match the axis of size {f.shape[-1]}")
    if spacing.shape:
        gaps = np.diff(spacing)
        chords = np.diff(f) / gaps
        share = gaps[:-1] / (gaps[:-1] + gaps[1:])  # the weight of the chord on the right
        middle = (1 - share) * chords[..., :-1] + share * chords[..., 1:]
        first_share, last_share = share[:1], 1 - share[-1:]
    else:
        chords = np.diff(f) / spacing
        middle = (f[..., 2:] - f[..., :-2]) / (2 * spacing)
        first_share = last_share = 0.5
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first = first + first_share * (first - chords[..., 1:2])
        last = last + last_share * (last - chords[..., -2:-1])
    return cast(np.concatenate([first, middle, last], -1), f.dtype)


@handles(np.gradient)
def gradient(
    f: Array, *varargs: Array, axis: AxisArg = None, edge_order: int = 1
) -> Array | tuple[Array, ...]:
    f = floating(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = [f.dtype.type(x) if type(x) in (int, float) else floating(x) for x in varargs or [1]]
    if len(spacings) == 1 and not spacings[0].shape:
        spacings *= len(axes)
    if len(spacings) != len(axes) or operator.index(edge_order) not in (1, 2):
        raise ValueError("gradient takes one spacing, or one for each axis, and an edge_order of 1 or 2")
    results = [
        np.moveaxis(_finite_differences(np.moveaxis(f, i, -1), h, edge_order), -1, i)
        for i, h in zip(axes, spacings)
    ]
    return results[0] if len(results) == 1 else tuple(results)
