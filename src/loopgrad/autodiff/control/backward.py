"""The reverse-mode derivative of a loop that stops. ``scan_op.py`` calls ``linearize_stopping``.

The number of steps is known only when the program runs, so residuals cannot be stacked for all of them, as a
scan's are. The forward pass just counts its steps. The backward pass cuts those into **pieces**, and is
itself two loops that stop:

    for each piece but the last:        save its first state (a checkpoint), and run it
    for each piece, from the last:      pull the cotangents back through it, from its checkpoint

A piece of a few steps is a plain scan, with its usual derivative. A longer one is cut in the same way again,
so that no stack has more than ``MOST_CHECKPOINTS`` entries. Time follows the steps that were taken, and
memory hardly grows with the cap. All of it is written in traced operations, and so has derivatives too.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from loopgrad.autodiff.control.stopping import Iteration, run_stopping, stopping_loop
from loopgrad.autodiff.derive import Derivative, Feed, Source, derivative
from loopgrad.autodiff.liveness import NONE, LoopMasks, LoopPullback, Mask, nonzero
from loopgrad.autodiff.tape import Cotangents
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Op, Value, placeholder
from loopgrad.graph.loop import Loop, LoopBuilder, Name, Role
from loopgrad.graph.numpy_api.operands import broadcast, cast
from loopgrad.graph.trace import to_graph

MOST_CHECKPOINTS = 256  # in one stack; a power of two

Flow = dict[Feed, Value]
"""What passes from piece to piece: the cotangent of each carry, the sum so far for each const, and their
liveness masks, at full size."""


def linearize_stopping(
    scan: Op, wanted: Sequence[bool], operands: Sequence[Value], loop: Loop, steps: int, memory: int
) -> tuple[list[Value], LoopPullback]:
    """Run a loop that stops, and give its results with the pullback to the operands that are ``wanted``."""
    if linearize_stopping not in loop.memo:
        loop.memo[linearize_stopping] = replace(loop, stops=None)
    derived = derivative(loop.memo[linearize_stopping], wanted)
    if derived not in loop.memo:
        loop.memo[derived] = _Loops.of(derived, loop.stops)
    loops: _Loops = loop.memo[derived]

    named = loop.named_operands(operands)
    counting = named | {loops.count: ops.zeros(named[loop.stops].shape, ops.INT)}
    results = loops.counted.named_results(
        scan(*loops.counted.operands(counting), loop=loops.counted, steps=steps, memory=memory)
    )

    def pullback(gs: Cotangents, masks: LoopMasks | None) -> tuple[Cotangents, dict[Name, Mask]]:
        cotangents = loop.named_results(gs)
        flow = _first_flow(derived, cotangents, masks)
        stacks = {y.name: cotangents[y.name] for y in loop.ys if cotangents[y.name] is not None}
        args = [results[loops.count], *operands, *stacks.values(), *flow.values()]
        key: Hashable = (derived, steps, memory, tuple(stacks), tuple(flow))
        if key not in loop.memo:
            loop.memo[key] = _BackwardPass(scan, loops, list(stacks), list(flow), memory).trace(args, steps)
        flow = dict(zip(flow, loop.memo[key](*args)))
        found = [flow.get(Feed(Source.COTANGENT, x.name)) for x in loop.inputs]
        return found, {name: x for (source, name), x in flow.items() if source is Source.MASK}

    return loop.results(results), LoopPullback(pullback, derived.is_singular)


@dataclass
class _Loops:
    """The forms of one loop that its derivative runs.

    Attributes:
        derived: The derivative of the loop as a plain scan.
        forward: The loop that stops, which like ``derived.unsaved`` runs the ``fwd`` of custom functions.
        counted: That loop with one more carry, the number of steps that each example has taken.
        count: The name of that carry.
    """

    derived: Derivative
    forward: Loop
    counted: Loop
    count: Name

    @classmethod
    def of(cls, derived: Derivative, stops: Name) -> "_Loops":
        """Make the forms of a loop from its derivative. ``stops`` names the carry that says it is running.

        The counted form adds 1 in each step that runs, which tells the backward pass how far to go.
        """
        forward, name = replace(derived.unsaved, stops=stops), object()
        with LoopBuilder(keeps_loops=True) as new:
            args = new.copy_inputs(forward.inputs)
            new.copy_outputs(forward.outputs, forward.step(*args))
            flag = forward.named_operands(forward.inputs)[stops]
            count = new.add_input(Role.CARRY, placeholder(flag.node.shape, ops.INT), name, flag.axis)
            running = forward.named_operands(args)[stops]
            new.add_output(Role.CARRY, count + cast(running, ops.INT), name, flag.axis)
        return cls(derived, forward, replace(forward, inputs=new.inputs, outputs=new.outputs), name)


def _first_flow(derived: Derivative, cotangents: dict[Name, Value | None], masks: LoopMasks | None) -> Flow:
    """The flow after the last step: the given cotangents of the carries, and zeros for the consts.

    The flow is what the backward pass hands from piece to piece, so this is its starting value. With
    ``masks`` it also holds which entries of each cotangent are live.
    """
    flow: Flow = {}
    for x, is_wanted in zip(derived.loop.inputs, derived.wanted):
        if not is_wanted:
            continue
        g = cotangents[x.name] if x.role is Role.CARRY else None
        flow[Feed(Source.COTANGENT, x.name)] = ops.zeros(x.node.shape, x.node.dtype) if g is None else g
        if masks is not None and (x.role is Role.CARRY or x.name in masks.asked):
            live = NONE if g is None else masks.given.get(x.name, NONE)
            flow[Feed(Source.MASK, x.name)] = broadcast(live, x.node.shape)
    return flow


class _BackwardPass:
    """Traces the backward pass of a loop that stops.

    Its methods take ``consts``, which are the loop's own followed by the cotangents of some of its ys, and
    the flow as a flat list.

    Args:
        scan: The primitive ``SCAN``.
        loops: The loop that is differentiated.
        stacked: The names of the ys that have cotangents. Only a loop that saves checkpoints has ys.
        feeds: The keys of the flow.
        memory: The bytes that the pass may hold.
    """

    def __init__(self, scan: Op, loops: _Loops, stacked: list[Name], feeds: list[Feed], memory: int) -> None:
        self.scan, self.loops, self.stacked, self.feeds, self.memory = scan, loops, stacked, feeds, memory
        self.loop = loops.forward

    def trace(self, args: Sequence[Value], steps: int) -> Graph:
        """The graph from the counts of steps, the operands, the ys' cotangents and the flow to the flow."""
        loop = self.loop

        def backward(counts: Value, *values: Value) -> list[Value]:
            consts, state, _ = loop.split_inputs(values)
            rest = values[len(loop.inputs) :]
            stacks, flow = list(rest[: len(self.stacked)]), list(rest[len(self.stacked) :])
            count = np.max(counts) if counts.size else np.sum(counts)
            return self._through_pieces(self._piece_sizes(steps), steps, count, consts + stacks, state, flow)

        return to_graph(backward, args, fixed=True, keeps_loops=True)[0]

    def _piece_sizes(self, steps: int) -> list[int]:
        """The steps in a piece at each depth, longest first. All the stacks fit in half of the memory.

        They cannot if that holds fewer states than the logarithm of ``steps``; each then has one entry.
        """
        loop = self.loop
        if loop.ys:  # it has at most MOST_CHECKPOINTS steps
            return [1]
        state_bytes = sum(math.prod(x.node.shape) * x.node.dtype.itemsize for x in loop.carries)
        pieces = MOST_CHECKPOINTS
        while True:
            sizes = [loop.steps_per_pass(steps)]
            while sizes[0] * pieces < steps:
                sizes.insert(0, sizes[0] * pieces)
            if pieces == 2 or len(sizes) * pieces * state_bytes <= self.memory // 2:
                return sizes
            pieces //= 2

    def _through_pieces(
        self,
        sizes: list[int],
        most: int,
        count: Value,
        consts: list[Value],
        state: list[Value],
        flow: list[Value],
    ) -> list[Value]:
        """Trace the loop that pulls the cotangents in ``flow`` back through some steps. Gives the new flow.

        It saves a checkpoint for each piece, and then goes through the pieces from the last.

        Args:
            sizes: The steps in a piece at this depth, and at each depth below it.
            most: A bound on ``count`` that is known while tracing, and so can size the stacks.
            count: The number of steps that were taken, as a traced integer.
            consts: The loop's consts, and then the cotangents of its ys.
            state: The state before the first of these steps.
            flow: The cotangents after the last of them, and their masks.
        """
        size, *smaller = sizes
        pieces = -(-most // size)
        last = np.maximum(count - 1, 0) // size
        checkpoints: list[Value] = []
        if pieces > 1:
            state, checkpoints = self._save_checkpoints(size, pieces - 1, last, consts, state)

        def pull_piece(given: list[Value], carried: list[Value]) -> Iteration:
            own_count, own_consts, stacks = given[0], given[1 : 1 + len(consts)], given[1 + len(consts) :]
            piece, start, own_flow = carried[0], carried[1 : 1 + len(state)], carried[1 + len(state) :]
            if smaller:
                taken = np.minimum(own_count - piece * size, size)
                own_flow = self._through_pieces(smaller, size, taken, own_consts, start, own_flow)
            else:
                own_flow = self._through_scan(size, piece, own_consts, start, own_flow)
            earlier = np.maximum(piece - 1, 0)
            if stacks:
                start = [ops.GATHER(stack, earlier, batch=0) for stack in stacks]
            return Iteration([earlier, *start, *own_flow], piece > 0)

        given, carried = [count, *consts, *checkpoints], [last, *state, *flow]
        loop = stopping_loop(pull_piece, given, carried)
        carried, _ = run_stopping(self.scan, loop, given, carried, count > 0, pieces, self.memory)
        return carried[1 + len(state) :]

    def _save_checkpoints(
        self, size: int, most: int, pieces: Value, consts: list[Value], state: list[Value]
    ) -> tuple[list[Value], list[Value]]:
        """Run so many whole ``pieces``. Gives the state after them, and stacks of the state before each."""
        consts = consts[: len(self.loop.consts)]
        is_short = size == self.loop.steps_per_pass(size)  # then the plain scan spares a look at the flag
        forward = self.loops.derived.unsaved if is_short else self.loop

        def run_piece(own_consts: list[Value], carried: list[Value]) -> Iteration:
            left, *start = carried
            results = self.scan(*own_consts, *start, loop=forward, steps=size, memory=self.memory)
            return Iteration([left - 1, *forward.split_outputs(results).carries], left > 1, saved=start)

        carried = [pieces, *state]
        loop = stopping_loop(run_piece, consts, carried)
        carried, stacks = run_stopping(self.scan, loop, consts, carried, pieces > 0, most, self.memory)
        return carried[1:], stacks

    def _through_scan(
        self, size: int, piece: Value, consts: list[Value], state: list[Value], flow: list[Value]
    ) -> list[Value]:
        """Pull the cotangents in ``flow`` back through one of the shortest pieces, and give the new flow.

        The piece, whose number is ``piece``, is run again from its checkpoint ``state`` as a plain scan of
        ``size`` steps, and that scan's pullback is applied. A carry's cotangent and mask replace the old
        ones, and a const's are added to them.
        """
        derived, before = self.loops.derived, dict(zip(self.feeds, flow))
        loop = derived.loop
        consts, stacks = consts[: len(loop.consts)], consts[len(loop.consts) :]
        assert self.scan.linearize is not None
        _, pullback = self.scan.linearize(
            derived.wanted, *consts, *state, loop=loop, steps=size, memory=self.memory // 2
        )

        own_ys = {name: ops.GATHER(g, piece, batch=0)[None] for name, g in zip(self.stacked, stacks)}
        gs = {y.name: before.get(Feed(Source.COTANGENT, y.name)) for y in loop.outputs} | own_ys
        lives = {name: x for (source, name), x in before.items() if source is Source.MASK}
        masks = None
        if lives:
            given = {x.name: lives[x.name] for x in loop.carries if x.name in lives}
            masks = LoopMasks(given | {name: nonzero(g) for name, g in own_ys.items()}, frozenset(lives))
        found, found_masks = pullback.pull(loop.results(gs), masks)

        cotangents, carries = loop.named_operands(found), {x.name for x in loop.carries}
        after = []
        for (source, name), old in before.items():
            new = found_masks.get(name) if source is Source.MASK else cotangents[name]
            if name in carries:
                after.append(ops.zeros(old.shape, old.dtype) if new is None else broadcast(new, old.shape))
            elif new is None:
                after.append(old)
            else:
                after.append(ops.OR(old, new) if source is Source.MASK else ops.ADD(old, new))
        return after
