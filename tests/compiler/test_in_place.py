"""States that a step changes by index."""

import random

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import pytree
from tests.support import harness

T, B, H, N = 9, 5, 3, 4
WRITES = (
    "a[:, t % N] = h",
    "a[np.arange(B), i] = h",
    "a[:, t % N] += h",
    "b[:, :, (t + 1) % N] = h * x",
    "b[:, 1, t % N] = h[:, 0]",
    "a[:, np.stack([t, 2 * t]) % N] = np.stack([h, x], 1)",
)
READS = (
    "a[:, (t + 1) % N]",
    "a[np.arange(B), i]",
    "a[:, (t - np.arange(H)) % N, np.arange(H)]",
    "b[:, :, t % N]",
    "a[:, t % N] @ w",
    "b.sum(-1)",
    "old[:, t % N]",
    "a[:, 0]",
)


def random_step(seed):
    rng, lines = random.Random(seed), []
    for _ in range(rng.randint(2, 6)):
        lines.append(rng.choice(WRITES) if rng.random() < 0.5 else f"h = np.tanh(h + {rng.choice(READS)})")
    body = ["(h, old, b), (t, i, x) = state, inputs", "a, b, h = old.copy(), b.copy(), h @ w + x", *lines]
    source = "\n    ".join(["def step(w, state, inputs):", *body, f"return (h, a, b), {rng.choice('hhhab')}"])
    exec(source, scope := {"np": np, "B": B, "H": H, "N": N})
    return scope["step"], source


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", range(16))
def test_random_changes_give_the_loops_values_and_gradients(seed):
    (step, source), rng = random_step(seed), np.random.default_rng(seed)
    ids = rng.integers(N, size=(T, B))
    p = [rng.normal(size=shape) for shape in ((H, H), (B, H), (B, N, H), (B, H, N), (T, B, H))]

    def loss(p):
        results = lg.scan(lambda *args: step(p[0], *args), tuple(p[1:4]), (np.arange(T), ids, p[4]))
        return sum(np.sum(np.sin(x)) for x in pytree.leaves(results))

    with lg.interpreted():
        right = lg.value_and_grad(loss)(p)
    with harness.strain(seed):
        found = (lg.jit if seed % 4 == 0 else lambda f: f)(lg.value_and_grad(loss))(p)
    for a, b in zip(*map(pytree.leaves, (found, right)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-10, err_msg=source)


@pytest.mark.parametrize("rows", [(), (3,)])
def test_a_ring_buffer_is_never_copied(rows):
    def echo(gain, xs):
        def step(ring, inputs):
            (t, x), ring = inputs, ring.copy()
            ring[..., t % 777] = y = x + gain * ring[..., (t - 5) % 777]
            return ring, y

        return np.sum(lg.scan(step, np.zeros((*rows, 777)), (np.arange(len(xs)), xs))[1])

    f, xs = lg.jit(lg.grad(echo)), np.ones((12, *rows))
    assert f(0.5, xs) == np.prod(rows) * (7 + 2 * 2 * 0.5)
    assert "each step: loop over (777,)" not in f.program(0.5, xs).plan
