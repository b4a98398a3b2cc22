"""Products and other reductions of matrices that each row has to itself."""

import numpy as np
import pytest

from tests.support import harness
from tests.support.oracle import assert_like_loop, normal


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("seed", range(8))
def test_tiles_of_any_size_give_the_loops_values_and_gradients(seed):
    m, k, n = np.random.default_rng(seed).choice([2, 3, 4, 7, 12, 19, 33, 64], 3)

    def run(scan, p):
        def step(P, x):
            terms = x[:, :, :, None] * P[:, None]
            return np.tanh(P + x.mT @ (x @ P) / (m * k)), (terms.max(axis=2), terms.sum(axis=(1, 2)))

        return scan(step, *p)

    with harness.strain(seed):
        assert_like_loop(run, (normal(3, k, n), normal(2, 3, m, k)))
