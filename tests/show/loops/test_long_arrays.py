"""``gradient_flow`` of a loop that fills a long array and reads it back, whose writes are deferred."""

import tracemalloc

import numpy as np
import pytest

import loopgrad as lg

pytestmark = pytest.mark.slow
H = 4
W = np.random.default_rng(0).normal(size=(H, H)) / 2


def by_rows(w, nudges):
    h = np.zeros_like(w, shape=(len(nudges) + 1, len(w)))
    for t, z in enumerate(nudges):
        h[t + 1] = np.tanh(w @ h[t] + np.sin(t + 1)) + z
    return np.sum(h**2)


def by_columns(w, nudges):
    h, total = np.zeros_like(w, shape=(len(w), len(nudges) + 1)), 0.0
    for t, z in enumerate(nudges):
        h[:, t] = np.tanh(w @ h[:, t - 1] + np.sin(t + 1)) + z
        total += np.sum(h[:, t] ** 2)
    return total


def in_place(w, nudges):
    h = np.ones_like(w, shape=(len(nudges) + 1, len(w)))
    for t, z in enumerate(nudges):
        h[t + 1] = h[t]
        h[t + 1] += np.tanh(w @ h[t]) / 9 + z
    return np.sum(h[-1] ** 2)


def through_a_variable(w, nudges):
    h, hs = np.ones(len(w)), np.zeros_like(w, shape=nudges.shape)
    for t, z in enumerate(nudges):
        hs[t] = np.tanh(w @ h) + z
        h = hs[t]
    return np.sum(hs**2)


@pytest.mark.parametrize("f", [by_rows, by_columns, in_place, through_a_variable])
def test_every_row_has_its_delta(f):
    zeros = np.zeros((20, H))
    (flow,) = lg.gradient_flow(f, W, zeros)
    np.testing.assert_allclose(flow.deltas, lg.grad(f, argnums=(0, 1))(W, zeros)[1], atol=1e-12)


def test_memory_grows_no_faster_than_the_loop():
    def peak(steps):
        tracemalloc.start()
        try:
            lg.gradient_flow(by_rows, np.eye(64) / 2, np.zeros((steps, 64)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(20)
    assert peak(140) < 2.5 * peak(70)
