"""NumPy's large matrix product, as the measure of what the machine can do."""

import numpy as np


def product(case):
    a, b = np.random.default_rng(0).standard_normal((2, case.count, case.count), np.float32)
    out = np.empty_like(a)
    return lambda: np.matmul(a, b, out=out), lambda out: {"corner": out[0, 0]}
