"""Rules for factorizations and triangular solves of small real matrices, on stacks of any shape.

Where NumPy raises ``LinAlgError``, JAX gives NaN or infinity. So these are the compiler's own algorithms
without their checks. Larger matrices stay with XLA, which calls LAPACK.
"""

from collections.abc import Callable

import numpy as np

from loopgrad.graph import factorizations, ops
from loopgrad.graph.core import Node, Value, evaluate
from loopgrad.graph.trace import to_graph
from loopgrad.jax.translation.rules import Unsupported, rule

LARGEST = 24  # rows


def _transposed(a: Value) -> Value:
    return np.swapaxes(a, -1, -2)


def _require_small(name: str, *matrices: Value) -> None:
    if max(matrices[0].shape[-2:]) > LARGEST or any(0 in x.shape for x in matrices):
        raise Unsupported(f"loopgrad only translates {name} for matrices of 1 to {LARGEST} rows")


def _unchecked(algorithm: Callable[..., Value], *args: Value) -> Value:
    """Run one of ``graph.factorizations``, leaving out its run-time checks."""

    def skip_checks(node: Node, values: list[Value]) -> Value:
        return values[1] if node.op is ops.CHECK else evaluate(node, values)

    graph, _ = to_graph(lambda *xs: [algorithm(*xs)], args, fixed=True)
    return graph.values(args, skip_checks)[graph.outputs[0]]


@rule("cholesky")
def _cholesky(a: Value) -> Value:
    """All NaN for a matrix that is not positive definite. JAX never reads above the diagonal."""
    _require_small("cholesky", a)
    factor = _unchecked(factorizations.cholesky, a)
    # A pivot that is not positive spoils all those after it, so the last one tells.
    return np.where(factor[..., -1:, -1:] > 0, factor, np.nan)


@rule("triangular_solve", ignores=["conjugate_a"])
def _triangular_solve(
    a: Value, b: Value, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool
) -> Value:
    """Solve ``a @ x = b``, or ``x @ a = b`` unless ``left_side``. Only one triangle of ``a`` is read."""
    _require_small("triangular_solve", a, b)
    if transpose_a == left_side:  # `x @ a = b` is `a.T @ x.T = b.T`
        a, lower = _transposed(a), not lower
    if unit_diagonal:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
    if not left_side:
        b = _transposed(b)
    if lower:  # an upper triangle, with its rows and columns reversed
        x = _unchecked(factorizations.solve_upper, a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]
    else:
        x = _unchecked(factorizations.solve_upper, a, b)
    return x if left_side else _transposed(x)


@rule("lu")
def _lu(a: Value) -> list[Value]:
    """LAPACK's LU factors with partial pivoting, in one matrix; its pivots; and the order of the rows."""
    _require_small("lu", a)
    *stack, height, width = a.shape
    rows, columns = np.arange(height, dtype=np.int32)[:, None], np.arange(width)
    order = np.broadcast_to(rows, (*stack, height, 1))
    pivots = []
    for k in range(min(height, width)):
        pivot = k + np.argmax(abs(a[..., k:, k : k + 1]), -2, keepdims=True)
        exchanged = np.where(rows == k, pivot, np.where(rows == pivot, k, rows))[..., 0]
        a, order = (ops.GATHER(x, exchanged, batch=len(stack)) for x in (a, order))
        pivots.append(pivot[..., 0])
        if k < height - 1:
            diagonal = a[..., k : k + 1, k : k + 1]
            factors = a[..., k : k + 1] / np.where(diagonal == 0, 1, diagonal)
            eliminated = np.where(columns == k, factors, a - factors * a[..., k : k + 1, :])
            a = np.where((rows > k) & (columns >= k), eliminated, a)
    return [a, np.concatenate(pivots, -1).astype(np.int32), order[..., 0]]
