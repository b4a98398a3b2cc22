"""LAPACK's unblocked algorithms, written in traced operations so that small factorizations compile.

They are the decompositions of the primitives in ``graph.linalg``, and work on stacks, in whole rows and
columns. They are never differentiated.

A matrix of up to ``TINY`` rows is first *unpacked*: it becomes a NumPy array of dtype ``object`` whose
entries are traced arrays of shape ``(..., 1, 1)``. The same code then runs on that array. The graph that
results has a value for each entry, which compiled code keeps in a register.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.types import Array

TINY = 8
"""The most rows of a matrix that is unpacked."""

T = partial(np.swapaxes, axis1=-1, axis2=-2)
"""The transpose of each matrix in a stack."""


def identity(a: Array) -> Array:
    """Identity matrices with the shape and dtype of the stack ``a``."""
    return np.broadcast_to(np.eye(*a.shape[-2:], dtype=a.dtype), a.shape)


def _unpacked(a: Array, whole_rows: bool = False) -> Array:
    """A tiny matrix as an object array of its entries, or as a column of its rows. Others stay as they
    are."""
    n = a.shape[-2]
    if n > TINY:
        return a
    entries = np.empty((n, 1 if whole_rows else n), object)
    for i, j in np.ndindex(entries.shape):
        entries[i, j] = a[..., i : i + 1, :] if whole_rows else a[..., i : i + 1, j : j + 1]
    return entries


def _packed(column: Array) -> Array:
    """One traced array again, if ``column`` is unpacked."""
    return np.concatenate(list(column[:, 0]), -2) if column.dtype == object else column


def _entrywise(f: Callable[[Array], Array], a: Array) -> Array:
    """Apply an elementwise function to a matrix that may be unpacked."""
    return np.frompyfunc(f, 1, 1)(a) if a.dtype == object else f(a)


def _top_left(a: Array) -> Array:
    return a[..., :1, :1]


def _raise_if(bad: Array, x: Array, message: str) -> Array:
    """``x``, or NumPy's ``LinAlgError`` when the program runs, if any of ``bad`` is true."""
    return ops.CHECK(~bad, x, error=(np.linalg.LinAlgError, message))


def _checked_pivot(x: Array) -> Array:
    return _raise_if(x == 0, x, "Singular matrix")


def _checked_root(x: Array) -> Array:
    return np.sqrt(_raise_if(x <= 0, x, "Matrix is not positive definite"))


class _Pivoting(NamedTuple):
    """The choice of a pivot row, which has the largest entry of a column."""

    split: Callable[[Array], tuple[Array, Array]]
    """Splits a matrix with those rows into the pivot row and the others."""
    swaps: list[Array]
    """Booleans, of which each true one stands for an exchange of two rows."""


def _choose_pivot(column: Array) -> _Pivoting:
    """Find the pivot row by ``argmax``. The first row takes its place among the others."""
    pivot = np.argmax(abs(column), -2, keepdims=True)
    is_pivot = pivot == np.arange(1, column.shape[-2])[:, None]

    def split(a: Array) -> tuple[Array, Array]:
        row = ops.GATHER(a, pivot[..., 0], batch=a.ndim - 2)
        return row, np.where(is_pivot, a[..., :1, :], a[..., 1:, :])

    return _Pivoting(split, [pivot != 0])


def _choose_unpacked_pivot(column: Array) -> _Pivoting:
    """Find the pivot row without indexing: each row changes places with the first if its entry is larger."""
    sizes = abs(column)
    largest, swaps = sizes[0, 0], []
    for size in sizes[1:, 0]:
        swaps.append(size > largest)
        largest = np.where(swaps[-1], size, largest)

    def split(a: Array) -> tuple[Array, Array]:
        a = a.copy()
        for i, j in np.ndindex(a[1:].shape):
            top, own = a[0, j], a[i + 1, j]
            a[0, j], a[i + 1, j] = np.where(swaps[i], own, top), np.where(swaps[i], top, own)
        return a[:1], a[1:]

    return _Pivoting(split, swaps)


class _Elimination(NamedTuple):
    """The triangular system that Gaussian elimination leaves."""

    upper: list[Array]
    """The rows of U, each from the diagonal on."""
    sides: list[Array]
    """The rows of the right-hand side, if there is one."""
    swaps: list[Array]
    """As in ``_Pivoting``."""


def _eliminate(a: Array, b: Array | None = None) -> _Elimination:
    """Gaussian elimination with partial pivoting, of ``a`` and the right-hand side ``b``.

    What it does to ``a`` does not depend on ``b``. The compiler merges equal nodes, so a matrix that several
    solves and determinants use is factored once.
    """
    a, b = _unpacked(a), None if b is None else _unpacked(b, whole_rows=True)
    choose_pivot = _choose_unpacked_pivot if a.dtype == object else _choose_pivot
    done = _Elimination([], [], [])
    while a.shape[-1] > 1:
        pivoting = choose_pivot(a[..., :1])
        row, a = pivoting.split(a)
        # A pivot of 0 is no error yet, since a singular matrix has a determinant.
        factors = a[..., :1] / _entrywise(lambda x: np.where(x == 0, 1, x), _top_left(row))
        a = a[..., 1:] - factors * row[..., 1:]
        done.upper.append(row)
        done.swaps.extend(pivoting.swaps)
        if b is not None:
            side, b = pivoting.split(b)
            b = b - factors * side
            done.sides.append(side)
    done.upper.append(a)
    if b is not None:
        done.sides.append(b)
    return done


def _substitute_back(upper: list[Array], sides: list[Array]) -> Array:
    """Solve a triangular system, given as in ``_Elimination``, from its last row upwards."""
    x = sides[-1] / _entrywise(_checked_pivot, _top_left(upper[-1]))
    for row, side in zip(upper[-2::-1], sides[-2::-1]):
        side = side - (T(row[..., 1:]) * x).sum(-2, keepdims=True)
        x = np.concatenate([side / _entrywise(_checked_pivot, _top_left(row)), x], -2)
    return _packed(x)


def solve(a: Array, b: Array) -> Array:
    """Solve ``a @ x = b``, for ``a`` of shape ``(..., n, n)`` and ``b`` of shape ``(..., n, k)``."""
    system = _eliminate(a, b)
    return _substitute_back(system.upper, system.sides)


def solve_upper(a: Array, b: Array) -> Array:
    """Solve ``a @ x = b`` for an upper triangular ``a``, by back substitution alone."""
    rows, a, b = range(a.shape[-1]), _unpacked(a), _unpacked(b, whole_rows=True)
    return _substitute_back([a[..., i : i + 1, i:] for i in rows], [b[..., i : i + 1, :] for i in rows])


def _pivots(system: _Elimination) -> list[Array]:
    """The diagonal of U, as traced arrays of shape ``(..., 1, 1)``."""
    return [row[0, 0] if row.dtype == object else _top_left(row) for row in system.upper]


def _signed_product(a: Array, of: Callable[[Array], Array]) -> Array:
    """The product of ``of(pivot)`` over the pivots of ``a``, negated for each exchange of rows.

    With the identity for ``of`` that is the determinant, and with ``np.sign`` it is the determinant's sign.
    """
    system = _eliminate(a)
    signs = [np.where(swap, a.dtype.type(-1), 1) for swap in system.swaps]
    product = reduce(ops.MULTIPLY, [*signs, *map(of, _pivots(system))])
    return product[..., 0, 0] + 0  # adding 0 turns -0.0 into 0.0


def determinant(a: Array) -> Array:
    return _signed_product(a, np.positive)


def determinant_sign(a: Array) -> Array:
    return _signed_product(a, np.sign)


def log_determinant(a: Array) -> Array:
    """``log(abs(det(a)))``, as a sum of logarithms, which cannot overflow."""
    return reduce(ops.ADD, [np.log(abs(x)) for x in _pivots(_eliminate(a))])[..., 0, 0]


def cholesky(a: Array) -> Array:
    """The lower Cholesky factor. Each column's outer product is subtracted from the rest of the matrix."""
    n, rest = a.shape[-1], _unpacked(a)
    stack = (None,) * (a.ndim - 2)
    pieces, indices = [], []
    for k in range(n):
        root = _entrywise(_checked_root, _top_left(rest))
        pieces.append(_packed(root))
        indices.append((*stack, range(k, k + 1), range(k, k + 1)))
        if k < n - 1:
            column = rest[..., 1:, :1] / root
            rest = rest[..., 1:, 1:] - column * T(column)
            pieces.append(_packed(column))
            indices.append((*stack, range(k + 1, n), range(k, k + 1)))
    return ops.PLACE(*pieces, shape=a.shape, indices=tuple(indices))


class _Reflection(NamedTuple):
    """Householder's reflection ``x - tau * v * (v @ x)``, with ``v`` a column."""

    v: Array
    tau_v: Array

    def apply(self, a: Array) -> Array:
        return a - self.tau_v * (self.v * a).sum(-2, keepdims=True)


def _reflection(a: Array, k: int) -> _Reflection:
    """The reflection that zeroes column ``k`` below the diagonal, with LAPACK's choice of sign."""
    rows = np.arange(a.shape[-2])[:, None]
    head, tail = a[..., k : k + 1, k : k + 1], np.where(rows > k, a[..., k : k + 1], 0)
    largest = abs(tail).max(-2, keepdims=True)
    scale = np.maximum(largest, abs(head))  # keeps the squares in range
    squares = (head / scale) ** 2 + ((tail / scale) ** 2).sum(-2, keepdims=True)
    length = np.copysign(scale, head) * np.sqrt(squares)
    v = np.where(largest == 0, 0, np.where(rows == k, 1, tail / (head + length)))
    return _Reflection(v, v * np.where(largest == 0, 0, 1 + head / length))


def qr(a: Array) -> Array:
    """Q above R, of shape ``(..., m + n, n)``, for ``a`` of shape ``(..., m, n)`` with ``m >= n``."""
    (m, n), q = a.shape[-2:], identity(a)
    reflections = []
    for k in range(min(n, m - 1)):
        reflections.append(_reflection(a, k))
        a = reflections[-1].apply(a)
    for reflection in reversed(reflections):
        q = reflection.apply(q)
    return np.concatenate([q, np.triu(a[..., :n, :])], -2)
