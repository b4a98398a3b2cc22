"""``lg.random``: JAX's bits, the right distributions, and the same numbers wherever they are drawn."""

import numpy as np
import pytest
import scipy.stats

import loopgrad as lg
from loopgrad import random
from tests.support.engine_fixtures import strict  # noqa: F401
from tests.support.oracle import assert_like_loop, assert_same, loop, normal, one_by_one, refused

KEY = random.key(42)
FLOATS = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def test_threefry_gives_its_published_answer():
    k0, k1, index = np.array([[0x13198A2E], [0x03707344], [0x85A308D3]], np.uint32)
    assert np.ravel(random._threefry(k0, k1, index, 0x243F6A88)).tolist() == [0xC4923A9C, 0x483DF7A0]


@FLOATS
@pytest.mark.parametrize("seed", [0, -1, 2**40 + 5])
def test_keys_and_uniform_numbers_are_jaxs(seed, dtype):
    def draws(library, key):
        return key, library.split(key, 3), library.fold_in(key, 7), library.uniform(key, (2, 5), dtype)

    jax = pytest.importorskip("jax")
    with jax.enable_x64():
        assert_same(draws(random, random.key(seed)), draws(jax.random, jax.random.PRNGKey(seed)), 0)


@FLOATS
def test_distributions(dtype):
    n, p = 200_000, np.array([0.2, 0, 0.7, 0.1], dtype)
    u, z = random.uniform(KEY, n, dtype), random.normal(KEY, (n,), dtype)
    assert (u.dtype, z.dtype) == (dtype, dtype) and 0 <= u.min() < u.max() < 1
    assert min(scipy.stats.kstest(u, "uniform").pvalue, scipy.stats.kstest(z, "norm").pvalue) > 1e-3
    assert [z.var(), np.mean(z**4) / 3, 1 + np.mean(z[1:] * z[:-1])] == pytest.approx([1] * 3, abs=0.03)
    assert random.bernoulli(KEY, p, (n, 4)).mean(0) == pytest.approx(p, rel=0.03)
    picks = random.categorical(KEY, np.tile(np.log(p)[:, None], n), axis=0)
    assert np.bincount(picks) / n == pytest.approx(p, rel=0.03)
    assert_same(random.uniform(KEY, 5, dtype, -1, 3.0), 4 * u[:5] - 1, 1e-6)


@FLOATS
def test_the_logarithm_over_its_range(dtype):
    x = np.geomspace(2.0 ** (1 - 8 * np.dtype(dtype).itemsize), 1, 5000).astype(dtype)
    np.testing.assert_allclose(random._log(x), np.log(x.astype(np.longdouble)), 4 * np.finfo(dtype).eps)


@FLOATS
def test_a_step_draws_the_same_bits(dtype):
    logits = normal(5, 7, dtype=dtype)

    def step(key, t):
        key, a, b = random.split(key, 3)
        floats = random.normal(a, (5, 19), dtype), random.uniform(b, (), dtype)
        return key, (
            *floats,
            random.bernoulli(random.fold_in(a, t), 0.3, (5,)),
            random.categorical(b, logits),
        )

    assert_same(lg.scan(step, KEY, np.arange(40)), loop(step, KEY, np.arange(40)), 0)


def test_a_large_draw_begins_as_a_small_one(thread_count):
    assert_same(random.normal(KEY, (301, 301)).ravel()[:20_000], random.normal(KEY, 20_000), 0)


def test_under_vmap():
    f, keys = lambda key: random.normal(random.split(key)[1], (3, 2)), random.split(KEY, 4)
    assert_same(lg.vmap(f)(keys), one_by_one(f)(keys), 0)


@pytest.mark.parametrize("memory", [None, 0])
def test_the_backward_pass_meets_the_same_noise(memory):
    def run(scan, p):
        def step(state, _):
            key, used = random.split(state[1])
            h = np.tanh(state[0] @ p["w"] + p["sigma"] * random.normal(used, (4, 3), np.float64))
            return (lg.nn.dropout(h, 0.2, key), key), h

        return scan(step, (np.zeros((4, 3)), KEY), steps=9, memory=memory)

    assert_like_loop(run, {"w": normal(3, 3), "sigma": normal(3)})


def test_with_lengths_each_row_carries_a_key():
    def step(keys, _):
        return lg.vmap(lambda key: (random.split(key)[0], random.normal(key, 3)))(keys)

    keys, lengths = random.split(KEY, 2), [3, 1]
    expected = loop(step, keys, steps=3)[1] * lg.mask(lengths, 3)[..., None]
    assert_same(lg.scan(step, keys, steps=3, lengths=lengths)[1], expected, 0)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: random.key(0.5), "whole number"),
        (lambda: random.normal(0), r"lg\.random\.key"),
        (lambda: random.normal(random.split(KEY)), r"\(2, 2\).*vmap"),
        (lambda: random.normal(KEY, (), int), "float32 or float64"),
        (lambda: random.normal(KEY, (2**20, 2**20)), "at most"),
        (lambda: random.bernoulli(KEY, 1.5), "between 0 and 1"),
        (lambda: random.bernoulli(KEY, np.ones(3), (2,)), "broadcast"),
    ],
)
def test_mistakes(call, pattern):
    with refused(pattern):
        call()
