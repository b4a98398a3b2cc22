"""Scans with fewer rows than threads, whose large loop nests and products are divided into shares."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import pytree
from loopgrad.compiler.target import host
from loopgrad.compiler.tuning import Tuning
from tests.support import harness, oracle
from tests.support.oracle import assert_same, normal, threads

EAGER_TO_SHARE = Tuning(host(), share_cycles=1, thread_cycles=1, copy_cycles=0)


def grid(p, h, x):
    around = np.roll(h, 1, -1) + np.roll(h, -1, -2) * p["field"]
    return np.tanh(around + x - h.mean((-2, -1), keepdims=True)), h[..., 3]


def pairs(p, h, x):
    differences = h[..., None, :, :3] - h[..., :, None, :3]
    forces = np.sum(differences / (1 + np.sum(differences**2, -1, keepdims=True)), -2)
    return np.sin(h + forces[..., :1] * p["field"] + x), forces.max(-2)


def wide(p, h, x):
    flat = h.reshape(*h.shape[:-2], -1)
    return np.tanh((flat @ p["matrix"]).reshape(h.shape) + x), flat @ p["matrix"][:, :150]


def resampled(p, h, x):
    ids = (np.abs(x) * 1000).astype(int) % h.shape[-1]
    new = np.take_along_axis(h * p["field"], ids, -1)
    return lg.softmax(new + x, axis=-2), lg.logsumexp(new, axis=-1)


def matrices(p, h, x):
    square = np.tile(h, (2, 2))
    product = square @ np.swapaxes(np.tile(x * p["field"], (2, 2)), -1, -2) / 9
    return np.tanh(product[..., : h.shape[-2], : h.shape[-1]] + x), product


def problem(step, rows, shape=(19, 21), T=5):
    """A function of (scan, weights), and its weights."""
    size = shape[0] * shape[1]
    p = {"field": normal(*shape), "h": normal(*rows, *shape, seed=1)}
    if step is wide:
        p["matrix"] = normal(size, size) / size**0.5
    xs = normal(T, *rows, *shape)
    return lambda scan, p: scan(lambda h, x: step(p, h, x), p["h"], xs), p


def compiled(run):
    return lg.jit(lambda p: oracle.results_and_gradients(lambda p: run(lg.scan, p), p))


def bits(tree):
    return [x.tobytes() for x in pytree.leaves(tree)]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("rows", [(), (2,)])
@pytest.mark.parametrize("step", [grid, pairs, wide, resampled, matrices])
def test_shares_give_the_results_and_gradients_of_the_loop(step, rows):
    run, p = problem(step, rows)
    expected = oracle.results_and_gradients(lambda p: run(oracle.loop, p), p)
    with harness.using(EAGER_TO_SHARE):
        f = compiled(run)
        for count in (1, 2, 3, 7, 40):
            with threads(count):
                assert_same(f(p), expected)
        with threads(7):
            plan = f.program(p).plan
    assert "in shares" in plan and ("6 threads" in plan or "7 threads" in plan)


@pytest.mark.slow
def test_rows_with_lengths_have_helpers_each():
    p, xs, lengths = {"field": normal(19, 21)}, normal(6, 3, 19, 21), [2, 6, 0]

    def run(scan, p):
        if scan is oracle.loop:
            return oracle.loop_by_rows(lambda _: lambda h, x: grid(p, h, x), xs[0], xs, lengths)
        return scan(lambda h, x: grid(p, h, x), xs[0], xs, lengths=lengths)

    with harness.using(EAGER_TO_SHARE), threads(9):
        oracle.assert_like_loop(run, p)


@pytest.mark.slow
@pytest.mark.parametrize("step", [grid, pairs, resampled])
def test_the_bits_do_not_depend_on_who_runs_a_share(step):
    """At its real threshold, with several callers at once and more threads than the machine has cores."""
    run, p = problem(step, (), shape=(150, 130), T=12)
    with threads(4):
        f = compiled(run)
        first = f(p)
        assert "in shares" in f.program(p).plan
        with ThreadPoolExecutor(3) as callers:
            assert all(bits(again) == bits(first) for again in callers.map(f, [p] * 12))
    with threads(1):
        assert_same(f(p), first)


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_first_bad_index_is_named_whichever_share_meets_it(count):
    ids = np.zeros((6, 300), int)
    ids[3, 290], ids[4, 2] = 777, 555

    def run(ids):
        return lg.scan(lambda h, i: (lg.take(h, i * (h > 0)) + 1, None), np.ones(300), ids)[0]

    with harness.using(EAGER_TO_SHARE), threads(count):
        assert "in shares" in lg.jit(run).program(ids).plan
        with pytest.raises(IndexError, match="index 777 "):
            run(ids)
        assert (run(ids % 300) == 7).all()


@pytest.mark.slow
def test_every_share_flushes_subnormals_and_leaves_its_thread_as_it_was():
    def halve(h, _):
        return np.roll(h, 1) / 2, None

    with threads(2):
        assert not lg.scan(halve, np.ones(200_000, np.float32), steps=135)[0].any()
        assert lg.jit(lambda x: x * x)(np.full(2_000_000, 1e-20, np.float32)).all()


@pytest.mark.slow
@pytest.mark.parametrize("team_size", [1, 2, 5])
def test_pytorchs_threads_take_shares(team_size):
    torch = pytest.importorskip("torch")
    from loopgrad import torch as lt

    run, p = problem(grid, (2,))
    expected = lg.grad(lambda p: oracle.score(run(oracle.loop, p)))(p)
    tensors = {name: torch.tensor(x, requires_grad=True) for name, x in p.items()}
    before = torch.get_num_threads()
    torch.set_num_threads(team_size)
    try:
        with harness.using(EAGER_TO_SHARE), threads(5):
            wrapped = lt.wrap(lambda p: oracle.score(run(lg.scan, p)))
            for _ in range(3):
                found = torch.autograd.grad(wrapped(tensors), list(tensors.values()))
                assert_same({name: g.numpy() for name, g in zip(p, found)}, expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_shares_run_under_xla():
    jax = pytest.importorskip("jax")
    from loopgrad import jax as lj

    p, xs = oracle.cast(problem(wide, ())[1], np.float32), normal(5, 19, 21, dtype=np.float32)

    def loss(scan, p):
        return oracle.score(scan(lambda h, x: wide(p, h, x), p["h"], xs))

    with harness.using(EAGER_TO_SHARE), threads(3):
        found = jax.jit(jax.grad(lj.wrap(lambda p: loss(lg.scan, p))))(p)
    expected = lg.grad(lambda p: loss(oracle.loop, p))(p)
    assert_same({name: np.asarray(found[name]) for name in p}, expected, 1e-4)
