"""Proves which values are 0 on *padded* steps, those past a row's length. ``absorb.py`` asks.

A kernel with lengths does not run padded steps, so it can take over only work that comes to 0 there::

    where(t < lengths, loss(ys), 0)         0 on padded steps: it may move into the kernel
    tanh(ys)                                0 there too, since the kernel pads ys with zeros
    (ys - 1) ** 2                           not 0: it must stay outside
"""

from collections.abc import Sequence

import numpy as np

from loopgrad.compiler.passes.axes import TIME_MAJOR, LoopAxes, NodeAxes, follow_axes
from loopgrad.compiler.passes.step_program import KERNEL
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node

KEEP_ZERO = {ops.ADD, ops.SUBTRACT, ops.NEGATIVE, ops.CAST, ops.ABS, ops.TANH, ops.RELU, ops.SUM, ops.PLACE}
"""Operations that give 0 where all their arguments are 0."""


def same_lengths(a: Node, b: Node) -> bool:
    """Whether two nodes are the same array of lengths, but for checks and reshapes.

    If so, they agree on which steps are padded, so one's zeros fall on the steps that the other skips.
    """
    return _original(a) is _original(b)


def _original(lengths: Node) -> Node:
    """The node behind any checks and reshapes of ``lengths``, which change none of its numbers."""
    while lengths.op in (ops.CHECK, ops.RESHAPE):
        lengths = lengths.args[-1]
    return lengths


def zero_on_padding(graph: Graph, lengths: Node, steps: int) -> dict[Node, NodeAxes]:
    """Find the nodes that are 0 on padded steps, and the sums to which those steps add 0.

    Each comes with the axes along which that holds, since an array may have other axes of the sizes T and B.
    """
    zero: dict[Node, LoopAxes] = {}  # without the sums, which are not themselves 0
    proved = {}
    for node in graph.nodes:
        if _is_zero_padded_output(node, lengths, steps) or _is_mask(node, lengths, steps):
            zero[node] = TIME_MAJOR
            continue
        position = next((i for i, arg in enumerate(node.args) if arg in zero), None)
        if position is None or not (axes := follow_axes(node, position, zero[node.args[position]])):
            continue
        if _gives_zero(node, [zero.get(arg) == own for arg, own in zip(node.args, axes.args)]):
            proved[node] = axes
            if axes.result.has_both:
                zero[node] = axes.result
    return proved


def _is_zero_padded_output(node: Node, lengths: Node, steps: int) -> bool:
    """Whether the node is a stacked output that a kernel with these lengths pads with zeros."""
    if node.op is not ITEM or node.args[0].op is not KERNEL:
        return False
    kernel = node.args[0]
    program = kernel.params["program"]
    is_padded = program.sorts_rows and node.params["index"] in program.zero_padded
    return is_padded and same_lengths(kernel.args[-1], lengths) and node.shape[0] == steps


def _is_mask(node: Node, lengths: Node, steps: int) -> bool:
    """Whether the node is ``np.arange(steps)[:, None] < lengths``, which is what ``lg.mask`` makes."""
    if node.op is not ops.LESS or node.shape != (steps, *lengths.shape):
        return False
    times, limit = node.args
    fits = times.op is CONSTANT and times.shape == (steps, 1) and limit.shape[-1:] == lengths.shape
    return fits and same_lengths(limit, lengths) and np.array_equal(times.value[:, 0], np.arange(steps))


def _gives_zero(node: Node, zero_args: Sequence[bool]) -> bool:
    """Whether a node is certainly 0 on padded steps, given which arguments are. At least one of them is.

    Any other argument may hold infinity or NaN there, so ``0 * x`` is 0 only if ``x`` is a finite constant.
    """
    op = node.op
    constants = [x.value if x.op is CONSTANT and not x.shape else np.nan for x in node.args]
    zero = [known or value == 0 for known, value in zip(zero_args, constants)]
    if op is ops.WHERE:
        condition, if_true, if_false = zero
        return if_false and (condition or if_true)
    if op is ops.MULTIPLY:
        return all(is_zero or np.isfinite(value) for is_zero, value in zip(zero, constants))
    if op is ops.DIVIDE:
        return zero[0] and abs(constants[1]) > 0
    if op is ops.EINSUM:
        return all(zero) or any(zero[i] for i in node.params.get("guard", ()))
    if op in (ops.SCALE, ops.SCATTER) or (op is ops.WHOLE_POWER and node.params["n"] > 0):
        return zero[0]
    return op is ops.AND or ((op.view or op in KEEP_ZERO) and all(zero))
