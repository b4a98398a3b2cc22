"""A custom rule that the Python loop's backward pass never calls is not called by the rolled loop either."""

import numpy as np
import pytest

import loopgrad as lg
from tests.support import random_loops
from tests.support.python_loops import cell, spike

shifted = lg.custom_vjp(lambda h: h)
shifted.defvjp(lambda h: (h, None), lambda _, g: (g + 0.01,))


def truncated(p, x):
    h = x[0]
    for t in range(len(x)):
        h = shifted(cell(p, h if t % 2 else lg.stop_gradient(h), x[t]))
    return h.sum(), None


def before_the_loop(p, x):
    h = shifted(x[0] @ p["V"])
    for x_t in x:
        y = cell(p, h, x_t)
        h = lg.stop_gradient(y)
    return y.sum(), None


def only_compared(p, x):
    h, ys = x[0], []
    for x_t in x:
        h = cell(p, h, x_t)
        ys.append(shifted(h))
    return np.sum(ys[-1] * np.sum(np.stack(ys) > 0)), None


def missing_data_in_aux(p, x):
    h, hs = x[0], []
    for t in range(len(x)):
        h = cell(p, h, x[t] * (np.nan if t > 10 else 1.0))
        h = h + spike(h)
        hs.append(h)
    return hs[10].sum(), np.stack(hs)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("f", [missing_data_in_aux, truncated, before_the_loop, only_compared])
def test_a_rule_that_no_cotangent_reaches_is_not_called(f):
    random_loops.check_one(lg.grad(f, has_aux=True), 24, 28)
