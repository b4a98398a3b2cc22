"""``roll``, which copies a graph from its start to its end and puts a scan in the place of each repeat.

Inner loops are rolled first, and a further sweep then finds the loops round them. A short loop inside
one of more steps stays unrolled in that one's step, as a short ``scan`` in a step does.
"""

import gc
from collections.abc import Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from loopgrad.autodiff.rolling.assembling import assemble
from loopgrad.autodiff.rolling.buffers import without_buffers
from loopgrad.autodiff.rolling.building import Builder
from loopgrad.autodiff.rolling.distributing import distributed
from loopgrad.autodiff.rolling.indexed import Indexed, in_running_order
from loopgrad.autodiff.rolling.matching import Mismatch, Step
from loopgrad.autodiff.rolling.repeats import Repeat, find_repeats, numbered, without_overlap
from loopgrad.autodiff.rolling.stacking import joined, part_count
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.graph import ops
from loopgrad.graph.check import after_rewrite
from loopgrad.graph.core import CONSTANT, INPUT, Graph, Node
from loopgrad.graph.loop import Loop
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import Tracer

LEAST_STEPS = 8
MOST_UNROLLED = 500  # operations that a scan inside a step may add to it; at 1,000 a loop is faster
_MOST_SWEEPS = 4  # and so the deepest nest of loops
_MOST_ATTEMPTS = 10  # on any one iteration, which keeps the time linear
_MANY_PARTS = 32  # of a concatenation, from which it is worth joining at once even where no loop is rolled


class RolledLoop(NamedTuple):
    """A scan that was made from a Python loop."""

    loop: Loop
    steps: int


class Rolled(NamedTuple):
    """A graph with its repeats rolled, and the outermost of the new scans."""

    graph: Graph
    loops: list[RolledLoop]


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause Python's collector of cycles, which would search the whole trace again and again in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@without_collection()
def roll(
    graph: Graph,
    order: Sequence[Node] | None = None,
    least_steps: int = LEAST_STEPS,
    least_operations: int = 0,
    aux: int = 0,
) -> Rolled:
    """Turn the stretches of a graph that repeat, as a Python loop leaves them, into scans.

    Args:
        graph: The graph, which is not changed. An operation that must run for the error that it may raise has
            to be among its outputs.
        order: Its nodes in the order in which they were recorded, with those that it does not use. Without
            this, fewer loops may be found.
        least_steps: The fewest iterations that are made a scan, from 2 up.
        least_operations: The fewest operations, over all its iterations, that an innermost loop must have.
        aux: How many of the outputs, from the end, a backward pass may leave without a cotangent.

    Returns:
        A graph with the same input nodes and equal outputs, which is ``graph`` itself if nothing repeats.
    """
    nodes = _computable(graph, order or ())
    if len(nodes) < least_steps:
        return Rolled(graph, [])
    builder = Builder()
    outputs = without_buffers(builder, nodes, graph.outputs)
    stacks: dict[int, Node] = {}  # by the identity of their parameters, which the copies of a node share
    has_changed = False
    for _ in range(_MOST_SWEEPS):
        sweep = _Sweep(Indexed(builder.order, outputs, aux), Builder(), least_steps, least_operations)
        if not sweep.run():
            break
        has_changed, least_operations = True, 0
        builder, outputs = sweep.builder, [sweep.new[y] for y in outputs]
        stacks.update((id(node.params), node) for node in sweep.stacks if node.op is ops.CONCATENATE)
    if not has_changed:
        return Rolled(graph, [])
    rolled = after_rewrite(distributed(Graph(graph.inputs, outputs), lambda node: id(node.params) in stacks))
    given = {id(node.params) for node in nodes if node.op is SCAN}
    scans = [node.params for node in rolled.nodes if node.op is SCAN and id(node.params) not in given]
    return Rolled(rolled, [RolledLoop(params["loop"], params["steps"]) for params in scans])


def roll_trace(trace: Trace, inputs: list[Node], outputs: list[Node], least_operations: int = 0) -> Graph:
    """Roll a trace whose closed-over values are inputs, and add the new constants to ``trace.captured``.

    Rolling must compare those values, so for a while their nodes are made constants. Only those that are
    themselves traced are among the inputs of the result.
    """
    inputs = list(inputs)
    for node, value in trace.captured.items():
        if type(value) is Tracer:
            inputs.append(node)
        else:
            node.op, node.value = CONSTANT, value
    graph = roll(Graph(inputs, outputs), trace.nodes, least_operations=least_operations).graph
    trace.captured.update({node: node.value for node in graph.nodes if node.op is CONSTANT})
    for node in trace.captured:
        node.op, node.value = INPUT, None
    return graph


def _computable(graph: Graph, order: Sequence[Node]) -> list[Node]:
    """The nodes in running order, without any that read an input which the graph lacks."""
    if any(x.args for x in graph.inputs):
        raise ValueError("a graph that is cut out of a larger one cannot be rolled; copy it first")
    known, nodes = set(graph.inputs), []
    for node in in_running_order([*order, *graph.outputs]):
        if known.issuperset(node.args) if node.args else node.op is CONSTANT:
            known.add(node)
            nodes.append(node)
    return nodes


def _innermost(repeats: list[Repeat], size: int) -> list[Repeat]:
    """Which of the repeats, given by rising period, to roll in this sweep.

    They come back by falling period. Where two loops meet, an iteration of one may look like the start of an
    iteration of the other, and the longer match is the likelier.
    """
    steps_round = np.zeros(size, np.int64)
    not_unrolled = []
    for repeat in reversed(repeats):
        span = steps_round[repeat.start : repeat.stop]
        if repeat.length > MOST_UNROLLED or span.min() < repeat.steps:
            not_unrolled.append(repeat)
            np.maximum(span, repeat.steps, out=span)
    is_taken = np.zeros(size, bool)
    innermost = []
    for repeat in reversed(not_unrolled):
        middle = repeat.start + repeat.steps // 2 * repeat.period
        if not is_taken[middle : middle + repeat.period].any():
            innermost.append(repeat)
            is_taken[repeat.start : repeat.stop] = True
    return innermost[::-1]


class _Sweep:
    """One pass over a graph.

    Attributes:
        new: The copy of each node. Unused work on values that a loop does not keep has none.
        stacks: The concatenations that now have far fewer parts.
    """

    def __init__(self, trace: Indexed, builder: Builder, least_steps: int, least_operations: int) -> None:
        self.trace, self.builder = trace, builder
        self.least_steps, self.least_operations = least_steps, least_operations
        self._many_parts = max(_MANY_PARTS, least_operations)
        self.new = {node: node for node in trace.nodes if not node.args}
        self.stacks: list[Node] = []
        self._has_rolled = False
        self._done = 0  # how many of the nodes have been copied

    def run(self) -> bool:
        """Copy the graph, unless there is nothing to gain. Says whether the copy is better."""
        trace = self.trace
        self._roll_between(0, len(trace.operations), len(trace.operations), 0)
        if self._has_rolled or any(len(node.args) >= self._many_parts for node in trace.operations):
            self._copy_until(len(trace.operations))
        return self._has_rolled or bool(self.stacks)

    def _roll_between(self, start: int, stop: int, most_period: int, attempts: int) -> None:
        """Roll the repeats among the operations from ``start`` to ``stop``."""
        if not most_period or stop - start < self.least_steps or attempts >= _MOST_ATTEMPTS:
            return
        repeats = find_repeats(self.trace.tokens[start:stop], self.least_steps)
        repeats = _innermost([repeat for repeat in repeats if repeat.period <= most_period], stop - start)

        def trim(repeat: Repeat) -> Repeat:
            return self._aligned(repeat.shifted(start)).shifted(-start)

        for repeat in without_overlap(repeats, stop - start, self.least_steps, trim):
            self._roll(repeat.shifted(start), attempts)

    def _roll(self, repeat: Repeat, attempts: int) -> None:
        """Roll whole periods into one scan, or else as much of them as can be."""
        start, stop, period = repeat
        used = np.flatnonzero(self.trace.is_live[start:stop].reshape(-1, period).any(axis=1))
        if attempts >= _MOST_ATTEMPTS or not used.size:
            return
        start, stop = start + int(used[0]) * period, start + int(used[-1] + 1) * period
        repeat = Repeat(start, stop, period)
        if repeat.steps >= self.least_steps and repeat.length >= self.least_operations:
            self._copy_until(start)
            made = len(self.builder.order)
            try:
                step = Step(self.trace, repeat, self.builder, self.new)
            except Mismatch as mismatch:
                del self.builder.order[made:]
                if parts := self._alike_parts(repeat, mismatch.kinds):
                    for part in parts:
                        self._roll(part, attempts + 1)
                    return
            else:
                if assemble(step, self.least_steps):
                    self._has_rolled = True
                    self._copy_until(stop, {node for place in step.values for node in step.family(place)})
                    return
                del self.builder.order[made:]
        self._roll_between(start, stop, period // self.least_steps, attempts + 1)

    def _alike_parts(self, repeat: Repeat, kinds: Sequence[Hashable]) -> list[Repeat]:
        """What to try next where iterations are of several kinds: a longer period, or shorter stretches."""
        start, _, period = repeat
        numbers = numbered(kinds)
        changes = (np.flatnonzero(np.diff(numbers)) + 1).tolist()
        if not changes:
            return []
        for cycle in find_repeats(numbers, 2):
            longer = cycle.period * period
            steps = repeat.length // longer
            is_short = longer <= MOST_UNROLLED or len(changes) * self.least_steps > len(kinds)
            if cycle.period > 1 and 2 * cycle.length > len(kinds) and steps >= self.least_steps and is_short:
                return [Repeat(start, start + steps * longer, longer)]
        # A single odd iteration may only take its state from elsewhere, and can then begin the next stretch.
        cuts = [0]
        for t in changes:
            if t != cuts[-1] + 1 or len(changes) == 1:
                cuts.append(t)
        edges = [start + t * period for t in [*cuts, repeat.steps]]
        return [Repeat(first, last, period) for first, last in pairwise(edges)]

    def _aligned(self, repeat: Repeat) -> Repeat:
        """The whole periods of a repeat, cut where the fewest values pass from one iteration to the next.

        The code before and after a loop may look like a part of its body, so a repeat can begin anywhere.
        """
        start, stop, period = repeat
        operations, position = self.trace.operations, self.trace.position
        spare = repeat.length % period
        if not spare:
            return repeat
        # The cost of each cut, as the steps of a running sum: every value that is read across it counts.
        middle = start + (repeat.steps - 1) // 2 * period
        last_read: dict[int, int] = {}
        for i in range(middle, min(middle + 2 * period, stop)):
            last_read.update((position[arg], i) for arg in operations[i].args if position[arg] >= start)
        changes = [0] * (3 * period)
        for made, read in last_read.items():
            if middle <= made < middle + period:
                changes[made + 1 - middle] += 1
                changes[read + 1 - middle] -= 1
        costs = np.cumsum(changes).reshape(3, period).sum(axis=0)[: spare + 1]
        if repeat.steps >= 3:  # what reads other weights than the iterations do is no part of them
            for i in range(spare):
                if self._reads_other_weights(start + i, period):
                    costs[: i + 1] += period
                if self._reads_other_weights(stop - 1 - i, -period):
                    costs[spare - i :] += period
        start += spare - int(np.argmin(costs[::-1]))
        return Repeat(start, start + repeat.steps * period, period)

    def _reads_other_weights(self, position: int, stride: int) -> bool:
        """Whether an operation lacks an operand that is the same in those one and two strides away."""
        own, second, third = (self.trace.operations[position + i * stride].args for i in range(3))
        return any(b is c and a is not b for a, b, c in zip(own, second, third))

    def _copy_until(self, position: int, replaced: Container[Node] = ()) -> None:
        """Copy the nodes up to the operation at ``position``, except those that a loop has ``replaced``."""
        new, live, stop = self.new, self.trace.live, self.trace.place(position)
        for node in self.trace.nodes[self._done : stop]:
            if node in new or node in replaced:
                continue
            try:
                args = tuple([new[arg] for arg in node.args])
            except KeyError:
                continue
            if node.op is ops.CONCATENATE and len(args) >= self.least_steps and node in live:
                new[node] = self._joined(node, args)
            else:
                new[node] = self.builder.copy(node, args)
        self._done = max(self._done, stop)

    def _joined(self, node: Node, parts: tuple[Node, ...]) -> Node:
        """A concatenation, with the parts that are slices of one array taken at once."""
        whole = joined(self.builder, parts, node.params["axis"])
        is_simpler = 2 * part_count(whole, len(parts)) <= len(parts)
        if is_simpler and (self._has_rolled or len(parts) >= self._many_parts):
            self.stacks.append(whole)
        return whole
