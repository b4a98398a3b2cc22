"""``while_loop``: traces a user's condition and body into a loop that stops (``stopping.py``), and runs it.

The body is traced as the step of a scan is, so the state's dtypes settle and side effects are refused in the
same way. Under ``interpreted``, for ``show``, and for a body that needs its values, it is a Python loop.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from loopgrad import compiler, outside, pytree
from loopgrad.autodiff.control.stopping import Iteration, run_stopping, stopping_loop
from loopgrad.autodiff.custom import as_python_number
from loopgrad.autodiff.loop_cache import remembered
from loopgrad.autodiff.promotion import promotion_matters
from loopgrad.autodiff.scan_args import Request, make_request, whole_number
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.scanning import current_runner, intercept
from loopgrad.autodiff.step_tracing import TracedStep, trace_once, trace_step
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Value
from loopgrad.graph.loop import MOST_STEPS_PER_PASS, Loop
from loopgrad.graph.numpy_api.operands import cast, is_weak, operand
from loopgrad.graph.source import NeedsValues, call_user, warn
from loopgrad.graph.trace import Trace, innermost_trace
from loopgrad.graph.tracer import Tracer, concrete
from loopgrad.pytree import PyTree

MOST_STEPS = 2**56  # stands for any larger ``max_steps``, and leaves room in an int64


def while_loop(
    cond_fun: Callable[[PyTree], PyTree],
    body_fun: Callable[[PyTree], PyTree],
    init: PyTree,
    *,
    max_steps: int = 100_000,
) -> PyTree:
    """Repeat a function for as long as a condition holds, as machine code, forward and backward.

    It equals this Python loop, and can be differentiated in both modes, to any order:

    ```python
    state = init
    while cond_fun(state):
        state = body_fun(state)
    return state
    ```

    Both functions are traced, as the step of a ``scan`` is: they may close over weights and hold other
    loops, but cannot branch on a value in Python, draw from a generator or change anything outside
    themselves. Under ``vmap`` each example stops by itself. The derivative is that of the steps which were
    taken, and time and memory follow those, not ``max_steps``.

    Args:
        cond_fun: A function from the state to one boolean.
        body_fun: A function from the state to the next, with the same structure and shapes.
        init: The first state, any pytree of arrays and numbers. Each leaf is cast to a dtype that also holds
            what ``body_fun`` returns for it.
        max_steps: The most steps that the loop may take.

    Returns:
        The first state for which ``cond_fun`` is false.

    Raises:
        RuntimeError: If ``cond_fun`` is still true after ``max_steps`` steps.
        TypeError: If a function has a side effect, the state changes its structure, or it changes its dtype
            in a way that bears on the result.
        ValueError: If the state changes its shape, ``cond_fun`` gives more than one value, or ``max_steps``
            is not a positive whole number.

    Examples:
        A square root by Newton's method, and its derivative:

        >>> def root(a):
        ...     return lg.while_loop(lambda x: abs(x * x - a) > 1e-12, lambda x: (x + a / x) / 2, a)
        >>> print(round(root(4.0), 9), round(lg.grad(root)(4.0), 9))
        2.0 0.25
    """
    max_steps = min(whole_number("max_steps", max_steps, least=1), MOST_STEPS)
    request = make_request(lambda state, _: (body_fun(state), None), init, None, 1, None, False, None, None)
    test = replace(request, step=lambda state, _: (state, predicate(cond_fun(state), "cond_fun's result")))
    taken = 0
    if current_runner() is not None:
        state, taken, has_ended = _python_loop(cond_fun, request, max_steps)
        if has_ended:
            return _result(request, state)
        request, test = replace(request, init=state), replace(test, init=state)

    try:
        with intercept(None):  # a scan in the body is part of the body
            body = trace_step(request, function=body_fun)
            dtypes_matter = _dtypes_matter(request, body)
            condition = outside.trace_step_repeatably(cond_fun, lambda: trace_once(test, body.types, Trace()))
    except NeedsValues as error:
        state, _, has_ended = _python_loop(cond_fun, request, max_steps, taken)
        if not has_ended:
            raise
        warn(f"this while_loop is not compiled and runs as a slow Python loop, because {error}")
        return _result(request, state)
    if dtypes_matter:
        raise TypeError(
            "the state of this while_loop changes its dtype, and the body computes otherwise for it; "
            "give init the dtypes that body_fun returns"
        )
    return _result(request, _run_traced(body, condition, taken, max_steps, request.memory))


def _dtypes_matter(request: Request, body: TracedStep) -> bool:
    """Whether casting ``init`` would change what the body computes. A Python number just takes its dtype."""
    if not promotion_matters(request, body):
        return False
    init = list(request.init)
    for i, (promoted, kind) in enumerate(zip(body.init, body.types)):
        if is_weak(init[i]):
            init[i] = as_python_number(promoted) if kind.weak else promoted
    request = replace(request, init=init)
    return promotion_matters(request, trace_step(request))


def predicate(x: PyTree, name: str) -> Value:
    """A condition as one boolean. A number is true unless it is 0. ``name`` is what an error calls it."""
    if not isinstance(x, Tracer | np.ndarray | np.generic | int | float):
        raise TypeError(f"{name} must be one boolean, not a {type(x).__name__}")
    flag = operand(x)
    if flag.shape:
        raise ValueError(
            f"{name} must be one boolean, but has the shape {flag.shape}; reduce it with np.any or np.all, "
            "or write the function for one example and use lg.vmap, under which each decides for itself"
        )
    return cast(flag, ops.BOOL)


def known(flag: Value) -> bool | None:
    """The value of a boolean, or None where it has none yet: in a step, or under ``jit`` or ``vmap``."""
    value = concrete(flag)
    return None if value is None or innermost_trace([flag]) is not None else bool(value)


def _too_many_steps(max_steps: int) -> str:
    return (
        f"while_loop has taken max_steps={max_steps} steps, and cond_fun is still true; "
        "check that the loop ends, or raise max_steps"
    )


def _python_loop(
    cond_fun: Callable[[PyTree], PyTree], request: Request, max_steps: int, taken: int = 0
) -> tuple[list[Value], int, bool]:
    """Step in Python while the condition has a value. Gives the state, the steps, and whether it ended."""
    state = request.init
    while True:
        # The functions get copies, since they may assign into their arrays.
        result = call_user(cond_fun, request.state_structure.unflatten(_copies(state)))
        goes_on = known(predicate(result, "cond_fun's result"))
        if not goes_on:
            return _copies(state), taken, goes_on is not None
        if taken == max_steps:
            raise RuntimeError(_too_many_steps(max_steps))
        state, _, _ = request.call(_copies(state), [])
        taken += 1


def _copies(leaves: list[Value]) -> list[Value]:
    """Copies of the arrays of a state, since the user's functions may assign into what they are given."""
    return [x.copy() if hasattr(x, "shape") else x for x in leaves]


def _result(request: Request, state: list[Value]) -> PyTree:
    """The state as a pytree, with NumPy scalars for single numbers."""
    leaves = [x if type(x) is Tracer else operand(x)[()] for x in state]
    return pytree.unflatten(request.state_structure, leaves)


def _run_traced(
    body: TracedStep, condition: TracedStep, taken: int, max_steps: int, memory: int
) -> list[Value]:
    """Run the loop from ``body.init``, after ``taken`` steps in Python. Gives the last state's leaves."""
    test = Graph(condition.step.inputs, condition.step.outputs[-1:])
    error = RuntimeError, _too_many_steps(max_steps)

    def within_limit(goes_on: Value, count: Value) -> Value:
        # The flag itself is checked, so that no program that uses the loop can drop the check.
        return ops.CHECK(ops.OR(count < max_steps, ops.NOT(goes_on)), goes_on, error=error)

    def iterate(consts: list[Value], carried: list[Value]) -> Iteration:
        count, *state = carried
        state = body.step(*consts[: len(body.consts)], *state)
        (goes_on,) = test(*consts[len(body.consts) :], *state)
        return Iteration([count + 1, *state], within_limit(goes_on, count + 1))

    (starts,) = test(*condition.consts, *body.init)
    if taken:
        starts = within_limit(starts, np.int64(taken))
    consts, carried = [*body.consts, *condition.consts], [np.int64(taken), *body.init]
    key = (while_loop, body.key, condition.key, max_steps)
    loop: Loop = remembered(key, lambda: stopping_loop(iterate, consts, carried))
    if reason := compiler.unsupported_reason(loop):
        warn(f"this while_loop is not compiled and runs as a slow NumPy loop, because {reason}")
    steps = max_steps + -max_steps % MOST_STEPS_PER_PASS  # so that the compiler may run whole passes
    carried, _ = run_stopping(SCAN, loop, consts, carried, starts, steps, memory)
    return carried[1:]
