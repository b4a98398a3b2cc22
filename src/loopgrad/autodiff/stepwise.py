"""A scan with lengths that is not compiled: each step is traced on real values, then run for its live rows.

The plain loop could neither skip a row nor see rows interact, since a step may close over per-row arrays.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from loopgrad.autodiff.masking import run_loop
from loopgrad.autodiff.plain_loop import plain_loop, stack_steps
from loopgrad.autodiff.scan_args import Request, by_row
from loopgrad.autodiff.step_tracing import remembered, trace_once
from loopgrad.autodiff.truncation import cut_gradient, cuts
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
    is_cut = cuts(request.steps, request.truncate, request.reverse, lengths) if request.truncate else None
    state, longest = request.init, max(int(lengths.max(initial=0)), 1)
    outputs = []
    for t in [t for t in request.times() if t < longest]:
        live, xs = t < lengths, [x[t : t + 1] for x in request.xs]
        state = state if is_cut is None else cut_gradient(is_cut[t] & live, state)
        examples = [_of_live_rows(x, live) for x in (*map(concrete, state), *[concrete(x)[0] for x in xs])]
        traced = trace_once(
            replace(request, init=state), [(x.dtype, False) for x in state], _Valued(examples)
        )
        if any(
            x.dtype != y.dtype for x, y in zip(state, traced.step.outputs)
        ):  # the state widens: start again
            return uncompiled(
                replace(request, init=[x.astype(y.dtype) for x, y in zip(request.init, traced.step.outputs)])
            )
        loop = remembered((uncompiled, *traced.key), traced)
        loop.interpreted = True
        results = run_loop(
            *traced.consts, *state, *xs, live.astype(ops.INT), loop=loop, steps=1, memory=request.memory
        )
        state, ys, _ = loop.split_outputs(results)
        outputs.append([y[0] for y in ys])
    padding = [[np.zeros(y.shape, y.dtype) for y in outputs[0]]] * (request.steps - longest)
    return stack_steps(
        request, state, padding + outputs if request.reverse else outputs + padding, traced.y_structure
    )


def _of_live_rows(x: Value, live: np.ndarray) -> np.ndarray:
    """``x`` with a live row in place of each other one, whose padding may be a bad index."""
    return np.where(by_row(live, x), x, x[live.argmax()] if live.any() else x.dtype.type(0))
