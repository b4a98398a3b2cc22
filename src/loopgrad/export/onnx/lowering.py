"""Traces a function, and rewrites its graph into operations that ONNX and its run-times have.

Each function below replaces an operation that ONNX lacks, lacks for some types, or computes otherwise than
NumPy. For example:

    y = max(x, axes)    ->    nans = sum(where(x == x, 0, x), axes)
                              y = where(nans == 0, raw_max(x, axes), nans)

The result still has the fixed sizes of its trace. ``sizes`` frees them afterwards.

A replacement that returns None keeps the operation as it is.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from string import ascii_lowercase

import numpy as np

from loopgrad.autodiff.scan_op import SCAN
from loopgrad.autodiff.scanning import intercept
from loopgrad.export.onnx.recurrent import scan_for_onnx
from loopgrad.export.program import Replacements, Rolling, lower, plain_scan, trace, unguarded_product
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Op, Shape, Value
from loopgrad.graph.numerics import Index
from loopgrad.graph.numpy_api.indexing import take
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.graph.source import call_user
from loopgrad.graph.trace import Trace

_BAD_INDEX = 1 << 40  # outside every table, so that the run-time refuses it too

# ONNX's own operators, where they differ from ours.
FMOD = Op("fmod", np.fmod, ops.REMAINDER.infer)
"""``Mod``. Its sign may be that of either operand."""
SHIFT = Op("shift", lambda a, n, *, left: a << n if left else a >> n, ops.ADD.infer)
"""``BitShift``, of an unsigned number, by fewer bits than it has."""
RAW_MAX = replace(ops.MAX, name="raw_max")
"""``ReduceMax``, which may pass over a NaN."""
RAW_MIN = replace(ops.MIN, name="raw_min")
"""``ReduceMin``, which may too."""


def trace_and_lower(f: Callable[..., Sequence[Value]], examples: Sequence[Value], rolling: Rolling) -> Graph:
    """The graph of ``f`` for arguments shaped like ``examples``, in operations that ``writer`` knows."""
    with intercept(scan_for_onnx):
        graph = trace(f, examples, rolling)
    return lower(graph, lambda node: False, REPLACEMENTS)


def count_operations(f: Callable[..., Sequence[Value]], examples: Sequence[Value]) -> int:
    """How many operations ``f`` makes on arguments shaped like ``examples``, with its loops written out."""
    with intercept(scan_for_onnx), Trace(fixed=True, keeps_loops=True) as whole:
        call_user(f, *[whole.input(x.shape, x.dtype) for x in examples])
    return len(whole.nodes)


def _via_integers(op: Op, *args: Value, **params: object) -> Value | None:
    """Computes in int64 where ONNX Runtime lacks the type: on booleans, and for ``where`` on unsigned too."""
    dtype = args[-1].dtype
    if op is ops.WHERE and dtype.kind in "bu":
        condition, a, b = args
        return cast(op(condition, cast(a, ops.INT), cast(b, ops.INT)), dtype)
    if dtype.kind == "b":
        return cast(op(*[cast(x, ops.INT) for x in args], **params), dtype)
    return None


def _extreme(op: Op, raw_op: Op, x: Value, *, axes: Shape) -> Value | None:
    """A ``max`` or ``min`` over axes that is NaN if any entry is, as in NumPy. ``argmax`` rests on that."""
    if x.dtype.kind != "f":
        return _via_integers(op, x, axes=axes)
    nans = ops.SUM(np.where(x == x, 0, x), axes=axes)
    return np.where(nans == 0, raw_op(x, axes=axes), nans)


def _remainder(a: Value, b: Value) -> Value:
    """NumPy's ``a % b``, which has the sign of b."""
    rest = FMOD(a, b)
    return np.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _floor_divide(a: Value, b: Value) -> Value:
    """NumPy's ``a // b``. With the remainder taken away the division is exact, or for floats nearly so."""
    quotient = ops.DIVIDE(a - a % b, b)
    return np.floor(quotient + 0.5) if a.dtype.kind == "f" else quotient


def _arctan(x: Value) -> Value | None:
    """Computes a float64 ``arctan`` in float32, the only type for which ONNX Runtime has ``Atan``."""
    return np.arctan(x.astype(np.float32)).astype(x.dtype) if x.dtype == np.float64 else None


def _checked_index(ids: Value, *, size: int, wrap: bool) -> Value:
    """Indices from 0 to size - 1. One out of range becomes an index at which the run-time's look-up fails."""
    if wrap:
        ids = np.where(ids < 0, ids + size, ids)
    return np.where((ids < 0) | (ids >= size), _BAD_INDEX, ids)


def _check(ok: Value, x: Value, *, error: object) -> Value:
    """ONNX cannot raise. Where a check fails, a float becomes NaN, and an integer makes a look-up fail."""
    if x.dtype.kind == "f":
        return np.where(ok, x, np.nan)
    return x + take(np.zeros(1, x.dtype), cast(~ok, ops.INT), 0)


def _place(*pieces: Value, shape: Shape, indices: tuple[Index, ...]) -> Value:
    """Zeros of ``shape`` with each piece added into its slice, written with look-ups.

    Along each sliced axis a zero is appended to the piece. Every place then looks up its entry of the piece,
    or that zero.
    """
    total = pieces[0].dtype.type(0)
    for piece, index in zip(pieces, indices):
        for axis, places in enumerate(index):
            if places is not None:
                sources = np.full(shape[axis], len(places))
                sources[places] = np.arange(len(places))
                zero = ops.zeros((*piece.shape[:axis], 1, *piece.shape[axis + 1 :]), piece.dtype)
                piece = take(np.concatenate([piece, zero], axis), sources, axis)
        total = total + piece
    return total


def _scatter(values: Value, ids: Value, *, batch: int, shape: Shape) -> Value:
    """Zeros of ``shape`` with each of the values added at its id, as a product with one-hot rows."""
    one_hot = (ids[..., None] == np.arange(shape[batch])).astype(values.dtype)
    labels = ascii_lowercase[: values.ndim]
    spec = f"{labels[: ids.ndim]}Z,{labels}->{labels[:batch]}Z{labels[ids.ndim :]}"

    def added_up(x: Value) -> Value:
        return np.einsum(spec, one_hot, x.astype(values.dtype))

    if values.dtype.kind != "f":
        return added_up(values)
    # The zeros of one_hot would spread a NaN or an infinity to every id, so those are counted apart. A NaN
    # counts as an infinity of each sign, and their sum is NaN again.
    total = added_up(np.where(np.isfinite(values), values, 0))
    total = np.where(added_up(~(values < np.inf)) > 0, total + np.inf, total)
    return np.where(added_up(~(values > -np.inf)) > 0, total - np.inf, total)


def _shift(op: Op, a: Value, n: Value) -> Value:
    """NumPy's ``a << n`` or ``a >> n``, for any sign of a and any n, from ``SHIFT``."""
    n = cast(n, ops.INT)
    in_range = (n >= 0) & (n < 8 * a.dtype.itemsize)
    unsigned = np.dtype(f"u{a.dtype.itemsize}")

    def shifted_with_zeros(x: Value) -> Value:
        bits = SHIFT(cast(x, unsigned), cast(np.where(in_range, n, 0), unsigned), left=op is ops.LEFT_SHIFT)
        return cast(bits * cast(in_range, unsigned), a.dtype)

    if op is ops.LEFT_SHIFT or a.dtype.kind != "i":
        return shifted_with_zeros(a)
    sign = -cast(a < 0, a.dtype)  # a negative number is inverted before and after, which shifts in ones
    return shifted_with_zeros(a ^ sign) ^ sign


_LACKING_ON_BOOLEANS = (
    *(ops.ADD, ops.MULTIPLY, ops.MAXIMUM, ops.MINIMUM),
    *(ops.ABS, ops.WHERE, ops.LESS, ops.LESS_EQUAL),
)
REPLACEMENTS: Replacements = {
    **{op: partial(_via_integers, op) for op in _LACKING_ON_BOOLEANS},
    ops.MAX: partial(_extreme, ops.MAX, RAW_MAX),
    ops.MIN: partial(_extreme, ops.MIN, RAW_MIN),
    ops.LEFT_SHIFT: partial(_shift, ops.LEFT_SHIFT),
    ops.RIGHT_SHIFT: partial(_shift, ops.RIGHT_SHIFT),
    SCAN: plain_scan,
    ops.EINSUM: unguarded_product,
    ops.ARCTAN: _arctan,
    ops.FLOOR: lambda x: None if x.dtype.kind == "f" else x,
    ops.REMAINDER: _remainder,
    ops.FLOOR_DIVIDE: _floor_divide,
    ops.STOP_GRADIENT: lambda x: x,
    ops.CHECK: _check,
    ops.CHECK_INDEX: _checked_index,
    ops.PLACE: _place,
    ops.SCATTER: _scatter,
}
