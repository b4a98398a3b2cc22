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
    assert np.ravel(random.threefry(k0, k1, index, 0x243F6A88)).tolist() == [0xC4923A9C, 0x483DF7A0]


@pytest.mark.quick_cases(5)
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
        (lambda: random.fold_in(KEY, 2**64), "only numbers"),
        (lambda: random.bernoulli(KEY, 1.5), "between 0 and 1"),
        (lambda: random.bernoulli(KEY, np.ones(3), (2,)), "broadcast"),
    ],
)
def test_mistakes(call, pattern):
    with refused(pattern):
        call()


def in_a_step(f):
    return lambda *args: lg.scan(lambda _, x: (None, f(*x)), None, tuple(np.asarray(x)[None] for x in args))[
        1
    ][0]


WAYS = pytest.mark.parametrize("way", [lambda f: f, lg.jit, in_a_step], ids=["eager", "jit", "in a step"])


@WAYS
def test_a_uniform_number_of_zero_is_no_hit_for_a_tiny_probability(way):
    n = 1 << 15
    key = random.key(46)
    assert random.uniform(key, n).min() == 0
    assert not way(lambda key: random.bernoulli(key, 1e-10, n))(key).any()
    assert way(lambda key: random.bernoulli(key, 2.0**-23, n))(key).sum() == 1


@WAYS
@pytest.mark.parametrize(("low", "high"), [(1000, 1001), (2**24 - 4, 2**24), (-3e38, 3e38)])
def test_uniform_numbers_stay_below_maxval(way, low, high):
    u = way(lambda key: random.uniform(key, 100_000, minval=low, maxval=high))(KEY)
    assert low <= u.min() and u.max() < high
    quarters = np.histogram(u.astype(float), 4, (low, high))[0] / u.size
    assert quarters == pytest.approx([0.25] * 4, abs=0.01)


def test_uniform_numbers_are_differentiated_by_their_bounds():
    gradient = lg.grad(lambda high: random.uniform(KEY, 1000, minval=2**24 - 4, maxval=high).sum())
    assert gradient(np.float32(2**24)) == pytest.approx(random.uniform(KEY, 1000).sum())


@WAYS
def test_each_number_of_64_bits_folds_into_a_key_of_its_own(way):
    numbers = [0, 1, 2**32 - 1, 2**32, 2**32 + 1, 2**62, -1]
    keys = [way(random.fold_in)(KEY, n).tolist() for n in numbers]
    assert keys == [random.fold_in(KEY, n).tolist() for n in numbers]
    assert len(set(map(tuple, keys))) == len(numbers)


@pytest.mark.slow
@WAYS
def test_probabilities_and_logits_that_mean_nothing_are_refused(way):
    for logits in ([0, np.nan, 1], [-np.inf] * 3):
        with pytest.raises(ValueError, match="NaN, or be -inf"):
            way(random.categorical)(KEY, np.array([logits, [0, 0, 0]]))
    for p in (np.nan, 1.5):
        with pytest.raises(ValueError, match="between 0 and 1"):
            way(random.bernoulli)(KEY, np.array([0.5, p]))


@pytest.mark.parametrize("size", [1e9, np.inf])
def test_equal_logits_are_drawn_equally_at_any_size(size):
    picks = random.categorical(KEY, np.tile(np.float32([size, 0, size]), (4000, 1)))
    assert np.bincount(picks) / 4000 == pytest.approx([0.5, 0, 0.5], abs=0.03)
