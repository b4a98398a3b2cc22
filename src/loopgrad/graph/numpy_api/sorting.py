"""Sorting, order statistics and searching. The order is a constant, and the values follow it by a look-up."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from loopgrad.graph import ops
from loopgrad.graph.core import Op, Value
from loopgrad.graph.numpy_api.indexing import take
from loopgrad.graph.numpy_api.operands import cast, floating, handles, operand, promoted, real_only, reshaped
from loopgrad.graph.tracer import concrete

SHORT = 64  # up to so many entries, comparing each with every other is a fair way to sort, and compiles


def _order(x: Value, *, how: Any) -> Value:
    """For ``how`` a kind of sort, or the places of a partition, the order along the last axis."""
    if not isinstance(how, tuple):
        return np.argsort(x, kind=how)
    # NumPy's argpartition may arrange the rest otherwise than its partition does.
    return np.take_along_axis(np.argsort(x), np.argsort(np.argsort(np.partition(x, how))), -1)


def _order_by_ranks(x: Value, *, how: Any) -> Value:
    if not 0 < x.shape[-1] <= SHORT:
        return None
    a, b, places = x[..., :, None], x[..., None, :], np.arange(x.shape[-1], dtype=np.int32)
    less, more = (b < a) | ((a != a) & (b == b)), (a < b) | ((b != b) & (a == a))  # NaN comes last
    ranks = (less | (~more & (places < places[:, None]))).sum(-1, np.int32)
    return cast(np.where(ranks[..., None, :] == places[:, None], places, 0).max(-1), ops.INT)


def _order_axes(out: Any, x: Any, *, how: Any) -> Any:
    kept = [*range(len(x.shape) - 1), None]
    return [kept], kept


ORDER = Op(
    "argsort",
    _order,
    lambda x, *, how: (x.shape, ops.INT),
    save_for_backward=True,
    axes=_order_axes,
    decompose=_order_by_ranks,
)


def _ordered(a: Value, axis: int | None, how: Any, values: bool) -> Value:
    a = np.ravel(a) if axis is None else np.moveaxis(a, axis, -1)
    order = ORDER(real_only(a), how=how)
    found = ops.GATHER(a, order, batch=a.ndim - 1) if values else order
    return found if axis is None else np.moveaxis(found, -1, axis)


@handles(np.sort)
def sort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    return _ordered(a, axis, "stable", values=True)


@handles(np.argsort)
def argsort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    """Ties keep their order, except where there are values, and NumPy can do as it would."""
    if (value := concrete(a)) is not None:
        return np.argsort(value, axis, kind, stable=stable)
    return _ordered(a, axis, "stable", values=False)


@handles(np.partition)
def partition(a: Value, kth: Any, axis: int | None = -1, values: bool = True) -> Value:
    np.partition(np.arange(a.size if axis is None else a.shape[axis]), kth)  # for NumPy's own errors
    return _ordered(a, axis, tuple(np.ravel(kth).tolist()), values)


@handles(np.argpartition)
def argpartition(a: Value, kth: Any, axis: int | None = -1) -> Value:
    value = concrete(a)
    return partition(a, kth, axis, values=False) if value is None else np.argpartition(value, kth, axis)


@handles(np.median)
def median(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    rest, n = [m for i, m in enumerate(a.shape) if i not in axes], math.prod(a.shape[i] for i in axes)
    ordered = sort(np.moveaxis(a, axes, range(-len(axes), 0)).reshape(*rest, n))
    middle = ordered[..., (n - 1) // 2 : n // 2 + 1].mean(-1)
    if n and a.dtype.kind == "f":
        middle = np.where(np.isnan(last := ordered[..., -1]), last, middle)
    return (
        reshaped(middle, tuple(1 if i in axes else m for i, m in enumerate(a.shape))) if keepdims else middle
    )


@handles(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left") -> Value:
    a, v = promoted([operand(a), operand(v)])
    if concrete(a) is not None and concrete(v) is not None:
        return np.searchsorted(concrete(a), concrete(v), side)  # type: ignore[call-overload]
    np.searchsorted(np.empty((0,) * a.ndim), 0, side)  # type: ignore[call-overload]
    below = np.zeros_like(v, ops.INT)
    for step in (1 << i for i in reversed(range(len(a).bit_length()))):  # bisection
        entry = take(a, np.minimum(below + (step - 1), len(a) - 1))
        passed = (entry <= v) | (v != v) if side == "right" else (entry < v) | ((v != v) & (entry == entry))
        below = np.where(passed & (below + step <= len(a)), below + step, below)
    return below


@handles(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Value:
    x, xp, fp = (cast(floating(v), np.dtype(np.float64)) for v in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not len(xp):
        raise ValueError(
            f"interp needs xp and fp of one length from 1, not of shapes {xp.shape} and {fp.shape}"
        )
    if period is not None:
        x, xp, period, left, right = x % abs(period), xp % abs(period), abs(period), None, None
        xp, fp = (take(v, np.argsort(xp)) for v in (xp, fp))
        xp, fp = (
            np.concatenate([xp[-1:] - period, xp, xp[:1] + period]),
            np.concatenate([fp[-1:], fp, fp[:1]]),
        )
    y = fp[0]
    if len(xp) > 1:
        i = np.searchsorted(xp[1:-1], x, "right")
        (x0, x1), (y0, y1) = ((take(v[:-1], i), take(v[1:], i)) for v in (xp, fp))
        y = (y1 - y0) / (x1 - x0) * (x - x0) + y0
        y = ops.PATCH((x == x0) | (x == x1), np.where(x == x1, y1, y0), y)  # a knot's own value, exactly
    y = np.where(x > xp[-1], fp[-1] if right is None else right, y)
    return np.where(x < xp[0], fp[0] if left is None else left, y)
