"""Sizes and magnitudes that the random steps do not reach."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import loopgrad as lg
from tests.support.engine_fixtures import strict  # noqa: F401
from tests.support.oracle import assert_like_loop, normal

UNARY = "exp expm1 log log1p log2 log10 sqrt reciprocal floor sign sin cos tan arctan sinh cosh tanh"
CALLS = [f"np.{name}(a)" for name in UNARY.split()]
CALLS += [
    "lg.sigmoid(a)",
    "lg.softplus(a)",
    "a**b",
    "a**0.5",
    "a**7",
    "np.logaddexp(a, b)",
    "a % b",
    "a // b",
]
FUNCTIONS = {call: eval(f"lambda a, b: {call}") for call in CALLS}


@cache
def over_the_whole_range(dtype):
    """Each function in a step, on every exponent of the type, of both signs, and on the special values."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    exponents = np.concatenate([np.arange(info.minexp, info.maxexp), rng.integers(-4, 10, 2000)])
    a = np.ldexp(rng.uniform(1, 2, len(exponents)), exponents)
    special = [0, 1, -1, 2, -3, 0.5, -0.5, np.inf, -np.inf, np.nan]
    b = np.concatenate([rng.uniform(-3, 3, 2 * len(a)), np.tile(special, len(special))]).astype(dtype)
    a = np.concatenate([a, -a, np.repeat(special, len(special))]).astype(dtype)
    xs = a[None, :, None], b[None, :, None]
    _, ys = lg.scan(lambda _, x: (None, {call: f(*x) for call, f in FUNCTIONS.items()}), None, xs)
    return a, b, {call: y.ravel() for call, y in ys.items()}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("call", CALLS)
def test_a_function_at_any_magnitude(call, dtype):
    (a, b, ys), info = over_the_whole_range(dtype), np.finfo(dtype)
    expected = FUNCTIONS[call](a, b)
    slack = 4 * info.eps if "logaddexp" in call else 4 * info.tiny  # a sum may cancel; subnormals may be 0
    wrong = ~np.isclose(ys[call], expected, rtol=16 * info.eps, atol=slack, equal_nan=True)
    found = np.stack([a, b, ys[call], expected], axis=1)[wrong]
    assert len(found) == 0, f"a, b, ours and the right value:\n{found[:: 1 + len(found) // 8]}"


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("T", "B", "inputs", "H", "dtype"),
    [
        (9, 1, 3, 523, np.float32),
        (11, 29, 301, 523, np.float32),
        (3, 1001, 1, 127, np.float32),
        (5, 13, 70, 261, np.float64),
    ],
)
def test_wide_products(T, B, inputs, H, dtype, thread_count):
    def run(scan, p):
        def step(h, x):
            z, n = np.split(x @ p["wx"] + h @ p["wh"].T, 2, axis=-1)
            h = lg.sigmoid(z) * h + np.tanh(n)
            return h, h @ p["out"]

        return scan(step, p["h"], p["xs"])

    shapes = {"wx": (inputs, 2 * H), "wh": (2 * H, H), "out": (H, 67), "h": (B, H), "xs": (T, B, inputs)}
    p = {name: normal(*shape, dtype=dtype) / H**0.5 for name, shape in shapes.items()}
    assert_like_loop(run, p, 2e-5 if dtype is np.float32 else 1e-12)


def test_a_long_float32_sum_of_weight_gradients_stays_accurate():
    xs = np.full((200_000, 2, 3), 0.1, np.float32)

    def loss(p):
        return np.sum(lg.scan(lambda h, x: (0.5 * h + x @ p[0] + x * p[1] + x * p[2], h), 0 * xs[0], xs)[1])

    for gradient, copies in zip(
        lg.grad(loss)(tuple(np.ones(s, np.float32) for s in [(3, 3), 3, ()])), (1, 1, 3)
    ):
        np.testing.assert_allclose(gradient, copies * 200_000 * 2 * 0.1 * 2, rtol=1e-3)


def test_new_sizes_and_numbers_compile_nothing():
    def kernels():
        return {path for path in Path(os.environ["LOOPGRAD_CACHE"]).rglob("*") if path.is_file()}

    def gradient(T, B, rate):
        def loss(w):
            step = lambda h, x: (np.abs(h @ w * rate + x) ** (1 + rate), h)  # noqa: E731
            return np.sum(lg.scan(step, normal(B, 11) / 9, normal(T, B, 11) / 9)[1])

        return lg.grad(loss)(normal(11, 11) / 9)

    before = kernels()
    gradient(5, 3, 0.1)
    compiled = kernels()
    assert compiled > before
    for sizes in [(6, 3, 0.1), (5, 4, 0.1), (5, 3, 0.2), (300, 11, 0.3), (1, 100, 0.4)]:
        gradient(*sizes)
        assert kernels() == compiled, sizes


@pytest.mark.parametrize("shape", [(2000, 640), (1_280_000,), (3, 5001)])
def test_a_gradient_of_many_float32_terms_keeps_its_digits(shape):
    x = np.ones((*shape, 2), np.float32)
    found = lg.grad(lambda b: np.sum((x + b) * x * np.float32(0.1)))(np.zeros(2, np.float32))
    np.testing.assert_allclose(found, x.size / 20, rtol=1e-4)
    found = lg.grad(lambda w: np.sum((x[..., :1] / 10) @ w))(np.zeros((1, 2), np.float32))
    np.testing.assert_allclose(found, x.size / 20, rtol=1e-4)
