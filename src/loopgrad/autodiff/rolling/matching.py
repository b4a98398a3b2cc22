"""Makes one step from the iterations of a repeat, or says where they differ.

A **column** is one node for each iteration, such as the first operand of the third operation. A **family**
is the column of one operation of the repeat. Each column becomes one value of the step:

    the same node, or equal work on such nodes            a const, computed once outside the loop
    a family                                              a node of the step
    a family some iterations earlier, after first values  a carry for each iteration of the lag
    arrays from before the loop, such as slices           an x
    slices of a changing array at changing places         a look-up in the step, at ids that are an x

Every entry of a column is compared, and any other column raises ``Mismatch``. So unrolling the step gives
back the operations that it was made from, on the same operands.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loopgrad.autodiff.hoisting import has_custom_rule
from loopgrad.autodiff.rolling.building import VIEWS, Builder
from loopgrad.autodiff.rolling.indexed import Indexed
from loopgrad.autodiff.rolling.repeats import Repeat, find_repeats, numbered
from loopgrad.autodiff.rolling.stacking import is_table, moving_part
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Node, constant, placeholder

MOST_LAG = 64  # iterations; each takes a carry
_MOST_VIEWS = 32  # of one another, beyond which a column is taken as it is
_FEW_WEIGHTS, _LEAST_WEIGHT = 8, 64  # so few distinct arrays of so many entries are weights, and not data

Column = tuple[Node, ...]


class Mismatch(Exception):
    """The iterations differ. ``kinds`` has an item for each, which is equal for those that agree."""

    def __init__(self, kinds: Sequence[Hashable]) -> None:
        self.kinds = kinds


class Fixed(NamedTuple):
    """A value that is the same in every iteration: a node outside the loop."""

    node: Node


class Series(NamedTuple):
    """A value that comes from outside the loop: a node there for each iteration."""

    nodes: Column


Operand = Node | Fixed | Series


@dataclass
class Carry:
    """A state: the step's input, its first value outside the loop, and the step's node that replaces it."""

    input: Node
    init: Node
    output: Node | None = None


class Step:
    """The step of a repeat, with its inputs.

    Args:
        trace: The graph that is being rolled.
        repeat: The places of the iterations among its operations. It holds whole periods only.
        outer: Makes the nodes outside the loop.
        new: The copy of each node of ``trace`` that comes before the loop.

    Attributes:
        values: What each family that belongs in the loop has become, by its place in the period.
        consts: The step's input for each node outside the loop, as pairs.
        carries: The states.
        xs: The step's input for each column of nodes outside the loop.

    Raises:
        Mismatch: If no one step serves all the iterations.
    """

    def __init__(self, trace: Indexed, repeat: Repeat, outer: Builder, new: dict[Node, Node]) -> None:
        self.trace, self.repeat, self.outer, self.new = trace, repeat, outer, new
        self.builder = Builder()
        self.values: dict[int, Operand] = {}
        self.consts: list[tuple[Node, Node]] = []
        self.carries: list[Carry] = []
        self.xs: dict[Column, Node] = {}
        self._widening = Builder()
        self._known: dict[Column, Operand] = {}
        self._const_for: dict[Node, Node] = {}
        self._carry_for: dict[Column, Carry] = {}
        self._unfinished: list[tuple[Carry, Column]] = []

        for place in self._needed_places():
            self.values[place] = self._add_family(self.family(place))
        while self._unfinished:
            carry, column = self._unfinished.pop()
            output = self._as_node(self._operand(column))
            if carry.output not in (None, output):
                raise self._mismatch(column)
            carry.output = output

    def family(self, place: int) -> Column:
        start, stop, period = self.repeat
        return tuple(self.trace.operations[start + place : stop : period])

    def _needed_places(self) -> list[int]:
        """The families that belong in the loop. One that is used in a single iteration can run after it."""
        start, stop, period = self.repeat
        live = self.trace.is_live[start:stop].reshape(-1, period)
        needed = set((live.sum(axis=0) > 1).nonzero()[0].tolist())
        pending = list(needed)
        while pending:
            for arg in self.trace.operations[stop - period + pending.pop()].args:
                position = self.trace.position[arg]
                if position >= start and (place := (position - start) % period) not in needed:
                    needed.add(place)
                    pending.append(place)
        return sorted(needed)

    def _add_family(self, family: Column) -> Operand:
        first = family[0]
        columns = zip(*[node.args for node in family])
        args = [self._operand(self._widened(x) if first.op.elementwise else x) for x in columns]
        is_custom = has_custom_rule(first.op, first.params)
        self._check_idle(family)
        fixed = [arg.node for arg in args if isinstance(arg, Fixed)]
        value: Operand
        if len(fixed) == len(args) and not is_custom:
            value = Fixed(self.outer.copy(first, tuple(fixed)))
        else:
            value = self.builder.copy(first, tuple(map(self._as_node, args)))
        self._known[family] = value
        return value

    def _check_idle(self, column: Column) -> None:
        """Refuse a column of which only some nodes are idle, since a scan would give all a cotangent."""
        for idle in self.trace.idle:
            if not (idle.isdisjoint(column) or idle.issuperset(column)):
                raise Mismatch([node in idle for node in column])

    def _widened(self, column: Column) -> Column:
        """An elementwise operand's column, with its first entry broadcast, as the 0 of a sum must be."""
        first, shape = column[0], column[-1].shape
        if first.shape == shape or np.broadcast_shapes(first.shape, shape) != shape:
            return column
        wide = self._widening.view(ops.BROADCAST, first, {"shape": shape})
        self.trace.position[wide] = self.trace.position[first]
        for idle in self.trace.idle:
            if first in idle:
                idle.add(wide)
        return (wide, *column[1:])

    def _as_node(self, value: Operand) -> Node:
        """The step's node for a value, which is an input if it comes from outside."""
        if isinstance(value, Node):
            return value
        if isinstance(value, Series):
            nodes = value.nodes + value.nodes[-1:] * (self.repeat.steps - len(value.nodes))
            if nodes not in self.xs:
                self.xs[nodes] = placeholder(nodes[0].shape, nodes[0].dtype)
            return self.xs[nodes]
        # Equal numbers stay apart, so that a coincidence, as of 1 / T with a rate, makes no other step.
        if value.node not in self._const_for or (value.node.op is CONSTANT and not value.node.shape):
            self._const_for[value.node] = placeholder(value.node.shape, value.node.dtype)
            self.consts.append((self._const_for[value.node], value.node))
        return self._const_for[value.node]

    def _outside(self, node: Node) -> Node | None:
        """The copy of a node from before the loop. None for unused work that has been dropped."""
        views = []
        while node not in self.new and node.op in VIEWS:  # a view is listed only where it is first read
            views.append(node)
            node = node.args[0]
        if (copy := self.new.get(node)) is not None:
            for view in reversed(views):
                copy = self.new[view] = self.outer.copy(view, (copy,))
        return copy

    def _operand(self, column: Column, depth: int = 0) -> Operand:
        """What a column becomes. That of a carry's next value lacks its last entries, which nothing reads."""
        if (known := self._known.get(column)) is None:
            known = self._known[column] = self._classified(column, depth)
        return known

    def _classified(self, column: Column, depth: int) -> Operand:
        start, _, period = self.repeat
        positions = [self.trace.position[node] for node in column]
        is_outside = max(positions) < start
        if is_outside and len(set(column)) == 1:
            return self._from_outside(column)
        is_current = start <= positions[0] < start + period
        if depth < _MOST_VIEWS and _are_like_views(column) and (is_current or column[0].op is not ITEM):
            return self._view(column, self._operand(tuple([node.args[0] for node in column]), depth + 1))
        if is_outside:
            return self._from_outside(column)
        if is_current:
            place = positions[0] - start
            if place in self.values and column == self.family(place)[: len(column)]:
                return self.values[place]
            raise self._mismatch(column)
        lag = next(t for t, position in enumerate(positions) if position >= start)
        if lag > min(MOST_LAG, self.repeat.steps // 2) or positions[lag] >= start + period:
            raise self._mismatch(column)
        if positions[lag:] != list(range(positions[lag], positions[-1] + 1, period)):
            raise self._mismatch(column)
        return self._carried(column, lag)

    def _carried(self, column: Column, lag: int) -> Node:
        """The input of a carry, which starts as the first node of the column and is replaced by the rest."""
        init = self._outside(column[0])
        if init is None or init.dtype is None or len({(node.shape, node.dtype) for node in column}) > 1:
            raise self._mismatch(column)
        if any(column[0] in idle for idle in self.trace.idle):
            self._check_idle(column)
        key = column[: lag + 1]
        if key not in self._carry_for:
            self._carry_for[key] = Carry(placeholder(init.shape, init.dtype), init)
            self.carries.append(self._carry_for[key])
        self._unfinished.append((self._carry_for[key], column[1:]))
        return self._carry_for[key].input

    def _view(self, column: Column, source: Operand) -> Operand:
        """A column of views that differ at most in where they slice, given what they are views of."""
        first = column[0]
        is_moving = any(node.params != first.params for node in column)
        if isinstance(source, Fixed):
            if not is_moving:
                return Fixed(self.outer.copy(first, (source.node,)))
            return _series(tuple([self.outer.copy(node, (source.node,)) for node in column]))
        if isinstance(source, Series) and first.op is ops.RESHAPE and first.args[0].op is ops.SLICE:
            # This is x[t]. With no axis of size 1 in front, the step's input has its rows first.
            return Series(tuple([self.outer.copy(node, (x,)) for node, x in zip(column, source.nodes)]))
        if not is_moving:
            return self.builder.copy(first, (self._as_node(source),))
        indices = [node.params["index"] for node in column]
        x, axes, ids = moving_part(self.builder, self._as_node(source), indices)
        return self.builder.look_up(x, axes, self._as_node(Series(tuple(map(constant, ids)))))

    def _from_outside(self, column: Column) -> Fixed | Series:
        """A column of nodes from before the loop."""
        copies = list(map(self._outside, column))
        nodes = tuple(filter(None, copies))
        if len(nodes) < len(copies):
            raise Mismatch([copy is None for copy in copies])
        distinct = set(nodes)
        if len(distinct) == 1:
            return Fixed(nodes[0])
        if nodes[0].dtype is None or len({(node.shape, node.dtype) for node in distinct}) > 1:
            raise Mismatch([(node.shape, node.dtype) for node in nodes])
        return _series(nodes)

    def _mismatch(self, column: Column) -> Mismatch:
        """Tell a column's entries apart by the operation that they come from, and by how long ago."""
        start, _, period = self.repeat
        kinds: list[Hashable] = []
        for t, node in enumerate(column):
            position = self.trace.position[node] - start
            if position < 0:
                kinds.append(node.shape)
            else:
                kinds.append((position - t * period, node.op, node.shape, node.params.get("axes")))
        # The column of a carry's next value starts in a later iteration.
        return Mismatch(kinds[:1] * (self.repeat.steps - len(kinds)) + kinds)


def _series(nodes: Column) -> Series:
    """Nodes from outside the loop as an x, unless they are weights that take turns, which that would copy.

    Those of two layers are better told apart by a longer period, and those of an encoder and a decoder by two
    loops. Weights that are chosen in no such order are an x all the same.
    """
    distinct = set(nodes)
    if len(distinct) == len(nodes):
        return Series(nodes)
    if is_table(distinct) and (len(distinct) > _FEW_WEIGHTS or math.prod(nodes[0].shape) < _LEAST_WEIGHT):
        return Series(nodes)
    kinds = numbered(nodes)
    cycles = find_repeats(kinds, _FEW_WEIGHTS if is_table(distinct) else 2)
    are_turns = any(cycle.period > 1 and 2 * cycle.length > len(nodes) for cycle in cycles)
    if are_turns or np.count_nonzero(np.diff(kinds)) <= max(2, len(nodes) // _FEW_WEIGHTS):
        raise Mismatch(nodes)
    return Series(nodes)


def _are_like_views(column: Column) -> bool:
    """Whether the nodes are the same view of arrays of one shape, or slices of one shape."""
    first = column[0]
    if first.op not in VIEWS:
        return False
    op, shape, source, is_slice = first.op, first.shape, first.args[0].shape, first.op is ops.SLICE
    return all(
        x.op is op
        and x.shape == shape
        and x.args[0].shape == source
        and (is_slice or x.params == first.params)
        for x in column
    )
