"""From a user's step to a ``Loop``: tracing it until the state's types settle, and refusing side effects.

``scanning.py`` calls ``trace_step`` on every scan. The step runs on traced values, and what it closes over
becomes the loop's consts. Loops are cached by their graph, so a step that computes the same thing again gets
the same loop, with its derivatives and its machine code.
"""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from loopgrad import outside, pytree
from loopgrad.autodiff.hoisting import stepping
from loopgrad.autodiff.loop_cache import remembered
from loopgrad.autodiff.rolling import MOST_UNROLLED, roll_trace
from loopgrad.autodiff.scan_args import Request, shape_of
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Value, ancestors, cached_property, fingerprint
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import cast, is_weak, operand
from loopgrad.graph.running_rows import tracking_rows
from loopgrad.graph.source import NeedsValues, tracing_error, user_line, warn
from loopgrad.graph.trace import Trace, same_values
from loopgrad.graph.tracer import is_array, watch

LEAST_ROLLED = 2 * MOST_UNROLLED  # operations of a Python loop in a step, from which a scan runs as fast


class StateType(NamedTuple):
    """The type of a leaf of the state. It is ``weak`` if the leaf is a Python number, whose dtype adapts."""

    dtype: np.dtype
    weak: bool


@dataclass
class TracedStep:
    """One trace of a step, with the operands that go with it.

    Attributes:
        step: The graph from (consts, state, xs) to (state, ys). Each leaf of the state leaves it in the
            common type of ``types`` and ``returned``.
        reverse: Whether the scan runs backwards.
        masked: Whether the scan has lengths.
        consts: The values that the step closes over.
        init: The leaves of the first state, cast to ``types``.
        y_structure: The structure of the step's y.
        types: The types in which the step was given its state.
        returned: The types in which it returned its state.
        key: Equal for traces that make the same loop.
        operations: How many operations one call of the step records.
        first: The trace for the types of the user's ``init``, if this one is for promoted types.
    """

    step: Graph
    reverse: bool
    masked: bool
    consts: list[Value]
    init: list[Value]
    y_structure: pytree.Structure
    types: list[StateType]
    returned: list[StateType]
    key: tuple[Hashable, ...]
    operations: int
    first: "TracedStep | None" = None

    def is_same_as(self, other: "TracedStep") -> bool:
        """Whether two traces make the same loop, and closed over the same values."""
        return self.key == other.key and same_values(self.consts, other.consts)

    @cached_property
    def loop(self) -> Loop:
        """The step with its ports. It is made on demand, since most calls find an equal loop in the cache."""
        inputs, outputs = iter(self.step.inputs), iter(self.step.outputs)
        return Loop.of(
            consts=[next(inputs) for _ in self.consts],
            carries=[(next(inputs), next(outputs)) for _ in self.init],
            xs=inputs,
            ys=outputs,
            reverse=self.reverse,
            masked=self.masked,
        )


def type_of(x: Value) -> StateType:
    """The type of an array or a Python number."""
    return StateType(operand(x).dtype, is_weak(x))


def common_type(a: StateType, b: StateType) -> StateType:
    """The type that holds both, by NumPy's rules."""
    if a == b:
        return a
    examples = [dtype.type(0).item() if weak else dtype for dtype, weak in (a, b)]
    return StateType(np.result_type(*examples), a.weak and b.weak)


def trace_once(request: Request, types: Sequence[StateType], trace: Trace, rolls: bool = False) -> TracedStep:
    """Call the step once under ``trace``, with a state of these types.

    With ``rolls``, a long Python loop in a step with no lengths becomes a scan.
    """
    masked = trace.has_lengths = request.lengths is not None
    with trace, stepping(trace):
        state = [trace.input(shape_of(leaf), *kind) for leaf, kind in zip(request.init, types)]
        for x, leaf in zip(state, request.init):
            if not x.shape and is_array(leaf):
                x.stands_for = np.ndarray
        xs = [trace.input(x.shape[1:], x.dtype) for x in request.xs]
        inputs = [x.node for x in state + xs]
        with tracking_rows(trace, inputs) if masked else nullcontext():
            new_state, ys, y_structure = request.call(state, xs)
        returned = [type_of(leaf) for leaf in new_state]
        new_state = [
            cast(leaf, kind.dtype) for leaf, kind in zip(new_state, map(common_type, types, returned))
        ]
        outputs = [trace.node(leaf) for leaf in new_state + ys]
    if trace.checks:
        _refuse_unused_checks(trace, outputs[: len(state)], outputs)
    nodes = trace.nodes
    if rolls and len(nodes) >= LEAST_ROLLED and not masked and trace.watcher is None:
        rolled = roll_trace(trace, inputs, outputs, LEAST_ROLLED)
        if rolled.outputs != outputs:
            used = {*rolled.inputs, *rolled.nodes}
            outputs, nodes = rolled.outputs, [node for node in rolled.nodes if node not in trace.captured]
            trace.captured = {node: value for node, value in trace.captured.items() if node in used}
    step, consts = Graph([*trace.captured, *inputs], outputs), list(trace.captured.values())
    init = [cast(leaf, kind.dtype) for leaf, kind in zip(request.init, types)]
    key = (fingerprint(step.inputs, nodes, outputs), len(consts), len(state), request.reverse, masked)
    return TracedStep(
        step, request.reverse, masked, consts, init, y_structure, list(types), returned, key, len(trace.nodes)
    )


def trace_step(request: Request, fresh: bool = False, function: object = None) -> TracedStep:
    """Trace the step, promoting the state's types until they can hold what the step returns.

    Unless ``fresh``, the result's loop may be an equal one from an earlier call, with its machine code.
    ``function`` is the user's function that is watched for side effects, if the step only wraps it.
    """
    watched = request.step if function is None else function
    types = [type_of(leaf) for leaf in request.init]
    first = traced = outside.trace_step_repeatably(
        watched, lambda: trace_once(request, types, Trace(), rolls=True)
    )
    warned = False
    while (promoted := list(map(common_type, types, traced.returned))) != types:
        for i, (before, after) in enumerate(zip(types, promoted)):
            if (before.dtype, after.dtype) == (np.float32, np.float64) and not warned:
                _warn_widening(request, types, i)
                warned = True
        types = promoted
        traced = trace_once(request, types, Trace(), rolls=True)
        traced.first = first
    known = remembered(traced.key, lambda: traced.loop)
    if not fresh:
        vars(traced)["loop"] = known  # where ``cached_property`` keeps it
    return traced


def _warn_widening(request: Request, types: Sequence[StateType], leaf: int) -> None:
    """Warn that a leaf of the state turns from float32 to float64. One more trace finds the user's line."""
    lines: dict[Node, str] = {}
    with watch(lambda node: lines.update({node: user_line()})):
        new = trace_once(request, types, Trace()).step.outputs[leaf]
    casts = [node for node in ancestors([new]) if node.op is ops.CAST and node.args[0].dtype == np.float32]
    where = next((lines[node] for node in casts if node.dtype == np.float64), lines.get(new, user_line()))
    warn(
        f"{request.state_name(leaf)} is float32 but widens to float64 at {where}, which halves the speed; "
        "make the arrays and NumPy scalars on that line float32"
    )


def _refuse_unused_checks(trace: Trace, new_state: list[Node], outputs: list[Node]) -> None:
    """Send a step to the plain loop if compiled code could drop an error that the user relies on.

    The compiler drops what no used output needs. A ``y`` may go unused, so an error that the step means to
    catch is safe only if the state depends on its operation.
    """
    at_risk = [check for check in trace.unused_checks(outputs) if check.is_factorization]
    if any(check.is_caught for check in trace.checks):
        at_risk += [check for check in trace.unused_checks(new_state) if check.is_caught]
    if at_risk:
        raise tracing_error(
            f"the step may rely on an error from {at_risk[0].name} (at {at_risk[0].line}), which "
            "compiled code would not raise, since the state does not depend on it; test with np.where",
            NeedsValues,
        )
