"""Traces a scan of a built-in cell as ONNX's own RNN, GRU or LSTM operator, which run-times do fastest.

``lowering`` hands every call of ``scan`` to ``scan_for_onnx`` while it traces:

    scan(gru_cell.step, h, xs)    ->    ys, h = recurrent(xs, W, R, B, h, kind="GRU")
"""

from typing import NamedTuple

import numpy as np

from loopgrad.autodiff.scan_args import Request
from loopgrad.export.program import scan_as_one_loop
from loopgrad.graph.core import Node, Op, Shape, Value
from loopgrad.graph.tracer import Tracer
from loopgrad.nn.cells import GRUCell, LSTMCell, RNNCell, StandardCell
from loopgrad.pytree import PyTree


class _Operator(NamedTuple):
    name: str
    gate_order: list[int]
    """For each of ONNX's gates, its place in PyTorch's order, which is ours."""


_OPERATORS: dict[type, _Operator] = {
    RNNCell: _Operator("RNN", [0]),
    GRUCell: _Operator("GRU", [1, 0, 2]),
    LSTMCell: _Operator("LSTM", [0, 3, 1, 2]),
}


def _result_types(xs: Node, *others: Node, states: int, **attributes: object) -> list[tuple[Shape, np.dtype]]:
    """The shape rule of ``RECURRENT``: the shape and dtype of the ys, and of each final state.

    ``others`` are the weights and then the initial states, which are all (1, B, H).
    """
    h = others[-1]
    return [((xs.shape[0], *h.shape), xs.dtype), *[(h.shape, h.dtype)] * states]


RECURRENT = Op("recurrent", NotImplemented, _result_types, linearize=NotImplemented)
"""ONNX's operator ``kind``, forward in time. It takes xs (T, B, inputs), the weights W, R and B, and
``states`` arrays (1, B, H). It gives ys (T, 1, B, H) and the final states. The 1 counts directions."""


def scan_for_onnx(request: Request) -> tuple[PyTree, PyTree]:
    """The final state and the ys of a scan: from ``RECURRENT`` where it fits, and otherwise as a loop."""
    cell = getattr(request.step, "__self__", None)
    if isinstance(cell, StandardCell) and _fits_operator(cell, request):
        return _as_operator(cell, request)
    return scan_as_one_loop(request)


def _fits_operator(cell: StandardCell, request: Request) -> bool:
    """Whether this scan is exactly what one of ONNX's recurrent operators computes."""
    arrays = [*request.init, *request.xs]
    return (
        type(cell) in _OPERATORS  # a subclass may have another step
        and request.step == cell.step
        and request.lengths is None  # several run-times ignore these operators' sequence_lens
        and Tracer in map(type, arrays)  # a scan of constants is simply computed
        and [np.ndim(x) for x in arrays] == [2] * len(request.init) + [3]
        # Run-times have these operators in float32 only.
        and all(x.dtype == np.float32 for x in (*arrays, cell.weight_ih, cell.weight_hh))
    )


def _as_operator(cell: StandardCell, request: Request) -> tuple[PyTree, Value]:
    """Traces the scan as one ``RECURRENT`` node, with the cell's weights in ONNX's layout."""
    kind, gate_order = _OPERATORS[type(cell)]
    hidden_size = cell.weight_hh.shape[1]
    direction = -1 if request.reverse else 1
    xs = request.xs[0][::direction]

    def reordered(weight: Value | None) -> Value:
        if weight is None:  # a cell without biases
            weight = np.zeros(len(gate_order) * hidden_size, np.float32)
        gates = np.split(weight, len(gate_order))
        return np.concatenate([gates[i] for i in gate_order])[None]

    biases = np.concatenate([reordered(cell.bias_ih), reordered(cell.bias_hh)], axis=1)
    weights = [reordered(cell.weight_ih), reordered(cell.weight_hh), biases]
    attributes: dict[str, object] = {"hidden_size": hidden_size}
    if isinstance(cell, GRUCell):
        attributes["linear_before_reset"] = 1  # as in PyTorch
    if isinstance(cell, RNNCell):
        attributes["activations"] = (cell.nonlinearity.title(),)
    states = [leaf[None] for leaf in request.init]
    results = RECURRENT(xs, *weights, *states, kind=kind, states=len(states), **attributes)
    ys, *final_states = (np.squeeze(x, -3) for x in results)

    nans = _nans_of_spoiled_rows(xs, request.init, weights)
    final_states = [state + nans[-1] for state in final_states]
    return request.state_structure.unflatten(final_states), (ys + nans)[::direction]


def _nans_of_spoiled_rows(xs: Value, states: list[Value], weights: list[Value]) -> Value:
    """(T, B, 1): NaN from the first step at which a row has read a value that is not finite, and 0 before.

    ONNX Runtime clips what enters each gate, which turns NaN into an ordinary number. Adding this to the
    results brings the NaN back. It rests on ``x - x``, which is NaN unless x is finite.
    """
    nans = np.cumsum(np.sum(xs - xs, axis=-1, keepdims=True), axis=0)
    for state in states:
        nans = nans + np.sum(state - state, axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        from_weights = sum(np.sum(weight - weight) for weight in weights)
    return nans + from_weights
