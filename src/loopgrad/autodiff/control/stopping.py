"""Loops that stop: how one is built round a body, and what ``vmap`` must do to keep it safe.

The step carries a flag, ``running``, and does nothing once that is false:

    new, goes_on = body(where(running, state, spare))
    state, running = where(running, new, state), running & goes_on

So the loop is right as a plain scan, and stopping only saves time. Under ``vmap`` the flag gets an axis like
any other value, and each example stops by itself. The compiler may also run a few steps between two looks at
the flag.

An **idle** step, one whose result is thrown away, must raise no error and make no NaN that the real steps do
not. It therefore computes on a **spare** state, the loop's first, which a real step has already computed on.
An example that never starts has no such step, so it borrows all that it computes on from one that does.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import AxisLabels, Op, Shaped, Value, ancestors
from loopgrad.graph.loop import Loop, LoopBuilder, Name, Role
from loopgrad.graph.numpy_api.operands import broadcast, reshaped

RUNNING: Name = "running"


class Iteration(NamedTuple):
    """What one call of a body gives.

    Attributes:
        state: The leaves of the new state.
        goes_on: One boolean: whether another step is to follow.
        saved: Values to stack over the steps. Past the last step the stacks may hold anything.
    """

    state: Sequence[Value]
    goes_on: Value
    saved: Sequence[Value] = ()


Body = Callable[[list[Value], list[Value]], Iteration]
"""From the consts and the state. It must get every traced value that it reads through those."""


def stopping_loop(body: Body, consts: Sequence[Value], state: Sequence[Value]) -> Loop:
    """Trace the loop that repeats ``body``, for consts and a state of these shapes and dtypes."""
    with LoopBuilder(keeps_loops=True) as new:
        own_consts = [new.add_input(Role.CONST, x, ("const", i)) for i, x in enumerate(consts)]
        spare = [new.add_input(Role.CONST, x, ("spare", i)) for i, x in enumerate(state)]
        old = [new.add_input(Role.CARRY, x, ("state", i)) for i, x in enumerate(state)]
        running = new.add_input(Role.CARRY, np.True_, RUNNING)
        done = body(own_consts, [ops.WHERE(running, x, other) for x, other in zip(old, spare)])
        for i, (after, before) in enumerate(zip(done.state, old, strict=True)):
            new.add_output(Role.CARRY, ops.WHERE(running, after, before), ("state", i))
        new.add_output(Role.CARRY, ops.AND(running, done.goes_on), RUNNING)
        for i, x in enumerate(done.saved):
            new.add_output(Role.SAVED, ops.WHERE(running, x, x.dtype.type(0)), ("saved", i))
    return Loop(new.inputs, new.outputs, stops=RUNNING)


def run_stopping(
    scan: Op,
    loop: Loop,
    consts: Sequence[Value],
    state: Sequence[Value],
    starts: Value,
    steps: int,
    memory: int,
) -> tuple[list[Value], list[Value]]:
    """Run a loop from ``stopping_loop`` if ``starts`` is true, for at most so many steps.

    ``scan`` is the primitive ``SCAN``, whose module imports this one. Gives the last state and the stacks.
    """
    spare = [ops.STOP_GRADIENT(x) for x in state]
    results = scan(*consts, *spare, *state, starts, loop=loop, steps=steps, memory=memory)
    carries, stacks, _ = loop.split_outputs(results)
    return carries[: len(state)], stacks


def consts_computed_on(loop: Loop) -> list[Name]:
    """The consts that an idle example must borrow. It need not copy one that is only looked up and moved."""
    moving = (ops.GATHER, ops.WHERE, ops.BROADCAST)
    read = [arg for node in loop.step.nodes if not (node.op.view or node.op in moving) for arg in node.args]
    computed_on = set(ancestors(read))
    return [x.name for x in loop.consts if x.node in computed_on]


def borrowed(stack: Value, starts: Value) -> Value:
    """A stack of examples, in which those that are not flagged in ``starts`` copy one that is.

    No gradient passes through the copies.
    """
    flags = reshaped(starts, starts.shape + (1,) * (len(stack.shape) - 1))
    return ops.WHERE(flags, stack, _DONOR(stack, starts, batch=0))


def _donor(stack: Value, starts: Value, *, batch: int) -> Value:
    """The last example along axis ``batch`` that starts, or else the first, in the place of every example."""
    index = np.max(np.where(starts, np.arange(starts.shape[-1]), 0), axis=-1, keepdims=True)
    return broadcast(ops.GATHER(stack, index, batch=batch), stack.shape)


def _donor_axes(out: Shaped, stack: Shaped, starts: Shaped, *, batch: int) -> AxisLabels:
    """The examples count as independent, since nothing that is computed from a donor reaches a result.

    That never misleads a kernel, as the only reader is a loop, and a step that holds a loop is not split
    into rows.
    """
    own = range(len(out.shape))
    return [own, own[: batch + 1]], own


_DONOR = Op(
    "donor",
    _donor,
    lambda stack, starts, *, batch: (stack.shape, stack.dtype),
    axes=_donor_axes,
    decompose=_donor,
)
