"""A state whose dtype changes gives what the Python loop gives."""

from contextlib import nullcontext

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import compiler
from tests.support.oracle import (
    assert_same,
    loop,
    loop_by_rows,
    normal,
    one_by_one,
    refused,
    results_and_gradients,
)

T, B = 5, 4
XS = 3 * normal(T, B, 2)
INTEGERS = np.arange(B * 2).reshape(B, 2)
LENGTHS = np.array([5, 0, 1, 3])
MODES = pytest.mark.parametrize("mode", [nullcontext, lg.interpreted], ids=["compiled", "interpreted"])


def assigning(h, x):
    h = h.copy()
    h[:, 0] = x[:, 0]
    h = h / 2 + np.sin(x)
    return h, h


def assigning_then_rounding(h, x):
    h = h.copy()
    h[:, 0] = x[:, 0]
    return (3 * h).astype(int), h * 1.0


def second_leaf_later(state, x):
    a, b = state
    return (a + x, a), b + x.astype(b.dtype)


STEPS = {
    "an assignment": (assigning, INTEGERS),
    "floats that become integers": (assigning_then_rounding, INTEGERS + 0.5),
    "full_like": (lambda h, x: (np.full_like(h, 2.5) + x, h), INTEGERS),
    "the state's dtype": (lambda h, x: (x.astype(h.dtype) * 0.5, h), INTEGERS),
    "bytes that wrap round": (lambda h, x: (h + h + x, h), np.full((B, 2), 200, np.uint8)),
    "a sum of booleans": (lambda h, x: (h + h + x, h), INTEGERS > 2),
    "a leaf that changes in the second step": (second_leaf_later, (INTEGERS, INTEGERS)),
}


@MODES
@pytest.mark.parametrize("name", STEPS)
def test_the_first_steps_have_the_python_loops_dtypes(name, mode):
    step, init = STEPS[name]
    with mode():
        assert_same(lg.scan(step, init, XS), loop(step, init, XS))
        assert_same(lg.scan(step, init, XS[:1]), loop(step, init, XS[:1]))


def test_a_real_state_that_becomes_complex():
    with np.errstate(invalid="ignore"):
        _, ys = lg.scan(lambda z, _: (z + 0j, np.sqrt(z)), np.float64(-4), steps=2)
    assert np.isnan(ys[0]) and ys[1] == pytest.approx(2j)


def test_a_python_number_stays_one_after_the_first_step():
    def step(state, x):
        n, rate = state
        return (np.full_like(n, 1.5) + x, rate * 0.5), x * rate

    init, xs = (np.zeros(2, np.int8), 1.0), np.ones((3, 2), np.float32)
    assert_same(lg.scan(step, init, xs)[1], loop(step, init, xs)[1])


@pytest.mark.quick_cases(20)
@MODES
@pytest.mark.parametrize("truncate", [None, 1, 2])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["full", "lengths"])
def test_with_every_option_and_gradients(lengths, reverse, truncate, mode):
    options = {"reverse": reverse, "truncate": truncate}

    def step(h, x):  # a plain array cannot take a traced entry, so the Python loop could not assign here
        h = (h + x.astype(h.dtype)) / 2 + np.sin(x)
        return h, h

    def expected(xs):
        if lengths is None:
            return loop(step, INTEGERS, xs, **options)
        return loop_by_rows(lambda _: step, INTEGERS, xs, lengths, **options)

    with mode():
        found = results_and_gradients(lambda xs: lg.scan(step, INTEGERS, xs, lengths=lengths, **options), XS)
    assert_same(found, results_and_gradients(expected, XS))


def test_under_jit_vmap_and_explain_and_inside_a_step():
    def run(xs, lengths=None):
        return lg.scan(assigning, INTEGERS, xs, lengths=lengths, reverse=True)

    expected = loop(assigning, INTEGERS, XS, reverse=True)
    assert_same(lg.jit(run)(XS), expected)
    assert_same(
        lg.jit(run)(XS, LENGTHS), loop_by_rows(lambda _: assigning, INTEGERS, XS, LENGTHS, reverse=True)
    )
    stack = np.stack([XS, -XS])
    assert_same(lg.vmap(run)(stack), one_by_one(run)(stack))
    assert_same(lg.scan(lambda _, xs: (None, run(xs)), None, stack)[1], one_by_one(run)(stack))
    assert lg.explain(lambda w: w * np.sum(run(XS)[0]), 1.0).value == pytest.approx(np.sum(expected[0]))


def test_a_closed_over_value_that_is_cast_under_jit():
    def run(w, scan=lg.scan):
        return scan(lambda h, _: (h + w.astype(h.dtype) * 1.5, None), INTEGERS, steps=3)[0]

    w = np.array([0.7, 2.5])
    assert_same(lg.jit(run)(w), run(w, loop))


@pytest.mark.parametrize(
    ("step", "init"),
    [
        (lambda h, x: (0.9 * h + x.sum(), h), 0),
        (lambda h, x: (np.tanh(2 * h - 1 + x), None), INTEGERS),
        (lambda z, x: (z * 0.5 + x > 0, z), np.zeros((B, 2))),
        (lambda z, x: (0.5j * z + x.sum(), z), 0.0),
        (lambda s, x: ((s[1], s[0]), s[0] * x), (1, 2.5)),
    ],
)
def test_a_promotion_that_changes_nothing_stays_one_loop(step, init, monkeypatch):
    steps_run, run = [], compiler.run
    monkeypatch.setattr(compiler, "run", lambda *args: steps_run.append(args[-1]) or run(*args))
    _, ys = lg.scan(step, init, XS)
    assert steps_run == [T]
    assert_same(ys, loop(step, init, XS)[1])


def test_it_stays_one_loop_under_jit_and_grad():
    def smoothed(rate):
        return lg.scan(lambda h, x: ((1 - rate) * h + rate * x, None), 0, XS[:, 0, 0])[0]

    nodes = lg.jit(lg.grad(smoothed)).program(0.3).graph.nodes
    assert [node.params["steps"] for node in nodes if "loop" in node.params] == [T, T]


def test_dtypes_that_matter_and_never_settle_are_refused():
    with refused("never settle"):
        lg.scan(lambda s, x: (s[::-1], x.astype(s[0].dtype)), (INTEGERS, INTEGERS * 1.0), XS)


def test_a_sum_over_rows_that_start_at_different_times_is_refused():
    with refused("dtype in the first step"):
        lg.scan(lambda h, x: (assigning(h, x)[0], np.sum(x)), INTEGERS, XS, lengths=LENGTHS, reverse=True)
