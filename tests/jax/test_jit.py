"""``loopgrad.jax.jit`` against ``jax.jit``: its transformations, its conventions, and random programs."""

import warnings

import numpy as np
import pytest

jax = pytest.importorskip("jax")
import jax.numpy as jnp  # noqa: E402
from jax import lax  # noqa: E402

from loopgrad.jax import jit, report  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "error::RuntimeWarning"
)  # so every scan is ours, unless a test says so
slow = pytest.mark.slow


def draw(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(0, 0.5, shape))


def assert_same(ours, theirs, tolerance=1e-4):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
        assert (a.shape, a.dtype, a.weak_type) == (b.shape, b.dtype, b.weak_type)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance / 10)


def native_calls(f, *args):
    return jax.jit(f).lower(*args).as_text().count("custom_call @loopgrad_")


def rnn(p, xs):
    def step(state, x):
        h, count = state
        h = jnp.tanh(x + h @ p["w"])
        return (h, count + 1), h

    (h, count), hs = lax.scan(step, (jnp.zeros(xs.shape[1:]), 0), xs)
    return jnp.sum(hs**2 * p["v"]), {"h": h, "count": count}


def gradient(f):
    return jax.value_and_grad(f, (0, 1), has_aux=True)


USES = {
    "plain": lambda jit, p, xs: jit(rnn)(p, xs=xs[0]),
    "jit of grad": lambda jit, p, xs: jit(gradient(rnn))(p, xs[0]),
    "grad of jit": lambda jit, p, xs: gradient(jit(rnn))(p, xs[0]),
    "twice": lambda jit, p, xs: jit(gradient(jit(rnn)))(p, xs[0]),
    "vmap": lambda jit, p, xs: jax.vmap(jit(rnn), (None, 2), (0, {"h": 1, "count": None}))(p, xs),
    "vmap of grad": lambda jit, p, xs: jax.jit(jax.vmap(gradient(jit(rnn)), (None, 0)))(p, xs),
    "jvp": lambda jit, p, xs: jax.jvp(lambda p: jit(rnn)(p, xs[0])[0], (p,), (p,)),
    "hessian": lambda jit, p, xs: jax.hessian(lambda p: jit(rnn)(p, xs[0])[0])(p),
    "grad of grad": lambda jit, p, xs: jax.grad(lambda p: gradient(jit(rnn))(p, xs[0])[1][1].sum())(p),
    "transposed jvp": lambda jit, p, xs: jax.linear_transpose(
        jit(lambda v: jax.jvp(jax.grad(lambda p: rnn(p, xs[0])[0]), (p,), (v,))[1]), p
    )(p),
    "checkpoint": lambda jit, p, xs: gradient(jax.checkpoint(jit(rnn)))(p, xs[0]),
    "in a scan": lambda jit, p, xs: jax.grad(lambda p: lax.map(lambda x: jit(rnn)(p, x)[0], xs).sum())(p),
    "in a while": lambda jit, p, xs: lax.while_loop(
        lambda s: s < 9, lambda s: s + jit(rnn)(p, xs[0] + s)[0] ** 2 + 1, 0.0
    ),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "use", [x if "grad" in x and "jit" in x else pytest.param(x, marks=slow) for x in USES]
)
def test_it_is_what_jax_gives(use):
    p, xs = {"w": draw(3, 3), "v": draw(3)}, draw(2, 5, 4, 3)
    assert_same(USES[use](jit, p, xs), USES[use](jax.jit, p, xs))


def test_both_loops_of_a_gradient_are_ours_and_keep_their_rows():
    args = {"w": draw(3, 3), "v": draw(3)}, draw(5, 4, 3)
    for f in (jit(gradient(rnn)), gradient(jit(rnn))):
        assert native_calls(f, *args) == 2
        assert ["5 steps of 4 rows" in loop.plan for loop in report(f, *args)] == [True, True]


@jax.custom_vjp
def clipped(x):
    return x


clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.25, 0.25),))


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvp(lambda xs, ts: (spike(*xs), ts[0] / (1 + abs(xs[0]))))


def test_derivatives_keep_jaxs_conventions():
    rules = [jnp.abs, jax.nn.relu, lambda x: jnp.maximum(x, 0), lambda x: jnp.where(x > 0, jnp.sqrt(x), 0)]
    rules += [lambda x: jnp.sqrt(x * x), lambda x: jnp.clip(x, 0, 1), clipped, spike, lax.stop_gradient]

    def total(xs):
        return lax.scan(lambda s, x: (s + sum(f(y) for f, y in zip(rules, x)), None), 0.0, xs)[0]

    xs = jnp.tile(jnp.array([[-1.0], [0.0], [1.0]]), len(rules))
    expected = jax.jit(jax.grad(total))(xs)
    assert np.isnan(expected).any()
    assert_same([jit(jax.grad(total))(xs), jax.grad(jit(total))(xs)], [expected] * 2)


@slow
def test_the_scans_of_a_custom_rule_are_ours():
    @jax.custom_vjp
    def f(xs):
        return scan_of(jnp.cos)(xs)

    f.defvjp(lambda xs: (f(xs), xs), lambda xs, g: (g * xs * scan_of(jnp.sin)(xs),))
    ours, xs = jax.value_and_grad(jit(f)), draw(4, 3)
    assert native_calls(ours, xs) == 2
    assert_same(ours(xs), jax.value_and_grad(f)(xs))


def test_a_result_that_nothing_moves_has_no_tangent_to_spoil():
    def f(jit, x):
        moved, still = jit(
            lambda x: lax.scan(lambda c, _: ((c[0] * x, c[1] * 2), None), (x, 0.0), length=3)[0]
        )(x)
        return moved + jnp.sqrt(still)

    assert_same(*[jax.jvp(lambda x, jit=jit: f(jit, x), (2.0,), (1.0,)) for jit in (jit, jax.jit)])


def random_program(seed):
    """A scan whose step is a random expression in its carries, its x, a weight and an index."""
    rng = np.random.default_rng(seed)
    operations = [
        lambda a, b, w, i: a + b,
        lambda a, b, w, i: a * jnp.tanh(b),
        lambda a, b, w, i: jnp.sin(a @ w),
        lambda a, b, w, i: jnp.sin(w @ a.T).T - b,
        lambda a, b, w, i: jnp.where(a > 0.1, b, w[i]),
        lambda a, b, w, i: a - b.mean(0),
        lambda a, b, w, i: jax.nn.softmax(a) + b[:, ::-1],
        lambda a, b, w, i: a.at[i].set(b[0]),
        lambda a, b, w, i: jnp.concatenate([a[:, 1:], b[:, :1]], 1),
        lambda a, b, w, i: lax.cond(i > 1, jnp.sin, jnp.cos, a),
        lambda a, b, w, i: lax.scan(lambda h, x: (h / 2 + x, h), a[0], b)[1],
    ]
    choices = [(rng.choice(operations), *rng.integers(3 + n, size=2)) for n in range(6)]
    reverse = bool(rng.integers(2))

    def loss(w, xs):
        def step(state, x):
            h, c, total, i = state
            values = [h, c, x]
            for operation, a, b in choices:
                values.append(operation(values[a], values[b], w, i))
            return (values[-1], values[-2], total + values[-3].sum(0) + values[-4][0], i + 1), values[4]

        (h, _, total, _), ys = lax.scan(step, (xs[0], xs[1], w[0], 0), xs, reverse=reverse)
        return jnp.sum(h * h) + jnp.sum(jnp.cos(total)) + jnp.mean(ys), ys

    return loss


@slow
@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    f, args = random_program(seed), (draw(3, 3), draw(6, 3 + seed % 2, 3))
    ours = jit(gradient(f)) if seed % 4 < 2 else jax.jit(gradient(jit(f)))
    assert_same(ours(*args), jax.jit(gradient(f))(*args), 1e-3)


@slow
def test_float64_and_a_key_in_the_carry():
    def walk(scale, key):
        def step(state, _):
            x, key = state
            key, own = jax.random.split(key)
            return (x / 2 + scale * jax.random.normal(own, (2,)), key), None

        x, key = lax.scan(step, (jnp.zeros(2), key), length=4)[0]
        return x.sum(), jax.random.key_data(key)

    jax.config.update("jax_enable_x64", True)
    try:
        found = [jax.value_and_grad(x(walk), has_aux=True)(0.5, jax.random.key(1)) for x in (jit, jax.jit)]
        assert_same(*found, 1e-12)
    finally:
        jax.config.update("jax_enable_x64", False)


def scan_of(f):
    return lambda xs: lax.scan(lambda h, x: (f(h * x + 1), None), xs[0], xs)[0].sum()


def test_side_effects_happen_and_other_loops_are_still_ours():
    seen, xs = [], draw(4, 3)

    def noting(x):
        jax.debug.callback(seen.append, x, ordered=True)
        return x

    f = jit(lambda xs: scan_of(noting)(xs) + scan_of(jnp.cos)(xs))
    with pytest.warns(RuntimeWarning, match="side effect"):
        f(xs)
    jax.effects_barrier()
    assert len(seen) == 4 and native_calls(f, xs) == 1


STAYS = {
    "translation of nextafter": scan_of(lambda x: x * lax.nextafter(lax.stop_gradient(x), 9.0)),
    "does not compute in bfloat16": scan_of(lambda x: x.astype(jnp.bfloat16).astype(x.dtype)),
    "in place": scan_of(lambda x: x + jnp.zeros(5000).at[x.argmax()].set(x[0])[:3]),
    "XLA does in place": scan_of(lambda x: x + jnp.ones(5000).at[x.argmax()].add(x[0])[:3]),
    "large Fourier": scan_of(lambda x: x + jnp.fft.irfft(jnp.fft.rfft(x, 2048))[:3]),
    "large matrices": scan_of(lambda x: x + jnp.trace(jnp.linalg.matrix_power(x[0] * jnp.eye(64), 2)) / 64),
    "while loop over tiny arrays": lambda xs: xs.sum() * lax.while_loop(lambda n: n < 5, lambda n: n + 2, 0),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("reason", STAYS)
def test_a_loop_that_stays_in_xla_is_right_and_warns_once(reason):
    f, xs = STAYS[reason], draw(4, 3)
    with pytest.warns(RuntimeWarning, match=f"test_jit.py.* stays in XLA, because .*{reason}") as caught:
        ours = jit(jax.value_and_grad(f))(xs)
    assert len(caught) == 1 and reason in str(report(f, xs))
    assert_same(ours, jax.jit(jax.value_and_grad(f))(xs))


def test_an_unknown_parameter_leaves_its_loop_in_xla():
    from loopgrad.jax.offload import map_equations, map_inside, offload

    def from_the_future(equation):
        if equation.primitive.name == "tanh":
            return equation.replace(params=equation.params | {"slope": 2})
        return map_inside(equation, from_the_future)

    (loop,) = offload(map_equations(jax.make_jaxpr(scan_of(jnp.tanh))(draw(4, 3)), from_the_future))[1]
    assert "the parameter slope of tanh" in loop.reason


def test_a_scan_inside_a_loop_that_stays_is_still_ours():
    def f(xs):
        return lax.while_loop(lambda s: s < 20, lambda s: s + scan_of(jnp.cos)(xs + s / 100) + 4, 0.0)

    with warnings.catch_warnings(action="ignore"):
        assert native_calls(jit(f), draw(4, 3)) == 1
        assert_same(jit(f)(draw(4, 3)), jax.jit(f)(draw(4, 3)))


def newton_root(a):
    """Solves x + sinh(x) = a, in as many steps as the worst entry needs."""

    def residual(x):
        return x + jnp.sinh(x) - a

    def improve(state):
        count, x = state
        for _ in range(4):
            x = x - residual(x) / (1 + jnp.cosh(x))
        return count + 1, x

    return lax.while_loop(lambda state: jnp.abs(residual(state[1])).max() > 1e-3, improve, (0, a))


def positive(xs):
    return xs.T @ xs + jnp.eye(xs.shape[1])


WHILE_LOOPS = {
    "alone": lambda xs: newton_root(5 * xs),
    "never entered": lambda xs: newton_root(0 * xs),
    "each example stops by itself": lambda xs: jax.vmap(newton_root)(xs * jnp.arange(4.0)[:, None] ** 1.5),
    "in a scan": lambda xs: lax.scan(lambda h, x: newton_root(h + 3 * x)[::-1], xs[0], xs),
    "forward mode": lambda xs: jax.jvp(lambda xs: newton_root(xs)[1], (xs,), (jnp.cos(xs),)),
    "many passes": lambda xs: lax.fori_loop(0, 2500 + (xs[0, 0] > 9), lambda i, x: x + i % 3, jnp.round(xs)),
    "draws": lambda xs: jax.random.poisson(jax.random.key(0), jnp.abs(xs) + 1),
    "implicit gradient": jax.grad(lambda xs: jax.scipy.sparse.linalg.cg(positive(xs / 9), xs[0])[0].sum()),
}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("case", WHILE_LOOPS)
def test_while_loops(case):
    f, xs = WHILE_LOOPS[case], draw(4, 40)
    with warnings.catch_warnings(action="error"):
        assert_same(jit(f)(xs), jax.jit(f)(xs))
    assert native_calls(jit(f), xs) >= 1


@pytest.mark.slow
def test_a_while_loop_is_transformed_from_outside_as_in_jax():
    def f(xs):
        return newton_root(xs)[1]

    xs = draw(4, 40)
    assert_same(jax.vmap(jit(f))(xs), jax.vmap(f)(xs))
    assert_same(jax.jvp(jit(f), (xs,), (xs,)), jax.jvp(f, (xs,), (xs,)))
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(lambda xs: jit(f)(xs).sum())(xs)


@pytest.mark.slow
def test_an_endless_while_loop_in_a_branch_that_is_not_taken_never_runs():
    def step(h, x):
        return lax.cond(x[0] > 99, lambda h: newton_root(h + jnp.float32(1e30))[1], jnp.cos, h), None

    xs = draw(4, 40)
    assert "conditional" in report(lambda xs: lax.scan(step, xs[0], xs)[0], xs)[0].reason


def test_the_options_of_jax_jit():
    @jit(static_argnames="mode", donate_argnums=0)
    def f(xs, mode, gain=1.0):
        return xs * scan_of(getattr(jnp, mode))(xs) * gain

    xs = draw(4, 3)
    expected = xs * scan_of(jnp.cos)(xs) * 2
    assert_same(f(xs, "cos", gain=2), expected)
    assert xs.is_deleted() and f.__name__ == "f"


def test_tracing_again_keeps_no_more_programs():
    first, second = (jit(scan_of(jnp.cos)).lower(draw(4, 3)).as_text() for _ in range(2))
    assert "record" in first and first == second


def test_carries_that_accumulate():
    def f(w, xs):
        def step(state, x):
            a, b, c, d, e = state
            product = x[:, None] * w @ w
            return (a + 1.5, b + w[0] + x[0], c + product.T + product, d + a, e + product[1] + x), None

        return lax.scan(step, (0.0, w[1], w, 1.0, xs[0]), xs)[0]

    assert_same(jit(f)(draw(3, 3), draw(4, 3)), jax.jit(f)(draw(3, 3), draw(4, 3)))


def test_an_export_holds_only_xla():
    export = pytest.importorskip("jax.export")  # in old versions it needs absl
    exported = export.export(jit(scan_of(jnp.cos)))(draw(4, 3))
    assert_same(exported.call(draw(4, 3)), scan_of(jnp.cos)(draw(4, 3)))


@pytest.mark.parametrize("rule", ["forward", "backward"])
def test_a_side_effect_that_only_a_custom_rule_has(rule):
    def run(jit):
        seen = []

        def noting(x, place):
            if place == rule:
                jax.debug.callback(seen.append, x, ordered=True)
            return x

        hook = jax.custom_vjp(lambda x: x)
        hook.defvjp(lambda x: (noting(x, "forward"), None), lambda _, g: (noting(g, "backward"),))
        gradient = jax.grad(jit(scan_of(hook)))(draw(4, 3))
        jax.effects_barrier()
        return gradient, [jnp.asarray(x) for x in seen]

    expected = run(jax.jit)
    if rule == "forward" and not expected[1]:
        pytest.skip("this release of JAX itself drops the side effects of a forward rule")
    assert len(expected[1]) == 4
    with pytest.warns(RuntimeWarning, match="side effect"):
        assert_same(run(jit), expected)


def test_forward_mode_with_a_rule_that_cannot_be_linearized():
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvp(lambda xs, ts: tuple(jnp.stack([jnp.sin(xs[0]), ts[0] * jnp.cos(xs[0])])))
    xs = draw(4, 3)
    assert_same(*[jax.jvp(x(scan_of(sine)), (xs,), (xs,)) for x in (jit, jax.jit)])


def test_random_bits_follow_a_setting_made_inside_the_step():
    def sample(key):
        with jax.threefry_partitionable(False):
            return jax.random.uniform(key, (3,))

    keys = jax.random.split(jax.random.key(0))
    with pytest.warns(RuntimeWarning, match="threefry_partitionable"):
        assert_same(*[x(lambda keys: lax.map(sample, keys))(keys) for x in (jit, jax.jit)])


@pytest.mark.skipif(not hasattr(jax, "enable_x64"), reason="this JAX has no enable_x64")
def test_x64_that_is_on_only_inside_the_function():
    def f(xs):
        with jax.enable_x64(True):
            return scan_of(jnp.cos)(xs.astype("float64")).astype("float32")

    with pytest.warns(RuntimeWarning, match="x64 mode is off"):
        assert_same(jit(f)(draw(4, 3)), jax.jit(f)(draw(4, 3)))


def test_padding_keeps_the_sign_of_zero():
    padded = jit(lambda xs: lax.map(lambda x: jnp.pad(x, 1, constant_values=-0.0), xs))(jnp.ones((2, 1)))
    assert np.signbit(padded).tolist() == [[True, False, True]] * 2
