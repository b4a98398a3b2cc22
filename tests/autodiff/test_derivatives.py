"""``grad`` and its kin, outside any scan."""

import math
import operator
import re
from collections import namedtuple

import numpy as np
import pytest

import loopgrad as lg
from tests.support.oracle import assert_same, loop, normal, refused

Pair = namedtuple("Pair", "left right")
x3 = np.array([0.5, -1.0, 2.0])


def test_a_gradient_has_its_arguments_nest_shapes_and_types():
    p = {"a": [np.float32([1, 2]), (3.0, None)], "b": Pair(np.ones((2, 1)), np.float32(2)), "unused": x3}

    def f(p):
        return np.sum(p["a"][0] * p["b"].left) * p["a"][1][0] * p["b"].right

    expected = {"a": [np.float32([12, 12]), (12.0, None)], "b": Pair(np.full((2, 1), 18.0), np.float32(18))}
    assert_same(lg.grad(f)(p), expected | {"unused": np.zeros(3)})


def test_integers_are_differentiated_as_float64():
    assert_same(
        lg.grad(lambda p: np.sum(p[0] ** -1) * p[1])((np.int32([1, 2]), 4)), (np.array([-4.0, -1]), 1.5)
    )


def test_argnums_aux_and_keywords():
    def f(a, b, c, *, scale):
        return scale * a * b * b + c, {"product": a * b, "note": "text"}

    (value, aux), grads = lg.value_and_grad(f, argnums=(1, 0), has_aux=True)(2.0, 3.0, 1.0, scale=10)
    assert (value, grads, aux) == (181, (120, 90), {"product": 6, "note": "text"})
    assert issubclass(type(aux["product"]), np.ndarray | float)
    assert lg.grad(f, 2, has_aux=True)(2.0, 3.0, 1.0, scale=10) == (1, aux)


def test_the_same_array_given_twice_has_two_gradients():
    assert_same(lg.grad(lambda p: np.sum(p[0] + 2 * p[1]))((x3, x3)), (np.ones(3), np.full(3, 2.0)))


def test_a_constant_function():
    assert_same(lg.grad(lambda x: 1.0)(x3), np.zeros(3))


def test_results_are_the_callers_own():
    a, b = lg.grad(lambda p: np.sum(p[0] + p[1]))((x3, x3))
    assert type(a) is np.ndarray
    a[0] = 5
    assert a.tolist() == [5, 1, 1] and b.tolist() == [1, 1, 1]
    g = np.ones(3)
    assert not np.shares_memory(lg.vjp(lambda x: x, x3)[1](g)[0], g)


def test_a_boolean_weight_is_refused_with_advice():
    with refused(r"mask.*fixed"):
        lg.grad(lambda p: np.sum(p["w"] * p["mask"]))({"w": x3, "mask": x3 > 0})


def test_grad_needs_a_scalar():
    with refused("scalar|one number|single number"):
        lg.grad(lambda x: 2 * x)(x3)


def test_gradients_of_gradients_keep_their_levels_apart():
    assert lg.grad(lg.grad(lg.grad(np.sin)))(0.3) == pytest.approx(-np.cos(0.3))
    assert lg.grad(lambda x: x * lg.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert lg.grad(lambda x: x * lg.grad(lambda y: x * y)(x))(3.0) == 6
    assert lg.grad(lambda x: lg.value_and_grad(lambda y: x * x)(1.0)[0])(3.0) == 6


def test_vjp_gives_one_gradient_for_each_argument():
    value, pullback = lg.vjp(lambda a, b: {"sum": a + b, "product": a * b}, x3, 2.0)
    assert_same(value, {"sum": x3 + 2, "product": 2 * x3})
    assert_same(pullback({"sum": np.ones(3), "product": x3}), (1 + 2 * x3, 3 + x3 @ x3))
    assert_same(lg.vjp(np.sin, x3)[1](np.ones(3)), (np.cos(x3),))


def test_a_cotangent_of_the_wrong_shape_is_refused():
    with refused(r"\(2,\)"):
        lg.vjp(np.sin, x3)[1](np.ones(2))


def test_jacobian_and_hessian_are_shaped_output_then_input():
    a, x = normal(2, 3), normal(3, 4)
    assert_same(lg.jacobian(lambda a, x: a @ x, argnums=1)(a, x), np.einsum("ik,jl->ijkl", a, np.eye(4)))
    assert_same(lg.hessian(lambda x: np.sum(x**3))(x), np.diag(6 * x.ravel()).reshape(3, 4, 3, 4))
    assert_same(lg.hessian(lambda x: x**3)(x3), np.einsum("i,ij,ik->ijk", 6 * x3, np.eye(3), np.eye(3)))
    assert lg.jacobian(np.sin)(x3.astype(np.float32)).dtype == np.float32


def test_jacobian_and_hessian_through_a_scan():
    def final(scan, h):
        return scan(lambda h, x: (np.tanh(h @ normal(3, 3) + x), None), h, normal(4, 3))[0]

    for transform in (lg.jacobian, lg.hessian):
        assert_same(transform(final, 1)(lg.scan, x3), transform(final, 1)(loop, x3))


def test_stop_gradient():
    assert_same(lg.value_and_grad(lambda x: np.sum(x * lg.stop_gradient(x)))(x3), (x3 @ x3, x3))
    assert lg.grad(lg.grad(lambda x: x * x * lg.stop_gradient(x)))(3.0) == 6


@lg.custom_vjp
def spike(v, threshold):
    return (v > threshold).astype(v.dtype)


def surrogate(v, g):
    return g / (1 + v * v), None


spike.defvjp(lambda v, threshold: (spike(v, threshold), v - threshold), surrogate)


def test_custom_vjp():
    assert_same(spike(x3, 0.0), np.array([1.0, 0, 1]))
    assert_same(lg.value_and_grad(lambda v: np.sum(3 * spike(v, 1.0)))(x3), (3.0, 3 / (1 + (x3 - 1) ** 2)))


def test_custom_vjp_and_stop_gradient_in_a_compiled_step():
    def loss(w, scan, fire):
        def step(v, x):
            fired = fire(v, 0.5)
            return 0.9 * v * (1 - lg.stop_gradient(fired)) + x @ w, fired

        return np.sum(scan(step, np.zeros((2, 3)), normal(9, 2, 4))[1])

    def by_stop_gradient(v, threshold):
        return (v > threshold) + np.arctan(v - threshold) - lg.stop_gradient(np.arctan(v - threshold))

    w = normal(4, 3)
    assert_same(
        lg.value_and_grad(loss)(w, lg.scan, spike), lg.value_and_grad(loss)(w, loop, by_stop_gradient)
    )


def test_check_grad_names_the_leaf_the_index_and_both_values():
    p = {"fine": x3, "weight": np.arange(6, dtype=np.float32).reshape(2, 3)}

    def f(p, scale):
        return np.sum(p["fine"]) + scale * np.sum(p["weight"] ** 2)

    def claimed(p, scale):
        return {"fine": np.ones(3), "weight": np.where(p["weight"] == 5, 77, 2 * scale * p["weight"])}

    lg.check_grad(f, p, 4.5)
    with pytest.raises(AssertionError) as caught:
        lg.check_grad(f, p, 4.5, claimed=claimed)
    assert all(re.search(part, str(caught.value)) for part in ("weight", r"1, ?2", "77", r"45|44\.99"))


@pytest.mark.parametrize("factor", [1.01, -1, 0, np.nan])
def test_check_grad_catches_a_planted_rule(factor):
    @lg.custom_vjp
    def sine(x):
        return np.sin(x)

    sine.defvjp(lambda x: (np.sin(x), x), lambda x, g: (factor * g * np.cos(x),))
    with pytest.raises(AssertionError):
        lg.check_grad(lambda x: np.sum(sine(x)), x3)


def test_losses_are_not_reduced():
    logits, labels = normal(4, 2, 3), np.array([[0, 2], [1, 1], [2, 0], [0, 0]])
    q = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    expected = -np.log(np.take_along_axis(q, labels[..., None], -1)[..., 0])
    assert_same(lg.cross_entropy(logits, labels), expected)
    assert_same(lg.cross_entropy(logits, np.eye(3)[labels]), expected)
    s = 1 / (1 + np.exp(-logits))
    assert_same(lg.binary_cross_entropy(logits, q), -q * np.log(s) - (1 - q) * np.log(1 - s))
    with refused("shape"):
        lg.cross_entropy(logits, labels[:, 0])


def test_take_and_mask():
    table, ids = normal(4, 5), np.array([[3, 0], [0, 1]])
    assert_same((lg.take(table, ids), lg.take(table, ids, axis=1)), (table[ids], table[:, ids]))
    assert_same(lg.mask([2, 0, 3], 3), np.array([[1, 0, 1], [1, 0, 1], [0, 0, 1]], bool))


def test_flatten_serves_scipy():
    minimize = pytest.importorskip("scipy.optimize").minimize
    vector, unflatten = lg.flatten({"w": np.zeros((2, 1)), "b": [0.0]})

    def f(vector):
        p = unflatten(vector)
        return np.sum((p["w"] - np.array([[1], [2]])) ** 2) + (p["b"][0] - 3) ** 2

    best = unflatten(minimize(lg.value_and_grad(f), vector, jac=True).x)
    assert_same(best["w"], np.array([[1.0], [2]]), 1e-6)
    assert best["b"] == [pytest.approx(3)]


def test_values_are_concrete_outside_a_scan(capsys):
    def f(x):
        print(x)
        while x < 10:
            x = x * 2 if x > 1 else x + 1
        return x

    assert lg.value_and_grad(f)(0.75) == (14, 8)
    assert "0.75" in capsys.readouterr().out


def test_an_error_leaves_the_engine_usable():
    with pytest.raises(ZeroDivisionError):
        lg.grad(lambda x: lg.scan(lambda h, _: (h * x, 1 / 0), x, steps=2))(1.0)
    assert_same(lg.grad(lambda x: x * x)(3.0), 6.0)


@pytest.mark.parametrize(
    ("name", "f"),
    [
        ("i0", lambda x: np.i0(x)),
        ("eigvals", lambda x: np.linalg.eigvals(np.diag(x))),
        ("nextafter", lambda x: np.nextafter(x, 1)),
    ],
)
def test_an_unsupported_function_is_named_with_the_users_line(name, f):
    with refused(name) as caught:
        lg.grad(lambda x: np.sum(f(x)))(x3)
    assert re.search(rf"test_derivatives\.py\D+{f.__code__.co_firstlineno}\b", str(caught.value))


def stored(x, index):
    buffer = np.zeros(3)
    buffer[index] = x[index]
    return buffer


def stored_in_traced(x):
    buffer = 2 * x
    buffer[0] = x[1] * x[2]
    return buffer


def changed_through_an_alias(x):
    y = alias = 2 * x
    alias *= x
    return y


def changed_through_a_view(x):
    y = 2 * x
    view = y[:2]
    view += x[2]
    return y


LEAKS = {
    "float": lambda x: float(x[0]),
    "item": lambda x: x[0].item(),
    "tolist": lambda x: sum(x.tolist()),
    "math.exp": lambda x: math.exp(x[0]),
    "np.float64": lambda x: np.float64(x[0]),
    "asarray": lambda x: np.asarray(x),
    "array of scalars": lambda x: np.array([x[0], x[1]]),
    "array of objects": lambda x: np.array([x[0], x[1]], dtype=object).sum(),
    "list as operand": lambda x: x * [x[0], x[1], x[2]],
    "sum of a list": lambda x: np.sum([x[0], x[1]]),
    "full": lambda x: np.full(3, x[0]),
    "full_like": lambda x: np.full_like(x, x[0]),
    "pad's constant": lambda x: np.pad(x, 1, constant_values=x[0]),
    "buffer[i] = x": lambda x: stored(x, 1),
    "buffer[:] = x": lambda x: stored(x, slice(None)),
    "traced[i] = x": stored_in_traced,
    "plain += x": lambda x: operator.iadd(np.zeros(3), x),
    "out=": lambda x: (np.exp(x, out=(buffer := np.zeros(3))), buffer)[1],
    "where=": lambda x: np.sum(x, where=x3 > 0),
    "initial=": lambda x: np.max(x, initial=5),
    "prepend=": lambda x: np.diff(x, prepend=x[2:]),
    "order=": lambda x: np.outer(x, x3 + 1).reshape(9, order="F") * np.arange(9),
    "mode=": lambda x: np.pad(x, 2, mode="reflect"),
    "plain.dot": lambda x: x3.dot(x),
    "ufunc.reduce": lambda x: np.multiply.reduce(x),
    "max": lambda x: max(x[0], x[2]),
    "alias *= x": changed_through_an_alias,
    "view += x": changed_through_a_view,
}
SUPPORTED = {
    "list as operand", "full_like", "pad's constant", "traced[i] = x", "prepend=", "order=", "mode=", "max",
    "alias *= x", "view += x",
}  # fmt: skip


@pytest.mark.parametrize("name", LEAKS)
def test_a_call_is_right_or_refused(name):
    def f(x):
        return np.sum(np.sin(LEAKS[name](x) + x[0]))

    if name not in SUPPORTED:
        with refused("test_derivatives.py"):  # the user's line
            lg.grad(f)(x3)
    else:
        value, gradient = lg.value_and_grad(f)(x3)
        assert value == pytest.approx(f(x3))
        assert_same(gradient, np.array([(f(x3 + d) - f(x3 - d)) / 2e-6 for d in 1e-6 * np.eye(3)]), 1e-7)


@pytest.mark.parametrize("size", [3, 300_000])
def test_changing_an_array_after_its_use_changes_no_gradient(size):
    def f(x):
        total, buffer, ids = 0, np.zeros(size), np.zeros(1, int)
        for k in range(3):
            buffer[:], ids[:] = k, k
            total = total + np.sum(x * buffer) + x @ buffer + np.sum(x[ids])
        return total

    assert_same(lg.grad(f)(np.ones(size)), 6.0 + (np.arange(size) < 3))


@pytest.mark.parametrize("scan", [loop, lg.scan], ids=["outside", "inside"])
@pytest.mark.parametrize("B", [2, 4000])
def test_changing_arguments_and_results_changes_no_pullback(scan, B):
    w, h, xs, gain = normal(8, 8), normal(B, 8), normal(5, B, 8), normal(8)

    def f(w, h):
        def step(h, x):
            h = np.tanh((h * x) @ w * gain)
            return h, h

        final, ys = scan(step, h, xs)
        return final, ys, np.exp(w)

    results, pullback = lg.vjp(f, w, h)
    g = tuple(np.ones_like(result) for result in results)
    before = pullback(g)
    for array in (w, h, xs, gain, *results):
        array[...] = 7
    assert_same(pullback(g), before, 0)


@pytest.mark.slow
def test_thousands_of_stacked_values_and_their_second_derivative():
    def f(w):
        return np.sum(np.stack([w[i] ** 2 * i for i in range(len(w))]) * w)

    w, i = np.linspace(1, 2, 3000), np.arange(3000)
    np.testing.assert_allclose(lg.grad(f)(w), 3 * i * w**2)
    np.testing.assert_allclose(lg.grad(lambda w: lg.grad(f)(w).sum())(w), 6 * i * w)
