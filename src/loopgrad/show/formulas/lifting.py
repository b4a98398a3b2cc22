"""Reading gates as formulas: what one entry of each result is, in terms of the variables before it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from loopgrad.graph import ops
from loopgrad.graph.core import Node, Op, Shape
from loopgrad.graph.numerics import labels
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.formulas import elementwise
from loopgrad.show.formulas.elementwise import call
from loopgrad.show.formulas.expressions import (
    Apply,
    Counter,
    Delta,
    Expr,
    Index,
    Lookup,
    Number,
    Ref,
    Sum,
    divide,
    free_counters,
    fresh,
    multiply,
    powers_of,
    subtract,
)
from loopgrad.show.formulas.simplify import Piece

Indices = Sequence[Index]
MOST_PIECES = 12
_VIEWS = {ops.TRANSPOSE, ops.SLICE, ops.BROADCAST, ops.CAST, ops.CHECK_INDEX, ops.GATHER, kinds.PICK}


def squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def refinement(a: Shape, b: Shape) -> list[int] | None:
    """The strides of the axes into which both shapes split, largest first, if there are such axes."""
    strides = sorted({math.prod(shape[i:]) for shape in (a, b) for i in range(len(shape) + 1)}, reverse=True)
    return strides if strides[-1] and not any(x % y for x, y in itertools.pairwise(strides)) else None


def is_view(gate: Node) -> bool:
    """Whether ``gate`` only changes the indices with which its first argument is written."""
    if gate.op is ops.RESHAPE:
        return squeezed(gate.shape) == squeezed(gate.args[0].shape)
    return gate.op in _VIEWS


def is_opaque(gate: Node) -> bool:
    """Whether ``gate`` has no formula in index notation, and so is shown by its name and its numbers."""
    if gate.op in (*kinds.PORTS, *kinds.LEAVES, kinds.START):
        return False
    if any(x.dtype is not None and x.dtype.kind == "c" for x in (gate, *gate.args)):
        return True  # the calculus here is that of real numbers
    if gate.op is ops.RESHAPE and not is_view(gate):
        return refinement(gate.shape, gate.args[0].shape) is None
    if gate.op in STRUCTURED or gate.op is ops.CONCATENATE:
        return len(gate.args) > MOST_PIECES
    return not elementwise.has_formula(gate)


def summed(indices: Indices, body: Expr, kind: str = "sum", ties: bool = False) -> Expr:
    """The sum over those of the indices that run, with its coefficient in front."""
    coefficient = powers_of(body)[0] if kind == "sum" else 1
    if not isinstance(coefficient, int | float) and coefficient:
        body = divide(body, coefficient)
    else:
        coefficient = 1
    for counter in reversed([term for index in indices for term, _ in index.terms]):
        if counter in free_counters(body):
            body = Sum(counter, body, kind, ties)
        elif kind == "sum":
            coefficient *= counter.size
    return multiply(coefficient, body)


class Lifter:
    """Writes one variable. ``named(gate, indices)`` is how a gate is referred to, or None to write it out.

    ``samples(gate)`` are the gate's values at the steps that are shown.
    """

    def __init__(
        self, named: Callable[[Node, Indices], Expr | None], samples: Callable[[Node], list[Any]]
    ) -> None:
        self.named, self.samples = named, samples

    def pieces(self, gate: Node) -> list[Piece]:
        if gate.op is ops.CONCATENATE:
            return self._joined(gate)
        if gate.op is ops.RESHAPE and not is_view(gate):
            return [self._reshaped(gate)]
        at = tuple(map(fresh, gate.shape))
        return [Piece(at, self._written_out(gate, at))]

    def entry(self, gate: Node, at: Indices) -> Expr:
        """One entry of ``gate``, broadcast as NumPy would to as many axes as there are indices."""
        at = [Index() if n == 1 else i for i, n in zip(at[len(at) - len(gate.shape) :], gate.shape)]
        return self.named(gate, at) or self._written_out(gate, at)

    def _written_out(self, gate: Node, at: Indices) -> Expr:
        if gate.op in STRUCTURED:
            return STRUCTURED[gate.op](self, gate, at, *gate.args, **gate.params)
        expr = elementwise.written(gate, [self.entry(arg, at) for arg in gate.args])
        if isinstance(expr, Apply) and expr.node is gate:
            return replace(expr, ties=elementwise.has_ties(gate, self.samples))
        return expr

    def position(self, ids: Node, at: Indices, size: int) -> Index:
        expr = self.entry(ids, at)
        if isinstance(expr, Number):
            return Index((), int(expr.value) % size)
        assert isinstance(expr, Ref)
        return Index.of(Lookup(expr, size))

    def _reduce(self, gate: Node, at: Indices, x: Node, *, axes: tuple[int, ...]) -> Expr:
        inner = [fresh(x.shape[axis]) if axis in axes else i for axis, i in enumerate(at)]
        ties = gate.op is not ops.SUM and any(
            np.any(np.sum(value == best, axes) > 1)
            for value, best in zip(self.samples(x), self.samples(gate))
        )
        return summed([inner[axis] for axis in axes], self.entry(x, inner), gate.op.name, ties)

    def _cumsum(self, gate: Node, at: Indices, x: Node, *, axis: int) -> Expr:
        inner = [fresh(x.shape[axis]) if k == axis else i for k, i in enumerate(at)]
        up_to = Delta(inner[axis], at[axis], up_to=True) if inner[axis].terms else 1
        return summed([inner[axis]], multiply(up_to, self.entry(x, inner)))

    def _einsum(self, gate: Node, at: Indices, a: Node, b: Node, *, spec: str, guard: Any = ()) -> Expr:
        left, right, out = labels(spec)
        inner = {c: fresh(n) for c, n in zip(left + right, a.shape + b.shape) if c not in out}
        index = inner | dict(zip(out, at))
        product = multiply(self.entry(a, [index[c] for c in left]), self.entry(b, [index[c] for c in right]))
        return summed(list(inner.values()), product)

    def _squeeze(self, gate: Node, at: Indices, x: Node, *, shape: Any) -> Expr:
        running = iter([i for i, n in zip(at, gate.shape) if n != 1])
        return self.entry(x, [Index() if n == 1 else next(running) for n in x.shape])

    def _transpose(self, gate: Node, at: Indices, x: Node, *, axes: tuple[int, ...]) -> Expr:
        return self.entry(x, [at[axes.index(axis)] for axis in range(len(axes))])

    def _slice(self, gate: Node, at: Indices, x: Node, *ids: Node, index: Any, axes: Any = ()) -> Expr:
        inner = [i if part is None else i.scaled(part.step, part.start) for i, part in zip(at, index)]
        for axis, position in zip(axes, ids):
            inner[axis] = self.position(position, [], x.shape[axis])
        return self.entry(x, inner)

    def _gather(self, gate: Node, at: Indices, x: Node, ids: Node, *, batch: int) -> Expr:
        k = len(ids.shape)
        return self.entry(x, [*at[:batch], self.position(ids, at[:k], x.shape[batch]), *at[k:]])

    def _exponentials(self, x: Node, at: Indices, axis: Any) -> Expr:
        axes = range(len(at)) if axis is None else normalize_axis_tuple(axis, len(at))
        inner = [fresh(x.shape[k]) if k in axes else i for k, i in enumerate(at)]
        return summed([inner[k] for k in axes], call(ops.EXP, self.entry(x, inner)))

    def _softmax(self, gate: Node, at: Indices, x: Node, *, axis: Any) -> Expr:
        return divide(call(ops.EXP, self.entry(x, at)), self._exponentials(x, at, axis))

    def _log_softmax(self, gate: Node, at: Indices, x: Node, *, axis: Any = -1) -> Expr:
        return subtract(self.entry(x, at), call(ops.LOG, self._exponentials(x, at, axis)))

    def _logsumexp(self, gate: Node, at: Indices, x: Node, *, axis: Any, keepdims: bool) -> Expr:
        ndim, rest = len(x.shape), iter(at)
        axes = range(ndim) if axis is None else normalize_axis_tuple(axis, ndim)
        at = at if keepdims else [Index() if k in axes else next(rest) for k in range(ndim)]
        return call(ops.LOG, self._exponentials(x, at, axis))

    def _cross_entropy(self, gate: Node, at: Indices, x: Node, labels: Node) -> Expr:
        if kinds.is_float(labels):
            inner = [*at, fresh(x.shape[-1])]
            term = multiply(-1, self.entry(labels, inner), self._log_softmax(gate, inner, x))
            return summed(inner[-1:], term)
        inner = [*at, self.position(labels, at, x.shape[-1])]
        return subtract(call(ops.LOG, self._exponentials(x, inner, -1)), self.entry(x, inner))

    def _joined(self, gate: Node) -> list[Piece]:
        pieces, start, axis = [], 0, gate.params["axis"]
        for part in gate.args:
            at = list(map(fresh, part.shape))
            place = tuple(i + start if k == axis else i for k, i in enumerate(at))
            pieces += [Piece(place, self.entry(part, at))] * bool(part.shape[axis])
            start += part.shape[axis]
        return pieces

    def _reshaped(self, gate: Node) -> Piece:
        strides = refinement(gate.shape, gate.args[0].shape) or []
        counters = {inner: Counter(outer // inner) for outer, inner in itertools.pairwise(strides)}

        def indices(shape: tuple[int, ...]) -> tuple[Index, ...]:
            units = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
            return tuple(
                Index(tuple((c, s // unit) for s, c in counters.items() if unit <= s < unit * n))
                for unit, n in zip(units, shape)
            )

        return Piece(indices(gate.shape), self.entry(gate.args[0], indices(gate.args[0].shape)))


STRUCTURED: dict[Op, Callable[..., Expr]] = {
    ops.SUM: Lifter._reduce,
    ops.MAX: Lifter._reduce,
    ops.MIN: Lifter._reduce,
    ops.CUMSUM: Lifter._cumsum,
    ops.EINSUM: Lifter._einsum,
    ops.RESHAPE: Lifter._squeeze,
    ops.BROADCAST: lambda lifter, gate, at, x, *, shape: lifter.entry(x, at),
    ops.TRANSPOSE: Lifter._transpose,
    ops.SLICE: Lifter._slice,
    ops.GATHER: Lifter._gather,
    kinds.START: lambda lifter, gate, at, x, *, state: lifter.entry(x, at),
    kinds.PICK: Lifter._slice,
    kinds.SOFTMAX: Lifter._softmax,
    kinds.LOG_SOFTMAX: Lifter._log_softmax,
    kinds.LOGSUMEXP: Lifter._logsumexp,
    kinds.CROSS_ENTROPY: Lifter._cross_entropy,
}
