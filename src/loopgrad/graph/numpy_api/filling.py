"""Deferred writes, for an array that a Python loop fills row by row under ``grad``.

A tape keeps every value, so making a new array for each ``out[t] = h`` would take quadratic time and memory.
Instead ``assignment`` calls ``deferred_write``, which only adds the row to a list. Reading a few rows,
through ``sliced``, takes them from that list. The rows are joined once, when the whole array is first needed.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Node, Value
from loopgrad.graph.numerics import Index
from loopgrad.graph.tracer import Tracer, concrete
from loopgrad.graph.types import Array

FEW = 16
"""An axis of up to so many rows is simply copied. A slice of up to so many is read without joining the
rest."""


class _Deferred(Node):
    """A node of a tape for an array whose written rows have not been joined yet.

    Its ``value`` is computed on first use. It then enters the tape, as a broadcast that changes nothing.

    Attributes:
        base: The array before the first deferred write.
        axis: The axis along which rows are written.
        writes: Each write as (position, row). Later versions of the array share this list and extend it.
        count: How many of those writes this version has.
        latest: The last row written at each position, which is right for the newest version only.
    """

    __slots__ = ("axis", "base", "count", "latest", "writes")

    def __init__(
        self, base: Tracer, axis: int, writes: list[tuple[int, Array]], latest: dict[int, Array]
    ) -> None:
        super().__init__(ops.BROADCAST, (), {"shape": base.shape}, base.shape, base.dtype)
        self.base, self.axis, self.writes, self.count, self.latest = base, axis, writes, len(writes), latest
        del self.value

    def __getattr__(self, name: str) -> Array:
        """Join the rows and compute ``value``. Python calls this only while that slot is unset."""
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

    def joined(self, part: range, rows: dict[int, Array]) -> Value:
        """The positions ``part`` as one array: the written ``rows``, and slices of ``base`` between them."""
        pieces: list[range | Array] = []
        for i in part:
            if i in rows:
                pieces.append(rows[i])
            elif pieces and type(last := pieces[-1]) is range and last.stop == i:
                pieces[-1] = range(last.start, i + 1)
            else:
                pieces.append(range(i, i + 1))
        base = Tracer(self.base.interpreter, self.base.node)
        arrays = [
            ops.SLICE(base, index=ops.slice_along(self.axis, base.ndim, piece))
            if type(piece) is range
            else piece
            for piece in pieces
        ]
        return np.concatenate(arrays, self.axis)


def _deferred_node(x: Array) -> _Deferred | None:
    """The node of ``x``, if it is the newest version of an array whose rows have not been joined."""
    node = x.node if type(x) is Tracer and x.interpreter.open else None
    return node if type(node) is _Deferred and not node.args and node.count == len(node.writes) else None


def last_write(node: Node) -> tuple[int, Node] | None:
    """If ``node`` is an array whose rows have not been joined: the last position written, and with what."""
    if type(node) is not _Deferred or node.args or not node.count:
        return None
    position, row = node.writes[node.count - 1]
    assert type(row) is Tracer
    written = row.node
    while written.op is ops.RESHAPE or (written.op is ops.CONCATENATE and len(written.args) == 1):
        written = written.args[0]  # past what assigning it, or reading it from another row, has added
    return position, written


def _whole_along(index: Index, axis: int) -> Index:
    """``index`` without its range along ``axis``: what is left to apply once the rows have been picked."""
    return (*index[:axis], None, *index[axis + 1 :])


def sliced(x: Value, index: Index) -> Array:
    """``x`` at the slice ``index``. A few rows of an array with deferred writes are read without joining
    it."""
    if not any(part is not None for part in index):
        return x
    if (node := _deferred_node(x)) and (part := index[node.axis]) and len(part) <= FEW:
        found: Value = sliced(node.joined(part, node.latest), _whole_along(index, node.axis))
        return x.viewed_as(found.duplicate(), ops.SLICE, {"index": index})
    return ops.SLICE(x, index=index)


def _jumps_about(rows: list[int]) -> bool:
    """Whether three rows, written one after another, go back and forth, by more than one row."""
    moves = [b - a for a, b in pairwise(rows)]
    return any(move > 1 for move in moves) and any(move < -1 for move in moves)


def deferred_write(
    x: Array, index: Index, new: Array, put: Callable[[Array, Index, Array], Array]
) -> Array | None:
    """``x`` with ``new`` at ``index`` as a deferred write, or None unless that is one row of many, on a tape.

    ``put(array, index, new)`` writes a slice at once. It is used for the part of the index within the row.
    """
    if type(x) is not Tracer or not (tape := x.interpreter).keeps_values or tape.shows_writes:
        return None
    node = _deferred_node(x)
    axes = [i for i, part in enumerate(index) if part and len(part) == 1 and x.shape[i] > FEW]
    if not axes or (type(new) is Tracer and new.interpreter.level > tape.level):
        return None
    if node is None or node.axis not in axes:
        if concrete(x) is None:
            return None
        node = _Deferred(x.duplicate(), max(axes, key=x.shape.__getitem__), [], {})
        x = Tracer(tape, node)
    part, rest = index[node.axis], _whole_along(index, node.axis)
    assert part is not None
    if concrete(new) is None and _jumps_about([*[i for i, _ in node.writes[-2:]], part[0]]):
        return None  # under jit, such a loop can be rolled only with the whole array as its state
    row = put(sliced(x, ops.slice_along(node.axis, x.ndim, part)), rest, new)
    node.latest[part[0]] = row = row.duplicate() if tape.owns(row) else tape.lift(row, row.shape)
    node.writes.append((part[0], row))
    return Tracer(tape, _Deferred(node.base, node.axis, node.writes, node.latest))
