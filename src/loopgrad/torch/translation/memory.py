"""Tensors that share memory, as pure values: a write through any of them reaches all the others.

Each tensor is a ``View``: a box of an ``Array``, with its axes rearranged. Slices and transposes only make
another such view. What a box cannot express, such as a reshape, makes a new ``Array`` that is *derived* from
a view. So the tensors on one ``Memory`` form a tree. A write goes up that tree at once, and any other array
is derived again when it is next read.

``detach`` derives an array too, because entries and gradients part there. A write on one side changes the
entries on the other, which keeps its own history.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Node, Shape, Value
from loopgrad.graph.numpy_api.operands import transposed
from loopgrad.graph.trace import Trace
from loopgrad.graph.tracer import Tracer
from loopgrad.torch.recording.events import NotCompiled
from loopgrad.torch.translation import patchwork
from loopgrad.torch.translation.patchwork import Box, Patchwork, joined, whole
from loopgrad.torch.translation.rules import reshape, stopped, with_gradient_of


@dataclass(slots=True, eq=False)
class Memory:
    """One allocation, which any number of tensors share."""

    writes: int = 0
    is_empty: bool = False
    """Whether it came from ``torch.empty``, and has not been written to since."""
    is_saved: bool = False
    """Whether autograd may have saved it for the backward pass."""
    is_read_by_backward: bool = False
    """Whether the backward of an ``autograd.Function`` reads it."""
    has_new_history: bool = False
    """Whether autograd has recorded a write to the tensor that owns it."""
    has_new_version: bool = False
    """Whether a write has moved its version counter, which one through ``x.data`` does not."""


class Derivation(NamedTuple):
    """How an array's entries follow from those of a view, and back."""

    forward: Callable[[Value], Value | Patchwork]
    back: Callable[[Value, Callable[[], Value]], Value] | None
    """``back(new, old)`` is the view after a write to the array, where ``old()`` is the view before it. None
    if such a write cannot be translated."""


@dataclass(slots=True, eq=False)
class Array:
    """The entries of a whole tensor that owns its memory, or is derived from the view ``parent``."""

    memory: Memory
    contents: Value | Patchwork | None
    parent: "View | None" = None
    derivation: Derivation | None = None
    """None for an array that is detached from its parent."""
    is_data: bool = False
    """Whether it, or an array that it is derived from, came from ``x.data``."""
    writes: int = 0
    """How many writes to the memory ``contents`` reflects."""
    known: dict[tuple[Box, tuple[int | None, ...]], Value] = field(default_factory=dict)
    """The views of ``contents`` that have been read."""


class View(NamedTuple):
    """A tensor, as a box of an array. Axes of the box that are not among ``axes`` have size 1."""

    array: Array
    box: Box
    axes: tuple[int | None, ...]
    """For each of the tensor's axes, the array's axis that it runs along, or None for a new one of size 1."""

    @property
    def shape(self) -> Shape:
        return tuple([1 if axis is None else len(self.box[axis]) for axis in self.axes])


def all_of(array: Array, shape: Shape) -> View:
    return View(array, whole(shape), tuple(range(len(shape))))


def allocate(value: Value) -> View:
    """A tensor with memory of its own."""
    return all_of(Array(Memory(), value), value.shape)


def derive(parent: View, shape: Shape, derivation: Derivation | None, is_data: bool = False) -> View:
    """A tensor on the memory of ``parent``. Its entries are worked out only if they are read."""
    is_data = is_data or parent.array.is_data
    return all_of(Array(parent.array.memory, None, parent, derivation, is_data, writes=-1), shape)


def _as_tensor(part: Value, view: View) -> Value:
    """The entries of a view's box, arranged as the tensor has them."""
    kept = [axis for axis in view.axes if axis is not None]
    order = sorted(kept)
    if kept != order:
        part = reshape(part, tuple(len(view.box[axis]) for axis in order))
        part = transposed(part, [order.index(axis) for axis in kept])
    return reshape(part, view.shape)


def _as_box(value: Value, view: View) -> Value:
    """The inverse of ``_as_tensor``."""
    kept = [axis for axis in view.axes if axis is not None]
    if kept != sorted(kept):
        value = reshape(value, tuple(len(view.box[axis]) for axis in kept))
        value = transposed(value, np.argsort(kept).tolist())
    return reshape(value, tuple(map(len, view.box)))


class Tensors:
    """Reads and writes views, in the nodes of one trace."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.sources: set[Node] = set()
        """The inputs that require a gradient, and the nodes found so far that pass one back to them."""
        self._searched = 0

    def has_history(self, x: Value) -> bool:
        """Whether a gradient of ``x`` could reach an input that requires one."""
        if type(x) is not Tracer or x.dtype.kind not in "fc":
            return False
        for node in self.trace.nodes[self._searched :]:
            is_float = node.dtype is None or node.dtype.kind in "fc"
            if is_float and node.op is not ops.STOP_GRADIENT and not self.sources.isdisjoint(node.args):
                self.sources.add(node)
        self._searched = len(self.trace.nodes)
        return x.node in self.sources

    def _keeping_history(self, new: Value, old: Value | None) -> Value:
        """The entries of ``new`` with the history of ``old``, as after a write that autograd did not see."""
        return with_gradient_of(new, old) if self.has_history(old) else stopped(new)

    def _update(self, array: Array) -> None:
        """Derive an array again if its memory has been written since, and before it those that it is from."""
        stale = []
        while array.parent is not None and array.writes != array.memory.writes:
            stale.append((array, array.parent))
            array = array.parent.array
        for array, parent in reversed(stale):
            entries = self.read(parent)
            if array.derivation is not None:
                array.contents = array.derivation.forward(entries)
            else:
                old = None if array.contents is None else joined(array.contents)
                array.contents = self._keeping_history(entries, old)
            array.writes = array.memory.writes
            array.known.clear()

    def read(self, view: View) -> Value:
        """A tensor's present entries."""
        array, box, axes = view
        self._update(array)
        contents: Value = array.contents
        if box == whole(contents.shape):
            array.contents = contents = joined(contents)
            if axes == tuple(range(len(box))):
                return contents
        if (box, axes) not in array.known:
            array.known[box, axes] = _as_tensor(patchwork.read(contents, box), view)
        return array.known[box, axes]

    def write(self, view: View, new: Value, is_seen_by_autograd: bool) -> None:
        """Give a tensor new entries, and with it all that share its memory."""
        memory = view.array.memory
        if not is_seen_by_autograd:
            new = self._keeping_history(new, self.read(view))
        changed = []
        while True:
            array = view.array
            self._update(array)
            array.contents = patchwork.write(array.contents, view.box, _as_box(new, view))
            array.known.clear()
            changed.append(array)
            if array.parent is None:
                break
            view = array.parent
            new = array.contents = joined(array.contents)
            if array.derivation is None:
                new = self._keeping_history(new, self.read(view))
            elif array.derivation.back is None:
                raise NotCompiled("it writes into a view whose entries overlap, such as that of expand")
            else:
                new = array.derivation.back(new, lambda: self.read(view))  # noqa: B023
        memory.writes += 1
        memory.is_empty = False
        for array in changed:
            array.writes = memory.writes


def before_detaching(view: View) -> View:
    """The tensor that ``view`` was detached from, which has the same entries; or else ``view`` itself."""
    array = view.array
    if array.parent is None or array.derivation is not None or view != all_of(array, array.parent.shape):
        return view
    return array.parent


def is_detached(view: View) -> bool:
    """Whether a ``detach`` lies between a tensor and the owner of its memory."""
    array = view.array
    while array.parent is not None:
        if array.derivation is None:
            return True
        array = array.parent.array
    return False
