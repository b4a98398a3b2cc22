"""Primitives that read and write a table at integer ids, which may be known only when the program runs.

All three use one layout. The parameter ``batch`` counts the leading axes ``b`` that the table and the ids
share, ``k`` are the other axes of the ids, and ``r`` those of one row of the table:

    found[b..., k..., r...] = table[b..., ids[b..., k...], r...]

The ids come from ``CHECK_INDEX``, so they are within the table.
"""

import math

import numpy as np

from loopgrad.graph import numerics
from loopgrad.graph.core import AxisLabels, Op, Shape, Shaped
from loopgrad.graph.ops.rules import INT, infer_given_shape, labels_except, per_argument, zeros
from loopgrad.graph.types import Array

_MOST_COMPARED = 256
"""An update is written out as comparisons only if the ids or the table's rows are at most so many."""


def _gather_axes(found: Shaped, table: Shaped, ids: Shaped, *, batch: int) -> AxisLabels:
    """The ``axes`` rule of ``GATHER``, by which the batch axis is followed through a look-up.

    Each axis of the table and of the ids is labelled with the axis of the result that it becomes. The table's
    indexed axis gets None, since its entries are moved.
    """
    own, k = range(len(found.shape)), len(ids.shape)
    return [[*own[:batch], None, *own[k:]], own[:k]], own


def _scatter_axes(table: Shaped, rows: Shaped, ids: Shaped, *, batch: int, shape: Shape) -> AxisLabels:
    """The ``axes`` rule of ``SCATTER``: the labels of a gather, with the table as the result."""
    (of_table, of_ids), of_rows = _gather_axes(rows, table, ids, batch=batch)
    return [of_rows, of_ids], of_table


GATHER: Op = Op(
    "gather",
    numerics.gather,
    lambda x, ids, *, batch: (ids.shape + x.shape[batch + 1 :], x.dtype),
    per_argument(lambda g, y, x, ids, *, batch: SCATTER(g, ids, batch=batch, shape=x.shape), None),
    axes=_gather_axes,
)
"""``GATHER(table, ids)`` looks rows up."""
SCATTER: Op = Op(
    "scatter",
    numerics.scatter,
    infer_given_shape,
    per_argument(lambda g, y, x, ids, *, batch, shape: GATHER(g, ids, batch=batch), None),
    axes=_scatter_axes,
)
"""``SCATTER(rows, ids)`` adds rows into a table of zeros of ``shape``. It transposes ``GATHER``."""


def _update_axes(out: Shaped, x: Shaped, ids: Shaped, new: Shaped, *, batch: int) -> AxisLabels:
    """The ``axes`` rule of ``UPDATE``, by which the batch axis is followed through a write.

    The axes ``b`` and ``r`` run side by side in the arguments and the result. The indexed axis and the ids'
    own axes get None, since entries move along them.
    """
    of_table = labels_except(out, [batch])
    of_ids = [*of_table[:batch], *[None] * (len(ids.shape) - batch)]
    return [of_table, of_ids, [*of_ids, *of_table[batch + 1 :]]], of_table


def _with_trailing_axes(x: Array, ndim: int) -> Array:
    return x.reshape(x.shape + (1,) * (ndim - len(x.shape)))


def _vjp_updated_table(g: Array, y: Array, x: Array, ids: Array, new: Array, *, batch: int) -> Array:
    """The rows that were overwritten get no cotangent."""
    return UPDATE(g, ids, zeros(new.shape, new.dtype), batch=batch)


def _vjp_new_rows(g: Array, y: Array, x: Array, ids: Array, new: Array, *, batch: int) -> Array:
    """Each new row gets the cotangent of its place, unless a later row overwrote it."""
    found = GATHER(g, ids, batch=batch)
    if len(ids.shape) == batch:
        return found
    positions = np.broadcast_to(np.arange(ids.shape[-1]), ids.shape)
    last_writers = UPDATE(zeros(x.shape[: batch + 1], INT), ids, positions, batch=batch)
    survives = GATHER(last_writers, ids, batch=batch) == positions
    return np.where(_with_trailing_axes(survives, len(new.shape)), found, 0)


def _update_by_comparison(x: Array, ids: Array, new: Array, *, batch: int) -> Array | None:
    """``UPDATE`` as a ``where``, by comparing each id with each row number. None if both are many."""
    if min(x.shape[batch], math.prod(ids.shape[batch:])) > _MOST_COMPARED:
        return None
    hits = ids[..., None] == np.arange(x.shape[batch])
    if ids.ndim == batch:
        return np.where(_with_trailing_axes(hits, x.ndim), np.expand_dims(new, batch), x)
    last_writer = np.where(hits, np.arange(ids.shape[-1])[:, None], -1).max(-2)
    is_written = _with_trailing_axes(last_writer >= 0, x.ndim)
    return np.where(is_written, GATHER(new, np.maximum(last_writer, 0), batch=batch), x)


UPDATE: Op = Op(
    "update",
    numerics.update,
    lambda x, ids, new, *, batch: (x.shape, x.dtype),
    per_argument(_vjp_updated_table, None, _vjp_new_rows),
    axes=_update_axes,
    decompose=_update_by_comparison,
)
"""``UPDATE(table, ids, new)`` is the table with the rows at ``ids`` replaced.

The ids have at most one axis ``k``. If an id repeats along it, the last row wins.
"""
