"""``np.linalg``, and two functions of ``scipy.linalg``."""

import math
import operator
from collections import namedtuple
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from loopgrad.graph import linalg, ops
from loopgrad.graph.core import Value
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

SlogdetResult = namedtuple("SlogdetResult", ["sign", "logabsdet"])
QRResult = namedtuple("QRResult", ["Q", "R"])
MOST_SQUARINGS = 20  # in expm where values are not known, so that each of them is always computed


def matrix(a: Any, square: bool = True) -> Value:
    a = inexact(a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        kind = "square" if square else "rows and columns"
        raise LinAlgError(f"the last two axes of the matrix must be {kind}, but its shape is {a.shape}")
    return a


def _solved(how: Any, a: Any, b: Any) -> Value:
    a, b = promoted([matrix(a), inexact(b)])
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} do not fit")
    if b.ndim == 1:
        return _solved(how, a, b[:, None])[..., 0]
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return how(broadcast(a, stack + a.shape[-2:]), broadcast(b, stack + b.shape[-2:]))


HANDLERS[np.linalg.solve] = lambda a, b: _solved(linalg.SOLVE, a, b)
HANDLERS[np.linalg.inv] = lambda a: linalg.INV(matrix(a))
HANDLERS[np.linalg.det] = lambda a: linalg.DET(matrix(a))


@handles(np.linalg.slogdet)
def slogdet(a: Any) -> SlogdetResult:
    a = real_only(matrix(a))
    return SlogdetResult(linalg.DET_SIGN(a), linalg.LOGDET(a))


@handles(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Value:
    a = real_only(matrix(a))
    return T(linalg.CHOLESKY(np.tril(T(a)))) if upper else linalg.CHOLESKY(np.tril(a))


@handles(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    a = real_only(matrix(a, square=False))
    m, n = a.shape[-2:]
    if mode not in ("reduced", "r") and (mode != "complete" or m > n):
        raise tracing_error(f"np.linalg.qr of shape {a.shape} takes traced values in mode 'reduced' or 'r'")
    q, r = np.split(linalg.QR(a[..., :m] if n > m else a), [m], -2)
    r = np.concatenate([r, times(T(q), a[..., m:])], -1) if n > m else r
    return r.copy() if mode == "r" else QRResult(q.copy(), r.copy())


@handles(np.linalg.matrix_power)
def matrix_power(a: Value, n: int) -> Value:
    matrix(a)
    a, result = np.linalg.inv(a) if n < 0 else a, None
    for bit in f"{abs(operator.index(n)):b}".lstrip("0"):
        result = a if result is None else result @ result @ a if bit == "1" else result @ result
    return traced_like(a, identity(a), a.shape) if result is None else result.copy()


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Value:
    """``scipy.linalg.solve_triangular``, on stacks. Nothing is overwritten, and a NaN passes through."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    a = (np.tril if lower else np.triu)(matrix(a))
    if unit_diagonal:
        a = np.where(np.eye(a.shape[-1], dtype=bool), 1, a)
    if trans not in (0, "N"):
        a, lower = T(conjugate(a) if trans in (2, "C") else a), not lower
    return _solved(linalg.solve_lower if lower else linalg.SOLVE_UPPER, a, b).copy()


def expm(A: Any) -> Value:
    """``scipy.linalg.expm``, on stacks: Taylor's series of ``A / 2**s`` to degree 19, squared ``s`` times."""
    a = matrix(A)
    if not a.size:
        return a.copy()
    # Powers tell the needed scaling better than the norm does (Al-Mohy and Higham, 2009).
    plain = ops.STOP_GRADIENT(a).astype(np.promote_types(a.dtype, np.float64))
    square = times(plain, plain)
    third, fourth = (abs(times(square, x)).sum(-1).max(-1) for x in (plain, square))
    size = np.maximum(np.cbrt(third), np.sqrt(np.sqrt(fourth)))[..., None, None]
    s = np.ceil(np.log2(np.where((size > 1) & (size < np.inf), size, 1)))
    if (known := concrete(s)) is None:
        limit = f"in a step, jit and vmap, expm takes matrices with a norm of up to 2**{MOST_SQUARINGS}"
        s = ops.CHECK(s <= MOST_SQUARINGS, s, error=(ValueError, limit))
    powers = [identity(a), a * np.exp2(-s).astype(np.finfo(a.dtype).dtype)]
    for _ in range(3):
        powers.append(times(powers[-1], powers[1]))
    y = None
    for k in range(16, -1, -4):
        terms = sum(powers[i] * (1 / math.factorial(k + i)) for i in (3, 2, 1, 0))
        y = terms if y is None else terms + times(powers[4], y)
    for k in range(MOST_SQUARINGS if known is None else int(known.max())):
        y = np.where(k < s, times(y, y), y)
    return y
