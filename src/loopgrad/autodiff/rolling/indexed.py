"""``Indexed``: a graph's operations in running order, with tables for the other stages."""

from collections.abc import Hashable, Sequence

import numpy as np

from loopgrad.autodiff.rolling.building import VIEWS
from loopgrad.autodiff.rolling.idle_rules import idle_nodes
from loopgrad.autodiff.rolling.repeats import numbered
from loopgrad.graph.core import Node, ancestors, cached_property
from loopgrad.graph.loop import Loop


class Indexed:
    """A graph in running order.

    It includes work that no output needs, so that a last iteration whose state goes unused is like the rest.
    The last ``aux`` of its outputs may get no cotangent.

    Attributes:
        nodes: All its nodes, in running order.
        operations: Those that compute something: all but inputs, constants and views.
        position: The place of each node among the operations. A view has that of the operation that it is a
            view of, and an input or a constant has -1.
        tokens: An integer for each operation, which is equal for those that differ only in their operands.
    """

    def __init__(self, order: Sequence[Node], outputs: Sequence[Node], aux: int = 0) -> None:
        self.outputs, self._aux = outputs, aux
        self.nodes = in_running_order([*order, *outputs])
        self.operations: list[Node] = []
        self.position: dict[Node, int] = {}
        self._places: list[int] = []
        for place, node in enumerate(self.nodes):
            if not node.args:
                self.position[node] = -1
            elif node.op in VIEWS:
                self.position[node] = self.position[node.args[0]]
            else:
                self.position[node] = len(self.operations)
                self.operations.append(node)
                self._places.append(place)
        self.tokens = numbered(map(token, self.operations))

    def place(self, position: int) -> int:
        """Where the operation at this position is among ``nodes``. After the last one, it is their end."""
        return self._places[position] if position < len(self._places) else len(self.nodes)

    @cached_property
    def live(self) -> set[Node]:
        """The nodes that an output depends on."""
        live = set(self.outputs)
        for node in reversed(self.nodes):
            if node in live:
                live.update(node.args)
        return live

    @cached_property
    def is_live(self) -> np.ndarray:
        """Whether each operation is among those."""
        return np.array([node in self.live for node in self.operations], bool)

    @cached_property
    def idle(self) -> list[set[Node]]:
        """The idle nodes with and without cotangents for the aux outputs, where there are any."""
        counts = sorted({len(self.outputs), len(self.outputs) - self._aux})
        return list(filter(None, [idle_nodes(self.nodes, self.outputs[:count]) for count in counts]))

    @cached_property
    def users(self) -> dict[Node, list[Node | None]]:
        """The live nodes that read each node, and None if it is an output."""
        users: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for node in self.outputs:
            users[node].append(None)
        for node in filter(self.live.__contains__, self.nodes):
            for arg in node.args:
                users[arg].append(node)
        return users


def in_running_order(nodes: Sequence[Node]) -> list[Node]:
    """The nodes in their own order, each after any of its ancestors that they lack or have later."""
    order: dict[Node, None] = {}

    def unmet(node: Node) -> list[Node]:
        return [arg for arg in node.args if arg not in order]

    for node in nodes:
        for arg in node.args:
            if arg not in order:
                if arg.args:
                    order.update(dict.fromkeys(ancestors([arg], args_of=unmet)))
                else:
                    order[arg] = None
        order[node] = None
    return list(order)


def token(node: Node) -> Hashable:
    """All that matters of an operation but its operands."""
    if not node.params:
        return node.op, node.shape, node.dtype, len(node.args)
    params = [(name, loop_key(x) if type(x) is Loop else x) for name, x in node.params.items()]
    return node.op, node.dtype is not None and node.shape, node.dtype, len(node.args), *params


def loop_key(loop: Loop) -> Hashable:
    """A value that is equal for loops that compute the same thing in the same way."""
    if loop_key not in loop.memo:
        ports = tuple(
            (port.role, port.axis, port.name == loop.stops) for port in [*loop.inputs, *loop.outputs]
        )
        options = (loop.reverse, loop.masked, loop.axes_given, loop.interpreted)
        loop.memo[loop_key] = (loop.step, ports, options)
    return loop.memo[loop_key]
