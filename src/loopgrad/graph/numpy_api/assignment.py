"""Writing into a traced array. The tracer comes to stand for a new value, and so do NumPy's views of it."""

import math
from typing import Any, NoReturn

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Value
from loopgrad.graph.numerics import Index, as_slices
from loopgrad.graph.numpy_api.filling import filled, sliced
from loopgrad.graph.numpy_api.indexing import as_table, getitem, parsed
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


class _Overwritten(Interpreter):
    """Stands behind arrays that a write to another may have changed, where we cannot follow it."""

    def __init__(self) -> None:
        self.level, self.open = math.inf, False

    def apply(self, op: Any, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        self.refuse()

    def refuse(self) -> NoReturn:
        raise tracing_error(
            "this array was changed in place under another name, which cannot be traced for an argument or "
            "across a reshape; write x = x + y in place of x += y, or change a copy"
        )


_OVERWRITTEN = _Overwritten()


def _fitted(value: Value, shape: tuple[int, ...]) -> Value:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = reshaped(value, value.shape[1:])
    if value.ndim > len(shape) or any(m not in (1, n) for m, n in zip(value.shape[::-1], shape[::-1])):
        raise ValueError(f"could not broadcast input array from shape {value.shape} into shape {shape}")
    return broadcast(value, shape)


def _with_slice(x: Value, index: Index, new: Value) -> Value:
    axis, part = next(((i, part) for i, part in enumerate(index) if part is not None), (0, None))
    if part is None or not new.size:
        return new if part is None else x
    if (waiting := filled(x, index, new, _with_slice)) is not None:
        return waiting
    rest = (*index[:axis], None, *index[axis + 1 :])
    new = _with_slice(sliced(x, ops.along(axis, x.ndim, part)), rest, new)
    if part.step == 1:
        sides = range(part.start), range(part.stop, x.shape[axis])
        before, after = ([sliced(x, ops.along(axis, x.ndim, side))] if side else [] for side in sides)
        return ops.CONCATENATE(*before, new, *after, axis=axis)
    inside = np.zeros((x.shape[axis],) + (1,) * (x.ndim - axis - 1), bool)
    inside[as_slices((part,))] = True
    return np.where(inside, ops.PLACE(new, shape=x.shape, indices=(ops.along(axis, x.ndim, part),)), x)


def _masked(x: Value, index: Any, value: Value) -> Value | None:
    """The update by one mask with one value for all that it picks, which needs no count of those."""
    items = index if type(index) is tuple else (index,)
    picks = [
        i
        for i, item in enumerate(items)
        if item is not ... and not (type(item) is slice and item == slice(None))
    ]
    if len(picks) != 1 or getattr(mask := items[picks[0]], "dtype", None) != ops.BOOL:
        return None
    after = len(items) - picks[0] - 1
    if not any(item is ... for item in items[: picks[0]]):
        after = x.ndim - picks[0] - mask.ndim
    if after < 0 or value.ndim > after or mask.shape != x.shape[: x.ndim - after][-mask.ndim :]:
        return None
    return np.where(mask.reshape(mask.shape + (1,) * after), _fitted(value, x.shape[x.ndim - after :]), x)


def updated(x: Value, index: Any, value: Value, add: bool = False) -> Value:
    """``x`` as ``x[index] = value`` leaves it, or as ``np.add.at`` does."""
    if not add and (result := _masked(x, index, value)) is not None:
        return result
    ranges, shape, arrays, first = parsed(x, index)
    part = sliced(x, ranges)
    if not arrays:
        new = reshaped(_fitted(value, shape), part.shape)
        return _with_slice(x, ranges, part + new if add else new)
    table, ids, batch, order = as_table(reshaped(part, shape), arrays)
    rest, k = table.shape[batch + 1 :], ids.ndim
    value = _fitted(value, rest[:first] + ids.shape + rest[first:])
    value = transposed(value, [*range(first, first + k), *range(first), *range(first + k, value.ndim)])
    if k > batch + 1:
        ids = reshaped(ids, (*ids.shape[:batch], math.prod(ids.shape[batch:])))
    value = reshaped(value, ids.shape + rest)
    if add:
        table = table + ops.SCATTER(value, ids, batch=batch, shape=table.shape)
    elif ids.size:
        table = ops.UPDATE(table, ids, value, batch=batch)
    new = transposed(reshaped(table, tuple(shape[axis] for axis in order)), np.argsort(order).tolist())
    return _with_slice(x, ranges, reshaped(new, part.shape))


def _is_sure(view: Tracer) -> bool:
    """Whether NumPy shares this view's memory whatever the layout, and lets it be written."""
    assert view.origin is not None
    parent, op, _ = view.origin
    if op is ops.RESHAPE:
        return [n for n in parent.shape if n != 1] == [n for n in view.shape if n != 1]
    return op in (ops.SLICE, ops.TRANSPOSE, getitem)


def _apart(a: Any, b: Any) -> bool:
    """Whether two views are slices that share no entry, like the gates of a cell."""
    if not (a.origin[1] is b.origin[1] is ops.SLICE):
        return False
    return any(p and q and set(p).isdisjoint(q) for p, q in zip(a.origin[2]["index"], b.origin[2]["index"]))


def _rebind(x: Tracer, new: Value | None, source: Tracer | None = None) -> None:
    """Make ``x`` and its views stand for ``new``, or for an error. The view ``source`` was written to."""
    pending = [(x, new)]
    while pending:
        array, new = pending.pop()
        if new is None:
            array.interpreter = _OVERWRITTEN
        else:
            new = new if type(new) is Tracer else traced_like(array, new, array.shape)
            array.interpreter, array.node, array.copied = new.interpreter, new.node, True
        array.views = [view for view in array.views or () if view() is not None]
        for view in [view() for view in array.views]:
            if (
                view is None
                or view.origin is None
                or view is source
                or (array is x and source is not None and _apart(view, source))
            ):
                continue
            known = new is not None and _is_sure(view)
            _, op, params = view.origin
            pending.append((view, (sliced if op is ops.SLICE else op)(array, **params) if known else None))


def _overwrite(x: Tracer, new: Value | None) -> None:
    _rebind(x, new)
    while x.origin is not None:
        parent, op, params = x.origin
        if new is None or parent.interpreter is _OVERWRITTEN or not _is_sure(x):
            new = None
        elif op is ops.SLICE:
            new = _with_slice(parent, params["index"], x)
        elif op is ops.TRANSPOSE:
            new = transposed(x, np.argsort(params["axes"]).tolist())
        else:
            new = reshaped(x, parent.shape) if op is ops.RESHAPE else updated(parent, params["index"], x)
        _rebind(parent, new, x)
        x = parent


def _is_writable(x: Tracer) -> bool:
    while x.origin is not None:
        x = x.origin[0]
    return x.is_local()


def _assign(x: Value, index: Any, value: Any, add: bool = False) -> None:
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
    _overwrite(x, updated(x, index, cast(weak_operand(value), x.dtype), add))


def _path(view: Any, x: Tracer) -> list[Any] | None:
    """The operations by which ``view`` is a view of ``x``, if it is one."""
    path = []
    while view is not x:
        if type(view) is not Tracer or view.origin is None:
            return None
        view, op, params = view.origin
        path.append((op, id(params["index"]) if op is getitem else params))
    return path


@handles(np.ndarray.__setitem__)
def setitem(x: Tracer, index: Any, value: Any) -> None:
    # In x[index] += v, the view x[index] has been changed, and x with it, before it is assigned.
    path = _path(value, x) if _is_writable(x) else None
    if path is None or path != _path(x[index], x):
        _assign(x, index, value)


@handles("in place")
def in_place(x: Tracer, result: Value) -> Value:
    """The meaning of ``x += y`` and its kin, given ``x + y``."""
    if result.shape != x.shape or not np.can_cast(result.dtype, x.dtype, "same_kind"):
        raise ValueError(f"{x!r} cannot hold {result!r}; write x = x + y in place of x += y")
    writable, result = _is_writable(x), cast(result, x.dtype)
    _overwrite(x, result if writable else None)
    return x if writable else result


@handles((np.add, "at"))
def add_at(a: Value, indices: Any, b: Any) -> None:
    _assign(a, indices, b, add=True)


@handles(np.copyto)
def copyto(dst: Value, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    _assign(dst, ..., src if where is True else np.where(where, src, dst))


@handles(np.fill_diagonal)
def fill_diagonal(a: Value, val: Any) -> None:
    np.fill_diagonal(probe(a).copy(), False)  # for NumPy's own errors
    places, val = np.arange(min(a.shape)), np.ravel(operand(val))
    _assign(a, (places,) * a.ndim, val[places % len(val)])
