"""Rows that share their ids run in bundles, and give what NumPy's evaluator gives."""

import numpy as np
import pytest

import loopgrad as lg
from tests.support.oracle import assert_same, cast, results_and_gradients

NODES, EDGES, T = 9, 150, 3
SOURCES, TARGETS = np.random.default_rng(0).integers(NODES, size=(2, EDGES))


def network(x):
    """Messages along edges, with a weight for each edge, a gain for each row and a dense layer."""
    w, gains, dense, init, xs = x

    def step(h, x):
        received = np.zeros_like(h)
        np.add.at(received, (slice(None), TARGETS), w * np.sin(h[:, SOURCES] - h[:, TARGETS]))
        h = np.tanh(np.roll(h, 1, 1) @ dense + gains * received / 9 + np.cumsum(x, 1))
        h[:, [1, 4]] = h.max(1, keepdims=True)
        return h, (h[:, ::2], h.sum(0))

    return lg.scan(step, init, xs)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("rows", "size", "dtype"), [(32, 16, np.float32), (7, 7, np.float64)])
def test_a_graph_network_and_its_gradient(rows, size, dtype):
    shapes = (EDGES,), (rows, 1), (NODES, NODES), (rows, NODES), (T, rows, NODES)
    x = cast([np.random.default_rng(1).standard_normal(shape) / 3 for shape in shapes], dtype)
    plan = str(lg.jit(lg.grad(lambda x: network(x)[0].sum())).program(x).plan)
    assert plan.count(f"loop over ({EDGES}, {size})") >= 2  # forward and backward
    with lg.interpreted():
        expected = results_and_gradients(network, x)
    assert_same(results_and_gradients(network, x), expected, 1e-4 if dtype == np.float32 else 1e-10)
