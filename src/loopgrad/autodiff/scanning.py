"""``scan``: a step run through time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from loopgrad import compiler
from loopgrad.autodiff import scan_args
from loopgrad.autodiff.hoisting import keeping_step
from loopgrad.autodiff.masking import is_nested, refuse_interaction, run_loop
from loopgrad.autodiff.plain_loop import plain_loop
from loopgrad.autodiff.scan_args import Request, checked_when_run
from loopgrad.autodiff.scan_op import SCAN, warn_not_compiled
from loopgrad.autodiff.step_tracing import TracedStep, trace_step
from loopgrad.autodiff.stepwise import uncompiled
from loopgrad.graph.core import Shape, Value, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.graph.source import NeedsValues
from loopgrad.graph.trace import Trace, innermost_trace, to_graph
from loopgrad.graph.tracer import Tracer, is_watched

MOST_UNROLLED = 500  # operations that a scan inside a step may add to it; at 1,000 a loop is faster

Runner = Callable[[Request], tuple[Any, Any]]
_runner: ContextVar[Runner | None] = ContextVar("runner", default=None)
current_runner = _runner.get


def scan(
    step: Callable[[Any, Any], Any],
    init: Any,
    xs: Any = None,
    *,
    steps: int | None = None,
    lengths: Any = None,
    reverse: bool = False,
    truncate: int | None = None,
    memory: int | None = None,
) -> tuple[Any, Any]:
    """The loop ``state, y = step(state, x)`` over axis 0 of ``xs``, compiled. Gives ``(final, ys)``.

    Leaves of ``xs`` are ``(T, B, ...)`` and of ``init`` ``(B, ...)``; unbatched shapes work too.
    ``steps`` serves where there is no ``xs``. Past its entry in ``lengths`` a row's state stands still and
    its ``ys`` are 0. With ``reverse`` each row runs from its own last step. ``truncate=k`` cuts the state's
    gradient on entering a row's steps k, 2k, ... Past ``memory`` bytes, the backward pass recomputes.
    """
    return (_runner.get() or compiled)(
        scan_args.request(step, init, xs, steps, lengths, reverse, truncate, memory)
    )


@contextmanager
def intercept(runner: Runner | None) -> Iterator[None]:
    """Hand every scan to ``runner``. None restores the usual way."""
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


def interpreted() -> Any:
    """A context in which every scan runs as the plain Python loop and ``jit`` does nothing,
    for ``print`` and debuggers."""
    return intercept(_interpret)


def fused(f: Callable[..., Value], *args: Value) -> Value:
    """``f(*args)`` in one pass of machine code, as a scan with no state over the first axis of each argument.

    ``f`` is one of our own functions, which closes over nothing and so need be traced only once.
    """
    if _runner.get() is not None or is_watched() or innermost_trace(args) is not None:
        return f(*args)
    loop = _stateless(f, *[(x.shape[1:], x.dtype) for x in args])
    if compiler.unsupported_reason(loop):
        return f(*args)
    return SCAN(*args, loop=loop, steps=len(args[0]), memory=scan_args.DEFAULT_MEMORY)[0]


@lru_cache(64)
def _stateless(f: Callable[..., Value], *kinds: tuple[Shape, Any]) -> Loop:
    step, _ = to_graph(lambda *xs: [f(*xs)], [placeholder(*kind) for kind in kinds], fixed=True)
    return Loop.of(xs=step.inputs, ys=step.outputs)


def _interpret(request: Request) -> tuple[Any, Any]:
    return uncompiled(request) if request.steps else compiled(request)


def compiled(request: Request) -> tuple[Any, Any]:
    try:
        traced = trace_step(request)
    except NeedsValues as error:
        if request.steps == 0:
            raise
        reason = str(error)
    else:
        return run(request, traced)
    result = uncompiled(request)
    warn_not_compiled(reason)
    return result


def _is_short(steps: int, loop: Loop, outer: Trace) -> bool:
    """Whether to unroll a loop into the step that holds it, where it is fused with the rest."""
    added, most = steps * max(len(loop.step.nodes), 1), MOST_UNROLLED
    if outer.has_lengths and loop.rows and loop.rows.sums:  # only unrolled can these leave idle rows out
        most *= 10
    return 0 < added <= most and len(outer.nodes) + added <= 4 * most


def run(request: Request, traced: TracedStep) -> tuple[Any, Any]:
    """Finish a scan whose step has been traced."""
    loop, operands = traced.loop, [*traced.consts, *traced.init, *request.xs]
    lengths = [] if request.lengths is None else [request.lengths]
    truncate = request.truncate and min(request.truncate, 2**62)
    if not (loop.masked and is_nested(loop)):
        refuse_interaction(loop)
        outer = innermost_trace(operands + lengths) or keeping_step(SCAN, operands, {"loop": loop})
        if outer is not None and not outer.keeps_loops and _is_short(request.steps, loop, outer):
            return plain_loop(request)
        if outer is not None and not outer.keeps_loops:
            lengths = [checked_when_run(n, request.steps) for n in lengths]
    if reason := compiler.unsupported_reason(loop):
        warn_not_compiled(reason)
    options: dict[str, Any] = {
        "loop": loop,
        "steps": request.steps,
        "memory": request.memory,
        "truncate": truncate,
    }
    results = run_loop(*operands, *lengths, **options)
    final, ys, _ = loop.split_outputs(results)
    final = [x if weak else cast(x, dtype) for x, (dtype, weak) in zip(final, traced.returned)]
    final = [x if x.shape or type(x) is Tracer else x[()] for x in final]
    return request.state_structure.unflatten(final), traced.y_structure.unflatten(ys)
