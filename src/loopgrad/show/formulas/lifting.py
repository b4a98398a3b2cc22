"""Lifting gates to formulas: writing one entry of a gate's result in terms of earlier variables.

``circuit.variables`` calls this once for each variable. The gates of ``f = x @ W + b`` become

    f[k] = Σ_i x[i] W[i,k] + b[k]

A *view*, such as a transpose or a slice, leaves no trace but a change of indices. An *opaque* gate, such as
``sort``, has no formula, and is shown by its name and its numbers.
"""

import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from loopgrad.graph import linalg, ops
from loopgrad.graph.core import Node, Op, Shape
from loopgrad.graph.numerics import labels
from loopgrad.show.circuit import gates as kinds
from loopgrad.show.formulas import elementwise, idioms
from loopgrad.show.formulas.calculus import sum_over
from loopgrad.show.formulas.elementwise import call
from loopgrad.show.formulas.expressions import (
    Apply,
    Counter,
    Delta,
    Expr,
    Index,
    Lookup,
    MatrixCall,
    Number,
    Ref,
    Sum,
    add,
    as_ref,
    delta,
    divide,
    factors_of,
    free_counters,
    fresh_index,
    multiply,
    powers_of,
    subtract,
    transposed,
)
from loopgrad.show.formulas.linear_algebra import (
    FUNCTIONS,
    MATRIX_OPS,
    SOLVES,
    in_triangle,
    matrix_call,
    of_one_entry,
)
from loopgrad.show.formulas.simplify import Piece

Indices = Sequence[Index]
Axis = int | tuple[int, ...] | None
MOST_PIECES = 12  # arrays in a concatenation that still has a formula
_VIEWS = {ops.TRANSPOSE, ops.SLICE, ops.BROADCAST, ops.CAST, ops.CHECK_INDEX, ops.GATHER, kinds.PICK}
_VIEWS |= {idioms.DIAGONAL}


def squeezed(shape: Shape) -> Shape:
    """``shape`` without its axes of size 1."""
    return tuple(n for n in shape if n != 1)


def common_strides(a: Shape, b: Shape) -> list[int] | None:
    """The strides of a shape from which both ``a`` and ``b`` arise by merging axes; None if there is none.

    A reshape between two such shapes has a formula, such as ``y[i, k] = x[3i + k]``. Any other is opaque.

    The total size comes first. (6, 4) and (2, 12) both arise from (2, 3, 4), so they give [24, 12, 4, 1].
    """
    strides = sorted({math.prod(shape[i:]) for shape in (a, b) for i in range(len(shape) + 1)}, reverse=True)
    if strides[-1] == 0 or any(outer % inner for outer, inner in itertools.pairwise(strides)):
        return None
    return strides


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
        return common_strides(gate.shape, gate.args[0].shape) is None
    if gate.op in MATRIX_OPS:
        return 0 in gate.args[0].shape
    if gate.op in STRUCTURED or gate.op is ops.CONCATENATE:
        return len(gate.args) > MOST_PIECES
    return not elementwise.has_formula(gate)


def reduce_over(indices: Indices, body: Expr, kind: str = "sum", ties: bool = False) -> Expr:
    """The sum, maximum or minimum of ``body`` over the counters of ``indices``.

    An exact coefficient is moved in front of a sum.
    """
    coefficient, _ = powers_of(body)
    if kind == "sum" and isinstance(coefficient, Fraction) and coefficient:
        body = divide(body, coefficient)
    else:
        coefficient = 1
    for counter in reversed([term for index in indices for term, _ in index.terms]):
        if counter in free_counters(body):
            body = Sum(counter, body, kind, ties)
        elif kind == "sum":
            coefficient *= counter.size
    return multiply(coefficient, body)


def _with_fresh_indices(at: Indices, shape: Shape, axes: Container[int]) -> list[Index]:
    """``at`` with a new counter on each of ``axes``, ready to be reduced over."""
    return [fresh_index(shape[axis]) if axis in axes else index for axis, index in enumerate(at)]


def _axis_tuple(axis: Axis, ndim: int) -> Sequence[int]:
    """NumPy's ``axis`` argument as non-negative axes."""
    return range(ndim) if axis is None else normalize_axis_tuple(axis, ndim)


def _sliced(at: Indices, slices: Sequence[range | None]) -> list[Index]:
    """Where the entry ``at`` of a slice lies in the whole array."""
    return [index if part is None else index.scaled(part.step, part.start) for index, part in zip(at, slices)]


def _reversed(index: Index, size: int) -> Index:
    """The same position, counted from the other end of an axis of ``size`` entries."""
    return index.scaled(-1, size - 1)


class _Matrix(NamedTuple):
    """A gate's matrix in matrix form, and whether the gate has its rows and columns in reverse order."""

    expr: Expr
    is_reversed: bool


class Lifter:
    """Writes the formula of a variable, expanding the gates behind it until it reaches other variables.

    ``refer(gate, at)`` gives the reference to an entry of a gate that has a name, and None for a gate that
    must be expanded. The rules listed in ``STRUCTURED`` each take a gate, the indices ``at`` of one entry of
    its result, and then the gate's arguments and parameters. They return that entry's formula.
    """

    def __init__(self, refer: Callable[[Node, Indices], Expr | None], samples: elementwise.Samples) -> None:
        self.refer, self.samples = refer, samples

    def pieces(self, gate: Node) -> list[Piece]:
        """The definition of the variable that ``gate`` computes. Only a concatenation has several pieces."""
        if gate.op is ops.CONCATENATE:
            return self._concatenation_pieces(gate)
        if gate.op is ops.RESHAPE and not is_view(gate):
            return [self._reshape_piece(gate)]
        at = tuple(map(fresh_index, gate.shape))
        return [Piece(at, self._expand(gate, at))]

    def entry(self, gate: Node, at: Indices) -> Expr:
        """One entry of ``gate``, which is broadcast as in NumPy to as many axes as there are indices."""
        trailing = at[len(at) - len(gate.shape) :]
        at = [Index() if size == 1 else index for index, size in zip(trailing, gate.shape)]
        return self.refer(gate, at) or self._expand(gate, at)

    def _expand(self, gate: Node, at: Indices) -> Expr:
        """One entry of ``gate`` in terms of its arguments, even if the gate has a name."""
        if gate.op in STRUCTURED:
            return STRUCTURED[gate.op](self, gate, at, *gate.args, **gate.params)
        expr = elementwise.entry_formula(gate, [self.entry(arg, at) for arg in gate.args])
        if isinstance(expr, Apply) and expr.node is gate:
            return replace(expr, ties=elementwise.has_ties(gate, self.samples))
        return expr

    def as_index(self, ids: Node, at: Indices, size: int) -> Index:
        """An entry of the integer array ``ids``, as an index into an axis of ``size`` entries."""
        expr = self.entry(ids, at)
        if isinstance(expr, Number):
            return Index((), int(expr.value) % size)
        return Index.of(Lookup(as_ref(expr), size))

    def _reduce(self, gate: Node, at: Indices, x: Node, *, axes: tuple[int, ...]) -> Expr:
        """The rule for sum, max and min, whose result keeps the reduced axes with size 1."""
        inner = _with_fresh_indices(at, x.shape, axes)
        ties = gate.op is not ops.SUM and any(
            np.any(np.sum(value == best, axes) > 1)
            for value, best in zip(self.samples(x), self.samples(gate))
        )
        return reduce_over([inner[axis] for axis in axes], self.entry(x, inner), gate.op.name, ties)

    def _cumsum(self, gate: Node, at: Indices, x: Node, *, axis: int) -> Expr:
        """``cumsum(x)[k] = Σ_j 1(j ≤ k) x[j]``."""
        inner = _with_fresh_indices(at, x.shape, [axis])
        up_to = Delta(inner[axis], at[axis], up_to=True) if inner[axis].terms else 1
        return reduce_over([inner[axis]], multiply(up_to, self.entry(x, inner)))

    def _einsum(self, gate: Node, at: Indices, a: Node, b: Node, *, spec: str, guard: object = ()) -> Expr:
        """The product of two entries, summed over the labels that the result lacks."""
        left, right, out = labels(spec)
        summed = {c: fresh_index(size) for c, size in zip(left + right, a.shape + b.shape) if c not in out}
        index = summed | dict(zip(out, at))
        product = multiply(self.entry(a, [index[c] for c in left]), self.entry(b, [index[c] for c in right]))
        return reduce_over(list(summed.values()), product)

    def _squeeze(self, gate: Node, at: Indices, x: Node, *, shape: Shape) -> Expr:
        """The rule for a reshape that only adds or removes axes of size 1."""
        kept = iter([index for index, size in zip(at, gate.shape) if size != 1])
        return self.entry(x, [Index() if size == 1 else next(kept) for size in x.shape])

    def _transpose(self, gate: Node, at: Indices, x: Node, *, axes: tuple[int, ...]) -> Expr:
        return self.entry(x, [at[axes.index(axis)] for axis in range(len(axes))])

    def _slice(
        self,
        gate: Node,
        at: Indices,
        x: Node,
        *ids: Node,
        index: Sequence[range | None],
        axes: Sequence[int] = (),
    ) -> Expr:
        """``x[start::step][k] = x[start + step k]``.

        In a ``PICK``, ``ids`` name the positions on ``axes``.
        """
        inner = _sliced(at, index)
        for axis, position in zip(axes, ids):
            inner[axis] = self.as_index(position, [], x.shape[axis])
        return self.entry(x, inner)

    def _gather(self, gate: Node, at: Indices, x: Node, ids: Node, *, batch: int) -> Expr:
        """A look-up such as ``E[ids[n], k]``. The first ``batch`` axes of ``x`` and ``ids`` run in step."""
        ndim = len(ids.shape)
        looked_up = self.as_index(ids, at[:ndim], x.shape[batch])
        return self.entry(x, [*at[:batch], looked_up, *at[ndim:]])

    def _sum_of_exps(self, x: Node, at: Indices, axis: Axis) -> Expr:
        """The softmax denominator ``Σ_j exp(x[j])`` along ``axis``, with the other indices from ``at``."""
        axes = _axis_tuple(axis, len(at))
        inner = _with_fresh_indices(at, x.shape, axes)
        return reduce_over([inner[k] for k in axes], call(ops.EXP, self.entry(x, inner)))

    def _softmax(self, gate: Node, at: Indices, x: Node, *, axis: Axis) -> Expr:
        return divide(call(ops.EXP, self.entry(x, at)), self._sum_of_exps(x, at, axis))

    def _log_softmax(self, gate: Node, at: Indices, x: Node, *, axis: Axis = -1) -> Expr:
        return subtract(self.entry(x, at), call(ops.LOG, self._sum_of_exps(x, at, axis)))

    def _logsumexp(self, gate: Node, at: Indices, x: Node, *, axis: Axis, keepdims: bool) -> Expr:
        """``logsumexp(x) = log Σ_j exp(x[j])``."""
        if not keepdims:  # put the reduced axes back, so that there is an index for each axis of x
            axes, kept = _axis_tuple(axis, len(x.shape)), iter(at)
            at = [Index() if k in axes else next(kept) for k in range(len(x.shape))]
        return call(ops.LOG, self._sum_of_exps(x, at, axis))

    def _cross_entropy(self, gate: Node, at: Indices, x: Node, labels: Node) -> Expr:
        """The loss of logits ``x`` against ``labels``, which are either probabilities or class numbers."""
        if kinds.is_float(labels):
            inner = [*at, fresh_index(x.shape[-1])]
            term = multiply(-1, self.entry(labels, inner), self._log_softmax(gate, inner, x))
            return reduce_over(inner[-1:], term)
        inner = [*at, self.as_index(labels, at, x.shape[-1])]
        return subtract(call(ops.LOG, self._sum_of_exps(x, inner, -1)), self.entry(x, inner))

    def _place(
        self, gate: Node, at: Indices, *parts: Node, shape: Shape, indices: Sequence[Sequence[range | None]]
    ) -> Expr:
        """The sum of the parts, each times the indicator of its slice, as in a Jacobian taken in a step."""
        terms = []
        for part, slices in zip(parts, indices):
            if 0 in part.shape:
                continue
            own = [fresh_index(size if taken is None else len(taken)) for size, taken in zip(shape, slices)]
            is_here = map(delta, _sliced(own, slices), at)
            counters = [index.counter for index in own if index.terms]
            terms.append(sum_over(counters, multiply(*is_here, self.entry(part, own))))
        return add(*terms)

    def _diag(self, gate: Node, at: Indices, v: Node) -> Expr:
        """``diag(v)[i, j] = 1(i = j) v[i]``."""
        return multiply(delta(at[-2], at[-1]), self.entry(v, at[:-1]))

    def _triangle(self, gate: Node, at: Indices, x: Node) -> Expr:
        """``tril(x)[i, j] = 1(j ≤ i) x[i, j]``, and likewise ``triu``."""
        return multiply(in_triangle(gate.op.name, at[-2], at[-1]), self.entry(x, at))

    def _matrix_function(self, gate: Node, at: Indices, a: Node) -> Expr:
        """The rule for an inverse, a determinant or a Cholesky factor."""
        function = self._function_of(gate.op, a, at)
        if isinstance(function, MatrixCall) and gate.op is linalg.LOGDET:
            with np.errstate(all="ignore"):
                is_positive = all(np.all(linalg.DET_SIGN(value) > 0) for value in self.samples(a))
            return replace(function, function="log det") if is_positive else function
        return function

    def _solve(self, gate: Node, at: Indices, a: Node, b: Node) -> Expr:
        """``solve(a, b)[i, k] = Σ_j (a⁻¹)[i, j] b[j, k]``."""
        inner = fresh_index(a.shape[-1])
        row = _reversed(inner, a.shape[-1]) if inner.terms and self._matrix(a, at[:-2]).is_reversed else inner
        inverse = self._function_of(linalg.INV, a, [*at[:-1], row])
        return reduce_over([inner], multiply(inverse, self.entry(b, [*at[:-2], row, at[-1]])))

    def _function_of(self, op: Op, a: Node, at: Indices) -> Expr:
        """The entry ``at`` of ``op(a)``, for a stack of square matrices ``a``."""
        stack = at[: len(a.shape) - 2]
        if a.shape[-1] == 1:
            return of_one_entry(op, self.entry(a, [*stack, Index(), Index()]))
        matrix, is_reversed = self._matrix(a, stack)
        entry = [_reversed(index, a.shape[-1]) if is_reversed else index for index in at[len(stack) :]]
        return matrix_call(op, matrix, entry)

    def _matrix(self, gate: Node, stack: Indices) -> _Matrix:
        """The matrix at the indices ``stack`` of a gate, in matrix form.

        ``grouping`` has made a variable of the ``idioms.matrix_operand`` behind it.
        """
        at = [*stack, *map(fresh_index, gate.shape[-2:])]
        *masks, ref = factors_of(self.entry(gate, at))  # each triangle puts an indicator in front
        *outer, row, column = as_ref(ref).indices
        matrix: Expr = Ref(as_ref(ref).symbol, tuple(outer))
        for mask in masks:
            matrix = Apply("tril" if mask == in_triangle("tril", row, column) else "triu", (matrix,))
        ((counter, stride),) = row.terms
        return _Matrix(matrix if counter is at[-2].counter else transposed(matrix), is_reversed=stride < 0)

    def _concatenation_pieces(self, gate: Node) -> list[Piece]:
        """One piece for each joined array that is not empty: ``z[k] = x[k]``, ``z[k + 3] = h[k]``."""
        pieces, start, axis = [], 0, gate.params["axis"]
        for part in gate.args:
            at = list(map(fresh_index, part.shape))
            place = tuple(index + start if k == axis else index for k, index in enumerate(at))
            if part.shape[axis]:
                pieces.append(Piece(place, self.entry(part, at)))
            start += part.shape[axis]
        return pieces

    def _reshape_piece(self, gate: Node) -> Piece:
        """The definition of a reshape that splits or merges axes, such as ``y[i, k] = x[3i + k]``."""
        (x,) = gate.args
        strides = common_strides(gate.shape, x.shape) or []
        counters = {inner: Counter(outer // inner) for outer, inner in itertools.pairwise(strides)}

        def indices(shape: Shape) -> tuple[Index, ...]:
            """Give each axis of ``shape`` the counters whose strides fall within it."""
            found = []
            for axis, size in enumerate(shape):
                unit = math.prod(shape[axis + 1 :])
                own = [stride for stride in counters if unit <= stride < unit * size]
                found.append(Index(tuple((counters[stride], stride // unit) for stride in own)))
            return tuple(found)

        return Piece(indices(gate.shape), self.entry(x, indices(x.shape)))


# The rule for each operation that is not elementwise.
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
    ops.PLACE: Lifter._place,
    ops.GATHER: Lifter._gather,
    kinds.START: lambda lifter, gate, at, x, *, state: lifter.entry(x, at),
    kinds.PICK: Lifter._slice,
    kinds.SOFTMAX: Lifter._softmax,
    kinds.LOG_SOFTMAX: Lifter._log_softmax,
    kinds.LOGSUMEXP: Lifter._logsumexp,
    kinds.CROSS_ENTROPY: Lifter._cross_entropy,
    idioms.DIAGONAL: lambda lifter, gate, at, x: lifter.entry(x, [*at, at[-1]]),
    idioms.DIAG: Lifter._diag,
    idioms.TRIL: Lifter._triangle,
    idioms.TRIU: Lifter._triangle,
    **dict.fromkeys(FUNCTIONS, Lifter._matrix_function),
    **dict.fromkeys(SOLVES, Lifter._solve),
}
