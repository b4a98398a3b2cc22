"""The primitive behind ``scan``: running a loop, and pulling cotangents back through it within a budget."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from loopgrad import compiler
from loopgrad.autodiff.derive import Derivative, derivative
from loopgrad.graph import ops
from loopgrad.graph.core import Op, Value
from loopgrad.graph.loop import Loop
from loopgrad.graph.source import warn

Cotangents = Sequence[Value | None]
Linearized = tuple[list[Value], Callable[[Cotangents], Cotangents]]


def warn_not_compiled(reason: str) -> None:
    warn(f"this scan is not compiled and runs as a slow NumPy loop, because {reason}")


def _linearize(wanted: Sequence[bool], *operands: Value, loop: Loop, steps: int, memory: int) -> Linearized:
    derived = derivative(loop, wanted)
    if steps > 1 and derived.saved_bytes * steps > memory:
        return _in_stretches(derived, operands, steps, memory)
    results = SCAN(*operands, loop=derived.forward, steps=steps, memory=memory)
    start, stop = loop.carries + loop.ys, loop.carries + derived.forward.ys

    def pullback(gs: Cotangents) -> Cotangents:
        back = derived.backward(tuple(g is not None for g in gs))
        found: list[Value | None] = [None] * len(operands)
        if not back.targets:
            return found
        if (reason := compiler.unsupported_reason(back.loop)) and not compiler.unsupported_reason(loop):
            warn_not_compiled(f"in its derivative {reason}")
        like = loop.step.outputs
        args = [operands[i] for i in back.consts] + [gs[i] for i in back.totals]
        args += [ops.zeros(like[i].shape, like[i].dtype) if gs[i] is None else gs[i] for i in back.carries]
        args += [gs[i] for i in back.ys] + [operands[i] for i in back.xs] + [results[i] for i in back.saved]
        if back.marked:
            args.append(np.ones((steps, *back.loop.step.inputs[-1].shape), bool))
        args += operands[len(loop.step.inputs) :]
        for i, g in zip(back.targets, SCAN(*args, loop=back.loop, steps=steps, memory=memory)):
            found[i] = _add(found[i], g)
        return found

    return results[:start] + results[stop:], pullback


def _add(a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else ops.ADD(a, b)


def _in_stretches(derived: Derivative, operands: Sequence[Value], steps: int, memory: int) -> Linearized:
    """Keep only the state at the start of each stretch, and run the stretch again when its turn comes.

    Those states get half of the memory and one stretch the rest. A stretch too long for it is cut again.
    """
    loop = derived.loop
    consts, state, xs = loop.split_inputs(operands)
    half = memory // 2
    state_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in state)
    count = min(math.ceil(steps / max(half // derived.saved_bytes, 1)), max(half // max(state_bytes, 1), 2))
    order = -1 if loop.reverse else 1
    edges = [steps * i // count for i in range(count + 1)]
    spans = [slice(*pair) for pair in itertools.pairwise(edges)][::order]

    def stretch(span: slice, state: list[Value]) -> list[Value]:
        lengths = [
            np.clip(n - span.start, 0, span.stop - span.start) for n in operands[len(loop.step.inputs) :]
        ]
        return [*consts, *state, *[x[span] for x in xs], *lengths]

    def joined(parts: Sequence[Value], order: int) -> Value:
        return None if parts[0] is None else ops.CONCATENATE(*parts[::order], axis=0)

    starts, all_ys, all_totals = [], [], []
    for span in spans:
        starts.append(state)
        results = SCAN(*stretch(span, state), loop=loop, steps=span.stop - span.start, memory=memory)
        state, ys, totals = loop.split_outputs(results)
        all_ys.append(ys)
        all_totals.append(totals)

    def pull_stretch(span: slice, start: list[Value], gs: Cotangents) -> Cotangents:
        """What the stretch saves is freed on return, before the next one runs."""
        operands, length = stretch(span, start), span.stop - span.start
        _, pull = _linearize(derived.wanted, *operands, loop=loop, steps=length, memory=half)
        return pull(gs)

    def pullback(gs: Cotangents) -> Cotangents:
        g_state, g_ys, g_totals = loop.split_outputs(gs)
        _, _, wanted_xs = loop.split_inputs(derived.wanted)
        g_consts: list[Value | None] = [None] * loop.consts
        g_xs = []
        for span, start in zip(spans[::-1], starts[::-1]):
            given = [*g_state, *[None if g is None else g[span] for g in g_ys], *g_totals]
            more, g_state, part = loop.split_inputs(pull_stretch(span, start, given))
            g_consts = list(map(_add, g_consts, more))
            zeros = [ops.zeros((span.stop - span.start, *x.shape[1:]), x.dtype) for x in xs]
            g_xs.append([zero if g is None and want else g for g, zero, want in zip(part, zeros, wanted_xs)])
        return [*g_consts, *g_state, *[joined(parts, -order) for parts in zip(*g_xs)], *[None] * loop.masked]

    ys = [joined(parts, order) for parts in zip(*all_ys)]
    return [*state, *ys, *[functools.reduce(ops.ADD, parts) for parts in zip(*all_totals)]], pullback


SCAN: Op = Op(
    "scan",
    lambda *operands, loop, steps, memory: compiler.run(loop, operands, steps),
    lambda *operands, loop, steps, memory: loop.result_types(steps),
    linearize=_linearize,
)
