"""A function as a graph of such operations as ONNX has."""

from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_lowercase
from typing import Any

import numpy as np

from loopgrad.autodiff.scan_args import Request
from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.scanning import compiled, intercept
from loopgrad.export.program import lowered, plain_scan, traced, unguarded
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Op, Shape, Value
from loopgrad.graph.numerics import Index
from loopgrad.graph.numpy_api.indexing import take
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.graph.tracer import Tracer
from loopgrad.nn.cells import GRUCell, LSTMCell, RNNCell

# ONNX's operator, and for each of its gates the place of that gate in PyTorch's order, which is ours.
_BUILT_IN = {RNNCell: ("RNN", [0]), GRUCell: ("GRU", [1, 0, 2]), LSTMCell: ("LSTM", [0, 3, 1, 2])}
_NO_INDEX = 1 << 40  # outside every table, so that the run-time refuses it too


def _recurrent_types(*args: Any, states: int, **params: Any) -> list[tuple[Any, Any]]:
    x, h = args[0], args[-1]
    return [((x.shape[0], *h.shape), x.dtype), *[(h.shape, h.dtype)] * states]


RECURRENT = Op("recurrent", NotImplemented, _recurrent_types, linearize=NotImplemented)
"""ONNX's RNN, GRU or LSTM, forward in time. It takes x, W, R, B and the states."""
FMOD = Op("fmod", np.fmod, ops.REMAINDER.infer)
SHIFT = Op("shift", lambda a, n, *, left: a << n if left else a >> n, ops.ADD.infer)


def onnx_graph(f: Callable[..., Sequence[Value]], like: Sequence[Any]) -> Graph:
    with intercept(_scan):
        graph = traced(f, like)
    return lowered(graph, lambda node: False, INSTEAD)


def _scan(request: Request) -> tuple[Any, Any]:
    cell: Any = getattr(request.step, "__self__", None)
    arrays = [*request.init, *request.xs]
    if (
        type(cell) in _BUILT_IN
        and request.step == cell.step
        and request.lengths is None  # several run-times ignore these operators' sequence_lens
        and Tracer in map(type, arrays)
        and [np.ndim(x) for x in arrays] == [2] * len(request.init) + [3]
        # Run-times have these operators in float32 only.
        and all(x.dtype == np.float32 for x in (*arrays, cell.weight_ih, cell.weight_hh))
    ):
        return _built_in(cell, request)
    with intercept(None):
        return compiled(request)


def _built_in(cell: Any, request: Request) -> tuple[Any, Any]:
    kind, order = _BUILT_IN[type(cell)]
    (xs,), step, size = request.xs, -1 if request.reverse else 1, cell.weight_hh.shape[1]

    def reordered(weight: Value) -> Value:
        blocks = np.split(np.zeros(len(order) * size, np.float32) if weight is None else weight, len(order))
        return np.concatenate([blocks[i] for i in order])[None]

    weights = [reordered(cell.weight_ih), reordered(cell.weight_hh)]
    weights.append(np.concatenate([reordered(cell.bias_ih), reordered(cell.bias_hh)], axis=1))
    attributes: dict[str, Any] = {"hidden_size": size}
    if kind == "GRU":
        attributes["linear_before_reset"] = 1
    if kind == "RNN":
        attributes["activations"] = (cell.nonlinearity.title(),)
    first = [leaf[None] for leaf in request.init]
    results = RECURRENT(xs[::step], *weights, *first, kind=kind, states=len(first), **attributes)
    ys, *final = (np.squeeze(x, -3) for x in results)
    return request.state_structure.unflatten(final), ys[::step]


# Operations that ONNX lacks, or has only for some types


def _remainder(a: Value, b: Value) -> Value:
    rest = FMOD(a, b)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    whole = ops.DIVIDE(a - a % b, b)
    return np.floor(whole + 0.5) if a.dtype.kind == "f" else whole


def _checked_index(ids: Value, *, size: int, wrap: bool) -> Value:
    ids = np.where(ids < 0, ids + size, ids) if wrap else ids
    return np.where((ids < 0) | (ids >= size), _NO_INDEX, ids)


def _check(ok: Value, x: Value, *, error: Any) -> Value:
    """ONNX cannot raise. What fails is NaN, or for integers an index that the run-time refuses."""
    if x.dtype.kind == "f":
        return np.where(ok, x, np.nan)
    return x + take(np.zeros(1, x.dtype), cast(~ok, ops.INT), 0)


def _place(*pieces: Value, shape: Shape, indices: tuple[Index, ...]) -> Value:
    """Along each axis, an entry is looked up in the piece or in a zero that is joined to it."""
    total = pieces[0].dtype.type(0)
    for piece, index in zip(pieces, indices):
        for axis, part in enumerate(index):
            if part is not None:
                sources = np.full(shape[axis], len(part))
                sources[part] = np.arange(len(part))
                zero = ops.zeros((*piece.shape[:axis], 1, *piece.shape[axis + 1 :]), piece.dtype)
                piece = take(np.concatenate([piece, zero], axis), sources, axis)
        total = total + piece
    return total


def _scatter(g: Value, ids: Value, *, batch: int, shape: Shape) -> Value:
    labels = ascii_lowercase[: g.ndim]
    chosen = (ids[..., None] == np.arange(shape[batch])).astype(g.dtype)
    return np.einsum(f"{labels[: ids.ndim]}Z,{labels}->{labels[:batch]}Z{labels[ids.ndim :]}", chosen, g)


def _as_numbers(op: Op, *args: Value, **params: Any) -> Value | None:
    """For types that ONNX Runtime lacks this operator on."""
    if args[-1].dtype.kind not in ("bu" if op is ops.WHERE else "b"):
        return None
    numbers = [x if op is ops.WHERE and i == 0 else cast(x, ops.INT) for i, x in enumerate(args)]
    return cast(op(*numbers, **params), args[-1].dtype)


def _shift(op: Op, a: Value, n: Value) -> Value:
    """ONNX shifts only unsigned numbers, and by fewer bits than they have."""
    bits = 8 * a.dtype.itemsize
    n = cast(n, ops.INT)
    short, unsigned = (n >= 0) & (n < bits), np.dtype(f"u{a.dtype.itemsize}")
    sign = -cast(a < 0, a.dtype) if a.dtype.kind == "i" and op is ops.RIGHT_SHIFT else None
    x = cast(a if sign is None else a ^ sign, unsigned)
    x = SHIFT(x, cast(np.where(short, n, 0), unsigned), left=op is ops.LEFT_SHIFT) * cast(short, unsigned)
    return cast(x, a.dtype) if sign is None else cast(x, a.dtype) ^ sign


_ON_NUMBERS = (ops.ADD, ops.MULTIPLY, ops.MAXIMUM, ops.MINIMUM, ops.MAX, ops.MIN, ops.ABS, ops.WHERE)
INSTEAD: dict[Op, Callable[..., Any]] = {
    **{op: partial(_as_numbers, op) for op in (*_ON_NUMBERS, ops.LESS, ops.LESS_EQUAL)},
    **{op: partial(_shift, op) for op in (ops.LEFT_SHIFT, ops.RIGHT_SHIFT)},
    SCAN: plain_scan,
    ops.EINSUM: unguarded,
    # ONNX Runtime has no wider one.
    ops.ARCTAN: lambda x: np.arctan(x.astype(np.float32)).astype(x.dtype) if x.dtype == float else None,
    ops.FLOOR: lambda x: None if x.dtype.kind == "f" else x,
    ops.REMAINDER: _remainder,
    ops.FLOOR_DIVIDE: _floor_divide,
    ops.STOP_GRADIENT: lambda x: x,
    ops.CHECK: _check,
    ops.CHECK_INDEX: _checked_index,
    ops.PLACE: _place,
    ops.SCATTER: _scatter,
}
