"""The functions of ``scipy.special``. SciPy computes them eagerly, and is imported only once one is used.

Compiled, each is within ``BOUNDS[name]`` times the type's epsilon of its value. Where a function crosses 0
that is of the value or of 1, whichever is larger.
"""

import importlib
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from loopgrad.graph import ops
from loopgrad.graph.core import Op, Value
from loopgrad.graph.mathematics import odd, polynomial

BOUNDS = {
    "expit": 4, "logit": 4, "log_expit": 4, "erf": 8, "erfc": 16, "erfcx": 16, "ndtr": 16, "log_ndtr": 16,
    "gammaln": 16, "digamma": 16, "betaln": 32, "xlogy": 4, "xlog1py": 4,
}  # fmt: skip
ROOT_2, ROOT_PI = math.sqrt(2), math.sqrt(math.pi)
BERNOULLI = [1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510]  # B2, B4, ...
FAR = 9  # from here on, series in 1 / x with those numbers reach float64's precision

UFUNCS: dict[str, Callable[..., Value]] = {}
"""What each of SciPy's ufuncs does with traced values, by its name."""


def _scipy() -> Any:
    return importlib.import_module("scipy.special")


def _special(name: str, decompose: Callable[..., Value], *slopes: Callable[..., Value]) -> Op:
    op = ops.smooth(name, lambda *args: getattr(_scipy(), name)(*args), *slopes, decompose=decompose)
    UFUNCS[name] = op
    return op


def _terms(x: Value, double: int) -> int:
    """How many terms of a series the type needs, if float64 needs ``double``."""
    return double if x.dtype.itemsize > 4 else (double + 1) // 2


# The error function and its kin


def _gaussian(x: Value, factor: float) -> Value:
    """``exp(factor * x**2)``, for a power of two. The square is in two parts, the larger one exact."""
    x = np.minimum(abs(x), 40)
    head = np.floor(x * 64) / 64
    return np.exp(factor * head * head) * np.exp(factor * (x - head) * (x + head))


@cache
def _erfcx_series(terms: int) -> list[Any]:
    """``(1 + 2x) erfcx(x)`` as a polynomial in ``t = (x - 4) / (x + 4)``, from Chebyshev's points."""
    t = np.cos(np.pi * (np.arange(8 * terms) + 0.5) / (8 * terms))
    x = 4 * (1 + t) / (1 - t)
    values = (1 + 2 * x) * _scipy().erfcx(x)
    fit = Chebyshev.fit(t, values, terms - 1, [-1, 1])
    fit += Chebyshev.fit(t, values - fit(t), terms - 1, [-1, 1])  # the first fit's own rounding
    return fit.convert(kind=Polynomial).coef.tolist()


def _tail(x: Value) -> Value:
    """``erfcx(abs(x))``."""
    return polynomial(1 - 8 / (abs(x) + 4), _erfcx_series(_terms(x, 24))) / 2 / (0.5 + abs(x))


def _erfc(x: Value, factor: float = 1) -> Value:
    """``erfc(x * sqrt(factor))``."""
    small = _gaussian(x, -factor) * _tail(x * math.sqrt(factor))
    return np.where(x == 0, 1, np.where(x < 0, 2 - small, small))


def _erf(x: Value) -> Value:
    series = [2 / ROOT_PI * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(_terms(x, 19))]
    return np.where(x < 1, x * polynomial(x * x, series), 1 - np.exp(-x * x) * _tail(x))


def _log_ndtr(x: Value) -> Value:
    tail = _tail(x / ROOT_2) / 2
    return np.where(x < 0, np.log(tail) - x * (x / 2), np.log1p(-_gaussian(x, -0.5) * tail))


def _erfcx(x: Value) -> Value:
    return np.where(x < 0, 2 * _gaussian(x, 1) - _tail(x), _tail(x))


_special("erf", odd(_erf), lambda x, y: 2 / ROOT_PI * np.exp(-(x**2)))
_special("erfc", _erfc, lambda x, y: -2 / ROOT_PI * np.exp(-(x**2)))
ERFCX = _special("erfcx", _erfcx, lambda x, y: 2 * x * y - 2 / ROOT_PI)
_special("ndtr", lambda x: _erfc(-x, 0.5) / 2, lambda x, y: np.exp(-(x**2) / 2) / (ROOT_2 * ROOT_PI))
_special("log_ndtr", _log_ndtr, lambda x, y: ROOT_2 / ROOT_PI / ERFCX(-x / ROOT_2))

# The gamma function's logarithm and its derivatives


def _stirling(x: Value) -> Value:
    """What ``gammaln`` has beyond Stirling's formula."""
    series = [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(BERNOULLI[: _terms(x, 8)])]
    return polynomial(1 / (x * x), series) / x


def _positive_gammaln(x: Value) -> Value:
    """Taylor's series about 2, from which Gamma(x + 1) = x Gamma(x) leads to every small x."""
    whole = np.floor(x + 0.5)
    t = x - whole
    series = [1 - np.euler_gamma] + [(-1) ** k * _scipy().zetac(k) / k for k in range(2, _terms(x, 27))]
    factors = np.where(whole == 0, x * (1 + x), np.where(whole == 1, x, 1))
    for k in range(2, FAR):
        factors = np.where(k < whole, factors * (k + t), factors)
    log = np.log(np.where(x < FAR, factors, x))
    near = t * polynomial(t, series) + np.where(whole < 2, -log, log)
    return np.where(x < FAR, near, (x - 0.5) * (log - 1) + (math.log(2 * math.pi) - 1) / 2 + _stirling(x))


def _gammaln(x: Value) -> Value:
    y = _positive_gammaln(abs(x))
    reflected = -np.log(abs(np.sin(np.pi * (x - np.rint(x))) / np.pi)) - np.log(-x) - y
    return np.where(np.isinf(x), x, np.where(x < 0, reflected, y))


def _polygamma(x: Value, *, n: int) -> Value:
    """The series at ``x + FAR``, less what lies between; for negative x, by reflection."""
    z, sign = np.where(x < 0, 1 - x, x), (-1) ** (n + 1)
    far = z + (FAR + 2 * n)
    series = [b * math.factorial(2 * k + n + 1) / math.factorial(2 * k + 2) for k, b in enumerate(BERNOULLI)]
    rest = math.factorial(n) / 2 / far + polynomial(1 / (far * far), [0, *series[: _terms(x, 8)]])
    y = (math.factorial(n - 1) + rest) * math.prod([1 / far] * n) if n else rest - np.log(far)
    for k in reversed(range(FAR + 2 * n)):
        y = y + math.prod([1 / (z + k)] * (n + 1), start=math.factorial(n))
    slope = Polynomial([0, math.pi])  # of pi cot(pi x), n times, as a polynomial in the cotangent
    for _ in range(n):
        slope = slope.deriv() * Polynomial([-math.pi, 0, -math.pi])
    poles = polynomial(1 / np.tan(np.pi * (x - np.rint(x))), slope.coef.tolist())
    return np.where(x < 0, np.where((x == np.rint(x)) & (n == 0), np.nan, -y - poles), sign * y)


def _betaln(a: Value, b: Value) -> Value:
    small, large = np.minimum(a, b), np.maximum(a, b)
    total = small + large
    # With one large argument the last two terms nearly cancel, so Stirling's formula gives their difference.
    far = (
        small * (1 - np.log(total))
        - (large - 0.5) * np.log1p(small / large)
        + _stirling(large)
        - _stirling(total)
    )
    return GAMMALN(small) + np.where((large < FAR) | (total < FAR), GAMMALN(large) - GAMMALN(total), far)


POLYGAMMA: Op = ops.smooth(
    "polygamma",
    lambda x, *, n: np.asarray(_scipy().polygamma(n, x) if n else _scipy().psi(x), x.dtype),
    lambda x, y, *, n: POLYGAMMA(x, n=n + 1),
    decompose=_polygamma,
)
UFUNCS["psi"] = digamma = lambda x: POLYGAMMA(x, n=0)
GAMMALN = _special("gammaln", _gammaln, lambda x, y: digamma(x))
_special(
    "betaln",
    _betaln,
    lambda a, b, y: digamma(a) - digamma(a + b),
    lambda a, b, y: digamma(b) - digamma(a + b),
)

# Logistic functions and entropies


def _times(x: Value, log: Value, y: Value) -> Value:
    return np.where((x == 0) & (y == y), 0, x * log)


def _logit(x: Value) -> Value:
    return np.where(x < 0.25, np.log(x / (1 - x)), np.log1p((2 * x - 1) / (1 - x)))


UFUNCS["expit"] = ops.SIGMOID
UFUNCS["log_expit"] = lambda x: -ops.SOFTPLUS(-x)
_special("logit", _logit, lambda x, y: 1 / (x * (1 - x)))
_special(
    "xlogy",
    lambda x, y: _times(x, np.log(y), y),
    lambda x, y, _: np.log(y),
    lambda x, y, _: ops.SCALE(x, 1 / y),
)
_special(
    "xlog1py",
    lambda x, y: _times(x, np.log1p(y), y),
    lambda x, y, _: np.log1p(y),
    lambda x, y, _: ops.SCALE(x, 1 / (1 + y)),
)
