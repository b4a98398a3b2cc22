"""Moving the work round a loop into it, where the data are in cache and padded steps are skipped.

What is done for each step and row on its own may move, and so may sums of it. The graph is changed in place.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from loopgrad.compiler.codegen import elementwise
from loopgrad.compiler.lowering.instructions import inverse
from loopgrad.compiler.passes.expand import KERNEL, has_code, leading, to_front, widened
from loopgrad.compiler.passes.padding import Axes, follow, same_lengths, zero_on_padding
from loopgrad.compiler.passes.split import Program, Role, dropped, without_axes
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, axis_labels, made, placeholder
from loopgrad.graph.rows import reachable

MOST_KERNELS = 64  # each takes a few passes over the graph
CHEAP = 4  # instructions: such an operation is better done twice than stored
SHORT = 8  # entries: a row of fewer fills vectors badly, so that costly work is better done outside
CANONICAL: Axes = (0, 1)
_ROLES = {
    (True, True): Role.BOTH,
    (True, False): Role.STEP,
    (False, True): Role.ROW,
    (False, False): Role.SHARED,
}

Moves = dict[Node, tuple[list[Axes], Axes]]
"""For each node that moves, where its arguments and it have their steps and rows."""


def absorbed(graph: Graph) -> Graph:
    # One row has its steps in a single thread and no vectors across them, so its loop is best left bare.
    kernels = [x for x in graph.nodes if x.op is KERNEL and not x.params["program"].one_row]
    if not 0 < len(kernels) <= MOST_KERNELS:
        return graph
    sized = _sized_axes(graph)
    for choose in (_Loop.producers, _Loop.consumers, _Loop.producers):
        for kernel in kernels:
            loop = _Loop(graph, kernel, sized)
            if kernel in loop.users:
                graph = loop.take(*choose(loop))
    for kernel in kernels:
        _Loop(graph, kernel, sized).leave_padding()
    return graph


def _role(axes: Axes) -> Role:
    return _ROLES[axes[0] is not None, axes[1] is not None]


def _present(axes: Axes) -> tuple[int, ...]:
    return tuple(axis for axis in axes if axis is not None)


def _sized_axes(graph: Graph) -> set[tuple[Node, int]]:
    """The axes whose sizes follow from a loop's T or B. A kernel's code must not depend on them."""
    links: dict[Any, list[Any]] = {}
    start = []
    for node in graph.nodes:
        kernel = node.args[0] if node.op is ITEM else node
        if kernel.op is KERNEL:
            program = kernel.params["program"]
            ports = (
                [(node, program.outputs[node.params["index"]])]
                if node.op is ITEM
                else zip(node.args, program.inputs)
            )
            start += [(x, i) for x, role in ports for i in range(len(leading(role, program, 1, 1)))]
        elif node.op is not ITEM and node.args:
            of_args, own = axis_labels(node)
            for x, names in zip((node, *node.args), (own, *of_args)):
                for i, name in enumerate(names):
                    if x.shape[i] != 1:  # all the mixed axes of a node count as one
                        links.setdefault((x, i), []).append((node, name, None))
                        links.setdefault((node, name, None), []).append((x, i))
    return reachable(start, links)


def _size(node: Node, axes: Axes) -> int:
    return math.prod(dropped(node.shape, axes))


def _cost(node: Node) -> int:
    return (elementwise.PLAIN.get(node.op) or elementwise.CHECKED.get(node.op) or (None, 1))[1]


class _Loop:
    """One kernel among its neighbours."""

    def __init__(self, graph: Graph, kernel: Node, sized: set[tuple[Node, int]]) -> None:
        self.graph, self.kernel, self.sized = graph, kernel, sized
        self.program: Program = kernel.params["program"]
        self.users: dict[Node, list[Any]] = {y: [None] for y in graph.outputs}
        for node in graph.nodes:
            for arg in node.args:
                self.users.setdefault(arg, []).append(node)

    def _fits(self, node: Node, of_args: list[Axes], own: Axes) -> bool:
        arrays = list(zip((node, *node.args), (own, *of_args)))
        if not has_code(node) or any(0 in x.shape for x, _ in arrays):
            return False
        if any((x, i) in self.sized for x, axes in arrays for i in range(len(x.shape)) if i not in axes):
            return False
        if node.op is ops.EINSUM:  # only products with weights, and their gradients, have tiles
            return all(_role(axes) in (Role.BOTH, Role.SHARED) for _, axes in arrays)
        return self.program.masked or _cost(node) <= 10 or not 1 < _size(node, own) < SHORT

    def producers(self) -> tuple[Moves, Iterable[Node]]:
        """What feeds the kernel and takes no more reading there: all that only it uses, and what is cheap."""
        moves: Moves = {}
        wanted: dict[Node, set[Axes]] = {}
        for arg, role in zip(self.kernel.args, self.program.inputs):
            wanted.setdefault(arg, set()).add(CANONICAL if role is Role.BOTH else (None, None))
        private = {self.kernel}
        for node in reversed(self.graph.nodes):
            if len(wanted.get(node, ())) != 1 or not node.args or node.op is ITEM:
                continue
            (own,) = wanted[node]
            if None in own or not (found := follow(node, None, own)) or not self._fits(node, *found):
                continue
            sizes = [_size(x, axes) for x, axes in zip(node.args, found[0]) if None not in axes]
            alone = private.issuperset(self.users[node])
            cheap = node.op is ops.GATHER or (node.op.elementwise and _cost(node) <= CHEAP)
            if node.op.view or (
                (alone or (cheap and len(sizes) < 2)) and max(sizes, default=0) <= _size(node, own)
            ):
                moves[node] = found
                private.update([node] if alone else [])
                for arg, axes in zip(node.args, found[0]):
                    wanted.setdefault(arg, set()).add(axes)
        return dict(reversed(moves.items())), ()

    def consumers(self) -> tuple[Moves, Iterable[Node]]:
        """What follows from the kernel's outputs and needs nothing else that does; and which of it is 0 past
        a row's length. Whatever else is read there must stay outside."""
        masked, banned = self.program.masked, set[Node]()
        zero = (
            zero_on_padding(self.graph, self.kernel.args[-1], self.kernel.params["steps"]) if masked else {}
        )
        while True:
            moves = self._downstream(banned)
            read: set[Node] = set()
            for node in reversed(moves) if masked else ():
                inside = [x for x in self.users[node] if x in moves and not (x.op.view and x in read)]
                outside = [x for x in self.users[node] if x not in inside]
                own = moves[node][1]
                if None in own or not all(own == CANONICAL and self._skips_padding(x, node) for x in outside):
                    read.add(node)
            blank = {node for node, axes in moves.items() if zero.get(node) == axes}
            if read <= blank:
                return moves, blank
            banned |= read - blank

    def _downstream(self, banned: set[Node]) -> Moves:
        moves: Moves = {}
        later = {self.kernel}
        placed = {x: CANONICAL for x in self.users[self.kernel] if self._role_of(x) is Role.BOTH}
        for node in self.graph.nodes:
            if later.isdisjoint(node.args):
                continue
            later.add(node)
            given = [i for i, arg in enumerate(node.args) if arg in later]
            if node in banned or not all(node.args[i] in placed for i in given):
                continue
            found = follow(node, given[0], placed[node.args[given[0]]])
            if found and all(found[0][i] == placed[node.args[i]] for i in given) and self._fits(node, *found):
                moves[node] = found
                if None not in found[1]:
                    placed[node] = found[1]
        return moves

    def _role_of(self, item: Node) -> Role:
        return self.program.outputs[item.params["index"]]

    def _skips_padding(self, user: Node | None, x: Node) -> bool:
        if user is None or user.op is not KERNEL or not user.params["program"].sorts_rows:
            return False
        roles = {role for arg, role in zip(user.args, user.params["program"].inputs) if arg is x}
        return roles == {Role.BOTH} and same_lengths(user.args[-1], self.kernel.args[-1])

    def take(self, moves: Moves, blank: Iterable[Node]) -> Graph:
        """Put ``moves`` in the kernel. Those that follow it become its outputs, as far as they are used."""
        kernel, program = self.kernel, self.program
        items = {x.params["index"]: x for x in self.users[kernel]}
        inner = {(x, CANONICAL): program.graph.outputs[i] for i, x in items.items()}
        operands: dict[Node, tuple[Node, Role]] = {}
        env: dict[Node, Node] = {}

        def inside(x: Node, axes: Axes) -> Node:
            # Equal numbers stay apart, so that a coincidence does not make another program.
            if (x, axes) not in inner or (x.op is CONSTANT and not x.shape):
                inner[x, axes] = placeholder(dropped(x.shape, axes), x.dtype)
                order = to_front(_present(axes), len(x.shape))
                operand = x if list(order) == sorted(order) else made(ops.TRANSPOSE, x, axes=order)
                operands[inner[x, axes]] = operand, _role(axes)
            return inner[x, axes]

        ports = list(zip(program.graph.inputs, kernel.args, program.inputs))
        for x, arg, role in ports:
            if role is not Role.BOTH or arg not in moves:
                operands[x] = arg, role
                inner.update({(arg, CANONICAL): x} if role is Role.BOTH else {})
        outputs = [
            (y, role, items.get(i), i in program.blanked)
            for i, (y, role) in enumerate(zip(program.graph.outputs, program.outputs))
        ]
        later = {*items.values()}
        for node, (of_args, own) in moves.items():
            args = list(map(inside, node.args, of_args))
            y = inner[node, own] = without_axes(node, args, _present(own), list(map(_present, of_args)))
            if not later.isdisjoint(node.args):
                later.add(node)
                if not node.op.view:
                    outputs.append(
                        (
                            y if None not in own else widened(y),
                            _role(own),
                            node,
                            node in blank and None not in own,
                        )
                    )
        used = {
            *self.graph.outputs,
            *[x for node in self.graph.nodes if node not in moves for x in node.args],
        }
        for node in reversed(moves):
            used.update(node.args if node.op.view and node in used else ())
        outputs = [port for port in outputs if port[1] is Role.STATE or port[2] in used]

        env = {x: inner[arg, CANONICAL] for x, arg, role in ports if x not in operands}
        step = Graph([], [y for y, *_ in outputs])
        for node in step.nodes:  # the old step, on what has moved in before it
            if node.args and not env.keys().isdisjoint(node.args):
                env[node] = Node(
                    node.op, tuple(env.get(x, x) for x in node.args), node.params, node.shape, node.dtype
                )
        results = [env.get(y, y) for y in step.outputs]
        read = {*results, *[x for node in Graph(list(operands), results).nodes for x in node.args]}
        operands = {x: port for x, port in operands.items() if x in read or port[1] is Role.STATE}
        program = replace(
            program,
            graph=Graph(list(operands), results),
            inputs=tuple(role for _, role in operands.values()),
            outputs=tuple(role for _, role, *_ in outputs),
            blanked=tuple(i for i, (*_, blanked) in enumerate(outputs) if blanked),
        )
        kernel.args = (*[arg for arg, _ in operands.values()], *kernel.args[len(ports) :])
        kernel.params = kernel.params | {"program": program}
        for i, ((_, _, outer, _), kind) in enumerate(zip(outputs, KERNEL.infer(**kernel.params))):
            if outer is not None:
                _become(
                    outer,
                    Node(ITEM, (kernel,), {"index": i}, *kind),
                    moves[outer][1] if outer in moves else (),
                )
        return Graph(self.graph.inputs, self.graph.outputs)

    def leave_padding(self) -> None:
        """Write no zeros on padded steps that nothing reads."""
        items = self.users.get(self.kernel, ()) if self.program.masked else ()
        unread = {x.params["index"] for x in items if all(self._skips_padding(y, x) for y in self.users[x])}
        blanked = tuple(i for i in self.program.blanked if i not in unread)
        self.kernel.params = self.kernel.params | {"program": replace(self.program, blanked=blanked)}


def _become(node: Node, item: Node, axes: Axes) -> None:
    """Make ``node`` stand for a kernel's output, which has these of its axes first and may be wider."""
    order = to_front(_present(axes), len(node.shape))
    new = item if item.dtype == node.dtype else made(ops.CAST, item, dtype=node.dtype)
    new = new if list(order) == sorted(order) else made(ops.TRANSPOSE, new, axes=inverse(order))
    assert new.shape == node.shape
    node.op, node.args, node.params = new.op, new.args, new.params
