"""The three examples by which backpropagation is taught. The figures come from JAX, in float64."""

import numpy as np
import pytest

import loopgrad as lg
from tests.support.oracle import loop


def in_a_step(f):
    """The same function, computed by a scan of one step that carries its arguments."""
    return lambda *args: lg.scan(lambda args, _: (args, f(*args)), args, steps=1)[1][0]


PLACES = pytest.mark.parametrize("place", [lambda f: f, in_a_step], ids=["outside", "inside"])


def assert_figures(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=6e-7)


def circuit(x, y, z):
    p = x + y
    q = p * z
    return np.exp(q)


@PLACES
@pytest.mark.parametrize(
    ("z", "f", "df_dx", "df_dz"),
    [(3, 403.428793, 1210.286380, 806.857587), (8, 8886110.520508, 71088884.164063, 17772221.041016)],
)
def test_circuit(place, z, f, df_dx, df_dz):
    value, grads = lg.value_and_grad(place(circuit), argnums=(0, 1, 2))(3, -1, z)
    assert_figures([value, *grads], [f, df_dx, df_dx, df_dz])


def test_the_circuits_slip_is_caught():
    def f(v):
        return circuit(*v)

    def quoted(v):
        return np.array([1210.286380, 1210.286380, 806.857587])

    lg.check_grad(f, np.array([3.0, -1, 3]), claimed=quoted)
    with pytest.raises(AssertionError):
        lg.check_grad(f, np.array([3.0, -1, 8]), claimed=quoted)


X, W, BIAS = np.array([1.0, 2]), np.array([[0.1, 0.2, -0.1], [0.3, -0.2, 0.4]]), np.array([0, 0.1, -0.1])
ONE_HOT = np.array([0.0, 1, 0])


def written_out(W, b):
    s = np.exp(X @ W + b)
    q = s / np.sum(s)
    return -np.log(q[1])


@PLACES
@pytest.mark.parametrize(
    "loss",
    [
        written_out,
        lambda W, b: lg.cross_entropy(X @ W + b, 1),
        lambda W, b: lg.cross_entropy(X @ W + b, ONE_HOT),
    ],
    ids=["written out", "label", "distribution"],
)
def test_softmax_classifier(place, loss):
    value, (dW, db) = lg.value_and_grad(place(loss), argnums=(0, 1))(W, BIAS)
    assert_figures(value, 1.656187)
    assert_figures(db, [0.424779, -0.809135, 0.384356])
    assert_figures(dW, [db, [0.849558, -1.618269, 0.768712]])
    assert_figures(loss(W - 0.1 * dW, BIAS - 0.1 * db), 1.113666)


def test_a_bias_folded_into_the_weights_has_the_same_gradient():
    folded = lg.grad(lambda W: lg.cross_entropy(np.append(X, 1) @ W, 1))(np.vstack([W, BIAS]))
    assert_figures(folded, np.vstack(lg.grad(written_out, argnums=(0, 1))(W, BIAS)))


def test_the_softmax_sign_slip_is_caught():
    lg.check_grad(written_out, W, BIAS, claimed=lambda W, b: np.outer(X, lg.softmax(X @ W + b) - ONE_HOT))
    with pytest.raises(AssertionError):
        lg.check_grad(written_out, W, BIAS, claimed=lambda W, b: np.outer(X, lg.softmax(X @ W + b) + ONE_HOT))


@pytest.mark.parametrize("scan", [loop, lg.scan], ids=["outside", "inside"])
def test_backpropagation_through_time(scan):
    def loss(p, nudges):
        def step(h, inputs):
            x, nudge = inputs
            h = np.tanh(p["w_x"] * x + p["w_H"] * h + p["b1"]) + nudge  # its gradient is delta_t
            return h, (h, p["w2"] * h + p["b2"])

        _, (hs, outputs) = scan(step, 0.0, (np.array([1.0, 0, -1]), nudges))
        return np.sum((outputs - np.array([1, 0, 0.5])) ** 2) / 2, (hs, outputs)

    p = {"w_x": 0.5, "w_H": 0.8, "b1": 0.1, "w2": 1.5, "b2": -0.2}
    (value, (hs, outputs)), (grads, deltas) = lg.value_and_grad(loss, (0, 1), has_aux=True)(p, np.zeros(3))
    assert_figures(value, 0.474668)
    assert_figures(hs, [0.537050, 0.485106, -0.011915])
    assert_figures(outputs, [0.605574, 0.527658, -0.217872])
    assert_figures(deltas, [-0.634360, -0.069837, -1.076809])
    assert_figures([grads[name] for name in p], [0.625259, -0.550972, -1.581455, 0.052697, -0.584640])
