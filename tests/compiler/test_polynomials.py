"""Each function of one number against extended precision, at every exponent."""

import mpmath
import numpy as np
import pytest
import scipy.special

import loopgrad as lg
from loopgrad.compiler.codegen.exp_log import BOUNDS
from loopgrad.graph import mathematics, special
from tests.support import harness

EXACT = {name: getattr(np, name, None) for name in BOUNDS}
EXACT["sigmoid"] = lambda x: 1 / (1 + np.exp(-x))
EXACT["softplus"] = lambda x: np.logaddexp(0, x)
WIDER = {np.float32: np.float64, np.float64: np.longdouble}


def every_exponent(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    spread = np.ldexp(
        rng.uniform(1, 1.999, (len(exponents), 400 if dtype == np.float32 else 20)), exponents[:, None]
    )
    edge = np.log(info.max)
    dense = [rng.uniform(0, high, 20_000) for high in (2, 20, 1.1 * edge)] + [np.arange(2000) * np.pi / 2]
    sizes = np.concatenate([spread.ravel(), *dense, [0, 1, info.max, np.inf, np.nan]]).astype(dtype)
    return np.concatenate([sizes, -sizes])


def compiled(f, *args):
    return lg.scan(lambda _, x: (None, f(*x)), None, tuple(x[None] for x in args))[1]


def ulps(found, exact):
    """Kernels flush subnormal results, so there any result that is as small counts as right."""
    info, rounded = np.finfo(found.dtype), exact.astype(found.dtype)
    same = (found == rounded) | (np.isnan(found) & np.isnan(exact))
    flushed = (abs(exact) < 1.001 * info.tiny) & (abs(found) < 1.001 * info.tiny)
    errors = abs(found - exact) / np.spacing(np.minimum(abs(rounded), info.max / 2))
    return np.where(same | flushed, 0, np.nan_to_num(errors, nan=np.inf))


@pytest.fixture(params=harness.runnable())
def target(request):
    with harness.using(harness.tuning(harness.runnable()[request.param])), np.errstate(all="ignore"):
        yield


@pytest.fixture(params=WIDER)
def dtype(request):
    if np.finfo(WIDER[request.param]).nmant <= np.finfo(request.param).nmant:
        pytest.skip("this machine has no wider float to compare with")
    return request.param


@pytest.mark.quick_cases(1)
def test_each_function_is_within_its_bound(target, dtype):
    x = every_exponent(dtype)
    results = compiled(lambda x: {name: getattr(lg, name, EXACT[name])(x) for name in BOUNDS}, x)
    errors = {name: ulps(results[name][0], EXACT[name](x.astype(WIDER[dtype]))) for name in BOUNDS}
    assert not {name: (e.max(), x[e.argmax()]) for name, e in errors.items() if e.max() > BOUNDS[name]}


@pytest.mark.quick_cases(3)
def test_powers_and_remainders(target, dtype):
    a, rng = every_exponent(dtype), np.random.default_rng(1)
    special = [0, 1, -1, 2, 3, -3, 0.5, np.inf, -np.inf, np.nan]
    b = np.where(rng.random(len(a)) < 0.3, rng.choice(special, len(a)), rng.uniform(-6, 6, len(a))).astype(
        dtype
    )
    grid = np.array(np.meshgrid([*special, -0.0], special), dtype).reshape(2, -1)
    a, b = np.concatenate([[a, b], grid], axis=1)
    power, (quotient, rest) = compiled(lambda a, b: (a**b, (a // b, a % b)), a, b)
    errors = ulps(power[0], a.astype(WIDER[dtype]) ** b)
    assert (errors <= (1 if dtype == np.float32 else 4 + np.nan_to_num(abs(b), posinf=0))).all()
    normal = ~(abs(a) < np.finfo(dtype).tiny * 2**60)
    np.testing.assert_array_equal(rest[0][normal], (a % b)[normal])
    np.testing.assert_array_equal(quotient[0][normal], (a // b)[normal])


DECOMPOSED = ["arcsin", "arccos", "arcsinh", "arccosh", "arctanh", "cbrt", "ceil", "trunc", "rint", "deg2rad"]


@pytest.mark.quick_cases(1)
@np.errstate(all="ignore")
def test_decomposed_functions_are_within_their_bound(dtype):
    x = np.concatenate([every_exponent(dtype), 1 + np.logspace(-17, 0, 2000) * [[1], [-1]]], None).astype(
        dtype
    )
    x = x[~(abs(x) < 2**10 * np.finfo(dtype).tiny) | (x == 0)]
    args = x, np.random.default_rng(0).permutation(x)
    functions = {name: getattr(np, name) for name in [*DECOMPOSED, "arctan2", "hypot"]}
    results = compiled(lambda *args: {name: f(*args[: f.nin]) for name, f in functions.items()}, *args)
    wide = [x.astype(WIDER[dtype]) for x in args]
    errors = {name: ulps(results[name][0], f(*wide[: f.nin])) for name, f in functions.items()}
    assert not {name: (e.max(), x[e.argmax()]) for name, e in errors.items() if e.max() > mathematics.BOUND}


def exact_special(name, *args):
    """With 40 digits, since SciPy's own errors are as large as ours."""
    mp = mpmath.mp
    functions = {
        "expit": lambda x: 1 / (1 + mp.exp(-x)),
        "logit": lambda x: mp.log(x / (1 - x)),
        "log_expit": lambda x: -mp.log1p(mp.exp(-x)),
        "erfcx": lambda x: mp.exp(x * x) * mp.erfc(x),
        "ndtr": mp.ncdf,
        "log_ndtr": lambda x: mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x)),
        "ndtri": lambda p: mp.findroot(lambda x: mp.log(mp.ncdf(x) / p), scipy.special.ndtri(float(p))),
        "gammaln": lambda x: mp.loggamma(x).real,
        "betaln": lambda a, b: mp.log(mp.beta(a, b)),
        "xlogy": lambda x, y: x * mp.log(y),
        "xlog1py": lambda x, y: x * mp.log1p(y),
    }
    f = functions.get(name) or getattr(mp, name)
    with mp.workdps(40):
        return np.array([float(f(*[mp.mpf(float(x)) for x in point])) for point in zip(*args)])


@pytest.mark.quick_cases(1)
@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", WIDER)
def test_special_functions_are_within_their_bounds(dtype):
    rng, n = np.random.default_rng(0), 600
    positive = np.concatenate([rng.uniform(0, 12, n // 2), 10 ** rng.uniform(-8, 8, n // 2)])
    line = np.concatenate(
        [rng.uniform(-4, 4, n // 2), rng.uniform(-40, 40, n // 3), 10 ** rng.uniform(-8, 3, n // 6)]
    )
    pair, both = (positive, rng.permutation(positive)), (np.where(np.arange(n) % 4, positive, line),)
    points = dict.fromkeys(special.BOUNDS, (line,)) | {"logit": (rng.uniform(0, 1, n) ** 2,)}
    points |= {"gammaln": both, "digamma": both, "betaln": pair, "xlogy": pair, "xlog1py": pair}
    tails = np.concatenate(
        [rng.uniform(0, 1, n // 2), np.finfo(dtype).tiny ** rng.uniform(0, 1, n // 2) ** 3]
    )
    points |= {
        "ndtri": (tails,),
        "erfinv": (np.clip(line / 4 * (abs(line) < 4) + (line > 4) * (1 - tails), -1, 1),),
    }
    points |= {"gamma": (line / 1.3 if dtype == np.float32 else 4 * line,)}
    points = {name: [x.astype(dtype) for x in args] for name, args in points.items()}
    edges = np.array([0, 1, 2, -1, -2, 0.5, np.inf, -np.inf, np.nan], dtype)

    def step(_, given):
        return None, {name: getattr(scipy.special, name)(*args) for name, args in given.items()}

    given = {name: [np.append(x, edges)[None] for x in args] for name, args in points.items()}
    worst = {}
    for name, (found,) in lg.scan(step, None, given)[1].items():
        exact = exact_special(name, *points[name])
        size = np.maximum(
            abs(exact),
            1 if name in ("gammaln", "digamma", "betaln") else np.finfo(dtype).tiny / np.finfo(dtype).eps,
        )
        if name == "gamma":
            size *= np.maximum(abs(scipy.special.gammaln(*points[name])), 1)
        errors = np.where(
            found[:n] == exact.astype(dtype), 0, abs(found[:n] - exact) / size / np.finfo(dtype).eps
        )
        worst[name] = errors.max()
        if len(points[name]) == 1:
            np.testing.assert_allclose(found[n:], getattr(scipy.special, name)(edges), 1e-6, err_msg=name)
    assert not {name: error for name, error in worst.items() if not error <= special.BOUNDS[name]}
