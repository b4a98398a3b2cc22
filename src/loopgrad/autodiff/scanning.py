"""``scan``: a step run through time. This module chooses how each call runs.

The usual way is to check the arguments (``scan_args.py``), trace the step into a loop (``step_tracing.py``)
and call the primitive ``SCAN`` on it (``scan_op.py``), which compiles and differentiates it. The other ways:

- A step that needs its values cannot be traced, and runs as a Python loop (``stepwise.py``).
- A short scan inside another step is unrolled into that step (``plain_loop.py``).
- A first step that computes otherwise than the rest, because of the state's dtype, runs apart
  (``promotion.py``).
- ``interpreted``, ``show`` and the exports put a **runner** of their own in place with ``intercept``.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from loopgrad import compiler
from loopgrad.autodiff.hoisting import keeping_step
from loopgrad.autodiff.masking import has_rows_first, is_nested, refuse_interaction, run_loop
from loopgrad.autodiff.plain_loop import plain_loop
from loopgrad.autodiff.promotion import peel_first_step, promotion_matters
from loopgrad.autodiff.rolling import MOST_UNROLLED
from loopgrad.autodiff.scan_args import (
    DEFAULT_MEMORY,
    Request,
    ScanResult,
    Step,
    checked_when_run,
    make_request,
)
from loopgrad.autodiff.scan_op import SCAN, warn_not_compiled
from loopgrad.autodiff.step_tracing import LEAST_ROLLED, TracedStep, trace_step
from loopgrad.autodiff.stepwise import uncompiled
from loopgrad.graph.core import Shape, Value, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.graph.source import NeedsValues
from loopgrad.graph.trace import Trace, innermost_trace, to_graph
from loopgrad.graph.tracer import Tracer, is_explaining
from loopgrad.pytree import PyTree

Runner = Callable[[Request], ScanResult]
_runner: ContextVar[Runner | None] = ContextVar("runner", default=None)
current_runner = _runner.get
"""Gives the runner that intercepts scans, or None."""


def scan(
    step: Step,
    init: PyTree,
    xs: PyTree = None,
    *,
    steps: int | None = None,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
    truncate: int | None = None,
    memory: float | None = None,
) -> tuple[PyTree, PyTree]:
    """Run a step through time as machine code, forward and backward.

    It equals this Python loop, and can be differentiated to any order:

    ```python
    state, ys = init, []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, np.stack(ys)
    ```

    The step is **traced**: it is called a few times with shapes and no values, and not once for each time.
    So it cannot branch on a value (write ``np.where`` or ``lg.cond``), draw from a generator (carry an
    ``lg.random`` key) or change anything outside itself. It may close over weights, arrays and numbers, and
    may hold scans, ``lg.while_loop`` and gradients of its own. To see its values, run it under
    ``lg.interpreted()``.

    Args:
        step: A function from ``(state, x)`` to ``(state, y)``. Each is any pytree, and ``y`` may be None. The
            state must keep its structure and its shapes.
        init: The first state, with leaves shaped (B, ...). Unbatched shapes and Python numbers work too.
        xs: The inputs, time first, with leaves shaped (T, B, ...). If None, the step gets None for ``x``.
        steps: The number of steps T, where there is no ``xs``.
        lengths: Integers shaped (B,), from 0 to T, in any order. Each row gives what it would give alone.
            Past its length a row is skipped: its state stands still, its ``ys`` are 0, and its padding may
            hold anything. Rows may not interact, as in ``h - h.mean(axis=0)``, but ``y`` may be a sum or a
            mean over the rows, which then covers those that are running. Shapes, such as ``len(x)``, and
            closed-over arrays stay those of the whole batch.
        reverse: Whether each row runs from its own last step to step 0. ``ys`` keep the order of ``xs``.
        truncate: For truncated BPTT, a number of steps k. The state flows on, but its gradient is cut on
            entering a row's own steps k, 2k, ...
        memory: The bytes that the backward pass may hold. Past that, stretches of time are recomputed, with
            the same gradients. Inputs, outputs and their gradients come on top. The default is a quarter of
            the machine's memory, or of a cgroup's or ``ulimit``'s limit.

    Returns:
        ``(final, ys)``: the last state, and the outputs stacked along a new first axis, shaped (T, B, ...).

    Raises:
        TypeError: If the step branches on a value, has a side effect, or does not return a pair with a state
            of the structure that it was given.
        ValueError: If the leaves of ``xs`` disagree on T, the state changes its shape, an option is out of
            range, or rows interact although they have ``lengths``.

    Examples:
        A running sum, and the same for two rows of which the second ends early:

        >>> def step(total, x):
        ...     return total + x, total + x
        >>> final, ys = lg.scan(step, 0.0, np.array([1.0, 2.0, 3.0]))
        >>> print(final, ys)
        6.0 [1. 3. 6.]
        >>> final, ys = lg.scan(step, np.zeros(2), np.ones((3, 2)), lengths=[3, 1])
        >>> final, ys[:, 1]
        (array([3., 1.]), array([1., 0., 0.]))
    """
    runner = _runner.get() or compiled
    return runner(make_request(step, init, xs, steps, lengths, reverse, truncate, memory))


@contextmanager
def intercept(runner: Runner | None) -> Iterator[None]:
    """A context in which every scan is handed to ``runner``. None restores the usual way."""
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


def interpreted() -> AbstractContextManager[None]:
    """Run every scan as the plain Python loop, and ``jit`` as the plain function, for debugging.

    The step is then called once for each time, so ``print`` and debuggers see its values. With ``lengths``
    it gets traced values that print as numbers. Results and gradients are the same, to rounding.

    Returns:
        A context manager.

    Examples:
        >>> def step(h, x):
        ...     print(h)
        ...     return h + x, None
        >>> with lg.interpreted():
        ...     final, _ = lg.scan(step, 0.0, np.ones(2))
        0.0
        1.0
    """
    return intercept(_interpret)


def _interpret(request: Request) -> ScanResult:
    """The runner of ``interpreted``. With no steps, only a trace can tell the shapes of the ys."""
    return uncompiled(request) if request.steps else compiled(request)


def compiled(request: Request) -> ScanResult:
    """The usual runner. A step that cannot be traced runs as a Python loop, with a warning."""
    try:
        traced = trace_step(request)
    except NeedsValues as error:
        if request.steps == 0:
            raise
        reason = str(error)
    else:
        if promotion_matters(request, traced):
            return peel_first_step(request, lambda _: traced.first or traced, compiled)
        return run_traced(request, traced)
    result = uncompiled(request)
    warn_not_compiled(reason)
    return result


def run_traced(request: Request, traced: TracedStep) -> ScanResult:
    """Run a scan whose step has been traced."""
    loop, operands = traced.loop, [*traced.consts, *traced.init, *request.xs]
    lengths = [] if request.lengths is None else [request.lengths]
    if not (loop.masked and is_nested(loop)):
        refuse_interaction(loop)
        outer = innermost_trace(operands + lengths) or keeping_step(SCAN, operands, {"loop": loop})
        if outer is not None and not outer.keeps_loops:  # this scan is inside another's step
            if _should_unroll(request, traced, outer):
                return plain_loop(request)
            lengths = [checked_when_run(n, request.steps) for n in lengths]
    if reason := compiler.unsupported_reason(loop):
        warn_not_compiled(reason)
    results = run_loop(
        *operands, *lengths, loop=loop, steps=request.steps, memory=request.memory, truncate=request.truncate
    )
    carries, ys, _ = loop.split_outputs(results)
    final = []
    for carry, (dtype, weak) in zip(carries, traced.returned):
        leaf = carry if weak else cast(carry, dtype)
        final.append(leaf if leaf.shape or type(leaf) is Tracer else leaf[()])
    return request.state_structure.unflatten(final), traced.y_structure.unflatten(ys)


def _should_unroll(request: Request, traced: TracedStep, outer: Trace) -> bool:
    """Whether to unroll a scan into the step that ``outer`` records, where it is fused with the rest."""
    loop = traced.loop
    if request.lengths is not None and not has_rows_first(loop, len(request.lengths)):
        return False  # the plain loop could not leave finished rows out of such an output
    # A step whose own Python loop has been rolled looks small, but each call of it would record all of that.
    size = traced.operations if traced.operations >= LEAST_ROLLED else len(loop.step.nodes)
    added, most = request.steps * max(size, 1), MOST_UNROLLED
    if outer.has_lengths and loop.rows and loop.rows.sums:  # only unrolled can these leave idle rows out
        most *= 10
    return 0 < added <= most and len(outer.nodes) + added <= 4 * most


def fused(f: Callable[..., Value], *args: Value) -> Value:
    """``f(*args)`` in one pass of machine code, as a scan with no state over the first axis of each argument.

    ``f`` is one of our own functions, which closes over nothing and so need be traced only once. Where the
    call is itself being traced or shown, it is plain ``f``.
    """
    if _runner.get() is not None or is_explaining() or innermost_trace(args) is not None:
        return f(*args)
    loop = _stateless_loop(f, *[(x.shape[1:], x.dtype) for x in args])
    if compiler.unsupported_reason(loop):
        return f(*args)
    return SCAN(*args, loop=loop, steps=len(args[0]), memory=DEFAULT_MEMORY)[0]


@lru_cache(64)
def _stateless_loop(f: Callable[..., Value], *types: tuple[Shape, np.dtype]) -> Loop:
    """The loop whose step is ``y = f(*xs)``, for xs of these shapes and dtypes."""
    step, _ = to_graph(lambda *xs: [f(*xs)], [placeholder(*kind) for kind in types], fixed=True)
    return Loop.of(xs=step.inputs, ys=step.outputs)
