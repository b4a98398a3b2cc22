"""The rules of operators that make tensors from nothing, or copy entries to places that are fixed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Shaped, Value
from loopgrad.graph.numpy_api.operands import broadcast, cast
from loopgrad.torch.translation.rules import (
    RULES,
    Number,
    as_dtype,
    operator_named,
    reshape,
    rule,
    slice_along,
)

# The options of a factory name the result's dtype, device and strides, which the recording has checked.


def _filled(value: Number, out: Shaped, *sizes: object, **options: object) -> Value:
    return np.broadcast_to(as_dtype(value, out.dtype), out.shape)[()]


for _name in ("zeros", "zeros_like", "new_zeros", "empty.memory_format", "empty_like", "new_empty"):
    RULES[_name] = partial(_filled, 0)
for _name in ("ones", "ones_like", "new_ones"):
    RULES[_name] = partial(_filled, 1)


@rule("full", "full_like", "new_full", "scalar_tensor")
def _full(out: Shaped, *args: Any, **options: object) -> Value:
    return _filled(args[-1], out)


def _table(name: str, out: Shaped, *args: Number, **options: object) -> Value:
    """A tensor that depends on numbers alone, which PyTorch can make for us."""
    return operator_named(name)(*args, **options).numpy()


for _name in ("arange", "arange.start", "arange.start_step", "linspace", "logspace", "eye", "eye.m"):
    RULES[_name] = partial(_table, _name)
for _name in ("tril_indices", "triu_indices"):
    RULES[_name] = partial(_table, _name)


def _joined(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else ops.CONCATENATE(*parts, axis=axis)


@rule("cat")
def _concatenate(out: Shaped, parts: Sequence[Value], dim: int = 0) -> Value:
    return _joined([cast(x, out.dtype) for x in parts if 0 not in x.shape], dim % len(out.shape))


@rule("stack")
def _stack(out: Shaped, parts: Sequence[Value], dim: int = 0) -> Value:
    axis = dim % len(out.shape)
    shape = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
    return _joined([reshape(cast(x, out.dtype), shape) for x in parts], axis)


@rule("repeat")
def _repeat(out: Shaped, x: Value, repeats: Sequence[int]) -> Value:
    shape = (1,) * (len(repeats) - len(x.shape)) + x.shape
    if all(1 in pair for pair in zip(shape, repeats)):
        return broadcast(x, out.shape)
    return np.tile(x, repeats)


@rule("flip")
def _flip(out: Shaped, x: Value, dims: Sequence[int]) -> Value:
    return np.flip(x, tuple(dims)) if x.shape else x


@rule("roll")
def _roll(out: Shaped, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    return np.roll(x, tuple(shifts), tuple(dims) or None)


def _padded(mode: str, out: Shaped, x: Value, pad: Sequence[int], value: Number = 0) -> Value:
    """``pad`` has a pair for each axis, from the last. A negative width cuts entries off."""
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    options: Any = {"constant_values": as_dtype(value, x.dtype)} if mode == "constant" else {}
    x = np.pad(x, np.maximum(widths, 0), mode, **options)  # type: ignore[call-overload]
    for axis, (before, after) in enumerate(widths):
        x = slice_along(x, axis, range(max(-before, 0), x.shape[axis] - max(-after, 0)))
    return x


RULES["constant_pad_nd"] = partial(_padded, "constant")
RULES["reflection_pad1d"] = RULES["reflection_pad2d"] = partial(_padded, "reflect")
RULES["replication_pad1d"] = RULES["replication_pad2d"] = partial(_padded, "edge")


@rule("tril")
def _lower_triangle(out: Shaped, x: Value, diagonal: int = 0) -> Value:
    return ops.WHERE(np.tri(x.shape[-2], x.shape[-1], diagonal, np.bool_), x, x.dtype.type(0))


@rule("triu")
def _upper_triangle(out: Shaped, x: Value, diagonal: int = 0) -> Value:
    return ops.WHERE(np.tri(x.shape[-2], x.shape[-1], diagonal - 1, np.bool_), x.dtype.type(0), x)


@rule("diag_embed")
def _diagonal_matrices(out: Shaped, x: Value, offset: int = 0, first: int = -2, second: int = -1) -> Value:
    size = x.shape[-1] + abs(offset)
    columns = _padded("constant", out, x, (max(offset, 0), max(-offset, 0))) if offset else x
    rows = reshape(columns, (*x.shape[:-1], 1, size))
    matrices = ops.WHERE(np.eye(size, k=offset, dtype=bool), rows, x.dtype.type(0))
    return np.moveaxis(matrices, (-2, -1), (first, second))


@rule("diagonal_copy")
def _diagonal(out: Shaped, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    """``torch.diag`` of a matrix."""
    return np.diagonal(x, offset, first, second)


@rule("trace")
def _trace(out: Shaped, x: Value) -> Value:
    return np.trace(cast(x, out.dtype))
