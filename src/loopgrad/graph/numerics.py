"""How NumPy computes the primitives that take more than one NumPy call.

These are the ``run`` functions of the records in ``graph.ops``. They get plain arrays only. They run whenever
an operation is computed eagerly, and they are the reference that compiled code is tested against. Large
results take their memory from ``runtime.pool``, and large jobs are split over ``runtime.threads``.
"""

import cmath
import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from loopgrad.graph.core import Shape
from loopgrad.graph.types import Array
from loopgrad.runtime import pool, threads

Index = tuple[range | None, ...]
"""A slice of an array: one range for each axis, or None for the whole axis."""
MOST_TERMS = 1024
"""How many rows a scatter may add into one place in their own dtype. In float32 that loses at most 3e-5."""
RUN = 2048
"""How many terms of a float32 sum may be added one by one. Longer sums are made in levels."""
LARGE = pool.SMALLEST // 4
"""The number of entries from which an array is worth taking from the pool."""
_SMALLEST_BIT_MASK = 1024  # entries, from which `where` against zeros is faster as a bitwise and
_SMALLEST_THREADED_PRODUCT = 1 << 13  # multiplications, below which BLAS does not wake its own threads
_PRODUCT_SHARE = 1 << 22  # multiplications, for each of which a matrix product may take one more thread


def without_broadcast(x: Array) -> Array:
    """``x`` with each broadcast axis cut to one entry.

    Those axes only repeat their data, so work on the result touches each distinct number once.
    """
    if 0 not in x.strides:
        return x
    return x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]


def snapshot(x: np.ndarray) -> np.ndarray:
    """A copy of ``x`` that keeps its broadcast axes and its memory order, and so is cheap to make."""
    if x.size < LARGE:
        return x.copy("K")
    if 0 in x.strides:
        return np.broadcast_to(pool.copy(without_broadcast(x)), x.shape)
    return pool.copy(x.T).T if x.flags.f_contiguous else pool.copy(x)


def _reduced(ufunc: np.ufunc, x: Array, axes: Shape) -> Array:
    """Reduce ``x`` over ``axes`` on one thread, keeping those axes.

    NumPy sums pairwise only along the last axis. Along others it adds the rows one by one, which costs a long
    float32 sum its digits, so here such rows are summed ``RUN`` at a time.
    """
    if x.size > RUN and ufunc is np.add and x.dtype.char in "fF" and x.ndim > 1:
        long_axes = [i for i in axes if x.shape[i] > 1]
        if RUN < math.prod(x.shape[i] for i in long_axes) < x.size and long_axes[0] < x.ndim - 1:
            return _reduced(ufunc, _partial_sums(x, long_axes[0]), axes)
    return ufunc.reduce(x, axes, x.dtype, keepdims=True)


def _partial_sums(x: Array, axis: int) -> Array:
    """``x`` with each ``RUN`` entries along ``axis`` replaced by their sum.

    It is one level of a long float32 sum, which would lose its digits if the terms were added one by one.
    """
    if x.shape[axis] <= RUN:
        return np.add.reduce(x, axis, keepdims=True)
    rows = np.moveaxis(x, axis, 0)
    whole = len(rows) // RUN * RUN
    sums = [rows[:whole].reshape(-1, RUN, *rows.shape[1:]).sum(1), rows[whole:].sum(0)[None]]
    return np.moveaxis(np.concatenate(sums), 0, axis)


def reduce(ufunc: np.ufunc, x: Array, *, axes: Shape) -> Array:
    """Reduce ``x`` over ``axes``, keeping them. A large array is split over threads along axis 0."""
    parts = threads.shares(len(x), x.size // threads.SHARE) if x.size > threads.SHARE else []
    if len(parts) < 2:
        return _reduced(ufunc, x, axes)
    found = [x] * len(parts)  # each job replaces its own entry

    def job(i: int) -> None:
        found[i] = _reduced(ufunc, x[parts[i]], axes)

    threads.run_all([partial(job, i) for i in range(len(parts))])
    return ufunc.reduce(found, 0, x.dtype) if 0 in axes else np.concatenate(found)


def broadcast(x: Array, *, shape: Shape) -> np.ndarray:
    """``np.broadcast_to``, with a faster path for one number."""
    if x.size == 1:  # the cotangent of a sum, mostly
        return np.ndarray(shape, x.dtype, x.tobytes(), strides=(0,) * len(shape))
    return np.broadcast_to(x, shape)


def pooled(ufunc: np.ufunc, dtype: np.dtype | None = None) -> Callable[..., Array]:
    """Wrap a ufunc so that a large result comes from the pool and is computed on our threads.

    Axes along which all arguments are broadcast are computed once. ``dtype`` is the result's, if it is not
    that of the first argument.
    """

    def run(*args: Array) -> Array:
        if args[0].size < LARGE and args[-1].size < LARGE:
            return ufunc(*args)
        parts = list(map(without_broadcast, args))
        out = pool.empty(np.broadcast(*parts).shape, np.dtype(dtype or args[0].dtype))
        threads.apply(ufunc, *parts, out=out)
        shape = np.broadcast(*args).shape
        return out if out.shape == shape else broadcast(out, shape=shape)

    return run


multiply, _square = pooled(np.multiply), pooled(np.square)


def scale(g: Array, slope: Array) -> Array:
    """``g * slope``, with 0 wherever the cotangent ``g`` is 0, even against an infinite or NaN slope.

    So a branch that ``where`` did not take adds nothing to a gradient. For speed the plain product comes
    first, and is patched only if it holds a NaN.
    """
    product = multiply(g, slope)
    if not product.ndim:
        return g if g == 0 and product != product else product
    if product.size == 0 or (not any(g.strides) and g.flat[0] != 0):  # g is one number, and not 0
        return product
    if cmath.isnan(np.minimum.reduce(without_broadcast(product), None)):
        return np.where(g == 0, g, product)
    return product


def where(condition: Array, a: Array, b: Array) -> Array:
    """``np.where``, which branches on each entry. Against zeros, a mask on the bits is five times as fast."""
    if condition.size >= _SMALLEST_BIT_MASK and a.dtype.kind == "f" and a.itemsize <= 8:
        if not b.ndim and not any(b.tobytes()):
            return _zero_unless(condition, a)
        if not a.ndim and not any(a.tobytes()):
            return _zero_unless(~condition, b)
    return np.where(condition, a, b)


def _zero_unless(condition: Array, x: Array) -> Array:
    """``where(condition, x, 0)`` for floats. A negated True is -1, all of whose bits are set."""
    bits = np.dtype(f"i{x.itemsize}")
    mask = np.negative(condition.view(np.int8))
    return np.bitwise_and(np.asarray(x).view(bits), mask, dtype=bits).view(x.dtype)


def sigmoid(x: Array) -> Array:
    """``1 / (1 + exp(-x))`` without overflow. The numerator is 1 from 0 on, and ``exp(x)`` below."""
    small = np.exp(-np.abs(x))
    return np.maximum(small, x >= 0) / (1 + small)


def from_parts(re: Array, im: Array) -> Array:
    """The complex array ``re + 1j * im``, made without the product, which would turn inf into NaN."""
    out = pool.empty(np.broadcast(re, im).shape, np.promote_types(re.dtype, np.complex64))
    out.real, out.imag = re, im
    return out


def whole_power(x: Array, *, n: int) -> Array:
    return _square(x) if n == 2 else x**n


def checked_index(ids: Array, *, size: int, wrap: bool) -> Array:
    """``ids`` as indices from 0 to ``size - 1``. With ``wrap``, negative ones count from the end."""
    if not ids.size:
        return ids.copy()
    low, high = np.minimum.reduce(ids, None), np.maximum.reduce(ids, None)
    if low < (-size if wrap else 0) or high >= size:
        raise index_error(high if high >= size else low, size, wrap)
    return ids % size if low < 0 else ids.copy()


def check(ok: Array, x: Array, *, error: tuple[type[Exception], str]) -> Array:
    """A copy of ``x`` if all of ``ok`` is true. Otherwise raise ``error``, a class and a message."""
    if not ok.all():
        raise error[0](error[1])
    return np.array(np.broadcast_to(x, np.broadcast_shapes(ok.shape, x.shape)))


def index_error(value: int, size: int, wrap: bool) -> IndexError:
    """The error for an index (with ``wrap``) or a class label (without) that is out of range."""
    if wrap:
        return IndexError(f"index {value} is out of bounds for an axis of size {size}")
    return IndexError(f"label {value} is outside the {size} classes, which run from 0 to {size - 1}")


def as_slices(index: Index) -> tuple[slice, ...]:
    """``index`` as NumPy's slices. A range that runs down to 0 stops at -1, which a slice spells None."""
    return tuple(
        slice(None) if r is None else slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in index
    )


def place(*pieces: Array, shape: Shape, indices: tuple[Index, ...]) -> np.ndarray:
    """Zeros of ``shape``, with each piece added into its slice."""
    out = pool.zeros(shape, pieces[0].dtype)
    for piece, index in zip(pieces, indices):
        out[as_slices(index)] += piece
    return out


def concatenate(*parts: Array, axis: int) -> np.ndarray:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return np.concatenate(parts, axis, out=pool.empty(tuple(shape), parts[0].dtype))


def _flat_ids(ids: Array, shape: Shape, batch: int) -> Array:
    """Offset each row's ``ids`` so that a batched look-up becomes one look-up in a flat table.

    The table has this ``shape``, and its first ``batch`` axes, which the ids share, are merged with the axis
    that is indexed.
    """
    if batch == 0:
        return ids
    starts = np.arange(math.prod(shape[:batch])) * shape[batch]
    return ids + starts.reshape(shape[:batch] + (1,) * (ids.ndim - batch))


def gather(x: Array, ids: Array, *, batch: int) -> Array:
    """Look up the rows of ``x`` at ``ids``. ``ops.lookups`` gives the layout."""
    table = x.reshape(math.prod(x.shape[: batch + 1]), *x.shape[batch + 1 :])
    out = pool.empty(ids.shape + table.shape[1:], x.dtype)
    return np.take(table, _flat_ids(ids, x.shape, batch), axis=0, out=out, mode="clip")  # checked before


def scatter(g: Array, ids: Array, *, batch: int, shape: Shape) -> np.ndarray:
    """Add the rows ``g`` into zeros of ``shape`` at ``ids``. ``ops.lookups`` gives the layout."""
    out = pool.zeros(shape, g.dtype)
    table = out.reshape(math.prod(shape[: batch + 1]), math.prod(shape[batch + 1 :]))
    ids = np.ravel(_flat_ids(ids, shape, batch))
    if g.dtype.kind not in "fc" or ids.size <= MOST_TERMS or np.bincount(ids).max() <= MOST_TERMS:
        _add_rows(table, ids, g)
        return out
    # Some row gets too many terms for float32, so the rows that are used are summed in float64.
    used: slice | Array = slice(None)
    if len(table) > ids.size:
        used, ids = np.unique(ids, return_inverse=True)
    sums = np.zeros_like(table[used], np.promote_types(g.dtype, np.float64))
    _add_rows(sums, ids, g)
    table[used] = sums
    return out


def _add_rows(table: Array, ids: Array, rows: Array) -> None:
    """``np.add.at(table, ids, rows)`` on flattened arrays, since it is fast only in one dimension."""
    entries = ids[:, None] * table.shape[1] + np.arange(table.shape[1])
    np.add.at(table.reshape(-1), entries.reshape(-1), np.asarray(rows, table.dtype).reshape(-1))


def update(x: Array, ids: Array, new: Array, *, batch: int) -> np.ndarray:
    """A copy of ``x`` with the rows at ``ids`` replaced by ``new``."""
    out = pool.copy(x)
    table = out.reshape(math.prod(x.shape[: batch + 1]), *x.shape[batch + 1 :])
    table[_flat_ids(ids, x.shape, batch)] = new
    return out


@cache
def labels(spec: str) -> tuple[str, str, str]:
    """Split an einsum ``spec`` such as ``"ij,jk->ik"`` into the labels of both operands and the result."""
    operands, out = spec.split("->")
    a, b = operands.split(",")
    return a, b, out


class _MatmulPlan(NamedTuple):
    """How to compute an einsum as a stack of matrix products."""

    a_axes: list[int]  # transposes a to (stack, rows, inner)
    b_axes: list[int]  # transposes b to (stack, inner, columns)
    out_axes: list[int]  # transposes (stack, rows, columns) to the result
    stack_ndim: int
    row_ndim: int
    inner_ndim: int


@cache
def _as_matmul(spec: str) -> _MatmulPlan:
    """Sort the labels of ``spec`` into those of the stack, the rows, the columns and the summed axes."""
    a, b, out = labels(spec)
    stack = [c for c in out if c in a and c in b]
    rows = [c for c in out if c not in b]
    columns = [c for c in out if c not in a]
    inner = [c for c in a if c not in out]
    a_axes = [a.index(c) for c in stack + rows + inner]
    b_axes = [b.index(c) for c in stack + inner + columns]
    out_axes = [(stack + rows + columns).index(c) for c in out]
    return _MatmulPlan(a_axes, b_axes, out_axes, len(stack), len(rows), len(inner))


def einsum(a: Array, b: Array, *, spec: str, guard: Shape = ()) -> Array:
    """The product by ``spec``. A zero of an operand in ``guard`` adds 0, even against NaN or infinity.

    The plain product is computed first, and done again the slow way only if something was not finite.
    """
    product = _einsum(a, b, spec)
    if guard:
        # A NaN or infinity in the other operand shows in the product too, so test the smaller of the two.
        other = b if guard[0] == 0 else a
        tested = other if len(guard) == 1 and other.size < product.size else product
        if tested.size and not cmath.isfinite(np.add.reduce(tested, None)):
            return guarded(partial(_einsum, spec=spec), a, b, guard)
    return product


def guarded(times: Callable[[Array, Array], Array], a: Array, b: Array, guard: Shape) -> Array:
    """``times(a, b)`` without the terms in which a zero of a guarded operand meets NaN or infinity.

    It counts, for each entry of the result, the terms that are truly not finite. Entries that have none come
    from a product in which NaN and infinity are replaced by 0. Exports call this on traced values.
    """
    factors, cleaned = [a, b], [a, b]
    counts = []
    for i in guard:
        is_finite = np.isfinite(factors[1 - i])
        cleaned[1 - i] = np.where(is_finite, factors[1 - i], 0)
        nonzero, bad = (factors[i] != 0).astype(a.dtype), (~is_finite).astype(a.dtype)
        counts.append(times(nonzero, bad) if i == 0 else times(bad, nonzero))
    return np.where(sum(counts[1:], counts[0]) != 0, times(a, b), times(*cleaned))


def _einsum(a: Array, b: Array, spec: str) -> Array:
    """The plain product by ``spec``: transpose and reshape to a stack of matrices, multiply, and undo
    that."""
    a_axes, b_axes, out_axes, batch, left, inner = _as_matmul(spec)
    a, b = a.transpose(a_axes), b.transpose(b_axes)
    stack, rows, columns = a.shape[:batch], a.shape[batch : batch + left], b.shape[batch + inner :]
    depth = math.prod(a.shape[batch + left :])
    product = _matmul(a.reshape(*stack, math.prod(rows), depth), b.reshape(*stack, depth, math.prod(columns)))
    return product.reshape(stack + rows + columns).transpose(out_axes)


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``a @ b`` for stacks of one shape. A large product runs on our threads, with BLAS held to one."""
    work = a.size * b.shape[-1]
    if work < _SMALLEST_THREADED_PRODUCT:
        return a @ b
    # NumPy uses BLAS only for matrices without broadcast axes.
    a, b = (pool.copy(x) if 0 in x.strides and min(x.shape[-2:]) > 1 else x for x in (a, b))
    if a.shape[-1] > 8 * RUN and a.dtype.char in "fF" and 1 in (a.shape[-2], b.shape[-1]):
        # With a vector, BLAS too may add the terms one by one.
        runs = [_matmul(a[..., i : i + RUN], b[..., i : i + RUN, :]) for i in range(0, a.shape[-1], RUN)]
        return np.sum(runs, 0, np.promote_types(a.dtype, np.float64)).astype(a.dtype)
    out = pool.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    if a.shape[-1] == 1:
        return np.multiply(a, b, out=out)
    parts = threads.shares(len(out), work // _PRODUCT_SHARE)
    jobs = [partial(np.matmul, a[part], b[part] if b.ndim > 2 else b, out=out[part]) for part in parts]
    with threads.serial_blas():
        threads.run_all(jobs)
    return out
