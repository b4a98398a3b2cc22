"""Truncated BPTT: ``truncate=k`` cuts the gradient of the state on entering a row's steps k, 2k, ...

The option changes no value, so a scan's node only holds it, and the compiler never sees it. Whoever
differentiates the node, or has to move its rows, first writes the cuts into the step with ``truncated``:

    h' = step(h, x)     ->      cut = count == k
                                h' = step(where(cut, stop_gradient(h), h), x)
                                count' = where(cut, 1, count + 1)

A scan that runs as a Python loop knows its time, so it needs no counter and reads ``cuts``.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from loopgrad.autodiff.scan_args import by_row
from loopgrad.autodiff.tape import is_float
from loopgrad.graph import ops
from loopgrad.graph.core import Value, placeholder
from loopgrad.graph.loop import Loop, LoopBuilder, Name, Role
from loopgrad.graph.tracer import Tracer

PERIOD: Name = "truncation period"
COUNT: Name = "steps since the last cut"


def cuts(steps: int, truncate: int, reverse: bool, lengths: Value | None) -> Value:
    """Booleans shaped (T,), or (T, B) with lengths: whether the gradient is cut on entering each step."""
    steps_done: Value = np.arange(steps)
    if reverse:
        steps_done = steps - 1 - steps_done if lengths is None else lengths - 1 - steps_done[:, None]
    elif lengths is not None:
        steps_done = np.broadcast_to(steps_done[:, None], (steps, len(lengths)))
    return (steps_done > 0) & (steps_done % truncate == 0)


def cut_gradient(cut: Value, state: Sequence[Value]) -> list[Value]:
    """The leaves of a state, with no gradient where ``cut`` is true: one flag, or one for each row."""
    return [
        np.where(by_row(cut, x), ops.STOP_GRADIENT(x), x) if type(x) is Tracer and is_float(x) else x
        for x in state
    ]


def truncated(loop: Loop, operands: Sequence[Value], truncate: int) -> tuple[Loop, list[Value]]:
    """The loop with the cuts in its step, and its operands.

    It gains a const ``PERIOD`` and a carry ``COUNT``. With lengths each row has a count of its own, and the
    rows must be the first axis of every carry.
    """
    lengths = loop.lengths(operands)
    count = ops.zeros(() if lengths is None else lengths.shape, ops.INT)
    if truncated not in loop.memo:
        loop.memo[truncated] = _with_counter(loop, count)
    counted = loop.memo[truncated]
    named = loop.named_operands(operands) | {PERIOD: np.int64(truncate), COUNT: count}
    return counted, counted.operands(named)


def run_truncated(
    run: Callable[..., list[Value]], operands: Sequence[Value], loop: Loop, truncate: int, **options: int
) -> list[Value]:
    """The results of ``loop``, from ``run(*operands, loop=..., **options)`` on the loop with the cuts."""
    counted, operands = truncated(loop, operands, truncate)
    return loop.results(counted.named_results(run(*operands, loop=counted, **options)))


def _with_counter(loop: Loop, first_count: Value) -> Loop:
    """Trace the loop whose step cuts the state's gradient whenever a carried count reaches the period.

    ``first_count`` gives the count's shape: one number, or with lengths one for each row.
    """
    inputs, outputs, count_axis = loop.inputs, loop.outputs, None
    if loop.axes_given:
        inputs, outputs = loop.with_axes(inputs), loop.with_axes(outputs)
        count_axis = 0 if loop.masked and loop.rows else None
    with LoopBuilder() as new:
        period = new.add_input(Role.CONST, placeholder((), ops.INT), PERIOD)
        consts, state, xs = loop.split_inputs(new.copy_inputs(inputs))
        count = new.add_input(Role.CARRY, first_count, COUNT, count_axis)
        cut = count == period
        new.copy_outputs(outputs, loop.step(*consts, *cut_gradient(cut, state), *xs))
        new.add_output(Role.CARRY, np.where(cut, 1, count + 1), COUNT, count_axis)
    return replace(loop, inputs=new.inputs, outputs=new.outputs)
