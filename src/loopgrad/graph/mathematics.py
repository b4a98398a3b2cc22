"""NumPy's elementwise functions that have no machine code of their own, such as ``arcsin`` and ``hypot``.

Each is one record: its ufunc, its slope, and a decomposition into the primitives of ``graph.ops``. Defining
the record makes the ufunc take traced values. Eager calls run the ufunc itself; the compiler and the exports
use the decomposition, which is within ``BOUND`` units in the last place.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.ops import elementwise, smooth
from loopgrad.graph.types import Array

BOUND = 6
LN2 = math.log(2)
_HUGE = 1e8  # from here on x**2 + 1 rounds to x**2, even in float64


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """The sum of ``coefficients[k] * x**k``, by Horner's rule. There are at least two coefficients."""
    total = float(coefficients[-1]) * x + float(coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + float(coefficient)
    return total


def is_negative(x: Array) -> Array:
    """``x < 0``, and also true for -0.0, whose reciprocal is -inf."""
    if x.dtype.kind != "f":
        return x < 0
    return (x < 0) | (1 / np.where(x == 0, x, 1) < 0)


def odd(f: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """Extend ``f`` from positive numbers to an odd function, which keeps the sign of a zero."""
    return lambda x: np.where(x == 0, x, np.sign(x) * f(abs(x)))


def _define_rounding(ufunc: np.ufunc, of_floats: Callable[[Array], Array]) -> None:
    """Define a function that rounds floats as ``of_floats`` does, keeps integers, and has slope 0."""
    elementwise(
        ufunc.__name__, ufunc, None, decompose=lambda x: of_floats(x) if x.dtype.kind == "f" else x.copy()
    )


def _nearest_even(x: Array) -> Array:
    """Round to the nearest whole number, and a half to the even one."""
    low = np.floor(x)
    is_odd = np.floor(low / 2) * 2 != low
    return np.where((x > low + 0.5) | ((x == low + 0.5) & (x != low) & is_odd), low + 1, low)


def _arcsinh(x: Array) -> Array:
    """``log(x + sqrt(x**2 + 1))`` for positive ``x``, without cancellation near 0 or overflow far out."""
    return np.where(x > _HUGE, np.log(x) + LN2, np.log1p(x + x * x / (1 + np.sqrt(1 + x * x))))


def _arccosh(x: Array) -> Array:
    """``log(x + sqrt(x**2 - 1))``, without cancellation near 1 or overflow far out."""
    return np.where(x > _HUGE, np.log(x) + LN2, np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)))


def _arctan2(a: Array, b: Array) -> Array:
    """The angle in the first quadrant, mirrored by the signs. Equal sizes cover 0 / 0 and inf / inf."""
    angle = np.arctan(np.where(abs(a) == abs(b), np.sign(abs(a)), abs(a / b)))
    angle = np.where(is_negative(b), np.pi - angle, angle)
    return np.where(is_negative(a), -angle, angle)


def _hypot(a: Array, b: Array) -> Array:
    """``sqrt(a**2 + b**2)``, scaled by a power of two where the squares would overflow or underflow."""
    shift = a.dtype.type(2.0 ** (np.finfo(a.dtype).maxexp * 5 // 8))
    larger = np.maximum(abs(a), abs(b))
    factor = np.where(larger > shift**0.5, 1 / shift, np.where(larger < shift**-0.5, shift, 1))
    length = np.sqrt((a * factor) ** 2 + (b * factor) ** 2) / factor
    return np.where(np.isinf(a) | np.isinf(b), np.inf, length)


def _cbrt(x: Array) -> Array:
    """The cube root of a positive number: a first guess by logarithms, refined."""
    y = np.exp(np.log(x) / 3)
    return np.where(x == np.inf, x, y - (y - x / (y * y)) / 3)  # a step of Newton's method


def _logaddexp2(a: Array, b: Array) -> Array:
    return np.where(a == b, a + 1, np.maximum(a, b) + np.log1p(np.exp2(-abs(a - b))) / LN2)


def _vjp_logaddexp2(g: Array, a: Array, b: Array) -> Array:
    """The cotangent of ``a`` in ``logaddexp2(a, b)``. It is 0 at -inf, even if ``b`` is -inf too."""
    return np.where(a == -np.inf, 0, ops.scale(g, ops.SIGMOID((a - b) * LN2)))


def _cosine_of_arcsin(x: Array) -> Array:
    """``sqrt(1 - x**2)``, in a form that keeps its digits near 1."""
    return np.sqrt((1 - x) * (1 + x))


def _one_minus_square(x: Array) -> Array:
    """``1 - x**2`` for the slopes of ``arcsin`` and its kin, accurate both near 1 and near 0.

    ``ops.PATCH`` takes the value from the factored form, which keeps its digits near 1, and the derivative
    from the plain form, which keeps its digits near 0.
    """
    return ops.PATCH(np.True_, (1 - x) * (1 + x), 1 - x**2)


def _at_one(x: Array, y: Array) -> Array:
    """The ``singular`` rule of ``arcsin`` and its kin, whose slope is infinite where ``x`` is 1 or -1."""
    return abs(x) == 1


def _over_squared_length(x: Array, a: Array, b: Array) -> Array:
    """``x / (a**2 + b**2)``, without forming the squares, which may overflow."""
    length = np.hypot(a, b)
    return x / length / length


_define_rounding(np.ceil, lambda x: -np.floor(-x))
_define_rounding(np.trunc, odd(np.floor))
_define_rounding(np.rint, odd(_nearest_even))
smooth("deg2rad", np.deg2rad, lambda x, y: math.pi / 180, decompose=lambda x: x * (math.pi / 180))
smooth("rad2deg", np.rad2deg, lambda x, y: 180 / math.pi, decompose=lambda x: x * (180 / math.pi))
smooth("exp2", np.exp2, lambda x, y: LN2 * y, decompose=lambda x: 2**x)
smooth("cbrt", np.cbrt, lambda x, y: 1 / (3 * y**2), decompose=odd(_cbrt), singular=lambda x, y: y == 0)
smooth(
    "arcsin",
    np.arcsin,
    lambda x, y: 1 / np.sqrt(_one_minus_square(x)),
    singular=_at_one,
    decompose=lambda x: np.arctan(x / _cosine_of_arcsin(x)),
)
smooth(
    "arccos",
    np.arccos,
    lambda x, y: -1 / np.sqrt(_one_minus_square(x)),
    singular=_at_one,
    decompose=lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
)
smooth("arcsinh", np.arcsinh, lambda x, y: 1 / np.hypot(x, 1), decompose=odd(_arcsinh))
smooth(
    "arccosh",
    np.arccosh,
    lambda x, y: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)),
    decompose=_arccosh,
    singular=_at_one,
)
smooth(
    "arctanh",
    np.arctanh,
    lambda x, y: 1 / _one_minus_square(x),
    singular=_at_one,
    decompose=odd(lambda x: np.log1p(2 * x / (1 - x)) / 2),
)
smooth(
    "arctan2",
    np.arctan2,
    lambda a, b, y: _over_squared_length(b, a, b),
    lambda a, b, y: _over_squared_length(-a, a, b),
    singular=lambda a, b, y: (a == 0) & (b == 0),
    decompose=_arctan2,
)
elementwise(
    "hypot",
    np.hypot,
    lambda g, y, a, b: ops.TIP(g, a / y, y),
    lambda g, y, a, b: ops.TIP(g, b / y, y),
    save_for_backward=True,
    decompose=_hypot,
)
elementwise(
    "logaddexp2",
    np.logaddexp2,
    lambda g, y, a, b: _vjp_logaddexp2(g, a, b),
    lambda g, y, a, b: _vjp_logaddexp2(g, b, a),
    save_for_backward=True,
    decompose=_logaddexp2,
)
