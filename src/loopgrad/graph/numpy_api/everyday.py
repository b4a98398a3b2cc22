"""NumPy's conveniences that are a few lines of its other functions."""

from functools import partial
from typing import Any

import numpy as np

from loopgrad.graph.core import Value
from loopgrad.graph.numpy_api.indexing import take
from loopgrad.graph.numpy_api.operands import cast, conjugate, handles, operand, probe
from loopgrad.graph.tracer import HANDLERS, Tracer

HANDLERS[np.diagflat] = lambda v, k=0: np.diag(np.ravel(v), k)
HANDLERS[np.tril_indices_from] = lambda arr, k=0: np.tril_indices_from(probe(arr), k)
HANDLERS[np.triu_indices_from] = lambda arr, k=0: np.triu_indices_from(probe(arr), k)
HANDLERS[np.diag_indices_from] = lambda arr: np.diag_indices_from(probe(arr))


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Value:
    a, b = operand(a), operand(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)


for _ufunc in (np.add, np.subtract, np.multiply, np.divide, np.power, np.maximum, np.minimum):
    HANDLERS[_ufunc, "outer"] = partial(_outer, _ufunc)


@handles(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Value:
    arr, axis = (np.ravel(arr), 0) if axis is None else (operand(arr), axis)
    if type(obj) is Tracer:
        obj = np.asarray(obj)  # the result's size depends on it, so it must have a value
    return take(arr, np.delete(np.arange(arr.shape[axis]), obj), axis)


@handles(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Value, ...]:
    xs = [np.ravel(operand(x)) for x in xi]
    like = np.meshgrid(*map(probe, xs), copy=False, sparse=True, indexing=indexing)  # type: ignore[call-overload]
    grids = [x.reshape(y.shape) for x, y in zip(xs, like)]
    return tuple(x.copy() for x in (grids if sparse else np.broadcast_arrays(*grids)))


@handles(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Value:
    y = operand(y)
    if x is not None:
        x = operand(x)
        dx = np.diff(x if x.ndim == 1 else np.moveaxis(x, axis % y.ndim - y.ndim, -1))
    y = np.moveaxis(y, axis, -1)
    return np.sum(dx * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


@handles(np.cov)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Value:
    parts = [operand(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in parts):
        raise ValueError("np.cov takes arrays of at most 2 dimensions")
    xs = np.concatenate([np.atleast_2d(x if rowvar else x.T) for x in parts])
    xs = cast(xs, np.promote_types(xs.dtype, np.float64))
    xs = xs - xs.mean(1, keepdims=True)
    return np.squeeze(xs @ conjugate(xs).T / max(xs.shape[1] - (int(not bias) if ddof is None else ddof), 0))
