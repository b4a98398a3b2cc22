"""NumPy's functions that back ends compute through a decomposition. Each record is all that one needs.

Compiled, they are within ``BOUND`` units in the last place.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from loopgrad.graph import ops
from loopgrad.graph.core import Value
from loopgrad.graph.ops import elementwise, smooth

BOUND = 6
LN2 = math.log(2)


def polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    """The sum of ``coefficients[k] * x**k``."""
    return reduce(lambda total, c: total * x + float(c), coefficients[-2::-1], float(coefficients[-1]))


def is_negative(x: Value) -> Value:
    """Also for -0.0."""
    return (x < 0) | (1 / np.where(x == 0, x, 1) < 0) if x.dtype.kind == "f" else x < 0


def odd(f: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """The odd function that is ``f`` for positive numbers."""
    return lambda x: np.where(x == 0, x, np.sign(x) * f(abs(x)))


def _rounding(ufunc: np.ufunc, of_floats: Callable[[Value], Value]) -> None:
    elementwise(
        ufunc.__name__, ufunc, None, decompose=lambda x: of_floats(x) if x.dtype.kind == "f" else x.copy()
    )


def _nearest_even(x: Value) -> Value:
    low = np.floor(x)
    is_odd = np.floor(low / 2) * 2 != low
    return np.where((x > low + 0.5) | ((x == low + 0.5) & (x != low) & is_odd), low + 1, low)


def _arcsinh(x: Value) -> Value:
    return np.where(x > 1e8, np.log(x) + LN2, np.log1p(x + x * x / (1 + np.sqrt(1 + x * x))))


def _arccosh(x: Value) -> Value:
    return np.where(x > 1e8, np.log(x) + LN2, np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)))


def _arctan2(a: Value, b: Value) -> Value:
    angle = np.arctan(np.where(abs(a) == abs(b), np.sign(abs(a)), abs(a / b)))
    angle = np.where(is_negative(b), np.pi - angle, angle)
    return np.where(is_negative(a), -angle, angle)


def _hypot(a: Value, b: Value) -> Value:
    """Scaled by a power of two where the squares would leave the range."""
    shift, large = a.dtype.type(2.0 ** (np.finfo(a.dtype).maxexp * 5 // 8)), np.maximum(abs(a), abs(b))
    factor = np.where(large > shift**0.5, 1 / shift, np.where(large < shift**-0.5, shift, 1))
    return np.where(
        np.isinf(a) | np.isinf(b), np.inf, np.sqrt((a * factor) ** 2 + (b * factor) ** 2) / factor
    )


def _cbrt(x: Value) -> Value:
    y = np.exp(np.log(x) / 3)
    return np.where(x == np.inf, x, y - (y - x / (y * y)) / 3)  # a step of Newton's method


def _logaddexp2(a: Value, b: Value) -> Value:
    return np.where(a == b, a + 1, np.maximum(a, b) + np.log1p(np.exp2(-abs(a - b))) / LN2)


def _vjp_logaddexp2(g: Value, a: Value, b: Value) -> Value:
    return np.where(a == -np.inf, 0, ops.scale(g, ops.SIGMOID((a - b) * LN2)))


def _cosine(x: Value) -> Value:
    """That of the angle whose sine is x."""
    return np.sqrt((1 - x) * (1 + x))


_rounding(np.ceil, lambda x: -np.floor(-x))
_rounding(np.trunc, odd(np.floor))
_rounding(np.rint, odd(_nearest_even))
smooth("deg2rad", np.deg2rad, lambda x, y: math.pi / 180, decompose=lambda x: x * (math.pi / 180))
smooth("rad2deg", np.rad2deg, lambda x, y: 180 / math.pi, decompose=lambda x: x * (180 / math.pi))
smooth("exp2", np.exp2, lambda x, y: LN2 * y, decompose=lambda x: 2**x)
smooth("cbrt", np.cbrt, lambda x, y: 1 / (3 * y**2), decompose=odd(_cbrt))
smooth("arcsin", np.arcsin, lambda x, y: 1 / _cosine(x), decompose=lambda x: np.arctan(x / _cosine(x)))
smooth(
    "arccos",
    np.arccos,
    lambda x, y: -1 / _cosine(x),
    decompose=lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
)
smooth("arcsinh", np.arcsinh, lambda x, y: 1 / np.hypot(x, 1), decompose=odd(_arcsinh))
smooth("arccosh", np.arccosh, lambda x, y: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)), decompose=_arccosh)
smooth(
    "arctanh",
    np.arctanh,
    lambda x, y: 1 / ((1 - x) * (1 + x)),
    decompose=odd(lambda x: np.log1p(2 * x / (1 - x)) / 2),
)
smooth(
    "arctan2",
    np.arctan2,
    lambda a, b, y: b / (r := np.hypot(a, b)) / r,
    lambda a, b, y: -a / (r := np.hypot(a, b)) / r,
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
