"""``lengths``, ``reverse``, ``truncate`` and ``memory``, alone and together; and threads."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import loopgrad as lg
from tests.support.oracle import (
    assert_same,
    assert_slopes,
    curvature,
    direction,
    loop,
    loop_by_rows,
    normal,
    refused,
    results_and_gradients,
    score,
    threads,
)

LENGTHS = np.array([4, 0, 7, 1, 6, 3])
MODES = pytest.mark.parametrize("mode", [nullcontext, lg.interpreted], ids=["compiled", "interpreted"])


def problem(T=7, B=6, H=5, dtype=np.float64):
    shapes = {"w": (H, H), "table": (4, H), "gain": (B, H), "h": (B, H), "c": (B,), "xs": (T, B, H)}
    p = {name: normal(*shape, seed=k, dtype=dtype) for k, (name, shape) in enumerate(shapes.items())}
    return p | {"w": p["w"] * 0.5 / H**0.5}, np.random.default_rng(0).integers(4, size=(T, B))


def run(p, ids, *, compiled=True, lengths=None, **options):
    """A cell with shared and per-row weights, a look-up, and a vector and a scalar state."""

    def step_for(rows):
        gain = p["gain"][rows]

        def step(state, x):
            h = np.tanh(state[0] @ p["w"] + x[0] * gain + lg.take(p["table"], x[1]))
            return (h, 0.5 * state[1] + h.mean(axis=-1)), (h + 1, np.cos(state[1]))

        return step

    arguments = (p["h"], p["c"]), (p["xs"], ids)
    if compiled:
        return lg.scan(step_for(slice(None)), *arguments, lengths=lengths, **options)
    if lengths is None:
        return loop(step_for(slice(None)), *arguments, **options)
    return loop_by_rows(step_for, *arguments, lengths, **options)


def outcome(p, ids, **options):
    return results_and_gradients(lambda p: run(p, ids, **options), p)


@pytest.mark.quick_cases(16)
@MODES
@pytest.mark.parametrize("memory", [None, 2000])
@pytest.mark.parametrize("truncate", [None, 1, 3, 7])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["full", "lengths"])
def test_every_mix_of_options(lengths, reverse, truncate, memory, mode):
    p, ids = problem()
    options = {"lengths": lengths, "reverse": reverse, "truncate": truncate, "memory": memory}
    expected = outcome(p, ids, compiled=False, **options)
    with mode():
        assert_same(outcome(p, ids, **options), expected)
        assert_same(run(p, ids, **options), expected[0])


def test_lengths_and_reverse_against_finite_differences():
    p, ids = problem()
    _, gradients = outcome(p, ids, lengths=LENGTHS, reverse=True)
    assert_slopes(lambda p: score(run(p, ids, compiled=False, lengths=LENGTHS, reverse=True)), p, gradients)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "options",
    [
        {"lengths": LENGTHS},
        {"reverse": True, "truncate": 2},
        {"lengths": LENGTHS, "reverse": True, "memory": 2000},
    ],
    ids=lambda options: " ".join(options),
)
def test_second_derivatives(options):
    p, ids = problem()
    actual, expected = (
        curvature(
            lambda p, compiled=compiled: score(run(p, ids, compiled=compiled, **options)), p, direction(p)
        )
        for compiled in (True, False)
    )
    assert_same(actual, expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_truncation_counts_each_rows_own_steps(reverse):
    def total(xs):
        final, _ = lg.scan(
            lambda h, x: (h + x, None), np.zeros(3), xs, lengths=[5, 4, 1], reverse=reverse, truncate=2
        )
        return np.sum(final)

    forwards = [[0, 0, 0, 0, 1], [0, 0, 1, 1, 0], [1, 0, 0, 0, 0]]
    backwards = [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 0, 0, 0]]
    assert lg.grad(total)(np.ones((5, 3))).T.tolist() == (backwards if reverse else forwards)


@MODES
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("filler", "index"), [(np.nan, 10**9), (np.inf, -99)])
def test_padding_touches_nothing(filler, index, reverse, mode):
    p, ids = problem()
    real = np.arange(7)[:, None] < LENGTHS
    gain = np.where(LENGTHS[:, None] > 0, p["gain"], filler)
    spoiled = p | {"xs": np.where(real[..., None], p["xs"], filler), "gain": gain}
    with mode():
        clean = outcome(p, ids, lengths=LENGTHS, reverse=reverse)
        assert_same(outcome(spoiled, np.where(real, ids, index), lengths=LENGTHS, reverse=reverse), clean, 0)
    ((h, _), (ys, _)), gradients = clean
    assert np.all(ys[~real] == 0) and np.all(gradients["xs"][~real] == 0) and np.all(h[1] == p["h"][1])


@MODES
def test_a_cotangent_on_padding_is_ignored(mode):
    p, ids = problem()
    real = (np.arange(7)[:, None] < LENGTHS)[..., None] & np.ones(5, bool)
    with mode():
        _, pullback = lg.vjp(lambda p: run(p, ids, lengths=LENGTHS)[1][0], p)
        assert_same(pullback(np.where(real, 1.0, np.nan)), pullback(1.0 * real), 0)


@pytest.mark.parametrize("lengths", [[0] * 6, [7] * 6, LENGTHS.astype(np.uint8), tuple(LENGTHS[::-1])])
def test_lengths_in_any_form(lengths):
    p, ids = problem()
    assert_same(
        outcome(p, ids, lengths=lengths), outcome(p, ids, compiled=False, lengths=list(map(int, lengths)))
    )


def test_lengths_with_steps_and_no_xs():
    final, ys = lg.scan(lambda h, _: (2 * h, h), np.ones(3), steps=3, lengths=[1, 3, 0])
    assert (final.tolist(), ys.T.tolist()) == ([2, 8, 1], [[1, 0, 0], [1, 2, 4], [0, 0, 0]])


@pytest.mark.parametrize(
    ("lengths", "pattern"),
    [
        ([4, 0, -3, 1, 6, 3], "-3"),
        ([4, 0, 19, 1, 6, 3], "19"),
        ([4, 0], "2"),
        ([4.5] * 6, "integer|whole"),
        ([[1] * 6], r"\(1, 6\)"),
    ],
)
def test_bad_lengths_are_named(lengths, pattern):
    with refused(pattern) as caught:
        run(*problem(), lengths=lengths)
    assert "lengths" in str(caught.value)


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: h - h.mean(axis=0),
        lambda h: h / np.max(h),
        lambda h: h.T,
        lambda h: h[::-1],
        lambda h: h + h[0],
        lambda h: np.ones((3, 3)) @ h,
        lambda h: h * h.sum(axis=1),
        lambda h: np.cumsum(h, axis=0),
    ],
)
def test_rows_that_interact_are_refused_with_lengths(mix):
    with refused("row"):
        lg.scan(lambda h, x: (mix(h) + x, None), normal(3, 3), normal(4, 3, 3), lengths=[1, 4, 2])


def test_changing_lengths_afterwards_changes_no_pullback():
    (p, ids), lengths = problem(), LENGTHS.copy()
    h, pullback = lg.vjp(lambda p: run(p, ids, lengths=lengths)[0][0], p)
    before = pullback(h)
    lengths[:], ids[:] = 7, 0
    assert_same(pullback(h), before, 0)


@pytest.mark.parametrize("memory", [0, 10_000, 300_000])
@pytest.mark.parametrize("options", [{}, {"lengths": LENGTHS * 140, "reverse": True, "truncate": 33}])
def test_recomputation_gives_the_same_gradients(memory, options):
    p, ids = problem(T=1000)
    assert_same(outcome(p, ids, memory=memory, **options), outcome(p, ids, **options), 1e-12)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("lengths", [None, np.arange(37) * 7 % 61], ids=["full", "lengths"])
def test_threads_agree_and_repeat_to_the_bit(lengths, thread_count):
    p, ids = problem(T=60, B=37, H=96, dtype=np.float32)
    first = outcome(p, ids, lengths=lengths)
    for _ in range(5):
        assert_same(outcome(p, ids, lengths=lengths), first, 0)
    with threads(1):
        assert_same(first, outcome(p, ids, lengths=lengths), 2e-5)


def test_more_threads_than_rows():
    p, ids = problem(T=500, B=3, H=96, dtype=np.float32)
    with threads(8):
        assert_same(outcome(p, ids), outcome(p, ids, compiled=False), 5e-5)


def test_calls_from_several_python_threads():
    problems = [problem(T=20 + k, B=37, H=96, dtype=np.float32) for k in range(8)]
    expected = [outcome(*each) for each in problems]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda each: outcome(*each), problems)), expected, 0)


@pytest.mark.parametrize("count", [0, -1, 1.5])
def test_a_bad_thread_count_is_refused(count):
    with refused("thread"):
        lg.set_threads(count)
