"""The handlers of sorting, order statistics, searching and interpolation.

A sort finds the order, which is a constant to differentiation, and then looks the values up in that order.
The look-up carries the derivative.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from loopgrad.graph import ops
from loopgrad.graph.core import AxisArg, Op
from loopgrad.graph.numpy_api.indexing import take
from loopgrad.graph.numpy_api.operands import cast, floating, handles, operand, promoted, real_only, reshaped
from loopgrad.graph.ops.rules import mixing_last_axis
from loopgrad.graph.tracer import concrete
from loopgrad.graph.types import Array

SHORT = 64
"""Up to so many entries, a sort is written out, by comparing each entry with every other."""
OrderKind = Literal["stable"] | tuple[int, ...]
"""A stable sort, or a partition at these positions."""


def _order(x: Array, *, how: OrderKind) -> Array:
    """The indices that sort or partition ``x`` along its last axis."""
    if not isinstance(how, tuple):
        return np.argsort(x, kind=how)
    # NumPy's argpartition may arrange the rest otherwise than its partition does.
    return np.take_along_axis(np.argsort(x), np.argsort(np.argsort(np.partition(x, how))), -1)


def _order_by_ranks(x: Array, *, how: OrderKind) -> Array | None:
    """The decomposition of ``argsort`` along the last axis, in comparisons and sums, for back ends to run.

    An entry's rank is the number of entries that go before it, and the order is the inverse of the ranks.
    That takes quadratic work, so an axis longer than ``SHORT`` gives None. ``how`` is ignored, since a stable
    sort is a valid partition too.
    """
    if not 0 < x.shape[-1] <= SHORT:
        return None
    own, other, places = x[..., :, None], x[..., None, :], np.arange(x.shape[-1], dtype=np.int32)
    is_less = (other < own) | ((own != own) & (other == other))  # NaN comes last
    is_more = (own < other) | ((other != other) & (own == own))
    ranks = (is_less | (~is_more & (places < places[:, None]))).sum(-1, np.int32)
    return cast(np.where(ranks[..., None, :] == places[:, None], places, 0).max(-1), ops.INT)


ORDER = Op(
    "argsort",
    _order,
    lambda x, *, how: (x.shape, ops.INT),
    save_for_backward=True,
    axes=mixing_last_axis,
    decompose=_order_by_ranks,
)


def _ordered(a: Array, axis: int | None, how: OrderKind, values: bool) -> Array:
    """Sort or partition ``a`` along ``axis``. The result is the ``values`` in that order, or else their
    indices.
    """
    a = np.ravel(a) if axis is None else np.moveaxis(a, axis, -1)
    order = ORDER(real_only(a), how=how)
    found = ops.GATHER(a, order, batch=a.ndim - 1) if values else order
    return found if axis is None else np.moveaxis(found, -1, axis)


@handles(np.sort)
def sort(
    a: Array,
    axis: int | None = -1,
    kind: Literal["quicksort", "mergesort", "heapsort", "stable"] | None = None,
    *,
    stable: bool | None = None,
) -> Array:
    return _ordered(a, axis, "stable", values=True)


@handles(np.argsort)
def argsort(
    a: Array,
    axis: int | None = -1,
    kind: Literal["quicksort", "mergesort", "heapsort", "stable"] | None = None,
    *,
    stable: bool | None = None,
) -> Array:
    """NumPy's own if ``a`` has values. Otherwise a stable sort, whatever ``kind`` is."""
    if (value := concrete(a)) is not None:
        return np.argsort(value, axis, kind, stable=stable)
    return _ordered(a, axis, "stable", values=False)


@handles(np.partition)
def partition(a: Array, kth: int | Sequence[int], axis: int | None = -1, values: bool = True) -> Array:
    np.partition(np.arange(a.size if axis is None else a.shape[axis]), kth)  # for NumPy's own errors
    return _ordered(a, axis, tuple(np.ravel(kth).tolist()), values)


@handles(np.argpartition)
def argpartition(a: Array, kth: int | Sequence[int], axis: int | None = -1) -> Array:
    value = concrete(a)
    return partition(a, kth, axis, values=False) if value is None else np.argpartition(value, kth, axis)


@handles(np.median)
def median(a: Array, axis: AxisArg = None, *, keepdims: bool = False) -> Array:
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    rest, n = [m for i, m in enumerate(a.shape) if i not in axes], math.prod(a.shape[i] for i in axes)
    ordered = sort(np.moveaxis(a, axes, range(-len(axes), 0)).reshape(*rest, n))
    middle = ordered[..., (n - 1) // 2 : n // 2 + 1].mean(-1)
    if n and a.dtype.kind == "f":
        middle = np.where(np.isnan(last := ordered[..., -1]), last, middle)
    if keepdims:
        return reshaped(middle, tuple(1 if i in axes else m for i, m in enumerate(a.shape)))
    return middle


@handles(np.searchsorted)
def searchsorted(a: Array, v: Array, side: Literal["left", "right"] = "left") -> Array:
    """NumPy's own if there are values. Otherwise a bisection with a fixed number of steps."""
    a, v = promoted([operand(a), operand(v)])
    if concrete(a) is not None and concrete(v) is not None:
        return np.searchsorted(concrete(a), concrete(v), side)
    np.searchsorted(np.empty((0,) * a.ndim), 0, side)  # for NumPy's own errors
    below, left = np.zeros_like(v, ops.INT), len(a)
    while left:  # the answer is from `below` to `below + left`, so no index leaves the array
        step = max(left // 2, 1)
        entry = ops.GATHER(a, below + (step - 1), batch=0)
        # NaN sorts last.
        passed = (entry <= v) | (v != v) if side == "right" else ~(entry >= v) & (entry == entry)
        below, left = np.where(passed, below + step, below), left - step
    return below


@handles(np.interp)
def interp(
    x: Array,
    xp: Array,
    fp: Array,
    left: float | None = None,
    right: float | None = None,
    period: float | None = None,
) -> Array:
    x, xp, fp = (cast(floating(v), np.dtype(np.float64)) for v in (x, xp, fp))
    if xp.ndim != 1 or xp.shape != fp.shape or not len(xp):
        raise ValueError(
            f"interp needs xp and fp of one length from 1, not of shapes {xp.shape} and {fp.shape}"
        )
    if period is not None:
        x, xp, period, left, right = x % abs(period), xp % abs(period), abs(period), None, None
        xp, fp = (take(v, np.argsort(xp)) for v in (xp, fp))
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])  # a knot of each neighbouring period
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    y = fp[0]
    if len(xp) > 1:
        i = np.searchsorted(xp[1:-1], x, "right")
        (x0, x1), (y0, y1) = ((take(v[:-1], i), take(v[1:], i)) for v in (xp, fp))
        y = (y1 - y0) / (x1 - x0) * (x - x0) + y0
        y = ops.PATCH((x == x0) | (x == x1), np.where(x == x1, y1, y0), y)  # a knot's own value, exactly
    y = np.where(x > xp[-1], fp[-1] if right is None else right, y)
    return np.where(x < xp[0], fp[0] if left is None else left, y)
