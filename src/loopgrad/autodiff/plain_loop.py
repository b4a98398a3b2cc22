"""``scan`` as the Python loop that it stands for, which calls the user's step once for each time.

It runs under ``interpreted``, for a step that cannot be traced, and to unroll a short scan into the step
that holds it. Its operations go to whatever traces the values, so it needs no derivative of its own.
"""

from collections.abc import Sequence

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.masking import first_inputs, step_running_rows
from loopgrad.autodiff.scan_args import Request, ScanResult, shape_of
from loopgrad.autodiff.truncation import cut_gradient, cuts
from loopgrad.graph.core import Value
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.tracer import Tracer


def plain_loop(request: Request) -> ScanResult:
    """Run a scan of one step or more as a Python loop. With lengths, each output needs its rows first."""
    lengths = request.lengths
    y_structures: list[pytree.Structure] = []

    def step(state: list[Value], xs: list[Value]) -> tuple[list[Value], list[Value]]:
        new_state, ys, y_structure = request.call(state, xs)
        if lengths is not None and any(shape_of(y)[:1] != lengths.shape for y in ys):
            raise needs_rows_first()
        y_structures.append(y_structure)
        return new_state, ys

    is_cut = cuts(request.steps, request.truncate, request.reverse, lengths) if request.truncate else None
    spare = None if lengths is None else first_inputs(request.init, request.xs, lengths, request.reverse)
    # The step gets copies and its outputs are copied, since it may assign into its arrays.
    state = [x.copy() if hasattr(x, "shape") else x for x in request.init]
    ys_by_step = []
    for t in request.times():
        if is_cut is not None:
            state = cut_gradient(is_cut[t] if lengths is None else is_cut[t] & (t < lengths), state)
        xs = [x[t].copy() for x in request.xs]
        if lengths is None or spare is None:
            state, ys = step(state, xs)
        else:
            state, ys = step_running_rows(step, state, xs, t < lengths, spare)
        ys_by_step.append([y.copy() for y in ys])
    return stack_steps(request, state, ys_by_step, y_structures[-1])


def needs_rows_first() -> ValueError:
    """The error for an output, such as a sum over the rows, that the plain loop cannot mask."""
    return ValueError("with lengths, each output of this scan needs a leading batch axis")


def stack_steps(
    request: Request, state: Sequence[Value], ys_by_step: list[list[Value]], y_structure: pytree.Structure
) -> ScanResult:
    """``(final, ys)`` as pytrees, from the last state and the steps' outputs, in the order run."""
    in_time = ys_by_step[::-1] if request.reverse else ys_by_step
    ys = [np.stack(parts) for parts in zip(*in_time, strict=True)]
    final = [x if type(x) is Tracer else operand(x).copy()[()] for x in state]
    return request.state_structure.unflatten(final), y_structure.unflatten(ys)
