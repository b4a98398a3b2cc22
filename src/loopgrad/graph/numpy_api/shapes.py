"""The handlers of NumPy's functions that make, reshape, join, split, repeat and pad arrays.

Many call NumPy's own function on a ``probe``, an array of the right shape that takes no memory, to get the
result's shape or NumPy's error. A final ``.copy()`` records nothing: it only marks the result as a new array
and not a view.
"""

import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from loopgrad.graph import ops
from loopgrad.graph.core import AxisArg
from loopgrad.graph.numpy_api.indexing import take
from loopgrad.graph.numpy_api.operands import (
    broadcast,
    cast,
    floating,
    handles,
    operand,
    probe,
    promoted,
    reshaped,
    traced_like,
    transposed,
)
from loopgrad.graph.running_rows import with_rows_of
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import HANDLERS, Tracer
from loopgrad.graph.types import Array

MOST_PARTS = 128
"""How many arrays one node may join. Its derivative takes time quadratic in that, so more are joined in
levels."""

HANDLERS[np.shape] = lambda a: a.shape
HANDLERS[np.ndim] = lambda a: a.ndim
HANDLERS[np.size] = lambda a, axis=None: np.size(probe(a), axis)
HANDLERS[np.result_type] = lambda *args: np.result_type(*[x.dtype if type(x) is Tracer else x for x in args])
HANDLERS[np.squeeze] = lambda a, axis=None: reshaped(a, probe(a).squeeze(axis).shape)
HANDLERS[np.expand_dims] = lambda a, axis: reshaped(a, np.expand_dims(probe(a), axis).shape)
HANDLERS[np.broadcast_to] = lambda array, shape: broadcast(array, np.broadcast_to(probe(array), shape).shape)


@handles(np.full_like)
def full_like(
    a: Array,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    shape: int | Sequence[int] | None = None,
) -> Array:
    fill = cast(operand(fill_value), np.dtype(dtype or a.dtype))
    return traced_like(a, fill, np.broadcast_to(probe(fill), a.shape if shape is None else shape).shape)


@handles(np.zeros_like, np.empty_like)
def zeros_like(
    a: Array, dtype: DTypeLike | None = None, *, shape: int | Sequence[int] | None = None
) -> Array:
    return full_like(a, 0, dtype, shape=shape)


HANDLERS[np.ones_like] = lambda a, dtype=None, *, shape=None: full_like(a, 1, dtype, shape=shape)


def _at_least(widen: Callable[[Array], Array], *arys: ArrayLike) -> Array | tuple[Array, ...]:
    """``np.atleast_1d`` and its kin. ``widen`` is NumPy's own function, which gives each shape."""
    results = tuple(reshaped(x, widen(probe(x)).shape) for x in map(operand, arys))
    return results[0] if len(results) == 1 else results


HANDLERS.update({f: partial(_at_least, f) for f in (np.atleast_1d, np.atleast_2d, np.atleast_3d)})
# NumPy's own code for these only calls functions that take traced values.
HANDLERS.update({f: inspect.unwrap(f) for f in (np.hsplit, np.vsplit, np.dsplit, np.rollaxis)})
if hasattr(np, "unstack"):  # from NumPy 2.1
    HANDLERS[np.unstack] = inspect.unwrap(np.unstack)
HANDLERS[np.fliplr] = lambda m: np.flip(m, 1)
HANDLERS[np.flipud] = lambda m: np.flip(m, 0)
HANDLERS[np.matrix_transpose] = lambda x: x.mT


@handles(np.broadcast_arrays)
def broadcast_arrays(*args: ArrayLike) -> tuple[Array, ...]:
    arrays = [operand(x) for x in args]
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    return tuple(reduce(with_rows_of, arrays, broadcast(x, shape)) for x in arrays)


@handles(np.reshape)
def reshape(a: Array, shape: int | Sequence[int], order: str = "C") -> Array:
    shape = probe(a).reshape(shape).shape
    if order not in ("C", "F"):
        raise tracing_error(f"a traced array has no memory layout for order={order!r}; write 'C' or 'F'")
    return reshaped(a, shape) if order == "C" else reshaped(a.T, shape[::-1]).T


@handles(np.ravel)
def ravel(a: Array, order: str = "C") -> Array:
    return reshape(a, -1, order)


@handles(np.transpose)
def transpose(a: Array, axes: AxisArg = None) -> Array:
    if axes is None:
        return transposed(a, range(a.ndim)[::-1])
    probe(a).transpose(axes)
    return transposed(a, normalize_axis_tuple(axes, a.ndim))


@handles(np.swapaxes)
def swapaxes(a: Array, axis1: int, axis2: int) -> Array:
    axes = list(range(a.ndim))
    i, j = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[i], axes[j] = j, i
    return transposed(a, axes)


@handles(np.moveaxis)
def moveaxis(a: Array, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    numbered = ops.zeros(tuple(range(a.ndim)), ops.BOOL)  # each axis is as long as its own number
    return transposed(a, np.moveaxis(numbered, source, destination).shape)


@handles(np.concatenate)
def concatenate(
    arrays: Sequence[ArrayLike], axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Array:
    parts = promoted([operand(x) for x in arrays])
    if axis is None:
        parts, axis = [np.ravel(part) for part in parts], 0
    axis = normalize_axis_index(axis, parts[0].ndim)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        shapes = ", ".join(str(shape) for shape in dict.fromkeys(part.shape for part in parts))
        raise ValueError(f"arrays joined along axis {axis} must match on every other axis, but are {shapes}")
    while len(parts) > MOST_PARTS:
        parts = [
            ops.CONCATENATE(*parts[i : i + MOST_PARTS], axis=axis) for i in range(0, len(parts), MOST_PARTS)
        ]
    joined = ops.CONCATENATE(*parts, axis=axis)
    return joined if dtype is None else cast(joined, np.dtype(dtype))


@handles(np.stack)
def stack(arrays: Sequence[ArrayLike], axis: int = 0, *, dtype: DTypeLike | None = None) -> Array:
    parts = [operand(x) for x in arrays]
    if len(shapes := dict.fromkeys(part.shape for part in parts)) > 1:
        raise ValueError(f"all input arrays must have the same shape, but are {', '.join(map(str, shapes))}")
    shape = np.expand_dims(probe(parts[0]), axis).shape
    return concatenate([reshaped(part, shape) for part in parts], axis, dtype=dtype)


def _with_rank(x: object, ndim: int) -> Array:
    """``x`` with leading axes of size 1 added, until it has at least ``ndim`` axes."""
    x = operand(x)
    return reshaped(x, (1,) * (ndim - x.ndim) + x.shape)


@handles(np.hstack)
def hstack(tup: Sequence[ArrayLike], *, dtype: DTypeLike | None = None) -> Array:
    parts = [_with_rank(x, 1) for x in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


@handles(np.vstack)
def vstack(tup: Sequence[ArrayLike], *, dtype: DTypeLike | None = None) -> Array:
    return concatenate([_with_rank(x, 2) for x in tup], dtype=dtype)


HANDLERS[np.dstack] = lambda tup: concatenate([np.atleast_3d(operand(x)) for x in tup], 2)
HANDLERS[np.append] = lambda arr, values, axis=None: concatenate([arr, values], axis)


@handles(np.column_stack)
def column_stack(tup: Sequence[ArrayLike]) -> Array:
    return concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in map(operand, tup)], 1)


@handles(np.block)
def block(arrays: object) -> Array:
    """The innermost lists are joined along the last axis, those round them along the one before, and so
    on."""

    def leaves(item: object, depth: int) -> list[tuple[Array, int]]:
        if type(item) is tuple or (type(item) is list and not item):
            raise TypeError("np.block takes lists that are not empty, and no tuples")
        if type(item) is not list:
            return [(operand(item), depth)]
        return [leaf for part in item for leaf in leaves(part, depth + 1)]

    def joined(item: object, axis: int) -> Array:
        if type(item) is not list:
            return _with_rank(item, ndim)
        return concatenate([joined(part, axis + 1) for part in item], axis)

    found, depths = zip(*leaves(arrays, 0))
    if len(set(depths)) > 1:
        raise ValueError("List depths are mismatched")
    ndim = max(depths[0], *[x.ndim for x in found])
    return joined(arrays, -depths[0]).copy()


def _slice_along(a: Array, axis: int, part: slice) -> Array:
    return ops.SLICE(a, index=ops.slice_along(axis, a.ndim, range(a.shape[axis])[part] or range(0)))


@handles(np.array_split)
def array_split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    axis = normalize_axis_index(axis, ary.ndim)
    n = ary.shape[axis]
    if hasattr(indices_or_sections, "__len__"):
        edges = [0, *map(operator.index, indices_or_sections), n]
    elif (count := int(indices_or_sections)) <= 0:
        raise ValueError("number sections must be larger than 0.")
    else:
        edges = [n // count * i + min(i, n % count) for i in range(count + 1)]
    return [_slice_along(ary, axis, slice(start, stop)) for start, stop in itertools.pairwise(edges)]


@handles(np.split)
def split(ary: Array, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    parts, n = array_split(ary, indices_or_sections, axis), ary.shape[axis]
    if not hasattr(indices_or_sections, "__len__") and n % indices_or_sections:
        raise ValueError(f"array split does not result in an equal division: {n} into {indices_or_sections}")
    return parts


def _repeated(a: Array, counts: Sequence[int], side_by_side: bool) -> Array:
    """``a`` with each axis ``counts`` times as long, by broadcasting along a new axis beside it.

    The copies of an entry are ``side_by_side`` as in ``repeat``, or a whole array apart as in ``tile``.
    """
    narrow: list[int] = []
    wide: list[int] = []
    for n, count in zip(a.shape, counts):
        if count == 1:
            narrow.append(n)
            wide.append(n)
        else:
            narrow += (n, 1) if side_by_side else (1, n)
            wide += (n, count) if side_by_side else (count, n)
    copies = broadcast(reshaped(a, tuple(narrow)), tuple(wide))
    return reshaped(copies, tuple(map(operator.mul, a.shape, counts))).copy()


@handles(np.tile)
def tile(A: Array, reps: ArrayLike) -> Array:
    counts = np.atleast_1d(reps).tolist()
    if min(counts, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    A = _with_rank(A, len(counts))
    return _repeated(A, [1] * (A.ndim - len(counts)) + counts, side_by_side=False)


@handles(np.repeat)
def repeat(a: Array, repeats: Any, axis: int | None = None) -> Array:
    if axis is None:
        a, axis = ravel(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    if np.ndim(repeats) or repeats < 0:
        return take(a, np.repeat(np.arange(a.shape[axis]), repeats), axis)
    return _repeated(a, [int(repeats) if i == axis else 1 for i in range(a.ndim)], side_by_side=True)


@handles(np.roll)
def roll(a: Array, shift: ArrayLike, axis: AxisArg = None) -> Array:
    if axis is None:
        return reshaped(roll(ravel(a), shift, 0), a.shape)
    for by, i in np.broadcast(shift, axis):
        i = normalize_axis_index(i, a.ndim)
        if cut := -int(by) % max(a.shape[i], 1):
            a = concatenate([_slice_along(a, i, slice(cut, None)), _slice_along(a, i, slice(cut))], i)
    return a.copy()


@handles(np.flip)
def flip(m: Array, axis: AxisArg = None) -> Array:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@handles(np.rot90)
def rot90(m: Array, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    first, second = normalize_axis_tuple(axes, m.ndim)
    for _ in range(k % 4):
        m = swapaxes(flip(m, second), first, second)
    return m


HANDLERS[np.tril] = lambda m, k=0: np.where(np.tril(np.ones(m.shape[-2:], bool), k), m, m.dtype.type(0))
HANDLERS[np.triu] = lambda m, k=0: np.where(np.triu(np.ones(m.shape[-2:], bool), k), m, m.dtype.type(0))


@handles(np.linspace)
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
) -> Array | tuple[Array, Array | float]:
    if num < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    start, stop = map(floating, promoted([start, stop]))
    gaps = num - 1 if endpoint else num
    step = (stop - start) / max(gaps, 1)
    counts = np.arange(num).reshape(-1, *[1] * step.ndim)
    is_endpoint = (counts == gaps) & (gaps > 0)  # which is exactly `stop`, whatever the rounding
    y = np.moveaxis(np.where(is_endpoint, stop, counts.astype(step.dtype) * step + start), 0, axis)
    if dtype is not None:
        y = (np.floor(y) if np.issubdtype(dtype, np.integer) else y).astype(dtype)
    return (y, step if gaps > 0 else np.nan) if retstep else y


@handles(np.pad)
def pad(
    array: Array, pad_width: ArrayLike, mode: str = "constant", *, constant_values: ArrayLike = 0
) -> Array:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise tracing_error(f"np.pad with mode={mode!r} does not take traced values")
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype.kind not in "iu" or widths.min(initial=0) < 0:
        raise ValueError(f"pad_width must be whole numbers from 0, not {pad_width!r}")
    fills = np.broadcast_to(cast(operand(constant_values), array.dtype), (array.ndim, 2))
    for axis, width in enumerate(widths.tolist()):
        if any(width) and mode != "constant":  # NumPy pads the positions, and those are looked up
            array = take(array, np.pad(np.arange(array.shape[axis]), width, mode), axis)  # type: ignore[call-overload]
        elif any(width):
            shapes = [(*array.shape[:axis], n, *array.shape[axis + 1 :]) for n in width]
            before, after = (broadcast(fills[axis, side], shapes[side]) for side in (0, 1))
            parts = [before, array] if width[0] else [array]
            array = concatenate([*parts, after] if width[1] else parts, axis)
    return array.copy()


@handles(np.diagonal)
def diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """In the flattened matrix, a diagonal is a slice with a step of one more than the columns."""
    a = moveaxis(a, (axis1, axis2), (-2, -1))
    rows, columns = a.shape[-2:]
    count = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = offset if offset >= 0 else -offset * columns
    flat = reshaped(a, (*a.shape[:-2], rows * columns))
    return _slice_along(flat, flat.ndim - 1, slice(start, start + count * (columns + 1), columns + 1))


@handles(np.trace)
def trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    return diagonal(a, offset, axis1, axis2).sum(-1)


@handles(np.diag)
def diag(v: Array, k: int = 0) -> Array:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    n = len(v) + abs(k)
    entries = range(k if k >= 0 else -k * n, n * n, n + 1)[: len(v)]
    return reshaped(ops.PLACE(v, shape=(n * n,), indices=((entries,),)), (n, n)).copy()
