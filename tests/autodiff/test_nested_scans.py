"""A scan inside a step, as a loop of its own."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.autodiff import scanning
from tests.autodiff.test_custom_rules import clip
from tests.support.oracle import (
    assert_like_loop,
    assert_same,
    curvature,
    direction,
    loop,
    loop_by_rows,
    normal,
    one_by_one,
    refused,
    results_and_gradients,
    score,
    slope,
)

T, B, H = 4, 3, 2
P = {"w": normal(H, H), "h": normal(B, H), "xs": normal(T, B, H)}


@pytest.fixture(autouse=True)
def never_unrolled(monkeypatch):
    monkeypatch.setattr(scanning, "MOST_UNROLLED", 0)


def outer_step(scan, w, **options):
    def step(h, x):
        def inner(state, k):
            h, clock = state
            return (np.tanh(h @ w + k * x + clock), clock + 0.1), np.sin(h)

        (h, _), ys = scan(inner, (h, 0.0), np.arange(3.0), **options)
        return h, (ys.mean(0), np.sum(h + w[0]))

    return step


def run(scan, p, **options):
    return scan(outer_step(scan, p["w"], **options), p["h"], p["xs"], **options)


@pytest.mark.parametrize(
    "options", [{}, {"reverse": True, "truncate": 2, "memory": 0}], ids=["plain", "options"]
)
def test_it_equals_two_python_loops(options):
    assert_like_loop(partial(run, **options), P)


def test_second_derivatives_jvp_and_vmap():
    f, plain, v = partial(run, lg.scan), partial(run, loop), direction(P)
    assert_same(*(curvature(lambda p, g=g: score(g(p)), P, v) for g in (f, plain)))
    assert_same(lg.jvp(f, (P,), (v,))[1], slope(plain, P, v), 1e-7)
    ws = normal(2, H, H)
    assert_same(lg.vmap(lambda w: f(P | {"w": w}))(ws), one_by_one(lambda w: plain(P | {"w": w}))(ws))


def test_an_inner_loop_may_have_any_length(monkeypatch):
    monkeypatch.undo()

    def loss(rate):
        relax = lambda h, x: lg.scan(lambda h, _: (h + rate * (x - h), None), h, steps=50_000)  # noqa: E731
        return lg.scan(relax, 0.0, np.ones(3))[0]

    n, rate = 150_000, 1e-5
    assert lg.value_and_grad(loss)(rate) == pytest.approx((1 - (1 - rate) ** n, n * (1 - rate) ** (n - 1)))


@pytest.mark.parametrize("mode", [nullcontext, lg.interpreted])
@pytest.mark.parametrize("options", [{}, {"reverse": True, "truncate": 2}], ids=["plain", "options"])
def test_with_lengths(options, mode):
    lengths = np.array([3, 0, 2])
    p = P | {"xs": np.where(lg.mask(lengths, T)[..., None], P["xs"], np.nan)}

    def by_rows(p):
        def step(h, x):
            h, (y, total) = outer_step(loop, p["w"])(h, x)
            return h, (y, total[None])

        h, (ys, totals) = loop_by_rows(lambda _: step, p["h"], p["xs"], lengths, **options)
        return h, (ys, totals.sum(1))

    with mode():
        found = results_and_gradients(
            lambda p: lg.scan(outer_step(lg.scan, p["w"]), p["h"], p["xs"], lengths=lengths, **options), p
        )
    assert_same(found, results_and_gradients(by_rows, p))


@pytest.mark.parametrize(
    "inner",
    [
        lambda s, _: ((s[0] - s[0].mean(0), s[1]), None),
        lambda s, _: ((s[0] + s[1], np.sum(s[0])), None),
        lambda s, _: (s, np.sum(s[0])),
    ],
)
def test_rows_that_meet_in_the_inner_loop_are_refused_with_lengths(inner):
    def step(h, _):
        (h, _), ys = lg.scan(inner, (h, 0.0), steps=3)
        return h, ys

    with refused("rows"):
        lg.scan(step, P["h"], steps=2, lengths=[2, 1, 0])


def test_each_step_may_give_the_inner_loop_other_lengths():
    def f(scan, p):
        def step(h, x):
            inner = lambda h, _: (np.tanh(h @ p["w"]), None)  # noqa: E731
            if scan is loop:
                return loop_by_rows(lambda _: inner, h + x[0], np.zeros((3, B)), x[1])
            return scan(inner, h + x[0], steps=3, lengths=x[1])

        return scan(step, p["h"], (p["xs"], np.arange(T * B).reshape(T, B) % 4))

    assert_like_loop(f, P)
    with refused("between 0 and T"):
        lg.scan(
            lambda h, n: lg.scan(lambda h, _: (h, None), h, steps=3, lengths=n), P["h"], np.full((2, B), 4)
        )


def test_a_step_may_take_the_gradient_of_an_inner_loop():
    def learn(scan, w):
        def loss(w, x):
            return np.sum(scan(lambda h, x: (np.tanh(h @ w + x), None), np.zeros(H), x)[0] ** 2)

        return scan(lambda w, x: (w - 0.1 * lg.grad(loss)(w, x), loss(w, x)), w, P["xs"])

    assert_like_loop(learn, P["w"])


def test_a_rule_in_an_inner_loop_on_closed_over_values_runs_in_each_step():
    def loss(w):
        twice = lambda: lg.scan(lambda c, _: (c + clip(w), None), 0.0, steps=2)[0]  # noqa: E731
        return lg.scan(lambda h, x: (h + twice() * x, None), 0.0, np.full(5, 3.0))[0]

    assert lg.grad(loss)(1.0) == 10


def test_gradient_flow_with_lengths_sees_what_it_sees_unrolled(monkeypatch):
    def loss(w):
        step = lambda h, x: (outer_step(lg.scan, w)(h, x)[0], None)  # noqa: E731
        return np.sum(lg.scan(step, P["h"], P["xs"], lengths=[4, 1, 2])[0])

    (nested,) = lg.gradient_flow(loss, P["w"])
    monkeypatch.undo()
    assert_same(nested.norms, lg.gradient_flow(loss, P["w"])[0].norms)
