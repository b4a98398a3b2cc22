"""An ensemble Kalman filter on Lorenz-96 with 40 states, which estimates the forcing by its own likelihood.

dx[i]/dt = (x[i + 1] - x[i - 2]) x[i - 1] - x[i] + forcing

Every state is observed with noise. Each member of the ensemble is updated towards its own perturbed copy of
the observation (Burgers, van Leeuwen and Evensen, 1998), which takes a solve with 40 rows in each step.
"""

import numpy as np

import loopgrad as lg

from .training import minimize

STATES, MEMBERS, DT = 40, 50, 0.05
FORCING, NOISE = 8.0, 0.7


def weights(rng):
    return {"forcing": np.array(7.0), "log_noise": np.array(0.0), "log_spread": np.array(-1.0)}


def advance(x, forcing):
    """One step of the classical Runge-Kutta method, for states along the last axis."""

    def velocity(x):
        return (np.roll(x, -1, -1) - np.roll(x, 2, -1)) * np.roll(x, 1, -1) - x + forcing

    k1 = velocity(x)
    k2 = velocity(x + DT / 2 * k1)
    k3 = velocity(x + DT / 2 * k2)
    k4 = velocity(x + DT * k3)
    return x + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def batch(rng, T=100):
    """The first ensemble, the observations (T, 40), and two standard normal draws for each of its entries."""
    path = [FORCING + rng.standard_normal(STATES)]
    for _ in range(200 + T):
        path.append(advance(path[-1], FORCING))
    ys = np.array(path[-T:]) + NOISE * rng.standard_normal((T, STATES))
    first = path[-T - 1] + rng.standard_normal((MEMBERS, STATES))
    return first, ys, *rng.standard_normal((2, T, MEMBERS, STATES))


def loss(p, first, ys, kicks, perturbations):
    """The mean negative log-likelihood of a step's observations, up to a constant."""
    noise, spread = np.exp(p["log_noise"]), np.exp(p["log_spread"])

    def step(members, inputs):
        y, kick, perturbation = inputs
        members = advance(members, p["forcing"]) + spread * kick
        mean = members.mean(axis=0)
        P = (members - mean).T @ (members - mean) / (MEMBERS - 1)
        S = P + noise**2 * np.eye(STATES)
        surprise = (np.linalg.slogdet(S)[1] + (y - mean) @ np.linalg.solve(S, y - mean)) / 2
        return members + (y + noise * perturbation - members) @ np.linalg.solve(S, P), surprise

    return np.mean(lg.scan(step, first, (ys, kicks, perturbations))[1])


def main():
    rng = np.random.default_rng(0)
    p, _ = minimize(lg.jit(lg.value_and_grad(loss)), weights(rng), *batch(rng, T=200))
    forcing, noise = float(p["forcing"]), float(np.exp(p["log_noise"]))
    print(f"forcing {forcing:.2f} (truly {FORCING}), noise {noise:.2f} (truly {NOISE})")
    return forcing, noise


if __name__ == "__main__":
    main()
