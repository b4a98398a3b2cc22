"""LAPACK's routines as primitives, for a front end whose factorizations never raise an error, as JAX's.

Those of ``linalg.py`` keep NumPy's meaning: they raise ``LinAlgError``, and find spectra in float64. These
work in the matrix's own dtype, so that vectors get the signs that the front end's own call of LAPACK gives
them, and a failure makes the result NaN. They take stacks of matrices that are not empty. They have no
derivatives, since the front end has taken those already, and they need SciPy.
"""

import importlib
from collections.abc import Callable

import numpy as np

from loopgrad.graph.core import Op, Shape
from loopgrad.graph.linalg import primitive


def _routine(name: str, for_one: Callable[..., np.ndarray], result_axes: Callable[[int, int], Shape]) -> Op:
    """Define a primitive from its meaning for one matrix, which gets SciPy's wrapper of the routine first."""

    def run(*stacks: np.ndarray, **params: object) -> np.ndarray:
        module = importlib.import_module("scipy.linalg.blas" if name == "trsm" else "scipy.linalg.lapack")
        wrapper = getattr(module, ("d" if stacks[0].dtype == np.float64 else "s") + name)
        leading = stacks[0].shape[:-2]
        result = np.empty(leading + result_axes(*stacks[-1].shape[-2:]), stacks[0].dtype)
        for index in np.ndindex(leading):
            result[index] = for_one(wrapper, *[stack[index] for stack in stacks], **params)
        return result

    return primitive(name, run, result_axes)


def _cholesky(potrf: Callable, a: np.ndarray) -> np.ndarray:
    factor, info = potrf(a, lower=True)
    return np.where(info == 0, factor, np.nan)


def _lu(getrf: Callable, a: np.ndarray) -> np.ndarray:
    factors, pivots, _ = getrf(a)  # a singular matrix has factors too
    order = np.arange(len(a))
    for row, other in enumerate(pivots):
        order[[row, other]] = order[[other, row]]
    return np.vstack([factors, pivots, order])


def _eigh(syevd: Callable, a: np.ndarray, *, lower: bool) -> np.ndarray:
    values, vectors, info = syevd(a, lower=lower)
    return np.where(info == 0, np.vstack([values, vectors]), np.nan)


def _svd(gesdd: Callable, a: np.ndarray) -> np.ndarray:
    u, values, vh, info = gesdd(a, full_matrices=False)
    return np.where(info == 0, np.vstack([u, values, vh.T]), np.nan)


POTRF = _routine("potrf", _cholesky, lambda m, n: (m, n))
"""The lower Cholesky factor, from the lower triangle."""
TRSM = _routine("trsm", lambda trsm, a, b: trsm(1, a, b), lambda m, n: (m, n))
"""The solution of ``a @ x = b``, from the upper triangle of ``a``."""
GETRF = _routine("getrf", _lu, lambda m, n: (n + 2, n))
"""For a square matrix: both LU factors in one, above a row of pivots, above the new order of the rows."""
SYEVD = _routine("syevd", _eigh, lambda m, n: (1 + n, n))
"""The eigenvalues above the eigenvectors, from the triangle that ``lower`` names."""
GESDD = _routine("gesdd", _svd, lambda m, n: (m + 1 + n, min(m, n)))
"""For a finite matrix: ``U`` above the singular values above ``V``."""
ALL = frozenset({POTRF, TRSM, GETRF, SYEVD, GESDD})
