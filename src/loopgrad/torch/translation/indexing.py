"""The rules of operators that read or write at positions which a tensor gives.

A bad index raises an error when the graph runs. Negative ones count from the end only where PyTorch lets
them. A mask that a shape depends on has been fixed, and so is a plain array.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Shaped, Value
from loopgrad.graph.numpy_api.assignment import updated
from loopgrad.graph.numpy_api.indexing import checked, getitem, take
from loopgrad.graph.numpy_api.operands import broadcast, cast
from loopgrad.graph.tracer import Tracer
from loopgrad.torch.recording.events import NotCompiled
from loopgrad.torch.translation.pointwise import times
from loopgrad.torch.translation.rules import (
    Number,
    as_dtype,
    axis_of,
    reshape,
    rule,
    slice_along,
    stopped,
    with_gradient_of,
)

Indices = Sequence[Value | None]


def _numpy_index(indices: Indices) -> tuple[Value, ...]:
    return tuple(slice(None) if ids is None else ids for ids in indices)


def _on_axis(x: Value, dim: int, ids: Value) -> tuple[Value, ...]:
    """The index that applies ``ids`` to one axis."""
    return (*[slice(None)] * axis_of(x, dim), reshape(ids, ids.shape or (1,)))


def _replaced(write: Callable[[Value, Value, bool], Value], x: Value, new: Value, may_repeat: bool) -> Value:
    """``x`` with ``new`` written into it by ``write(x, new, add)``.

    Where an index repeats, the last value wins, but PyTorch gives the gradient of that place to all of them.
    """
    result = write(x, new, False)
    if not may_repeat or stopped(new) is new:
        return result
    return with_gradient_of(result, write(write(x, ops.zeros(new.shape, new.dtype), False), new, True))


def _assigned(x: Value, index: tuple[Value, ...], new: Value) -> Value:
    """``x`` after ``x[index] = new``."""
    arrays = [ids for ids in index if type(ids) is not slice]
    may_repeat = not any(ids.dtype == bool for ids in arrays) and any(ids.size > 1 for ids in arrays)
    may_repeat |= len(arrays) > 1 and any(ids.size > 1 and ids.dtype != bool for ids in arrays)
    return _replaced(lambda x, new, add: updated(x, index, new, add), x, new, may_repeat)


@rule("index.Tensor", "_unsafe_index.Tensor")
def _index(out: Shaped, x: Value, indices: Indices) -> Value:
    return getitem(x, _numpy_index(indices))


@rule("masked_select")
def _masked_select(out: Shaped, x: Value, mask: np.ndarray) -> Value:
    shape = np.broadcast_shapes(x.shape, mask.shape, (1,))
    return getitem(broadcast(x, shape), np.broadcast_to(mask, shape))


def fills_alike(x: Shaped, indices: Sequence[object], new: Shaped, mask: Shaped) -> bool:
    """Whether ``x[mask] = new`` gives all selected entries one value, so that their count is not needed."""
    axes = [axis for axis, ids in enumerate(indices) if ids is not None]
    rest = len(x.shape) - axes[0] - len(mask.shape)
    return len(axes) == 1 and (len(new.shape) <= rest or math.prod(new.shape) == 1)


@rule("index_put", "_index_put_impl")
def _index_put(
    out: Shaped, x: Value, indices: Indices, new: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    new = cast(new, x.dtype)
    axis, mask = next((axis, ids) for axis, ids in enumerate(indices) if ids is not None)
    if mask.dtype in (bool, np.uint8) and fills_alike(x, indices, new, mask):
        rest = x.ndim - axis - mask.ndim
        mask = reshape(cast(mask, ops.BOOL), mask.shape + (1,) * rest)
        new = reshape(new, () if new.size == 1 else new.shape)
        return np.where(mask, x + new if accumulate else new, x)
    index = _numpy_index(indices)
    return updated(x, index, new, add=True) if accumulate else _assigned(x, index, new)


@rule("index_select")
def _index_select(out: Shaped, x: Value, dim: int, ids: Value) -> Value:
    x = reshape(x, x.shape or (1,))
    return reshape(take(x, checked(ids, x.shape[dim], wrap=False), dim), out.shape)


@rule("take")
def _take(out: Shaped, x: Value, ids: Value) -> Value:
    return take(x, ids)


@rule("embedding")
def _embedding(
    out: Shaped, table: Value, ids: Value, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Value:
    if by_frequency or sparse:
        raise NotCompiled("it uses an embedding whose gradient is sparse or scaled by frequency")
    rows = ops.GATHER(table, checked(ids, table.shape[0], wrap=False), batch=0)
    if padding < 0:
        return rows
    return ops.WHERE(reshape(ids == padding, (*ids.shape, 1)), stopped(rows), rows)


@rule("index_add")
def _index_add(out: Shaped, x: Value, dim: int, ids: Value, new: Value, *, alpha: Number = 1) -> Value:
    return updated(x, _on_axis(x, dim, checked(ids, x.shape[dim], wrap=False)), times(new, alpha), add=True)


@rule("index_copy")
def _index_copy(out: Shaped, x: Value, dim: int, ids: Value, new: Value) -> Value:
    return _assigned(x, _on_axis(x, dim, checked(ids, x.shape[dim], wrap=False)), new)


@rule("index_fill.int_Scalar")
def _index_fill(out: Shaped, x: Value, dim: int, ids: Value, value: Number) -> Value:
    return updated(x, _on_axis(x, dim, ids), as_dtype(value, x.dtype))


# gather and scatter have an index for each entry. On the other axes it may be shorter than the tensor.


def _corner(x: Value, shape: Sequence[int], skipped: int | None = None) -> Value:
    """The first entries of ``x`` along each axis but ``skipped``, as many as ``shape`` says."""
    for axis, size in enumerate(shape):
        if axis != skipped:
            x = slice_along(x, axis, range(size))
    return x


@rule("gather")
def gather(out: Shaped | None, x: Value, dim: int, ids: Value, *, sparse_grad: bool = False) -> Value:
    if sparse_grad:
        raise NotCompiled("it asks gather for a sparse gradient")
    axis = axis_of(x, dim)
    table = np.moveaxis(_corner(x, ids.shape, axis), axis, -1)
    ids = np.moveaxis(checked(ids, x.shape[axis], wrap=False), axis, -1)
    return np.moveaxis(ops.GATHER(table, ids, batch=x.ndim - 1), -1, axis)


def _write_rows(ids: Value, table: Value, new: Value, add: bool) -> Value:
    """Write along the last axis of ``table``."""
    if add:
        return table + ops.SCATTER(new, ids, batch=table.ndim - 1, shape=table.shape)
    return ops.UPDATE(table, ids, new, batch=table.ndim - 1)


@rule("scatter.src", "scatter.value")
def _scatter(out: Shaped, x: Value, dim: int, ids: Value, source: Value | Number, add: bool = False) -> Value:
    if 0 in ids.shape:
        return x
    axis = axis_of(x, dim)
    new = as_dtype(source, x.dtype)
    new = np.moveaxis(_corner(new, ids.shape) if new.shape else broadcast(new, ids.shape), axis, -1)
    table = np.moveaxis(_corner(x, ids.shape, axis), axis, -1)
    ids = np.moveaxis(checked(ids, x.shape[axis], wrap=False), axis, -1)
    if add:
        table = _write_rows(ids, table, new, True)
    else:
        may_repeat = ids.shape[-1] > 1 and type(source) is Tracer
        table = _replaced(lambda table, new, add: _write_rows(ids, table, new, add), table, new, may_repeat)
    corner = np.moveaxis(table, -1, axis)
    return corner if corner.shape == x.shape else updated(x, tuple(map(slice, corner.shape)), corner)


@rule("scatter_add")
def _scatter_add(out: Shaped, x: Value, dim: int, ids: Value, source: Value) -> Value:
    return _scatter(out, x, dim, ids, source, add=True)
