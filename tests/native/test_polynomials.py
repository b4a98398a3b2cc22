"""Each function of one number against extended precision, at every exponent."""

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.compiler.elementary import BOUNDS
from tests.native import harness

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


def test_each_function_is_within_its_bound(target, dtype):
    x = every_exponent(dtype)
    results = compiled(lambda x: {name: getattr(lg, name, EXACT[name])(x) for name in BOUNDS}, x)
    errors = {name: ulps(results[name][0], EXACT[name](x.astype(WIDER[dtype]))) for name in BOUNDS}
    assert not {name: (e.max(), x[e.argmax()]) for name, e in errors.items() if e.max() > BOUNDS[name]}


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
