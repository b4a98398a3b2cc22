"""Tracing a function into a graph of only such operations as ONNX has."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from loopgrad.autodiff.scan_args import Request, by_row
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.scanning import intercept, run
from loopgrad.autodiff.step_tracing import trace_step
from loopgrad.export.composed import COMPOSED
from loopgrad.graph import numerics, ops
from loopgrad.graph.core import Graph, Op, Value, placeholder
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.operands import cast, operand
from loopgrad.graph.source import NeedsValues, call_user
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import Tracer
from loopgrad.nn.cells import GRUCell, LSTMCell, RNNCell

# ONNX's operator, and for each of its gates the place of that gate in PyTorch's order, which is ours.
_BUILT_IN = {RNNCell: ("RNN", [0]), GRUCell: ("GRU", [1, 0, 2]), LSTMCell: ("LSTM", [0, 3, 1, 2])}
_ARITHMETIC = (ops.ADD, ops.MULTIPLY, ops.MAXIMUM, ops.MINIMUM, ops.MAX, ops.MIN, ops.ABS, ops.WHERE)
_ORDERS = (ops.LESS, ops.LESS_EQUAL)


def _recurrent_types(*args: Any, states: int, **params: Any) -> list[tuple[Any, Any]]:
    x, h = args[0], args[-1]
    return [((x.shape[0], *h.shape), x.dtype), *[(h.shape, h.dtype)] * states]


RECURRENT = Op("recurrent", NotImplemented, _recurrent_types, linearize=NotImplemented)
"""ONNX's RNN, GRU or LSTM, of one direction. It takes x, W, R, B, lengths if ``masked``, and the states."""


def refused(what: str) -> ValueError:
    return ValueError(f"cannot export to ONNX: {what}")


class _Lowering(Trace):
    def apply(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        if op in COMPOSED:
            return COMPOSED[op](*args, **params)
        if op is ops.EINSUM and "guard" in params:
            return numerics.guarded(partial(op, spec=params["spec"]), *args, params["guard"])
        if op.stage is not None:  # a custom derivative, of which only the function is wanted
            return params["rule"].primal(*args)
        if op.decompose is not None and (result := op.decompose(*args, **params)) is not None:
            return result
        if op is SCAN:
            args, params = _plain_scan(args, params["loop"], params["steps"])
        elif op is ops.FLOOR and args[0].dtype.kind != "f":
            return args[0].copy()
        elif (op in _ARITHMETIC or op in _ORDERS) and args[-1].dtype == bool:
            numbers = [x if op is ops.WHERE and i == 0 else cast(x, ops.INT) for i, x in enumerate(args)]
            return cast(op(*numbers, **params), ops.BOOL)
        return super().apply(op, args, params)


def lowered(f: Callable[..., Sequence[Value]], like: Sequence[Any]) -> Graph:
    with _Lowering(fixed=True, keeps_loops=True) as trace, intercept(_scan), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this scan is not compiled")
        args = [trace.input(x.shape, x.dtype) for x in like]
        inputs = [x.node for x in args]
        try:
            return Graph(inputs, [trace.node(operand(y)) for y in call_user(f, *args)])
        except NeedsValues as error:
            raise refused(str(error)) from None


def _scan(request: Request) -> tuple[Any, Any]:
    cell: Any = getattr(request.step, "__self__", None)
    arrays = [*request.init, *request.xs]
    if (
        type(cell) in _BUILT_IN
        and request.step == cell.step
        and Tracer in map(type, arrays)
        and [np.ndim(x) for x in arrays] == [2] * len(request.init) + [3]
        # Run-times have these operators in float32 only.
        and all(x.dtype == np.float32 for x in (*arrays, cell.weight_ih, cell.weight_hh))
    ):
        return _built_in(cell, request)
    with intercept(None):
        return run(request, trace_step(request))


def _built_in(cell: Any, request: Request) -> tuple[Any, Any]:
    kind, order = _BUILT_IN[type(cell)]
    (xs,), lengths, size = request.xs, request.lengths, cell.weight_hh.shape[1]

    def reordered(weight: Value) -> Value:
        blocks = np.split(np.zeros(len(order) * size, np.float32) if weight is None else weight, len(order))
        return np.concatenate([blocks[i] for i in order])[None]

    weights = [reordered(cell.weight_ih), reordered(cell.weight_hh)]
    weights.append(np.concatenate([reordered(cell.bias_ih), reordered(cell.bias_hh)], axis=1))
    attributes = {"hidden_size": size, "direction": "reverse" if request.reverse else "forward"}
    if kind == "GRU":
        attributes["linear_before_reset"] = 1
    if kind == "RNN":
        attributes["activations"] = (cell.nonlinearity.title(),)
    given = [] if lengths is None else [lengths.astype(np.int32)]
    first = [leaf[None] for leaf in request.init]
    results = RECURRENT(
        xs, *weights, *given, *first, kind=kind, states=len(first), masked=bool(given), **attributes
    )
    final = [np.squeeze(leaf, 0) for leaf in results[1:]]
    if lengths is not None:  # ONNX gives a row without steps zeros
        final = [np.where(lengths[:, None] > 0, after, before) for after, before in zip(final, request.init)]
    return request.state_structure.unflatten(final), np.squeeze(results[0], 1)


def _plain_scan(args: Sequence[Value], loop: Loop, steps: int) -> tuple[tuple[Value, ...], dict[str, Any]]:
    """The same scan with its step lowered, its weights inside, at least one x, and no lengths."""
    if len(loop.step.outputs) > loop.carries + loop.ys:
        raise refused("the gradient of a scan for its weights")
    consts, init, xs = loop.split_inputs(args)
    inputs, outputs = loop.axes(loop.flat.inputs), loop.axes(loop.flat.outputs)
    if loop.masked and loop.rows and None in outputs:
        raise refused(
            "with lengths, an output of the step that has no batch axis, such as a sum over the rows"
        )
    passed = [i for i, x in enumerate(consts) if type(x) is Tracer]
    clock = [np.arange(steps)[:, None] < args[-1]] if loop.masked else [] if xs else [np.arange(steps)]

    def step(*values: Value) -> list[Value]:
        given, own = dict(zip(passed, values)), values[len(passed) : len(values) - len(clock)]
        shared = [given.get(i, x) for i, x in enumerate(consts)]
        if not loop.masked:
            return loop.flat(*shared, *own)

        def where_live(x: Value, axis: int | None, other: Value = None) -> Value:
            live = values[-1][0] if axis is None else values[-1].reshape(*[1] * axis, -1)  # None: one row
            return np.where(by_row(live, x), x, x.dtype.type(0) if other is None else other)

        state = own[: loop.carries]
        safe = map(
            where_live, own[loop.carries :], inputs[loop.consts + loop.carries :]
        )  # padding may be a bad index
        return list(map(where_live, loop.flat(*shared, *state, *safe), outputs, [*state, *[None] * loop.ys]))

    operands = [*[consts[i] for i in passed], *init]
    graph = lowered(step, [*operands, *[placeholder(x.shape[1:], x.dtype) for x in xs + clock]])
    plain = Loop(graph, len(passed), loop.carries, loop.ys, loop.reverse)
    return (*operands, *xs, *clock), {"loop": plain, "steps": steps, "memory": 0}
