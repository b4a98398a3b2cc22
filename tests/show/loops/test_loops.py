"""Plain Python loops under ``explain``, ``gradient_flow`` and the search for a NaN."""

import sys

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.show.nonfinite import find_origin
from tests.show.loops import textbook

T, H = 7, 3
RNG = np.random.default_rng(0)
XS, W, IDS = RNG.normal(size=(T, H)), RNG.normal(size=(H, H)) / 2, [2, 0, 0, 1, 2, 1, 1]


def backward(f):
    return lg.explain(f, **textbook.WEIGHTS).text(["Backward"])


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("f", textbook.LOOPS)
def test_a_textbook_loop_has_the_figures_of_its_scan(f):
    work, expected = lg.explain(f, **textbook.WEIGHTS), lg.explain(textbook.with_scan, **textbook.WEIGHTS)
    for name in ("H", "O", "L", *textbook.WEIGHTS):
        np.testing.assert_allclose(work[name].value, expected[name].value)
        np.testing.assert_allclose(work[name].grad, expected[name].grad)
    np.testing.assert_allclose(work["H"].grad, [-0.634360, -0.069837, -1.076809], atol=1e-6)
    (flow,) = lg.gradient_flow(lambda weights: f(**weights), textbook.WEIGHTS)
    np.testing.assert_allclose(flow.deltas, expected["H"].grad)
    np.testing.assert_allclose(flow.carried, [-0.042722, -0.861325, 0], atol=1e-6)
    assert flow.title == f"loop in {f.__name__}"


@pytest.mark.slow
@pytest.mark.parametrize("f", textbook.LOOPS[:-1])
def test_a_textbook_loop_has_the_recursion_of_its_scan(f):
    def recursion(text):
        return [line for line in text.splitlines() if line.lstrip().startswith("δ")]

    assert recursion(backward(f)) == recursion(backward(textbook.with_scan)) != []


@pytest.mark.slow
def test_a_loop_that_stacks_its_outputs_has_the_very_page_of_its_scan():
    pytest.importorskip("fontTools")
    plain, scan = (lg.explain(f, **textbook.WEIGHTS) for f in (textbook.stacked, textbook.with_scan))
    assert plain.text() == scan.text()
    assert plain.svg(unroll=True) == scan.svg(unroll=True)
    plain.title = scan.title
    assert plain.html() == scan.html()


@pytest.mark.slow
@pytest.mark.parametrize("f", textbook.LOOPS)
def test_the_deltas_of_a_textbook_loop_are_marked(f):
    work = lg.explain(f, **textbook.WEIGHTS)
    assert work.check({"H": [-0.634360, -0.069837, -1.076809], "w_H": -0.550972, "L": 1}).passed
    assert work.check({"H": [-0.591638, 0.791488, -1.076809], "w2": 0.052697}).wrong == ["H"]


def test_containers_and_histories_keep_every_value():
    work = lg.explain(textbook.in_lists, **textbook.WEIGHTS)
    assert work["Hs"].grad[0] is None
    np.testing.assert_allclose(work["Hs"].grad[1:], work["H"].grad)
    assert work.check({"Hs": [None, *work["H"].grad]}).passed
    work = lg.explain(textbook.running_total, **textbook.WEIGHTS)
    np.testing.assert_allclose([H.grad for H in work.history("H")], work["H"].grad)
    np.testing.assert_allclose([L.value for L in work.history("L")], np.cumsum(work["l"].value))


@lg.custom_vjp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, g: (g / (1 + abs(v)) ** 2,))

# Each is a step from (w, t, the states so far) to the next state.
STEPS = {
    "plain": lambda w, t, hs: np.tanh(w @ hs[-1] + XS[t]),
    "leaky": lambda w, t, hs: 0.9 * hs[-1] + XS[t] + np.sin(w @ XS[t]),
    "joined": lambda w, t, hs: np.tanh(np.concatenate([w, w], 1) @ np.concatenate([XS[t], hs[-1]])),
    "first differs": lambda w, t, hs: np.tanh(w @ hs[-1] + XS[t]) if t else w[0] * 2,
    "middle differs": lambda w, t, hs: np.tanh(w @ hs[-1] + XS[t]) if t != 3 else np.cos(hs[-1] * w[1]),
    "last differs": lambda w, t, hs: np.tanh(w @ hs[-1] * (t + 1) + (XS[t] if t < T - 1 else w[2])),
    "truncated": lambda w, t, hs: np.tanh(w @ (hs[-1] if t % 3 else lg.stop_gradient(hs[-1])) + XS[t]),
    "two lags": lambda w, t, hs: np.tanh(w @ hs[-1] - w[0] * hs[max(t - 1, 0)] + XS[t]),
    "looked up": lambda w, t, hs: np.tanh(w[IDS[t]] + w @ hs[-1]) * lg.softmax(w @ hs[-1])[IDS[t]],
    "where": lambda w, t, hs: np.where(w @ hs[-1] > 0, w @ hs[-1], XS[t]),
    "surrogate": lambda w, t, hs: w @ hs[-1] + XS[t] - spike(w @ hs[-1]),
    "substeps": lambda w, t, hs: sum(np.tanh(w @ hs[-1] + XS[t] / k) for k in range(1, 4)),
    "branch on a value": lambda w, t, hs: w @ hs[-1] + XS[t] if hs[-1][0] > 0.2 else np.sin(w @ hs[-1] + 1),
}


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("washout", [0, 2])
@pytest.mark.parametrize("name", STEPS)
def test_every_step_has_its_delta_however_the_iterations_differ(name, washout):
    def loss(w, nudges=None):
        hs, total = [np.full(H, 0.5)], 0.0
        for t in range(T):
            h = STEPS[name](w, t, hs)
            hs.append(h if nudges is None else h + nudges[t])
            if t >= washout:
                total += np.sum((hs[-1] - XS[t]) ** 2)
        return total

    deltas = lg.grad(loss, argnums=1)(W, np.zeros((T, H)))
    work = lg.explain(loss, W)
    np.testing.assert_allclose(work.value, loss(W))
    np.testing.assert_allclose(work["w"].grad, lg.grad(loss)(W), atol=1e-12)
    np.testing.assert_allclose(work["h"].grad, deltas, atol=1e-12)
    assert "δ" in work.text()
    (flow,) = lg.gradient_flow(loss, W)
    np.testing.assert_allclose(flow.deltas["h"] if name == "two lags" else flow.deltas, deltas, atol=1e-12)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_array_that_is_filled_in_the_loop_can_be_read_after_it(axis):
    def loss(w):
        hs = np.zeros_like(w, shape=(H, T + 1) if axis else (T + 1, H))
        for t in range(T):
            if axis:
                hs[:, t + 1] = np.tanh(w @ hs[:, t] + XS[t])
            else:
                hs[t + 1] = np.tanh(w @ hs[t] + XS[t])
        return np.sum(hs**2)

    def with_scan(w):
        return np.sum(lg.scan(lambda h, x: (np.tanh(w @ h + x),) * 2, np.zeros(H), XS)[1] ** 2)

    (flow,), (expected,) = lg.gradient_flow(loss, W), lg.gradient_flow(with_scan, W)
    np.testing.assert_allclose(flow.deltas, expected.deltas)
    np.testing.assert_allclose(lg.explain(loss, W)["h"].grad, expected.deltas)


def test_a_state_that_starts_as_a_plain_number_needs_no_variant():
    def leaky(w):
        h = 2.0
        for x in XS[:, 0]:
            h = 0.5 * h + w * x
        return h

    text = lg.explain(leaky, 3.0).text()
    assert "h[t] = 0.5 h[t-1] + w x[t]" in text.replace("(1/2)", "0.5")
    assert "flag" not in text


def test_loops_over_layers_and_loops_without_a_state_stay_as_written():
    def layers(weights, x):
        for w in weights:
            x = np.tanh(w @ x)
        return np.sum(x)

    def squares(w):
        total = 0.0
        for x in (1.0, 2.0, 3.0):
            total += (w * x - 1) ** 2
        return total

    for work in lg.explain(layers, [W, W.T, 2 * W], XS[0]), lg.explain(squares, 0.5):
        assert "δ" not in work.text()
        assert "step" not in work.text()


@pytest.mark.slow
def test_of_nested_loops_the_one_through_time_is_followed():
    def time_inside(weights):
        xs = list(XS)
        for w in weights:
            h, hs = np.zeros(H), []
            for x in xs:
                h = np.tanh(w @ h + x)
                hs.append(h)
            xs = hs
        return np.sum(h)

    def time_outside(weights):
        h = [np.zeros(H), np.zeros(H)]
        for x in XS:
            for i, w in enumerate(weights):
                x = h[i] = np.tanh(w @ h[i] + x)
        return np.sum(x)

    lower, upper = lg.gradient_flow(time_inside, [W, W.T])
    (both,) = lg.gradient_flow(time_outside, [W, W.T])
    assert (lower.title, upper.title) == ("loop in time_inside 1", "loop in time_inside 2")
    np.testing.assert_allclose(list(both.deltas.values()), [lower.deltas, upper.deltas])


@pytest.mark.slow
def test_the_states_and_gates_of_a_cell_keep_their_names():
    def cell(w, x, h, c):
        f = lg.sigmoid(w @ h + x)
        c = f * c + np.tanh(w.T @ h + x)
        h = np.tanh(c)
        return h, c

    def loss(w):
        state = np.zeros(H), np.zeros(H)
        for x in XS:
            state = cell(w, x, *state)
        return np.sum(state[0])

    def with_scan(w):
        return np.sum(lg.scan(lambda s, x: (cell(w, x, *s), None), (np.zeros(H), np.zeros(H)), XS)[0][0])

    (flow,), (expected,) = lg.gradient_flow(loss, W), lg.gradient_flow(with_scan, W)
    np.testing.assert_allclose([flow.deltas["h"], flow.deltas["c"]], expected.deltas)
    np.testing.assert_allclose(flow.terms("w"), expected.terms("w"), atol=1e-12)
    assert flow.called("f") == "forget gate f"
    assert flow.verdict == expected.verdict


def test_iterations_are_told_apart_where_nothing_but_the_state_changes():
    def loss(w):
        hs = [1.0]
        for _ in [None] * 40:  # long enough for Python to specialise the call
            hs.append(scaled(w, hs[-1]))
        return hs[-1]

    def scaled(w, h):
        return w * h

    (flow,) = lg.gradient_flow(loss, 0.5)
    np.testing.assert_allclose(flow.deltas, 0.5 ** np.arange(40)[::-1])


@pytest.mark.slow
def test_a_long_list_names_its_state():
    def loss(w):
        hs = [1.0]
        for _ in range(600):
            hs.append(w * hs[-1])
        return hs[-1]

    np.testing.assert_allclose(lg.explain(loss, 0.99)["h"].grad, 0.99 ** np.arange(600)[::-1])


def test_gradient_flow_says_when_it_finds_no_loop():
    with pytest.warns(UserWarning, match="found no loop"):
        assert lg.gradient_flow(lambda w: w**2, 0.5) == ()


def test_a_nan_is_traced_to_its_step():
    def loss(w):
        h = 0.0
        for x in (1.0, 2.0, -3.0, 4.0):
            h = h * w + np.log(w * x)
        return h

    origin = find_origin(loss, 0.5)
    assert (origin.operation, origin.step) == ("log", 2)


@pytest.mark.slow
@pytest.mark.parametrize("view", [lambda f, w: lg.explain(f, w)["h"].grad, lg.gradient_flow])
def test_the_work_grows_no_faster_than_the_loop(view):
    def calls(steps):
        def loss(w):
            hs = [0.0]
            for t in range(steps):
                hs.append(np.tanh(w * hs[-1] + t))
            return sum(h**2 for h in hs[1:])

        count = [0]
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            view(loss, 0.5)
        finally:
            sys.setprofile(None)
        return count[0]

    calls(5)
    assert calls(200) < 2.1 * calls(100)


def test_a_state_that_plain_numpy_computes_at_first_is_there_at_every_step():
    def spring(k, xs):
        x, v = 1.0, 0.5
        for _ in range(4):
            x, v = x + 0.1 * v, v - k * x
            xs.append(x)
        return x**2

    xs = []
    spring(0.3, xs)
    (flow,) = lg.gradient_flow(lambda k: spring(k, []), 0.3)
    np.testing.assert_allclose(flow.states["x"], xs)
    np.testing.assert_allclose(flow.deltas["x"][0], 2 * xs[-1] * (1 - 3 * 0.1 * 0.3))


def test_a_loop_in_a_generator_has_one_state():
    def loss(w):
        def states():
            h = 1.0
            for _ in range(4):
                h = w * h
                yield h

        return sum(2 * h for h in states())

    np.testing.assert_allclose(lg.gradient_flow(loss, 0.5)[0].deltas, [3.75, 3.5, 3, 2])


def test_a_sum_is_a_state_only_where_there_is_no_other():
    def looked_up(table):
        h, total = np.zeros(H), 0.0
        for i in IDS:
            h = np.tanh(table[i] + h)
            total = total + np.sum(h)
        return total

    assert lg.gradient_flow(looked_up, W)[0].deltas.shape == (T, H)

    def summed(w):
        total = 0.0
        for x in (1.0, 2.0, 3.0):
            total = total + w * x
        return total**2

    np.testing.assert_allclose(lg.gradient_flow(summed, 1.0)[0].deltas, [12, 12, 12])


@pytest.mark.slow
def test_a_loop_that_reads_all_its_earlier_states_stays_as_written():
    def loss(w):
        hs = [np.ones(H)]
        for _ in range(8):
            hs.append(np.tanh(w @ np.mean(np.stack(hs), axis=0)))
        return np.sum(hs[-1])

    work = lg.explain(loss, W)
    assert "δ" not in work.text()
    np.testing.assert_allclose(work["w"].grad, lg.grad(loss)(W))
    with pytest.warns(UserWarning, match="found no loop"):
        lg.gradient_flow(loss, W)


@pytest.mark.slow
def test_a_step_may_be_long():
    def loss(w):
        h = 1.0
        for _ in range(3):
            for _ in range(600):
                h = w * h
        return h

    np.testing.assert_allclose(lg.gradient_flow(loss, 0.999)[0].deltas, 0.999 ** np.array([1200, 600, 0]))


def test_a_variable_that_depends_on_no_argument_has_every_step():
    def loss(h):
        for t in range(T):
            r = lg.sigmoid(XS[t, 0])
            unread = 2 * r  # noqa: F841
            h = np.tanh(r * h)
        return h

    work = lg.explain(loss, 1.0)
    np.testing.assert_allclose(work["r"].value, lg.sigmoid(XS[:, 0]))
    np.testing.assert_allclose(work["unread"].value, 2 * work["r"].value)
    assert list(work["t"].value) == list(range(T)) and work["unread"].grad is None


def test_what_is_only_added_at_each_step_is_data_and_no_layers_weight():
    def loss(xs):
        h = 0.0
        for x in xs:
            h = 0.5 * h + x
        return h

    np.testing.assert_allclose(lg.explain(loss, np.ones(3))["h"].grad, [0.25, 0.5, 1])
