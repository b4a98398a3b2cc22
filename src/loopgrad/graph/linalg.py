"""The primitives of linear algebra, on stacks of matrices with equal leading shapes.

NumPy runs them in LAPACK. Their decompositions are LAPACK's unblocked algorithms, in whole rows and columns.
"""

from collections.abc import Callable
from functools import partial, reduce
from string import ascii_uppercase
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Op, Shape, Value
from loopgrad.runtime import threads

LARGEST = 24  # rows of a matrix that is decomposed
TINY = 8  # up to so many rows each entry is a value of its own, which can stay in a register

T = partial(np.swapaxes, axis1=-1, axis2=-2)


def times(a: Value, b: Value, guard: Shape = ()) -> Value:
    """``a @ b``, which on plain arrays would call BLAS with no regard for our threads or a fork."""
    stack = ascii_uppercase[: len(a.shape) - 2]
    return ops.EINSUM(a, b, spec=f"{stack}ij,{stack}jk->{stack}ik", guard=guard)


def identity(a: Value) -> Value:
    return np.broadcast_to(np.eye(*a.shape[-2:], dtype=a.dtype), a.shape)


def folded(a: Value) -> Value:
    """The cotangent of a lower triangle, from that of the symmetric matrix that it stands for."""
    return np.tril(a) + np.tril(T(a), -1)


def primitive(name: str, run: Any, shape: Callable[..., Shape], vjp: Any = None, parts: Any = None) -> Op:
    """``shape`` gives the result's last axes from those of the last argument. ``parts`` decomposes it."""

    def axes(out: Any, *args: Any, **params: Any) -> Any:
        stack = range(len(args[0].shape) - 2)
        return [[*stack, None, None]] * len(args), [*stack, *[None] * (len(out.shape) - len(stack))]

    def decompose(*args: Value, **params: Any) -> Value:
        fits = args[0].shape[-1] <= LARGEST and 0 not in args[-1].shape[-2:]
        return parts(*args, **params) if fits else None

    return Op(
        f"linalg.{name}",
        threads.between_forks()(run),
        lambda *args, **_: (args[0].shape[:-2] + shape(*args[-1].shape[-2:]), args[0].dtype),
        vjp,
        save_for_backward=True,
        axes=axes,
        decompose=parts and decompose,
    )


# A tiny matrix goes through the same algorithms as an array of objects, whose entries are traced.


def _apart(a: Value, whole_rows: bool = False) -> Value:
    n = a.shape[-2]
    if n > TINY:
        return a
    entries = np.empty((n, 1 if whole_rows else n), object)
    for i, j in np.ndindex(entries.shape):
        entries[i, j] = a[..., i : i + 1, :] if whole_rows else a[..., i : i + 1, j : j + 1]
    return entries


def _together(a: Value) -> Value:
    return np.concatenate(list(a[:, 0]), -2) if a.dtype == object else a


def _each(f: Callable[..., Value], *args: Value) -> Value:
    return np.frompyfunc(f, len(args), 1)(*args) if args[0].dtype == object else f(*args)


def _first(a: Value) -> Value:
    return a[..., :1, :1]


def _unless(bad: Value, x: Value, message: str) -> Value:
    return ops.CHECK(~bad, x, error=(np.linalg.LinAlgError, message))


def _nonzero(x: Value) -> Value:
    return _unless(x == 0, x, "Singular matrix")


def _pivoting(column: Value) -> tuple[Callable[[Value], tuple[Value, Value]], list[Value]]:
    """A function that parts a matrix into the row of the largest entry and the rest, and its row swaps."""
    sizes = abs(column)
    if column.dtype != object:
        at = np.argmax(sizes, -2, keepdims=True)
        moves = at == np.arange(1, column.shape[-2])[:, None]
        return lambda a: (
            ops.GATHER(a, at[..., 0], batch=a.ndim - 2),
            np.where(moves, a[..., :1, :], a[..., 1:, :]),
        ), [at != 0]
    best, swaps = sizes[0, 0], []
    for size in sizes[1:, 0]:
        swaps.append(size > best)
        best = np.where(swaps[-1], size, best)

    def parted(a: Value) -> tuple[Value, Value]:
        a = a.copy()
        for i, j in np.ndindex(a[1:].shape):
            top, own = a[0, j], a[i + 1, j]
            a[0, j], a[i + 1, j] = np.where(swaps[i], own, top), np.where(swaps[i], top, own)
        return a[:1], a[1:]

    return parted, swaps


def _eliminated(a: Value, b: Value = None) -> tuple[list[Value], list[Value], list[Value]]:
    """Gaussian elimination with partial pivoting: the rows of U from the diagonal on, those of b, and the
    swaps. What it does to ``a`` does not depend on ``b``, so that the compiler factors each matrix once."""
    a, b = _apart(a), b if b is None else _apart(b, whole_rows=True)
    upper, sides, swaps = [], [], []
    while a.shape[-1] > 1:
        parted, swapped = _pivoting(a[..., :1])
        row, a = parted(a)
        factors = a[..., :1] / _each(lambda x: np.where(x == 0, 1, x), _first(row))
        a = a[..., 1:] - factors * row[..., 1:]
        upper.append(row)
        swaps += swapped
        if b is not None:
            side, b = parted(b)
            b = b - factors * side
            sides.append(side)
    return [*upper, a], [*sides, b], swaps


def _substituted(upper: list[Value], sides: list[Value]) -> Value:
    x = None
    for row, side in zip(upper[::-1], sides[::-1]):
        if x is not None:
            side = side - (T(row[..., 1:]) * x).sum(-2, keepdims=True)
        new = side / _each(_nonzero, _first(row))
        x = new if x is None else np.concatenate([new, x], -2)
    return _together(x)


def _back_substitution(a: Value, b: Value) -> Value:
    rows, a, b = range(a.shape[-1]), _apart(a), _apart(b, whole_rows=True)
    return _substituted([a[..., i : i + 1, i:] for i in rows], [b[..., i : i + 1, :] for i in rows])


def _determinant(a: Value, of: Callable[[Value], Value] | None) -> Value:
    """The signed product of ``of(pivot)``, or without ``of`` the logarithm of its size."""
    upper, _, swaps = _eliminated(a)
    pivots = [row[0, 0] if row.dtype == object else _first(row) for row in upper]
    if of is None:
        return reduce(ops.ADD, [np.log(abs(x)) for x in pivots])[..., 0, 0]
    signs = [np.where(swap, a.dtype.type(-1), 1) for swap in swaps]
    return reduce(ops.MULTIPLY, [*signs, *map(of, pivots)])[..., 0, 0] + 0  # which is never -0


def _cholesky(a: Value) -> Value:
    n, rest, columns = a.shape[-1], _apart(a), []
    for k in range(n):
        root = _each(lambda x: np.sqrt(_unless(x <= 0, x, "Matrix is not positive definite")), _first(rest))
        columns.append(_together(root))
        if k < n - 1:
            column = rest[..., 1:, :1] / root
            rest = rest[..., 1:, 1:] - column * T(column)
            columns.append(_together(column))
    places = [
        (rows, range(k, k + 1)) for k in range(n) for rows in (range(k, k + 1), range(k + 1, n)) if rows
    ]
    return ops.PLACE(*columns, shape=a.shape, indices=tuple((None,) * (a.ndim - 2) + at for at in places))


def _householder(a: Value) -> Value:
    (m, n), q, reflections = a.shape[-2:], identity(a), []
    rows = np.arange(m)[:, None]
    for k in range(min(n, m - 1)):
        head, tail = a[..., k : k + 1, k : k + 1], np.where(rows > k, a[..., k : k + 1], 0)
        size = abs(tail).max(-2, keepdims=True)
        scale = np.maximum(size, abs(head))
        length = np.copysign(scale, head) * np.sqrt(
            (head / scale) ** 2 + ((tail / scale) ** 2).sum(-2, keepdims=True)
        )
        v = np.where(size == 0, 0, np.where(rows == k, 1, tail / (head + length)))
        reflections.append((v, v * np.where(size == 0, 0, 1 + head / length)))
        a = a - reflections[-1][1] * (v * a).sum(-2, keepdims=True)
    for v, scaled in reversed(reflections):
        q = q - scaled * (v * q).sum(-2, keepdims=True)
    return np.concatenate([q, np.triu(a[..., :n, :])], -2)


def solve_lower(a: Value, b: Value) -> Value:
    return SOLVE_UPPER(a[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]


def _masked(g: Value, pulled: Value) -> Value:
    """``pulled``, but 0 for a matrix of NaN that no cotangent ``g`` reaches."""
    return np.where((g == 0).all((-2, -1), keepdims=True) & np.isnan(pulled), 0, pulled)


def _vjp_solve(i: int, g: Value, x: Value, a: Value, b: Value, triangular: bool = False) -> Value:
    g = _masked(g, (solve_lower if triangular else SOLVE)(T(a), g))
    return g if i else -times(g, T(x), (0,))


def _vjp_det(i: int, g: Value, y: Value, a: Value) -> Value:
    n = a.shape[-1]
    if not 1 < n <= 4:
        return ops.scale(g[..., None, None], y[..., None, None] * INV(T(a)) if n > 1 else 1)
    others = np.array([np.delete(np.arange(n), i) for i in range(n)])  # a singular matrix has cofactors too
    minors = DET(np.swapaxes(np.take(np.take(a, others, -1), others, -3), -3, -2))
    return ops.scale(g[..., None, None], np.where(np.indices((n, n)).sum(0) % 2, -minors, minors))


def _vjp_cholesky(i: int, g: Value, y: Value, a: Value) -> Value:
    middle = np.tril(times(T(y), np.tril(g), (1,))) * (1 - identity(a) / 2)
    return _masked(g, folded(SOLVE_UPPER(T(y), T(SOLVE_UPPER(T(y), middle)))))


def _vjp_qr(i: int, g: Value, y: Value, a: Value) -> Value:
    (q, r), (gq, gr) = (np.split(x, [a.shape[-2]], -2) for x in (y, g))
    middle = times(r, T(np.triu(gr)), (1,)) - times(T(gq), q, (0,))
    return _masked(g, T(SOLVE_UPPER(r, T(gq + times(q, np.tril(middle) + T(np.tril(middle, -1)), (1,))))))


def _same(*shape: int) -> Shape:
    return shape


SOLVE: Op = primitive(
    "solve", np.linalg.solve, _same, _vjp_solve, lambda a, b: _substituted(*_eliminated(a, b)[:2])
)
SOLVE_UPPER: Op = primitive(
    "solve_triangular",
    np.linalg.solve,  # which finds nothing to eliminate, since there are zeros below the diagonal
    _same,
    partial(_vjp_solve, triangular=True),
    _back_substitution,
)
INV: Op = primitive(
    "inv",
    np.linalg.inv,
    _same,
    lambda i, g, y, a: -times(times(T(y), g, (1,)), T(y), (0,)),
    lambda a: SOLVE(a, identity(a)),
)
DET: Op = primitive("det", np.linalg.det, lambda m, n: (), _vjp_det, partial(_determinant, of=np.positive))
LOGDET = primitive(
    "slogdet",
    lambda a: np.linalg.slogdet(a)[1],
    lambda m, n: (),
    lambda i, g, y, a: ops.scale(g[..., None, None], INV(T(a))),
    partial(_determinant, of=None),
)
DET_SIGN = primitive(
    "slogdet", lambda a: np.linalg.slogdet(a)[0], lambda m, n: (), None, partial(_determinant, of=np.sign)
)
CHOLESKY = primitive("cholesky", np.linalg.cholesky, _same, _vjp_cholesky, _cholesky)
QR = primitive(  # Q above R, for a matrix that is not wide
    "qr", lambda a: np.concatenate(np.linalg.qr(a), -2), lambda m, n: (m + n, n), _vjp_qr, _householder
)
