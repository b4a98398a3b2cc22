"""From a user's step to a loop: tracing it until its types settle, and refusing random draws."""

import gc
import inspect
import random
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopgrad import nests
from loopgrad.autodiff.scan_args import Request, shape_of
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Value, ancestors, fingerprint
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import cast, is_weak, operand
from loopgrad.graph.source import refusal, user_line, warn
from loopgrad.graph.trace import Trace
from loopgrad.graph.traced import concrete, watch

MOST_LOOPS = 256
StateType = tuple[np.dtype, bool]  # and whether it is a Python number
_loops: OrderedDict[Any, Loop] = OrderedDict()


@dataclass
class TracedStep:
    """A step as a loop, with the operands that go with it."""

    loop: Loop
    consts: list[Value]
    init: list[Value]
    y_structure: nests.Structure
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


def _trace_once(request: Request, types: Sequence[StateType]) -> TracedStep:
    with Trace() as trace:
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
        traced = _trace_once(request, types)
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
    known = _remembered(traced.key, traced.loop)
    checked = ("checked", getattr(request.step, "__code__", type(request.step)))
    if known.memo.get(checked) != traced.made:
        _refuse_draws(request, types, traced)
        known.memo[checked] = traced.made
    if not fresh:
        traced.loop = known
    return traced


def _remembered(key: tuple[Any, ...], loop: Loop) -> Loop:
    known = _loops[key] = _loops.pop(
        key, loop
    )  # each call is atomic, and a race only costs a second derivation
    if len(_loops) > MOST_LOOPS:
        _loops.popitem(last=False)
    return known


def _warn_widening(request: Request, types: Sequence[StateType], leaf: int) -> None:
    lines: dict[Node, str] = {}
    with watch(lambda node: lines.update({node: user_line()})):
        new = _trace_once(request, types).loop.step.outputs[leaf]
    casts = [node for node in ancestors([new]) if node.op is ops.CAST and node.args[0].dtype == np.float32]
    where = next((lines[node] for node in casts if node.dtype == np.float64), lines.get(new, user_line()))
    warn(
        f"{request.state_name(leaf)} is float32 but widens to float64 at {where}, which halves the speed; "
        "make the arrays and NumPy scalars on that line float32"
    )


def _refuse_draws(request: Request, types: Sequence[StateType], first: TracedStep) -> None:
    """Trace again. A step that gives other constants, or moves a generator, differs from step to step."""
    generators = _generators(request.step)
    before = _states(generators)
    with watch(lambda node: None):
        second = _trace_once(request, types)
    pairs = zip(map(concrete, first.consts), map(concrete, second.consts))
    same = first.key == second.key and all(a is b or a.tobytes() == b.tobytes() for a, b in pairs)
    if not same or before != _states(generators):
        raise refusal(
            "the step draws random numbers or changes something outside itself, but "
            "it is traced once and not "
            "run at every step; draw the noise beforehand and pass it in xs, and keep counters in the state"
        )


def _generators(step: Any) -> list[Any]:
    """The random generators within three references of the step."""
    found, level = [], [step]
    for _ in range(4):
        found += [
            x for x in level if isinstance(x, np.random.Generator | np.random.RandomState | random.Random)
        ]
        level = [inner for x in level[:1000] for inner in _references(x)]
    return found


def _references(x: Any) -> list[Any]:
    if inspect.isfunction(x):
        cells = [value for cell in x.__closure__ or () for value in gc.get_referents(cell)]
        return [*cells, *(x.__defaults__ or ()), *[x.__globals__.get(name) for name in x.__code__.co_names]]
    if inspect.ismethod(x):
        return [x.__self__, x.__func__]
    if isinstance(x, dict | list | tuple):
        return list(x.values() if isinstance(x, dict) else x)[:100]
    return [] if inspect.ismodule(x) or inspect.isclass(x) else list(getattr(x, "__dict__", {}).values())


def _states(generators: list[Any]) -> list[Any]:
    # Another thread may be using the global generators. Then comparing the constants has to do alone.
    alone = all(thread.daemon or thread is threading.current_thread() for thread in threading.enumerate())
    states: list[Any] = []
    for generator in [*generators, *[np.random, random] * alone]:
        if isinstance(generator, np.random.Generator):
            states.append(repr(generator.bit_generator.state))
        elif hasattr(generator, "get_state"):
            states.append([np.asarray(part).tobytes() for part in generator.get_state()])
        elif not isinstance(generator, random.SystemRandom):
            states.append(generator.getstate())
    return states
