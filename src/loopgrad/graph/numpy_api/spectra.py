"""Eigenvalues, singular values and what is made of them. They run in LAPACK, never in machine code."""

from collections import namedtuple
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Value
from loopgrad.graph.linalg import T, folded, identity, primitive, times
from loopgrad.graph.numpy_api.linalg import matrix
from loopgrad.graph.numpy_api.operands import handles, inexact, promoted, real_only
from loopgrad.graph.source import tracing_error
from loopgrad.graph.tracer import HANDLERS, concrete

EighResult = namedtuple("EighResult", ["eigenvalues", "eigenvectors"])
SVDResult = namedtuple("SVDResult", ["U", "S", "Vh"])


def _over_gaps(g: Value, row: Value) -> Value:
    """``g[i, j] / (row[j] - row[i])`` off the diagonal. Ties do no harm where ``g`` is 0."""
    same = np.eye(row.shape[-1], dtype=bool)
    return np.where(same, 0, ops.scale(g, 1 / np.where(same, 1, row - T(row))))


def _eigh(a: Value) -> Value:
    values, vectors = np.linalg.eigh(a)
    return np.concatenate([values[..., None, :], vectors], -2)


def _vjp_eigh(i: int, g: Value, y: Value, a: Value) -> Value:
    (w, v), (gw, gv) = (np.split(x, [1], -2) for x in (y, g))
    middle = np.where(identity(a) != 0, gw, _over_gaps(times(T(v), gv), w))
    return folded(times(times(v, middle), T(v)))


def _svd(a: Value) -> Value:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return np.concatenate([u, s[..., None, :], T(vh)], -2)


def _vjp_svd(i: int, g: Value, y: Value, a: Value) -> Value:
    m, n = a.shape[-2:]
    (u, s, v), (gu, gs, gv) = (np.split(x, [m, m + 1], -2) for x in (y, g))
    left, right = times(T(u), gu), times(T(v), gv)
    turns = (left - T(left)) * s + T(s) * (right - T(right))
    total = times(u, np.where(identity(left) != 0, gs, _over_gaps(turns, s * s)))
    total = times(total + ops.scale(gu - times(u, left), 1 / s) if m > n else total, T(v))
    return total + times(u, T(ops.scale(gv - times(v, right), 1 / s))) if n > m else total


def _vjp_pinv(i: int, g: Value, y: Value, a: Value, *, cutoff: float) -> Value:
    """For a constant rank (Golub and Pereyra, 1973)."""
    first, second = times(times(T(g), y), T(y)), times(T(y), times(y, T(g)))
    inside = times(times(T(y), g), T(y)) + times(a, times(y, first)) + times(times(second, y), a)
    return first + second - inside


# The results of each lie one above the other, with the values as a row.
EIGH = primitive("eigh", _eigh, lambda m, n: (1 + n, n), _vjp_eigh)
SVD = primitive("svd", _svd, lambda m, n: (m + 1 + n, min(m, n)), _vjp_svd)
PINV = primitive("pinv", lambda a, *, cutoff: np.linalg.pinv(a, cutoff), lambda m, n: (n, m), _vjp_pinv)


@handles(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> EighResult:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    a = real_only(matrix(a))
    both = EIGH(np.tril(a if UPLO.upper() == "L" else T(a)))
    return EighResult(both[..., 0, :].copy(), both[..., 1:, :].copy())


@handles(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    a = real_only(matrix(a, square=False))
    m, n = a.shape[-2:]
    if compute_uv and full_matrices and m != n:
        raise tracing_error("the extra vectors of np.linalg.svd have no derivative; pass full_matrices=False")
    u, s, v = (x.copy() for x in np.split(SVD(a), [m, m + 1], -2))
    return SVDResult(u, s[..., 0, :], T(v)) if compute_uv else s[..., 0, :]


HANDLERS[np.linalg.eigvalsh] = lambda a, UPLO="L": eigh(a, UPLO).eigenvalues
HANDLERS[np.linalg.svdvals] = lambda a: svd(a, compute_uv=False)


def _rounding(a: Value) -> float:
    return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)


@handles(np.linalg.pinv)
def pinv(a: Any, rcond: float | None = None, *, rtol: float | None = 1e-15) -> Value:
    a = real_only(matrix(a, square=False))
    cutoff = float(rcond if rcond is not None else _rounding(a) if rtol is None else rtol)
    if cutoff <= 100 * _rounding(a):
        return PINV(a, cutoff=cutoff)
    u, s, vh = svd(a, full_matrices=False)  # what is cut off is more than rounding, and bears on the slope
    kept = s > cutoff * s[..., :1]
    return times(T(vh), np.where(kept, 1 / np.where(kept, s, 1), 0)[..., None] * T(u))


@handles(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Value, Value, Value, Value]:
    a, b = promoted([matrix(a, square=False), real_only(inexact(b))])
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"lstsq: shapes {a.shape} and {b.shape} do not fit")
    (m, n), dtype = a.shape, a.dtype
    a, columns = a.astype(np.float64), (b if b.ndim == 2 else b[:, None]).astype(np.float64)  # as NumPy does
    cutoff = _rounding(a) if rcond is None else rcond if 0 < rcond < 1 else np.finfo(float).eps / 2
    x, s = times(pinv(a, cutoff), columns), svd(a, compute_uv=False)
    rank = np.sum(s > cutoff * s[:1], dtype=np.int32)
    residuals = np.sum((columns - times(a, x)) ** 2, 0)
    if m <= n or concrete(rank) not in (n, None):
        residuals = residuals[:0]
    elif concrete(rank) is None:
        error = np.linalg.LinAlgError, "in a step, jit and vmap, the residuals of lstsq need a full rank"
        residuals = ops.CHECK(np.broadcast_to(rank == n, residuals.shape), residuals, error=error)
    return x.reshape(n, *b.shape[1:]).astype(dtype), residuals.astype(dtype), rank, s.astype(dtype)
