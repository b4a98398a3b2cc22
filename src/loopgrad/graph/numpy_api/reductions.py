"""The handlers of NumPy's reductions: sums, means, variances, extremes, products and norms.

They are composed from the primitives ``SUM``, ``MAX``, ``MIN`` and ``CUMSUM``, and from ``NORM``, which is
defined here. This module's functions shadow Python's ``sum``, ``any`` and ``all``.
"""

import builtins
import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from loopgrad.graph import ops
from loopgrad.graph.core import AxisArg, Op, Shape, axis_labels, make_node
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
from loopgrad.graph.running_rows import count_entries, with_rows_of
from loopgrad.graph.tracer import HANDLERS, concrete, is_explaining
from loopgrad.graph.types import Array

NormOrder = float | str | None


def _axes(a: Array, axis: AxisArg) -> Shape:
    """NumPy's argument ``axis`` as a sorted tuple of axes from 0."""
    if type(axis) is int:
        return (normalize_axis_index(axis, len(a.shape)),)
    return tuple(range(a.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, a.ndim)))


def _without_axes(shape: Shape, axes: Shape) -> Shape:
    return tuple(n for i, n in enumerate(shape) if i not in axes)


def _reduce(op: Op, a: Array, axis: AxisArg = None, *, keepdims: bool = False) -> Array:
    """Apply the reduction ``op`` with NumPy's arguments ``axis`` and ``keepdims``."""
    axes = _axes(a, axis)
    if op is not ops.SUM and 0 in [real_only(a).shape[i] for i in axes]:
        raise ValueError(f"zero-size array to reduction operation {op.name}imum which has no identity")
    kept = op(a, axes=axes) if axes else a.copy()
    return kept if keepdims else reshaped(kept, _without_axes(a.shape, axes))


def _in_sum_dtype(a: Array, dtype: DTypeLike | None) -> Array:
    """``a`` in ``dtype`` or, if that is None, in the dtype in which NumPy would sum it."""
    if dtype is None and a.dtype.kind not in "fc":
        dtype = np.uint64 if a.dtype.kind == "u" else np.int64
    return a if dtype is None else cast(a, np.dtype(dtype))


def _count(a: Array, axis: AxisArg) -> int:
    """How many entries a reduction over ``axis`` combines into each result."""
    return math.prod(a.shape[i] for i in _axes(a, axis))


HANDLERS[np.max] = HANDLERS[np.amax] = partial(_reduce, ops.MAX)
HANDLERS[np.min] = HANDLERS[np.amin] = partial(_reduce, ops.MIN)


@handles(np.sum)
def sum(a: Array, axis: AxisArg = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Array:
    return _reduce(ops.SUM, _in_sum_dtype(a, dtype), axis, keepdims=keepdims)


def _divided(total: Array, count: Array | float) -> Array:
    """``total / count`` in the dtype of ``total``. For float16 and integers it goes through float64, since
    the count may not fit.
    """
    wide = total.dtype if total.dtype.kind in "fc" and total.dtype.itemsize > 2 else np.dtype(np.float64)
    return cast(cast(total, wide) / cast(weak_operand(count), wide), total.dtype)


@handles(np.mean)
def mean(a: Array, axis: AxisArg = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Array:
    if dtype is None and a.dtype == np.float16:
        return cast(mean(a, axis, np.float32, keepdims=keepdims), a.dtype)
    total = sum(inexact(a) if dtype is None else a, axis, dtype, keepdims=keepdims)
    return _divided(total, count_entries(a, _axes(a, axis), keepdims))


@handles(np.average)
def average(a: Array, axis: AxisArg = None, weights: Array | None = None, *, keepdims: bool = False) -> Array:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = operand(a), operand(weights)
    dtype = np.result_type(a.dtype, weights.dtype, *([] if a.dtype.kind in "fc" else [np.float64]))
    if weights.shape != a.shape:
        if not isinstance(axis, int | np.integer) or weights.shape != (a.shape[axis],):
            raise ValueError(f"weights of shape {weights.shape} do not fit {a.shape} along axis={axis}")
        weights = weights.reshape(-1, *[1] * (a.ndim - 1 - axis % a.ndim))
    weights = with_rows_of(broadcast(cast(weights, dtype), a.shape), a, _axes(a, axis))
    total = sum(weights, axis, keepdims=keepdims)
    total = ops.CHECK(
        total != 0, total, error=(ZeroDivisionError, "Weights sum to zero, can't be normalized")
    )
    return sum(a * weights, axis, keepdims=keepdims) / total


def _norm(x: Array, *, axes: Shape, ord: float, count: float) -> Array:
    """The ``ord``-norm of ``x`` over ``axes``, which are kept with size 1.

    It is both the NumPy meaning of the primitive ``NORM`` and its decomposition. For ``ord`` 2 the sum of
    squares is first divided by ``count``, which is how ``std`` uses it.
    """
    if ord == 2:
        total = ops.SUM(x * x, axes=axes)
        return np.sqrt(total if count == 1 else _divided(total, count))
    return ops.SUM(abs(x) ** ord, axes=axes) ** (1 / ord)


def _vjp_norm(i: int, g: Array, y: Array, x: Array, *, axes: Shape, ord: float, count: float) -> Array:
    """The derivative rule of ``NORM``: the cotangent of ``x``, given that of its norm ``y``.

    The slope is ``sign(x) * abs(x / y)**(ord - 1)``, which is 0 / 0 where the norm is 0. ``ops.TIP``
    multiplies ``g`` by the slope, and gives 0 there. ``count`` is the divisor of the sum of squares, for
    ``std``.
    """
    if ord == 2:
        return ops.TIP(g, x * _divided(1 / y, count), y)
    ratio = x / y
    slope = np.sign(x) * abs(ratio) ** (ord - 1)
    return ops.TIP(g, np.where((y == 0) | ((x == 0) & (ord < 1)), 0 * ratio, slope), y)


NORM = Op(
    "norm",
    _norm,
    lambda x, *, axes, **_: ops.SUM.infer(x, axes=axes),
    _vjp_norm,
    save_for_backward=True,
    axes=lambda out, x, *, axes, **_: axis_labels(make_node(ops.MAX, x, axes=axes)),
    decompose=_norm,
)
"""The ``ord``-norm over ``axes``. For ``ord`` 2 the sum of squares is divided by ``count``, as ``std`` needs.

It is a primitive so that its gradient at 0 can be 0, where the chain rule through ``sqrt`` gives NaN.
"""


def _reduce_by_norm(x: Array, axis: AxisArg, keepdims: bool, ord: float = 2, count: float = 1) -> Array:
    """The ``ord``-norm of ``x`` over ``axis``, whose gradient is 0 and not NaN where the norm is 0.

    ``np.linalg.norm`` and ``np.std`` share it. ``count`` divides the sum of squares before the root is taken:
    it is 1 for a norm, and the degrees of freedom for ``std``. ``keepdims`` is NumPy's.
    """
    axes = _axes(x, axis)
    if not axes:
        kept = _divided(abs(x), count**0.5)
    elif is_explaining():  # under lg.explain, which shows the parts and needs no second derivative
        kept = _norm(x, axes=axes, ord=float(ord), count=float(count))
        kept = np.where(kept == 0, 0, kept)  # the same value, but with the gradient 0 at 0
    else:
        kept = NORM(x, axes=axes, ord=float(ord), count=float(count))
    return kept if keepdims else reshaped(kept, _without_axes(x.shape, axes))


def _real_sizes(x: Array) -> Array:
    """``abs(x)`` for a complex array, so that norms and variances work on real numbers.

    A real array stays as it is, since the callers square it or take its absolute value anyway.
    """
    return abs(x) if x.dtype.kind == "c" else x


def _deviations(a: Array, axis: AxisArg, dtype: DTypeLike | None) -> Array:
    """The differences of ``a`` from its mean along ``axis``, or their sizes if they are complex."""
    total = sum(inexact(a) if dtype is None else real_only(a), axis, dtype, keepdims=True)
    return _real_sizes(a - _divided(total, _count(a, axis)))


@handles(np.var)
def var(
    a: Array, axis: AxisArg = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    total = sum(_deviations(a, axis, dtype) ** 2, axis, dtype, keepdims=keepdims)
    return _divided(total, builtins.max(_count(a, axis) - ddof, 0))


@handles(np.std)
def std(
    a: Array, axis: AxisArg = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    if dtype is not None and np.dtype(dtype).kind != "f":
        return cast(np.sqrt(floating(var(a, axis, dtype, ddof=ddof, keepdims=keepdims))), np.dtype(dtype))
    deviations = _in_sum_dtype(_deviations(a, axis, dtype), dtype or np.finfo(inexact(a).dtype).dtype)
    return _reduce_by_norm(deviations, axis, keepdims, count=builtins.max(_count(a, axis) - ddof, 0))


@handles(np.nansum)
def nansum(
    a: Array, axis: AxisArg = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Array:
    return sum(np.where(a != a, a.dtype.type(0), a), axis, dtype, keepdims=keepdims)


@handles(np.nanmean)
def nanmean(
    a: Array, axis: AxisArg = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
) -> Array:
    total = nansum(inexact(a) if dtype is None else a, axis, dtype, keepdims=keepdims)
    return _divided(total, np.sum(a == a, axis, keepdims=keepdims))


def _deviations_ignoring_nan(
    a: Array, axis: AxisArg, dtype: DTypeLike | None, ddof: float, keepdims: bool
) -> tuple[Array, Array]:
    """The deviations with 0 for NaN, and the degrees of freedom, which are NaN if there are none."""
    a = _in_sum_dtype(floating(a), dtype)
    freedom = np.sum(a == a, axis, keepdims=keepdims) - float(ddof)
    return np.where(a == a, a - nanmean(a, axis, keepdims=True), 0), np.where(freedom > 0, freedom, np.nan)


@handles(np.nanvar)
def nanvar(
    a: Array, axis: AxisArg = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    deviations, freedom = _deviations_ignoring_nan(a, axis, dtype, ddof, keepdims)
    return _divided(sum(deviations**2, axis, keepdims=keepdims), freedom)


@handles(np.nanstd)
def nanstd(
    a: Array, axis: AxisArg = None, dtype: DTypeLike | None = None, *, ddof: float = 0, keepdims: bool = False
) -> Array:
    """``np.nanstd``, with the gradient 0 and not NaN where all the entries are equal.

    ``ops.PATCH`` takes the value from ``sqrt(nanvar)``, which rounds as NumPy does, and the derivative from a
    norm of the deviations.
    """
    deviations, freedom = _deviations_ignoring_nan(a, axis, dtype, ddof, keepdims)
    rounded_once = np.sqrt(nanvar(ops.STOP_GRADIENT(a), axis, dtype, ddof=ddof, keepdims=keepdims))
    return ops.PATCH(
        np.True_, rounded_once, _divided(_reduce_by_norm(deviations, axis, keepdims), np.sqrt(freedom))
    )


def _extreme_ignoring_nan(
    op: Op, worst: float, a: Array, axis: AxisArg = None, *, keepdims: bool = False
) -> Array:
    """``nanmax`` or ``nanmin``. NaN is replaced by ``worst``, which cannot win, unless all entries are
    NaN."""
    if a.dtype.kind != "f":
        return _reduce(op, a, axis, keepdims=keepdims)
    found = _reduce(op, np.where(a == a, a, worst), axis, keepdims=keepdims)
    return np.where(np.any(a == a, axis, keepdims=keepdims), found, np.nan)


HANDLERS[np.nanmax] = partial(_extreme_ignoring_nan, ops.MAX, -np.inf)
HANDLERS[np.nanmin] = partial(_extreme_ignoring_nan, ops.MIN, np.inf)
HANDLERS[np.ptp] = lambda a, axis=None, *, keepdims=False: (
    a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)
)
HANDLERS[np.count_nonzero] = lambda a, axis=None, *, keepdims=False: np.sum(a != 0, axis, keepdims=keepdims)


@handles(np.any)
def any(a: Array, axis: AxisArg = None, *, keepdims: bool = False) -> Array:
    return np.sum(cast(a, ops.BOOL), axis, keepdims=keepdims) > 0


@handles(np.all)
def all(a: Array, axis: AxisArg = None, *, keepdims: bool = False) -> Array:
    return ~any(~cast(a, ops.BOOL), axis, keepdims=keepdims)


@handles(np.prod)
def prod(a: Array, axis: AxisArg = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Array:
    """A tree of multiplications, whose derivatives of every order are right at zeros too."""
    a, axes = _in_sum_dtype(a, dtype), _axes(a, axis)
    rest = _without_axes(a.shape, axes)
    shape = tuple(1 if i in axes else n for i, n in enumerate(a.shape)) if keepdims else rest
    if a.size == 0:
        return np.ones(shape, a.dtype)
    a = reshaped(transposed(a, _without_axes(tuple(range(a.ndim)), axes) + axes), (*rest, _count(a, axis)))
    dtype, left_over = a.dtype, list[Array]()
    a = cast(a, np.dtype(np.float32)) if dtype == np.float16 else a
    # Neighbours are paired, so that partial products overflow about when NumPy's would.
    while (n := a.shape[-1]) > 1:
        if n % 2:
            left_over.insert(0, a[..., -1:])
        a = a[..., : n - 1 : 2] * a[..., 1::2]
    return reshaped(cast(math.prod(left_over, start=a), dtype), shape).copy()


def _position_of_extreme(
    find: Callable[..., Array], op: Op, a: Array, axis: int | None = None, *, keepdims: bool = False
) -> Array:
    """The handler of ``argmax`` and ``argmin``: ``find`` is NumPy's function, and ``op`` is MAX or MIN.

    If ``a`` has values, NumPy does the work. In a step or under ``jit`` it has none, and there is no
    primitive for this, so the answer is composed as the lowest position that holds the extreme or a NaN.
    """
    if (value := concrete(a)) is not None:
        return find(value, axis, keepdims=keepdims)
    if axis is None:
        return reshaped(_position_of_extreme(find, op, a.ravel(), 0), (1,) * a.ndim if keepdims else ())
    axis = normalize_axis_index(axis, a.ndim)
    a, n = ops.STOP_GRADIENT(a), a.shape[axis]
    wins = (a == _reduce(op, a, axis, keepdims=True)) | (a != a)
    places = np.arange(n, dtype=np.int32).reshape(-1, *[1] * (a.ndim - axis - 1))
    return cast(_reduce(ops.MIN, np.where(wins, places, n), axis, keepdims=keepdims), ops.INT)


HANDLERS[np.argmax] = partial(_position_of_extreme, np.argmax, ops.MAX)
HANDLERS[np.argmin] = partial(_position_of_extreme, np.argmin, ops.MIN)


@handles(np.cumsum)
def cumsum(a: Array, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
    if axis is None:
        a, axis = a.ravel(), 0
    return ops.CUMSUM(_in_sum_dtype(a, dtype), axis=normalize_axis_index(axis, a.ndim))


@handles(np.cumprod)
def cumprod(a: Array, axis: int | None = None, dtype: DTypeLike | None = None) -> Array:
    """Multiply the array by itself shifted by 1, 2, 4, ... entries. With no division, derivatives hold at
    zeros.
    """
    if axis is None:
        a, axis = a.ravel(), 0
    a = np.moveaxis(_in_sum_dtype(a, dtype), axis, -1)
    for shift in (1 << i for i in range(builtins.max(a.shape[-1] - 1, 0).bit_length())):
        a = np.concatenate([a[..., :shift], a[..., :-shift] * a[..., shift:]], -1)
    return np.moveaxis(a, -1, axis).copy()


@handles(np.diff)
def diff(
    a: Array, n: int = 1, axis: int = -1, prepend: Array | None = None, append: Array | None = None
) -> Array:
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
def norm(x: Array, ord: NormOrder = None, axis: AxisArg = None, keepdims: bool = False) -> Array:
    axes = _axes(x, axis)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return _reduce_by_norm(_real_sizes(inexact(x)), axis, keepdims)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        values = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        found = _reduce({2: ops.MAX, -2: ops.MIN, "nuc": ops.SUM}[ord], values, -1)
        return np.expand_dims(found, axes) if keepdims else found
    if isinstance(ord, str) or not (len(axes) == 1 or (len(axes) == 2 and abs(ord) in (1, np.inf))):
        raise ValueError(f"np.linalg.norm has no ord={ord!r} over {len(axes)} axes")

    x = _real_sizes(inexact(x))
    extreme = ops.MAX if ord > 0 else ops.MIN
    if len(axes) == 2:  # the largest or smallest sum of a column, or for inf of a row
        rows, columns = (0, 1) if axis is None else normalize_axis_tuple(axis, x.ndim)
        sums = sum(abs(x), rows if abs(ord) == 1 else columns, keepdims=True)
        return _reduce(extreme, sums, axes, keepdims=keepdims)
    if abs(ord) == np.inf:
        return _reduce(extreme, abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return np.sum(x != 0, axis, x.dtype, keepdims=keepdims)
    if ord == 1:
        return sum(abs(x), axis, keepdims=keepdims)
    return _reduce_by_norm(x, axis, keepdims, ord)


@handles(np.linalg.vector_norm)
def vector_norm(x: Array, *, axis: AxisArg = None, keepdims: bool = False, ord: NormOrder = 2) -> Array:
    axes = _axes(x, axis)
    flat = reshaped(
        np.moveaxis(x, axes, range(-len(axes), 0)), (*_without_axes(x.shape, axes), _count(x, axis))
    )
    return np.expand_dims(norm(flat, ord, -1), axes if keepdims else ())


HANDLERS[np.linalg.matrix_norm] = lambda x, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims)
