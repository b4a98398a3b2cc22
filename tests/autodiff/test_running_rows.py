"""With ``lengths``, whatever a step sums or averages over the rows covers only those that are running."""

from contextlib import nullcontext

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.autodiff import scanning
from tests.support.oracle import assert_same, normal, refused, results_and_gradients, slope

T, B, H = 5, 3, 3  # with B = H, a sum over the rows has the shape of a value that has rows
LENGTHS = np.array([4, 1, 2])
WEIGHTS = np.array([1.0, 2.0, 4.0])
P = {"w": np.float64(0.7), "xs": normal(T, B, H)}


@lg.custom_vjp
def custom_mean(x):
    return np.mean(x)


custom_mean.defvjp(lambda x: (np.mean(x), x), lambda x, g: (g * np.ones_like(x),))

OUTPUTS = {
    "ones_like": lambda h, w, rows: np.sum(np.ones_like(h)),
    "full_like of a weight": lambda h, w, rows: np.sum(np.full_like(h, w) ** 2, axis=0),
    "zeros_like of a transpose": lambda h, w, rows: (np.zeros_like(h.T) + w) @ np.ones_like(h[:, 0]),
    "broadcast_arrays": lambda h, w, rows: np.sum(np.broadcast_arrays(w, h)[0]),
    "a power of 0": lambda h, w, rows: np.sum(h**0),
    "tests of integers": lambda h, w, rows: np.sum(np.isfinite(h.astype(int)) & ~np.isnan(h.astype(int))),
    "mean": lambda h, w, rows: np.mean(h),
    "mean over rows": lambda h, w, rows: h.mean(axis=0),
    "mean of row means": lambda h, w, rows: np.mean(h.mean(axis=1) ** 2, keepdims=True),
    "mean of flags": lambda h, w, rows: np.mean(h.T > 0, axis=1),
    "nanmean": lambda h, w, rows: np.nanmean(h),
    "average": lambda h, w, rows: np.average(h, axis=0, weights=WEIGHTS[rows]),
    "mean under vmap": lambda h, w, rows: lg.vmap(np.mean, 1)(h),
}


def scanned(output, p):
    def step(h, x):
        h = np.tanh(p["w"] * h + x)
        return h, output(h, p["w"], slice(None))

    return lg.scan(step, np.zeros((B, H)), p["xs"], lengths=LENGTHS)[1]


def on_running_rows(output, p):
    """The same in Python, on a batch that shrinks."""
    ys, states = [], [np.zeros(H)] * B
    for t in range(LENGTHS.max()):
        states = [np.tanh(p["w"] * h + x) for h, x in zip(states, p["xs"][t])]
        rows = np.flatnonzero(t < LENGTHS)
        ys.append(output(np.stack([states[row] for row in rows]), p["w"], rows))
    return np.stack([*ys, np.zeros_like(ys[0])])


@pytest.mark.quick_cases(13)
@pytest.mark.parametrize("mode", [nullcontext, lg.interpreted], ids=["compiled", "interpreted"])
@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_covers_the_running_rows(name, mode):
    with mode():
        found = results_and_gradients(lambda p: scanned(OUTPUTS[name], p), P)
    assert_same(found, results_and_gradients(lambda p: on_running_rows(OUTPUTS[name], p), P))


def test_a_mean_under_jit_and_jvp_and_in_a_custom_function():
    expected = on_running_rows(OUTPUTS["mean"], P)
    assert_same(lg.jit(lambda p: scanned(OUTPUTS["mean"], p))(P), expected)
    assert_same(scanned(lambda h, w, rows: custom_mean(h), P), expected)
    tangent = lg.jvp(lambda p: scanned(OUTPUTS["mean"], p), (P,), (P,))[1]
    assert_same(tangent, slope(lambda p: on_running_rows(OUTPUTS["mean"], p), P, P), 1e-7)


def test_a_mean_beside_an_inner_loop(monkeypatch):
    monkeypatch.setattr(scanning, "MOST_UNROLLED", 0)

    def output(h, w, rows):
        return np.mean(lg.scan(lambda s, _: (np.sin(s) - s.mean(axis=1, keepdims=True), None), h, steps=2)[0])

    found = results_and_gradients(lambda p: scanned(output, p), P)
    assert_same(found, results_and_gradients(lambda p: on_running_rows(output, p), P))


def test_a_short_inner_scan_with_lengths_sums_its_running_rows():
    output = OUTPUTS["mean over rows"]
    _, ys = lg.scan(lambda _, xs: (None, scanned(output, P | {"xs": xs})), None, P["xs"][None])
    assert_same(ys[0], on_running_rows(output, P))


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: (h + np.sum(np.ones_like(x)), None),
        lambda h, x: (h - lg.grad(lambda h: np.mean(h**2))(h), None),
        lambda h, x: (h, np.sum(np.ones_like(x.ravel()))),
        lambda h, x: (h, np.cumsum(np.ones_like(x), axis=0)),
        lambda h, x: (h, np.var(x)),
    ],
)
def test_a_count_of_rows_that_cannot_be_kept_apart_is_refused(step):
    with refused("rows"):
        lg.scan(step, np.ones((B, H)), P["xs"], lengths=LENGTHS)


def test_an_array_like_one_row_has_no_rows():
    final, _ = lg.scan(
        lambda h, _: (h + np.ones_like(h[0]), None), np.zeros((B, H)), steps=T, lengths=LENGTHS
    )
    assert final[:, 0].tolist() == LENGTHS.tolist()


@pytest.mark.parametrize("mode", [nullcontext, lg.interpreted], ids=["compiled", "interpreted"])
@pytest.mark.parametrize(
    "options", [{}, {"reverse": True, "truncate": 2, "memory": 0}], ids=["plain", "options"]
)
@pytest.mark.parametrize("inner_steps", [0, 2, 600])
def test_a_batch_of_no_rows(inner_steps, options, mode):
    if inner_steps > 2 and mode is lg.interpreted:
        inner_steps = 3

    def run(w, lengths=()):
        def step(h, x):
            if inner_steps:
                h, _ = lg.scan(lambda h, _: (np.sin(h), None), h, steps=inner_steps)
            h = np.tanh(h @ w + x)
            return h, (h, np.sum(h))

        return lg.scan(step, np.zeros((0, H)), np.zeros((T, 0, H)), lengths=lengths, **options)

    w, expected = normal(H, H), (np.zeros((0, H)), (np.zeros((T, 0, H)), np.zeros(T)))
    with mode():
        assert_same(run(w), expected)
        assert_same(results_and_gradients(run, w), (expected, np.zeros((H, H))))
        assert_same(lg.jvp(run, (w,), (w,)), (expected, expected))
        assert_same(lg.jit(run)(w, np.zeros(0, int)), expected)
        assert lg.vmap(run)(normal(2, H, H))[1][0].shape == (2, T, 0, H)


def test_the_plain_loop_refuses_a_sum_that_looks_like_rows():
    with lg.interpreted(), refused("leading batch axis"):
        lg.vmap(lambda xs: scanned(OUTPUTS["mean over rows"], P | {"xs": xs}))(normal(2, T, B, H))
