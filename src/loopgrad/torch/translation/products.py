"""The rules of matrix products and of linear algebra.

Before a product PyTorch merges all leading axes into one, and afterwards it splits them again. These rules
look through that merge, since a scan can only find a batch axis that stays an axis of its own.

A factorization that fails raises an error when the graph runs, so its ``info`` is always 0.
"""

import math
from itertools import accumulate
from operator import mul
from string import ascii_lowercase
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Shaped, Value
from loopgrad.graph.factorizations import T
from loopgrad.graph.numpy_api.linalg import expm, solve_triangular
from loopgrad.graph.numpy_api.operands import broadcast
from loopgrad.torch.recording.events import NotCompiled
from loopgrad.torch.translation.pointwise import times
from loopgrad.torch.translation.rules import Number, argument_of, checked, reshape, rule, with_gradient_of


def _unmerged(x: Value, kept: int) -> Value:
    """``x`` as it was before several axes were merged into the one before its last ``kept``."""
    source = argument_of(x, ops.RESHAPE)
    if source is None:
        return x
    long_axes = [n for n in source.shape if n != 1]
    merged = math.prod(x.shape[:-kept])
    count = sum(size <= merged for size in accumulate(long_axes, mul))
    is_merge = count > 1 and math.prod(long_axes[:count]) == merged
    return reshape(source, (*long_axes[:count], *x.shape[-kept:])) if is_merge else x


def linear(x: Value, weight: Value) -> Value:
    """``x @ weight.T`` as one operation. With a transpose, the weight's gradient would need another."""
    rows = ascii_lowercase[: x.ndim - 1]
    return ops.EINSUM(x, weight, spec=f"{rows}y,zy->{rows}z")


def _product(a: Value, b: Value) -> Value:
    """``a @ b`` for a matrix or vector ``b``, with the rows of ``a`` on as many axes as they came from."""
    weight = argument_of(b, ops.TRANSPOSE)
    return np.matmul(_unmerged(a, 1), b) if weight is None else linear(_unmerged(a, 1), weight)


@rule("mm", "mv", "dot", "vdot")
def _matmul(out: Shaped, a: Value, b: Value) -> Value:
    return reshape(_product(a, b), out.shape)


def _plus_bias(out: Shaped, product: Value, bias: Value, beta: Number, alpha: Number) -> Value:
    product = times(product, alpha)
    if beta == 0:  # even a NaN in the bias is ignored
        return reshape(product, out.shape)
    if len(bias.shape) == 1 and len(out.shape) > 1 and product.shape[-1] == out.shape[-1]:
        return reshape(product + times(bias, beta), out.shape)
    return reshape(product, out.shape) + times(bias, beta)


@rule("addmm", "addmv")
def _add_matmul(
    out: Shaped, bias: Value, a: Value, b: Value, *, beta: Number = 1, alpha: Number = 1
) -> Value:
    return _plus_bias(out, _product(a, b), bias, beta, alpha)


def _shared_matrix(x: Value) -> Value | None:
    """The one matrix of a stack, if the stack only repeats it."""
    source = argument_of(x, ops.RESHAPE)
    repeated = x if source is None or source.shape[-2:] != x.shape[-2:] else source
    matrix = x if x.shape[0] == 1 else argument_of(repeated, ops.BROADCAST)
    if matrix is None or matrix.shape[-2:] != x.shape[-2:] or math.prod(matrix.shape[:-2]) != 1:
        return None
    return reshape(matrix, x.shape[-2:])


@rule("bmm")
def _batched_matmul(out: Shaped, a: Value, b: Value) -> Value:
    left, right = _shared_matrix(a), _shared_matrix(b)
    if left is not None and right is not None:
        product = _product(left, right)
        return broadcast(reshape(product, (1, *out.shape[1:])), out.shape)
    if left is not None or right is not None:
        a, b = _unmerged(a, 2) if left is None else left, _unmerged(b, 2) if right is None else right
    elif (stacks := (_unmerged(a, 2), _unmerged(b, 2)))[0].shape[:-2] == stacks[1].shape[:-2]:
        a, b = stacks
    return reshape(np.matmul(a, b), out.shape)


@rule("baddbmm")
def _add_batched(
    out: Shaped, bias: Value, a: Value, b: Value, *, beta: Number = 1, alpha: Number = 1
) -> Value:
    return _plus_bias(out, _batched_matmul(out, a, b), bias, beta, alpha)


@rule("_trilinear")
def _trilinear(out: Shaped, a: Value, b: Value, c: Value, *dims: Any) -> Value:
    """``nn.Bilinear``. ``dims`` list the axes that each of the three lacks, then those that are summed."""
    letters = ascii_lowercase[: a.ndim + len(dims[0])]
    *operands, result = ("".join(x for i, x in enumerate(letters) if i not in part) for part in dims[:4])
    return np.einsum(f"{','.join(operands)}->{result}", a, b, c)


@rule("linalg_cross")
def _cross(out: Shaped, a: Value, b: Value, *, dim: int = -1) -> Value:
    return np.cross(a, b, axis=dim)


# Linear algebra


def _as_symmetric(a: Value) -> Value:
    """A matrix of which one triangle is read. PyTorch shares the gradient of that with the other."""
    return with_gradient_of(a, (a + T(a)) * 0.5)


def _no_errors(a: Value) -> Value:
    return np.zeros(a.shape[:-2], np.int32)[()]


@rule("_linalg_check_errors")
def _check_errors(out: None, info: Value, api_name: str, *, is_matrix: bool) -> None:
    return None


@rule("_linalg_solve_ex")
def _solve(out: Shaped, a: Value, b: Value, *, left: bool = True, check_errors: bool = False) -> list[Value]:
    if b.ndim == 1 or b.shape == a.shape[:-1]:  # vectors
        x = np.linalg.solve(a, reshape(b, (*b.shape, 1)))
    else:
        x = np.linalg.solve(a, b) if left else T(np.linalg.solve(T(a), T(b)))
    return [reshape(x, out.shape), None, None, _no_errors(a)]


@rule("linalg_inv_ex")
def _inverse(out: Shaped, a: Value, *, check_errors: bool = False) -> list[Value]:
    return [np.linalg.inv(a), _no_errors(a)]


@rule("linalg_cholesky_ex")
def _cholesky(out: Shaped, a: Value, *, upper: bool = False, check_errors: bool = False) -> list[Value]:
    return [np.linalg.cholesky(_as_symmetric(a), upper=upper), _no_errors(a)]


@rule("linalg_solve_triangular")
def _solve_triangular(
    out: Shaped, a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    if left:
        return solve_triangular(a, b, lower=not upper, unit_diagonal=unitriangular)
    return T(solve_triangular(a, T(b), "T", not upper, unitriangular))


@rule("cholesky_solve")
def _cholesky_solve(out: Shaped, b: Value, factor: Value, upper: bool = False) -> Value:
    """PyTorch reads one triangle, but differentiates ``solve(factor @ factor.T, b)``, which reads both."""
    lower = T(factor) if upper else factor
    lower = checked(lower == np.tril(lower), lower, "a Cholesky factor must be triangular")
    return np.linalg.solve(lower @ T(lower), b)


@rule("linalg_matrix_exp")
def _matrix_exponential(out: Shaped, a: Value) -> Value:
    return expm(a)


@rule("_linalg_det")
def _determinant(out: Shaped, a: Value) -> list[Value]:
    return [np.linalg.det(a), None, None]


@rule("_linalg_slogdet")
def _log_determinant(out: Shaped, a: Value) -> list[Value]:
    return [*np.linalg.slogdet(a), None, None]


# Eigenvectors and singular vectors are left out, since their signs may differ from PyTorch's.


@rule("_linalg_eigh")
def _eigenvalues(out: Shaped, a: Value, triangle: str = "L", with_vectors: bool = True) -> list[Value]:
    return [np.linalg.eigvalsh(_as_symmetric(a), "U" if triangle in "Uu" else "L"), None]


@rule("_linalg_svd")
def _singular_values(
    out: Shaped, a: Value, full_matrices: bool = False, with_vectors: bool = True, *, driver: None = None
) -> list[Value]:
    return [None, np.linalg.svd(a, compute_uv=False), None]


@rule("linalg_qr")
def _qr(out: Shaped, a: Value, mode: str = "reduced") -> list[Value]:
    if mode == "complete" and a.shape[-2] > a.shape[-1]:
        raise NotCompiled("loopgrad has no translation of a complete QR factorization")
    return list(np.linalg.qr(a))
