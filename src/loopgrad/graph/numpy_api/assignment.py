"""The handlers that write into a traced array: ``x[index] = v``, ``x += v``, ``np.add.at`` and their kin.

Nodes never change. A write computes the updated array as a new value, and *rebinds* the ``Tracer`` to stand
for it, so that every name for that tracer sees the change. NumPy's views must see it too. Each tracer knows
the array that it is a view of (``origin``) and its own ``views``, so a write is passed up to the first and
down to the others.

Whether a reshape shares memory depends on the layout, which a traced array lacks. An array that a write may
or may not have changed is rebound to ``_Overwritten``, and using it raises an error.
"""

import math
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from loopgrad.graph import ops
from loopgrad.graph.core import Value
from loopgrad.graph.numerics import Index, as_slices
from loopgrad.graph.numpy_api.filling import deferred_write, sliced
from loopgrad.graph.numpy_api.indexing import as_table, getitem, parse_index
from loopgrad.graph.numpy_api.operands import (
    broadcast,
    cast,
    handles,
    operand,
    probe,
    reshaped,
    traced_like,
    transposed,
    weak_operand,
)
from loopgrad.graph.source import NeedsValues, tracing_error
from loopgrad.graph.tracer import Interpreter, Tracer
from loopgrad.graph.types import Array


class _Overwritten(Interpreter):
    """The interpreter of arrays whose value is unknown after a write to another. Every use raises an
    error."""

    def __init__(self) -> None:
        self.level, self.open = math.inf, False

    def apply(self, op: object, args: object, params: object) -> NoReturn:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise tracing_error(
            "this array was changed in place under another name, which cannot be traced for an argument or "
            "across a reshape; write x = x + y in place of x += y, or change a copy"
        )


_OVERWRITTEN = _Overwritten()


def _broadcast_value(value: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast an assigned value to ``shape``. As in NumPy, it may have extra leading axes of size 1."""
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = reshaped(value, value.shape[1:])
    if value.ndim > len(shape) or any(m not in (1, n) for m, n in zip(value.shape[::-1], shape[::-1])):
        raise ValueError(f"could not broadcast input array from shape {value.shape} into shape {shape}")
    return broadcast(value, shape)


def _with_slice(x: Array, index: Index, new: Array) -> Array:
    """A new array that is ``x`` with ``new`` in place of the slice ``index``, as after ``x[index] = new``.

    No primitive writes a slice, so it is built of others, one sliced axis at a time: a concatenation for a
    contiguous range, and a ``where`` for one with a step. One row of many under ``grad`` is deferred
    (``filling.py``).
    """
    axis, part = next(((i, part) for i, part in enumerate(index) if part is not None), (0, None))
    if part is None:
        return new
    if not new.size:
        return x
    if (deferred := deferred_write(x, index, new, _with_slice)) is not None:
        return deferred
    other_axes = (*index[:axis], None, *index[axis + 1 :])
    new = _with_slice(sliced(x, ops.slice_along(axis, x.ndim, part)), other_axes, new)
    if part.step == 1:
        sides = range(part.start), range(part.stop, x.shape[axis])
        before, after = ([sliced(x, ops.slice_along(axis, x.ndim, side))] if side else [] for side in sides)
        return ops.CONCATENATE(*before, new, *after, axis=axis)
    inside = np.zeros((x.shape[axis],) + (1,) * (x.ndim - axis - 1), bool)
    inside[as_slices((part,))] = True
    return np.where(inside, ops.PLACE(new, shape=x.shape, indices=(ops.slice_along(axis, x.ndim, part),)), x)


def _updated_by_mask(x: Array, index: object, value: Array) -> Array | None:
    """``x[mask] = value`` as a ``where``, if all picked entries get the same value. Otherwise None.

    This needs no count of the picked entries, so the mask may be traced.
    """
    items = index if type(index) is tuple else (index,)

    def takes_all(item: object) -> bool:
        return item is ... or (type(item) is slice and item == slice(None))

    picks = [i for i, item in enumerate(items) if not takes_all(item)]
    if len(picks) != 1 or getattr(mask := items[picks[0]], "dtype", None) != ops.BOOL:
        return None
    if any(item is ... for item in items[: picks[0]]):
        axes_after = len(items) - picks[0] - 1
    else:
        axes_after = x.ndim - picks[0] - mask.ndim
    split = x.ndim - axes_after
    if axes_after < 0 or value.ndim > axes_after or mask.shape != x.shape[:split][-mask.ndim :]:
        return None
    return np.where(mask.reshape(mask.shape + (1,) * axes_after), _broadcast_value(value, x.shape[split:]), x)


def updated(x: Value, index: object, value: Array, add: bool = False) -> Array:
    """The new value of ``x`` after ``x[index] = value`` or, with ``add``, after ``np.add.at(x, index,
    value)``.
    """
    if not add and (result := _updated_by_mask(x, index, value)) is not None:
        return result
    ranges, shape, arrays, position = parse_index(x, index)
    part = sliced(x, ranges)
    if not arrays:
        new = reshaped(_broadcast_value(value, shape), part.shape)
        return _with_slice(x, ranges, part + new if add else new)
    table, ids, batch, order = as_table(reshaped(part, shape), arrays)
    # Lay the value out as the table's rows are, with the ids flattened to one axis.
    rest, k = table.shape[batch + 1 :], ids.ndim
    value = _broadcast_value(value, rest[:position] + ids.shape + rest[position:])
    value = transposed(
        value, [*range(position, position + k), *range(position), *range(position + k, value.ndim)]
    )
    if k > batch + 1:
        ids = reshaped(ids, (*ids.shape[:batch], math.prod(ids.shape[batch:])))
    value = reshaped(value, ids.shape + rest)
    if add:
        table = table + ops.SCATTER(value, ids, batch=batch, shape=table.shape)
    elif ids.size:
        table = ops.UPDATE(table, ids, value, batch=batch)
    # Undo what `as_table` did.
    new = transposed(reshaped(table, tuple(shape[axis] for axis in order)), np.argsort(order).tolist())
    return _with_slice(x, ranges, reshaped(new, part.shape))


def _surely_shares_memory(view: Tracer) -> bool:
    """Whether NumPy would share this view's memory whatever the layout, and let it be written.

    Only then can a write be passed between the view and its parent. Otherwise the other one becomes unusable.
    """
    assert view.origin is not None
    parent, op, _ = view.origin
    if op is ops.RESHAPE:
        return [n for n in parent.shape if n != 1] == [n for n in view.shape if n != 1]
    return op in (ops.SLICE, ops.TRANSPOSE, getitem)


def _are_disjoint(a: Tracer, b: Tracer) -> bool:
    """Whether two views of one array are slices that share no entry, like the gates of a cell.

    A write through one then leaves the other as it is, so ``_rebind`` need not update it.
    """
    assert a.origin is not None and b.origin is not None
    (_, a_op, a_params), (_, b_op, b_params) = a.origin, b.origin
    if a_op is not ops.SLICE or b_op is not ops.SLICE:
        return False
    return any(p and q and set(p).isdisjoint(q) for p, q in zip(a_params["index"], b_params["index"]))


def _views_to_update(x: Tracer, place: Index | None) -> list[Tracer]:
    """The views of ``x`` that a write into the slice ``place``, or with None into any part, may change.

    A loop may keep a view of each row that it fills. Those are filed by row, so that a write does not have to
    look at them all.
    """
    rows_written = {axis: part[0] for axis, part in enumerate(place or ()) if part and len(part) == 1}
    references = x.views or []
    if hasattr(x, "row_views"):
        axis, by_row = x.row_views
        if axis in rows_written:
            references += by_row.pop(rows_written[axis], [])
        else:
            references += [reference for filed in by_row.values() for reference in filed]
            del x.row_views
    if rows_written and not hasattr(x, "row_views"):
        x.row_views = max(rows_written, key=x.shape.__getitem__), {}

    x.views, views = [], []
    for reference in references:
        if (view := reference()) is None or view.origin is None:
            continue
        _, op, params = view.origin
        if rows_written and op is ops.SLICE:
            axis, by_row = x.row_views
            part = params["index"][axis]
            if part and len(part) == 1 and part[0] != rows_written[axis]:
                by_row.setdefault(part[0], []).append(reference)
                continue
        x.views.append(reference)
        views.append(view)
    return views


def _rebind(x: Tracer, new: Array | None, place: Index | None, written: Tracer | None = None) -> None:
    """Make ``x`` stand for ``new``, and its views for the same views of that. None makes them unusable.

    Only the slice ``place`` has changed, if that is given. ``written`` is the view of ``x`` through which the
    change came, and so needs no update.
    """
    pending: list[tuple[Value, Array | None]] = [(x, new)]
    while pending:
        array, new = pending.pop()
        if new is None:
            array.interpreter = _OVERWRITTEN
        else:
            traced: Value = new if type(new) is Tracer else traced_like(array, new, array.shape)
            array.interpreter, array.node, array.copied = traced.interpreter, traced.node, True
        for view in _views_to_update(array, place if array is x and new is not None else None):
            if view.origin is None or view is written:
                continue
            if array is x and written is not None and _are_disjoint(view, written):
                continue
            _, op, params = view.origin
            if new is not None and _surely_shares_memory(view):
                pending.append((view, (sliced if op is ops.SLICE else op)(array, **params)))
            else:
                pending.append((view, None))


def _overwrite(x: Value, new: Array | None, place: Index | None = None) -> None:
    """Give ``x`` the value ``new``, and pass the change up through each array that it is a view of."""
    _rebind(x, new, place)
    while x.origin is not None:
        parent, op, params = x.origin
        if new is None or parent.interpreter is _OVERWRITTEN or not _surely_shares_memory(x):
            new = None
        elif op is ops.SLICE:
            new = _with_slice(parent, params["index"], x)
        elif op is ops.TRANSPOSE:
            new = transposed(x, np.argsort(params["axes"]).tolist())
        else:
            new = reshaped(x, parent.shape) if op is ops.RESHAPE else updated(parent, params["index"], x)
        _rebind(parent, new, params["index"] if op is ops.SLICE else None, x)
        x = parent


def _is_writable(x: Tracer) -> bool:
    """Whether the function being traced made ``x``, or the array that it is a view of."""
    while x.origin is not None:
        x = x.origin[0]
    return x.is_local()


def _as_slice(x: Value, index: object) -> Index | None:
    """The slice of ``x`` that an index of integers and slices takes. None for any other index."""
    items = index if type(index) is tuple else (index,)
    if all(item is ... or isinstance(item, int | np.integer | slice) for item in items):
        return parse_index(x, index).ranges
    return None


def _assign(x: Array | Tracer, index: object, value: ArrayLike, add: bool = False) -> None:
    """Carry out ``x[index] = value`` or, with ``add``, ``np.add.at``. Refuse an array that is not ours to
    change.
    """
    if type(x) is not Tracer:
        raise tracing_error(
            "a plain array cannot take traced values; make it with np.zeros_like(x)", NeedsValues
        )
    if not _is_writable(x):
        raise tracing_error(
            "an argument, or an array from outside the function or step, cannot be assigned into; "
            "write x = x.copy() first"
        )
    if not x.interpreter.open:
        x.interpreter.refuse()
    new = updated(x, index, cast(weak_operand(value), x.dtype), add)
    _overwrite(x, new, _as_slice(x, index))


def _view_path(view: object, x: Tracer) -> list[tuple[object, object]] | None:
    """The chain of slices, reshapes and the like that leads from ``x`` to ``view``, or None if none does.

    ``setitem`` compares two such chains to see that ``x[index] = value`` only writes a view back onto itself,
    as Python does at the end of ``x[index] += v``, and can be skipped.
    """
    path: list[tuple[object, object]] = []
    while view is not x:
        if type(view) is not Tracer or view.origin is None:
            return None
        view, op, params = view.origin
        path.append((op, id(params["index"]) if op is getitem else params))
    return path


@handles(np.ndarray.__setitem__)
def setitem(x: Tracer, index: object, value: ArrayLike) -> None:
    # In x[index] += v, the view x[index] has been changed, and x with it, before it is assigned.
    path = _view_path(value, x) if _is_writable(x) else None
    if path is None or path != _view_path(x[index], x):
        _assign(x, index, value)


@handles("in place")
def in_place(x: Tracer, result: Array) -> Array | Tracer:
    """Carry out ``x += y`` or its kin, given the ``result`` of ``x + y``.

    An argument cannot be changed. The name on the left then gets the result, and the old array becomes
    unusable, since in NumPy its other names would have seen the change.
    """
    if result.shape != x.shape or not np.can_cast(result.dtype, x.dtype, "same_kind"):
        raise ValueError(f"{x!r} cannot hold {result!r}; write x = x + y in place of x += y")
    writable, result = _is_writable(x), cast(result, x.dtype)
    _overwrite(x, result if writable else None)
    return x if writable else result


@handles((np.add, "at"))
def add_at(a: Array, indices: object, b: ArrayLike) -> None:
    _assign(a, indices, b, add=True)


@handles(np.copyto)
def copyto(dst: Array, src: ArrayLike, casting: object = "same_kind", where: ArrayLike = True) -> None:
    _assign(dst, ..., src if where is True else np.where(where, src, dst))


@handles(np.fill_diagonal)
def fill_diagonal(a: Array, val: ArrayLike) -> None:
    np.fill_diagonal(probe(a).copy(), False)  # for NumPy's own errors
    places, val = np.arange(min(a.shape)), np.ravel(operand(val))
    _assign(a, (places,) * a.ndim, val[places % len(val)])
