"""``scan`` as the Python loop that it stands for: under ``interpreted``, and unrolled inside another step."""

from typing import Any

import numpy as np

from loopgrad.autodiff.scan_args import Request, by_row, cut_gradient, shape_of
from loopgrad.graph import ops
from loopgrad.graph.core import Value
from loopgrad.graph.numpy_api.operands import operand
from loopgrad.graph.traced import Traced


def plain_loop(request: Request) -> tuple[Any, Any]:
    lengths = request.lengths
    xs = request.xs if lengths is None else [_harmless(x, lengths) for x in request.xs]
    cuts = request.cuts() if request.truncate else None
    state = [x.copy() if hasattr(x, "shape") else x for x in request.init]
    outputs = []
    order = -1 if request.reverse else 1
    for t in range(request.steps)[::order]:
        given = state if cuts is None else [cut_gradient(cuts[t], leaf) for leaf in state]
        if lengths is not None:
            given = [leaf.copy() for leaf in given]  # the step may change them in place
        new, ys, structure = request.call(given, [x[t].copy() for x in xs])
        if lengths is not None:
            live = t < lengths
            if any(shape_of(y)[:1] != lengths.shape for y in ys):
                raise ValueError(
                    "with lengths, every output of a step that is not compiled needs a leading batch axis"
                )
            new = [np.where(by_row(live, after), after, before) for after, before in zip(new, state)]
            ys = [np.where(by_row(live, y), y, y.dtype.type(0)) for y in ys]
        state = new
        outputs.append([y.copy() for y in ys])
    stacked = [np.stack(parts[::order]) for parts in zip(*outputs, strict=True)]
    final = [x if type(x) is Traced else operand(x).copy()[()] for x in state]
    return request.state_structure.unflatten(final), structure.unflatten(stacked)


def _harmless(x: Value, lengths: Value) -> Value:
    """``x`` with real data in place of its padding. Every row is computed here, and 0 times NaN is NaN."""
    last = np.minimum(np.arange(len(x))[:, None], np.maximum(lengths - 1, 0))
    x = np.take_along_axis(x, by_row(last, x), 0)
    filler = x.dtype.type(0)
    if type(lengths) is not Traced:
        if lengths.all():
            return x
        if lengths.any():
            filler = ops.STOP_GRADIENT(x[:, lengths.argmax(), None])
    return np.where(by_row((lengths > 0)[None], x), x, filler)
