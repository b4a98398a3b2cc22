"""One step of one row, as a graph of such operations as are printed as C."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.export.c.statements import is_known
from loopgrad.export.program import lowered, plain_scan, traced, unguarded
from loopgrad.export.streams import Stream, named
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Op, Value
from loopgrad.graph.loop import Loop
from loopgrad.graph.numerics import labels

LANES = 8  # partial sums of a long sum, which a compiler may not reorder by itself


def _scan(*args: Value, loop: Loop, steps: int, **options: Any) -> list[Value] | None:
    if steps == 1 and not loop.masked:
        consts, state, xs = loop.split_inputs(args)
        state, ys, totals = loop.split_outputs(loop.flat(*consts, *state, *[x[0] for x in xs]))
        return [*state, *[y[None] for y in ys], *totals]
    if loop.totals or (loop.masked and args[-1].size != 1):
        return plain_scan(*args, loop=loop, steps=steps)
    return None


def _sum(x: Value, *, axes: tuple[int, ...]) -> Value | None:
    if x.size < 2 * LANES or math.prod(x.shape[axis] for axis in axes) < x.size or x.dtype.kind != "f":
        return None
    head, ones = x.size // LANES * LANES, (1,) * x.ndim
    total = x.ravel()[:head].reshape(-1, LANES).sum(0).sum()
    return (total + x.ravel()[head:].sum() if head < x.size else total).reshape(ones)


def _product(a: Value, b: Value, *, spec: str, guard: tuple[int, ...] = ()) -> Value | None:
    shape, _ = ops.EINSUM.infer(a, b, spec=spec)
    left, right, _ = labels(spec)
    order = [[c for c, n in zip(own, x.shape) if n > 1] for own, x in ((left, a), (right, b))]
    if guard or math.prod(shape) > 1 or order[0] != order[1] or a.size < 2 * LANES or a.dtype.kind != "f":
        return unguarded(a, b, spec=spec, guard=guard)
    return np.sum(a.ravel() * b.ravel()).reshape(shape)


def _power(a: Value, n: Value) -> Value | None:
    if a.dtype.kind == "f":
        return None
    result = ops.CHECK(n >= 0, np.ones_like(n), error=(ValueError, "a negative power of an integer"))
    for bit in range(7):  # a higher power of anything but 0, 1 and -1 overflows
        result, a = np.where((n >> bit) & 1 != 0, result * a, result), a * a
    return ops.CHECK((n >> 7 == 0) | (a == 1) | (a == 0), result, error=(ValueError, "too high a power"))


INSTEAD: dict[Op, Callable[..., Any]] = {
    SCAN: _scan,
    ops.SUM: _sum,
    ops.EINSUM: _product,
    ops.POWER: _power,
    ops.STOP_GRADIENT: lambda x: x,
    ops.CONCATENATE: lambda x, *others, axis: None if others else x,
}


def _fitting(y: Value, x_type: np.dtype) -> Value:
    """Where x is of floats, y will be too, and not every integer is a float."""
    if x_type.kind != "f" or y.dtype.kind not in "iu":
        return y
    exact = abs(y.astype(x_type)) < 2.0 ** (np.finfo(x_type).nmant + 1)
    return ops.CHECK(exact, y, error=(ValueError, "an integer too large for y"))


def one_step(stream: Stream) -> tuple[Graph, dict[str, np.ndarray], dict[str, Any], list[str]]:
    """The graph from the state and x to the state and y; the first state and x by name; the names in y."""
    first, x = stream.first(1), stream.inputs(1, 1)
    state, structure = named("state", first), pytree.flatten((first, x))[1]
    names: list[str] = []

    x_type = np.result_type(*[leaf.dtype for leaf in pytree.leaves(x)])

    def step(*leaves: Value) -> list[Value]:
        before, x = structure.unflatten(leaves)
        y, after = stream.forward(x, before, None)
        names[:] = named("y", y)
        return [*pytree.leaves(after), *[_fitting(leaf, x_type) for leaf in pytree.leaves(y)]]

    while True:  # until the state has the types that a step gives it
        graph = traced(step, [*state.values(), *pytree.leaves(x)])
        types = [np.result_type(old.dtype, new.dtype) for old, new in zip(state.values(), graph.outputs)]
        if types == [leaf.dtype for leaf in state.values()]:
            return lowered(graph, is_known, INSTEAD), state, named("x", x), names
        state = {name: leaf.astype(dtype) for (name, leaf), dtype in zip(state.items(), types)}


def remembering(stream: Stream, most: int) -> Stream:
    """A model of whole sequences, as one whose state is the sequence so far."""

    def forward(x: Value, state: dict[str, Value], lengths: None) -> tuple[Value, dict[str, Value]]:
        seen, count = state["seen"].copy(), state["count"] + 1
        seen[state["count"]] = x[0]
        return stream.forward(seen, None, count[None])[0], {"seen": seen, "count": count}

    first = {"seen": stream.inputs(most, 1), "count": np.int64(0)}
    return Stream(forward, stream.inputs, lambda B: first, whole=True, meta=stream.meta)
