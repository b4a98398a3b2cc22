"""``Builder``, which makes the nodes of a rolled graph and keeps its views in their simplest form.

Two views that are equal become one node, so that ``matching.py`` can compare operands by identity.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Node, Op, Shape, make_node
from loopgrad.graph.numerics import Index
from loopgrad.graph.numpy_api.shapes import MOST_PARTS
from loopgrad.graph.tracer import Tracer

VIEWS = frozenset({ops.RESHAPE, ops.SLICE, ops.TRANSPOSE, ops.BROADCAST, ITEM})
"""The operations that compute nothing. They belong to no iteration, and follow their one operand."""


def is_number(node: Node) -> bool:
    """Whether a node is a constant whose entries are known."""
    return node.op is CONSTANT and type(node.value) is not Tracer


def named_like(new: Node, old: Node) -> Node:
    """``new``, with the user's name and line from ``old``."""
    new.name, new.line = old.name, old.line
    return new


def _copied(node: Node, args: tuple[Node, ...]) -> Node:
    """The operation of ``node`` on these operands, which is ``node`` itself if they are its own."""
    if args == node.args:
        return node
    shape = () if node.dtype is None else node.shape  # on a tape, this shape counts the results
    return named_like(Node(node.op, args, node.params, shape, node.dtype), node)


class Builder:
    """Makes nodes, and lists in ``order`` those that are not views."""

    def __init__(self) -> None:
        self.order: list[Node] = []
        self._views: dict[Hashable, Node] = {}

    def copy(self, node: Node, args: tuple[Node, ...]) -> Node:
        """The operation of ``node`` on other operands. It is ``node`` itself if they are its own."""
        if node.op in VIEWS:
            return self.view(node.op, args[0], node.params, node)
        new = _copied(node, args)
        self.order.append(new)
        return new

    def make(self, op: Op, *args: Node, **params: Any) -> Node:
        """A new operation with one result."""
        self.order.append(make_node(op, *args, **params))
        return self.order[-1]

    def view(self, op: Op, x: Node, params: dict[str, Any], like: Node | None = None) -> Node:
        """One of the ``VIEWS`` of ``x``. ``like`` is the node that it copies, which an ``ITEM`` must have."""
        (how,) = params.values()
        key = (op, x, how)
        if (known := self._views.get(key)) is not None:
            return known
        if x.op is op and op is not ITEM:
            new = self.view(op, x.args[0], dict.fromkeys(params, _composed(x, how)), like)
        elif _changes_nothing(op, x, how):
            new = x
        elif like is None:
            new = make_node(op, x, **params)
        elif like.params == params:
            new = _copied(like, (x,))
        else:
            new = named_like(make_node(op, x, **params), like)
        self._views[key] = new
        return new

    def reshape(self, x: Node, shape: Shape) -> Node:
        return self.view(ops.RESHAPE, x, {"shape": shape})

    def transpose(self, x: Node, axes: Sequence[int]) -> Node:
        return self.view(ops.TRANSPOSE, x, {"axes": tuple(axes)})

    def move_axis(self, x: Node, source: int, target: int) -> Node:
        others = [axis for axis in range(len(x.shape)) if axis != source]
        return self.transpose(x, [*others[:target], source, *others[target:]])

    def slice(self, x: Node, index: Index) -> Node:
        parts = tuple(None if part == range(size) else part for part, size in zip(index, x.shape))
        return self.view(ops.SLICE, x, {"index": parts})

    def slice_along(self, x: Node, axis: int, part: range) -> Node:
        return self.slice(x, ops.slice_along(axis, len(x.shape), part))

    def concatenate(self, parts: Sequence[Node], axis: int) -> Node:
        """The parts as one array, in levels if there are many, as ``np.concatenate`` records them."""
        while len(parts) > MOST_PARTS:
            groups = [parts[i : i + MOST_PARTS] for i in range(0, len(parts), MOST_PARTS)]
            parts = [self.make(ops.CONCATENATE, *group, axis=axis) for group in groups]
        return parts[0] if len(parts) == 1 else self.make(ops.CONCATENATE, *parts, axis=axis)

    def look_up(self, x: Node, axes: Sequence[int], ids: Node) -> Node:
        """The entries of ``x`` at ``ids``, which count through its ``axes`` as if those were one.

        ``ids`` has an axis for each of ``axes``, which take their places. Any that it has before those come
        first in the result.
        """
        others = [axis for axis in range(len(x.shape)) if axis not in axes]
        sizes = [int(np.prod([x.shape[axis] for axis in axes])), *[x.shape[axis] for axis in others]]
        table = self.reshape(self.transpose(x, [*axes, *others]), tuple(sizes))
        found = self.make(ops.GATHER, table, ids, batch=0)
        extra = len(ids.shape) - len(axes)
        return self.transpose(found, [*range(extra), *(extra + np.argsort([*axes, *others])).tolist()])


def _changes_nothing(op: Op, x: Node, how: Any) -> bool:
    """Whether the view ``op`` of ``x``, with the parameter ``how``, is ``x`` itself."""
    if op is ops.SLICE:
        return all(part is None for part in how)
    if op is ops.TRANSPOSE:
        return how == tuple(range(len(how)))
    return op is not ITEM and how == x.shape


def _composed(first: Node, how: Any) -> Any:
    """The parameter of one view that does what ``first`` does, and then a second of its kind with ``how``."""
    if first.op is ops.TRANSPOSE:
        return tuple(first.params["axes"][axis] for axis in how)
    if first.op is not ops.SLICE:
        return how
    parts = []
    for outer, inner, size in zip(first.params["index"], how, first.args[0].shape):
        if outer is None or inner is None:
            part = inner if outer is None else outer
        elif inner:
            part = spanning(outer[inner[0]], outer[inner[-1]], outer.step * inner.step)
        else:
            part = range(0)
        parts.append(None if part == range(size) else part)
    return tuple(parts)


def spanning(first: int, last: int, step: int) -> range:
    """The range from ``first`` to ``last``, both included."""
    if first == last:
        return range(first, first + 1)
    return range(first, last + (1 if step > 0 else -1), step)
