"""Sums, means, extremes and norms."""

import builtins
import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from loopgrad.graph import ops
from loopgrad.graph.core import Op, Shape, Value
from loopgrad.graph.numpy_api.operands import cast, floating, handles, operand, reshaped, transposed
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import HANDLERS, concrete


def _axes(a: Value, axis: Any) -> Shape:
    if type(axis) is int:
        return (normalize_axis_index(axis, len(a.shape)),)
    return tuple(range(a.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, a.ndim)))


def _dropped(shape: Shape, axes: Shape) -> Shape:
    return tuple(n for i, n in enumerate(shape) if i not in axes)


def _reduce(op: Op, a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    axes = _axes(a, axis)
    if op is not ops.SUM and 0 in [a.shape[i] for i in axes]:
        raise ValueError(f"zero-size array to reduction operation {op.name}imum which has no identity")
    kept = op(a, axes=axes) if axes else a.copy()
    return kept if keepdims else reshaped(kept, _dropped(a.shape, axes))


def _widened(a: Value, dtype: Any) -> Value:
    """``a`` in the type in which NumPy would sum it."""
    if dtype is None and a.dtype.kind != "f":
        dtype = np.uint64 if a.dtype.kind == "u" else np.int64
    return a if dtype is None else cast(a, np.dtype(dtype))


def _count(a: Value, axis: Any) -> int:
    return math.prod(a.shape[i] for i in _axes(a, axis))


HANDLERS[np.max] = HANDLERS[np.amax] = partial(_reduce, ops.MAX)
HANDLERS[np.min] = HANDLERS[np.amin] = partial(_reduce, ops.MIN)


@handles(np.sum)
def sum(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return _reduce(ops.SUM, _widened(a, dtype), axis, keepdims=keepdims)


@handles(np.mean)
def mean(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return sum(floating(a), axis, dtype, keepdims=keepdims) / _count(a, axis)


@handles(np.var)
def var(a: Value, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    squares = (a - mean(a, axis, dtype, keepdims=True)) ** 2
    return sum(squares, axis, dtype, keepdims=keepdims) / builtins.max(_count(a, axis) - ddof, 0)


def _root(x: Value) -> Value:
    """The square root, with slope 0 at 0, as a norm has."""
    return np.where(x == 0, 0, np.sqrt(x))


@handles(np.std)
def std(a: Value, axis: Any = None, dtype: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
    return _root(var(a, axis, dtype, ddof=ddof, keepdims=keepdims))


@handles(np.nansum)
def nansum(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    return sum(np.where(np.isnan(a), 0, a), axis, dtype, keepdims=keepdims)


@handles(np.nanmean)
def nanmean(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    total = nansum(floating(a), axis, dtype, keepdims=keepdims)
    return total / np.sum(~np.isnan(a), axis, total.dtype, keepdims=keepdims)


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
    odd = []
    while (n := a.shape[-1]) > 1:
        odd += [a[..., -1:]] * (n % 2)
        a = a[..., : n // 2] * a[..., n // 2 : n // 2 * 2]
    return reshaped(math.prod(odd, start=a), shape)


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
    x, axes = floating(x), _axes(x, axis)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return _root(sum(x * x, axis, keepdims=keepdims))
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        rows, columns = (0, 1) if axis is None else normalize_axis_tuple(axis, x.ndim)
        sums = sum(abs(x), rows if abs(ord) == 1 else columns, keepdims=True)
        return _reduce(ops.MAX if ord > 0 else ops.MIN, sums, axes, keepdims=keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise tracing_error(
            f"np.linalg.norm with ord={ord!r} over {len(axes)} axes does not take traced values"
        )
    if abs(ord) == np.inf:
        return _reduce(ops.MAX if ord > 0 else ops.MIN, abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return np.sum(x != 0, axis, x.dtype, keepdims=keepdims)
    total = sum(abs(x) ** ord, axis, keepdims=keepdims)
    return np.where(total == 0, 0, total ** (1 / ord))
