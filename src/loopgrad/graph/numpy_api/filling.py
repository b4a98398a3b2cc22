"""Arrays that a Python loop fills row by row under ``grad``.

A tape keeps every value, so a new array for each ``out[t] = h`` would take quadratic time and memory. The
rows wait instead, and are joined when the whole is first needed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Node, Value
from loopgrad.graph.numerics import Index
from loopgrad.graph.tracer import Tracer, concrete

FEW = 16  # an axis of up to so many rows is simply copied, and so many waiting rows are read at once


class _Filled(Node):
    """``base``, with the first ``count`` of the ``writes`` along ``axis``. Later arrays share that list."""

    __slots__ = ("axis", "base", "count", "latest", "writes")

    def __init__(self, base: Tracer, axis: int, writes: list[Any], latest: dict[int, Value]) -> None:
        super().__init__(ops.BROADCAST, (), {"shape": base.shape}, base.shape, base.dtype)
        self.base, self.axis, self.writes, self.count, self.latest = base, axis, writes, len(writes), latest
        del self.value

    def __getattr__(self, name: str) -> Any:
        """Reached for ``value`` while that is unset."""
        if name != "value":
            raise AttributeError(name)
        tape: Any = self.base.interpreter
        was_open, tape.open = tape.open, True  # a result is read once its function has returned
        try:
            whole = self.joined(range(self.shape[self.axis]), dict(self.writes[: self.count])).node
        finally:
            tape.open = was_open
        self.args, self.value = (whole,), whole.value
        tape.nodes.append(self)
        return self.value

    def joined(self, part: range, rows: dict[int, Value]) -> Value:
        pieces: list[Any] = []
        for i in part:
            extends = i not in rows and pieces and type(pieces[-1]) is range and pieces[-1].stop == i
            pieces.append(range(pieces.pop().start, i + 1) if extends else rows.get(i, range(i, i + 1)))
        base = Tracer(self.base.interpreter, self.base.node)
        cuts = [ops.along(self.axis, base.ndim, piece) if type(piece) is range else None for piece in pieces]
        return np.concatenate(
            [ops.SLICE(base, index=cut) if cut else x for x, cut in zip(pieces, cuts)], self.axis
        )


def _waiting(x: Value) -> _Filled | None:
    node = x.node if type(x) is Tracer and x.interpreter.open else None
    return node if type(node) is _Filled and not node.args and node.count == len(node.writes) else None


def _without(index: Index, axis: int) -> Index:
    return (*index[:axis], None, *index[axis + 1 :])


def sliced(x: Value, index: Index) -> Value:
    if not any(part is not None for part in index):
        return x
    if (node := _waiting(x)) and (part := index[node.axis]) and len(part) <= FEW:
        found = sliced(node.joined(part, node.latest), _without(index, node.axis))
        return x.viewed_as(found.duplicate(), ops.SLICE, {"index": index})
    return ops.SLICE(x, index=index)


def filled(x: Value, index: Index, new: Value, put: Callable[[Value, Index, Value], Value]) -> Value | None:
    """``put(x, index, new)`` as a row that waits, if that is one row of many on a tape."""
    if type(x) is not Tracer or not (tape := x.interpreter).keeps_values or tape.watcher is not None:
        return None
    node = _waiting(x)
    axes = [i for i, part in enumerate(index) if part and len(part) == 1 and x.shape[i] > FEW]
    if not axes or (type(new) is Tracer and new.interpreter.level > tape.level):
        return None
    if node is None or node.axis not in axes:
        if concrete(x) is None:
            return None
        node = _Filled(x.duplicate(), max(axes, key=x.shape.__getitem__), [], {})
        x = Tracer(tape, node)
    part, rest = index[node.axis], _without(index, node.axis)
    assert part is not None
    row = put(sliced(x, ops.along(node.axis, x.ndim, part)), rest, new)
    node.latest[part[0]] = row = row.duplicate() if tape.owns(row) else tape.lift(row, row.shape)
    node.writes.append((part[0], row))
    return Tracer(tape, _Filled(node.base, node.axis, node.writes, node.latest))
