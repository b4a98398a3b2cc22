"""An array that is being filled part by part, as by ``out[:, t] = h``, kept as its parts.

Nodes never change, so writing one row of T would make a new array of T rows each time. A ``Patchwork``
instead remembers what was written where. Reading a part gives the very node that was written, and reading the
whole gives one concatenation: the graph of ``torch.stack`` on a list, which rolls into a scan's ``ys``.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from loopgrad.graph import ops
from loopgrad.graph.core import Value
from loopgrad.graph.numerics import as_slices
from loopgrad.graph.numpy_api.assignment import updated
from loopgrad.graph.numpy_api.operands import broadcast
from loopgrad.torch.translation.rules import argument_of

Box = tuple[range, ...]
"""A range of positions along each axis of an array."""


def whole(shape: tuple[int, ...]) -> Box:
    return tuple(map(range, shape))


def _with_range(box: Box, axis: int, part: range) -> Box:
    return (*box[:axis], part, *box[axis + 1 :])


class Patchwork:
    """The array ``base``, with other contents in some ranges of one axis.

    Attributes:
        starts: Where each written range begins, in order. The ranges do not overlap.
        parts: The contents of each: an array or, if it was written only in part, another patchwork.
    """

    def __init__(self, base: Value, axis: int) -> None:
        self.base, self.axis, self.shape = base, axis, base.shape
        self.starts: list[int] = []
        self.parts: list[Value | Patchwork] = []

    def _stop(self, i: int) -> int:
        return self.starts[i] + self.parts[i].shape[self.axis]

    def pieces(self, box: Box) -> Iterator[Value]:
        """The contents of ``box``, from the written parts and the gaps between them, in order."""
        position, stop = box[self.axis].start, box[self.axis].stop
        i = max(bisect_right(self.starts, position) - 1, 0)
        while position < stop:
            if i < len(self.starts) and self._stop(i) <= position:
                i += 1
                continue
            start = self.starts[i] if i < len(self.starts) else stop
            if position < start:
                end = min(start, stop)
                yield read(self.base, _with_range(box, self.axis, range(position, end)))
            else:
                end = min(self._stop(i), stop)
                yield read(self.parts[i], _with_range(box, self.axis, range(position - start, end - start)))
            position = end

    def put(self, box: Box, new: Value) -> bool:
        """Write ``new`` into ``box``, if that lies within one part or one gap. Otherwise False."""
        along = box[self.axis]
        i = bisect_left(self.starts, along.stop) - 1  # the last part that begins before the box ends
        if i >= 0 and self._stop(i) > along.start:
            start = self.starts[i]
            if along.start < start or along.stop > self._stop(i):
                return False
            inner = _with_range(box, self.axis, range(along.start - start, along.stop - start))
            self.parts[i] = write(self.parts[i], inner, new)
            return True
        covered = _with_range(whole(self.shape), self.axis, along)
        if box != covered:
            new = write(read(self.base, covered), _with_range(box, self.axis, range(len(along))), new)
        self.starts.insert(i + 1, along.start)
        self.parts.insert(i + 1, new)
        return True


def read(contents: Value | Patchwork, box: Box) -> Value:
    """The entries of an array or a patchwork in ``box``."""
    if type(contents) is Patchwork:
        if box[contents.axis].step != 1:
            return read(joined(contents), box)
        pieces = list(contents.pieces(box))
        return pieces[0] if len(pieces) == 1 else ops.CONCATENATE(*pieces, axis=contents.axis)
    shape = tuple(map(len, box))
    if shape == contents.shape:
        return contents
    filling = argument_of(contents, ops.BROADCAST)
    if filling is not None and not filling.shape:  # each part of torch.zeros is the same zeros
        return broadcast(filling, shape)
    index = tuple([None if m == n else part for part, m, n in zip(box, shape, contents.shape)])
    return ops.SLICE(contents, index=index)


def joined(contents: Value | Patchwork) -> Value:
    """An array or a patchwork as one array."""
    return read(contents, whole(contents.shape)) if type(contents) is Patchwork else contents


def write(contents: Value | Patchwork, box: Box, new: Value) -> Value | Patchwork:
    """The contents after ``new`` is written into ``box``. A patchwork may be changed in place."""
    if new.shape == contents.shape:
        return new
    if any(part.step != 1 for part in box):
        return updated(joined(contents), as_slices(box), new)
    # A box that spans the patchwork's axis would only nest it deeper.
    is_across = type(contents) is Patchwork and len(box[contents.axis]) == contents.shape[contents.axis]
    if type(contents) is Patchwork and not is_across and contents.put(box, new):
        return contents
    axis = next(i for i, part in enumerate(box) if len(part) < contents.shape[i])
    patchwork = Patchwork(joined(contents), axis)
    patchwork.put(box, new)
    return patchwork
