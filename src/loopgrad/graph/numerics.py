"""The NumPy meaning of the primitives that take more than one call. Large results come from the pool."""

import cmath
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from loopgrad.graph.core import Shape
from loopgrad.runtime import pool, threads

Index = tuple[range | None, ...]  # one range for each axis; None is the whole axis
MOST_TERMS = 1024  # that are added one by one in a narrow type, which in float32 loses at most 3e-5
RUN = 2048  # terms of a float32 sum that may be added one by one
LARGE = pool.SMALLEST // 4  # elements


def compact(x: Any) -> Any:
    """``x`` with each broadcast axis cut to one entry."""
    if 0 not in x.strides:
        return x
    return x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]


def snapshot(x: np.ndarray) -> np.ndarray:
    """A copy that takes no more memory than ``x`` does, and no transposition to make."""
    if x.size < LARGE:
        return x.copy("K")
    if 0 in x.strides:
        return np.broadcast_to(pool.copy(compact(x)), x.shape)
    return pool.copy(x.T).T if x.flags.f_contiguous else pool.copy(x)


def _reduced(ufunc: np.ufunc, x: Any, axes: Shape) -> Any:
    """NumPy adds rows one by one, which costs float32 its digits. So many rows are added in levels."""
    if x.size > RUN and ufunc is np.add and x.dtype.char in "fF" and x.ndim > 1:
        long = [i for i in axes if x.shape[i] > 1]
        if RUN < math.prod(x.shape[i] for i in long) < x.size and long[0] < x.ndim - 1:
            if x.shape[long[0]] <= RUN:
                return _reduced(ufunc, ufunc.reduce(x, long[0], keepdims=True), axes)
            rows = np.moveaxis(x, long[0], 0)
            whole = len(rows) // RUN * RUN
            sums = [rows[:whole].reshape(-1, RUN, *rows.shape[1:]).sum(1), rows[whole:].sum(0)[None]]
            return _reduced(ufunc, np.moveaxis(np.concatenate(sums), 0, long[0]), axes)
    return ufunc.reduce(x, axes, x.dtype, keepdims=True)


def reduce(ufunc: np.ufunc, x: Any, *, axes: Shape) -> Any:
    parts = threads.shares(len(x), x.size // threads.SHARE) if x.size > threads.SHARE else []
    if len(parts) < 2:
        return _reduced(ufunc, x, axes)
    found: list[Any] = [None] * len(parts)

    def job(i: int) -> None:
        found[i] = _reduced(ufunc, x[parts[i]], axes)

    threads.run_all([partial(job, i) for i in range(len(parts))])
    return ufunc.reduce(found, 0, x.dtype) if 0 in axes else np.concatenate(found)


def broadcast(x: Any, *, shape: Shape) -> np.ndarray:
    if x.size == 1:  # the cotangent of a sum, mostly
        return np.ndarray(shape, x.dtype, x.tobytes(), strides=(0,) * len(shape))
    return np.broadcast_to(x, shape)


def pooled(ufunc: np.ufunc, dtype: Any = None) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        if args[0].size < LARGE and args[-1].size < LARGE:
            return ufunc(*args)
        parts = list(map(compact, args))
        out = pool.empty(np.broadcast(*parts).shape, np.dtype(dtype or args[0].dtype))
        threads.apply(ufunc, *parts, out=out)
        shape = np.broadcast(*args).shape
        return out if out.shape == shape else broadcast(out, shape=shape)

    return run


multiply, _square = pooled(np.multiply), pooled(np.square)


def scale(g: Any, slope: Any) -> Any:
    product = multiply(g, slope)
    if not product.ndim:
        return g if g == 0 and product != product else product
    if product.size == 0 or (not any(g.strides) and g.flat[0] != 0):
        return product
    return np.where(g == 0, g, product) if cmath.isnan(np.minimum.reduce(compact(product), None)) else product


def where(condition: Any, a: Any, b: Any) -> Any:
    """``np.where``, which branches on each entry. Against zeros, a mask on the bits is five times as fast."""
    if condition.size >= 1024 and a.dtype.kind == "f" and a.itemsize <= 8:
        for kept, zero, keeps in ((a, b, condition), (b, a, None)):
            if not zero.ndim and not any(zero.tobytes()):
                bits = np.dtype(f"i{a.itemsize}")
                ones = np.negative((~condition if keeps is None else keeps).view(np.int8))
                return np.bitwise_and(np.asarray(kept).view(bits), ones, dtype=bits).view(a.dtype)
    return np.where(condition, a, b)


def sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return np.maximum(small, x >= 0) / (1 + small)


def from_parts(re: Any, im: Any) -> Any:
    out = pool.empty(np.broadcast(re, im).shape, np.promote_types(re.dtype, np.complex64))
    out.real, out.imag = re, im
    return out


def whole_power(x: Any, *, n: int) -> Any:
    return _square(x) if n == 2 else x**n


def checked_index(ids: Any, *, size: int, wrap: bool) -> Any:
    if not ids.size:
        return ids.copy()
    low, high = np.minimum.reduce(ids, None), np.maximum.reduce(ids, None)
    if low < (-size if wrap else 0) or high >= size:
        raise index_error(high if high >= size else low, size, wrap)
    return ids % size if low < 0 else ids.copy()


def check(ok: Any, x: Any, *, error: tuple[type[Exception], str]) -> Any:
    if not ok.all():
        raise error[0](error[1])
    return np.array(np.broadcast_to(x, np.broadcast_shapes(ok.shape, x.shape)))


def index_error(value: int, size: int, wrap: bool) -> IndexError:
    if wrap:
        return IndexError(f"index {value} is out of bounds for an axis of size {size}")
    return IndexError(f"label {value} is outside the {size} classes, which run from 0 to {size - 1}")


def as_slices(index: Index) -> tuple[slice, ...]:
    return tuple(
        slice(None) if r is None else slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in index
    )


def place(*pieces: Any, shape: Shape, indices: tuple[Index, ...]) -> np.ndarray:
    out = pool.zeros(shape, pieces[0].dtype)
    for piece, index in zip(pieces, indices):
        out[as_slices(index)] += piece
    return out


def concatenate(*parts: Any, axis: int) -> np.ndarray:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return np.concatenate(parts, axis, out=pool.empty(tuple(shape), parts[0].dtype))


def _flat_ids(ids: Any, shape: Shape, batch: int) -> Any:
    """``ids`` into a table of this shape whose first ``batch + 1`` axes are merged."""
    if batch == 0:
        return ids
    starts = np.arange(math.prod(shape[:batch])) * shape[batch]
    return ids + starts.reshape(shape[:batch] + (1,) * (ids.ndim - batch))


def gather(x: Any, ids: Any, *, batch: int) -> Any:
    table = x.reshape(math.prod(x.shape[: batch + 1]), *x.shape[batch + 1 :])
    out = pool.empty(ids.shape + table.shape[1:], x.dtype)
    return np.take(table, _flat_ids(ids, x.shape, batch), axis=0, out=out, mode="clip")  # checked before


def scatter(g: Any, ids: Any, *, batch: int, shape: Shape) -> np.ndarray:
    out = pool.zeros(shape, g.dtype)
    sums = table = out.reshape(math.prod(shape[: batch + 1]), math.prod(shape[batch + 1 :]))
    ids = np.ravel(_flat_ids(ids, shape, batch))
    rows: Any = slice(None)
    if g.dtype.kind in "fc" and ids.size > MOST_TERMS and np.bincount(ids).max() > MOST_TERMS:
        rows, ids = np.unique(ids, return_inverse=True) if len(table) > ids.size else (rows, ids)
        sums = np.zeros_like(table[rows], np.promote_types(g.dtype, np.float64))
    entries = ids[:, None] * sums.shape[1] + np.arange(sums.shape[1])
    np.add.at(
        sums.reshape(-1), entries.reshape(-1), np.asarray(g, sums.dtype).reshape(-1)
    )  # fast only in 1-D
    if sums is not table:
        table[rows] = sums
    return out


def update(x: Any, ids: Any, new: Any, *, batch: int) -> np.ndarray:
    out = pool.copy(x)
    table = out.reshape(math.prod(x.shape[: batch + 1]), *x.shape[batch + 1 :])
    table[_flat_ids(ids, x.shape, batch)] = new
    return out


@cache
def labels(spec: str) -> tuple[str, str, str]:
    """The labels of both operands and of the result."""
    operands, out = spec.split("->")
    a, b = operands.split(",")
    return a, b, out


@cache
def _as_matmul(spec: str) -> tuple[Any, ...]:
    a, b, out = labels(spec)
    batch = [c for c in out if c in a and c in b]
    left = [c for c in out if c not in b]
    right = [c for c in out if c not in a]
    inner = [c for c in a if c not in out]
    a_axes = [a.index(c) for c in batch + left + inner]
    b_axes = [b.index(c) for c in batch + inner + right]
    return a_axes, b_axes, [(batch + left + right).index(c) for c in out], len(batch), len(left), len(inner)


def einsum(a: Any, b: Any, *, spec: str, guard: Shape = ()) -> Any:
    product = _einsum(a, b, spec)
    if guard:  # what is not finite in an operand shows in the product, so the smaller of them tells
        other = (b, a)[guard[0]]
        witness = other if len(guard) == 1 and other.size < product.size else product
        if witness.size and not cmath.isfinite(np.add.reduce(witness, None)):
            return guarded(partial(_einsum, spec=spec), a, b, guard)
    return product


def guarded(times: Callable[[Any, Any], Any], a: Any, b: Any, guard: Shape) -> Any:
    """``times(a, b)`` without the terms in which a zero of a guarded operand meets NaN or infinity."""
    factors = [a, b]
    finite, spoiled = [a, b], []
    for i in guard:
        ok = np.isfinite(factors[1 - i])
        finite[1 - i] = np.where(ok, factors[1 - i], 0)
        met = (factors[i] != 0).astype(a.dtype), (~ok).astype(a.dtype)
        spoiled.append(times(*(met[::-1] if i else met)))
    return np.where(sum(spoiled[1:], spoiled[0]) != 0, times(a, b), times(*finite))


def _einsum(a: Any, b: Any, spec: str) -> Any:
    a_axes, b_axes, out_axes, batch, left, inner = _as_matmul(spec)
    a, b = a.transpose(a_axes), b.transpose(b_axes)
    stack, rows, columns = a.shape[:batch], a.shape[batch : batch + left], b.shape[batch + inner :]
    depth = math.prod(a.shape[batch + left :])
    product = _matmul(a.reshape(*stack, math.prod(rows), depth), b.reshape(*stack, depth, math.prod(columns)))
    return product.reshape(stack + rows + columns).transpose(out_axes)


def _matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    work = a.size * b.shape[-1]
    if work < 1 << 13:  # too small for BLAS to wake its threads
        return a @ b
    a, b = (pool.copy(x) if 0 in x.strides and min(x.shape[-2:]) > 1 else x for x in (a, b))
    if a.shape[-1] > 8 * RUN and a.dtype.char in "fF" and 1 in (a.shape[-2], b.shape[-1]):
        # With a vector, BLAS too may add the terms one by one.
        runs = [_matmul(a[..., i : i + RUN], b[..., i : i + RUN, :]) for i in range(0, a.shape[-1], RUN)]
        return np.sum(runs, 0, np.promote_types(a.dtype, np.float64)).astype(a.dtype)
    out = pool.empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    if a.shape[-1] == 1:
        return np.multiply(a, b, out=out)
    parts = threads.shares(len(out), work >> 22)
    jobs = [partial(np.matmul, a[part], b[part] if b.ndim > 2 else b, out=out[part]) for part in parts]
    with threads.serial_blas():
        threads.run_all(jobs)
    return out
