"""Rules for factorizations and triangular solves of real matrices, on stacks of any shape.

Where NumPy raises ``LinAlgError``, JAX gives NaN or infinity. So small matrices get the compiler's own
algorithms without their checks, and the rest get the routines of LAPACK that XLA would call.
"""

from collections.abc import Callable

import numpy as np

from loopgrad.graph import factorizations, linalg, ops, routines
from loopgrad.graph.core import Node, Value, evaluate
from loopgrad.graph.factorizations import T
from loopgrad.graph.numpy_api.operands import cast
from loopgrad.graph.trace import to_graph
from loopgrad.jax.translation.rules import Unsupported, rule


def _is_small(a: Value) -> bool:
    return max(a.shape[-2:]) <= linalg.LARGEST


def _refuse_empty(name: str, *matrices: Value) -> None:
    if any(0 in x.shape for x in matrices):
        raise Unsupported(f"loopgrad has no translation of {name} for empty matrices")


def _unchecked(algorithm: Callable[..., Value], *args: Value) -> Value:
    """Run one of ``graph.factorizations``, leaving out its run-time checks."""

    def skip_checks(node: Node, values: list[Value]) -> Value:
        return values[1] if node.op is ops.CHECK else evaluate(node, values)

    graph, _ = to_graph(lambda *xs: [algorithm(*xs)], args, fixed=True)
    return graph.values(args, skip_checks)[graph.outputs[0]]


@rule("cholesky")
def _cholesky(a: Value) -> Value:
    """All NaN for a matrix that is not positive definite. JAX never reads above the diagonal."""
    if not _is_small(a):
        return routines.POTRF(a)
    factor = _unchecked(factorizations.cholesky, a)
    # A pivot that is not positive spoils all those after it, so the last one tells.
    return np.where(factor[..., -1:, -1:] > 0, factor, np.nan)


@rule("triangular_solve", ignores=["conjugate_a"])
def _triangular_solve(
    a: Value, b: Value, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool
) -> Value:
    """Solve ``a @ x = b``, or ``x @ a = b`` unless ``left_side``. Only one triangle of ``a`` is read."""
    if transpose_a == left_side:  # `x @ a = b` is `a.T @ x.T = b.T`
        a, lower = T(a), not lower
    if unit_diagonal:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
    if not left_side:
        b = T(b)
    x = _solve_lower(a, b) if lower else _solve_upper(a, b)
    return x if left_side else T(x)


def _solve_lower(a: Value, b: Value) -> Value:
    """A lower triangle is an upper one with its rows and columns reversed."""
    return _solve_upper(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]


def _solve_upper(a: Value, b: Value) -> Value:
    return _unchecked(factorizations.solve_upper, a, b) if _is_small(a) else routines.TRSM(a, b)


@rule("lu")
def _lu(a: Value) -> list[Value]:
    """LAPACK's LU factors with partial pivoting, in one matrix; its pivots; and the order of the rows."""
    _refuse_empty("lu", a)
    if _is_small(a):
        return _small_lu(a)
    if a.shape[-2] != a.shape[-1]:
        raise Unsupported("loopgrad has no translation of lu for large matrices that are not square")
    packed = routines.GETRF(a)
    return [packed[..., :-2, :], *[cast(packed[..., row, :], np.dtype(np.int32)) for row in (-2, -1)]]


def _small_lu(a: Value) -> list[Value]:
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


@rule("qr", ignores=["use_magma"])
def _qr(a: Value, *, full_matrices: bool, pivoting: bool = False) -> list[Value]:
    _refuse_empty("qr", a)
    height, width = a.shape[-2:]
    if pivoting or (full_matrices and height > width):
        raise Unsupported("loopgrad only translates the reduced qr, without pivoting")
    q, r = np.split(linalg.QR(a[..., :height]), [height], -2)
    if width > height:  # the first columns alone decide Q
        r = np.concatenate([r, linalg.times(T(q), a[..., height:])], -1)
    return [q, r]


def _require_defaults(
    name: str, a: Value, subset_by_index: tuple[int, int] | None, algorithm: object
) -> None:
    _refuse_empty(name, a)
    if subset_by_index not in (None, (0, min(a.shape[-2:]))) or algorithm is not None:
        raise Unsupported(f"loopgrad has no translation of {name} with a chosen subset or algorithm")


@rule("eigh", ignores=["sort_eigenvalues"])  # on a CPU they are always sorted
def _eigh(
    a: Value, *, lower: bool, subset_by_index: tuple[int, int] | None, algorithm: object = None
) -> list[Value]:
    """The eigenvectors, and then the eigenvalues."""
    _require_defaults("eigh", a, subset_by_index, algorithm)
    packed = routines.SYEVD(a, lower=bool(lower))
    return [packed[..., 1:, :], packed[..., 0, :]]


@rule("svd")
def _svd(
    a: Value,
    *,
    full_matrices: bool,
    compute_uv: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object = None,
) -> list[Value]:
    """The singular values, and with ``compute_uv`` also ``U`` and the transpose of ``V``."""
    _require_defaults("svd", a, subset_by_index, algorithm)
    height, width = a.shape[-2:]
    if compute_uv and full_matrices and height != width:
        raise Unsupported("loopgrad only translates the reduced svd")
    # LAPACK may never return from a matrix with an infinite entry.
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
    packed = np.where(is_finite, routines.GESDD(np.where(is_finite, a, 0)), np.nan)
    u, values, v = np.split(packed, [height, height + 1], -2)
    return [values[..., 0, :], u, T(v)] if compute_uv else [values[..., 0, :]]
