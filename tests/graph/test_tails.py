"""First and second slopes far out in the tails, and near the ends of each domain, against mpmath."""

from functools import cache

import mpmath
import numpy as np
import pytest
import scipy.special

import loopgrad as lg

mp = mpmath.mp
SMALL, LARGE = [1e-6, 1e-3, 0.3], [1.7, 2.1, 3.1, 5, 9, 30, 1e3, 1e4, 1e6]
POSITIVE = SMALL + LARGE
NEAR_ONE = [1 - x for x in SMALL]


def both_signs(points, most=np.inf):
    return [sign * x for x in points for sign in (1, -1) if x <= most]


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def betaln(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(mp.mpf(a) + b)


# An expression in x, the same in mpmath, and the points. mpmath has most functions under a name of its own.
CASES = {
    "np.exp(x)": (mp.exp, both_signs(POSITIVE, 30)),
    "np.exp2(x)": (lambda x: 2**x, both_signs(POSITIVE, 30)),
    "np.expm1(x)": (mp.expm1, both_signs(POSITIVE, 30)),
    "np.log(x)": (mp.log, POSITIVE),
    "np.log2(x)": (lambda x: mp.log(x, 2), POSITIVE),
    "np.log10(x)": (mp.log10, POSITIVE),
    "np.log1p(x)": (mp.log1p, POSITIVE + [-x for x in SMALL + NEAR_ONE]),
    "np.sqrt(x)": (mp.sqrt, POSITIVE),
    "np.cbrt(x)": (mp.cbrt, POSITIVE),
    "1 / x": (lambda x: 1 / x, both_signs(POSITIVE)),
    "x**2.5": (lambda x: x**2.5, POSITIVE),
    "1.5**x": (lambda x: mp.mpf(1.5) ** x, both_signs(POSITIVE, 30)),
    "np.sin(x)": (mp.sin, both_signs(POSITIVE)),
    "np.cos(x)": (mp.cos, both_signs(POSITIVE)),
    "np.tan(x)": (mp.tan, both_signs([*POSITIVE, 1.5707])),
    "np.sinc(x)": (mp.sincpi, both_signs([*SMALL, 0.16, 1.7, 9.3])),
    "np.sinh(x)": (mp.sinh, both_signs(POSITIVE, 30)),
    "np.cosh(x)": (mp.cosh, both_signs(POSITIVE, 30)),
    "np.tanh(x)": (mp.tanh, both_signs(POSITIVE, 30)),
    "np.arcsin(x)": (mp.asin, both_signs(SMALL + NEAR_ONE)),
    "np.arccos(x)": (mp.acos, both_signs(SMALL + NEAR_ONE)),
    "np.arctanh(x)": (mp.atanh, both_signs(SMALL + NEAR_ONE)),
    "np.arctan(x)": (mp.atan, both_signs(POSITIVE)),
    "np.arcsinh(x)": (mp.asinh, both_signs(POSITIVE)),
    "np.arccosh(x)": (mp.acosh, [1 + x for x in POSITIVE]),
    "np.arctan2(x, 2)": (lambda x: mp.atan2(x, 2), both_signs(POSITIVE)),
    "np.arctan2(2, x)": (lambda x: mp.atan2(2, x), both_signs(POSITIVE)),
    "np.hypot(x, 2)": (lambda x: mp.hypot(x, 2), both_signs(POSITIVE)),
    "np.logaddexp(x, 0)": (lambda x: mp.log1p(mp.exp(x)), both_signs(POSITIVE, 30)),
    "np.logaddexp2(x, 0)": (lambda x: mp.log(1 + 2**x, 2), both_signs(POSITIVE, 30)),
    "lg.softplus(x)": (lambda x: mp.log1p(mp.exp(x)), both_signs(POSITIVE, 30)),
    "lg.sigmoid(x)": (mp.sigmoid, both_signs(POSITIVE, 30)),
    "sp.log_expit(x)": (lambda x: -mp.log1p(mp.exp(-x)), both_signs(POSITIVE, 30)),
    "sp.logit(x)": (lambda x: mp.log(x / (1 - x)), SMALL + NEAR_ONE),
    "sp.erf(x)": (mp.erf, both_signs(POSITIVE, 5)),
    "sp.erfc(x)": (mp.erfc, both_signs(POSITIVE, 5)),
    "sp.erfcx(x)": (lambda x: mp.exp(x * x) * mp.erfc(x), POSITIVE + [-x for x in POSITIVE if x <= 5]),
    "sp.ndtr(x)": (mp.ncdf, both_signs(POSITIVE, 9)),
    "sp.log_ndtr(x)": (log_ndtr, [-x for x in POSITIVE] + [x for x in POSITIVE if x <= 5]),
    "sp.gammaln(x)": (lambda x: mp.log(abs(mp.gamma(x))), [*POSITIVE, -1e-3, -2.2, -30.3]),
    "sp.digamma(x)": (mp.digamma, [*POSITIVE, -1e-3, -2.2, -30.3]),
    "sp.betaln(x, 0.5)": (lambda x: betaln(x, 0.5), POSITIVE),
    "sp.betaln(2.0**-20, x)": (lambda x: betaln(2.0**-20, x), POSITIVE),
    "sp.betaln(x, 4096)": (lambda x: betaln(x, 4096), POSITIVE),
    "sp.xlogy(2, x)": (lambda x: 2 * mp.log(x), POSITIVE),
    "sp.xlog1py(2, x)": (lambda x: 2 * mp.log1p(x), POSITIVE),
}
# These slopes come from a value that has rounded to 1, or from its quotient, as the manual says. By the order
# of the slope, their error is relative to 1 and not to the slope itself.
SATURATING = {
    1: ("np.tanh", "lg.sigmoid"),
    2: ("np.tanh", "lg.sigmoid", "lg.softplus", "np.logaddexp", "sp.log_expit", "np.hypot"),
}
FUNCTIONS = [eval(f"lambda x: {call}", {"np": np, "lg": lg, "sp": scipy.special}) for call in CASES]


def points(dtype):
    """Points that both float types hold exactly."""
    return [np.float32(xs).astype(dtype) for _, xs in CASES.values()]


@cache
def right_slopes(k, order):
    f, _ = list(CASES.values())[k]
    with mp.workdps(60):
        return np.array([float(mp.diff(f, mp.mpf(float(x)), order)) for x in points(np.float32)[k]])


def outside(xs):
    return [f(x) for f, x in zip(FUNCTIONS, xs)]


def in_a_step(xs):
    return lg.scan(lambda xs, _: (xs, outside(xs)), xs, steps=1)[1]


@cache
def found_slopes(way, dtype):
    run = in_a_step if way == "in a step" else outside
    first = lg.grad(lambda xs: sum(np.sum(y) for y in run(xs)))

    def both(xs):
        return first(xs), lg.grad(lambda xs: sum(np.sum(g) for g in first(xs)))(xs)

    return (lg.jit(both) if way == "jit" else both)(points(dtype))


@pytest.mark.quick_cases(158)
@pytest.mark.parametrize(
    "way", ["eager", *[pytest.param(way, marks=pytest.mark.slow) for way in ("in a step", "jit")]]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("k", range(len(CASES)), ids=list(CASES))
def test_slopes(k, order, dtype, way):
    found, eps = found_slopes(way, dtype)[order - 1][k], np.finfo(dtype).eps
    floor = 4 * eps if list(CASES)[k].startswith(SATURATING[order]) else 0
    assert found.dtype == dtype
    np.testing.assert_allclose(
        found, right_slopes(k, order), rtol=(200 if order == 1 else 2000) * eps, atol=floor
    )
