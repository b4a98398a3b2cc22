"""A scan with lengths that is not compiled: each step is traced on real values, then run for its live rows.

The plain loop could neither skip a row nor see rows interact, since a step may close over per-row arrays.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad.autodiff.nesting import is_nested, run_nested
from loopgrad.autodiff.plain_loop import gathered, plain_loop
from loopgrad.autodiff.scan_args import Request, by_row, cut_gradient
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.step_tracing import refuse_interaction, remembered, trace_once
from loopgrad.graph import ops
from loopgrad.graph.core import Node, Shape, Value
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import Tracer, concrete


class _Valued(Trace):
    """A trace whose nodes also have values, for ``print``, ``if`` and plain indexing, while it is open."""

    def __init__(self, examples: list[np.ndarray]) -> None:
        super().__init__()
        self._examples, self._inputs = iter(examples), list[Node]()

    def input(self, shape: Shape, dtype: np.dtype, weak: bool = False) -> Tracer:
        x = super().input(shape, dtype, weak)
        x.node.value = next(self._examples)
        self._inputs.append(x.node)
        return x

    def _made(self, node: Node) -> Tracer:
        values = [concrete(self.captured[arg]) if arg in self.captured else arg.value for arg in node.args]
        if not any(value is None for value in values):
            with np.errstate(all="ignore"):
                node.value = node.op.run(*values, **node.params)
        return super()._made(node)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for node in self._inputs + self.nodes:
            node.value = None


def uncompiled(request: Request) -> tuple[Any, Any]:
    lengths = request.lengths
    if lengths is None or any(concrete(x) is None for x in (*request.init, *request.xs, lengths)):
        return plain_loop(request)
    cuts = request.cuts() if request.truncate else None
    state, longest = request.init, max(int(lengths.max(initial=0)), 1)
    outputs = []
    for t in [t for t in request.times() if t < longest]:
        live, xs = t < lengths, [x[t : t + 1] for x in request.xs]
        state = state if cuts is None else [cut_gradient(cuts[t] & live, leaf) for leaf in state]
        examples = [_of_live_rows(x, live) for x in (*map(concrete, state), *[concrete(x)[0] for x in xs])]
        traced = trace_once(
            replace(request, init=state), [(x.dtype, False) for x in state], _Valued(examples)
        )
        traced.loop.interpreted = True
        loop = remembered((uncompiled, *traced.key), traced.loop)
        if not (nested := is_nested(loop)):
            refuse_interaction(loop)
        if any(x.dtype != y.dtype for x, y in zip(state, loop.step.outputs)):  # the state widens: start again
            return uncompiled(
                replace(request, init=[x.astype(y.dtype) for x, y in zip(request.init, loop.step.outputs)])
            )
        results = (run_nested if nested else SCAN)(
            *traced.consts, *state, *xs, live.astype(ops.INT), loop=loop, steps=1, memory=request.memory
        )
        state, ys, _ = loop.split_outputs(results)
        outputs.append([y[0] for y in ys])
    padding = [[np.zeros(y.shape, y.dtype) for y in outputs[0]]] * (request.steps - longest)
    return gathered(
        request, state, padding + outputs if request.reverse else outputs + padding, traced.y_structure
    )


def _of_live_rows(x: Value, live: np.ndarray) -> np.ndarray:
    """``x`` with a live row in place of each other one, whose padding may be a bad index."""
    return np.where(by_row(live, x), x, x[live.argmax()] if live.any() else x.dtype.type(0))
