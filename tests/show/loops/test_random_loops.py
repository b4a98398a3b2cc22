"""Random loops whose iterations differ have the values and gradients of their unrolled form."""

import numpy as np
import pytest

import loopgrad as lg

T, H = 6, 2
STATEMENTS = [
    lambda w, x, h, c, hs: (np.tanh(w @ h + x), c),
    lambda w, x, h, c, hs: (h, 0.7 * c + np.sin(h * w[0])),
    lambda w, x, h, c, hs: (c * w[1], h),
    lambda w, x, h, c, hs: (h + 0.3 * hs[max(len(hs) - 2, 0)], c),
    lambda w, x, h, c, hs: (lg.stop_gradient(h), c),
    lambda w, x, h, c, hs: (h, np.zeros(H)),
    lambda w, x, h, c, hs: (h * lg.softmax(w @ c)[int(x[0] > 0)], c),
    # Where it is not run, its argument is often negative.
    lambda w, x, h, c, hs: (w @ np.sqrt(h) if np.all(h > 0) else h, c),
]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("seed", range(30))
def test_a_random_loop(seed):
    rng = np.random.default_rng(seed)
    program = [0, 1, *rng.integers(len(STATEMENTS), size=3)]
    runs = rng.random((T, len(program))) < rng.choice([0.3, 0.8, 1], len(program))
    runs[:, 0], is_scored = True, rng.random(T) < 0.7

    def loss(w, xs, h):
        c, hs, total = np.ones(H), [h], 0.0
        for t, x in enumerate(xs):
            for statement, is_run in zip(program, runs[t]):
                if is_run:
                    h, c = STATEMENTS[statement](w, x, h, c, hs)
            hs.append(h)
            if is_scored[t]:
                total = total + np.sum(h * c)
        return total + np.sum(np.stack(hs[-3:]) ** 2) + np.sum(c)

    args = rng.normal(size=(H, H)), rng.normal(size=(T, H)), rng.normal(size=H)
    work = lg.explain(loss, *args)
    np.testing.assert_allclose(work.value, loss(*args))
    for name, expected in zip(("w", "xs", "h"), lg.grad(loss, argnums=(0, 1, 2))(*args)):
        np.testing.assert_allclose(work[name].grad, expected, atol=1e-10)
    (flow,) = lg.gradient_flow(loss, *args)
    assert len(flow.norms) == T and np.isfinite(flow.norms).all()
