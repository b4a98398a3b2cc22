"""Rolled, padded and joined arrays in a step, which a kernel reads where their pieces lie."""

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.compiler.target import host
from tests.support import harness, oracle
from tests.support.oracle import assert_same, normal


def random_shift(rng, shape):
    """A function of (array, another array) that keeps this shape, and only moves entries about."""
    axis, kind = rng.integers(len(shape)), rng.integers(7)
    length, distance = shape[axis], int(rng.integers(-2, 3))
    widths = rng.integers(0, 2, (len(shape), 2)).tolist()
    starts = [rng.integers(before + after + 1) for before, after in widths]
    crop = tuple(slice(start, start + size) for start, size in zip(starts, shape))
    head, tail = ((slice(None),) * axis + (part,) for part in (slice(length - 1), slice(length - 1, None)))
    return [
        lambda a, b: np.roll(a, distance, axis),
        lambda a, b: np.pad(a, widths)[crop],
        lambda a, b: np.pad(a, widths, constant_values=-0.5)[crop],
        lambda a, b: np.pad(a, widths, "wrap")[crop],
        lambda a, b: np.concatenate([b[tail], np.flip(a[head])], axis),
        lambda a, b: np.concatenate([b[tail], np.broadcast_to(a[tail], a[head].shape)], axis),
        lambda a, b: np.roll(a.T, distance, axis).T,
    ][kind]


@pytest.mark.parametrize("seed", harness.seeds(range(24), quick=2))
def test_random_stencils_have_the_loops_bits_and_gradients(seed):
    rng = np.random.default_rng(seed)
    shape = [(70,), (9, 21), (40, 3), (1, 33), (5, 8, 17), (16, 16), (12, 1, 9)][seed % 7]
    dtype = [np.float32, np.float64][rng.integers(2)]
    a, b, c, d, e = (random_shift(rng, shape) for _ in range(5))

    def one_row(h, x):
        return 0.5 * a(b(h, x), h) + c(x, h) * np.where(d(h > 0, x > 0), e(h, h), 0.25), a(h, x)

    rows = [(), (3,)][rng.integers(2)]
    step = lg.vmap(one_row) if rows else one_row
    inputs = normal(*rows, *shape, dtype=dtype), normal(4, *rows, *shape, dtype=dtype)
    with harness.strain(seed), oracle.threads(int(rng.choice([1, 2, 7]))):
        assert_same(lg.scan(step, *inputs), oracle.loop(step, *inputs), 0)
        oracle.assert_like_loop(lambda scan, inputs: scan(step, *inputs), inputs, 1e-5)


@pytest.mark.slow
def test_a_carry_that_changes_in_place_is_read_before_it_changes():
    def step(h, i):
        padded = np.pad(h, 1)
        new = h.copy()
        new[i] = padded[2:].sum()
        return new, padded[1:-1] * new + padded[:-2] * new

    inputs = normal(50), np.array([3, 49, 0, 3])
    assert_same(lg.scan(step, *inputs), oracle.loop(step, *inputs))


@pytest.mark.slow
@pytest.mark.skipif(not host().has_masked_loads, reason="this CPU copies shifted arrays")
def test_a_stencil_and_its_derivative_copy_no_shifted_array():
    def loss(u):
        def step(u, _):
            return np.pad(u, 1)[2:, 1:-1] + np.roll(u, 1, 1) + np.roll(u, 1, 0), None

        return np.sin(lg.scan(step, u, steps=3)[0]).sum()

    plan = lg.jit(lg.grad(loss)).program(normal(20, 30)).plan
    shapes = {line.split("loop over ")[1].split(":")[0] for line in plan.splitlines() if "each step" in line}
    assert shapes == {"(20, 30)"}
