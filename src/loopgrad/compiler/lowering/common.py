"""The lowering of each operation to instructions, which ``lower_step.py`` and ``lower_graph.py`` share.

- reshape, transpose, broadcast, slice: a new view, and no instruction (a reshape may need a copy)
- elementwise operations, gather: one ``Compute``
- sum, max, min, scatter: a ``Write`` that combines terms into its target
- place (also concatenate), update: a ``Write`` for each piece
- einsum: a matrix product, or else a multiplication and a sum
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple, TypeVar

import numpy as np

from loopgrad.compiler.lowering.instructions import (
    Compute,
    Instruction,
    Params,
    Scratch,
    Statement,
    Value,
    View,
    Write,
    literal,
    neutral,
)
from loopgrad.compiler.passes.step_program import Scope
from loopgrad.graph import numerics, ops
from loopgrad.graph.core import CONSTANT, Node, Op, Shape

REDUCTIONS = {ops.SUM: ops.ADD, ops.MAX: ops.MAXIMUM, ops.MIN: ops.MINIMUM}
MOST_PIECES_COMPARED = 256  # more pieces of one `place` are assumed to overlap, since comparing is quadratic

SomeInstruction = TypeVar("SomeInstruction", bound=Instruction)


class Terms(NamedTuple):
    """A reduction or scatter, in the form that a ``Write`` takes."""

    target: View
    args: list[View]
    """The terms, and for a scatter the indices."""
    params: Params


class MatrixForm:
    """An einsum seen as a stack of (height, depth) by (depth, width) matrix products.

    ``left``, ``right`` and ``kept`` are the axis labels of the two factors and the result. Each label is in
    one of four groups. For ``"bij,bjk->bik"``, ``stack`` is b, ``rows`` i, ``inner`` j and ``columns`` k.
    With ``swap``, the second argument of the einsum is the left factor.
    """

    def __init__(self, node: Node, swap: bool) -> None:
        first, second, self.kept = numerics.labels(node.params["spec"])
        self.size = dict(zip(first + second, node.args[0].shape + node.args[1].shape))
        self.left, self.right = (second, first) if swap else (first, second)
        self.args = node.args[::-1] if swap else node.args
        self.guard = tuple(sorted(1 - i if swap else i for i in node.params.get("guard", ())))
        self.stack = "".join(c for c in self.kept if c in self.left and c in self.right)
        self.rows = "".join(c for c in self.kept if c not in self.right)
        self.inner = "".join(c for c in self.left if c not in self.kept)
        self.columns = "".join(c for c in self.kept if c not in self.left)
        self.height, self.depth, self.width = map(self.size_of, (self.rows, self.inner, self.columns))
        self.is_single_float_product = node.dtype.kind == "f" and not self.stack

    @staticmethod
    def in_order_of_result(node: Node) -> "MatrixForm":
        """The form in which the last axis of the einsum's result is among the columns."""
        _, right, kept = numerics.labels(node.params["spec"])
        return MatrixForm(node, swap=bool(kept) and kept[-1] not in right)

    def size_of(self, labels: str) -> int:
        return math.prod(self.size[c] for c in labels)

    def result(self, matrix: View) -> View:
        """View the (height, width) product, or a stack of them, with the axes of the einsum's result."""
        labels = self.stack + self.rows + self.columns
        split = matrix.reshaped(tuple(self.size[c] for c in labels))
        assert split is not None  # splitting an axis takes no copy
        return split.transposed([labels.index(c) for c in self.kept])


def _aligned(view: View, own: str, labels: str, size: dict[str, int]) -> View:
    """Transpose and broadcast a view whose axes are labelled ``own``, so that they are ``labels``.

    ``size`` gives each label's length. This puts an einsum's factors and result on the same loops: a label
    that the view lacks gets the stride 0.
    """
    stride = dict(zip(own, view.strides))
    return replace(
        view, shape=tuple(size[c] for c in labels), strides=tuple(stride.get(c, 0) for c in labels)
    )


def _may_overlap(a: numerics.Index, b: numerics.Index) -> bool:
    """Whether two slices of an array may share an entry: on every axis, their extents meet.

    Pieces of a ``place`` that may overlap must be added into zeros, where others can simply be written.
    """

    def meet(p: range, q: range) -> bool:
        return bool(p and q) and min(p[0], p[-1]) <= max(q[0], q[-1]) and min(q[0], q[-1]) <= max(p[0], p[-1])

    return all(p is None or q is None or meet(p, q) for p, q in zip(a, b))


def pieces_overlap(indices: Sequence[numerics.Index]) -> bool:
    """Whether any two pieces of a ``place`` may share an entry."""
    return len(indices) > MOST_PIECES_COMPARED or any(_may_overlap(a, b) for a, b in combinations(indices, 2))


def indexed_views(table: View, ids: View, shape: Shape, batch: int) -> tuple[View, View, Params]:
    """Set up a gather from, or a scatter into, axis ``batch`` of ``table``. ``shape`` is what is moved.

    Returns the table at index 0 and the indices, both as views of that shape, and the instruction's
    ``params``.
    """
    table_strides = table.strides[:batch] + (0,) * (len(ids.shape) - batch) + table.strides[batch + 1 :]
    ids_strides = ids.strides + (0,) * (len(shape) - len(ids.shape))
    return (
        replace(table, shape=shape, strides=table_strides),
        replace(ids, shape=shape, strides=ids_strides),
        {"stride": table.strides[batch], "size": table.shape[batch]},
    )


def new_array(shape: Shape, dtype: np.dtype, memory_space: Scope | Scratch | None = None) -> View:
    """Make a new value, and return its contiguous view."""
    return View.of(Value(math.prod(shape), dtype, memory_space), shape)


class Lowering(ABC):
    """Lowers nodes one by one. ``views`` has the result of each so far, and ``statements`` the work."""

    orders_overlapping_pieces = False
    """Whether the pieces of a ``place`` that overlap must be added in turn, since threads share each one."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.views: dict[Node, View] = {}

    # Adding instructions

    def add(self, instruction: SomeInstruction) -> SomeInstruction:
        """Record an instruction, unless its target is empty."""
        if 0 not in instruction.target.shape:
            instruction.target.base.producers.append(instruction)
            self.statements.append(instruction)
        return instruction

    def compute(
        self, op: Op | None, args: list[View], shape: Shape, dtype: np.dtype, /, **params: object
    ) -> View:
        """Add a ``Compute`` into a new array, broadcasting its arguments, and return that array."""
        out = new_array(shape, dtype)
        self.add(Compute(out.squeezed(), [arg.broadcast(shape).squeezed() for arg in args], op, params))
        return out

    def copy(self, view: View) -> View:
        """Copy a view into a new, contiguous array."""
        return self.compute(None, [view], view.shape, view.base.dtype)

    def write(
        self,
        target: View,
        *args: View,
        combine: Op | None = None,
        fresh: bool = False,
        params: Params | None = None,
        after: Sequence[Statement] = (),
    ) -> Write:
        """Add a ``Write``. Where ``target`` has to be broadcast to its source's shape, it reduces."""
        target = target.broadcast(args[0].shape).squeezed()
        return self.add(Write(target, [arg.squeezed() for arg in args], combine, fresh, params or {}, after))

    def fill(self, out: View, value: np.ndarray) -> Write:
        """Set every entry of ``out`` to a NumPy scalar."""
        return self.write(out, literal(value, out.shape))

    def reshape(self, view: View, shape: Shape) -> View:
        """Reshape a view, by way of a copy if its strides demand one."""
        return view.reshaped(shape) or View.of(self.copy(view).base, shape)

    # Lowering nodes

    def lower(self, node: Node) -> View:
        """Add the instructions for ``node``, whose arguments are in ``views``, and return its view."""
        op, params = node.op, node.params
        if op is CONSTANT:
            return literal(node.value)
        args = [self.views[arg] for arg in node.args]
        if op.elementwise:
            return self.compute(op, args, node.shape, node.dtype, **params)
        if op is ops.RESHAPE:
            return self.reshape(args[0], node.shape)
        if op is ops.TRANSPOSE:
            return args[0].transposed(params["axes"])
        if op is ops.BROADCAST:
            return args[0].broadcast(node.shape)
        if op is ops.SLICE:
            return args[0].sliced(params["index"])
        if op is ops.PLACE:
            return self._lower_place(node, args)
        if op is ops.GATHER:
            table, ids, indexing = indexed_views(args[0], args[1], node.shape, params["batch"])
            return self.compute(op, [table, ids], node.shape, node.dtype, **indexing)
        if op is ops.UPDATE:
            out = new_array(node.shape, node.dtype)
            self.write_update(node, out, after=[self.write(out, args[0])])
            return out
        if op is ops.EINSUM and (product := self.lower_matrix_product(node)):
            return product
        return self.lower_reduction(node)

    @abstractmethod
    def lower_matrix_product(self, node: Node) -> View | None:
        """Lower an einsum as a matrix product, or return None if it is too thin to gain from one."""

    def as_matrices(self, form: MatrixForm) -> tuple[View, View]:
        """View the factors of an einsum as (stack, height, depth) and (stack, depth, width)."""

        def grouped(factor: Node, own: str, *groups: str) -> View:
            view = self.views[factor].transposed([own.index(c) for c in "".join(groups)])
            return self.reshape(view, tuple(map(form.size_of, groups)))

        a = grouped(form.args[0], form.left, form.stack, form.rows, form.inner)
        return a, grouped(form.args[1], form.right, form.stack, form.inner, form.columns)

    def write_update(self, node: Node, out: View, after: Sequence[Statement]) -> None:
        """Write the new entries of an ``update`` node into ``out``, once ``after`` has put the old there."""
        _, ids, new = (self.views[arg] for arg in node.args)
        target, ids, indexing = indexed_views(out, ids, new.shape, node.params["batch"])
        self.write(target, new, ids, params=indexing, after=after)

    def _lower_place(self, node: Node, pieces: list[View]) -> View:
        """Write each piece into its slice of a new array. Zeros go first if there are gaps or overlaps."""
        indices, out = node.params["indices"], new_array(node.shape, node.dtype)
        overlap = pieces_overlap(indices)
        covered = sum(math.prod(piece.shape) for piece in pieces) == out.base.size
        after = [self.fill(out, node.dtype.type(0))] if out.base.size and (overlap or not covered) else []
        for piece, index in zip(pieces, indices):
            write = self.write(out.sliced(index), piece, combine=ops.ADD if overlap else None, after=after)
            if overlap and self.orders_overlapping_pieces and 0 not in piece.shape:
                after = [write]
        return out

    def terms_of(self, node: Node, out: View) -> Terms:
        """Express a sum, max, min, scatter or einsum as terms to combine into ``out``."""
        if node.op is ops.SCATTER:
            source, ids = (self.views[arg] for arg in node.args)
            target, ids, indexing = indexed_views(out, ids, source.shape, node.params["batch"])
            return Terms(target, [source, ids], indexing)
        if node.op is not ops.EINSUM:
            return Terms(out, [self.views[node.args[0]]], {})
        left, right, kept = numerics.labels(node.params["spec"])
        a, b = (self.views[arg] for arg in node.args)
        size = dict(zip(left + right, a.shape + b.shape))
        # Loop in the order of the factor with more axes or, if nothing is summed, of the result.
        labels = left + right if len(a.squeezed().shape) >= len(b.squeezed().shape) else right + left
        if math.prod(size[c] for c in left if c not in kept) == 1:
            labels = kept + labels
        order = "".join(dict.fromkeys(labels))
        factors = [_aligned(a, left, order, size), _aligned(b, right, order, size)]
        guard = node.params.get("guard", ())
        products = self.compute(ops.MULTIPLY, factors, factors[0].shape, node.dtype, fuse=True, guard=guard)
        return Terms(_aligned(out, kept, order, size), [products], {})

    def lower_reduction(self, node: Node) -> View:
        """Lower a sum, max, min, scatter or einsum as a loop over its terms."""
        out = new_array(node.shape, node.dtype)
        terms = self.terms_of(node, out)
        source = terms.args[0]
        if node.op is ops.EINSUM and source.squeezed() == replace(terms.target.squeezed(), base=source.base):
            return View.of(source.base, node.shape)  # nothing is summed, as in an outer product
        return self.reduce_into(out, terms, REDUCTIONS.get(node.op, ops.ADD))

    def reduce_into(self, out: View, terms: Terms, combine: Op) -> View:
        """Combine the terms into ``out``, which their target views, and return the result."""
        shape = terms.args[0].squeezed().shape
        # A vector that is reduced to one number is summed in a register. Any other target is filled first.
        fresh = not terms.params and out.base.size == 1 and len(shape) == 1 and 0 not in shape
        after = [] if fresh else [self.fill(out, neutral(combine, out.base.dtype))]
        self.write(terms.target, *terms.args, combine=combine, fresh=fresh, params=terms.params, after=after)
        return out
