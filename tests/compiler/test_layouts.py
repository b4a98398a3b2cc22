"""Shapes that the compiler lays out or multiplies in a way of their own."""

import numpy as np
import pytest

import loopgrad as lg
from tests.support import harness, oracle
from tests.support.oracle import assert_same, normal


@pytest.mark.parametrize("seed", harness.seeds(range(8), quick=1))
def test_all_pairs_of_short_vectors(seed):
    """Such arrays are stored in planes. Every kind of reader must still find its entries."""
    N, D, rows = [17, 33][seed % 2], [3, 2, 4][seed % 3], [(), (2,)][seed // 4]

    def run(scan, p):
        def one_row(x, kick):
            d = x[None] - x[:, None] * p["scales"]
            weighted = np.where(d > p["scales"], d, np.sin(d) * p["masses"][:, None])
            forces = np.sum(weighted / (1 + np.sum(d * d, -1, keepdims=True)), 1)
            readers = [d.max(0), (d * p["whole"]).mean(1), d.reshape(N, -1)[2], d[3, :, 1], d[:2] @ p["mix"]]
            return x + 0.1 * forces + kick, [*readers, np.roll(d, 1, 1).sum((0, 2)), weighted]

        return scan(lg.vmap(one_row) if rows else one_row, p["x"], normal(3, *rows, N, D))

    shapes = {"x": (*rows, N, D), "scales": (D,), "masses": (N,), "whole": (N, N, D), "mix": (D, 5)}
    with harness.strain(seed), oracle.threads(5):
        oracle.assert_like_loop(run, {name: normal(*shape) for name, shape in shapes.items()})


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(6, 1003), (3, 2, 5), (8, 40_000)])
def test_a_few_long_rows_times_themselves(shape, dtype):
    def products(x):
        return x @ np.swapaxes(x, -1, -2), x[..., 1:, 1:] @ np.swapaxes(x[..., :-1], -1, -2)

    x = normal(*shape, dtype=dtype)
    with oracle.threads(3):
        assert_same(lg.jit(products)(x), products(x), 1e-5 if dtype == np.float32 else 1e-12)
        assert "product" not in lg.jit(products).program(x).plan
