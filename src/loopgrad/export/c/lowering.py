"""Traces one step of one row of a stream, and rewrites its graph into operations that ``statements`` prints.

The scan of a single step gives way to its body, and a long sum is split so that it can be vectorised:

    h, ys = scan(step, h, xs)    ->    h, y = step(h, xs[0])
    s = sum(x)                   ->    s = sum(sum(reshape(x, (-1, 8)), axis=0))

A *stream* (``export.streams``) is a model as a function that carries a state from call to call. The functions
in ``REPLACEMENTS`` each write one operation in simpler ones, or return None to keep it as it is.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.scanning import intercept
from loopgrad.export.c.expressions import has_own_code
from loopgrad.export.program import (
    Replacements,
    lower,
    plain_scan,
    scan_as_one_loop,
    trace,
    unguarded_product,
)
from loopgrad.export.streams import Stream, named_leaves
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Value
from loopgrad.graph.loop import Loop
from loopgrad.graph.numerics import labels

LANES = 8  # partial sums of a long sum, which a compiler may not reorder by itself
_EXPONENT_BITS = 7  # a higher power of any integer but 0, 1 and -1 overflows


@dataclass(frozen=True)
class OneStep:
    """One step of one row, ready to print.

    Attributes:
        graph: From the leaves of the state and of x to those of the new state and of y.
        initial_state: Each leaf's first value, by name.
        x: The graph's inputs for x, by name.
        y: Its outputs for y, by name.
    """

    graph: Graph
    initial_state: dict[str, np.ndarray]
    x: dict[str, Node]
    y: dict[str, Node]


def trace_one_step(stream: Stream) -> OneStep:
    """Traces a stream with T = 1 and B = 1, and lowers the graph."""
    example_state, example_x = stream.initial_state(1), stream.example_inputs(1, 1)
    _, structure = pytree.flatten((example_state, example_x))
    state, x_leaves = named_leaves("state", example_state), named_leaves("x", example_x)
    x_type = np.result_type(*x_leaves.values())
    y_names: list[str] = []  # known once the step has been traced

    def step(*leaves: Value) -> list[Value]:
        old_state, x = structure.unflatten(leaves)
        y, new_state = stream.forward(x, old_state, None)
        y_names[:] = named_leaves("y", y).keys()
        return [*pytree.leaves(new_state), *[_checked_to_fit(leaf, x_type) for leaf in pytree.leaves(y)]]

    # A step may widen its state, say from int to float. C needs one type, so trace until none widens.
    while True:
        with intercept(scan_as_one_loop):
            graph = trace(step, [*state.values(), *x_leaves.values()])
        dtypes = [np.result_type(old.dtype, new.dtype) for old, new in zip(state.values(), graph.outputs)]
        if dtypes == [leaf.dtype for leaf in state.values()]:
            break
        state = {name: leaf.astype(dtype) for (name, leaf), dtype in zip(state.items(), dtypes)}

    graph = lower(graph, has_own_code, REPLACEMENTS)
    x_nodes, y_nodes = graph.inputs[len(state) :], graph.outputs[len(state) :]
    return OneStep(graph, state, dict(zip(x_leaves, x_nodes)), dict(zip(y_names, y_nodes)))


def _checked_to_fit(y: Value, x_type: np.dtype) -> Value:
    """An output ``y``, with a run-time check if it is an integer that C will hand back as a float.

    Where the inputs are floats, the C array of outputs has their type ``x_type``, which would round a large
    integer silently.
    """
    if x_type.kind != "f" or y.dtype.kind not in "iu":
        return y
    is_exact = abs(y.astype(x_type)) < 2.0 ** (np.finfo(x_type).nmant + 1)
    return ops.CHECK(is_exact, y, error=(ValueError, "an integer too large for y"))


def with_inputs_as_state(stream: Stream, max_steps: int) -> Stream:
    """Makes a model that needs whole sequences take one step at a time.

    Its state is the inputs so far, ``seen``, and their ``count``. Each step runs the model on all of them.
    """

    def forward(x: Value, state: dict[str, Value], lengths: object) -> tuple[Value, dict[str, Value]]:
        seen, count = state["seen"].copy(), state["count"] + 1
        seen[state["count"]] = x[0]
        outputs, _ = stream.forward(seen, None, count[None])
        return outputs, {"seen": seen, "count": count}

    initial_state = {"seen": stream.example_inputs(max_steps, 1), "count": np.int64(0)}
    return replace(stream, forward=forward, initial_state=lambda B: initial_state)


def _scan(*args: Value, loop: Loop, steps: int, **options: object) -> list[Value] | None:
    """Rewrites a scan for C: one of a single step is inlined, and any other stays a loop.

    The printed loop has no totals and can stop early for only one row. A scan with totals, or with lengths
    for several rows, is therefore first rewritten by ``plain_scan`` to do without them.
    """
    lengths = loop.lengths(args)
    if steps == 1 and lengths is None:
        consts, state, xs = loop.split_inputs(args)
        state, ys, totals = loop.split_outputs(loop.flat(*consts, *state, *[x[0] for x in xs]))
        return [*state, *[y[None] for y in ys], *totals]
    if loop.totals or (lengths is not None and lengths.size != 1):
        return plain_scan(*args, loop=loop, steps=steps)
    return None


def _sum(x: Value, *, axes: tuple[int, ...]) -> Value | None:
    """Splits a long floating-point sum of a whole array into ``LANES`` partial sums.

    A C compiler may not reorder a sum, so it could not vectorise the original. It can run these side by side.
    """
    sums_all_entries = math.prod(x.shape[axis] for axis in axes) == x.size
    if x.dtype.kind != "f" or x.size < 2 * LANES or not sums_all_entries:
        return None
    entries, in_lanes = x.ravel(), x.size // LANES * LANES
    total = entries[:in_lanes].reshape(-1, LANES).sum(0).sum()
    if in_lanes < x.size:
        total = total + entries[in_lanes:].sum()
    return total.reshape((1,) * x.ndim)


def _product(a: Value, b: Value, *, spec: str, guard: tuple[int, ...] = ()) -> Value | None:
    """Writes a long dot product as a sum, for ``_sum`` to split: it has no result axis to vectorise along."""
    if guard:
        return unguarded_product(a, b, spec=spec, guard=guard)
    shape, _ = ops.EINSUM.infer(a, b, spec=spec)
    a_labels, b_labels, _ = labels(spec)
    a_order = [label for label, n in zip(a_labels, a.shape) if n > 1]
    b_order = [label for label, n in zip(b_labels, b.shape) if n > 1]
    if a.dtype.kind != "f" or a.size < 2 * LANES or math.prod(shape) > 1 or a_order != b_order:
        return None
    return np.sum(a.ravel() * b.ravel()).reshape(shape)


def _power(a: Value, n: Value) -> Value | None:
    """A power of integers, by repeated squaring. Floats use C's ``pow``."""
    if a.dtype.kind == "f":
        return None
    result = ops.CHECK(n >= 0, np.ones_like(n), error=(ValueError, "a negative power of an integer"))
    for bit in range(_EXPONENT_BITS):
        result = np.where((n >> bit) & 1 != 0, result * a, result)
        a = a * a
    is_done = (n >> _EXPONENT_BITS == 0) | (a == 1) | (a == 0)  # further bits would change nothing
    return ops.CHECK(is_done, result, error=(ValueError, "too high a power"))


REPLACEMENTS: Replacements = {
    SCAN: _scan,
    ops.SUM: _sum,
    ops.EINSUM: _product,
    ops.POWER: _power,
    ops.STOP_GRADIENT: lambda x: x,
    ops.CONCATENATE: lambda x, *others, axis: None if others else x,  # of one array, it would be a copy
}
