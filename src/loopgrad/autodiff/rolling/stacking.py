"""Joins one array for each iteration into a whole, with a number of operations that does not grow with T.

The parts are nearly always views of one array, which are then taken all at once::

    stack([x[:, 0], x[:, 1], x[:, 2]])         ->      transpose(x[:, 0:3])
    stack([table[4], table[0], table[4]])      ->      gather(table, [4, 0, 4])
    stack([0.5, 0.25, 0.125])                  ->      one constant

That serves the ``xs`` of a new scan, and the user's own ``np.stack`` of what is now one of its ``ys``.
"""

from collections.abc import Collection, Hashable, Sequence
from itertools import groupby

import numpy as np

from loopgrad.autodiff.rolling.building import Builder, is_number, spanning
from loopgrad.autodiff.rolling.repeats import find_repeats, numbered, without_overlap
from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, Node, constant
from loopgrad.graph.numerics import Index


def root(node: Node) -> Hashable:
    """The array that a node is a view of. All known constants count as one."""
    while node.op.view:
        node = node.args[0]
    return CONSTANT if is_number(node) else node


def is_table(nodes: Collection[Node]) -> bool:
    """Whether the nodes are all known constants or all slices of one array, which one operation stacks."""
    slices = [node.args[0] if node.op is ops.RESHAPE else node for node in nodes]
    if all(node.op is ops.SLICE for node in slices):
        return len({node.args[0] for node in slices}) == 1
    return all(map(is_number, nodes))


def part_count(node: Node, most: int) -> int:
    """How many arrays are copied into a result of ``joined``, through all its levels, up to ``most``."""
    count, pending = 0, [node]
    while pending and count < most:
        node = pending.pop()
        count += 1
        while node.op.view:
            node = node.args[0]
        if node.op is ops.CONCATENATE:
            count -= 1
            pending += node.args
    return count


def stacked(builder: Builder, nodes: Sequence[Node]) -> Node:
    """``np.stack(nodes)``. Where a few arrays come again and again, it is a look-up in the stack of those."""
    distinct = list(dict.fromkeys(nodes))
    if 2 * len(distinct) <= len(nodes) and not is_table(distinct):
        return builder.make(ops.GATHER, stacked(builder, distinct), constant(numbered(nodes)), batch=0)
    return joined(builder, [builder.reshape(node, (1, *node.shape)) for node in nodes], 0)


def joined(builder: Builder, parts: Sequence[Node], axis: int) -> Node:
    """``np.concatenate(parts, axis)``. Parts may come from several arrays in turn."""
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    kinds = numbered((root(part), part.shape) for part in parts)
    repeats = sorted(find_repeats(kinds, 2), key=lambda repeat: -repeat.length)
    pieces: list[Node] = []
    done = 0
    for repeat in without_overlap(repeats, len(parts), 2):
        stop = repeat.start + repeat.steps * repeat.period
        turns = [parts[repeat.start + i : stop : repeat.period] for i in range(repeat.period)]
        pieces += [*parts[done : repeat.start], _interleaved(builder, turns, axis)]
        done = stop
    return builder.concatenate([*pieces, *parts[done:]], axis)


def _interleaved(builder: Builder, turns: list[Sequence[Node]], axis: int) -> Node:
    """The first node of each turn, then the second of each, and so on, joined along ``axis``."""
    whole = builder.concatenate([_all_at_once(builder, nodes) for nodes in turns], axis + 1)
    count, *shape = whole.shape
    if shape[axis] == 1:  # drop that axis first, so that the reshape can cancel the one that added it
        whole = builder.reshape(whole, (count, *shape[:axis], *shape[axis + 1 :]))
    shape[axis] *= count
    return builder.reshape(builder.move_axis(whole, 0, axis), tuple(shape))


def _all_at_once(builder: Builder, nodes: Sequence[Node]) -> Node:
    """The stack of nodes of one shape, with each stretch of like views taken as one view."""
    pieces = []
    for _, alike in groupby(nodes, _kind):
        group = list(alike)
        first, shape = group[0], (len(group), *group[0].shape)
        if len(set(group)) == 1:
            one = builder.reshape(first, (1, *first.shape))
            pieces.append(builder.view(ops.BROADCAST, one, {"shape": shape}))
        elif is_number(first):
            pieces.append(constant(np.array([node.value for node in group], first.dtype)))
        elif first.op is ops.SLICE:
            pieces += _slices_at_once(builder, group)
        else:
            source = _all_at_once(builder, [node.args[0] for node in group])
            if first.op is ops.TRANSPOSE:
                pieces.append(builder.transpose(source, [0, *[axis + 1 for axis in first.params["axes"]]]))
            elif first.op is ops.RESHAPE:
                pieces.append(builder.reshape(source, shape))
            else:
                added = [1] * (len(shape) - len(source.shape))
                source = builder.reshape(source, (len(group), *added, *source.shape[1:]))
                pieces.append(builder.view(ops.BROADCAST, source, {"shape": shape}))
    return builder.concatenate(pieces, 0)


def _kind(node: Node) -> Hashable:
    """What is equal for nodes that one operation can stack."""
    if node.op.view:
        return node.op, node.args[0].shape, node.params.get("axes")
    return CONSTANT if is_number(node) else node


def _slices_at_once(builder: Builder, nodes: list[Node]) -> list[Node]:
    """Pieces of the stack of slices: the same slice of several arrays, or several slices of each."""
    if len({node.params["index"] for node in nodes}) == 1:
        sources = _all_at_once(builder, [node.args[0] for node in nodes])
        return [builder.slice(sources, (None, *nodes[0].params["index"]))]
    groups = groupby(nodes, lambda node: node.args[0])
    return [_windows(builder, source, [node.params["index"] for node in group]) for source, group in groups]


def _windows(builder: Builder, x: Node, indices: list[Index]) -> Node:
    """The stack of slices of ``x`` that have one shape."""
    x, axes, ids = moving_part(builder, x, indices)
    if not axes:
        one = builder.reshape(x, (1, *x.shape))
        return builder.view(ops.BROADCAST, one, {"shape": (len(indices), *x.shape)})
    strides = np.unique(np.diff(ids.ravel()))
    if len(axes) > 1 or len(strides) != 1 or not strides[0]:
        return builder.look_up(x, axes, constant(ids))
    (axis,), (count, width) = axes, ids.shape
    taken = builder.slice_along(x, axis, spanning(int(ids[0, 0]), int(ids[-1, -1]), int(strides[0])))
    if width > 1:
        taken = builder.reshape(taken, (*x.shape[:axis], count, width, *x.shape[axis + 1 :]))
    shape = (count, *x.shape[:axis], width, *x.shape[axis + 1 :])
    return builder.reshape(builder.move_axis(taken, axis, 0), shape)


def moving_part(builder: Builder, x: Node, indices: Sequence[Index]) -> tuple[Node, list[int], np.ndarray]:
    """Take slices of one shape apart, into what they share and what differs.

    Returns:
        ``x`` sliced along the axes on which the slices agree; the other axes; and each slice's entries along
        those, as ``Builder.look_up`` takes them.
    """
    by_axis = list(zip(*indices))
    axes = [axis for axis, parts in enumerate(by_axis) if len(set(parts)) > 1]
    ids = np.zeros(len(indices), np.int64)
    for axis in axes:
        parts = [range(x.shape[axis]) if part is None else part for part in by_axis[axis]]
        starts, steps = np.array([(part.start, part.step) for part in parts], np.int64).T
        own = starts[:, None] + steps[:, None] * np.arange(len(parts[0]))
        ids = ids[..., None] * x.shape[axis] + np.expand_dims(own, tuple(range(1, ids.ndim)))
    shared = tuple(None if axis in axes else part for axis, part in enumerate(indices[0]))
    return builder.slice(x, shared), axes, ids


def window_width(nodes: Sequence[Node]) -> int:
    """The width of the first two nodes, if they are slices of one array that overlap. Otherwise 0."""
    first, second = (node.args[0] if node.op is ops.RESHAPE else node for node in nodes[:2])
    if not (first.op is second.op is ops.SLICE and first.args == second.args):
        return 0
    pairs = zip(first.params["index"], second.params["index"])
    return max([len(a) for a, b in pairs if a and b and a != b and (b[0] in a or a[0] in b)], default=0)


def direction(nodes: Sequence[Node]) -> int:
    """1 or -1 if the nodes are slices that move evenly up or down one array, and otherwise 0."""
    starts = []
    for node in nodes:
        if node.op is ops.RESHAPE:
            node = node.args[0]
        if node.op is ops.SLICE:
            starts.append(sum(part.start for part in node.params["index"] if part))
    strides = np.unique(np.diff(starts))
    return int(np.sign(strides[0])) if len(strides) == 1 and 2 * len(starts) > len(nodes) else 0
