"""Eigenvalues, singular values, pseudo-inverses and least squares: their primitives and their handlers.

They always run in LAPACK, which a kernel can call. A primitive has one result, so ``EIGH`` and ``SVD`` stack
theirs along the rows, with the values as one row, and the handlers split them again.

Two eigenvalues or singular values *tie* if they are equal up to rounding. Their vectors are then arbitrary
and have no derivative, so a gradient that uses those vectors is NaN.
"""

from collections import namedtuple
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from loopgrad.graph import ops
from loopgrad.graph.linalg import T, fold_into_lower, identity, nan_unless, primitive, rounding_limit, times
from loopgrad.graph.numpy_api.linalg import matrix
from loopgrad.graph.numpy_api.operands import handles, inexact, promoted, real_only
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import HANDLERS, concrete
from loopgrad.graph.types import Array

EighResult = namedtuple("EighResult", ["eigenvalues", "eigenvectors"])
SVDResult = namedtuple("SVDResult", ["U", "S", "Vh"])
_PINV_CUTOFF = 1e-15  # NumPy's default


def _noise(values: Array) -> Array:
    """How far rounding may have moved each of a row of values. NumPy finds them in float64."""
    largest = abs(values).max(-1, keepdims=True) if values.shape[-1] else values
    return 8 * values.shape[-1] * float(np.finfo(np.float64).eps) * largest


def _ties(values: Array) -> Array:
    """For a row of values ``(..., 1, n)``, which pairs of different ones tie, as ``(..., n, n)``."""
    values = ops.STOP_GRADIENT(values)
    limit = _noise(values) + rounding_limit(values.dtype) * np.maximum(abs(values), abs(T(values)))
    return (abs(values - T(values)) <= limit) & ~np.eye(values.shape[-1], dtype=bool)


def _is_negligible(values: Array) -> Array:
    """Which of a row of singular values are 0 up to rounding."""
    values = ops.STOP_GRADIENT(values)
    return values <= _noise(values)


def _over_gaps(g: Array, values: Array, ties: Array) -> Array:
    """``g[i, j] / (values[j] - values[i])``, and 0 on the diagonal. At ties it is NaN, unless ``g`` is 0.

    The derivatives of eigenvectors and singular vectors divide so by the gaps between the values.
    """
    diagonal = np.eye(values.shape[-1], dtype=bool)
    slope = np.where(ties, np.nan, 1 / np.where(diagonal | ties, 1, values - T(values)))
    return np.where(diagonal, 0, ops.scale(g, slope))


def _nan_if_used(pulled: Array, g_vectors: Array, arbitrary: Array) -> Array:
    """The matrix's cotangent ``pulled``, or all NaN if the loss uses a vector that has no derivative.

    ``arbitrary`` marks the entries of such vectors, and ``g_vectors`` is their cotangent. Any nonzero one
    counts, even if its terms cancelled in ``pulled``.
    """
    return np.where((arbitrary & (g_vectors != 0)).any((-2, -1), keepdims=True), np.nan, pulled)


def _eigh(a: Array, *, upper: bool) -> Array:
    """The eigenvalues above the eigenvectors, for the lower triangle ``a``.

    LAPACK's signs depend on the triangle that it reads, so with ``upper`` it gets the user's triangle back.
    """
    values, vectors = np.linalg.eigh(T(a), "U") if upper else np.linalg.eigh(a)
    return np.concatenate([values[..., None, :], vectors], -2)


def _arbitrary_in_eigh(i: int, y: Array, a: Array, *, upper: bool) -> Array:
    """The ``singular`` rule of ``EIGH``: which entries of its result ``y`` have no derivative.

    They are the vectors of tied eigenvalues. Row 0 of ``y`` holds the values, and the rest the vectors.
    """
    is_vector = np.arange(y.shape[-2])[:, None] > 0
    return _ties(y[..., :1, :]).any(-2, keepdims=True) & is_vector


def _vjp_eigh(i: int, g: Array, y: Array, a: Array, *, upper: bool) -> Array:
    """The derivative rule of ``EIGH``: the matrix's cotangent, from those of its values and vectors.

    For values ``w`` and vectors ``v`` it is ``v @ m @ v.T``, where ``m`` has ``g_w`` on its diagonal, and
    elsewhere ``v.T @ g_v`` divided by the gaps between the values.
    """
    w, v = np.split(y, [1], -2)
    g_w, g_v = np.split(g, [1], -2)
    middle = np.where(identity(a) != 0, g_w, _over_gaps(times(T(v), g_v), w, _ties(w)))
    pulled = fold_into_lower(times(times(v, middle), T(v)))
    return _nan_if_used(pulled, g, _arbitrary_in_eigh(i, y, a, upper=upper))


def _svd(a: Array) -> Array:
    """``U`` above the singular values above ``V``, of shape ``(..., m + 1 + n, min(m, n))``."""
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return np.concatenate([u, s[..., None, :], T(vh)], -2)


def _arbitrary_in_svd(i: int, y: Array, a: Array) -> Array:
    """The entries of the result that belong to vectors that the matrix does not determine.

    They are the vectors of tied values and, on the longer side of the matrix, those of values that are 0.
    """
    m, n = a.shape[-2:]
    s, rows = y[..., m : m + 1, :], np.arange(y.shape[-2])[:, None]
    on_longer_side = ((rows < m) & (m > n)) | ((rows > m) & (n > m))
    return (_ties(s).any(-2, keepdims=True) & (rows != m)) | (_is_negligible(s) & on_longer_side)


def _vjp_svd(i: int, g: Array, y: Array, a: Array) -> Array:
    """The derivative rule of ``SVD``: the matrix's cotangent, from those of ``u``, ``s`` and ``v``.

    It is ``u @ m @ v.T``, where ``m`` has ``g_s`` on its diagonal, and elsewhere the vectors' rotations
    divided by the gaps between the squared values. A matrix that is not square adds the part of its longer
    vectors' cotangent that lies outside their span.
    """
    m, n = a.shape[-2:]
    u, s, v = np.split(y, [m, m + 1], -2)
    g_u, g_s, g_v = np.split(g, [m, m + 1], -2)
    left, right = times(T(u), g_u), times(T(v), g_v)
    rotations = (left - T(left)) * s + T(s) * (right - T(right))
    pulled = times(u, np.where(identity(left) != 0, g_s, _over_gaps(rotations, s * s, _ties(s))))
    over_s = np.where(_is_negligible(s), np.nan, 1 / s)
    if m > n:
        pulled = pulled + ops.scale(g_u - times(u, left), over_s)
    pulled = times(pulled, T(v))
    if n > m:
        pulled = pulled + times(u, T(ops.scale(g_v - times(v, right), over_s)))
    return _nan_if_used(pulled, g, _arbitrary_in_svd(i, y, a))


def _vjp_pinv(i: int, g: Array, y: Array, a: Array, *, cutoff: float, truncates: bool) -> Array:
    """The derivative at a constant rank (Golub and Pereyra, 1973).

    Where rank is lost, the exact pseudo-inverse jumps, and the result is NaN. But if the user set a cutoff,
    the function ``truncates`` on purpose: it keeps its rank under small changes, and the formula holds.
    """
    first, second = times(times(T(g), y), T(y)), times(T(y), times(y, T(g)))
    inside = times(times(T(y), g), T(y)) + times(a, times(y, first)) + times(times(second, y), a)
    pulled = first + second - inside
    if truncates:
        return pulled
    rank = ops.STOP_GRADIENT(a * T(y)).sum((-2, -1), keepdims=True)  # the trace of the projection a @ y
    return nan_unless(rank > min(a.shape[-2:]) - 0.5, pulled)


EIGH = primitive("eigh", _eigh, lambda m, n: (1 + n, n), _vjp_eigh, singular=_arbitrary_in_eigh)
SVD = primitive("svd", _svd, lambda m, n: (m + 1 + n, min(m, n)), _vjp_svd, singular=_arbitrary_in_svd)
# An SVD whose result goes unused keeps its step from compiling, since it might be there for its error. That
# of `lstsq` often does go unused, and could raise nothing that the pseudo-inverse beside it would not.
_SVD_IN_LSTSQ = replace(SVD, name="linalg.lstsq")
PINV = primitive(
    "pinv", lambda a, *, cutoff, truncates: np.linalg.pinv(a, cutoff), lambda m, n: (n, m), _vjp_pinv
)


@handles(np.linalg.eigh)
def eigh(a: Array, UPLO: str = "L") -> EighResult:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    a = real_only(matrix(a))
    upper = UPLO.upper() == "U"
    both = EIGH(np.tril(T(a) if upper else a), upper=upper)
    return EighResult(both[..., 0, :].copy(), both[..., 1:, :].copy())


@handles(np.linalg.svd)
def svd(a: Array, full_matrices: bool = True, compute_uv: bool = True) -> SVDResult | Array:
    a = real_only(matrix(a, square=False))
    m, n = a.shape[-2:]
    if compute_uv and full_matrices and m != n:
        raise tracing_error("the extra vectors of np.linalg.svd have no derivative; pass full_matrices=False")
    u, s, v = (x.copy() for x in np.split(SVD(a), [m, m + 1], -2))
    return SVDResult(u, s[..., 0, :], T(v)) if compute_uv else s[..., 0, :]


HANDLERS[np.linalg.eigvalsh] = lambda a, UPLO="L": eigh(a, UPLO).eigenvalues
HANDLERS[np.linalg.svdvals] = lambda a: svd(a, compute_uv=False)


def _rounding_cutoff(a: Array) -> float:
    """NumPy's default for the share of the largest singular value below which others count as 0."""
    return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)


def _pseudo_inverse(a: Array, cutoff: float, truncates: bool) -> Array:
    """The pseudo-inverse without the singular values up to ``cutoff`` times the largest.

    ``truncates`` says whether the user chose the cutoff. See ``_vjp_pinv``.
    """
    if cutoff <= 100 * _rounding_cutoff(a):
        return PINV(a, cutoff=cutoff, truncates=truncates and cutoff > 0)
    # What is cut off is more than rounding. It bears on the derivative, which so must go through the SVD.
    u, s, vh = svd(a, full_matrices=False)
    kept = (s > cutoff * s[..., :1])[..., None, :]
    inverse_values = 1 / np.where(kept, s[..., None, :], 1)
    return times(np.where(kept, T(vh), 0), T(np.where(kept, u * inverse_values, 0)))


@handles(np.linalg.pinv)
def pinv(a: ArrayLike, rcond: float | None = None, *, rtol: float | None = _PINV_CUTOFF) -> Array:
    x = real_only(matrix(a, square=False))
    if rcond is not None:
        return _pseudo_inverse(x, float(rcond), truncates=True)
    if rtol is None:
        return _pseudo_inverse(x, _rounding_cutoff(x), truncates=False)
    return _pseudo_inverse(x, float(rtol), truncates=rtol is not _PINV_CUTOFF)


@handles(np.linalg.lstsq)
def lstsq(a: Array, b: Array, rcond: float | None = None) -> tuple[Array, Array, Array | np.int32, Array]:
    a, b = promoted([matrix(a, square=False), real_only(inexact(b))])
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"lstsq: shapes {a.shape} and {b.shape} do not fit")
    (m, n), dtype = a.shape, a.dtype
    a, columns = a.astype(np.float64), (b if b.ndim == 2 else b[:, None]).astype(np.float64)  # as NumPy does
    if rcond is None:
        cutoff, truncates = _rounding_cutoff(a), False
    elif 0 < rcond < 1:
        cutoff, truncates = float(rcond), True
    else:  # LAPACK takes any other value to mean machine precision
        cutoff, truncates = float(np.finfo(float).eps) / 2, False
    x, s = times(_pseudo_inverse(a, cutoff, truncates), columns), _SVD_IN_LSTSQ(a)[m]
    rank = np.sum(s > cutoff * s[:1], dtype=np.int32)
    residuals = np.sum((columns - times(a, x)) ** 2, 0)
    # NumPy gives residuals only for a tall matrix of full rank. A traced rank cannot decide a shape.
    if m <= n or concrete(rank) not in (n, None):
        residuals = residuals[:0]
    elif concrete(rank) is None:
        error = np.linalg.LinAlgError, "in a step, jit and vmap, the residuals of lstsq need a full rank"
        residuals = ops.CHECK(np.broadcast_to(rank == n, residuals.shape), residuals, error=error)
    return x.reshape(n, *b.shape[1:]).astype(dtype), residuals.astype(dtype), rank, s.astype(dtype)
