"""Finding the batch axis of a step, by following axes through its graph and never by their size.

A *row* is one sequence of the batch. If no operation mixes the rows, the compiler can run each on its own,
split them over threads, and stop each at its own length. ``Loop.rows`` asks this module whether that is so.

Each operation's ``axis_labels`` say which axes of its arguments and result run side by side. ``Axes`` joins
those into classes, with a union-find. In ``tanh(h @ w + x)`` the first axes of ``h`` and ``x`` and of every
result form one class, and that is the batch.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, axis_labels

Item = TypeVar("Item")
Axis = tuple[Node, int]


@dataclass
class Rows:
    """Where the ``size`` independent rows of a step are, in each of its values."""

    size: int
    axis: dict[Node, int] = field(default_factory=dict)
    """The batch axis of each per-row value."""
    used_as: dict[tuple[Node, int], int] = field(default_factory=dict)
    """For ``(node, i)`` where argument ``i`` is a const with an entry for each row: its batch axis there."""
    sums: set[Node] = field(default_factory=set)
    """The nodes that add rows together."""
    after: set[Node] = field(default_factory=set)
    """Those sums, and all that is computed from them. No per-row value is among these."""


class RowsInteract(Exception):
    """The rows of a step are not independent. The message names the operation through which they meet."""


class Axes:
    """The axes of a step's values, in classes that run side by side. The batch is one or more such classes.

    Args:
        step: The graph of the step.
        varying: The nodes that change from step to step. Any other is a const, and each use of it gets axes
            of its own, since a weight may line up with the rows in one place and not in another.
        feeds: For each carry, the node that replaces it.
    """

    def __init__(self, step: Graph, varying: set[Node], feeds: dict[Node, Node]) -> None:
        self.nodes = [node for node in (*step.inputs, *step.nodes) if node in varying]
        self.varying, self.feeds = varying, feeds
        self._parent: dict[Hashable, Hashable] = {}
        self._mixed: list[tuple[Hashable, Node]] = []
        for node in step.nodes:
            if node in varying:
                self._join_axes_of(node)
        for state, new in feeds.items():
            for i in range(len(state.shape)):
                self._join((state, i), (new, i))

    def _owner(self, node: Node, position: int) -> Hashable:
        """What the axes of an argument belong to: its node if that varies, and else this one use of it."""
        return node.args[position] if node.args[position] in self.varying else (node, position)

    def _join_axes_of(self, node: Node) -> None:
        """Join the axes of a node and its arguments that have the same label, and note those that it
        mixes."""
        of_args, of_result = axis_labels(node)
        owners = [node, *[self._owner(node, i) for i in range(len(of_args))]]
        first_with_label: dict[Hashable, Hashable] = {}
        for owner, labels in zip(owners, [of_result, *of_args]):
            for i, label in enumerate(labels):
                if label is None:
                    self._mixed.append(((owner, i), node))
                else:
                    self._join(first_with_label.setdefault(label, (owner, i)), (owner, i))

    def _find(self, axis: Hashable) -> Hashable:
        """The axis that stands for the class of ``axis``. The path to it is shortened on the way."""
        root = axis
        while root in self._parent:
            root = self._parent[root]
        while axis != root:
            self._parent[axis], axis = root, self._parent[axis]
        return root

    def _join(self, a: Hashable, b: Hashable) -> None:
        a, b = self._find(a), self._find(b)
        if a != b:
            self._parent[b] = a

    def rows(self, seeds: Sequence[Axis]) -> Rows:
        """The rows that run along the classes of ``seeds``.

        Raises:
            RowsInteract: If an operation mixes them, or a sum over them flows back into a per-row value.
        """
        batch = {self._find(seed) for seed in seeds}
        for axis, node in self._mixed:
            if self._find(axis) in batch:
                message = f"{node.op.name} works across the batch axis"
                if node.op is ops.RESHAPE:
                    message += "; keep that axis apart, as in reshape(B, heads, -1)"
                raise RowsInteract(message)

        def batch_axis(owner: Hashable, node: Node) -> int | None:
            found = [i for i in range(len(node.shape)) if self._find((owner, i)) in batch]
            if len(found) > 1:
                raise RowsInteract(f"{node.op.name} pairs each row with every other")
            return found[0] if found else None

        rows = Rows(seeds[0][0].shape[seeds[0][1]])
        users: dict[Node, list[Node]] = {}
        for state, new in self.feeds.items():
            users.setdefault(new, []).append(state)
        for node in self.nodes:
            if (own := batch_axis(node, node)) is not None:
                rows.axis[node] = own
            for i, arg in enumerate(node.args):
                users.setdefault(arg, []).append(node)
                if arg not in self.varying and (used := batch_axis((node, i), arg)) is not None:
                    rows.used_as[node, i] = used
                if own is None and (arg in rows.axis or (node, i) in rows.used_as):
                    rows.sums.add(node)
        rows.after = reachable(rows.sums, users)
        summed = [arg for node in rows.sums for arg in node.args]
        if not rows.after.isdisjoint([*rows.axis, *summed]):
            raise RowsInteract("a sum, mean or product over the batch axis flows back into the rows")
        return rows


def reachable(start: Iterable[Item], edges: dict[Item, list[Item]]) -> set[Item]:
    """The items in ``start``, and all that ``edges`` lead to from them."""
    found = set(start)
    stack = list(found)
    while stack:
        for node in edges.get(stack.pop(), ()):
            if node not in found:
                found.add(node)
                stack.append(node)
    return found
