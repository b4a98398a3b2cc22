"""The handlers that read from a traced array by an index: slices, integer arrays, boolean masks and ``take``.

``parse_index`` splits any NumPy index into a slice and some integer arrays. The slice becomes ``ops.SLICE``.
``as_table`` merges the integer arrays into one, for one ``ops.GATHER``. ``assignment`` writes by the same two
steps.
"""

import math
import operator
from types import EllipsisType
from typing import NamedTuple, TypeGuard

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from loopgrad.graph import ops
from loopgrad.graph.core import Shape
from loopgrad.graph.numerics import Index
from loopgrad.graph.numpy_api.filling import sliced
from loopgrad.graph.numpy_api.operands import broadcast, cast, handles, operand, reshaped, transposed
from loopgrad.graph.source import NeedsValues, tracing_error
from loopgrad.graph.tracer import Tracer, concrete
from loopgrad.graph.types import Array

IndexItem = EllipsisType | slice | int | Array | None
"""One entry of a NumPy index, after ``_normalized_item``."""


class ParsedIndex(NamedTuple):
    """A NumPy index as a slice, followed by a look-up with integer arrays."""

    ranges: Index
    """The slice."""
    shape: Shape
    """The shape after slicing, with the axes of integers dropped and those of None added."""
    arrays: dict[int, Array]
    """The integer arrays, by the axis of that shape that each indexes."""
    position: int
    """The axis of the result at which the arrays' own axes begin."""


class Table(NamedTuple):
    """An array arranged so that ``ops.GATHER(rows, ids, batch=batch)`` indexes it."""

    rows: Array
    ids: Array
    batch: int
    order: list[int]
    """The array's axes in the order in which ``rows`` has them, before the indexed ones were merged."""


def checked(ids: ArrayLike, size: int, wrap: bool = True) -> Array:
    """``ids`` as int64 indices from 0 into an axis of this size. With ``wrap``, negative ones count from the
    end.

    An index out of range raises ``IndexError``: now if it has a value, and otherwise when the program runs.
    """
    ids = operand(ids)
    if ids.dtype.kind not in "iu" and ids.size:
        raise IndexError(f"arrays used as indices must be of integer type, not {ids.dtype}")
    if size == 0 and ids.size:
        raise IndexError("cannot look up anything in an axis of size 0")
    if ids.dtype == np.uint64:
        ids = np.minimum(ids, np.iinfo(np.int64).max)
    return ops.CHECK_INDEX(cast(ids, ops.INT), size=size, wrap=wrap)


@handles(np.take)
def take(a: ArrayLike, indices: ArrayLike, axis: int | None = None) -> Array:
    a = operand(a)
    if axis is None:
        a, axis = np.ravel(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    ids = checked(indices, a.shape[axis])
    found = ops.GATHER(np.moveaxis(a, axis, 0) if axis else a, ids, batch=0)
    k = ids.ndim
    return transposed(found, [*range(k, k + axis), *range(k), *range(k + axis, found.ndim)])


@handles(np.take_along_axis)
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Array:
    arr, indices = operand(arr), operand(indices)
    if axis is None:
        arr, axis = np.ravel(arr), 0
    if arr.ndim != indices.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    arr, ids = np.moveaxis(arr, axis, -1), np.moveaxis(checked(indices, arr.shape[axis]), axis, -1)
    lead = np.broadcast_shapes(arr.shape[:-1], ids.shape[:-1])
    arr, ids = broadcast(arr, lead + arr.shape[-1:]), broadcast(ids, lead + ids.shape[-1:])
    return np.moveaxis(ops.GATHER(arr, ids, batch=len(lead)), -1, axis)


def _normalized_item(item: object) -> IndexItem:
    """One entry of an index as None, ``...``, a slice, an int, an integer array or a plain boolean mask."""
    if item is None or item is ... or type(item) is slice or type(item) is int:
        return item
    array = operand(item)
    if array.dtype == bool and (array := concrete(array)) is None:
        raise tracing_error(
            "it uses boolean indexing, whose shape depends on values; write np.where", NeedsValues
        )
    if array.dtype == bool and not array.ndim:
        raise tracing_error("a single boolean cannot index a traced array; write x[None] or np.where")
    return operator.index(array) if type(array) is not Tracer and not array.ndim else array


def _is_mask(item: IndexItem) -> TypeGuard[Array]:
    return isinstance(item, np.ndarray) and item.dtype == bool


def _axes_indexed(item: IndexItem) -> int:
    """How many axes of the array an entry of an index uses up. An ellipsis counts for none here."""
    if item is None or item is ...:
        return 0
    return item.ndim if _is_mask(item) else 1


@handles(np.ndarray.__getitem__)
def getitem(x: Array, index: object) -> Array:
    if type(index) is int and x.shape and 0 <= index < x.shape[0]:  # a fast path for loops and unpacking
        return ops.RESHAPE(sliced(x, ops.slice_along(0, x.ndim, range(index, index + 1))), shape=x.shape[1:])
    ranges, shape, arrays, position = parse_index(x, index)
    part = reshaped(sliced(x, ranges), shape)
    if not arrays:
        return part
    table = as_table(part, arrays)
    found, k = ops.GATHER(table.rows, table.ids, batch=table.batch), table.ids.ndim
    if k == 0 and type(x) is Tracer:  # NumPy gives a view for single integers
        return x.viewed_as(found, getitem, {"index": index})
    return transposed(found, [*range(k, k + position), *range(k), *range(k + position, found.ndim)])


def parse_index(x: Array, index: object) -> ParsedIndex:
    """Split ``index`` into a slice of ``x`` and integer arrays, with NumPy's errors for a bad index."""
    items = [_normalized_item(item) for item in (index if type(index) is tuple else (index,))]
    used = sum(map(_axes_indexed, items))
    ellipses = sum(item is ... for item in items)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > x.ndim:
        raise IndexError(
            f"too many indices for array: array is {x.ndim}-dimensional, but {used} were indexed"
        )
    has_arrays = any(hasattr(item, "shape") for item in items)  # beside which an int counts as an array

    ranges: list[range | None] = []
    shape: list[int] = []
    arrays: dict[int, Array] = {}
    for item in items if ellipses else [*items, ...]:
        axis = len(ranges)
        if item is None:
            shape.append(1)
        elif type(item) is slice:
            part = range(x.shape[axis])[item] or range(0)
            ranges.append(None if part == range(x.shape[axis]) else part)
            shape.append(len(part))
        elif type(item) is int and not has_arrays:
            if not -x.shape[axis] <= item < x.shape[axis]:
                raise IndexError(f"index {item} is out of bounds for axis {axis} with size {x.shape[axis]}")
            ranges.append(range(item % x.shape[axis], item % x.shape[axis] + 1))
        else:  # the slice keeps these axes whole
            sizes = x.shape[axis : axis + (x.ndim - used if item is ... else _axes_indexed(item))]
            if _is_mask(item):
                if item.shape != sizes:
                    raise IndexError(
                        f"boolean index of shape {item.shape} did not match the axes of sizes {sizes}"
                    )
                arrays.update(enumerate(item.nonzero(), len(shape)))
            elif item is not ...:
                arrays[len(shape)] = operand(item)
            ranges += [None] * len(sizes)
            shape += sizes
    # NumPy leaves the looked-up axes in place if their indices stand side by side, and else puts them first.
    places = [i for i, item in enumerate(items) if type(item) is int or hasattr(item, "shape")]
    position = min(arrays) if arrays and places[-1] - places[0] == len(places) - 1 else 0
    return ParsedIndex(tuple(ranges), tuple(shape), arrays, position)


def as_table(x: Array, arrays: dict[int, Array]) -> Table:
    """Merge the axes of ``x`` that ``arrays`` index into one leading axis, and the arrays into one of ids."""
    try:
        shape = np.broadcast_shapes(*[ids.shape for ids in arrays.values()])
    except ValueError:
        shapes = " ".join(str(ids.shape) for ids in arrays.values())
        raise IndexError(f"indexing arrays could not be broadcast together with shapes {shapes}") from None
    # In x[np.arange(B), labels] each row looks into itself. That axis becomes a batch axis of the look-up, so
    # that a scan still sees its rows as independent.
    batch_axes = []
    if len(arrays) > 1:
        batch_axes = [axis for axis, ids in arrays.items() if _is_arange_of_rows(ids, x.shape[axis], shape)][
            :1
        ]
    merged_axes = [axis for axis in arrays if axis not in batch_axes]
    other_axes = [axis for axis in range(x.ndim) if axis not in arrays]

    ids = checked(arrays[merged_axes[0]], x.shape[merged_axes[0]])
    for axis in merged_axes[1:]:
        ids = ids * x.shape[axis] + checked(arrays[axis], x.shape[axis])
    count = math.prod(x.shape[axis] for axis in merged_axes)
    order = batch_axes + merged_axes + other_axes
    table_shape = (*shape[: len(batch_axes)], count, *[x.shape[axis] for axis in other_axes])
    return Table(reshaped(transposed(x, order), table_shape), broadcast(ids, shape), len(batch_axes), order)


def _is_arange_of_rows(ids: Array, size: int, shape: tuple[int, ...]) -> bool:
    """Whether ``ids`` is a plain ``arange(size)`` along the first axis of the index arrays' common
    ``shape``.

    That is the ``np.arange(B)`` of ``x[np.arange(B), labels]``, where each row looks only into itself.
    ``as_table`` makes it a batch axis of the look-up, so that a scan still sees its rows as independent.
    """
    if type(ids) is Tracer or shape[:1] != (size,) or ids.shape != (size,) + (1,) * (len(shape) - 1):
        return False
    return ids.dtype.kind in "iu" and np.array_equal(ids.ravel(), np.arange(size))
