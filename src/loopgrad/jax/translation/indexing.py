"""Rules for reading and writing at positions that are known only when the program runs.

XLA's gather and scatter move *windows*: blocks of an array, each with a start that is read from an array of
indices. Our primitives move the rows of a table. ``_Windows`` rearranges the one into the other. A start that
is out of range is clamped or its window is dropped, as the equation's ``mode`` says, so nothing is checked.
"""

import math
from collections.abc import Sequence

import numpy as np
from jax.lax import GatherDimensionNumbers, GatherScatterMode, ScatterDimensionNumbers

from loopgrad.graph import ops
from loopgrad.graph.core import Shape, Value
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.graph.numpy_api.sorting import ORDER
from loopgrad.jax.translation.layout import integers
from loopgrad.jax.translation.rules import Unsupported, rule

_CLAMPED_WHEN_READ = (GatherScatterMode.CLIP, GatherScatterMode.PROMISE_IN_BOUNDS)
_DROPPED_WHEN_WRITTEN = (GatherScatterMode.FILL_OR_DROP, GatherScatterMode.PROMISE_IN_BOUNDS)


def _inverse(order: Sequence[int]) -> Shape:
    return integers(np.argsort(order).tolist())


class _Windows:
    """Windows of an array, seen as rows of a table.

    The table has the array's batch axes, then all the axes along which a window covers only a part, flattened
    into one, and then the axes that a window covers whole.

    Args:
        shape: That of the array.
        sizes: The size of a window along each of its axes.
        starts: For some of its axes, where each window starts. Along the others they start at 0.
        count_shape: The shape of each of ``starts``, which has one entry for each window.
        batch_axes: The axes of the array that run side by side with the first axes of ``starts``.

    Attributes:
        ids: The row for each window and each of its entries along the partly covered axes, always in range.
        in_range: Whether each row's window lay within the array before it was clamped. Shaped like ``ids``,
            but for axes of size 1.
    """

    def __init__(
        self, shape: Shape, sizes: Shape, starts: dict[int, Value], count_shape: Shape, batch_axes: Shape = ()
    ) -> None:
        if 0 in shape or 0 in sizes or 0 in count_shape:
            raise Unsupported("loopgrad has no translation of indexing with empty arrays")
        others = [axis for axis in range(len(shape)) if axis not in batch_axes]
        partial = [axis for axis in others if sizes[axis] < shape[axis]]
        whole = [axis for axis in others if axis not in partial]
        self.shape, self.batch, self._order = shape, len(batch_axes), (*batch_axes, *partial, *whole)
        self.row_count = math.prod(shape[axis] for axis in partial)
        self.row_shape = tuple(shape[axis] for axis in whole)
        self.table_shape = (*[shape[axis] for axis in batch_axes], self.row_count, *self.row_shape)
        self.window_axes = [*partial, *whole]

        first_ids, in_range = np.zeros((), ops.INT), np.True_
        offsets = np.zeros((), ops.INT)
        for axis in self.window_axes:
            last = shape[axis] - sizes[axis]
            start = np.zeros((), ops.INT)
            if axis in starts:
                start = _as_index(starts[axis])
                in_range = in_range & (start >= 0) & (start <= last)
            if axis in partial:
                clamped = np.minimum(np.maximum(start, 0), last)
                first_ids = clamped if axis == partial[0] else first_ids * shape[axis] + clamped
                offsets = offsets[..., None] * shape[axis] + np.arange(sizes[axis])
        expanded = count_shape + (1,) * len(partial)
        self.ids = np.reshape(np.broadcast_to(first_ids, count_shape), expanded)
        if offsets.size > 1:
            self.ids = self.ids + offsets
        self.in_range = np.reshape(np.broadcast_to(in_range, count_shape), expanded + (1,) * len(whole))

    def to_table(self, x: Value) -> Value:
        return np.reshape(np.transpose(x, self._order), self.table_shape)

    def from_table(self, table: Value) -> Value:
        x = np.reshape(table, [self.shape[axis] for axis in self._order])
        return np.transpose(x, _inverse(self._order))

    def read(self, x: Value) -> Value:
        """The windows of ``x``, with the axes of ``starts`` and then ``window_axes``."""
        return ops.GATHER(self.to_table(x), self.ids, batch=self.batch)

    def spread(self, rows: Value) -> Value:
        """Zeros, with ``rows`` added into the windows. They are shaped as ``read`` gives them."""
        return self.from_table(ops.SCATTER(rows, self.ids, batch=self.batch, shape=self.table_shape))

    def write(self, x: Value, rows: Value, drop: bool) -> Value:
        """``x`` with its windows replaced by ``rows``, which are shaped as ``read`` gives them."""
        table, ids, batch_shape = self.to_table(x), self.ids, self.table_shape[: self.batch]
        leading = (slice(None),) * self.batch
        if drop:  # windows that are out of range go into a spare row
            table = np.concatenate([table, table[(*leading, slice(1))]], self.batch)
            ids = np.where(np.reshape(self.in_range, self.in_range.shape[: ids.ndim]), ids, self.row_count)
        count = () if ids.size == math.prod(batch_shape) else (-1,)
        ids = np.reshape(ids, batch_shape + count)
        table = ops.UPDATE(table, ids, np.reshape(rows, ids.shape + self.row_shape), batch=self.batch)
        return self.from_table(table[(*leading, slice(self.row_count))])


def _is_zero(x: Value) -> bool:
    return isinstance(x, np.ndarray) and not x.any()


def _as_index(x: Value) -> Value:
    if x.dtype == np.uint64:  # the largest must not turn negative
        x = np.minimum(x, np.iinfo(np.int64).max)
    return cast(x, ops.INT)


class _Layout:
    """How the result of a gather, or the updates of a scatter, relate to the rows of their ``windows``.

    Args:
        shape: That of the array that is read or written.
        sizes: The size of a window along each of its axes.
        indices: The starts, with the last axis running over ``start_axes``.
        numbers: The equation's dimension numbers. Gather's and scatter's have the same five fields.
    """

    def __init__(
        self,
        shape: Shape,
        sizes: Shape,
        indices: Value,
        numbers: GatherDimensionNumbers | ScatterDimensionNumbers,
    ) -> None:
        window_places, dropped_axes, start_axes, batch_axes, index_batch_axes = map(integers, numbers)
        count = indices.ndim - 1
        index_order = [*index_batch_axes, *[i for i in range(count) if i not in index_batch_axes]]
        indices = np.transpose(indices, [*index_order, count])
        starts = {axis: indices[..., i] for i, axis in enumerate(start_axes)}
        self.windows = _Windows(shape, sizes, starts, indices.shape[:-1], batch_axes)
        self._rows_shape = self.windows.ids.shape + self.windows.row_shape

        # For each axis of the rows, but for those of size 1 that XLA leaves out, its place in XLA's array.
        kept_axes = [axis for axis in range(len(shape)) if axis not in dropped_axes + batch_axes]
        place_of = dict(zip(kept_axes, window_places))
        index_places = [i for i in range(count + len(window_places)) if i not in window_places]
        shown = [axis for axis in self.windows.window_axes if axis in place_of]
        self._places = [index_places[i] for i in index_order] + [place_of[axis] for axis in shown]
        self._squeezed_shape = indices.shape[:-1] + tuple(sizes[axis] for axis in shown)

    def from_rows(self, rows: Value) -> Value:
        return np.transpose(np.reshape(rows, self._squeezed_shape), _inverse(self._places))

    def to_rows(self, updates: Value) -> Value:
        return np.reshape(np.transpose(updates, self._places), self._rows_shape)


_HINTS = ["unique_indices", "indices_are_sorted"]


@rule("gather", takes_complex=True, ignores=_HINTS)
def _gather(
    x: Value,
    indices: Value,
    *,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: GatherScatterMode,
    fill_value: object,
) -> Value:
    layout = _Layout(x.shape, integers(slice_sizes), indices, dimension_numbers)
    rows = layout.windows.read(x)
    if mode == GatherScatterMode.FILL_OR_DROP and isinstance(fill_value, int | float | complex | np.generic):
        rows = np.where(layout.windows.in_range, rows, np.asarray(fill_value).astype(x.dtype))
    elif mode not in _CLAMPED_WHEN_READ:
        raise Unsupported(f"loopgrad has no translation of gather in the mode {mode.name}")
    return layout.from_rows(rows)


def _scatter_layout(
    x: Value, indices: Value, updates: Value, numbers: ScatterDimensionNumbers, mode: GatherScatterMode
) -> _Layout:
    if mode != GatherScatterMode.CLIP and mode not in _DROPPED_WHEN_WRITTEN:
        raise Unsupported(f"loopgrad has no translation of scatter in the mode {mode.name}")
    window_sizes = (updates.shape[i] for i in numbers.update_window_dims)
    of_size_1 = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = tuple(1 if axis in of_size_1 else next(window_sizes) for axis in range(x.ndim))
    return _Layout(x.shape, sizes, indices, numbers)


@rule("scatter-add", takes_complex=True, ignores=[*_HINTS, "update_jaxpr", "update_consts"])
def _scatter_add(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    dimension_numbers: ScatterDimensionNumbers,
    mode: GatherScatterMode,
) -> Value:
    if x.dtype == bool:
        raise Unsupported("loopgrad has no translation of scatter-add for booleans")
    layout = _scatter_layout(x, indices, updates, dimension_numbers, mode)
    windows, rows = layout.windows, layout.to_rows(updates)
    if mode in _DROPPED_WHEN_WRITTEN:
        rows = np.where(windows.in_range, rows, 0)
    return windows.spread(rows) if _is_zero(x) else x + windows.spread(rows)


@rule("scatter", takes_complex=True, ignores=[*_HINTS, "update_consts"])
def _scatter(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    dimension_numbers: ScatterDimensionNumbers,
    mode: GatherScatterMode,
    update_jaxpr: object,
) -> Value:
    if update_jaxpr is not None:
        raise Unsupported("loopgrad has no translation of a scatter that applies a function")
    layout = _scatter_layout(x, indices, updates, dimension_numbers, mode)
    return layout.windows.write(x, layout.to_rows(updates), drop=mode in _DROPPED_WHEN_WRITTEN)


@rule("dynamic_slice", takes_complex=True)
def _dynamic_slice(x: Value, *starts: Value, slice_sizes: Shape) -> Value:
    windows = _Windows(x.shape, integers(slice_sizes), dict(enumerate(starts)), ())
    return np.transpose(windows.read(x), _inverse(windows.window_axes))


@rule("dynamic_update_slice", takes_complex=True)
def _dynamic_update_slice(x: Value, update: Value, *starts: Value) -> Value:
    windows = _Windows(x.shape, update.shape, dict(enumerate(starts)), ())
    rows = np.transpose(update, windows.window_axes)
    if _is_zero(x) and x.dtype.kind == "f":  # as in the gradient of a slice, which can then become a total
        return windows.spread(rows)
    return windows.write(x, rows, drop=False)


@rule("sort", ignores=["is_stable"])
def _sort(*arrays: Value, dimension: int, num_keys: int) -> list[Value]:
    """A stable sort by the first ``num_keys`` arrays, with NaN last: by each in turn, from the last key."""
    rows = [np.moveaxis(x, dimension, -1) for x in arrays]
    for key in reversed(range(num_keys)):
        order = ORDER(rows[key], how="stable")
        rows = [ops.GATHER(x, order, batch=x.ndim - 1) for x in rows]
    return [np.moveaxis(x, -1, dimension) for x in rows]
