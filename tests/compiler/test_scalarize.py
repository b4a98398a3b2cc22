"""Tiny stacked arrays are split into scalars, and give what NumPy's evaluator gives."""

import numpy as np
import pytest

import loopgrad as lg
from tests.support.oracle import assert_same, results_and_gradients


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def oscillator(w, state, x):
    def velocity(s):
        return np.stack([s[..., 1], -w[0] * s[..., 0] + w[1] * s[..., 2], s[..., 0] * s[..., 1]], -1)

    new = state + 0.1 * velocity(state + 0.05 * velocity(state)) + 0.1 * x * w
    return new, (new[..., ::-1], np.sum((new - x) ** 2, -1))


def swapping(w, state, x):
    """Entries change places, one is read whole by a product, and one array is padded."""
    turned = np.stack([state[..., 2], state[..., 0], state[..., 1]], -1)
    pair = np.stack([state[..., 0] * w[0], x[..., 1]], -1)
    padded = np.concatenate([np.zeros_like(x[..., :1]), pair], -1)
    return turned, (padded + turned, np.stack([x[..., 0], turned[..., 0], state[..., 1]], -1) @ w)


@pytest.mark.parametrize("step", [oscillator, swapping])
@pytest.mark.parametrize(
    ("rows", "options"), [((), {}), ((19,), {}), ((4,), {"lengths": np.array([3, 0, 5, 1])})]
)
def test_a_stacked_state_and_its_gradient(step, rows, options):
    def run(x):
        w, init, xs = x
        return lg.scan(lambda state, x: step(w, state, x), init, xs, **options)

    x = normal(3), normal(*rows, 3), normal(5, *rows, 3)
    with lg.interpreted():
        expected = results_and_gradients(run, x)
    assert_same(results_and_gradients(run, x), expected)


def test_a_stacked_state_runs_in_no_loop_over_its_entries():
    def loss(w, xs):
        return np.sum(lg.scan(lambda state, x: oscillator(w, state, x), np.ones(3), xs)[1][1])

    plan = str(lg.jit(lg.value_and_grad(loss)).program(normal(3), normal(5, 3)).plan)
    steps = [line for line in plan.splitlines() if "stage" in line]
    assert steps and all("loop over ():" in line for line in steps)
