"""From a function and one call's arguments to a graph, with all that the function read on the way.

``function`` calls ``trace`` when it has no program for a call, and hands the result to ``program``.
"""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Self

import numpy as np

from loopgrad import outside
from loopgrad.autodiff.rolling import LEAST_STEPS, roll_trace
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Graph, Node, ShapeAndType, Value, ancestors, make_node, placeholder
from loopgrad.graph.numpy_api.operands import is_weak, operand
from loopgrad.graph.source import TracingError, call_user, tracing_error, warn
from loopgrad.graph.trace import same_values
from loopgrad.graph.tracer import Tracer
from loopgrad.jitted.signature import STATIC, Tree
from loopgrad.jitted.state import State, WholeTrace, tracing
from loopgrad.outside.reads import Read
from loopgrad.outside.snapshots import is_atom
from loopgrad.outside.trust import is_trusted
from loopgrad.pytree import PyTree

SLOW_TO_COMPILE = 20_000  # operations outside scans, which take some ten seconds
_RUN_TIME = (
    "Under jit, arrays and numbers among the arguments are run-time values: choose between values with "
    "np.where, and list an argument that is a size or a switch in static_argnums."
)


@dataclass
class Traced:
    """One trace of a jitted function.

    The graph takes ``constants``, then the run-time values among the arguments, then the inputs of each of
    the ``states``. It gives the traced values in ``result``, then any values that are computed only for the
    errors that they may raise, then the outputs of each state.
    """

    graph: Graph
    constants: list[Value]
    """What the function closed over."""
    result: Tree
    states: list[State]
    reads: list[Read] = field(default_factory=list)
    """What must be unchanged for the graph to be right for a later call."""
    blind_spot: str | None = None
    """What the watcher could not follow. If there is any, the graph is right for this call alone."""

    def is_nested(self) -> bool:
        """Whether the function closes over values that a transformation round it is tracing.

        Its graph is then not compiled: the plain function must run, so that the transformation records it.
        """
        values = [*self.constants, *[read.value for read in self.reads]]
        return any(type(x) is Tracer and x.interpreter.open for x in values)

    def is_same_as(self, other: Self) -> bool:
        """Whether a second trace gave the same graph and constants, which shows that the function repeats."""
        return self.graph == other.graph and same_values(self._fixed_values(), other._fixed_values())

    def _fixed_values(self) -> list[Value]:
        """The values built into this trace: what it closed over, and results that depend on no argument."""
        return self.constants + [operand(x) for x in self.result.leaves() if type(x) is not Tracer]


def trace(f: Callable[..., PyTree], call: Tree) -> Traced:
    """Trace ``f`` under the watcher, and refuse it if it would not do the same again."""
    roots = [outside.Root(f, getattr(f, "__name__", "f")), *call.roots()]
    traced, watch = outside.trace_repeatably(partial(_trace_once, f, call), roots, outside.JITTED)
    traced.blind_spot = watch.blind_spot
    if watch.blind_spot is None:
        traced.reads = watch.reach.reads
    return traced


def trace_unwatched(f: Callable[..., PyTree], call: Tree) -> Traced:
    """Trace ``f`` for this one call, at about the cost of running it eagerly."""
    return _trace_once(f, call, None)


def _trace_once(f: Callable[..., PyTree], call: Tree, watch: outside.Watch | None) -> Traced:
    """Runs ``f`` on tracers in place of the call's run-time values, under ``watch`` if any, for its graph.

    It refuses a function that changes an argument in place, which a compiled program could not pass on.
    """
    with WholeTrace() as whole:
        given = [whole.input(operand(x).shape, operand(x).dtype, is_weak(x)) for x in call.leaves()]
        for x, plain in zip(given, call.leaves()):
            x.stands_for = type(plain)
        inputs = [x.node for x in given]
        args, kwargs = call.filled(iter(given))
        before = _layout(args, kwargs)

        run = partial(call_user, f, *args, **kwargs)
        outer = tracing.get()
        try:
            tracing.set(whole)
            result = Tree(run() if watch is None else watch.run(run))
        except (TypeError, ValueError, IndexError) as error:
            raise _with_advice(error) from None
        finally:
            tracing.set(outer)

        is_rebound = any(x.interpreter is not whole or x.node is not node for x, node in zip(given, inputs))
        if is_rebound or before != _layout(args, kwargs):
            raise tracing_error(
                "the jitted function changes an argument in place, which its caller would not see; write "
                "x = x + y in place of x += y, and make a new dict or list in place of assigning into one"
            )
        if watch is not None:
            _check_result(result, watch)
        states = list(whole.states.values())
        results = [whole.node(x) for x in result.leaves() if type(x) is Tracer]
        new_states = [whole.node(x) for state in states for x in state.outputs]
    checks = _stacked_if_many(
        [x for check in whole.unused_checks(results + new_states) for x in check.results]
    )
    inputs += [node for state in states for node in state.inputs]
    outputs = _with_loops_rolled(whole, inputs, results + checks + new_states)
    constants = pack_constants(whole.captured, outputs)
    graph = Graph([*constants, *inputs], outputs)
    return Traced(graph, list(constants.values()), result, states)


def _stacked_if_many(nodes: list[Node]) -> list[Node]:
    """The nodes, with those of one type stacked if a loop may have made them, so that they are one output."""
    by_type: dict[ShapeAndType, list[Node]] = {}
    for node in nodes:
        by_type.setdefault((node.shape, node.dtype), []).append(node)
    outputs = []
    for (shape, _), alike in by_type.items():
        if len(alike) < LEAST_STEPS:
            outputs += alike
        else:
            rows = [make_node(ops.RESHAPE, node, shape=(1, *shape)) for node in alike]
            outputs.append(make_node(ops.CONCATENATE, *rows, axis=0))
    return outputs


def _with_loops_rolled(whole: WholeTrace, inputs: list[Node], outputs: list[Node]) -> list[Node]:
    """The trace's outputs with its Python loops as scans, and a warning if very much is left unrolled."""
    graph = roll_trace(whole, inputs, outputs)
    if len(graph.nodes) > SLOW_TO_COMPILE:
        warn(
            f"this function has over {SLOW_TO_COMPILE:,} operations that do not repeat in the same way, so "
            "it is slow to compile; if they come from a Python loop, write it with lg.scan"
        )
    return graph.outputs


def _check_result(result: Tree, watch: outside.Watch) -> None:
    """Refuse a new object among the results, since every later call would be handed that same object."""
    for tree in result.walk():
        x = tree.value
        if tree.kind is STATIC and not (is_atom(x) or isinstance(x, Enum) or callable(x) or watch.knows(x)):
            raise tracing_error(
                "a jitted function returns arrays and numbers, in dicts, lists, tuples, named tuples "
                f"and layers, but this one returned a {type(x).__name__}"
            )


def _layout(*pytrees: PyTree) -> list[tuple[int, int]]:
    """A summary of some pytrees that changes if anything is put into one of them or taken out.

    It is compared before and after a trace, to catch a function that changes its arguments.
    """
    return [(id(tree.value), len(tree.children)) for tree in Tree(pytrees).walk()][1:]


def pack_constants(captured: dict[Node, Value], outputs: list[Node]) -> dict[Node, Value]:
    """The closed-over values that ``outputs`` need, with all the scalars of each type in one vector.

    The scalars stay inputs, so that other numbers need no other machine code, and one vector is quicker to
    pass than many scalars. Their nodes are rewritten in place::

        graph(a: float64[], b: float64[], x)         graph(v: float64[2], x)
          return a * x + b                     ->      return v[0] * x + v[1]
    """
    arrays: dict[Node, Value] = {}
    scalars: dict[np.dtype, list[Node]] = {}
    needed = ancestors(outputs)
    in_choices = {arg for node in needed if node.op in (ops.WHERE, ops.LESS) for arg in node.args}
    for node in needed:
        if node not in captured:
            continue
        value = captured[node]
        if node in in_choices and _marks_padding(value):
            node.op, node.value = CONSTANT, value
        elif node.shape or type(value) is Tracer:
            arrays[node] = value
        else:
            scalars.setdefault(node.dtype, []).append(node)
    for dtype, nodes in scalars.items():
        vector = placeholder((len(nodes),), dtype)
        arrays[vector] = np.array([captured[node] for node in nodes], dtype)
        for i, node in enumerate(nodes):
            node.op, node.params = ops.RESHAPE, {"shape": ()}
            node.args = (make_node(ops.SLICE, vector, index=(range(i, i + 1),)),)
    return arrays


def _marks_padding(x: Value) -> bool:
    """Whether ``x`` is the 0 or the column of step numbers in ``np.where(lg.mask(lengths, T), losses, 0)``.

    The compiler must see these as constants in order to prove that it can skip the padded steps.
    """
    if type(x) is Tracer:
        return False
    if not x.shape:
        return bool(x == 0)
    return x.dtype == ops.INT and x.shape[1:] == (1,) and np.array_equal(x[:, 0], np.arange(len(x)))


def _with_advice(error: Exception) -> Exception:
    """The error, with advice on ``static_argnums`` added if a run-time value was used as a plain one."""
    text = str(error)
    if isinstance(error, TracingError):
        is_about_arrays = "np.stack" in text or "np.zeros_like" in text or "total + x" in text
        if is_about_arrays or ("np.where" not in text and "plain value" not in text):
            return error
        kind = type(error)
    elif "Tracer" in text or "unsized object" in text:  # NumPy and Python only say that they expected none
        kind = TracingError
        lines = [
            f" (at {frame.f_code.co_filename}:{line})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not is_trusted(frame.f_globals.get("__name__"))
        ]
        text += "".join(lines[-1:])
    else:
        return error
    return kind(f"{text}. {_RUN_TIME}").with_traceback(error.__traceback__)
