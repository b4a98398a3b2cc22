"""The functions of ``scipy.special`` that take traced values, each as one record.

Eager calls run SciPy, which is imported only once one of them is used. The compiler and the exports use the
decompositions here, which are within ``BOUNDS[name]`` times the dtype's epsilon of the value. Where a
function crosses 0, that bound is relative to the value or to 1, whichever is larger. That of ``gamma``
is multiplied by the size of ``gammaln``, where that is over 1.

The slopes are written so that nothing cancels in the tails, where the textbook formulas lose all their
digits.
"""

import importlib
import math
from collections.abc import Callable
from functools import cache
from types import ModuleType

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from loopgrad.graph import ops
from loopgrad.graph.core import Op
from loopgrad.graph.mathematics import odd, polynomial
from loopgrad.graph.types import Array

BOUNDS = {
    "expit": 4, "logit": 4, "log_expit": 4, "erf": 8, "erfc": 16, "erfcx": 16, "ndtr": 16, "log_ndtr": 16,
    "gammaln": 16, "digamma": 16, "betaln": 32, "xlogy": 4, "xlog1py": 4, "gamma": 16, "erfinv": 64,
    "ndtri": 64,
}  # fmt: skip
ROOT_2, ROOT_PI = math.sqrt(2), math.sqrt(math.pi)
BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]  # B2, B4, ...
FAR = 9  # from here on, series in 1 / x with those numbers reach float64's precision
_GAUSSIAN_VANISHES = 40  # from here on, exp(-x**2 / 2) is 0 even in float64

UFUNCS: dict[str, Callable[..., Array]] = {}
"""What each of SciPy's ufuncs does with traced values, by its name."""


def _scipy() -> ModuleType:
    return importlib.import_module("scipy.special")


def _special(
    name: str,
    decompose: Callable[..., Array],
    *slopes: Callable[..., Array],
    singular: Callable[..., Array] | None = None,
) -> Op:
    """Define the primitive for SciPy's ufunc ``name``. The other arguments are those of ``ops.smooth``."""
    op = ops.smooth(
        name, lambda *args: getattr(_scipy(), name)(*args), *slopes, decompose=decompose, singular=singular
    )
    UFUNCS[name] = op
    return op


def _terms(x: Array, in_float64: int) -> int:
    """How many terms of a series the dtype of ``x`` needs: all of ``in_float64``, or half of them."""
    return in_float64 if x.dtype.itemsize > 4 else (in_float64 + 1) // 2


# The error function and its kin


def _gaussian(x: Array, factor: float) -> Array:
    """``exp(factor * x**2)``, where the factor is a power of two or its negative.

    Rounding ``x**2`` would cost the result ``x**2`` units in the last place. So the square is split into a
    large part that is exact, and a small rest.
    """
    x = np.minimum(abs(x), _GAUSSIAN_VANISHES)
    head = np.floor(x * 64) / 64
    return np.exp(factor * head * head) * np.exp(factor * (x - head) * (x + head))


def _fitted_series(f: Callable[[np.ndarray], np.ndarray], terms: int) -> list[float]:
    """The coefficients of a polynomial that is fitted to ``f`` at Chebyshev's points between -1 and 1."""
    t = np.cos(np.pi * (np.arange(8 * terms) + 0.5) / (8 * terms))
    values = f(t)
    fit = Chebyshev.fit(t, values, terms - 1, [-1, 1])
    fit += Chebyshev.fit(t, values - fit(t), terms - 1, [-1, 1])  # the first fit's own rounding
    return list(map(float, fit.convert(kind=Polynomial).coef))


@cache
def _erfcx_series(terms: int) -> list[float]:
    """The coefficients of ``(1 + 2x) erfcx(x)`` in ``t = (x - 4) / (x + 4)``."""

    def scaled(t: np.ndarray) -> np.ndarray:
        x = 4 * (1 + t) / (1 - t)
        return (1 + 2 * x) * _scipy().erfcx(x)

    return _fitted_series(scaled, terms)


def _erfcx_of_size(x: Array) -> Array:
    """``erfcx(abs(x))``, from which all of the error functions are computed."""
    return polynomial(1 - 8 / (abs(x) + 4), _erfcx_series(_terms(x, 24))) / 2 / (0.5 + abs(x))


def _erfc(x: Array, factor: float = 1) -> Array:
    """``erfc(x * sqrt(factor))``."""
    small = _gaussian(x, -factor) * _erfcx_of_size(x * math.sqrt(factor))
    return np.where(x == 0, 1, np.where(x < 0, 2 - small, small))


def _erf(x: Array) -> Array:
    """``erf`` of a positive number: Taylor's series below 1, and ``1 - erfc`` from there on."""
    series = [2 / ROOT_PI * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(_terms(x, 19))]
    return np.where(x < 1, x * polynomial(x * x, series), 1 - np.exp(-x * x) * _erfcx_of_size(x))


def _log_ndtr(x: Array) -> Array:
    """The logarithm of the normal distribution function. The left tail never forms the tiny value."""
    tail = _erfcx_of_size(x / ROOT_2) / 2
    return np.where(x < 0, np.log(tail) - x * (x / 2), np.log1p(-_gaussian(x, -0.5) * tail))


def _erfcx(x: Array) -> Array:
    return np.where(x < 0, 2 * _gaussian(x, 1) - _erfcx_of_size(x), _erfcx_of_size(x))


def _erfcx_derivative(x: Array, *, n: int) -> Array:
    """The ``n``-th derivative of ``erfcx``, for ``n`` from 1.

    The derivatives follow ``y[k + 1] = 2 x y[k] + 2 k y[k - 1]``. For large ``x`` those terms cancel, so
    there the recurrence runs downwards, as a continued fraction for the ratios ``y[k] / y[k - 1]``.
    """
    value = ERFCX(x)
    previous, near = value, 2 * x * value - 2 / ROOT_PI
    for k in range(1, n):
        previous, near = near, 2 * x * near + 2 * k * previous

    start = 3 if x.dtype.itemsize > 4 else 2  # from here on, the terms below reach the dtype's precision
    z = np.maximum(x, start)
    far, ratio = value, 0 * value
    for k in range(n + _terms(x, 32), 0, -1):
        ratio = k / (ratio / 2 - z)
        if k <= n:
            far = far * ratio
    return np.where(x < start, near, far)


ERFCX_DERIVATIVE: Op = ops.smooth(
    "erfcx_derivative",
    np.errstate(all="ignore")(_erfcx_derivative),
    lambda x, y, *, n: ERFCX_DERIVATIVE(x, n=n + 1),
    decompose=_erfcx_derivative,
)
_special("erf", odd(_erf), lambda x, y: 2 / ROOT_PI * np.exp(-(x**2)))
_special("erfc", _erfc, lambda x, y: -2 / ROOT_PI * np.exp(-(x**2)))
ERFCX: Op = _special("erfcx", _erfcx, lambda x, y: ERFCX_DERIVATIVE(x, n=1))
_special("ndtr", lambda x: _erfc(-x, 0.5) / 2, lambda x, y: np.exp(-(x**2) / 2) / (ROOT_2 * ROOT_PI))
_special("log_ndtr", _log_ndtr, lambda x, y: ROOT_2 / ROOT_PI / ERFCX(-x / ROOT_2))

# Their inverses. As in Giles (2010), the variable is w = -log(1 - x**2), which opens up the tails.

_W_OF_TAILS, _LARGEST_W = 8.0, 745.0  # where the second series takes over, and where 1 - x underflows
_U_FROM, _U_TO = _LARGEST_W**-0.25, _W_OF_TAILS**-0.25  # its variable is u = w**-0.25


@cache
def _erfinv_series(terms: int) -> tuple[list[float], list[float]]:
    """The series of ``erfinv(x) / x`` in ``w`` and, for the tails, ``erfinv(x) / sqrt(w)`` in ``u``."""

    def middle(t: np.ndarray) -> np.ndarray:
        w = (t + 1) * _W_OF_TAILS / 2
        x = np.sqrt(-np.expm1(-w))
        return np.where(x < 0.5, _scipy().erfinv(x), _scipy().erfcinv(np.exp(-w) / (1 + x))) / x

    def tail(t: np.ndarray) -> np.ndarray:
        w = (_U_FROM + (t + 1) / 2 * (_U_TO - _U_FROM)) ** -4
        log_probability = -w - np.log(2 + 2 * np.sqrt(-np.expm1(-w)))  # of (1 - x) / 2
        return -_scipy().ndtri_exp(log_probability) / np.sqrt(2 * w)

    return _fitted_series(middle, terms), _fitted_series(tail, terms)


def _erfinv(x: Array, rest: Array) -> Array:
    """``erfinv(x)``, given ``rest = 1 - x**2`` in a form that keeps its digits near 0."""
    w, (middle, tail) = -np.log(rest), _erfinv_series(_terms(x, 28))
    near = x * polynomial(w * (2 / _W_OF_TAILS) - 1, middle)
    far = np.sqrt(w) * polynomial((1 / np.sqrt(np.sqrt(w)) - _U_FROM) * (2 / (_U_TO - _U_FROM)) - 1, tail)
    return np.where(w < _W_OF_TAILS, near, np.sign(x) * np.where(rest == 0, np.inf, far))


_special(
    "erfinv",
    lambda x: _erfinv(x, (1 - x) * (1 + x)),
    lambda x, y: ROOT_PI / 2 * np.exp(y**2),
    singular=lambda x, y: abs(x) == 1,
)
_special(
    "ndtri",
    lambda p: ROOT_2 * _erfinv(2 * p - 1, 4 * p * (1 - p)),
    lambda p, y: ROOT_2 * ROOT_PI * np.exp(y**2 / 2),
    singular=lambda p, y: (p == 0) | (p == 1),
)

# The gamma function, its logarithm and the derivatives of that


def _stirling(x: Array) -> Array:
    """The series in ``1 / x`` by which ``gammaln(x)`` exceeds Stirling's formula, for ``x >= FAR``."""
    series = [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(BERNOULLI[: _terms(x, 8)])]
    return polynomial(1 / (x * x), series) / x


def _positive_gammaln(x: Array) -> Array:
    """``gammaln`` of a positive number. From ``FAR`` on it is Stirling's series.

    Below, it is Taylor's series about 2, moved to the nearest whole number by ``Gamma(x + 1) = x Gamma(x)``.
    """
    whole = np.floor(x + 0.5)
    t = x - whole
    series = [1 - np.euler_gamma] + [(-1) ** k * _scipy().zetac(k) / k for k in range(2, _terms(x, 27))]
    factors = np.where(whole == 0, x * (1 + x), np.where(whole == 1, x, 1))
    for k in range(2, FAR):
        factors = np.where(k < whole, factors * (k + t), factors)
    log = np.log(np.where(x < FAR, factors, x))
    near = t * polynomial(t, series) + np.where(whole < 2, -log, log)
    return np.where(x < FAR, near, (x - 0.5) * (log - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling(x))


def _gammaln(x: Array) -> Array:
    """``gammaln``, which for negative ``x`` comes from that of ``-x`` by the reflection formula."""
    y = _positive_gammaln(abs(x))
    reflected = -np.log(abs(np.sin(np.pi * (x - np.rint(x))) / np.pi)) - np.log(-x) - y
    return np.where(np.isinf(x), x, np.where(x < 0, reflected, y))


def _gamma(x: Array) -> Array:
    """``gamma``, from its logarithm. Left of 0, its sign changes at each pole."""
    is_negative = (x < 0) & (np.floor(x) != 2 * np.floor(x / 2))
    y = np.exp(_gammaln(x))
    return np.where(x == 0, 1 / x, np.where(_at_pole(x), np.nan, np.where(is_negative, -y, y)))


def _polygamma(x: Array, *, n: int) -> Array:
    """The ``n``-th derivative of ``digamma``. A negative ``x`` is reflected to ``1 - x``."""
    y = _signless_polygamma(np.where(x < 0, 1 - x, x), n)
    # The reflection adds the n-th derivative of pi cot(pi x), which is a polynomial in the cotangent.
    derivative = Polynomial([0, math.pi])
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    poles = polynomial(1 / np.tan(np.pi * (x - np.rint(x))), list(map(float, derivative.coef)))
    reflected = np.where((x == np.rint(x)) & (n == 0), np.nan, -y - poles)
    return np.where(x < 0, reflected, (-1) ** (n + 1) * y)


def _signless_polygamma(x: Array, n: int) -> Array:
    """``(-1)**(n + 1) * polygamma(n, x)`` for ``x >= 0``: the series far out, then steps of 1 back to
    ``x``."""
    steps = FAR + 2 * n
    far = x + steps
    series = [b * math.factorial(2 * k + n + 1) / math.factorial(2 * k + 2) for k, b in enumerate(BERNOULLI)]
    rest = math.factorial(n) / 2 / far + polynomial(1 / (far * far), [0, *series[: _terms(x, 8)]])
    y = (math.factorial(n - 1) + rest) * math.prod([1 / far] * n) if n else rest - np.log(far)
    for k in reversed(range(steps)):
        y = y + math.prod([1 / (x + k if k else x)] * (n + 1), start=math.factorial(n))  # -0.0 + 0 is 0.0
    return y


def _at_pole(x: Array) -> Array:
    """Where the gamma function is infinite: at 0, -1, -2, ..."""
    return (x <= 0) & (x == np.floor(x))


def _betaln(a: Array, b: Array) -> Array:
    """``gammaln(a) + gammaln(b) - gammaln(a + b)``, with SciPy's values at poles and infinities."""
    small, large = np.minimum(a, b), np.maximum(a, b)
    total = small + large
    # With one large argument the last two terms nearly cancel, so Stirling's formula gives their difference.
    far = (
        small * (1 - np.log(total))
        - (large - 0.5) * np.log1p(small / large)
        + _stirling(large)
        - _stirling(total)
    )
    # At a pole the result is infinite, unless the other argument is a whole number that cancels the pole.
    # Then B(small, large) = +-B(1 - total, large).
    cancels = _at_pole(small) & (small > -np.inf) & (large > 0) & _at_pole(total)
    first, last = np.where(cancels, 1 - total, small), np.where(cancels, 1 - small, total)
    y = GAMMALN(first) + np.where((large < FAR) | (total < FAR), GAMMALN(large) - GAMMALN(last), far)
    y = np.where((large == np.inf) & (abs(small) < np.inf) & (small != 0), -np.inf * small, y)
    return np.where((_at_pole(a) | _at_pole(b)) & ~cancels, np.inf, y)


def _digamma_difference(a: Array, b: Array) -> Array:
    """``digamma(a) - digamma(a + b)``, which cancels if ``b`` is small beside ``a``.

    There the two series of ``_signless_polygamma`` are subtracted term by term, with ``b`` as a factor of
    each.
    """
    is_close = abs(b) < a / 2
    x, gap = np.where(is_close, a, 1), np.where(is_close, b, 0)
    near, far = 1 / (x + FAR), 1 / (x + gap + FAR)
    # The series p has the coefficients B(2k) / 2k. Horner's rule gives (p(u) - p(v)) / (u - v) beside p(u).
    u, v = near * near, far * far
    series = [number / (2 * k + 2) for k, number in enumerate(BERNOULLI[: _terms(a, 8)])]
    at_u = quotient = series[-1] + 0 * u
    for coefficient in reversed(series[:-1]):
        at_u = at_u * u + coefficient
        quotient = quotient * v + at_u
    rise = np.log1p(gap * near) + gap * near * far * (0.5 + (near + far) * quotient)
    for k in reversed(range(FAR)):
        rise = rise + gap / (x + k) / (x + gap + k)
    return np.where(is_close, -rise, digamma(a) - digamma(a + b))


def _polygamma_difference(a: Array, b: Array, *, n: int) -> Array:
    """``polygamma(n, a) - polygamma(n, a + b)``, whose terms cancel if ``b`` is small beside ``a``.

    There, for ``n`` from 1, it is the integral of the next derivative, by Gauss and Legendre's rule.
    """
    if n == 0:
        return _digamma_difference(a, b)
    nodes, weights = np.polynomial.legendre.leggauss(_terms(a, 5))
    terms = [float(w) * POLYGAMMA(a + b * float((1 + t) / 2), n=n + 1) for t, w in zip(nodes, weights)]
    integral = sum(terms[1:], terms[0]) * b / 2
    return np.where(abs(b) < a / 16, -integral, POLYGAMMA(a, n=n) - POLYGAMMA(a + b, n=n))


POLYGAMMA: Op = ops.smooth(
    "polygamma",
    lambda x, *, n: np.asarray(_scipy().polygamma(n, x) if n else _scipy().psi(x), x.dtype),
    lambda x, y, *, n: POLYGAMMA(x, n=n + 1),
    decompose=_polygamma,
    singular=lambda x, y: _at_pole(x),
)


POLYGAMMA_DIFFERENCE: Op = ops.smooth(
    "polygamma_difference",
    np.errstate(all="ignore")(_polygamma_difference),
    lambda a, b, y, *, n: POLYGAMMA_DIFFERENCE(a, b, n=n + 1),
    lambda a, b, y, *, n: -POLYGAMMA(a + b, n=n + 1),
    decompose=_polygamma_difference,
)


def digamma(x: Array) -> Array:
    return POLYGAMMA(x, n=0)


UFUNCS["psi"] = digamma  # the ufunc's own name
GAMMALN: Op = _special("gammaln", _gammaln, lambda x, y: digamma(x), singular=lambda x, y: _at_pole(x))
_special("gamma", _gamma, lambda x, y: y * digamma(x), singular=lambda x, y: _at_pole(x))
_special(
    "betaln",
    _betaln,
    lambda a, b, y: POLYGAMMA_DIFFERENCE(a, b, n=0),
    lambda a, b, y: POLYGAMMA_DIFFERENCE(b, a, n=0),
    singular=lambda a, b, y: abs(y) == np.inf,
)

# Logistic functions and entropies


def _times_log(x: Array, log: Array, y: Array) -> Array:
    """``x * log``, where ``log`` is a logarithm of ``y``. It is 0 where ``x`` is 0, unless ``y`` is NaN."""
    return np.where((x == 0) & (y == y), 0, x * log)


def _logit(x: Array) -> Array:
    """``log(x / (1 - x))``. Near 0.5 the quotient is near 1, so ``log1p`` takes its excess over 1."""
    return np.where(x < 0.25, np.log(x / (1 - x)), np.log1p((2 * x - 1) / (1 - x)))


UFUNCS["expit"] = ops.SIGMOID
UFUNCS["log_expit"] = lambda x: -ops.SOFTPLUS(-x)
_special("logit", _logit, lambda x, y: 1 / (x * (1 - x)), singular=lambda x, y: (x == 0) | (x == 1))
_special(
    "xlogy",
    lambda x, y: _times_log(x, np.log(y), y),
    lambda x, y, _: np.log(y),
    lambda x, y, _: ops.SCALE(x, 1 / y),
    singular=lambda x, y, _: (y == 0) & (x != 0),
)
_special(
    "xlog1py",
    lambda x, y: _times_log(x, np.log1p(y), y),
    lambda x, y, _: np.log1p(y),
    lambda x, y, _: ops.SCALE(x, 1 / (1 + y)),
    singular=lambda x, y, _: (y == -1) & (x != 0),
)
