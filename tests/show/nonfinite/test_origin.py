import inspect

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.show import nonfinite
from loopgrad.show.nonfinite import find_origin

T, B, H = 9, 4, 3
W = np.full((H, H), 0.1, np.float32)


def line_of(f, text):
    lines, first = inspect.getsourcelines(f)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def inputs(*marks, steps=T):
    xs = np.ones((steps, B, H), np.float32)
    for t, row, value in marks:
        xs[t, row, 1] = value
    return xs


def found(origin):
    return origin.operation, origin.step, origin.row, origin.backward


def logs(w, xs, options):
    def step(h, x):
        a = np.log(x)
        h = np.tanh(h @ w + a)
        return h, h

    return np.sum(lg.scan(step, np.zeros((B, H), np.float32), xs, **options)[1] ** 2)


def roots(w, xs, options):
    def step(h, x):
        h = np.sqrt(x * (1 + h @ w))
        return h, h

    return np.sum(lg.scan(step, np.zeros((B, H), np.float32), xs, **options)[1])


def test_nothing_to_find():
    assert find_origin(logs, W, inputs(), {}) is None
    assert find_origin(logs, W, inputs((5, 2, -1)), {"lengths": [9, 9, 5, 0]}) is None


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (3, 1)),
        ({"truncate": 2}, (3, 1)),
        ({"reverse": True}, (5, 2)),
        ({"lengths": [9, 3, 7, 0]}, (5, 2)),
        ({"lengths": [9, 4, 5, 0], "reverse": True}, (3, 1)),
    ],
)
def test_first_operation_line_step_and_row(options, expected):
    origin = find_origin(logs, W, inputs((3, 1, -2), (5, 2, -2)), options)
    assert found(origin) == ("log", *expected, False)
    assert origin.where == line_of(logs, "np.log")
    assert "log(-2)" in str(origin) and "`a = np.log(x)`" in str(origin)
    assert "time step {}, row {}".format(*expected) in str(origin)


def test_harmless_infinity_and_masked_nan_are_passed_over():
    def loss(w, xs, targets):
        def step(h, x):
            scores = np.where(np.arange(H) == 0, -np.inf, h @ w)
            safe = np.where(x > 5, np.log(x - 5), 0) + np.tanh(1 / (x - 1))
            h = lg.softmax(scores + np.sqrt(x)) + safe
            return h, h

        ys = lg.scan(step, np.zeros((B, H), np.float32), xs)[1]
        return np.sum(np.where(np.isnan(targets), 0, (ys - targets) ** 2))

    targets = inputs((0, 0, np.nan), (2, 3, np.nan))
    assert find_origin(loss, W, inputs(), targets) is None
    origin = find_origin(loss, W, inputs((6, 3, -1)), targets, first_row=10)
    assert found(origin) == ("sqrt", 6, 13, False)


def test_nan_in_a_row_that_the_loss_leaves_out_is_passed_over():
    def loss(w, xs):
        last, _ = lg.scan(lambda h, x: (h @ w + np.log(x), None), np.zeros((B, H), np.float32), xs)
        return np.sum(last[1:])

    assert found(find_origin(loss, W, inputs((1, 0, -1), (6, 2, -1)))) == ("log", 6, 2, False)


@pytest.mark.parametrize("options", [{}, {"reverse": True, "lengths": [2, 9, 7, 0], "truncate": 4}])
def test_infinite_slope(options):
    origin = find_origin(roots, W, inputs((5, 2, 0)), options)
    assert found(origin) == ("sqrt", 5, 2, True)
    assert origin.where == line_of(roots, "np.sqrt")
    assert "the derivative of sqrt(0)" in str(origin)


def test_overflow_is_named_before_the_nan_that_follows():
    def loss(w, xs):
        def step(h, x):
            s = np.exp(x + h @ w)
            return s / np.sum(s, 1, keepdims=True), None

        return np.sum(lg.scan(step, np.zeros((B, H), np.float32), xs)[0])

    origin = find_origin(loss, W, inputs((4, 3, 200)))
    assert found(origin) == ("exp", 4, 3, False)
    assert "The NaN came of that in divide(inf, inf)" in str(origin)


def test_mask_that_leaves_nothing():
    def loss(s, mask):
        s = np.where(mask, s, -np.inf)
        shifted = s - np.max(s, 1, keepdims=True)
        return np.sum(np.exp(shifted))

    origin = find_origin(loss, W, np.array([[1, 0, 0], [0, 0, 0], [1, 1, 0]], bool))
    assert (origin.operation, origin.where) == ("subtract", line_of(loss, "shifted ="))
    assert "index [1, 0]" in str(origin) and line_of(loss, "np.where") in str(origin)


def test_exploding_gradient():
    def loss(w):
        return lg.scan(lambda h, _: (w * h, None), np.float32(0), steps=200)[0]

    assert found(find_origin(loss, np.float32(2))) == ("multiply", 72, None, True)


def test_nan_that_was_given():
    layer = lg.nn.LSTM(H, 5, num_layers=2, bidirectional=True)

    def loss(layer, xs):
        return np.mean(layer(xs)[0] ** 2)

    origin = find_origin(loss, layer, inputs((6, 1, np.nan)))
    assert (origin.step, origin.row, origin.where) == (6, 1, line_of(loss, "layer(xs)"))
    assert "already in x" in str(origin)
    layer.cells[2].weight_hh[7, 2] = np.nan
    assert "layer.cells[2].weight_hh (index [7, 2])" in str(find_origin(loss, layer, inputs()))


def test_nan_that_spoils_only_the_gradient():
    def loss(w, xs, f):
        ys = lg.scan(lambda h, x: (h, f(np.log(x), w)), np.zeros((B, H), np.float32), xs)[1]
        return np.sum(np.where(np.isnan(ys), 0, ys))

    assert find_origin(loss, W, inputs((2, 3, -1)), np.matmul) is None  # masked out of the gradient too
    origin = find_origin(loss, np.ones(H, np.float32), inputs((2, 3, -1)), lambda x, w: w**x)  # 1**NaN is 1
    assert found(origin) == ("log", 2, 3, False)
    assert "does not reach the loss" in str(origin)


def test_nan_in_a_state_that_spoils_only_the_next_steps_gradient():
    def loss(w, xs):
        return np.sum(lg.scan(lambda h, x: (np.log(x), w**h), np.zeros((B, H), np.float32), xs)[1])

    assert found(find_origin(loss, np.ones(H, np.float32), inputs((2, 3, -1)))) == ("log", 2, 3, False)


def test_after_the_scan():
    def loss(w, xs):
        ys = lg.scan(lambda h, x: (h @ w + x,) * 2, np.zeros((B, H), np.float32), xs)[1]
        return np.sum(np.log(ys))

    assert found(find_origin(loss, W, inputs((8, 2, -9)))) == ("log", 8, 2, False)


def test_custom_rules():
    @lg.custom_vjp
    def root(x):
        return np.sqrt(x)

    root.defvjp(lambda x: (root(x), x), lambda x, g: (g / x,))
    origin = find_origin(lambda x: np.sum(root(x)), np.array([1.0, 0]))
    assert (origin.operation, origin.backward) == ("root", True)

    def loss(w, xs):
        return np.sum(lg.scan(lambda h, x: (root(x * (1 + h @ w)), None), np.ones((B, H), np.float32), xs)[0])

    assert found(find_origin(loss, W, inputs((5, 2, 0)))) == ("root", 5, 2, True)
    assert found(find_origin(loss, W, inputs((5, 2, -1)))) == ("sqrt", 5, 2, False)


def test_step_that_is_not_compiled():
    table, ids = np.array([[1.0] * H, [-9.0] * H]), np.zeros((T, B), int)
    ids[4, 3] = 1

    def loss(w):
        return np.sum(lg.scan(lambda h, i: (np.sqrt(h @ w + table[i]), None), np.ones((B, H)), ids)[0])

    assert found(find_origin(loss, W)) == ("sqrt", 4, 3, False)


@pytest.mark.parametrize(("f", "mark"), [(logs, (17, 2, -1)), (roots, (1900, 2, 0))])
def test_long_stretch_of_nan_is_not_walked_step_by_step(f, mark, monkeypatch):
    calls, step = [], nonfinite.blame.replay_step
    monkeypatch.setattr(nonfinite.blame, "replay_step", lambda *args: calls.append(1) or step(*args))
    assert found(find_origin(f, W, inputs(mark, steps=2000), {}))[1:3] == mark[:2]
    assert 0 < len(calls) < 20


def test_final_state_alone_leads_back():
    def loss(w, xs):
        step = lambda h, x: (np.tanh(h @ w + np.log(x)), None)  # noqa: E731
        return np.sum(lg.scan(step, np.zeros((B, H), np.float32), xs, lengths=[500, 31, 0, 400])[0])

    assert found(find_origin(loss, W, inputs((30, 1, -1), (90, 3, -1), steps=500))) == ("log", 30, 1, False)
