"""``loopgrad.jax.gradient_flow`` against ``lg.gradient_flow`` of the same model in NumPy."""

import numpy as np
import pytest

import loopgrad as lg

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402

from loopgrad.jax import gradient_flow, jit  # noqa: E402


def model(xp, library, scan, before):
    @library.custom_vjp
    def damped(x):
        return x

    damped.defvjp(lambda x: (x, None), lambda _, g: (g / 64,))

    def loss(p, xs):
        def step(h, x):
            return damped(xp.tanh(x + h @ p["w"])), None

        return xp.sum(scan(step, xp.zeros((2, 3), xs.dtype), before(xs * p["w"][0]))[0] ** 2)

    return loss


def test_it_follows_custom_rules_and_unknown_primitives_below_float32s_range():
    rng = np.random.default_rng(0)
    p, xs = {"w": rng.normal(0, 0.5, (3, 3)).astype("f4")}, rng.normal(size=(40, 2, 3)).astype("f4")
    in_jax = model(jnp, jax, jax.lax.scan, lambda x: jax.lax.reduce_precision(x, 8, 23))
    (ours,), (expected,) = (
        gradient_flow(jit(in_jax), p, xs),
        lg.gradient_flow(model(np, lg, lg.scan, np.copy), p, xs),
    )
    assert 0 < np.min(expected.norms) < 1e-60 and ours.reach == expected.reach
    np.testing.assert_allclose(ours.norms, expected.norms, rtol=1e-4)


@pytest.mark.slow
def test_a_scan_inside_a_step_and_a_solve():
    def loss(w, xp, scan):
        def step(h, _):
            h, _ = scan(lambda h, _: (xp.linalg.solve(w, h), None), h, xp.zeros(2))
            return h, None

        return scan(step, xp.ones(2), xp.zeros(5))[0].sum()

    w = np.array([[2.0, 0.5], [3.0, -1.0]])
    (ours,), (expected,) = gradient_flow(loss, w, jnp, jax.lax.scan), lg.gradient_flow(loss, w, np, lg.scan)
    np.testing.assert_allclose(ours.norms, expected.norms, rtol=1e-6)


def test_a_step_that_cannot_be_translated_is_refused_by_name():
    def loss(w):
        return jax.lax.scan(lambda h, _: (jax.lax.reduce_precision(w * h, 8, 23), None), w, length=3)[0]

    with pytest.raises(TypeError, match="reduce_precision"):
        gradient_flow(loss, 0.5)
