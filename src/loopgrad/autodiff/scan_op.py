"""``SCAN``, the primitive behind ``scan``, and its reverse-mode derivative.

``scanning.py`` calls it with a traced ``Loop``. On plain arrays it hands the loop to the compiler. On a tape
it runs the forward loop that ``derive.py`` makes, and its pullback runs the backward loop. Both are calls of
``SCAN`` again, which is why higher derivatives need nothing more.

Where the residuals would pass the memory budget, time is cut into **stretches**. Only the state at the start
of each is kept (a checkpoint), and a stretch is run again when the backward pass reaches it.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from loopgrad import compiler
from loopgrad.autodiff import truncation
from loopgrad.autodiff.control.backward import linearize_stopping
from loopgrad.autodiff.derive import Derivative, Source, derivative
from loopgrad.autodiff.hoisting import Unhoisted
from loopgrad.autodiff.liveness import (
    ALL,
    NONE,
    LoopMasks,
    LoopPullback,
    Mask,
    as_operand,
    either,
    nonzero,
    port_shape,
    step_shape,
)
from loopgrad.autodiff.tape import Cotangents
from loopgrad.graph import ops
from loopgrad.graph.core import Op, Value
from loopgrad.graph.loop import LENGTHS, Loop, Name, Port, Role
from loopgrad.graph.numpy_api.operands import broadcast
from loopgrad.graph.source import warn

Linearized = tuple[list[Value], LoopPullback]
"""The results of a loop, and their pullback."""
Pulled = tuple[Cotangents, dict[Name, Mask]]
"""The cotangent of each operand of a loop, and by name the liveness masks that were asked for."""


def warn_not_compiled(reason: str) -> None:
    """Tell the user that a scan runs in NumPy, and why."""
    warn(f"this scan is not compiled and runs as a slow NumPy loop, because {reason}")


def _linearize(
    wanted: Sequence[bool], *operands: Value, loop: Loop, steps: int, memory: int, truncate: int | None = None
) -> Linearized:
    """Run a loop, and give its results with the pullback to the operands that are ``wanted``."""
    if loop.stops is not None:
        return linearize_stopping(SCAN, wanted, operands, loop, steps, memory)
    if truncate:
        return _linearize_truncated(wanted, operands, loop, steps, memory, truncate)
    derived = derivative(loop, wanted)
    if steps > 1 and derived.saved_bytes * steps > memory:
        return _linearize_in_stretches(derived, operands, steps, memory)
    forward = derived.forward
    results = forward.named_results(SCAN(*operands, loop=forward, steps=steps, memory=memory))

    def pullback(gs: Cotangents, masks: LoopMasks | None) -> Pulled:
        back = derived.backward(tuple(g is not None for g in gs), masks)
        if not back.targets:
            return [None] * len(operands), {}
        if (reason := compiler.unsupported_reason(back.loop)) and not compiler.unsupported_reason(loop):
            warn_not_compiled(f"in its derivative {reason}")

        named_operands, cotangents = loop.named_operands(operands), loop.named_results(gs)
        args = []
        for (source, name), port in zip(back.feeds, back.loop.inputs):
            if source is Source.OPERAND:
                args.append(named_operands[name])
            elif source is Source.RESULT:
                args.append(results[name])
            elif source is Source.MARKER:
                args.append(ops.BROADCAST(np.True_, shape=(steps, *port.node.shape)))
            elif source is Source.MASK:
                assert masks is not None
                args.append(as_operand(masks.given.get(name, NONE), port, steps))
            elif cotangents[name] is None:  # a carry whose final value is not used
                args.append(ops.zeros(port.node.shape, port.node.dtype))
            else:
                args.append(cotangents[name])
        if loop.masked:
            args.append(named_operands[LENGTHS])

        found: dict[Name, Value | None] = dict.fromkeys(named_operands)
        live: dict[Name, Mask] = {}
        for (kind, name), y in zip(back.targets, SCAN(*args, loop=back.loop, steps=steps, memory=memory)):
            if kind is Source.MASK:
                live[name] = either(live.get(name, NONE), nonzero(y))
            else:
                found[name] = _add(found[name], y)
        asked = [] if masks is None else [name for name in masks.asked if found[name] is not None]
        return loop.operands(found), {name: live.get(name, ALL) for name in asked}

    return loop.results(results), LoopPullback(pullback, derived.is_singular)


def _linearize_truncated(
    wanted: Sequence[bool], operands: Sequence[Value], loop: Loop, steps: int, memory: int, truncate: int
) -> Linearized:
    """Linearize the loop that has the cuts in its step, and hide its counter from the caller."""
    counted, more_operands = truncation.truncated(loop, operands, truncate)
    wanted = counted.operands(
        loop.named_operands(wanted) | {truncation.PERIOD: False, truncation.COUNT: False}
    )
    results, counted_pullback = _linearize(wanted, *more_operands, loop=counted, steps=steps, memory=memory)

    def pullback(gs: Cotangents, masks: LoopMasks | None) -> Pulled:
        gs = counted.results(loop.named_results(gs) | {truncation.COUNT: None})
        found, live = counted_pullback.pull(gs, masks)
        return loop.operands(counted.named_operands(found)), live

    return loop.results(counted.named_results(results)), LoopPullback(pullback, counted_pullback.is_singular)


def _add(a: Value | None, b: Value | None) -> Value | None:
    """The sum of two cotangents, where None stands for zero."""
    if a is None or b is None:
        return b if a is None else a
    return ops.ADD(a, b)


def _stretches(derived: Derivative, state: Sequence[Value], steps: int, memory: int) -> list[range]:
    """Cut time into stretches, in the order in which they run.

    The checkpoints may take ``memory`` bytes, and so may the residuals of one stretch. If both cannot hold,
    the stretches come out too long, and each is cut again when its turn comes.
    """
    state_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in state)
    longest = max(memory // derived.saved_bytes, 1)
    most_checkpoints = max(memory // max(state_bytes, 1), 2)
    count = min(math.ceil(steps / longest), most_checkpoints)
    edges = [steps * i // count for i in range(count + 1)]
    stretches = [range(start, stop) for start, stop in itertools.pairwise(edges)]
    return stretches[::-1] if derived.loop.reverse else stretches


def _linearize_in_stretches(
    derived: Derivative, operands: Sequence[Value], steps: int, memory: int
) -> Linearized:
    """Linearize a loop by checkpointing. The checkpoints get half of the memory, and one stretch the rest."""
    loop = derived.loop
    consts, state, xs = loop.split_inputs(operands)
    lengths = loop.lengths(operands)
    half = memory // 2
    stretches = _stretches(derived, state, steps, half)

    def operands_of(stretch: range, state: list[Value]) -> list[Value]:
        own = [*consts, *state, *[x[stretch.start : stretch.stop] for x in xs]]
        if lengths is not None:
            own.append(np.clip(lengths - stretch.start, 0, len(stretch)))
        return own

    def joined(parts: Sequence[Value | None]) -> Value | None:
        """One array along time, from a part for each of the stretches."""
        if parts[0] is None:
            return None
        return ops.CONCATENATE(*(parts[::-1] if loop.reverse else parts), axis=0)

    checkpoints, ys_by_stretch, totals_by_stretch = [], [], []
    for stretch in stretches:
        checkpoints.append(state)
        results = SCAN(*operands_of(stretch, state), loop=derived.unsaved, steps=len(stretch), memory=memory)
        state, ys, totals = loop.split_outputs(results)
        ys_by_stretch.append(ys)
        totals_by_stretch.append(totals)

    def pull_stretch(
        stretch: range, checkpoint: list[Value], gs: Cotangents, masks: LoopMasks | None
    ) -> Pulled:
        """Run one stretch again, and pull back through it. Its residuals are freed on return."""
        own = operands_of(stretch, checkpoint)
        _, pull = _linearize(derived.wanted, *own, loop=loop, steps=len(stretch), memory=half)
        return pull.pull(gs, masks)

    def pullback(gs: Cotangents, masks: LoopMasks | None) -> Pulled:
        live_by_stretch: list[dict[Name, Mask]] = []
        g_state, g_ys, g_totals = loop.split_outputs(gs)
        g_consts: list[Value | None] = [None] * len(consts)
        g_xs_by_stretch = []
        for stretch, checkpoint in zip(reversed(stretches), reversed(checkpoints)):
            own_g_ys = [None if g is None else g[stretch.start : stretch.stop] for g in g_ys]
            own_masks = masks and _masks_of_stretch(loop, masks, stretch, live_by_stretch)
            found, live = pull_stretch(stretch, checkpoint, [*g_state, *own_g_ys, *g_totals], own_masks)
            live_by_stretch.append(live)
            terms, g_state, g_xs = loop.split_inputs(found)
            g_consts = list(map(_add, g_consts, terms))
            for i, is_wanted in enumerate(loop.split_inputs(derived.wanted).xs):
                if is_wanted and g_xs[i] is None:  # another stretch may give this x a cotangent
                    g_xs[i] = ops.zeros((len(stretch), *xs[i].shape[1:]), xs[i].dtype)
            g_xs_by_stretch.append(g_xs)
        g_xs = [joined(parts) for parts in zip(*reversed(g_xs_by_stretch))]
        found = loop.operands({LENGTHS: None} | loop.named_operands([*g_consts, *g_state, *g_xs]))
        asked = [x for x in loop.inputs if masks and x.name in masks.asked]
        return found, {x.name: whole_mask(x, live_by_stretch[::-1]) for x in asked}

    def whole_mask(x: Port, live_by_stretch: list[dict[Name, Mask]]) -> Mask:
        """The mask of an operand, from those that the stretches gave, in the order in which they ran."""
        parts: list[Mask] = [live.get(x.name, NONE) for live in live_by_stretch]
        if x.role is Role.CARRY or all(part is ALL for part in parts):
            return parts[0]
        if x.role is Role.CONST:
            return functools.reduce(either, parts)
        shape = port_shape(x, *[step_shape(part, x) for part in parts])
        return joined([broadcast(part, (len(stretch), *shape)) for part, stretch in zip(parts, stretches)])

    ys = [joined(parts) for parts in zip(*ys_by_stretch)]
    totals = [functools.reduce(ops.ADD, parts) for parts in zip(*totals_by_stretch)]
    return [*state, *ys, *totals], LoopPullback(pullback, derived.is_singular)


def _masks_of_stretch(
    loop: Loop, masks: LoopMasks, stretch: range, later: list[dict[Name, Mask]]
) -> LoopMasks:
    """The masks for pulling back through one stretch, given what the ``later`` stretches gave."""
    given = dict(masks.given)
    for y in loop.ys:
        mask: Mask = given.get(y.name, NONE)
        if len(mask.shape) > len(y.node.shape) and mask.shape[0] > 1:  # it varies with time
            given[y.name] = mask[stretch.start : stretch.stop]
    if later:
        given |= {carry.name: later[-1].get(carry.name, NONE) for carry in loop.carries}
    return LoopMasks(given, masks.asked | {carry.name for carry in loop.carries})


SCAN: Op = Unhoisted(
    "scan",
    lambda *operands, loop, steps, **options: compiler.run(loop, operands, steps),
    lambda *operands, loop, steps, **options: loop.result_types(steps),
    linearize=_linearize,
)
"""Runs ``loop`` for ``steps``. Its options ``memory`` and ``truncate`` bear on its derivatives alone."""
