"""A least-squares fit of the Lotka-Volterra equations, with standard errors, as one compiled program.

There are 10,000 residuals and six parameters, so the Jacobian is taken in forward mode. The iterations of
Levenberg and Marquardt are a ``while_loop`` round the ``scan`` that solves the equations.
"""

import numpy as np
from scipy import integrate

import loopgrad as lg

NAMES = "birth", "predation", "death", "conversion", "first prey", "first predators"
TRUE = np.array([1.5, 1.0, 3.0, 1.0, 1.0, 1.2])
DURATION, NOISE, TOLERANCE = 10.0, 0.3, 1e-7


def weights(rng):
    return {"theta": TRUE * np.array([1.1, 0.9, 0.95, 1.1, 1.15, 0.9])}


def batch(rng, T=5000):
    """Noisy counts of the prey and the predators, (T, 2)."""
    exact = integrate.odeint(lambda y, t: velocity(TRUE[:4], y), TRUE[4:], np.linspace(0, DURATION, T + 1))[
        1:
    ]
    return (exact + NOISE * rng.standard_normal((T, 2)),)


def velocity(rates, state):
    birth, predation, death, conversion = rates
    prey, predators = state
    return prey * (birth - predation * predators), predators * (conversion * prey - death)


def populations(theta, steps):
    """Both populations after each step of the classical Runge-Kutta method."""
    rates, start, dt = tuple(theta[:4]), tuple(theta[4:]), DURATION / steps

    def step(state, _):
        def slope_after(time, slope):
            return velocity(rates, [y + time * k for y, k in zip(state, slope)])

        k1 = velocity(rates, state)
        k2 = slope_after(dt / 2, k1)
        k3 = slope_after(dt / 2, k2)
        k4 = slope_after(dt, k3)
        new = tuple(y + dt / 6 * (a + 2 * b + 2 * c + d) for y, a, b, c, d in zip(state, k1, k2, k3, k4))
        return new, new

    return np.stack(lg.scan(step, start, steps=steps)[1], axis=1)


def residuals(theta, counts):
    return (populations(theta, len(counts)) - counts).ravel()


def run(p, counts):
    """Fits the parameters from a first guess. Returns their estimates and standard errors."""

    def normal_equations(theta):
        # As aux, the residuals come from the pass that makes their Jacobian.
        J, r = lg.jacfwd(lambda theta: (residuals(theta, counts),) * 2, has_aux=True)(theta)
        return r @ r, J.T @ J, J.T @ r

    def improve(state):
        theta, at_theta, damping, _ = state
        cost, curvature, slope = at_theta
        change = np.linalg.solve(curvature + damping * np.diag(np.diag(curvature)), slope)
        at_trial = normal_equations(theta - change)
        is_better = at_trial[0] < cost
        return (
            np.where(is_better, theta - change, theta),
            tuple(np.where(is_better, new, old) for new, old in zip(at_trial, at_theta)),
            damping * np.where(is_better, 0.1, 10.0),
            np.max(np.abs(change / theta)),
        )

    first = p["theta"], normal_equations(p["theta"]), 1e-3, np.inf
    theta, (cost, curvature, _), *_ = lg.while_loop(
        lambda s: s[-1] > TOLERANCE, improve, first, max_steps=200
    )
    variance = cost / (counts.size - theta.size)
    return {"estimates": theta, "errors": np.sqrt(variance * np.diag(np.linalg.inv(curvature)))}


def main():
    rng = np.random.default_rng(0)
    fit = lg.jit(run)(weights(rng), *batch(rng))
    for name, estimate, error, truth in zip(NAMES, fit["estimates"], fit["errors"], TRUE):
        print(f"{name:16}{estimate:8.4f} ± {error:.4f}   (true: {truth})")
    return fit


if __name__ == "__main__":
    main()
