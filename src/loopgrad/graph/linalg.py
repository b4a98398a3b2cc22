"""The primitives of linear algebra: solves, inverses, determinants and the Cholesky and QR factors.

Each takes stacks of matrices with equal leading shapes. ``numpy_api.linalg`` checks and broadcasts the user's
arguments and calls them. Eagerly they run in LAPACK. For matrices of up to ``LARGEST`` rows, the compiler and
the exports use the decompositions in ``graph.factorizations`` instead.
"""

from collections.abc import Callable
from functools import partial
from string import ascii_uppercase

import numpy as np

from loopgrad.graph import factorizations, ops
from loopgrad.graph.core import AxisLabels, Op, Shape, ShapeAndType, Shaped
from loopgrad.graph.factorizations import T, identity
from loopgrad.graph.types import Array
from loopgrad.runtime import threads

LARGEST = 24
"""The most rows of a matrix whose factorization is written out. For larger ones, LAPACK is called."""
_LARGEST_BY_COFACTORS = 4  # rows, up to which the gradient of a determinant is made of smaller determinants


def times(a: Array, b: Array, guard: Shape = ()) -> Array:
    """``a @ b`` for stacks of one shape, through the primitive ``EINSUM``.

    On plain arrays ``@`` would call BLAS directly, with no regard for our threads or for a fork. ``guard``
    lists the operands (0, 1) that are cotangents, whose zeros add 0 even where they multiply NaN or infinity.
    """
    stack = ascii_uppercase[: len(a.shape) - 2]
    return ops.EINSUM(a, b, spec=f"{stack}ij,{stack}jk->{stack}ik", guard=guard)


def fold_into_lower(a: Array) -> Array:
    """The cotangent of a lower triangle, given that of the symmetric matrix that it stands for.

    ``cholesky`` and ``eigh`` read only that triangle, so each entry below the diagonal also gets the
    cotangent of its mirror image.
    """
    return np.tril(a) + np.tril(T(a), -1)


def rounding_limit(dtype: np.dtype) -> float:
    """The relative size below which a difference has lost three quarters of its digits to rounding.

    A derivative that divides by so small a difference is mostly noise, so the rules give NaN instead.
    """
    return float(np.finfo(dtype).eps) ** 0.75


def nan_unless(ok: Array, x: Array) -> Array:
    """``x``, with NaN in place of its nonzero entries wherever ``ok`` is false. It is linear in ``x``.

    Derivative rules use it to mark a gradient that is undefined or mostly rounding noise, while a cotangent
    of 0 stays 0.
    """
    return ops.scale(x, np.where(ok, x.dtype.type(1), np.nan))


def primitive(
    name: str,
    run: Callable[..., Array],
    result_axes: Callable[[int, int], Shape],
    vjp: Callable[..., Array] | None = None,
    decompose: Callable[..., Array] | None = None,
    singular: Callable[..., Array] | None = None,
) -> Op:
    """Define an operation on stacks of matrices.

    Args:
        name: Its name after ``linalg.``.
        run: Its NumPy meaning.
        result_axes: The result's axes after those of the stack, from the last argument's rows and columns.
        vjp: As in ``Op``.
        decompose: As in ``Op``. It is used only for matrices that are neither empty nor past ``LARGEST``.
        singular: As in ``Op``.
    """

    def infer(*args: Shaped, **params: object) -> ShapeAndType:
        return args[0].shape[:-2] + result_axes(*args[-1].shape[-2:]), args[0].dtype

    def axes(out: Shaped, *args: Shaped, **params: object) -> AxisLabels:
        stack = range(len(args[0].shape) - 2)
        return [[*stack, None, None]] * len(args), [*stack, *[None] * (len(out.shape) - len(stack))]

    def decompose_if_small(*args: Array, **params: object) -> Array | None:
        fits = args[0].shape[-1] <= LARGEST and 0 not in args[-1].shape[-2:]
        return decompose(*args, **params) if decompose and fits else None

    return Op(
        f"linalg.{name}",
        threads.between_forks()(run),
        infer,
        vjp,
        save_for_backward=True,
        axes=axes,
        decompose=decompose_if_small if decompose else None,
        singular=singular,
    )


def solve_lower(a: Array, b: Array) -> Array:
    """Solve with a lower triangle, which is an upper one with its rows and columns reversed."""
    return SOLVE_UPPER(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]


def _unless_masked(g: Array, pulled: Array) -> Array:
    """An operand's cotangent ``pulled``, with 0 for its NaNs where the result's cotangent ``g`` is all 0.

    A matrix of the stack whose result the loss masks out may hold NaN, as for missing data. Solving with it
    gives NaN even for a ``g`` of 0, and that must not reach the gradient.
    """
    return np.where((g == 0).all((-2, -1), keepdims=True) & np.isnan(pulled), 0, pulled)


def _vjp_solve(i: int, g: Array, x: Array, a: Array, b: Array, triangular: bool = False) -> Array:
    """For ``x = solve(a, b)``, ``b`` gets ``solve(a.T, g)``, and ``a`` gets minus that times ``x.T``."""
    solve = solve_lower if triangular else SOLVE
    g_b = _unless_masked(g, solve(T(a), g))
    return g_b if i == 1 else -times(g_b, T(x), (0,))


def _vjp_det(i: int, g: Array, y: Array, a: Array) -> Array:
    """The slope of a determinant is the matrix of cofactors."""
    n, g = a.shape[-1], g[..., None, None]
    if n <= 1:
        return ops.scale(g, 1)
    if n > _LARGEST_BY_COFACTORS:
        return ops.scale(g, _cofactors_by_inverse(a, y))
    others = np.array([np.delete(np.arange(n), i) for i in range(n)])
    minors = DET(np.swapaxes(np.take(np.take(a, others, -1), others, -3), -3, -2))
    return ops.scale(g, np.where(np.indices((n, n)).sum(0) % 2, -minors, minors))


def _cofactors_by_inverse(a: Array, determinant: Array) -> Array:
    """``det(a) * inv(a).T``. An exactly singular matrix raises ``LinAlgError``.

    The two come from the same LU factors, so a pivot that is only rounding cancels, and the product is right
    even for a matrix that is singular but for rounding. Its own derivative is noise there, and so is NaN.
    """
    inverse = T(INV(a))
    cofactors = determinant[..., None, None] * inverse
    condition = abs(ops.STOP_GRADIENT(inverse * a)).max((-2, -1), keepdims=True)
    return ops.PATCH(np.True_, cofactors, nan_unless(condition * rounding_limit(a.dtype) < 1, cofactors))


def _vjp_cholesky(i: int, g: Array, y: Array, a: Array) -> Array:
    """For the factor ``L``: ``inv(L.T) @ phi(L.T @ g) @ inv(L)``, where phi keeps the lower triangle and
    halves the diagonal.
    """
    middle = np.tril(times(T(y), np.tril(g), (1,))) * (1 - identity(a) / 2)
    return _unless_masked(g, fold_into_lower(SOLVE_UPPER(T(y), T(SOLVE_UPPER(T(y), middle)))))


def _vjp_qr(i: int, g: Array, y: Array, a: Array) -> Array:
    """The derivative rule of ``QR``: the cotangent of ``a``, from ``g``, which is that of Q above that of R.

    It is ``(g_q + q @ m) @ inv(r.T)``, where ``m`` is ``r @ g_r.T - g_q.T @ q`` with its lower half mirrored.
    If a column depends on those before it, the factors have no derivative, and the result is NaN.
    """
    q, r = np.split(y, [a.shape[-2]], -2)
    g_q, g_r = np.split(g, [a.shape[-2]], -2)
    middle = times(r, T(np.triu(g_r)), (1,)) - times(T(g_q), q, (0,))
    mirrored = np.tril(middle) + T(np.tril(middle, -1))
    pulled = T(SOLVE_UPPER(r, T(g_q + times(q, mirrored, (1,)))))
    if pulled.size:
        sizes = abs(ops.STOP_GRADIENT(r))
        is_lost = np.diagonal(sizes, 0, -2, -1) <= rounding_limit(r.dtype) * sizes.max(-2)
        pulled = nan_unless(~is_lost.any(-1)[..., None, None], pulled)
    return _unless_masked(g, pulled)


def _same_shape(*shape: int) -> Shape:
    """The ``result_axes`` of a primitive whose result has the rows and columns of its last argument."""
    return shape


SOLVE: Op = primitive("solve", np.linalg.solve, _same_shape, _vjp_solve, factorizations.solve)
SOLVE_UPPER: Op = primitive(
    "solve_triangular",
    np.linalg.solve,  # which finds nothing to eliminate, since there are zeros below the diagonal
    _same_shape,
    partial(_vjp_solve, triangular=True),
    factorizations.solve_upper,
)
INV: Op = primitive(
    "inv",
    np.linalg.inv,
    _same_shape,
    lambda i, g, y, a: -times(times(T(y), g, (1,)), T(y), (0,)),
    lambda a: SOLVE(a, identity(a)),
)
DET: Op = primitive("det", np.linalg.det, lambda m, n: (), _vjp_det, factorizations.determinant)
LOGDET = primitive(
    "slogdet",
    lambda a: np.linalg.slogdet(a)[1],
    lambda m, n: (),
    lambda i, g, y, a: ops.scale(g[..., None, None], INV(T(a))),
    factorizations.log_determinant,
)
DET_SIGN = primitive(
    "slogdet", lambda a: np.linalg.slogdet(a)[0], lambda m, n: (), None, factorizations.determinant_sign
)
CHOLESKY = primitive("cholesky", np.linalg.cholesky, _same_shape, _vjp_cholesky, factorizations.cholesky)
QR = primitive(  # Q above R, for a matrix that is not wide
    "qr", lambda a: np.concatenate(np.linalg.qr(a), -2), lambda m, n: (m + n, n), _vjp_qr, factorizations.qr
)
