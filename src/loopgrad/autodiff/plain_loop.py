"""``scan`` as the Python loop that it stands for: under ``interpreted``, and unrolled inside another step."""

from typing import Any

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff.scan_args import Request, by_row, cut_gradient, shape_of
from loopgrad.graph import ops
from loopgrad.graph.core import Value
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.tracer import Tracer


def plain_loop(request: Request) -> tuple[Any, Any]:
    """With lengths every row is computed, and 0 times NaN is NaN. So a row that is not running is given its
    own first step again, whose result is thrown away."""
    lengths = request.lengths
    cuts = request.cuts() if request.truncate else None
    state = [x.copy() if hasattr(x, "shape") else x for x in request.init]
    spare = [] if lengths is None else first_step(request.init, request.xs, lengths, request.reverse)
    outputs = []
    for t in request.times():
        given = state if cuts is None else [cut_gradient(cuts[t], leaf) for leaf in state]
        given = given + [x[t].copy() for x in request.xs]
        if lengths is not None:
            live = t < lengths
            given = [np.where(by_row(live, x), x, other) for x, other in zip(given, spare)]
        new, ys, structure = request.call(given[: len(state)], given[len(state) :])
        if lengths is not None:
            if any(shape_of(y)[:1] != lengths.shape for y in ys):
                raise ValueError("with lengths, each output of this scan needs a leading batch axis")
            new = [np.where(by_row(live, after), after, before) for after, before in zip(new, state)]
            ys = [np.where(by_row(live, y), y, y.dtype.type(0)) for y in ys]
        state = new
        outputs.append([y.copy() for y in ys])
    return gathered(request, state, outputs, structure)


def gathered(
    request: Request, state: list[Any], outputs: list[list[Value]], structure: pytree.Structure
) -> tuple[Any, Any]:
    """``(final, ys)``, from the outputs of the steps in the order in which they ran."""
    stacked = [np.stack(parts[:: -1 if request.reverse else 1]) for parts in zip(*outputs, strict=True)]
    final = [x if type(x) is Tracer else operand(x).copy()[()] for x in state]
    return request.state_structure.unflatten(final), structure.unflatten(stacked)


def first_step(init: list[Value], xs: list[Value], lengths: Value, reverse: bool) -> list[Value]:
    """The state and x with which each row starts. A row with no steps borrows another's."""
    t = np.maximum(lengths - 1, 0) * reverse
    firsts = [*init, *[np.take_along_axis(x, by_row(t[None], x), 0)[0] for x in xs]]
    firsts = [ops.STOP_GRADIENT(x) for x in firsts]
    if type(lengths) is Tracer or not lengths.any():
        return [np.where(by_row(lengths > 0, x), x, x.dtype.type(0)) for x in firsts]
    return (
        firsts
        if lengths.all()
        else [np.where(by_row(lengths > 0, x), x, x[lengths.argmax()]) for x in firsts]
    )
