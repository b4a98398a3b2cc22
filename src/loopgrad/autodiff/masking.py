"""``lengths`` written as ``where``: every row is computed, and the rows that have ended are thrown away.

Kernels skip a row once it has ended, and need none of this. It serves where rows cannot be skipped: in the
plain Python loop, in a loop whose step holds another loop (which runs on the whole batch), and in the
exports. With ``running = t < lengths``:

    h', y = step(h, x)      ->      new, y = step(where(running, h, spare_h), where(running, x, spare_x))
                                    h', y = where(running, new, h), where(running, y, 0)

The padding may hold NaN or a bad index, and 0 times NaN would spoil a gradient. So an idle row is given
**spare** inputs that are known to be harmless: those of its own first step.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loopgrad.autodiff.control.stopping import borrowed
from loopgrad.autodiff.derive import argument_axes
from loopgrad.autodiff.scan_args import by_row
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.truncation import run_truncated
from loopgrad.graph import ops
from loopgrad.graph.core import ITEM, Node, Value, evaluate, placeholder
from loopgrad.graph.loop import LENGTHS, Loop, LoopBuilder, Name, Role
from loopgrad.graph.rewrite import rewrite
from loopgrad.graph.rows import Rows, RowsInteract
from loopgrad.graph.tracer import Tracer

_RUNNING: Name = "which rows are running"
FlatStep = Callable[[list[Value], list[Value]], tuple[list[Value], list[Value]]]
"""A step on flat lists, from (state, xs) to (new state, other outputs)."""


class Spare(NamedTuple):
    """What idle rows compute on, in place of their state and their xs. None leaves them their own state."""

    state: Sequence[Value] | None
    xs: Sequence[Value]


class BatchAxes(NamedTuple):
    """The batch axis of each leaf of a step's state, of its xs, and of its other outputs."""

    state: Iterable[int | None]
    xs: Iterable[int | None]
    outputs: Iterable[int | None]


_ROWS_FIRST = BatchAxes(itertools.repeat(0), itertools.repeat(0), itertools.repeat(0))


def where_running(running: Value, x: Value, axis: int | None, other: Value | None = None) -> Value:
    """``x`` in the rows that are ``running``, which is shaped (B,), and ``other`` or 0 in the rest.

    A value with no batch axis counts for as long as any row runs.
    """
    if axis is None:
        flags = running[0] if running.shape == (1,) else np.any(running)
    else:
        flags = by_row(running.reshape(*[1] * axis, len(running)), x)
    return np.where(flags, x, x.dtype.type(0) if other is None else other)


def step_running_rows(
    step: FlatStep,
    state: list[Value],
    xs: list[Value],
    running: Value,
    spare: Spare,
    axes: BatchAxes = _ROWS_FIRST,
) -> tuple[list[Value], list[Value]]:
    """One step of all rows. Those that are not ``running`` keep their state, and give outputs of 0."""

    def chosen(values: Sequence[Value], axes: Iterable[int | None], others: Sequence[Value]) -> list[Value]:
        return [where_running(running, x, axis, other) for x, axis, other in zip(values, axes, others)]

    safe_state = state if spare.state is None else chosen(state, axes.state, spare.state)
    new_state, outputs = step(safe_state, chosen(xs, axes.xs, spare.xs))
    return chosen(new_state, axes.state, state), chosen(outputs, axes.outputs, [None] * len(outputs))


def first_inputs(init: Sequence[Value], xs: Sequence[Value], lengths: Value, reverse: bool) -> Spare:
    """The state and xs of each row's first step, with no gradient. A row with no steps borrows another's."""
    start = np.maximum(lengths - 1, 0) if reverse else lengths * 0
    has_steps = lengths > 0

    def harmless(x: Value) -> Value:
        x = ops.STOP_GRADIENT(x)
        if type(lengths) is Tracer or not lengths.any():  # no row is known to have steps
            return where_running(has_steps, x, 0)
        return x if lengths.all() else where_running(has_steps, x, 0, x[lengths.argmax()])

    first_xs = [np.take_along_axis(x, by_row(start[None], x), 0)[0] for x in xs]
    return Spare(list(map(harmless, init)), list(map(harmless, first_xs)))


def is_nested(loop: Loop) -> bool:
    """Whether the loop's step holds another loop."""
    if is_nested not in loop.memo:  # it is asked on every call of a scan with lengths
        loop.memo[is_nested] = any("loop" in node.params for node in loop.flat.nodes)
    return loop.memo[is_nested]


def refuse_interaction(loop: Loop) -> None:
    """Raise the user's error if the loop has lengths and its rows interact."""
    try:
        _ = loop.rows
    except RowsInteract as error:
        raise ValueError(
            "with lengths each row must give what it would give alone, but the rows "
            f"of this step interact: {error}"
        ) from None


def has_rows_first(loop: Loop, size: int) -> bool:
    """Whether the first axis of each y of a masked loop is its ``size`` rows. Rows may not interact.

    Only then can the plain Python loop zero the outputs of rows that have ended.
    """
    if is_nested(loop):
        loop, _ = outlined(loop)
    refuse_interaction(loop)
    return all(loop.axis(y) == 0 if loop.rows else y.node.shape[:1] == (size,) for y in loop.ys)


def run_loop(
    *operands: Value, loop: Loop, steps: int, memory: int, truncate: int | None = None
) -> list[Value]:
    """``SCAN`` for a user's step, whose rows come first. It checks them, and masks them if it must."""
    lengths = loop.lengths(operands)
    if lengths is not None and not lengths.size:  # with no rows no step runs, and there is nothing to compile
        loop = replace(loop, interpreted=True)
    if not (loop.masked and is_nested(loop)):
        refuse_interaction(loop)
        return SCAN(*operands, loop=loop, steps=steps, memory=memory, truncate=truncate)
    if truncate:
        return run_truncated(run_loop, operands, loop, truncate, steps=steps, memory=memory)
    _, init, xs = loop.split_inputs(operands)
    spare = first_inputs(init, xs, lengths, loop.reverse) if steps else Spare(init, zeros_for_xs(loop))
    if type(lengths) is Tracer and _holds_loop_that_stops(loop):  # which might never stop on zeros
        state, xs = ([borrowed(x, lengths > 0) for x in leaves] for leaves in (spare.state or (), spare.xs))
        spare = Spare(state, xs)
    unmasked, operands_there = without_lengths(loop, operands, steps, spare)
    return SCAN(*operands_there, loop=unmasked, steps=steps, memory=memory)


def _holds_loop_that_stops(loop: Loop) -> bool:
    inner = [node.params["loop"] for node in loop.flat.nodes if "loop" in node.params]
    return any(x.stops is not None or _holds_loop_that_stops(x) for x in inner)


def zeros_for_xs(loop: Loop) -> list[Value]:
    """Zeros with the shape of each x in one step.

    They stand in for the xs of a scan of no steps, which has no first step to take them from.
    """
    return [ops.zeros(x.node.shape, x.node.dtype) for x in loop.xs]


def without_lengths(
    loop: Loop, operands: Sequence[Value], steps: int, spare: Spare
) -> tuple[Loop, list[Value]]:
    """A loop that takes no lengths and gives the same results as the masked ``loop``, and its operands.

    It has the spare inputs as further consts, and a further x that says which rows are running.
    """
    spares_state = spare.state is not None
    key = (without_lengths, spares_state)
    if key not in loop.memo:
        loop.memo[key] = _trace_without_lengths(loop, spares_state)
    unmasked = loop.memo[key]

    named = loop.named_operands(operands)
    named[_RUNNING] = np.arange(steps)[:, None] < named[LENGTHS]
    for port, value in [*zip(loop.carries, spare.state or ()), *zip(loop.xs, spare.xs)]:
        named[Spare, port.name] = value
    return unmasked, unmasked.operands(named)


def _trace_without_lengths(loop: Loop, spares_state: bool) -> Loop:
    """Trace the unmasked form of ``loop``, whose step computes every row and discards those that ended.

    The new loop takes a further x that says which rows are running, and spare xs as consts. With
    ``spares_state`` it takes a spare state too; otherwise idle rows compute on their own.
    """
    outline, node_in_outline = outlined(loop)
    refuse_interaction(outline)
    rows = outline.rows or Rows(1)
    # A sum over rows must leave the idle ones out, so its arguments are masked too.
    sums = {x for x in loop.step.nodes if x.op is not ITEM and node_in_outline.get(x) in rows.sums}
    if len(sums) < len(rows.sums):
        raise ValueError(
            "with lengths, a long inner scan or a custom function beside it may not sum over the rows; "
            "sum its results in the outer step"
        )
    axes = BatchAxes(
        [outline.axis(port) for port in outline.carries],
        [outline.axis(port) for port in outline.xs],
        [outline.axis(port) for port in outline.ys + outline.totals],
    )

    def rule(node: Node, args: list[Value]) -> Value:
        if node in sums:
            arg_axes = argument_axes(rows, node_in_outline[node])
            args = [where_running(running, x, axis) for x, axis in zip(args, arg_axes)]
        return evaluate(node, args)

    def step(state: list[Value], xs: list[Value]) -> tuple[list[Value], list[Value]]:
        values = loop.step.values([*consts, *state, *xs], rule)
        new_state, ys, totals = loop.split_outputs([values[y] for y in loop.step.outputs])
        return new_state, ys + totals

    with LoopBuilder(keeps_loops=True) as new:
        consts, state, xs = loop.split_inputs(new.copy_inputs(loop.inputs))
        spare_state = None
        if spares_state:
            spare_state = [new.add_input(Role.CONST, h.node, (Spare, h.name)) for h in loop.carries]
        spare_xs = [new.add_input(Role.CONST, x.node, (Spare, x.name)) for x in loop.xs]
        running = new.add_input(Role.X, placeholder((_batch_size(outline),), ops.BOOL), _RUNNING)
        new_state, outputs = step_running_rows(step, state, xs, running, Spare(spare_state, spare_xs), axes)
        new.copy_outputs(loop.outputs, new_state + outputs)
    return replace(loop, inputs=new.inputs, outputs=new.outputs, masked=False, axes_given=False)


def _batch_size(loop: Loop) -> int:
    """The number of rows of a masked loop. The search for rows passes over a batch of one, or of none."""
    if loop.rows:
        return loop.rows.size
    is_empty = any(port.node.shape[:1] == (0,) for port in loop.carries + loop.xs)
    return 0 if is_empty else 1


def outlined(loop: Loop) -> tuple[Loop, dict[Node, Node]]:
    """A loop with the same rows and no inner loop, and its node for each node of this loop's step.

    The search for rows cannot see into an inner loop. In the outline, axes flow from the inputs to the
    outputs as they do in the real step, but the values mean nothing.
    """
    step, node_in_outline = rewrite(loop.step, _outline_rule)
    return loop.with_step(step), node_in_outline


def _outline_rule(node: Node, args: list[Value]) -> Value:
    """Inline custom functions, and replace an inner loop by enough of its steps to show how axes pass."""
    if node.op.stage:
        body = node.params["rule"].primal
        values = body.values(args, _outline_rule)
        return [values[y] for y in body.outputs]
    if "loop" not in node.params:
        return evaluate(node, args)
    loop, steps = node.params["loop"], node.params["steps"]
    consts, state, xs = loop.split_inputs(args)
    # A maximum over time is no sum, and mixes that axis: rows that run along it are seen to interact.
    xs = [ops.MAX(x, axes=(0,))[0] for x in xs] if steps else zeros_for_xs(loop)
    for _ in range(len(loop.carries) + 1):  # an axis may take a step to pass through each carry
        values = loop.step.values([*consts, *state, *xs], _outline_rule)
        new_state, ys, totals = loop.split_outputs([values[y] for y in loop.step.outputs])
        state = list(map(ops.MAXIMUM, state, new_state))
    return [*state, *[ops.BROADCAST(y, shape=(steps, *y.shape)) for y in ys], *totals]
