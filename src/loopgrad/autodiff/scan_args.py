"""The arguments of ``scan``, checked and flattened, and the checks on what a step returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.graph import ops
from loopgrad.graph.core import Value
from loopgrad.graph.numpy_api.operands import cast, operand, weak_operand
from loopgrad.graph.source import call_user
from loopgrad.graph.trace import innermost_trace
from loopgrad.graph.tracer import Tracer
from loopgrad.runtime import machine

DEFAULT_MEMORY = machine.memory() // 4
ScanResult = tuple[pytree.PyTree, pytree.PyTree]


@dataclass
class Request:
    """One call of ``scan``. Leaves of ``init`` may be Python numbers."""

    step: Callable[[Any, Any], Any]
    init: list[Any]
    state_structure: pytree.Structure
    xs: list[Value]
    x_structure: pytree.Structure
    steps: int
    lengths: Value | None
    reverse: bool
    truncate: int | None
    memory: int

    def call(
        self, state: Sequence[Any], x: Sequence[Value]
    ) -> tuple[list[Any], list[Value], pytree.Structure]:
        """One step on flat leaves: the new state, the outputs and their structure."""
        result = call_user(self.step, self.state_structure.unflatten(state), self.x_structure.unflatten(x))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"a step must return a pair (state, y), not a {type(result).__name__}; y may be None"
            )
        new, structure = pytree.flatten(result[0])
        if structure != self.state_structure:
            raise TypeError(
                f"a step must return a state with the structure that it was given, {self.state_structure}, "
                f"but returned {structure}"
            )
        new = [weak_operand(leaf) for leaf in new]
        for i, (before, after) in enumerate(zip(state, new)):
            if shape_of(before) != shape_of(after):
                raise ValueError(
                    f"the shape of {self.state_name(i)} changes in a step, from {shape_of(before)} to "
                    f"{shape_of(after)}; give it its full shape in init"
                )
        ys, y_structure = pytree.flatten(result[1])
        return new, [operand(y) for y in ys], y_structure

    def state_name(self, i: int) -> str:
        return pytree.leaf_names(self.state_structure, "state")[i]

    def times(self) -> range:
        return range(self.steps)[:: -1 if self.reverse else 1]


def shape_of(x: Any) -> tuple[int, ...]:
    return getattr(x, "shape", ())


def by_row(flags: Value, like: Value) -> Value:
    """``flags`` with axes added, so that it lines up with the leading axes of ``like``."""
    return flags.reshape(flags.shape + (1,) * (len(shape_of(like)) - flags.ndim))


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def request(
    step: Any, init: Any, xs: Any, steps: Any, lengths: Any, reverse: Any, truncate: Any, memory: Any
) -> Request:
    if isinstance(xs, list):
        raise TypeError(
            "xs is a list, which could mean steps or a nest; write np.stack(xs) for "
            "steps, or tuple(xs) for a nest"
        )
    state, state_structure = pytree.flatten(init)
    inputs, x_structure = pytree.flatten(xs)
    state, inputs = [weak_operand(leaf) for leaf in state], [operand(leaf) for leaf in inputs]
    if steps is None and not inputs:
        raise ValueError("scan needs xs, or steps= to say how many steps to run")
    source = None if steps is None else "steps"
    steps = None if steps is None else _whole("steps", steps, 0)
    for i, x in enumerate(inputs):
        if not x.shape or (steps is not None and x.shape[0] != steps):
            names = pytree.leaf_names(x_structure, "xs")
            if not x.shape:
                raise ValueError(f"{names[i]} is a single number, with no time axis; close over it instead")
            raise ValueError(f"{names[i]} has {x.shape[0]} steps, but {source or names[0]} has {steps}")
        steps = x.shape[0]
    if lengths is not None:
        lengths = checked_lengths(lengths, steps)
        for root, structure, leaves, axis in (
            ("state", state_structure, state, 0),
            ("xs", x_structure, inputs, 1),
        ):
            for i, leaf in enumerate(leaves):
                if shape_of(leaf)[axis : axis + 1] != lengths.shape:
                    raise ValueError(
                        f"lengths has {len(lengths)} rows, so axis {axis} of "
                        f"{pytree.leaf_names(structure, root)[i]} "
                        f"must have that size, but its shape is {shape_of(leaf)}"
                    )
    if memory is not None and not (isinstance(memory, Real) and memory >= 0):  # type: ignore[operator]
        raise ValueError(f"memory must be a number of bytes, 0 or more, not {memory!r}")
    memory = DEFAULT_MEMORY if memory is None else int(min(memory, math.ldexp(1, 62)))  # type: ignore[call-overload]
    truncate = None if truncate is None else _whole("truncate", truncate, 1)
    return Request(
        step, state, state_structure, inputs, x_structure, steps, lengths, bool(reverse), truncate, memory
    )


def checked_when_run(lengths: Value, steps: int) -> Value:
    error = ValueError, "lengths must lie between 0 and T"
    return ops.CHECK((lengths >= 0) & (lengths <= steps), lengths, error=error)


def checked_lengths(lengths: Any, steps: int) -> Value:
    lengths = operand(lengths)
    if lengths.ndim != 1 or (lengths.dtype.kind not in "iu" and lengths.size):
        raise ValueError(
            f"lengths must be integers of shape (B,), not {lengths.dtype} of shape {lengths.shape}"
        )
    trace = innermost_trace([lengths])
    if type(lengths) is Tracer and (trace is None or (trace.keeps_loops and not trace.fixed)):
        return checked_when_run(cast(lengths, ops.INT), steps)  # under jit or vmap
    if type(lengths) is not Tracer and (bad := np.flatnonzero((lengths < 0) | (lengths > steps))).size:
        raise ValueError(
            f"lengths[{bad[0]}] is {lengths[bad[0]]}, but lengths must lie between 0 and T = {steps}"
        )
    return cast(lengths, ops.INT)
