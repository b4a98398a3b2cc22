"""The primitive behind ``scan``: running a loop, and pulling cotangents back through it within a budget."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad import compiler
from loopgrad.autodiff.derive import Derivative, derivative
from loopgrad.autodiff.hoisting import Unhoisted
from loopgrad.autodiff.scan_args import cut_gradient
from loopgrad.graph import ops
from loopgrad.graph.core import Op, Value, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.source import warn
from loopgrad.graph.trace import to_graph

Cotangents = Sequence[Value | None]
Linearized = tuple[list[Value], Callable[[Cotangents], Cotangents]]


def warn_not_compiled(reason: str) -> None:
    warn(f"this scan is not compiled and runs as a slow NumPy loop, because {reason}")


def truncated(loop: Loop, operands: Sequence[Value], truncate: int) -> tuple[Loop, list[Value]]:
    """The loop and its operands with ``truncate`` as the first const, and a last carry that counts to it."""
    at, shape = loop.consts + loop.carries, operands[-1].shape if loop.masked else ()

    def step(period: Value, *args: Value) -> list[Value]:
        consts, state, xs = loop.split_inputs(_without(args, at))
        cut = args[at] == period
        results = loop.step(*consts, *[cut_gradient(cut, leaf) for leaf in state], *xs)
        return _inserted(results, loop.carries, np.where(cut, 1, args[at] + 1))

    if truncated not in loop.memo:
        like = [placeholder((), ops.INT), *_inserted(loop.step.inputs, at, placeholder(shape, ops.INT))]
        batch = None
        if loop.batch is not None:
            axis, count = 0 if loop.masked and loop.rows else None, len(like) - loop.consts - 1
            batch = tuple(
                _inserted(_inserted(loop.batch_axes, loop.carries, axis), count + loop.carries, axis)
            )
        loop.memo[truncated] = replace(
            loop,
            step=to_graph(step, like, fixed=True)[0],
            consts=loop.consts + 1,
            carries=loop.carries + 1,
            batch=batch,
            memo={},
        )
    return loop.memo[truncated], [np.int64(truncate), *_inserted(operands, at, ops.zeros(shape, ops.INT))]


def _inserted(items: Sequence[Any], at: int, item: Any) -> list[Any]:
    return [*items[:at], item, *items[at:]]


def _without(items: Sequence[Any], at: int) -> list[Any]:
    return [*items[:at], *items[at + 1 :]]


def _linearize(
    wanted: Sequence[bool], *operands: Value, loop: Loop, steps: int, memory: int, truncate: int | None = None
) -> Linearized:
    if truncate:
        at = loop.consts + loop.carries
        counted, more = truncated(loop, operands, truncate)
        wanted = [False, *_inserted(wanted, at, False)]
        results, pull = _linearize(wanted, *more, loop=counted, steps=steps, memory=memory)
        return _without(results, loop.carries), lambda gs: _without(
            pull(_inserted(gs, loop.carries, None))[1:], at
        )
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
            args.append(ops.BROADCAST(np.True_, shape=(steps, *back.loop.step.inputs[-1].shape)))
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
        results = SCAN(
            *stretch(span, state), loop=derived.unsaved, steps=span.stop - span.start, memory=memory
        )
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


SCAN: Op = Unhoisted(
    "scan",
    lambda *operands, loop, steps, **options: compiler.run(loop, operands, steps),
    lambda *operands, loop, steps, **options: loop.result_types(steps),
    linearize=_linearize,
)
"""Runs ``loop`` for ``steps``. Its options ``memory`` and ``truncate`` bear on its derivatives alone."""
