"""``jacfwd``, ``jacrev``, the choice between them, and ``check_grad`` for several arguments."""

import tracemalloc

import numpy as np
import pytest

import loopgrad as lg
from loopgrad import pytree
from loopgrad.autodiff import transforms

RNG = np.random.default_rng(0)
P = {"w": RNG.normal(size=(2, 2)), "b": np.float32(0.5), "none": np.zeros(0)}
XS = RNG.normal(size=(7, 2))


def model(p, gain, xs=XS):
    def step(h, x):
        h = np.tanh(h @ p["w"] + gain * x)
        return h, h * p["b"]

    h, ys = lg.scan(step, np.zeros(2), xs)
    return {"ys": ys, "last": h.sum(), "turned": np.exp(1j * h), "fixed": np.ones(3), "count": 3}


def assert_same(got, expected):
    assert pytree.flatten(got)[1] == pytree.flatten(expected)[1]
    for a, b in zip(pytree.leaves(got), pytree.leaves(expected)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("argnums", [0, (1, 0)])
@pytest.mark.parametrize("mode", [lg.jacfwd, lg.jacobian])
def test_forward_mode_equals_reverse_mode(mode, argnums):
    expected = lg.jacrev(model, argnums)(P, 0.7, xs=XS)
    assert_same(mode(model, argnums)(P, 0.7, xs=XS), expected)
    assert_same(lg.jit(mode(model, argnums))(P, np.float64(0.7)), expected)


@pytest.mark.parametrize("mode", [lg.jacfwd, lg.jacrev, lg.jacobian])
def test_aux_is_passed_on(mode):
    found, (value, note) = mode(lambda x: (x**2 * XS, (x + 1, "note")), has_aux=True)(3.0)
    np.testing.assert_allclose(found, 6 * XS)
    assert (value, note) == (4, "note")


def test_a_large_jacobian_takes_several_passes_and_one_call(monkeypatch):
    expected, calls = lg.jacrev(model)(P, 0.7), []
    monkeypatch.setattr(transforms, "JACOBIAN_BYTES", 1000)
    assert_same(lg.jacobian(lambda p: calls.append(1) or model(p, 0.7))(P), expected)
    assert len(calls) == 1


def test_a_tall_jacobian_takes_memory_in_proportion_to_its_size():
    def decay(theta):
        return lg.scan(lambda h, _: (h * theta[0], h), theta[1], steps=10_000)[1]

    theta, t = np.array([0.9999, 2.0]), np.arange(10_000)
    lg.jacobian(decay)(theta)
    tracemalloc.start()
    found = lg.jacobian(decay)(theta)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(found, np.stack([2 * t * 0.9999 ** (t - 1), 0.9999**t], axis=1))
    assert peak < 20 * found.nbytes


def test_an_infinite_slope_spoils_only_its_own_column():
    def f(theta):
        def step(state, _):
            state = np.sqrt(state[0]), state[1] * theta[2]
            return state, state[0] + state[1]

        return lg.scan(step, (theta[0], theta[1]), steps=2)[1]

    np.testing.assert_array_equal(lg.jacfwd(f)(np.array([0.0, 2, 3])), [[np.inf, 3, 2], [np.inf, 9, 12]])


def test_a_custom_rule_gets_reverse_mode():
    clipped = lg.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -1, 1),))

    def f(x):
        return lg.scan(lambda h, gain: (h, gain * clipped(h)), x, np.array([0.5, 2.0, 3.0]))[1]

    np.testing.assert_allclose(lg.jacobian(f)(1.0), [0.5, 1, 1])
    with pytest.raises(TypeError, match="not linear"):
        lg.jacfwd(f)(1.0)


def test_a_complex_input_gets_reverse_mode():
    def f(z):
        return abs(z) ** 2 * np.arange(3)

    np.testing.assert_allclose(lg.jacobian(f)(1 + 2j), (2 + 4j) * np.arange(3))
    with pytest.raises(TypeError, match="real inputs"):
        lg.jacfwd(f)(1 + 2j)


def test_check_grad_for_several_arguments():
    def f(a, setting, b):
        return np.sum(a * b**setting)

    args = np.array([1.0, 2.0]), 2, np.array([3.0, 4.0])
    lg.check_grad(f, *args, argnums=(2, 0))
    lg.check_grad(f, *args, argnums=-1, claimed=lambda a, n, b: 2 * a * b)
    lg.check_grad(f, *args, argnums=(0, 2), claimed=lambda a, n, b: (b**2, 2 * a * b))
    with pytest.raises(AssertionError, match=r"for b at index \[0\]"):
        lg.check_grad(f, *args, argnums=(0, 2), claimed=lambda a, n, b: (b**2, a * b))
    with pytest.raises(TypeError, match="a tuple of 2 gradients"):
        lg.check_grad(f, *args, argnums=(0, 2), claimed=lambda a, n, b: b**2)
    with pytest.raises(TypeError, match="3 positional arguments"):
        lg.check_grad(f, *args, argnums=3)
