"""The Lyapunov spectrum of the Lorenz system, by Benettin's method.

Three tangents are pushed through each Runge-Kutta step, and QR keeps them apart. The exponents are the mean
rates at which they stretch: about 0.906, 0 and -14.57.
"""

import numpy as np

import loopgrad as lg

DT = 0.01


def weights(rng):
    return {"sigma": np.array(10.0), "rho": np.array(28.0), "beta": np.array(8 / 3)}


def batch(rng, T=2000):
    """A point near the attractor, and the length of each step."""
    return np.array([-6.0, -8.0, 22.0]) + rng.standard_normal(3), np.full(T, DT)


def velocity(p, state):
    x, y, z = state
    return np.stack([p["sigma"] * (y - x), x * (p["rho"] - z) - y, x * y - p["beta"] * z])


def advance(p, x, dt):
    """One step of the classical Runge-Kutta method."""
    k1 = velocity(p, x)
    k2 = velocity(p, x + dt / 2 * k1)
    k3 = velocity(p, x + dt / 2 * k2)
    k4 = velocity(p, x + dt * k3)
    return x + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def run(p, start, dts):
    """Estimates the three exponents along the trajectory from ``start``."""

    def step(state, dt):
        x, Q = state

        def push_forward(tangent):
            return lg.jvp(lambda x: advance(p, x, dt), (x,), (tangent,))

        # The tangents are Q's columns. The new point is the same for all three, so it is not mapped.
        new_x, tangents = lg.vmap(push_forward, 1, (None, 1))(Q)
        Q, R = np.linalg.qr(tangents)
        return (new_x, Q), np.log(np.abs(np.diag(R)))

    _, stretches = lg.scan(step, (start, np.eye(3)), dts)
    return {"exponents": stretches.sum(axis=0) / dts.sum()}


def main():
    rng = np.random.default_rng(0)
    exponents = lg.jit(run)(weights(rng), *batch(rng, T=200_000))["exponents"]
    dimension = 2 - exponents[:2].sum() / exponents[2]
    print(f"exponents {exponents.round(3)}, Kaplan-Yorke dimension {dimension:.3f}")
    return exponents


if __name__ == "__main__":
    main()
