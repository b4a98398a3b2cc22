"""Lotka and Volterra's equations by the classical Runge-Kutta method. JAX runs this same source."""

import numpy as np

import loopgrad as lg

DT = 0.01


def problem(T):
    """The weights, and the other arguments of the loss."""
    times = DT * np.arange(T)
    observed = np.column_stack([2 + np.sin(times), 1 + np.cos(times) / 2])
    return {"rates": np.array([1.5, 1.0, 3.0, 1.0])}, (observed,)


def velocity(rates, prey, predators):
    a, b, c, d = rates
    return a * prey - b * prey * predators, d * prey * predators - c * predators


def advance_stack(rates, x):
    k1 = np.stack(velocity(rates, *x))
    k2 = np.stack(velocity(rates, *(x + DT / 2 * k1)))
    k3 = np.stack(velocity(rates, *(x + DT / 2 * k2)))
    k4 = np.stack(velocity(rates, *(x + DT * k3)))
    return x + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def advance_tuple(rates, x):
    k1 = velocity(rates, *x)
    k2 = velocity(rates, *[x[i] + DT / 2 * k1[i] for i in range(2)])
    k3 = velocity(rates, *[x[i] + DT / 2 * k2[i] for i in range(2)])
    k4 = velocity(rates, *[x[i] + DT * k3[i] for i in range(2)])
    return tuple(x[i] + DT / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i]) for i in range(2))


FORMS = {"stack": (advance_stack, lambda x: x), "tuple": (advance_tuple, tuple)}


def loss(form, p, observed):
    """The sum of squared errors, with the state in one of the ``FORMS``."""
    advance, as_state = FORMS[form]

    def step(x, y):
        x = advance(p["rates"], x)
        return x, (x[0] - y[0]) ** 2 + (x[1] - y[1]) ** 2

    return np.sum(lg.scan(step, as_state(np.ones(2)), observed)[1])


def jacobian(form, p, observed):
    """The Jacobian of all the residuals, for the four rates and the two first populations."""
    advance, as_state = FORMS[form]

    def residuals(theta):
        def step(x, y):
            x = advance(theta[:4], x)
            return x, np.stack([x[0] - y[0], x[1] - y[1]])

        return lg.scan(step, as_state(theta[4:]), observed)[1].ravel()

    return {"jacobian": lg.jacobian(residuals)(np.concatenate([p["rates"], np.ones(2)]))}
