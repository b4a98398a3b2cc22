"""Running a scan that is not compiled: under ``interpreted``, or because its step needs values.

Without lengths that is the plain Python loop. With lengths, the plain loop could neither skip a row nor
notice that rows interact, since a step may close over arrays that have an entry for each row. So each step
is traced on its real values, and that trace is then run in NumPy, for the running rows alone.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from loopgrad.autodiff.loop_cache import remembered
from loopgrad.autodiff.masking import has_rows_first, run_loop, where_running
from loopgrad.autodiff.plain_loop import needs_rows_first, plain_loop, stack_steps
from loopgrad.autodiff.promotion import one_step_loop, only_rounding_differs, peel_first_step
from loopgrad.autodiff.scan_args import Request, ScanResult
from loopgrad.autodiff.step_tracing import StateType, TracedStep, trace_once
from loopgrad.autodiff.truncation import cut_gradient, cuts
from loopgrad.graph import ops
from loopgrad.graph.core import Node, Shape, Value
from loopgrad.graph.loop import Loop
from loopgrad.graph.source import NeedsValues
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import Tracer, concrete


class _ValuedTrace(Trace):
    """A trace whose nodes also have values while it is open, for ``print``, ``if`` and plain indexing.

    Args:
        examples: The value of each input, in the order in which the inputs will be made.
    """

    def __init__(self, examples: list[np.ndarray]) -> None:
        super().__init__()
        self._examples = iter(examples)
        self._inputs: list[Node] = []

    def input(self, shape: Shape, dtype: np.dtype, weak: bool = False) -> Tracer:
        x = super().input(shape, dtype, weak)
        x.node.value = next(self._examples)
        self._inputs.append(x.node)
        return x

    def _record(self, node: Node) -> Tracer:
        """Compute each node as it is recorded."""
        values = [concrete(self.captured[arg]) if arg in self.captured else arg.value for arg in node.args]
        if not any(value is None for value in values):
            with np.errstate(all="ignore"):
                node.value = node.op.run(*values, **node.params)
        return super()._record(node)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for node in self._inputs + self.nodes:  # the graph is cached, and must not keep the arrays alive
            node.value = None


def uncompiled(request: Request) -> ScanResult:
    """Run a scan of one step or more by calling its step at each time."""
    if request.lengths is not None and _has_values(request):
        return _step_by_step(request, request.lengths)
    require_maskable(request)
    return plain_loop(request)


def _has_values(request: Request) -> bool:
    """Whether the arrays of a scan with lengths are at hand, which they are not under ``jit`` or ``vmap``."""
    return all(concrete(x) is not None for x in (*request.init, *request.xs, request.lengths))


def require_maskable(request: Request) -> None:
    """Refuse a scan with lengths for which the plain loop would be wrong, judging by its first step.

    That is one whose rows interact, or that has an output, such as a sum over the rows, without its rows
    first. Nothing can be told of a step that needs values where there are none.
    """
    if request.lengths is None:
        return
    with suppress(NeedsValues):
        if _has_values(request):
            traced = _trace_with_values(request, request.init, 0, request.lengths > 0)
        else:
            traced = trace_once(request, [StateType(x.dtype, False) for x in request.init], Trace())
        if not has_rows_first(one_step_loop(traced), len(request.lengths)):
            raise needs_rows_first()


def _step_by_step(request: Request, lengths: np.ndarray) -> ScanResult:
    """Run a scan with lengths as one loop of one step for each time."""
    is_cut = cuts(request.steps, request.truncate, request.reverse, lengths) if request.truncate else None
    longest = max(int(lengths.max(initial=0)), 1)  # one step is traced at least, for the shapes of the ys
    state, ys_by_step = request.init, []
    for t in [t for t in request.times() if t < longest]:
        running = t < lengths
        if is_cut is not None:
            state = cut_gradient(is_cut[t] & running, state)
        traced = _trace_with_values(request, state, t, running)
        if not only_rounding_differs(traced.types, traced.returned):
            return peel_first_step(request, _trace_first_step, uncompiled)
        carries = traced.step.outputs[: len(state)]
        if any(old.dtype != new.dtype for old, new in zip(state, carries)):  # floats widen: start again
            return uncompiled(
                replace(request, init=[x.astype(y.dtype) for x, y in zip(request.init, carries)])
            )

        loop = _interpreted_loop(traced)
        operands = [*traced.consts, *state, *[x[t : t + 1] for x in request.xs], running.astype(ops.INT)]
        state, ys, _ = loop.split_outputs(run_loop(*operands, loop=loop, steps=1, memory=request.memory))
        ys_by_step.append([y[0] for y in ys])
    padding = [[np.zeros(y.shape, y.dtype) for y in ys_by_step[0]]] * (request.steps - longest)
    ys_by_step = padding + ys_by_step if request.reverse else ys_by_step + padding
    return stack_steps(request, state, ys_by_step, traced.y_structure)


def _interpreted_loop(traced: TracedStep) -> Loop:
    """The step's loop, for NumPy to run. Equal steps share one, and so share its derivative."""
    return remembered((uncompiled, *traced.key), lambda: replace(traced.loop, interpreted=True))


def _trace_first_step(request: Request) -> TracedStep:
    """Trace step 0 on its values, for a first step that runs apart because it changes the state's dtype."""
    assert request.lengths is not None
    return _trace_with_values(request, request.init, 0, request.lengths > 0)


def _trace_with_values(request: Request, state: Sequence[Value], t: int, running: np.ndarray) -> TracedStep:
    """Trace step ``t`` on its values. An idle row shows a running row's, since its own may be a bad index."""
    examples = []
    for x in (*map(concrete, state), *[concrete(x)[t] for x in request.xs]):
        examples.append(where_running(running, x, 0, x[running.argmax()] if running.any() else None))
    types = [StateType(x.dtype, False) for x in state]
    return trace_once(replace(request, init=list(state)), types, _ValuedTrace(examples))
