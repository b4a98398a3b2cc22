"""From a user's step to a loop: tracing it until its types settle, and refusing random draws."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff import draws
from loopgrad.autodiff.hoisting import stepping
from loopgrad.autodiff.scan_args import Request, shape_of
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Value, ancestors, fingerprint
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import cast, is_weak, operand
from loopgrad.graph.rows import RowsInteract
from loopgrad.graph.source import tracing_error, user_line, warn
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import concrete, watch

MOST_LOOPS = 256
StateType = tuple[np.dtype, bool]  # and whether it is a Python number
_loops: OrderedDict[Any, Loop] = OrderedDict()


@dataclass
class TracedStep:
    """A step as a loop, with the operands that go with it."""

    loop: Loop
    consts: list[Value]
    init: list[Value]
    y_structure: pytree.Structure
    returned: list[StateType]
    """The types in which the step returns its state, which the loop's carries may be wider than."""
    key: tuple[Any, ...]
    made: list[int]
    """Hashes of the plain values that the step may have drawn."""


def _type_of(x: Any) -> StateType:
    return operand(x).dtype, is_weak(x)


def _common(a: StateType, b: StateType) -> StateType:
    if a == b:
        return a
    return np.result_type(*[dtype.type(0).item() if weak else dtype for dtype, weak in (a, b)]), a[1] and b[1]


def trace_once(request: Request, types: Sequence[StateType], trace: Trace) -> TracedStep:
    with trace, stepping(trace):
        state = [trace.input(shape_of(leaf), *kind) for leaf, kind in zip(request.init, types)]
        xs = [trace.input(x.shape[1:], x.dtype) for x in request.xs]
        inputs = [x.node for x in state + xs]
        new, ys, y_structure = request.call(state, xs)
        returned = [_type_of(leaf) for leaf in new]
        new = [cast(leaf, _common(before, after)[0]) for leaf, before, after in zip(new, types, returned)]
        outputs = [trace.node(leaf) for leaf in new + ys]
    step = Graph([*trace.captured, *inputs], outputs)
    loop = Loop(step, len(trace.captured), len(state), len(ys), request.reverse, request.lengths is not None)
    init = [cast(leaf, dtype) for leaf, (dtype, _) in zip(request.init, types)]
    key = (
        fingerprint(step.inputs, trace.nodes, outputs),
        loop.consts,
        loop.carries,
        loop.reverse,
        loop.masked,
    )
    made = [hash((x if x.size <= 256 else x.flat[:256]).tobytes()) for x in trace.temporaries()]
    return TracedStep(loop, list(trace.captured.values()), init, y_structure, returned, key, made)


def trace_step(request: Request, fresh: bool = False) -> TracedStep:
    """Unless ``fresh``, the loop may be an equal one from an earlier call, with its kernels."""
    types = [_type_of(leaf) for leaf in request.init]
    warned = False
    while True:
        traced = trace_once(request, types, Trace())
        settled = list(map(_common, types, traced.returned))
        if settled == types:
            break
        widened = [
            i for i, (a, b) in enumerate(zip(types, settled)) if (a[0], b[0]) == (np.float32, np.float64)
        ]
        if widened and not warned:
            _warn_widening(request, types, widened[0])
            warned = True
        types = settled
    known = remembered(traced.key, traced.loop)
    checked = (
        "checked",
        getattr(getattr(request.step, "func", request.step), "__code__", type(request.step)),
    )
    if known.memo.get(checked) != traced.made:
        generators = draws.generators(request.step)
        _refuse_draws(request, types, traced, generators)
        known.memo[checked] = None if generators else traced.made  # with a generator at hand, check each time
    if not fresh:
        traced.loop = known
    return traced


def remembered(key: tuple[Any, ...], loop: Loop) -> Loop:
    # Each call on the dict is atomic, and a race only costs a second derivation.
    known = _loops[key] = _loops.pop(key, loop)
    if len(_loops) > MOST_LOOPS:
        _loops.popitem(last=False)
    return known


def _warn_widening(request: Request, types: Sequence[StateType], leaf: int) -> None:
    lines: dict[Node, str] = {}
    with watch(lambda node: lines.update({node: user_line()})):
        new = trace_once(request, types, Trace()).loop.step.outputs[leaf]
    casts = [node for node in ancestors([new]) if node.op is ops.CAST and node.args[0].dtype == np.float32]
    where = next((lines[node] for node in casts if node.dtype == np.float64), lines.get(new, user_line()))
    warn(
        f"{request.state_name(leaf)} is float32 but widens to float64 at {where}, which halves the speed; "
        "make the arrays and NumPy scalars on that line float32"
    )


def _refuse_draws(
    request: Request, types: Sequence[StateType], first: TracedStep, generators: list[Any]
) -> None:
    """Trace again. A step that gives other constants, or moves a generator, differs from step to step."""
    before = draws.states(generators)
    with watch(lambda node: None):
        second = trace_once(request, types, Trace())
    pairs = zip(map(concrete, first.consts), map(concrete, second.consts))
    same = first.key == second.key and all(a is b or a.tobytes() == b.tobytes() for a, b in pairs)
    if not same or before != draws.states(generators):
        raise tracing_error(
            "the step draws random numbers or changes something outside itself, but it is traced once "
            "and not run at every step; draw the noise beforehand and pass it in xs, and keep counters in "
            "the state"
        )


def refuse_interaction(loop: Loop) -> None:
    try:
        _ = loop.rows
    except RowsInteract as error:
        raise ValueError(
            "with lengths each row must give what it would give alone, but the rows "
            f"of this step interact: {error}"
        ) from None
