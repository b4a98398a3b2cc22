"""The first stage of rolling: writes into a buffer become a list of rows, and equal constants one node.

A trace records ``h[t] = new`` as a whole new array, so each iteration has slices of other sizes. Here a read
of a row gets the row that was written, and the rows are joined only where the whole array is used::

    h1 = concatenate(h0[:1], a, h0[2:])
    h2 = concatenate(h1[:2], f(h1[1:2]), h1[3:])      ->      b = f(a)
    return h2                                                 return concatenate(h0[:1], a, b, h0[3:])

An array that grows, as by ``out = np.concatenate([out, new])``, is a buffer that is written past its end.
Scattered writes (``writes.py``) become updates of the whole array, at an index that is a constant.
"""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from loopgrad.autodiff.rolling.building import Builder, is_number
from loopgrad.autodiff.rolling.writes import as_write, scattered_writes
from loopgrad.graph import ops
from loopgrad.graph.core import Node, Shape, constant
from loopgrad.graph.numerics import Index
from loopgrad.graph.numpy_api.shapes import MOST_PARTS

MOST_ROWS_READ = 64  # a read of more rows joins the whole buffer, which later reads can then share


@dataclass(eq=False)
class _Buffer:
    """The writes into ``base`` along one axis. Row ``i`` is ``width`` entries wide, from ``i * width``."""

    base: "Array"
    axis: int
    width: int
    writes: list[tuple[int, "Array"]] = field(default_factory=list)
    """Each write's row and value, in order."""
    times: dict[int, list[int]] = field(default_factory=dict)
    """For each row, the places of its writes in that list."""
    joined: dict[int, Node] = field(default_factory=dict)
    """The whole array after so many writes, where it has been needed."""


class _Version(NamedTuple):
    """A buffer after so many ``writes``. ``node`` is what the trace has for it."""

    buffer: _Buffer
    writes: int
    node: Node

    @property
    def shape(self) -> Shape:
        return self.node.shape


class _Slice(NamedTuple):
    """A slice of a buffer that is not read until it is used, since most only feed the next write."""

    version: _Version
    node: Node

    @property
    def shape(self) -> Shape:
        return self.node.shape


Array = Node | _Version | _Slice


def without_buffers(builder: Builder, nodes: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """Copy ``nodes``, which are in running order, with ``builder``. Gives the copies of ``outputs``."""
    copier = _Copier(builder, scattered_writes(nodes))
    for node in nodes:
        copier.add(node)
    copies = [copier.whole(copier.new.get(y, y)) for y in outputs]
    builder.order = [node for node in builder.order if node not in copier.levels]
    return copies


class _Copier:
    def __init__(self, builder: Builder, scattered: set[Node]) -> None:
        self.builder, self._scattered = builder, scattered
        self.new: dict[Node, Array] = {}
        self.levels: set[Node] = set()
        """The concatenations that have been merged into larger ones, and would only interrupt a repeat."""
        self._constants: dict[Hashable, Node] = {}
        self._read: dict[Node, Array] = {}

    def add(self, node: Node) -> None:
        """Copy one node, whose operands have been copied."""
        if not node.args:
            if is_number(node):
                self.new[node] = self._constant(node)
            return
        args = [self.new.get(arg, arg) for arg in node.args]
        if node.op is ops.SLICE and type(source := self._taken(args[0])) is _Version:
            self.new[node] = _Slice(source, node)
        elif node in self._scattered:
            self.new[node] = self._updated(node)
        elif node.op is ops.CONCATENATE:
            self.new[node] = self._written(node) or self._concatenated(node, args)
        else:
            self.new[node] = self.builder.copy(
                node, tuple([x if type(x) is Node else self.whole(x) for x in args])
            )

    def _constant(self, node: Node) -> Node:
        """The first constant with the same entries. An array that is used again is compared once."""
        if id(node.value) not in self._constants:
            key = (node.shape, node.dtype, node.value.tobytes())
            self._constants[id(node.value)] = self._constants.setdefault(key, node)
        return self._constants[id(node.value)]

    def _concatenated(self, node: Node, args: list[Array]) -> Node:
        """A plain concatenation. One that NumPy's handler made in levels becomes one node."""
        parts, axis = [self.whole(x) for x in args], node.params["axis"]
        if len(parts) == 1:
            return parts[0]
        levels = [x.op is ops.CONCATENATE and x.params["axis"] == axis for x in parts]
        if levels[0] and len(parts[0].args) >= MOST_PARTS:
            self.levels.update(compress(parts, levels))
            parts = [part for x, is_level in zip(parts, levels) for part in (x.args if is_level else [x])]
        return self.builder.copy(node, tuple(parts))

    def _updated(self, node: Node) -> Node:
        """A write of one row, as an operation that is the same for every row."""
        write, axis, builder = as_write(node), node.params["axis"], self.builder
        assert write is not None
        target, start, row = write
        table, new = (builder.move_axis(self.whole(self.new.get(x, x)), axis, 0) for x in (target, row))
        new = builder.reshape(new, new.shape[1:])
        return builder.move_axis(
            builder.make(ops.UPDATE, table, constant(np.int64(start)), new, batch=0), 0, axis
        )

    def _written(self, node: Node) -> _Version | None:
        """The version of a buffer that a concatenation makes, or None if it is no write of one row."""
        if (write := as_write(node)) is None:
            return None
        target, start, row = write
        axis = node.params["axis"]
        width = row.shape[axis]
        if not width or start % width or target.shape[axis] % width:
            return None
        old = self._taken(self.new.get(target, target))
        is_newest = type(old) is _Version and old.writes == len(old.buffer.writes)
        if isinstance(old, _Version) and is_newest and (old.buffer.axis, old.buffer.width) == (axis, width):
            buffer = old.buffer
        else:
            buffer = _Buffer(self.whole(old), axis, width)
        buffer.times.setdefault(start // width, []).append(len(buffer.writes))
        buffer.writes.append((start // width, self._taken(self.new.get(row, row))))
        return _Version(buffer, len(buffer.writes), node)

    def _taken(self, x: Array) -> Node | _Version:
        """``x``, with a slice of a buffer read. A row may be a buffer too, after ``h[layer, t] = ...``."""
        if not isinstance(x, _Slice):
            return x
        if x.node not in self._read:
            self._read[x.node] = self._sliced(x.version, x.node.params["index"])
        return self._taken(self._read[x.node])

    def _sliced(self, x: Array, index: Index) -> Array:
        if all(part is None for part in index):
            return x
        if not isinstance(x, _Version):
            return self.builder.slice(self.whole(x), index)
        buffer = x.buffer
        axis, width, part = buffer.axis, buffer.width, index[buffer.axis]
        if not part or abs(part[-1] - part[0]) >= MOST_ROWS_READ * width:
            return self.builder.slice(self.whole(x), index)
        first, last = sorted([part[0] // width, part[-1] // width])
        rows = {}
        for i in range(first, last + 1):
            times = buffer.times.get(i, [])
            if count := bisect_right(times, x.writes - 1):
                rows[i] = buffer.writes[times[count - 1]][1]
        if not rows:
            return self._sliced(buffer.base, index)
        found = rows[first] if first == last else self._joined(buffer, buffer.base, rows, first, last + 1)
        own = range(part.start - first * width, max(part.stop - first * width, -1), part.step)
        is_whole = own == range(found.shape[axis])
        return self._sliced(found, (*index[:axis], None if is_whole else own, *index[axis + 1 :]))

    def whole(self, x: Array) -> Node:
        """``x`` as one node. A buffer is joined from the rows that were written since it last was."""
        x = self._taken(x)
        if isinstance(x, Node):
            return x
        buffer, count = x.buffer, x.writes
        if count not in buffer.joined:
            size = x.shape[buffer.axis] // buffer.width
            rows: dict[int, Array] = {}
            while count and count not in buffer.joined and len(rows) < size:
                count -= 1
                rows.setdefault(*buffer.writes[count])
            buffer.joined[x.writes] = self._joined(
                buffer, buffer.joined.get(count, buffer.base), rows, 0, size
            )
        return buffer.joined[x.writes]

    def _joined(self, buffer: _Buffer, base: Array, rows: dict[int, Array], start: int, stop: int) -> Node:
        """The rows from ``start`` to ``stop``: the written ``rows``, and slices of ``base`` between them."""
        parts: list[Node] = []
        for i in [*sorted(rows), stop]:
            if start < i:
                between = range(start * buffer.width, i * buffer.width)
                old = self.builder.slice_along(self.whole(base), buffer.axis, between)
                has_grown = (
                    old is buffer.base and old.op is ops.CONCATENATE and old.params["axis"] == buffer.axis
                )
                parts += old.args if has_grown else [old]
            if i < stop:
                parts.append(self.whole(rows[i]))
            start = i + 1
        if len(parts) == 1:
            return parts[0]
        return self.builder.make(ops.CONCATENATE, *parts, axis=buffer.axis)
