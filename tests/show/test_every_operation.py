"""Gradient flow and the search for a NaN, over every NumPy call and round every transformation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import loopgrad as lg
from loopgrad.show.nonfinite import find_origin
from tests.show.reader import check
from tests.support.numpy_calls import FAMILIES, function

H0, W, *XS = np.random.default_rng(0).uniform(0.7, 1.3, (5, 3, 4))


@pytest.mark.quick_cases(2)
@pytest.mark.filterwarnings("ignore:this scan is not compiled")
@pytest.mark.parametrize("family", FAMILIES)
def test_flow_is_the_gradient_of_a_nudge_to_each_state(family):
    calls = [function(call, np.float64) for call in FAMILIES[family]]

    def step(w, h, x):
        a = 1 + np.sin(h * w + x) / 3
        return 1 + np.sin(h + sum(np.mean(np.sin(g(a, x) * 1.0)) for g in calls)) / 3

    def loss(w):
        return np.sum(lg.scan(lambda h, x: (step(w, h, x),) * 2, H0, np.array(XS))[1] ** 2)

    def nudged(w, nudges):
        h, total = H0, 0
        for x, nudge in zip(XS, nudges):
            h = step(w, h, x) + nudge
            total = total + np.sum(h**2)
        return total

    (flow,), (g, deltas) = lg.gradient_flow(loss, W), lg.grad(nudged, (0, 1))(W, np.zeros((3, 3, 4)))
    assert_allclose(flow.deltas, deltas, atol=1e-9)
    assert_allclose(flow.own + flow.carried, deltas, atol=1e-9)
    if family != "boolean indexing":  # which runs as the plain loop
        assert_allclose(flow.terms("w").sum(0), g, atol=1e-9)


def spoiled(a, early=None, late=None):
    """``a`` with a NaN from ``log`` at the index ``early``, and then one from ``sqrt`` at ``late``."""
    signs = np.ones((2, *a.shape))
    for k, index in enumerate((early, late)):
        if index is not None:
            signs[k][index] = -1
    return (a + np.log(signs[0] * a / a)) * np.sqrt(signs[1] * a / a)


def check_blame(call):
    """Blame is checked through the call if a NaN can pass it, and beside the call if none can."""
    g = function(call, np.float64)

    def nans(early=None, late=None):
        return np.isnan(g(spoiled(W, early, late), spoiled(H0, early, late)) * 1.0)

    def result(a, b, early, late=None):
        return g(spoiled(a, early, late), spoiled(b, early, late)) * 1.0

    late = next((index for index in reversed(list(np.ndindex(W.shape))) if nans(late=index).any()), None)
    if late is None:  # a comparison, an index or nansum: the NaN that it swallows is never to blame
        origin = find_origin(
            lambda a, b: np.sum(result(a, b, (0, 1))) + spoiled(a, late=(2, 2))[2, 2], W, H0, argnums=(0, 1)
        )
        assert origin.operation == "sqrt", (call, str(origin))
        return
    early = (1, 0) if late == (0, 1) else (0, 1)
    both = nans(early, late)
    only_late = both & nans(late=late) & ~nans(early)
    if "solve_triangular" in call:  # the search takes a solve to mix all columns of its right-hand side
        only_late[...] = False
    mask = only_late if only_late.any() else both  # a call that mixes all entries may blame either
    origin = find_origin(
        lambda a, b: np.sum(np.where(mask, result(a, b, early, late), 0.0)), W, H0, argnums=(0, 1)
    )
    assert origin.operation in (["sqrt"] if only_late.any() else ["sqrt", "log"]), (call, str(origin))


# LAPACK's eigenvalue and singular value routines raise an error for a NaN, so no loss is reached through
# them.
@pytest.mark.quick_cases(22)
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "spectra"])
@np.errstate(all="ignore")
def test_of_two_nans_the_one_that_reaches_the_loss_is_blamed(family):
    for call in FAMILIES[family]:
        check_blame(call)


def rnn(w, xs, **options):
    def step(h, x):
        a = h @ w + np.log(x)
        h = np.tanh(a)
        return h, h

    return lg.scan(step, np.zeros(xs.shape[1:]), xs, **options)[1]


def settling(w, xs):
    def step(h, x):
        h = lg.scan(lambda g, _: (np.tanh(g @ w / 9 + h + np.log(x)), None), h, steps=2000)[0]
        return h, h

    return lg.scan(step, np.zeros(xs.shape[1:]), xs)[1]


def mapped_step(w, xs):
    step = lg.vmap(lambda h, x: (np.tanh(h @ w + np.log(x)),) * 2)
    return lg.scan(step, np.zeros(xs.shape[1:]), xs)[1]


ROUND = {
    "jit": lg.jit(rnn),
    "vmap": lg.vmap(rnn, (None, 1), 1),
    "vmap in a step": mapped_step,
    "a scan in a step": settling,
    "vmap with lengths": lambda w, xs: lg.vmap(lambda w: rnn(w, xs, lengths=[4, 3]))(np.stack([w, 2 * w])),
    "jvp": lambda w, xs: lg.jvp(lambda w: rnn(w, xs), (w,), (np.eye(3),))[1],
}


@pytest.mark.quick_cases(1)
@pytest.mark.filterwarnings("ignore:this scan is not compiled")
@pytest.mark.parametrize("name", ROUND)
def test_transformations_are_seen_through_or_refused_by_name(name):
    def loss(w, xs):
        return np.sum(ROUND[name](w, xs) ** 2)

    w, xs = W[:, :3] - 1, np.random.default_rng(0).uniform(0.5, 1, (4, 2, 3))
    work, g = lg.explain(loss, w, xs), lg.grad(loss)(w, xs)
    assert_allclose(work["w"].grad, g, atol=1e-12)
    assert check(work)[0] > 10
    if name in ("jit", "vmap"):
        assert_allclose(np.tanh(work["a"].value), rnn(w, xs), atol=1e-12)
    if name in ("vmap with lengths", "jvp"):
        with pytest.raises(TypeError, match=f"cannot follow the scan of step.*{name.split()[0]}"):
            lg.gradient_flow(loss, w, xs)
    else:
        assert_allclose(lg.gradient_flow(loss, w, xs)[0].terms("w").sum(0), g, atol=1e-12)
    xs[2, 1, 0] = -1
    origin = find_origin(lambda args: loss(*args), (w, xs))
    assert (origin.operation, origin.step) == ("log", 2) and "np.log(x)" in str(origin)
    assert origin.row == 1 or name == "a scan in a step"


def test_a_step_that_draws_from_a_key():
    def loss(w, key, xs):
        def step(state, x):
            key, used = lg.random.split(state[1])
            noise = lg.random.normal(used, (2,))
            h = np.tanh(w * state[0] + np.log(x) + noise) * lg.random.bernoulli(key, 0.9, (2,))
            return (h, key), h

        return np.sum(lg.scan(step, (np.ones(2), key), xs)[1] ** 2)

    args = 0.5, lg.random.key(0), np.ones((3, 2))
    work, g = lg.explain(loss, *args), lg.grad(loss)(*args)
    assert "noise[t] = normal(used[t])" in work.text() and check(work)[0] > 10
    assert_allclose([work["w"].grad, lg.gradient_flow(loss, *args)[0].terms("w").sum()], g)
    args[2][1, 1] = -1
    origin = find_origin(loss, *args)
    assert (origin.operation, origin.step) == ("log", 1)


@pytest.mark.slow
def test_a_complex_state(tmp_path):
    def loss(rate, xs):
        def step(h, x):
            h = rate * h + (1 - 2j) * np.log(x)
            return h, np.abs(h) ** 2

        return np.sum(lg.scan(step, np.zeros((2, 2), np.complex64), xs)[1])

    rate, xs = np.array([0.5 + 0.5j, 1e-5 - 0.9j], np.complex64), np.full((3, 2, 2), 2, np.float32)
    work, (flow,), g = lg.explain(loss, rate, xs), lg.gradient_flow(loss, rate, xs), lg.grad(loss)(rate, xs)
    assert_allclose([work["rate"].grad, flow.terms("rate").sum(0)], [g, g], rtol=1e-5)
    assert_allclose(flow.deltas[-1], 2 * flow.states[-1])
    assert_allclose(work["h"].grad, flow.deltas, rtol=1e-5)
    assert "0.5+0.5i" in str(work) and r"1 \times 10^{-5}-0.9i" in work.latex()
    assert "The slope of h is not written out" in work.text(matrix=True)
    assert "Complex values have numbers only" in work.html()
    flow.save(tmp_path / "flow.html")
    xs[1, 1, 0] = -1
    origin = find_origin(lambda args: loss(*args), (rate, xs))
    assert (origin.operation, origin.step, origin.row) == ("log", 1, 1)
