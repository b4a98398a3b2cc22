"""Robertson's stiff reactions, by implicit steps that are each solved by Newton's iterations.

    A -> B (slow),    B + B -> B + C (very fast),    B + C -> A + C (fast)

The three rates, which lie nine powers of ten apart, are fitted to 16 runs with different first amounts of A.
"""

import numpy as np
from scipy import integrate

import loopgrad as lg

from .training import minimize

RATES = np.array([0.04, 3e7, 1e4])
SCALES = np.array([1, 3e-5, 1])  # how much there is of each species, at most
RUNS, NOISE, TOLERANCE = 16, 0.01, 1e-8


def weights(rng):
    return {"log_rates": np.log(RATES) + np.array([0.5, -0.5, 0.3])}


def batch(rng, T=200):
    """The first amounts (16, 3), the lengths of T steps that grow, and the amounts after each (16, T, 3)."""
    starts = np.outer(rng.uniform(0.5, 1.5, RUNS), [1, 0, 0])
    dts = np.diff(np.geomspace(1e-5, 1e3, T), prepend=0)
    exact = np.stack([in_scipy(RATES, start, dts) for start in starts])
    return starts, dts, exact + NOISE * SCALES * rng.standard_normal(exact.shape)


def velocity(rates, y):
    a, b, c = y
    slow, very_fast, fast = rates[0] * a, rates[1] * b * b, rates[2] * b * c
    return np.stack([fast - slow, slow - very_fast - fast, very_fast])


def newton(residual, guess):
    """A root of ``residual`` near ``guess``."""

    def improve(state):
        y, _ = state
        change = np.linalg.solve(lg.jacfwd(residual)(y), residual(y))
        return y - change, np.max(np.abs(lg.stop_gradient(change)) / SCALES)

    return lg.while_loop(lambda state: state[1] > TOLERANCE, improve, (guess, np.inf), max_steps=20)[0]


def trajectory(rates, start, dts):
    """The amounts after each step of the backward Euler method."""

    def step(y, dt):
        new = newton(lambda new: new - y - dt * velocity(rates, new), y)
        return new, new

    return lg.scan(step, start, dts)[1]


def in_scipy(rates, start, dts):
    """The exact ``trajectory``, by SciPy's stiff solver."""
    return integrate.odeint(
        lambda y, t: velocity(rates, y), start, [0, *np.cumsum(dts)], rtol=1e-9, atol=1e-13
    )[1:]


def loss(p, starts, dts, measured):
    predicted = lg.vmap(trajectory, (None, 0, None))(np.exp(p["log_rates"]), starts, dts)
    return np.mean(((predicted - measured) / (NOISE * SCALES)) ** 2)


def main():
    rng = np.random.default_rng(0)
    p, value = minimize(lg.jit(lg.value_and_grad(loss)), weights(rng), *batch(rng))
    rates = np.exp(p["log_rates"])
    print(f"rates {rates}   (true: {RATES}); mean squared residual {value:.3f} of the noise's variance")
    return rates


if __name__ == "__main__":
    main()
