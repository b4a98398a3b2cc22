"""The handlers of NumPy's conveniences that are a few lines of its other functions, such as ``cov`` and
``meshgrid``.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from loopgrad.graph import ops
from loopgrad.graph.numpy_api.indexing import take
from loopgrad.graph.numpy_api.operands import cast, conjugate, handles, operand, probe, real_only
from loopgrad.graph.source import NeedsValues, tracing_error
from loopgrad.graph.tracer import HANDLERS, Tracer, concrete
from loopgrad.graph.types import Array

HANDLERS[np.diagflat] = lambda v, k=0: np.diag(np.ravel(v), k)
HANDLERS[np.tril_indices_from] = lambda arr, k=0: np.tril_indices_from(probe(arr), k)
HANDLERS[np.triu_indices_from] = lambda arr, k=0: np.triu_indices_from(probe(arr), k)
HANDLERS[np.diag_indices_from] = lambda arr: np.diag_indices_from(probe(arr))


def _outer(ufunc: np.ufunc, a: ArrayLike, b: ArrayLike) -> Array:
    """``ufunc.outer(a, b)``: ``a`` gets a trailing axis for each of ``b``'s, and broadcasting does the
    rest."""
    a, b = operand(a), operand(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)


for _ufunc in (np.add, np.subtract, np.multiply, np.divide, np.power, np.maximum, np.minimum):
    HANDLERS[_ufunc, "outer"] = partial(_outer, _ufunc)


@handles(np.delete)
def delete(arr: ArrayLike, obj: Any, axis: int | None = None) -> Array:
    """NumPy works out which positions remain, and those are looked up."""
    arr, axis = (np.ravel(arr), 0) if axis is None else (operand(arr), axis)
    if type(obj) is Tracer:
        obj = np.asarray(obj)  # the result's size depends on it, so it must have a value
    return take(arr, np.delete(np.arange(arr.shape[axis]), obj), axis)


@handles(np.bincount)
def bincount(x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0) -> Array:
    """``np.bincount``, as a scatter that adds each weight, or 1, into the bin of its id.

    Ids that have no values yet cannot decide the result's length, so ``minlength`` does.
    """
    ids = operand(x)
    if (known := concrete(ids)) is not None:
        size = len(np.bincount(known, minlength=minlength))  # with NumPy's own errors
    else:
        size = len(np.bincount(np.zeros((0,) * ids.ndim, ids.dtype), minlength=minlength))
        if not size:
            raise tracing_error("the length of np.bincount depends on values; give it minlength", NeedsValues)
    ids = cast(ids, ops.INT)
    error = ValueError, f"np.bincount of traced ids needs them from 0 to minlength - 1, which is {size - 1}"
    ids = ops.CHECK((ids >= 0) & (ids < size), ids, error=error)
    terms = (
        np.ones(ids.shape, ops.INT) if weights is None else cast(real_only(operand(weights)), np.dtype(float))
    )
    if terms.shape != ids.shape:
        raise ValueError(
            f"np.bincount needs a weight for each id, but got shapes {terms.shape} and {ids.shape}"
        )
    return ops.SCATTER(terms, ids, batch=0, shape=(size,))


@handles(np.meshgrid)
def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Array, ...]:
    xs = [np.ravel(operand(x)) for x in xi]
    like = np.meshgrid(*map(probe, xs), copy=False, sparse=True, indexing=indexing)  # type: ignore[call-overload]
    grids = [x.reshape(y.shape) for x, y in zip(xs, like)]
    return tuple(x.copy() for x in (grids if sparse else np.broadcast_arrays(*grids)))


@handles(np.trapezoid)
def trapezoid(y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    y = operand(y)
    if x is not None:
        x = operand(x)
        dx = np.diff(x if x.ndim == 1 else np.moveaxis(x, axis % y.ndim - y.ndim, -1))
    y = np.moveaxis(y, axis, -1)
    return np.sum(dx * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


@handles(np.cov)
def cov(
    m: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Array:
    parts = [operand(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in parts):
        raise ValueError("np.cov takes arrays of at most 2 dimensions")
    xs = np.concatenate([np.atleast_2d(x if rowvar else x.T) for x in parts])
    xs = cast(xs, np.promote_types(xs.dtype, np.float64))
    xs = xs - xs.mean(1, keepdims=True)
    if ddof is None:
        ddof = 0 if bias else 1
    return np.squeeze(xs @ conjugate(xs).T / max(xs.shape[1] - ddof, 0))
