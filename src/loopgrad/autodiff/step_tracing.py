"""From a user's step to a loop: tracing it until its types settle, and refusing side effects."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from loopgrad import outside, pytree
from loopgrad.autodiff.hoisting import stepping
from loopgrad.autodiff.scan_args import Request, shape_of
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Value, ancestors, fingerprint, once
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import cast, is_weak, operand
from loopgrad.graph.running_rows import tracking_rows
from loopgrad.graph.source import user_line, warn
from loopgrad.graph.trace import Trace, same_values
from loopgrad.graph.tracer import watch

MOST_LOOPS, MOST_CHECKS = 256, 8
MOST_ENTRIES = 10_000  # a step may pick from a list of data that is too long to look into
StateType = tuple[np.dtype, bool]  # and whether it is a Python number
_loops: OrderedDict[Any, Loop] = OrderedDict()
_harmless: OrderedDict[Any, list[Callable[[Any], Any]]] = OrderedDict()
"""For a step's code, checks that recognise the steps that have been watched and changed nothing."""


@dataclass
class TracedStep:
    """A step as a loop, with the operands that go with it."""

    step: Graph
    reverse: bool
    masked: bool
    consts: list[Value]
    init: list[Value]
    y_structure: pytree.Structure
    returned: list[StateType]
    """The types in which the step returns its state, which the loop's carries may be wider than."""
    key: tuple[Any, ...]

    @once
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


def _type_of(x: Any) -> StateType:
    return operand(x).dtype, is_weak(x)


def _common(a: StateType, b: StateType) -> StateType:
    if a == b:
        return a
    return np.result_type(*[dtype.type(0).item() if weak else dtype for dtype, weak in (a, b)]), a[1] and b[1]


def trace_once(request: Request, types: Sequence[StateType], trace: Trace) -> TracedStep:
    trace.has_lengths = request.lengths is not None
    with trace, stepping(trace):
        state = [trace.input(shape_of(leaf), *kind) for leaf, kind in zip(request.init, types)]
        xs = [trace.input(x.shape[1:], x.dtype) for x in request.xs]
        inputs = [x.node for x in state + xs]
        with tracking_rows(trace, inputs) if trace.has_lengths else nullcontext():
            new, ys, y_structure = request.call(state, xs)
        returned = [_type_of(leaf) for leaf in new]
        new = [cast(leaf, _common(before, after)[0]) for leaf, before, after in zip(new, types, returned)]
        outputs = [trace.node(leaf) for leaf in new + ys]
    step = Graph([*trace.captured, *inputs], outputs)
    init = [cast(leaf, dtype) for leaf, (dtype, _) in zip(request.init, types)]
    consts, masked = list(trace.captured.values()), request.lengths is not None
    key = (fingerprint(step.inputs, trace.nodes, outputs), len(consts), len(state), request.reverse, masked)
    return TracedStep(step, request.reverse, masked, consts, init, y_structure, returned, key)


def trace_step(request: Request, fresh: bool = False) -> TracedStep:
    """Unless ``fresh``, the loop may be an equal one from an earlier call, with its kernels."""
    types = [_type_of(leaf) for leaf in request.init]
    traced, warned = _without_effects(request, types), False
    while (settled := list(map(_common, types, traced.returned))) != types:
        widened = [
            i for i, (a, b) in enumerate(zip(types, settled)) if (a[0], b[0]) == (np.float32, np.float64)
        ]
        if widened and not warned:
            _warn_widening(request, types, widened[0])
            warned = True
        types = settled
        traced = trace_once(request, types, Trace())
    known = remembered(traced.key, traced)
    if not fresh:
        vars(traced)["loop"] = known
    return traced


def remembered(key: tuple[Any, ...], traced: TracedStep) -> Loop:
    # Each call on the dict is atomic, and a race only costs a second derivation.
    known = _loops.pop(key, None)
    known = _loops[key] = traced.loop if known is None else known
    if len(_loops) > MOST_LOOPS:
        _loops.popitem(last=False)
    return known


def _warn_widening(request: Request, types: Sequence[StateType], leaf: int) -> None:
    lines: dict[Node, str] = {}
    with watch(lambda node: lines.update({node: user_line()})):
        new = trace_once(request, types, Trace()).step.outputs[leaf]
    casts = [node for node in ancestors([new]) if node.op is ops.CAST and node.args[0].dtype == np.float32]
    where = next((lines[node] for node in casts if node.dtype == np.float64), lines.get(new, user_line()))
    warn(
        f"{request.state_name(leaf)} is float32 but widens to float64 at {where}, which halves the speed; "
        "make the arrays and NumPy scalars on that line float32"
    )


def _without_effects(request: Request, types: Sequence[StateType]) -> TracedStep:
    """The step's trace, which stands for every step only if it leaves all else as it was."""
    step, first = request.step, None
    code = getattr(getattr(step, "func", step), "__code__", type(step))
    for check in _harmless.get(code, ()):
        if (before := check(step)) is not outside.MISSING:
            first = trace_once(request, types, Trace())
            if check(step) == before:
                return first
            break
    for last in (False, True) if first is None else (True,):
        seen = outside.Watch([(step, "step")], MOST_ENTRIES)
        traced = seen.run(partial(trace_once, request, types, Trace()))
        changes = seen.changes()
        if not (last or changes or seen.drawn or seen.doubtful):
            if alike := outside.resembling(seen.reach, step):
                _harmless[code] = [alike, *_harmless.pop(code, ())][:MOST_CHECKS]
                if len(_harmless) > MOST_LOOPS:
                    _harmless.popitem(last=False)
            return traced
        first = first or traced
    # What the first run changed may have been a cache. If the second changes nothing, no later one would.
    logs = list(filter(seen.is_log, changes))
    changes = [read for read in changes if read not in logs and not outside.is_leak(read)]
    assert first is not None
    if changes or seen.drawn or first.key != traced.key or not same_values(first.consts, traced.consts):
        raise seen.refuse(
            changes,
            "the step",
            "it is traced once and not run at every step; keep counters and buffers in the state, and pass "
            "noise in xs or draw it with lg.random",
        )
    for log in logs:
        warn(f"the step is traced, so {log.name} gets no entry for each step; return the entries in y")
    return traced
