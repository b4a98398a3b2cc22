"""Primitives that rearrange entries in a way that is fixed when the graph is traced.

They do no arithmetic, apart from ``PLACE`` adding pieces that overlap. An ``Index`` has one ``range`` for
each axis, or None for a whole axis, so slicing never changes the number of axes.
"""

import math

from loopgrad.graph import numerics
from loopgrad.graph.core import AxisLabels, Op, Shape, ShapeAndType, Shaped, broadcast_labels
from loopgrad.graph.numerics import Index
from loopgrad.graph.ops.rules import Piece, infer_given_shape, mixing, slice_along
from loopgrad.graph.types import Array


def _reshape_axes(out: Shaped, x: Shaped, *, shape: Shape) -> AxisLabels:
    """The ``axes`` rule of a reshape, which tells whether an axis such as the batch passes through it.

    An axis does if it keeps its size, and the axes before it keep their total size. That pair of sizes is its
    label on both sides. Any other axis is split or merged, and gets None.
    """

    def keys(sizes: Shape) -> list[tuple[int, int]]:
        return [(math.prod(sizes[:i]), n) for i, n in enumerate(sizes)]

    old, new = keys(x.shape), keys(shape)
    return [[key if key in new else None for key in old]], [key if key in old else None for key in new]


def _sliced_axes(*indices: Index) -> list[int]:
    """The axes of which any of these indices takes only a part."""
    return [i for index in indices for i, part in enumerate(index) if part is not None]


RESHAPE: Op = Op(
    "reshape",
    lambda x, *, shape: x.reshape(shape),
    infer_given_shape,
    lambda i, g, y, x, *, shape: RESHAPE(g, shape=x.shape),
    view=True,
    axes=_reshape_axes,
)
BROADCAST: Op = Op(
    "broadcast",
    numerics.broadcast,
    infer_given_shape,
    lambda i, g, y, x, *, shape: g,
    view=True,
    axes=broadcast_labels,
)
TRANSPOSE: Op = Op(
    "transpose",
    lambda x, *, axes: x.transpose(axes),
    lambda x, *, axes: (tuple(x.shape[i] for i in axes), x.dtype),
    lambda i, g, y, x, *, axes: TRANSPOSE(g, axes=tuple(map(axes.index, range(len(axes))))),
    view=True,
    axes=lambda out, x, *, axes: ([range(len(axes))], axes),
)
SLICE = Op(
    "slice",
    lambda x, *, index: x[numerics.as_slices(index)],
    lambda x, *, index: (tuple(n if r is None else len(r) for n, r in zip(x.shape, index)), x.dtype),
    lambda i, g, y, x, *, index: Piece(index, g),
    view=True,
    axes=mixing(lambda index: _sliced_axes(index)),
)
PLACE = Op(
    "place",
    numerics.place,
    infer_given_shape,
    lambda i, g, y, *pieces, shape, indices: SLICE(g, index=indices[i]),
    axes=mixing(lambda shape, indices: _sliced_axes(*indices)),
)
"""Zeros of ``shape``, with argument ``i`` added into the slice ``indices[i]``. It transposes ``SLICE``."""


def _vjp_concatenate(i: int, g: Array, y: Array, *parts: Array, axis: int) -> Array:
    start = sum(part.shape[axis] for part in parts[:i])
    return SLICE(g, index=slice_along(axis, len(g.shape), range(start, start + parts[i].shape[axis])))


def _infer_concatenate(*parts: Shaped, axis: int) -> ShapeAndType:
    shape = parts[0].shape
    return (*shape[:axis], sum(part.shape[axis] for part in parts), *shape[axis + 1 :]), parts[0].dtype


CONCATENATE = Op(
    "concatenate",
    numerics.concatenate,
    _infer_concatenate,
    _vjp_concatenate,
    axes=mixing(lambda axis: [axis]),
)
