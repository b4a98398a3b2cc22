"""Primitives that combine the entries along an axis: reductions, running sums and products of two arrays.

A reduction keeps its reduced axes, with size 1. The handlers in ``numpy_api`` reshape them away.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from loopgrad.graph import numerics
from loopgrad.graph.core import AxisLabels, Op, Shape, ShapeAndType, Shaped
from loopgrad.graph.numerics import labels
from loopgrad.graph.ops.layout import BROADCAST
from loopgrad.graph.ops.rules import labels_except, mixing
from loopgrad.graph.types import Array


def _infer_reduction(x: Shaped, *, axes: Shape) -> ShapeAndType:
    return tuple(1 if i in axes else n for i, n in enumerate(x.shape)), x.dtype


def _reduction(
    name: str, ufunc: np.ufunc, vjp: Callable[..., Array], selects: Callable[..., Array] | None = None
) -> Op:
    """Define the reduction by ``ufunc`` over the parameter ``axes``."""

    def labelled(out: Shaped, x: Shaped, *, axes: Shape) -> AxisLabels:
        # Only a sum can be split into parts that are added later. Other reductions mix their axes.
        mixed = () if ufunc is np.add else axes
        return [labels_except(x, mixed)], labels_except(out, axes)

    run = partial(numerics.reduce, ufunc)
    return Op(name, run, _infer_reduction, vjp, save_for_backward=True, axes=labelled, selects=selects)


def _winners(i: int, y: Array, x: Array, *, axes: Shape) -> Array:
    """The entries of ``x`` that its maximum or minimum ``y`` came from. A NaN always wins."""
    return (x == y) | (x != x)


def _vjp_extreme(i: int, g: Array, y: Array, x: Array, *, axes: Shape) -> Array:
    """Entries that tie for the maximum or minimum get equal shares of ``g``."""
    wins = _winners(i, y, x, axes=axes)
    return np.where(wins, g / SUM(wins.astype(x.dtype), axes=axes), 0)


SUM: Op = _reduction("sum", np.add, lambda i, g, y, x, *, axes: BROADCAST(g, shape=x.shape))
MAX = _reduction("max", np.maximum, _vjp_extreme, _winners)
MIN = _reduction("min", np.minimum, _vjp_extreme, _winners)
CUMSUM: Op = Op(
    "cumsum",
    lambda x, *, axis: np.cumsum(x, axis, x.dtype),
    lambda x, *, axis: (x.shape, x.dtype),
    lambda i, g, y, x, *, axis: np.flip(CUMSUM(np.flip(g, axis), axis=axis), axis),
    save_for_backward=True,
    axes=mixing(lambda axis: [axis]),
)


def _infer_einsum(a: Shaped, b: Shaped, *, spec: str, guard: Shape = ()) -> ShapeAndType:
    left, right, out = labels(spec)
    size = dict(zip(left + right, a.shape + b.shape))
    return tuple(map(size.__getitem__, out)), a.dtype


def _vjp_einsum(i: int, g: Array, y: Array, a: Array, b: Array, *, spec: str, guard: Shape = ()) -> Array:
    """The product of ``g`` with the other operand. ``g`` is guarded, and a guarded operand stays so."""
    left, right, out = labels(spec)
    guard = (0, 1) if 1 - i in guard else (i,)
    if i == 0:
        return EINSUM(g, b, spec=f"{out},{right}->{left}", guard=guard)
    return EINSUM(a, g, spec=f"{left},{out}->{right}", guard=guard)


EINSUM: Op = Op(
    "einsum",
    numerics.einsum,
    _infer_einsum,
    _vjp_einsum,
    save_for_backward=True,
    axes=lambda out, a, b, *, spec, guard=(): (list(labels(spec)[:2]), labels(spec)[2]),
)
"""The product of two arrays by a ``spec`` such as ``"ij,jk->ik"``.

No label repeats within an operand, and each is in at least two of the operands and the result. In a
derivative, ``guard`` lists the operands that are cotangents. As in ``scale``, their zeros add 0 even where
they multiply NaN or infinity, so masked rows of missing data add nothing.
"""
