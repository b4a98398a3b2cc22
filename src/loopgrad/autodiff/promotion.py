"""A state whose dtype changes, where that changes what the step computes.

A loop's carry has one dtype. If ``init`` holds integers and the step returns floats, the state is
**promoted**: it is a float from the start. That seldom matters, as in ``h = 0.9 * h + x`` from ``h = 0``.
But the Python loop's first step does see integers, and may tell:

    h = h.copy()
    h[0] = x            # rounds x towards 0 in the first step only
    return h / 2, None

So the step is traced for each set of dtypes that the Python loop would give it, and the traces are compared.
Unless they are sure to agree, the first step is **peeled**: it runs on its own, with the dtypes of ``init``,
and the remaining steps are another scan. ``scanning.py`` and ``stepwise.py`` call this.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.custom import as_python_number
from loopgrad.autodiff.loop_cache import remembered
from loopgrad.autodiff.masking import has_rows_first, run_loop, where_running
from loopgrad.autodiff.scan_args import Request, ScanResult, by_row
from loopgrad.autodiff.step_tracing import StateType, TracedStep, trace_once
from loopgrad.autodiff.truncation import cut_gradient
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, INPUT, Node, Value
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import Tracer, concrete

_MOVING = {
    *(ops.RESHAPE, ops.BROADCAST, ops.TRANSPOSE, ops.SLICE, ops.CONCATENATE, ops.GATHER, ops.UPDATE),
    *(ops.WHERE, ops.STOP_GRADIENT, ops.MAXIMUM, ops.MINIMUM, ops.MAX, ops.MIN),
}
"""Operations that only move or choose entries, and so give the same numbers in any dtype."""
_ARITHMETIC = {ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.NEGATIVE, ops.ABS, ops.SUM, ops.CUMSUM, ops.EINSUM}
"""Operations that give the same numbers in int64, floats and complex floats. Smaller integers wrap round."""


def only_rounding_differs(first: Sequence[StateType], second: Sequence[StateType]) -> bool:
    """Whether two sets of types for a state are the same, apart from the precision of floats."""
    return first == second or all(a == b or _are_like_floats(a.dtype, b.dtype) for a, b in zip(first, second))


def _are_like_floats(a: np.dtype, b: np.dtype) -> bool:
    return a.kind == b.kind and a.kind in "fc"


def promotion_matters(request: Request, traced: TracedStep) -> bool:
    """Whether some step of the Python loop might compute otherwise than ``traced``, the promoted step.

    Raises:
        TypeError: If so, and the state's dtypes go round in a cycle, so that no peeling would end.
    """
    current = traced.first or traced
    if not request.steps or (current is traced and traced.returned == traced.types):
        return False
    matters, seen = False, []
    while True:
        if not only_rounding_differs(current.types, traced.types):
            matters = matters or not _computes_the_same(current, traced)
        if only_rounding_differs(current.returned, current.types):
            return matters
        seen.append(current.types)
        if any(only_rounding_differs(current.returned, types) for types in seen):
            if matters:
                raise TypeError(
                    "the dtypes of the state change from step to step and never settle, and the step's "
                    "result depends on them; give the leaves of init that trade places one dtype"
                )
            return False
        if only_rounding_differs(current.returned, traced.types):
            current = traced
            continue
        try:
            current = trace_once(request, current.returned, Trace())
        except TypeError:  # as for -h of booleans: the Python loop has no result to compare with
            return matters


def _computes_the_same(first: TracedStep, second: TracedStep) -> bool:
    """Whether two traces of one step, for different dtypes of the state, are sure to agree to rounding.

    They are walked side by side from their outputs, passing over casts that lose nothing.
    """
    if len(first.step.outputs) != len(second.step.outputs):
        return False
    consts = dict(zip(first.step.inputs, first.consts)) | dict(zip(second.step.inputs, second.consts))
    same_inputs = set(zip(first.step.inputs[len(first.consts) :], second.step.inputs[len(second.consts) :]))
    seen, pairs = same_inputs, list(zip(first.step.outputs, second.step.outputs))
    while pairs:
        a, b = map(_before_exact_casts, pairs.pop())
        if a is b or (a, b) in seen:
            continue
        seen.add((a, b))
        consts |= {x: x.value for x in (a, b) if x.op is CONSTANT}
        if a in consts and b in consts:
            values = concrete(consts[a]), concrete(consts[b])
            if values[0] is not None and values[1] is not None:
                if not _same_numbers(*values):
                    return False
            elif type(consts[a]) is Tracer and type(consts[b]) is Tracer:
                # Under jit, work on closed-over values has gone to the outer trace. The walk follows it.
                pairs.append((consts[a].node, consts[b].node))
                for x in (consts[a], consts[b]):
                    consts |= getattr(x.interpreter, "captured", {})
            else:
                return False
        elif a.args and _same_operation(a, b):
            pairs += zip(a.args, b.args)
        else:
            return False
    return True


def _before_exact_casts(node: Node) -> Node:
    """The node with any casts taken off that change its numbers by rounding at most."""
    while node.op is ops.CAST:
        (source,) = node.args
        # A Python integer in init takes the dtype of the integers that it meets.
        adapts = (
            source.op is INPUT and not source.shape and {source.dtype.kind, node.dtype.kind} <= {"i", "u"}
        )
        if not (adapts or node.dtype.kind in "fc" or np.can_cast(source.dtype, node.dtype, "safe")):
            break
        node = source
    return node


def _same_operation(a: Node, b: Node) -> bool:
    """Whether two nodes give the same numbers if their arguments do."""
    if a.op is not b.op or len(a.args) != len(b.args) or a.params != b.params:
        return False
    if a.dtype is None or a.dtype == b.dtype or _are_like_floats(a.dtype, b.dtype) or a.op in _MOVING:
        return True
    return a.op in _ARITHMETIC and all(x.dtype == ops.INT or x.dtype.kind in "fc" for x in (a, b))


def _same_numbers(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays are equal, once the more precise is rounded as the other is."""
    if a.dtype == b.dtype:
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if a.dtype.kind in "fc" and b.dtype.kind in "fc":
        is_single = min(np.finfo(a.dtype).bits, np.finfo(b.dtype).bits) <= 32
        with np.errstate(over="ignore"):
            a, b = (x.astype(np.complex64 if is_single else np.complex128) for x in (a, b))
    return np.array_equal(a, b)


def one_step_loop(traced: TracedStep) -> Loop:
    """A loop for a single step, whose state enters as xs and leaves as ys, and so may change its dtype."""

    def make() -> Loop:
        inputs = iter(traced.step.inputs)
        consts = [next(inputs) for _ in traced.consts]
        return Loop.of(consts=consts, xs=inputs, ys=traced.step.outputs, masked=traced.masked)

    return remembered((one_step_loop, *traced.key), make)


def peel_first_step(
    request: Request, trace_first: Callable[[Request], TracedStep], run_rest: Callable[[Request], ScanResult]
) -> ScanResult:
    """Run each row's first step on its own, and the other steps as a scan from the state that it gives.

    Args:
        request: The scan, of one step or more.
        trace_first: Traces the step for the dtypes of ``init``, given a request for the first step alone.
        run_rest: Runs a request for the other steps.
    """
    lengths = request.lengths

    def run_first(head: Request) -> ScanResult:
        traced = trace_first(head)
        loop = one_step_loop(traced)
        if request.reverse and lengths is not None and not has_rows_first(loop, len(lengths)):
            raise TypeError(
                "the state changes its dtype in the first step, which with lengths and reverse=True needs a "
                "leading batch axis on each output; give init the dtypes in which the step returns it"
            )
        operands = [*traced.consts, *[x[None] for x in map(_as_array, traced.init)], *head.xs]
        operands += [] if head.lengths is None else [head.lengths]
        results = iter(run_loop(*operands, loop=loop, steps=1, memory=head.memory))
        state = []
        for dtype, weak in traced.returned:
            leaf = cast(next(results)[0], dtype)
            state.append(as_python_number(leaf) if weak and head.steps < request.steps else leaf)
        return head.state_structure.unflatten(state), traced.y_structure.unflatten(list(results))

    def run_untruncated(head: Request) -> ScanResult:
        return _run_in_two_parts(replace(head, truncate=None), 1, run_first, run_rest)

    # Run forwards on reversed inputs, every row's first step is at time 0.
    forwards = replace(request, xs=[_in_running_order(x, request) for x in request.xs], reverse=False)
    # The rest must start at a cut, since that is where its own count of steps starts.
    final, ys = _run_in_two_parts(forwards, request.truncate or request.steps, run_untruncated, run_rest)
    if lengths is not None:  # a row with no steps keeps its first state
        leaves = zip(pytree.leaves(final), request.init)
        final = request.state_structure.unflatten([where_running(lengths > 0, x, 0, h) for x, h in leaves])
    return final, pytree.map_leaves(lambda y: _in_running_order(y, request), ys)


def _as_array(x: Value) -> Value:
    return x if type(x) is Tracer else np.asarray(x)


def _run_in_two_parts(
    request: Request,
    count: int,
    run_head: Callable[[Request], ScanResult],
    run_tail: Callable[[Request], ScanResult],
) -> ScanResult:
    """Run a forward scan as its first ``count`` steps and the rest. With truncation, a cut lies between."""
    if count >= request.steps:
        return run_head(request)
    head = replace(request, xs=[x[:count] for x in request.xs], steps=count)
    tail = replace(request, xs=[x[count:] for x in request.xs], steps=request.steps - count)
    goes_on: Value = np.True_
    if request.lengths is not None:
        head.lengths, tail.lengths = (
            np.minimum(request.lengths, count),
            np.maximum(request.lengths - count, 0),
        )
        goes_on = request.lengths > count

    state, head_ys = run_head(head)
    tail.init = cut_gradient(goes_on, pytree.leaves(state)) if request.truncate else pytree.leaves(state)
    final, tail_ys = run_tail(tail)
    return final, pytree.map_leaves(lambda *parts: np.concatenate(parts), head_ys, tail_ys)


def _in_running_order(x: Value, request: Request) -> Value:
    """An array shaped (T, B, ...) with each row's steps in the order in which they run, or back again."""
    if not request.reverse:
        return x
    if request.lengths is None:
        return x[::-1].copy()
    t = np.arange(request.steps)[:, None]
    return np.take_along_axis(x, by_row(np.where(t < request.lengths, request.lengths - 1 - t, t), x), 0)
