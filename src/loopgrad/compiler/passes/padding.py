"""What is 0 on the steps past each row's length, so that a kernel with those lengths may skip them."""

from collections.abc import Sequence

import numpy as np

from loopgrad.compiler.passes.expand import KERNEL
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Graph, Node, axis_labels

Axes = tuple[int | None, ...]
"""Where an array has its steps and its rows."""

_KEEP_ZERO = {ops.ADD, ops.SUBTRACT, ops.NEGATIVE, ops.CAST, ops.ABS, ops.TANH, ops.RELU, ops.SUM, ops.PLACE}


def follow(node: Node, position: int | None, axes: Axes) -> tuple[list[Axes], Axes] | None:
    """Where each argument and the result have the axes of one argument, or of the result if ``position`` is
    None. None if the operation mixes their entries."""
    of_args, own = axis_labels(node)
    names = [(own if position is None else of_args[position])[axis] for axis in axes]  # type: ignore[index]
    if None in names:
        return None
    *found, result = (tuple(x.index(name) if name in x else None for name in names) for x in (*of_args, own))
    return found, result


def same_lengths(a: Node, b: Node) -> bool:
    return _source(a) is _source(b)


def _source(lengths: Node) -> Node:
    while lengths.op in (ops.CHECK, ops.RESHAPE):
        lengths = lengths.args[-1]
    return lengths


def _is_mask(node: Node, lengths: Node, steps: int) -> bool:
    if node.op is not ops.LESS or node.shape != (steps, *lengths.shape):
        return False
    times, limit = node.args
    fits = times.op is CONSTANT and times.shape == (steps, 1) and limit.shape[-1:] == lengths.shape
    return fits and same_lengths(limit, lengths) and np.array_equal(times.value[:, 0], np.arange(steps))


def zero_on_padding(graph: Graph, lengths: Node, steps: int) -> dict[Node, tuple[list[Axes], Axes]]:
    """The nodes that are 0 wherever the step is past the row's length. A sum is, if all such terms are.

    Each comes with the axes that this is true of, as ``follow`` gives them.
    """
    zero: dict[Node, Axes] = {}  # without the sums, which are not 0 where they are used
    proofs = {}
    for node in graph.nodes:
        if node.op is ITEM:
            kernel = node.args[0]
            program = kernel.params["program"] if kernel.op is KERNEL else None
            blank = program and program.sorts_rows and node.params["index"] in program.blanked
            if blank and same_lengths(kernel.args[-1], lengths) and node.shape[0] == steps:
                zero[node] = (0, 1)
        elif _is_mask(node, lengths, steps):
            zero[node] = (0, 1)
        elif known := [i for i, arg in enumerate(node.args) if arg in zero]:
            found = follow(node, known[0], zero[node.args[known[0]]])
            if found and _gives_zero(node, [zero.get(x) == axes for x, axes in zip(node.args, found[0])]):
                proofs[node] = found
                zero |= {} if None in found[1] else {node: found[1]}
    return proofs


def _gives_zero(node: Node, flags: Sequence[bool]) -> bool:
    op, numbers = node.op, [x.value if x.op is CONSTANT and not x.shape else np.nan for x in node.args]
    zero = [flag or number == 0 for flag, number in zip(flags, numbers)]
    if op is ops.WHERE:
        return zero[2] and (zero[0] or zero[1])
    if op is ops.MULTIPLY:
        return all(z or np.isfinite(number) for z, number in zip(zero, numbers))
    if op is ops.DIVIDE:
        return zero[0] and abs(numbers[1]) > 0
    if op is ops.EINSUM:
        return all(zero) or any(zero[i] for i in node.params.get("guard", ()))
    if op in (ops.SCALE, ops.SCATTER) or (op is ops.WHOLE_POWER and node.params["n"] > 0):
        return zero[0]
    return op is ops.AND or ((op.view or op in _KEEP_ZERO) and all(zero))
