"""Sums, means, extremes and norms."""

import builtins
import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from loopgrad.graph import ops
from loopgrad.graph.core import Op, Shape, Value, axis_labels, made
from loopgrad.graph.numpy_api.operands import (
    broadcast,
    cast,
    floating,
    handles,
    inexact,
    operand,
    real_only,
    reshaped,
    transposed,
    weak_operand,
)
from loopgrad.graph.tracer import HANDLERS, concrete, is_watched


def _axes(a: Value, axis: Any) -> Shape:
    if type(axis) is int:
        return (normalize_axis_index(axis, len(a.shape)),)
    return tuple(range(a.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, a.ndim)))


def _dropped(shape: Shape, axes: Shape) -> Shape:
    return tuple(n for i, n in enumerate(shape) if i not in axes)


def _reduce(op: Op, a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    axes = _axes(a, axis)
    if op is not ops.SUM and 0 in [real_only(a).shape[i] for i in axes]:
        raise ValueError(f"zero-size array to reduction operation {op.name}imum which has no identity")
    kept = op(a, axes=axes) if axes else a.copy()
    return kept if keepdims else reshaped(kept, _dropped(a.shape, axes))


def _widened(a: Value, dtype: Any) -> Value:
    """``a`` in the type in which NumPy would sum it."""
    if dtype is None and a.dtype.kind not in "fc":
        dtype = np.uint64 if a.dtype.kind == "u" else np.int64
    return a if dtype is None else cast(a, np.dtype(dtype))


def _count(a: Value, axis: Any) -> int:
    return math.prod(a.shape[i] for i in _axes(a, axis))


HANDLERS[np.max] = HANDLERS[np.amax] = partial(_reduce, ops.MAX)
HANDLERS[np.min] = HANDLERS[np.amin] = partial(_reduce, ops.MIN)


@handles(np.sum)
def sum(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return _reduce(ops.SUM, _widened(a, dtype), axis, keepdims=keepdims)


def _divided(total: Value, count: Any) -> Value:
    """A quotient in the type of ``total``, which the count need not fit."""
    wide = total.dtype if total.dtype.kind in "fc" and total.dtype.itemsize > 2 else np.dtype(np.float64)
    return cast(cast(total, wide) / cast(weak_operand(count), wide), total.dtype)


@handles(np.mean)
def mean(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    if dtype is None and a.dtype == np.float16:
        return cast(mean(a, axis, np.float32, keepdims=keepdims), a.dtype)
    return _divided(sum(inexact(a) if dtype is None else a, axis, dtype, keepdims=keepdims), _count(a, axis))


@handles(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Value:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = operand(a), operand(weights)
    dtype = np.result_type(a.dtype, weights.dtype, *([] if a.dtype.kind in "fc" else [np.float64]))
    if weights.shape != a.shape:
        if not isinstance(axis, int | np.integer) or weights.shape != (a.shape[axis],):
            raise ValueError(f"weights of shape {weights.shape} do not fit {a.shape} along axis={axis}")
        weights = weights.reshape(-1, *[1] * (a.ndim - 1 - axis % a.ndim))
    weights = broadcast(cast(weights, dtype), a.shape)
    total = sum(weights, axis, keepdims=keepdims)
    total = ops.CHECK(
        total != 0, total, error=(ZeroDivisionError, "Weights sum to zero, can't be normalized")
    )
    return sum(a * weights, axis, keepdims=keepdims) / total


def _norm(x: Value, *, axes: Shape, ord: float, count: float) -> Value:
    if ord == 2:
        total = ops.SUM(x * x, axes=axes)
        return np.sqrt(total if count == 1 else _divided(total, count))
    return ops.SUM(abs(x) ** ord, axes=axes) ** (1 / ord)


def _vjp_norm(i: int, g: Value, y: Value, x: Value, *, axes: Shape, ord: float, count: float) -> Value:
    if ord == 2:
        return ops.TIP(g, x * _divided(1 / y, count), y)
    ratio = x / y
    slope = np.sign(x) * abs(ratio) ** (ord - 1)
    return ops.TIP(g, np.where((y == 0) | ((x == 0) & (ord < 1)), 0 * ratio, slope), y)


NORM = Op(  # for ord 2, the root of the sum of squares over `count`
    "norm",
    _norm,
    lambda x, *, axes, **_: ops.SUM.infer(x, axes=axes),
    _vjp_norm,
    save_for_backward=True,
    axes=lambda out, x, *, axes, **_: axis_labels(made(ops.MAX, x, axes=axes)),
    decompose=_norm,
)


def _length(x: Value, axis: Any, keepdims: bool, ord: float = 2, count: float = 1) -> Value:
    axes = _axes(x, axis)
    if not axes:
        kept = _divided(abs(x), count**0.5)
    elif is_watched():  # a derivation shows the parts, and needs no second derivative
        kept = _norm(x, axes=axes, ord=float(ord), count=float(count))
        kept = np.where(kept == 0, 0, kept)
    else:
        kept = NORM(x, axes=axes, ord=float(ord), count=float(count))
    return kept if keepdims else reshaped(kept, _dropped(x.shape, axes))


def _sizes(x: Value) -> Value:
    return abs(x) if x.dtype.kind == "c" else x


def _deviations(a: Value, axis: Any, dtype: Any) -> Value:
    total = sum(inexact(a) if dtype is None else real_only(a), axis, dtype, keepdims=True)
    return _sizes(a - _divided(total, _count(a, axis)))


@handles(np.var)
def var(a: Value, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    total = sum(_deviations(a, axis, dtype) ** 2, axis, dtype, keepdims=keepdims)
    return _divided(total, builtins.max(_count(a, axis) - ddof, 0))


@handles(np.std)
def std(a: Value, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    if dtype is not None and np.dtype(dtype).kind != "f":
        return cast(np.sqrt(floating(var(a, axis, dtype, ddof=ddof, keepdims=keepdims))), np.dtype(dtype))
    deviations = _widened(_deviations(a, axis, dtype), dtype or np.finfo(inexact(a).dtype).dtype)
    return _length(deviations, axis, keepdims, count=builtins.max(_count(a, axis) - ddof, 0))


@handles(np.nansum)
def nansum(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return sum(np.where(a != a, a.dtype.type(0), a), axis, dtype, keepdims=keepdims)


@handles(np.nanmean)
def nanmean(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    total = nansum(inexact(a) if dtype is None else a, axis, dtype, keepdims=keepdims)
    return _divided(total, np.sum(a == a, axis, keepdims=keepdims))


def _known_deviations(a: Value, axis: Any, dtype: Any, ddof: float, keepdims: bool) -> tuple[Value, Value]:
    """The deviations with 0 for NaN, and the degrees of freedom, which are NaN if there are none."""
    a = _widened(floating(a), dtype)
    freedom = np.sum(a == a, axis, keepdims=keepdims) - float(ddof)
    return np.where(a == a, a - nanmean(a, axis, keepdims=True), 0), np.where(freedom > 0, freedom, np.nan)


@handles(np.nanvar)
def nanvar(
    a: Value, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Value:
    deviations, freedom = _known_deviations(a, axis, dtype, ddof, keepdims)
    return _divided(sum(deviations**2, axis, keepdims=keepdims), freedom)


@handles(np.nanstd)
def nanstd(
    a: Value, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False
) -> Value:
    deviations, freedom = _known_deviations(a, axis, dtype, ddof, keepdims)
    rounded_once = np.sqrt(nanvar(ops.STOP_GRADIENT(a), axis, dtype, ddof=ddof, keepdims=keepdims))
    return ops.PATCH(np.True_, rounded_once, _divided(_length(deviations, axis, keepdims), np.sqrt(freedom)))


def _known_extreme(op: Op, worst: float, a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    if a.dtype.kind != "f":
        return _reduce(op, a, axis, keepdims=keepdims)
    found = _reduce(op, np.where(a == a, a, worst), axis, keepdims=keepdims)
    return np.where(np.any(a == a, axis, keepdims=keepdims), found, np.nan)


HANDLERS[np.nanmax] = partial(_known_extreme, ops.MAX, -np.inf)
HANDLERS[np.nanmin] = partial(_known_extreme, ops.MIN, np.inf)
HANDLERS[np.ptp] = lambda a, axis=None, *, keepdims=False: (
    a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)
)
HANDLERS[np.count_nonzero] = lambda a, axis=None, *, keepdims=False: np.sum(a != 0, axis, keepdims=keepdims)


@handles(np.any)
def any(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return np.sum(cast(a, ops.BOOL), axis, keepdims=keepdims) > 0


@handles(np.all)
def all(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return ~any(~cast(a, ops.BOOL), axis, keepdims=keepdims)


@handles(np.prod)
def prod(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    """A tree of multiplications, whose derivatives of every order are right at zeros too."""
    a, axes = _widened(a, dtype), _axes(a, axis)
    rest = _dropped(a.shape, axes)
    shape = tuple(1 if i in axes else n for i, n in enumerate(a.shape)) if keepdims else rest
    if a.size == 0:
        return np.ones(shape, a.dtype)
    a = reshaped(transposed(a, _dropped(tuple(range(a.ndim)), axes) + axes), (*rest, _count(a, axis)))
    dtype, odd = a.dtype, list[Value]()
    a = cast(a, np.dtype(np.float32)) if dtype == np.float16 else a
    while (n := a.shape[-1]) > 1:  # of neighbours, whose products overflow about when NumPy's would
        odd = [a[..., -1:], *odd] if n % 2 else odd
        a = a[..., : n - 1 : 2] * a[..., 1::2]
    return reshaped(cast(math.prod(odd, start=a), dtype), shape).copy()


def _position(find: Any, op: Op, a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    if (value := concrete(a)) is not None:
        return find(value, axis, keepdims=keepdims)
    if axis is None:
        return reshaped(_position(find, op, a.ravel(), 0), (1,) * a.ndim if keepdims else ())
    axis = normalize_axis_index(axis, a.ndim)
    a, n = ops.STOP_GRADIENT(a), a.shape[axis]
    wins = (a == _reduce(op, a, axis, keepdims=True)) | (a != a)
    places = np.arange(n, dtype=np.int32).reshape(-1, *[1] * (a.ndim - axis - 1))
    return cast(_reduce(ops.MIN, np.where(wins, places, n), axis, keepdims=keepdims), ops.INT)


HANDLERS[np.argmax] = partial(_position, np.argmax, ops.MAX)
HANDLERS[np.argmin] = partial(_position, np.argmin, ops.MIN)


@handles(np.cumsum)
def cumsum(a: Value, axis: int | None = None, dtype: Any = None) -> Value:
    if axis is None:
        a, axis = a.ravel(), 0
    return ops.CUMSUM(_widened(a, dtype), axis=normalize_axis_index(axis, a.ndim))


@handles(np.cumprod)
def cumprod(a: Value, axis: int | None = None, dtype: Any = None) -> Value:
    """Each entry times the one 1, 2, 4, ... before it. With no division, derivatives hold at zeros."""
    if axis is None:
        a, axis = a.ravel(), 0
    a = np.moveaxis(_widened(a, dtype), axis, -1)
    for shift in (1 << i for i in range(builtins.max(a.shape[-1] - 1, 0).bit_length())):
        a = np.concatenate([a[..., :shift], a[..., :-shift] * a[..., shift:]], -1)
    return np.moveaxis(a, -1, axis).copy()


@handles(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Value:
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    a = operand(a)
    axis = normalize_axis_index(axis, a.ndim)
    edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    parts = [operand(part) for part in (prepend, a, append) if part is not None]
    if n and len(parts) > 1:
        a = np.concatenate([part if part.ndim else np.broadcast_to(part, edge) for part in parts], axis)
    before = (slice(None),) * axis
    for _ in range(n):
        later, earlier = a[(*before, slice(1, None))], a[(*before, slice(None, -1))]
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@handles(np.linalg.norm)
def norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    axes = _axes(x, axis)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        values = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        found = sum(values, -1) if ord == "nuc" else _reduce(ops.MAX if ord > 0 else ops.MIN, values, -1)
        return np.expand_dims(found, axes) if keepdims else found
    x = _sizes(inexact(x))
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return _length(x, axis, keepdims)
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        rows, columns = (0, 1) if axis is None else normalize_axis_tuple(axis, x.ndim)
        sums = sum(abs(x), rows if abs(ord) == 1 else columns, keepdims=True)
        return _reduce(ops.MAX if ord > 0 else ops.MIN, sums, axes, keepdims=keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise ValueError(f"np.linalg.norm has no ord={ord!r} over {len(axes)} axes")
    if abs(ord) == np.inf:
        return _reduce(ops.MAX if ord > 0 else ops.MIN, abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return np.sum(x != 0, axis, x.dtype, keepdims=keepdims)
    return sum(abs(x), axis, keepdims=keepdims) if ord == 1 else _length(x, axis, keepdims, ord)


@handles(np.linalg.vector_norm)
def vector_norm(x: Value, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Value:
    axes = _axes(x, axis)
    flat = reshaped(np.moveaxis(x, axes, range(-len(axes), 0)), (*_dropped(x.shape, axes), _count(x, axis)))
    return np.expand_dims(norm(flat, ord, -1), axes if keepdims else ())


HANDLERS[np.linalg.matrix_norm] = lambda x, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims)
