"""Stores a step's large arrays of short vectors one coordinate after another. ``lower_step.py`` asks.

In ``x[None] - x[:, None]``, for N points in space, the result is (N, N, 3). Its last axis is too short for a
vector, and along any other each lane would be loaded and stored by itself. So it is laid out as three
*planes* of (N, N), and so is all that is computed from it. Only the small operands are copied.
"""

import math

import numpy as np

from loopgrad.compiler.lowering.common import REDUCTIONS, Lowering, new_array
from loopgrad.compiler.lowering.instructions import Compute, View
from loopgrad.graph.core import Node, Shape

MOST_PLANES = 4
LEAST_WIDTH = 16  # of a plane
LEAST_ROWS = 8  # of a plane, so that copying the operands that they all read costs little


def lower_in_planes(lowering: Lowering, node: Node) -> View | None:
    """Lower an elementwise operation or a reduction with its result in planes, or return None."""
    args = [lowering.views[arg] for arg in node.args]
    if node.op in REDUCTIONS and _suits_planes(args[0].shape) and args[0].strides[-2] == 1:
        out = _new_planes(node.shape, node.dtype)
        return lowering.reduce_into(out, lowering.terms_of(node, out), REDUCTIONS[node.op])
    if not (node.op.elementwise and _suits_planes(node.shape)):
        return None
    if any(x.shape == node.shape and 0 not in x.strides and x.strides[-2] != 1 for x in args):
        return None  # a whole operand has another layout, which is then the cheapest
    for i, x in enumerate(args):
        if x.broadcast(node.shape).strides[-2] not in (0, 1):
            args[i] = _new_planes(x.shape, x.base.dtype)
            lowering.add(Compute(args[i].squeezed(), [x.squeezed()]))
    out, operands = _new_planes(node.shape, node.dtype), [x.broadcast(node.shape).squeezed() for x in args]
    lowering.add(Compute(out.squeezed(), operands, node.op, dict(node.params)))
    return out


def _suits_planes(shape: Shape) -> bool:
    if len(shape) < 3:
        return False
    *outer, width, planes = shape
    return 1 < planes <= MOST_PLANES and width >= LEAST_WIDTH and math.prod(outer) >= LEAST_ROWS


def _new_planes(shape: Shape, dtype: np.dtype) -> View:
    """Make an array whose last axis is the outermost in memory."""
    return new_array((shape[-1], *shape[:-1]), dtype).transposed([*range(1, len(shape)), 0])
