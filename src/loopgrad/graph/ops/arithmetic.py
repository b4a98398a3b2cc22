"""Elementwise primitives on real or complex numbers: arithmetic, and the functions that have machine code.

In every rule ``g`` is the cotangent of the result and ``y`` is the result. Functions that back ends compute
only through a decomposition are in ``graph.mathematics`` and ``graph.special``.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from loopgrad.graph import numerics
from loopgrad.graph.core import Op
from loopgrad.graph.ops.rules import elementwise, per_argument
from loopgrad.graph.types import Array


def scale(g: Array, slope: Array | float) -> Array:
    """``g * slope``, except that it is 0 where ``g`` is 0 and the slope is infinite or NaN.

    Derivative rules multiply through this, so that a branch that ``where`` did not take adds nothing. A zero
    that no choice made must not cancel an infinite slope: ``autodiff.liveness`` turns it into NaN first.
    """
    return SCALE(g, g.dtype.type(slope) if type(slope) in (int, float) else slope)


def smooth(
    name: str,
    run: Callable[..., Array],
    *slopes: Callable[..., Array | float],
    decompose: Callable[..., Array] | None = None,
    singular: Callable[..., Array] | None = None,
) -> Op:
    """Define an elementwise function from its slopes.

    Args:
        name: Its name in printed graphs.
        run: Its NumPy meaning.
        *slopes: For each argument, ``slope(*args, y)`` is the derivative there, where ``y`` is the result.
        decompose: The function in other operations, for back ends that lack it.
        singular: ``singular(*args, y)`` is true where a slope is infinite or undefined, as at ``sqrt(0)``.
    """
    rules = [
        lambda g, y, *args, slope=slope, **params: scale(g, slope(*args, y, **params)) for slope in slopes
    ]
    return elementwise(
        name,
        run,
        *rules,
        save_for_backward=True,
        decompose=decompose,
        singular=None if singular is None else lambda i, y, *args, **params: singular(*args, y),
    )


# Arithmetic

ADD = elementwise("add", np.add, lambda g, y, a, b: g, lambda g, y, a, b: g)
SUBTRACT = elementwise("subtract", np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: NEGATIVE(g))
NEGATIVE: Op = elementwise("negative", np.negative, lambda g, y, x: NEGATIVE(g))
MULTIPLY = elementwise(
    "multiply", np.multiply, lambda g, y, a, b: scale(g, b), lambda g, y, a, b: scale(g, a)
)
DIVIDE = elementwise(
    "divide",
    np.divide,
    lambda g, y, a, b: scale(g, 1 / b),
    lambda g, y, a, b: scale(g, y * (-1 / b)),
    singular=per_argument(None, lambda y, a, b: b == 0),
)


def _vjp_of_slope(g: Array, factor: Array) -> Array:
    """The cotangent of the slope in ``scale(factor, slope)``: 0 where the factor is 0, whatever ``g`` is."""
    return scale(np.where((factor == 0) & ~np.isfinite(g), 0, g), factor)


# It differentiates as a product. As `where(g == 0, 0, g * slope)` it would lose the second derivative
# wherever the first is 0.
SCALE: Op = elementwise(
    "scale",
    numerics.scale,
    lambda g, y, a, slope: scale(g, slope),
    lambda g, y, a, slope: _vjp_of_slope(g, a),
    decompose=lambda g, slope: np.where(g == 0, g, g * slope),
    selects=per_argument(None, lambda y, a, slope: a.astype(bool)),
)
FLOOR_DIVIDE = elementwise("floor_divide", np.floor_divide, None, None)
REMAINDER = elementwise(
    "remainder", np.remainder, lambda g, y, a, b: g, lambda g, y, a, b: scale(g, -(a // b))
)


def _singular_base(y: Array, a: Array, b: Array) -> Array | None:
    """Where ``a**b`` has an infinite slope for ``a``. None if the exponent is known to rule that out."""
    is_steep = (b.real < 1) & (b != 0)
    if isinstance(is_steep, np.ndarray | np.generic) and not is_steep.any():
        return None
    return (a == 0) & is_steep


POWER = elementwise(
    "power",
    np.power,
    lambda g, y, a, b: scale(g, b * a ** np.where((a == 0) & (b == 0), 1, b - 1)),
    lambda g, y, a, b: scale(g, y * np.log(np.where(a == 0, 1, a))),
    save_for_backward=True,
    singular=per_argument(_singular_base, None),
)


def _vjp_whole_power(g: Array, y: Array, x: Array, *, n: int) -> Array | None:
    """The cotangent of ``x`` in ``y = x**n``, for ``n`` from -1 to 3. None stands for zero."""
    if n == -1:
        return scale(g, -(y * y))
    if n == 0:
        return None
    if n == 1:
        return g
    return scale(scale(g, n), x if n == 2 else x * x)


def _multiplied_out(x: Array, *, n: int) -> Array:
    """``x**n`` by multiplication or division."""
    if n == -1:
        return 1 / x
    if n == 0:  # ones that depend on x, so that they keep its batch axis
        return np.where(x == x, x.dtype.type(1), x.dtype.type(1))
    if n == 1:
        return x.copy()
    return MULTIPLY(_multiplied_out(x, n=n - 1), x)


WHOLE_POWER = elementwise(
    "whole_power",
    numerics.whole_power,
    _vjp_whole_power,
    decompose=_multiplied_out,
    singular=lambda i, y, x, *, n: x == 0 if n == -1 else None,
)
"""``x**n`` for a parameter ``n`` from -1 to 3."""

# Functions of one number. Their decompositions serve exports whose target lacks the function.


def _expm1(x: Array) -> Array:
    """Near 0, ``exp(x) - 1`` would cancel, and the equal ``tanh(x / 2) * (exp(x) + 1)`` does not."""
    return np.where(abs(x) < 1, np.tanh(x / 2) * (np.exp(x) + 1), np.exp(x) - 1)


def _log1p(x: Array) -> Array:
    """``log(1 + x)``, times a quotient that makes up for what rounding ``1 + x`` lost."""
    u = 1 + x
    return np.where((u == 1) | (u == np.inf), x, np.log(u) * (x / (u - 1)))


def _at_zero(x: Array, y: Array) -> Array:
    """The ``singular`` rule of the logarithms, whose slope is infinite at 0."""
    return x == 0


def _logarithm(name: str, run: np.ufunc, base: int) -> Op:
    """Define the logarithm to a base. Its decomposition is exact at whole powers of the base."""

    def decompose(x: Array) -> Array:
        y = np.log(x) / math.log(base)
        return np.where(base ** np.rint(y) == x, np.rint(y), y)

    return smooth(name, run, lambda x, y: 1 / math.log(base) / x, decompose=decompose, singular=_at_zero)


def _sigmoid(x: Array) -> Array:
    """``1 / (1 + exp(-x))``, written so that the exponential cannot overflow."""
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _softplus(x: Array) -> Array:
    """``log(1 + exp(x))``, written so that the exponential cannot overflow."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


EXP = smooth("exp", np.exp, lambda x, y: y)
EXPM1 = smooth("expm1", np.expm1, lambda x, y: np.exp(x), decompose=_expm1)
LOG = smooth("log", np.log, lambda x, y: 1 / x, singular=_at_zero)
LOG1P = smooth("log1p", np.log1p, lambda x, y: 1 / (1 + x), decompose=_log1p, singular=lambda x, y: x == -1)
LOG2 = _logarithm("log2", np.log2, 2)
LOG10 = _logarithm("log10", np.log10, 10)
SQRT = smooth("sqrt", np.sqrt, lambda x, y: 0.5 / y, singular=lambda x, y: y == 0)
SIN = smooth("sin", np.sin, lambda x, y: np.cos(x))
COS = smooth("cos", np.cos, lambda x, y: -np.sin(x))
TAN = smooth("tan", np.tan, lambda x, y: 1 + y**2, decompose=lambda x: np.sin(x) / np.cos(x))
ARCTAN = smooth("arctan", np.arctan, lambda x, y: 1 / (1 + x**2))
SINH = smooth("sinh", np.sinh, lambda x, y: np.cosh(x), decompose=lambda x: (EXPM1(x) - EXPM1(-x)) / 2)
COSH = smooth("cosh", np.cosh, lambda x, y: np.sinh(x), decompose=lambda x: (EXP(x) + EXP(-x)) / 2)
# These two slopes come from the result, so that a backward scan saves one array for each gate and computes
# no exponential. Where the result has rounded to 1, they are right only to the type's epsilon.
TANH = smooth("tanh", np.tanh, lambda x, y: 1 - y**2)
SIGMOID = smooth("sigmoid", numerics.sigmoid, lambda x, y: y * (1 - y), decompose=_sigmoid)
SOFTPLUS = smooth("softplus", _softplus, lambda x, y: SIGMOID(x), decompose=_softplus)
SIGN = elementwise("sign", np.sign, None)
FLOOR = elementwise("floor", np.floor, None)


def _vjp_logaddexp(g: Array, a: Array, b: Array) -> Array:
    """The cotangent of ``a`` in ``logaddexp(a, b)``. It is 0 at -inf, even if ``b`` is -inf too."""
    return np.where(a == -np.inf, 0, scale(g, SIGMOID(a - b)))


LOGADDEXP = elementwise(
    "logaddexp",
    np.logaddexp,
    lambda g, y, a, b: _vjp_logaddexp(g, a, b),
    lambda g, y, a, b: _vjp_logaddexp(g, b, a),
    save_for_backward=True,
    decompose=lambda a, b: np.where(a == b, a + math.log(2), np.maximum(a, b) + LOG1P(EXP(-abs(a - b)))),
)

# Sizes. `abs` has a kink at 0, and a norm has the tip of a cone there. By convention both get the gradient 0.
# That 0 must not pass into second derivatives, or the Hessian of cos(norm(x)) would be 0 too. So their rules
# are the operations TIP and KINK, whose own derivatives are NaN where the truth cannot be told.


def _scale_except_at_zero(g: Array, slope: Array, size: Array) -> Array:
    """The cotangent through ``abs`` or a norm: ``g * slope``, but 0 where ``size``, its value, is 0.

    There is no slope at that point, and the gradient is 0 by convention. A NaN in ``g`` stays.
    """
    return np.where((size == 0) & (g == g), 0, SCALE(g, slope))


TIP = elementwise(
    "tip",
    _scale_except_at_zero,
    lambda g, y, a, slope, size: scale(g, slope),
    lambda g, y, a, slope, size: _vjp_of_slope(g, a),
    None,
    decompose=_scale_except_at_zero,
    selects=per_argument(None, lambda y, a, slope, size: a != 0, None),
)
"""``TIP(g, slope, size)`` is the cotangent through a norm, whose slope is 0 / 0 where ``size`` is 0."""


def _on_kink(y: Array, a: Array, sign: Array, x: Array) -> Array:
    """Where a nonzero cotangent ``a`` meets the kink of ``abs(x)`` at 0.

    Only there can the second derivative of ``abs`` be undefined, so the rules of ``KINK``, the operation for
    its first derivative, all ask this.
    """
    return (x == 0) & (a != 0)


KINK: Op = elementwise(
    "kink",
    _scale_except_at_zero,
    lambda g, y, a, sign, x: scale(g, np.where(x == 0, np.nan, sign)),
    None,
    lambda g, y, a, sign, x: np.where(_on_kink(y, a, sign, x) & (g != g), g, 0),
    decompose=_scale_except_at_zero,
    selects=per_argument(None, None, _on_kink),
    singular=per_argument(None, None, _on_kink),
)
"""``KINK(g, sign(x), x)`` is the cotangent through ``abs(x)``.

At 0 the second derivative of ``abs`` is 0, with two exceptions that are NaN: ``g`` depends on ``x``, as in
``cos(abs(x))``, or ``x`` only touches 0, as in ``abs(x**2)``.
"""
ABS = elementwise("abs", np.absolute, lambda g, y, x: KINK(g, np.sign(x), x))

# Shifts of integers


def _shift(by: Op, x: Array, n: Array) -> Array:
    """The decomposition of ``x << n`` and ``x >> n``, with ``by`` as multiplication or floor division.

    It applies ``2**n`` in two halves, so that each power of two fits the type. A count that is negative or
    too large shifts every bit out, as in NumPy.
    """
    bits = 8 * n.dtype.itemsize
    n = np.where((n >= 0) & (n < bits), n, bits)
    return by(by(x, 2 ** (n // 2)), 2 ** (n - n // 2))


LEFT_SHIFT = elementwise("left_shift", np.left_shift, decompose=partial(_shift, MULTIPLY))
RIGHT_SHIFT = elementwise("right_shift", np.right_shift, decompose=partial(_shift, FLOOR_DIVIDE))
