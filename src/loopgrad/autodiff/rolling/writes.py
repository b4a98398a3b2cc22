"""Recognizes the concatenations that a trace records for ``x[i] = new``, and the order in which they come.

Most loops fill rows in order, or in turns. Others write where their data say, as in ``value[choice] += ...``.
Those are *scattered* writes. No iteration's rows are then like the next one's, so the whole array must be the
state, and the index an x.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from loopgrad.autodiff.rolling.repeats import find_repeats, numbered
from loopgrad.graph import ops
from loopgrad.graph.core import Node

_LEAST_SCATTERED = 16  # writes
_MOST_REPEATS = 8  # into which the moves of writes in order fall, such as one for each of several loops


def scattered_writes(nodes: Sequence[Node]) -> set[Node]:
    """The writes of single rows into arrays that are written in no regular order."""
    histories: dict[Node, list[list[tuple[Node, int]]]] = {}  # by the newest version of each array
    for node in nodes:
        if levels := _row_write(node):
            history = histories[node] = histories.pop(levels[0][1], [])
            history.append([(write, row) for write, _, row in levels])
    return {
        write
        for history in histories.values()
        if len(history) >= _LEAST_SCATTERED and _is_irregular([[row for _, row in x] for x in history])
        for levels in history
        for write, _ in levels
    }


def _row_write(node: Node) -> list[tuple[Node, Node, int]]:
    """For ``x[i, j] = new``, the concatenation, its array and the index on each axis. Otherwise nothing."""
    levels = []
    while node.op is ops.CONCATENATE and (write := as_write(node)) is not None:
        target, start, row = write
        if target.shape != node.shape or row.shape[node.params["axis"]] != 1:
            break
        levels.append((node, target, start))
        node = row
    return levels


def _is_irregular(places: list[list[int]]) -> bool:
    """Whether the moves from each place to the next fail to repeat, as they do in a few plain loops."""
    moves = numbered(tuple(b - a for a, b in zip(old, new)) for old, new in pairwise(places))
    is_regular = np.zeros(len(moves), bool)
    long = [repeat for repeat in find_repeats(moves, 4) if repeat.length >= _LEAST_SCATTERED // 2]
    for repeat in sorted(long, key=lambda repeat: -repeat.length)[:_MOST_REPEATS]:
        is_regular[repeat.start : repeat.stop] = True
    return bool(np.count_nonzero(~is_regular) > max(_LEAST_SCATTERED // 2, len(moves) // 10))


def as_write(node: Node) -> tuple[Node, int, Node] | None:
    """A concatenation as (array, start, part): that array, with the part written into it from ``start``."""
    axis, parts = node.params["axis"], node.args
    size = node.shape[axis]

    def source(part: Node, start: int) -> Node | None:
        """The array, shaped like the result, in which ``part`` lies at ``start``."""
        if part.op is not ops.SLICE or part.args[0].shape != node.shape:
            return None
        index = ops.slice_along(axis, len(node.shape), range(start, start + part.shape[axis]))
        return part.args[0] if part.params["index"] == index else None

    if len(parts) not in (2, 3):
        return None
    before, after = source(parts[0], 0), source(parts[-1], size - parts[-1].shape[axis])
    if len(parts) == 3:
        return (before, parts[0].shape[axis], parts[1]) if before is not None and before is after else None
    if before is not None and (after is None or parts[0].shape[axis] >= parts[1].shape[axis]):
        return before, parts[0].shape[axis], parts[1]
    if after is not None:
        return after, 0, parts[0]
    # Whatever a growing array starts from, it is soon a concatenation.
    if parts[0].op is ops.CONCATENATE and parts[0].params["axis"] == axis:
        return parts[0], parts[0].shape[axis], parts[1]
    return None
