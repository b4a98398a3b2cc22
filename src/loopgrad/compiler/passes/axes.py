"""Helpers that follow axes through an operation, move them, and remove them.

``split.py`` and ``absorb.py`` both turn an operation on whole arrays into the same operation on one step or
row.
"""

from collections.abc import Container, Sequence
from typing import NamedTuple, TypeVar

from loopgrad.graph import ops
from loopgrad.graph.core import Node, Shape, axis_labels, make_node
from loopgrad.graph.numerics import labels

Item = TypeVar("Item")


class LoopAxes(NamedTuple):
    """Which axes of an array are a scan's T and B. None stands for one that it lacks."""

    step: int | None
    row: int | None

    @property
    def has_both(self) -> bool:
        return None not in self

    @property
    def present(self) -> Shape:
        return tuple(axis for axis in self if axis is not None)


TIME_MAJOR = LoopAxes(step=0, row=1)  # as a kernel's xs and ys are
NO_LOOP_AXES = LoopAxes(None, None)


class NodeAxes(NamedTuple):
    """The loop axes of each argument of a node, and of its result. A result that lacks one sums over it."""

    args: list[LoopAxes]
    result: LoopAxes


def follow_axes(node: Node, position: int | None, known: LoopAxes) -> NodeAxes | None:
    """Find T and B throughout a node, given both in argument ``position``, or in its result if that is None.

    Returns None if the operation mixes entries along either, so that it cannot run step by step, row by row.
    """
    arg_labels, result_labels = axis_labels(node)
    known_labels = result_labels if position is None else arg_labels[position]
    step, row = (known_labels[axis] for axis in known.present)
    if step is None or row is None:
        return None
    *args, result = (
        LoopAxes(own.index(step) if step in own else None, own.index(row) if row in own else None)
        for own in (*arg_labels, result_labels)
    )
    return NodeAxes(args, result)


def inverse_permutation(axes: Shape) -> Shape:
    """Return the axes of the transpose that undoes a transpose by ``axes``."""
    return tuple(map(axes.index, range(len(axes))))


def moved_to_front(axes: Sequence[int], rank: int) -> Shape:
    """Return the axes of the transpose that puts ``axes`` first, and keeps the others in order."""
    return (*axes, *[i for i in range(rank) if i not in axes])


def is_identity(axes: Sequence[int]) -> bool:
    """Whether a transpose by ``axes`` changes nothing."""
    return list(axes) == sorted(axes)


def drop_axes(items: Sequence[Item], axes: Container[int | None]) -> tuple[Item, ...]:
    """Remove from a shape, or from anything with one item for each axis, the items of these axes."""
    return tuple(item for i, item in enumerate(items) if i not in axes)


def without_axes(node: Node, args: list[Node], result_axes: Shape, arg_axes: Sequence[Shape]) -> Node:
    """Rebuild ``node`` for one index of some axes, such as for one row. This is the inverse of ``vmap``.

    ``result_axes`` and ``arg_axes`` are the axes to remove from its result and from each argument, and
    ``args`` are the new arguments, which lack theirs. Where the node sums over such an axis, this is one term
    of the sum::

        einsum("bi,ij->bj")   ->   einsum("i,ij->j")            einsum("bi,bj->ij")   ->   einsum("i,j->ij")
    """
    op, params = node.op, dict(node.params)
    if not result_axes and not any(arg_axes):
        return make_node(op, *args, **params)

    def renumbered(axis: int, removed: Shape) -> int:
        return axis - sum(i < axis for i in removed)

    if "shape" in params:
        params["shape"] = drop_axes(params["shape"], result_axes)
    if op.elementwise or op is ops.BROADCAST:
        for i, old in enumerate(node.args):  # an argument may have an axis of size 1 where the rows are
            missing = len(node.shape) - len(old.shape)
            shape = drop_axes(old.shape, [axis - missing for axis in result_axes])
            if shape != args[i].shape:
                args[i] = make_node(ops.RESHAPE, args[i], shape=shape)
    elif op is ops.EINSUM:
        removed = {own[axis] for own, axes in zip(labels(params["spec"]), arg_axes) for axis in axes}
        params["spec"] = "".join(c for c in params["spec"] if c not in removed)
    elif op is ops.SUM:  # its result keeps a summed axis with size 1, so the argument gets that axis back
        one_term = [1 if axis in arg_axes[0] else n for axis, n in enumerate(node.args[0].shape)]
        args = [make_node(ops.RESHAPE, args[0], shape=drop_axes(one_term, result_axes))]
        params["axes"] = tuple(renumbered(axis, result_axes) for axis in params["axes"])
    elif "batch" in params:  # a gather, scatter or update, whose second argument is the indices
        params["batch"] = renumbered(params["batch"], arg_axes[1])
    elif "axes" in params:
        params["axes"] = tuple(renumbered(i, arg_axes[0]) for i in params["axes"] if i not in arg_axes[0])
    elif "axis" in params:
        params["axis"] = renumbered(params["axis"], result_axes)
    elif op is ops.SLICE:
        params["index"] = drop_axes(params["index"], result_axes)
    elif op is ops.PLACE:
        params["indices"] = tuple(drop_axes(index, result_axes) for index in params["indices"])
    return make_node(op, *args, **params)
