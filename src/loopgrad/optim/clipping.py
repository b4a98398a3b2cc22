"""The norm of all the gradients together, and clipping by it, which keeps an exploding gradient in check."""

import functools
import math

import numpy as np

from loopgrad import pytree
from loopgrad.autodiff import stop_gradient
from loopgrad.graph import ops
from loopgrad.graph.core import Value
from loopgrad.graph.tracer import Tracer
from loopgrad.optim.leaves import FLOAT64, as_python_float, as_weight
from loopgrad.pytree import PyTree

# Short blocks keep a float32 sum accurate, and keep BLAS from waking threads that would slow the next kernel.
_BLOCK = 8192
_UNDERFLOWS_BELOW = 1e-20  # a sum of float32 squares below this may have lost terms


def global_norm(nest: PyTree) -> float:
    """The Euclidean norm of all the leaves of a pytree together.

    It overflows only if the result itself is too large for a float64.

    Args:
        nest: A pytree of arrays and numbers, of any shapes. A complex entry counts as two real ones.

    Returns:
        The norm, as a Python float, or as its traced stand-in.

    Raises:
        TypeError: A leaf does not hold numbers.

    Examples:
        >>> lg.optim.global_norm({"w": np.array([3.0, 0.0]), "b": 4.0})
        5.0
    """
    parts: list[Value] = []
    for leaf in map(as_weight, pytree.leaves(nest)):
        parts += (leaf.real, leaf.imag) if leaf.dtype.kind == "c" else (leaf,)
    if Tracer in map(type, parts):
        return _traced_norm([part for part in parts if part.size])
    return math.hypot(*(_plain_norm(part.ravel(order="K")) for part in parts))


def _traced_norm(arrays: list[Value]) -> Value:
    """The joint norm of real arrays, in traceable operations, scaled so that no square overflows."""
    # No square of a float32 leaves the range of float64, so only wider arrays need a pass to find a scale.
    scale: Value = 1.0
    if any(x.dtype.itemsize > 4 for x in arrays):
        peaks = [np.max(abs(stop_gradient(x))).astype(FLOAT64) for x in arrays]
        largest = functools.reduce(np.maximum, peaks)
        scale = np.where((largest > 0) & (largest < np.inf), largest, 1)
        arrays = [x.astype(FLOAT64) / scale for x in arrays]
    return as_python_float(scale * np.sqrt(sum(np.sum(np.square(x.astype(FLOAT64))) for x in arrays)))


def _plain_norm(vector: np.ndarray) -> float:
    """The norm of a NumPy vector, summed in blocks, and rescaled if its squares overflow or underflow."""
    vector = vector.astype(np.promote_types(vector.dtype, np.float32), copy=False)
    blocks = (vector[start : start + _BLOCK] for start in range(0, len(vector), _BLOCK))
    with np.errstate(over="ignore", under="ignore"):
        total = sum(float(block @ block) for block in blocks)
    if not _UNDERFLOWS_BELOW < total < math.inf:  # the squares may have left the type's range: scale first
        largest = float(np.abs(vector).max(initial=0))
        if 0 < largest < math.inf:
            return largest * _plain_norm(vector / largest)
    return math.sqrt(total)


def clip_by_global_norm(grads: PyTree, limit: float) -> PyTree:
    """Scale all the gradients down together if their global norm is above ``limit``. A NaN stays a NaN.

    Args:
        grads: A pytree of arrays and numbers, of any shapes.
        limit: The largest norm to let through.

    Returns:
        A pytree like ``grads``, whose global norm is at most ``limit``.

    Raises:
        ValueError: ``limit`` is not above 0.

    Examples:
        >>> lg.optim.clip_by_global_norm([np.array([3.0, 4.0])], 1.0)
        [array([0.6, 0.8])]
    """
    return clipped(grads, global_norm(grads), limit)


def clipped(grads: PyTree, norm: Value, limit: Value) -> PyTree:
    """``clip_by_global_norm``, for a caller that has the norm already."""
    if type(limit) is Tracer:
        limit = ops.CHECK(limit > 0, limit, error=(ValueError, "limit must be above 0"))
    elif not limit > 0:
        raise ValueError(f"limit must be above 0, not {limit!r}")
    if Tracer in (type(norm), type(limit)):
        is_over = norm > limit
        factor = as_python_float(np.where(is_over, limit / np.where(is_over, norm, 1), 1))
    elif norm > limit:
        factor = float(limit) / norm
    else:
        return grads
    return pytree.map_leaves(lambda leaf: leaf * factor, grads)
