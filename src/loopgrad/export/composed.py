"""Primitives that ONNX lacks, or has only roughly, written in those that it has."""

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
    ops.ARCTAN: lambda x: ARCTAN32(x.astype(np.float32)).astype(x.dtype),  # ONNX Runtime has no wider one
    ops.REMAINDER: _remainder,
    ops.FLOOR_DIVIDE: _floor_divide,
    ops.STOP_GRADIENT: lambda x: x.copy(),
    ops.CHECK_INDEX: _checked_index,
    ops.PLACE: _place,
    ops.SCATTER: _scatter,
}
