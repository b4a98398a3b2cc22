"""Slices, integer-array and boolean indexing, and look-ups."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from loopgrad.graph import ops
from loopgrad.graph.core import Shape, Value
from loopgrad.graph.numerics import Index
from loopgrad.graph.numpy_api.filling import sliced
from loopgrad.graph.numpy_api.operands import broadcast, cast, handles, operand, reshaped, transposed
from loopgrad.graph.source import NeedsValues, tracing_error
from loopgrad.graph.tracer import Tracer, concrete


def checked(ids: Any, size: int, wrap: bool = True) -> Value:
    """``ids`` as indices from 0 into an axis of this size. Others raise IndexError once they have values."""
    ids = operand(ids)
    if ids.dtype.kind not in "iu" and ids.size:
        raise IndexError(f"arrays used as indices must be of integer type, not {ids.dtype}")
    if size == 0 and ids.size:
        raise IndexError("cannot look up anything in an axis of size 0")
    if ids.dtype == np.uint64:
        ids = np.minimum(ids, np.iinfo(np.int64).max)
    return ops.CHECK_INDEX(cast(ids, ops.INT), size=size, wrap=wrap)


@handles(np.take)
def take(a: Any, indices: Any, axis: int | None = None) -> Value:
    a = operand(a)
    if axis is None:
        a, axis = np.ravel(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    ids = checked(indices, a.shape[axis])
    found = ops.GATHER(np.moveaxis(a, axis, 0) if axis else a, ids, batch=0)
    k = ids.ndim
    return transposed(found, [*range(k, k + axis), *range(k), *range(k + axis, found.ndim)])


@handles(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Value:
    arr, indices = operand(arr), operand(indices)
    if axis is None:
        arr, axis = np.ravel(arr), 0
    if arr.ndim != indices.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    arr, ids = np.moveaxis(arr, axis, -1), np.moveaxis(checked(indices, arr.shape[axis]), axis, -1)
    lead = np.broadcast_shapes(arr.shape[:-1], ids.shape[:-1])
    arr, ids = broadcast(arr, lead + arr.shape[-1:]), broadcast(ids, lead + ids.shape[-1:])
    return np.moveaxis(ops.GATHER(arr, ids, batch=len(lead)), -1, axis)


def _entry(item: Any) -> Any:
    """One entry of an index, as None, ..., a slice, an int or an array."""
    if item is None or item is ... or type(item) in (slice, int):
        return item
    item = operand(item)
    if item.dtype == bool and (item := concrete(item)) is None:
        raise tracing_error(
            "it uses boolean indexing, whose shape depends on values; write np.where", NeedsValues
        )
    if item.dtype == bool and not item.ndim:
        raise tracing_error("a single boolean cannot index a traced array; write x[None] or np.where")
    return operator.index(item) if type(item) is not Tracer and not item.ndim else item


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool


@handles(np.ndarray.__getitem__)
def getitem(x: Value, index: Any) -> Value:
    if (
        type(index) is int and x.shape and 0 <= index < x.shape[0]
    ):  # quickly, since loops and unpacking do this
        return ops.RESHAPE(sliced(x, ops.along(0, x.ndim, range(index, index + 1))), shape=x.shape[1:])
    ranges, shape, arrays, first = parsed(x, index)
    part = reshaped(sliced(x, ranges), shape)
    if not arrays:
        return part
    table, ids, batch, _ = as_table(part, arrays)
    found, k = ops.GATHER(table, ids, batch=batch), ids.ndim
    if k == 0 and type(x) is Tracer:  # NumPy gives a view for single integers
        return x.viewed_as(found, getitem, {"index": index})
    return transposed(found, [*range(k, k + first), *range(k), *range(k + first, found.ndim)])


def parsed(x: Value, index: Any) -> tuple[Index, Shape, dict[int, Value], int]:
    """An index as the slices of ``x``, their shape with any new axes, the index arrays by axis of that
    shape, and where the arrays' own axes go in the result."""
    items = [_entry(item) for item in (index if type(index) is tuple else (index,))]
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    ellipses = sum(item is ... for item in items)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > x.ndim:
        raise IndexError(
            f"too many indices for array: array is {x.ndim}-dimensional, but {used} were indexed"
        )
    fancy = any(hasattr(item, "shape") for item in items)

    ranges: list[range | None] = []  # for each axis of x
    shape: list[int] = []  # after the slices and new axes
    arrays: dict[int, Value] = {}  # by axis of that shape
    for item in items + [...] * (not ellipses):
        axis = len(ranges)
        if item is None:
            shape.append(1)
        elif type(item) is slice:
            part = range(x.shape[axis])[item] or range(0)
            ranges.append(None if part == range(x.shape[axis]) else part)
            shape.append(len(part))
        elif type(item) is int and not fancy:
            if not -x.shape[axis] <= item < x.shape[axis]:
                raise IndexError(f"index {item} is out of bounds for axis {axis} with size {x.shape[axis]}")
            ranges.append(range(item % x.shape[axis], item % x.shape[axis] + 1))
        else:
            sizes = x.shape[
                axis : axis + (x.ndim - used if item is ... else item.ndim if _is_mask(item) else 1)
            ]
            if _is_mask(item) and item.shape != sizes:
                raise IndexError(
                    f"boolean index of shape {item.shape} did not match the axes of sizes {sizes}"
                )
            if item is not ...:
                arrays.update(enumerate(item.nonzero() if _is_mask(item) else [operand(item)], len(shape)))
            ranges += [None] * len(sizes)
            shape += sizes
    # NumPy leaves the looked-up axes in place if their indices stand side by side, and else puts them first.
    places = [i for i, item in enumerate(items) if type(item) is int or hasattr(item, "shape")]
    first = min(arrays) if arrays and places[-1] - places[0] == len(places) - 1 else 0
    return tuple(ranges), tuple(shape), arrays, first


def as_table(x: Value, arrays: dict[int, Value]) -> tuple[Value, Value, int, list[int]]:
    """The table, ids and ``batch`` with which GATHER indexes ``x``, and the table's order of axes."""
    try:
        shape = np.broadcast_shapes(*[ids.shape for ids in arrays.values()])
    except ValueError:
        shapes = " ".join(str(ids.shape) for ids in arrays.values())
        raise IndexError(f"indexing arrays could not be broadcast together with shapes {shapes}") from None
    # In x[np.arange(B), labels] each row looks into itself, which must not count as rows interacting.
    own = [
        axis for axis, ids in arrays.items() if len(arrays) > 1 and _counts_rows(ids, x.shape[axis], shape)
    ][:1]
    looked = [axis for axis in arrays if axis not in own]
    ids = checked(arrays[looked[0]], x.shape[looked[0]])
    for axis in looked[1:]:
        ids = ids * x.shape[axis] + checked(arrays[axis], x.shape[axis])
    rest = [axis for axis in range(x.ndim) if axis not in arrays]
    merged = [
        *shape[: len(own)],
        math.prod(x.shape[axis] for axis in looked),
        *[x.shape[axis] for axis in rest],
    ]
    table = reshaped(transposed(x, own + looked + rest), tuple(merged))
    return table, broadcast(ids, shape), len(own), own + looked + rest


def _counts_rows(ids: Value, size: int, shape: tuple[int, ...]) -> bool:
    if type(ids) is Tracer or shape[:1] != (size,) or ids.shape != (size,) + (1,) * (len(shape) - 1):
        return False
    return ids.dtype.kind in "iu" and np.array_equal(ids.ravel(), np.arange(size))
