"""Rules for the primitives that rearrange entries in a way that is known when the program is traced."""

from collections.abc import Sequence

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Shape, Value
from loopgrad.graph.tracer import Tracer
from loopgrad.jax.translation.rules import rule, stored_dtype


def integers(numbers: Sequence[int]) -> Shape:
    """A tuple of Python's integers. JAX's parameters may hold NumPy's."""
    return tuple(map(int, numbers))


@rule("reshape", takes_complex=True)
def _reshape(x: Value, *, new_sizes: Shape, dimensions: Shape | None) -> Value:
    return np.reshape(x if dimensions is None else np.transpose(x, dimensions), integers(new_sizes))


@rule("squeeze", takes_complex=True)
def _squeeze(x: Value, *, dimensions: Shape) -> Value:
    return np.squeeze(x, integers(dimensions))


@rule("transpose", takes_complex=True)
def _transpose(x: Value, *, permutation: Shape) -> Value:
    return np.transpose(x, integers(permutation))


@rule("rev", takes_complex=True)
def _reverse(x: Value, *, dimensions: Shape) -> Value:
    return np.flip(x, integers(dimensions))


@rule("broadcast_in_dim", takes_complex=True)
def _broadcast(x: Value, *, shape: Shape, broadcast_dimensions: Shape) -> Value:
    """Axis ``i`` of ``x`` becomes axis ``broadcast_dimensions[i]`` of the result."""
    size_of = dict(zip(broadcast_dimensions, x.shape))
    x = np.transpose(x, integers(np.argsort(broadcast_dimensions).tolist()))
    x = np.reshape(x, [size_of.get(axis, 1) for axis in range(len(shape))])
    return x if x.shape == shape else np.broadcast_to(x, integers(shape))


@rule("iota")
def _iota(*, dtype: np.dtype, shape: Shape, dimension: int) -> Value:
    counts = np.arange(shape[dimension]).astype(dtype)
    return _broadcast(counts, shape=shape, broadcast_dimensions=(dimension,))


@rule("empty2", takes_complex=True, ignores=["memory_space"])
def _empty_scalar(*, dtype: np.dtype) -> Value:
    return stored_dtype(dtype).type(0)


@rule("slice", takes_complex=True)
def _slice(x: Value, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None) -> Value:
    steps = [1] * x.ndim if strides is None else integers(strides)
    return x[tuple(map(slice, integers(start_indices), integers(limit_indices), steps))]


@rule("concatenate", takes_complex=True)
def _concatenate(*parts: Value, dimension: int) -> Value:
    return np.concatenate(parts, int(dimension))


@rule("stack", takes_complex=True)
def _stack(*parts: Value, axis: int) -> Value:
    return np.stack(parts, int(axis))


@rule("split", takes_complex=True)
def _split(x: Value, *, sizes: Shape, axis: int) -> list[Value]:
    return np.split(x, np.cumsum(sizes)[:-1].tolist(), int(axis))


@rule("unstack", takes_complex=True)
def _unstack(x: Value, *, axis: int) -> list[Value]:
    return [x[(slice(None),) * axis + (i,)] for i in range(x.shape[axis])]


@rule("tile", takes_complex=True)
def _tile(x: Value, *, reps: Shape) -> Value:
    return np.tile(x, integers(reps))


@rule("pad", takes_complex=True)
def pad(x: Value, fill: Value, *, padding_config: Sequence[Shape]) -> Value:
    """Each axis has padding before, after and between its entries. Negative padding cuts entries off."""
    shape, places, kept = [], [], []
    for size, widths in zip(x.shape, padding_config):
        before, after, between = integers(widths)
        start, span = max(before, 0), max(size + (size - 1) * between, 0)
        shape.append(start + span + max(after, 0))
        places.append(None if shape[-1] == size else range(start, start + span, between + 1))
        kept.append(slice(start - before, start + span + after))
    padded = ops.PLACE(x, shape=tuple(shape), indices=(tuple(places),))
    if type(fill) is Tracer or any(np.asarray(fill).tobytes()):  # by its bits, since -0.0 equals 0
        is_entry = ops.PLACE(np.ones(x.shape, np.int8), shape=tuple(shape), indices=(tuple(places),))
        padded = np.where(is_entry != 0, padded, fill)
    return padded[tuple(kept)]
