"""Loops whose state is not traced all the way: it is stopped, or is a plain number at some steps."""

import numpy as np
import pytest

import loopgrad as lg

T, H = 6, 3
RNG = np.random.default_rng(0)
XS, W, H0 = RNG.normal(size=(T, H)), RNG.normal(size=(H, H)) / 2, RNG.normal(size=H)


def flat(w, h, window, nudges=(0,) * T):
    total = 0.0
    for t, x in enumerate(XS):
        if t and t % window == 0:
            h = lg.stop_gradient(h)
        h = np.tanh(w @ h + x) + nudges[t]
        total += h @ h
    return total


def in_chunks(w, h, window):
    total = 0.0
    for start in range(0, T, window):
        for x in XS[start : start + window]:
            h = np.tanh(w @ h + x)
            total += h @ h
        h = lg.stop_gradient(h)
    return total


def true_deltas(window):
    return lg.grad(flat, argnums=3)(W, H0, window, np.zeros((T, H)))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("f", [flat, in_chunks])
@pytest.mark.parametrize("window", [4, 1, 2, 5])
def test_a_truncated_loop_has_a_delta_at_every_step(f, window):
    def loss(w):
        return f(w, H0, window)

    (flow,), work = lg.gradient_flow(loss, W), lg.explain(loss, W)
    np.testing.assert_allclose(flow.deltas, true_deltas(window))
    np.testing.assert_allclose(work["h"].grad, true_deltas(window))
    np.testing.assert_allclose(work["w"].grad, lg.grad(loss)(W))


@pytest.mark.slow
def test_the_steps_after_a_cut_count_although_they_depend_on_no_argument():
    def loss(h):
        total = 0.0
        for t, x in enumerate(XS):
            if t == 4:
                h = lg.stop_gradient(h)
            h = np.tanh(W @ h + x)
            total += h @ h
        return total

    np.testing.assert_allclose(lg.gradient_flow(loss, H0)[0].deltas, true_deltas(4))
    assert lg.explain(loss, H0).check({"h": true_deltas(4)}).passed


@pytest.mark.slow
def test_a_loop_that_only_logs_stopped_values_runs_once_and_gets_plain_arrays():
    log = []

    def loss(w):
        h = H0
        for x in XS:
            h = np.tanh(w @ h + x)
            log.append(lg.stop_gradient(h))
        return h @ h

    np.testing.assert_allclose(lg.gradient_flow(loss, W)[0].states, np.array(log))


@pytest.mark.slow
@pytest.mark.parametrize("xs", [(1, -3, 2, 1), (-1, 3, 2, 1), (1, 3, 2, -9)])
def test_a_variable_is_not_given_the_values_of_another(xs):
    def loss(w):
        h, total = 0.0, 0.0
        for x in xs:
            a = w * x + w * h
            h = max(0, a)
            total += (h - 1) ** 2
        return total

    with pytest.warns(UserWarning, match="h is a plain number at some steps"):
        work = lg.explain(loss, 0.5)
    assert np.min(work["h"].value) >= 0 > np.min(work["a"].value)
    assert "h[t]" not in work.text()
    np.testing.assert_allclose(work["w"].grad, lg.grad(loss)(0.5))


@pytest.mark.slow
def test_a_loop_without_a_flow_is_reported_beside_one_that_has_it():
    def attend(w, hs):
        for _ in range(8):
            hs.append(np.tanh(w @ np.mean(np.stack(hs), axis=0)))
        return np.sum(hs[-1])

    with pytest.warns(UserWarning, match="no flow for a loop in attend"):
        (flow,) = lg.gradient_flow(lambda w: flat(w, H0, T) + attend(w, [H0]), W)
    np.testing.assert_allclose(flow.deltas, true_deltas(T))


@pytest.mark.slow
def test_a_cell_in_a_plain_loop_is_named():
    def loss(cell):
        h = np.zeros((1, 2), np.float32)
        for x in XS.astype(np.float32)[:, None]:
            h, _ = cell.step(h, x)
        return np.sum(h)

    assert "GRU: " in lg.explain(loss, lg.nn.GRUCell(H, 2)).dot()
