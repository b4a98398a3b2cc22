"""Finding the batch axis of a step, by following axes through its graph and never by their size."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, axis_labels

Item = TypeVar("Item")
Axis = tuple[Node, int]


@dataclass
class Rows:
    """How a step treats its ``size`` rows, each of which can run on its own."""

    size: int
    axis: dict[Node, int] = field(default_factory=dict)
    """The batch axis of each per-row value."""
    used_as: dict[tuple[Node, int], int] = field(default_factory=dict)
    """Where argument ``i`` of a node is closed over and lines up with the rows: its batch axis there."""
    sums: set[Node] = field(default_factory=set)
    """The nodes that add rows together."""
    after: set[Node] = field(default_factory=set)
    """Those sums and all that follows from them. Nothing per-row does."""


class RowsInteract(Exception):
    """The message names the operation through which rows meet."""


class Axes:
    """The axes of a step, in classes that must have one size. The batch is one or more such classes.

    ``varying`` are the nodes that change with the step; each use of any other gets axes of its own.
    ``feeds`` maps each state to the value that replaces it.
    """

    def __init__(self, step: Graph, varying: set[Node], feeds: dict[Node, Node]) -> None:
        self.nodes = [node for node in (*step.inputs, *step.nodes) if node in varying]
        self.varying, self.feeds = varying, feeds
        self._parent: dict[Hashable, Hashable] = {}
        self._mixed: list[tuple[Hashable, Node]] = []
        for node in step.nodes:
            if node in varying:
                self._tie(node)
        for state, new in feeds.items():
            for i in range(len(state.shape)):
                self._join((state, i), (new, i))

    def _owner(self, node: Node, position: int) -> Hashable:
        return node.args[position] if node.args[position] in self.varying else (node, position)

    def _tie(self, node: Node) -> None:
        args, out = axis_labels(node)
        first: dict[Hashable, Hashable] = {}
        for owner, names in [(node, out), *[(self._owner(node, i), names) for i, names in enumerate(args)]]:
            for i, name in enumerate(names):
                if name is None:
                    self._mixed.append(((owner, i), node))
                else:
                    self._join(first.setdefault(name, (owner, i)), (owner, i))

    def _find(self, axis: Hashable) -> Hashable:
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
        """The rows that run along ``seeds``, if they are independent."""
        batch = {self._find(seed) for seed in seeds}
        for axis, node in self._mixed:
            if self._find(axis) in batch:
                hint = "; keep that axis apart, as in reshape(B, heads, -1)" * (node.op is ops.RESHAPE)
                raise RowsInteract(f"{node.op.name} works across the batch axis{hint}")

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
        fed = [arg for node in rows.sums for arg in node.args]
        if not rows.after.isdisjoint([*rows.axis, *fed]):
            raise RowsInteract("a sum, mean or product over the batch axis flows back into the rows")
        return rows


def reachable(start: Iterable[Item], edges: dict[Item, list[Item]]) -> set[Item]:
    found = set(start)
    stack = list(found)
    while stack:
        for node in edges.get(stack.pop(), ()):
            if node not in found:
                found.add(node)
                stack.append(node)
    return found
