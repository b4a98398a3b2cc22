"""Keeping ``custom_vjp`` calls inside the step that makes them.

An operation on closed-over values alone goes to the interpreter of those values. It is thereby **hoisted**:
it runs once, outside the loop. That is wrong for a custom rule, which need not be linear. One that clips its
cotangent would clip the sum over all steps, where the Python loop clips each step's own. So this module
knows which step is being traced, and has that step record such a call.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from loopgrad.autodiff.tape import Params
from loopgrad.graph.core import Op, Value
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import Tracer

_step: ContextVar[Trace | None] = ContextVar("step", default=None)
current_step = _step.get
"""Gives the trace of the innermost step that is being traced, or None."""


@contextmanager
def stepping(trace: Trace | None) -> Iterator[None]:
    """A context in which ``trace`` records a step. With None, no step is being traced."""
    token = _step.set(trace)
    try:
        yield
    finally:
        _step.reset(token)


def has_custom_rule(op: Op, params: Params) -> bool:
    """Whether an operation is a custom function, or a loop that calls one.

    Only such a call has a ``stage`` rule, which traces its Python functions.
    """
    if "loop" in params:
        return any(has_custom_rule(node.op, node.params) for node in params["loop"].step.nodes)
    return op.stage is not None


def keeping_step(op: Op, args: Sequence[Value], params: Params) -> Trace | None:
    """The step that must record this operation although all its operands come from outside, if any must."""
    if (trace := _step.get()) is None:
        return None
    levels = [x.interpreter.level for x in args if type(x) is Tracer]
    would_be_hoisted = bool(levels) and max(levels) < trace.level
    return trace if would_be_hoisted and has_custom_rule(op, params) else None


class Unhoisted(Op):
    """An operation that stays in the step that calls it, if it holds a custom rule."""

    def __call__(self, *args: Value, **params: Any) -> Value:
        trace = keeping_step(self, args, params)
        return trace.apply(self, args, params) if trace else super().__call__(*args, **params)
