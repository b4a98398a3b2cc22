"""The rules of the operators whose results share the memory of their first argument.

A rule is called as ``rule(view, shapes, *args)``, with the shapes of the results, and gives their views. It
makes no node: that waits until a view is read.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopgrad.graph.core import Shape, Value
from loopgrad.graph.numpy_api.assignment import updated
from loopgrad.graph.numpy_api.indexing import getitem
from loopgrad.graph.numpy_api.operands import broadcast
from loopgrad.graph.numpy_api.windows import windows
from loopgrad.graph.tracer import Tracer
from loopgrad.torch.translation.memory import Derivation, View, derive
from loopgrad.torch.translation.rules import Rule, reshape

VIEWS: dict[str, Callable[..., list[View]]] = {}
Shapes = Sequence[Shape]


def view_rule(*names: str) -> Callable[[Rule], Rule]:
    """Register a function as the rule of these overloads."""

    def register(function: Rule) -> Rule:
        VIEWS.update(dict.fromkeys(names, function))
        return function

    return register


def _narrowed(view: View, dim: int, part: slice) -> View:
    """A slice of one axis. If it is empty, the view is never read."""
    axis = view.axes[dim]
    if axis is None:
        return view
    positions = view.box[axis][part]
    if len(positions) == 1:
        positions = range(positions.start, positions.start + 1)
    return View(view.array, (*view.box[:axis], positions, *view.box[axis + 1 :]), view.axes)


def _selected(view: View, dim: int, index: int) -> View:
    array, box, axes = _narrowed(view, dim, slice(index, index + 1 or None))
    dim %= len(axes)
    return View(array, box, axes[:dim] + axes[dim + 1 :])


@view_rule("alias")
def _alias(view: View, shapes: Shapes) -> list[View]:
    return [view]


@view_rule("slice.Tensor")
def _slice(
    view: View, shapes: Shapes, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> list[View]:
    return [_narrowed(view, dim, slice(start, end, step))]


@view_rule("select.int")
def _select(view: View, shapes: Shapes, dim: int, index: int | Value) -> list[View]:
    if type(index) is not Tracer:
        return [_selected(view, dim, int(index))]
    where = (*[slice(None)] * (dim % len(view.axes)), index)
    derivation = Derivation(lambda x: getitem(x, where), lambda new, old: updated(old(), where, new))
    return [derive(view, shapes[0], derivation)]


@view_rule("unbind.int")
def _unbind(view: View, shapes: Shapes, dim: int = 0) -> list[View]:
    return [_selected(view, dim, i) for i in range(len(shapes))]


@view_rule("split.Tensor", "unsafe_split.Tensor", "split_with_sizes", "unsafe_split_with_sizes")
def _split(view: View, shapes: Shapes, sizes: object, dim: int = 0) -> list[View]:
    parts, start = [], 0
    for shape in shapes:
        parts.append(_narrowed(view, dim, slice(start, start + shape[dim])))
        start += shape[dim]
    return parts


@view_rule("permute")
def _permute(view: View, shapes: Shapes, dims: Sequence[int]) -> list[View]:
    return [View(view.array, view.box, tuple(view.axes[dim] for dim in dims))]


@view_rule("t")
def _t(view: View, shapes: Shapes) -> list[View]:
    return [View(view.array, view.box, view.axes[::-1])]


@view_rule("transpose.int")
def _transpose(view: View, shapes: Shapes, first: int, second: int) -> list[View]:
    axes = list(view.axes)
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return [View(view.array, view.box, tuple(axes))]


@view_rule("view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def _reshape(view: View, shapes: Shapes, *how: Any) -> list[View]:
    """The result's shape says it all. If only axes of size 1 come and go, it is the same box."""
    old, new = view.shape, shapes[0]
    if old == new:
        return [view]
    if [n for n in old if n != 1] == [n for n in new if n != 1]:
        long_axes = iter([axis for axis, n in zip(view.axes, old) if n != 1])
        return [View(view.array, view.box, tuple([None if n == 1 else next(long_axes) for n in new]))]
    return [derive(view, new, Derivation(lambda x: reshape(x, new), lambda x, _: reshape(x, old)))]


@view_rule("expand")
def _expand(view: View, shapes: Shapes, size: object, implicit: bool = False) -> list[View]:
    if math.prod(shapes[0]) == math.prod(view.shape):
        return _reshape(view, shapes)
    return [derive(view, shapes[0], Derivation(lambda x: broadcast(x, shapes[0]), None))]


@view_rule("diagonal")
def _diagonal(view: View, shapes: Shapes, offset: int = 0, first: int = 0, second: int = 1) -> list[View]:
    def back(new: Value, old: Callable[[], Value]) -> Value:
        steps = np.arange(new.shape[-1])
        where = (..., steps + max(-offset, 0), steps + max(offset, 0))
        matrices = updated(np.moveaxis(old(), (first, second), (-2, -1)), where, new)
        return np.moveaxis(matrices, (-2, -1), (first, second))

    return [derive(view, shapes[0], Derivation(lambda x: np.diagonal(x, offset, first, second), back))]


@view_rule("unfold")
def _unfold(view: View, shapes: Shapes, dim: int, size: int, step: int) -> list[View]:
    every = (*[slice(None)] * (dim % len(view.axes)), slice(None, None, step))
    return [derive(view, shapes[0], Derivation(lambda x: windows(x, size, dim)[every], None))]
