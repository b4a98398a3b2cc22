"""Lowers shifted arrays, as in a stencil, without copying them. ``lower_step.py`` asks for each node.

``np.roll``, ``np.pad`` and the derivative of a slice all come to a ``place``: an array that is put together
from pieces. Writing the pieces into memory costs a pass for each. A *window* instead reads a piece where it
lies, inside given bounds, and so fuses with whatever uses the result::

    p = place(u at [1:101])                 a = window(u shifted by 1, within [1:100], else 0)
    a = p[0:100]                    ->      b = window(u shifted by -1, within [0:99], else 0)
    b = p[2:102]

Each entry is then computed by one pass of one loop, so threads can share that loop too.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from loopgrad.compiler.lowering.common import Lowering, pieces_overlap
from loopgrad.compiler.lowering.instructions import View, literal
from loopgrad.graph import ops
from loopgrad.graph.core import Graph, Node, Shape
from loopgrad.graph.numerics import Index

MOST_PIECES = 12  # every entry costs a load for each piece
LEAST_COVER = 3 / 4  # of the result, by its largest piece. Smaller pieces are better written into place.
MOST_ENTRIES = 1 << 30  # positions are compared in 32 bits

Box = tuple[range, ...]
"""The entries that a piece covers: a range, in steps of 1, for each axis."""


class Piece(NamedTuple):
    view: View
    box: Box


class Patchwork(NamedTuple):
    """An array as its pieces. It is 0 where there is none."""

    pieces: list[Piece]
    overlaps: bool
    """Whether pieces may cover the same entries, where they are then added."""


class Windows:
    """Lowers the places of one step that are worth it, and slices of those, to windows."""

    def __init__(self, lowering: Lowering, graph: Graph, least_entries: int) -> None:
        self._lowering, self._least_entries = lowering, least_entries
        self._uses = Counter([*graph.outputs, *[arg for node in graph.nodes for arg in node.args]])
        self._known: dict[Node, Patchwork] = {}

    def forget(self) -> None:
        """Read no piece again that has been seen so far, since a carry is about to change in place."""
        self._known.clear()

    def lower(self, node: Node) -> View | None:
        """Return the node's view, or None if it is to be lowered in the usual way.

        The windows of a place that is only read in slices are dead code, which the scheduler removes.
        """
        if node.op is ops.PLACE:
            patchwork = self._placed(node)
        elif node.op is ops.SLICE and node.args[0] in self._known:
            patchwork = _cropped(self._known[node.args[0]], node.params["index"], node.args[0].shape)
        else:
            return None
        if patchwork is None:
            return None
        if not patchwork.overlaps or self._uses[node] == 1:  # else each user would add the pieces again
            self._known[node] = patchwork
        return self._read(patchwork, node.shape, node.dtype)

    def _placed(self, node: Node) -> Patchwork | None:
        """Take a place apart, down to the pieces of the places in it. None if it is not worth windows."""
        size, indices = math.prod(node.shape), node.params["indices"]
        largest = max([math.prod(x.shape) for x in node.args], default=0)
        if not self._least_entries <= size < MOST_ENTRIES or largest < size * LEAST_COVER:
            return None
        pieces, overlaps = [], pieces_overlap(indices)
        for arg, index in zip(node.args, indices):
            if (box := _box_of(index, node.shape)) is None:
                return None
            view = self._lowering.views[arg]
            if 0 in view.shape or _is_zero(view):
                continue
            inner = self._known.get(arg)
            if inner is None or (inner.overlaps and not overlaps):  # adding 0 would turn -0.0 into 0.0
                pieces.append(Piece(view, box))
                continue
            pieces += [Piece(x.view, _moved(x.box, [part.start for part in box])) for x in inner.pieces]
        return Patchwork(pieces, overlaps) if len(pieces) <= MOST_PIECES else None

    def _read(self, patchwork: Patchwork, shape: Shape, dtype: np.dtype) -> View:
        """Add the instructions that compute a patchwork, entry by entry."""
        zeros = result = literal(dtype.type(0), shape)
        for view, box in patchwork.pieces:
            if view.shape != shape:
                offset = view.offset - sum(part.start * stride for part, stride in zip(box, view.strides))
                args = [replace(view, shape=shape, offset=offset), zeros if patchwork.overlaps else result]
                bounds = tuple(part for part, length in zip(box, shape) if length != 1)
                view = self._lowering.compute(ops.PLACE, args, shape, dtype, bounds=bounds)
            else:  # a mere view could lie in a carry, of which `in_place.py` would not know
                view = self._lowering.copy(view)
            if patchwork.overlaps and result is not zeros:
                view = self._lowering.compute(ops.ADD, [result, view], shape, dtype)
            result = view
        return result


def _is_zero(view: View) -> bool:
    """Whether it is the constant 0, in every bit."""
    return view.base.literal is not None and not any(view.base.literal.tobytes())


def _box_of(index: Index, shape: Shape) -> Box | None:
    """Write an index as a box, or return None if it skips entries or runs backwards."""
    parts = [range(length) if part is None else part for part, length in zip(index, shape, strict=True)]
    if any(part.step != 1 and len(part) > 1 for part in parts):
        return None
    return tuple(range(part.start, part.start + len(part)) for part in parts)


def _moved(box: Box, distances: list[int]) -> Box:
    return tuple(range(part.start + distance, part.stop + distance) for part, distance in zip(box, distances))


def _cropped(whole: Patchwork, index: Index, shape: Shape) -> Patchwork | None:
    """Slice a patchwork of this shape, or return None if the index is no box."""
    if (kept := _box_of(index, shape)) is None:
        return None
    pieces = []
    for view, box in whole.pieces:
        common = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, kept))
        if all(common):
            in_piece, in_slice = (_moved(common, [-part.start for part in x]) for x in (box, kept))
            pieces.append(Piece(view.sliced(in_piece), in_slice))
    return Patchwork(pieces, whole.overlaps)
