"""The handlers of ``np.linalg``'s solves, determinants and factorizations, and two functions of
``scipy.linalg``.

They check and broadcast their arguments and call the primitives of ``graph.linalg``. SciPy's functions have
no hook for traced values, so ``solve_triangular`` and ``expm`` are public as ``lg.solve_triangular`` and
``lg.expm``.
"""

import math
import operator
from collections import namedtuple
from collections.abc import Callable

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike

from loopgrad.graph import linalg, ops
from loopgrad.graph.linalg import T, identity, times
from loopgrad.graph.numpy_api.operands import (
    broadcast,
    conjugate,
    handles,
    inexact,
    promoted,
    real_only,
    traced_like,
)
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import HANDLERS, concrete
from loopgrad.graph.types import Array

SlogdetResult = namedtuple("SlogdetResult", ["sign", "logabsdet"])
QRResult = namedtuple("QRResult", ["Q", "R"])
MOST_SQUARINGS = 20
"""How often ``expm`` can square its result where the matrix has no values yet. All are then computed."""


def matrix(a: ArrayLike, square: bool = True) -> Array:
    """``a`` as a stack of float or complex matrices, or NumPy's ``LinAlgError``."""
    a = inexact(a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        kind = "square" if square else "rows and columns"
        raise LinAlgError(f"the last two axes of the matrix must be {kind}, but its shape is {a.shape}")
    return a


def _solve_stacks(solve: Callable[[Array, Array], Array], a: ArrayLike, b: ArrayLike) -> Array:
    """Call the primitive ``solve`` on ``a`` and ``b`` broadcast to one stack. ``b`` may be one vector."""
    a, b = promoted([matrix(a), inexact(b)])
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} do not fit")
    if b.ndim == 1:
        return _solve_stacks(solve, a, b[:, None])[..., 0]
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return solve(broadcast(a, stack + a.shape[-2:]), broadcast(b, stack + b.shape[-2:]))


HANDLERS[np.linalg.solve] = lambda a, b: _solve_stacks(linalg.SOLVE, a, b)
HANDLERS[np.linalg.inv] = lambda a: linalg.INV(matrix(a))
HANDLERS[np.linalg.det] = lambda a: linalg.DET(matrix(a))


@handles(np.linalg.slogdet)
def slogdet(a: ArrayLike) -> SlogdetResult:
    a = real_only(matrix(a))
    return SlogdetResult(linalg.DET_SIGN(a), linalg.LOGDET(a))


@handles(np.linalg.cholesky)
def cholesky(a: ArrayLike, *, upper: bool = False) -> Array:
    a = real_only(matrix(a))
    return T(linalg.CHOLESKY(np.tril(T(a)))) if upper else linalg.CHOLESKY(np.tril(a))


@handles(np.linalg.qr)
def qr(a: ArrayLike, mode: str = "reduced") -> QRResult | Array:
    a = real_only(matrix(a, square=False))
    m, n = a.shape[-2:]
    if mode not in ("reduced", "r") and (mode != "complete" or m > n):
        raise tracing_error(f"np.linalg.qr of shape {a.shape} takes traced values in mode 'reduced' or 'r'")
    q, r = np.split(linalg.QR(a[..., :m] if n > m else a), [m], -2)
    if n > m:  # the square part of a wide matrix gives Q, which gives the rest of R
        r = np.concatenate([r, times(T(q), a[..., m:])], -1)
    return r.copy() if mode == "r" else QRResult(q.copy(), r.copy())


@handles(np.linalg.matrix_power)
def matrix_power(a: Array, n: int) -> Array:
    """By repeated squaring, over the binary digits of ``n`` from the highest."""
    matrix(a)  # for its error
    if operator.index(n) == 0:
        return traced_like(a, identity(a), a.shape)
    result = a = np.linalg.inv(a) if n < 0 else a
    for digit in f"{abs(operator.index(n)):b}"[1:]:
        result = result @ result
        if digit == "1":
            result = result @ a
    return result.copy()


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve ``a @ x = b`` for a triangular ``a``, as ``scipy.linalg.solve_triangular`` does.

    Unlike SciPy's, it takes traced values and stacks.

    Args:
        a: Matrices of shape ``(..., n, n)``. Only one triangle is read, so the other's gradient is 0.
        b: Right-hand sides of shape ``(..., n, k)``, or one vector of shape ``(n,)``.
        trans: 0 or ``"N"`` to solve with ``a``, 1 or ``"T"`` with its transpose, and 2 or ``"C"`` with its
            conjugate transpose.
        lower: Whether to read the lower triangle of ``a`` and not the upper.
        unit_diagonal: Whether to take the diagonal as all ones, without reading it.
        overwrite_b: Accepted as in SciPy. Nothing is ever overwritten.
        check_finite: Accepted as in SciPy. A NaN always passes through to the result.

    Returns:
        ``x``, shaped like ``b`` once the stacks are broadcast.

    Raises:
        numpy.linalg.LinAlgError: If ``a`` is not square, or has a 0 on its diagonal.
        ValueError: If the shapes do not fit, or ``trans`` is none of the above.

    Examples:
        >>> lg.solve_triangular([[2.0, 1.0], [0.0, 4.0]], [4.0, 8.0])
        array([1., 2.])
    """
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    a = (np.tril if lower else np.triu)(matrix(a))
    if unit_diagonal:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
    if trans not in (0, "N"):
        a, lower = T(conjugate(a) if trans in (2, "C") else a), not lower
    return _solve_stacks(linalg.solve_lower if lower else linalg.SOLVE_UPPER, a, b).copy()


def expm(A: ArrayLike) -> Array:
    """The matrix exponential, as ``scipy.linalg.expm``, for traced values and stacks too.

    It sums Taylor's series of ``A / 2**s`` to degree 19, and squares the result ``s`` times.

    Args:
        A: Real or complex matrices of shape ``(..., n, n)``.

    Returns:
        Their exponentials, of the same shape.

    Raises:
        numpy.linalg.LinAlgError: If the matrices are not square.
        ValueError: In a step, ``jit`` or ``vmap``, if a matrix has a norm past ``2**20``.

    Examples:
        >>> lg.expm([[0.0, 2.0], [0.0, 0.0]])
        array([[1., 2.],
               [0., 1.]])
    """
    a = matrix(A)
    if not a.size:
        return a.copy()
    halvings = _halvings(a)
    if (known := concrete(halvings)) is None:
        limit = f"in a step, jit and vmap, expm takes matrices with a norm of up to 2**{MOST_SQUARINGS}"
        halvings = ops.CHECK(halvings <= MOST_SQUARINGS, halvings, error=(ValueError, limit))
    y = _exponential_series(a * np.exp2(-halvings).astype(np.finfo(a.dtype).dtype))
    for k in range(MOST_SQUARINGS if known is None else int(known.max())):
        y = np.where(k < halvings, times(y, y), y)
    return y


def _halvings(a: Array) -> Array:
    """How often to halve each matrix for Taylor's series to converge quickly, with shape ``(..., 1, 1)``.

    The norms of its third and fourth powers tell that better than its own does (Al-Mohy and Higham, 2009).
    """
    plain = ops.STOP_GRADIENT(a).astype(np.promote_types(a.dtype, np.float64))
    square = times(plain, plain)
    third, fourth = (abs(times(square, x)).sum(-1).max(-1) for x in (plain, square))
    size = np.maximum(np.cbrt(third), np.sqrt(np.sqrt(fourth)))[..., None, None]
    return np.ceil(np.log2(np.where((size > 1) & (size < np.inf), size, 1)))


def _exponential_series(a: Array) -> Array:
    """Taylor's series to degree 19. Horner's rule in ``a**4``, on four terms at a time, takes 7 products."""
    powers = [identity(a), a]
    for _ in range(3):
        powers.append(times(powers[-1], a))

    def four_terms(first: int) -> Array:
        terms = [powers[i] * (1 / math.factorial(first + i)) for i in (3, 2, 1, 0)]
        return sum(terms[1:], terms[0])

    y = four_terms(16)
    for first in (12, 8, 4, 0):
        y = four_terms(first) + times(powers[4], y)
    return y
