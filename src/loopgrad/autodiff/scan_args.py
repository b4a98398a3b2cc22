"""The arguments of ``scan``, checked and flattened into a ``Request``, and the checks on what a step returns.

This is the first stage of every scan. Whatever runs it afterwards (a compiled loop, the plain Python loop,
an export) works on the request's flat lists of leaves, and calls the user's step through ``Request.call``.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from loopgrad import pytree
from loopgrad.graph import ops
from loopgrad.graph.core import Shape, Value
from loopgrad.graph.numpy_api.operands import cast, operand, weak_operand
from loopgrad.graph.source import call_user
from loopgrad.graph.trace import innermost_trace
from loopgrad.graph.tracer import Tracer
from loopgrad.pytree import PyTree
from loopgrad.runtime import machine

DEFAULT_MEMORY = machine.memory() // 4
UNLIMITED = 2**62  # stands for any larger ``memory`` or ``truncate``, and fits in an int64

Step = Callable[[PyTree, PyTree], PyTree]
"""A user's step, from ``(state, x)`` to ``(state, y)``."""
ScanResult = tuple[PyTree, PyTree]
"""What ``scan`` returns: ``(final, ys)``."""


@dataclass
class Request:
    """One call of ``scan``.

    Attributes:
        step: The user's step.
        init: The leaves of the first state. Python numbers stay as they are.
        state_structure: The structure of the state.
        xs: The leaves of the inputs, each shaped (T, ...).
        x_structure: The structure of the inputs.
        steps: T.
        lengths: int64, shaped (B,), or None.
        reverse: Whether time runs backwards.
        truncate: The number of steps between two cuts of the gradient, or None.
        memory: The bytes that the backward pass may hold.
    """

    step: Step
    init: list[Value]
    state_structure: pytree.Structure
    xs: list[Value]
    x_structure: pytree.Structure
    steps: int
    lengths: Value | None
    reverse: bool
    truncate: int | None
    memory: int

    def call(
        self, state: Sequence[Value], x: Sequence[Value]
    ) -> tuple[list[Value], list[Value], pytree.Structure]:
        """Call the step on flat leaves. Gives the leaves of the new state and of y, and y's structure."""
        result = call_user(self.step, self.state_structure.unflatten(state), self.x_structure.unflatten(x))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"a step must return a pair (state, y), not a {type(result).__name__}; y may be None"
            )
        new_state, structure = pytree.flatten(result[0])
        if structure != self.state_structure:
            raise TypeError(
                f"a step must return a state with the structure that it was given, {self.state_structure}, "
                f"but returned {structure}"
            )
        new_state = [weak_operand(leaf) for leaf in new_state]
        for i, (before, after) in enumerate(zip(state, new_state)):
            if shape_of(before) != shape_of(after):
                raise ValueError(
                    f"the shape of {self.state_name(i)} changes in a step, from {shape_of(before)} to "
                    f"{shape_of(after)}; give it its full shape in init"
                )
        ys, y_structure = pytree.flatten(result[1])
        return new_state, [operand(y) for y in ys], y_structure

    def state_name(self, i: int) -> str:
        """The name of leaf ``i`` of the state, such as ``state[0]``, for messages."""
        return pytree.leaf_names(self.state_structure, "state")[i]

    def times(self) -> range:
        """The times, in the order in which their steps run."""
        return range(self.steps)[::-1] if self.reverse else range(self.steps)


def shape_of(x: Value) -> Shape:
    """The shape of an array, or () for a Python number."""
    return getattr(x, "shape", ())


def by_row(flags: Value, like: Value) -> Value:
    """``flags`` with axes of size 1 added at its end, so that it lines up with the first axes of ``like``."""
    return flags.reshape(flags.shape + (1,) * (len(shape_of(like)) - flags.ndim))


def make_request(
    step: Step,
    init: PyTree,
    xs: PyTree,
    steps: int | None,
    lengths: ArrayLike | None,
    reverse: bool,
    truncate: int | None,
    memory: float | None,
) -> Request:
    """Check and flatten the arguments of ``scan``."""
    if isinstance(xs, list):
        raise TypeError(
            "xs is a list, which could mean steps or a pytree; write np.stack(xs) for "
            "steps, or tuple(xs) for a pytree"
        )
    state, state_structure = pytree.flatten(init)
    inputs, x_structure = pytree.flatten(xs)
    state, inputs = [weak_operand(leaf) for leaf in state], [operand(leaf) for leaf in inputs]
    steps = _count_steps(steps, inputs, x_structure)
    if lengths is not None:
        lengths = checked_lengths(lengths, steps)
        _check_batch_axis(lengths, "state", state, state_structure, axis=0)
        _check_batch_axis(lengths, "xs", inputs, x_structure, axis=1)
    if memory is not None and not (isinstance(memory, Real) and memory >= 0):
        raise ValueError(f"memory must be a number of bytes, 0 or more, not {memory!r}")
    memory = DEFAULT_MEMORY if memory is None else int(min(memory, float(UNLIMITED)))
    if truncate is not None:
        truncate = min(whole_number("truncate", truncate, least=1), UNLIMITED)
    return Request(
        step, state, state_structure, inputs, x_structure, steps, lengths, bool(reverse), truncate, memory
    )


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def _count_steps(steps: int | None, xs: Sequence[Value], structure: pytree.Structure) -> int:
    """T, on which the argument ``steps`` and the first axis of every leaf of xs must agree."""
    count = None if steps is None else whole_number("steps", steps, least=0)
    for i, x in enumerate(xs):
        if not x.shape or (count is not None and x.shape[0] != count):
            names = pytree.leaf_names(structure, "xs")
            if not x.shape:
                raise ValueError(f"{names[i]} is a single number, with no time axis; close over it instead")
            other = names[0] if steps is None else "steps"
            raise ValueError(f"{names[i]} has {x.shape[0]} steps, but {other} has {count}")
        count = x.shape[0]
    if count is None:
        raise ValueError("scan needs xs, or steps= to say how many steps to run")
    return count


def _check_batch_axis(
    lengths: Value, root: str, leaves: Sequence[Value], structure: pytree.Structure, axis: int
) -> None:
    """Check that each leaf of the pytree called ``root`` has one entry for each length along ``axis``."""
    for i, leaf in enumerate(leaves):
        if shape_of(leaf)[axis : axis + 1] != lengths.shape:
            raise ValueError(
                f"lengths has {len(lengths)} rows, so axis {axis} of {pytree.leaf_names(structure, root)[i]} "
                f"must have that size, but its shape is {shape_of(leaf)}"
            )


def checked_when_run(lengths: Value, steps: int) -> Value:
    """Traced lengths, with a check in the program that they lie between 0 and ``steps``."""
    error = ValueError, "lengths must lie between 0 and T"
    return ops.CHECK((lengths >= 0) & (lengths <= steps), lengths, error=error)


def checked_lengths(given: ArrayLike, steps: int) -> Value:
    """The user's lengths as int64 shaped (B,), checked to lie between 0 and ``steps``.

    Under ``jit`` and ``vmap`` the check is left to the program. Inside a step or an export there is none yet.
    """
    lengths = operand(given)
    if lengths.ndim != 1 or (lengths.dtype.kind not in "iu" and lengths.size):
        raise ValueError(
            f"lengths must be integers of shape (B,), not {lengths.dtype} of shape {lengths.shape}"
        )
    if type(lengths) is Tracer:
        trace = innermost_trace([lengths])
        if trace is None or (trace.keeps_loops and not trace.fixed):
            return checked_when_run(cast(lengths, ops.INT), steps)
    elif (bad := np.flatnonzero((lengths < 0) | (lengths > steps))).size:
        raise ValueError(
            f"lengths[{bad[0]}] is {lengths[bad[0]]}, but lengths must lie between 0 and T = {steps}"
        )
    return cast(lengths, ops.INT)
