"""Keeping in a step the operations that must run once in each step.

An operation on closed-over values alone goes to their interpreter, and so runs once, outside the loop. That
is wrong for a custom rule, which need not be linear: it would get the sum of every step's cotangent.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from loopgrad.graph.core import Op, Value
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import Tracer

_step: ContextVar[Trace | None] = ContextVar("step", default=None)
current_step = _step.get


@contextmanager
def stepping(trace: Trace | None) -> Iterator[None]:
    """A context in which ``trace`` records a step."""
    token = _step.set(trace)
    try:
        yield
    finally:
        _step.reset(token)


def has_custom_rule(op: Op, params: dict[str, Any]) -> bool:
    if "loop" in params:
        return any(has_custom_rule(node.op, node.params) for node in params["loop"].step.nodes)
    return op.stage is not None


def keeping_step(op: Op, args: Sequence[Value], params: dict[str, Any]) -> Trace | None:
    """The step that must record this operation, although all its operands come from outside."""
    if (trace := _step.get()) is None:
        return None
    levels = [x.interpreter.level for x in args if type(x) is Tracer]
    return trace if levels and max(levels) < trace.level and has_custom_rule(op, params) else None


class Unhoisted(Op):
    """An operation that stays in the step that calls it, if it holds a custom rule."""

    def __call__(self, *args: Value, **params: Any) -> Any:
        trace = keeping_step(self, args, params)
        return trace.apply(self, args, params) if trace else super().__call__(*args, **params)
