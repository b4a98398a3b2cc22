"""From a function and one call's arguments to a graph, with all that the function read on the way."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from loopgrad import outside
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Value, ancestors, made, placeholder
from loopgrad.graph.numpy_api.operands import is_weak, operand
from loopgrad.graph.source import TracingError, call_user, tracing_error
from loopgrad.graph.trace import same_values
from loopgrad.graph.tracer import Tracer
from loopgrad.jitted.signature import STATIC, Tree
from loopgrad.jitted.state import State, WholeTrace, tracing
from loopgrad.outside.reach import TRUSTED, package
from loopgrad.outside.reads import is_atom

_RUN_TIME = (
    "Under jit, arrays and numbers among the arguments are run-time values: choose between values with "
    "np.where, and list an argument that is a size or a switch in static_argnums."
)


@dataclass
class Traced:
    """The graph takes ``constants``, the arguments' values and the states' inputs.

    It gives the traced values in ``result``, and then the states' outputs.
    """

    graph: Graph
    constants: list[Value]
    result: Tree
    states: list[State]
    watch: outside.Watch

    def is_nested(self) -> bool:
        """Whether the function closes over values that a transformation round it is tracing."""
        values = [*self.constants, *[read.value for read in self.watch.reach.reads]]
        return any(type(x) is Tracer and x.interpreter.open for x in values)


def trace(f: Callable[..., Any], call: Tree) -> Traced:
    """Refuses a function that would not do the same again."""
    first = _watched(f, call)
    if not (first.watch.changes() or first.watch.drawn or first.watch.doubtful):
        return first
    # What changed may have been a cache. If a second run changes nothing, no later one would.
    second = _watched(f, call)
    changes = second.watch.changes()
    if changes or second.watch.drawn or first.graph != second.graph or not _alike(first, second):
        raise second.watch.refuse(
            changes,
            "the jitted function",
            "it is traced once and not run at every call; return what should be kept, and pass noise in "
            "or draw it with lg.random",
        )
    return second


def _alike(first: Traced, second: Traced) -> bool:
    plain = [[operand(x) for x in one.result.leaves() if type(x) is not Tracer] for one in (first, second)]
    return same_values(first.constants + plain[0], second.constants + plain[1])


def _watched(f: Callable[..., Any], call: Tree) -> Traced:
    watch = outside.Watch([(f, getattr(f, "__name__", "f")), *[(x, "argument") for x in call.statics()]])
    with WholeTrace() as whole:
        given = [whole.input(operand(x).shape, operand(x).dtype, is_weak(x)) for x in call.leaves()]
        for x, plain in zip(given, call.leaves()):
            x.stands_for = type(plain)
        inputs = [x.node for x in given]
        args, kwargs = call.filled(iter(given))
        before = _shape(args, kwargs)
        token = tracing.set(whole)
        try:
            result = Tree(watch.run(partial(call_user, f, *args, **kwargs)))
        except (TypeError, ValueError, IndexError) as error:
            raise _explained(error) from None
        finally:
            tracing.reset(token)
        if before != _shape(args, kwargs) or any(
            x.interpreter is not whole or x.node is not node for x, node in zip(given, inputs)
        ):
            raise tracing_error(
                "the jitted function changes an argument in place, which its caller would not see; write "
                "x = x + y in place of x += y, and make a new dict or list in place of assigning into one"
            )
        for tree in result.walk():
            x = tree.value
            if tree.kind is STATIC and not (is_atom(x) or callable(x) or watch.knows(x)):
                raise tracing_error(
                    "a jitted function returns arrays and numbers, in dicts, lists, tuples, named tuples "
                    f"and layers, but this one returned a {type(x).__name__}"
                )
            if tree.kind is STATIC and type(x) is str and "Tracer(" in x:
                raise tracing_error(
                    "the jitted function returns text made from a run-time value, which has no digits while "
                    "it is traced; return the value, and format it outside"
                )
        states = list(whole.states.values())
        results = [x for x in result.leaves() if type(x) is Tracer]
        outputs = [whole.node(x) for x in results + [x for state in states for x in state.outputs]]
    constants = packed(whole.captured, outputs)
    graph = Graph([*constants, *inputs, *[node for state in states for node in state.inputs]], outputs)
    return Traced(graph, list(constants.values()), result, states, watch)


def _shape(*nest: Any) -> list[tuple[int, int]]:
    """Changes if anything is put into the nest or taken out."""
    return [(id(tree.value), len(tree.children)) for tree in Tree(nest).walk()][1:]


def packed(captured: dict[Node, Value], outputs: list[Node]) -> dict[Node, Value]:
    """What the outputs need of ``captured``, with all numbers of one type in one vector.

    They stay inputs, so that other numbers need no other machine code; one vector is passed sooner than many.
    """
    arrays: dict[Node, Value] = {}
    numbers: dict[np.dtype, list[Node]] = {}
    needed = ancestors(outputs)
    choices = {arg for node in needed if node.op in (ops.WHERE, ops.LESS) for arg in node.args}
    for node in needed:
        if node in captured and node in choices and _marks_padding(captured[node]):
            node.op, node.value = CONSTANT, captured[node]
        elif node in captured and (node.shape or type(captured[node]) is Tracer):
            arrays[node] = captured[node]
        elif node in captured:
            numbers.setdefault(node.dtype, []).append(node)
    for dtype, nodes in numbers.items():
        vector = placeholder((len(nodes),), dtype)
        arrays[vector] = np.array([captured[node] for node in nodes], dtype)
        for i, node in enumerate(nodes):
            node.op, node.params = ops.RESHAPE, {"shape": ()}
            node.args = (made(ops.SLICE, vector, index=(range(i, i + 1),)),)
    return arrays


def _marks_padding(x: Value) -> bool:
    """Whether it is 0, or a mask's column of steps: what the compiler must see in order to skip padding."""
    if type(x) is Tracer or not x.shape:
        return type(x) is not Tracer and x == 0
    return x.dtype == ops.INT and x.shape[1:] == (1,) and np.array_equal(x[:, 0], np.arange(len(x)))


def _explained(error: Exception) -> Exception:
    """The error, with the fix if a run-time value was taken for a plain one."""
    text = str(error)
    if isinstance(error, TracingError):
        if "np.where" not in text and "plain value" not in text:
            return error
    elif (
        "Tracer" in text or "unsized object" in text
    ):  # NumPy and Python say only that they did not expect one
        lines = [
            f" (at {frame.f_code.co_filename}:{line})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if package(frame.f_globals.get("__name__")) not in TRUSTED
        ]
        text += "".join(lines[-1:])
    else:
        return error
    kind = type(error) if isinstance(error, TracingError) else TracingError
    return kind(f"{text}. {_RUN_TIME}").with_traceback(error.__traceback__)
