"""``custom_vjp`` means the same inside a step as outside it, and as in JAX."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import loopgrad as lg
from tests.support.oracle import assert_like_loop, assert_same, curvature, direction, loop, normal, refused


def custom(f, fwd, bwd, library=lg):
    function = library.custom_vjp(f)
    function.defvjp(lambda *args: fwd(function, *args), bwd)
    return function


clip = custom(lambda x: x, lambda f, x: (x, None), lambda _, g: (np.clip(g, -1, 1),))
rounds = custom(lambda x: x, lambda f, x: (np.round(x), None), lambda _, g: (g,))
MODES = pytest.mark.parametrize("mode", [nullcontext, lg.interpreted])


@MODES
@pytest.mark.parametrize(
    ("use", "gradient"),
    [
        (clip, 5),
        (lambda w: clip(2 * w), 10),
        (lambda w: 0.1 * clip(w), 1.5),
        (lambda w: clip(0.1 * clip(w)), 0.5),
        (lambda w: lg.scan(lambda c, _: (c + clip(w), None), 0.0, steps=2)[0], 10),
    ],
)
def test_a_rule_on_a_closed_over_weight_runs_in_each_step(use, gradient, mode):
    def loss(w):
        return lg.scan(lambda h, x: (h + use(w) * x, None), 0.0, np.full(5, 3.0))[0]

    with mode():
        assert lg.grad(loss)(1.0) == pytest.approx(gradient)


@MODES
def test_a_rule_on_a_weight_gets_the_sum_over_the_running_rows(mode):
    def loss(w):
        step = lambda h, x: (h + clip(w) * x, None)  # noqa: E731
        return np.sum(lg.scan(step, np.zeros(3), np.full((4, 3), 0.4), lengths=[3, 2, 1])[0])

    with mode():
        assert lg.grad(loss)(1.0) == pytest.approx(1 + 0.8 + 0.4)


@MODES
@pytest.mark.parametrize("memory", [None, 0])
def test_under_grad_the_value_comes_from_the_forward_rule(memory, mode):
    def loss(w):
        return lg.scan(lambda h, x: (h + rounds(w * x) ** 2, None), 0.0, np.ones(3), memory=memory)[0]

    with mode():
        assert loss(1.4) == pytest.approx(5.88)
        assert lg.value_and_grad(loss)(1.4) == (3, 6)


def test_recomputation_starts_from_the_forward_rules_states():
    def run(scan, w):
        return scan(lambda h, x: (np.sin(h) + rounds(w * x), h), np.zeros(2), 3 * normal(9, 2), memory=0)[1]

    actual, expected = (lg.value_and_grad(lambda w, s=s: run(s, w).sum())(1.4) for s in (lg.scan, loop))
    assert_same(actual, expected)


def rules(xp, library):
    """Each backward rule differs from the true slope."""
    make = partial(custom, library=library)
    return {
        "fwd calls f": make(xp.sin, lambda f, x: (f(x), x), lambda x, g: (g / (1 + x * x),)),
        "fwd does not": make(xp.sin, lambda f, x: (xp.sin(x), x), lambda x, g: (g / (1 + x * x),)),
        "fwd differs": make(xp.sin, lambda f, x: (xp.tanh(x), xp.exp(-x * x)), lambda s, g: (g * s,)),
        "the value is saved": make(xp.tanh, lambda f, x: (f(x),) * 2, lambda y, g: (g * (2 - y),)),
    }


@pytest.mark.parametrize("name", rules(np, lg))
@pytest.mark.slow
def test_second_derivatives_are_the_loops_and_jaxs(name):
    def loss(p, scan, f, xp=np):
        step = lambda h, x: (f(h @ p["w"] + x) * f(p["b"]), h)  # noqa: E731
        final, ys = scan(step, p["h"], normal(4, 2, 3))
        return xp.sum(final**2) + xp.sum(xp.cos(ys))

    p, f = {"w": normal(3, 3), "b": normal(3), "h": normal(2, 3)}, rules(np, lg)[name]
    v = direction(p)
    inside, outside = (partial(loss, scan=scan, f=f) for scan in (lg.scan, loop))
    found = lg.value_and_grad(inside)(p), curvature(inside, p, v)
    assert_same(found, (lg.value_and_grad(outside)(p), curvature(outside, p, v)))

    jax = pytest.importorskip("jax")
    with jax.enable_x64():
        theirs = partial(loss, scan=jax.lax.scan, f=rules(jax.numpy, jax)[name], xp=jax.numpy)
        along = jax.grad(lambda p: sum((g * v[k]).sum() for k, g in jax.grad(theirs)(p).items()))
        assert_same(found, (jax.value_and_grad(theirs)(p), along(p)))


def test_the_third_derivative_uses_the_rule_and_the_fourth_is_refused():
    def third(scan):
        f = rules(np, lg)["fwd calls f"]
        return lg.grad(lg.grad(lg.grad(lambda w: scan(lambda h, _: (f(w * h), None), w, steps=2)[0] ** 2)))

    assert_same(third(lg.scan)(0.7), third(loop)(0.7))
    with refused("order 3"):
        lg.grad(third(lg.scan))(0.7)


def test_a_pullback_may_be_saved():
    f = custom(np.sin, lambda f, x: lg.vjp(np.sin, x), lambda pull, g: pull(3 * g))
    assert_like_loop(lambda scan, w: scan(lambda h, x: (f(w * h + x), h), w, normal(4, 2)), normal(2))


def test_rows_past_their_length_do_not_count_in_a_rule_that_sums():
    total = custom(np.sum, lambda f, x: (f(x), x.shape), lambda shape, g: (np.broadcast_to(g, shape),))

    def loss(b):
        return lg.scan(lambda h, _: (h, total(h + b)), np.ones(3), steps=3, lengths=[3, 1, 0])[1].sum()

    assert lg.grad(loss)(1.0) == 4


def test_a_forward_rule_of_another_shape_is_refused():
    f = custom(np.sin, lambda f, x: (np.sum(x), None), lambda _, g: (None,))
    with refused("forward rule of sin"):
        lg.scan(lambda h, _: (f(h), None), np.ones(2), steps=2)
