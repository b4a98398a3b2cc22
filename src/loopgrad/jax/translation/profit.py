"""Tells which translated loops XLA would run faster than we do, from the sizes of their operations.

We gain where XLA pays for starting each of many small operations, and where weights are shared by all steps.
The limits here are where the two were measured to tie.
"""

import math

from loopgrad.graph import ops
from loopgrad.graph.core import Node, axis_labels
from loopgrad.graph.loop import Loop
from loopgrad.graph.numpy_api.fourier import FFT
from loopgrad.jax.translation.rules import Unsupported

LARGE_PRODUCT = 1 << 18  # multiplications
LARGE_TRANSFORM = 1024  # entries of one FFT, with all its axes
MOST_COPIED = 1024  # entries of an array that an update of a small part may copy, whatever else the step does
WORK_PER_COPY = 12  # entries that the step must compute for each that such updates copy


def refuse_if_slower(loop: Loop) -> None:
    """Raise ``Unsupported`` for a step that XLA runs faster. As totals, the same operations are fast."""
    totals, varying = {port.node for port in loop.totals}, loop.varying_in(loop.step)
    nodes = [node for node in loop.step.nodes if node not in totals and not node.op.view]
    copies = [_size(node) for node in nodes if _copies_large_array(node)]
    if WORK_PER_COPY * sum(copies) > sum(map(_size, nodes)):
        raise Unsupported(
            f"it updates a part of an array of {max(copies):,} entries, which XLA does in place"
        )
    for node in nodes:
        if node.op is ops.EINSUM and varying.issuperset(node.args) and _is_large_product(node):
            raise Unsupported("each step multiplies large matrices of its own, which XLA does faster")
        if node.op is FFT and _size(node) > LARGE_TRANSFORM:
            raise Unsupported("it holds a large Fourier transform, which XLA does as fast")


def _size(node: Node) -> int:
    return math.prod(node.shape)


def _copies_large_array(node: Node) -> bool:
    """Whether the node writes a few rows of a large table, for which we may copy all of it."""
    if node.op not in (ops.SCATTER, ops.UPDATE):
        return False
    rows, batch = node.args[0 if node.op is ops.SCATTER else -1], node.params["batch"]
    return math.prod(node.shape[batch:]) > max(MOST_COPIED, 4 * math.prod(rows.shape[batch:]))


def _is_large_product(node: Node) -> bool:
    """Whether each matrix product in a stack of them takes ``LARGE_PRODUCT`` multiplications or more."""
    (left, right), out = axis_labels(node)
    size_of = dict(zip([*left, *right], node.args[0].shape + node.args[1].shape))
    stack = set(left) & set(right) & set(out)
    return math.prod(size for label, size in size_of.items() if label not in stack) >= LARGE_PRODUCT
