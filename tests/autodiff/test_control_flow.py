"""``while_loop`` and ``cond`` against the Python statements that they stand for."""

import os
import re
import signal
import threading

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import pytree
from loopgrad.autodiff import scan_args
from loopgrad.autodiff.control import backward
from tests.support.oracle import plain_cond, plain_while

slow = pytest.mark.slow


def assert_close(got, expected, rtol=1e-9):
    for a, b in zip(pytree.leaves(got), pytree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=1e-12)


def stacked(results):
    return pytree.map_leaves(lambda *leaves: np.stack(leaves), *results)


def drift(loop, w, end, **options):
    """A sum of a state that moves until its clock passes ``end``, in steps whose size depends on it."""

    def body(state):
        t, h = state
        dt = 0.2 / (1 + np.sum(h * h))
        return t + dt, h + dt * np.sin(h * w + t)

    t, h = loop(lambda state: state[0] < end, body, (0.0, 0.3 * w), **options)
    return t + np.sum(h**2)


def compiled(w, end):
    return drift(lg.while_loop, w, end)


def plain(w, end):
    return drift(plain_while, w, end)


W = np.array([0.7, -1.1, 0.4])
ENDS = np.array([0.0, 0.1, 1.3, 4.0])  # from no steps to a few dozen


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["eager", "jit"])
def test_value_and_gradient_are_the_python_loops(wrap):
    f, gradient = wrap(compiled), wrap(lg.grad(compiled))
    for end in ENDS:
        assert_close(f(W, end), plain(W, end))
        assert_close(gradient(W, end), lg.grad(plain)(W, end))


def test_tangent_is_the_python_loops():
    for end in ENDS:
        assert_close(*[lg.jvp(lambda w, f=f, end=end: f(w, end), (W,), (W**2,)) for f in (compiled, plain)])


@slow
@pytest.mark.parametrize("outer", [lg.jacfwd, lg.jacrev])
@pytest.mark.parametrize("inner", [lg.jacfwd, lg.jacrev])
def test_second_derivatives(outer, inner):
    for end in ENDS[[0, 2]]:
        assert_close(outer(inner(compiled))(W, end), lg.hessian(plain)(W, end))


@slow
def test_each_example_stops_by_itself():
    ws = W * np.arange(1, 5)[:, None]
    expected = stacked([lg.value_and_grad(plain)(w, end) for w, end in zip(ws, ENDS)])
    assert_close(lg.vmap(lg.value_and_grad(compiled))(ws, ENDS), expected)
    assert_close(lg.jit(lg.grad(lambda ws: lg.vmap(compiled)(ws, ENDS).sum()))(ws), expected[1])


@pytest.mark.parametrize("max_steps", [3000, 8 * 509])
def test_rows_stop_in_any_order_across_blocks_and_passes(max_steps):
    def steps_to_reach(target):
        return lg.while_loop(lambda n: n < target, lambda n: n + 1, np.float32(0), max_steps=max_steps)

    targets = np.random.default_rng(0).integers(0, 2500, 1001).astype(np.float32)
    targets[::7] = 0
    np.testing.assert_array_equal(lg.jit(lg.vmap(steps_to_reach))(targets), targets)


def test_one_example_or_none():
    gradients = lg.vmap(lg.grad(lambda a: newton(lg.while_loop, a)))
    assert_close(gradients(np.array([4.0])), np.array([lg.grad(lambda a: newton(plain_while, a))(4.0)]))
    assert gradients(np.zeros(0)).shape == (0,)


def test_vmap_inside_vmap():
    ends = np.array([[0.0, 0.0, 0.0], [0.0, 2.0, 0.5]])
    got = lg.vmap(lg.vmap(lambda end: compiled(W, end)))(ends)
    assert_close(got, np.vectorize(lambda end: plain(W, end))(ends))


@slow
@pytest.mark.parametrize("limit", ["checkpoints", "memory"])
def test_a_long_loop_is_cut_into_pieces_at_several_depths(monkeypatch, limit):
    if limit == "checkpoints":
        monkeypatch.setattr(backward, "MOST_CHECKPOINTS", 4)
    else:
        monkeypatch.setattr(scan_args, "DEFAULT_MEMORY", 0)
    gradient = lg.grad(lambda w, end: drift(lg.while_loop, w, end, max_steps=201))
    for end in np.linspace(0, 4.5, 13):
        assert_close(gradient(W, end), lg.grad(plain)(W, end))


def decay(w, n, max_steps):
    def body(state):
        return state[0] + 1, state[1] * w

    return lg.while_loop(lambda state: state[0] < n, body, (0, np.ones(w.shape)), max_steps=max_steps)[
        1
    ].sum()


def workspace_bytes(jitted, *args):
    """All the memory of a call, but for its arguments and results."""
    return int(re.search(r"([\d,]+) bytes of workspace", str(jitted.program(*args).plan))[1].replace(",", ""))


@slow
def test_memory_follows_neither_the_cap_nor_the_steps():
    w, n = np.full(100, 1.00001), 50_000  # a state for each step would take 40 MB, and for the cap 800 GB
    gradient = lg.jit(lg.grad(lambda w, n: decay(w, n, 10**9)))
    assert_close(gradient(w, np.int64(n)), n * w ** (n - 1))
    assert workspace_bytes(gradient, w, np.int64(n)) < 4_000_000


@slow
def test_the_checkpoints_keep_to_the_memory_budget(monkeypatch):
    monkeypatch.setattr(scan_args, "DEFAULT_MEMORY", 8_000_000)
    w = np.full(10_000, 1.001)  # 256 states would take 20 MB
    gradient = lg.jit(lg.grad(lambda w: decay(w, 700, 1024)))
    assert_close(gradient(w), 700 * w**699)
    assert workspace_bytes(gradient, w) < 8_000_000


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        lg.jit,
        lambda f: lg.jit(lg.grad(f)),  # which has no use for the loop's value
        lambda f: lambda w, n: lg.vmap(f, (None, 0))(w, np.array([1, n])),
        lambda f: lambda *args: _interpreted(f, *args),
    ],
    ids=["eager", "jit", "jit of grad", "vmap", "interpreted"],
)
def test_reaching_max_steps_is_an_error(wrap):
    f = wrap(lambda w, n: decay(w, n, 5))
    assert np.all(np.isfinite(f(W, np.int64(5))))
    with pytest.raises(RuntimeError, match=r"max_steps=5 steps.*raise max_steps$"):
        f(W, np.int64(6))


def _interpreted(f, *args):
    with lg.interpreted():
        return f(*args)


@pytest.mark.skipif(os.name == "nt", reason="it sends itself a signal")
def test_an_endless_loop_can_be_interrupted():
    def run(limit):
        return lg.while_loop(lambda x: x < limit, lambda x: np.sin(x) + 1, 0.0, max_steps=10**18)

    expected = run(1.5)
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            run(5.0)
    finally:
        signal.signal(signal.SIGINT, before)
    assert run(1.5) == expected


def test_no_step_runs_past_the_end():
    """The step after the last would index out of bounds, as would the first of some examples."""

    def total(table, start):
        def body(state):
            i, total = state
            return i + 1, total + lg.take(table, i) ** 2

        return lg.while_loop(lambda state: state[0] < len(table), body, (start, 0.0))[1]

    assert_close(total(W, 0), np.sum(W**2))
    assert total(W, 7) == 0
    for starts, counts in [([9, 2, 0, 3], [1, 1, 2]), ([9, 5, 4, 3], [0, 0, 0])]:
        f = lg.value_and_grad(lambda w, starts=starts: lg.vmap(total, (None, 0))(w, np.array(starts)).sum())
        assert_close(f(W), (np.sum(counts * W**2), 2 * W * counts))
    with pytest.raises(IndexError):
        total(W, -4)


def newton(loop, a):
    return loop(lambda x: abs(x * x - a) > 1e-3, lambda x: (x + a / x) / 2, a)


@slow
@pytest.mark.parametrize("lengths", [None, np.array([4, 0, 2])])
def test_inside_a_step(lengths):
    xs = np.random.default_rng(0).uniform(0.5, 30, (4, 3))
    counts = [4, 4, 4] if lengths is None else lengths
    xs[np.arange(4)[:, None] >= counts] = np.nan

    def loss(w, xs, lengths):
        def step(h, x):
            h = lg.vmap(lambda a: newton(lg.while_loop, a))(h * w + x)
            return h, h

        return lg.scan(step, np.ones(3), xs, lengths=lengths)[1].sum()

    def expected(w):
        total = 0
        for row, count in enumerate(counts):
            h = 1.0
            for x in xs[:count, row]:
                h = newton(plain_while, h * w + x)
                total = total + h
        return total

    for wrap in (lambda f: f, lg.jit):
        assert_close(wrap(lg.value_and_grad(loss))(0.8, xs, lengths), lg.value_and_grad(expected)(0.8))
    assert_close(_interpreted(loss, 0.8, xs, lengths), expected(0.8))


def test_a_row_of_no_steps_starts_no_endless_loop():
    def step(h, x):
        return h + lg.vmap(lambda a: lg.while_loop(lambda y: y < 10, lambda y: 2 * y, a))(x), None

    f = lg.jit(lambda xs, lengths: lg.scan(step, np.zeros(2), xs, lengths=lengths)[0])
    assert_close(f(np.array([[1.0, 0], [3, 0]]), np.array([2, 0])), np.array([28.0, 0]))


def test_rows_with_lengths_may_not_share_a_condition():
    def step(h, x):
        return lg.while_loop(lambda h: np.any(h > 1), lambda h: h / 2, h + x), None

    with pytest.raises(ValueError, match="rows"):
        lg.scan(step, np.ones(2), np.ones((3, 2)), lengths=[3, 1])


@slow
def test_loops_and_branches_inside_a_loop():
    def f(loop, choose, a):
        def body(x):
            return choose(x > 4, lambda: newton(loop, x), lambda: 0.7 * x) * np.cos(a / 100)

        return loop(lambda x: x > 1, body, a, max_steps=64)

    points = np.array([0.5, 3.0, 40.0])
    expected = stacked([lg.value_and_grad(lambda a: f(plain_while, plain_cond, a))(a) for a in points])
    ours = lg.value_and_grad(lambda a: f(lg.while_loop, lg.cond, a))
    assert_close(stacked(list(map(ours, points))), expected)
    assert_close(lg.vmap(lambda a: f(lg.while_loop, lg.cond, a))(points), expected[0])


def test_state_types():
    count, x, z = lg.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * 0.5, s[2] * 1j), (0, np.ones(2, np.float32), 1 + 0j)
    )
    assert (count, count.dtype, x.dtype, z) == (3, np.int64, np.float32, -1j)
    assert lg.while_loop(lambda x: x > 1, lambda x: x / 2, 5) == 0.625

    def collatz(state):
        steps, n = state
        return steps + 1, np.where(n % 2 == 0, n // 2, 3 * n + 1)

    assert lg.while_loop(lambda state: state[1] != 1, collatz, (0, 27)) == (111, 1)


def test_python_integers_in_init_may_become_python_floats():
    def bisect(loop, cond):
        def halve(ends):
            low, high = ends
            middle = (low + high) / 2
            return cond(middle**2 > 2, lambda: (low, middle), lambda: (middle, high))

        return loop(lambda ends: ends[1] - ends[0] > 1e-6, halve, (0, 40))

    assert_close(bisect(lg.while_loop, lg.cond), bisect(plain_while, plain_cond))


def test_a_python_integer_from_a_branch_must_fit_the_other_branch():
    xs = np.array([0, 5, 0, 5], np.uint8)

    def replace_zeros(number):
        return lg.vmap(lambda x: lg.cond(x > 0, lambda: x, lambda: number))(xs)

    assert (replace_zeros(255).tolist(), replace_zeros(255).dtype) == ([255, 5, 255, 5], np.uint8)
    with pytest.raises(OverflowError, match="uint8"):
        replace_zeros(-1)


@slow
def test_gradient_through_a_complex_state():
    def escape(loop, c):
        return abs(loop(lambda z: abs(z) < 2, lambda z: z * z + c, c))

    points = np.array([0.5 + 0.5j, 3, 0.2 + 1j])
    expected = np.array([lg.grad(escape, 1)(plain_while, c) for c in points])
    assert_close(lg.vmap(lg.grad(lambda c: escape(lg.while_loop, c)))(points), expected)


def test_a_singular_point_is_told_from_an_unused_one():
    def root(x):
        return lg.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, np.sqrt(s[1])), (0, x))[1]

    x = np.array([0.0, 4.0])
    assert_close(lg.grad(lambda x: root(x)[1])(x), np.array([0, 0.25]))
    assert_close(lg.grad(lambda x: np.cos(root(x)).sum())(x), np.array([np.nan, -np.sin(2) / 4]))


def test_a_custom_rule_runs_in_each_step():
    clipped = lg.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -1, 1),))

    def f(loop, w):
        return loop(lambda x: x < 50, lambda x: clipped(x) * clipped(w), 1.0)

    assert_close(*[lg.grad(lambda w, loop=loop: f(loop, w))(3.0) for loop in (lg.while_loop, plain_while)])


def test_a_body_that_needs_values_runs_in_python():
    with pytest.warns(match="while_loop is not compiled"):
        assert lg.while_loop(lambda x: x < 3, lambda x: np.array([1, 4, 0])[x], 0) == 4


# cond


def guarded(choose, x, i, table):
    """Each branch fails where it is not taken: by an index, a factorization or an infinite slope."""
    a = choose(i < 3, lambda: lg.take(table, i) * x, lambda: 0.5)
    b = choose(x > 0, lambda x: np.linalg.cholesky(x * np.eye(2)).sum(), lambda x: x * x, x)
    return a + b + choose(x > 0, np.sqrt, np.sin, x)


@slow
def test_a_branch_that_is_not_taken_has_no_effect():
    xs, ids = np.array([2.0, 0.0, -1.0, 3.0]), np.array([7, 1, 3, 2])
    expected = stacked([lg.value_and_grad(guarded, (1, 3))(plain_cond, x, i, W) for x, i in zip(xs, ids)])
    f = lg.value_and_grad(lambda x, i, table: guarded(lg.cond, x, i, table), (0, 2))
    jitted = lg.jit(f)
    assert_close(stacked([f(x, i, W) for x, i in zip(xs, ids)]), expected)
    assert_close(stacked([jitted(x, i, W) for x, i in zip(xs, ids)]), expected)
    assert_close(lg.vmap(f, (0, 0, None))(xs, ids, W), expected)

    def in_a_scan(xs):
        return lg.scan(lambda _, x: (None, guarded(lg.cond, *x, W)), None, (xs, ids))[1].sum()

    assert_close(lg.grad(in_a_scan)(xs), expected[1][0])
    assert_close(lg.jvp(in_a_scan, (xs,), (np.ones(4),))[1], expected[1][0].sum())
    with pytest.raises(IndexError):
        jitted(xs[0], np.int64(-9), W)


def test_a_branch_that_no_example_takes_is_skipped():
    def f(x):
        def endless():
            return lg.while_loop(lambda y: y == y, np.sin, x, max_steps=10)

        return lg.cond(x > 5, endless, lambda: -x)

    assert_close(lg.jit(lg.vmap(f))(W), -W)
    with pytest.raises(RuntimeError, match="max_steps"):
        lg.vmap(f)(W * 10)


@slow
def test_second_derivative_of_a_branch():
    def f(x, i):
        return lg.cond(i < 3, lambda: lg.take(W, i) * x**3, lambda: np.sin(x))

    second = lg.jit(lg.grad(lg.grad(f)))
    assert_close([second(2.0, np.int64(1)), second(2.0, np.int64(3))], [12 * W[1], -np.sin(2.0)])


def test_a_branch_may_take_a_gradient_of_plain_arrays():
    zeros = np.zeros(1_000_000)  # so many that the rules use the pool

    def scaled(x):
        return x * lg.grad(lambda v: np.tanh(v).sum())(zeros).mean()

    assert_close(traced_cond(scaled, np.negative), abs(W))


def test_an_optimizer_may_not_step_in_a_branch():
    optimizer = lg.optim.Adam(0.1)

    @lg.jit
    def train(w, g):
        return lg.cond(np.isfinite(g).all(), lambda: optimizer.step(w, g), lambda: w)

    with pytest.raises(TypeError, match=r"optimizer\.update"):
        train(W, W)


def test_small_branches_leave_a_step_in_one_kernel():
    @lg.jit
    def f(xs):
        return lg.scan(lambda h, x: (lg.cond(x > 0, lambda: h + np.log(x), lambda: 0.0), None), xs[0], xs)[0]

    xs = np.array([1, -1, 2, 3], np.float32)
    assert f(xs).dtype == np.float32
    assert_close(f(xs), np.log(6), rtol=1e-6)
    assert "times:" not in str(f.program(xs).plan)


# What is refused


def traced_cond(true_fun, false_fun):
    return lg.vmap(lambda x: lg.cond(x > 0, true_fun, false_fun, x))(W)


def test_side_effects_and_draws_are_refused():
    rng, calls = np.random.default_rng(0), {"count": 0}

    def draws(x):
        return x + rng.random()

    def counts(x):
        calls["count"] += 1
        return x

    for f, message in [(draws, "draws random numbers"), (counts, "changes something outside")]:
        with pytest.raises(TypeError, match=message):
            lg.while_loop(lambda x: x < 0, f, 1.0)
        with pytest.raises(TypeError, match=message):
            lg.while_loop(lambda x, f=f: f(x) < 0, np.sin, 1.0)
        with pytest.raises(TypeError, match=message):
            traced_cond(np.sin, f)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lg.while_loop(lambda x: x > 0, np.sin, W), ValueError, "one boolean.*lg.vmap"),
        (lambda: lg.while_loop(lambda x: None, np.sin, W), TypeError, "one boolean"),
        (lambda: lg.while_loop(np.any, lambda x: x[1:], W), ValueError, "shape of state"),
        (lambda: lg.while_loop(np.any, lambda x: (x, x), W), TypeError, "structure"),
        (lambda: lg.while_loop(np.any, np.sin, W, max_steps=0), ValueError, "max_steps"),
        (lambda: lg.while_loop(np.any, lambda x: (x + x) / 2, np.int8(100)), TypeError, "dtype"),
        (lambda: lg.cond(W > 0, np.sin, np.cos, W), ValueError, "pred must be one boolean"),
        (lambda: traced_cond(np.sin, lambda x: (x, x)), TypeError, "same structure"),
        (lambda: traced_cond(np.sin, lambda x: x * W), ValueError, "same shapes"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
