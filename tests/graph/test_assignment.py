"""Writes into traced arrays act as NumPy's do, on every name and view, or are refused."""

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.autodiff.tape import Tape
from tests.support.oracle import (
    assert_like_loop,
    assert_same,
    assert_slopes,
    curvature,
    normal,
    refused,
    results_and_gradients,
    score,
    slope,
)

PROGRAMS = [
    "b = a; a[0] = x[1] * 2; r = b",
    "b = a; a *= x; r = b",
    "row = a[1]; a[1, 2] = x[0, 0]; r = row",
    "a[1][2:] = x[0, :2]; r = a",
    "row = a[1]; row += x[0]; r = a",
    "t = a.T; t[0] = x[:, 1]; r = a * t.T",
    "a[0], a[1] = a[1], a[0]; r = a",
    "a[1:] = a[:-1]; r = a",
    "a[1:] += a[:-1]; r = a",
    "f, g = np.split(a, 2, 1); f += 1; g *= f; r = a",
    "for row in a: row *= x[0]\nr = a",
    "c = a[[0, 1]]; c[0] = 0; r = a[:2] + c",
    "i = x[:, 0].argmax(); old = a[i]; a[i] = x[0]; r = old",
    "i = x[:, 0].argmax(); a[i][1:] *= x[0, 0]; r = a",
    "z = np.zeros_like(x); z[0, 0] = 1; z[1] = x[2] * z[0]; r = z",
    "z = np.ones_like(x, int); z[0] = (3 * x[0]).astype(int); z[:] += 1; r = z * x",
    "a[:] = 2; a[0, 0] = x[1, 1]; r = a",
    "g = a.reshape(3, 2, 2); g[:, 0] += x[:, :2]; r = g",
    "np.fill_diagonal(a, x[0]); np.multiply(a, x, out=a); r = a",
    "a[x[:, 0] > 0] = x[0]; a[:, x[0] > 0] = 0.5; r = a",
    "a[[2, 2, 0]] = x; a[None, 1:1] = 5; r = a",
    "a.sort(); np.copyto(a[0], x[1], where=x[2] > 0); r = a",
]


def program(text):
    def f(x):
        names = {"np": np, "lg": lg, "x": x, "a": np.sin(x)}
        exec(text, names)
        return names["r"]

    return f


@pytest.mark.parametrize("text", PROGRAMS)
def test_a_write_is_seen_where_numpy_shows_it(text):
    f, x = program(text), normal(3, 4)
    result, gradient = results_and_gradients(f, x)
    assert_same(result, f(x))
    assert_slopes(lambda x: score(f(x)), x, gradient)
    assert_same(lg.jvp(f, (x,), (x,))[0], f(x))
    assert_same(lg.vmap(f)(np.stack([x, -x])), np.stack([f(x), f(-x)]))


FILLS = [
    "for t in range(1, 20): a[t] = np.sin(a[t - 1]) + x[t]\nr = a",
    "for t in range(3, 19): a[t, 1] += a[t - 3 : t].sum() / 9; a[t, 0] = 2\nr = a[::-1]",
    "a[3] = x[0]; b = a.copy(); a[3] = 1; b[4] *= x[1]; a[5] = b[3]; r = a * b",
    "row = a[2]; a[2] = x[0]; a[2, 1] = a.sum(); a[7] = row; row *= 2; r = a[8:1:-1]",
    "a[1] = x[0]; r = lg.scan(lambda h, _: (h * a[1] + a.sum(0), None), x[2], steps=2)[0]",
    "b = a.T; b[:, 5] = x[0]; b[1, 6] = b[0, 5]; r = np.stack([a.T, b])",
    "z = np.zeros_like(x[:, 0]); z[0] = 1\nfor t in range(19): z[t + 1] = z[t] * x[t, 1]\nr = z",
]


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("text", FILLS)
def test_filling_rows_in_a_loop(text):
    f, x = program(text), normal(20, 2)
    result, gradient = results_and_gradients(f, x)
    assert_same(result, f(x))
    assert_same(lg.vjp(f, x)[0], f(x))
    assert_slopes(lambda x: score(f(x)), x, gradient)
    second = curvature(lambda x: score(f(x)), x, x)
    assert_same(second, slope(lambda x: results_and_gradients(f, x)[1], x, x), 1e-6)


def test_filling_rows_keeps_no_copy_for_each():
    x = normal(20, 2)
    with Tape() as tape:
        program(FILLS[0])(tape.input(x)).sum()
    assert sum(node.shape == x.shape for node in tape.nodes) <= 3


def test_writes_in_a_step():
    fs = list(map(program, PROGRAMS))
    assert_like_loop(
        lambda scan, xs: scan(lambda _, x: (None, [f(x) for f in fs]), None, xs), normal(2, 3, 4)
    )


@pytest.mark.parametrize("own", [False, True], ids=["one position", "one for each row"])
def test_a_ring_buffer(own):
    def run(scan, inputs):
        def step(state, x):
            buffer, t = state
            buffer, at = buffer.copy(), (np.arange(4) if own else slice(None), t % 3)
            oldest = buffer[at].copy()
            buffer[at] = np.tanh(x + oldest)
            return (buffer, t + 1), oldest

        return scan(step, (inputs[0], np.arange(4) if own else np.int64(0)), inputs[1])

    assert_like_loop(run, (normal(4, 3, 2), normal(8, 4, 2)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x[0] = 1", r"x = x\.copy\(\)"),
        ("x.T[0] += 1", r"x = x\.copy\(\)"),
        ("b = x; x += 1; r = b + 1", "under another name"),
        ("a.reshape(-1)[0] = 1; r = a + 1", "across a reshape"),
        ("d = np.diag(a); a[0, 0] = 1; r = d + 1", "across a reshape"),
        ("a[0] = x[0, :3]", "could not broadcast"),
    ],
)
def test_a_write_that_cannot_be_followed_is_refused(text, message):
    with refused(message):
        lg.vjp(program(text), normal(3, 4))


def test_a_step_cannot_write_into_an_array_from_outside():
    def loss(w):
        buffer = w * 2

        def step(h, _):
            own = w * 3
            own[0] = h
            buffer[0] += 1
            return h + buffer[0], None

        return lg.scan(step, 0.0, steps=3)[0]

    with refused("from outside") as caught:
        lg.grad(loss)(np.ones(2))
    assert f":{loss.__code__.co_firstlineno + 6})" in str(caught.value)


def test_an_index_out_of_range_is_not_written():
    def step(h, i):
        h = h.copy()
        h[i] = 1
        return h, None

    with pytest.raises(IndexError):
        lg.scan(step, np.zeros(3), np.array([0, 3]))


def test_a_rule_that_writes_into_its_cotangent_changes_no_other():
    @lg.custom_vjp
    def doubling(x):
        return x * 1

    def backward(_, g):
        g *= 2
        return (g,)

    doubling.defvjp(lambda x: (x * 1, None), backward)
    slope = lg.grad(lambda x: np.sum((x + doubling(x)) ** 2))
    value, _ = lg.vjp(slope, np.ones(2))
    assert value.tolist() == slope(np.ones(2)).tolist() == [12, 12]


def test_a_blank_array_still_serves_as_a_plain_one():
    def loss(w):
        plain = np.zeros(2)
        plain += np.ones_like(w)
        return np.sum(w * plain) * float(np.full_like(w, 2).sum()) * np.unique(np.ones_like(w))[0]

    assert lg.grad(loss)(np.ones(2)).tolist() == [4, 4]
