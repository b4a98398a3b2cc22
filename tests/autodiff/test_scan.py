"""``scan`` equals the Python loop, or says why it cannot."""

import random
import re
import warnings
from collections import namedtuple

import numpy as np
import pytest

import loopgrad as lg
from tests.support.oracle import assert_like_loop, assert_same, loop, normal, refused

State = namedtuple("State", "h count")
T, B, H = 5, 3, 4
h0, xs = normal(B, H), normal(T, B, H)


def rnn(w):
    def step(h, x):
        h = np.tanh(h @ w + x)
        return h, h

    return step


def test_nests_of_any_kind_and_type():
    def run(scan, p):
        def step(state, x):
            h = np.where(x["on"][:, None], np.tanh(state.h * p["w"] + x["pair"][0]), x["pair"][1])
            return State(h, state.count + x["on"]), {"h": [h, None], "high": h > 0, "count": state.count}

        return scan(step, State(p["h"], np.zeros(B, np.int32)), {"pair": (p["xs"], xs), "on": xs[..., 0] > 0})

    assert_like_loop(run, {"w": normal(H), "h": h0, "xs": 2 * xs})


def test_values_that_only_pass_through():
    def run(scan, p):
        def step(state, x):
            a, b, _, _, kept = state
            return (b, a, x, p["closed"], kept), (a, a, x, p["closed"], np.ones(2))

        return scan(step, (p["a"], p["b"], p["a"], h0, p["b"]), p["xs"])

    assert_like_loop(run, {"a": h0, "b": h0 + 1, "closed": h0 - 1, "xs": xs})


def test_steps_without_xs_and_no_ys():
    def run(scan, w):
        final, ys = scan(lambda h, x: (np.sin(h * w) if x is None else 0, None), h0, steps=4)
        assert ys is None
        return final

    assert_like_loop(run, normal(H))


def test_no_state():
    assert_like_loop(lambda scan, w: scan(lambda _, x: (None, x @ w), None, xs), normal(H, 2))


def test_python_numbers_as_state():
    assert_same(lg.scan(lambda n, _: (n + 1, n * n), 0, steps=4), (np.int64(4), np.array([0, 1, 4, 9])))


@pytest.mark.parametrize(("steps", "rows"), [(0, B), (1, B), (T, 1), (T, H), (H, H), (T, 0), (300, 2)])
def test_awkward_sizes(steps, rows):
    p = normal(H, H) / 3, normal(rows, H), normal(steps, rows, H)
    assert_like_loop(lambda scan, p: scan(rnn(p[0]), p[1], p[2]), p)


def test_leaves_with_unrelated_leading_sizes():
    def run(scan, p):
        def step(state, x):
            a, b, total = state
            return (np.tanh(a + x[0]), b * x[1], total + np.sum(a) * np.sum(b)), total

        return scan(step, (h0, p["b"], np.float64(0)), (p["xs"], normal(T, 7)))

    assert_like_loop(run, {"b": normal(7), "xs": xs})


def test_a_state_of_one_row_meets_inputs_of_one_row_and_of_many():
    assert_like_loop(lambda scan, p: scan(lambda h, x: (h * x[0], h + x[1]), h0[:1], (p[:, :1], p)), xs)
    assert_like_loop(lambda scan, p: scan(lambda h, x: (np.sin(h * x), h), h0, p), xs[:, :1])


@pytest.mark.parametrize("shape", [(H,), (H, 1), (1, H), (H, H), ()])
def test_a_closed_over_array_when_B_equals_H(shape):
    def run(scan, c):
        return scan(lambda h, x: (np.tanh(h * c + x), h), normal(H, H), normal(T, H, H))

    assert_like_loop(run, normal(*shape, seed=1))


def test_one_array_used_both_for_each_row_and_as_a_weight():
    def run(scan, c):
        return scan(lambda h, x: (np.tanh(h @ c + c * x), h), normal(H, H), normal(T, H, H))

    assert_like_loop(run, normal(H, H, seed=1))


def test_rows_that_interact():
    def run(scan, p):
        return scan(lambda h, x: (np.tanh(p[0] @ h + x - x.mean(axis=0)), h), p[1], xs)

    assert_like_loop(run, (normal(B, B), h0))


def test_a_scan_in_a_step():
    def run(scan, w):
        return scan(lambda h, x: (scan(lambda h, _: (np.tanh(h @ w + x), None), h, steps=3)[0], h), h0, xs)

    assert_like_loop(run, normal(H, H))


@pytest.mark.slow
def test_a_gradient_in_a_step():
    def run(scan, w):
        return scan(lambda h, x: (h - 0.1 * lg.grad(lambda h: np.sum(np.sin(h @ w) * x))(h), h), h0, xs)

    assert_like_loop(run, normal(H, H))


@pytest.mark.parametrize(
    "view",
    [
        lambda a: np.asfortranarray(a),
        lambda a: a[::-1, ..., ::-1],
        lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
        lambda a: np.broadcast_to(a[:1], a.shape),
        lambda a: np.frombuffer(b"\0" + a.tobytes(), offset=1).reshape(a.shape),
    ],
    ids=["fortran", "reversed", "strided", "broadcast", "unaligned and read-only"],
)
def test_arrays_laid_out_in_any_way(view):
    assert_like_loop(lambda scan, p: scan(rnn(p[0]), p[1], p[2]), (view(normal(H, H)), view(h0), view(xs)))


def test_inputs_are_left_alone_and_results_are_the_callers_own():
    h, x = h0.copy(), xs.copy()
    results = [lg.scan(lambda state, x: (state, x), h, x), lg.scan(rnn(np.eye(H)), h, x)]
    expected = [loop(lambda state, x: (state, x), h0, xs), loop(rnn(np.eye(H)), h0, xs)]
    lg.scan(rnn(np.eye(H)), -h, -x)
    assert_same(results, expected)
    for final, ys in results:
        assert type(ys) is np.ndarray and not np.shares_memory(final, ys)
        final[...] = ys[...] = 0
    assert_same((h, x), (h0, xs), 0)


def test_what_a_step_closes_over_is_read_anew_at_each_call():
    w, settings = np.eye(H), {}

    def step(h, x):
        return np.abs(h @ w + x) ** settings["power"] * settings["rate"] / 9, None

    for settings["rate"], settings["power"] in [(0.5, 2), (0.25, 2), (0, 1.5), (1, 0.7), (-0.5, 0)]:
        w[0, 1] += 1
        assert_same(lg.scan(step, h0, xs), loop(step, h0, xs))


def test_the_step_is_traced_and_not_run_at_every_step():
    calls = []
    with pytest.warns(UserWarning, match="calls gets no entry for each step"):
        lg.scan(lambda h, x: (calls.append(1) or h + x, None), h0, normal(1000, B, H))
    assert len(calls) < 10


def test_interpreted_runs_the_plain_loop():
    seen = []

    def step(h, x):
        seen.append(h)
        return (h + x if h > 0 else -h), h

    with lg.interpreted():
        assert_same(lg.scan(step, -1.0, np.ones(3)), (3.0, np.array([-1.0, 1, 2])))
        assert seen == [-1, 1, 2]
        assert lg.grad(lambda h: lg.scan(step, h, np.ones(3))[0])(-1.0) == -1
    with refused(r"np\.where"):
        lg.scan(step, -1.0, np.ones(3))


def test_type_promotion_is_numpys():
    def run(scan, p):
        def step(h, x):
            single, integer, small = x
            ys = single * 0.1, single * np.float64(0.1), single * integer, single * small, integer / 2
            return 0.5 * h + single * p, (*ys, small + 1, small * 100, (single > 0) + small, integer // -2)

        integers = np.arange(T * B * H).reshape(T, B, H) - 9
        return scan(step, h0.astype(np.float32), (xs.astype(np.float32), integers, integers.astype(np.int8)))

    assert_like_loop(run, normal(H, dtype=np.float32), 1e-6)


def test_an_integer_state_becomes_a_float_as_in_the_loop():
    assert_like_loop(lambda scan, xs: scan(lambda h, x: (h + x, h), np.ones((B, H), int), xs), xs)


def test_a_python_zero_as_first_state_leaves_float32_alone():
    assert_like_loop(lambda scan, xs: scan(lambda h, x: (h + x, h + x), 0.0, xs), np.float32([1, 2, 3]), 1e-6)


@pytest.mark.parametrize("transform", [lambda f: f, lg.grad], ids=["value", "grad"])
def test_a_state_that_widens_gets_one_warning_with_the_line(transform):
    def step(h, x):
        h = h * np.float32(0.5)
        h = h + x
        return np.tanh(h), None

    def loss(h, scan):
        return np.sum(scan(step, h, xs)[0])

    with pytest.warns(Warning, match="float64") as caught:
        result = transform(loss)(h0.astype(np.float32), lg.scan)
    (warning,) = caught
    where = f"{warning.message} {warning.filename}:{warning.lineno}"
    assert re.search(rf"test_scan\.py\D+{step.__code__.co_firstlineno + 2}\b", where)
    assert_same(result, transform(loss)(h0.astype(np.float32), loop), 1e-6)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (lambda h, x: (h + np.ones(H + 1), None), ValueError),
        (lambda h, x: (h @ np.ones((H + 1, H)), None), ValueError),
        (lambda h, x: (h, h.reshape(7)), ValueError),
        (lambda h, x: (h, np.concatenate([h, x[0]])), ValueError),
        (lambda h, x: (h, h[:, H]), IndexError),
        (lambda h, x: (h, h[:, [0, H]]), IndexError),
        (lambda h, x: (h, h.sum(axis=2)), np.exceptions.AxisError),
        (lambda h, x: (h, h & x), TypeError),
        (lambda h, x: (h, {}["missing"]), KeyError),
    ],
)
def test_errors_are_the_loops(step, error):
    for scan in (loop, lg.scan):
        with pytest.raises(error):
            scan(step, h0, xs)


def test_a_state_whose_shape_changes_is_named():
    with refused("memory") as caught:
        lg.scan(
            lambda s, x: ({"h": s["h"], "memory": np.hstack([s["memory"], x])}, None),
            {"h": h0, "memory": h0},
            xs,
        )
    assert "(3, 4)" in str(caught.value) and "(3, 8)" in str(caught.value)


@pytest.mark.parametrize(
    ("pattern", "call"),
    [
        ("list", lambda: lg.scan(lambda h, x: (h, None), h0, list(xs))),
        ("steps", lambda: lg.scan(lambda h, x: (h, None), h0)),
        ("steps", lambda: lg.scan(lambda h, x: (h, None), h0, steps=-1)),
        ("steps", lambda: lg.scan(lambda h, x: (h, None), h0, xs, steps=T + 1)),
        ("5.*2|2.*5", lambda: lg.scan(lambda h, x: (h, None), h0, (xs, xs[:2]))),
        ("state", lambda: lg.scan(lambda h, x: h + x, h0[:2], xs[:, :2])),
        ("state", lambda: lg.scan(lambda h, x: ((h, h), None), h0, xs)),
        ("truncate", lambda: lg.scan(lambda h, x: (h, None), h0, xs, truncate=0)),
        ("memory", lambda: lg.scan(lambda h, x: (h, None), h0, xs, memory=-1)),
        (r"np\.where", lambda: lg.scan(lambda h, x: (h if x[0, 0] > 0 else x, None), h0, xs)),
        (r"np\.where|np\.maximum", lambda: lg.scan(lambda h, x: (max(h, x), None), 0.0, xs[:, 0, 0])),
        (r"np\.unique.*test_scan\.py", lambda: lg.scan(lambda h, x: (h, np.unique(h)), h0, xs)),
    ],
)
def test_a_mistaken_call_is_refused(pattern, call):
    with refused(pattern):
        call()


class Noisy:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def step(self, h, x):
        return h + self.rng.normal(size=H), None


def closing_over(rng, draw):
    return lambda h, x: (h + draw(rng), None)


@pytest.mark.parametrize(
    "step",
    [
        lambda h, x: (h + np.random.randn(B, H), None),
        lambda h, x: (h + random.random(), None),
        lambda h, x: (h + np.random.default_rng().normal(size=H), None),
        closing_over(np.random.default_rng(0), lambda rng: rng.normal(size=(B, H))),
        closing_over(np.random.default_rng(0), lambda rng: float(rng.random() < 1e-9)),
        closing_over(np.random.RandomState(0), lambda rng: rng.rand(H) < 1e-9),
        Noisy().step,
    ],
    ids=["global", "python", "unseeded", "generator", "rare event", "rare mask", "attribute"],
)
def test_random_draws_are_refused_with_the_fix(step):
    for _ in range(2):
        with refused("xs"):
            lg.scan(step, h0, xs)


def test_random_draws_are_refused_when_an_equal_step_was_compiled_before():
    rng = np.random.default_rng(0)
    lg.scan(lambda h, x: (h * x - h0, None), h0, xs)
    with refused("xs"):
        lg.scan(lambda h, x: (h * x - rng.normal(size=(B, H)), None), h0, xs)


def test_draws_are_refused_when_the_same_step_drew_nothing_before():
    rng = np.random.default_rng(0)

    def run(training):
        def step(h, x):
            keep = rng.random(3) if training else np.ones(3)
            return h * keep + x, None

        return lg.scan(step, np.zeros(3), np.ones((4, 3)))[0]

    assert run(training=False).tolist() == [4, 4, 4]
    with pytest.raises(TypeError, match="draws random numbers"):
        run(training=True)


def test_equal_arrays_made_in_a_step_are_no_draws():
    final, _ = lg.scan(lambda h, _: (h * np.full(200, 2.0) + np.full(200, 2.0), None), np.ones(200), steps=2)
    assert (final == 10).all()


def test_a_traced_value_that_escapes_raises_when_used():
    kept = []
    with pytest.warns(UserWarning, match="kept gets no entry"):
        lg.scan(lambda h, x: (kept.append(h + x) or h, None), h0, xs)
    in_another_step = lambda h: lg.scan(lambda g, x: (g + h, None), h0, xs)  # noqa: E731
    for use in (lambda h: h + 1, np.sum, np.asarray, in_another_step):
        with refused("escape|outside|after|ended|finished"):
            use(kept[0])


@pytest.mark.parametrize(
    ("name", "f"),
    [
        ("boolean|mask", lambda h, x: h * np.sum(h[x > 0]) / 9),
        (r"lg\.take", lambda h, x: h * normal(H, H)[np.argmax(x, axis=1)]),
    ],
)
def test_a_step_without_machine_code_still_runs_with_one_warning(name, f):
    def loss(h, scan):
        return np.sum(np.sin(scan(lambda h, x: (f(h, x), None), h, xs)[0]))

    for run in (lg.grad(loss), loss):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = run(h0, lg.scan)
        assert_same(result, run(h0, loop))
        assert len(caught) == 1
        assert all("not compiled" in str(w.message) and re.search(name, str(w.message)) for w in caught)


def test_a_plain_table_looked_up_with_take_compiles():
    table, ids = normal(6, H), np.arange(T * B).reshape(T, B) % 6
    assert_like_loop(lambda scan, h: scan(lambda h, i: (h * lg.take(table, i), None), h, ids), h0)
