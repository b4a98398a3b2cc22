"""Formulas for inverses, determinants and Cholesky factors, and for their slopes.

``lifting`` calls ``matrix_call`` to write a gate, and ``calculus`` calls ``matrix_slope`` to differentiate
it. As in ``elementwise``, there is no table of derivatives here. A slope is found by tracing the operation's
own ``vjp`` rule, and writing that graph as a formula for a cotangent that is 1 in a single entry.

A *matrix* here is an expression for a whole square matrix: a reference that lacks its last two indices, such
as ``S[t]``, or the transpose, a triangle or a ``MatrixCall`` of one.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from loopgrad.graph import linalg, ops
from loopgrad.graph.core import CONSTANT, Graph, Node, Op, ancestors, placeholder
from loopgrad.graph.trace import to_graph
from loopgrad.show.formulas import elementwise
from loopgrad.show.formulas.expressions import (
    ONE,
    TRANSPOSED,
    ZERO,
    Apply,
    Counter,
    Delta,
    Expr,
    Index,
    MatrixCall,
    Power,
    Ref,
    add,
    delta,
    fresh_index,
    multiply,
    number,
    power,
    refs_in,
    transposed,
)

FUNCTIONS = {
    linalg.INV: "inv",
    linalg.DET: "det",
    linalg.LOGDET: "log abs det",
    linalg.DET_SIGN: "sign det",
    linalg.CHOLESKY: "chol",
}
"""The ``function`` of the ``MatrixCall`` that stands for each operation."""
SOLVES = (linalg.SOLVE, linalg.SOLVE_UPPER)
"""These are written as algebra: the product of an inverse and the right-hand side."""
MATRIX_OPS = (*FUNCTIONS, *SOLVES)
# Rules are traced at this size, whatever the matrix's own. That of det takes a short cut for smaller ones.
_TRACED_ROWS = 8

SumOver = Callable[[Sequence[Counter], Expr], Expr]


def matrix_call(op: Op, matrix: Expr, at: Sequence[Index] = ()) -> MatrixCall:
    """``op(matrix)``, or its entry ``at``. A transpose is moved outside where ``op`` allows that."""
    if isinstance(matrix, Power) and op is not linalg.CHOLESKY:
        return matrix_call(op, matrix.base, at[::-1])
    return MatrixCall(FUNCTIONS[op], matrix, tuple(at), op)


def of_one_entry(op: Op, x: Expr) -> Expr:
    """``op`` of a matrix whose only entry is ``x``, which needs no linear algebra."""
    if op is linalg.INV:
        return power(x, -1)
    if op is linalg.LOGDET:
        return elementwise.call(ops.LOG, elementwise.call(ops.ABS, x))
    if op is linalg.DET:
        return x
    return elementwise.call(ops.SQRT if op is linalg.CHOLESKY else ops.SIGN, x)


def size_of(matrix: Expr) -> int:
    """The number of rows of a matrix."""
    return refs_in(matrix)[0].symbol.shape[-1]


def in_triangle(name: str, row: Index, column: Index) -> Expr:
    """The indicator of the entries that "tril" or "triu" keeps."""
    if row == column:
        return ONE
    return Delta(column, row, up_to=True) if name == "tril" else Delta(row, column, up_to=True)


def entry_of(matrix: Expr, row: Index, column: Index) -> Expr:
    """One entry of a matrix, in index notation."""
    match matrix:
        case Ref(symbol, indices):
            return Ref(symbol, (*indices, row, column))
        case Power(base, exponent) if exponent is TRANSPOSED:
            return entry_of(base, column, row)
        case Apply(name, (inner,)):
            return multiply(in_triangle(name, row, column), entry_of(inner, row, column))
        case MatrixCall():
            return replace(matrix, at=(row, column))
    raise AssertionError(matrix)


@functools.cache
def _vjp_graph(op: Op, gives_matrix: bool) -> Graph | None:
    """The derivative rule of ``op``, from ``(cotangent, result, matrix)``. None if it passes no gradient."""
    rule = op.vjp
    if rule is None:
        return None
    matrix = placeholder((_TRACED_ROWS, _TRACED_ROWS), np.dtype(float))
    result = matrix if gives_matrix else placeholder((), matrix.dtype)
    return to_graph(lambda *values: [rule(0, *values)], [result, result, matrix], fixed=True)[0]


def matrix_slope(call: MatrixCall, row: Index, column: Index, sum_over: SumOver) -> Expr:
    """The partial derivative of ``call`` with respect to one entry of its matrix.

    ``sum_over`` writes a sum, and eliminates the indicators in it.
    """
    rule = _vjp_graph(call.op, bool(call.at))
    if rule is None:
        return ZERO
    return _RuleWriter(rule, call, sum_over).entry(rule.outputs[0], row, column)


class _RuleWriter:
    """Writes the nodes of a traced derivative rule, each of which is a square matrix or a single number."""

    def __init__(self, rule: Graph, call: MatrixCall, sum_over: SumOver) -> None:
        self.cotangent, self.result, self.argument = rule.inputs
        self.call, self.sum_over = call, sum_over

    def entry(self, node: Node, i: Index, j: Index) -> Expr:
        """The formula for row ``i`` and column ``j`` of ``node``."""
        op, args = node.op, node.args
        if node is self.cotangent:
            return multiply(*map(delta, (i, j), self.call.at))
        if node is self.result and not self.call.at:
            return self.call
        if node in (self.result, self.argument):
            return entry_of(self._matrix(node), i, j)
        if op is CONSTANT:
            return _constant_entry(node.value, i, j)
        if op is ops.TRANSPOSE:
            return self.entry(args[0], j, i)
        if op is ops.RESHAPE:  # of a single number
            return self.entry(args[0], i, j)
        if op is linalg.INV:
            return matrix_call(op, self._matrix(args[0]), (i, j))
        if op is ops.EINSUM or op in SOLVES:
            return self._product(node, i, j)
        # The rules also guard against NaN and lost digits. That changes no slope that is a number.
        if op is ops.PATCH:
            return self.entry(args[1], i, j)
        if op is ops.WHERE and _tests_for_nan(args[0]):
            return self.entry(args[2], i, j)
        assert op.elementwise, op
        return elementwise.entry_formula(node, [self.entry(arg, i, j) for arg in args])

    def _product(self, node: Node, i: Index, j: Index) -> Expr:
        """An entry of a matrix product, or of a solve, which is the product with an inverse."""
        (a, b), k = node.args, fresh_index(size_of(self.call.matrix))
        if node.op is ops.EINSUM:
            assert node.params["spec"] == "ij,jk->ik"
            left = self.entry(a, i, k)
        else:
            left = matrix_call(linalg.INV, self._matrix(a), (i, k))
        return self.sum_over([k.counter], multiply(left, self.entry(b, k, j)))

    def _matrix(self, node: Node) -> Expr:
        """The rule's argument or result, or the transpose of one, as a whole matrix."""
        if node.op is ops.TRANSPOSE:
            return transposed(self._matrix(node.args[0]))
        assert node in (self.argument, self.result), node
        return self.call.matrix if node is self.argument else replace(self.call, at=())


def _tests_for_nan(condition: Node) -> bool:
    return any(x.op is ops.NOT_EQUAL and x.args[0] is x.args[1] for x in ancestors([condition]))


def _constant_entry(value: np.ndarray, i: Index, j: Index) -> Expr:
    """An entry of a rule's constant, which has one value above the diagonal, one on it and one below."""
    if value.size == 1:
        return number(Fraction(value.item()))
    above, on, below = (Fraction(value[place].item()) for place in ((0, 1), (0, 0), (1, 0)))
    if on == below:
        return add(above, multiply(below - above, in_triangle("tril", i, j)))
    strictly_below = Delta(j + 1, i, up_to=True)
    return add(above, multiply(on - above, delta(i, j)), multiply(below - above, strictly_below))
