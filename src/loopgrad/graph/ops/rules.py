"""Helpers for defining primitives: shape rules, axis labels and the constructor of elementwise operations.

The other modules of ``ops`` build their ``Op`` records from these. ``Op`` explains each kind of rule.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from loopgrad.graph.core import AxisLabels, Labels, Op, Shape, ShapeAndType, Shaped
from loopgrad.graph.numerics import Index, pooled
from loopgrad.graph.types import Array

BOOL, INT = np.dtype(bool), np.dtype(np.int64)

UFUNCS: dict[np.ufunc, Op] = {}
"""The primitive behind each NumPy ufunc that has one. ``elementwise`` fills this table."""


class Piece(NamedTuple):
    """The cotangent of a sliced array: ``g`` inside the slice ``where``, and zero outside it.

    The backward pass collects the pieces of one array and joins them once, so that ``n`` slices cost one
    array of zeros and not ``n``.
    """

    where: Index
    g: Array


def zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A read-only array of zeros that takes no memory, because all its strides are 0."""
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))


def slice_along(axis: int, ndim: int, part: range) -> Index:
    """The index that takes ``part`` of one axis, and all of the other axes."""
    return (None,) * axis + (part,) + (None,) * (ndim - axis - 1)


_common_shape = lru_cache(1024)(np.broadcast_shapes)


def infer_broadcast(*args: Shaped, **params: object) -> ShapeAndType:
    """The shape rule of elementwise operations: the broadcast shape, and the last argument's dtype."""
    shape = args[0].shape
    for arg in args:
        if arg.shape != shape:
            shape = _common_shape(shape, arg.shape)
    return shape, arg.dtype


def infer_given_shape(x: Shaped, *others: Shaped, shape: Shape, **params: object) -> ShapeAndType:
    """The shape rule of operations whose parameter ``shape`` is that of their result."""
    return shape, x.dtype


def per_argument(*rules: Callable[..., Any] | None) -> Callable[..., Any]:
    """Combine one ``rule(...)`` for each argument into ``rule(i, ...)``. A rule of None gives None."""
    return lambda i, *args, **params: rules[i] and rules[i](*args, **params)


def labels_except(x: Shaped, mixed: Iterable[int]) -> Labels:
    """Axis labels for an ``axes`` rule: each axis of ``x`` gets its own number, and the ``mixed`` ones None.

    None says that the operation mixes or moves entries along that axis, so it cannot be the batch.
    """
    mixed = set(mixed)
    return [None if i in mixed else i for i in range(len(x.shape))]


def mixing(which: Callable[..., Iterable[int]]) -> Callable[..., AxisLabels]:
    """The ``axes`` rule of an operation that mixes or moves entries along the axes ``which(**params)``."""

    def axes(out: Shaped, *args: Shaped, **params: object) -> AxisLabels:
        kept = labels_except(out, which(**params))
        return [kept] * len(args), kept

    return axes


def mixing_last_axis(out: Shaped, x: Shaped, **params: object) -> AxisLabels:
    """The ``axes`` rule of an operation that mixes the entries along the last axis of its one argument."""
    kept = labels_except(x, [len(x.shape) - 1])
    return [kept], kept


def elementwise(
    name: str,
    run: Callable[..., Any],
    *rules: Callable[..., Array | None] | None,
    dtype: np.dtype | None = None,
    **fields: Any,
) -> Op:
    """Define an operation that works entry by entry, and broadcasts its arguments.

    Args:
        name: Its name in printed graphs.
        run: Its NumPy meaning. A ufunc is also entered in ``UFUNCS``, so that it takes traced values.
        *rules: For each argument, ``rule(g, out, *args)`` is its cotangent. None stands for zero. With no
            rules at all, the result is a constant to differentiation.
        dtype: The result's dtype, if it is not that of the last argument.
        **fields: Further fields of ``Op``.
    """
    op = Op(
        name,
        pooled(run, dtype) if isinstance(run, np.ufunc) else run,
        infer_broadcast if dtype is None else lambda *args: (infer_broadcast(*args)[0], dtype),
        per_argument(*rules) if rules else None,
        elementwise=True,
        **fields,
    )
    if isinstance(run, np.ufunc):
        UFUNCS[run] = op
    return op
