"""Lowers a step's solves and factorizations to calls of LAPACK, where they are too large to unroll.

SciPy exports the addresses of LAPACK's routines for Cython. Without SciPy, ``lower_step.py`` calls NumPy
back instead. LAPACK overwrites its arguments and wants them column by column, so each is first copied so.
A matrix is factored once for all the solves and determinants of a step that use it::

    x = solve(a, b)                     lu = copy(a);  getrf(lu, pivots, info)
    d = slogdet(a)          ->          x = copy(b);  getrs(lu, pivots, x);  check(info == 0)
                                        d = sum(log(abs(diagonal(lu))))
"""

import ctypes
import importlib
import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from loopgrad.compiler.codegen.ir import F64, I32
from loopgrad.compiler.lowering.calls import CallLowering, Written
from loopgrad.compiler.lowering.common import Terms, new_array
from loopgrad.compiler.lowering.instructions import Convention, Parameter, View, literal
from loopgrad.graph import linalg, ops, routines
from loopgrad.graph.core import Node, Op
from loopgrad.graph.numpy_api import spectra
from loopgrad.runtime import threads

BLOCK = 64  # columns of work memory for a blocked routine, which is as many as LAPACK ever takes
FLOPS_PER_CYCLE = 8
CALL_CYCLES = 500
MOST_ENTRIES = 1 << 27  # of a matrix, so that no size of work memory overflows LAPACK's 32-bit integers
SINGULAR = LinAlgError, "Singular matrix"

_SIGNATURE = re.compile(rb"void \(((char|int|\w+_[sd]) \*(, )?)+\)")
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_ROUTINES = {
    "cython_lapack": ["getrf", "getrs", "getri", "laswp", "potrf", "geqrf", "orgqr", "syevd", "gesdd"],
    "cython_blas": ["trsm"],
}


@cache
def addresses() -> dict[str, int]:
    """The address of each routine, such as ``dgetrf``. Empty without SciPy, or if its integers differ."""
    found = {}
    for module, names in _ROUTINES.items():
        try:
            capsules = importlib.import_module(f"scipy.linalg.{module}").__pyx_capi__
        except ImportError:
            return {}
        for name in [prefix + name for name in names for prefix in "sd"]:
            signature = _capsule_name(capsules[name])
            if not _SIGNATURE.fullmatch(signature):
                return {}
            found[name] = _capsule_pointer(capsules[name], signature)
    threads.find_blas_again()  # SciPy may have brought a BLAS of its own
    return found


def has_routine(node: Node) -> bool:
    """Whether LAPACK is there, and can compute this node."""
    if node.op not in _METHODS or not addresses():
        return False
    return all(x.shape[-2] * x.shape[-1] <= MOST_ENTRIES for x in node.args)


class _Attempt(NamedTuple):
    """What a routine that can fail gives for a stack of matrices."""

    result: View
    info: View
    """0 for each matrix on which it succeeded."""


class _LU(NamedTuple):
    """What ``getrf`` gives for a stack of matrices."""

    factors: View
    pivots: View
    """The row, counted from 1, with which each row was exchanged."""
    info: View
    """0 unless the matrix is singular."""


def _transposed(stack: View) -> View:
    return stack.transposed((0, 2, 1))


def _rows(stack: View, start: int, stop: int) -> View:
    return stack.sliced((None, range(start, stop), None))


class Lapack:
    """Adds calls of LAPACK to the lowering of one step. All views here are stacks (count, rows, columns)."""

    def __init__(self, lowering: CallLowering) -> None:
        self.lowering = lowering
        self._factored: dict[View, _LU] = {}

    def lower(self, node: Node) -> View:
        """Lower a node that ``has_routine``."""
        stacks = [self.lowering.as_stack(self.lowering.views[arg], 2) for arg in node.args]
        result = _METHODS[node.op](self, *stacks, **node.params)
        if result.base.dtype != node.dtype:
            result = self._cast(result, node.dtype)
        return self.lowering.reshape(result, node.shape)

    def _call(self, routine: str, flops: float, *parameters: Parameter | View | Written) -> None:
        """Call the version of a routine for the dtype of the first array that it writes."""
        dtype = next(x.view.base.dtype for x in parameters if isinstance(x, Written))
        name = ("d" if dtype == F64 else "s") + routine
        cycles = CALL_CYCLES + flops / FLOPS_PER_CYCLE
        self.lowering.call(name, lambda: addresses()[name], Convention.FORTRAN, parameters, cycles)

    def _cast(self, x: View, dtype: np.dtype) -> View:
        return (
            x if x.base.dtype == dtype else self.lowering.compute(ops.CAST, [x], x.shape, dtype, dtype=dtype)
        )

    def _by_columns(self, stack: View) -> View:
        """Copy matrices into new memory, column by column, for LAPACK to overwrite."""
        count, m, n = stack.shape
        copy = new_array((count, n, m), stack.base.dtype)
        self.lowering.write(copy, _transposed(stack))
        return _transposed(copy)

    def _triangle(self, stack: View, lower: bool) -> View:
        """Keep one triangle of square matrices, with zeros in place of the other."""
        places = self.lowering.table(np.arange(stack.shape[1], dtype=I32))
        rows, columns = replace(places, shape=(*places.shape, 1), strides=(1, 0)), places
        pair = [columns, rows] if lower else [rows, columns]
        is_kept = self.lowering.compute(ops.LESS_EQUAL, pair, stack.shape, ops.BOOL)
        zero = literal(stack.base.dtype.type(0))
        return self.lowering.compute(ops.WHERE, [is_kept, stack, zero], stack.shape, stack.base.dtype)

    def _above_each_other(self, *parts: View) -> View:
        """Join stacks along their rows, as the primitives with several results do."""
        count, _, columns = parts[0].shape
        joined = new_array((count, sum(part.shape[1] for part in parts), columns), parts[0].base.dtype)
        start = 0
        for part in parts:
            self.lowering.write(_rows(joined, start, start + part.shape[1]), part)
            start += part.shape[1]
        return joined

    def _sum_rows(self, x: View) -> View:
        """Sum (count, n) entries to (count, 1)."""
        total = new_array((x.shape[0], 1), x.base.dtype)
        return self.lowering.reduce_into(total, Terms(total, [x], {}), ops.ADD)

    def _apply(self, op: Op, *args: View | float, dtype: np.dtype | None = None) -> View:
        """An elementwise operation. Numbers, and by default the result, take the last view's dtype."""
        like = [x for x in args if isinstance(x, View)][-1]
        views = [x if isinstance(x, View) else literal(like.base.dtype.type(x)) for x in args]
        return self.lowering.compute(op, views, like.shape, dtype or like.base.dtype)

    def _or_error(self, attempt: _Attempt, message: str) -> View:
        """The result, any use of which raises ``LinAlgError`` if the routine failed, as in NumPy."""
        self.lowering.require_zero(attempt.info, attempt.result, (LinAlgError, message))
        return attempt.result

    def _or_nan(self, attempt: _Attempt) -> View:
        """The result, with NaN in all of each matrix on which the routine failed."""
        info = View.of(attempt.info.base, (*attempt.info.shape, 1, 1))
        succeeded = self._apply(ops.EQUAL, info, 0, dtype=ops.BOOL)
        return self._apply(ops.WHERE, succeeded, attempt.result, np.nan)

    # What comes from the LU factors

    def _lu(self, a: View) -> _LU:
        """Add the LU factorization of ``a``, unless an earlier solve or determinant of the step has it."""
        if a not in self._factored:
            count, n, _ = a.shape
            lu = _LU(self._by_columns(a), new_array((count, n), I32), new_array((count,), I32))
            self._call("getrf", n**3, n, n, Written(lu.factors), n, Written(lu.pivots), Written(lu.info))
            self._factored[a] = lu
        return self._factored[a]

    def getrf(self, a: View) -> View:
        """Lower ``routines.GETRF``. The order of the rows is what their exchanges make of 0, 1, 2, ..."""
        (count, n, _), lu, dtype = a.shape, self._lu(a), a.base.dtype
        order = new_array((count, 1, n), dtype)
        self.lowering.write(order, self.lowering.table(np.arange(n, dtype=dtype)).broadcast(order.shape))
        self._call("laswp", n, 1, Written(order), n, 1, n, lu.pivots, 1)
        pivots = self._apply(ops.SUBTRACT, self._cast(View.of(lu.pivots.base, order.shape), dtype), 1)
        return self._above_each_other(lu.factors, pivots, order)

    def solve(self, a: View, b: View) -> View:
        (_, n, k), lu, x = b.shape, self._lu(a), self._by_columns(b)
        info = self.lowering.work(1, I32)
        self._call("getrs", 2 * n * n * k, "N", n, k, lu.factors, n, lu.pivots, Written(x), n, info)
        self.lowering.require_zero(lu.info, x, SINGULAR)
        return x

    def inverse(self, a: View) -> View:
        n, lu = a.shape[1], self._lu(a)
        inverse = self._by_columns(lu.factors)
        work, info = self.lowering.work(BLOCK * n, a.base.dtype), self.lowering.work(1, I32)
        self._call("getri", 2 * n**3, n, Written(inverse), n, lu.pivots, work, BLOCK * n, info)
        self.lowering.require_zero(lu.info, inverse, SINGULAR)
        return inverse

    def _diagonal(self, stack: View) -> View:
        between, down, across = stack.strides
        return replace(stack, shape=stack.shape[:2], strides=(between, down + across))

    def log_determinant(self, a: View) -> View:
        pivots = self._cast(self._diagonal(self._lu(a).factors), F64)
        return self._sum_rows(self._apply(ops.LOG, self._apply(ops.ABS, pivots)))

    def determinant_sign(self, a: View) -> View:
        """Lower the sign of ``det(a)``, from the LU factors.

        It is -1 for an odd number of negative pivots and exchanges of rows, and 0 if ``a`` is singular.
        """
        (count, n, _), lu = a.shape, self._lu(a)
        own_rows = self.lowering.table(np.arange(1, n + 1, dtype=I32))
        is_exchanged = self._apply(ops.NOT_EQUAL, own_rows, lu.pivots, dtype=ops.BOOL)
        is_negative = self._apply(ops.LESS, self._diagonal(lu.factors), 0, dtype=ops.BOOL)
        flips = self._sum_rows(self._cast(self._apply(ops.XOR, is_exchanged, is_negative), I32))
        sign = self._apply(ops.SUBTRACT, 1, self._apply(ops.MULTIPLY, 2, self._apply(ops.AND, flips, 1)))
        is_regular = self._apply(ops.EQUAL, View.of(lu.info.base, (count, 1)), 0, dtype=ops.BOOL)
        return self._cast(self._apply(ops.WHERE, is_regular, sign, 0), F64)

    def determinant(self, a: View) -> View:
        """Lower ``det(a)`` as ``sign * exp(log(abs(det)))``, so that no partial product overflows."""
        return self._apply(
            ops.MULTIPLY, self.determinant_sign(a), self._apply(ops.EXP, self.log_determinant(a))
        )

    # Triangles

    def solve_upper(self, a: View, b: View) -> View:
        """As ``trsm``, with a check, since that does not notice a 0 on the diagonal."""
        x = self.trsm(a, b)
        is_zero = self._apply(ops.EQUAL, self._diagonal(a), 0, dtype=ops.BOOL)
        self.lowering.require_zero(self._cast(is_zero, I32), x, SINGULAR)
        return x

    def trsm(self, a: View, b: View) -> View:
        """Lower the solve of ``a @ x = b`` for an upper triangular ``a``, as a call of BLAS's ``trsm``.

        That takes either triangle, transposed or not, so ``a`` seldom needs a copy.
        """
        _, n, k = b.shape
        is_reversed = a.strides[1] < 0 and a.strides[2] < 0  # as `linalg.solve_lower` leaves a lower triangle
        backwards = range(n - 1, -1, -1) if is_reversed else None
        a, b = a.sliced((None, backwards, backwards)), b.sliced((None, backwards, None))
        if sorted(a.strides[1:]) != [1, n]:
            a = self._by_columns(a)
        by_rows = a.strides[1] != 1  # LAPACK then sees the transpose, which is the other triangle
        triangle, transpose = "U" if is_reversed == by_rows else "L", "T" if by_rows else "N"
        x, one = self._by_columns(b), a.base.dtype.type(1)
        self._call("trsm", n * n * k, "L", triangle, transpose, "N", n, k, one, a, n, Written(x), n)
        return x.sliced((None, backwards, None))

    def cholesky(self, a: View) -> View:
        return self._or_error(self._potrf(a), "Matrix is not positive definite")

    def potrf(self, a: View) -> View:
        return self._or_nan(self._potrf(a))

    def _potrf(self, a: View) -> _Attempt:
        """Add a call of ``potrf``, and put zeros in the other triangle.

        It asks for the upper factor of the transpose, since that, stored by columns, is the lower factor by
        rows.
        """
        count, n, _ = a.shape
        upper, info = self._by_columns(_transposed(a)), new_array((count,), I32)
        self._call("potrf", n**3 / 3, "U", n, Written(upper), n, Written(info))
        return _Attempt(self._triangle(_transposed(upper), lower=True), info)

    def qr(self, a: View) -> View:
        """Lower QR to Q above R: ``geqrf`` gives R and the reflections, and ``orgqr`` forms Q from those."""
        (count, m, n), dtype = a.shape, a.base.dtype
        packed, tau = self._by_columns(a), new_array((count, n), dtype)

        def work() -> tuple[Written, int, Written]:
            return self.lowering.work(BLOCK * n, dtype), BLOCK * n, self.lowering.work(1, I32)

        self._call("geqrf", 4 * m * n * n, m, n, Written(packed), m, Written(tau), *work())
        q = self._by_columns(packed)
        self._call("orgqr", 4 * m * n * n, m, n, n, Written(q), m, tau, *work())
        return self._above_each_other(q, self._triangle(_rows(packed, 0, n), lower=False))

    # Spectra. NumPy's are found in float64, and the tests for ties rely on that precision.

    def eigh(self, a: View, upper: bool) -> View:
        """Lower ``eigh`` to a row of eigenvalues above the eigenvectors.

        ``a`` holds the lower triangle. With ``upper``, LAPACK gets its transpose, as the user gave it, since
        the vectors' signs depend on the triangle.
        """
        attempt = self._syevd(self._cast(_transposed(a) if upper else a, F64), lower=not upper)
        return self._or_error(attempt, "Eigenvalues did not converge")

    def syevd(self, a: View, lower: bool) -> View:
        return self._or_nan(self._syevd(a, lower))

    def _syevd(self, a: View, lower: bool) -> _Attempt:
        (count, n, _), dtype, triangle = a.shape, a.base.dtype, "L" if lower else "U"
        vectors = self._by_columns(a)
        values, info = new_array((count, 1, n), dtype), new_array((count,), I32)
        floats, integers = _scipy_lapack("dsyevd_lwork")(n, compute_v=1, lower=lower)[:2]
        floats = int(floats)
        work = self.lowering.work(floats, dtype), floats, self.lowering.work(integers, I32), integers
        self._call(
            "syevd", 40 * n**3, "V", triangle, n, Written(vectors), n, Written(values), *work, Written(info)
        )
        return _Attempt(self._above_each_other(values, vectors), info)

    def svd(self, a: View) -> View:
        """Lower the reduced SVD to U above a row of singular values above V."""
        return self._or_error(self._gesdd(self._cast(a, F64)), "SVD did not converge")

    def gesdd(self, a: View) -> View:
        return self._or_nan(self._gesdd(a))

    def _gesdd(self, a: View) -> _Attempt:
        (count, m, n), dtype = a.shape, a.base.dtype
        k, spoiled = min(m, n), self._by_columns(a)
        u, v = _transposed(new_array((count, k, m), dtype)), new_array((count, n, k), dtype)
        values, info = new_array((count, 1, k), dtype), new_array((count,), I32)
        floats = int(_scipy_lapack("dgesdd_lwork")(m, n, compute_uv=1, full_matrices=0)[0])
        results = Written(values), Written(u), m, Written(v), k
        work = self.lowering.work(floats, dtype), floats, self.lowering.work(8 * k, I32)
        self._call("gesdd", 80 * m * n * k, "S", m, n, Written(spoiled), m, *results, *work, Written(info))
        return _Attempt(self._above_each_other(u, values, v), info)


def _scipy_lapack(name: str) -> Callable[..., tuple[int, ...]]:
    """One of SciPy's functions that ask LAPACK how much work memory a routine wants."""
    return getattr(importlib.import_module("scipy.linalg.lapack"), name)


_METHODS: dict[Op, Callable[..., View]] = {
    linalg.SOLVE: Lapack.solve,
    linalg.SOLVE_UPPER: Lapack.solve_upper,
    linalg.INV: Lapack.inverse,
    linalg.DET: Lapack.determinant,
    linalg.LOGDET: Lapack.log_determinant,
    linalg.DET_SIGN: Lapack.determinant_sign,
    linalg.CHOLESKY: Lapack.cholesky,
    linalg.QR: Lapack.qr,
    routines.POTRF: Lapack.potrf,
    routines.TRSM: Lapack.trsm,
    routines.GETRF: Lapack.getrf,
    routines.SYEVD: Lapack.syevd,
    routines.GESDD: Lapack.gesdd,
    spectra.EIGH: Lapack.eigh,
    spectra.SVD: Lapack.svd,
}
