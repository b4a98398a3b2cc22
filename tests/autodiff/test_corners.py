"""Places where the rows, Python's own numbers or a random draw could be lost sight of."""

import contextlib
import functools
import threading
import warnings

import numpy as np
import pytest

import loopgrad as lg
from loopgrad.compiler.codegen.kernel import kernel_for

LENGTHS = np.array([3, 1, 0, 2])


@contextlib.contextmanager
def not_compiled():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not compiled")
        yield


MODES = pytest.mark.parametrize("mode", [contextlib.nullcontext, lg.interpreted])


@lg.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (doubled(x), None), lambda _, g: (2 * g,))

OUTPUTS = {
    "a sum with a bias": lambda p, h, x: np.sum(h + p["b"]),
    "a sum of the input": lambda p, h, x: np.sum(x + p["b"]),
    "a mean of a read-out": lambda p, h, x: np.mean(h @ p["w"] + p["b"]),
    "a sum with each row's own": lambda p, h, x: np.sum(h + p["c"]),
    "a product of a sum": lambda p, h, x: h.sum(0) @ p["w"],
    "a product over rows": lambda p, h, x: (h + p["b"]).T @ p["c"],
    "a per-row output": lambda p, h, x: h + p["b"] + p["c"],
    "a sum beside a custom rule": lambda p, h, x: np.sum(doubled(h) + p["b"]),
}


@pytest.mark.quick_cases(2)
@MODES
@pytest.mark.parametrize("H", [3, 4], ids=["H is not B", "H is B"])
@pytest.mark.parametrize("trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("name", OUTPUTS)
def test_rows_past_their_length_count_in_no_derivative(name, trained, H, mode):
    rng = np.random.default_rng(0)
    p = {"w": rng.normal(size=(H, H)), "b": rng.normal(size=H), "c": rng.normal(size=(4, H)), "k": 0.7}
    xs, v = rng.normal(size=(3, 4, H)), {name: rng.normal(size=np.shape(x)) for name, x in p.items()}

    def loss(p):
        def step(h, x):
            return np.tanh((h @ p["w"] if trained else h) + x), OUTPUTS[name](p, h, x)

        return np.sin(lg.scan(step, np.ones((4, H)), xs, lengths=LENGTHS)[1] * p["k"]).sum()

    def along(f):  # one direction is enough, and quick
        return lambda s: f({name: p[name] + s * v[name] for name in p})

    with mode():
        lg.check_grad(along(loss), 0.0)
        lg.check_grad(along(lambda p: sum(np.sum(g * v[k]) for k, g in lg.grad(loss)(p).items())), 0.0)


@MODES
@pytest.mark.parametrize("rows", [1, 2])
def test_a_step_that_is_not_compiled_skips_rows_as_kernels_do(rows, mode):
    table, ids = np.arange(4.0).reshape(4, 1) / 100, np.ones((4, rows), int)

    def loss(w, look_up):
        def step(state, i):
            h, pointer = state  # past its length a row has h = 0, and a pointer outside the table
            h = np.log(h) @ w * 0.1 + h - 1 + look_up(pointer)
            return (h * (pointer != 3)[:, None], pointer + i), (h.sum(), h.sum(0))

        first = np.array([[2.0], [9.0]])[:rows], np.array([2, 0])[:rows]
        _, (total, by_feature) = lg.scan(step, first, ids, lengths=[2, 4][:rows])
        return (total**2).sum() + by_feature.sum()

    right = lg.value_and_grad(loss)(np.ones((1, 1)), lambda i: lg.take(table, i))
    with mode(), not_compiled():
        value, gradient = lg.value_and_grad(loss)(np.ones((1, 1)), lambda i: table[i])
    assert np.isfinite(right[1]).all()
    np.testing.assert_allclose([value, gradient.item()], [right[0], right[1].item()], rtol=1e-12)


def test_rows_that_interact_are_refused_also_where_the_step_is_not_compiled():
    def step(h, i):
        return h - h.mean(0) + np.eye(2)[i], None

    with pytest.raises(ValueError, match="rows of this step interact"):
        lg.scan(step, np.ones((2, 2)), np.ones((3, 2), int), lengths=[3, 1])


def test_interpreted_shows_values_with_lengths():
    seen = []
    with lg.interpreted():
        lg.scan(
            lambda h, x: (h + x, seen.append(f"{h[0]:.0f}")), np.zeros(2), np.ones((3, 2)), lengths=[2, 1]
        )
    assert seen == ["0", "1"]


def test_a_scan_with_lengths_inside_a_step_keeps_nan_out_of_the_gradient():
    def loss(w):
        def inner(h, _):
            return np.log(h) @ w * 0 + h - 1, None

        def outer(total, h):
            return total + lg.scan(inner, h, steps=4, lengths=[4, 2])[0], None

        return lg.scan(outer, np.zeros((2, 1)), np.array([[[9.0], [2.0]]]))[0].sum()

    assert lg.value_and_grad(loss)(np.ones((1, 1))) == (5, 0)


def branching(h, x, rng):
    return (x if rng.random() < 0.999 else h), None


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "step",
    [
        functools.partial(branching, rng=np.random.default_rng(0)),
        lambda h, x, *, rng=RNG: branching(h, x, rng),
        lambda h, x: (x if np.random.rand() < 0.999 else h, None),
        lambda h, x, draw=RNG.random: (x if draw() < 0.999 else h, None),
    ],
)
def test_a_random_branch_is_refused_on_any_thread(step):
    errors = []

    def run():
        with pytest.raises(TypeError) as caught:
            lg.scan(step, np.zeros(2), np.ones((3, 2)))
        errors.append(str(caught.value))

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert "draws random numbers" in errors[0]


def test_a_random_branch_is_refused_once_it_is_switched_on():
    def run(p):
        return lg.scan(lambda h, x: (h if p and RNG.random() < p else x, None), np.zeros(2), np.ones((3, 2)))[
            0
        ]

    assert run(0).tolist() == [1, 1]
    with pytest.raises(TypeError, match="draws random numbers"):
        run(1e-9)


def test_python_numbers_keep_pythons_rules():
    assert lg.value_and_grad(lambda x: x * ((x > 0) + (x > 1)) * ((x > 0) - (x < 0)))(2.0) == (4, 2)
    _, ys = lg.scan(lambda t, _: (t + 1, ((t > 0) + (t > 1), 2**-t)), 0, steps=3)
    assert [y.tolist() for y in ys] == [[0, 1, 2], [1, 0.5, 0.25]]
    value, _ = lg.value_and_grad(lambda a: lg.stop_gradient(a) * np.float32(1) * a)(2.0)
    assert value.dtype == np.float32


def test_narrow_integers_compare_with_any_python_integer():
    _, ys = lg.scan(lambda _, x: (None, (x == -1) | (x >= 256)), None, np.array([[0, 255]], np.uint8))
    assert not ys.any()


def test_a_shape_cannot_be_assigned():
    def f(x):
        x.shape = (3, 1)

    with pytest.raises(AttributeError, match="shape"):
        lg.grad(f)(np.ones(3))


@pytest.mark.parametrize("form", ["dot", "in place"])
def test_a_loss_that_runs_under_grad_runs_without(form):
    def loss(w):
        def step(h, x):
            z = w @ np.ones(2)
            if form == "dot":
                return np.tanh(w.dot(h) + x + z), None
            z += w @ h + x
            return np.tanh(z), None

        return lg.scan(step, np.zeros(2), np.ones((3, 2)))[0].sum()

    value, _ = lg.value_and_grad(loss)(np.eye(2) / 5)
    with pytest.warns(UserWarning, match="not compiled"):
        assert loss(np.eye(2) / 5) == pytest.approx(value)


def test_straight_through_rounding_with_a_default_argument():
    @lg.custom_vjp
    def quantize(x, levels=2):
        return np.round(x * levels) / levels

    quantize.defvjp(lambda x, levels: (quantize(x, levels=levels), None), lambda _, g: (g, None))
    xs = np.array([[0.25, 0.75, -0.25, -1.3, 0.24999999999999997, 2.0**52 + 1]])
    ys, pullback = lg.vjp(lambda xs: lg.scan(lambda _, x: (None, quantize(x)), None, xs)[1], xs)
    assert ys.tolist() == (np.round(xs * 2) / 2).tolist() and (pullback(xs)[0] == xs).all()


def test_binary_cross_entropy_of_certain_and_right_answers():
    assert lg.binary_cross_entropy([np.inf, -np.inf], [1, 0]).tolist() == [0, 0]


def test_an_unbatched_first_leaf_does_not_hide_the_batch():
    def run(B):
        def step(state, x):
            decay, h = state
            return (decay * 0.9, np.tanh(h @ np.eye(3) + decay + x)), None

        return lg.scan(step, (np.ones(3), np.zeros((B, 3))), np.ones((2, B, 3)))

    run(4)
    before = kernel_for.cache_info().misses
    run(5)
    assert kernel_for.cache_info().misses == before


def test_many_small_look_ups_add_up_beside_other_uses():
    def f(table):
        return sum((i * table[np.array([i % 7, 3])]).sum() for i in range(20)) + table[1].sum() + table.sum()

    right = np.ones((9, 2))
    np.add.at(right, np.arange(20) % 7, np.arange(20)[:, None])
    right[[3, 1]] += [[190], [1]]
    assert (lg.grad(f)(np.ones((9, 2))) == right).all()


def test_a_keyword_argument_may_be_called_f():
    assert lg.grad(lambda x, f: x * f)(1.0, f=2.0) == 2
