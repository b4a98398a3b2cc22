"""``vmap`` against a Python loop over examples, and ``jvp`` against the backward pass and differences."""

from functools import partial

import numpy as np
import pytest
import scipy.special

import loopgrad as lg
from loopgrad import compiler
from loopgrad.autodiff import transforms
from loopgrad.pytree import map_leaves
from tests.autodiff.test_custom_rules import clip, custom, rules
from tests.support.oracle import (
    assert_same,
    curvature,
    direction,
    dot,
    loop,
    normal,
    one_by_one,
    refused,
    results_and_gradients,
    score,
    slope,
)

N, T, B, H = 3, 5, 4, 3
OPTIONS = [{}, {"reverse": True, "truncate": 2, "memory": 300}]


def rnn(w, h, xs, lengths=None, scan=lg.scan, **options):
    def step(h, x):
        h = np.tanh(h @ w["w"] + x + w["b"])
        return h, (h, np.sum(h + w["b"]))

    return scan(step, h, xs, **options if lengths is None else options | {"lengths": lengths})


def arguments(axes, rows):
    def one(axis, *shape):
        return normal(*shape) if axis is None else normal(N, *shape, seed=1)

    return {"w": one(axes[0], H, H), "b": one(axes[0], H)}, one(axes[1], *rows, H), one(axes[2], T, *rows, H)


@pytest.fixture
def loops(monkeypatch):
    """The number of rows of each loop that runs."""
    found, run = [], compiler.run
    monkeypatch.setattr(
        compiler, "run", lambda loop, *args: found.append(loop.rows and loop.rows.size) or run(loop, *args)
    )
    return found


def assert_maps(f, axes, args, *rest):
    def outcome(vmap):
        each = vmap(lg.grad(lambda *args: score(f(*args)), (0, 1, 2)), axes)(*args, *rest)
        return each, results_and_gradients(lambda args: vmap(f, axes)(*args, *rest), args)

    assert_same(outcome(lg.vmap), outcome(one_by_one))


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("rows", [(), (B,)], ids=["one sequence", "a batch"])
@pytest.mark.parametrize("axes", [(None, None, 0), (0, None, None)], ids=["inputs", "weights"])
def test_examples_become_the_rows_of_one_loop(axes, rows, loops):
    args = arguments(axes, rows)
    lg.vmap(rnn, axes)(*args)
    assert loops == [N]
    assert_maps(rnn, axes, args)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "options"])
@pytest.mark.parametrize(
    ("axes", "lengths", "ran"),
    [
        ((None, None, 0, 0), [[5], [0], [3]], [N]),
        ((0, None, None, None), [4], [N]),
        ((0, None, None, None), [5, 0, 3, 1], [B]),
        ((None, None, None, 0), [[5, 0, 3, 1], [1, 2, 3, 4], [0, 0, 0, 0]], [None]),
    ],
)
def test_vmap_with_lengths(axes, lengths, ran, options, loops):
    lengths = np.array(lengths)
    args, f = arguments(axes, lengths.shape[-1:]), partial(rnn, **options)
    lg.vmap(f, axes)(*args, lengths)
    assert loops == ran
    assert_maps(f, axes, args, lengths)


@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "options"])
def test_a_batch_that_fills_tiles_keeps_its_rows_inside_one_loop_over_examples(options, loops):
    axes, f = (0, None, None), partial(rnn, **options)
    args = arguments(axes, (16,))
    lg.vmap(f, axes)(*args)
    assert loops == [None]
    assert_maps(f, axes, args)


@pytest.mark.parametrize("count", [0, 1])
def test_few_examples(count):
    w, h, xs = arguments((None, None, 0), ())
    f = lg.vmap(partial(rnn, w, h))
    assert_same(f(xs[:count]), map_leaves(lambda y: y[:count], f(xs)))


def test_axes_nests_and_keywords():
    a, b, c = normal(2, 5), normal(2), normal(5)
    f = lambda p, name, c: {"sum": p["a"] + p["b"] * c, name: p["b"], "one": 1.0}  # noqa: E731
    found = lg.vmap(f, [{"a": -1, "b": None}, None], {"sum": 1, "b": None, "one": 0})(
        {"a": a, "b": b}, "b", c=c
    )
    assert_same(found, {"sum": a + b[:, None] * c, "b": b, "one": np.ones(5)})
    assert_same(lg.vmap(lg.vmap(np.dot, (None, 0)), (0, None))(a, a), a @ a.T)
    assert not np.shares_memory(lg.vmap(lambda x: x)(a), a)


def test_an_ensemble_of_layers():
    layers = [lg.nn.LSTM(H, 4, rng=seed, dtype=np.float64) for seed in range(N)]
    stack, xs = map_leaves(lambda *ws: np.stack(ws), *layers), normal(T, B, H)
    assert_same(lg.vmap(lambda layer: layer(xs)[0])(stack), np.stack([layer(xs)[0] for layer in layers]))


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: lg.vmap(np.add)(np.ones(2), np.ones(3)), r"args\[\d\] has \d, args\[\d\] has \d"),
        (lambda: lg.vmap(np.add)(np.ones(2), 1.0), r"args\[1\].*no axis 0"),
        (lambda: lg.vmap(np.add, (0,))(np.ones(2), np.ones(2)), "in_axes"),
        (lambda: lg.vmap(np.sin, None)(np.ones(2)), "selects none"),
        (lambda: lg.vmap(np.sin, 0, None)(np.ones(2)), "out_axes is None"),
        (lambda: lg.vmap(lambda x: x if x > 0 else -x)(np.ones(2)), r"np\.where"),
        (lambda: lg.vmap(lambda i: np.ones(3)[i])(np.arange(2)), r"lg\.take"),
        (lambda: lg.vmap(lambda n: lg.mask(n, 3))(np.array([[1], [4]])), "between 0 and T"),
        (lambda: lg.jvp(np.sin, np.ones(2), np.ones(2)), "tuples"),
        (lambda: lg.jvp(np.sin, (np.ones(2),), (np.ones(3),)), r"primals\[0\].*\(2,\)"),
    ],
)
def test_mistakes(call, pattern):
    with refused(pattern):
        call()


def test_vmap_gives_a_custom_rule_each_examples_own_cotangent():
    product = custom(np.multiply, lambda f, w, x: (f(w, x), x), lambda x, g: (np.clip(g * x, -1, 1), None))
    xs = np.array([0.5, 3, 4])
    assert lg.grad(lambda w: lg.vmap(product, (None, 0))(w, xs).sum())(1.0) == 2.5

    def f(w, h, xs):
        return lg.scan(lambda h, x: (np.sin(3 * clip(h) @ w["w"]) + product(w["b"], x), h), h, xs)

    assert_maps(f, (None, None, 0), arguments((None, None, 0), ()))


def test_rules_that_call_another_library():
    plain = lambda f: lambda x: f(np.asarray(x))  # noqa: E731
    j0 = custom(
        plain(scipy.special.j0), lambda f, x: (f(x), x), lambda x, g: (-np.asarray(g) * scipy.special.j1(x),)
    )
    x = normal(3)
    assert_same(lg.vmap(j0)(x), scipy.special.j0(x))
    assert_same(lg.jacobian(j0)(x), np.diag(-scipy.special.j1(x)))


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "options"])
@pytest.mark.parametrize("lengths", [None, [5, 0, 3, 1]], ids=["full", "lengths"])
@pytest.mark.parametrize("moving", ["all", "b"])
def test_jvp_is_the_transpose_of_vjp(moving, lengths, options):
    args = arguments((None,) * 3, (B,))
    f, x = (lambda x: rnn(*x, lengths, **options)), args
    if moving == "b":
        f, x = (lambda b: rnn(args[0] | {"b": b}, *args[1:], lengths, **options)), args[0]["b"]
    v, (value, pullback) = direction(x), lg.vjp(f, x)
    found, tangent = lg.jvp(f, (x,), (v,))
    assert_same(found, value)
    u = direction(value, 1)
    assert dot(u, tangent) == pytest.approx(dot(pullback(u), (v,)), rel=1e-10)
    if not options:
        assert_same(tangent, slope(f, x, v), 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [None, [5, 0, 3, 1]], ids=["full", "lengths"])
def test_second_derivatives_by_any_mix_of_modes(lengths):
    x = arguments((None,) * 3, (B,))
    f, v = lambda x: score(rnn(*x, lengths)), direction(x)
    expected = curvature(f, x, v)
    along = lambda x: lg.jvp(f, (x,), (v,))[1]  # noqa: E731
    assert_same(lg.jvp(lg.grad(f), (x,), (v,))[1], expected)
    assert_same(lg.grad(along)(x), expected)
    assert lg.jvp(along, (x,), (v,))[1] == pytest.approx(dot(expected, v))


def test_with_jit_either_way_round():
    w, h, xs = arguments((None, None, 0), ())
    f = lambda w, xs: score(rnn(w, h, xs, truncate=2))  # noqa: E731
    each = lambda f: lg.vmap(lg.grad(f), (None, 0))  # noqa: E731
    along = lambda f: lambda w, xs: lg.jvp(f, (w, xs[0]), (w, xs[1]))  # noqa: E731
    for transform in (each, along):
        for jitted in (lg.jit(transform(f)), transform(lg.jit(f))):
            assert_same(jitted(w, xs), transform(f)(w, xs))


def test_jvp_follows_branches_and_custom_rules():
    assert lg.jvp(lambda x: (x * x if x > 0 else x, "aux"), (3.0,), (1.0,), has_aux=True) == (9, 6, "aux")
    f = rules(np, lg)["fwd differs"]
    for scan in (lg.scan, loop):
        g = lambda w, scan=scan: scan(lambda h, x: (f(w * h + x), None), w, normal(T))[0]  # noqa: E731
        assert_same(lg.jvp(g, (0.7,), (1.0,)), lg.value_and_grad(g)(0.7))


def running_sum(g):
    return lg.scan(lambda total, x: (total + x, total + x), np.zeros(()), g, reverse=True)[1]


@pytest.mark.parametrize(
    "bwd, linear",
    [
        (lambda x, g: g / (1 + x * x), True),
        (lambda x, g: sum([np.where(x > 0, -g, 0), g[::-1] @ np.outer(x, x)]), True),
        (lambda x, g: running_sum(g * x), True),
        (lambda x, g: np.clip(g, -1, 1), False),
        (lambda x, g: g * (g > 0), False),
        (lambda x, g: np.sign(g), False),
        (lambda x, g: g / (1 + np.linalg.norm(g)), False),
        (lambda x, g: g + 0.1 * x, False),
        (lambda x, g: lg.stop_gradient(g), False),
        (lambda x, g: running_sum(np.tanh(g)), False),
    ],
)
def test_jvp_refuses_a_rule_that_is_not_linear(bwd, linear):
    f, x, t = custom(lambda x: x, lambda f, x: (x, x), lambda x, g: (bwd(x, g),)), normal(3), np.arange(3.0)
    for g in (f, lambda x: lg.scan(lambda h, _: (f(h), None), x, steps=2)[0]):
        if linear:
            assert_same(lg.jvp(g, (x,), (t,))[1], lg.jacobian(g)(x) @ t)
        else:
            with pytest.raises(TypeError, match="not linear in its cotangent"):
                lg.jvp(g, (x,), (t,))


def test_jvp_is_one_loop_that_keeps_nothing_for_each_step(monkeypatch):
    stacked, run = [], compiler.run
    monkeypatch.setattr(compiler, "run", lambda loop, *args: stacked.append(len(loop.ys)) or run(loop, *args))
    lg.jvp(lambda w: lg.scan(lambda h, _: (np.tanh(w * h + 1), None), np.ones(4), steps=9)[0], (0.5,), (1.0,))
    assert stacked == [0]


def test_jacobians_and_hessians_take_one_pass(loops, monkeypatch):
    w, h, xs = arguments((None,) * 3, ())
    f = lambda w_, scan=lg.scan: rnn(w | {"w": w_}, h, xs, scan=scan)[0]  # noqa: E731
    expected = lg.jacobian(partial(f, scan=loop))(w["w"])
    assert_same(np.tensordot(expected, w["w"]), slope(f, w["w"], w["w"]), 1e-7)
    loops.clear()
    assert_same(lg.jacobian(f)(w["w"]), expected)
    assert len(loops) == 2
    hessian = lg.hessian(lambda w: score(f(w)))(w["w"])
    assert len(loops) == 2 + 4
    assert_same(np.tensordot(hessian, w["w"]), curvature(lambda w: score(f(w)), w["w"], w["w"]))
    monkeypatch.setattr(transforms, "JACOBIAN_BYTES", 500)
    assert_same(lg.jacobian(f)(w["w"]), expected)


@pytest.mark.parametrize("lengths", [None, [5, 0, 3, 1]], ids=["full", "lengths"])
def test_transformations_in_a_step(lengths):
    def run(w, by_hand):
        f = lambda h: np.tanh(h @ w)  # noqa: E731

        def step(h, x):
            if by_hand:
                slopes = (1 - f(h) ** 2)[:, :, None] * w.T
                return f(h) + np.einsum("bij,bj->bi", slopes, x), slopes
            return sum(lg.jvp(f, (h,), (x,))), lg.vmap(lg.jacobian(f))(h)

        return lg.scan(step, normal(B, H), normal(T, B, H), lengths=lengths)

    assert_same(*(results_and_gradients(partial(run, by_hand=hand), normal(H, H)) for hand in (False, True)))


def test_gradient_flow_refuses_lengths_under_vmap():
    w, h, xs = arguments((0, None, None), (B,))
    with refused("vmap with lengths"):
        lg.gradient_flow(lambda w: lg.vmap(lambda w: rnn(w, h, xs, [5, 0, 3, 1])[0])(w).sum(), w)
