"""Lining up the iterations of one loop, and finding what each hands on to the next.

A *column* has a node for each iteration, or for some of them. The nodes that one piece of code made form a
column of *operations*, and their first arguments form a column of *operands*, as do their second. A *state*
is the column of the nodes that leave each iteration to be read by a later one.
"""

import hashlib
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Node, ancestors
from loopgrad.graph.loop import Loop
from loopgrad.show.loops.cuts import is_cut
from loopgrad.show.loops.places import PythonLoop
from loopgrad.show.loops.program import Program, moving_axes

MOST_VARIETY = 4  # how many times as many operations as the longest iteration the merged step may have
MOST_DELAYS = 64  # states beyond one for each operation, which hold values from further back
_SPARE_OPERATIONS = 32


class Irregular(Exception):
    """The iterations of a loop cannot be written as one step."""


@dataclass(eq=False)
class Column:
    """Nodes by iteration. In a state, iteration -1 has the initial value."""

    nodes: dict[int, Node] = field(default_factory=dict)
    carried: dict[int, "Column"] = field(default_factory=dict)
    """For the iterations that get their node from the one before: the state that brings it."""

    @property
    def last(self) -> Node:
        """The latest node, which stands for all. The first may have been computed in part by plain NumPy."""
        return self.nodes[max(self.nodes)]


class Columns:
    """The columns of one loop, whose ``iterations`` are lists of nodes in running order.

    ``chunks`` has that loop, or several that each go on where the last one stopped.
    """

    def __init__(
        self, program: Program, chunks: Sequence[PythonLoop], iterations: Sequence[Sequence[Node]]
    ) -> None:
        self.program, self.chunks, self.loop = program, chunks, chunks[0]
        self._is_own = set(chunks).__contains__
        self.variables = dict(self.loop.variables)
        """What the variables held as the loop began, and as any loop began that has been joined to it."""
        self._digests: dict[int, tuple[np.ndarray, bytes]] = {}  # holding the array keeps its id its own
        self._line_up(iterations)
        before_loop = self._independent_of_loop()
        remaining = [[node for node in nodes if node not in before_loop] for nodes in iterations]
        self._line_up(without_empty_ends(remaining))
        self.states: list[Column] = []
        self.operands: dict[Column, list[Column]] = {}

    def _line_up(self, iterations: Sequence[Sequence[Node]]) -> None:
        self.steps = len(iterations)
        self.longest = max(map(len, iterations), default=0)
        columns: dict[Hashable, Column] = defaultdict(Column)
        self.home: dict[Node, tuple[Column, int]] = {}
        """The column of operations and the iteration of each node of the loop."""
        for t, nodes in enumerate(iterations):
            earlier: Counter[Hashable] = Counter()
            first_turns: dict[PythonLoop, int] = {}
            for node in nodes:
                kind = self._kind(node, first_turns)
                column = columns[kind, earlier[kind]]
                earlier[kind] += 1
                column.nodes[t] = node
                self.home[node] = column, t
        self.operations = list(columns.values())

    def _kind(self, node: Node, first_turns: dict[PythonLoop, int]) -> Hashable:
        """What the nodes of one column of operations have in common.

        ``first_turns`` has the turn at which each inner loop stood as this iteration came to it. That is not
        0 for the loop of a generator.
        """
        site, turns = self.program.places[node]
        inner = next((turns[i + 1 :] for i, (loop, _) in enumerate(turns) if self._is_own(loop)), ())
        inner_turns = tuple(number - first_turns.setdefault(loop, number) for loop, number in inner)
        params: Hashable = tuple((name, _comparable(x)) for name, x in node.params.items())
        if node.op is ops.SLICE:  # a single position may change from step to step
            params = tuple("one" if part and len(part) == 1 else part for part in node.params["index"])
        args = tuple((None if node.op.elementwise else arg.shape, arg.dtype) for arg in node.args)
        return site, inner_turns, node.op, node.shape, node.dtype, params, args

    def _independent_of_loop(self) -> set[Node]:
        """The nodes that only fetch an iteration's input, such as ``X[t]``, or that one makes for all."""
        invariant: set[Node] = set()
        found: set[Node] = set()
        moving = {column for column in self.operations if self.moving_axes(column)}
        for node, (column, t) in self.home.items():
            inside = [arg for arg in node.args if arg in self.home]
            if not invariant.issuperset(inside):
                continue
            invariant.add(node)
            is_once = len(column.nodes) == 1
            if node.op.view and found.issuperset(inside) and (inside or is_once or column in moving):
                found.add(node)
            elif is_once:
                readers = {self.home[user][1] for user in self.program.users[node] if user in self.home}
                if len(readers - {t}) > 2:
                    found.update(ancestors([node], args_of=lambda x: x.args if x in self.home else ()))
        return found

    def moving_axes(self, column: Column) -> list[int]:
        """For a column of slices, the axes on which their positions change."""
        if column.last.op is not ops.SLICE:
            return []
        return moving_axes([node.params["index"] for node in column.nodes.values()]) or []

    def identity(self, node: Node) -> Hashable:
        """A key that is equal for the same node, and for constants with the same entries."""
        if node.op is not CONSTANT:
            return node
        if id(node.value) not in self._digests:
            self._digests[id(node.value)] = node.value, hashlib.sha1(node.value.tobytes()).digest()
        return node.shape, node.dtype, self._digests[id(node.value)][1]

    def lag(self, t: int, node: Node) -> int | None:
        """How many iterations before ``t`` a node was made; None if that was outside the loop."""
        return t - self.home[node][1] if node in self.home else None

    @property
    def has_state(self) -> bool:
        """Whether any iteration reads what an earlier one computed."""
        return self.steps > 1 and any(self.lag(t, x) for node, (_, t) in self.home.items() for x in node.args)

    @property
    def is_always_cut(self) -> bool:
        """Whether all that an iteration reads of the earlier ones passes through ``stop_gradient``."""
        return all(is_cut(node) for node, (_, t) in self.home.items() for x in node.args if self.lag(t, x))

    @property
    def is_over_layers(self) -> bool:
        """Whether each iteration brings weights of its own, and no weight serves several."""
        readers: dict[Node, set[int]] = defaultdict(set)
        for column in self.operations:
            is_own = self._is_own(self.program.places[column.last].turns[-1].loop)
            if is_own and column.last.op is ops.EINSUM and len(column.nodes) > 1:
                for args in zip(*[node.args for node in column.nodes.values()]):
                    if args[0].op is CONSTANT and len(set(map(self.identity, args))) == 1:
                        return False  # a weight that is not differentiated
        brings_weights = False
        for node, (_, t) in self.home.items():
            for arg in node.args:
                if arg not in self.home and arg.op is not CONSTANT:
                    readers[arg].add(t)
                    brings_weights |= t > 0 and node.op not in (ops.ADD, ops.SUBTRACT)  # or else it is data
        return brings_weights and all(len(ts) == 1 for ts in readers.values())

    def find_states(self) -> None:
        """Fill in ``operands`` and ``states``. Raises ``Irregular`` if one step cannot do for all."""
        if len(self.operations) > MOST_VARIETY * self.longest + _SPARE_OPERATIONS:
            raise Irregular
        pending: deque[tuple[Column, Iterable[int]]] = deque()
        for column in self.operations:
            self.operands[column] = [
                Column({t: node.args[i] for t, node in column.nodes.items()})
                for i in range(len(column.last.args))
            ]
            pending += [(operand, operand.nodes) for operand in self.operands[column]]
        while pending:
            if more := self._carry(*pending.popleft()):
                pending.append(more)
        makers = [{self.home[x][0] for x in state.nodes.values() if x in self.home} for state in self.states]
        copies = Counter(maker for held in makers for maker in held)
        if max(copies.values(), default=0) > max(3, self.steps // 2):  # each step reads all the earlier ones
            raise Irregular
        for state in self.states:
            self._fill(state)

    def _carry(self, column: Column, times: Iterable[int]) -> tuple[Column, list[int]] | None:
        """Have a state bring the nodes that ``column`` needs from earlier iterations, at these ``times``.

        Returns that state, with the times at which it now has a further node, which it may need brought too.
        """
        needed = {t - 1: column.nodes[t] for t in times if self.lag(t, column.nodes[t])}
        if not needed:
            return None
        state = self._state_for(needed)
        first = min(needed)
        like = needed[first]
        maker, made_at = self.home[like]
        # The first steps read what the loop began with, and then any states that plain NumPy could compute.
        for t in range(first + 1 if made_at == min(maker.nodes) else first + 1 - made_at):
            node = column.nodes.get(t)
            if node is None or node in self.home or (node.shape, node.dtype) != (like.shape, like.dtype):
                continue
            if self.identity(state.nodes.get(t - 1, node)) == self.identity(node):
                needed[t - 1] = node
        added = [t for t in needed if t not in state.nodes and t >= 0]
        for t, node in needed.items():
            state.nodes.setdefault(t, node)
            column.carried[t + 1] = state
        return state, added

    def _state_for(self, needed: dict[int, Node]) -> Column:
        """A state that holds these nodes or their like, and has room for them all; or else a new one."""
        if len({(node.shape, node.dtype) for node in needed.values()}) > 1:
            raise Irregular
        makers = {self.home[node][0] for node in needed.values()}
        for state in self.states:
            has_room = all(state.nodes.get(t, node) is node for t, node in needed.items())
            if has_room and any(x in self.home and self.home[x][0] in makers for x in state.nodes.values()):
                return state
        if len(self.states) > self.longest + MOST_DELAYS:
            raise Irregular
        self.states.append(Column())
        return self.states[-1]

    def _fill(self, state: Column) -> None:
        """Give a state its value after the iterations from which nothing reads it, such as the last."""
        made = [node for t, node in state.nodes.items() if self.lag(t, node) == 0]
        makers = [column for column, _ in Counter(self.home[x][0] for x in reversed(made)).most_common()]
        for t in range(self.steps):
            if t in state.nodes:
                continue
            if maker := next((column for column in makers if t in column.nodes), None):
                state.nodes[t] = maker.nodes[t]
            else:  # it stays as it is, or if it only delays another state it goes on doing so
                state.carried[t] = state if makers else state.carried[max(state.carried)]


def without_empty_ends(iterations: list[list[Node]]) -> list[list[Node]]:
    """The iterations from the first to the last that does anything. Those between keep their numbers."""
    busy = [t for t, nodes in enumerate(iterations) if nodes]
    return iterations[busy[0] : busy[-1] + 1] if busy else []


def _comparable(param: object) -> Hashable:
    """A parameter of an operation, in a form that is equal for calls that do the same."""
    if isinstance(param, Loop):
        return param.step, param.reverse, len(param.consts), len(param.carries)
    return getattr(param, "signature", param)
