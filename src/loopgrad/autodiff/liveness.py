"""Which zeros of a cotangent or a tangent may cancel an infinite slope.

At ``x = 0`` both of these multiply the infinite slope of ``sqrt`` by a cotangent of 0:

    where(x > 0, sqrt(x), 0)        the gradient is 0: the result does not use sqrt(x) at all
    cos(sqrt(x))                    the gradient is -0.5, which 0 * inf cannot tell: it must be NaN

An entry of a value is **live** if it has a path to the result that no choice cuts. A choice is a ``where``,
a maximum, an index that leaves entries out, a factor of 0 that is not differentiated (a mask), a row's
length, or an output that is not used. Derivative rules let every zero cancel (``ops.scale``). So before the
rule of an operation runs at a **singular** point (``Op.singular``), the live zeros there are made NaN.

Liveness is a boolean **mask** that travels with the cotangent, or under ``jvp`` with the tangent. Three
things keep it cheap. The backward pass follows it only for values that are **exposed**, which means computed
from a singular point, and where there are values it first looks whether there is such a point. A mask that is
known to be all true is the constant ``ALL``, and costs no operation. Any other has size 1 along each axis on
which it does not vary, so a masked loss usually costs one flag for each row.

Where an operation mixes entries, a mask may call an entry live that is not. That can give a NaN in place of a
0, and never a wrong number.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import CONSTANT, ITEM, Labels, Node, Op, Shape, Value, axis_labels
from loopgrad.graph.loop import Name, Port
from loopgrad.graph.numpy_api.operands import broadcast, cast, reshaped, transposed
from loopgrad.graph.tracer import Tracer, concrete

Mask = Value
"""Booleans, plain or traced, that broadcast to the shape of the value whose live entries they mark."""
ALL: Mask = np.True_
NONE: Mask = np.False_

_INT32 = np.dtype(np.int32)
_PICKING = {ops.SLICE, ops.GATHER, ops.UPDATE}  # these may leave out entries of their first argument
_MOVING = {*_PICKING, ops.RESHAPE, ops.PLACE, ops.CONCATENATE, ops.SCATTER, ops.CUMSUM}


# Masks


def simplified(mask: Mask) -> Mask:
    """``ALL`` or ``NONE`` for a plain mask that is all true or all false, and otherwise the mask."""
    if type(mask) is Tracer:
        return mask
    if not mask.shape:
        return ALL if mask else NONE
    if mask.all():
        return ALL
    return mask if mask.any() else NONE


def nonzero(x: Value) -> Mask:
    """Where ``x`` is not 0. A cotangent or a tangent that the user gives is live there."""
    x = _plain(x)
    return simplified(cast(x, ops.BOOL) if type(x) is Tracer else x != 0)


def both(a: Mask, b: Mask) -> Mask:
    """The intersection of two masks. With ``ALL`` or ``NONE`` it records no operation."""
    if a is NONE or b is ALL or a is b:
        return a
    return b if b is NONE or a is ALL else simplified(a & b)


def either(a: Mask, b: Mask) -> Mask:
    """The union of two masks. With ``ALL`` or ``NONE`` it records no operation."""
    if a is ALL or b is NONE or a is b:
        return a
    return b if b is ALL or a is NONE else simplified(a | b)


def port_shape(port: Port, *shapes: Shape) -> Shape:
    """The shape in which a loop holds masks of these shapes for a port. It has the port's batch axis."""
    rows = tuple(n if axis == port.axis else 1 for axis, n in enumerate(port.node.shape))
    return np.broadcast_shapes(rows, *shapes)


def step_shape(mask: Mask, port: Port) -> Shape:
    """The shape of one step's share of the mask of a loop's operand or result."""
    return mask.shape[max(len(mask.shape) - len(port.node.shape), 0) :]


def as_operand(mask: Mask, port: Port, steps: int) -> Mask:
    """A mask, broadcast to be the operand of a loop's port for it."""
    return broadcast(mask, (steps, *port.node.shape) if port.role.is_stacked else port.node.shape)


def nan_where_live(mask: Mask, x: Value) -> Value:
    """An array like ``x`` of NaN and 0. A custom rule that is given this shows which entries it reaches."""
    return broadcast(np.where(mask, x.dtype.type(np.nan), x.dtype.type(0)), x.shape)


def _plain(x: Value) -> Value:
    """The NumPy value behind ``x`` if it has one, so that no tape records the work on masks."""
    value = concrete(x)
    return x if value is None else value


def _identity(mask: Mask) -> tuple[int, Shape]:
    """A key that is equal for traced masks that are the same but for the reshapes that led to them.

    ``Liveness.pop_terms`` uses it to drop a mask that another one is known to include.
    """
    source = mask.node if type(mask) is Tracer else mask
    while type(source) is Node and source.op is ops.RESHAPE:
        source = source.args[0]
    return id(source), mask.shape


def _padded(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def _relabelled(mask: Mask, source: Labels, target: Labels) -> Mask:
    """Move a mask from one array's axes to another's. Along axes that they do not share, any entry counts."""
    if not mask.shape:
        return mask
    mask = reshaped(mask, _padded(mask.shape, len(source)))
    wide = [axis for axis, n in enumerate(mask.shape) if n != 1]
    shared = {source[axis]: axis for axis in wide if source[axis] is not None and source[axis] in target}
    if dropped := tuple(axis for axis in wide if axis not in shared.values()):
        mask = nonzero(ops.SUM(cast(mask, _INT32), axes=dropped))  # a sum, which rows can do apart
        if not mask.shape:
            return mask
    shape = tuple(mask.shape[shared[label]] if label in shared else 1 for label in target)
    order = [shared[label] for label in target if label in shared]
    if order != sorted(order):
        mask = transposed(mask, order + [axis for axis in range(len(source)) if axis not in order])
    return reshaped(mask, shape)


# One operation


class Links:
    """Which entries of each argument of an operation bear on which entries of its result.

    Args:
        node: The operation. It and its arguments have values, and those arguments that are not
            differentiated are constants, as on a tape.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self.arg_labels, self.labels = axis_labels(node)

    def backward(self, live: Mask, positions: Sequence[int]) -> Iterator[Mask | ops.Piece]:
        """For the result's mask, that of each argument at these positions. A slice gives a piece of one."""
        node = self.node
        along_moved_axes = zip(self.labels, _padded(live.shape, len(node.shape)))
        varies = any(label is None and n != 1 for label, n in along_moved_axes)
        takes_all = node.op is ops.SLICE and node.shape == node.args[0].shape
        if (node.op in _PICKING and not takes_all) or (node.op in _MOVING and varies):
            assert node.op.vjp is not None
            out, args, params = self._narrowed([(live, self.labels)])
            g = broadcast(cast(live, node.dtype), out.shape)
            for i in positions:
                part = node.op.vjp(i, g, out, *args, **params)
                yield part if type(part) is ops.Piece else nonzero(part)
            return
        for i in positions:
            yield self._across(i, live, self.labels, self.arg_labels[i])

    def forward(self, lives: Mapping[int, Mask]) -> Mask:
        """For the masks of the arguments at some positions, that of the result."""
        node = self.node
        if node.op in _MOVING:
            _, args, params = self._narrowed([(live, self.arg_labels[i]) for i, live in lives.items()])
            for i, live in lives.items():
                args[i] = broadcast(cast(live, node.dtype), args[i].shape)
            return nonzero(node.op(*args, **params))
        return reduce(
            either,
            [self._across(i, live, self.arg_labels[i], self.labels) for i, live in lives.items()],
            NONE,
        )

    def reached(self, i: int, mask: Mask) -> Mask:
        """The entries of the result that may read the marked entries of argument ``i``."""
        return _relabelled(mask, self.arg_labels[i], self.labels)

    def _across(self, i: int, live: Mask, source: Labels, target: Labels) -> Mask:
        """Move a mask between argument ``i`` and the result, in either direction, less what a choice cuts."""
        node, op = self.node, self.node.op
        selected = None
        if op in (ops.MULTIPLY, ops.SCALE, ops.EINSUM) and self._other_factor_masks(i):
            selected = nonzero(node.args[1 - i].value)
            if op is ops.EINSUM:  # the exact mask would cost another product
                return both(
                    _relabelled(live, source, target), _relabelled(selected, self.arg_labels[1 - i], target)
                )
        elif op.selects:
            selected = op.selects(i, *_values(node), **node.params)
        selected = ALL if selected is None else simplified(selected)
        # An elementwise operation selects among its result's entries, and a reduction among its argument's.
        if op.elementwise == (source is self.labels):
            return _relabelled(both(live, selected), source, target)
        return both(_relabelled(live, source, target), selected)

    def _other_factor_masks(self, i: int) -> bool:
        """Whether the zeros of the other factor of a product cut factor ``i`` off.

        They do if it is a constant. They may also if it is the cotangent in a first derivative: where
        ``g`` is 0, the derivative of ``g * slope`` is that of ``g`` times the slope, however steep the slope.
        """
        return self.node.args[1 - i].op is CONSTANT or self.node.params.get("guard", ())[:1] == (1 - i,)

    def _narrowed(self, masks: Iterable[tuple[Mask, Labels]]) -> tuple[Value, list[Value], dict[str, Any]]:
        """Small stand-ins for the node's result, arguments and parameters, for moving masks through it.

        A slice or a look-up moves a mask just as it moves numbers, so the operation or its derivative rule is
        run on the mask. To keep that cheap, float arrays become zeros, of size 1 along each axis that neither
        the operation, one of ``masks`` nor an index uses.
        """
        node = self.node
        indices = [(x, labels) for x, labels in zip(node.args, self.arg_labels) if x.dtype.kind not in "fc"]
        wide: set[object] = {None}
        for x, labels in (*masks, *indices):
            wide.update(label for label, n in zip(labels, _padded(x.shape, len(labels))) if n != 1)

        def narrow(x: Node, labels: Labels) -> Value:
            if x.dtype.kind not in "fc":
                return _plain(x.value)
            return ops.zeros(tuple(n if label in wide else 1 for label, n in zip(labels, x.shape)), x.dtype)

        out = narrow(node, self.labels)
        params = node.params | ({"shape": out.shape} if "shape" in node.params else {})
        return out, list(map(narrow, node.args, self.arg_labels)), params


def keeps_all_live(op: Op, factors: Iterable[Value]) -> bool:
    """A quick test that an operation cuts no entry off. ``factors`` are its arguments that are constants."""
    if not op.elementwise or op.selects:
        return False
    return op is not ops.MULTIPLY or all(nonzero(x) is ALL for x in factors)


def _values(node: Node) -> list[Value]:
    """The result and the arguments of a node, as its rules take them."""
    values = [x.value for x in (node, *node.args)]
    return list(map(_plain, values)) if Tracer in map(type, values) else values


def singular_entries(node: Node, i: int) -> Mask:
    """The entries of a node's result whose slope for argument ``i`` is infinite or undefined."""
    if node.op.singular is None or node.args[i].op is CONSTANT:
        return NONE
    if node.op in (ops.LOG, ops.DIVIDE) and _is_sum_of_exponentials(node.args[i]):
        return NONE  # which spares every softmax and cross-entropy the masks
    found = node.op.singular(i, *_values(node), **node.params)
    if found is None or simplified(found) is NONE:
        return NONE
    return found


def _is_sum_of_exponentials(node: Node) -> bool:
    """Whether a value is an ``exp`` or a sum of them, as a softmax's denominator is.

    That is positive but for underflow, so its logarithm and a division by it count as having no singular
    point, and need no masks.
    """
    while node.op in (ops.SUM, ops.RESHAPE, ops.PATCH):
        node = node.args[-1]
    return node.op is ops.EXP


def nan_at(entries: Mask, x: Value) -> Value:
    """``x`` with NaN at these entries."""
    return x if entries is NONE else np.where(entries, x.dtype.type(np.nan), x)


def live_zeros(live: Mask, x: Value) -> Mask:
    """The entries of a cotangent or a tangent that are 0 although no choice made them so.

    These are the zeros that may not cancel an infinite slope, and become NaN at a singular point.
    """
    return both(live, simplified(_plain(x) == 0))


# A backward pass


class LoopMasks(NamedTuple):
    """What the backward pass of a loop is told of liveness, by the names of the loop's ports."""

    given: Mapping[Name, Mask]
    """The mask of each result that has a cotangent."""
    asked: frozenset[Name]
    """The operands whose masks are wanted."""


@dataclass
class LoopPullback:
    """The pullback of a scan, which can also pull masks back.

    Attributes:
        pull: ``pull(cotangents, masks or None)`` gives the operands' cotangents, and the masks asked for.
        is_singular: Whether the step differentiates an operation that has singular points.
    """

    pull: Callable[[Sequence[Value], LoopMasks | None], tuple[Sequence[Value], dict[Name, Mask]]]
    is_singular: bool

    def __call__(self, gs: Sequence[Value]) -> Sequence[Value]:
        return self.pull(gs, None)[0]


Contributions = Iterable[tuple[Node, Value]]
"""Arguments of a node, each with what to add to its cotangent."""


class Liveness:
    """The masks of one backward pass over a tape.

    Args:
        nodes: The tape's nodes, in the order in which they were computed.
        asked: Inputs whose masks are wanted, because they may come from singular points elsewhere.

    Attributes:
        exposed: The nodes that need a mask. Usually there are none.
    """

    def __init__(self, nodes: Sequence[Node], asked: Collection[Node] = ()) -> None:
        self.exposed = set(asked)
        self._singular: dict[Node, Mask] = {}
        self._terms: dict[Node, list[Mask]] = {}
        self._pieces: dict[Node, list[ops.Piece]] = {}
        self._bounds: dict[int, Mask] = {}  # by the id of a look-up's term, a narrower mask that includes it
        self._of_results: dict[Node, dict[int, Mask]] = {}
        for node in nodes:
            if node.op.singular:
                entries = reduce(either, [singular_entries(node, i) for i in range(len(node.args))])
                if entries is not NONE:
                    self._singular[node] = entries
                    self.exposed.add(node)
            elif node.op.linearize and type(node.value) is LoopPullback and node.value.is_singular:
                self.exposed.add(node)
            if self.exposed and not self.exposed.isdisjoint(node.args):
                self.exposed.add(node)

    def add(self, node: Node, live: Mask | ops.Piece) -> None:
        """Note that these entries of ``node`` are live."""
        if type(live) is ops.Piece:
            self._pieces.setdefault(node, []).append(live)
        elif live is not NONE:
            self._terms.setdefault(node, []).append(live)

    def pop_terms(self, node: Node) -> list[Mask]:
        """Remove and give masks whose union is that of ``node``: one for each use, or just ``ALL``."""
        terms = list({id(term): term for term in self._terms.pop(node, [])}.values())
        # In a cross-entropy, the row that is live anyway includes the label's logit.
        bounds = [self._bounds.pop(id(term), None) for term in terms]
        plain = {_identity(term) for term, bound in zip(terms, bounds) if bound is None}
        terms = [term for term, bound in zip(terms, bounds) if bound is None or _identity(bound) not in plain]
        if pieces := self._pieces.pop(node, None):
            terms.append(_joined(pieces, node.shape))
        return [ALL] if any(term is ALL for term in terms) else terms

    def pull(self, node: Node, g: Value, rule: Callable[[Node, Value], Contributions]) -> Contributions:
        """Apply the derivative ``rule`` of an exposed node, and hand its mask on to its arguments."""
        if node.op.vjp is None:
            return self._pull_results(node, g)
        # Masks of different shapes go on apart, so that a narrow one is not widened only to be reduced again.
        by_shape: dict[Shape, Mask] = {}
        for term in self.pop_terms(node):
            by_shape[term.shape] = either(by_shape.get(term.shape, NONE), term)
        if node in self._singular:
            live = reduce(either, by_shape.values(), NONE)
            g = nan_at(live_zeros(both(live, self._singular[node]), g), g)
        parts = list(rule(node, g))

        waiting = {arg for arg, _ in parts if arg in self.exposed}
        positions = [i for i, arg in enumerate(node.args) if arg in waiting]
        if not positions or 0 in node.shape:
            return parts
        links = Links(node)
        for live in by_shape.values():
            for i, mask in zip(positions, links.backward(live, positions)):
                self.add(node.args[i], mask)
                if node.op is ops.GATHER and type(mask) is Tracer:
                    self._bounds[id(mask)] = _relabelled(live, links.labels, links.arg_labels[i])
        return parts

    def pull_item(self, item: Node) -> None:
        """Hand the mask of one result on to the operation that has several."""
        assert item.op is ITEM
        live = reduce(either, self.pop_terms(item), NONE)
        self._of_results.setdefault(item.args[0], {})[item.params["index"]] = live

    def _pull_results(self, node: Node, gs: list[Value]) -> Contributions:
        """Backpropagate through a scan or a custom function, and hand its results' masks on to its arguments.

        It gives each argument with its cotangent. A scan's pullback moves masks itself. A user's rule is
        opaque, so it is called again with NaN at the live entries, to see which entries that reaches.
        """
        lives, pullback = self._of_results.pop(node), node.value
        asked = [i for i, arg in enumerate(node.args) if arg in self.exposed]
        if type(pullback) is LoopPullback:
            loop = node.params["loop"]
            names = [loop.inputs[i].name for i in asked]
            given = {loop.outputs[i].name: live for i, live in lives.items()}
            parts, found = pullback.pull(gs, LoopMasks(given, frozenset(names)))
            masks = [found.get(name, NONE) for name in names]
        else:
            parts, masks = pullback(gs), [ALL] * len(asked)
            if any(live is not ALL for live in lives.values()):
                reached = pullback(
                    [None if g is None else nan_where_live(lives[i], g) for i, g in enumerate(gs)]
                )
                masks = [NONE if reached[i] is None else nonzero(reached[i]) for i in asked]
        for i, mask in zip(asked, masks):
            if parts[i] is not None:
                self.add(node.args[i], mask)
        return [(arg, part) for arg, part in zip(node.args, parts) if part is not None]


def _joined(pieces: list[ops.Piece], shape: Shape) -> Mask:
    """The mask of an array of this shape, from those of its slices, which are held as floats."""
    is_wide = [
        any(piece.where[axis] is not None or piece.g.shape[axis] != 1 for piece in pieces)
        for axis in range(len(shape))
    ]
    narrow = tuple(n if wide else 1 for n, wide in zip(shape, is_wide))
    parts = [
        broadcast(piece.g, tuple(n if part is None else len(part) for n, part in zip(narrow, piece.where)))
        for piece in pieces
    ]
    return nonzero(ops.PLACE(*parts, shape=narrow, indices=tuple(piece.where for piece in pieces)))
