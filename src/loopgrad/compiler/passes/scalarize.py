"""Splits tiny arrays of a step into scalars, so that a state made by ``np.stack`` stays in registers.

``np.stack`` of scalars writes them to memory one by one, and the vector that is read back waits for those
writes. Where a step keeps stacking and unstacking, separate scalars are several times faster::

    k = stack([a, b])                   y0 = x0 + dt * a
    y = x + dt * k             ->       y1 = x1 + dt * b
    c = y[0] * y[1]                     c = y0 * y1

Tiny arrays that flow into each other form a *group*, which is split as a whole or not at all. A carry or an
output that is split becomes several inputs or outputs of the program. ``lower_step.py`` points those into
the one operand that the caller sees.
"""

import math
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.codegen.elementwise import EMITTERS, cost_of_op
from loopgrad.compiler.passes.step_program import Scope, StepProgram
from loopgrad.graph import numerics, ops
from loopgrad.graph.core import CONSTANT, Graph, Node, constant, make_node, placeholder
from loopgrad.graph.rows import reachable

MOST_ENTRIES = 8
STACK_COST = 60  # instructions' worth of time that a trip through memory takes from a recurrence
_VIEWS = (ops.RESHAPE, ops.TRANSPOSE, ops.BROADCAST, ops.SLICE)


class Scalarized(NamedTuple):
    """A program, with the nodes that stand for each input and output of the one that it came from."""

    program: StepProgram
    inputs: list[list[Node]]
    outputs: list[list[Node]]
    """One node for an array that stays whole, and otherwise one for each entry, in C order."""


def scalarize(program: StepProgram) -> Scalarized:
    """Split those groups of a simplified step for which that saves time."""
    graph = program.graph
    old_states = [x for x, scope in zip(graph.inputs, program.inputs) if scope is Scope.STATE]
    new_states = [y for y, scope in zip(graph.outputs, program.outputs) if scope is Scope.STATE]
    chosen = _nodes_to_split(graph, dict(zip(old_states, new_states)))
    if not chosen:
        return Scalarized(program, [[x] for x in graph.inputs], [[y] for y in graph.outputs])

    splitter = _Splitter(graph, chosen)
    inputs = [list(splitter.entries(x).flat) if x in chosen else [x] for x in graph.inputs]
    outputs, states = [], iter(old_states)
    for y, scope in zip(graph.outputs, program.outputs):
        is_split = (next(states) if scope is Scope.STATE else y) in chosen
        outputs.append(list(splitter.entries(y).flat) if is_split else [splitter.whole(y)])
    flat = replace(
        program,
        graph=Graph([x for parts in inputs for x in parts], [y for parts in outputs for y in parts]),
        inputs=tuple(scope for parts, scope in zip(inputs, program.inputs) for _ in parts),
        outputs=tuple(scope for parts, scope in zip(outputs, program.outputs) for _ in parts),
    )
    return Scalarized(flat, inputs, outputs)


def _size(node: Node) -> int:
    return math.prod(node.shape)


def _can_split(node: Node) -> bool:
    """Whether each entry of the node can be computed from a few entries of its arguments."""
    if not all(0 < _size(x) <= MOST_ENTRIES for x in (node, *node.args)):
        return False
    return node.op in EMITTERS or node.op in (*_VIEWS, ops.PLACE, ops.SUM)


def _is_stack(node: Node) -> bool:
    """Whether the node builds an array from single numbers, as ``np.stack`` of scalars does."""
    return node.op is ops.PLACE and all(_size(piece) == 1 for piece in node.args)


def _nodes_to_split(graph: Graph, states: dict[Node, Node]) -> set[Node]:
    """Find the groups in which the stacks that go away outweigh the further instructions and new stacks."""
    arrays = [node for node in graph.nodes if _size(node) > 1 and _can_split(node)]
    arrays += [state for state in states if 1 < _size(state) <= MOST_ENTRIES]
    neighbours: dict[Node, list[Node]] = {node: [] for node in arrays}
    for node in arrays:
        for source in (states[node],) if node in states else node.args:
            if source in neighbours:
                neighbours[node].append(source)
                neighbours[source].append(node)
    needed_whole = {arg for node in graph.nodes if not _can_split(node) for arg in node.args}

    chosen: set[Node] = set()
    seen: set[Node] = set()
    for stack in filter(_is_stack, arrays):
        if stack in seen:
            continue
        group = reachable([stack], neighbours)
        seen |= group
        stacks_saved = sum(map(_is_stack, group)) - len(group & needed_whole)
        added = sum((_size(node) - 1) * cost_of_op(node.op) for node in group if node.op in EMITTERS)
        if stacks_saved * STACK_COST > added:
            chosen |= group
    return chosen


class _Splitter:
    """Rebuilds a graph with the ``chosen`` nodes as NumPy arrays of dtype ``object``, of scalar nodes."""

    def __init__(self, graph: Graph, chosen: set[Node]) -> None:
        self._entries: dict[Node, np.ndarray] = {}
        self._whole: dict[Node, Node] = {}
        self._gaps: set[Node] = set()  # the zeros between the pieces of a `place`
        for x in graph.inputs:
            if x in chosen:
                self._entries[x] = _array([placeholder((), x.dtype) for _ in range(_size(x))], x)
            else:
                self._whole[x] = x
        for node in graph.nodes:
            if node in chosen or (_size(node) == 1 and _can_split(node) and chosen.intersection(node.args)):
                self._entries[node] = self._split(node)
            elif node.op is CONSTANT:
                self._whole[node] = node
            else:
                self._whole[node] = make_node(node.op, *map(self.whole, node.args), **node.params)

    def entries(self, node: Node) -> np.ndarray:
        """The scalars of a node. Those of one that stays whole are sliced from it."""
        if node not in self._entries and not node.shape:
            self._entries[node] = _array([self._whole[node]], node)
        elif node not in self._entries:
            slices = [make_node(ops.SLICE, self._whole[node], index=index) for index in _unit_slices(node)]
            self._entries[node] = _array([make_node(ops.RESHAPE, x, shape=()) for x in slices], node)
        return self._entries[node]

    def whole(self, node: Node) -> Node:
        """A node as one array. One that was split is stacked again."""
        if node not in self._whole:
            pieces = [
                make_node(ops.RESHAPE, x, shape=(1,) * len(node.shape)) for x in self._entries[node].flat
            ]
            if len(pieces) == 1:
                self._whole[node] = pieces[0]
            else:
                self._whole[node] = make_node(
                    ops.PLACE, *pieces, shape=node.shape, indices=_unit_slices(node)
                )
        return self._whole[node]

    def _split(self, node: Node) -> np.ndarray:
        """Compute a node entry by entry, as an object array with a scalar node for each entry."""
        op, args = node.op, [self.entries(arg) for arg in node.args]
        if op in _VIEWS:  # the operation itself says where each entry goes
            places = op.run(np.arange(args[0].size).reshape(args[0].shape), **node.params)
            return _array([args[0].flat[i] for i in np.ravel(places)], node)
        if op is ops.PLACE:
            gap = constant(np.zeros((), node.dtype))
            self._gaps.add(gap)
            entries, places = [gap] * _size(node), np.arange(_size(node)).reshape(node.shape)
            for piece, index in zip(args, node.params["indices"]):
                for i, entry in zip(ops.SLICE(places, index=index).flat, piece.flat):
                    entries[i] = self._add(entries[i], entry)
            return _array(entries, node)
        if op is ops.SUM:
            axes = node.params["axes"]
            terms = np.moveaxis(args[0], axes, range(len(axes))).reshape(-1, _size(node))
            return _array([reduce(self._add, column) for column in terms.T], node)
        operands = zip(*[np.broadcast_to(arg, node.shape).flat for arg in args])
        return _array(
            [self._add(*x) if op is ops.ADD else make_node(op, *x, **node.params) for x in operands], node
        )

    def _add(self, a: Node, b: Node) -> Node:
        """The node for ``a + b``. A zero that only fills a gap of a ``place`` costs no addition."""
        if a in self._gaps or b in self._gaps:
            return b if a in self._gaps else a
        return make_node(ops.ADD, a, b)


def _array(entries: list[Node], like: Node) -> np.ndarray:
    return np.array(entries, object).reshape(like.shape)


def _unit_slices(node: Node) -> tuple[numerics.Index, ...]:
    """The slice of each entry, in C order."""
    return tuple(tuple(range(i, i + 1) for i in place) for place in np.ndindex(node.shape))
