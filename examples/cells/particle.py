"""A stochastic volatility model, fitted through a particle filter with 1,000 particles.

x[t] = level + persistence (x[t-1] - level) + N(0, shock**2),    y[t] = N(0, exp(x[t]))

Resampling picks particles by index, which has no derivative. So each survivor keeps the weight
``w / stop_gradient(w)``: it is 1, but its gradient makes up for the choice (Scibior and Wood, 2021).
"""

import numpy as np

import loopgrad as lg

from .training import fit

PARTICLES = 1000
LEVEL, PERSISTENCE, SHOCK = -1.0, 0.9, 0.5


def weights(rng):
    return {"level": np.array(0.0), "persistence": np.array(0.5), "log_shock": np.array(0.0)}


def draws(rng, T):
    """The filter's randomness: a normal number for each particle, and a uniform one for each resampling."""
    return rng.standard_normal((T, PARTICLES)), rng.random(T)


def batch(rng, T=200):
    """The returns, (T,), and the filter's draws."""
    xs = [LEVEL]
    for _ in range(T):
        xs.append(LEVEL + PERSISTENCE * (xs[-1] - LEVEL) + SHOCK * rng.standard_normal())
    return np.exp(np.array(xs[1:]) / 2) * rng.standard_normal(T), *draws(rng, T)


def loss(p, ys, normals, uniforms):
    """An estimate of a step's mean negative log-likelihood."""
    persistence, shock = np.tanh(p["persistence"]), np.exp(p["log_shock"])

    def step(state, inputs):
        (x, log_w), (y, normal, uniform) = state, inputs
        x = p["level"] + persistence * (x - p["level"]) + shock * normal
        log_w = log_w - (x + y**2 * np.exp(-x) + np.log(2 * np.pi)) / 2
        total = lg.logsumexp(log_w)
        log_w = log_w - total
        # Systematic resampling: evenly spaced points on the cumulative weights.
        points = (np.arange(PARTICLES) + uniform) / PARTICLES
        chosen = np.searchsorted(np.cumsum(np.exp(log_w))[:-1], points)
        return (x[chosen], (log_w - lg.stop_gradient(log_w))[chosen]), np.log(PARTICLES) - total

    first = p["level"] + np.zeros(PARTICLES), np.zeros(PARTICLES)
    return np.mean(lg.scan(step, first, (ys, normals, uniforms))[1])


def main(T=600, steps=80):
    rng = np.random.default_rng(0)
    ys = batch(rng, T)[0]
    p = fit(loss, weights(rng), lambda: (ys, *draws(rng, T)), steps, lr=0.06)
    found = np.array([p["level"], np.tanh(p["persistence"]), np.exp(p["log_shock"])])
    print(f"level, persistence and shock {found.round(2)} (truly {LEVEL}, {PERSISTENCE} and {SHOCK})")
    return found


if __name__ == "__main__":
    main()
