"""Flows and origins on the engine's random steps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import loopgrad as lg
from loopgrad import pytree
from loopgrad.show.nonfinite import find_origin
from tests.support import oracle
from tests.support.random_steps import generate

SEEDS = pytest.mark.parametrize("seed", [2, 3, 15])


@pytest.mark.quick_cases(1)
@SEEDS
@np.errstate(all="ignore")
def test_parts_add_up(seed):
    trial = generate(seed)
    weights = oracle.cast(trial.weights, np.float64)

    def loss(p):
        return oracle.score(trial.run(p, compiled=True, float32=np.float64))

    (flow,), grads = lg.gradient_flow(loss, weights), lg.grad(loss)(weights)
    for delta, own, carried in zip(*map(pytree.leaves, (flow.deltas, flow.own, flow.carried))):
        assert_allclose(own + carried, delta, atol=1e-9 * np.abs(delta).max(initial=1))
    for kind in "wr":
        for name, g in grads[kind].items():
            path = f"p['{kind}']['{name}']"
            total = flow.terms(path).sum(0) if path in flow.shares else 0
            assert_allclose(total, g, atol=1e-7 * np.abs(g).max(initial=1))
    assert flow.verdict
    assert all(len(value) == len(flow.norms) for value in flow.values.values())


@pytest.mark.quick_cases(2)
@SEEDS
@np.errstate(all="ignore")
def test_a_planted_nan_is_found_if_and_only_if_it_matters(seed):
    trial, rng = generate(seed), np.random.default_rng(seed)
    x = (trial.weights["x"] | trial.fixed["x"])["x0"]
    index = tuple(rng.integers(x.shape)) if x.size else ...
    x[index] = np.nan

    def loss(p):
        return oracle.score(trial.run(p, compiled=True))

    origin = find_origin(loss, trial.weights)
    finite = all(np.isfinite(leaf).all() for leaf in pytree.leaves(lg.value_and_grad(loss)(trial.weights)))
    assert (origin is None) == finite
    assert finite or (origin.step == index[0] and "already in" in str(origin)), str(origin)
