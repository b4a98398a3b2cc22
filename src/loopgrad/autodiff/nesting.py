"""Lengths for a loop whose step holds another loop.

The inner loop runs on the whole batch, so rows cannot be skipped. They are computed, and thrown away.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad.autodiff.plain_loop import first_step
from loopgrad.autodiff.scan_args import by_row
from loopgrad.autodiff.scan_op import SCAN, truncated
from loopgrad.autodiff.step_tracing import refuse_interaction
from loopgrad.graph import ops
from loopgrad.graph.core import ITEM, Node, Value, evaluate, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.rewrite import rewrite
from loopgrad.graph.rows import Rows
from loopgrad.graph.trace import to_graph


def is_nested(loop: Loop) -> bool:
    return any("loop" in node.params for node in loop.flat.nodes)


def run_nested(
    *operands: Value, loop: Loop, steps: int, memory: int, truncate: int | None = None
) -> list[Value]:
    """``SCAN``, for a loop that has lengths and holds another."""
    if truncate:
        counted, more = truncated(loop, operands, truncate)
        results = run_nested(*more, loop=counted, steps=steps, memory=memory)
        return results[: loop.carries] + results[loop.carries + 1 :]
    if _unmasked not in loop.memo:
        loop.memo[_unmasked] = _unmasked(loop)
    (consts, state, xs), lengths = loop.split_inputs(operands), operands[-1]
    if steps:
        safe = first_step(state, xs, lengths, loop.reverse)
    else:
        safe = [ops.zeros(x.shape, x.dtype) for x in loop.step.inputs[loop.consts :]]
    live = np.arange(steps)[:, None] < lengths
    return SCAN(*consts, *safe, *state, *xs, live, loop=loop.memo[_unmasked], steps=steps, memory=memory)


def _sketch(node: Node, args: list[Any]) -> Any:
    """In place of a loop, enough of its steps to show how axes pass through it. The values mean nothing."""
    if node.op.stage:
        graph = node.params["rule"].primal
        return list(map(graph.values(args, _sketch).get, graph.outputs))
    if "loop" not in node.params:
        return evaluate(node, args)
    loop, steps = node.params["loop"], node.params["steps"]
    consts, state, xs = loop.split_inputs(args)
    xs = [ops.MAX(x, axes=(0,))[0] if steps else ops.zeros(x.shape[1:], x.dtype) for x in xs]
    for _ in range(loop.carries + 1):
        env = loop.step.values([*consts, *state, *xs], _sketch)
        new, ys, totals = loop.split_outputs([env[y] for y in loop.step.outputs])
        state = list(map(ops.MAXIMUM, state, new))
    return [*state, *[ops.BROADCAST(y, shape=(steps, *y.shape)) for y in ys], *totals]


def _unmasked(loop: Loop) -> Loop:
    """The loop without lengths. It takes more consts, safe values of each carry and x, and one more x, which
    tells the rows that are running."""
    outline, image = rewrite(loop.step, _sketch)
    sketch = replace(loop, step=outline, memo={})
    refuse_interaction(sketch)
    rows, own = sketch.rows or Rows(1), loop.step.inputs[loop.consts :]
    sums = {
        node: image[node] for node in loop.step.nodes if node.op is not ITEM and image.get(node) in rows.sums
    }
    if len(sums) < len(rows.sums):
        raise ValueError(
            "with lengths, a long inner scan or a custom function beside it may not sum over the rows; "
            "sum its results in the outer step"
        )

    def step(*args: Value) -> list[Value]:
        consts, (*given, live) = args[: loop.consts], args[loop.consts + len(own) :]

        def running(x: Value, axis: int | None, other: Value | None = None) -> Value:
            flags = np.any(live) if axis is None else by_row(live.reshape(*[1] * axis, -1), x)
            return np.where(flags, x, x.dtype.type(0) if other is None else other)

        def rule(node: Node, values: list[Any]) -> Any:
            if (total := sums.get(node)) is not None:
                axes = [rows.axis.get(arg, rows.used_as.get((total, i))) for i, arg in enumerate(total.args)]
                values = list(map(running, values, axes))
            return evaluate(node, values)

        safe = [running(x, 0, other) for x, other in zip(given, args[loop.consts :])]
        env = loop.step.values([*consts, *safe], rule)
        others: Sequence[Value | None] = [*given[: loop.carries], *[None] * loop.ys]
        return list(map(running, map(env.get, loop.step.outputs), sketch.axes(sketch.flat.outputs), others))

    like = [*loop.step.inputs, *own, placeholder((rows.size,), ops.BOOL)]
    graph, _ = to_graph(step, like, fixed=True, keeps_loops=True)
    return replace(loop, step=graph, consts=loop.consts + len(own), masked=False, batch=None, memo={})
