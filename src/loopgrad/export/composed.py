"""Primitives that ONNX lacks, or has only roughly, written in those that it has."""

import math
from collections.abc import Callable
from string import ascii_lowercase
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Op, Shape, Value
from loopgrad.graph.numerics import Index
from loopgrad.graph.numpy_api.indexing import take

FMOD = Op("fmod", np.fmod, ops.REMAINDER.infer)
ARCTAN32 = Op("arctan", np.arctan, ops.ARCTAN.infer)
_NO_INDEX = 1 << 40  # outside every table, so that the run-time refuses it too


def _whole_power(x: Value, *, n: int) -> Value:
    if n < 1:
        return 1 / x if n else np.where(x == x, x.dtype.type(1), x.dtype.type(1))
    return x.copy() if n == 1 else ops.MULTIPLY(_whole_power(x, n=n - 1), x)


def _expm1(x: Value) -> Value:
    return np.where(abs(x) < 1, np.tanh(x / 2) * (np.exp(x) + 1), np.exp(x) - 1)


def _log1p(x: Value) -> Value:
    """The quotient makes up for what rounding ``1 + x`` lost."""
    u = 1 + x
    return np.where((u == 1) | (u == np.inf), x, np.log(u) * (x / (u - 1)))


def _sigmoid(x: Value) -> Value:
    """Run-times approximate their own Sigmoid to an absolute error, which a later log would magnify."""
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _logaddexp(a: Value, b: Value) -> Value:
    return np.where(a == b, a + math.log(2), np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))))


def _remainder(a: Value, b: Value) -> Value:
    rest = FMOD(a, b)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    whole = ops.DIVIDE(a - a % b, b)
    return np.floor(whole + 0.5) if a.dtype.kind == "f" else whole


def _checked_index(ids: Value, *, size: int, wrap: bool) -> Value:
    ids = np.where(ids < 0, ids + size, ids) if wrap else ids
    return np.where((ids < 0) | (ids >= size), _NO_INDEX, ids)


def _place(*pieces: Value, shape: Shape, indices: tuple[Index, ...]) -> Value:
    """Along each axis, an entry is looked up in the piece or in a zero that is joined to it."""
    total = pieces[0].dtype.type(0)
    for piece, index in zip(pieces, indices):
        for axis, part in enumerate(index):
            if part is not None:
                sources = np.full(shape[axis], len(part))
                sources[part] = np.arange(len(part))
                zero = ops.zeros((*piece.shape[:axis], 1, *piece.shape[axis + 1 :]), piece.dtype)
                piece = take(np.concatenate([piece, zero], axis), sources, axis)
        total = total + piece
    return total


def _scatter(g: Value, ids: Value, *, batch: int, shape: Shape) -> Value:
    labels = ascii_lowercase[: g.ndim]
    chosen = (ids[..., None] == np.arange(shape[batch])).astype(g.dtype)
    return np.einsum(f"{labels[: ids.ndim]}Z,{labels}->{labels[:batch]}Z{labels[ids.ndim :]}", chosen, g)


COMPOSED: dict[Op, Callable[..., Any]] = {
    ops.WHOLE_POWER: _whole_power,
    ops.EXPM1: _expm1,
    ops.LOG1P: _log1p,
    ops.SIGMOID: _sigmoid,
    ops.SOFTPLUS: lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))),
    ops.LOGADDEXP: _logaddexp,
    ops.RELU: lambda x: np.maximum(x, 0),
    ops.TAN: lambda x: np.sin(x) / np.cos(x),
    ops.SINH: lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    ops.COSH: lambda x: (np.exp(x) + np.exp(-x)) / 2,
    ops.ARCTAN: lambda x: ARCTAN32(x.astype(np.float32)).astype(x.dtype),  # ONNX Runtime has no wider one
    ops.SCALE: lambda g, slope: np.where(g == 0, g, g * slope),
    ops.REMAINDER: _remainder,
    ops.FLOOR_DIVIDE: _floor_divide,
    ops.NOT_EQUAL: lambda a, b: ~ops.EQUAL(a, b),
    ops.STOP_GRADIENT: lambda x: x.copy(),
    ops.CHECK_INDEX: _checked_index,
    ops.PLACE: _place,
    ops.SCATTER: _scatter,
}
